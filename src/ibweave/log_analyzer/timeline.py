"""Tracks each SM's state transitions, and the intervals in which there was no master."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from ibweave.log_analyzer.parsing.timestamps import LogTimestamp

MAX_CHANGES = 10_000  # the most recent are kept
HANDOVER_S = 5
MAX_BRING_UP_S = 120  # a master that has not logged SUBNET UP for longer is reported
MASTER_STATES = ("master", "subnet up", "subnet partly up")


@dataclass(frozen=True)
class SmTransition:
    timestamp: LogTimestamp
    sm_name: str  # the host name, or else the log's name
    state: str


@dataclass(frozen=True)
class MasterlessInterval:
    start: LogTimestamp
    end: LogTimestamp | None  # None if it lasts to the end of the log
    planned: bool  # the master shut down cleanly

    @property
    def seconds(self) -> int | None:
        return self.end.seconds - self.start.seconds if self.end and self.end.text and self.start.text else None


class StalledBringUp(NamedTuple):
    """An interval in which an SM was master and did not log SUBNET UP."""

    start: LogTimestamp
    end: LogTimestamp


class Timeline:
    def __init__(self) -> None:
        self._changes: deque[SmTransition] = deque(maxlen=MAX_CHANGES)
        self.states: dict[str, str] = {}  # the current state, by SM name
        self.last_subnet_up: LogTimestamp | None = None
        self._last_timestamps: dict[str, LogTimestamp] = {}
        self.sms_with_info_level: set[str] = set()  # OpenSM logs SUBNET UP at this level, and never to syslog

    def observe_record(self, sm_name: str, timestamp: LogTimestamp, state: str | None) -> None:
        """Account for one record from `sm_name`. `state` is the state that it reports, if any."""
        previous = self.states.get(sm_name)
        if state == "started" and previous in MASTER_STATES:
            self._changes.append(SmTransition(self._last_timestamps[sm_name], sm_name, "last heard"))
        self._last_timestamps[sm_name] = timestamp
        if state == "subnet up":
            self.last_subnet_up = max(timestamp, self.last_subnet_up or timestamp)
        if state and state != previous:
            self.states[sm_name] = state
            self._changes.append(SmTransition(timestamp, sm_name, state))

    def get_transitions(self) -> list[SmTransition]:
        return sorted(self._changes, key=lambda change: change.timestamp)

    def find_takeovers(self) -> list[LogTimestamp]:
        """Return when each standby that then became master began its discovery.

        A log that starts with a discovery, without a start message, may be an excerpt from a standby.
        """
        takeovers = []
        for changes in self._group_by_sm().values():
            states = ["standby", *(change.state for change in changes), ""]
            for index, change in enumerate(changes):
                if states[index : index + 3] == ["standby", "discovering", "master"]:
                    takeovers.append(change.timestamp)
        return takeovers

    def find_stalled_bring_ups(self) -> list[StalledBringUp]:
        stalls = []
        for sm_name, changes in self._group_by_sm().items():
            end_of_log = SmTransition(self._last_timestamps[sm_name], sm_name, "")
            for change, following in pairwise([*changes, end_of_log]):
                start, end = change.timestamp, following.timestamp
                is_stalled = change.state == "master" and following.state not in MASTER_STATES
                is_long = start.clock == end.clock != "none" and end.seconds - start.seconds > MAX_BRING_UP_S
                if is_stalled and is_long and sm_name in self.sms_with_info_level:
                    stalls.append(StalledBringUp(start, end))
        return sorted(stalls)

    def _group_by_sm(self) -> dict[str, list[SmTransition]]:
        changes_by_sm: dict[str, list[SmTransition]] = {}
        for change in self.get_transitions():
            changes_by_sm.setdefault(change.sm_name, []).append(change)
        return changes_by_sm

    def find_gaps(self) -> list[MasterlessInterval]:
        """Return the intervals without a master. A standby implies a master until it restarts discovery."""
        gaps: list[MasterlessInterval] = []
        latest: dict[str, SmTransition] = {}  # by SM name
        masters: set[str] = set()
        open_gap: MasterlessInterval | None = None
        demotion: SmTransition | None = None
        for change in self.get_transitions():
            previous, latest[change.sm_name] = latest.get(change.sm_name), change
            was_master = change.sm_name in masters
            masters.discard(change.sm_name)
            if change.state in (*MASTER_STATES, "standby"):
                gaps += [replace(open_gap, end=change.timestamp)] if open_gap else []
                open_gap = None
                if change.state in MASTER_STATES:
                    masters.add(change.sm_name)
                    demotion = None
                elif was_master:
                    demotion = change
            elif previous and (previous.state, change.state) == ("standby", "discovering"):
                masters.clear()
                start = demotion if demotion and _is_failed_handover(demotion, previous) else change
                open_gap = open_gap or MasterlessInterval(start.timestamp, None, planned=False)
            elif was_master and not masters:
                open_gap = MasterlessInterval(change.timestamp, None, planned=change.state in ("stopped", "inactive"))
        return [*gaps, open_gap] if open_gap else gaps


def _is_failed_handover(first: SmTransition, second: SmTransition) -> bool:
    """Return whether two SMs entered STANDBY at the same time, so that neither became master."""
    return first.sm_name != second.sm_name and abs(first.timestamp.seconds - second.timestamp.seconds) <= HANDOVER_S
