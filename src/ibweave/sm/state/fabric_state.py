"""The SM's model of the fabric, and the work that is pending on each port.

`FabricState` is the only writer of this model: other modules read its attributes and call its methods, and each
method does its own invalidation. Desired state (routes, P_Key and QoS tables) is kept in `configure/`.

Discovery sets `PendingWork` flags on ports. Each stage of the master loop handles the ports with its flag, and
clears the flag once the device has acknowledged. Bring-up, link failure, reload and takeover differ only in the
number of flagged ports. Flags that concern a whole switch are set on its port 0.

A device with an unresponsive SMA (see `unresponsive_nodes.py`) is unreachable by SMP, as is every node whose
directed route passes through it. No SMP is sent to such a port, and its flags stay pending.
"""

from collections.abc import Mapping, Sequence
from enum import IntFlag, auto

import numpy as np

from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.sm.state.directed_routes import DirectedRoutes
from ibweave.sm.state.known_links import build_known_peers, exclude_down_links, merge_up_links
from ibweave.sm.state.node_pool import NodePool
from ibweave.sm.state.port_info_masks import VOLATILE_FIELDS, differ_in_bits
from ibweave.util.arrays import Guids, Ints, Mask, Rows
from ibweave.wire.smp import NodeInfo, PortInfo, PortState, SwitchInfo


class PendingWork(IntFlag):
    READ_SWITCH_INFO = auto()  # check PortStateChange
    READ_PORT_INFO = auto()
    READ_NODE_DESCRIPTION = auto()
    PROBE_LINK = auto()  # read NodeInfo across the link

    INIT_SWITCH_INFO = auto()  # the switch has received no Set from this SM yet
    WRITE_PKEYS = auto()
    WRITE_QOS = auto()
    WRITE_PORT_INFO = auto()
    CLIENT_REREGISTER = auto()
    READ_LFT = auto()  # the LFT's content is unknown
    READ_MFT = auto()
    READ_AR_INFO = auto()


DISCOVERY_WORK = (
    PendingWork.READ_SWITCH_INFO
    | PendingWork.READ_PORT_INFO
    | PendingWork.READ_NODE_DESCRIPTION
    | PendingWork.PROBE_LINK
)
NEW_LINK_WORK = PendingWork.WRITE_PKEYS | PendingWork.WRITE_QOS | PendingWork.WRITE_PORT_INFO
NEW_END_PORT_WORK = NEW_LINK_WORK | PendingWork.CLIENT_REREGISTER
NEW_SWITCH_WORK = (
    NEW_END_PORT_WORK
    | PendingWork.INIT_SWITCH_INFO
    | PendingWork.READ_LFT
    | PendingWork.READ_MFT
    | PendingWork.READ_AR_INFO
)

MAX_PORTS = 1 << 21  # present and absent; reached only if new GUIDs appear faster than indexes are reused


