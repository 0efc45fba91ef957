"""torus-2QoS: dimension-order routing on a torus or mesh, with SLs that failures do not change.

Each ring has a dateline, and an SL has one bit for each axis whose dateline the shortest path
crosses. That bit selects one of two VLs along the axis, so neither VL forms a cycle. A broken ring
cannot form a cycle, so a path may take the opposite direction on the same SL. A path whose corner
switch is missing turns one hop early, and then turns against the dimension order; the hop after
such a turn uses separate VLs. The highest SL bit is reserved for QoS.
"""

from dataclasses import replace

import numpy as np

from ibweave.config.parsers.torus_conf import TorusConfig
from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.verify_vls import find_vl_credit_loop
from ibweave.routing.engines.minhop import get_retained_dest_switches, route_with_ranker
from ibweave.routing.engines.torus_coordinates import find_coordinates
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.routing.model.vl_assignment import END_PORT_CLASS, VlAssignment
from ibweave.util.arrays import Bytes, Ints, Rows
from ibweave.wire.smp import SL_COUNT

QOS_BIT = 8
DATELINE_VL_BIT = 1
BACK_TURN_VL_BIT = 2
QOS_VL_BIT = 4
MAX_ROOT_ATTEMPTS = 8
UP, DOWN = 0, 1


def route_torus(request: RoutingRequest, name: str) -> RoutingResult:
    torus = request.config.routing.torus
    vl_count, limit_reason = request.get_vl_limit()
    if torus is None:
        raise RoutingError("no torus configuration file. Set torus_config")
    grid = Grid(request, torus, find_coordinates(request, torus))
    if (grid.switch_at == NONE).any():
        required_vl_count = 2 * BACK_TURN_VL_BIT
    elif grid.wraps.any():
        required_vl_count = 2 * DATELINE_VL_BIT
    else:
        required_vl_count = 1
    if vl_count < required_vl_count:
        raise RoutingError(f"the torus needs {required_vl_count} VLs, but {limit_reason}")
    routes = route_with_ranker(request, name, grid.rank_links, max_passes=1, lids=_sort_lids(request, torus))
    vl_count = min(vl_count, 2 * QOS_VL_BIT)
    vl_assignment = VlAssignment(
        grid.compute_sls(),
        grid.compute_port_classes(),
        _build_vl_map(vl_count),
        get_retained_dest_switches(request),
        QOS_BIT,
        grid.coordinates,
    )
    tree = _find_multicast_tree(request, grid, routes.lfts, vl_assignment)
    return replace(
        routes,
        vl_assignment=vl_assignment,
        multicast_tree=tree,
        vl_count=vl_count,
        sl_to_vl=vl_assignment.build_sl2vl_tables(request.fabric, request.graph),
    )


