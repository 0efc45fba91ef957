"""Acknowledged changes survive splits and restarts, and no PKey table Set breaks a tenant's isolation meanwhile."""

import asyncio

import pytest

from ibweave.sm.replication.protocol import LEGACY_MAGIC
from ibweave.wire.smp import SMState
from tests.api.support import ApiFixture
from tests.api.test_partitions import OPEN_DEFAULT_PARTITION, add_members, create_config, get_port_guid, read_pkeys
from tests.support.subnet import Subnet, simulated

TENANT_PKEYS = {0x7FFF, 0x8020}
UPLINKS = ("leaf0:3", "leaf0:4")
HOST4_SWITCH_PORT, HOST6_SWITCH_PORT = "leaf2:1", "leaf3:1"

with_and_without_file = pytest.mark.parametrize("file", [None, OPEN_DEFAULT_PARTITION])


class TwoSmFixture:
    """SM A (priority 10) on host0 and SM B (priority 5) on host7."""

    def __init__(self, file=None):
        self.subnet, self.file = Subnet("fattree2 4"), file
        self.state_files_by_host, self.instances = {"host0": {}, "host7": {}}, {}

    def start_sm(self, host, **options):
        options |= {"sm_priority": 10 if host == "host0" else 5, "perfmgr": False}
        config = create_config(self.file, **options) if self.file else None
        self.instances[host] = self.subnet.start_sm(host, config, self.state_files_by_host[host], **options)

    async def start_both(self):
        for host in self.state_files_by_host:
            self.start_sm(host)
            await self.subnet.wait_until_idle(2)
        return self

    def get_api(self, host):
        return ApiFixture(self.subnet, self.instances[host])

    async def get_alarm_codes(self, host):
        return set((await self.get_api(host).get("/v1/status"))["finding_counts"])

    async def split_fabric(self):
        for port in UPLINKS:
            self.subnet.sim.cut(port)
        await self.subnet.wait_until_idle(6)
        assert all(instance.is_master for instance in self.instances.values())

    def join_fabric(self):
        for port in UPLINKS:
            self.subnet.sim.connect_link(port)

    async def kill_sm(self, host):
        self.instances[host].kill()
        await self.subnet.wait_until_idle(4)

    async def assert_isolated_for(self, duration_s):
        """Check host4 and its switch port after every P_Key write, and enforcement every 10 ms."""
        subnet, observed = self.subnet, []

        def record_pkeys(*_):
            observed.extend([read_pkeys(subnet, "host4"), read_pkeys(subnet, HOST4_SWITCH_PORT)])

        record_pkeys()
        subnet.sim.pkey_change_hooks.append(record_pkeys)
        for _ in range(duration_s * 100):
            await asyncio.sleep(0.01)
            assert (
                subnet.get_port_info(HOST4_SWITCH_PORT).enforce_inbound
                and subnet.get_port_info(HOST6_SWITCH_PORT).enforce_inbound
            )
        subnet.sim.pkey_change_hooks.remove(record_pkeys)
        assert observed == [TENANT_PKEYS] * len(observed)
        subnet.raise_internal_errors()


async def create_stale_master(file=None):
    """B adds tenant 0x20 while A is down. Then B stops, and A starts alone."""
    fixture = await TwoSmFixture(file).start_both()
    await fixture.kill_sm("host0")
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    await fixture.kill_sm("host7")
    fixture.start_sm("host0")
    await fixture.assert_isolated_for(3)
    return fixture


@with_and_without_file
@simulated
async def test_a_change_made_during_a_split_survives_the_join_and_later_changes(file):
    fixture = await TwoSmFixture(file).start_both()
    await fixture.split_fabric()
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    assert "IW408" in await fixture.get_alarm_codes("host7")
    fixture.join_fabric()
    await fixture.assert_isolated_for(8)
    assert fixture.subnet.master is fixture.instances["host0"]
    assert not await fixture.get_alarm_codes("host0")
    assert (await add_members(fixture.get_api("host0"), "0x30", "host2")).json
    await fixture.kill_sm("host0")
    await fixture.assert_isolated_for(1)
    assert read_pkeys(fixture.subnet, "host2") == {0x7FFF, 0x8030}


