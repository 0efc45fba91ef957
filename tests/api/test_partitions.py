import asyncio
import base64
from dataclasses import replace

import pytest

from ibweave.api.server.authorization import ListenerKind
from ibweave.config.configuration import Configuration
from ibweave.config.partitions import parse_partitions
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import SmpAttribute
from tests.api.support import TOKEN, ApiFixture, start_subnet_with_api
from tests.support.subnet import Subnet, simulated

OPEN_DEFAULT_PARTITION = "Default=0x7fff, ipoib: ALL=full;"


def create_config(text, **options):
    return replace(Configuration.from_options(**options), partitions=parse_partitions(text, "partitions.conf"))


def read_pkeys(subnet, port):
    return set(subnet.sim.get_pkeys(port)) - {0}


def get_port_guid(subnet, port):
    return int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(port)])


def can_communicate(subnet, source, destination):
    """Return whether a packet is delivered with any pair of the two ports' PKeys."""
    sim = subnet.sim
    return any(
        not sim.create_queue_pair(source, print, pkey_index=source_index).send(
            subnet.get_lid(destination),
            sim.create_queue_pair(destination, lambda _: None, pkey_index=destination_index).qpn,
            b"x",
        )
        for source_index, _ in filter(lambda entry: entry[1], enumerate(sim.get_pkeys(source)))
        for destination_index, _ in filter(lambda entry: entry[1], enumerate(sim.get_pkeys(destination)))
    )


async def add_members(api, pkey, *members, **settings):
    return await api.post(f"/v1/partitions/{pkey}/add", members=members, **settings)


@simulated
async def test_tenants_are_isolated_in_hardware_when_the_request_returns():
    subnet, api = await start_subnet_with_api()
    red, blue = await asyncio.gather(add_members(api, "0x10", "host2", "host3"), add_members(api, "0x8020", "host4"))
    assert read_pkeys(subnet, "host2") == read_pkeys(subnet, "leaf1:1") == {0x7FFF, 0x8010}
    assert can_communicate(subnet, "host2", "host3") and not can_communicate(subnet, "host2", "host4")
    assert all(member["in_hardware"] for member in red.json["members"] + blue.json["members"])
    assert can_communicate(subnet, "host7", "host2")
    assert (await api.get("/v1/partitions/0x10"))["warnings"][0].startswith("4 ")
    assert (await api.get("/v1/path", source="host2", destination="host4"))["pkeys"] == []
    assert {group["pkey"] for group in await api.get("/v1/groups")} == {"0x7fff", "0x0010", "0x0020"}

    assert (await api.post("/v1/partitions/0x10/remove", members=["host3"])).json["full"] == 1
    assert read_pkeys(subnet, "host3") == {0xFFFF}
    for pkey in ("0x10", "0x20"):
        assert (await api.send_request("DELETE", f"/v1/partitions/{pkey}")).json
    assert read_pkeys(subnet, "host2") == read_pkeys(subnet, "host4") == {0xFFFF} and not subnet.check_invariants()


@simulated
async def test_index_0_goes_to_the_requesting_tenant_and_then_back_to_the_default():
    subnet, api = await start_subnet_with_api()
    await add_members(api, "0x10", "host2")
    await add_members(api, "0x20", "host2", index0=True)
    assert subnet.sim.get_pkeys("host2")[:2] == (0x8020, 0x8010)
    await api.post("/v1/partitions/0x20/remove", members=["host2"])
    assert subnet.sim.get_pkeys("host2") == (0x7FFF, 0x8010)


@simulated
async def test_explicit_default_members_and_unisolated_tenants_keep_full_default_membership():
    subnet = Subnet("fattree2 4")
    api = ApiFixture(
        subnet,
        subnet.start_sm(
            config=create_config(f"Default=0x7fff: ALL=limited, {get_port_guid(subnet, 'host7'):#x}=full;")
        ),
    )
    await subnet.wait_until_idle()
    assert "1 member" in (await add_members(api, "0x10", "host2", "host7")).json["warnings"][0]
    assert read_pkeys(subnet, "host7") == {0xFFFF, 0x8010}
    api.instance.service.set_config(create_config(OPEN_DEFAULT_PARTITION))
    assert (await add_members(api, "0x20", "host4", isolate=False, membership="limited")).json
    assert read_pkeys(subnet, "host4") == {0xFFFF, 0x0020}


@pytest.mark.parametrize("file", [None, OPEN_DEFAULT_PARTITION])
@pytest.mark.parametrize("successor", ["restart", "standby"])
@simulated
async def test_pkey_tables_are_unchanged_across_a_restart_or_a_failover(file, successor, tmp_path):
    subnet = Subnet("fattree2 4")
    config = create_config(file) if file else Configuration.from_options()
    first = subnet.start_sm(config=config, directory=tmp_path)
    await subnet.wait_until_idle()
    if successor == "standby":
        subnet.start_sm("host7", config)
        await subnet.wait_until_idle(3)
    api = ApiFixture(subnet, first)
    assert (await api.post("/v1/drain", target="leaf2:3")).json
    assert (await add_members(api, "0x10", "host2", "host3")).json
    first.kill()  # immediately: the response guarantees that the standby has the change
    set_count = subnet.count_sets(SmpAttribute.PKEY_TABLE)
    tables = [subnet.sim.get_pkeys(f"host{number}") for number in range(1, 7)]
    if successor == "restart":
        subnet.start_sm(config=config, directory=tmp_path)
    while not any(
        instance.is_master and instance.status_publisher.current.unresolved_faults == ()
        for instance in subnet.instances[1:]
    ):
        await asyncio.sleep(0.0001 if subnet.instances[1].is_master else 0.01)
        assert [subnet.sim.get_pkeys(f"host{number}") for number in range(1, 7)] == tables
        assert read_pkeys(subnet, "leaf1:1") == {0x7FFF, 0x8010}
    assert set_count and not subnet.master.find_log_lines("IW220")
    api = ApiFixture(subnet, subnet.master)
    assert (await api.get("/v1/partitions/0x10"))["full"] == 2
    assert [drain["routes_left"] for drain in (await api.get("/v1/status"))["drains"]] == [0]


