"""The learned model, and rollouts in it."""
