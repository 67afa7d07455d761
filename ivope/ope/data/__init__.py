"""Logs, observations and policies, checked."""
