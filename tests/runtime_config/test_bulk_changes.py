"""Large tenants, and members withheld by a conflict."""

import asyncio

from ibweave.config.partitions import Membership
from ibweave.runtime_config.tenants import Tenant
from tests.runtime_config.support import Side, merge_sides, start_sides
from tests.support.subnet import simulated

FULL = Membership.FULL, False
ABSENT_GUIDS = range(1 << 40, (1 << 40) + 6000)


async def observe_member_counts(side, change):
    """Return the member counts of tenant 0x10 that another task sees while `change` runs, with the store's version."""
    task = asyncio.ensure_future(change)
    observations = []
    while not task.done():
        observations.append((len(side.config.tenants[0x10].members), side.config.store.get_version()))
        await asyncio.sleep(0.001)
    task.result()
    return observations


@simulated
async def test_other_tasks_run_during_a_bulk_change_and_never_see_a_part_of_it():
    first, second = await start_sides()
    await first.config.add_members(0x10, dict.fromkeys(ABSENT_GUIDS, FULL))
    await merge_sides(first, second)
    old_state = 6000, first.config.store.get_version()
    local_observations = await observe_member_counts(first, first.config.remove_members(0x10, ABSENT_GUIDS[::2]))
    delta = first.config.store.export_delta(second.config.store.get_version())
    remote_observations = await observe_member_counts(second, second.config.store.import_delta(delta))
    for observations in local_observations, remote_observations:
        assert observations.count(old_state) > 10
        assert set(observations) <= {old_state, (3000, first.config.store.get_version())}
    assert second.config.tenants[0x10].members.keys() == set(ABSENT_GUIDS[1::2])


@simulated
async def test_changes_made_during_a_bulk_import_are_kept():
    first, second = await start_sides()
    await first.config.add_members(0x10, dict.fromkeys(ABSENT_GUIDS, FULL))
    import_task = asyncio.ensure_future(second.config.store.import_delta(first.config.store.export_delta(b"")))
    while not second.config.has_tenant_entries(0x10):
        await asyncio.sleep(0.001)
    assert not second.config.tenants
    reply = await second.add_members("0x10", "host3")
    await import_task
    assert [member["name"] for member in reply["members"]] == ["host3"]
    await merge_sides(first, second)
    assert first.read_pkeys("host3") == {0x7FFF, 0x8010} and not first.config.conflicts
    assert len(Side("host0", dict(first.instance.memory)).config.tenants[0x10].members) == 6001


def test_one_new_member_rebuilds_only_the_rules_of_its_shard():
    old = Tenant(0x10, "red", dict.fromkeys(ABSENT_GUIDS, FULL))
    new = Tenant(0x10, "red", old.members | {5: FULL})
    old_ids = set(map(id, old.rules + old.isolation_rules))
    assert sum(len(rule.members) for rule in new.rules + new.isolation_rules if id(rule) not in old_ids) < 100
    for rules in new.rules, new.isolation_rules:
        assert sorted(member.guid_or_class for rule in rules for member in rule.members) == sorted(new.members)


@simulated
async def test_withheld_members_are_listed_even_if_the_tenant_is_deleted():
    first, second = await start_sides()
    await first.add_members("0x10", "host1", "host2")
    await first.add_members("0x20")
    await merge_sides(first, second)
    await first.add_members("0x10", "host2")
    await second.remove_members("0x10", "host2")
    await first.add_members("0x20", "host3")
    await second.delete_tenant("0x20")
    await merge_sides(first, second)
    ufm_listing = await first.api.get("/ufmRest/resources/pkeys/")
    for pkey, host in ("0x10", "host2"), ("0x20", "host3"):
        guid = f"{first.get_guid(host):016x}"
        assert (await first.api.get(f"/v1/partitions/{pkey}"))["withheld"] == [f"0x{guid}"]
        assert [each["guid"] for each in ufm_listing[pkey]["guids"] if each["membership"] == "withheld"] == [guid]
    assert (await first.add_members("0x10", "host2"))["withheld"] == []
