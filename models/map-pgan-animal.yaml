# The first stage of the shipped weights for animals: tomoscope train map-pgan-animal. Then run map-pgan-animal-finish.
network: map-pgan-animal
seed: 0
steps: 1521
batch: 2
learning_rate: 0.0015
hold: 0.99
settings:
  has_detector: false
  doses_per_mouse: 2
  steps_per_new_batch: 10
  pool_batches: 60
  critic_from: 1.0
