"""Partition membership, and the statically configured multicast groups.

The rules apply in order, and the last rule that names a port determines its membership of that partition. Before the
first rule, every port is a limited member of the default partition. After the last, the SM port is a full member,
because otherwise no host could reach the SA.
"""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ibweave.config import membership_index
from ibweave.config.diagnostics import ConfigWarning
from ibweave.config.options import Options
from ibweave.fabric.model import Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.util.arrays import Ints
from ibweave.util.content_hash import hash_content
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER, NodeInfo, NodeType
lazy from ibweave.config.parsers.partitions_conf import parse_rules  # lazy, because it imports this module

IPOIB_QKEY = 0x0B1B
LINK_LOCAL = 2
BROADCAST_MGID = 0xFF12_401B_0000_0000_0000_0000_FFFF_FFFF  # RFC 4391, with a zero P_Key field
MGID_PKEY_SHIFT, MGID_SCOPE_SHIFT = 80, 112


class Membership(StrEnum):
    LIMITED = "limited"
    FULL = "full"
    BOTH = "both"


class PortKeyword(StrEnum):
    ALL = "ALL"
    ALL_CAS = "ALL_CAS"
    ALL_SWITCHES = "ALL_SWITCHES"
    ALL_ROUTERS = "ALL_ROUTERS"
    SELF = "SELF"


KEYWORD_BY_NODE_TYPE: dict[int, PortKeyword] = {
    NodeType.CA: PortKeyword.ALL_CAS,
    NodeType.SWITCH: PortKeyword.ALL_SWITCHES,
    NodeType.ROUTER: PortKeyword.ALL_ROUTERS,
}


_MEMBERSHIP_FLAGS = {
    Membership.LIMITED: membership_index.LIMITED,
    Membership.FULL: membership_index.FULL,
    Membership.BOTH: membership_index.LIMITED | membership_index.FULL,
}


class Member(NamedTuple):
    guid_or_class: int | PortKeyword  # a port GUID, or a class of ports
    membership: Membership = Membership.LIMITED


@dataclass(frozen=True)
class StaticGroup:
    """A multicast group that exists with no members. `mtu` and `rate` are the SA's codes."""

    mgid: int
    pkey: int  # with the full-member bit
    qkey: int = IPOIB_QKEY
    mtu: int = 4
    rate: int = 3
    sl: int = 0
    tclass: int = 0
    flow_label: int = 0

    @classmethod
    def create_broadcast(cls, pkey: int, **settings: int) -> StaticGroup:
        return cls(BROADCAST_MGID | (pkey | FULL_MEMBER) << MGID_PKEY_SHIFT, pkey | FULL_MEMBER, **settings)

    @property
    def scope(self) -> int:
        return self.mgid >> MGID_SCOPE_SHIFT & 0xF

    @property
    def hop_limit(self) -> int:
        return 0 if self.scope == LINK_LOCAL else 255

    @property
    def is_broadcast(self) -> bool:
        return self.mgid == StaticGroup.create_broadcast(self.pkey).mgid


@dataclass(frozen=True)
class Partition:
    """One rule of partitions.conf. Rules with the same P_Key are cumulative."""

    name: str
    pkey: int  # without the full-member bit
    members: tuple[Member, ...] = ()
    groups: tuple[StaticGroup, ...] = ()
    sl: int = 0
    index0: bool = False
    line: int | None = field(default=None, compare=False)

    @cached_property
    def encoded_grants(self) -> bytes:
        """`members`, as GRANT records. Cached, since most rules outlive a change made at run time."""
        attributes = self.pkey | membership_index.INDEX0 if self.index0 else self.pkey
        records = [
            (0, membership_index.PortClass[guid_or_class], attributes | _MEMBERSHIP_FLAGS[membership])
            if isinstance(guid_or_class, PortKeyword)
            else (guid_or_class, 0, attributes | _MEMBERSHIP_FLAGS[membership])
            for guid_or_class, membership in self.members
        ]
        return np.array(records, membership_index.GRANT).tobytes()

    @cached_property
    def digest(self) -> bytes:
        """A hash of the rule's effect, which excludes `name` and `line`."""
        return hash_content((self.pkey, self.groups, self.sl, self.encoded_grants))


