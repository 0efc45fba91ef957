"""What follows a failed Set of a table. Each programmer declares only how critical its table is."""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.transport.requests import NO_REPLY, Replies
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.mad import Status
from ibweave.wire.smp import SmpAttribute

MAX_LOSSY_RETRIES = 3


class Criticality(Enum):
    REQUIRED = auto()  # a rejection or a timeout quarantines the device
    REJECTABLE = auto()  # a rejection is logged; a timeout quarantines the device, whose old table may be unsafe
    OPTIONAL = auto()  # a rejection, or a timeout of a device that answers Gets, means that it has no such table
    DEFERRABLE = auto()  # a rejection is logged; a timeout is only retried


class SetFailures(NamedTuple):
    rejected_ports: Ints  # they run without the table; the programmer reports those of an OPTIONAL table
    retried_ports: Ints  # they were passed to `schedule_retry`


class FailurePolicy:
    def __init__(self, context: SmContext, schedule_retry: Callable[[Ints], None]) -> None:
        self._context = context
        self._schedule_retry = schedule_retry
        self._lossy_timeout_counts: Counter[int] = Counter()  # by end port

    async def handle_replies(
        self,
        ports: Ints,
        replies: Replies,
        setting_name: str,
        criticality: Criticality,
        is_required: Mask | None = None,
    ) -> SetFailures:
        """Handle the `replies` to one Set for each of `ports`. `setting_name` is used in messages.

        `is_required` selects the Sets of a REJECTABLE table that are REQUIRED instead.
        """
        if replies.ok.all():
            return SetFailures(ports[:0], ports[:0])
        is_tolerated = (replies.status > 0) & (criticality is not Criticality.REQUIRED)
        if is_required is not None:
            is_tolerated &= ~is_required
        rejected_ports = np.unique(ports[is_tolerated])
        retried_ports = np.unique(ports[~replies.ok & ~is_tolerated])
        if criticality is Criticality.OPTIONAL:
            is_unsupported = np.isin(
                self._context.fabric.end_port_of[retried_ports],
                await self._find_responsive_devices(ports[replies.status == NO_REPLY]),
            )
            rejected_ports = np.union1d(rejected_ports, retried_ports[is_unsupported])
            retried_ports = retried_ports[~is_unsupported]
        else:
            self._log_rejections(rejected_ports, setting_name)
        self._schedule_retry(retried_ports)
        if criticality in (Criticality.REQUIRED, Criticality.REJECTABLE):
            statuses = np.where(is_tolerated, Status.OK, replies.status)
            await self._context.quarantine.handle_failed_sets(ports, Replies(statuses, replies.data), setting_name)
        return SetFailures(rejected_ports, retried_ports)

    def _log_rejections(self, ports: Ints, setting_name: str) -> None:
        context = self._context
        for port in ports.tolist():
            text = f"{context.fabric.format_link(port)} rejects {setting_name}"
            subject = int(context.fabric.end_port_of[port])
            context.event_log.log_problem(error_codes.OPTIONAL_SET_REJECTED, text, subject, (port,))

    async def _find_responsive_devices(self, timed_out_ports: Ints) -> Ints:
        """Return the end ports that ignore the Set. One that responds to no SMP at all may only be unreachable."""
        context = self._context
        devices = np.unique(context.fabric.end_port_of[timed_out_ports])
        devices = context.quarantine.quarantine_unresponsive_switches(devices)
        is_responsive = (await context.smp_client.get(devices, SmpAttribute.NODE_INFO)).ok
        context.fabric_state.schedule_port_reads(devices[~is_responsive])
        devices = devices[is_responsive]
        if not context.smp_client.is_lossy():
            return devices
        # The timeouts may be losses, so each device gets MAX_LOSSY_RETRIES more passes.
        self._lossy_timeout_counts.update(devices.tolist())
        return devices.compress([self._lossy_timeout_counts[port] > MAX_LOSSY_RETRIES for port in devices.tolist()])
