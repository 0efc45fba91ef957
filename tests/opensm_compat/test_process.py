"""The real command, driven the way init scripts and logrotate drive OpenSM."""

import os
import re
import signal
import subprocess
import sys

import pytest

from ibweave.wire.smp import SmpAttribute
from lab.harness import IBWEAVE
from tests.opensm_compat import site_config
from tests.support.ibsim import get_topology_text


def test_daemon_writes_pidfile_reopens_log_and_cleans_up(start_lab):
    lab = start_lab("star 2")
    parent = lab.start_ibweave("-B", "--pidfile", "sm.pid")
    assert parent.popen.wait(lab.timeout_s) == 0
    pid, wait_until = int((parent.directory / "sm.pid").read_text()), lab.server.wait_until
    try:
        wait_until(lambda: "SUBNET UP" in parent.log)
        parent.log_path.rename(parent.directory / "sm.log.1")
        os.kill(pid, signal.SIGUSR1)
        wait_until(parent.log_path.exists)  # two pending signals arrive in either order
        os.kill(pid, signal.SIGHUP)
        wait_until(lambda: "Reloaded; changed: nothing" in parent.log)
    finally:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not (parent.directory / "sm.pid").exists() and "Exiting SM" in parent.log)
    assert "SUBNET UP" not in parent.log


def test_daemon_startup_error_reaches_terminal(start_lab):
    parent = start_lab("pair").start_ibweave("-B", "--pidfile", "no/such/directory/sm.pid")
    assert parent.popen.wait(60) == 1
    assert "sm.pid: cannot be written" in parent.output


def test_sighup_writes_only_changes_and_lists_keys_that_need_restart(start_lab):
    lab = start_lab(site_config.build_site_fabric())
    directory = site_config.write_config_files(lab.directory / "cache")
    sm = site_config.start_sm(lab, "ibweave", directory, "")
    before = site_config.read_device_state(lab)
    config = directory / "opensm.conf"
    partitions = directory / "partitions.conf"
    set_count = len(site_config.get_recorded_sets(sm))

    partitions.write_text(partitions.read_text().replace("0x2c9030000000b=limited, ", ""))
    sm.send_signal(signal.SIGHUP)
    sm.wait_for_line("Reloaded; changed: partitions$")
    sm.wait_until_idle(0.2)
    after = site_config.read_device_state(lab)
    assert {port for port, table in before["pkeys"].items() if after["pkeys"][port] != table} == {"host4:0", "leaf1:2"}
    assert [smp.attribute for _, smp in site_config.get_recorded_sets(sm)[set_count:]] == [SmpAttribute.PKEY_TABLE] * 2

    config.write_text(config.read_text() + "lmc 3\n")
    sm.send_signal(signal.SIGHUP)
    sm.wait_for_line("IW154: .*lmc")
    config.write_text(config.read_text() + "sm_sl many\n")
    sm.send_signal(signal.SIGHUP)
    sm.wait_for_line(r"IW153: .*opensm.conf:\d+")
    sm.wait_until_idle(0.2)
    assert len(site_config.get_recorded_sets(sm)) == set_count + 2


JOIN = """
import asyncio, logging
from ibweave.events import EventLog
from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.transport.umad import open_local_port

async def join():
    port, group = open_local_port(None, EventLog(logging.root), print), StaticGroup.create_broadcast(0x7FFF)
    query = build_join_query(group.mgid, 0xFE80 << 112 | port.guid, group.pkey)
    response = await SaClient(port, {sm_lid}).send_query(query)
    port.close()
    assert response.status == 0

asyncio.run(join())
"""


def test_ibdmchk_accepts_dumps_after_sa_database_restore(start_lab, reference_tools):
    lab = start_lab("fattree2 4")
    first = lab.start_ibweave(config="sa_db_dump TRUE")
    first.wait_for_line("SUBNET UP")
    sm_lid = re.search(r"sm lid (\d+)", lab.run("sminfo").stdout)[1]
    for host in ("host2", "host5", "host7"):
        lab.run(sys.executable, "-c", JOIN.format(sm_lid=sm_lid), host=host)
    assert first.stop() == 0

    directory = first.directory
    second = lab.start_ibweave("-D", "0x43", "-S", directory / "opensm-sa.dump", directory=directory)
    second.wait_for_line("SUBNET UP")
    assert lab.run("saquery", "--smkey", "1", "MCMR").stdout.count("JoinState...............0x1") == 3
    assert second.stop() == 0
    files = [directory / name for name in ("opensm-subnet.lst", "opensm.fdbs", "opensm.mcfdbs")]
    report = reference_tools.run("ibdmchk", "-a", "-M", "-s", files[0], "-f", files[1], "-m", files[2]).stdout
    assert "Scanned:56 CA to CA paths" in report
    assert re.search(r"Group:0xC000 has:\d+ switches and:3 ", report)
    assert "no credit loops found" in report
    assert "-E-" not in report


def test_closed_stdout_does_not_stop_sm(tmp_path):
    command = [IBWEAVE, "run", "--sim", "pair", "-o", "-f", tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
    assert "SUBNET UP" in (tmp_path / "log").read_text()


def test_log_on_full_disk_raises_alarm(start_lab):
    sm = start_lab("pair").start_ibweave(config="log_json_file /dev/full")
    sm.wait_for_line(r"IW105: .*/dev/full.*No space left on device")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_signal_during_startup_waits_for_its_handler(tmp_path, number):
    os.mkfifo(fabric := tmp_path / "fabric.net")
    command = [IBWEAVE, "run", "--sim", fabric, "-o", "-f", tmp_path / "log"]
    with subprocess.Popen(command) as process, fabric.open("w") as pipe:  # opens once the SM starts to read it
        process.send_signal(number)
        pipe.write(get_topology_text("pair"))
    assert process.returncode == 0
    log = (tmp_path / "log").read_text()
    assert "SUBNET UP" in log
    assert ("Reloaded" in log) == (number == signal.SIGHUP)


def test_startup_does_not_import_optional_modules():
    script = "import sys, ibweave.cli.commands.run, ibweave.daemon.process; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "ibweave.sm.master_loop" in loaded
    # msgspec is not optional: every start decodes or saves the known links.
    assert not loaded & {"numba", "cryptography", "prometheus_client", "starlette", "ibweave.sim.simulator"}
