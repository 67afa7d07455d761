"""Instrumental-variable regression. Nothing here knows of reinforcement learning."""
