"""The master SM's loop: discover, route, verify, program, publish.

A `MasterLoop` lives for one master epoch, and starts with no knowledge of the devices' tables.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import Fabric
from ibweave.routing.jobs.job import Job
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.sm.attributes.port_info import get_port_info, is_local_link_down
from ibweave.sm.attributes.switch_info import initialize_switches
from ibweave.sm.configure.adaptive_routing import AdaptiveRoutingProgrammer
from ibweave.sm.configure.guid_info import GuidInfoProgrammer
from ibweave.sm.configure.lft import LftProgrammer
from ibweave.sm.configure.lid_allocator import LidAllocator
from ibweave.sm.configure.lid_assignment import assign_lids
from ibweave.sm.configure.mft import MftProgrammer
from ibweave.sm.configure.pkeys.programmer import PKeyProgrammer
from ibweave.sm.configure.pkeys.snapshot import replace_pkeys
from ibweave.sm.configure.ports.end_port_settings import EndPortSettings
from ibweave.sm.configure.ports.port_config import (
    PortInfoChanges,
    compute_port_info,
    configure_ports,
    get_deferred_reregister_ports,
    update_sm_sl,
)
from ibweave.sm.configure.ports.port_state import activate_ports, arm_ports, get_inactive_ports
from ibweave.sm.configure.programmer import PassInputs, Phase, TablePass, TableProgrammer
from ibweave.sm.configure.qos.programmer import QosProgrammer
from ibweave.sm.configure.registry import SmComponents, create_programmers
from ibweave.sm.configure.sa_state import SaState
from ibweave.sm.configure.switch_config import configure_switches
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.discovery import discover_fabric
from ibweave.sm.discovery.port_changes import PortChangeReader
from ibweave.sm.discovery.recabling import (
    RouteLinks,
    get_route_links,
    invalidate_if_recabled,
    verify_inactive_route_links,
)
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.discovery.sweep import SweepScheduler
from ibweave.sm.health.link_dampening import LinkDampener
from ibweave.sm.health.link_history import LinkHistory
from ibweave.sm.job_overlay import JobOverlay
from ibweave.sm.rebalancer import Rebalancer
from ibweave.sm.route_worker import RouteWorker
from ibweave.sm.state.fabric_state import DISCOVERY_WORK, PendingWork
from ibweave.sm.state.sl_store import SlStore
from ibweave.sm.state.staleness import Staleness
from ibweave.sm.status import StatusPublisher
from ibweave.subnet.sa_interface import SubnetAdministrator
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.clock import get_loop_time, wait_for_event
from ibweave.wire.smp import PortInfo, PortState

LOCAL_PORT_POLL_INTERVAL_S = 1.0  # the local port sends no trap for its own link, so it is polled
MAX_IDLE_S = 10.0  # by then alarms may have expired, or a rejected handover be due for a retry
MAX_PASSES_WITHOUT_REPORT = 3  # consecutive passes after which the subnet state is reported anyway
MAX_PASS_DELAY_S = 0.5
WORK_WITHOUT_ROUTES = PendingWork.WRITE_PKEYS | PendingWork.READ_LFT | PendingWork.READ_MFT | PendingWork.READ_AR_INFO


class PassPlan(NamedTuple):
    table_changes: dict[TableProgrammer[Any], Any]
    port_info_changes: PortInfoChanges
    has_routing_failed: bool


class MasterLoop:
    def __init__(
        self,
        context: SmContext,
        lid_allocator: LidAllocator,
        remote_sms: RemoteSmTable,
        sa: SubnetAdministrator,
        status_publisher: StatusPublisher,
        sa_state: SaState,
        get_drains: Callable[[], frozenset[tuple[int, int]]],
        on_ports_reinitialized: Callable[[list[int]], None],
        link_history: LinkHistory,
        staleness: Staleness,
        end_port_settings: EndPortSettings,
        sl_store: SlStore,
        get_jobs: Callable[[], tuple[Job, ...]],
    ) -> None:
        self._get_drains = get_drains
        self._on_ports_reinitialized = on_ports_reinitialized
        self._end_port_settings = end_port_settings
        self._context = context
        self._lid_allocator = lid_allocator
        self._remote_sms = remote_sms
        self._sa = sa
        self._status_publisher = status_publisher
        self._link_dampener = LinkDampener(context.fabric_state, context.quarantine, context.event_log, link_history)
        self.rebalancer = Rebalancer(context, status_publisher)
        self._route_worker = RouteWorker(context, self.rebalancer, sl_store)
        self._job_overlay = JobOverlay(context, get_jobs)
        self._programmers = create_programmers(SmComponents(context, staleness, status_publisher, sa_state))
        # Snapshots, port activation and the SA's requests depend on these particular tables.
        self._pkeys = self._programmers.get_by_type(PKeyProgrammer)
        self._qos = self._programmers.get_by_type(QosProgrammer)
        self._lft = self._programmers.get_by_type(LftProgrammer)
        self._mft = self._programmers.get_by_type(MftProgrammer)
        self._guid_info = self._programmers.get_by_type(GuidInfoProgrammer)
        self.port_change_reader = PortChangeReader(context, remote_sms)
        self._adaptive_routing = self._programmers.get_by_type(AdaptiveRoutingProgrammer)
        self.sweep_scheduler = SweepScheduler(context, status_publisher, self._programmers)
        self._applied_config: Configuration | None = None  # None until the first pass has configured the ports
        self._applied_drains = self._get_drains()
        self._applied_revision = -1
        self._next_stable_time = np.inf
        self._used_route_links: RouteLinks | None = None  # of the last pass, until discovery has followed it

    async def run_background_tasks(self) -> None:
        """Run until cancelled, concurrently with `run`."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.sweep_scheduler.run())
            tasks.create_task(self.port_change_reader.run())
            tasks.create_task(self.rebalancer.run())
            tasks.create_task(self._job_overlay.run())
            tasks.create_task(self._adaptive_routing.run())
            tasks.create_task(self._run_background_phase())

    async def _run_background_phase(self) -> None:
        while True:
            await self._create_pass().run_phase(Phase.BACKGROUND)
            await self._guid_info.wait_for_due_blocks()

    def _create_pass(self) -> TablePass:
        return TablePass(self._programmers.members, PassInputs(self._context.config, self._context.fabric))

    async def run(self, resolve_master_conflict: Callable[[], Awaitable[None]]) -> None:
        """Run until the local link goes down. `resolve_master_conflict` blocks while another master exists."""
        context, status_publisher = self._context, self._status_publisher
        pass_count = 0
        while True:
            status_publisher.set_busy()
            await self._discover_fabric(resolve_master_conflict)
            if is_local_link_down(context.fabric_state):
                return
            sa_changes = self._sa.take_pending_changes()
            self._mft.update_groups(sa_changes.groups)
            if sa_changes.rejoin_ports:
                context.fabric_state.set_pending(
                    np.array(sa_changes.rejoin_ports), PendingWork.WRITE_PORT_INFO | PendingWork.CLIENT_REREGISTER
                )
            self._guid_info.submit_blocks(sa_changes.aliases)
            if self._is_out_of_date() or get_loop_time() >= self._next_stable_time:
                await self._run_pass()
            elif self._mft.has_work and status_publisher.current.snapshot:
                await self._update_trees(status_publisher.current.snapshot)
            elif (
                not len(context.fabric_state.get_pending_ports(DISCOVERY_WORK))
                and not context.fabric_state.has_deferred_work
            ):
                self._report_subnet_state()
                self._route_worker.start_engine_retry()
                self._job_overlay.start_tuning()
                status_publisher.set_idle()
                pass_count = 0
                await self._wait_for_work()
                continue
            if (pass_count := pass_count + 1) > MAX_PASSES_WITHOUT_REPORT:
                self._report_subnet_state()
                await wait_for_event(context.wakeup_event, min(0.001 * pass_count, MAX_PASS_DELAY_S))

    async def plan_pass(self) -> PassPlan:
        """Compute what the first pass would write to the discovered fabric. Sends only Gets."""
        context, table_pass = self._context, self._create_pass()
        await context.m_key_store.activate_key(context.options.m_key)
        self._assign_lids()
        await table_pass.plan_phase(Phase.BEFORE_ROUTING)
        await table_pass.plan_phase(Phase.DURING_ROUTING)
        usable_ports = self._link_dampener.get_usable_ports(self._get_drained_ports())
        routes = await self._route_worker.compute_routes(
            context.fabric.copy(), usable_ports, self._get_inherited_lfts()
        )
        update_sm_sl(context, self._end_port_settings, routes.result if routes else None)

        ports = context.fabric_state.get_pending_ports(PendingWork.WRITE_PORT_INFO)
        unchanged, desired = compute_port_info(
            context, ports, table_pass.changes[self._pkeys].compute_enforcement(), self._end_port_settings
        )
        if not self._route_worker.has_failed:
            configured_fabric = context.fabric.copy()
            configured_fabric.port_info[ports] = desired  # the QoS tables depend on OperationalVLs
            table_pass.inputs = PassInputs(context.config, configured_fabric, routes)
            for phase in Phase:
                if phase.value >= Phase.AFTER_ROUTING.value:
                    await table_pass.plan_phase(phase)
        self._link_dampener.report_link_changes(self._get_drained_ports())
        context.quarantine.update_alarms()
        return PassPlan(table_pass.changes, PortInfoChanges(ports, unchanged, desired), self._route_worker.has_failed)

    def _get_inherited_lfts(self) -> Rows | None:
        """Return the previous master's LFTs, if the first pass found that they carry traffic."""
        return self._lft.current if self._lft.has_read_foreign_lft and self._applied_config is None else None

    async def _wait_for_work(self) -> None:
        """Wait for a wakeup, a change of the local PortInfo, or the next timer expiry."""
        context, local_ports = self._context, np.array([self._context.fabric_state.local_port])
        deadline = min(get_loop_time() + MAX_IDLE_S, self._next_stable_time)
        while (
            not await wait_for_event(context.wakeup_event, min(LOCAL_PORT_POLL_INTERVAL_S, deadline - get_loop_time()))
            and get_loop_time() < deadline
        ):
            replies = await get_port_info(context, local_ports)
            if not replies.ok[0] or context.fabric_state.has_port_info_changed(local_ports, replies.data)[0]:
                return

    async def _discover_fabric(self, resolve_master_conflict: Callable[[], Awaitable[None]]) -> None:
        context = self._context
        checked_switches = None
        while True:
            await discover_fabric(context, checked_switches)
            links, self._used_route_links = self._used_route_links, None
            if links and invalidate_if_recabled(context.fabric_state, links):
                continue
            await resolve_master_conflict()
            if await context.m_key_store.activate_key(context.options.m_key):
                context.fabric_state.set_pending(context.fabric.get_end_ports(), PendingWork.WRITE_PORT_INFO)
            if not len(context.fabric_state.get_pending_ports(PendingWork.INIT_SWITCH_INFO)):
                return
            if checked_switches is None and self._applied_config is None and self._is_powering_on():
                self._assign_lids()
                self._route_worker.start_speculative_routing(
                    context.fabric.copy(), self._link_dampener.get_usable_ports(self._get_drained_ports())
                )
            checked_switches = await initialize_switches(context)

    def _is_powering_on(self) -> bool:
        fabric_state = self._context.fabric_state
        return not fabric_state.has_active_link(fabric_state.get_switch_management_ports()).any()

    def _is_out_of_date(self) -> bool:
        context = self._context
        # After a routing failure, the remaining work waits for a change that makes routing possible.
        runnable_work = WORK_WITHOUT_ROUTES if self._route_worker.has_failed else ~DISCOVERY_WORK
        return (
            context.fabric_state.revision != self._applied_revision
            or context.config is not self._applied_config
            or self._get_drains() != self._applied_drains
            or self._route_worker.has_retry_result
            or self.rebalancer.has_step
            or self._job_overlay.has_changes
            or self._programmers.has_drift
            or len(context.fabric_state.get_pending_ports(runnable_work)) > 0
        )

    async def _run_pass(self) -> None:
        """Configure the subnet once. If a switch fails, return early: the next pass resumes the pending work."""
        fabric_state, status_publisher = self._context.fabric_state, self._status_publisher
        self._applied_revision = -1  # until this pass completes
        self._programmers.has_drift = False
        self._used_route_links = get_route_links(fabric_state)
        table_pass = self._create_pass()
        if not await self._assign_lids_and_read_tables(table_pass):
            return
        topology_revision, fabric = fabric_state.topology_revision, fabric_state.fabric.copy()
        if not await self._route_and_configure_ports(table_pass, fabric, self._get_inherited_lfts()):
            return
        if self._route_worker.has_failed:
            if (
                fabric_state.topology_revision == topology_revision
            ):  # otherwise the failure was for an outdated topology
                self._applied_revision = fabric_state.revision
            return
        if fabric_state.topology_revision != topology_revision and self._have_isls_changed(fabric):
            return

        status_publisher.set_stage("Writing tables")
        self._on_ports_reinitialized(fabric_state.get_pending_ports(PendingWork.WRITE_QOS).tolist())
        routes = table_pass.inputs.routes
        update_sm_sl(self._context, self._end_port_settings, routes.result if routes else None)
        if not (await table_pass.run_phase(Phase.AFTER_ROUTING) and await self._write_forwarding_tables(table_pass)):
            return
        if not await verify_inactive_route_links(self._context):
            return
        await self._activate_and_publish()
        if fabric_state.topology_revision == topology_revision:
            self._applied_revision = fabric_state.revision

    async def _assign_lids_and_read_tables(self, table_pass: TablePass) -> bool:
        config = table_pass.inputs.config
        self._link_dampener.start_hold_downs()
        self._assign_lids()
        if config is not self._applied_config:
            await self._apply_config_change()
        self._status_publisher.set_stage("Reading tables")
        return await table_pass.run_phase(Phase.BEFORE_ROUTING)

    def _assign_lids(self) -> None:
        is_first_assignment = self._applied_config is None and not self._status_publisher.current.master_epoch
        assign_lids(
            self._context, self._lid_allocator, reassign=is_first_assignment and self._context.options.reassign_lids
        )

    async def _route_and_configure_ports(
        self, table_pass: TablePass, fabric: Fabric, inherited_lfts: Rows | None
    ) -> bool:
        """Add the routes to the inputs of `table_pass`. Return False if a programmer ended the pass."""
        config = table_pass.inputs.config
        status_publisher = self._status_publisher
        status_publisher.set_stage("Setting ports")
        usable_ports = self._link_dampener.get_usable_ports(self._get_drained_ports())
        self._applied_drains = self._get_drains()
        self._next_stable_time = self._link_dampener.get_next_stable_time()
        # Not a TaskGroup: an exception in routing must not cancel the P_Key writes before they are published.
        routing_task = asyncio.create_task(self._compute_routes(fabric, usable_ports, inherited_lfts))
        try:
            if not await self._write_pkeys(table_pass):
                return False
            await configure_ports(
                self._context,
                self._get_unconfigured_ports(in_use=False),
                self._pkeys.enforcement,
                self._end_port_settings,
                defer_reregister=True,
            )
            await arm_ports(self._context)
            self._applied_config = config
            status_publisher.set_stage("Routing")
            table_pass.inputs = replace(table_pass.inputs, routes=await routing_task)
            return True
        finally:
            routing_task.cancel()

    async def _compute_routes(self, fabric: Fabric, usable: Mask, inherited_lfts: Rows | None) -> VerifiedRoutes | None:
        base = await self._route_worker.compute_routes(fabric, usable, inherited_lfts)
        return await self._job_overlay.apply_pins(base, inherited_lfts)

    async def _write_pkeys(self, table_pass: TablePass) -> bool:
        """The SA gets the desired tables first, because a host joins a partition's groups as soon as it has the P_Key.

        The tables as written are published at once, whether or not the rest of the pass completes.
        """
        await table_pass.plan_phase(Phase.DURING_ROUTING)
        config, published = table_pass.inputs.config, self._status_publisher.current.snapshot
        announced = published
        if published and (changes := table_pass.changes.get(self._pkeys)):
            announced = replace_pkeys(published, config, changes.compute_final_tables(), self._context.fabric.present)
            if announced is not published:
                self._sa.publish_snapshot(announced)
        is_written = await table_pass.write_phase(Phase.DURING_ROUTING)
        if announced:
            written = replace_pkeys(announced, config, self._pkeys.current, self._context.fabric.present)
            if written is not published:
                self._publish_snapshot(written)
        return is_written

    async def _activate_and_publish(self) -> None:
        context = self._context
        self._status_publisher.set_stage("Activating")
        ports = get_inactive_ports(context)
        self._sa.handle_port_reset(context.fabric_state.filter_ca_ports(ports))
        await activate_ports(context, ports)

        # Active ports get the new MasterSMLID and ClientReregister only after the SA can answer them.
        in_use = np.union1d(self._get_unconfigured_ports(in_use=True), get_deferred_reregister_ports(context))
        if len(in_use):
            self._publish_current_state()
            await configure_ports(context, in_use, self._pkeys.enforcement, self._end_port_settings)
        self._publish_current_state()

    async def _apply_config_change(self) -> None:
        context, fabric_state, fabric = self._context, self._context.fabric_state, self._context.fabric
        fabric_state.set_node_names(context.config.names)
        if self._applied_config is not None and self._applied_config.options != context.options:
            fabric_state.set_pending(
                np.union1d(fabric.get_end_ports(), fabric.get_linked_ports()), PendingWork.WRITE_PORT_INFO
            )
            await configure_switches(context)

    def _get_unconfigured_ports(self, in_use: bool) -> Ints:
        """Return the ports with a pending PortInfo Set: if `in_use`, Active CAs that keep their LID; else the rest."""
        fabric_state, fabric = self._context.fabric_state, self._context.fabric
        ports = fabric_state.get_pending_ports(PendingWork.WRITE_PORT_INFO)
        is_in_use = (
            ~fabric.is_switch_port(ports)
            & (ports != fabric_state.local_port)
            & (fabric_state.get_port_states(ports) == PortState.ACTIVE)
        )
        is_in_use &= PortInfo.lid.get_column(fabric.port_info[ports]) == fabric.lid[ports]
        return ports.compress(is_in_use == in_use)

    def _have_isls_changed(self, routed_fabric: Fabric) -> bool:
        """Return whether any ISL differs from `routed_fabric`. A lost CA link can wait for the next pass."""
        fabric = self._context.fabric
        changed = np.flatnonzero(fabric.peer != routed_fabric.peer)
        return bool((fabric.is_switch_port(changed) & fabric.is_switch_port(routed_fabric.peer[changed])).any())

    async def _write_forwarding_tables(self, table_pass: TablePass) -> bool:
        lft, mft, context = self._lft, self._mft, self._context
        routes = table_pass.inputs.routes
        carries_traffic = not lft.is_cold()
        if not await table_pass.run_phase(Phase.BEFORE_FORWARDING):
            return False
        if routes and carries_traffic:  # activate ISLs before routes move onto them
            isl_ports = np.intersect1d(
                get_inactive_ports(context), context.fabric_state.get_isl_ports(), assume_unique=True
            )
            if len(isl_ports):
                unreferenced = isl_ports[lft.is_unreferenced(isl_ports) & mft.is_unreferenced(isl_ports)]
                await activate_ports(context, unreferenced[np.isin(routes.fabric.peer[unreferenced], unreferenced)])
        initial_block_count = lft.written_block_count
        is_written = await table_pass.run_phase(Phase.FORWARDING)
        if not (self.rebalancer.has_applied_step or self._job_overlay.has_applied_changes):
            self._status_publisher.record_repair(lft.written_block_count - initial_block_count)
        return is_written

    async def _update_trees(self, snapshot: Snapshot) -> None:
        """Apply joins and leaves without a full pass."""
        # The published routes may predate a change of allow_credit_loops.
        routes = VerifiedRoutes(snapshot.fabric, snapshot.routes, allow_loops=True) if snapshot.routes else None
        self._used_route_links = get_route_links(self._context.fabric_state)
        table_pass = TablePass([self._mft], PassInputs(snapshot.config, snapshot.fabric, routes))
        if await table_pass.run_phase(Phase.BEFORE_FORWARDING):
            await table_pass.run_phase(Phase.FORWARDING)
        self._publish_snapshot(replace(snapshot, mft_masks=self._mft.current))

    def _get_drained_ports(self) -> Ints:
        fabric = self._context.fabric
        ports = [np.zeros(0, np.int64)]
        for guid, port_number in self._get_drains():
            node_ports = fabric.get_node_ports(np.flatnonzero(fabric.node_guid == guid))
            ports.append(node_ports[fabric.port_number[node_ports] == port_number] if port_number else node_ports)
        return np.concatenate(ports)

    def _publish_current_state(self) -> None:
        context = self._context
        self._publish_snapshot(
            Snapshot(
                context.fabric.copy(),
                context.fabric_state.local_port,
                self._applied_config or context.config,
                self._lft.routes if len(context.fabric_state.get_switch_management_ports()) else None,
                self._remote_sms.get_all_sm_info(),
                self._pkeys.current,
                self._qos.sl_to_vl,
                self._qos.arbitration,
                self._mft.current,
                self._job_overlay.shares,
            )
        )

    def _publish_snapshot(self, snapshot: Snapshot) -> None:
        self._sa.reserve_mlids(frozenset(self._mft.inherited_receivers))
        self._sa.publish_snapshot(snapshot)
        self._status_publisher.publish_snapshot(snapshot)
        self._guid_info.discard_departed_ports()

    def _report_subnet_state(self) -> None:
        context, status_publisher = self._context, self._status_publisher
        if status_publisher.has_unreported_changes or self._link_dampener.has_fault_history:
            self._link_dampener.report_link_changes(self._get_drained_ports())
        if status_publisher.has_unreported_changes or self._route_worker.has_failed:
            unresolved_faults = [alarm.text for alarm in context.quarantine.update_alarms()]
            unresolved_faults += [alarm.text for alarm in self._adaptive_routing.update_alarms()]
            if self._route_worker.has_failed or self._is_out_of_date():
                unresolved_faults.append("some settings or routes are not written yet")
            status_publisher.report_subnet_state(unresolved_faults)
