"""Plain causal regression, on the solvers that evaluate policies."""
