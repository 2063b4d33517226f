"""Voxel grids, body surfaces and their estimation from silhouettes and volumes."""
