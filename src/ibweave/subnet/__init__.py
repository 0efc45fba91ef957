"""The interfaces and data that the SM shares with the SA, PerfMgr and other services."""
