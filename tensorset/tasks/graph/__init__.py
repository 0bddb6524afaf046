"""A network as a graph of operators, and the passes that turn it into tasks."""
