"""Assembles the SM's components on one local port."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ibweave.config.configuration import Configuration
from ibweave.events import EventLog
from ibweave.events.types import SmStateChanged
from ibweave.fabric.model import NONE
from ibweave.fabric.port_directory import FabricPortDirectory
from ibweave.routing.jobs.job import Job
from ibweave.sm.configure.lid_allocator import LidAllocator
from ibweave.sm.configure.ports.end_port_settings import EndPortSettings
from ibweave.sm.configure.sa_state import SaState
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.discovery.trap_handler import TrapHandler
from ibweave.sm.election.handover import Handover
from ibweave.sm.election.master_role import MasterRole
from ibweave.sm.election.passive_roles import PassiveRoles
from ibweave.sm.election.sminfo_handler import handle_sminfo_request
from ibweave.sm.election.state_machine import SmStateMachine
from ibweave.sm.election.trap_144 import Trap144Backoff, build_trap_144
from ibweave.sm.health.fault_history import FaultHistory
from ibweave.sm.master_loop import MasterLoop
from ibweave.sm.quarantine import Quarantine
from ibweave.sm.replication.status import ReplicationStatus
from ibweave.sm.replication.supervisor import ReplicationSupervisor
from ibweave.sm.smp.client import SmpClient
from ibweave.sm.smp.mkey_store import MKeyStore
from ibweave.sm.state.fabric_state import FabricState
from ibweave.sm.state.sl_store import SlStore
from ibweave.sm.state.staleness import Staleness
from ibweave.sm.status import StatusPublisher
from ibweave.storage.state_files import StateFileStore
from ibweave.subnet.replicated_state import ReplicatedState
from ibweave.subnet.sa_interface import SubnetAdministrator
from ibweave.transport.port import Port, Registration
from ibweave.transport.request_window import RequestWindow, WindowLimits
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.smp import PortInfo, PortState, SMInfo, Smp, SmpAttribute, SMState
from ibweave.wire.umad import HEADER_SIZE, PACKET_SIZE

REGISTRATIONS = (
    Registration(MadClass.DIRECTED, 1, (Method.GET, Method.SET)),
    Registration(MadClass.LID_ROUTED, 1, (Method.GET, Method.SET, Method.TRAP)),
)


class SubnetManager:
    """Create it in the event loop's thread, and call all methods except `notify_sa_changes` from that thread."""

    def __init__(
        self, port: Port, config: Configuration, event_log: EventLog, store: StateFileStore, sa: SubnetAdministrator
    ) -> None:
        options = config.options
        self._config = config
        self._port = port
        self._store = store
        self._sa = sa
        self._loop = asyncio.get_running_loop()
        self._channel = port.open(*REGISTRATIONS)
        limits = WindowLimits(options.max_wire_smps, options.transaction_timeout, options.transaction_retries)
        window = RequestWindow(self._channel, limits, self._handle_request)
        self.smp_counters = window.counters

        fabric_state = FabricState()
        m_key_store = MKeyStore(store, options.m_key_lookup)
        self._lid_allocator = LidAllocator(store)
        m_key_store.add_candidates([options.m_key])
        smp_client = SmpClient(window, self._channel.get_agent_id(MadClass.DIRECTED), fabric_state, m_key_store)
        quarantine = Quarantine(fabric_state, smp_client, event_log)
        self._context = context = SmContext(
            lambda: self._config, event_log, fabric_state, m_key_store, smp_client, quarantine, asyncio.Event()
        )
        fabric_state.set_node_names(config.names)

        event_log.port_directory = FabricPortDirectory(lambda: context.fabric)
        self.drained_ports: frozenset[tuple[int, int]] = frozenset()  # see `set_drained_ports`
        self.jobs: tuple[Job, ...] = ()  # see `set_jobs`
        self.on_ports_reinitialized: Callable[[list[int]], None] = lambda ports: None  # they came up or were reset
        self._sa_state = SaState()
        self.status_publisher = StatusPublisher(event_log)
        self.status_publisher.listeners.append(self._disable_sa_unless_master)
        self._staleness = Staleness()
        self._end_port_settings = EndPortSettings()
        self._remote_sms = RemoteSmTable(context, self.get_local_sm_info)
        self.replication = ReplicationSupervisor(
            context,
            self.status_publisher,
            self._remote_sms,
            self._lid_allocator,
            store,
            self.get_local_sm_info,
            self._staleness,
        )
        self._replicator = self.replication.replicator
        self.trap_handler = TrapHandler(context, self._remote_sms, sa, self._send_packet)
        self.trap_handler.on_unknown_source_lid = self._request_sweep
        self.trap_handler.on_port_change = self._request_port_read
        self._fault_history = FaultHistory(fabric_state, event_log, self.status_publisher, store)
        self.add_replicated_state(self._fault_history.alarms)
        self.add_replicated_state(self._fault_history.links)
        self._sl_store = SlStore(store, event_log)
        self.add_replicated_state(self._sl_store)

        self._state_machine = SmStateMachine(context, self.status_publisher, self._replicator)
        election = context, self._state_machine, self._remote_sms, self._replicator
        self._trap_144_backoff = Trap144Backoff()
        self._handover = Handover(*election)
        self._passive_roles = PassiveRoles(
            *election, self._handover, self.status_publisher, self._send_trap_144, self._staleness
        )
        self._master_role = MasterRole(
            *election, self._handover, self.create_master_loop, self._send_trap_144, self._staleness
        )

    @property
    def config(self) -> Configuration:
        return self._config

    @property
    def context(self) -> SmContext:
        return self._context

    @property
    def remote_sms(self) -> RemoteSmTable:
        return self._remote_sms

    def create_master_loop(self) -> MasterLoop:
        """Return the loop for a new master epoch. A dry run calls it in place of `run`, and so joins no election."""
        link_history = self._fault_history.restore()
        return MasterLoop(
            self._context,
            self._lid_allocator,
            self._remote_sms,
            self._sa,
            self.status_publisher,
            self._sa_state,
            lambda: self.drained_ports,
            lambda ports: self.on_ports_reinitialized(ports),
            link_history,
            self._staleness,
            self._end_port_settings,
            self._sl_store,
            lambda: self.jobs,
        )

    def get_local_sm_info(self) -> SMInfo:
        context = self._context
        state_machine = self._state_machine
        return SMInfo(
            SMInfo.pack(
                guid=self._port.guid if context.fabric_state.local_port == NONE else context.local_guid,
                sm_key=context.options.sm_key,
                activity=(self.smp_counters.requests + int(self._loop.time())) & 0xFFFFFFFF,
                priority=context.options.sm_priority,
                state=state_machine.state.advertised,
            )
        )

    def get_all_sm_info(self) -> list[SMInfo]:
        """Return the SMInfo of this SM and of every remote SM that responds."""
        return list(self._remote_sms.get_all_sm_info().values())

    async def is_managed_by_remote_sm(self) -> bool:
        """Return whether the local port is Active with another port's MasterSMLID. It needs no discovery."""
        replies, _ = await self._context.smp_client.get_local_attribute(SmpAttribute.PORT_INFO)
        info = PortInfo(replies.data[0])
        return bool(replies.ok[0]) and info.state == PortState.ACTIVE and info.sm_lid not in (0, info.lid)

    async def run(self) -> None:
        """Run until cancelled. IsSM must already be set on the port."""
        self._context.event_log.publish(SmStateChanged(SMState.DISCOVERING))
        roles = {
            SMState.DISCOVERING: self._passive_roles.run_discovering,
            SMState.STANDBY: self._passive_roles.run_standby,
            SMState.NOT_ACTIVE: self._passive_roles.run_not_active,
            SMState.MASTER: self._master_role.run,
        }
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run_writer())
            tasks.create_task(self._fault_history.run())
            tasks.create_task(self.replication.run_replication())
            await self._state_machine.run(roles, self._master_role.handle_failure)

    async def step_down(self) -> None:
        """Hand over to the best standby and flush the state files. Call it on shutdown, before cancelling `run`."""
        await self._fault_history.save()
        await self._handover.hand_over_for_shutdown()
        await self._store.flush()

    async def hand_over(self, guid: int | None = None) -> int:
        """Hand over to the standby `guid`, or the best one, and return its GUID. This SM does not preempt it."""
        return await self._handover.hand_over_on_request(guid)

    def notify_sa_changes(self) -> None:
        """Wake the master loop to apply the SA's pending changes. Thread-safe."""
        if not self._context.wakeup_event.is_set():
            self._loop.call_soon_threadsafe(self._context.wakeup_event.set)

    def set_config(self, config: Configuration) -> None:
        """Apply `config`. Only the differences are written; `wait_until_idle` waits for that."""
        self._config = config
        self._context.m_key_store.add_candidates([config.options.m_key])
        self._wake_master()

    def force_client_reregister(self) -> None:
        """Set ClientReregister despite no_clients_rereg, because the SA database could not be restored."""
        self._end_port_settings.force_client_reregister = True

    def set_drained_ports(self, ports: frozenset[tuple[int, int]]) -> None:
        """Keep routes off the links at `ports`: (switch GUID, port number) pairs, with 0 for the whole switch."""
        if ports != self.drained_ports:
            self.drained_ports = ports
            self._wake_master()

    def set_jobs(self, jobs: tuple[Job, ...]) -> None:
        """Tune routes for `jobs`, which have unique names, in the background. See `Snapshot.job_shares`."""
        if jobs != self.jobs:
            self.jobs = jobs
            self._context.wakeup_event.set()

    def get_known_peers(self) -> Ints:
        """Return, by port, the remote port of its link, up or down. The array is replaced, never modified."""
        return self._context.fabric_state.known_peer

    async def forget_links(self, port: int) -> int:
        """Forget the down link at `port`, or all of its node's for port number 0. Return the count of links."""
        if link_count := self._context.fabric_state.forget_links(port):
            self._wake_master()
            await self._fault_history.save()
            if not await self._fault_history.links.flush():
                raise OperatorError(
                    "The links were removed, but the change could not be saved", "See IW406 in `ibweave status`"
                )
        return link_count

    async def run_heavy_sweep(self) -> None:
        """Read the whole fabric again, tables included, and repair any difference."""
        if master_loop := self._state_machine.master_loop:
            await master_loop.sweep_scheduler.sweep_fabric(heavy=True)
            self._wake_master()
            await self.wait_until_idle()

    async def rebalance_routes(self) -> int | None:
        """Converge to fresh routes now. Return the count of changed LFT blocks, or None if a change interrupted it."""
        master_loop = self._state_machine.master_loop
        return await master_loop.rebalancer.rebalance_now() if master_loop else None

    async def wait_until_idle(self) -> None:
        """Wait until all changes requested so far have been written to the devices, or have failed."""
        await self.status_publisher.wait_until_idle()

    def add_replicated_state(self, state: ReplicatedState) -> None:
        """Synchronise `state` with the other SMs. Call it before `run`."""
        self._replicator.add_state(state)

    async def wait_until_replicated(self) -> ReplicationStatus:
        """Wait until every reachable standby has the current state on disk, or makes no progress."""
        status = await self._replicator.wait_for_acknowledgements()
        self.replication.update_alarms()
        return status

    def get_replication_status(self) -> ReplicationStatus:
        return self._replicator.get_status()

    def _wake_master(self) -> None:
        if self._state_machine.master_loop:
            self.status_publisher.set_busy()
            self._replicator.announce_change()
        self._context.wakeup_event.set()

    def _request_port_read(self, end_port: int) -> None:
        if master_loop := self._state_machine.master_loop:
            master_loop.port_change_reader.request_read(end_port)

    def _request_sweep(self) -> None:
        if master_loop := self._state_machine.master_loop:
            master_loop.sweep_scheduler.sweep_requested.set()

    def _disable_sa_unless_master(self) -> None:
        if self.status_publisher.current.state != SMState.MASTER:
            self._sa.publish_snapshot(None)
            self._sa_state.clear()

    def _send_packet(self, packet: bytes) -> None:
        with suppress(OSError):  # the requester retries
            self._channel.send(packet)

    def _handle_request(self, packet: bytes) -> None:
        packet = packet.ljust(PACKET_SIZE, b"\0")
        smp = Smp(packet[HEADER_SIZE:])
        try:
            if smp.method == Method.TRAP and smp.attribute == SmpAttribute.NOTICE and self._state_machine.master_loop:
                self.trap_handler.handle_trap(packet)
            elif smp.method in (Method.GET, Method.SET) and smp.attribute == SmpAttribute.SM_INFO:
                components = self._context, self._state_machine, self._remote_sms, self._replicator
                if reply := handle_sminfo_request(packet, self.get_local_sm_info(), *components):
                    self._send_packet(reply)
        except Exception as error:
            self._context.event_log.log_internal_error("handling an SMP", error)

    def _send_trap_144(self, master_port: int) -> None:
        agent = self._channel.get_agent_id(MadClass.LID_ROUTED)
        packet = build_trap_144(self._context, master_port, agent, self.smp_counters.requests)
        if packet and (self._replicator.is_ibweave(master_port) or self._trap_144_backoff.try_acquire(master_port)):
            self._send_packet(packet)
