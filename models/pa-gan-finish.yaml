# The second stage of the shipped PA-GAN weights. It teaches faint features to keep their strength.
#   tomoscope train pa-gan-finish --output runs/pa-gan-finish
network: pa-gan
seed: 1
start_from: runs/pa-gan/pa-gan.safetensors
steps: 14000
minutes: 105
batch: 4
learning_rate: 0.001
hold: 0.1
settings:
  optimiser: muon
  cycle_weight: 3
  strength_weight: 0.08
  reuse: 4
