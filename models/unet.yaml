# The supervised U-Net that the PA-GAN paper compares with, narrowed for a CPU. No weights ship.
network: unet
steps: 9000
minutes: 68
batch: 3
learning_rate: 0.003
hold: 0.15
settings:
  widths: [16, 32, 64, 96, 128]
  optimiser: muon
  cycle_weight: 3
