"""The embedded store and its CRDT."""
