"""PKey tables of end ports, and their enforcement by switch ports."""
