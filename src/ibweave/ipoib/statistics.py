"""Interface counters. These events are not logged, since most occur continuously on a healthy link."""

from dataclasses import dataclass


@dataclass(slots=True)
class InterfaceStatistics:
    sent: int = 0
    received: int = 0
    dropped_without_carrier: int = 0
    dropped_as_too_long: int = 0
    dropped_unresolved: int = 0  # the neighbor, path or group lookup failed or its queue was full
    dropped_from_backlog: int = 0
    malformed: int = 0
    send_completions: int = 0
    send_errors: int = 0
    zero_length_sends: int = 0
    ring_stops: int = 0
