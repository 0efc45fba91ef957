"""LIDs, M_Keys and P_Key indexes across restarts, crashes and full disks."""

import asyncio
import errno
import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import parse_partitions
from ibweave.sm.configure.pkeys.tables import arrange_pkey_table
from ibweave.util.errors import FileError
from ibweave.wire.smp import PortState, SmpAttribute, SwitchInfo
from tests.support.subnet import Subnet, simulated

HOST3 = 0x0002C90300000009


def build_partition_config(text):
    return Configuration(partitions=parse_partitions(text, Path("partitions.conf")))


@simulated
async def test_guid2lid_is_written_in_opensm_format(tmp_path):
    subnet = await Subnet.bring_up("star 4", directory=tmp_path, lmc=1)
    lid = subnet.get_lid("host3")
    assert lid % 2 == 0
    assert f"0x{HOST3:016x} 0x{lid:04x} 0x{lid + 1:04x}\n\n" in (tmp_path / "guid2lid").read_text()


@pytest.mark.parametrize("text", ["{guid:#018x} 0x0030 0x0030\n\n", "\ufeff# pinned\r\n{guid:#X}\t48 48\r\n"])
@simulated
async def test_saved_lid_is_restored_and_current_lid_is_kept(tmp_path, text):
    (tmp_path / "guid2lid").write_text(text.format(guid=HOST3), newline="")
    subnet = Subnet("star 4")
    subnet.sim.preset_port_info("host2", lid=77)
    subnet.sim.preset_port_info("host1", lid=0x30)
    subnet.start_sm(directory=tmp_path)
    await subnet.wait_until_idle()
    assert (subnet.get_lid("host3"), subnet.get_lid("host2")) == (0x30, 77)
    assert not subnet.check_invariants()


@simulated
async def test_corrupt_guid2lid_line_is_reported_and_file_is_backed_up(tmp_path):
    (tmp_path / "guid2lid").write_text(text := f"0x12 0x00\n{HOST3:#x} 0x30 0x30\n")
    subnet = await Subnet.bring_up("star 4", directory=tmp_path)
    assert subnet.get_lid("host3") == 0x30
    assert subnet.master.find_log_lines("guid2lid:1")
    assert (tmp_path / "guid2lid.damaged").read_text() == text


@simulated
async def test_corrupt_documents_file_fails_startup(tmp_path):
    (tmp_path / "documents.json").write_text('{"format": 1, "documents": {"partitions": ')
    with pytest.raises(FileError, match=r"documents\.json"):
        Subnet("pair").start_sm(directory=tmp_path)


@simulated
async def test_documents_of_format_1_open(tmp_path):
    (tmp_path / "documents.json").write_text('{"format": 1, "documents": {"drains": [3, "[[16, 2]]"]}}')
    assert set(Subnet("pair").start_sm(directory=tmp_path).service.runtime_config.drains) == {(16, 2)}


@simulated
async def test_restart_writes_no_table_and_resets_no_link(tmp_path):
    subnet = await Subnet.bring_up("fattree3 4", directory=tmp_path)
    subnet.sim.cut("leaf1-0:3")
    await subnet.wait_until_idle(2)
    subnet.master.kill()
    tables = [subnet.count_sets(table) for table in (SmpAttribute.LINEAR_FORWARDING, SmpAttribute.PKEY_TABLE)]
    subnet.sim.hardware.on_link_change = lambda port: pytest.fail("a link changed state")
    subnet.start_sm(directory=tmp_path)
    await subnet.wait_until_idle()
    assert subnet.master.status_publisher.current.unresolved_faults == ()
    assert [subnet.count_sets(table) for table in (SmpAttribute.LINEAR_FORWARDING, SmpAttribute.PKEY_TABLE)] == tables


@simulated
async def test_lid_exhaustion_affects_only_ports_without_lid():
    subnet = Subnet("star 9")
    switch = subnet.sim.fabric.switches[0]
    SwitchInfo.linear_cap.put(subnet.sim.fabric.switch_info[switch].data, 10)
    master = subnet.start_sm()
    await subnet.wait_until_idle(100)
    (line,) = master.find_log_lines("IW212")
    assert '"host8"' in line
    assert [subnet.get_port_info(f"host{n}").state for n in (7, 8)] == [PortState.ACTIVE, PortState.INIT]
    subnet.sim.power_off("host2")
    await subnet.wait_until_idle(70)
    assert not subnet.check_invariants()


@pytest.mark.parametrize("sets_before_crash", [0, 5, 12, 25])
@simulated
async def test_crash_during_m_key_change_does_not_lock_out_sm(tmp_path, sets_before_crash):
    subnet = await Subnet.bring_up("fattree2 4", directory=tmp_path, m_key=0xAAA, m_key_protection_level=2)
    master = subnet.master
    initial_set_count = subnet.count_sets(SmpAttribute.PORT_INFO)
    master.sm.set_config(Configuration.from_options(m_key=0xBBB, m_key_protection_level=2))
    while subnet.count_sets(SmpAttribute.PORT_INFO) <= initial_set_count + min(sets_before_crash, 13):
        await asyncio.sleep(1e-5)
    master.kill()
    subnet.start_sm(directory=tmp_path, m_key=0xCCC, m_key_protection_level=2)
    await subnet.wait_until_idle()
    assert {subnet.get_port_info(port).m_key for port in subnet.sim.fabric.get_end_ports()} == {0xCCC}
    assert not subnet.check_invariants()
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("mkeys", "guid2mkey")} == {0o600}


