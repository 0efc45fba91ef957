"""Compares the LFTs in the simulated switches with fresh routes on the same fabric."""

from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.api import plan_routes
from ibweave.routing.metrics import compute_metrics, estimate_bisection
from ibweave.routing.model.result import create_empty_lfts
from ibweave.routing.model.switch_graph import get_link_ports

PAIRING_COUNT = 400  # fewer have a sampling error of over 1% on a small fabric


class Comparison(NamedTuple):
    max_link_load_ratio: float
    bisection_ratio: float
    has_fresh_tables: bool


def compare_with_fresh_routes(subnet):
    snapshot = subnet.master.status_publisher.current.snapshot
    fabric, graph, destinations = snapshot.fabric, snapshot.routes.graph, snapshot.routes.destinations
    usable = np.ones(fabric.port_count, np.bool_)
    usable[get_link_ports(fabric, *np.nonzero(graph.is_excluded))] = False
    fresh = plan_routes(fabric, snapshot.config, usable)

    lfts = create_empty_lfts(*snapshot.routes.lfts.shape)
    switches = np.flatnonzero(graph.component != NONE)
    for switch in switches.tolist():
        node = subnet.sim.fabric.node_guid.tolist().index(int(graph.guid[switch]))
        lft = np.frombuffer(subnet.sim.tables.forwarding[node].lft, np.uint8)[: len(lfts)]
        lfts[: len(lft), switch] = lft
    entries = np.ix_(np.flatnonzero(destinations.switch != NONE), switches)
    if np.array_equal(lfts[entries], fresh.lfts[entries]):
        return Comparison(1.0, 1.0, True)
    if len(destinations.get_ca_lids()) < 2:
        return Comparison(1.0, 1.0, False)
    tables = (graph, destinations, lfts), (fresh.graph, fresh.destinations, fresh.lfts)
    load, fresh_load = (compute_metrics(*arguments).max_link_routes for arguments in tables)
    bisection, fresh_bisection = (estimate_bisection(*arguments, PAIRING_COUNT) for arguments in tables)
    return Comparison(load / max(fresh_load, 1), bisection / fresh_bisection, False)


def find_quality_error(subnet):
    comparison = compare_with_fresh_routes(subnet)
    if comparison.max_link_load_ratio > 1.05 or comparison.bisection_ratio < 0.99:
        return f"the routes are worse than fresh routes: {comparison}"
    return None
