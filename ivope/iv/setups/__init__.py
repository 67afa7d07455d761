"""What a caller supplies with a problem: row weights, a warm start, a stopping rule and ridges."""
