import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from ibweave.cli import main
from ibweave.cli.commands.check import check
from ibweave.cli.opensm_flags import GetoptCommand, add_opensm_flags
from ibweave.config import loader
from ibweave.config.loader import load_configuration
from ibweave.config.options import find_changed_keys

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SEARCH_DIRECTORIES", (tmp_path,))
    monkeypatch.chdir(tmp_path)


def run_check(command_line):
    return CliRunner().invoke(main, ["check", *shlex.split(command_line)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {}),
        ("-d2 -d0 -d 3", {"ignore_other_sm": True, "disable_multicast": True}),
        ("-D 0x43 -vv", {"log_flags": 0x43, "verbose": 2}),
        ("-V", {"log_flags": 0xFF}),
        ("--guid=0002c903", {"guid": 0x2C903}),
        ("-guid 10", {"guid": 0x10}),
        ("-Qel2 -p 1 -p 0", {"qos": True, "accum_log_file": False, "lmc": 2, "sm_priority": 0}),
        ("--prio 7 -once", {"sm_priority": 7, "once": True}),
        ("--log_prefix -once -f -", {"log_prefix": "-once", "log_file": Path("stdout")}),
        ("-A -y -q local", {"use_ucast_cache": "TRUE", "exit_on_fatal": "FALSE", "console": "local"}),
        ("-R torus-2qos,no_fallback", {"routing_engine": ("torus-2QoS", "no_fallback")}),
    ],
)
def test_flags_follow_getopt_syntax(command_line, expected):
    received_flags = []
    command = click.command(cls=GetoptCommand)(add_opensm_flags(lambda config, flags: received_flags.append(flags)))
    CliRunner().invoke(command, shlex.split(command_line), catch_exceptions=False)
    assert received_flags == [expected]


def test_out_of_range_flag_error_names_the_flag():
    result = run_check("-l 9")
    assert result.exit_code == 2 and "--lmc" in result.output and "0 to 7" in result.output


def test_every_opensm_flag_is_accepted(reference_tools):
    headings = re.findall(r"^--.*", reference_tools.run("opensm", "--help").stdout, re.MULTILINE)
    opensm_flag_names = set(re.findall(r"(?<!\S)--?[A-Za-z][\w-]*", "\n".join(headings))) - {"--help", "-h"}
    assert len(opensm_flag_names) > 100
    assert opensm_flag_names <= {flag for option in check.params for flag in option.opts}


def test_settings_round_trip_through_opensm(reference_tools, tmp_path):
    ibweave_path, opensm_path = tmp_path / "ours.conf", tmp_path / "theirs.conf"
    assert run_check(f"-F {SAMPLES}/opensm.conf -s 3 -c {ibweave_path}").exit_code == 0
    output = reference_tools.run("opensm", "-F", ibweave_path, "-c", opensm_path).stdout
    assert "Unrecognized" not in output and "Invalid" not in output
    original, (round_tripped, warnings) = (
        load_configuration(SAMPLES / "opensm.conf", {}).config,
        load_configuration(opensm_path, {}),
    )
    assert (find_changed_keys(original.options, round_tripped.options), warnings) == (["sweep_interval"], ())
    assert "use_ucast_cache TRUE" in opensm_path.read_text()


@pytest.mark.parametrize(("flags", "is_private"), [("", False), ("-k 0x1234", True)])
def test_created_file_with_secrets_is_private(tmp_path, flags, is_private):
    (tmp_path / "new.conf").write_text("old")
    run_check(f"-c new.conf {flags}")
    assert ((tmp_path / "new.conf").stat().st_mode & 0o077 == 0) == is_private


def test_check_reports_every_error_of_every_file(tmp_path):
    (tmp_path / "opensm.conf").write_text("lmc 9\nqos TRUE\nsm_sl x\n")
    (tmp_path / "partitions.conf").write_text("a=1, ipob : 0x1, zz;\nb=2 : ALL=fool;\n")
    (tmp_path / "qos-policy.conf").write_text("qos-ulps\ndefault: 99\nend-qos-ulps\n")
    result = run_check("-a absent --fabric nonsense")
    assert result.exit_code == 1
    assert re.findall(r"error: \S*/(\S+):", result.output) == [
        *("opensm.conf:1", "opensm.conf:3", "partitions.conf:1", "partitions.conf:1", "partitions.conf:2"),
        *("qos-policy.conf:2", "absent"),
    ]
    assert "8 errors" in result.output


def test_check_validates_files_against_fabric(tmp_path):
    (tmp_path / "partitions.conf").write_text(
        "a=1, ipoib : 0x0002c90300000003, 0x0002c90300000004, 0x99;\nb=2, ipoib, rate=2 : ALL;"
    )
    result = run_check(f"-Q -Y {SAMPLES}/qos-policy.conf --fabric 'star 3 link=1xDDR'")
    warnings = re.findall(r"warning IW\d+: (.*)", result.output)
    assert re.findall(r"warning (IW\d+)", result.output) == ["IW155", "IW155", "IW155", "IW156"]
    assert (result.exit_code, len(warnings)) == (0, 4)
    assert re.search(r'node GUID.*"host1" \(0x0002c90300000004\) port 1.*0x0002c90300000005', warnings[0])
    assert "partitions.conf:1: 0x0000000000000099" in warnings[1]
    assert "0x0002c90300000009" in warnings[2]
    assert re.match(r'"host0".* 5 Gb/s.* 10$', warnings[3])
