"""Helpers that know nothing of InfiniBand management."""
