"""Invariants of `auto` on any topology, after any sequence of changes."""

import numpy as np
from hypothesis import given

from ibweave.routing.api import import_routes
from ibweave.routing.deadlock.verify import find_multicast_loop, verify_lfts
from ibweave.routing.model.switch_graph import pad_to_shape
from ibweave.routing.multicast import compute_tree_masks, find_moved_ports, has_same_spanning_tree
from ibweave.routing.update.write_order import plan_write_phases
from tests.routing.support import DEFAULT_CONFIG, FaultGenerator, ReferenceTracer, compute_routes, seeds, topologies


def write_block_by_block(fabric, current_lfts, previous, routes, rng):
    tracer = ReferenceTracer(fabric)
    current_lfts = pad_to_shape(current_lfts, routes.lfts.shape, 255).copy()
    has_loop = tracer.has_loop(current_lfts)
    for phase in plan_write_phases(fabric, current_lfts, previous, routes):
        for i in rng.permutation(len(phase.blocks)):
            current_lfts[phase.blocks[i] * 64 :][:64, phase.switches[i]] = phase.data[i]
            had_loop = has_loop
            has_loop = tracer.has_loop(current_lfts)
            assert had_loop or not has_loop
    assert np.array_equal(current_lfts[:, tracer.switches], routes.lfts[:, tracer.switches])


@given(topologies, seeds)
def test_repaired_lfts_deliver_all_lids_without_loop(spec, seed):
    for fabric, usable, _, routes in FaultGenerator(spec, seed).generate_history(6):
        assert ReferenceTracer(fabric, usable).delivers_all_lids(routes.lfts)
        assert not ReferenceTracer(fabric).has_loop(routes.lfts)
        assert compute_routes(fabric, routes, usable) is routes


@given(topologies, seeds)
def test_incremental_verification_equals_full_verification(spec, seed):
    rng = np.random.default_rng(seed)
    for _, _, before, routes in FaultGenerator(spec, seed).generate_history(5):
        corrupted = routes.lfts.copy()
        corrupted[rng.integers(1, 12), rng.integers(corrupted.shape[1])] = rng.choice([0, 1, 2, 3, 255])
        for lfts in (routes.lfts, corrupted, pad_to_shape(before.lfts, corrupted.shape, 255)):
            incremental, full = (
                verify_lfts(routes.graph, routes.destinations, lfts, previous) for previous in (before, None)
            )
            assert all(map(np.array_equal, incremental, full, strict=True))


@given(topologies, seeds)
def test_no_block_write_of_repair_creates_loop(spec, seed):
    for fabric, _, before, routes in FaultGenerator(spec, seed).generate_history(4):
        write_block_by_block(fabric, before.lfts, before, routes, np.random.default_rng(seed))


@given(topologies, seeds)
def test_no_block_write_creates_loop_from_arbitrary_lfts(spec, seed):
    rng = np.random.default_rng(seed)
    fabric, usable = FaultGenerator(spec, seed).build_fabric()
    routes = compute_routes(fabric, usable=usable)
    permuted = fabric.copy()
    permuted.node_guid = rng.permutation(fabric.node_guid)  # gives a different root and switch order
    foreign_lfts = compute_routes(permuted).lfts.copy()
    foreign_lfts[:, rng.integers(foreign_lfts.shape[1])] = 255
    for current_lfts in (foreign_lfts, rng.integers(0, 8, routes.lfts.shape, np.uint8)):
        write_block_by_block(fabric, current_lfts, None, routes, rng)


@given(topologies, seeds)
def test_import_keeps_every_entry_and_supports_repair(spec, seed):
    faults = FaultGenerator(spec, seed)
    *_, (fabric, usable, _, routes) = faults.generate_history(2)
    imported = import_routes(fabric, DEFAULT_CONFIG, usable, routes.lfts)
    assert not list(plan_write_phases(fabric, routes.lfts, None, imported))
    faults.apply_random_change()
    fabric, usable = faults.build_fabric()
    repaired = compute_routes(fabric, imported, usable)
    assert ReferenceTracer(fabric, usable).delivers_all_lids(repaired.lfts)
    write_block_by_block(fabric, imported.lfts, imported, repaired, faults.rng)


@given(topologies, seeds)
def test_multicast_reaches_each_receiver_once_and_adds_no_loop(spec, seed):
    faults = FaultGenerator(spec, seed)
    old_fabric = faults.build_fabric()[0]
    for fabric, usable, before, routes in faults.generate_history(3):
        tracer = ReferenceTracer(fabric, usable)
        dest_switches = {port: switch for (switch, _), port in tracer.end_ports.items()}
        members = faults.rng.permutation(fabric.get_end_ports())[: faults.rng.integers(1, 12)]
        receivers, senders = members[::2], members[1::2]
        masks = compute_tree_masks(fabric, routes, receivers, senders)
        turns = set()
        for sender in set(members.tolist()) & set(dest_switches):
            reached, sender_turns = tracer.trace_multicast(masks, sender)
            component = tracer.find_component(dest_switches[sender])
            assert sorted(reached) == sorted(
                port for port in receivers if dest_switches.get(port) in component and port != sender
            )
            turns |= sender_turns
        assert not tracer.has_loop(routes.lfts, turns)
        assert not len(find_multicast_loop(routes.graph, routes.verification, [masks]))
        if has_same_spanning_tree(before, routes) and not np.isin(members, find_moved_ports(before, routes)).any():
            assert np.array_equal(masks, compute_tree_masks(old_fabric, before, receivers, senders))
        old_fabric = fabric
