"""The inputs and results of routing."""