@simulated
async def test_file_partition_with_a_tenants_pkey_applies_once_the_tenant_is_deleted():
    subnet, api = await start_subnet_with_api(config=create_config(OPEN_DEFAULT_PARTITION))
    await add_members(api, "0x10", "host2")
    api.instance.service.set_config(
        create_config(f"{OPEN_DEFAULT_PARTITION} all=0x10: ALL_CAS=full; other=0x11: ALL_CAS=full;")
    )
    await subnet.wait_until_idle()
    assert read_pkeys(subnet, "host2") == {0x7FFF, 0x8010, 0x8011} and read_pkeys(subnet, "host5") == {0xFFFF, 0x8011}
    assert (await api.get("/v1/status"))["finding_counts"] == {"IW703": 1}
    assert (await api.send_request("DELETE", "/v1/partitions/0x10")).json
    assert 0x8010 in read_pkeys(subnet, "host5") and (await api.get("/v1/status"))["healthy"]
    for pkey in ("0x10", "0x7fff", "0xffff"):
        assert (await add_members(api, pkey, "host2")).status == 409


@simulated
async def test_change_that_cannot_be_saved_is_not_applied(tmp_path):
    subnet = Subnet("fattree2 4")
    api = ApiFixture(subnet, subnet.start_sm(directory=tmp_path))
    await subnet.wait_until_idle()
    (tmp_path / "runtime-config.log").mkdir()
    assert (await add_members(api, "0x10", "host2")).status == 507
    await subnet.wait_until_idle()
    assert read_pkeys(subnet, "host2") == {0xFFFF}


@simulated
async def test_change_that_the_device_ignores_returns_502():
    subnet, api = await start_subnet_with_api()
    subnet.sim.ignore_sets("host2")
    response = await add_members(api, "0x10", "host2")
    assert response.status == 502 and '"host2"' in response.text.replace("\\", "")


@simulated
async def test_changes_are_rejected_while_the_fabric_has_unknown_partitions():
    subnet, api = await start_subnet_with_api()
    await add_members(api, "0x10", "host2")
    api.instance.kill()
    unreplicated_api = ApiFixture(subnet, subnet.start_sm("host7"))
    await subnet.wait_until_idle(1)
    assert (await add_members(unreplicated_api, "0x20", "host3")).status == 409 and read_pkeys(subnet, "host2") == {
        0x7FFF,
        0x8010,
    }


@simulated
async def test_unreadable_saved_partitions_abort_startup():
    with pytest.raises(OperatorError, match=r"partitions.*documents\.json"):
        Subnet("pair").start_sm(memory={"documents.json": '{"format": 1, "documents": {"partitions": [1, "[1]"]}}'})


@simulated
async def test_ufm_calls_of_ib_kubernetes():
    subnet, api = await start_subnet_with_api(listener_kind=ListenerKind.NETWORK)
    headers = {"authorization": f"Basic {base64.b64encode(f'admin:{TOKEN}'.encode()).decode()}"}
    present_guid, absent_guid = f"{get_port_guid(subnet, 'host2'):016x}", "020000000000003e"

    async def get_pkey_by_guid():
        partitions = (
            await api.send_request("GET", "/ufmRest/resources/pkeys/", {"guids_data": "true"}, headers=headers)
        ).json
        return {member["guid"]: pkey for pkey, partition in partitions.items() for member in partition["guids"]}

    assert (await api.send_request("GET", "/ufmRest/app/ufm_version", headers=headers)).json
    addition = {
        "pkey": "0x0005",
        "index0": True,
        "ip_over_ib": True,
        "membership": "full",
        "guids": [present_guid, absent_guid],
    }
    for _ in range(2):  # ib-kubernetes retries
        assert (await api.send_request("POST", "/ufmRest/resources/pkeys", body=addition, headers=headers)).json
    assert 0x8005 in read_pkeys(subnet, "host2") and await get_pkey_by_guid() == {
        present_guid: "0x5",
        absent_guid: "0x5",
    }
    for pkey in ("0x0005", "0x0005", "0x0006"):
        removal = {"pkey": pkey, "guids": [present_guid]}
        assert (
            await api.send_request("POST", "/ufmRest/actions/remove_guids_from_pkey", body=removal, headers=headers)
        ).json
    assert read_pkeys(subnet, "host2") == {0xFFFF} and await get_pkey_by_guid() == {absent_guid: "0x5"}
