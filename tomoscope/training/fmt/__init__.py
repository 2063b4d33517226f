"""Training data and the task for MAP-PGAN on compact targets."""
