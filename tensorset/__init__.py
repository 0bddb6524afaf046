"""Collect checked (program, latency) records for tensor-compiler cost models."""
