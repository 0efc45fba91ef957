"""From log text to records and events."""
