"""Identifies the remote port of each link, and detects inconsistent NodeInfo replies.

Each link is probed from one end only. If it leads to a port that already has a link, either a cable was moved or
two devices share a GUID; probing the old link again distinguishes the two. A link to a switch with a duplicate
GUID is accepted only if a probe from that switch confirms it.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.health.unresponsive_nodes import keep_unresponsive_in_service
from ibweave.sm.state.fabric_state import MAX_PORTS, PendingWork
from ibweave.util.arrays import Guids, Ints, Mask, Rows
from ibweave.util.clock import get_loop_time
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import MAX_HOPS, NodeInfo, NodeType, PortState, SmpAttribute

MAX_PROBES = 4  # per port and discovery


class _ProbeResults(NamedTuple):
    """One row per probed link."""

    local: Ints
    remote: Ints
    node_info: Rows
    keys: Guids  # the accepted M_Keys

    def select_rows(self, rows: Mask | Ints) -> _ProbeResults:
        return _ProbeResults(self.local[rows], self.remote[rows], self.node_info[rows], self.keys[rows])


def is_node_info_from_port(fabric: Fabric, ports: Ints, node_info: Rows) -> Mask:
    """Return whether each row of `node_info` was sent by the corresponding port of `ports`."""
    same_node = NodeInfo.node_guid.get_uint64_column(node_info) == fabric.node_guid[fabric.port_node[ports]]
    mask: Mask = same_node & (NodeInfo.local_port.get_column(node_info) == fabric.port_number[ports])
    return mask


def _is_node_info_valid(node_info: Rows) -> Mask:
    node_type = NodeInfo.node_type.get_column(node_info)
    port_count = NodeInfo.port_count.get_column(node_info)
    port_number = NodeInfo.local_port.get_column(node_info)
    has_guids = NodeInfo.node_guid.get_uint64_column(node_info) != 0
    has_guids &= NodeInfo.port_guid.get_uint64_column(node_info) != 0
    has_valid_type = (node_type >= NodeType.CA) & (node_type <= NodeType.ROUTER)
    mask: Mask = has_guids & has_valid_type & (port_number >= 1) & (port_number <= port_count) & (port_count < 255)
    return mask


class LinkProber:
    """One instance serves one discovery."""

    def __init__(self, context: SmContext) -> None:
        self._context = context
        self._fabric_state = context.fabric_state
        self._fabric = context.fabric
        self._quarantine = context.quarantine
        self._probe_counts: Counter[int] = Counter()

    async def probe_links(self, ports: Ints) -> None:
        fabric_state = self._fabric_state
        fabric = self._fabric
        fabric_state.clear_pending(ports, PendingWork.PROBE_LINK)
        ports = self._select_probe_ports(ports)
        replies, keys = await self._context.smp_client.query_neighbor(ports, SmpAttribute.NODE_INFO)
        is_valid = replies.ok & _is_node_info_valid(replies.data)
        for port in ports[replies.ok & ~is_valid].tolist():
            self._block_invalid_device(port, "reports an invalid GUID, NodeType, NumPorts or LocalPortNum")
        if not replies.ok.all():
            await self._handle_timeouts(ports[~replies.ok])

        is_valid &= fabric.present[ports]
        pinned_ports = self._quarantine.get_remote_ports()
        has_capacity = fabric_state.has_capacity_for(replies.data, pinned_ports)
        self._block_at_port_limit(ports[is_valid & ~has_capacity])
        is_valid &= has_capacity
        node_info = replies.data[is_valid]
        nodes = fabric_state.allocate_nodes(node_info, pinned_ports)
        remote = fabric.first_port[nodes] + NodeInfo.local_port.get_column(node_info)
        results = _ProbeResults(ports[is_valid], remote, node_info, keys[is_valid])
        is_unchanged = fabric.peer[results.local] == results.remote
        self._confirm_links(results.remote[is_unchanged])
        if not is_unchanged.all():
            await self._apply_changed_links(results.select_rows(~is_unchanged))

    def _select_probe_ports(self, ports: Ints) -> Ints:
        fabric_state = self._fabric_state
        fabric = self._fabric
        ports = ports[(fabric_state.get_port_states(ports) > PortState.DOWN) & ~self._quarantine.is_blocked(ports)]
        remote = fabric.peer[ports]
        from_other_end = np.isin(remote, ports) & (remote < ports)
        ports = ports[~from_other_end & ((remote == NONE) | ~fabric_state.is_unreachable_by_smp(remote))]

        is_at_hop_limit = fabric_state.directed_routes.hops[fabric.port_node[ports]] == MAX_HOPS
        for port in ports[is_at_hop_limit & (fabric.peer[ports] == NONE)].tolist():
            text = f"The node behind {fabric.format_port(port)} is more than {MAX_HOPS} hops away, and is unmanaged"
            self._quarantine.block_link(port, error_codes.HOP_LIMIT_EXCEEDED, text)
        ports = ports[~is_at_hop_limit]
        self._probe_counts.update(ports.tolist())
        for port in [port for port in ports.tolist() if self._probe_counts[port] > MAX_PROBES]:
            self._block_invalid_device(
                port, f"sent inconsistent NodeInfo in {MAX_PROBES} probes, or has a duplicate GUID"
            )
        selected_ports: Ints = ports[~self._quarantine.is_blocked(ports)]
        return selected_ports

    def _confirm_links(self, remote: Ints) -> None:
        """Handle links whose probe found the expected `remote` ports."""
        fabric_state = self._fabric_state
        fabric_state.clear_pending(remote, PendingWork.PROBE_LINK)
        configured_ports = remote[
            ~fabric_state.has_pending(self._fabric.end_port_of[remote], PendingWork.WRITE_PORT_INFO)
        ]
        # The port may have been reset while the link was not Active.
        fabric_state.set_pending(configured_ports, PendingWork.READ_PORT_INFO)

    async def _apply_changed_links(self, results: _ProbeResults) -> None:
        """Handle links that are new, or whose remote port has changed."""
        self._fabric_state.set_pending(
            results.local[self._fabric.peer[results.local] != NONE], PendingWork.READ_PORT_INFO
        )
        self._remove_links(results.local)
        await self._remove_moved_links(results.remote)
        is_accepted, duplicate_nodes = self._validate_links(results, await self._find_duplicate_guid_links(results))
        if is_accepted.any():
            self._add_links(results.select_rows(is_accepted))
        for switch in duplicate_nodes:
            self._reprobe_duplicate_switch(switch)

    async def _handle_timeouts(self, ports: Ints) -> None:
        fabric = self._fabric
        known = ports[fabric.peer[ports] != NONE]
        end_ports = fabric.end_port_of[fabric.peer[known]]
        kept = known[np.isin(end_ports, await keep_unresponsive_in_service(self._context, np.unique(end_ports)))]
        ports = np.setdiff1d(ports, kept)
        for port in ports.tolist():
            text = f"NodeInfo Get across the link at {fabric.format_link(port)} timed out, although the link is up"
            self._quarantine.block_link(port, error_codes.SMP_TIMEOUT, text)
        self._remove_links(ports)
        # The link may have just gone down, in which case the read releases it from quarantine.
        self._fabric_state.set_pending(ports, PendingWork.READ_PORT_INFO)

    def _block_invalid_device(self, port: int, reason: str) -> None:
        self._remove_links(np.array([port]))
        text = f"The device behind {self._fabric.format_port(port)} {reason}; quarantined"
        self._quarantine.block_link(port, error_codes.INVALID_NODE_INFO, text)

    def _block_at_port_limit(self, ports: Ints) -> None:
        for port in ports.tolist():
            self._remove_links(np.array([port]))
            text = f"This SM has reached its limit of {MAX_PORTS:,} known ports, so new nodes are unmanaged"
            self._quarantine.block_link(port, error_codes.PORT_LIMIT_REACHED, text, subject="port limit")

    def _remove_links(self, ports: Ints) -> None:
        remote = self._fabric.peer[ports]
        self._fabric_state.set_pending(remote[remote != NONE], PendingWork.READ_PORT_INFO)
        self._fabric_state.remove_links(ports)

    async def _remove_moved_links(self, remote: Ints) -> None:
        """Probe the recorded links of the `remote` ports again, and remove those that no longer exist."""
        fabric_state = self._fabric_state
        fabric = self._fabric
        conflicting = np.unique(remote[fabric.peer[remote] != NONE])
        if len(conflicting):
            previous_peers = fabric.peer[conflicting]
            query_ports = np.where(
                fabric.is_switch_port(previous_peers) | (previous_peers == fabric_state.local_port),
                previous_peers,
                conflicting,
            )
            replies, _ = await self._context.smp_client.query_neighbor(query_ports, SmpAttribute.NODE_INFO)
            self._remove_links(
                conflicting[~(replies.ok & is_node_info_from_port(fabric, fabric.peer[query_ports], replies.data))]
            )

    async def _find_duplicate_guid_links(self, results: _ProbeResults) -> Mask:
        """Return which links lead to a duplicate-GUID switch and are not confirmed by a probe from that switch."""
        fabric = self._fabric
        known_duplicates = self._quarantine.duplicate_guid_switches
        # An absent switch cannot confirm a link.
        known_duplicates -= {node for node in known_duplicates if not fabric.present[fabric.first_port[node]]}
        is_unconfirmed = np.isin(fabric.port_node[results.remote], list(known_duplicates))
        if len(
            queried := np.flatnonzero(
                is_unconfirmed & (self._fabric_state.get_port_states(results.remote) > PortState.DOWN)
            )
        ):
            replies, _ = await self._context.smp_client.query_neighbor(results.remote[queried], SmpAttribute.NODE_INFO)
            is_unconfirmed[queried] = ~(
                replies.ok & is_node_info_from_port(fabric, results.local[queried], replies.data)
            )
        return is_unconfirmed

    def _validate_links(self, results: _ProbeResults, is_unconfirmed: Mask) -> tuple[Mask, list[int]]:
        """Return which links are accepted, and the switches newly found to have a duplicate GUID."""
        fabric = self._fabric
        known_duplicates = self._quarantine.duplicate_guid_switches
        end_ports = fabric.get_end_ports()
        port_by_guid = dict(zip(fabric.port_guid[end_ports].tolist(), end_ports.tolist(), strict=True))
        accepted_links: dict[int, int] = {}  # in both directions
        is_accepted = np.zeros(len(results.local), np.bool_)
        duplicate_nodes = set()
        guids = NodeInfo.port_guid.get_uint64_column(results.node_info)
        columns = (
            results.local,
            results.remote,
            fabric.end_port_of[results.remote],
            fabric.port_node[results.remote],
            guids,
            fabric.peer[results.remote],
        )
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for index, (local, remote, end_port, node, guid, known) in enumerate(rows):
            existing_peer = accepted_links.get(remote, known)  # the port that already leads to `remote`
            if existing_peer == local:
                continue  # probed from both ends at once
            conflicting = existing_peer != NONE or local in accepted_links or is_unconfirmed[index]
            if remote == local:
                self._quarantine.block_link(
                    local, error_codes.LOOPBACK, f"{fabric.format_port(local)} is linked to itself", remote_port=local
                )
            elif conflicting or port_by_guid.setdefault(guid, end_port) != end_port:
                self._block_duplicate_guid(
                    local,
                    guid,
                    existing_peer if existing_peer != NONE else fabric.peer[port_by_guid.get(guid, end_port)],
                )
                duplicate_nodes.add(node)
            else:
                accepted_links[local] = remote
                accepted_links[remote] = local
                is_accepted[index] = True
        return is_accepted, [
            node for node in sorted(duplicate_nodes - known_duplicates) if fabric.switch_index[node] != NONE
        ]

    def _block_duplicate_guid(self, local: int, guid: int, other: int) -> None:
        fabric = self._fabric
        original = f"the device behind {fabric.format_port(other)}" if other != NONE else "another device"
        duplicate = f"The device behind {fabric.format_port(local)}"
        text = f"{duplicate} has the same GUID {format_guid(guid)} as {original}; quarantined"
        self._quarantine.block_link(local, error_codes.DUPLICATE_GUID, text, guid)

    def _add_links(self, results: _ProbeResults) -> None:
        fabric_state = self._fabric_state
        fabric = self._fabric
        local = results.local
        remote = results.remote
        stale = fabric.present[remote] & (fabric_state.get_port_states(remote) != fabric_state.get_port_states(local))
        fabric_state.invalidate_port_states(remote[stale])

        end_ports, first = np.unique(fabric.end_port_of[remote], return_index=True)
        self._add_end_ports(results.select_rows(first[~fabric.present[end_ports]]))
        fabric_state.add_links(local, remote)
        self._quarantine.release_ports(np.concatenate([local, remote]))

    def _add_end_ports(self, results: _ProbeResults) -> None:
        end_ports = self._fabric.end_port_of[results.remote]
        guids = NodeInfo.port_guid.get_uint64_column(results.node_info)
        m_keys = map(self._context.m_key_store.guess_key, guids.tolist(), results.keys.tolist(), strict=True)
        self._fabric_state.add_end_ports(end_ports, results.node_info, np.fromiter(m_keys, np.uint64, len(end_ports)))

    def _reprobe_duplicate_switch(self, switch: int) -> None:
        """Keep one link, which selects one of the switches with this GUID, and probe the other links from it."""
        fabric_state = self._fabric_state
        fabric = self._fabric
        self._quarantine.duplicate_guid_switches.add(switch)
        linked_ports = fabric_state.get_linked_ports(fabric.first_port[[switch]])
        fabric_state.update_directed_routes(get_loop_time())
        other_ports = linked_ports[fabric.peer[linked_ports] != fabric_state.directed_routes.parent_port[switch]]
        fabric_state.set_pending(other_ports, PendingWork.READ_PORT_INFO)
        self._remove_links(other_ports)
