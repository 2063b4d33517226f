# The second stage of the shipped MAP-PGAN weights. It teaches that dye of a known yield is nearly always in tubes.
#   tomoscope train map-pgan-finish --output runs/map-pgan-finish
network: map-pgan
start_from: runs/map-pgan/map-pgan.safetensors
seed: 1
steps: 1400
batch: 8
learning_rate: 0.001
hold: 0.3
settings:
  phantoms: 0.45
  yield_known: 0.08
  examples_per_rig: 30
  critic_from: 0.5
  bodies: {mice: 0.25}
