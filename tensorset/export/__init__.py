"""Features and the training table."""
