"""The FMT inverse problem: noise and error models, and solvers."""
