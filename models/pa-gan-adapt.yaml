# Adapts the shipped PA-GAN to a rig: tomoscope train pa-gan-adapt --data SCANS
network: pa-gan
start_from: shipped
steps: 2000
minutes: 15
batch: 2
learning_rate: 0.0006
hold: 0.2
settings:
  optimiser: muon
  cycle_weight: 3
  strength_weight: 0.08
  adversarial_from: 0.1
  second_stage_share: 0
