"""Dye distributed through living tissue: light transport and linear inversion in torch, batched, on any device."""
