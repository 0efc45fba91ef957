"""Compares tenants with the P_Key tables that the ports have acknowledged."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from ibweave.config.partitions import Membership, Partitions
from ibweave.runtime_config.tenants import Tenant
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.formatting import format_count, format_guid, format_list
from ibweave.wire.smp import FULL_DEFAULT_PKEY, FULL_MEMBER


class TenantAudit:
    def __init__(self, snapshot: Snapshot, port_by_guid: Mapping[int, int]) -> None:
        """`port_by_guid` has the end ports that are present in `snapshot`."""
        self._snapshot = snapshot
        self._port_by_guid = port_by_guid

    @cached_property
    def port_count_by_pkey(self) -> Counter[int]:
        """The number of CA ports that have each P_Key, keyed with the membership bit."""
        counts: Counter[int] = Counter()
        for pkey_table, ports in self._snapshot.pkeys.group_by_value(self._snapshot.fabric.get_ca_ports()):
            counts.update(dict.fromkeys(pkey_table, len(ports)))
        return counts

    def is_programmed(self, tenant: Tenant, guid: int) -> bool:
        """Whether the member `guid` is present and has the P_Key with its membership."""
        port = self._port_by_guid.get(guid)
        membership, _ = tenant.members[guid]
        pkey = tenant.pkey | FULL_MEMBER if membership is Membership.FULL else tenant.pkey
        return port is not None and pkey in self._snapshot.pkeys[port]

    def find_mismatched_ports(self, partitions: Partitions, pkey: int, ports: Iterable[int]) -> list[int]:
        """Return those of `ports` that are absent, or whose membership of `pkey` differs from `partitions`."""
        snapshot = self._snapshot
        pkey_values = {pkey, pkey | FULL_MEMBER}
        desired_pkeys = partitions.compute_memberships(snapshot.fabric, snapshot.local_port)
        return [
            port
            for port in ports
            if not snapshot.fabric.present[port]
            or pkey_values & desired_pkeys[port] != pkey_values.intersection(snapshot.pkeys[port])
        ]

    def generate_warnings(self, tenant: Tenant, listed_guids: Iterable[int]) -> Iterator[str]:
        """Absence is reported for `listed_guids` only; everything else for the whole tenant."""
        if absent_guids := [format_guid(guid) for guid in listed_guids if guid not in self._port_by_guid]:
            yield f"No port in the fabric has the GUID {format_list(absent_guids)}; it joins when it appears"
        present_guids = sorted(tenant.members.keys() & self._port_by_guid.keys())
        if displaced_guids := [format_guid(guid) for guid in present_guids if self._is_displaced(tenant, guid)]:
            yield f"Another P_Key is at index 0 on {format_list(displaced_guids)}"
        if tenant.members:
            yield from self._generate_isolation_warnings([self._port_by_guid[guid] for guid in present_guids])

    def _is_displaced(self, tenant: Tenant, guid: int) -> bool:
        _, index0 = tenant.members[guid]
        if not (index0 and self.is_programmed(tenant, guid)):
            return False
        return self._snapshot.pkeys[self._port_by_guid[guid]][0] & ~FULL_MEMBER != tenant.pkey

    def _generate_isolation_warnings(self, member_ports: list[int]) -> Iterator[str]:
        """The SM's port is always a full member of the default partition, so it is not counted."""
        snapshot = self._snapshot
        unisolated_count = sum(
            FULL_DEFAULT_PKEY in snapshot.pkeys[port] for port in member_ports if port != snapshot.local_port
        )
        if unisolated_count:
            members = format_count(unisolated_count, "member")
            yield f"Not isolated: {members} with full membership of the default partition"
        sm_ca_port_count = 0 if snapshot.fabric.is_switch_port(np.array([snapshot.local_port]))[0] else 1
        nonmember_count = self.port_count_by_pkey[FULL_DEFAULT_PKEY] - unisolated_count - sm_ca_port_count
        if nonmember_count > 0:
            yield (
                f"{format_count(nonmember_count, 'other host port')} can reach the members through the default "
                "partition; `Default=0x7fff, ipoib: ALL=limited, SELF=full;` in partitions.conf prevents that"
            )
