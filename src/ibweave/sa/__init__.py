"""The subnet administrator (SA)."""
