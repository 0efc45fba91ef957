"""Known links and alarms, across restarts, takeovers, recabling and time."""

import asyncio
import re

import pytest

from tests.api.support import ApiFixture, start_subnet_with_api
from tests.support.subnet import Subnet, simulated


async def get_faults(api):
    """Return the faults that `status`, `links` and the map show, in a form that is comparable between SMs."""
    status, fabric_map = await api.get("/v1/status"), await api.get("/v1/map")
    links = await api.get("/v1/links", problems="true")
    nodes = zip(fabric_map["nodes"]["name"], fabric_map["present"], strict=True)
    fabric_alarms = [alarm for alarm in status["findings"] if not alarm["code"].startswith("IW4")]
    return {
        "alarms": sorted((alarm["code"], alarm["time"]) for alarm in fabric_alarms),
        "links": {frozenset(get_end_names(link)): link["state"] for link in links},
        "absent_nodes": sorted(name for name, is_present in nodes if not is_present),
        "down_count": fabric_map["state"].count(fabric_map["states"].index("down")),
    }


def get_end_names(link):
    return [f"{end['name']}:{end['port']}" for end in (link["near"], link["far"])]


async def get_alarm_counts(api):
    return (await api.get("/v1/status"))["finding_counts"]


async def restart_master(subnet, while_stopped=lambda: None):
    await subnet.wait_until_idle(2)
    previous = subnet.master
    previous.kill()
    while_stopped()
    await asyncio.sleep(5)
    subnet.start_sm(memory=previous.memory)
    await subnet.wait_until_idle(5)
    return ApiFixture(subnet, subnet.master)


async def inject_faults(subnet):
    sim = subnet.sim
    sim.degrade_link("leaf1:4")
    sim.counters.set_rates(sim.resolve_port("leaf2:4"), symbol_errors=5)
    for inject, target in ((sim.cut, "leaf1:3"), (sim.power_off, "leaf3"), (sim.cut, "host5"), (sim.silence, "host4")):
        await subnet.wait_until_idle(20)
        inject(target)
    sim.reboot("host4")
    sim.silence("host4")
    await subnet.wait_until_idle(30)


@simulated
async def test_a_restart_keeps_down_links_and_alarm_start_times():
    subnet, api = await start_subnet_with_api()
    await inject_faults(subnet)
    before = await get_faults(api)
    assert [code for code, _ in before["alarms"]] == ["IW201", "IW202", "IW224", "IW601", "IW602"]
    for _ in range(2):
        api = await restart_master(subnet)
        assert await get_faults(api) == before
    await subnet.wait_until_idle(600)
    assert await get_faults(api) == before
    assert not subnet.master.find_log_lines("Cleared")


@simulated
async def test_a_takeover_keeps_down_links_and_alarm_start_times():
    subnet, api = await start_subnet_with_api(sm_priority=10)
    standby = subnet.start_sm("host2", sm_priority=5)
    await inject_faults(subnet)
    before = await get_faults(api)
    subnet.master.kill()
    await subnet.wait_until_idle(15)
    assert await get_faults(ApiFixture(subnet, standby)) == before

    successor = subnet.start_sm("host1", sm_priority=12)  # with an empty state directory
    await subnet.wait_until_idle(30)
    assert subnet.master is successor
    assert await get_faults(ApiFixture(subnet, successor)) == before
    assert not (standby.find_log_lines("Cleared IW2") or standby.find_log_lines("Cleared IW6"))


@simulated
async def test_changes_while_no_sm_runs_are_reported_and_cleared():
    subnet, api = await start_subnet_with_api()
    sim = subnet.sim
    sim.cut("leaf1:3")
    sim.counters.set_rates(sim.resolve_port("leaf2:4"), symbol_errors=5)
    await subnet.wait_until_idle(30)

    def change_fabric():
        sim.connect_link("leaf1:3")
        sim.counters.set_rates(sim.resolve_port("leaf2:4"), symbol_errors=0)
        sim.cut("leaf3:4")

    api = await restart_master(subnet, change_fabric)
    assert len(subnet.master.find_log_lines("Cleared IW201")) == 1
    await subnet.wait_until_idle(300)
    assert await get_alarm_counts(api) == {"IW201": 1}
    (ends,) = (await get_faults(api))["links"]
    assert "leaf3:4" in ends


@simulated
async def test_a_down_link_is_still_an_alarm_after_a_day():
    subnet, api = await start_subnet_with_api(sweep_interval=0, perfmgr=False)
    subnet.sim.cut("leaf1:3")
    await subnet.wait_until_idle()
    loop = asyncio.get_running_loop()
    while loop._events:  # a pending simulator event would set the clock back
        await asyncio.sleep(0.01)
    loop.now += 25 * 3600
    await subnet.wait_until_idle(30)
    assert await get_alarm_counts(api) == {"IW201": 1}


