"""Sparse matrices, and the pairwise loss on them."""
