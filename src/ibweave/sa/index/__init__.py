"""Indexes over a snapshot."""
