"""Orders the Sets that raise LinearFDBTop or MulticastFDBTop, and the Sets of the table's blocks.

Firmware may reject or ignore a block above the top, so the top is raised first. That exposes stale entries until
they are overwritten. Adjacent switches are never exposed together, so stale entries alone cannot form a loop.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from ibweave.sm.state.fabric_state import FabricState
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.smp import PortState


class WriteStep(NamedTuple):
    raised_switches: Ints  # their tops are raised first
    block_mask: Mask  # the blocks that are written afterwards


def iter_write_steps(
    fabric_state: FabricState, raised_switches: Ints, block_switches: Ints, is_above_top: Mask
) -> Iterator[WriteStep]:
    """Yield the steps that raise the tops of `raised_switches` and write one block to each of `block_switches`.

    `is_above_top` selects the blocks that start above the old top. After a failed step, the caller must stop.
    """
    if not len(raised_switches):
        yield WriteStep(raised_switches, np.ones(len(block_switches), np.bool_))
        return
    # Step 0 raises no top: it overwrites the stale entries in the block that contains a live switch's old top.
    switch_steps = np.zeros(fabric_state.fabric.port_count, np.int16)
    switch_steps[raised_switches] = 1
    is_live = np.zeros(len(switch_steps), np.bool_)
    is_live[raised_switches] = fabric_state.has_active_link(raised_switches)
    if is_live.any():
        exposed_switches = np.intersect1d(block_switches[is_above_top], raised_switches)
        switch_steps[exposed_switches] += _color_switches(fabric_state, exposed_switches)
    block_steps = switch_steps[block_switches]
    block_steps[is_live[block_switches] & ~is_above_top] = 0
    for step in range(int(switch_steps.max()) + 1):
        yield WriteStep(raised_switches[switch_steps[raised_switches] == step], block_steps == step)


def _color_switches(fabric_state: FabricState, switches: Ints) -> Ints:
    """Return a greedy coloring of `switches` in which no ISL that may carry data joins two of the same color."""
    fabric, ports = fabric_state.fabric, fabric_state.get_isl_ports()
    ports = ports[fabric_state.get_port_states(ports) >= PortState.ARMED]
    links = np.column_stack([fabric.end_port_of[ports], fabric.end_port_of[fabric.peer[ports]]])
    neighbors: defaultdict[int, set[int]] = defaultdict(set)
    for switch, neighbor in links[np.isin(links, switches).all(axis=1)].tolist():
        neighbors[switch].add(neighbor)
        neighbors[neighbor].add(switch)
    colors: dict[int, int] = {}
    for switch in switches.tolist():
        used_colors = {colors.get(neighbor) for neighbor in neighbors[switch]}
        colors[switch] = next(color for color in count() if color not in used_colors)
    return np.fromiter(colors.values(), np.int64)
