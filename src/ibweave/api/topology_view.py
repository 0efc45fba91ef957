"""A snapshot with node names and levels, and with the known links that are down as well as those that are up."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from ibweave.events.types import PortId
from ibweave.fabric.levels import compute_node_levels, is_aggregation_node
from ibweave.fabric.model import NONE, Fabric, pad_to_length
from ibweave.fabric.name_lookup import NodeNameIndex, find_port, resolve_names
from ibweave.sm.status import StatusPublisher
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_guid


class LinkTracker:
    """Pairs each snapshot with the known links. It runs in the SM's event loop, so it does no other work."""

    def __init__(self, status_publisher: StatusPublisher, get_known_peers: Callable[[], Ints]) -> None:
        self._status_publisher, self._get_known_peers = status_publisher, get_known_peers
        self._fabric: Fabric | None = None
        self._known_peers: Ints | None = None
        self._peers: Ints = np.zeros(0, np.int64)
        self._latest: tuple[Snapshot, Ints] | None = None
        status_publisher.listeners.append(self._update_latest)
        self._update_latest()

    def get_peers(self, snapshot: Snapshot) -> Ints:
        """Return, by port of `snapshot`, the remote port of its link, up or down. Thread-safe."""
        latest = self._latest
        if latest and latest[0] is snapshot:
            return latest[1]
        return _merge_peers(snapshot.fabric.peer, self._get_known_peers())

    def _update_latest(self) -> None:
        snapshot = self._status_publisher.current.snapshot
        known_peers = self._get_known_peers()
        if snapshot and (snapshot.fabric is not self._fabric or known_peers is not self._known_peers):
            self._fabric = snapshot.fabric
            self._known_peers = known_peers
            self._peers = _merge_peers(snapshot.fabric.peer, known_peers)
        self._latest = (snapshot, self._peers) if snapshot else None


def _merge_peers(peers: Ints, known_peers: Ints) -> Ints:
    known_peers = pad_to_length(known_peers, len(peers), NONE)[: len(peers)]
    return np.where((peers == NONE) & (known_peers < len(peers)), known_peers, peers)


class TopologyLayout:
    """The part of the topology that does not change when links go down or up."""

    def __init__(self, fabric: Fabric, peers: Ints) -> None:
        self._fabric, self._peers = fabric, peers
        self.names = [fabric.format_node(node) for node in range(fabric.node_count)]
        self.name_index = NodeNameIndex(fabric)
        self.guids = [format_guid(guid) for guid in fabric.node_guid.tolist()]
        ports = np.arange(fabric.port_count)
        lower_ports = np.flatnonzero((peers >= ports) & (peers[peers] == ports))
        is_reversed = ~fabric.is_switch_port(lower_ports)
        # By link. The local port is a switch port, if the link has one.
        self.local_ports: Ints = np.where(is_reversed, peers[lower_ports], lower_ports)
        self.remote_ports: Ints = peers[self.local_ports]
        self.link_by_port: Ints = np.full(fabric.port_count, NONE)
        self.link_by_port[self.local_ports] = self.link_by_port[self.remote_ports] = np.arange(len(lower_ports))

    def matches_topology(self, fabric: Fabric, peers: Ints) -> bool:
        return (
            np.array_equal(peers, self._peers)
            and np.array_equal(fabric.description, self._fabric.description)
            and np.array_equal(fabric.node_guid, self._fabric.node_guid)
            and fabric.names == self._fabric.names
        )

    @cached_property
    def levels(self) -> Ints:
        return compute_node_levels(self._fabric, self.local_ports, self.remote_ports)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._peers.tobytes() + "\n".join(self.names + self.guids).encode()).hexdigest()[:16]


class TopologyView:
    def __init__(self, snapshot: Snapshot, peers: Ints, previous: TopologyView | None = None) -> None:
        self.snapshot = snapshot
        self.fabric = snapshot.fabric
        self.peers = peers
        self.layout: TopologyLayout = (
            previous.layout
            if previous and previous.layout.matches_topology(self.fabric, peers)
            else TopologyLayout(self.fabric, peers)
        )
        self.connected = self.fabric.peer[self.layout.local_ports] == self.layout.remote_ports  # by link
        self.node_present = np.bincount(self.fabric.port_node, self.fabric.present, self.fabric.node_count) > 0

    @cached_property
    def port_by_guid(self) -> dict[int, int]:
        """The end ports that are present, by port GUID."""
        end_ports = self.fabric.get_end_ports()
        return dict(zip(self.fabric.port_guid[end_ports].tolist(), end_ports.tolist(), strict=True))

    @cached_property
    def ca_lids(self) -> Ints:
        ca_ports = self.fabric.get_ca_ports()
        return self.fabric.lid[ca_ports[~is_aggregation_node(self.fabric)[self.fabric.port_node[ca_ports]]]]

    @cached_property
    def _port_ranges(self) -> dict[int, range]:
        """The port indexes of each node, by node GUID. Of two nodes with one GUID, the present one wins."""
        guids = self.fabric.node_guid.tolist()
        bounds = [*self.fabric.first_port.tolist(), self.fabric.port_count]
        nodes = np.argsort(self.node_present, kind="stable").tolist()
        return {guids[node]: range(bounds[node], bounds[node + 1]) for node in nodes}

    def find_ports(self, port_ids: Iterable[PortId]) -> tuple[int, ...]:
        """Return the indexes of those of `port_ids` that this view has."""
        return tuple(
            ports[number] for guid, number in port_ids if number < len(ports := self._port_ranges.get(guid, range(0)))
        )

    def list_known_nodes(self) -> Ints:
        """Return all nodes but those that were replaced or removed with `ibweave forget`."""
        linked_nodes = self.fabric.port_node[np.append(self.layout.local_ports, self.layout.remote_ports)]
        return np.union1d(np.flatnonzero(self.node_present), linked_nodes)

    def find_port(self, text: str) -> int:
        return find_port(self.fabric, text, self.layout.name_index)

    def resolve_names(self, text: str) -> list[tuple[int, int]]:
        return resolve_names(self.fabric, text, self.layout.name_index)

    def resolve_ports(self, text: str) -> list[int]:
        """Return the ports that the name or host list `text` selects. Port 0 represents a whole node."""
        return [int(self.fabric.first_port[node]) if port == NONE else port for node, port in self.resolve_names(text)]

    def get_node_name(self, port_guid: int) -> str | None:
        port = self.port_by_guid.get(port_guid)
        return None if port is None else self.layout.names[self.fabric.port_node[port]]

    def format_link(self, link: int) -> str:
        return " <-> ".join(
            self.fabric.format_port(ports[link]) for ports in (self.layout.local_ports, self.layout.remote_ports)
        )

    def get_links_at(self, port: int) -> Ints:
        """Return the link at `port`; for port 0, all links of its node."""
        fabric = self.fabric
        ports = np.array([port]) if fabric.port_number[port] else fabric.get_node_ports(fabric.port_node[[port]])
        links = self.layout.link_by_port[ports]
        return np.extract(links != NONE, links)

    def find_switch_port(self, switch_guid: int, port_number: int) -> int:
        """Return the port index, or NONE if the switch has never been discovered."""
        nodes = np.flatnonzero(self.fabric.node_guid == switch_guid)
        return int(self.fabric.first_port[nodes[0]]) + port_number if len(nodes) else NONE
