"""The locations of the user's data and of the bundled data."""
