"""The management agents of simulated devices."""
