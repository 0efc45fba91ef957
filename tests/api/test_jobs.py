import asyncio
import json
import random
from collections import Counter

import pytest

from ibweave.cli.flows_file import read_flows_file
from ibweave.routing.jobs.job import Flow, Job
from ibweave.runtime_config import jobs
from ibweave.runtime_config.errors import ChangeRejectedError
from ibweave.util.errors import FileError
from tests.api.support import ApiFixture, run_command, start_simulated_sm, start_subnet_with_api
from tests.support.subnet import Subnet, simulated

FABRIC = "rails 4 4 2"
RING = [f"host{index}" for index in random.Random(1).sample(range(16), 16)]


def compute_ring_share(subnet, hosts):
    """Trace the ring's flows through the simulated switches."""
    sim, fabric, load = subnet.sim, subnet.sim.fabric, Counter()
    for rail in range(2):
        ports = [sim.resolve_port(f"{host} mlx5_{rail}") for host in hosts]
        for port, destination in zip(ports, ports[1:] + ports[:1], strict=True):
            while (port := fabric.peer[port]) != destination:
                node = fabric.port_node[port]
                port = fabric.first_port[node] + sim.tables.forwarding[node].lft[subnet.get_lid(destination)]
                load[port] += 1
    return 1 / max(load.values())


@simulated
async def test_job_is_in_the_switches_when_add_responds():
    subnet, api = await start_subnet_with_api(FABRIC)
    share_before = compute_ring_share(subnet, RING)
    job = (await api.post("/v1/jobs", name="a", hosts=RING, pattern="ring")).json
    assert share_before < compute_ring_share(subnet, RING) == job["share"] == 1
    assert (job["state"], job["host_count"], job["port_count"], job["bottleneck"]) == ("tuned", 16, 32, None)
    assert (await api.send_request("DELETE", "/v1/jobs/a")).json
    assert await api.get("/v1/jobs") == [] and not subnet.check_invariants()
    assert (await api.send_request("DELETE", "/v1/jobs/a")).status == 404


@simulated
async def test_oversubscribed_job_has_a_bottleneck_and_flows_use_ranks():
    subnet, api = await start_subnet_with_api("rails 2 2 2 1")
    flows = [{"source": "host0", "destination": "HOST2"}, {"source": "host1", "destination": "host3", "weight": 1}]
    job = (await api.post("/v1/jobs", name="a", hosts="host[3,0-2]", flows=flows)).json
    assert subnet.master.sm.jobs[0].flows == (Flow(1, 3), Flow(2, 0))
    assert job["share"] == 0.5 and "spine0" in job["bottleneck"]


@simulated
async def test_invalid_job_changes_nothing():
    _, api = await start_subnet_with_api(FABRIC)
    flows = [{"source": "host0", "destination": "host5"}]
    for fields in (
        {"hosts": "host[0-16]"}, {"hosts": "host0,leaf0-0"}, {"hosts": "host0,HOST0"}, {"hosts": []}, {"name": "a/b"},
        {"hosts": "host[0-9999999999]"}, {"flows": flows}, {"hosts": "host[0,5]", "flows": flows, "pattern": "ring"},
        {"lifetime_s": 0}, {"pattern": "flows"},
    ):  # fmt: skip
        assert (await api.post("/v1/jobs", **{"name": "a", "hosts": "host[0-1]"} | fields)).status == 400, fields
    assert await api.get("/v1/jobs") == []


@simulated
async def test_renewed_job_keeps_its_position_and_then_expires():
    subnet, api = await start_subnet_with_api(FABRIC)
    first = (await api.post("/v1/jobs", name="a", hosts=RING, lifetime_s=10)).json
    await asyncio.sleep(8)
    job = subnet.master.sm.jobs[0]
    renewed = (await api.post("/v1/jobs", name="a", hosts=RING, lifetime_s=10)).json
    assert renewed["added_at"] == first["added_at"]
    await asyncio.sleep(8)
    assert subnet.master.sm.jobs == (job,)
    await asyncio.sleep(3)
    assert subnet.master.sm.jobs == () and await api.get("/v1/jobs") == []


@simulated
async def test_job_survives_failover_and_restart(tmp_path):
    subnet = Subnet(FABRIC)
    first = subnet.start_sm("host0", sm_priority=9, directory=tmp_path)
    await subnet.wait_until_idle()
    standby = subnet.start_sm("host9 mlx5_1")
    await subnet.wait_until_idle(15)
    assert (await ApiFixture(subnet, first).post("/v1/jobs", name="a", hosts=RING, pattern="ring")).json
    assert (await ApiFixture(subnet, first).post("/v1/handover", to="host9")).json
    first.kill()
    await subnet.wait_until_idle(90)
    assert [job["share"] for job in await ApiFixture(subnet, standby).get("/v1/jobs")] == [1]
    assert compute_ring_share(subnet, RING) == 1
    standby.kill()
    restarted = subnet.start_sm("host0", directory=tmp_path)
    await subnet.wait_until_idle(90)
    assert [job["share"] for job in await ApiFixture(subnet, restarted).get("/v1/jobs")] == [1]
    assert compute_ring_share(subnet, RING) == 1


