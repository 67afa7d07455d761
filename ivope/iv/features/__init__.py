"""Feature maps: points to features."""
