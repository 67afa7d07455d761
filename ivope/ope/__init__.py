"""Policy evaluation: logs, policies, the Bellman mapping, intervals and selection."""
