"""Parsing of YAML input, and messages for its validation errors."""
