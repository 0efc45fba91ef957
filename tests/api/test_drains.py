from ibweave.sim import checks
from tests.api.support import start_subnet_with_api
from tests.support.subnet import simulated


def count_ca_routes(subnet, *ports):
    """Return the number of LFT entries in the simulated switches that forward a CA's LID out of `ports`."""
    sim, fabric = subnet.sim, subnet.sim.fabric
    lids = fabric.lid[fabric.get_ca_ports()]
    egress_ports = [sim.resolve_port(port) for port in ports]
    return sum(
        sim.tables.forwarding[fabric.port_node[port]].lft[lid] == fabric.port_number[port]
        for port in egress_ports
        for lid in lids
    )


@simulated
async def test_drained_link_has_no_routes_until_undrained():
    subnet, api = await start_subnet_with_api("fattree2 6")
    checks.forbid_loops(subnet.sim)
    remote_port = int(subnet.sim.fabric.peer[subnet.sim.resolve_port("leaf2:4")])
    assert count_ca_routes(subnet, "leaf2:4", remote_port)
    assert (await api.post("/v1/drain", target="leaf2:4")).json["routes_left"] == 0
    assert not count_ca_routes(subnet, "leaf2:4", remote_port) and not subnet.check_invariants()
    assert [link["state"] for link in await api.get("/v1/links", problems=True)] == ["drained"]

    subnet.sim.cut("leaf2:4")
    await subnet.wait_until_idle(3)
    subnet.sim.connect_link("leaf2:4")
    await subnet.wait_until_idle(3)
    assert not count_ca_routes(subnet, "leaf2:4", remote_port)
    assert (await api.post("/v1/undrain", target="spine0:3")).json  # by the link's other end
    assert count_ca_routes(subnet, "leaf2:4", remote_port) and not subnet.check_invariants()
    assert (await api.post("/v1/undrain", target="leaf2:4")).status == 404


@simulated
async def test_removing_a_drained_link_or_switch_raises_no_alarm():
    subnet, api = await start_subnet_with_api("fattree2 6")
    for target in ("leaf2:4", "spine1"):
        assert (await api.post("/v1/drain", target=target)).json
    subnet.sim.cut("leaf2:4")
    subnet.sim.power_off("spine1")
    await subnet.wait_until_idle(3)
    assert (await api.get("/v1/status"))["healthy"]


@simulated
async def test_drained_spine_has_no_ca_routes():
    subnet, api = await start_subnet_with_api("fattree2 6")
    uplinks = [f"leaf{number}:5" for number in range(6)]
    assert (await api.post("/v1/drain", target="spine1")).json["routes_left"] == 0
    assert not count_ca_routes(subnet, *uplinks) and not subnet.check_invariants()
    assert (await api.post("/v1/undrain", target="spine1")).json
    assert count_ca_routes(subnet, *uplinks)


@simulated
async def test_drain_that_would_disconnect_a_node_is_rejected_unless_forced():
    subnet, api = await start_subnet_with_api()
    assert (await api.post("/v1/drain", target="leaf2:3")).json
    set_count = subnet.count_sets()
    for target in ("leaf2:4", "leaf2", "spine1", "host4", "leaf2:1"):
        response = await api.post("/v1/drain", target=target)
        assert response.status == 409 and "host4" in response.text
    assert subnet.count_sets() == set_count
    assert (await api.post("/v1/drain", target="leaf2:4", force=True)).json
    assert sum(drain["routes_left"] for drain in (await api.get("/v1/status"))["drains"]) > 0
    assert not subnet.check_invariants()
