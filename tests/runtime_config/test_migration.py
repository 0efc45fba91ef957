"""documents.json, format 1, as ibweave 0.1.0 wrote it."""

import json
import logging

from ibweave.config.configuration import Configuration, LoadResult
from ibweave.daemon.dry_run import build_report_on_port
from ibweave.events import EventLog
from ibweave.runtime_config.crdt import embedded
from ibweave.runtime_config.crdt.log_file import FILE_NAME
from ibweave.runtime_config.tenants import Tenant
from tests.runtime_config.support import Side, merge_sides, start_sides
from tests.support.subnet import Subnet, simulated

FULL = ("full", False)
SWITCH_GUID = 0x0002C90200000002


def create_state(generation, members, drains=()):
    tenant = {"pkey": 16, "name": "red", "members": members, "isolate": False, "ipoib": False, "mtu": 5}
    empty = {"pkey": 32, "name": "api-0x0020", "members": {}, "isolate": True, "ipoib": True, "mtu": 4}
    documents = {"partitions": [generation, json.dumps([tenant, empty])], "drains": [generation, json.dumps(drains)]}
    return {"documents.json": json.dumps({"format": 1, "documents": documents}, indent=1)}


@simulated
async def test_everything_is_migrated_and_applies_before_the_first_write():
    members = {5: FULL, 0xFFFF_FFFF_FFFF_FFFE: ("limited", True)}
    memory = create_state(7, members, [(SWITCH_GUID, 0), (SWITCH_GUID, 3)])
    original = memory["documents.json"]
    expected = {16: Tenant(16, "red", members, False, False, 5), 32: Tenant(32, "api-0x0020")}
    side = Side("host0", memory)
    assert side.instance.sm.config.partitions.names[16] == "red" and FILE_NAME not in memory
    await side.subnet.wait_until_idle()
    assert memory["documents.json"] == original
    migrated = Side("host0", {FILE_NAME: memory[FILE_NAME]})
    assert migrated.config.tenants == expected
    assert migrated.instance.sm.drained_ports == {(SWITCH_GUID, 0), (SWITCH_GUID, 3)}


@simulated
async def test_a_member_removed_after_the_migration_stays_removed(monkeypatch):
    monkeypatch.setattr(embedded, "MAX_TOMBSTONES", 0)
    first, second = await start_sides(create_state(7, {5: FULL, 6: FULL}), create_state(7, {5: FULL, 6: FULL}))
    await first.config.remove_members(16, [5])
    await merge_sides(first, second)
    await first.config.add_drain((SWITCH_GUID, 3))  # which expires the tombstones
    for side in first, second, Side("host0", dict(first.instance.memory)):
        assert side.config.tenants[16].members.keys() == {6} and not side.config.conflicts


@simulated
async def test_the_higher_generation_wins_and_later_changes_survive():
    older, newer = create_state(9, {5: FULL, 6: FULL}, [(SWITCH_GUID, 3)]), create_state(10, {6: FULL, 7: FULL})
    first, second = await start_sides(older, newer)
    await first.config.add_members(16, {8: FULL})
    await merge_sides(first, second)
    for side in first, Side("host0", dict(older)):
        assert side.config.tenants[16].members.keys() == {6, 7, 8}
        assert not side.config.drains and not side.config.conflicts


@simulated
async def test_copies_of_one_generation_that_differ_are_a_conflict():
    first, second = await start_sides(create_state(3, {5: FULL, 6: FULL}), create_state(3, {6: FULL}))
    await merge_sides(first, second)
    assert first.config.tenants[16].members.keys() == {6}
    assert [(conflict.pkey, conflict.guid) for conflict in first.config.conflicts] == [(16, 5)]


@simulated
async def test_a_dry_run_reads_both_files_and_writes_neither(tmp_path):
    async def forecast_pkeys():
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        port, event_log = Subnet("fattree2 4").sim.attach(None), EventLog(logging.Logger("test"))
        topics = await build_report_on_port(port, LoadResult(Configuration.from_options(), ()), event_log, tmp_path)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return topics["P_Keys"]

    side, _ = await start_sides()
    await side.add_members("0x10", "host2")
    without_tenants = await forecast_pkeys()
    (tmp_path / "documents.json").write_text(create_state(1, {side.get_guid("host2"): FULL})["documents.json"])
    assert await forecast_pkeys() != without_tenants
    (tmp_path / "documents.json").unlink()
    (tmp_path / FILE_NAME).write_text(side.instance.memory[FILE_NAME])
    assert await forecast_pkeys() != without_tenants
