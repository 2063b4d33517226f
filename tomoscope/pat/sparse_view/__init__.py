"""Estimation of missing elements, and the physics around the sparse-view networks."""