@simulated
async def test_full_disk_leaves_files_intact_and_unsaved_m_key_unused(tmp_path, monkeypatch):
    subnet = Subnet("star 4")
    subnet.sim.power_off("host3")
    subnet.start_sm(directory=tmp_path, m_key=0xAAA)
    await subnet.wait_until_idle()
    before = {path.name: path.read_text() for path in tmp_path.iterdir()}

    def raise_enospc(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_enospc)
        subnet.master.sm.set_config(Configuration.from_options(m_key=0xBBB))
        subnet.sim.power_on("host3")
        await subnet.wait_until_idle(3)
        assert not subnet.check_invariants()
        assert subnet.get_port_info("host3").m_key == 0xAAA
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before
        assert any(os.strerror(errno.ENOSPC) in line for line in subnet.master.find_log_lines("IW406"))
    await subnet.wait_until_idle(15)
    assert subnet.get_port_info("host3").m_key == 0xBBB
    assert f"{HOST3:#018x}" in (tmp_path / "guid2lid").read_text()


@simulated
async def test_the_m_key_lease_is_renewed():
    subnet = await Subnet.bring_up(
        "star 3", m_key=0xAAA, m_key_protection_level=2, m_key_lease_period=30, sweep_interval=0
    )
    intruder = subnet.start_sm("host2", m_key=0xBAD)
    await asyncio.sleep(1)
    intruder.kill()
    await asyncio.sleep(120)
    assert {subnet.get_port_info(port).m_key_protection for port in subnet.sim.fabric.get_end_ports()} == {2}


@simulated
async def test_pkey_indexes_survive_reload_and_reboot_and_are_enforced():
    subnet = await Subnet.bring_up(
        "star 4", build_partition_config(f"Default=0x7fff: ALL; a=1: {HOST3:#x}; b=2: {HOST3:#x}=full;")
    )
    assert subnet.sim.get_pkeys("host3") == (0x7FFF, 1, 0x8002)
    subnet.master.sm.set_config(build_partition_config(f"Default=0x7fff: ALL; b=2: {HOST3:#x}; c=3: {HOST3:#x};"))
    await subnet.master.sm.wait_until_idle()
    subnet.sim.reboot("host3", 0.1)
    await subnet.wait_until_idle(1)
    assert subnet.sim.get_pkeys("host3") == (0x7FFF, 0, 2, 3)
    switch_port = subnet.sim.fabric.peer[subnet.sim.resolve_port("host3")]
    assert set(subnet.sim.get_pkeys(switch_port)) == {0x7FFF, 0, 2, 3}
    assert (subnet.get_port_info(switch_port).enforce_inbound, subnet.get_port_info(switch_port).enforce_outbound) == (
        1,
        1,
    )


@simulated
async def test_existing_partitions_are_kept_without_partitions_file():
    subnet = await Subnet.bring_up(
        "star 4", build_partition_config(f"Default=0x7fff: ALL, SELF=full; a=1: {HOST3:#x}=full;")
    )
    subnet.master.kill()
    subnet.sim.reboot("host2")
    await asyncio.sleep(1)
    master = subnet.start_sm()
    await subnet.wait_until_idle(60)
    assert [set(subnet.sim.get_pkeys(f"host{n}")) - {0} for n in (1, 2, 3)] == [{0x7FFF}, {0x7FFF}, {0x7FFF, 0x8001}]
    assert subnet.get_port_info(subnet.sim.fabric.peer[subnet.sim.resolve_port("host3")]).enforce_inbound
    assert len(master.find_log_lines("IW220")) == 1

    master.sm.set_config(replace(build_partition_config("Default=0x7fff, ipoib: ALL=full;")))
    await master.sm.wait_until_idle()
    assert subnet.sim.get_pkeys("host3") == (0xFFFF,)
    assert not master.event_log.get_active_alarms()


KEYS = st.frozensets(
    st.builds(lambda key, raise_enospc: key | raise_enospc << 15, st.integers(1, 12), st.booleans()), max_size=8
)


@given(KEYS, KEYS, st.integers(8, 20))
def test_pkey_keeps_its_index_and_freed_index_is_reused_last(before, after, capacity):
    old = arrange_pkey_table((), before, 0x7FFF, capacity)
    new = arrange_pkey_table(old, after, 0x7FFF, capacity)
    assert set(new) - {0} == after
    assert all(new.index(key) == old.index(key) for key in before & after)
    if len(before | after) <= capacity:
        assert all(
            not new_key or new_key & 0x7FFF == old_key & 0x7FFF for old_key, new_key in zip(old, new, strict=False)
        )


@pytest.mark.parametrize("name", ["documents.json", "runtime-config.log", "guid2lid", "guid2mkey"])
@simulated
async def test_unreadable_state_file_is_not_treated_as_missing(tmp_path, name):
    (tmp_path / name).symlink_to(tmp_path / "unmounted" / name)
    with pytest.raises(FileError, match=name):
        Subnet("star 4").start_sm(directory=tmp_path)
