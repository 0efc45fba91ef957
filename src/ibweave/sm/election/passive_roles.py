"""The coroutines of the roles that do not configure the subnet: DISCOVERING, STANDBY and NOT_ACTIVE."""

import asyncio
from collections.abc import Callable

import numpy as np

from ibweave.events.types import StandingBy
from ibweave.fabric.model import NONE
from ibweave.sm.attributes.port_info import read_ports
from ibweave.sm.attributes.route_check import ROUTE_CHECK_DELAY_S, is_disconnected
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.discovery import LocalPortTimeoutError
from ibweave.sm.discovery.recabling import has_route_moved
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.election.handover import Handover
from ibweave.sm.election.link_monitor import LinkMonitor
from ibweave.sm.election.rediscovery import rediscover_fabric, wait_for_local_link
from ibweave.sm.election.state_machine import SmStateMachine
from ibweave.sm.election.transitions import ElectionEvent, ElectionState
from ibweave.sm.replication.replicator import Replicator
from ibweave.sm.state.staleness import Staleness
from ibweave.sm.status import StatusPublisher
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import Capability, NodeInfo, PortInfo, PortState, SMControl, SMInfo, SmpAttribute, SMState

STANDBY_POLL_INTERVAL_S = 0.25
TRAP_144_INTERVAL_S = 2.0  # between handover requests to a lower-ranked master
SUCCESSION_TIMEOUT_S = 3.0  # for a higher-ranked standby to detect that the master has stopped
TIMEOUT_ALARM_DELAY_S = 10.0  # a master on a busy machine misses single polls


