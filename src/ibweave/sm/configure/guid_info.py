"""Programs the alias GUIDs that the SA has granted.

The client already has its reply, so a GUIDInfo Set is retried until the port responds. The Sets are
sent concurrently with the master loop, so their timeouts delay no repair.
"""

import asyncio

import numpy as np

from ibweave.events import Alarm
from ibweave.sm import error_codes
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.sa_state import PendingBlock, SaState
from ibweave.sm.context import SmContext
from ibweave.sm.status import StatusPublisher
from ibweave.transport.requests import NO_REPLY
from ibweave.util.arrays import Ints
from ibweave.util.backoff import compute_backoff
from ibweave.util.clock import get_loop_time, wait_for_event
from ibweave.util.formatting import format_count
from ibweave.wire.smp import DATA_SIZE, SmpAttribute

FIRST_RETRY_DELAY_S = 1.0
MAX_RETRY_DELAY_S = 30.0


DueBlocks = dict[tuple[int, int], PendingBlock]  # by end port and block number


class GuidInfoProgrammer(TableProgrammer[DueBlocks]):
    """The SA owns the aliases and submits whole blocks, so this programmer keeps no copy of the devices' tables."""

    table_name = "GUIDInfo"
    read_phase = Phase.BACKGROUND
    write_phases = (Phase.BACKGROUND,)

    def __init__(self, context: SmContext, status_publisher: StatusPublisher, sa_state: SaState) -> None:
        self._context, self._status_publisher = context, status_publisher
        self._pending = sa_state.pending_aliases
        self._submitted = asyncio.Event()
        self._failure_policy = FailurePolicy(context, self.invalidate_ports)

    def submit_blocks(self, blocks: dict[tuple[int, int], bytes]) -> None:
        """`blocks` is GUIDInfo by end port and block number. Each replaces any pending data for its key."""
        for key, data in blocks.items():
            retry_delay_s = self._pending[key].retry_delay_s if key in self._pending else 0.0
            self._pending[key] = PendingBlock(data, retry_delay_s=retry_delay_s)
            self._submitted.set()

    async def wait_for_due_blocks(self) -> None:
        self._report_timeouts()
        due_times = [block.due_time for block in self._pending.values()]
        await wait_for_event(self._submitted, min(due_times) - get_loop_time() if due_times else None)

    async def read_current(self, inputs: PassInputs) -> None:
        """Nothing is read: each submitted block replaces the device's."""

    def compute_changes(self, inputs: PassInputs) -> DueBlocks | None:
        return {key: block for key, block in self._pending.items() if block.due_time <= get_loop_time()} or None

    async def describe_changes(self, changes: DueBlocks) -> Report:
        return {"Hosts": [f"{format_count(len({port for port, _ in changes}), 'port')} would get alias GUIDs"]}

    async def audit(self, scope: AuditScope) -> Ints:
        """GUIDInfo is not audited, because acknowledged blocks are not kept."""
        return scope.end_ports[:0]

    def invalidate_ports(self, ports: Ints) -> None:
        """Nothing to mark: a block stays pending until its Set gets a response."""

    def discard_departed_ports(self) -> None:
        """Call after each snapshot: the SA removes the aliases of a port that it no longer lists."""
        if self._pending and (snapshot := self._status_publisher.current.snapshot):
            for key in [key for key in self._pending if not snapshot.fabric.present[key[0]]]:
                del self._pending[key]
            self._report_timeouts()

    async def apply_changes(self, changes: DueBlocks, phase: Phase) -> bool:
        context, blocks = self._context, changes
        ports, block_numbers = np.array(list(blocks)).T
        data = np.frombuffer(b"".join(block.data for block in blocks.values()), np.uint8).reshape(-1, DATA_SIZE)
        replies = await context.smp_client.set(ports, SmpAttribute.GUID_INFO, block_numbers, data)
        for (key, block), status in zip(blocks.items(), replies.status.tolist(), strict=True):
            if status == NO_REPLY:
                block.retry_delay_s = compute_backoff(block.retry_delay_s, FIRST_RETRY_DELAY_S, MAX_RETRY_DELAY_S)
                block.due_time = get_loop_time() + block.retry_delay_s
            elif self._pending.get(key) is block:  # otherwise newer data was submitted during the Set
                del self._pending[key]
        setting_name = "the GUIDInfo Set for its alias GUIDs"
        await self._failure_policy.handle_replies(ports, replies, setting_name, Criticality.DEFERRABLE)
        return True

    def _report_timeouts(self) -> None:
        ports = {port for (port, _), block in self._pending.items() if block.retry_delay_s}
        alarms = {
            port: Alarm(f"{self._context.fabric.format_link(port)} does not answer the GUIDInfo Set", (port,))
            for port in sorted(ports)
        }
        self._context.event_log.set_active_alarms(error_codes.ALIASES_NOT_WRITTEN, alarms)
