"""Per-link rank optimization, for meshes in which no switch order allows the turns that traffic needs.

Two steps alternate. Sample routes are computed, and may take a prohibited turn at a penalty. Then each
link moves to the rank that allows most of that traffic. The penalty increases, so ranks and routes
converge. The spanning tree's turns outweigh all others, so every pair of switches always has a route.

These ranks cannot be inferred from the LFTs, so the tree is encoded in the LFTs for the next SM.
"""

from itertools import cycle

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.switch_order import compute_uplinks, invert_permutation
from ibweave.routing.load_balancing import create_workspace, route_lids
from ibweave.routing.model.destinations import LidDestinations, LinkLoad
from ibweave.routing.model.result import create_empty_lfts
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import EXIT_RANK, TurnModel
from ibweave.util.arrays import Ints, Rows
from ibweave.util.jit import kernel

TURN_PENALTIES = np.geomspace(0.01, 0.3, 24)  # by round, relative to the mean link load
RANK_SPACING = 1 << 20  # leaves room to move a link between two others
TREE_TURN_WEIGHT = 1 << 52
BLOCKED_TRAFFIC_RATIO = 1.7  # weights are boosted into a switch with this multiple of the mean blocked traffic
MAX_WEIGHT_BOOST = 8


def optimize_ranks(
    graph: SwitchGraph, turn_model: TurnModel, destinations: LidDestinations, link_load: LinkLoad
) -> TurnModel:
    """Return a model with the same tree and ranks adapted to the traffic. `link_load` is that of `turn_model`."""
    rng = np.random.default_rng(0)
    links = np.flatnonzero(graph.is_linked)
    weight = link_load.traffic.weight
    ca_lids = destinations.get_ca_lids()
    # Alternate between two CAs per switch. With only one, nothing penalizes all traffic entering by the same link.
    samples = [lids[np.unique(destinations.switch[lids], return_index=True)[1]] for lids in (ca_lids, ca_lids[::-1])]
    mean_load = link_load.load.sum() / len(links) * weight[np.union1d(*samples)].sum() / weight[ca_lids].sum()
    workspace = create_workspace(
        graph, turn_model, LinkLoad(np.zeros_like(graph.remote_switch), link_load.traffic, hop_cost=1), count_turns=True
    )
    lfts = create_empty_lfts(len(destinations.switch), len(graph.remote_switch))
    rank = workspace.rank
    tree_weight = turn_model.get_tree_turns(graph) * TREE_TURN_WEIGHT
    scratch = np.empty((2, 2 * rank.shape[1] + 1), np.int64)
    _normalize_ranks(rank, rng.permutation(links))
    for turn_penalty, sample in zip(TURN_PENALTIES, cycle(samples)):
        penalized = workspace._replace(turn_penalty=int(turn_penalty * mean_load) + 1)
        route_lids(penalized, lfts, destinations, weight, rng.permutation(sample))
        turn_weight = _compute_turn_weights(graph, rank, workspace.turn_load) + tree_weight
        offsets = rng.integers(1, RANK_SPACING, len(links))
        _move_links_to_best_rank(
            graph.remote_switch, graph.remote_port, turn_weight, rank, rng.permutation(links), offsets, scratch
        )
        _normalize_ranks(rank, links)
    return TurnModel(np.where(graph.is_linked, rank, NONE), turn_model.uplink, None)


def encode_tree(graph: SwitchGraph, turn_model: TurnModel, destinations: LidDestinations, lfts: Rows) -> None:
    """Route one switch LID per component along the spanning tree, so that the next SM can decode the tree."""
    lids = _get_encoding_lids(graph, destinations)
    switches = np.flatnonzero(lids != NONE)
    tree_port = compute_uplinks(graph, turn_model.get_tree_links(graph), destinations.switch[lids[switches]])
    lfts[lids[switches], switches] = tree_port[switches]


