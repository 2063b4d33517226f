"""Fluorescence tomography: physics and classical solvers, arrays in and arrays out."""
