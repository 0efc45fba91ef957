"""Verifies that routes on several VLs cannot deadlock.

Each VL has its own buffers, so each (link, VL) is a separate channel. Every path is traced on its SL
through the SL2VL tables, multicast is added, and the turns between channels must form no cycle.
"""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.routing.deadlock.verify import find_credit_loop
from ibweave.routing.model.switch_graph import SwitchGraph
from ibweave.routing.model.turn_model import TurnModel
from ibweave.routing.model.verification import Turns
from ibweave.routing.model.vl_assignment import END_PORT_CLASS, VlAssignment
from ibweave.util.arrays import Bytes, Ints, Rows
from ibweave.util.jit import kernel


def find_vl_credit_loop(graph: SwitchGraph, lfts: Rows, vl_assignment: VlAssignment, tree: TurnModel) -> Ints:
    """Return the links of one credit loop as rows of (switch, port_number); empty if there is none."""
    used_vls = np.unique(vl_assignment.vl[:, END_PORT_CLASS + 1 :, : int(vl_assignment.sl.max(initial=0)) + 1])
    vl = np.searchsorted(used_vls, vl_assignment.vl).astype(np.uint8)
    vl_count = len(used_vls)
    switch_count, port_count = graph.remote_switch.shape
    turns = np.zeros((switch_count, port_count * vl_count, port_count * vl_count), np.uint16)
    _mark_turns(
        graph.remote_switch,
        graph.remote_port,
        lfts,
        vl_assignment.dest_switches,
        vl_assignment.sl,
        vl_assignment.port_class,
        vl,
        vl_count,
        turns,
    )
    _mark_multicast_turns(graph, vl_assignment.port_class, vl[:, :, 0].astype(np.int64), tree, vl_count, turns)

    remote_port = (graph.remote_port[:, :, None] * vl_count + np.arange(vl_count)).reshape(switch_count, -1)
    loop = find_credit_loop(
        graph._replace(remote_switch=graph.remote_switch.repeat(vl_count, axis=1), remote_port=remote_port), turns
    )
    loop[:, 1] //= vl_count
    return loop


def _mark_multicast_turns(
    graph: SwitchGraph, port_class: Ints, vl: Ints, tree: TurnModel, vl_count: int, turns: Turns
) -> None:
    """Add multicast turns. A packet's VL on a link depends on its previous input port: a CA, or another tree link."""
    links = tree.get_tree_links(graph)
    switch, in_port, out_port = np.nonzero(tree.get_tree_turns(graph))
    upstream_switch, port_number = graph.remote_switch[switch, in_port], graph.remote_port[switch, in_port]
    out_channel = out_port * vl_count + vl[port_class[switch, in_port], port_class[switch, out_port]]
    for source_port in range(graph.remote_switch.shape[1]):
        in_class = np.where(
            links[upstream_switch, source_port] & (source_port != port_number),
            port_class[upstream_switch, source_port],
            END_PORT_CLASS,
        )
        turns[switch, in_port * vl_count + vl[in_class, port_class[upstream_switch, port_number]], out_channel] = 1


@kernel
def _mark_turns(
    remote_switch: Ints,
    remote_port: Ints,
    lfts: Rows,
    dest_switches: Ints,
    path_sl: Rows,
    port_class: Ints,
    vl: Bytes,
    vl_count: int,
    turns: Turns,
) -> None:
    for lid, dest_switch in enumerate(dest_switches):
        row = lfts[lid]
        for source in range(len(remote_switch) if dest_switch != NONE else 0):
            switch = source
            in_class = END_PORT_CLASS
            in_channel = NONE
            sl = path_sl[dest_switch, source]
            for _ in range(len(remote_switch) + 1):
                port_number = row[switch]
                if port_number >= remote_switch.shape[1] or remote_switch[switch, port_number] == NONE:
                    break
                out_vl = vl[in_class, port_class[switch, port_number], sl]
                if in_channel != NONE:
                    turns[switch, in_channel, port_number * vl_count + out_vl] = 1
                switch, in_port = remote_switch[switch, port_number], remote_port[switch, port_number]
                in_class = port_class[switch, in_port]
                in_channel = in_port * vl_count + out_vl
