import bz2
import gzip
import json
import os
import pty
import random
import subprocess
from compression import zstd

import pytest

from ibweave.events import Alarm, ErrorCode, EventLog, Severity
from ibweave.events.sinks import LogSinks
from ibweave.events.types import SubnetUp
from lab.harness import IBWEAVE
from tests.support.logs import analyze_text

DOWN = b"Mar 04 09:15:02 000123 [7F21A700] 0x80 -> SM port is down\n"
UP = b"Mar 04 09:16:02 000123 [7F21A700] 0x02 -> SUBNET UP\n"


def run_doctor(*arguments, input=b""):
    return subprocess.run([IBWEAVE, "doctor", *arguments], input=input, capture_output=True)


def test_error_on_stdin_gives_json_and_exit_status_1():
    result = run_doctor("--json", input=gzip.compress(DOWN * 3))

    [finding] = json.loads(result.stdout)["findings"]
    assert (result.returncode, finding["severity"], finding["count"], finding["codes"]) == (1, "error", 3, [])
    assert finding["summary"] and finding["advice"]


def test_rotated_files_are_read_oldest_first(tmp_path):
    (tmp_path / "opensm.log.10.bz2").write_bytes(bz2.compress(DOWN))
    (tmp_path / "opensm.log.2.gz").write_bytes(gzip.compress(DOWN * 500)[:-8])
    (tmp_path / "opensm.log").write_bytes(bytes(5000) + UP)

    result = run_doctor("--json", *sorted(tmp_path.iterdir()))

    report = json.loads(result.stdout)
    assert [(finding["severity"], finding["count"]) for finding in report["findings"]] == [
        ("warning", 501),
        ("info", 1),
    ]
    assert result.returncode == 0
    assert "opensm.log.2.gz" in report["notes"][0] and "truncated" in report["notes"][0]


def test_zstd_file_is_read_in_rotation_order(tmp_path):
    (tmp_path / "opensm.log.1.zst").write_bytes(zstd.compress(DOWN * 2) + zstd.compress(DOWN)[:6])
    (tmp_path / "opensm.log").write_bytes(UP)

    report = json.loads(run_doctor("--json", *sorted(tmp_path.iterdir())).stdout)

    assert [(finding["severity"], finding["count"]) for finding in report["findings"]] == [("warning", 2), ("info", 1)]
    assert "opensm.log.1.zst" in report["notes"][0] and "truncated" in report["notes"][0]


@pytest.mark.parametrize(
    ("content", "keyword"), [(random.Random(1).randbytes(9000), b"binary"), (None, b"No such file")]
)
def test_binary_or_missing_file_is_rejected(tmp_path, content, keyword):
    if content:
        (tmp_path / "core").write_bytes(content)

    result = run_doctor(tmp_path / "core")

    assert result.returncode and not result.stdout
    assert keyword in result.stderr and b"Traceback" not in result.stderr


def test_terminal_shows_progress_and_escapes_node_description(tmp_path):
    line = b"Mar 04 09:15:02 1 [7F21] 0x02 -> f_x: Removed port with GUID:0x0002c90300aa0011 LID range [4,4] of node:"
    (tmp_path / "log").write_bytes(line + b"[/bold]\x1b]0;x\n")
    pty_master, pty_slave = pty.openpty()

    env = os.environ | {"TERM": "xterm"}
    result = subprocess.run([IBWEAVE, "doctor", "log"], cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=pty_slave)

    os.close(pty_slave)
    with os.fdopen(pty_master, "rb", buffering=0) as terminal:
        assert b"%" in terminal.read(4096)
    assert b'"[/bold]\\x1b]0;x"' in result.stdout


@pytest.mark.parametrize("prefix", [None, "ib0"])
def test_ibweave_log_codes_become_findings(tmp_path, prefix):
    warning_code = ErrorCode(901, Severity.WARNING, "Faulty link", "The cable is faulty. Replace it.")
    error_code = ErrorCode(902, Severity.ERROR, "Loop", "Recable.")
    log = LogSinks(tmp_path / "log", prefix=prefix)
    event_log = EventLog(log.logger)
    event_log.publish(SubnetUp(was_up=False))
    event_log.log_problem(warning_code, '"St. Ives" port 3 {has} errors')
    event_log.set_active_alarms(error_code, {1: Alarm("Cycle of 4 switches")})
    event_log.set_active_alarms(error_code, {})
    event_log.log_internal_error("sweeping", ValueError("oops"))
    log.close()

    findings = analyze_text((tmp_path / "log").read_text()).findings

    assert [(finding.severity, finding.codes) for finding in findings] == [
        ("error", ["IW100"]),
        ("warning", ["IW901"]),
        ("info", ["IW902"]),
        ("info", []),
    ]
    assert (findings[1].summary, findings[1].advice) == ('"St. Ives" port 3 {has} errors.', warning_code.advice)
    assert "cleared" in findings[2].summary and "Cycle of 4 switches" in findings[2].summary
