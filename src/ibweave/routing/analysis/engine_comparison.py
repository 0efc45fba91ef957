"""Routing metrics for one engine, for all engines, and for LFTs dumped by another SM."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.parsers.routing_files import DumpedLft
from ibweave.fabric.model import Fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.deadlock.verify import verify_lfts
from ibweave.routing.engines.from_file import build_lfts_from_dump
from ibweave.routing.engines.registry import DEFAULT_ENGINE, ENGINES
from ibweave.routing.metrics import compute_metrics, trace_routes
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.util.arrays import Ints

EngineMetrics = dict[str, Any]


def compute_engine_metrics(routes: RoutingResult) -> EngineMetrics:
    metrics = compute_metrics(routes.graph, routes.destinations, routes.lfts)
    if routes.vl_assignment and routes.verification:
        metrics = metrics._replace(credit_loop=len(routes.verification.credit_loop) > 0)
    return {"engine": routes.engine, "lanes": routes.vl_count, **metrics._asdict()}


def compute_link_loads(routes: RoutingResult) -> Ints:
    """Return the number of CA pairs that use each link."""
    graph = routes.graph
    ca_lids = routes.destinations.get_ca_lids()
    sender_counts = np.bincount(routes.destinations.switch[ca_lids], minlength=len(graph.remote_switch))
    return trace_routes(graph, routes.destinations, routes.lfts, sender_counts, ca_lids)[1]


def compare_engines(fabric: Fabric, config: Configuration) -> list[EngineMetrics]:
    """Compare the configured engines, or else all whose input files are set. Credit loops are allowed."""
    lacks_input_file = {"file": not config.routing.tables, "torus-2QoS": not config.routing.torus}
    names = [name for name in config.options.routing_engine if name != "no_fallback"]
    names = names or [name for name in ENGINES if not lacks_input_file.get(name)]
    rows: list[EngineMetrics] = []
    for name in dict.fromkeys([DEFAULT_ENGINE, *names]):
        options = replace(config.options, routing_engine=(name, "no_fallback"), allow_credit_loops=True)
        start = time.perf_counter()
        try:
            routes = plan_routes(fabric, replace(config, options=options), fabric.present)
        except RoutingError as error:
            rows.append({"engine": name, "refusal": str(error)})
        else:
            seconds = round(time.perf_counter() - start, 3)
            rows.append(compute_engine_metrics(routes) | {"seconds": seconds})
    return rows


def build_result_from_dump(routes: RoutingResult, fabric: Fabric, dumps: Mapping[int, DumpedLft]) -> RoutingResult:
    """Return the dumped LFTs unmodified, including any errors, for the fabric of `routes`."""
    graph, destinations = routes.graph, routes.destinations
    lfts = build_lfts_from_dump(fabric, dumps, routes.lfts.shape)
    verification = verify_lfts(graph, destinations, lfts)
    notes = (
        ()
        if verification.is_valid
        else (f"In the dump, including routes to switch LIDs: {verification.format_errors(fabric)}",)
    )
    return RoutingResult(
        lfts, destinations.top_lid, "dump", graph, destinations, verification=verification, notes=notes
    )
