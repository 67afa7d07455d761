"""Benchmark tasks, their agents, logs and true values."""
