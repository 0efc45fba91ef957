"""The performance manager (PerfMgr)."""
