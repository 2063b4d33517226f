"""PAT reconstruction without training: autofocus, back-projection and model-based inversion."""
