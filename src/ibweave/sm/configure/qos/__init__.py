"""SL2VL and VL arbitration tables."""
