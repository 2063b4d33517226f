"""Training data, losses and the task for MAP-PGAN in living animals."""
