"""Dump files for other programs."""
