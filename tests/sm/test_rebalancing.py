"""Routes return to the quality of fresh routes, measured in the switches."""

import asyncio
from random import Random

import numpy as np
import pytest

from ibweave.config.configuration import Configuration
from ibweave.routing import rebalance
from ibweave.sim import checks
from ibweave.sm import rebalancer
from ibweave.wire.smp import SmpAttribute
from tests.support.route_quality import compare_with_fresh_routes, find_quality_error
from tests.support.subnet import Subnet, simulated

OPTIONS = {"perfmgr": False, "sweep_interval": 100}
CONVERGENCE_TIME_S = 70


def count_lft_sets(subnet):
    return subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)


def get_quality(subnet):
    return subnet.master.status_publisher.current.route_quality


def get_snapshot(subnet):
    return subnet.master.status_publisher.current.snapshot


async def drain_and_undrain(subnet, name="spine0"):
    fabric = subnet.sim.fabric
    guid = int(fabric.node_guid[fabric.port_node[subnet.sim.resolve_port(f"{name}:1")]])
    for drains in ({(guid, 0)}, ()):
        subnet.master.sm.set_drained_ports(frozenset(drains))
        await subnet.wait_until_idle()


@simulated
async def test_whole_fat_tree_returns_to_the_fresh_tables():
    subnet = await Subnet.bring_up("fattree2 16", **OPTIONS)
    checks.forbid_loops(subnet.sim)
    fresh_lfts = get_snapshot(subnet).routes.lfts
    for _ in range(2):
        await drain_and_undrain(subnet)
        repair_count = subnet.master.status_publisher.current.repair_count
        await subnet.wait_until_idle(rebalancer.MEASUREMENT_DELAY_S + 1)
        assert get_quality(subnet).state == "pending"
        assert get_quality(subnet).max_link_load_ratio == compare_with_fresh_routes(subnet).max_link_load_ratio > 1.05
        await subnet.wait_until_idle(rebalancer.REBALANCE_DELAY_S)
        assert np.array_equal(get_snapshot(subnet).routes.lfts, fresh_lfts)
        assert compare_with_fresh_routes(subnet).has_fresh_tables
        assert get_quality(subnet).state == "balanced"
        assert subnet.master.status_publisher.current.repair_count == repair_count
    assert not subnet.check_invariants()


@pytest.mark.parametrize("shape", ["fattree3 4", "torus 4 4 2 2", "dragonfly 4 2 2"])
@simulated
async def test_routes_converge_after_random_link_changes(shape, monkeypatch):
    monkeypatch.setattr(rebalance, "STEP_BLOCK_COUNT", 1)
    subnet = await Subnet.bring_up(shape, **OPTIONS)
    checks.forbid_loops(subnet.sim)
    fabric, random = subnet.sim.fabric, Random(shape)
    ports = fabric.get_linked_ports()
    isl_ports = ports[fabric.is_switch_port(ports) & fabric.is_switch_port(fabric.peer[ports])]
    ports = random.sample(isl_ports[isl_ports < fabric.peer[isl_ports]].tolist(), 6)
    for change, changed_ports in (
        (subnet.sim.cut, ports),
        (subnet.sim.connect_link, ports[:4]),
        (subnet.sim.connect_link, ports[4:]),
    ):
        for port in changed_ports:
            change(port)
            await subnet.wait_until_idle(1)
        await subnet.wait_until_idle(CONVERGENCE_TIME_S)
        assert not find_quality_error(subnet)
        assert not subnet.check_invariants()


@simulated
async def test_routes_converge_after_a_gradual_power_on():
    subnet = Subnet("torus 4 4 2 2")
    fabric = subnet.sim.fabric
    sm_switch = fabric.port_node[fabric.peer[fabric.get_ca_ports()[0]]]
    switches = fabric.switches[fabric.switches != sm_switch].tolist()
    for switch in switches:
        subnet.sim.power_off(switch)
    subnet.start_sm(**OPTIONS)
    for switch in switches:
        await subnet.wait_until_idle(0.5)
        subnet.sim.power_on(switch)
    await subnet.wait_until_idle(1)
    assert find_quality_error(subnet)
    checks.forbid_loops(subnet.sim)
    await subnet.wait_until_idle(CONVERGENCE_TIME_S - 1)
    assert not find_quality_error(subnet)
    assert not subnet.check_invariants()


@simulated
async def test_nothing_is_computed_without_a_change(monkeypatch):
    plans = []
    plan_rebalance = rebalance.plan_rebalance
    monkeypatch.setattr(rebalance, "plan_rebalance", lambda *args: plans.append(plan_rebalance(*args)) or plans[-1])
    subnet = await Subnet.bring_up("fattree2 8", **OPTIONS)
    await subnet.master.sm.run_heavy_sweep()
    await subnet.wait_until_idle(CONVERGENCE_TIME_S)
    assert not plans
    assert get_quality(subnet).max_link_load_ratio == 1
    await drain_and_undrain(subnet)
    await subnet.wait_until_idle(2 * CONVERGENCE_TIME_S)
    assert len(plans) == 1


