"""The study page: the design, corrections and the cohort's analysis."""
