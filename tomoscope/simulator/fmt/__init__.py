"""The simulated FMT rig and its sample."""
