"""The MTUs, rates and SLs that each link and each route supports.

A *capacity* is a bit mask with one bit per supported MTU, rate and SL. The capacity of a route is the AND of its
links' capacities, and 0 means that there is no route.
"""

import math
from functools import lru_cache

import numpy as np

from ibweave.config.options import Options
from ibweave.fabric.model import NONE, Fabric
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.smp import MAX_HOPS, NO_ROUTE, Capability, Capability2, PortInfo

_RATES = sorted(RATE_GBPS, key=RATE_GBPS.__getitem__)
_ALL_SLS = 0xFFFF
_MTU_SHIFT = 16
_RATE_SHIFT = _MTU_SHIFT + len(MTU_BYTES)
RATE_BITS = (1 << len(_RATES)) - 1 << _RATE_SHIFT
_DISCARD_VL = 15

# A port supports each of these rate codes if it has any of the listed capabilities. Older drivers reject them.
_LAST_LEGACY_RATE_CODE = 18
_NDR_OR_LATER = Capability2.NDR | Capability2.XDR
_CAPABILITIES_BY_RATE_CODE = {
    19: Capability2.WIDTH_2X,
    20: Capability2.WIDTH_2X | Capability2.HDR | _NDR_OR_LATER,
    21: Capability2.HDR | _NDR_OR_LATER,
    22: Capability2.HDR | _NDR_OR_LATER,
    23: _NDR_OR_LATER,
    24: _NDR_OR_LATER,
    25: Capability2.XDR,
}


@lru_cache(maxsize=1024)
def get_mtu_codes(capacity: int) -> tuple[int, ...]:
    """Return the MTU codes in `capacity`, smallest first."""
    return tuple(code for index, code in enumerate(MTU_BYTES) if capacity >> _MTU_SHIFT + index & 1)


@lru_cache(maxsize=1024)
def get_rate_codes(capacity: int) -> tuple[int, ...]:
    """Return the rate codes in `capacity`, slowest first."""
    return tuple(code for index, code in enumerate(_RATES) if capacity >> _RATE_SHIFT + index & 1)


def supports_sl(capacity: int, sl: int) -> bool:
    return bool(capacity >> sl & 1)


def _get_sl_mask(sl_to_vl: bytes) -> int:
    """Return the mask of SLs that an output port's SL2VL table does not discard, from at least one input port."""
    if not sl_to_vl:
        return _ALL_SLS
    vls = (vl for pair in sl_to_vl for vl in divmod(pair, 16))
    return sum({1 << index % 16 for index, vl in enumerate(vls) if vl != _DISCARD_VL})


