"""Compiling, checking and timing programs in worker processes."""
