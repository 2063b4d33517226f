"""The FMT forward model: light diffusion in a body, and simulated samples."""
