"""The arguments of a regression, checked and encoded as matrices."""