def _find_changed_ports(before: Fabric, after: Fabric) -> Ints:
    """Return the ports that are new, or whose PortInfo or whose switch's port 0 PortInfo changed."""
    known_count = before.port_count
    changed = np.ones(after.port_count, np.bool_)
    changed[:known_count] = False
    words = before.port_info.view(np.uint64), after.port_info[:known_count].view(np.uint64)
    changed[np.flatnonzero(words[0] != words[1]) // words[0].shape[1]] = True
    return np.flatnonzero(changed | changed[after.end_port_of])


def _compute_port_capacities(fabric: Fabric, ports: Ints) -> Ints:
    """Return the MTU and rate bits of each of `ports`, ignoring the remote port."""
    port_info = fabric.port_info[ports]
    mtu = PortInfo.mtu_cap.get_column(port_info)
    neighbor_mtu = np.where(fabric.port_number[ports] > 0, PortInfo.neighbor_mtu.get_column(port_info), 0)
    mtu = np.where(neighbor_mtu, np.minimum(mtu, neighbor_mtu), mtu).clip(1, len(MTU_BYTES))
    rate = np.searchsorted([RATE_GBPS[code] for code in _RATES], fabric.get_link_gbps(ports), side="right")
    capacities: Ints = (1 << mtu) - 1 << _MTU_SHIFT | (1 << rate) - 1 << _RATE_SHIFT
    return capacities


def _compute_link_capacities(snapshot: Snapshot, port_capacities: Ints) -> Ints:
    """Return the capacity of each output port, limited by both ends of its link."""
    fabric = snapshot.fabric
    ports = np.arange(fabric.port_count)
    is_linked = fabric.peer != NONE
    sl_masks = np.array([_get_sl_mask(sl2vl_table) for sl2vl_table in snapshot.sl_to_vl.values])[snapshot.sl_to_vl.ids]
    capacities = port_capacities & port_capacities[np.where(is_linked, fabric.peer, ports)] | sl_masks
    is_usable = fabric.present & (is_linked | (fabric.port_number == 0))
    return np.where(is_usable, capacities, 0)


def _compute_rate_code_masks(port_info: Rows, options: Options) -> Ints:
    """Return a capacity mask per end port that clears the rate codes it does not support or `options` disallow."""
    has_mask2 = PortInfo.capability_mask.get_column(port_info) & int(Capability.MASK2) != 0
    capabilities = np.where(has_mask2, PortInfo.capability_mask2.get_column(port_info), 0)
    max_code = min(
        options.max_rate_enum, _LAST_LEGACY_RATE_CODE if options.use_original_extended_sa_rates_only else 255
    )
    max_gbps = RATE_GBPS.get(max_code, math.inf)
    disallowed = (
        index for index, code in enumerate(_RATES) if index and (code > max_code or RATE_GBPS[code] > max_gbps)
    )
    masks = np.full(len(port_info), ~sum(1 << _RATE_SHIFT + index for index in disallowed))
    for code, required in _CAPABILITIES_BY_RATE_CODE.items():
        masks[capabilities & int(required) == 0] &= ~(1 << _RATE_SHIFT + _RATES.index(code))
    return masks


class PortCapabilities:
    """Per-port capabilities from PortInfo. Built after every repair, so it is updated from the previous instance."""

    def __init__(self, snapshot: Snapshot, previous: PortCapabilities | None) -> None:
        self._fabric = fabric = snapshot.fabric
        self._options = options = snapshot.config.options
        self.capacities: Ints = np.zeros(fabric.port_count, np.int64)
        self.rate_code_masks: Ints = np.zeros(fabric.port_count, np.int64)
        ports = np.arange(fabric.port_count)
        if previous and previous._options is options:
            known_count = len(previous.capacities)
            self.capacities[:known_count] = previous.capacities
            self.rate_code_masks[:known_count] = previous.rate_code_masks
            ports = _find_changed_ports(previous._fabric, fabric)
        self.capacities[ports] = _compute_port_capacities(fabric, ports)
        self.rate_code_masks[ports] = _compute_rate_code_masks(fabric.port_info[ports], options)


class LinkCapabilities:
    """Route capacities. Holds memoryviews, whose scalar indexing is several times faster than NumPy's."""

    def __init__(self, snapshot: Snapshot, ports: PortCapabilities) -> None:
        fabric, routes = snapshot.fabric, snapshot.routes
        egress = _compute_link_capacities(snapshot, ports.capacities)
        is_linked = fabric.peer != NONE
        switch_by_port = fabric.switch_index[fabric.port_node]
        next_switch = np.where(
            is_linked, switch_by_port[fabric.peer], np.where(fabric.port_number == 0, switch_by_port, NONE)
        )
        last_hop = np.where(is_linked, fabric.peer, np.arange(fabric.port_count))
        is_routed = next_switch != NONE
        if routes is not None:
            is_routed[routes.unreachable_ports] = False
            is_routed[routes.find_ports_disconnected_from(fabric, snapshot.local_port)] = False
        isl_capacities = egress[is_linked & fabric.present & (switch_by_port != NONE) & (next_switch != NONE)]

        self.rate_code_masks = ports.rate_code_masks
        self.egress_capacities: memoryview = egress.data
        self._source_capacities: memoryview = np.where(is_routed, egress, 0).data
        self._destination_capacities: memoryview = np.where(is_routed, egress[last_hop], 0).data
        self._next_switch: memoryview = next_switch.data
        self._last_hop: memoryview = last_hop.data
        self._min_isl_capacity = int(np.bitwise_and.reduce(isl_capacities))
        self._first_port = fabric.first_port[fabric.switches].tolist()
        self._lfts = routes.lfts.data if routes is not None else None

    def get_route_capacity(self, source: int, destination: int, dlid: int) -> int:
        """Return the capacity of the LFT route from end port `source` to `dlid` of end port `destination`."""
        capacity = self._source_capacities[source] & self._destination_capacities[destination]
        if not capacity:
            is_direct = destination in (source, self._last_hop[source])
            return self.egress_capacities[source] if is_direct else 0
        if capacity & self._min_isl_capacity == capacity:
            return capacity  # routes are verified, and every ISL supports at least this capacity
        return capacity if source == destination else self._trace_route(capacity, source, destination, dlid)

    def _trace_route(self, capacity: int, port: int, destination: int, dlid: int) -> int:
        lfts = self._lfts
        next_switch = self._next_switch
        egress = self.egress_capacities
        first_port = self._first_port
        if lfts is None or dlid >= len(lfts):
            return 0
        last_hop = self._last_hop[destination]
        for _ in range(MAX_HOPS):
            switch = next_switch[port]
            if switch == NONE or (port_number := lfts[dlid, switch]) == NO_ROUTE:
                break
            port = first_port[switch] + port_number
            if port == last_hop:
                return capacity
            capacity &= egress[port]
        return 0
