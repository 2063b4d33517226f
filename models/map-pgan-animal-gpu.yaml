# A wider generator for animals, in one stage, for a GPU with 40 GB of memory and 12 spare cores.
network: map-pgan-animal
seed: 0
steps: 8000
minutes: 8.7
batch: 16
learning_rate: 0.003
hold: 0.35
settings:
  widths: [32, 56, 64, 72]
  workers: 12
  critic_from: 0.92
