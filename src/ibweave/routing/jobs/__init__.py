"""Job-aware routing: an overlay that pins LFT entries of the LIDs of jobs over the base routes."""
