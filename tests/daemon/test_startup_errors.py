"""Command-line errors get one clear message, and no traceback."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from ibweave.cli import main
from lab.harness import IBWEAVE


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--sim", "", "--dry-run"], "''"),
        (["check", "--fabric", ""], "''"),
        (["run", "--sim", "fattree2", "8"], "'8'"),
        (["plan", "fattree2", "8"], "quotes"),
        (["status", "--sim"], "`ibweave run --sim FABRIC`"),
    ],
)
def test_usage_error_names_the_cause(arguments, expected, tmp_path):
    result = CliRunner().invoke(main, arguments, env={"OSM_CACHE_DIR": str(tmp_path)}, catch_exceptions=False)
    assert result.exit_code != 0
    assert expected in result.output


def get_stderr_when_writing_to(output):
    result = subprocess.run([IBWEAVE, "check", "-c", "-"], stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0
    return result.stderr


def test_closed_pipe_prints_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert get_stderr_when_writing_to(pipe) == ""


def test_full_output_disk_is_reported():
    with Path("/dev/full").open("w") as full:
        stderr = get_stderr_when_writing_to(full)
    assert stderr.startswith("Error: ")
    assert "No space left on device" in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize("command", [["plan"], ["run", "--dry-run", "--sim"], ["run", "--sim"]])
def test_sigint_ends_first_compilation(command, tmp_path):
    cache_directory = tmp_path / "kernels"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "OSM_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen([IBWEAVE, *command, "fattree2 4"], env=environment, stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            if any(cache_directory.rglob("*.nbi")):
                process.send_signal(signal.SIGINT)
            time.sleep(0.05)
        assert (process.returncode, process.stderr.read()) == (-signal.SIGINT, b"")
