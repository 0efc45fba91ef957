"""Converts traps into pending work, and answers each with a TrapRepress."""

import asyncio
from collections.abc import Callable

from ibweave.events.types import TrapReceived
from ibweave.fabric.lid_lookup import find_port_by_lid
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.subnet.sa_interface import SubnetAdministrator
from ibweave.util.clock import get_loop_time
from ibweave.util.token_bucket import TokenBuckets
from ibweave.wire.mad import Method
from ibweave.wire.smp import NodeInfo, Notice, NoticeDetails, Smp, Trap
from ibweave.wire.umad import HEADER_SIZE, Header

TRAP_BURST_LIMIT = 80  # per device; a leaf whose hosts all boot together sends fewer
TRAP_RATE_LIMIT_PER_S = 10
PORT_CHANGE_COST = 5  # tokens for trap 144: any host can raise it at will, and each one triggers a pass
STORM_RECHECK_DELAY_S = 1.0

LINK_ERRORS = {
    Trap.LINK_INTEGRITY: "local link integrity errors",
    Trap.BUFFER_OVERRUN: "buffer overruns",
    Trap.FLOW_CONTROL_WATCHDOG: "missed flow control updates",
}
KEY_NAMES = {
    Trap.BAD_M_KEY: "M_Key",
    Trap.BAD_P_KEY: "P_Key",
    Trap.BAD_Q_KEY: "Q_Key",
    Trap.BAD_P_KEY_AT_SWITCH: "P_Key",
}


class TrapHandler:
    def __init__(
        self, context: SmContext, remote_sms: RemoteSmTable, sa: SubnetAdministrator, send: Callable[[bytes], None]
    ) -> None:
        self._context = context
        self._remote_sms = remote_sms
        self._sa = sa
        self._send = send
        self.received_count = 0
        self.on_unknown_source_lid: Callable[[], None] = lambda: None  # an unknown LID may indicate a link change
        self.on_link_errors: Callable[[int], None] = lambda port: None
        self.on_port_change: Callable[[int], None] = lambda end_port: None
        self._rate_limiter = TokenBuckets[int | None](TRAP_BURST_LIMIT, TRAP_RATE_LIMIT_PER_S)  # by sender
        self._storm_senders: set[int] = set()

    def handle_trap(self, packet: bytes) -> None:
        context = self._context
        header = Header.from_packet(packet)
        smp = Smp(packet[HEADER_SIZE:])
        self.received_count += 1
        lid = header.lid or context.local_lid  # the local port may report its LID as 0
        sender = self._find_present_port(lid)
        key = context.m_key_store.active_m_key if sender is None else int(context.fabric_state.m_key[sender])
        self._send(header._replace(lid=lid).pack_for_reply() + smp.replace(method=Method.TRAP_REPRESS, m_key=key))

        notice = smp.data[Smp.payload.span]
        trap = Notice.trap.get(notice) if Notice.is_generic.get(notice) else None
        sender_ids = context.event_log.get_port_ids([] if sender is None else [sender])
        context.event_log.publish(TrapReceived(trap, lid, next(iter(sender_ids), None)))
        cost = PORT_CHANGE_COST if trap == Trap.PORT_CHANGED else 1
        if not self._rate_limiter.try_consume_tokens(sender, cost, get_loop_time()):
            self._handle_trap_storm(sender)
            return
        self._sa.report_trap(notice, sender)
        if sender is None:
            self.on_unknown_source_lid()
        elif trap is not None:
            self._dispatch_trap(trap, NoticeDetails(notice), sender)

    def _dispatch_trap(self, trap: int, details: NoticeDetails, sender: int) -> None:
        context = self._context
        fabric = self._context.fabric
        if trap in LINK_ERRORS:
            node = fabric.port_node[sender]
            is_switch_port = (
                sender == fabric.first_port[node] and details.port_number <= NodeInfo(fabric.node_info[node]).port_count
            )
            port = sender + details.port_number if is_switch_port else sender
            text = f"{fabric.format_link(port)} reports {LINK_ERRORS[Trap(trap)]} (trap {trap})"
            context.event_log.log_problem(error_codes.LINK_ERRORS, text, port, (port,))
            self.on_link_errors(port)
        elif trap in KEY_NAMES:
            source = self._find_present_port(details.lid)
            source_name = f"LID {details.lid}" if source is None else fabric.format_port(source)
            text = (
                f"{fabric.format_port(sender)} received a bad {KEY_NAMES[Trap(trap)]} from {source_name} (trap {trap})"
            )
            context.event_log.log_problem(error_codes.KEY_VIOLATION, text, (sender, trap), (sender,))
        elif trap == Trap.PORT_CHANGED:
            self._schedule_port_reread(sender)
        elif trap == Trap.LINK_STATE_CHANGED and not fabric.port_number[sender] and context.options.sweep_on_trap:
            context.fabric_state.set_pending(sender, PendingWork.READ_SWITCH_INFO)
            context.wakeup_event.set()

    def _schedule_port_reread(self, sender: int) -> None:
        if self._context.options.sweep_on_trap:
            self.on_port_change(sender)
        else:
            self._remote_sms.invalidate_entry(sender)

    def _find_present_port(self, lid: int) -> int | None:
        fabric = self._context.fabric
        port = find_port_by_lid(fabric, lid)
        return port if port is not None and fabric.present[port] else None

    def _handle_trap_storm(self, sender: int | None) -> None:
        """Reread `sender` at a limited rate, since a suppressed trap may report a real change."""
        if sender is None or sender in self._storm_senders:
            return
        limit = f"{TRAP_RATE_LIMIT_PER_S}/s (burst {TRAP_BURST_LIMIT})"
        text = f"Trap rate from {self._context.fabric.format_link(sender)} exceeds {limit}; suppressing"
        self._context.event_log.log_problem(error_codes.TRAP_STORM, text, sender, (sender,))
        self._storm_senders.add(sender)

        def recheck_sender() -> None:
            self._storm_senders.discard(sender)
            self._schedule_port_reread(sender)

        asyncio.get_running_loop().call_later(STORM_RECHECK_DELAY_S, recheck_sender)