def decode_tree(graph: SwitchGraph, destinations: LidDestinations, lfts: Rows) -> Ints:
    """Return the uplinks that `encode_tree` stored in `lfts`; arbitrary links if it stored none."""
    lids = _get_encoding_lids(graph, destinations)
    switches = np.arange(len(graph.remote_switch))
    port_numbers = lfts[lids, switches].astype(np.int64)
    port_numbers[(lids == NONE) | (port_numbers >= graph.remote_switch.shape[1])] = 0
    uplink: Ints = port_numbers * graph.is_linked[switches, port_numbers]
    return uplink


def _get_encoding_lids(graph: SwitchGraph, destinations: LidDestinations) -> Ints:
    """Return, by switch, the lowest switch LID in its component, or NONE."""
    lids = np.flatnonzero((destinations.switch != NONE) & (destinations.port_number == 0))
    components, first_index = np.unique(graph.component[destinations.switch[lids]], return_index=True)
    lowest_lid = np.full(len(graph.remote_switch) + 1, NONE)  # index NONE selects the extra element
    lowest_lid[components] = lids[first_index]
    return lowest_lid[graph.component]


def _compute_turn_weights(graph: SwitchGraph, rank: Ints, turn_load: Ints) -> Ints:
    """Return the traffic of each turn, boosted for the allowed turns into a switch with much blocked traffic."""
    prohibited = rank[:, :, None] <= graph.get_reverse_values(rank)[:, None, :]
    blocked_traffic = np.bincount(
        graph.remote_switch[graph.is_linked], (turn_load * prohibited).sum(axis=2)[graph.is_linked], len(rank)
    )
    boost = (blocked_traffic / (BLOCKED_TRAFFIC_RATIO * blocked_traffic.mean() + 1)).clip(1, MAX_WEIGHT_BOOST) ** 2
    return np.where(prohibited, turn_load, turn_load * boost[graph.remote_switch][:, :, None]).astype(np.int64)


def _normalize_ranks(rank: Ints, links: Ints) -> None:
    """Space the ranks evenly, preserving their order and breaking ties by the order of `links`."""
    rank.flat[links] = RANK_SPACING * (1 + invert_permutation(np.argsort(rank.flat[links], kind="stable")))


@kernel
def _move_links_to_best_rank(
    remote_switch: Ints, remote_port: Ints, turn_weight: Ints, rank: Ints, links: Ints, offsets: Ints, scratch: Ints
) -> None:
    """Move each link into the rank interval that maximizes the weight of its allowed turns.

    Link i is put at `offsets[i]` / RANK_SPACING of the interval. `turn_weight` is by [switch, out port, in port].
    """
    port_count = remote_switch.shape[1]
    breakpoints = scratch[0]  # the sorted ranks at which the total weight changes
    gains = scratch[1]
    for i, link in enumerate(links):
        switch = link // port_count
        port_number = link % port_count
        breakpoint_count = 0
        neighbor, in_port = remote_switch[switch, port_number], remote_port[switch, port_number]
        for turn in range(2 * port_count):
            port = turn >> 1
            if turn & 1:
                threshold = rank[neighbor, port]
                gain = -turn_weight[neighbor, port, in_port]
            else:
                threshold = rank[remote_switch[switch, port], remote_port[switch, port]]
                gain = turn_weight[switch, port_number, port]
            if gain and threshold != EXIT_RANK:
                index = breakpoint_count
                breakpoint_count += 1
                while index and breakpoints[index - 1] > threshold:
                    breakpoints[index] = breakpoints[index - 1]
                    gains[index] = gains[index - 1]
                    index -= 1
                breakpoints[index] = threshold
                gains[index] = gain
        breakpoints[breakpoint_count] = RANK_SPACING * (len(links) + 1)
        low = 0
        high = breakpoints[0]
        total = 0
        best_total = 0
        for index in range(breakpoint_count):
            total += gains[index]
            if total > best_total:
                low = breakpoints[index]
                high = breakpoints[index + 1]
                best_total = total
        if high - low > 1:
            rank[switch, port_number] = low + 1 + (high - low - 1) * offsets[i] // RANK_SPACING
