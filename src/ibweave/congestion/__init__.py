"""The congestion control manager (IBA annex A10)."""
