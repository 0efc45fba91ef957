"""Job tuning, judged by tracing flows through the LFTs in plain Python."""

import random
from statistics import mean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config.configuration import Configuration
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.deadlock.verify import verify_lfts
from ibweave.routing.jobs.job import MAX_JOB_PORTS, Flow, Job, Pattern
from ibweave.routing.jobs.pins import overlay_pins
from ibweave.routing.jobs.tuning import plan_jobs, tune_jobs
from ibweave.wire.smp import PortInfo
from tests.routing.support import compute_routes, get_isl_ports, load_and_route, seeds, topologies
from tests.support.jobs import create_jobs, get_job_lids, trace_shares


def get_shares(predictions):
    return [prediction.share for prediction in predictions.values()]


@pytest.mark.parametrize(("pattern", "min_share"), [(Pattern.RING, 1), (Pattern.ALL_TO_ALL, 0.9)])
def test_scattered_jobs_get_nearly_link_rate(pattern, min_share):
    fabric, routes = load_and_route("fattree3 8")
    jobs = create_jobs(fabric, [32, 16, 16, 32], pattern)
    plan = plan_jobs(fabric, routes, jobs)
    assert mean(trace_shares(fabric, routes.lfts, jobs)) < 0.87
    assert min(trace_shares(fabric, plan.routes.lfts, jobs)) >= min_share
    assert get_shares(plan.shares_before) == pytest.approx(trace_shares(fabric, routes.lfts, jobs), abs=1e-5)
    assert get_shares(plan.shares_after) == pytest.approx(trace_shares(fabric, plan.routes.lfts, jobs), abs=1e-5)


def test_default_pattern_serves_rings_and_all_to_all():
    fabric, routes = load_and_route("fattree3 8")
    lfts = plan_jobs(fabric, routes, create_jobs(fabric, [32, 32, 32], Pattern.DEFAULT)).routes.lfts
    assert min(trace_shares(fabric, lfts, create_jobs(fabric, [32, 32, 32], Pattern.RING))) == 1
    assert min(trace_shares(fabric, lfts, create_jobs(fabric, [32, 32, 32], Pattern.ALL_TO_ALL))) > 0.9


def test_rings_that_fill_the_cluster_get_link_rate():
    fabric, routes = load_and_route("fattree2 12")
    jobs = create_jobs(fabric, [8] * 9, Pattern.RING)
    assert trace_shares(fabric, plan_jobs(fabric, routes, jobs).routes.lfts, jobs) == [1] * 9


def test_explicit_flows_are_scaled_to_link_rate_and_name_their_bottleneck():
    fabric, routes = load_and_route("line 2 2")
    hosts = tuple((int(guid),) for guid in fabric.port_guid[fabric.get_ca_ports()])
    job = Job("experts", hosts, Pattern.FLOWS, (Flow(0, 2, 4), Flow(1, 3, 1)))
    prediction = plan_jobs(fabric, routes, [job]).shares_after["experts"]
    (port,) = get_isl_ports(fabric)
    assert prediction.share == pytest.approx(1 / 1.25)
    assert prediction.bottleneck == (fabric.node_guid[fabric.port_node[port]], fabric.port_number[port])


def test_flows_avoid_a_slow_link():
    fabric, routes = load_and_route("fattree2 8")
    for port in get_isl_ports(fabric)[::5]:
        for end in (port, fabric.peer[port]):
            PortInfo.width_active.set_column(fabric.port_info[end : end + 1], 1)
    plan = plan_jobs(fabric, routes, create_jobs(fabric, [16], Pattern.RING))
    assert get_shares(plan.shares_before) < [0.5]
    assert get_shares(plan.shares_after) == [1]


def test_running_jobs_keep_their_routes():
    fabric, routes = load_and_route("fattree3 8")
    first, second = create_jobs(fabric, [32, 32], Pattern.DEFAULT)
    before, after = (plan_jobs(fabric, routes, jobs).routes.lfts for jobs in ([first], [first, second]))
    assert set(np.flatnonzero((before != after).any(axis=1))) <= set(get_job_lids(fabric, [second]))


def test_jobs_may_share_hosts_or_have_none_present():
    fabric, routes = load_and_route("fattree3 8")
    (first,) = create_jobs(fabric, [32], Pattern.RING)
    jobs = [first, Job("shared", first.hosts[::3], Pattern.ALL_TO_ALL), Job("absent", ((1,), (2, 0))), Job("none", ())]
    plan = plan_jobs(fabric, routes, jobs)
    assert get_shares(plan.shares_after)[:2] == pytest.approx(trace_shares(fabric, plan.routes.lfts, jobs[:2]), 1e-5)
    assert get_shares(plan.shares_after)[2:] == [1, 1]


def test_routes_on_several_vls_are_scored_but_not_changed():
    fabric = load_fabric("torus 5 5 1 2")
    routes = plan_routes(fabric, Configuration.from_options(routing_engine=("dfsssp",)), fabric.present)
    jobs = create_jobs(fabric, [32], Pattern.RING)
    plan = plan_jobs(fabric, routes, jobs)
    assert routes.vl_count > 1
    assert plan.routes.lfts is routes.lfts
    assert not plan.shares_after["job0"].is_tunable
    assert get_shares(plan.shares_after) == pytest.approx(trace_shares(fabric, routes.lfts, jobs), abs=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        (((1,),) * (MAX_JOB_PORTS + 1),),
        (((1,), (2,)), Pattern.FLOWS),
        (((1,), (2,)), Pattern.FLOWS, (Flow(0, 2),)),
        (((1,), (2,)), Pattern.FLOWS, (Flow(0, 1, float("nan")),)),
    ],
)
def test_invalid_job_is_refused(arguments):
    with pytest.raises(ValueError, match="job bad"):
        Job("bad", *arguments)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(topologies, seeds, st.sampled_from([Pattern.RING, Pattern.ALL_TO_ALL]))
def test_overlay_stays_valid_and_no_worse_through_link_failures(spec, seed, pattern):
    fabric, base = load_and_route(spec)
    jobs = create_jobs(fabric, [len(fabric.get_ca_ports()) // 3] * 2, pattern, seed)
    pinned = tune_jobs(fabric, base, jobs)
    generator = random.Random(seed)
    for _ in range(3):
        fabric.disconnect_ports(np.array([generator.choice(get_isl_ports(fabric))]))
        previous_base, base = base, compute_routes(fabric, base)
        repaired = overlay_pins(base, (job.pins for job in pinned))
        pinned = tune_jobs(fabric, base, jobs, pinned, previous_base)
        retuned = overlay_pins(base, (job.pins for job in pinned))
        for lfts in (repaired, retuned):
            assert verify_lfts(base.graph, base.destinations, lfts).is_valid
            assert set(np.flatnonzero((lfts != base.lfts).any(axis=1))) <= set(get_job_lids(fabric, jobs))
        if len(set(base.graph.component)) == 1:
            assert sum(trace_shares(fabric, retuned, jobs)) >= sum(trace_shares(fabric, base.lfts, jobs)) - 1e-5
