"""Training data, losses and tasks for the PAT networks."""
