"""Compares the master's snapshots with cabling_plan_file, in a thread that a repair preempts.

The plan affects nothing but alarms, so it is read after bring-up, and an invalid one never stops the SM.
"""

import asyncio
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ibweave.cabling.error_codes import BELOW_PLANNED_RATE, INVALID_PLAN, MISWIRED
from ibweave.daemon.threads import run_in_daemon_thread
from ibweave.events import Alarm, EventLog
from ibweave.fabric.model import Fabric
from ibweave.sm.status import StatusPublisher
from ibweave.util.errors import FileError
from ibweave.util.formatting import format_count
lazy from ibweave.cabling.comparison import compare_plan
lazy from ibweave.cabling.parser import read_plan

if TYPE_CHECKING:
    from ibweave.cabling.model import CablingPlan, Difference

DEBOUNCE_S = 1.0
MAX_PREEMPTIONS = 5  # in a row; a master that is rarely idle still checks the plan
MAX_ALARMS = 100  # for each code

_CODE_BY_KIND = {"replaced": MISWIRED, "swapped": MISWIRED, "moved": MISWIRED, "slow": BELOW_PLANNED_RATE}


class _PreemptedError(Exception):
    """The SM became busy, and must not share the GIL with a comparison."""


class CablingMonitor:
    def __init__(self, path: Path | None, event_log: EventLog, status_publisher: StatusPublisher) -> None:
        self._path = path
        self._event_log = event_log
        self._status_publisher = status_publisher
        self._plan: CablingPlan | None = None  # the last valid one
        self._read_error = ""
        self._needs_read = path is not None
        self._checked: tuple[int, Fabric] | None = None  # the master epoch and fabric that the alarms describe
        self._preemption_count = 0
        self._changed = asyncio.Event()
        status_publisher.listeners.append(self._wake_if_enabled)

    def reload_plan(self, path: Path | None) -> None:
        if path or self._path:
            self._path, self._needs_read = path, True
            self._changed.set()

    async def run(self) -> None:
        while await self._changed.wait():
            await asyncio.sleep(DEBOUNCE_S)
            await self._status_publisher.wait_until_idle()
            self._changed.clear()
            try:
                await self._update_alarms()
                self._preemption_count = 0
            except _PreemptedError:
                self._preemption_count += 1
                self._changed.set()
            except Exception as error:
                self._event_log.log_internal_error("checking the cabling plan", error)

    def _wake_if_enabled(self) -> None:
        if self._path or self._needs_read:
            self._changed.set()

    def _raise_if_busy(self) -> None:
        if self._status_publisher.is_busy and self._preemption_count < MAX_PREEMPTIONS:
            raise _PreemptedError

    async def _update_alarms(self) -> None:
        if self._needs_read and self._status_publisher.current.snapshot:
            self._needs_read, self._checked = False, None
            await self._read_plan()
        status = self._status_publisher.current
        if not status.snapshot:
            return
        fabric = status.snapshot.fabric
        if self._checked and self._checked[0] == status.master_epoch and _has_same_cabling(self._checked[1], fabric):
            return
        differences = []
        if self._plan:
            comparison = await run_in_daemon_thread(partial(compare_plan, self._plan, fabric, self._raise_if_busy))
            differences = comparison.differences
        if self._status_publisher.current.master_epoch == status.master_epoch:  # a demotion withdraws the alarms
            self._checked = status.master_epoch, fabric
            self._set_alarms(differences)

    async def _read_plan(self) -> None:
        self._read_error = ""
        if not (path := self._path):
            self._plan = None
            return
        try:
            self._plan = await run_in_daemon_thread(lambda: read_plan(path))
        except FileError as error:
            self._read_error = f"{error} {'The previous plan remains' if self._plan else 'No plan is'} in effect"
            return
        for text in (f"Read {format_count(len(self._plan.cables), 'cable')} from {path}", *self._plan.warnings):
            self._event_log.log_info(text)

    def _set_alarms(self, differences: list[Difference]) -> None:
        for code in (MISWIRED, BELOW_PLANNED_RATE):
            selected = [each for each in differences if _CODE_BY_KIND.get(each.kind) is code]
            alarms: dict[object, Alarm] = {
                (each.kind, each.ports): Alarm(each.text, each.ports) for each in selected[:MAX_ALARMS]
            }
            if omitted := selected[MAX_ALARMS:]:
                alarms["omitted"] = Alarm(f"{len(omitted):,} more, which `ibweave compare {self._path}` lists")
            self._event_log.set_active_alarms(code, alarms)
        plan_errors = {"file": Alarm(self._read_error)} if self._read_error else {}
        if invalid := [each.text for each in differences if each.kind == "invalid"]:
            plan_errors["rows"] = Alarm(f"{format_count(len(invalid), 'row')} not checked, including {invalid[0]}")
        self._event_log.set_active_alarms(INVALID_PLAN, plan_errors)


def _has_same_cabling(old: Fabric, new: Fabric) -> bool:
    if old is new:
        return True
    arrays = ("node_guid", "description", "peer", "present")
    if old.names != new.names or not all(np.array_equal(getattr(old, name), getattr(new, name)) for name in arrays):
        return False
    ports = new.get_linked_ports()
    return np.array_equal(old.get_link_gbps(ports), new.get_link_gbps(ports))
