"""Nodes, ports and links as arrays; topology files; topology generators."""
