"""Computes each switch's coordinates in a torus or mesh from a seed and the ISLs.

Each switch has a domain of possible coordinates, stored as an integer bitset. Linked switches must
be adjacent, and no two switches can share coordinates. Both constraints are propagated to a fixed
point; remaining ambiguity, as in a ring of four, is resolved by backtracking.
"""

import math
from collections import deque

import numpy as np

from ibweave.config.parsers.torus_conf import Seed, TorusConfig
from ibweave.fabric.model import NONE
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError
from ibweave.util.arrays import Ints, Mask

MAX_TRIALS = 64
MIN_OCCUPANCY = 0.5


def find_coordinates(request: RoutingRequest, torus: TorusConfig) -> Ints:
    """Return flat coordinates by switch, NONE if absent. Previous ones are kept if consistent, preserving the SLs."""
    present = np.flatnonzero(request.graph.component != NONE)
    size = math.prod(torus.radix)
    shape = " x ".join(map(str, torus.radix))
    if not size * MIN_OCCUPANCY <= len(present) <= size:
        raise RoutingError(f"found {len(present):,} switches, but torus_config specifies {shape}")
    if not request.graph.has_one_root_per_component(np.arange(len(request.graph.component)) == present[0]):
        raise RoutingError("the switches form more than one connected component")
    initial_assignments = [fixed for seed in torus.seeds if (fixed := _get_seed_coordinates(request, torus, seed))]
    if (
        request.previous
        and request.previous.vl_assignment
        and (old_coordinates := request.previous.vl_assignment.coordinates) is not None
    ):
        old_assignment = {
            switch: int(old_coordinates[switch])
            for switch in present.tolist()
            if switch < len(old_coordinates) and old_coordinates[switch] != NONE
        }
        initial_assignments.insert(0, old_assignment)
    if not initial_assignments:
        raise RoutingError("no seed in torus_config has all its switches and links present")
    for fixed in initial_assignments:
        if solution := _CoordinateSolver(request, torus).solve(fixed):
            coordinates = np.full(len(request.graph.remote_switch), NONE)
            coordinates[list(solution)] = [domain.bit_length() - 1 for domain in solution.values()]
            return coordinates
    raise RoutingError(f"the ISLs do not form the {shape} grid that torus_config specifies")


def _get_seed_coordinates(request: RoutingRequest, torus: TorusConfig, seed: Seed) -> dict[int, int]:
    switches = request.index_switches_by_guid()
    origin = -np.array(seed.datelines)
    fixed = {}
    for link in seed.links:
        local, remote = switches.get(link.origin), switches.get(link.neighbour)
        if local is None or remote is None:
            return {}
        point = origin + link.step * (np.arange(3) == link.axis)
        fixed[local] = int(np.ravel_multi_index(tuple(origin), torus.radix, mode="wrap"))
        fixed[remote] = int(np.ravel_multi_index(tuple(point), torus.radix, mode="wrap"))
    return fixed


class _CoordinateSolver:
    def __init__(self, request: RoutingRequest, torus: TorusConfig) -> None:
        graph = request.graph
        points = np.indices(torus.radix).reshape(3, -1)
        switches = [switch for switch in np.argsort(graph.guid).tolist() if graph.component[switch] != NONE]
        self._neighbors = {switch: set(graph.remote_switch[switch].tolist()) - {NONE} for switch in switches}
        self._full_domain = (1 << points.shape[1]) - 1
        self._remaining_trials = MAX_TRIALS
        self._steps: list[tuple[int, int]] = []  # (bitset of source coordinates, bit shift) of each step up an axis
        for axis, radix in enumerate(torus.radix):
            stride = math.prod(torus.radix[axis + 1 :])
            self._steps.append((_pack_bitset(points[axis] < radix - 1), stride))
            if torus.wraps[axis] and radix > 2:
                self._steps.append((_pack_bitset(points[axis] == 0), stride * (radix - 1)))

    def solve(self, fixed: dict[int, int]) -> dict[int, int] | None:
        return self._search(
            {switch: 1 << fixed[switch] if switch in fixed else self._full_domain for switch in self._neighbors}
        )

    def _search(self, domains: dict[int, int]) -> dict[int, int] | None:
        if not self._propagate_constraints(domains):
            return None
        undecided = [switch for switch, domain in domains.items() if domain.bit_count() > 1]
        if not undecided:
            return domains
        switch = min(undecided, key=lambda candidate: domains[candidate].bit_count())
        untried = domains[switch]
        while untried and self._remaining_trials:
            coordinate_bit = untried & -untried
            self._remaining_trials -= 1
            if solution := self._search(domains | {switch: coordinate_bit}):
                return solution
            untried ^= coordinate_bit
        return None

    def _propagate_constraints(self, domains: dict[int, int]) -> bool:
        """Reduce `domains` in place. Return False on a contradiction."""
        changed = deque(switch for switch, domain in domains.items() if domain != self._full_domain)
        while changed:
            while changed:
                switch = changed.popleft()
                adjacent = self._get_adjacent_coordinates(domains[switch])
                for neighbor in self._neighbors[switch]:
                    if domains[neighbor] & ~adjacent:
                        domains[neighbor] &= adjacent
                        changed.append(neighbor)
                if not domains[switch]:
                    return False
            decided = [domain for domain in domains.values() if domain.bit_count() == 1]
            if len(set(decided)) < len(decided):
                return False
            occupied = sum(decided)
            for switch, domain in domains.items():
                if domain & occupied and domain.bit_count() > 1:
                    domains[switch] = domain & ~occupied
                    changed.append(switch)
        return True

    def _get_adjacent_coordinates(self, domain: int) -> int:
        adjacent = 0
        for starts, shift in self._steps:
            adjacent |= (domain & starts) << shift | domain >> shift & starts
        return adjacent


def _pack_bitset(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")
