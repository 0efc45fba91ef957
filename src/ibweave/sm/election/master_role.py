"""The coroutine of the MASTER role: runs the master loop, resolves conflicts, and steps down after failures."""

import asyncio
from collections.abc import Callable

import numpy as np

from ibweave.events import Alarm
from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.attributes.route_check import resend_on_route_change
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.election.handover import Handover
from ibweave.sm.election.passive_roles import STANDBY_POLL_INTERVAL_S, SUCCESSION_TIMEOUT_S
from ibweave.sm.election.rediscovery import rediscover_fabric
from ibweave.sm.election.state_machine import SmStateMachine
from ibweave.sm.election.transitions import ElectionEvent, ElectionState
from ibweave.sm.master_loop import MasterLoop
from ibweave.sm.replication.replicator import Replicator
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.state.staleness import Staleness
from ibweave.util.clock import get_loop_time, wait_for_event
from ibweave.wire.smp import SMControl, SMState

MASTER_POLL_INTERVAL_S = 2.0
MAX_MASTER_FAILURES = 3  # within FAILURE_WINDOW_S, after which the master steps down
FAILURE_WINDOW_S = 300.0


class MasterRole:
    def __init__(
        self,
        context: SmContext,
        state_machine: SmStateMachine,
        remote_sms: RemoteSmTable,
        replicator: Replicator,
        handover: Handover,
        create_master_loop: Callable[[], MasterLoop],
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
        self._create_master_loop = create_master_loop
        self._failure_times: list[float] = []  # of recent exceptions
        self._conflict_started_at: dict[int, float] = {}  # by the other master's port
        self._handover_received_at = -np.inf

    async def run(self) -> None:
        state_machine = self._state_machine
        if state_machine.state is ElectionState.TAKING_OVER:
            await self._take_over(state_machine.remote_sm_port)
        master_loop = self._create_master_loop()
        state_machine.master_loop = master_loop
        async with asyncio.TaskGroup() as tasks:
            background_tasks = [
                tasks.create_task(master_loop.run_background_tasks()),
                tasks.create_task(self._poll_remote_sms()),
            ]
            await master_loop.run(self._wait_until_writable)
            for task in background_tasks:
                task.cancel()
        state_machine.dispatch_event(ElectionEvent.LOCAL_LINK_DOWN)

    async def handle_failure(self, error: Exception) -> None:
        """Count an exception of `run`, and step down at the limit if another SM may be able to take over."""
        self._failure_times = [time for time in self._failure_times if time > get_loop_time() - FAILURE_WINDOW_S]
        self._failure_times.append(get_loop_time())
        may_have_standby = not self._remote_sms.is_complete or self._remote_sms.get_ports_in_state(SMState.STANDBY)
        if len(self._failure_times) >= MAX_MASTER_FAILURES and may_have_standby:
            await self._step_down_after_failures(error)

    async def _step_down_after_failures(self, last_error: Exception) -> None:
        """Hand over if possible. Otherwise advertise NOT_ACTIVE, which makes a polling standby take over."""
        event_log = self._context.event_log
        text = f"This SM stepped down after {len(self._failure_times)} failures as master; last error: {last_error!r}"
        event_log.set_active_alarms(error_codes.MASTER_FAILED, {None: Alarm(text)})
        self._state_machine.step_down_error = last_error
        self._state_machine.dispatch_event(ElectionEvent.FAILURE_LIMIT_REACHED)
        self._failure_times = []
        try:
            for port in self._handover.list_standbys():
                if await self._handover.hand_over(port):
                    return
        except Exception as error:
            event_log.log_internal_error("handing over", error)
        await asyncio.sleep(SUCCESSION_TIMEOUT_S)
        self._state_machine.dispatch_event(ElectionEvent.RETRY_DUE)

    async def _take_over(self, former_master_port: int) -> None:
        if former_master_port != NONE:
            self._handover_received_at = get_loop_time()
            await resend_on_route_change(
                self._context,
                former_master_port,
                lambda: self._handover.send_sminfo_set(former_master_port, SMControl.ACKNOWLEDGE),
            )
        await rediscover_fabric(self._context, self._remote_sms, self._staleness)
        self._state_machine.dispatch_event(ElectionEvent.FABRIC_DISCOVERED)

    async def _poll_remote_sms(self) -> None:
        context = self._context
        remote_sms = self._remote_sms
        while True:
            await asyncio.sleep(
                STANDBY_POLL_INTERVAL_S
                if remote_sms.get_ports_in_state(SMState.DISCOVERING)
                else MASTER_POLL_INTERVAL_S
            )
            if remote_sms.sm_info_by_port and await remote_sms.refresh_sm_info(
                ports := np.array(list(remote_sms.sm_info_by_port))
            ):
                # An SM that timed out may have cleared IsSM.
                context.fabric_state.set_pending(ports, PendingWork.READ_PORT_INFO)
                context.fabric_state.record_remote_sm_change()
                context.wakeup_event.set()

    async def _wait_until_writable(self) -> None:
        """Resolve master conflicts and merge the state of every new peer, before the master writes anything."""
        await self._resolve_master_conflict()
        await self._replicator.catch_up()

    async def _resolve_master_conflict(self) -> None:
        """Hand over to a higher-ranked SM, or wait for lower-ranked masters to hand over to this SM."""
        context = self._context
        remote_sms = self._remote_sms
        timeout_s = context.options.sminfo_polling_timeout / 1000
        if await remote_sms.refresh_sm_info():
            context.fabric_state.record_remote_sm_change()
        remote_sms.is_complete = True
        while remote_sms.sm_info_by_port:
            candidates = remote_sms.get_ports_in_state(SMState.MASTER, SMState.STANDBY, SMState.DISCOVERING)
            for port in filter(remote_sms.has_higher_priority, candidates):
                if await self._is_identified(port) and await self._handover.hand_over_by_rank(port):
                    await asyncio.Future()  # the event has cancelled this task
            other_masters = remote_sms.get_ports_in_state(SMState.MASTER)
            former_masters = self._conflict_started_at.keys() - other_masters
            self._conflict_started_at = {
                port: self._conflict_started_at.get(port, get_loop_time()) for port in other_masters
            }
            if former_masters:
                self._state_machine.dispatch_event(ElectionEvent.CONFLICT_ENDED)
                await asyncio.Future()
            if all(get_loop_time() > since + timeout_s for since in self._conflict_started_at.values()):
                return
            for port in other_masters:
                self._send_trap_144(port)
            await wait_for_event(context.wakeup_event, STANDBY_POLL_INTERVAL_S)
            await remote_sms.refresh_sm_info(np.array(other_masters))

    async def _is_identified(self, port: int) -> bool:
        """Return False while the SM at `port` may be a 0.1.0 standby, which resembles OpenSM until it polls this SM."""
        is_master = port in self._remote_sms.get_ports_in_state(SMState.MASTER)
        if is_master or get_loop_time() > self._handover_received_at + SUCCESSION_TIMEOUT_S:
            return True
        await self._replicator.catch_up()
        return self._replicator.is_ibweave(port)
