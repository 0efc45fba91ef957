"""`ibweave lab`: a simulated fabric, its SMs, and real programs in a network namespace per host."""
