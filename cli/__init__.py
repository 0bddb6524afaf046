"""The `tset` command: a file for each subcommand."""
