"""Topology files: a reader for each format, the collector that they share, and the writer."""
