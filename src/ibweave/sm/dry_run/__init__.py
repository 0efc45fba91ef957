"""`ibweave run --dry-run`."""
