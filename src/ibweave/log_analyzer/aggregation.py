"""Aggregates the events that match one rule at one location."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ibweave.log_analyzer.parsing.field_extractors import DirectedRoute
from ibweave.log_analyzer.parsing.records import LogRecord
from ibweave.log_analyzer.parsing.timestamps import LogTimestamp
from ibweave.log_analyzer.rules.rule import BURST_WINDOW_S, Rule

CORRELATION_MARGIN_S = 60  # the maximum time between a cause and its consequence
MAX_INTERVALS = 100
MAX_VALUES = 50
MAX_EVIDENCE_LINES = 8
MAX_EVIDENCE_WIDTH = 300


class Location(NamedTuple):
    """The location of an event, to the extent that the log identifies it."""

    guid: int | None = None
    port: int | None = None
    lid: int | None = None
    route: DirectedRoute | None = None
    text: str = ""  # an interface name, or the text of an ibweave message


@dataclass(eq=False)
class EventAggregate:
    rule: Rule
    location: Location
    first: LogTimestamp
    last: LogTimestamp
    evidence: list[str]
    event_count: int = 0
    peak_count: int = 0
    codes: set[str] = field(default_factory=set)
    values: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))  # by placeholder
    intervals: list[list[int]] = field(default_factory=list)  # [start, end] of each event cluster, in seconds
    consequences: list[EventAggregate] = field(default_factory=list)
    _window: tuple[int, int] = (0, 0)  # the start time and event count of the current burst window

    def add_event(
        self, timestamp: LogTimestamp, codes: tuple[str, ...], values: tuple[tuple[str, str], ...], event_count: int
    ) -> None:
        self.event_count += event_count
        self.first, self.last = min(self.first, timestamp), max(self.last, timestamp)
        self.codes.update(codes)
        for placeholder, value in values:
            if len(self.values[placeholder]) < MAX_VALUES:
                self.values[placeholder][value] = None
        now = timestamp.seconds
        window_start, window_count = self._window
        self._window = (
            (window_start, window_count + event_count)
            if abs(now - window_start) <= BURST_WINDOW_S
            else (now, event_count)
        )
        self.peak_count = max(self.peak_count, self._window[1])
        if not self.intervals or (
            abs(now - self.intervals[-1][1]) > CORRELATION_MARGIN_S and len(self.intervals) < MAX_INTERVALS
        ):
            self.intervals.append([now, now])
        self.intervals[-1][1] = max(self.intervals[-1][1], now)

    def is_within_intervals_of(self, other: EventAggregate) -> bool:
        return all(
            any(
                other_start - CORRELATION_MARGIN_S <= start and end <= other_end + CORRELATION_MARGIN_S
                for other_start, other_end in other.intervals
            )
            for start, end in self.intervals
        )


def format_evidence(records: list[LogRecord]) -> list[str]:
    lines = (" ".join(record.raw.split()) for record in records[:MAX_EVIDENCE_LINES])
    return [f"{line[:MAX_EVIDENCE_WIDTH]} ..." if len(line) > MAX_EVIDENCE_WIDTH else line for line in lines]
