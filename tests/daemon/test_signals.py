"""Signals to the real process, while its event loop or its file system is slow."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

LAUNCHER = """
import sys, threading, time
from pathlib import Path
from ibweave.config.configuration import Configuration
from ibweave.daemon import dump_scheduler, process
from ibweave.daemon.simulated_port import SIMULATION_FLAGS
from ibweave.fabric.source import load_fabric
from tests.support.subnet import Instance

directory, background_tasks, flags = Path(sys.argv[1]), [], {{}}
{setup}
flags = SIMULATION_FLAGS | {{"log_file": directory / "log", "dump_files_dir": directory}} | flags
options = process.DaemonOptions(directory / "opensm.conf", flags, load_fabric("star 2"), background_tasks)
sys.exit(process.run_process(options))
"""

BLOCK_EVENT_LOOP = """
async def block_event_loop(service):
    await service.wait_for_first_report()
    (directory / "blocked").touch()
    while (directory / "blocked").exists():
        time.sleep(0.01)

background_tasks.append(block_event_loop)
"""

STANDBY_AND_HUNG_DISK = """
async def start_standby(service):
    standby = Instance(service.simulator, "host1", Configuration.from_options())
    publisher = service.status_publisher
    await publisher.wait_until(lambda: publisher.current.snapshot and len(publisher.current.snapshot.sm_infos) == 2)
    await standby.status_publisher.wait_until_idle()
    await process.asyncio.sleep(1)
    (directory / "ready").touch()

background_tasks.append(start_standby)
flags = {"sm_priority": 5, "sa_db_dump": True, "log_flags": 0x43}
dump_scheduler.DUMP_INTERVAL_S, dump_scheduler.FINAL_WRITE_TIMEOUT_S = 3600, 2
dump_scheduler.write_dumps = lambda *_: threading.Event().wait()
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def run_sm(directory, setup=""):
    (directory / "opensm.conf").write_text("subnet_timeout 18\n")
    (log := directory / "log").touch()
    with subprocess.Popen([sys.executable, "-c", LAUNCHER.format(setup=setup), directory]) as process:
        try:
            wait_until(lambda: "SUBNET UP" in log.read_text())
            yield process, log
        finally:
            process.kill()


def send_sighups(process, count):
    for _ in range(count):
        process.send_signal(signal.SIGHUP)
        time.sleep(0.0005)


def test_sighup_burst_is_coalesced_and_does_not_displace_sigterm(tmp_path):
    with run_sm(tmp_path, BLOCK_EVENT_LOOP) as (process, log):
        wait_until((tmp_path / "blocked").exists)
        send_sighups(process, 1000)
        process.terminate()
        (tmp_path / "blocked").unlink()
        assert process.wait(20) == 0
    assert log.read_text().count("Reloaded") <= 2


def test_sighup_during_reload_causes_another_and_hung_reload_does_not_block_sigterm(tmp_path):
    config = tmp_path / "opensm.conf"
    with run_sm(tmp_path) as (process, log):
        config.unlink()
        os.mkfifo(config)
        process.send_signal(signal.SIGHUP)
        with config.open("w") as pipe:  # returns once the reload has opened the FIFO
            send_sighups(process, 10)
            pipe.write("subnet_timeout 19\n")
        wait_until(lambda: "Reloaded; changed: subnet_timeout" in log.read_text())
        with config.open("w"):
            process.terminate()
            assert process.wait(20) == 0


def test_sigterm_hands_over_before_writing_dumps_and_abandons_hung_dump(tmp_path):
    with run_sm(tmp_path, STANDBY_AND_HUNG_DISK) as (process, log):
        wait_until((tmp_path / "ready").exists)
        process.terminate()
        assert process.wait(20) == 0
    text = log.read_text()
    assert text.index("Handed over") < text.index("IW103")
    assert "MC Group" in (tmp_path / "opensm-sa.dump").read_text()
