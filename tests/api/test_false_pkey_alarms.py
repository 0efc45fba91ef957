"""IW220 and IW410 are not raised, or are cleared, for P_Keys that the SMs' own state explains."""

import pytest

from ibweave.wire.smp import SmpAttribute
from tests.api.test_partitions import add_members, read_pkeys
from tests.api.test_stale_master import HOST4_SWITCH_PORT, TENANT_PKEYS, TwoSmFixture, with_and_without_file
from tests.support.subnet import simulated

CLOSED_DEFAULT_PARTITION = "Default=0x7fff, ipoib: ALL=limited, SELF=full;"


async def create_master_with_iw220(owner, successor):
    """`owner` adds a tenant and dies before `successor` first starts. Then host2 joins as a limited member."""
    fixture = TwoSmFixture()
    fixture.start_sm(owner)
    await fixture.subnet.wait_until_idle(1)
    assert (await add_members(fixture.get_api(owner), "0x20", "host4", "host5")).json
    fixture.instances[owner].kill()
    fixture.subnet.sim.cut("host2")
    fixture.start_sm(successor)
    await fixture.subnet.wait_until_idle(3)
    fixture.subnet.sim.connect_link("host2")
    await fixture.subnet.wait_until_idle(3)
    assert "IW220" in await fixture.get_alarm_codes(successor)
    assert read_pkeys(fixture.subnet, "host2") == {0x7FFF}
    return fixture


@pytest.mark.parametrize(("owner", "successor"), [("host7", "host0"), ("host0", "host7")], ids=["stays", "hands over"])
@simulated
async def test_iw220_is_cleared_when_a_peers_tenants_explain_the_pkeys(owner, successor):
    fixture = await create_master_with_iw220(owner, successor)
    fixture.start_sm(owner)
    await fixture.assert_isolated_for(5)
    assert not await fixture.get_alarm_codes("host0")
    assert read_pkeys(fixture.subnet, "host2") == {0xFFFF}


@pytest.mark.parametrize(("owner", "successor"), [("host7", "host0"), ("host0", "host7")], ids=["stays", "hands over"])
@simulated
async def test_iw220_remains_if_a_port_found_later_has_a_foreign_pkey(owner, successor):
    fixture = await create_master_with_iw220(owner, successor)
    sim = fixture.subnet.sim
    sim.tables.pkeys[sim.resolve_port("host6")] = bytes.fromhex("7fff8099").ljust(64, b"\0")
    fixture.start_sm(owner)
    await fixture.assert_isolated_for(5)
    assert "IW220" in await fixture.get_alarm_codes("host0")
    assert read_pkeys(fixture.subnet, "host6") == {0x7FFF, 0x8099}
    assert read_pkeys(fixture.subnet, "host2") == {0x7FFF}


@simulated
async def test_a_stale_master_does_not_retain_the_former_masters_full_default_pkey():
    fixture = await TwoSmFixture(CLOSED_DEFAULT_PARTITION).start_both()
    assert read_pkeys(fixture.subnet, "host0") == {0xFFFF}
    for instance in fixture.instances.values():
        instance.kill()
    fixture.start_sm("host7")
    await fixture.subnet.wait_until_idle(3)
    assert await fixture.get_alarm_codes("host7") == {"IW408", "IW409"}
    assert read_pkeys(fixture.subnet, "host0") == {0x7FFF}


@simulated
async def test_a_stale_master_raises_no_iw220_for_its_own_retained_port():
    fixture = await TwoSmFixture().start_both()
    await fixture.kill_sm("host0")
    assert (await add_members(fixture.get_api("host7"), "0x20", "host0", "host5")).json
    await fixture.kill_sm("host7")
    fixture.start_sm("host0")
    await fixture.subnet.wait_until_idle(3)
    assert await fixture.get_alarm_codes("host0") == {"IW408", "IW409", "IW410"}
    assert read_pkeys(fixture.subnet, "host0") == {0xFFFF, 0x8020}
    assert (await add_members(fixture.get_api("host0"), "0x30", "host2")).json
    assert read_pkeys(fixture.subnet, "host2") == {0x7FFF, 0x8030}


@with_and_without_file
@simulated
async def test_a_stale_master_retains_the_switch_port_table_of_a_quarantined_hca(file):
    fixture = await TwoSmFixture(file).start_both()
    assert (await add_members(fixture.get_api("host0"), "0x30", "host4", "host2")).json
    await fixture.kill_sm("host0")
    assert (await add_members(fixture.get_api("host7"), "0x20", "host4", "host5")).json
    assert (await fixture.get_api("host7").post("/v1/partitions/0x30/remove", members=["host4"])).json
    await fixture.kill_sm("host7")
    fixture.subnet.sim.drop_attribute("host4", SmpAttribute.PKEY_TABLE)
    fixture.start_sm("host0")
    await fixture.assert_isolated_for(5)
    assert (await add_members(fixture.get_api("host0"), "0x40", "host3")).json
    assert read_pkeys(fixture.subnet, HOST4_SWITCH_PORT) == TENANT_PKEYS

    assert (await fixture.get_api("host0").post("/v1/peers/forget")).json
    assert read_pkeys(fixture.subnet, HOST4_SWITCH_PORT) == {0x7FFF, 0x8030}