@simulated
async def test_a_down_link_keeps_its_start_time_while_its_switch_reboots():
    subnet, api = await start_subnet_with_api()
    subnet.sim.cut("leaf1:3")
    await subnet.wait_until_idle(5)
    before = await get_faults(api)
    subnet.sim.power_off("leaf1")
    await subnet.wait_until_idle(5)
    assert await get_alarm_counts(api) == {"IW224": 1}
    subnet.sim.power_on("leaf1")
    subnet.sim.cut("leaf1:3")
    await subnet.wait_until_idle(5)
    assert await get_faults(api) == before


@pytest.mark.parametrize("leaf_port", ["leaf1:3", "leaf1:1"])
@simulated
async def test_a_recabled_link_is_not_reported_as_down(leaf_port):
    subnet = Subnet("fattree2 4")
    sim = subnet.sim
    sim.cut("leaf1:1")
    sim.cut("spine0:4")
    subnet.start_sm()
    await subnet.wait_until_idle(2)

    def move_cable():
        sim.cut("leaf1:3")
        sim.connect_link(leaf_port, "spine0:4")

    api = await restart_master(subnet, move_cable)
    assert await get_faults(api) == {"alarms": [], "links": {}, "absent_nodes": [], "down_count": 0}


@simulated
async def test_a_lost_leaf_is_one_error_that_counts_its_hosts():
    subnet, api = await start_subnet_with_api()
    subnet.sim.power_off("leaf3")
    await subnet.wait_until_idle()
    (alarm,) = (await api.get("/v1/status"))["findings"]
    assert (alarm["code"], alarm["severity"]) == ("IW224", "error")
    assert '"leaf3"' in alarm["text"] and re.search(r"\b2 .*host6, host7", alarm["text"])


@simulated
async def test_unresponsive_spine_is_one_alarm_that_names_it():
    subnet, api = await start_subnet_with_api("fattree2 8")
    subnet.sim.silence("spine1")
    await subnet.wait_until_idle(60)
    before = await get_faults(api)
    for _ in range(2):
        (alarm,) = (await api.get("/v1/status"))["findings"]
        assert alarm["code"] == "IW202" and '"spine1"' in alarm["text"]
        assert await get_faults(api) == before
        api = await restart_master(subnet)


@simulated
async def test_counter_alarms_persist_across_flaps_and_the_flap_alarm_across_a_restart():
    subnet, api = await start_subnet_with_api()
    sim = subnet.sim
    sim.degrade_link("leaf2:4")
    sim.counters.set_rates(sim.resolve_port("leaf2:4"), symbol_errors=5, transmit_discards=500)
    await subnet.wait_until_idle(40)
    counter_alarms = (await get_faults(api))["alarms"]
    assert [code for code, _ in counter_alarms] == ["IW601", "IW602", "IW603"]
    for _ in range(5):
        sim.cut("leaf2:4")
        await subnet.wait_until_idle(1)
        sim.connect_link("leaf2:4")
        await subnet.wait_until_idle(1)
    alarms = (await get_faults(api))["alarms"]
    assert set(counter_alarms) < set(alarms) and alarms[0][0] == "IW209"
    api = await restart_master(subnet)
    assert set(alarms) <= set((await get_faults(api))["alarms"])
    await subnet.wait_until_idle(130)
    assert "IW209" not in await get_alarm_counts(api)


@simulated
async def test_forget_persists_across_restarts_until_the_link_is_rediscovered():
    subnet, api = await start_subnet_with_api()
    subnet.sim.cut("leaf1:3")
    subnet.sim.power_off("leaf3")
    api = await restart_master(subnet)
    assert (await api.post("/v1/forget", target="leaf1:4")).status == 409
    assert (await api.post("/v1/forget", target="leaf1:3")).json
    assert await get_alarm_counts(api) == {"IW224": 1}
    assert (await api.post("/v1/forget", target="leaf3")).json
    for _ in range(2):
        assert (await api.get("/v1/status"))["healthy"]
        assert not await api.get("/v1/links", problems="true")
        assert {"leaf3", "host6"}.isdisjoint(node["name"] for node in await api.get("/v1/nodes"))
        api = await restart_master(subnet)
    subnet.sim.connect_link("leaf1:3")
    await subnet.wait_until_idle(2)
    subnet.sim.cut("leaf1:3")
    await subnet.wait_until_idle()
    assert await get_alarm_counts(api) == {"IW201": 1}


@simulated
async def test_a_restored_absent_switch_joins_the_subnet_when_it_returns():
    subnet, api = await start_subnet_with_api()
    api = await restart_master(subnet, lambda: subnet.sim.power_off("leaf3"))
    subnet.sim.power_on("leaf3")
    await subnet.wait_until_idle(5)
    assert not subnet.check_invariants() and (await api.get("/v1/status"))["healthy"]
