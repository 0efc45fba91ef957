"""The master's periodic background tasks, which detect changes that raise no trap.

They run concurrently with the master loop and only set pending work for it, so their timeouts delay no repair.
"""

import asyncio

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import build_noop_port_info, get_port_info
from ibweave.sm.attributes.switch_info import find_changed_switches
from ibweave.sm.configure.programmer import AuditScope, ProgrammerList
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.link_probe import is_node_info_from_port
from ibweave.sm.quarantine import FIRST_RETRY_DELAY_S
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.status import StatusPublisher
from ibweave.util.arrays import Ints
from ibweave.util.clock import wait_for_event
from ibweave.wire.smp import PortInfo, SmpAttribute

AUDITED_SWITCHES_PER_SWEEP = 3  # each with its attached CAs
PROBE_BATCH_SIZE = 16  # most probes time out, and the rest of the SMP window must stay free for repairs
MIN_SWEEP_INTERVAL_S = 1.0  # however many traps request a sweep
SET_FAILURE_CODES = (error_codes.SET_TIMEOUT, error_codes.FOREIGN_M_KEY)


class SweepScheduler:
    def __init__(self, context: SmContext, status_publisher: StatusPublisher, programmers: ProgrammerList) -> None:
        self._context = context
        self._status_publisher = status_publisher
        self._programmers = programmers
        self._audit_offset = 0
        self.sweep_requested = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for run_loop in (self._run_sweep_loop, self._run_quarantine_probe_loop, self._run_lease_renewal_loop):
                tasks.create_task(run_loop())

    async def sweep_fabric(self, heavy: bool) -> None:
        """Check PortStateChange on every switch, and audit the next few switches, or with `heavy` all of them."""
        context = self._context
        fabric_state = self._context.fabric_state
        await self._status_publisher.wait_until_idle()
        switches = fabric_state.get_switch_management_ports()
        if not len(switches):
            return
        if len(await find_changed_switches(context, switches)):
            context.wakeup_event.set()
        batch = np.unique((self._audit_offset + np.arange(AUDITED_SWITCHES_PER_SWEEP)) % len(switches))
        self._audit_offset += AUDITED_SWITCHES_PER_SWEEP
        await self._audit_switches(switches if heavy else switches[batch])

    async def _run_sweep_loop(self) -> None:
        while True:
            interval_s = self._context.options.sweep_interval
            await asyncio.sleep(MIN_SWEEP_INTERVAL_S)
            await wait_for_event(self.sweep_requested, (interval_s or 10) - MIN_SWEEP_INTERVAL_S)
            if interval_s and self._status_publisher.current.snapshot:
                for programmer in self._programmers.members:
                    programmer.schedule_retries()
                await self.sweep_fabric(self._context.options.force_heavy_sweep)

    async def _audit_switches(self, switches: Ints) -> None:
        context = self._context
        fabric_state = self._context.fabric_state
        fabric = self._context.fabric
        await self._status_publisher.wait_until_idle()
        if not self._status_publisher.current.snapshot or not self._status_publisher.current.snapshot.routes:
            return
        switches = switches[fabric.present[switches] & ~fabric_state.is_unreachable_by_smp(switches)]
        linked_ports = fabric_state.get_linked_ports(switches)
        end_ports = np.concatenate([switches, fabric_state.filter_ca_ports(fabric.peer[linked_ports])])
        await self._audit_tables(AuditScope(switches, end_ports, linked_ports))
        await self._audit_ports(np.union1d(end_ports, fabric.get_node_ports(fabric.port_node[switches])))
        await self._audit_links(linked_ports)
        await self._audit_descriptions(end_ports)
        context.wakeup_event.set()

    async def _audit_tables(self, scope: AuditScope) -> None:
        context = self._context
        pass_count = self._status_publisher.pass_count
        programmers = self._programmers.members
        mismatched_ports = await asyncio.gather(*(programmer.audit(scope) for programmer in programmers))
        await self._status_publisher.wait_until_idle()
        if self._status_publisher.pass_count != pass_count:  # the differences may result from this SM's writes
            return
        for programmer, ports in zip(programmers, mismatched_ports, strict=True):
            table = programmer.table_name
            programmer.invalidate_ports(ports)
            self._programmers.has_drift |= len(ports) > 0
            for port in ports.tolist():
                text = f"{table} of {context.fabric.format_port(port)} differs from the last Set"
                context.event_log.log_problem(error_codes.CONFIGURATION_DRIFT, text, (port, table), (port,))

    async def _audit_ports(self, ports: Ints) -> None:
        replies = await get_port_info(self._context, ports)
        self._context.fabric_state.set_pending(
            ports[~replies.ok | self._context.fabric_state.has_port_info_changed(ports, replies.data)],
            PendingWork.READ_PORT_INFO,
        )

    async def _audit_links(self, ports: Ints) -> None:
        fabric_state = self._context.fabric_state
        fabric = self._context.fabric
        ports = ports[(fabric.peer[ports] != NONE) & ~fabric_state.is_unreachable_by_smp(fabric.peer[ports])]
        replies, _ = await self._context.smp_client.query_neighbor(ports, SmpAttribute.NODE_INFO)
        is_unchanged = replies.ok & is_node_info_from_port(fabric, fabric.peer[ports], replies.data)
        fabric_state.set_pending(ports[~is_unchanged], PendingWork.READ_PORT_INFO | PendingWork.PROBE_LINK)

    async def _audit_descriptions(self, end_ports: Ints) -> None:
        fabric = self._context.fabric
        replies = await self._context.smp_client.get(end_ports, SmpAttribute.NODE_DESCRIPTION)
        renamed = replies.ok & (replies.data != fabric.description[fabric.port_node[end_ports]]).any(axis=1)
        self._context.fabric_state.set_pending(end_ports[renamed], PendingWork.READ_NODE_DESCRIPTION)

    async def _run_quarantine_probe_loop(self) -> None:
        context = self._context
        quarantine = self._context.quarantine
        while True:
            await asyncio.sleep(FIRST_RETRY_DELAY_S)
            if len(ports := quarantine.get_due_ports()):
                batches = np.array_split(ports, -(-len(ports) // PROBE_BATCH_SIZE))
                recovered = np.concatenate([await self._probe_quarantined_ports(batch) for batch in batches])
                for port in quarantine.entries.keys() & np.setdiff1d(ports, recovered).tolist():
                    quarantine.schedule_next_probe(port)
                if len(recovered):
                    quarantine.release_ports(recovered)
                    context.fabric_state.set_pending(recovered, PendingWork.READ_PORT_INFO)
                    context.wakeup_event.set()

    async def _probe_quarantined_ports(self, ports: Ints) -> Ints:
        """Return those of `ports` whose neighbor now completes the kind of request that had failed."""
        smp_client = self._context.smp_client
        entries = self._context.quarantine.entries
        needs_set = np.array(
            [port in entries and entries[port].code in SET_FAILURE_CODES for port in ports.tolist()], np.bool_
        )
        (node_info, _), (port_info, _) = await asyncio.gather(
            smp_client.query_neighbor(ports[~needs_set], SmpAttribute.NODE_INFO),
            smp_client.query_neighbor(ports[needs_set], SmpAttribute.PORT_INFO),
        )
        readable = ports[needs_set][port_info.ok]
        data = build_noop_port_info(port_info.data[port_info.ok])
        keys = PortInfo.m_key.get_uint64_column(data)
        is_protected = PortInfo.m_key_protection.get_column(data) != 0
        # A protected port reports M_Key 0, and echoing that would unlock it.
        keys[is_protected & (keys == 0)] = self._context.m_key_store.active_m_key
        PortInfo.m_key.set_column(data, keys)
        set_replies, _ = await smp_client.query_neighbor(readable, SmpAttribute.PORT_INFO, data)
        return np.concatenate([ports[~needs_set][node_info.ok], readable[set_replies.ok]])

    async def _run_lease_renewal_loop(self) -> None:
        """Renew M_Key leases: an SMP with a wrong M_Key starts a port's lease timer, and a correct one resets it."""
        context = self._context
        fabric = self._context.fabric
        while True:
            await asyncio.sleep(context.options.m_key_lease_period / 3 or 10)
            if context.m_key_store.active_m_key and context.options.m_key_lease_period:
                end_ports = fabric.get_end_ports()
                replies = await context.smp_client.get(end_ports, SmpAttribute.PORT_INFO, fabric.port_number[end_ports])
                has_lease_expired = (
                    PortInfo.m_key_protection.get_column(replies.data) != context.options.m_key_protection_level
                )
                if len(ports := end_ports[replies.ok & has_lease_expired]):
                    context.fabric_state.set_pending(ports, PendingWork.READ_PORT_INFO | PendingWork.WRITE_PORT_INFO)
                    context.wakeup_event.set()
