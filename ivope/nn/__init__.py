"""Networks, their optimisers, ensembles and densities."""
