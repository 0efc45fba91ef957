"""Logs as sites post them. The samples are model-written look-alikes."""

import bz2
import gzip
import lzma
import os
import re
import subprocess
from compression import zstd
from pathlib import Path

import pytest
from click.testing import CliRunner

from ibweave.cli import main
from lab.harness import IBWEAVE
from tests.support.logs import analyze_text, get_problems, strip_timestamps

SAMPLES = Path(__file__).parent / "samples"


def read_sample(name):
    return (SAMPLES / f"{name}.log").read_text()


def strip_all_timestamps(text):
    return re.sub(r"(?m)^\[ *\d+\.\d+\] ", "", strip_timestamps(text))


def list_problems(text):
    return [
        (finding.rule, finding.severity, [follow_on.rule for follow_on in finding.follow_ons])
        for finding in get_problems(analyze_text(text))
    ]


@pytest.mark.parametrize("transform", [str, strip_timestamps, strip_all_timestamps])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("failover-as-error", [("failover", "warning", [])]),
        ("attach-blames-partition", [("ipoib-attach-failed", "error", ["ipoib-no-broadcast"])]),
        ("join-refused-both-sides", [("no-broadcast-group", "error", ["ipoib-no-broadcast"])]),
        ("unknown-harmless", []),
    ],
)
def test_sample_has_one_cause_with_or_without_timestamps(name, expected, transform):
    assert list_problems(transform(read_sample(name))) == expected


def test_refusal_of_another_group_does_not_explain_a_failed_join():
    text = read_sample("join-refused-both-sides").replace("MGID: ff12:401b:8024", "MGID: ff12:401b:8025")
    assert {rule for rule, _, _ in list_problems(text)} == {"no-broadcast-group", "ipoib-no-broadcast"}


def test_failed_attach_on_another_interface_does_not_explain_a_failed_join():
    text = read_sample("attach-blames-partition").replace("ib1: multicast join", "ib2: multicast join")
    assert {rule for rule, _, _ in list_problems(text)} == {"ipoib-attach-failed", "ipoib-no-broadcast"}


def test_rejections_without_a_takeover_are_no_failover():
    rejections = "".join(read_sample("failover-as-error").splitlines(keepends=True)[:4])
    assert list_problems(rejections) == [("refused", "error", [])]


def test_master_without_subnet_up_is_an_error():
    [finding] = get_problems(analyze_text(read_sample("never-up")))
    assert (finding.rule, finding.severity, finding.first) == ("never-up", "error", "Jan 08 10:43:52")
    assert "9 minutes" in finding.summary


def test_subnet_up_or_a_log_that_omits_its_level_is_no_stall():
    text = read_sample("never-up")
    assert not list_problems(text.replace("0x80 -> Exiting SM", "0x02 -> SUBNET UP"))
    assert not list_problems("".join(line for line in text.splitlines(keepends=True) if "0x80 ->" in line))


@pytest.mark.parametrize("spelling", ["rack4-leaf port 9", '"rack4-leaf" port 9', '"rack4-leaf" port 9 (sw7p1s1)'])
def test_switch_is_named_as_the_line_names_it(spelling):
    [finding] = analyze_text(read_sample("switch-name-dropped").replace("rack4-leaf port 9", spelling)).findings
    assert list(finding.places) == ['"rack4-leaf" (0x0002c90200000007) port 9']
    assert "rack4-leaf" in finding.summary


def test_qos_override_is_informational():
    findings = analyze_text(read_sample("unknown-harmless")).findings
    assert ("qos-overrides-sl", "info") in [(finding.rule, finding.severity) for finding in findings]


def test_ascii_locale_gets_the_report_with_escapes():
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run([IBWEAVE, "doctor", SAMPLES / "ascii-locale.log"], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"n\u0153ud-12" in result.stdout


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd])
def test_decompression_bomb_is_refused(module, tmp_path):
    (tmp_path / "bomb").write_bytes(module.compress(bytes(8 << 20)) * 100)
    result = CliRunner().invoke(main, ["doctor", str(tmp_path / "bomb")])
    assert result.exit_code == 1
    assert "500 times" in result.output
