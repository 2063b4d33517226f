"""Views of raw frames, reconstructed images and ROIs."""
