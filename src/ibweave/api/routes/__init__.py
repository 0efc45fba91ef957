"""The endpoint handlers."""
