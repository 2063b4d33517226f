"""The pages of the main window, and their panels."""
