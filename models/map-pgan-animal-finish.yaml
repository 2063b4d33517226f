# The second stage of the shipped weights for animals. It adds the detector and the critic.
network: map-pgan-animal
start_from: runs/map-pgan-animal/map-pgan-animal.safetensors
seed: 1
steps: 2369
minutes: 60
batch: 2
learning_rate: 0.0015
hold: 0.25
settings:
  doses_per_mouse: 2
  steps_per_new_batch: 14
  pool_batches: 50
  critic_from: 0.9
