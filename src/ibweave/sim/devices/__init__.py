"""The state of simulated devices."""
