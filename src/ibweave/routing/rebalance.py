"""Compares repaired or imported routes with fresh ones, and plans the steps from one to the other.

A step replaces whole LFT rows, and its result is a complete set of routes under one turn model, so a repair can start
from any step. Rows that the old model allows move first. One step then changes the model, together with the rows that
violate the new one, and the remaining rows follow.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.deadlock.link_ranking import encode_tree
from ibweave.routing.deadlock.switch_order import compute_initial_order
from ibweave.routing.deadlock.verify import find_changed_rows
from ibweave.routing.engine_chain import route_by_chain, verify_or_raise
from ibweave.routing.engines.auto import compute_balanced_lfts
from ibweave.routing.engines.dmodk import route_dmodk
from ibweave.routing.engines.registry import DEFAULT_ENGINE, ENGINES
from ibweave.routing.load_balancing import SHORTEST_PATH_HOP_COST, add_load, create_workspace
from ibweave.routing.metrics import PAIRING_COUNT, estimate_bisection, trace_routes
from ibweave.routing.model.destinations import sort_lids
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import RoutingError, RoutingResult, create_empty_lfts
from ibweave.routing.model.switch_graph import SwitchGraph, pad_to_shape
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.smp import LIDS_PER_BLOCK, NO_ROUTE

MAX_LINK_LOAD_RATIO = 1.03  # routes within both ratios of the fresh routes are not moved
MIN_BISECTION_RATIO = 0.995
SAMPLED_FLOW_COUNT = 50_000  # a small fabric needs more pairings for the same sampling error
MAX_PAIRING_COUNT = 400
STEP_BLOCK_COUNT = 1_000  # a step exceeds it by less than one LFT block per switch


class QualityRatios(NamedTuple):
    """Each is the value of some routes divided by that of the fresh routes."""

    max_link_load: float = 1.0
    bisection: float = 1.0

    @property
    def is_acceptable(self) -> bool:
        return self.max_link_load <= MAX_LINK_LOAD_RATIO and self.bisection >= MIN_BISECTION_RATIO


class RebalanceStep(NamedTuple):
    lids: Ints
    block_count: int
    uses_target_model: bool


class RebalancePlan(NamedTuple):
    ratios: QualityRatios
    target: RoutingResult | None = None  # None if nothing is to move
    target_ratios: QualityRatios = QualityRatios()
    steps: tuple[RebalanceStep, ...] = ()
    would_change_sls: bool = False  # the reason for having no `target` although `ratios` are not acceptable


def plan_rebalance(fabric: Fabric, config: Configuration, routes: RoutingResult) -> RebalancePlan:
    """Route `fabric` from scratch and compare. Raise RoutingError if no configured engine can."""
    request = RoutingRequest(fabric, config, routes.graph, routes.destinations)
    fresh = _retain_unused_entries(routes, _compute_fresh_routes(request, routes))
    if not find_changed_rows(routes.lfts, fresh.lfts)[routes.destinations.switch != NONE].any():
        return RebalancePlan(QualityRatios())
    fresh_quality = _measure_quality(fresh)
    ratios = _compute_ratios(routes, fresh_quality)
    needs_fresh_tables = _is_contention_free(request, fresh)
    if ratios.is_acceptable and not needs_fresh_tables:
        return RebalancePlan(ratios)
    if (target := _retain_sls(routes, fresh)) is None:
        return RebalancePlan(ratios, would_change_sls=True)

    # A change of turn model may drop packets, so prefer routes that are good enough under the current one.
    target_ratios = QualityRatios()
    if not needs_fresh_tables and (candidate := _reroute_within_model(request, routes, target)):
        candidate_ratios = _compute_ratios(candidate, fresh_quality)
        if candidate_ratios.is_acceptable:
            target, target_ratios = candidate, candidate_ratios
    target = verify_or_raise(fabric, target, allow_loops=config.options.allow_credit_loops)
    return RebalancePlan(ratios, target, target_ratios, _plan_steps(routes, target))


def apply_step(fabric: Fabric, routes: RoutingResult, target: RoutingResult, step: RebalanceStep) -> RoutingResult:
    """Return verified routes with the rows of `step` taken from `target`, or `target` itself if none remain."""
    lfts = routes.lfts.copy()
    lfts[step.lids] = target.lfts[step.lids]
    if not find_changed_rows(lfts, target.lfts).any():
        return target
    result = replace(routes, lfts=lfts, turn_model=target.turn_model if step.uses_target_model else routes.turn_model)
    if result.turn_model is None:
        try:
            has_loops = not (target.verification and target.verification.is_valid)
            return replace(verify_or_raise(fabric, result, routes, allow_loops=has_loops), notes=routes.notes)
        except RoutingError:  # without a turn model, nothing guarantees that old and new rows are compatible
            return target
    if routes.link_load:
        link_load = routes.link_load._replace(load=routes.link_load.load.copy())
        workspace = create_workspace(routes.graph, result.turn_model, link_load)
        add_load(workspace, routes.lfts, -link_load.traffic.weight, step.lids)
        add_load(workspace, lfts, link_load.traffic.weight, step.lids)
        result = replace(result, link_load=link_load)
    return verify_or_raise(fabric, result, routes)


def find_violating_rows(graph: SwitchGraph, turn_model: TurnModel, lfts: Rows, lids: Ints) -> Mask:
    """Return, for each of `lids`, whether its row of `lfts` has a turn that `turn_model` prohibits."""
    switches = np.arange(len(graph.remote_switch))
    shape = len(switches), NO_ROUTE + 1
    rank = pad_to_shape(turn_model.get_active_ranks(graph), shape, EXIT_RANK)
    remote_switch = pad_to_shape(graph.remote_switch, shape, NONE)
    violates = np.zeros(len(lids), np.bool_)
    for start in range(0, len(lids), LIDS_PER_BLOCK):  # in chunks, to bound memory
        chunk = slice(start, start + LIDS_PER_BLOCK)
        rows = lfts[lids[chunk]]
        ranks, next_switches = rank[switches, rows], remote_switch[switches, rows]
        next_ranks = np.take_along_axis(ranks, next_switches, axis=1)
        violates[chunk] = ((next_switches != NONE) & (ranks >= next_ranks)).any(axis=1)
    return violates


def _compute_fresh_routes(request: RoutingRequest, routes: RoutingResult) -> RoutingResult:
    """The engines in `routes.rejections` are skipped, because `retry_engines` tries them after each change."""
    if routes.multicast_tree is None:
        options = request.config.options
        engine_names = tuple(name for name in options.routing_engine if name not in routes.rejections)
        config = replace(request.config, options=replace(options, routing_engine=engine_names))
        fresh = route_by_chain(request._replace(config=config))
    else:  # given the previous routes, a multi-VL engine keeps their SLs where it can
        route = ENGINES[routes.engine].load_function()
        fresh = replace(route(request._replace(previous=routes), routes.engine), notes=routes.notes)
    return replace(
        fresh,
        top_lid=max(fresh.top_lid, routes.top_lid),
        rejections={**routes.rejections, **fresh.rejections},
        rejection_topology=routes.rejection_topology if routes.rejections else fresh.rejection_topology,
    )


def _retain_unused_entries(routes: RoutingResult, target: RoutingResult) -> RoutingResult:
    """Copy the entries of absent switches and LIDs from `routes`, so that their return needs no SMPs.

    `target.lfts` is modified in place, which invalidates its verification.
    """
    absent_switches = routes.graph.component == NONE
    target.lfts[:, absent_switches] = routes.lfts[:, absent_switches]
    if target.turn_model:
        lids = np.flatnonzero(routes.destinations.switch == NONE)
        lids = lids[~find_violating_rows(routes.graph, target.turn_model, routes.lfts, lids)]
        target.lfts[lids] = routes.lfts[lids]
    return replace(target, verification=None)


def _retain_sls(routes: RoutingResult, target: RoutingResult) -> RoutingResult | None:
    """Return `target` with the SLs and VLs of `routes`, or None if it needs others."""
    if routes.turn_model and target.turn_model:  # deadlock-free on any SL
        return replace(target, vl_assignment=routes.vl_assignment, vl_count=routes.vl_count, sl_to_vl=routes.sl_to_vl)
    old, new = routes.vl_assignment, target.vl_assignment
    if old is None or new is None:
        return target if old is new else None
    return None if target.count_sl_changes(routes) or not np.array_equal(old.vl, new.vl) else target


def _measure_quality(routes: RoutingResult) -> tuple[int, float]:
    """Return the count of CA pairs on the most loaded link, and the bisection."""
    graph, destinations = routes.graph, routes.destinations
    lids = destinations.get_ca_lids()
    if len(lids) < 2:
        return 0, 0.0
    sender_counts = np.bincount(destinations.switch[lids], minlength=len(graph.remote_switch))
    load = trace_routes(graph, destinations, routes.lfts, sender_counts, lids)[1]
    pairing_count = min(max(SAMPLED_FLOW_COUNT // len(lids), PAIRING_COUNT), MAX_PAIRING_COUNT)
    return int(load.max()), estimate_bisection(graph, destinations, routes.lfts, pairing_count)


def _compute_ratios(routes: RoutingResult, fresh_quality: tuple[int, float]) -> QualityRatios:
    pairs = zip(_measure_quality(routes), fresh_quality, strict=True)
    return QualityRatios(*(value / fresh_value if fresh_value else 1.0 for value, fresh_value in pairs))


def _is_contention_free(request: RoutingRequest, fresh: RoutingResult) -> bool:
    """Return whether `fresh` is D-mod-K on a fat tree with full leaves, whose benefit neither ratio measures."""
    traffic = request.estimate_traffic()
    if not (traffic.is_layered and traffic.is_leaf.any()):
        return False
    lfts = create_empty_lfts(*request.lft_shape)
    lids = route_dmodk(request.graph, request.destinations, traffic, lfts)
    if not len(lids):
        return False
    dest_switches, ca_counts = np.unique(request.destinations.switch[lids], return_counts=True)
    entries = np.ix_(lids, dest_switches)
    return bool(ca_counts.min() == ca_counts.max()) and np.array_equal(lfts[entries], fresh.lfts[entries])


def _reroute_within_model(request: RoutingRequest, routes: RoutingResult, fresh: RoutingResult) -> RoutingResult | None:
    """Return unverified routes under the turn model of `routes`; None if `fresh` satisfies it, or for other engines."""
    graph, destinations, turn_model = routes.graph, routes.destinations, routes.turn_model
    if turn_model is None or fresh.engine != DEFAULT_ENGINE:
        return None
    traffic = request.estimate_traffic()
    lids = sort_lids(destinations, traffic, compute_initial_order(graph, traffic))
    if not find_violating_rows(graph, turn_model, fresh.lfts, lids).any():
        return None
    lfts, link_load = compute_balanced_lfts(graph, turn_model, destinations, traffic, lids, SHORTEST_PATH_HOP_COST)
    if turn_model.position is None:
        encode_tree(graph, turn_model, destinations, lfts)
    return _retain_unused_entries(routes, replace(fresh, lfts=lfts, link_load=link_load, turn_model=turn_model))


def _plan_steps(routes: RoutingResult, target: RoutingResult) -> tuple[RebalanceStep, ...]:
    lids = np.flatnonzero(find_changed_rows(routes.lfts, target.lfts))

    def split_into_steps(selected: Ints, uses_target_model: bool, block_limit: float) -> list[RebalanceStep]:
        steps: list[RebalanceStep] = []
        for block_lids in np.split(selected, np.flatnonzero(np.diff(selected // LIDS_PER_BLOCK)) + 1):
            block_count = int((routes.lfts[block_lids] != target.lfts[block_lids]).any(axis=0).sum())
            if steps and steps[-1].block_count < block_limit:
                last = steps.pop()
                steps.append(
                    last._replace(lids=np.append(last.lids, block_lids), block_count=last.block_count + block_count)
                )
            elif block_count:
                steps.append(RebalanceStep(block_lids, block_count, uses_target_model))
        return steps

    if routes.turn_model is None or target.turn_model is None:
        is_divisible = routes.turn_model is target.turn_model
        return tuple(split_into_steps(lids, True, STEP_BLOCK_COUNT if is_divisible else np.inf))
    needs_target_model = find_violating_rows(routes.graph, routes.turn_model, target.lfts, lids)
    needs_old_model = find_violating_rows(routes.graph, target.turn_model, routes.lfts, lids)
    return (
        *split_into_steps(lids[~needs_target_model], False, STEP_BLOCK_COUNT),
        *split_into_steps(lids[needs_target_model & needs_old_model], True, np.inf),
        *split_into_steps(lids[needs_target_model & ~needs_old_model], True, STEP_BLOCK_COUNT),
    )
