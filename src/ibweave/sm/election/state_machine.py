"""Applies the table of `transitions`, and runs the coroutine of the current role."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.discovery import LocalPortTimeoutError
from ibweave.sm.election.transitions import FAILED_STATES, INTERNAL_EVENTS, TRANSITIONS, ElectionEvent, ElectionState
from ibweave.sm.master_loop import MasterLoop
from ibweave.sm.replication.replicator import Replicator
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.status import StatusPublisher
from ibweave.wire.smp import SMState

FAILURE_RETRY_DELAY_S = 5.0


class SmStateMachine:
    def __init__(self, context: SmContext, status_publisher: StatusPublisher, replicator: Replicator) -> None:
        self._context = context
        self._status_publisher = status_publisher
        self._replicator = replicator
        self._role_task: asyncio.Task[None] | None = None  # None once it has been cancelled
        self.state = ElectionState.NOT_ACTIVE if context.options.sm_inactive else ElectionState.DISCOVERING
        self.remote_sm_port = NONE  # the SM that a standby polls, or that handed over to this SM
        self.has_early_handover = False  # a HANDOVER arrived in the DISCOVERING role, so a master may have resigned
        self.master_loop: MasterLoop | None = None  # set by the MASTER role
        self.step_down_error: Exception | None = None  # the cause of the last FAILURE_LIMIT_REACHED

    def dispatch_event(self, event: ElectionEvent, remote_sm_port: int = NONE) -> bool:
        """Apply `event`, which concerns the SM at `remote_sm_port`. Return whether it is valid in this state."""
        if event not in TRANSITIONS[self.state]:
            return False
        self.state = TRANSITIONS[self.state][event]
        if event not in INTERNAL_EVENTS:
            self.remote_sm_port = remote_sm_port
            self._cancel_role_task()  # at once, so that it produces no event for the new state
        return True

    async def run(
        self,
        run_role: Mapping[SMState, Callable[[], Awaitable[None]]],
        handle_master_failure: Callable[[Exception], Awaitable[None]],
    ) -> None:
        """Run until cancelled. Each coroutine of `run_role` runs until an event that is not internal cancels it."""
        while True:
            self._enter_role()
            task = asyncio.create_task(self._run_role(run_role[self.state.role], handle_master_failure))
            self._role_task = task
            try:
                await asyncio.wait([task])
            finally:
                self._cancel_role_task()
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    def _cancel_role_task(self) -> None:
        if self._role_task:
            self._role_task.cancel()
            self._role_task = None

    def _enter_role(self) -> None:
        context = self._context
        role = self.state.role
        self.master_loop = None
        if self.state not in FAILED_STATES:
            context.event_log.set_active_alarms(error_codes.MASTER_FAILED, {})
        self._replicator.start_epoch()
        if role != SMState.STANDBY:
            context.event_log.set_active_alarms(error_codes.CONFIGURATIONS_DIFFER, {})
        if role != SMState.MASTER:
            context.event_log.withdraw_alarms(error_codes.FABRIC_CODE_NUMBERS)
            # Another SM configures the ports from now on, so a change to them is not configuration drift.
            context.fabric_state.set_pending(np.flatnonzero(context.fabric.present), PendingWork.WRITE_PORT_INFO)
        master_port = context.fabric_state.local_port if role == SMState.MASTER else self.remote_sm_port
        self._status_publisher.enter_state(
            role, None if master_port == NONE else int(context.fabric.port_guid[master_port])
        )

    async def _run_role(
        self, run: Callable[[], Awaitable[None]], handle_master_failure: Callable[[Exception], Awaitable[None]]
    ) -> None:
        """Await `run`. If it raises, log the error, and dispatch RETRY_DUE after a delay."""
        role = self.state.role
        try:
            await run()
            return
        except Exception as caught:
            error = caught
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, LocalPortTimeoutError):
                self._context.event_log.log_problem(error_codes.SMP_TIMEOUT, "An SMP to the SM's local port timed out")
            else:
                self._context.event_log.log_internal_error(f"in the {role.name} state", error)
        if self._role_task is not asyncio.current_task():  # it raised while being cancelled
            return
        if role == SMState.MASTER:
            await handle_master_failure(error)
        await asyncio.sleep(FAILURE_RETRY_DELAY_S)
        self.dispatch_event(ElectionEvent.RETRY_DUE)
