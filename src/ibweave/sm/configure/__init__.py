"""LID assignment, and the programming of every device table."""
