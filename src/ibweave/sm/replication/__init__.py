"""Copies state between SMs, and detects a master whose state may be stale."""
