"""The SM's status, as shown by the log, the commands and the API."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ibweave.events import EventLog
from ibweave.events.types import ActiveAlarm, Rerouted, SmStateChanged, SubnetPartlyUp, SubnetUp
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.clock import get_loop_time
from ibweave.util.formatting import format_count
from ibweave.wire.smp import SMState

RouteState = Literal["balanced", "pending", "rebalancing", "degraded"]


@dataclass(frozen=True)
class RouteQuality:
    """The ratios compare the routes with fresh routes on the same fabric, and are None until measured."""

    state: RouteState
    max_link_load_ratio: float | None = None
    bisection_ratio: float | None = None
    reason: str | None = None  # why degraded routes are not rebalanced


@dataclass(frozen=True, eq=False)
class SmStatus:
    state: SMState = SMState.DISCOVERING
    master_guid: int | None = None  # this SM's GUID while it is master
    stage: str = "Discovering"
    snapshot: Snapshot | None = None  # None unless this SM is master
    # None until the first report of a master epoch; empty when the subnet is up.
    unresolved_faults: tuple[str, ...] | None = None
    alarms: tuple[ActiveAlarm, ...] = ()
    master_epoch: int = 0
    repair_count: int = 0
    last_repair_s: float = 0.0  # from the detection of a change to the last block written
    route_quality: RouteQuality | None = None  # None unless this SM is master and has routes

    @property
    def is_passive(self) -> bool:
        return self.state in (SMState.STANDBY, SMState.NOT_ACTIVE)

    def format_summary(self) -> str:
        if self.state != SMState.MASTER:
            return self.state.name.replace("_", " ").capitalize()
        if self.unresolved_faults is None:
            return "Master, bringing the subnet up"
        return (
            f"Master, subnet partly up with {format_count(len(self.unresolved_faults), 'fault')}"
            if self.unresolved_faults
            else "Master, subnet up"
        )


class StatusPublisher:
    """Replaces `current` atomically. Any thread may read it; the methods are for the SM's event loop."""

    def __init__(self, event_log: EventLog) -> None:
        self._event_log = event_log
        self.current = SmStatus(alarms=event_log.get_active_alarms())
        self.has_unreported_changes = False
        self.listeners: list[Callable[[], None]] = []  # called after a new state, snapshot or report
        self.pass_count = 0  # passes started; lets a concurrent reader of device state detect a race
        self._idle_event = asyncio.Event()
        self._busy_since = 0.0
        self._repair_block_count = 0
        self._repair_duration_s = 0.0
        self._lock = threading.Lock()  # alarms change in other threads too
        event_log.publish_alarms = lambda alarms: self._replace_fields(alarms=alarms)

    @property
    def is_busy(self) -> bool:
        return not self._idle_event.is_set()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        changed = asyncio.Event()
        self.listeners.append(changed.set)
        try:
            while not condition():
                await changed.wait()
                changed.clear()
        finally:
            self.listeners.remove(changed.set)

    async def wait_until_idle(self) -> None:
        """Wait until the SM has no pending work."""
        await self._idle_event.wait()

    def set_busy(self) -> None:
        if not self.is_busy:
            self._busy_since = get_loop_time()
        self._idle_event.clear()

    def set_idle(self) -> None:
        self._idle_event.set()

    def set_stage(self, stage: str) -> None:
        self._replace_fields(stage=stage)

    def set_route_quality(self, route_quality: RouteQuality | None) -> None:
        self._replace_fields(route_quality=route_quality)

    def enter_state(self, state: SMState, master_guid: int | None) -> None:
        previous = self.current
        self._replace_fields(
            state=state,
            master_guid=master_guid,
            stage="Discovering",
            snapshot=None,
            route_quality=None,
            unresolved_faults=None,
            master_epoch=previous.master_epoch + (previous.snapshot is not None),
        )
        if state != previous.state:
            self._event_log.publish(SmStateChanged(state))
        self.has_unreported_changes = False
        self._repair_block_count = 0
        self.set_busy()
        self._notify_listeners()

    def publish_snapshot(self, snapshot: Snapshot) -> None:
        previous = self.current.snapshot
        self.has_unreported_changes |= previous is None or snapshot.fabric is not previous.fabric
        self._replace_fields(snapshot=snapshot)
        self.pass_count += 1
        self._notify_listeners()

    def record_repair(self, block_count: int) -> None:
        if block_count and self.current.unresolved_faults is not None:
            self._repair_block_count += block_count
            self._repair_duration_s = get_loop_time() - self._busy_since

    def report_subnet_state(self, faults: list[str]) -> None:
        """Publish SubnetUp if `faults` is empty, else SubnetPartlyUp. Either is repeated only after a change."""
        previous = self.current
        new_faults = tuple(faults)
        has_repaired = self._repair_block_count > 0
        self._replace_fields(
            unresolved_faults=new_faults,
            repair_count=previous.repair_count + has_repaired,
            last_repair_s=self._repair_duration_s if has_repaired else previous.last_repair_s,
        )
        if has_repaired:
            self._event_log.publish(Rerouted(self._repair_duration_s, self._repair_block_count))
        if new_faults != previous.unresolved_faults:
            self._event_log.publish(SubnetPartlyUp(new_faults) if new_faults else SubnetUp(was_up=False))
        elif has_repaired and not new_faults:
            self._event_log.publish(SubnetUp(was_up=True))
        self.has_unreported_changes = False
        self._repair_block_count = 0
        self._notify_listeners()

    def _replace_fields(self, **changes: Any) -> None:
        with self._lock:
            self.current = replace(self.current, **changes)

    def _notify_listeners(self) -> None:
        for listener in self.listeners.copy():
            listener()
