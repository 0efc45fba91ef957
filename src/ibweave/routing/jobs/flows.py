"""Converts a job's pattern into flows from source switches to destination LIDs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.jobs.job import NO_PORT, Job, Pattern
from ibweave.routing.model.result import RoutingResult
from ibweave.util.arrays import Floats, Ints


class FlowSet(NamedTuple):
    """The flows to destination `i`, an index into `JobTraffic.lids`, are those in `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    source_switches: Ints
    gbps: Floats
    is_all_to_all: bool


class JobTraffic(NamedTuple):
    lids: Ints  # the base LIDs of the job's reachable ports
    flow_sets: tuple[FlowSet, ...]  # alternatives, of which one runs at a time


def concatenate_flows(flow_sets: Sequence[FlowSet]) -> FlowSet:
    """Return one set of pair flows, whose destinations are those of `flow_sets` in order."""
    flow_counts = np.concatenate([np.diff(flows.offsets) for flows in flow_sets])
    source_switches = np.concatenate([flows.source_switches for flows in flow_sets])
    gbps = np.concatenate([flows.gbps for flows in flow_sets])
    return FlowSet(np.cumulative_sum(flow_counts, include_initial=True), source_switches, gbps, is_all_to_all=False)


class TrafficBuilder:
    def __init__(self, fabric: Fabric, routes: RoutingResult) -> None:
        self._fabric = fabric
        self._destinations = routes.destinations
        self._component = routes.graph.component
        lids = routes.destinations.get_ca_lids()
        guids = fabric.port_guid[routes.destinations.end_port[lids]]
        self._lid_by_guid: dict[int, int] = dict(zip(guids.tolist(), lids.tolist(), strict=True))
        self._lid_by_guid.pop(NO_PORT, None)

    def find_lids(self, job: Job) -> Ints:
        """Return the base LIDs by [rank, rail], with NONE for a port that is absent or unreachable."""
        lids = np.full((len(job.hosts), max(map(len, job.hosts), default=0)), NONE)
        for rank, guids in enumerate(job.hosts):
            lids[rank, : len(guids)] = [self._lid_by_guid.get(guid, NONE) for guid in guids]
        return lids

    def build_traffic(self, job: Job) -> JobTraffic:
        rank_lids = self.find_lids(job)
        lids = np.unique(rank_lids[rank_lids != NONE])
        flow_sets = []
        if job.pattern in (Pattern.RING, Pattern.DEFAULT):
            next_lids = np.roll(rank_lids, -1, axis=0)
            flow_sets.append(self._build_pairs(lids, rank_lids, next_lids, np.ones(len(rank_lids))))
        if job.pattern in (Pattern.ALL_TO_ALL, Pattern.DEFAULT):
            flow_sets.append(self._build_all_to_all(lids, rank_lids))
        if job.pattern is Pattern.FLOWS:
            sources, destinations, weights = map(np.array, zip(*job.flows, strict=True))
            weights = weights * (sources != destinations)
            peak_weight = max(np.bincount(sources, weights).max(), np.bincount(destinations, weights).max()) or 1.0
            flow_sets.append(
                self._build_pairs(lids, rank_lids[sources], rank_lids[destinations], weights / peak_weight)
            )
        return JobTraffic(lids, tuple(flow_sets))

    def _get_gbps(self, lids: Ints) -> Floats:
        return self._fabric.get_link_gbps(self._destinations.end_port[lids])

    def _build_pairs(self, lids: Ints, source_lids: Ints, destination_lids: Ints, weights: Floats) -> FlowSet:
        """`source_lids` and `destination_lids` are by [pair, rail], and `weights` by pair."""
        pairs, rails = np.nonzero((source_lids != NONE) & (destination_lids != NONE))
        sources, destinations = source_lids[pairs, rails], destination_lids[pairs, rails]
        gbps = weights[pairs] * np.minimum(self._get_gbps(sources), self._get_gbps(destinations))
        switch_count = len(self._component)
        keys = np.searchsorted(lids, destinations) * switch_count + self._destinations.switch[sources]
        keys, key_indexes = np.unique(keys, return_inverse=True)
        indexes, switches = np.divmod(keys, switch_count)
        return self._create_flow_set(lids, indexes, switches, np.bincount(key_indexes, gbps), is_all_to_all=False)

    def _build_all_to_all(self, lids: Ints, rank_lids: Ints) -> FlowSet:
        is_present = rank_lids != NONE
        port_gbps = self._get_gbps(lids)
        switches, switch_indexes = np.unique(self._destinations.switch[lids], return_inverse=True)
        port_ranks = np.zeros(len(lids), np.int64)
        port_ranks[np.searchsorted(lids, rank_lids[is_present])] = np.nonzero(is_present)[0]
        peer_counts = np.maximum(len(lids) - np.bincount(port_ranks)[port_ranks], 1)
        gbps = np.zeros((len(lids), len(switches)))
        for destination_gbps in np.unique(port_gbps):
            sent_by_rank = np.zeros((len(rank_lids), len(switches)))
            np.add.at(sent_by_rank, (port_ranks, switch_indexes), np.minimum(port_gbps, destination_gbps) / peer_counts)
            has_rate = port_gbps == destination_gbps
            gbps[has_rate] = sent_by_rank.sum(axis=0) - sent_by_rank[port_ranks[has_rate]]
        indexes, columns = np.nonzero(gbps)
        return self._create_flow_set(lids, indexes, switches[columns], gbps[indexes, columns], is_all_to_all=True)

    def _create_flow_set(self, lids: Ints, indexes: Ints, switches: Ints, gbps: Floats, is_all_to_all: bool) -> FlowSet:
        """Keep the flows that cross an ISL. `indexes` into `lids` must be in ascending order."""
        destination_switches = self._destinations.switch[lids][indexes]
        is_connected = self._component[switches] == self._component[destination_switches]
        is_routed = is_connected & (switches != destination_switches) & (gbps > 0)
        offsets = np.searchsorted(indexes[is_routed], np.arange(len(lids) + 1))
        return FlowSet(offsets, switches[is_routed], gbps[is_routed].astype(np.float64), is_all_to_all)
