"""PerfMgr: polls the counters of every linked port at a limited rate, and keeps the alarms current.

Every port has a due time. A new port is due immediately, and one whose error counters increased is due again after
RECHECK_DELAY_S. The others are spread evenly over a sweep time that grows with the fabric, so that the CPU load is
independent of the fabric's size.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ibweave.config.options import Options
from ibweave.events import EventLog
from ibweave.fabric.model import pad_to_length
from ibweave.fabric.reassignments import ReassignmentTracker
from ibweave.perfmgr.counter_table import PortCounterTable
from ibweave.perfmgr.degraded_links import find_degraded_links
from ibweave.perfmgr.error_codes import DEGRADED_LINK
from ibweave.perfmgr.link_alarms import LinkAlarms
from ibweave.perfmgr.pma_client import PmaClient
from ibweave.perfmgr.thresholds import ThresholdEvaluator
from ibweave.subnet.snapshot import Snapshot
from ibweave.transport.port import Port
from ibweave.util.arrays import Floats, Ints

STEADY_MADS_PER_S = 250
MAX_PORTS_PER_S = 2000  # limits the rate of a backlog
SA_BUSY_QUERIES_PER_S = 1000  # reached when all hosts join after bring-up, while all ports are also due
MIN_SWEEP_TIME_S = 10.0
RECHECK_DELAY_S = 3.0
MIN_POLL_INTERVAL_S = 1.0  # per port, however many traps it sends
MIN_BATCH_DELAY_S = 0.1
BUSY_POLL_INTERVAL_S = 0.25  # between checks of `is_sm_busy`
PORT_BATCH_SIZE = 512


class PerfManager:
    def __init__(
        self,
        port: Port,
        event_log: EventLog,
        get_snapshot: Callable[[], Snapshot | None],
        is_sm_busy: Callable[[], bool] = lambda: False,
        get_sa_query_count: Callable[[], int] = lambda: 0,
    ) -> None:
        """`get_snapshot` returns None unless this SM is master; call `wake` when its result changes.

        No batch starts while `is_sm_busy`, as during a repair. `get_sa_query_count` returns the SA's request total;
        polling slows down while that rises quickly.
        """
        self.counter_table = PortCounterTable()
        self.sweep_time_s = MIN_SWEEP_TIME_S
        self._event_log = event_log
        self._get_snapshot = get_snapshot
        self._is_sm_busy = is_sm_busy
        self._get_sa_query_count = get_sa_query_count
        self._pma_client = PmaClient(port)
        self._thresholds = ThresholdEvaluator(self.counter_table, event_log)
        self._degraded_links = LinkAlarms(DEGRADED_LINK, event_log)
        self._alarms = [self._degraded_links, *self._thresholds.alarms.values()]
        self._snapshot: Snapshot | None = None
        self._due_times: Floats = np.zeros(0)  # by port; infinite for unmonitored ports
        self._next_due_time = np.inf
        self._wakeup_event = asyncio.Event()
        self._reassignments = ReassignmentTracker()

    def poll_now(self, ports: Ints | None = None) -> None:
        """Poll `ports` (default: all) ahead of schedule, as after an error trap or for an interactive client."""
        selected = np.arange(len(self._due_times)) if ports is None else ports[ports < len(self._due_times)]
        selected = selected[np.isfinite(self._due_times[selected])]
        stale_times = self.counter_table.read_times[selected] + MIN_POLL_INTERVAL_S
        # A due time of 0 sorts before any backlog.
        earliest_times = np.where(stale_times > asyncio.get_running_loop().time(), stale_times, 0)
        self._schedule_ports(selected, earliest_times, only_sooner=True)
        self.wake()

    def wake(self) -> None:
        self._wakeup_event.set()

    async def run(self) -> None:
        """Poll until cancelled."""
        while True:
            self._wakeup_event.clear()
            try:
                did_work = not self._is_sm_busy() and await self._poll_once()
            except Exception as error:
                self._event_log.log_internal_error("reading the port counters", error)
                await asyncio.sleep(MIN_SWEEP_TIME_S)
                continue
            if not did_work:
                until_due_s = min(self._next_due_time - asyncio.get_running_loop().time(), self.sweep_time_s)
                timeout_s = BUSY_POLL_INTERVAL_S if self._is_sm_busy() else max(until_due_s, MIN_BATCH_DELAY_S)
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_s):
                        await self._wakeup_event.wait()

    async def _poll_once(self) -> bool:
        if (snapshot := self._get_snapshot()) is not self._snapshot:
            await self._apply_snapshot(snapshot)
            return True
        now = asyncio.get_running_loop().time()
        if snapshot and any(alarms.is_expiry_due(now) for alarms in self._alarms):
            self._remove_obsolete_alarms(snapshot)
            self._degraded_links.publish_alarms()
        if snapshot is None or now < self._next_due_time:
            return False
        due_ports = np.flatnonzero(self._due_times <= now)
        ports = due_ports[np.argsort(self._due_times[due_ports], kind="stable")[:PORT_BATCH_SIZE]]
        await self._read_ports(snapshot, ports)
        query_count = self._get_sa_query_count()
        delay_s = max(len(ports) / MAX_PORTS_PER_S, MIN_BATCH_DELAY_S)
        await asyncio.sleep(delay_s)
        if self._get_sa_query_count() - query_count > SA_BUSY_QUERIES_PER_S * delay_s:
            await asyncio.sleep(len(ports) / STEADY_MADS_PER_S)
        return True

    async def _apply_snapshot(self, snapshot: Snapshot | None) -> None:
        previous = self._snapshot
        self._snapshot = snapshot
        if previous and snapshot and previous.fabric is snapshot.fabric and previous.config is snapshot.config:
            return
        ports = _get_monitored_ports(snapshot) if snapshot else np.zeros(0, np.int64)
        port_count = snapshot.fabric.port_count if snapshot else 0
        if snapshot and len(reassigned := self._reassignments.take_ports(snapshot.fabric)):
            self._reset_ports(reassigned)
        self.counter_table.ensure_port_count(port_count)
        old_due_times = pad_to_length(self._due_times, port_count, np.inf)
        self._due_times = np.full(max(port_count, len(self._due_times)), np.inf)
        now = asyncio.get_running_loop().time()
        self._schedule_ports(ports, np.where(np.isinf(old_due_times[ports]), now, old_due_times[ports]))
        self.counter_table.rates[np.isfinite(old_due_times) & np.isinf(self._due_times)] = 0
        if snapshot is None:
            self.counter_table.reset_rates()
            for alarms in self._alarms:
                alarms.withdraw_alarms()
            return
        self.sweep_time_s = self._compute_sweep_time_s(snapshot)
        if previous is None:
            self._thresholds.restore_alarms(snapshot.fabric)
            restored = self._degraded_links.get_restored_alarms(snapshot.fabric)
            self._degraded_links.by_port = {min(alarm.ports): alarm for alarm in restored}
        self._remove_obsolete_alarms(snapshot)
        degraded = await asyncio.to_thread(find_degraded_links, snapshot.fabric, snapshot.config.options)
        self._degraded_links.by_port = self._degraded_links.get_down_link_alarms() | degraded
        self._degraded_links.publish_alarms()

    def _remove_obsolete_alarms(self, snapshot: Snapshot) -> None:
        now = asyncio.get_running_loop().time()
        self._thresholds.remove_obsolete_alarms(snapshot.fabric, now, np.flatnonzero(np.isfinite(self._due_times)))
        self._degraded_links.remove_obsolete_alarms(snapshot.fabric, now)

    def _reset_ports(self, ports: Ints) -> None:
        """Discard the state of `ports`, whose indexes were reassigned to other nodes."""
        self.counter_table.reset_ports(ports)
        self._pma_client.invalidate_capabilities(ports)
        self._thresholds.reset_ports(ports)
        self._due_times[ports] = np.inf

    async def _read_ports(self, snapshot: Snapshot, ports: Ints) -> None:
        loop = asyncio.get_running_loop()
        self._schedule_ports(ports, self._compute_next_poll_times(ports, loop.time()))
        reading = await self._pma_client.read_counters(snapshot, ports)
        self.counter_table.rates[ports] = 0  # remains 0 for ports that time out
        intervals_s = self.counter_table.record_reading(reading.ports, reading.values, reading.saturated, loop.time())
        needs_recheck = self._thresholds.evaluate_thresholds(snapshot.fabric, reading.ports, intervals_s)
        self._schedule_ports(reading.ports[needs_recheck], loop.time() + RECHECK_DELAY_S, only_sooner=True)
        if np.isnan(intervals_s).any():
            # First readings reveal PMA capabilities, which change the MAD count.
            self.sweep_time_s = self._compute_sweep_time_s(snapshot)
        if (needs_clear := reading.to_clear.any(axis=1)).any():
            clear_ports = reading.ports[needs_clear]
            clear_columns = reading.to_clear[needs_clear]
            is_cleared = await self._pma_client.clear_counters(snapshot, clear_ports, clear_columns)
            self.counter_table.record_cleared(clear_ports[is_cleared], clear_columns[is_cleared])

    def _compute_sweep_time_s(self, snapshot: Snapshot) -> float:
        if (configured_s := snapshot.config.options.perfmgr_sweep_time_s) != Options().perfmgr_sweep_time_s:
            return configured_s
        end_ports = snapshot.fabric.end_port_of[np.flatnonzero(np.isfinite(self._due_times))]
        return max(self._pma_client.count_mads(end_ports) / STEADY_MADS_PER_S, MIN_SWEEP_TIME_S)

    def _compute_next_poll_times(self, ports: Ints, now: float) -> Floats:
        """Return the next due times. Adjacent ports share a phase of the sweep, because batching is cheaper."""
        phases_s = (ports - ports % PORT_BATCH_SIZE) / len(self._due_times) * self.sweep_time_s
        poll_times: Floats = now + self.sweep_time_s - (now - phases_s) % self.sweep_time_s
        return np.where(poll_times < now + BUSY_POLL_INTERVAL_S, poll_times + self.sweep_time_s, poll_times)

    def _schedule_ports(self, ports: Ints, times: Floats | float, only_sooner: bool = False) -> None:
        self._due_times[ports] = np.minimum(self._due_times[ports], times) if only_sooner else times
        self._next_due_time = float(self._due_times.min(initial=np.inf))


def _get_monitored_ports(snapshot: Snapshot) -> Ints:
    fabric = snapshot.fabric
    options = snapshot.config.options
    ports = fabric.get_linked_ports()
    is_monitored = fabric.lid[fabric.end_port_of[ports]] > 0
    if options.perfmgr_ignore_cas:
        is_monitored &= fabric.is_switch_port(ports)
    return ports[is_monitored & options.perfmgr]
