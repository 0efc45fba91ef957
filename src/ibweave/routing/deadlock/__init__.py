"""Turn models, and the verification of routes."""
