"""Analyzes SM logs for `ibweave doctor`.

    sources ─► prefilter ─► records ─► events ─► aggregation ─► correlation ─► report ─► display

`sources` reads blocks of bytes, `prefilter` counts and drops verbose output, `records` parses one message each, and
`events` joins the records of one fault. `aggregation` counts events by rule and location, and `correlation` groups
consequences under their cause. `rules` defines what each message means. Memory use is bounded in every stage,
regardless of the log's size.
"""
