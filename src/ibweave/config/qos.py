"""The QoS policy, which selects the QoS level for a PathRecord query."""

from dataclasses import dataclass, field

import numpy as np

from ibweave.config.diagnostics import ConfigWarning
from ibweave.config.partitions import KEYWORD_BY_NODE_TYPE, Partitions, PortKeyword
from ibweave.config.value_parsers import Pairs
from ibweave.fabric.model import Fabric
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.smp import FULL_MEMBER, NodeInfo

Ranges = Pairs  # inclusive (minimum, maximum) pairs


def is_in_ranges(value: int | None, ranges: Ranges) -> bool:
    return value is not None and any(minimum <= value <= maximum for minimum, maximum in ranges)


@dataclass(frozen=True)
class QosLevel:
    """The parameters of a matching path. The limits are in the SA's encoding, and None if not set."""

    name: str
    sl: int
    mtu_limit: int | None = None
    rate_limit: int | None = None
    packet_life: int | None = None
    pkeys: Ranges = ()  # if any, the path must use one of these; without the full-member bit

    def allows_pkey(self, pkey: int) -> bool:
        return not self.pkeys or is_in_ranges(pkey & ~FULL_MEMBER, self.pkeys)


@dataclass(frozen=True)
class PortGroup:
    """The ports that match any of the criteria."""

    name: str
    guids: Ranges = ()
    port_names: tuple[tuple[str, int], ...] = ()  # (node description, port number)
    pkeys: Ranges = ()
    partitions: tuple[str, ...] = ()
    classes: tuple[PortKeyword, ...] = ()


@dataclass(frozen=True)
class MatchRule:
    """A query must match every non-empty criterion."""

    level: QosLevel
    sources: tuple[PortGroup, ...] = ()
    destinations: tuple[PortGroup, ...] = ()
    pkeys: Ranges = ()
    service_ids: Ranges = ()
    qos_classes: Ranges = ()


@dataclass(frozen=True)
class QosPolicy:
    default: QosLevel
    rules: tuple[MatchRule, ...] = ()
    warnings: tuple[ConfigWarning, ...] = field(default=(), compare=False)

    @property
    def port_groups(self) -> list[PortGroup]:
        return list(dict.fromkeys(group for rule in self.rules for group in rule.sources + rule.destinations))


class QosSelector:
    """A QoS policy with its port groups resolved in one fabric. Must be rebuilt when the fabric changes."""

    def __init__(self, qos_policy: QosPolicy, partitions: Partitions, fabric: Fabric, sm_port: int) -> None:
        self._default_level = qos_policy.default
        self._fabric = fabric
        self._partitions = partitions
        self._sm_port = sm_port
        self._memberships = partitions.compute_memberships(fabric, sm_port)
        masks = {group: self.compute_port_mask(group) for group in qos_policy.port_groups}

        def merge_masks(groups: tuple[PortGroup, ...]) -> bytes:
            return np.any([masks[group] for group in groups], axis=0).tobytes() if groups else b""

        self._rules = [(rule, merge_masks(rule.sources), merge_masks(rule.destinations)) for rule in qos_policy.rules]
        self.port_classes: Ints = np.zeros(fabric.port_count, np.int64)  # equal for ports in the same groups
        for mask in masks.values():
            self.port_classes = np.unique(self.port_classes * 2 + mask, return_inverse=True)[1]

    def select_level(
        self,
        source_port: int,
        dest_port: int,
        pkey: int | None = None,
        service_id: int | None = None,
        qos_class: int | None = None,
    ) -> QosLevel:
        """Return the level of the first matching rule. Pass None for components absent from the component mask."""
        for rule, sources, destinations in self._rules:
            if (
                (not sources or sources[source_port])
                and (not destinations or destinations[dest_port])
                and (not rule.pkeys or (pkey is not None and is_in_ranges(pkey & ~FULL_MEMBER, rule.pkeys)))
                and (not rule.service_ids or is_in_ranges(service_id, rule.service_ids))
                and (not rule.qos_classes or is_in_ranges(qos_class, rule.qos_classes))
            ):
                return rule.level
        return self._default_level

    def compute_port_mask(self, group: PortGroup) -> Mask:
        fabric = self._fabric
        end_ports = fabric.get_end_ports()
        end_ports = end_ports[np.argsort(fabric.port_guid[end_ports])]
        guids, nodes = fabric.port_guid[end_ports], fabric.port_node[end_ports]

        pkeys = {
            pkey
            for pkey, name in self._partitions.names.items()
            if name in group.partitions or is_in_ranges(pkey, group.pkeys)
        }
        is_member = [
            any(pkey & ~FULL_MEMBER in pkeys for pkey in port_pkeys) for port_pkeys in self._memberships.values
        ]
        selected: Mask = np.array(is_member)[self._memberships.ids]

        bounds = np.array(group.guids, np.uint64).reshape(-1, 2)
        starts, stops = np.searchsorted(guids, bounds[:, 0]), np.searchsorted(guids, bounds[:, 1], side="right")
        for start, stop in zip(starts, stops, strict=True):
            selected[end_ports[start:stop]] = True

        node_types = [
            node_type for node_type, port_keyword in KEYWORD_BY_NODE_TYPE.items() if port_keyword in group.classes
        ]
        selected[end_ports] |= np.isin(NodeInfo.node_type.get_column(fabric.node_info)[nodes], node_types) | (
            PortKeyword.ALL in group.classes
        )
        selected[end_ports] |= (end_ports == self._sm_port) & (PortKeyword.SELF in group.classes)

        if group.port_names:
            rows = fabric.description[nodes]
            descriptions = np.strings.strip((rows * np.minimum.accumulate(rows != 0, axis=1)).view("S64")[:, 0])
            for port_number in {number for _, number in group.port_names}:
                names = [name.encode() for name, number in group.port_names if number == port_number]
                selected[end_ports] |= np.isin(descriptions, names) & (fabric.port_number[end_ports] == port_number)
        return selected
