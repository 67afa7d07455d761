"""Regression problems with known answers."""
