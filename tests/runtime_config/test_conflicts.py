"""Changes on both sides of a split, verified against the PKey tables. The default partition is open."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config.partitions import Membership
from ibweave.runtime_config import config
from ibweave.runtime_config.errors import PartitionNotFoundError
from ibweave.sim.clock import run_virtual
from tests.api.support import ApiFixture, start_subnet_with_api
from tests.runtime_config.support import Side, merge_sides, start_sides
from tests.support.subnet import Subnet, simulated

OPEN, ISOLATED = {0xFFFF}, {0x7FFF}


async def start_with_tenants():
    first, second = await start_sides()
    await first.add_members("0x10", "host1", "host2")
    await first.add_members("0x20")
    await merge_sides(first, second)
    return first, second


@simulated
async def test_independent_changes_all_survive():
    first, second = await start_with_tenants()
    await first.add_members("0x10", "host3", name="red")
    await first.remove_members("0x10", "host1")
    await second.add_members("0x10", "host3", "host4", mtu=1024)
    await second.add_members("0x30", "host2")
    await merge_sides(first, second)
    expected = [OPEN, {0x7FFF, 0x8010, 0x8030}, {0x7FFF, 0x8010}, {0x7FFF, 0x8010}]
    assert [first.read_pkeys(f"host{number}") for number in range(1, 5)] == expected
    assert (first.config.tenants[0x10].name, first.config.tenants[0x10].mtu) == ("red", 3)
    assert not first.has_conflict_alarm()


@simulated
async def test_limited_wins_over_full_and_removed_wins_over_both():
    first, second = await start_with_tenants()
    await first.add_members("0x10", "host2", "host3", membership="limited")
    await second.add_members("0x10", "host3")
    await second.remove_members("0x10", "host2")
    await merge_sides(first, second)
    assert first.read_pkeys("host2") == ISOLATED and first.read_pkeys("host3") == {0x7FFF, 0x0010}
    restarted = Side("host0", dict(first.instance.memory))
    assert restarted.has_conflict_alarm() and len(restarted.config.conflicts) == 2
    await first.remove_members("0x10", "host2")
    await first.add_members("0x10", "host3")
    await merge_sides(first, second)
    assert second.read_pkeys("host2") == OPEN and second.read_pkeys("host3") == {0x7FFF, 0x8010}
    assert not second.has_conflict_alarm()


@simulated
async def test_isolation_and_a_drain_win():
    first, second = await start_with_tenants()
    await first.add_members("0x10", isolate=False)
    await second.add_members("0x10", isolate=True)
    for side, path in (first, "/v1/drain"), (first, "/v1/undrain"), (second, "/v1/drain"):
        assert (await side.api.post(path, target="leaf1:3")).json
    await merge_sides(first, second)
    assert first.read_pkeys("host1") == {0x7FFF, 0x8010} and len(first.config.conflicts) == 2
    assert [drain["routes_left"] for drain in (await first.api.get("/v1/status"))["drains"]] == [0]
    await first.add_members("0x10", isolate=False)
    assert (await first.api.post("/v1/undrain", target="leaf1:3")).json
    assert first.read_pkeys("host1") == {0xFFFF, 0x8010} and not first.has_conflict_alarm()


@simulated
async def test_a_deletion_wins_over_an_addition():
    first, second = await start_with_tenants()
    await first.delete_tenant("0x10")
    await second.add_members("0x10", "host3", "host4")
    await merge_sides(first, second)
    assert second.read_pkeys("host1") == OPEN and second.read_pkeys("host3") == ISOLATED
    await second.remove_members("0x10", "host4")
    assert second.read_pkeys("host4") == OPEN and second.has_conflict_alarm()
    await second.delete_tenant("0x10")
    assert second.read_pkeys("host3") == OPEN and not second.has_conflict_alarm()


@simulated
async def test_a_port_does_not_bridge_tenants_that_it_joined_on_different_sides():
    first, second = await start_with_tenants()
    await first.add_members("0x10", "host3", "host4")
    await second.add_members("0x20", "host3", "host4")
    await merge_sides(first, second)
    assert first.read_pkeys("host3") == ISOLATED and len(first.config.conflicts) == 4
    await first.remove_members("0x10", "host3")
    await first.add_members("0x10", "host4")
    assert first.read_pkeys("host3") == {0x7FFF, 0x8020} and first.read_pkeys("host4") == {0x7FFF, 0x8010}
    await first.add_members("0x20", "host4")
    assert first.read_pkeys("host4") == {0x7FFF, 0x8010, 0x8020} and not first.has_conflict_alarm()


@simulated
async def test_two_tenants_with_one_pkey_are_not_joined():
    first, second = await start_sides()
    await first.add_members("0x10", "host1", "host2")
    await second.add_members("0x10", "host2", "host3")
    await merge_sides(first, second)
    assert [first.read_pkeys(f"host{number}") for number in (1, 2, 3)] == [ISOLATED, {0x7FFF, 0x8010}, ISOLATED]
    await first.add_members("0x10", "host1")
    assert first.read_pkeys("host1") == first.read_pkeys("host2") == {0x7FFF, 0x8010}
    assert first.read_pkeys("host3") == ISOLATED and first.has_conflict_alarm()
    await first.remove_members("0x10", "host3")
    assert not first.has_conflict_alarm()


OPERATIONS = st.sampled_from(["full", "full", "limited", "remove", "delete", "merge"])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), OPERATIONS, st.integers(1, 2), st.integers(1, 2)), max_size=25))
def test_a_merge_grants_only_what_a_side_had_and_a_restart_reads_the_same(steps):
    def list_grants(side, guid):
        tenants = side.config.tenants
        return {(pkey, tenant.members[guid]) for pkey, tenant in tenants.items() if guid in tenant.members}

    async def run_steps():
        sides = await start_sides()
        for index, operation, pkey, guid in [*steps, (0, "merge", 1, 1)]:
            side = sides[index]
            if operation == "merge":
                before = list_grants(sides[0], guid) | list_grants(sides[1], guid)
                await merge_sides(*sides)
                assert list_grants(side, guid) <= before
            elif operation in ("delete", "remove") and not side.config.has_tenant_entries(pkey):
                with pytest.raises(PartitionNotFoundError):
                    await side.config.remove_members(pkey, [guid])
            elif operation == "delete":
                await side.config.delete_tenant(pkey)
                assert not side.config.has_tenant_entries(pkey)
            elif operation == "remove":
                await side.config.remove_members(pkey, [guid])
                assert pkey not in dict(list_grants(side, guid))
            else:
                await side.config.add_members(pkey, {guid: (Membership(operation), False)})
                assert (pkey, (operation, False)) in list_grants(side, guid)
        restarted = Side("host0", dict(sides[0].instance.memory)).config
        assert restarted.tenants == sides[0].config.tenants
        assert set(restarted.conflicts) == set(sides[0].config.conflicts)

    run_virtual(run_steps())


@simulated
async def test_an_entry_of_a_newer_version_is_kept_and_a_malformed_one_is_reported():
    _, api = await start_subnet_with_api()
    store = api.instance.service.runtime_config.store
    await store.commit({"future/1": "x", "member/10/5": "nonsense"})
    assert (await api.get("/v1/status"))["finding_counts"] == {"IW704": 1}
    await store.commit({"member/10/5": None})
    assert (await api.get("/v1/status"))["healthy"] and store.entries["future/1"] == ("x",)


@simulated
async def test_only_growth_past_the_limit_is_rejected(monkeypatch):
    first, _ = await start_with_tenants()
    monkeypatch.setattr(config, "MAX_MEMBERSHIPS", 1)
    assert (await first.api.post("/v1/partitions/0x10/add", members=["host3"])).status == 409
    await first.add_members("0x10", "host1", membership="limited")
    await first.remove_members("0x10", "host2")


@simulated
async def test_the_reply_and_the_status_count_the_copies():
    subnet = Subnet("fattree2 4")
    master, standby = subnet.start_sm("host0", sm_priority=10), subnet.start_sm("host7", sm_priority=5)
    await subnet.wait_until_idle(10)
    api = ApiFixture(subnet, master)
    reply = (await api.post("/v1/partitions/0x10/add", members=["host2"])).json
    assert reply["copies"] == {"count": 2, "unreachable": []}
    assert Side("host0", dict(standby.memory)).config.tenants.keys() == {0x10}
    expected = {"count": 1, "unreachable": [f"{standby.port.guid:#018x}"]}
    standby.kill()
    await asyncio.sleep(1)
    assert (await api.post("/v1/drain", target="leaf1:3")).json["copies"] == expected
    assert (await api.send_request("DELETE", "/v1/partitions/0x10")).json["copies"] == expected
    assert (await api.get("/v1/status"))["copies"] == expected
