# The third stage of the shipped PA-GAN weights: the second again, on new examples, with twice as many in a step.
#   torchrun --nproc-per-node 2 -m tomoscope train pa-gan-polish --output runs/pa-gan-polish
network: pa-gan
seed: 2
start_from: runs/pa-gan-finish/pa-gan.safetensors
steps: 16000
minutes: 95
batch: 4
learning_rate: 0.001
hold: 0.1
settings:
  optimiser: muon
  cycle_weight: 3
  strength_weight: 0.08
  reuse: 4
