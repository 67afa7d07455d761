"""Cross-fitted supervised models on a log's rows, among them the logging policy's."""
