# The first stage of the shipped PA-GAN weights: tomoscope train pa-gan. Then run pa-gan-finish and pa-gan-polish.
network: pa-gan
steps: 9000
minutes: 68
batch: 3
learning_rate: 0.0018
hold: 0.15
settings:
  widths: [32, 48, 64, 64, 96]
  passes: 3
  optimiser: muon
  cycle_weight: 3
