"""Input forms generated from pydantic models."""
