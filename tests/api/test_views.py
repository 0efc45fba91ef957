import asyncio
import re

from ibweave.fabric.source import load_fabric
from ibweave.wire.smp import SmpAttribute
from tests.api.support import ApiFixture, start_subnet_with_api
from tests.support.subnet import Subnet, simulated


async def start_faulty_subnet():
    subnet, api = await start_subnet_with_api()
    for port, fault in (("leaf1:3", "cut"), ("leaf2:3", "degrade"), ("leaf3:4", "errors"), ("leaf0:4", "load")):
        await api.inject_fault(port, fault)
    await subnet.wait_until_idle(6)
    return subnet, api


@simulated
async def test_status_reports_a_down_link_a_degraded_link_and_rising_errors():
    _, api = await start_faulty_subnet()
    status = await api.get("/v1/status")
    text_by_code = {alarm["code"]: alarm["text"] for alarm in status["findings"]}
    assert not status["healthy"] and status["finding_counts"] == {"IW201": 1, "IW601": 1, "IW602": 1}
    assert re.search(r'"leaf1" \S+ port 3', text_by_code["IW201"])
    assert re.search(r'"leaf2" \S+ port 3.* 1x', text_by_code["IW601"])
    assert re.search(r'"leaf3" \S+ port 4\b.*(?i:symbol)', text_by_code["IW602"])
    links = await api.get("/v1/links", problems=True)
    assert sorted(link["state"] for link in links) == ["down", "errors", "slow"]
    (busiest,) = (await api.get("/v1/top", count=1))["links"]
    assert (busiest["near"]["name"], busiest["near"]["port"], busiest["load"]) == ("leaf0", 4, 80)


@simulated
async def test_clearing_every_fault_restores_health():
    subnet, api = await start_faulty_subnet()
    for port in ("leaf1:3", "leaf2:3", "leaf3:4"):
        await api.inject_fault(port, "mend")
    await subnet.wait_until_idle(700)
    assert (await api.get("/v1/status"))["healthy"]
    assert await api.get("/v1/links", problems=True) == []


@simulated
async def test_down_ca_link_is_listed_but_raises_no_alarm():
    subnet, api = await start_subnet_with_api()
    await api.inject_fault("host5", "cut")
    await subnet.wait_until_idle(2)
    status = await api.get("/v1/status")
    assert status["healthy"] and '"host5"' in status["fabric"]["host_cables_down"][0]
    response = await api.send_request("GET", "/v1/path", {"source": "host0", "destination": "host5"})
    assert response.status == 400 and "host5" in response.text


@simulated
async def test_map_keeps_its_layout_while_a_link_is_down():
    subnet, api = await start_subnet_with_api()
    before = await api.get("/v1/map")
    assert dict(zip(before["nodes"]["name"], before["nodes"]["level"], strict=True)).items() >= {
        ("host3", 0),
        ("leaf2", 1),
        ("spine1", 2),
    }
    await api.inject_fault("leaf1:3", "cut")
    await subnet.wait_until_idle(2)
    after = await api.get("/v1/map", layout=before["layout"])
    (link,) = [link for link, state in enumerate(after["state"]) if after["states"][state] == "down"]
    assert after["nodes"] is None and after["gbps"][link] == 0
    port = before["nodes"]["first_port"][before["nodes"]["name"].index("leaf1")] + 3
    assert port in (before["cables"]["near"][link], before["cables"]["far"][link])
    subnet.sim.set_node_description("host1", b"renamed")
    await subnet.wait_until_idle(2)
    assert "renamed" in (await api.get("/v1/map", layout=before["layout"]))["nodes"]["name"]


@simulated
async def test_path_lists_the_links_that_a_packet_traverses():
    subnet, api = await start_subnet_with_api("fattree3 4")
    sim = subnet.sim
    sim.cut("leaf0-1:3")
    await subnet.wait_until_idle(2)
    for destination in ("host1", "host3", "host14"):
        path = await api.get("/v1/path", source="host2", destination=f"lid {subnet.get_lid(destination)}")

        def get_transmit_counts():
            return [sim.counters.get_total(port, "unicast_transmit_packets") for port in range(sim.fabric.port_count)]

        before, receiver = get_transmit_counts(), sim.create_queue_pair(destination, lambda datagram: None)
        assert not sim.create_queue_pair("host2", lambda datagram: None).send(
            path["destination_lid"], receiver.qpn, b"x"
        )
        traversed_ports = {
            port
            for port, counts in enumerate(zip(before, get_transmit_counts(), strict=True))
            if counts[0] != counts[1]
        }
        assert {
            sim.resolve_port(f"{hop['near']['guid']}:{hop['near']['port']}") for hop in path["hops"]
        } == traversed_ports
        assert path["arrives"] and path["pkeys"] == ["0x7fff"]