@with_and_without_file
@simulated
async def test_changes_from_both_sides_of_a_split_survive(file):
    fixture = await TwoSmFixture(file).start_both()
    assert (await add_members(fixture.get_api("host0"), "0x40", "host3")).json
    await fixture.split_fabric()
    assert (await add_members(fixture.get_api("host0"), "0x30", "host1")).json
    assert (await fixture.get_api("host0").send_request("DELETE", "/v1/partitions/0x40")).json
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    fixture.join_fabric()
    await fixture.assert_isolated_for(8)
    assert read_pkeys(fixture.subnet, "host1") == {0x7FFF, 0x8030}
    assert read_pkeys(fixture.subnet, "host3") == {0xFFFF}
    assert not await fixture.get_alarm_codes("host0")


@with_and_without_file
@simulated
async def test_a_master_that_returns_after_its_peer_died_preserves_isolation(file):
    fixture = await TwoSmFixture(file).start_both()
    await fixture.split_fabric()
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    await fixture.kill_sm("host7")
    fixture.join_fabric()
    await fixture.assert_isolated_for(5)
    assert "IW410" in await fixture.get_alarm_codes("host0")
    fixture.start_sm("host7")
    await fixture.assert_isolated_for(5)
    assert not await fixture.get_alarm_codes("host0")


@simulated
async def test_a_standby_that_was_unplugged_during_a_change_preserves_isolation_as_master():
    fixture = await TwoSmFixture(OPEN_DEFAULT_PARTITION).start_both()
    fixture.subnet.sim.cut("host7")
    assert (await add_members(fixture.get_api("host0"), "0x20", "host4", "host5")).json
    fixture.instances["host0"].kill()
    await asyncio.sleep(3)
    fixture.subnet.sim.connect_link("host7")
    await fixture.assert_isolated_for(5)
    assert "IW410" in await fixture.get_alarm_codes("host7")


@with_and_without_file
@simulated
async def test_a_master_that_missed_a_change_retains_it_until_its_peer_starts(file):
    fixture = await create_stale_master(file)
    assert await fixture.get_alarm_codes("host0") == {"IW408", "IW409", "IW410"}
    fixture.start_sm("host7")
    await fixture.assert_isolated_for(5)
    assert not await fixture.get_alarm_codes("host0")
    assert (await fixture.get_api("host0").get("/v1/partitions/0x20"))["full"] == 2


@simulated
async def test_a_stale_master_does_not_restore_a_revoked_membership():
    fixture = await TwoSmFixture(OPEN_DEFAULT_PARTITION).start_both()
    assert (await add_members(fixture.get_api("host0"), "0x20", "host4", "host5")).json
    assert (await add_members(fixture.get_api("host0"), "0x30", "host4")).json
    await fixture.kill_sm("host0")
    assert (await fixture.get_api("host7").post("/v1/partitions/0x30/remove", members=["host4"])).json
    await fixture.kill_sm("host7")
    fixture.start_sm("host0")
    await fixture.assert_isolated_for(3)


@with_and_without_file
@simulated
async def test_a_stale_master_keeps_isolating_a_tenant_host_that_rebooted(file):
    fixture = await TwoSmFixture(file).start_both()
    await fixture.kill_sm("host0")
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    await fixture.kill_sm("host7")
    fixture.subnet.sim.power_off("host4")
    fixture.subnet.sim.power_on("host4")
    fixture.start_sm("host0")
    await fixture.subnet.wait_until_idle(3)
    assert read_pkeys(fixture.subnet, "host4") == read_pkeys(fixture.subnet, HOST4_SWITCH_PORT) == {0x7FFF}
    fixture.start_sm("host7")
    await fixture.subnet.wait_until_idle(3)
    await fixture.assert_isolated_for(1)


