"""The tools that draw ROIs, and the tables of a result's statistics."""
