"""Incremental rerouting, imported LFTs and the loop-free write order."""
