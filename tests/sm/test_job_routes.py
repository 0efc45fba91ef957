"""Routes for jobs, as the simulated switches hold them."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from ibweave.routing.jobs.job import Pattern
from ibweave.sm import job_overlay
from ibweave.wire.smp import SmpAttribute
from tests.support.jobs import create_jobs, get_job_lids, trace_shares
from tests.support.subnet import Subnet, simulated

FABRIC = "fattree3 6"


def get_snapshot(subnet):
    return subnet.master.status_publisher.current.snapshot


def get_shares(subnet):
    return [prediction.share for prediction in get_snapshot(subnet).job_shares.values()]


def trace_subnet_shares(subnet, jobs):
    snapshot = get_snapshot(subnet)
    assert not subnet.check_invariants()
    return trace_shares(snapshot.fabric, snapshot.routes.lfts, jobs)


async def set_jobs(subnet, jobs):
    subnet.master.sm.set_jobs(jobs)
    await subnet.wait_until_idle(1)
    assert list(get_snapshot(subnet).job_shares) == [job.name for job in jobs]


def find_tuned_port(subnet, base_lfts):
    """Return a simulator port that only a job's tuned entry selects for its LID."""
    snapshot = get_snapshot(subnet)
    lid, switch = np.argwhere(snapshot.routes.lfts != base_lfts)[0]
    guid = snapshot.fabric.node_guid[snapshot.fabric.switches[switch]]
    (node,) = np.flatnonzero(subnet.sim.fabric.node_guid == guid)
    return int(subnet.sim.fabric.first_port[node] + snapshot.routes.lfts[lid, switch])


@simulated
async def test_only_job_lids_change_and_they_return_to_base_routes():
    subnet = await Subnet.bring_up(FABRIC)
    base = get_snapshot(subnet)
    for seed in range(3):
        jobs = create_jobs(base.fabric, [20, 20], Pattern.RING, seed)
        await set_jobs(subnet, jobs)
        assert trace_subnet_shares(subnet, jobs) == [1, 1]
        changed_lids = np.flatnonzero((get_snapshot(subnet).routes.lfts != base.routes.lfts).any(axis=1))
        assert set(changed_lids) <= set(get_job_lids(base.fabric, jobs))
    await set_jobs(subnet, ())
    assert (get_snapshot(subnet).routes.lfts == base.routes.lfts).all()
    assert subnet.master.status_publisher.current.repair_count == 0


@simulated
async def test_job_is_retuned_after_a_repair_and_kept_through_rebalancing():
    subnet = await Subnet.bring_up(FABRIC)
    base = get_snapshot(subnet)
    jobs = create_jobs(base.fabric, [24], Pattern.RING)
    await set_jobs(subnet, jobs)
    subnet.sim.cut(find_tuned_port(subnet, base.routes.lfts))
    for seconds in (1, 90):
        await subnet.wait_until_idle(seconds)
        assert trace_subnet_shares(subnet, jobs) == [1]


@simulated
async def test_repair_does_not_wait_for_tuning(monkeypatch):
    subnet = await Subnet.bring_up(FABRIC)
    base = get_snapshot(subnet)
    jobs = create_jobs(base.fabric, [24, 8], Pattern.RING)
    await set_jobs(subnet, jobs[:1])
    monkeypatch.setattr(job_overlay.JobOverlay, "_tune_jobs", lambda *_: asyncio.Event().wait())
    subnet.master.sm.set_jobs(jobs)
    await asyncio.sleep(0.1)
    subnet.sim.cut(find_tuned_port(subnet, base.routes.lfts))
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()


@pytest.mark.parametrize("engine", [(), ("ftree",)])
@simulated
async def test_takeover_keeps_tuned_routes(engine):
    subnet = await Subnet.bring_up(FABRIC, routing_engine=engine)
    base = get_snapshot(subnet)
    jobs = create_jobs(base.fabric, [20, 20], Pattern.DEFAULT)
    for job in jobs:
        await subnet.master.service.runtime_config.add_job(job, "hosts", 3600)
    await subnet.wait_until_idle(1)
    shares = get_shares(subnet)
    assert (get_snapshot(subnet).routes.lfts != base.routes.lfts).any()
    old_master = subnet.master
    old_master.kill()
    await asyncio.sleep(1)
    set_count = subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)
    subnet.start_sm(memory=old_master.memory, routing_engine=engine)
    await subnet.wait_until_idle(5)
    assert subnet.count_sets(SmpAttribute.LINEAR_FORWARDING) == set_count
    assert get_shares(subnet) == shares
    await subnet.master.sm.rebalance_routes()
    await subnet.wait_until_idle(1)
    assert get_shares(subnet) == shares


def test_bring_up_imports_no_job_kernel():
    script = """
import sys
from tests.support.subnet import Subnet, simulated
simulated(Subnet.bring_up)("fattree2 4")
print(*(name for name in sys.modules if name.startswith("ibweave.routing.jobs.")))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["ibweave.routing.jobs.job"]
