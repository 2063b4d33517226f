"""The scan store, importers and exporters."""
