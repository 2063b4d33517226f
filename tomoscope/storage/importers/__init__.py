"""Readers for other programs' recordings. `registry` lists them."""
