"""The rule type, and the statistics that determine the severity of a rule's finding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from string import Formatter
from typing import NamedTuple

from ibweave.events import Severity
from ibweave.log_analyzer.parsing.field_extractors import EventFields
from ibweave.log_analyzer.parsing.message_patterns import MessagePattern

ERROR, WARNING, INFO = Severity.ERROR, Severity.WARNING, Severity.INFO
BURST_WINDOW_S = 600


class IncidentStatistics(NamedTuple):
    """Event counts and outcome of one incident."""

    event_count: int
    peak_count: int  # the maximum event count at one location within BURST_WINDOW_S
    recovered: bool  # SUBNET UP was logged after the last event


def is_unresolved(statistics: IncidentStatistics) -> bool:
    return not statistics.recovered


def build_burst_predicate(min_count: int) -> Callable[[IncidentStatistics], bool]:
    return lambda statistics: statistics.peak_count >= min_count


@dataclass(frozen=True, eq=False)
class Rule:
    """Explains an event. Of the rules for one message, the first whose `condition` is true applies.

    Its texts may contain {where} and the placeholders that `EventFields.format_placeholder` supports.
    """

    name: str
    message: MessagePattern | None  # None if the finding is derived from the whole log, not from one message
    severity: Severity
    summary: str
    cause: str
    advice: str
    condition: Callable[[EventFields], object] = lambda _: True
    location_fields: str = ""  # a subset of: route, guid, port, lid, interface
    per_location: bool = False  # report a separate finding for each location
    escalate_if: Callable[[IncidentStatistics], bool] = lambda _: False  # if true, raise the severity by one level
    escalated_summary: str = ""
    caused_by: str = ""  # space-separated names of the rules whose incidents can cause this one
    is_conclusive: bool = True  # False if the log alone does not determine the cause

    @cached_property
    def placeholders(self) -> tuple[str, ...]:
        texts = " ".join([self.summary, self.escalated_summary, self.cause, self.advice])
        return tuple({name for _, name, _, _ in Formatter().parse(texts) if name and name != "where"})
