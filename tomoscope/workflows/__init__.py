"""Application workflows, called by the CLI, the GUI and scripts."""
