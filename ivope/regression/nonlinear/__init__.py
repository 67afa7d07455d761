"""Curves: kernel and network estimators on a regression's columns."""
