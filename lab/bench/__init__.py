"""Benchmarks each feature through its user interface, and compares with OpenSM where OpenSM has the feature."""
