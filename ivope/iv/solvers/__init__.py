"""The solves and training loops that estimators share."""
