"""Packet delivery between simulated devices."""
