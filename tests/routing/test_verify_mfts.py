from dataclasses import replace

import numpy as np
import pytest

from ibweave.config.configuration import Configuration
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.deadlock.verify_mfts import InvalidTreeError, TreeFault, VerifiedTree
from ibweave.routing.multicast import compute_tree_masks


def route_fabric(shape):
    fabric = load_fabric(shape)
    return fabric, plan_routes(fabric, Configuration.from_options(), np.ones(fabric.port_count, np.bool_))


@pytest.mark.parametrize("shape", ["fattree2 4", "fattree3 4", "torus 3 3 1 1"])
@pytest.mark.parametrize("seed", range(3))
def test_computed_tree_passes_and_every_cleared_port_or_added_host_fails(shape, seed):
    fabric, routes = route_fabric(shape)
    members = np.random.default_rng(seed).permutation(fabric.get_ca_ports())
    receivers, senders = members[:3], members[3:5]
    masks = compute_tree_masks(fabric, routes, receivers, senders)
    VerifiedTree(fabric, routes, masks.copy(), receivers, senders)
    for switch, port_number in np.ndindex(routes.graph.remote_switch.shape):
        if masks[switch, 0] >> port_number & 1 or not routes.graph.is_linked[switch, port_number]:
            mutated = masks.copy()
            mutated[switch, 0] ^= 1 << port_number
            with pytest.raises(InvalidTreeError):
                VerifiedTree(fabric, routes, mutated, receivers, senders)


@pytest.mark.parametrize("fault", [TreeFault.LOOP, TreeFault.LINK_OUTSIDE_SPANNING_TREE, TreeFault.FORBIDDEN_TURN])
def test_tree_that_can_deadlock_fails(fault):
    fabric, routes = route_fabric("fattree2 4")
    receivers = fabric.get_ca_ports()
    masks = compute_tree_masks(fabric, routes, receivers, receivers[:0])
    if fault == TreeFault.FORBIDDEN_TURN:
        routes = replace(routes, turn_model=routes.turn_model._replace(rank=-routes.turn_model.rank))
    else:
        masks |= 0b11110
    if fault == TreeFault.LOOP:
        routes = replace(routes, turn_model=None)
    with pytest.raises(InvalidTreeError) as raised:
        VerifiedTree(fabric, routes, masks, receivers, receivers[:0])
    assert raised.value.fault == fault
