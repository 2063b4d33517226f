"""The simulated PAT rig and its sample."""
