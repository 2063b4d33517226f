"""CPU and GPU kernels of the PAT operators."""
