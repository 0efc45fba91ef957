import logging
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from ibweave.cli.commands.run import run
from ibweave.config.configuration import Configuration, LoadResult
from ibweave.config.partitions import parse_partitions
from ibweave.daemon.dry_run import build_report_on_port
from ibweave.events import EventLog
from ibweave.sm.dry_run.runner import ReadOnlyChannel
from ibweave.sm.smp.client import build_directed_packet
from ibweave.wire.mad import Method
from ibweave.wire.smp import PortInfo, SmpAttribute
from lab.harness import IBWEAVE
from lab.process import MadCounts
from tests.opensm_compat import site_config
from tests.support.subnet import Subnet, simulated

CHANGES = ("LIDs", "Settings", "P_Keys", "Routes", "QoS")
KEYS = {"m_key": 0x5EC, "m_key_protection_level": 2}


def capture_device_state(sim):
    tables, ports = sim.tables, sim.fabric.port_info.copy()
    PortInfo.m_key_violations.set_column(ports, 0)
    forwarding = [
        (bytes(tables_of_switch.lft[:64]), tables_of_switch.mft.copy())
        for tables_of_switch in tables.forwarding.values()
    ]
    return ports.tobytes(), sim.fabric.switch_info.tobytes(), forwarding, *tables.pkeys, *tables.sl2vl_tables


async def run_and_check_dry_run(subnet, config, where=None, directory=None):
    """Return the report by topic, after checking that only Gets were sent and no device changed."""
    before = capture_device_state(subnet.sim)
    subnet.sim.census.clear()
    topics = await build_report_on_port(
        subnet.sim.attach(where), LoadResult(config, ()), EventLog(logging.Logger("", 99)), directory
    )
    assert {method for method, _ in subnet.sim.census} - {Method.TRAP} == {Method.GET}
    assert capture_device_state(subnet.sim) == before
    return {topic: "\n".join(topic_lines) for topic, topic_lines in topics.items()}


def add_tenant(config, *guids):
    text = f"Default=0x7fff, ipoib: ALL=full; tenant=0x42: {', '.join(map(hex, guids))};"
    return replace(config, partitions=parse_partitions(text, "partitions.conf"))


@pytest.mark.parametrize("shape", ["pair", "fattree2 4", "torus 3 3 1 1"])
@simulated
async def test_same_configuration_changes_nothing(shape):
    config = Configuration.from_options(qos=True, qos_sl2vl=(1, 0), lmc=1, force_link_speed_ext=30, **KEYS)
    subnet = await Subnet.bring_up(shape, config)
    topics = await run_and_check_dry_run(subnet, config)
    assert [topics[topic] for topic in (*CHANGES, "Problems")] == [""] * 6
    assert "would be master\nThe manager on this port is master" in topics["Master"]


@simulated
async def test_report_predicts_real_start(tmp_path):
    subnet = Subnet("fattree2 4")
    old = subnet.start_sm(directory=tmp_path, **KEYS)
    await subnet.wait_until_idle()
    await old.stop()
    guid = int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port("host3")])
    options = {"m_key": 0xC0FFEE, "m_key_protection_level": 2, "reassign_lids": True, "lmc": 1, "subnet_timeout": 9}
    config = add_tenant(Configuration.from_options(qos=True, qos_ca_sl2vl=(1,), **options), guid, 0x1234)
    files, lids = {path: path.read_bytes() for path in tmp_path.iterdir()}, subnet.sim.fabric.lid.copy()

    topics = await run_and_check_dry_run(subnet, config, directory=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    violation_ports = PortInfo.m_key_violations.get_column(subnet.sim.fabric.port_info).nonzero()[0]
    assert set(violation_ports) <= {subnet.sim.resolve_port("host0")}, "only the first Get may try the new key"
    assert "subnet_timeout would change on 14 ports" in topics["Settings"]
    assert "m_key would change on 14 ports" in topics["Settings"]
    assert not re.search("(?i)c0ffee|0x5ec", str(topics))
    assert re.search(r'1 port would get other P_Keys\n  "host3" .*: 0xffff -> 0xffff 0x0042', topics["P_Keys"])
    assert "SL-to-VL map would change on 8 ports" in topics["QoS"]
    assert "would change in 6 switches" in topics["Routes"]
    assert "0x0000000000001234" in topics["Problems"]

    subnet.start_sm(config=config, directory=tmp_path)
    await subnet.wait_until_idle(1)
    assert f"{(subnet.sim.fabric.lid != lids).sum()} ports would get another LID" in topics["LIDs"]
    moves = re.findall(r'"(\w+)".*: \d+ -> (\d+)', topics["LIDs"])
    assert len(moves) == 5
    assert all(subnet.get_lid(name if "host" in name else f"{name}:0") == int(lid) for name, lid in moves)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sm_priority": 6}, "would be master"),
        ({"sm_priority": 4}, 'would stand by for "host0"'),
        ({"sm_priority": 6, "sm_key": 9}, "would stand by, unless that master hands over"),
    ],
)
@simulated
async def test_report_predicts_master_and_triggers_no_election(options, expected):
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5)
    line_count = len(subnet.master.log)
    assert expected in (await run_and_check_dry_run(subnet, Configuration.from_options(**options), "host5"))["Master"]
    await subnet.wait_until_idle(5)
    assert len(subnet.master.log) == line_count


@simulated
async def test_faulty_devices_are_reported():
    subnet = Subnet("fattree2 4")
    subnet.sim.silence("spine1")
    subnet.sim.preset_m_key("host2", protection=1)
    subnet.sim.set_node_description("host6", b"Mellanox Technologies Aggregation Node")
    await subnet.wait_until_idle()
    topics = await run_and_check_dry_run(subnet, Configuration.from_options())
    assert "IW202" in topics["Problems"]
    assert re.search(r'M_Key .*"host2"', topics["Settings"])
    assert "1 aggregation node" in topics["NVIDIA"]


def test_read_only_channel_rejects_set():
    with pytest.raises(AssertionError, match="only Gets"):
        ReadOnlyChannel(None).send(build_directed_packet(0, Method.SET, SmpAttribute.PORT_INFO))


def test_command_works_on_simulator():
    result = CliRunner().invoke(run, ["--dry-run", "--sim", "fattree2 4"], catch_exceptions=False)
    assert "14 ports would get a first LID" in result.output
    assert "adaptive routing" in result.output


def test_dry_run_on_port_of_running_opensm_sends_no_set_and_writes_no_file(start_lab):
    lab = start_lab(site_config.build_site_fabric())
    directory = site_config.write_config_files(lab.directory / "cache")
    opensm = site_config.start_sm(lab, "opensm", directory)
    opensm.wait_until_idle(0.2)
    census, files = MadCounts(lab.directory / "census"), {path: path.stat().st_mtime_ns for path in directory.iterdir()}

    environment = ("env", f"OSM_CACHE_DIR={directory}", f"MAD_CENSUS={census.path}")
    flags = ("-F", directory / "opensm.conf", "-f", opensm.log_path, "-e", "-J", directory / "pid", "-B", "-D", "0x43")
    output = lab.run(*environment, IBWEAVE, "run", "--dry-run", *flags, host="host0").stdout
    assert census.count_smps(sets=False) == census.counts.sum() > 100
    assert {path: path.stat().st_mtime_ns for path in directory.iterdir()} == files
    assert "The manager on this port is master" in output
    assert all(re.search(f"^{topic} +No change$", output, re.M) for topic in ("LIDs", "P_Keys"))
    assert "SMINFO_MASTER" in lab.run("sminfo").stdout
