"""Offline analysis of a fabric and its routes, for `ibweave plan`."""
