"""TenSet's task files and Ansor's logs."""
