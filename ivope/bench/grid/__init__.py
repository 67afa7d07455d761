"""Grids of measurements: their axes, their cells, and the runner that caches them."""