class PassiveRoles:
    def __init__(
        self,
        context: SmContext,
        state_machine: SmStateMachine,
        remote_sms: RemoteSmTable,
        replicator: Replicator,
        handover: Handover,
        status_publisher: StatusPublisher,
        send_trap_144: Callable[[int], None],
        staleness: Staleness,
    ) -> None:
        """`send_trap_144` makes the master at the given port read this SM's SMInfo again."""
        self._staleness = staleness
        self._context = context
        self._state_machine = state_machine
        self._remote_sms = remote_sms
        self._replicator = replicator
        self._handover = handover
        self._send_trap_144 = send_trap_144
        self._status_publisher = status_publisher
        self._next_trap_144_at = 0.0
        self._timed_out_ports: set[int] = set()  # SMs that did not become master within the polling timeout

    async def run_discovering(self) -> None:
        context = self._context
        remote_sms = self._remote_sms
        await rediscover_fabric(context, remote_sms, self._staleness)
        if isinstance(self._state_machine.step_down_error, LocalPortTimeoutError):  # the port has just answered
            self._state_machine.dispatch_event(ElectionEvent.LOCAL_PORT_RECOVERED)
        while True:
            self._state_machine.has_early_handover = False
            await remote_sms.refresh_sm_info()
            if (port := self._find_expected_master()) == NONE:
                break
            await self._replicator.poll_master(port)
            await self._replicator.catch_up()  # before advertising STANDBY, which may trigger a handover
            if not self._state_machine.has_early_handover:
                break
            remote_sms.invalidate_entry(port)
        self._timed_out_ports.clear()
        event = ElectionEvent.NO_MASTER_FOUND if port == NONE else ElectionEvent.MASTER_FOUND
        self._state_machine.dispatch_event(event, port)

    def _find_expected_master(self) -> int:
        """Return the port of the SM that is master or should become master, or NONE if that is this SM."""
        context = self._context
        remote_sms = self._remote_sms
        local_info = PortInfo(context.fabric.port_info[context.fabric_state.local_port])
        lids = PortInfo.lid.get_column(context.fabric.port_info)
        unresponsive_masters = [
            port
            for port, info in remote_sms.sm_info_by_port.items()
            if not info and local_info.state == PortState.ACTIVE and lids[port] == local_info.sm_lid
        ]
        preferred_sms = filter(self._defers_to, remote_sms.get_ports_in_state(SMState.STANDBY, SMState.DISCOVERING))
        candidates = [port for port in (*unresponsive_masters, *preferred_sms) if port not in self._timed_out_ports]
        return next(iter(remote_sms.get_ports_in_state(SMState.MASTER, trusted_only=False) + candidates), NONE)

    async def run_standby(self) -> None:
        context = self._context
        port = self._state_machine.remote_sm_port
        self._next_trap_144_at = 0.0
        if port != NONE:
            context.event_log.publish(StandingBy(*context.event_log.get_port_ids([port])))
            self._status_publisher.set_idle()
            async with asyncio.TaskGroup() as tasks:
                link_monitor = tasks.create_task(LinkMonitor(context, port).run())
                await self._poll_master(port)
                link_monitor.cancel()
        self._state_machine.dispatch_event(ElectionEvent.MASTER_LOST)

    async def run_not_active(self) -> None:
        self._status_publisher.set_idle()
        await asyncio.Future()

    def _defers_to(self, port: int) -> bool:
        """Return whether the SM at `port` has precedence over this SM when there is no master."""
        return self._state_machine.state.advertised == SMState.NOT_ACTIVE or self._remote_sms.has_higher_priority(port)

    async def _poll_master(self, port: int) -> None:
        """Poll the SM at `port` for as long as it is master, or may become master."""
        context = self._context
        remote_sms = self._remote_sms
        timeout_s = context.options.sminfo_polling_timeout / 1000 * max(context.options.polling_retry_number, 1)
        master_seen_at = get_loop_time()
        answered_at = get_loop_time()
        while True:
            info, failure = await self._poll_or_diagnose(port)
            if failure:
                context.event_log.log_info(f"The SM at {context.fabric.format_port(port)} {failure}")
                return
            if info:
                answered_at = get_loop_time()
            if info or get_loop_time() > answered_at + TIMEOUT_ALARM_DELAY_S:
                remote_sms.sm_info_by_port[port] = info
                remote_sms.update_alarms()
            state = info and info.state
            waited_s = get_loop_time() - master_seen_at
            if state == SMState.MASTER:
                master_seen_at = get_loop_time()
                self._state_machine.dispatch_event(ElectionEvent.HANDOVER_SETTLED)
                await self._request_handover(port)
            elif state == SMState.NOT_ACTIVE or (info and not self._defers_to(port)):
                return
            elif state == SMState.STANDBY and self._state_machine.state is ElectionState.HANDOVER_PENDING:
                if await self._handover.send_sminfo_set(port, SMControl.HANDOVER) or waited_s >= timeout_s:
                    self._state_machine.dispatch_event(ElectionEvent.HANDOVER_SETTLED)
            elif waited_s > timeout_s:
                self._timed_out_ports.add(port)
                return
            elif state == SMState.STANDBY and waited_s > SUCCESSION_TIMEOUT_S:
                return
            await asyncio.sleep(STANDBY_POLL_INTERVAL_S)

    async def _poll_or_diagnose(self, port: int) -> tuple[SMInfo | None, str]:
        """Return the SMInfo at `port`, and evidence of failure, which is sought while a late poll is in flight."""
        poll = asyncio.create_task(self._replicator.poll_master(port))
        try:
            await asyncio.wait([poll], timeout=ROUTE_CHECK_DELAY_S)
            if not poll.done() and await is_disconnected(self._context, port):
                await wait_for_local_link(self._context, self._staleness)
                return None, "is unreachable"
            info = await poll
        finally:
            poll.cancel()
        return info, "" if info else await self._diagnose_remote_sm(port)

    async def _request_handover(self, master_port: int) -> None:
        if get_loop_time() >= self._next_trap_144_at and not self._defers_to(master_port):
            await read_ports(self._context, np.array([self._context.fabric_state.local_port, master_port]))
            self._send_trap_144(master_port)
            self._next_trap_144_at = get_loop_time() + TRAP_144_INTERVAL_S

    async def _diagnose_remote_sm(self, port: int) -> str:
        """Return why the SM at `port`, whose poll timed out, has failed; or "" without positive evidence.

        An SMA may pause for seconds under a running master, so further timeouts prove nothing.
        """
        context = self._context
        await read_ports(context, np.array([context.fabric_state.local_port]))
        await wait_for_local_link(context, self._staleness)
        if await is_disconnected(context, port):
            return "is unreachable"
        ports = np.array([port])
        has_moved, node, info = await asyncio.gather(
            has_route_moved(context, port),
            context.smp_client.get(ports, SmpAttribute.NODE_INFO),
            context.smp_client.get(ports, SmpAttribute.PORT_INFO, context.fabric.port_number[ports]),
        )
        if has_moved or (node.ok[0] and NodeInfo(node.data[0]).port_guid != context.fabric.port_guid[port]):
            return "is unreachable"
        has_stopped = info.ok[0] and not PortInfo(info.data[0]).capability_mask & Capability.IS_SM
        return "has stopped (IsSM is clear)" if has_stopped else ""
