"""PortInfo settings and port state transitions."""
