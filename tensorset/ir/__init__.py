"""Index arithmetic, expressions and tensors."""
