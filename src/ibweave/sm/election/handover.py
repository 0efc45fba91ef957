"""Chooses a successor, and hands mastership over to it."""

import numpy as np

from ibweave.events.types import HandedOver
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable, get_required_sender_state
from ibweave.sm.election.state_machine import SmStateMachine
from ibweave.sm.election.transitions import ElectionEvent
from ibweave.sm.replication.replicator import Replicator
from ibweave.util.clock import get_loop_time
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import SMControl, SmpAttribute, SMState

HANDOVER_RETRY_INTERVAL_S = 10.0  # after an SM has rejected a handover


class Handover:
    def __init__(
        self, context: SmContext, state_machine: SmStateMachine, remote_sms: RemoteSmTable, replicator: Replicator
    ) -> None:
        self._context = context
        self._state_machine = state_machine
        self._remote_sms = remote_sms
        self._replicator = replicator
        self._rejected_at: dict[tuple[int, bool], float] = {}  # by port, and whether it was DISCOVERING

    def list_successors(self) -> list[int]:
        """Return the ports of the candidates, best first. A resigned SM advertises NOT_ACTIVE, but accepts."""
        ports = self.list_standbys() + self._remote_sms.get_ports_in_state(SMState.NOT_ACTIVE)
        return sorted(ports, key=lambda port: not self._replicator.has_replica(port))

    def list_standbys(self) -> list[int]:
        """Return the ports of the trusted standbys: first those with this SM's state, then by rank."""
        replicator = self._replicator
        ports = self._remote_sms.get_ports_in_state(SMState.STANDBY)
        return sorted(ports, key=lambda port: (not replicator.has_replica(port), replicator.cannot_replicate(port)))

    async def hand_over_on_request(self, guid: int | None) -> int:
        """Hand over to the standby `guid`, or the best one, and return its GUID. Raises OperatorError."""
        guids = self._context.fabric.port_guid
        standbys = [port for port in self.list_successors() if guid in (None, int(guids[port]))]
        if not self._state_machine.master_loop:
            raise OperatorError("This SM is not the master", "Run the command on the master; see `ibweave status`")
        if not standbys:
            raise OperatorError("There is no such trusted standby", "`ibweave status` lists the SMs")
        if not await self.hand_over(standbys[0]):
            cause = f"SM {format_guid(guids[standbys[0]])} rejected the handover"
            raise OperatorError(cause, "See that SM's log")
        return int(guids[standbys[0]])

    async def hand_over_for_shutdown(self) -> None:
        if self._state_machine.master_loop:
            for port in self.list_successors():
                if await self.hand_over(port):
                    self._state_machine.dispatch_event(ElectionEvent.SHUTDOWN, port)
                    return

    async def hand_over_by_rank(self, port: int) -> bool:
        """Hand over to the higher-ranked SM at `port`, unless it rejected recently or would lose the state."""
        is_discovering = self._is_in_state(port, SMState.DISCOVERING)
        if get_loop_time() <= self._rejected_at.get((port, is_discovering), -np.inf) + HANDOVER_RETRY_INTERVAL_S:
            return False
        if self._would_lose_state(port):
            return False
        await self._wait_for_replication(port)
        return not self._would_lose_state(port) and await self._send_handover(port, is_outranked=True)

    async def hand_over(self, port: int) -> bool:
        """Hand over to the SM at `port`, whatever its rank. Return whether it accepted."""
        is_outranked = self._remote_sms.has_higher_priority(port)  # before any await, which may change the table
        await self._wait_for_replication(port)
        return await self._send_handover(port, is_outranked)

    async def send_sminfo_set(self, port: int, control: SMControl) -> bool:
        context = self._context
        local_info = self._remote_sms.get_all_sm_info()[context.fabric_state.local_port]
        info = local_info.replace(state=get_required_sender_state(control))
        data = np.frombuffer(info, np.uint8)[None]
        return bool((await context.smp_client.set(np.array([port]), SmpAttribute.SM_INFO, control, data)).ok[0])

    def _is_in_state(self, port: int, state: SMState) -> bool:
        return port in self._remote_sms.get_ports_in_state(state)

    def _would_lose_state(self, port: int) -> bool:
        """A second master is exempt: two masters do more harm than the loss."""
        return not self._is_in_state(port, SMState.MASTER) and self._replicator.cannot_replicate(port)

    async def _wait_for_replication(self, port: int) -> None:
        # A DISCOVERING SM pulls this SM's state before it advertises STANDBY.
        if not self._is_in_state(port, SMState.DISCOVERING):
            await self._replicator.wait_for_acknowledgements(int(self._context.fabric.port_guid[port]))

    async def _send_handover(self, port: int, is_outranked: bool) -> bool:
        context = self._context
        is_discovering = self._is_in_state(port, SMState.DISCOVERING)
        if not is_outranked:
            started, accepted = ElectionEvent.RESIGNATION_STARTED, ElectionEvent.HANDOVER_ACCEPTED
        elif is_discovering:
            started, accepted = ElectionEvent.EARLY_HANDOVER_STARTED, ElectionEvent.EARLY_HANDOVER_ACCEPTED
        else:
            started, accepted = ElectionEvent.HANDOVER_STARTED, ElectionEvent.HANDOVER_ACCEPTED
        if not self._state_machine.dispatch_event(started):
            return False
        is_accepted = False
        try:
            is_accepted = await self.send_sminfo_set(port, SMControl.HANDOVER)
            if not is_accepted:  # the reply may have been lost
                await self._remote_sms.refresh_sm_info(np.array([port]))
                is_accepted = self._is_in_state(port, SMState.MASTER)
        finally:
            self._state_machine.dispatch_event(accepted if is_accepted else ElectionEvent.HANDOVER_REJECTED, port)
        if is_accepted:
            context.event_log.publish(HandedOver(*context.event_log.get_port_ids([port])))
        else:
            self._rejected_at[port, is_discovering] = get_loop_time()
        return is_accepted
