"""Connects the SM and its services to a port, signals and files."""
