"""Cabling plans: point-to-point spreadsheets, and their comparison with a fabric."""