_OPEN_DEFAULT_RULE = Partition(
    "Default", DEFAULT_PKEY, (Member(PortKeyword.ALL, Membership.FULL),), (StaticGroup.create_broadcast(DEFAULT_PKEY),)
)


@dataclass(frozen=True)
class Partitions:
    """A list of rules. The default, used without a file, makes every port a full member of the default partition."""

    rules: tuple[Partition, ...] = (_OPEN_DEFAULT_RULE,)
    from_file: bool = False
    allow_both: bool = False
    warnings: tuple[ConfigWarning, ...] = field(default=(), compare=False)

    @cached_property
    def _grant_index(self) -> membership_index.GrantIndex:
        return membership_index.GrantIndex(b"".join([rule.encoded_grants for rule in self.rules]), self.allow_both)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join([rule.digest for rule in self.rules])).digest()

    @cached_property
    def names(self) -> dict[int, str]:
        """Partition names by P_Key without the full-member bit. The first rule for a P_Key sets its name."""
        names = {DEFAULT_PKEY: "Default"}
        for rule in self.rules:
            names.setdefault(rule.pkey, rule.name)
        return names

    @cached_property
    def sl_by_pkey(self) -> dict[int, int]:
        """The path SL by P_Key without the full-member bit. The last rule for a P_Key sets its SL."""
        return {DEFAULT_PKEY: 0} | {rule.pkey: rule.sl for rule in self.rules}

    @cached_property
    def groups(self) -> tuple[StaticGroup, ...]:
        """The static multicast groups. The first rule that names an MGID defines its group."""
        by_mgid: dict[int, StaticGroup] = {}
        for rule in self.rules:
            for group in rule.groups:
                by_mgid.setdefault(group.mgid, group)
        return tuple(by_mgid.values())

    def compute_memberships(self, fabric: Fabric, sm_port: int) -> PerPort[frozenset[int]]:
        """Return each end port's P_Keys, with the full-member bit where it applies."""
        result = PerPort(fabric.port_count, frozenset[int]())
        end_ports, resolution = self._resolve_end_ports(fabric, sm_port)
        result.ids[end_ports] = np.array([result.intern_value(pkeys) for pkeys in resolution.pkeys], np.int64)[
            resolution.profile_of_port
        ]
        return result

    def compute_index0_pkeys(self, fabric: Fabric, sm_port: int) -> PerPort[int]:
        """Return the desired P_Key at index 0 of each end port, without the full-member bit."""
        result = PerPort(fabric.port_count, DEFAULT_PKEY)
        end_ports, resolution = self._resolve_end_ports(fabric, sm_port)
        ids = np.array([result.intern_value(pkey) for pkey in resolution.index0_pkeys], np.int64)
        result.ids[end_ports] = ids[resolution.profile_of_port]
        return result

    def _resolve_end_ports(self, fabric: Fabric, sm_port: int) -> tuple[Ints, membership_index.Resolution]:
        end_ports = fabric.get_end_ports()
        node_types = NodeInfo.node_type.get_column(fabric.node_info)[fabric.port_node[end_ports]]
        port_classes = np.full(len(end_ports), int(membership_index.PortClass.ALL))
        for node_type, port_keyword in KEYWORD_BY_NODE_TYPE.items():
            port_classes[node_types == node_type] |= int(membership_index.PortClass[port_keyword])
        port_classes[end_ports == sm_port] |= int(membership_index.PortClass.SELF)
        return end_ports, self._grant_index.resolve_ports(fabric.port_guid[end_ports], port_classes)


def parse_partitions(text: str, path: Path | str, options: Options | None = None) -> Partitions:
    """Parse partitions.conf. A text without rules gives the default Partitions, with `from_file` false."""
    options = options or Options()
    rules, warnings = parse_rules(text, path, options.qos)
    return Partitions(rules, True, options.allow_both_pkeys, warnings) if rules else Partitions()