@simulated
async def test_host_reboot_moves_no_route():
    subnet = await Subnet.bring_up("fattree2 16", **OPTIONS)
    set_count = count_lft_sets(subnet)
    for change in (subnet.sim.cut, subnet.sim.connect_link):
        change("host9:1")
        await subnet.wait_until_idle(CONVERGENCE_TIME_S)
        assert get_quality(subnet).state == "balanced"
    assert count_lft_sets(subnet) == set_count


@simulated
async def test_host_reboots_do_not_defer_rebalancing_forever(monkeypatch):
    monkeypatch.setattr(rebalancer, "MAX_DEFERRAL_S", 40)
    subnet = await Subnet.bring_up("fattree2 8", **OPTIONS)
    await drain_and_undrain(subnet)
    for index in range(1, 7):
        for change in (subnet.sim.cut, subnet.sim.connect_link):
            change(f"host{index}:1")
            await subnet.wait_until_idle(4.5)
    assert not find_quality_error(subnet)


@simulated
async def test_steps_are_rate_limited_and_a_repair_preempts_them(monkeypatch):
    monkeypatch.setattr(rebalance, "STEP_BLOCK_COUNT", 1)
    monkeypatch.setattr(rebalancer, "MAX_BLOCKS_PER_S", 2)
    subnet = await Subnet.bring_up("fattree2 16", **OPTIONS)
    checks.forbid_loops(subnet.sim)
    await drain_and_undrain(subnet)
    set_count = count_lft_sets(subnet)
    request = asyncio.create_task(subnet.master.sm.rebalance_routes())
    await subnet.wait_until_idle(1)
    assert get_quality(subnet).state == "rebalancing"
    assert 0 < count_lft_sets(subnet) - set_count <= len(subnet.sim.fabric.switches)
    subnet.sim.cut("spine3:2")
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
    set_count = count_lft_sets(subnet)
    assert await request is None
    assert count_lft_sets(subnet) == set_count
    await subnet.wait_until_idle(2 * CONVERGENCE_TIME_S)
    assert not find_quality_error(subnet)


@simulated
async def test_disabled_rebalancing_only_measures():
    subnet = await Subnet.bring_up("fattree2 8", rebalance_routes=False, **OPTIONS)
    await drain_and_undrain(subnet)
    set_count = count_lft_sets(subnet)
    await subnet.wait_until_idle(CONVERGENCE_TIME_S)
    assert count_lft_sets(subnet) == set_count
    assert get_quality(subnet).state == "degraded"
    assert get_quality(subnet).max_link_load_ratio > 1.05
    assert await subnet.master.sm.rebalance_routes() > 0
    assert compare_with_fresh_routes(subnet).has_fresh_tables
    assert await subnet.master.sm.rebalance_routes() == 0

    await drain_and_undrain(subnet)
    await subnet.wait_until_idle(CONVERGENCE_TIME_S)
    subnet.master.sm.set_config(Configuration.from_options(**OPTIONS))
    await subnet.wait_until_idle(CONVERGENCE_TIME_S)
    assert compare_with_fresh_routes(subnet).has_fresh_tables


@simulated
async def test_adopted_tables_move_after_the_grace_period():
    subnet = await Subnet.bring_up("fattree2 8", **OPTIONS)
    await drain_and_undrain(subnet)
    subnet.master.kill()
    set_count = count_lft_sets(subnet)
    await asyncio.sleep(1)
    subnet.start_sm(**OPTIONS)
    await subnet.wait_until_idle(rebalancer.ADOPTION_GRACE_PERIOD_S - 1)
    assert count_lft_sets(subnet) == set_count
    await subnet.wait_until_idle(10)
    assert compare_with_fresh_routes(subnet).has_fresh_tables


@pytest.mark.parametrize("engine", ["dfsssp", "lash"])
@simulated
async def test_rebalancing_changes_no_sl(engine):
    subnet = await Subnet.bring_up("torus 5 4 1 1", routing_engine=(engine,), qos=True, **OPTIONS)
    fabric = subnet.sim.fabric
    ports = fabric.get_linked_ports()
    for port in ports[fabric.is_switch_port(ports) & fabric.is_switch_port(fabric.peer[ports])][:30:10].tolist():
        subnet.sim.cut(port)
        await subnet.wait_until_idle(1)
    repaired = get_snapshot(subnet).routes
    assert repaired.vl_count > 1
    await subnet.wait_until_idle(CONVERGENCE_TIME_S)
    assert get_quality(subnet).state in ("balanced", "degraded")
    assert np.array_equal(get_snapshot(subnet).routes.vl_assignment.sl, repaired.vl_assignment.sl)
