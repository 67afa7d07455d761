"""Chunks, sampling, scaling, devices, threads and seeds."""
