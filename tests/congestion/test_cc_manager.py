import asyncio

import pytest

from ibweave.config.configuration import Configuration
from ibweave.config.loader import load_configuration
from ibweave.fabric.model import NONE
from tests.opensm_compat.site_config import CONGESTION
from tests.support.subnet import Subnet, simulated

EXPECTED_SWITCH_SETTINGS = {(0x14, 0): f"0000001f{0x1E:064x}{0x100:064x}900830008005000a"}
EXPECTED_CA_SETTINGS = {
    (0x16, 0): "00010003" + "00" * 8 + "0096020304",
    (0x17, 0): "00410000" + "".join(f"40{step:02x}" for step in range(64)),
    (0x17, 1): "0041000040404041",
}


@pytest.fixture
def load_config(tmp_path):
    def load(extra_lines=""):
        (tmp_path / "opensm.conf").write_text(CONGESTION + extra_lines)
        return load_configuration(tmp_path / "opensm.conf", {}).config

    return load


def get_cc_settings(subnet, port):
    settings = subnet.sim.tables.congestion.get(subnet.sim.resolve_port(port), {})
    return {key: data.rstrip(b"\0").hex() for key, data in settings.items()}


def is_fully_programmed(subnet):
    fabric = subnet.sim.fabric
    return all(
        get_cc_settings(subnet, port)
        == (EXPECTED_SWITCH_SETTINGS if fabric.is_switch_port(port) else EXPECTED_CA_SETTINGS)
        for port in fabric.get_end_ports()
    )


@simulated
async def test_every_device_is_programmed_at_startup_and_after_reboot(load_config):
    subnet = await Subnet.bring_up("fattree2 4", load_config())
    await subnet.wait_until_idle()
    assert is_fully_programmed(subnet)
    subnet.sim.reboot("spine1")
    subnet.sim.reboot("host5")
    assert not get_cc_settings(subnet, "spine1:0")
    await subnet.wait_until_idle(3)
    assert is_fully_programmed(subnet)
    assert not subnet.master.find_log_lines("IW231")


@simulated
async def test_reload_enables_cc_and_then_sends_only_changes(load_config):
    subnet = await Subnet.bring_up("fattree2 4", Configuration.from_options())
    assert not subnet.sim.tables.congestion
    subnet.master.service.set_config(load_config())
    await subnet.wait_until_idle()
    assert is_fully_programmed(subnet)

    subnet.sim.tables.congestion.clear()
    subnet.master.service.set_config(load_config("cc_ca_cong_setting_ccti_min 0 1"))
    await subnet.wait_until_idle()
    assert list(get_cc_settings(subnet, "host3")) == [(0x16, 0)]
    assert not get_cc_settings(subnet, "leaf0:0")


@simulated
async def test_rejected_table_block_is_reported_once(load_config, monkeypatch):
    monkeypatch.setattr("ibweave.sim.agents.cca.TABLE_BLOCKS", 1)
    subnet = await Subnet.bring_up("star 2", load_config())
    await subnet.wait_until_idle(400)
    assert [line.count("status 0x1c") for line in subnet.master.find_log_lines("IW231")] == [1, 1]


@simulated
async def test_unresponsive_devices_delay_no_repair_and_are_retried(load_config):
    subnet = Subnet("fattree2 4")
    subnet.sim.drop_attribute("host5", NONE)  # NONE selects the management classes on QP1
    master = subnet.start_sm(config=load_config("transaction_timeout 5000\nperfmgr FALSE"))
    await subnet.wait_until_idle(1)
    subnet.sim.cut("leaf3:3")
    await asyncio.sleep(0.1)
    assert master.status_publisher.current.repair_count == 1

    await subnet.wait_until_idle(100)
    (line,) = master.find_log_lines("IW231")
    assert '"host5"' in line
    subnet.sim.clear_faults("host5")
    await subnet.wait_until_idle(200)
    assert is_fully_programmed(subnet)
    assert master.find_log_lines("Cleared IW231")
