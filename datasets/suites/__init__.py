"""Suites of networks, as TOML."""
