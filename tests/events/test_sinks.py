import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ibweave.events import ErrorCode, EventLog, Severity, async_writer
from ibweave.events.sinks import FRAMES, LogSinks
from ibweave.events.types import SubnetUp
from ibweave.util.errors import FileError

LINE = re.compile(r"[A-Z][a-z]{2} \d\d \d\d:\d\d:\d\d \d{6} \[[0-9A-F]{4,8}\] (0x\w\w -> .*)")
TEST_CODE = ErrorCode(999, Severity.ERROR, "Broken", "Repair it.")


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "sm.log"


def read_messages(path):
    return [LINE.fullmatch(line)[1] for line in path.read_text().splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def log_each_level_and_close(log):
    event_log = EventLog(log.logger)
    event_log.publish(SubnetUp(was_up=False))
    event_log.log_problem(TEST_CODE, "leaf\n100%s \udcff")
    event_log.log_info("event")
    event_log.log_verbose("detail")
    log.logger.log(FRAMES, "frame")
    log.close()


@pytest.mark.parametrize(
    ("flags", "bits"), [(0, "80"), (0x03, "80 01 02"), (0x21, "80 01 20"), (0xFF, "80 01 02 04 20")]
)
def test_flags_mask_selects_levels(log_path, flags, bits):
    log_each_level_and_close(LogSinks(log_path, flags=flags))
    assert " ".join(message[2:4] for message in read_messages(log_path)) == bits


def test_text_json_and_syslog_outputs_agree(log_path, tmp_path_factory):
    address = tmp_path_factory.mktemp("s") / "log"
    json_file = log_path.with_suffix(".json")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(address))
        log_each_level_and_close(LogSinks(log_path, json_file=json_file, syslog=address))
        syslog.setblocking(False)
        syslog_messages = [syslog.recv(999).decode() for _ in range(2)]
        with pytest.raises(BlockingIOError):
            syslog.recv(999)
    error = r"ERR IW999: leaf\n100%s \udcff. Repair it."
    assert read_messages(log_path) == ["0x80 -> SUBNET UP", f"0x01 -> {error}", "0x02 -> event"]
    assert syslog_messages == [f"<14>ibweave[{os.getpid()}]: SUBNET UP", f"<11>ibweave[{os.getpid()}]: {error}"]
    records = [json.loads(line) for line in json_file.read_text().splitlines()]
    assert [(r["level"], r.get("code")) for r in records] == [("state", None), ("error", "IW999"), ("info", None)]


def test_traceback_cannot_inject_log_line(log_path):
    log = LogSinks(log_path, prefix="east")
    EventLog(log.logger).log_internal_error("testing", ValueError("a\nSUBNET UP"))
    log.close()
    assert len(read_messages(log_path)) == 3
    assert all(message.startswith("0x01 -> east: ") for message in read_messages(log_path))


def test_lines_are_flushed_promptly_and_reopen_follows_logrotate(log_path):
    event_log = EventLog((log := LogSinks(log_path)).logger)
    event_log.log_info("before")
    wait_until(lambda: "before" in log_path.read_text())
    rotated_path = log_path.rename(log_path.with_suffix(".old"))
    log.reopen()
    event_log.log_info("after")
    log.close()
    assert (read_messages(rotated_path), read_messages(log_path)) == (["0x02 -> before"], ["0x02 -> after"])


@pytest.mark.parametrize(("append", "lines"), [(True, 6), (False, 3)])
def test_append_option_keeps_or_truncates_file(log_path, append, lines):
    log_each_level_and_close(LogSinks(log_path))
    log_each_level_and_close(LogSinks(log_path, append=append))
    assert len(read_messages(log_path)) == lines


def test_rotation_bounds_size_and_keeps_newest_lines(log_path):
    log = LogSinks(log_path, max_mb=1)
    for number in range(3500):
        log.logger.info("%d %s", number, "x" * 1000)
    log.close()
    rotated_path = Path(f"{log_path}.1")
    assert sorted(log_path.parent.iterdir()) == [log_path, rotated_path]
    assert max(log_path.stat().st_size, rotated_path.stat().st_size) <= 1 << 20
    numbers = [int(message.split()[2]) for message in read_messages(rotated_path) + read_messages(log_path)]
    assert numbers == list(range(3500 - len(numbers), 3500))


def test_stdout_path_writes_to_standard_output(capfd):
    log_each_level_and_close(LogSinks(Path("stdout")))
    assert "0x80 -> SUBNET UP\n" in capfd.readouterr().out


def test_unopenable_file_raises_file_error(log_path):
    with pytest.raises(FileError, match=r"sm\.log/below: .*No such file"):
        LogSinks(log_path / "below")


FULL_DISK_SCRIPT = """
import resource, sys, time, pathlib
from ibweave.events.sinks import LogSinks
log = LogSinks(pathlib.Path(sys.argv[1]))
writer = log.logger.handlers[-1].writer
_, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (20, hard))
for _ in range(5):
    log.logger.info("lost")
while writer._failed_count < 5:
    time.sleep(0.001)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
log.logger.info("flushed at exit")
"""


def test_full_disk_drops_whole_lines_and_logs_count(log_path):
    subprocess.run([sys.executable, "-c", FULL_DISK_SCRIPT, log_path], check=True, timeout=30)
    loss_message, last_message = read_messages(log_path)
    assert loss_message.startswith("0x01 -> ERR 5 lines ")
    assert last_message == "0x02 -> flushed at exit"


def test_blocked_syslog_does_not_block_file_output(log_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(async_writer, "CLOSE_TIMEOUT_S", 0.01)
    address = tmp_path_factory.mktemp("s") / "log"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unread_socket:
        unread_socket.bind(str(address))
        log = LogSinks(log_path, syslog=address)
        for _ in range(2000):
            log.logger.error("again")
        wait_until(lambda: log_path.read_text().count("again") == 2000)
        log.close()
