"""A simulated rig that runs in another process."""