class FabricState:
    def __init__(self) -> None:
        self.fabric = Fabric()
        self._node_pool = NodePool(self.fabric)
        self.local_port = NONE
        self.directed_routes = DirectedRoutes.create_empty()
        self.m_key: Guids = np.zeros(0, np.uint64)  # by end port: the M_Key to send
        self.stable_at = np.zeros(0)  # by port: when its link's hold-down expires; infinite after a drop
        self.known_peer: Ints = np.zeros(0, np.int64)  # by port: `peer`, with the links that are down; may be shorter
        self.revision = 0  # incremented on any change to the input of routes or snapshots
        self.topology_revision = 0  # incremented on any change to the present nodes or their links
        self._dropped_links: dict[int, int] = {}  # lower port to higher port, until the dampener has counted the drop
        # Applied by the next discovery, so that a trap sender cannot prolong the current one.
        self._deferred_work: dict[int, PendingWork] = {}
        self._unresponsive_by_entry_port: dict[int, int] = {}  # end ports, by the neighbor's port that faces them
        self._blocker_by_port = np.zeros(0, np.int64)  # the unresponsive end port on its route, or NONE
        self._pending_work = np.zeros(0, np.uint16)
        self._are_directed_routes_stale = False

    def set_pending(self, ports: Ints | int, work: PendingWork) -> None:
        self._pending_work[ports] |= int(work)

    def clear_pending(self, ports: Ints | int, work: PendingWork) -> None:
        self._pending_work[ports] &= 0xFFFF ^ int(work)

    def has_pending(self, ports: Ints, work: PendingWork) -> Mask:
        mask: Mask = self._pending_work[ports] & int(work) != 0
        return mask

    def get_pending_ports(self, work: PendingWork) -> Ints:
        ports = np.flatnonzero((self._pending_work & int(work) != 0) & self.fabric.present)
        return ports[~self.is_unreachable_by_smp(ports)] if self._unresponsive_by_entry_port else ports

    @property
    def has_deferred_work(self) -> bool:
        return bool(self._deferred_work)

    def defer_work(self, port: int, work: PendingWork) -> None:
        """Make `work` pending on `port` at the next `schedule_deferred_work`."""
        self._deferred_work[port] = work

    def schedule_deferred_work(self) -> None:
        while self._deferred_work:
            self.set_pending(*self._deferred_work.popitem())

    def has_port_info_changed(self, ports: Ints, rows: Rows) -> Mask:
        return differ_in_bits(self.fabric.port_info[ports], rows, ~VOLATILE_FIELDS)

    def store_port_info(self, ports: Ints, rows: Rows) -> None:
        if self.has_port_info_changed(ports, rows).any():
            self.revision += 1
        self.fabric.port_info[ports] = rows

    def store_switch_info(self, switches: Ints, rows: Rows) -> None:
        self.fabric.switch_info[self.fabric.port_node[switches]] = rows[:, : SwitchInfo.size]

    def store_descriptions(self, nodes: Ints, descriptions: Rows) -> None:
        if (self.fabric.description[nodes] != descriptions).any():
            self.revision += 1
        self.fabric.description[nodes] = descriptions

    def store_m_keys(self, end_ports: Ints, m_keys: Guids | int) -> None:
        self.m_key[end_ports] = m_keys

    def store_lmcs(self, end_ports: Ints, lmcs: Ints) -> None:
        """Set the LMC of `end_ports`, which have no LID yet. It takes effect with `store_lids`."""
        self.fabric.lmc[end_ports] = lmcs

    def store_lids(self, end_ports: Ints, lids: Ints | Sequence[int]) -> None:
        self.fabric.lid[end_ports] = lids
        self.revision += 1

    def set_node_names(self, names: Mapping[int, str]) -> None:
        self.fabric.names = names

    def record_remote_sm_change(self) -> None:
        """Invalidate the snapshot, which holds the SMInfo of the remote SMs."""
        self.revision += 1

    def record_quarantine(self, port: int) -> None:
        self.clear_pending(port, PendingWork.PROBE_LINK)
        self.revision += 1

    def record_quarantine_release(self, port: int) -> None:
        self.clear_unresponsive(port)
        self.revision += 1

    def get_unresponsive_blockers(self, ports: Ints) -> Ints:
        """Return, for each of `ports`, the unresponsive end port that blocks SMPs to it, or NONE."""
        if not self._unresponsive_by_entry_port:
            return np.full(len(ports), NONE)
        self._blocker_by_port = pad_to_length(self._blocker_by_port, self.fabric.port_count, NONE)
        return self._blocker_by_port[ports]

    def is_unreachable_by_smp(self, ports: Ints) -> Mask:
        mask: Mask = self.get_unresponsive_blockers(ports) != NONE
        return mask

    def mark_unresponsive(self, entry_port: int) -> None:
        """Mark the device behind `entry_port` as unresponsive, from the next `update_directed_routes`."""
        self._unresponsive_by_entry_port[entry_port] = int(self.fabric.end_port_of[self.fabric.peer[entry_port]])
        self._are_directed_routes_stale = True

    def clear_unresponsive(self, entry_port: int) -> None:
        if self._unresponsive_by_entry_port.pop(entry_port, None) is not None:
            self.set_pending(entry_port, PendingWork.PROBE_LINK)
            self._are_directed_routes_stale = True

    def get_port_states(self, ports: Ints) -> Ints:
        return PortInfo.state.get_column(self.fabric.port_info)[ports]

    def filter_ca_ports(self, ports: Ints) -> Ints:
        return ports[~self.fabric.is_switch_port(ports)]

    def get_switch_management_ports(self) -> Ints:
        """Return port 0 of every present switch."""
        return self.fabric.first_port[self.fabric.get_present_switches()]

    def get_lft_columns(self, switches: Ints) -> Ints:
        """Return the column of each of `switches` in the LFT array."""
        return self.fabric.switch_index[self.fabric.port_node[switches]]

    def get_isl_ports(self) -> Ints:
        """Return both ports of every ISL."""
        fabric = self.fabric
        is_switch_port = np.append(
            fabric.port_number[fabric.end_port_of] == 0, False
        )  # the extra element is indexed by NONE
        return np.flatnonzero(is_switch_port[:-1] & is_switch_port[fabric.peer])

    def has_active_link(self, switches: Ints) -> Mask:
        """Return whether each of `switches` has an Active link."""
        linked_ports = self.fabric.get_linked_ports()
        return np.isin(
            switches, self.fabric.end_port_of[linked_ports[self.get_port_states(linked_ports) == PortState.ACTIVE]]
        )

    def has_capacity_for(self, node_info: Rows, pinned_ports: Ints) -> Mask:
        """Return whether each node is known, or can be added without replacing a node of `pinned_ports`."""
        if self.fabric.port_count < MAX_PORTS:
            return np.ones(len(node_info), np.bool_)
        return self._node_pool.fit_without_growth(node_info, self._pin_known_links(pinned_ports))

    def allocate_nodes(self, node_info: Rows, pinned_ports: Ints) -> Ints:
        """Return the node index for each NodeInfo. A new node may replace an absent one that has no pinned port."""
        fabric = self.fabric
        pinned_ports = self._pin_known_links(pinned_ports)
        nodes, reused = self._node_pool.allocate_nodes(node_info, pinned_ports, fabric.port_count >= MAX_PORTS)
        self._pending_work = pad_to_length(self._pending_work, fabric.port_count)
        self.m_key = pad_to_length(self.m_key, fabric.port_count)
        self.stable_at = pad_to_length(self.stable_at, fabric.port_count)
        if len(reused):
            ports = fabric.get_node_ports(reused)
            self._pending_work[ports] = self.m_key[ports] = self.stable_at[ports] = 0
        return nodes

    def add_absent_nodes(self, node_info: Rows) -> Ints:
        """Add nodes that only an earlier master has seen. Call `update_directed_routes` afterwards."""
        self._record_change(invalidate_routes=True)
        return self.allocate_nodes(node_info, np.arange(self.fabric.port_count))

    def restore_node_identity(self, node: int, description: bytes, port_guids: Mapping[int, int]) -> None:
        """Set the NodeDescription of the absent `node`, and its port GUIDs by port number."""
        self.fabric.description[node] = np.frombuffer(description, np.uint8)
        for number, guid in port_guids.items():
            self.fabric.port_guid[self.fabric.first_port[node] + number] = guid

    def pop_retired_port_guids(self) -> set[int]:
        """Return the port GUIDs of the nodes replaced since the last call, except those that are in use again."""
        retired = self._node_pool.retired_port_guids
        self._node_pool.retired_port_guids = set()
        return retired.difference(self.fabric.port_guid.tolist()) if retired else retired

    def learn_links(self) -> None:
        self.known_peer = merge_up_links(self.fabric, self.known_peer)

    def forget_links(self, port: int) -> int:
        """Drop the known down link at `port`, or all of its node's for port number 0. Return the count of links."""
        known_port_count = np.count_nonzero(self.known_peer != NONE)
        self.known_peer = exclude_down_links(self.fabric, self.known_peer, port)
        link_count = int(known_port_count - np.count_nonzero(self.known_peer != NONE)) // 2
        if link_count:
            self.revision += 1
        return link_count

    def clear_known_links(self) -> None:
        self.known_peer = np.zeros(0, np.int64)

    def restore_known_links(self, local_ports: Ints, remote_ports: Ints) -> None:
        self.known_peer = build_known_peers(self.fabric, local_ports, remote_ports)

    def _pin_known_links(self, pinned_ports: Ints) -> Ints:
        return np.append(pinned_ports, np.flatnonzero(self.known_peer != NONE))

    def add_local_port(self, port: int, guid: int, m_key: int) -> None:
        self.local_port = port
        self.fabric.port_guid[port] = guid
        self.m_key[port] = m_key
        self._mark_present(np.array([port]))

    def add_end_ports(self, end_ports: Ints, node_info: Rows, m_keys: Guids) -> None:
        """Add `end_ports`, which returned `node_info` to a probe."""
        fabric = self.fabric
        fabric.node_info[fabric.port_node[end_ports]] = node_info[:, : NodeInfo.size]
        fabric.port_guid[end_ports] = NodeInfo.port_guid.get_uint64_column(node_info)
        self.m_key[end_ports] = m_keys
        self._mark_present(end_ports)

    def _mark_present(self, end_ports: Ints) -> None:
        """Mark `end_ports` and the other ports of their switches as present, with all configuration pending."""
        fabric = self.fabric
        switches = end_ports[fabric.is_switch_port(end_ports)]
        ports = np.concatenate([self.filter_ca_ports(end_ports), fabric.get_node_ports(fabric.port_node[switches])])
        fabric.present[ports] = True
        fabric.port_info[ports] = fabric.lid[end_ports] = 0
        self._pending_work[ports] = PendingWork.READ_PORT_INFO
        self.set_pending(end_ports, NEW_END_PORT_WORK | PendingWork.READ_NODE_DESCRIPTION)
        self.set_pending(switches, NEW_SWITCH_WORK | PendingWork.READ_SWITCH_INFO)
        self._record_change(invalidate_routes=True)

    def invalidate_configuration(self, end_ports: Ints) -> None:
        """Schedule a full rewrite of `end_ports`, which lost their configuration. Port 0 selects its whole switch."""
        fabric = self.fabric
        switches = end_ports[fabric.is_switch_port(end_ports)]
        ports = fabric.get_node_ports(fabric.port_node[switches])
        self.set_pending(ports, PendingWork.READ_PORT_INFO)
        self.set_pending(ports[fabric.peer[ports] != NONE], NEW_LINK_WORK)
        self.set_pending(end_ports, NEW_END_PORT_WORK)
        self.set_pending(switches, NEW_SWITCH_WORK)
        self._record_change(invalidate_routes=False)

    def schedule_port_reads(self, ports: Ints) -> None:
        """Schedule a PortInfo read of `ports`, and a SwitchInfo read of their switches to detect other changes."""
        self.set_pending(ports, PendingWork.READ_PORT_INFO)
        self.set_pending(
            self.fabric.end_port_of[ports[self.fabric.is_switch_port(ports)]], PendingWork.READ_SWITCH_INFO
        )

    def invalidate_port_states(self, ports: Ints) -> None:
        """Schedule a read of `ports`, whose links came up after their PortInfo was read."""
        rows = self.fabric.port_info[ports]
        PortInfo.state.set_column(rows, PortState.INIT)  # so that the next read does not count as a second drop
        self.fabric.port_info[ports] = rows
        self.schedule_port_reads(ports)

    def add_links(self, local_ports: Ints, remote_ports: Ints) -> None:
        self.fabric.connect_ports(local_ports, remote_ports)
        link_ends = np.concatenate([local_ports, remote_ports])
        self.clear_pending(link_ends, PendingWork.PROBE_LINK)
        self.set_pending(link_ends, NEW_LINK_WORK)
        self._record_change(invalidate_routes=True)

    def remove_links(self, ports: Ints) -> None:
        """Remove the links of `ports`. The next `update_directed_routes` removes the nodes that become unreachable."""
        fabric = self.fabric
        ports = ports[fabric.peer[ports] != NONE]
        if len(ports):
            link_ends = np.concatenate([ports, fabric.peer[ports]])
            fabric.disconnect_ports(ports)
            self.clear_pending(link_ends, NEW_LINK_WORK)
            if self._unresponsive_by_entry_port:
                for entry_port in self._unresponsive_by_entry_port.keys() & link_ends.tolist():
                    self.clear_unresponsive(entry_port)
            self._record_change(
                invalidate_routes=not fabric.is_switch_port(link_ends).all()
                or self.directed_routes.uses_any_port(link_ends)
            )

    def record_link_drops(self, ports: Ints) -> None:
        remote_ports = self.fabric.peer[ports]
        self._dropped_links.update(
            zip(np.minimum(ports, remote_ports).tolist(), np.maximum(ports, remote_ports).tolist(), strict=True)
        )
        self.stable_at[ports] = self.stable_at[remote_ports] = np.inf
        self.schedule_port_reads(remote_ports)
        self.remove_links(ports)

    def pop_dropped_links(self) -> list[tuple[int, int]]:
        """Return the lower and the higher port of each link that dropped since the last call, latest first."""
        links = list(reversed(self._dropped_links.items()))
        self._dropped_links.clear()
        return links

    def set_hold_down(self, ports: Ints | int, expires_at: float) -> None:
        """Set the hold-down expiry at both ends of the links of `ports`, which must be linked."""
        self.stable_at[ports] = self.stable_at[self.fabric.peer[ports]] = expires_at

    def get_linked_ports(self, ports: Ints) -> Ints:
        """Return those of `ports` that have a link. Port 0 selects all ports of its switch."""
        fabric = self.fabric
        switch_ports = fabric.get_node_ports(fabric.port_node[ports[fabric.port_number[ports] == 0]])
        ports = np.union1d(ports, switch_ports)
        return ports.compress(fabric.peer[ports] != NONE)

    def update_directed_routes(self, now: float) -> None:
        """Recompute the directed routes if the links changed, and mark unreachable ports as absent."""
        if not self._are_directed_routes_stale:
            return
        fabric = self.fabric
        is_stable = self.stable_at <= now
        if self._unresponsive_by_entry_port:
            is_stable &= ~np.isin(fabric.end_port_of, list(self._unresponsive_by_entry_port.values()))
        self.directed_routes = DirectedRoutes.compute_routes(fabric, self.local_port, is_stable)
        ports = np.flatnonzero(fabric.present)
        unreachable_ports = ports[~self.directed_routes.can_reach(fabric, ports)]
        neighbor_ports = fabric.peer[unreachable_ports]
        neighbor_ports = neighbor_ports[neighbor_ports != NONE]
        self.remove_links(unreachable_ports)
        if len(unreachable_ports):
            self._node_pool.record_presence()
        fabric.present[unreachable_ports] = False
        self.set_pending(neighbor_ports[fabric.present[neighbor_ports]], PendingWork.READ_PORT_INFO)
        self._are_directed_routes_stale = False
        if self._unresponsive_by_entry_port:
            self._update_blockers()

    def _update_blockers(self) -> None:
        fabric = self.fabric
        unresponsive = np.array(list(self._unresponsive_by_entry_port.values()))
        blockers = self.directed_routes.find_first_on_path(
            fabric, fabric.port_node[unresponsive[fabric.is_switch_port(unresponsive)]]
        )
        ports = np.flatnonzero(fabric.present)
        nodes = blockers[fabric.port_node[self.directed_routes.get_gateways(fabric, ports)[0]]]
        self._blocker_by_port = np.full(fabric.port_count, NONE)
        self._blocker_by_port[unresponsive] = unresponsive
        self._blocker_by_port[ports[nodes != NONE]] = fabric.first_port[nodes[nodes != NONE]]

    def reset_topology(self) -> None:
        """Discard all nodes and links, since another SM may have been master in the meantime."""
        self._node_pool.record_presence()
        self.fabric.peer[:] = NONE
        self.fabric.present[:] = False
        self.stable_at[:] = 0
        self._dropped_links.clear()
        self._unresponsive_by_entry_port.clear()
        self._record_change(invalidate_routes=True)

    def _record_change(self, invalidate_routes: bool) -> None:
        self.revision += 1
        self.topology_revision += 1
        self._are_directed_routes_stale |= invalidate_routes
