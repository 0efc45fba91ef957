"""Decides which jobs to tune, and whether to keep the result."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.routing.jobs.flows import JobTraffic, TrafficBuilder, concatenate_flows
from ibweave.routing.jobs.job import Job, JobShare
from ibweave.routing.jobs.merge import merge_pins
from ibweave.routing.jobs.path_search import FULL_UTILIZATION, Links, route_flows, trace_flows
from ibweave.routing.jobs.pins import PinnedJob, Pins, apply_pins, is_tunable, overlay_pins
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import get_link_ports
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.util.arrays import Floats, Ints, Rows
from ibweave.wire.smp import NO_ROUTE

# The factor by which a job's share must grow for its routes to move, which can reorder packets.
DEGRADED_JOB_GAIN = 1.02
RUNNING_JOB_GAIN = 1.05  # after a change of ISLs that did not degrade the job
ADOPTED_JOB_GAIN = 1.25  # the previous master may not have tuned it yet
MAX_STALLED_FLOWS = 300_000  # a search across jobs ends once it has examined this many flows without a gain
MIN_JOINT_SHARE = 0.3  # below it the fabric lacks capacity, which no search across jobs can remedy
SCENARIO_COUNT = 2  # jobs of the default pattern all run rings, or all run all-to-all
SHARE_TOLERANCE = 1e-6


class JobPlan(NamedTuple):
    routes: RoutingResult
    shares_before: Mapping[str, JobShare]
    shares_after: Mapping[str, JobShare]


class _Usage(NamedTuple):
    """The load of one job, and the entries that carry it."""

    pins: Pins
    indexes: Ints  # flat, into an array by [scenario, switch, port number]
    utilization: Floats


def plan_jobs(fabric: Fabric, routes: RoutingResult, jobs: Sequence[Job]) -> JobPlan:
    """Tune `routes` for `jobs` as an SM would if they were added one at a time."""
    tuner = _Tuner(fabric, routes, jobs)
    tuner.measure_jobs(jobs, routes.lfts)
    shares_before = {job.name: tuner.predict_share(job) for job in jobs}
    tuned = tune_jobs(fabric, routes, jobs)
    verified = apply_pins(VerifiedRoutes(fabric, routes, allow_loops=True), tuned, None)
    return JobPlan(verified.result, shares_before, {job.job.name: job.prediction for job in tuned if job.prediction})


def tune_jobs(
    fabric: Fabric,
    base: RoutingResult,
    jobs: Sequence[Job],
    previous: Iterable[PinnedJob] = (),
    previous_base: RoutingResult | None = None,
    stop_event: threading.Event | None = None,
) -> tuple[PinnedJob, ...]:
    """Return the pins and predictions of `jobs`. Those in `previous`, tuned over `previous_base`, are running."""
    jobs_by_name = {job.name: job for job in jobs}
    running = [pinned for pinned in previous if jobs_by_name.get(pinned.job.name) == pinned.job]
    tuner = _Tuner(fabric, base, jobs)
    tuner.measure_jobs([pinned.job for pinned in running], overlay_pins(base, (pinned.pins for pinned in running)))

    have_isls_changed = previous_base is not None and _have_isls_changed(previous_base, base)
    min_gains = {}
    for job, _, prediction in running:
        if prediction is None:
            min_gains[job.name] = ADOPTED_JOB_GAIN
        elif tuner.compute_share(job) * DEGRADED_JOB_GAIN <= prediction.share:
            min_gains[job.name] = DEGRADED_JOB_GAIN
        elif have_isls_changed:
            min_gains[job.name] = RUNNING_JOB_GAIN
    # A second round, because the jobs that moved later may have freed links for those that came first.
    for _ in range(2):
        has_moved = False
        for name, min_gain in min_gains.items():
            if stop_event and stop_event.is_set():
                return ()
            has_moved |= tuner.tune_job(jobs_by_name[name], min_gain)
        if not has_moved or len(min_gains) == 1:
            break
    for name, min_gain in min_gains.items():
        if min_gain < ADOPTED_JOB_GAIN and tuner.compute_share(jobs_by_name[name]) < 1:
            tuner.resolve_collisions(jobs_by_name[name])
            break  # it moves the colliding flows of all jobs
    for job in jobs:
        if stop_event and stop_event.is_set():
            return ()
        if job.name not in tuner.usages:
            tuner.add_job(job)
    tuner.revert_if_base_is_better()
    return tuple(PinnedJob(job, tuner.usages[job.name].pins, tuner.predict_share(job)) for job in jobs)


def _have_isls_changed(old: RoutingResult, new: RoutingResult) -> bool:
    old_arrays, new_arrays = (
        (routes.graph.remote_switch, routes.graph.link_cost, routes.turn_model.rank if routes.turn_model else ())
        for routes in (old, new)
    )
    return not all(map(np.array_equal, old_arrays, new_arrays, strict=True))


class _Tuner:
    def __init__(self, fabric: Fabric, base: RoutingResult, jobs: Sequence[Job]) -> None:
        graph = base.graph
        self._link_gbps = np.zeros(graph.remote_switch.shape)
        self._link_gbps[graph.is_linked] = fabric.get_link_gbps(get_link_ports(fabric, *np.nonzero(graph.is_linked)))
        inverse_gbps = 1 / self._link_gbps.clip(1)
        rank = base.turn_model.get_active_ranks(graph) if base.turn_model else np.zeros_like(graph.remote_switch)
        self._links = Links(graph.remote_switch, rank, inverse_gbps)
        self._base = base
        self._jobs = jobs
        builder = TrafficBuilder(fabric, base)
        self._traffic = {job.name: builder.build_traffic(job) for job in jobs}
        self._lfts = base.lfts.copy()
        self._utilization = np.zeros((SCENARIO_COUNT, *rank.shape))
        self.usages: dict[str, _Usage] = {}

    def measure_jobs(self, jobs: Iterable[Job], lfts: Rows) -> None:
        """Replace all state by `jobs` running on `lfts`."""
        self._lfts = lfts.copy()
        self._utilization[:] = 0
        self.usages = {}
        for job in jobs:
            self._set_usage(job, self._measure_usage(self._traffic[job.name]))

    def add_job(self, job: Job) -> None:
        """Tune a new job, unless that would not raise the sum of shares."""
        traffic = self._traffic[job.name]
        self._set_usage(job, self._measure_usage(traffic))
        if not is_tunable(self._base) or self.compute_share(job) == 1:
            return
        old_state, old_total = self._copy_state(), self._sum_shares()
        self._route_job(job, is_new=True)
        self.resolve_collisions(job)
        if self._sum_shares() <= old_total + SHARE_TOLERANCE:
            self._lfts, self._utilization, self.usages = old_state

    def resolve_collisions(self, job: Job) -> None:
        """If the links that are left cannot carry the pair flows of `job`, also move those that collide with them."""
        if not is_tunable(self._base) or not MIN_JOINT_SHARE <= self.compute_share(job) < 1:
            return
        owner_counts = np.bincount(np.concatenate([usage.pins.lids for usage in self.usages.values()]))
        movable = {
            other: traffic
            for other in self._jobs
            if other.name in self.usages
            and not (traffic := self._traffic[other.name]).flow_sets[0].is_all_to_all
            and (owner_counts[traffic.lids] == 1).all()
        }
        if job not in movable:
            return
        halved = self._select_halved_jobs(movable)
        self._reroute_pairs(movable, halved)
        if job not in halved and any(self.compute_share(other) < 1 for other in movable if other not in halved):
            self._reroute_pairs(movable, [*halved, job])

    def tune_job(self, job: Job, min_gain: float) -> bool:
        """Move the routes of `job`, and return True, if the sum of shares gains as if its share grew by `min_gain`."""
        traffic, old_usage, old_share = self._traffic[job.name], self.usages[job.name], self.compute_share(job)
        if not is_tunable(self._base) or not len(old_usage.indexes) or old_share * min_gain > 1:
            return False
        old_rows, old_total = self._lfts[traffic.lids], self._sum_shares()
        self._route_job(job, is_new=False)
        has_gained = self._sum_shares() >= old_total + old_share * (min_gain - 1)
        if has_gained and self.compute_share(job) >= old_share - SHARE_TOLERANCE:
            return True
        self._remove_usage(job)
        self._lfts[traffic.lids] = old_rows
        self._set_usage(job, old_usage)
        return False

    def revert_if_base_is_better(self) -> None:
        """Jobs are tuned one at a time, and base routes change, so the base routes can come to serve them better."""
        tuned_state, tuned_total = self._copy_state(), self._sum_shares()
        self.measure_jobs(self._jobs, self._base.lfts)
        if self._sum_shares() <= tuned_total + SHARE_TOLERANCE:
            self._lfts, self._utilization, self.usages = tuned_state

    def compute_share(self, job: Job) -> float:
        return self._compute_share(self.usages[job.name])

    def predict_share(self, job: Job) -> JobShare:
        share, indexes = self.compute_share(job), self.usages[job.name].indexes
        bottleneck = None
        if share < 1:
            busiest_index = indexes[self._utilization.take(indexes).argmax()]
            _, switch, port_number = np.unravel_index(busiest_index, self._utilization.shape)
            bottleneck = int(self._base.graph.guid[switch]), int(port_number)
        return JobShare(job, round(share, 6), bottleneck, is_tunable(self._base))

    def _select_halved_jobs(self, traffic_by_job: Mapping[Job, JobTraffic]) -> list[Job]:
        """Return few jobs whose flows must share links, at switches where the flows exceed the rate of all ISLs."""
        switch_count = len(self._link_gbps)
        excess_gbps = -np.tile(self._link_gbps.sum(axis=1), (2, 1))  # by [sent or received, switch]
        relief_gbps = {}
        for job, (lids, (flows, *_)) in traffic_by_job.items():
            destination_switches = np.repeat(self._base.destinations.switch[lids], np.diff(flows.offsets))
            ends = flows.source_switches, destination_switches
            gbps = np.array([np.bincount(switches, flows.gbps, switch_count) for switches in ends])
            flow_gbps = flows.gbps.max(initial=1)
            relief_gbps[job] = gbps // (2 * flow_gbps) * flow_gbps
            excess_gbps += gbps
        candidates = sorted(traffic_by_job, key=self.compute_share)  # a tie selects a job that is slow already
        halved = []
        while candidates:
            gains = [np.minimum(relief_gbps[job], excess_gbps.clip(0)).sum() for job in candidates]
            if not max(gains):
                break
            halved.append(candidates.pop(int(np.argmax(gains))))
            excess_gbps -= relief_gbps[halved[-1]]
        return halved

    def _reroute_pairs(self, traffic_by_job: Mapping[Job, JobTraffic], halved: Sequence[Job]) -> None:
        """Route the pair flows of several jobs at once. Those of `halved` count half, so only they share links."""
        old_state, old_total = self._copy_state(), self._sum_shares()
        flow_sets = []
        for job, (_, (flows, *_)) in traffic_by_job.items():
            flow_sets.append(flows._replace(gbps=flows.gbps / 2) if job in halved else flows)
            self._remove_usage(job)
        lids = np.concatenate([traffic.lids for traffic in traffic_by_job.values()])
        rows = self._lfts[lids]
        is_fixed = np.zeros(rows.shape, np.bool_)
        all_flows = concatenate_flows(flow_sets)
        stalled_passes = min(MAX_STALLED_FLOWS // (len(all_flows.gbps) + 1), len(all_flows.gbps))
        used_rows = route_flows(self._links, all_flows, self._utilization[0], rows, is_fixed, rows, stalled_passes)
        self._lfts[lids] = np.where(used_rows == NO_ROUTE, rows, used_rows)
        for job, traffic in traffic_by_job.items():
            self._reset_rows(*self._measure_usage(traffic).pins)
            self._set_usage(job, self._measure_usage(traffic))
        if self._sum_shares() < old_total + RUNNING_JOB_GAIN - 1:
            self._lfts, self._utilization, self.usages = old_state

    def _copy_state(self) -> tuple[Rows, Floats, dict[str, _Usage]]:
        return self._lfts.copy(), self._utilization.copy(), dict(self.usages)

    def _compute_share(self, usage: _Usage) -> float:
        peak = float(self._utilization.take(usage.indexes).max(initial=0))
        return 1 / peak if peak > FULL_UTILIZATION else 1.0

    def _sum_shares(self) -> float:
        return sum(map(self._compute_share, self.usages.values()))

    def _set_usage(self, job: Job, usage: _Usage) -> None:
        self.usages[job.name] = usage
        self._utilization.ravel()[usage.indexes] += usage.utilization

    def _remove_usage(self, job: Job) -> None:
        usage = self.usages.pop(job.name)
        self._utilization.ravel()[usage.indexes] -= usage.utilization

    def _measure_usage(self, traffic: JobTraffic) -> _Usage:
        rows = self._lfts[traffic.lids]
        utilizations, used_rows = zip(
            *(trace_flows(self._links, flows, rows) for flows in traffic.flow_sets), strict=True
        )
        utilization = np.broadcast_to(utilizations, self._utilization.shape).ravel()
        indexes = np.flatnonzero(utilization)
        return _Usage(Pins(traffic.lids, np.minimum.reduce(used_rows)), indexes, utilization[indexes])

    def _route_job(self, job: Job, is_new: bool) -> None:
        """Route the flow sets in turn. Each keeps the entries of those before it, and of jobs that share a host."""
        self._remove_usage(job)
        traffic = self._traffic[job.name]
        lids = traffic.lids
        current_rows = self._lfts[lids]
        pinned_rows = self._collect_pins(lids)
        for scenario, flows in enumerate(traffic.flow_sets):
            has_alternatives = len(traffic.flow_sets) > 1
            utilization = self._utilization[scenario] if has_alternatives else self._utilization.max(axis=0)
            self._reset_rows(lids, pinned_rows)
            is_fixed = pinned_rows != NO_ROUTE
            start_rows = np.full_like(current_rows, NO_ROUTE) if is_new and not flows.is_all_to_all else current_rows
            used_rows = route_flows(self._links, flows, utilization, self._lfts[lids], is_fixed, start_rows)
            pinned_rows = np.where(is_fixed, pinned_rows, used_rows)
        self._reset_rows(lids, pinned_rows)
        self._set_usage(job, self._measure_usage(traffic))

    def _collect_pins(self, lids: Ints) -> Rows:
        pinned_rows = np.full((len(lids), self._lfts.shape[1]), NO_ROUTE, np.uint8)
        for usage in self.usages.values():
            _, own, other = np.intersect1d(lids, usage.pins.lids, assume_unique=True, return_indices=True)
            pinned_rows[own] = np.minimum(pinned_rows[own], usage.pins.rows[other])
        return pinned_rows

    def _reset_rows(self, lids: Ints, pinned_rows: Rows) -> None:
        self._lfts[lids] = self._base.lfts[lids]
        merge_pins(self._links.remote_switch, self._links.rank, self._base.lfts, lids, pinned_rows, self._lfts)
