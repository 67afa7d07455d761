"""Readers for logs and policies, one module a format."""
