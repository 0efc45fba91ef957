"""Parsers of OpenSM's configuration files."""
