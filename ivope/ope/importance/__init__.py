"""Importance weights, and the models of the logging policy and of the reward that go with them."""