@simulated
async def test_changes_at_a_stale_master_take_effect_on_top_of_the_retained_pkeys():
    fixture = await create_stale_master(OPEN_DEFAULT_PARTITION)
    api = fixture.get_api("host0")
    assert (await add_members(api, "0x30", "host4")).json
    assert read_pkeys(fixture.subnet, "host4") == TENANT_PKEYS | {0x8030}
    assert (await api.post("/v1/partitions/0x30/remove", members=["host4"])).json
    assert read_pkeys(fixture.subnet, "host4") == TENANT_PKEYS


@simulated
async def test_a_pkey_that_the_switch_port_blocks_is_not_retained():
    fixture = await TwoSmFixture(OPEN_DEFAULT_PARTITION).start_both()
    assert (await add_members(fixture.get_api("host0"), "0x20", "host4", "host5")).json
    for instance in fixture.instances.values():
        instance.kill()
    sim = fixture.subnet.sim
    sim.tables.pkeys[sim.resolve_port("host6")] = bytes.fromhex("ffff8020").ljust(64, b"\0")
    fixture.start_sm("host0")
    await fixture.subnet.wait_until_idle(3)
    assert read_pkeys(fixture.subnet, "host6") == read_pkeys(fixture.subnet, HOST6_SWITCH_PORT) == {0xFFFF}


@with_and_without_file
@simulated
async def test_forgetting_the_peer_applies_the_masters_own_state_and_survives_a_restart(file):
    fixture = await create_stale_master(file)
    api = fixture.get_api("host0")
    assert (await api.post("/v1/peers/forget", guid="0x1234")).status == 400
    assert (await api.post("/v1/peers/forget", guid="host7")).status == 400
    assert (await api.post("/v1/peers/forget", guid=hex(get_port_guid(fixture.subnet, "host7")))).json
    assert read_pkeys(fixture.subnet, "host4") == {0xFFFF}
    assert not await fixture.get_alarm_codes("host0")
    await fixture.kill_sm("host0")
    fixture.start_sm("host0")
    await fixture.subnet.wait_until_idle(3)
    assert not await fixture.get_alarm_codes("host0")


@simulated
async def test_an_external_store_decides_staleness_instead_of_the_peers():
    fixture = await create_stale_master(OPEN_DEFAULT_PARTITION)
    replication = fixture.instances["host0"].sm.replication
    replication.is_confirmed_by_store = lambda: False
    assert (await fixture.get_api("host0").post("/v1/peers/forget")).json
    await fixture.assert_isolated_for(1)
    replication.is_confirmed_by_store = lambda: True
    await fixture.subnet.wait_until_idle(2)
    assert read_pkeys(fixture.subnet, "host4") == {0xFFFF}


@pytest.mark.parametrize("cause", ["sa_key", "older version"])
@simulated
async def test_the_successor_of_a_master_that_it_could_not_replicate_preserves_isolation(cause):
    fixture = TwoSmFixture(OPEN_DEFAULT_PARTITION)
    fixture.start_sm("host0", sa_key=7)
    if cause == "older version":
        fixture.instances["host0"].sm.replication.replicator.handle_get = lambda *_: LEGACY_MAGIC
    await fixture.subnet.wait_until_idle(1)
    fixture.start_sm("host7")
    await fixture.subnet.wait_until_idle(3)
    assert fixture.instances["host7"].status_publisher.current.state == SMState.STANDBY
    assert await fixture.get_alarm_codes("host7") == {"IW405"}
    assert (await add_members(fixture.get_api("host0"), "0x20", "host4", "host5")).json
    await fixture.instances["host0"].stop()
    await fixture.assert_isolated_for(3)
    assert {"IW409", "IW410"} <= await fixture.get_alarm_codes("host7")
    fixture.start_sm("host0")
    await fixture.assert_isolated_for(6)
    assert not await fixture.get_alarm_codes("host0")
