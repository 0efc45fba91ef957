"""The observed state of the fabric."""
