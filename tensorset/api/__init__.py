"""The public functions, which join the packages: a file for each command."""
