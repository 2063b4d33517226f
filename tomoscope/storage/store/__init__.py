"""The scan store: its directory layout, journals, reader and writer."""