@simulated
async def test_a_fabric_with_no_switch_can_be_shown():
    _, api = await start_subnet_with_api("pair")
    first, second = await api.get("/v1/nodes")
    assert len((await api.get("/v1/path", source=first["guid"], destination=second["guid"]))["hops"]) == 1
    for path in ("/v1/status", "/v1/map", "/v1/top", "/v1/groups", "/v1/partitions", "/v1/export/json"):
        assert await api.get(path)
    assert (await api.post("/v1/drain", target=first["guid"])).status == 409


@simulated
async def test_status_works_during_bring_up_and_on_a_standby():
    subnet = Subnet("fattree2 4")
    api = ApiFixture(subnet, subnet.start_sm(sm_priority=5))
    bring_up_status = await api.get("/v1/status")
    assert (
        bring_up_status["stage"]
        and not bring_up_status["healthy"]
        and (await api.send_request("GET", "/v1/map")).status == 503
    )
    await subnet.wait_until_idle()
    standby = ApiFixture(subnet, subnet.start_sm("host7"))
    await subnet.wait_until_idle(3)
    status = await standby.get("/v1/status")
    assert status["healthy"] and status["state"] == "standby"
    assert [manager["state"] for manager in status["managers"]] == ["master", "standby"]
    assert status["master"] in (await standby.post("/v1/sweep")).text
    assert 'ibweave_state{state="standby"} 1' in await standby.get_text("/metrics")

    assert (await api.post("/v1/handover", to="host3")).status == 400
    assert (await api.post("/v1/handover", to="host7")).json
    await subnet.wait_until_idle(3)
    assert subnet.master is standby.instance


@simulated
async def test_sweep_rewrites_corrupted_lft():
    subnet, api = await start_subnet_with_api()
    subnet.sim.corrupt_lft_entry("leaf0", subnet.get_lid("host7"), 1)
    assert (await api.post("/v1/sweep")).json
    assert not subnet.check_invariants() and subnet.count_sets(SmpAttribute.LINEAR_FORWARDING)


@simulated
async def test_a_long_poll_ends_with_the_next_event():
    _, api = await start_subnet_with_api()
    last = (await api.get("/v1/events"))["last"]
    assert await api.get("/v1/events", after=last) == {"events": [], "last": last, "missed": 0}
    poll_task = asyncio.create_task(api.get("/v1/events", after=last, wait=30))
    await asyncio.sleep(1)
    assert not poll_task.done()
    await api.inject_fault("leaf1:3", "cut")
    assert (await poll_task)["events"][0]["serial"] == last + 1
    assert (await api.get("/v1/events", after=10**6))["events"][0]["serial"] == 1  # as after an SM restart
    for number in range(1500):
        api.instance.event_log.log_info(str(number))
    assert (await api.get("/v1/events", after=last))["missed"] >= 500


@simulated
async def test_node_description_cannot_shadow_a_guid():
    subnet, api = await start_subnet_with_api()
    (leaf,) = await api.get("/v1/nodes", node="leaf1")
    subnet.sim.set_node_description("host1", leaf["guid"].encode())
    subnet.sim.set_node_description("host2", f"{leaf['guid']}:3".encode())
    await subnet.wait_until_idle(2)
    assert (
        await api.get("/v1/nodes", node=leaf["guid"]) == await api.get("/v1/nodes", node=f"{leaf['guid']}:3") == [leaf]
    )


@simulated
async def test_hosts_on_spines_do_not_make_them_leaves():
    _, api = await start_subnet_with_api(load_fabric("fattree3 12 spine_hosts=1"))
    levels = [node["level"] for node in await api.get("/v1/nodes", kind="switch")]
    assert [levels.count(level) for level in (1, 2, 3)] == [72, 72, 36]


@simulated
async def test_openapi_document_describes_each_endpoint_and_its_references_resolve():
    _, api = await start_subnet_with_api("pair")
    document = await api.get("/openapi.json")
    assert set(re.findall(r"#/components/schemas/(\w+)", str(document))) <= document["components"]["schemas"].keys()
    operation = document["paths"]["/v1/partitions/{pkey}/add"]["post"]
    assert [parameter["in"] for parameter in operation["parameters"]] == ["path"] and {} not in operation["security"]
    assert "members" in operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert all(method["summary"] for methods in document["paths"].values() for method in methods.values())
