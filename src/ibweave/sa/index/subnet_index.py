"""Indexes over a snapshot for SA queries: port lookup by LID, GUID and GID, and partition checks."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

import numpy as np

from ibweave.config.qos import QosSelector
from ibweave.fabric.lid_lookup import build_port_by_lid
from ibweave.fabric.model import NONE, Fabric
from ibweave.sa.index.link_capabilities import LinkCapabilities, PortCapabilities
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints
from ibweave.wire.sa import GUID_BITS, WELL_KNOWN_SA_KEY
from ibweave.wire.smp import FULL_MEMBER, LINK_LOCAL_PREFIX

PKeyTable = tuple[int, ...]
ANY_SL = 0xF


@lru_cache(maxsize=4096)
def get_partitions(table: PKeyTable) -> frozenset[int]:
    return frozenset(pkey & ~FULL_MEMBER for pkey in table) - {0}


@lru_cache(maxsize=4096)
def get_usable_pkeys(sender: PKeyTable, receiver: PKeyTable) -> PKeyTable:
    """Return the sender's PKeys that the receiver accepts, lowest partition first.

    Two limited members cannot communicate.
    """
    accepted = [
        pkey
        for pkey in sender
        if pkey & ~FULL_MEMBER in get_partitions(receiver) and (pkey & FULL_MEMBER or pkey | FULL_MEMBER in receiver)
    ]
    return tuple(sorted(accepted, key=lambda pkey: (pkey & ~FULL_MEMBER, -pkey)))


def _have_same_descriptions(first: Fabric, second: Fabric) -> bool:
    return np.array_equal(first.description, second.description)


class EndPortIndex:
    """The end ports that have LIDs. Reused across snapshots, because most changes do not affect it."""

    def __init__(self, fabric: Fabric) -> None:
        end_ports = fabric.get_end_ports()
        self.ports = end_ports[fabric.lid[end_ports] > 0]
        self._entries = self.ports, fabric.lid[self.ports], fabric.lmc[self.ports], fabric.port_guid[self.ports]

    def has_same_entries(self, other: EndPortIndex) -> bool:
        return all(map(np.array_equal, self._entries, other._entries, strict=True))

    @cached_property
    def by_lid(self) -> memoryview:
        """The end port of each LID, or NONE if the LID is unassigned."""
        ports, lids, lmcs, _ = self._entries
        return build_port_by_lid(ports, lids, lmcs).data

    @cached_property
    def by_guid(self) -> dict[int, int]:
        ports, _, _, guids = self._entries
        return dict(zip(guids.tolist(), ports.tolist(), strict=True))


class SubnetIndex:
    """Built in the publishing thread, so that requests are served from the previous index until it is complete."""

    def __init__(self, snapshot: Snapshot, aliases: Mapping[int, int], previous: SubnetIndex | None) -> None:
        self.snapshot = snapshot
        self.fabric = snapshot.fabric
        self.options = snapshot.config.options
        self.aliases = aliases  # end port by alias GUID; a live mapping, not part of the snapshot
        self.prefixes = (self.options.subnet_prefix, LINK_LOCAL_PREFIX)
        routes = snapshot.routes
        self._multi_vl_routes = routes if routes and routes.vl_count > 1 else None
        # The SL bits that the configuration or a client may choose. Routing reserves the others for deadlock avoidance.
        self.free_sl_bits = (
            routes.vl_assignment.qos_bit if routes and routes.vl_count > 1 and routes.vl_assignment else ANY_SL
        )
        self._port_capabilities: PortCapabilities = PortCapabilities(
            snapshot, previous._port_capabilities if previous else None
        )
        self.links = LinkCapabilities(snapshot, self._port_capabilities)
        self.end_ports = EndPortIndex(self.fabric)
        if previous and self.end_ports.has_same_entries(previous.end_ports):
            self.end_ports = previous.end_ports
            same_config = snapshot.config is previous.snapshot.config
            if (
                same_config
                and "qos" in vars(previous)
                and previous.qos
                and _have_same_descriptions(self.fabric, previous.fabric)
            ):
                self.qos = previous.qos

    @cached_property
    def qos(self) -> QosSelector | None:
        config = self.snapshot.config
        return QosSelector(config.qos, config.partitions, self.fabric, self.snapshot.local_port) if config.qos else None

    def is_valid_for(self, snapshot: Snapshot) -> bool:
        """Return whether `snapshot` differs only in unindexed fields, as after each of a boot's thousands of joins."""
        indexed = ("fabric", "config", "routes", "pkeys", "sl_to_vl")
        return all(getattr(snapshot, name) is getattr(self.snapshot, name) for name in indexed)

    def get_routing_sl(self, source: int, destination: int) -> int:
        """Return the SL bits that the routing engine sets for this pair of end ports."""
        return self._multi_vl_routes.get_path_sl(self.fabric, source, destination) if self._multi_vl_routes else 0

    def find_port_by_gid(self, gid: int) -> int:
        return self.find_port_by_guid(gid & GUID_BITS) if gid >> 64 in self.prefixes else NONE

    def find_port_by_guid(self, guid: int) -> int:
        port = self.end_ports.by_guid.get(guid)
        return self.aliases.get(guid, NONE) if port is None else port

    def get_gid(self, port: int) -> int:
        return self.prefixes[0] << 64 | int(self.fabric.port_guid[port])

    def has_end_port(self, port: int) -> bool:
        return self.end_ports.by_lid[int(self.fabric.lid[port])] == port

    def is_partition_member(self, port: int, pkey: int) -> bool:
        """Return whether `port` is a full or limited member of the partition of `pkey`."""
        return pkey & ~FULL_MEMBER in get_partitions(self.snapshot.pkeys[port])

    def shares_pkey_with(self, requester: int, port: int) -> bool:
        return requester == port or bool(get_usable_pkeys(self.snapshot.pkeys[requester], self.snapshot.pkeys[port]))

    def filter_by_shared_pkey(self, requester: int, ports: Ints) -> Ints:
        """Return those of the end ports `ports` that share a usable PKey with `requester`."""
        tables = self.snapshot.pkeys
        ids = tables.ids[ports]
        is_shared = np.zeros(len(tables.values), np.bool_)
        for table_id in np.flatnonzero(np.bincount(ids)):
            is_shared[table_id] = bool(get_usable_pkeys(tables[requester], tables.values[table_id]))
        visible_ports: Ints = ports[is_shared[ids] | (ports == requester)]
        return visible_ports

    def is_secret_sa_key(self, sa_key: int) -> bool:
        """Return whether `sa_key` authenticates the requester. The default SA_Key does not, since it is public."""
        return sa_key == self.options.sa_key and sa_key not in (0, WELL_KNOWN_SA_KEY)
