"""The policies that the benchmarks evaluate: trained networks and written rules."""
