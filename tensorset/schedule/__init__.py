"""Ansor's steps and search space."""