class Grid:
    def __init__(self, request: RoutingRequest, torus: TorusConfig, coordinates: Ints) -> None:
        self._request = request
        self._graph = request.graph
        self.coordinates = coordinates
        self.present = coordinates != NONE
        self.radix = np.array(torus.radix)
        self.wraps = np.array(torus.wraps) & (self.radix > 2)
        self.points = np.array(np.unravel_index(coordinates.clip(0), torus.radix))  # by [axis, switch]
        self.switch_at = np.full(torus.radix, NONE)
        self.switch_at[tuple(self.points[:, self.present])] = np.flatnonzero(self.present)
        self._next = np.array([[self._find_neighbors(axis, step) for step in (1, -1)] for axis in range(3)])
        self._reach = np.zeros_like(self._next)  # by [axis, direction, switch]: hops until the first missing link
        for _ in range(self.radix.max()):
            self._reach = np.where(self._next == NONE, 0, np.take_along_axis(self._reach, self._next, axis=2) + 1)

    def rank_links(self, dest_switch: int) -> Ints:
        next_hop = self._find_next_hops(dest_switch, (0, 1, 2), cross_dateline=True)
        allowed = self._graph.is_linked & (self._graph.remote_switch == next_hop[:, None])
        hops = self._count_hops(dest_switch, next_hop)
        if len(unrouted := np.flatnonzero(self.present & (hops == NONE))):
            endpoints = " to ".join(map(self._request.format_switch, (unrouted[0], dest_switch)))
            raise RoutingError(f"a ring or line of switches is partitioned on the path from {endpoints}")
        return np.where(allowed, -hops[:, None], EXIT_RANK)

    def build_multicast_tree(self, root: int) -> TurnModel | None:
        """Return a tree whose branches leave `root` in dimension order and cross no dateline of an intact ring.

        Paths that turned early end on the ring through the missing switch, and a branch along that ring
        would lead them back to the root. Each switch of that ring therefore has its parent on another ring.
        """
        next_hop = self._find_next_hops(root, (2, 1, 0), cross_dateline=False)
        axis = int(np.flatnonzero(self.radix > 1).max(initial=0))
        ring_has_gap = np.broadcast_to((self.switch_at == NONE).any(axis=axis, keepdims=True), self.switch_at.shape)
        on_broken_ring = np.append(ring_has_gap[tuple(self.points)], True)  # index NONE selects the extra element
        needs_other_ring = on_broken_ring[:-1] & (self.points[axis] != self.points[axis, root])
        for neighbors in self._next[:axis].reshape(-1, len(next_hop)):
            next_hop = np.where(needs_other_ring & ~on_broken_ring[neighbors], neighbors, next_hop)
        if (self._count_hops(root, next_hop) == NONE)[self.present].any():
            return None
        uplink = (self._graph.is_linked & (self._graph.remote_switch == next_hop[:, None])).argmax(axis=1)
        return TurnModel(np.zeros_like(self._graph.remote_switch), uplink, None)

    def compute_sls(self) -> Rows:
        sl = np.zeros((len(self.coordinates),) * 2, np.uint8)
        for axis in np.flatnonzero(self.wraps).tolist():
            coordinate = self.points[axis].astype(np.int32)
            sl[np.abs(coordinate - coordinate[:, None]) * 2 > self.radix[axis]] |= 1 << axis
        return sl

    def compute_port_classes(self) -> Ints:
        """Return each link's axis plus one, or END_PORT_CLASS."""
        axis = (self.points[:, self._graph.remote_switch] != self.points[:, :, None]).argmax(axis=0)
        return np.where(self._graph.is_linked, axis + 1, END_PORT_CLASS)

    def _find_neighbors(self, axis: int, step: int) -> Ints:
        points = self.points.copy()
        points[axis] += step
        in_bounds = self.wraps[axis] | ((points[axis] >= 0) & (points[axis] < self.radix[axis]))
        neighbors = self.switch_at[tuple(points % self.radix[:, None])]
        return np.where(in_bounds & (self._graph.remote_switch == neighbors[:, None]).any(axis=1), neighbors, NONE)

    def _find_next_hops(self, dest_switch: int, axes: tuple[int, ...], cross_dateline: bool) -> Ints:
        """Return each switch's next hop toward `dest_switch`, or NONE."""
        next_hop = np.full(len(self.coordinates), NONE)
        undecided = self.present.copy()
        for axis in axes:
            corner = self.points.copy()
            radix = self.radix[axis]
            corner[axis] = self.points[axis, dest_switch]
            delta = corner[axis] - self.points[axis]
            hops = np.array([delta % radix, -delta % radix]) - (self.switch_at[tuple(corner)] == NONE)
            turns_early = ((hops == 0) & (self.wraps[axis] | np.array([delta > 0, delta < 0]))).any(axis=0)
            is_reachable = hops <= self._reach[axis]
            prefers_up = (delta > 0) ^ (cross_dateline & self.wraps[axis] & (np.abs(delta) * 2 > radix))
            direction = np.where(is_reachable[UP] & (prefers_up | ~is_reachable[DOWN]), UP, DOWN)
            moving = undecided & (delta != 0) & ~turns_early
            next_hop[moving] = np.where(
                is_reachable.any(axis=0), self._next[axis, direction, range(len(direction))], NONE
            )[moving]
            undecided &= ~moving
        return next_hop

    def _count_hops(self, dest_switch: int, next_hop: Ints) -> Ints:
        """Return each switch's hop count to `dest_switch` along `next_hop`, or NONE if it is not reached."""
        remote_switch = self._graph.remote_switch
        backward = np.where(next_hop[remote_switch] == np.arange(len(remote_switch))[:, None], remote_switch, NONE)
        return self._graph._replace(remote_switch=backward).compute_distances(np.array([dest_switch]))


def _sort_lids(request: RoutingRequest, torus: TorusConfig) -> Ints:
    """Return the LIDs by switch and then by `torus.port_order`, which determines the sharing of parallel links."""
    destinations = request.destinations
    order = np.arange(256) + 256
    order[list(torus.port_order)] = range(len(torus.port_order))
    lids = np.flatnonzero(destinations.switch != NONE)
    port_key = order[destinations.port_number[lids]]
    switch_key = request.graph.guid[destinations.switch[lids]]
    return lids[np.lexsort((port_key, switch_key, destinations.lid_offset[lids]))]


def _build_vl_map(vl_count: int) -> Bytes:
    """Return the VL by [input class, output class, SL]. With fewer than eight VLs both QoS levels share them."""
    in_class, out_class, sl = np.indices((4, 4, SL_COUNT))
    qos_level = np.where(sl & QOS_BIT, 1, 0)
    crosses_dateline = sl << 1 >> out_class & 1  # SL bit number out_class - 1, which is the link's axis
    isl_vl = (
        np.where(crosses_dateline, DATELINE_VL_BIT, 0)
        | np.where(in_class > out_class, BACK_TURN_VL_BIT, 0)
        | np.where(qos_level, QOS_VL_BIT, 0)
    )
    vl_map: Bytes = (np.where(out_class == END_PORT_CLASS, qos_level, isl_vl) % vl_count).astype(np.uint8)
    return vl_map


def _find_multicast_tree(request: RoutingRequest, grid: Grid, lfts: Rows, vl_assignment: VlAssignment) -> TurnModel:
    """Return a deadlock-free tree if one is found. Central roots not aligned with a missing switch are tried first."""
    missing = np.array(np.nonzero(grid.switch_at == NONE))
    is_aligned = (grid.points[:, :, None] == missing[:, None, :]) & (grid.radix > 1)[:, None, None]
    aligned_gaps = is_aligned[1:].sum(axis=(0, 2))
    center_distance = np.abs(grid.points - grid.radix[:, None] // 2).sum(axis=0)
    roots = np.lexsort((grid.coordinates, center_distance, aligned_gaps, ~grid.present))[: int(grid.present.sum())]
    candidates = []
    for tree in filter(None, map(grid.build_multicast_tree, roots.tolist())):
        candidates.append(tree)
        if not len(find_vl_credit_loop(request.graph, lfts, vl_assignment, tree)):
            return tree
        if len(candidates) == MAX_ROOT_ATTEMPTS:
            break
    if not candidates:
        raise RoutingError("no multicast tree spans the torus: too many rings are broken")
    return candidates[0]  # verification will report the credit loop
