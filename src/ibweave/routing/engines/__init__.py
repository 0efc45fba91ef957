"""The routing engines, which `registry` lists by name."""
