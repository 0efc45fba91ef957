"""The port interface, its libibumad implementation, and the request window."""
