"""Parsing of tables, which the readers of logs and of regressions share."""
