"""Held-out checks, intervals, support and flags."""
