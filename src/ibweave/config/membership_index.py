"""Evaluates partition rules as arrays, so that a change among 100,000 memberships takes milliseconds.

A *grant* is one member of one rule: a port GUID or a class of ports, and the membership that it gets.
"""

from enum import IntFlag, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ibweave.util.arrays import Guids, Ints, concatenate_ranges
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER

# `port_class` is a PortClass, or 0 for a grant to `guid`. `attributes` is a P_Key in bits 0 to 14, plus these flags.
GRANT = np.dtype([("guid", "<u8"), ("port_class", "<u4"), ("attributes", "<u4")])
LIMITED, FULL, INDEX0 = 1 << 15, 1 << 16, 1 << 17

_PKEY_BITS = 15
_PKEY_MASK = (1 << _PKEY_BITS) - 1
_SEQUENCE_SHIFT = 18  # above the attribute bits
_CLASS_BITS = 5


class PortClass(IntFlag):
    ALL = auto()
    ALL_CAS = auto()
    ALL_SWITCHES = auto()
    ALL_ROUTERS = auto()
    SELF = auto()


class Resolution(NamedTuple):
    """The P_Keys of each port. Ports to which the same grants apply share a *profile*."""

    profile_of_port: Ints
    pkeys: list[frozenset[int]]  # by profile, with the full-member bit where it applies
    index0_pkeys: list[int]  # by profile: the P_Key for index 0, without the full-member bit


class GrantIndex:
    def __init__(self, encoded_grants: bytes, allow_both: bool) -> None:
        """`encoded_grants` holds GRANT records in the order of the rules."""
        self._allow_both = allow_both
        implicit = np.array([(0, PortClass.ALL, DEFAULT_PKEY | LIMITED)], GRANT)
        grants = np.frombuffer(implicit.tobytes() + encoded_grants, GRANT)
        is_class = grants["port_class"] != 0
        # GUID grants between two class grants share a sequence number, so that equivalent GUIDs compare equal.
        sequence = 2 * np.cumsum(is_class) - is_class
        values = sequence << _SEQUENCE_SHIFT | grants["attributes"]
        self._classes: Ints = grants["port_class"][is_class].astype(np.int64)
        self._class_values: Ints = values[is_class]
        guids = grants["guid"][~is_class]
        order = np.argsort(guids, kind="stable")
        self._guids: Guids = guids[order]
        self._guid_values: Ints = values[~is_class][order]
        self._last_resolution: tuple[bytes, Resolution] | None = None

    def resolve_ports(self, guids: Guids, port_classes: Ints) -> Resolution:
        """`port_classes` has the PortClass flags of each port in `guids`."""
        arguments = guids.tobytes() + port_classes.tobytes()
        last = self._last_resolution
        if last is None or last[0] != arguments:
            last = self._last_resolution = arguments, self._compute_resolution(guids, port_classes)
        return last[1]

    def _compute_resolution(self, guids: Guids, port_classes: Ints) -> Resolution:
        starts, stops = np.searchsorted(self._guids, guids, "left"), np.searchsorted(self._guids, guids, "right")
        listed_ports = np.flatnonzero(stops > starts)
        id_by_grant_set = {b"": 0}
        grant_set_ids = np.zeros(len(guids), np.int64)
        grant_set_ids[listed_ports] = [
            id_by_grant_set.setdefault(self._guid_values[start:stop].tobytes(), len(id_by_grant_set))
            for start, stop in zip(starts[listed_ports].tolist(), stops[listed_ports].tolist(), strict=True)
        ]
        signatures = grant_set_ids << _CLASS_BITS | port_classes
        _, samples, profile_of_port = np.unique(signatures, return_index=True, return_inverse=True)
        profiles, attributes = self._list_grants(starts[samples], stops[samples], port_classes[samples])
        return Resolution(profile_of_port, *self._evaluate_grants(profiles, attributes, port_classes[samples]))

    def _list_grants(self, starts: Ints, stops: Ints, port_classes: Ints) -> tuple[Ints, Ints]:
        """Return the profile and attributes of each applicable grant, sorted by profile and then in rule order."""
        class_profiles, class_grants = np.nonzero(port_classes[:, None] & self._classes)
        profiles = np.concatenate([np.repeat(np.arange(len(starts)), stops - starts), class_profiles])
        values = np.concatenate(
            [self._guid_values[concatenate_ranges(starts, stops - starts)], self._class_values[class_grants]]
        )
        order = np.argsort(profiles << 32 | values >> _SEQUENCE_SHIFT, kind="stable")
        return profiles[order], values[order] & (1 << _SEQUENCE_SHIFT) - 1

    def _evaluate_grants(
        self, profiles: Ints, attributes: Ints, port_classes: Ints
    ) -> tuple[list[frozenset[int]], list[int]]:
        """Return each profile's P_Keys and its P_Key for index 0.

        The last grant of a P_Key determines the membership. The last index0 grant determines index 0, unless a later
        grant of the same P_Key overrides it.
        """
        final = _find_last_occurrences(profiles << _PKEY_BITS | attributes & _PKEY_MASK)
        index0 = np.flatnonzero(attributes & INDEX0)
        index0 = np.intersect1d(index0[_find_last_occurrences(profiles[index0])], final, assume_unique=True)
        index0_pkeys = np.full(len(port_classes), DEFAULT_PKEY)
        index0_pkeys[profiles[index0]] = attributes[index0] & _PKEY_MASK

        profiles, attributes = profiles[final], attributes[final]
        pkeys, full, limited = attributes & _PKEY_MASK, attributes & FULL != 0, attributes & LIMITED != 0
        promoted = ~full & (pkeys == DEFAULT_PKEY) & (port_classes[profiles] & int(PortClass.SELF) != 0)
        limited &= ~promoted & (~full | self._allow_both)
        is_granted = np.column_stack([limited, full | promoted])
        granted_pkeys = np.column_stack([pkeys, pkeys | FULL_MEMBER])[is_granted].tolist()
        bounds = np.searchsorted(profiles[np.nonzero(is_granted)[0]], np.arange(len(port_classes) + 1)).tolist()
        return [frozenset(granted_pkeys[start:stop]) for start, stop in pairwise(bounds)], index0_pkeys.tolist()


def _find_last_occurrences(values: Ints) -> Ints:
    """Return the index of the last occurrence of each distinct value, sorted by value."""
    return len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
