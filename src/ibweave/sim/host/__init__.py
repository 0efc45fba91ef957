"""The umad and verbs interfaces of a simulated host."""
