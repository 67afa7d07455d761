"""Linear models: exact and iterative solves, their standard errors and their tests."""
