# PA-GAN at the paper's sizes and schedule, on images alone: about 35 hours of a V100 there. No weights ship.
# Two stages of 100 epochs over 3,500 images; each holds its rate for half its length, then lets it fall to zero.
network: pa-gan
steps: 175000
batch: 4
learning_rate: 0.0006
hold: 0.5
stages: 2
settings:
  widths: [32, 64, 128, 256, 512, 512, 512, 512, 512]  # the text gives eight steps down, but not their widths
  passes: 0
  pixels: [512]
  discriminator_width: 64
  error_weight: 0
  cycle_weight: 10
  adversarial_weight: 1
  second_stage_from: 0.5
  second_stage_share: 1
