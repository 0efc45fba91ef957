"""Incremental discovery: reads only the ports that have pending discovery work.

No SMP is sent to a device until every switch on its directed route has reported no PortStateChange, or has had
its ports read. Discovery therefore never waits for an SMP sent over a down link, and never mistakes a recabled
route for the old one.
"""

from collections import Counter

import numpy as np

from ibweave.fabric.model import NONE, pad_to_length
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import read_ports
from ibweave.sm.attributes.switch_info import apply_switch_info, write_switch_info
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.link_probe import LinkProber
from ibweave.sm.health.unresponsive_nodes import keep_unresponsive_in_service
from ibweave.sm.state.fabric_state import DISCOVERY_WORK, PendingWork
from ibweave.util.arrays import Ints, Mask
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import MAX_HOPS, NodeInfo, NodeType, PortState, SmpAttribute, SwitchInfo


class LocalPortTimeoutError(Exception):
    """An SMP to the local port timed out, so discovery cannot start."""


async def discover_fabric(context: SmContext, checked: Ints | None = None) -> None:
    """Complete all pending discovery work. The only Set sent clears PortStateChange on initialized switches.

    The switches in `checked` have just reported no PortStateChange.
    """
    await _Discovery(context, checked).run()


class _Discovery:
    def __init__(self, context: SmContext, checked: Ints | None) -> None:
        self._context = context
        self._fabric_state = context.fabric_state
        self._fabric = context.fabric
        self._link_prober = LinkProber(context)
        self._is_checked: Mask = np.zeros(self._fabric.node_count, np.bool_)  # by node
        if checked is not None:
            self._is_checked[self._fabric.port_node[checked]] = True
        self._timeout_counts: Counter[int] = Counter()

    async def run(self) -> None:
        fabric_state = self._fabric_state
        fabric = self._fabric
        if fabric_state.local_port == NONE or not fabric.present[fabric_state.local_port]:
            await self._discover_local_port()
        local_ports = np.array([fabric_state.local_port])
        fabric_state.schedule_deferred_work()
        fabric_state.update_directed_routes(get_loop_time())
        await self._read_port_info(local_ports)
        while True:
            fabric_state.update_directed_routes(get_loop_time())
            self._is_checked = pad_to_length(self._is_checked, fabric.node_count)
            self._is_checked[fabric.port_node[fabric_state.filter_ca_ports(local_ports)]] = True
            ready, unchecked = self._find_nearest_work()
            if len(unread := ready[fabric_state.has_pending(ready, PendingWork.READ_PORT_INFO)]):
                await self._read_port_info(unread)
            elif len(undescribed := ready[fabric_state.has_pending(ready, PendingWork.READ_NODE_DESCRIPTION)]):
                await self._read_descriptions(undescribed)
            elif len(unprobed := ready[fabric_state.has_pending(ready, PendingWork.PROBE_LINK)]):
                await self._link_prober.probe_links(unprobed)
                new_ports = fabric_state.get_pending_ports(PendingWork.READ_NODE_DESCRIPTION)
                self._is_checked = pad_to_length(self._is_checked, fabric.node_count)
                new_switches = new_ports[fabric_state.has_pending(new_ports, PendingWork.READ_SWITCH_INFO)]
                self._is_checked[fabric.port_node[new_switches]] = False
            elif len(unchecked):
                await self._check_switches(unchecked)
            else:
                return

    def _find_nearest_work(self) -> tuple[Ints, Ints]:
        """Return the ports to read and the switches to check, at the lowest hop count that has either."""
        fabric_state = self._fabric_state
        fabric = self._fabric
        routes = self._fabric_state.directed_routes
        ports = fabric_state.get_pending_ports(DISCOVERY_WORK)
        nodes = fabric.port_node[routes.get_gateways(fabric, ports)[0]]
        unchecked = np.flatnonzero(routes.include_ancestors(fabric, nodes) & ~self._is_checked)
        ready = self._is_checked[nodes] & fabric_state.has_pending(
            ports, DISCOVERY_WORK & ~PendingWork.READ_SWITCH_INFO
        )
        min_hops = routes.hops[np.concatenate([nodes[ready], unchecked])].min(initial=MAX_HOPS)
        nearest_ports = ports[ready & (routes.hops[nodes] == min_hops)]
        nearest_switches = fabric.first_port[unchecked[routes.hops[unchecked] == min_hops]]
        return nearest_ports, nearest_switches

    async def _discover_local_port(self) -> None:
        context = self._context
        replies, keys = await context.smp_client.get_local_attribute(SmpAttribute.NODE_INFO)
        if not replies.ok[0]:
            raise LocalPortTimeoutError
        node_info = NodeInfo(replies.data[0])
        (node,) = self._fabric_state.allocate_nodes(replies.data, context.quarantine.get_remote_ports())
        port = int(self._fabric.first_port[node]) + (
            0 if node_info.node_type == NodeType.SWITCH else node_info.local_port
        )
        m_key = context.m_key_store.guess_key(node_info.port_guid, int(keys[0]))
        self._fabric_state.add_local_port(port, node_info.port_guid, m_key)

    async def _check_switches(self, switches: Ints) -> None:
        context = self._context
        fabric_state = self._fabric_state
        fabric = self._fabric
        fabric_state.clear_pending(switches, PendingWork.READ_SWITCH_INFO)
        replies = await context.smp_client.get(switches, SmpAttribute.SWITCH_INFO)
        await self._handle_timeouts(switches[~replies.ok])
        switches = switches[replies.ok]
        self._is_checked[fabric.port_node[switches]] = True
        apply_switch_info(context, switches, replies.data[replies.ok])

        changed = SwitchInfo.port_state_change.get_column(replies.data[replies.ok]) == 1
        flagged = switches[changed & ~fabric_state.has_pending(switches, PendingWork.INIT_SWITCH_INFO)]
        if len(flagged):
            # Clear first and read afterwards, so that a change in between sets PortStateChange again.
            ports = fabric.get_node_ports(fabric.port_node[flagged])
            fabric_state.set_pending(ports, PendingWork.READ_PORT_INFO)
            inactive_ports = ports[
                (fabric.peer[ports] != NONE) & (fabric_state.get_port_states(ports) != PortState.ACTIVE)
            ]
            # A link that went from Init through Down to Init has unchanged PortInfo, so only a probe detects it.
            fabric_state.set_pending(inactive_ports, PendingWork.PROBE_LINK)
            await write_switch_info(context, flagged, "PortStateChange", port_state_change=1)

    async def _read_port_info(self, ports: Ints) -> None:
        await self._handle_timeouts(np.unique(self._fabric.end_port_of[await read_ports(self._context, ports)]))

    async def _read_descriptions(self, end_ports: Ints) -> None:
        self._fabric_state.clear_pending(end_ports, PendingWork.READ_NODE_DESCRIPTION)
        replies = await self._context.smp_client.get(end_ports, SmpAttribute.NODE_DESCRIPTION)
        self._fabric_state.store_descriptions(self._fabric.port_node[end_ports[replies.ok]], replies.data[replies.ok])

    async def _handle_timeouts(self, end_ports: Ints) -> None:
        """On the first timeout of an end port, recheck all its neighbors; on the second, quarantine it."""
        fabric_state = self._fabric_state
        fabric = self._fabric
        if fabric_state.local_port in end_ports:
            raise LocalPortTimeoutError
        if len(end_ports) and len(
            end_ports := np.setdiff1d(end_ports, await keep_unresponsive_in_service(self._context, end_ports))
        ):
            self._timeout_counts.update(end_ports.tolist())
            is_repeated = np.array([self._timeout_counts[end_port] > 1 for end_port in end_ports.tolist()])
            self._context.quarantine.quarantine_ports(
                end_ports[is_repeated],
                error_codes.SMP_TIMEOUT,
                "answers NodeInfo, but PortInfo or SwitchInfo Gets fail",
            )
            linked_ports = fabric_state.get_linked_ports(end_ports[~is_repeated])
            fabric_state.schedule_port_reads(fabric.peer[linked_ports])
            fabric_state.remove_links(linked_ports)
            fabric_state.update_directed_routes(get_loop_time())
