# The first stage of the shipped MAP-PGAN weights: tomoscope train map-pgan. Then run map-pgan-finish.
network: map-pgan
seed: 0
steps: 7000
batch: 8
learning_rate: 0.002
hold: 0.3