def apply_changes(table, *concurrent_changes):
    for key in {key for changes in concurrent_changes for key in changes}:
        table.load_entry(key, frozenset(changes[key] for changes in concurrent_changes if key in changes))
    table.publish_entries()


def encode_job(table, name, now=0, lifetime_s=100):
    return table.encode_addition(Job(name, ((1,), (2,))), "a,b", lifetime_s, now)


def test_keys_are_reused_after_removal_and_expiry():
    table, keys = jobs.JobTable(), set()
    for now in range(300):
        apply_changes(table, changes := encode_job(table, f"job{now}", now, lifetime_s=5))
        keys.update(changes)
        if now % 2:
            apply_changes(table, table.encode_removal(f"job{now}", now))
    assert len(keys) <= 4


def test_concurrent_jobs_in_one_slot_are_independent():
    table = jobs.JobTable()
    apply_changes(table, *(encode_job(table, name, now) for now, name in enumerate("abca")))
    assert [(entry.job.name, entry.added_at) for entry in table.list_entries(5)] == [("b", 1), ("c", 2), ("a", 3)]
    apply_changes(table, table.encode_removal("a", 5))
    assert [entry.job.name for entry in table.list_entries(5)] == ["b", "c"]


def test_job_limit_allows_replacement(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 1)
    table = jobs.JobTable()
    apply_changes(table, encode_job(table, "a"))
    assert encode_job(table, "a", 1) and encode_job(table, "b", 100)
    with pytest.raises(ChangeRejectedError):
        encode_job(table, "b", 99)


@simulated
async def test_endpoints_take_hosts_and_host_lists():
    subnet, api = await start_subnet_with_api(FABRIC)
    names = [node["name"] for node in await api.get("/v1/nodes", node="host[3,1]")]
    assert names == ["host3 mlx5_0", "host3 mlx5_1", "host1 mlx5_0", "host1 mlx5_1"]
    assert len(await api.get("/v1/links", node="host0,leaf0-0")) == 9
    assert (await api.get("/v1/path", source="host0", destination="host9"))["source"]["name"] == "host0 mlx5_0"
    assert (await api.post("/v1/partitions/0x10/add", members=["host[4-6]"])).json["full"] == 6
    assert (await api.post("/v1/partitions/0x10/remove", members=["host5"])).json["full"] == 4

    assert (await api.post("/v1/drain", target="spine[0-3]")).status == 409
    assert not subnet.master.sm.drained_ports
    drain = (await api.post("/v1/drain", target="spine[0-1]")).json
    assert drain["routes_left"] == 0 and len(subnet.master.sm.drained_ports) == 2
    assert (await api.post("/v1/undrain", target=drain["target"])).json
    assert not subnet.master.sm.drained_ports

    for rail in range(2):
        subnet.sim.cut(f"host7 mlx5_{rail}")
    await subnet.wait_until_idle(3)
    assert (await api.post("/v1/forget", target="host[7-8]")).json
    assert await api.get("/v1/links", problems=True) == []


@pytest.mark.parametrize(
    "text",
    ["a b 0.5\nb  a # back\n", "\ufeffSource;Destination;Weight\r\na;b;.5\r\n;;\r\nb;a;\r\n",
     '"weight","destination","source"\n0.5,b,a\n1,"a", b'],
)  # fmt: skip
def test_flows_file_variants(tmp_path, text):
    (path := tmp_path / "flows").write_text(text)
    assert [(flow["source"], flow["destination"], flow["weight"]) for flow in read_flows_file(path)] == [
        ("a", "b", 0.5),
        ("b", "a", 1),
    ]


@pytest.mark.parametrize("line", ["a", "a b 1 2", "a;b;0,5", "a b -1", "a b 0", "a b nan", "a,b,#N/A", "a b 1e999"])
def test_flows_file_error_has_line_number(tmp_path, line):
    (path := tmp_path / "flows").write_text(f"a b\n{line}\n")
    with pytest.raises(FileError) as error:
        read_flows_file(path)
    assert error.value.line == 2


def test_commands_agree_with_plan(tmp_path):
    (path := tmp_path / "jobs.json").write_text(json.dumps([{"name": "a", "pattern": "ring", "hosts": RING}]))
    report = json.loads(run_command(tmp_path, "plan", FABRIC, "--jobs", path, "--json").stdout)
    assert report["mean_before"] < report["mean_after"] == 1
    process = start_simulated_sm(tmp_path, fabric=FABRIC)
    try:
        process.wait_for_line("SUBNET UP")
        result = run_command(tmp_path, "jobs", "--sim", "add", "a", *RING, "--pattern", "ring", "--lifetime", "2h")
        assert result.exit_code == 0, result.output
        (job,) = json.loads(run_command(tmp_path, "jobs", "--sim", "--json").stdout)
        assert (job["share"], round(job["expires_at"] - job["added_at"])) == (1, 7200)
        assert [run_command(tmp_path, "jobs", "remove", "--sim", "a").exit_code for _ in range(2)] == [0, 1]
    finally:
        process.kill()
