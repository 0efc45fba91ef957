"""Every topology format gives the same fabric, and reports what it cannot read."""

import json
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from ibweave.cli import main
from ibweave.exporters.opensm_dumps import format_subnet_list
from ibweave.fabric.builder import Builder
from ibweave.fabric.formats import collector
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.formats.writer import format_topology
from ibweave.fabric.name_lookup import find_port
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import FileError
from ibweave.wire.rates import LANES, SPEED_CODES
from lab.topology_formats import LINE_GENERATORS, format_fabric
from tests.support.snapshots import build_snapshot

RATES = [f"{lanes}x{speed}" for lanes in LANES.values() for speed in SPEED_CODES]
GUID_FORMATS = sorted(LINE_GENERATORS.keys() - {"topo"})
SEEDS = st.integers(0, 2**32)
each_format = pytest.mark.parametrize("format_name", LINE_GENERATORS)


def build_random_fabric(seed, description=None):
    """Build switches with parallel links and free ports, and CAs with one or two ports, at random rates and LIDs."""
    rng = random.Random(seed)
    builder = Builder()
    switches = [f"sw-{index}" for index in range(rng.randint(2, 5))]
    free_ports = {name: rng.sample(range(1, 41), 40) for name in switches}
    for name in switches:
        builder.add_switch(name, ports=40, description=description or name)
    for index, name in enumerate(switches[1:] * 2):
        remote = switches[index % (len(switches) - 1)]
        builder.add_link(name, remote, rng.choice(RATES), free_ports[name].pop(), free_ports[remote].pop())
    for index in range(rng.randint(1, 8)):
        name = f"host{index // 2} mlx5_{index % 2}"
        builder.add_ca(name, description=description or name)
        for number in rng.choice([(1,), (2,), (1, 2)]):
            switch = rng.choice(switches)
            builder.add_link(name, switch, rng.choice(RATES), number, free_ports[switch].pop())
    fabric = builder.build()
    fabric.lid[fabric.get_end_ports()] = rng.sample(range(1, 0xC000), len(fabric.get_end_ports()))
    return fabric


def describe_graph(fabric, with_addresses=True):
    """Return the node count, and each link with its rate and each end's type, name, number, port GUID and LID."""

    def describe_port(port):
        end_port = fabric.end_port_of[port]
        addresses = (int(fabric.port_guid[end_port]), int(fabric.lid[end_port])) if with_addresses else ()
        name = fabric.format_node(fabric.port_node[port])
        return bool(end_port != port), name, int(fabric.port_number[port]), *addresses

    ports = fabric.get_linked_ports()
    local_ends, remote_ends = map(describe_port, ports), map(describe_port, fabric.peer[ports])
    return fabric.node_count, sorted(zip(local_ends, remote_ends, fabric.get_link_gbps(ports).tolist(), strict=True))


def parse_strictly(text):
    return parse_topology(text, "x", pytest.fail, keep_lids=True)


@pytest.mark.parametrize(
    ("suffix", "counts"), [("iblinkinfo", (6, 8)), ("net_dump", (1, 2)), ("db_csv", (1, 2)), ("topo", (1, 2))]
)
def test_plan_reads_sample(suffix, counts):
    result = CliRunner().invoke(main, ["plan", str(Path(__file__).with_name(f"topology-form.{suffix}")), "--json"])
    report = json.loads(result.stdout)
    assert (report["switches"], report["hosts"], report["unreachable"]) == (*counts, 0)


@each_format
@given(SEEDS)
def test_every_format_gives_same_graph(format_name, seed):
    fabric = build_random_fabric(seed)
    with_addresses = format_name in GUID_FORMATS
    parsed = parse_strictly(format_fabric(fabric, format_name))
    assert describe_graph(parsed, with_addresses) == describe_graph(fabric, with_addresses)


@pytest.mark.parametrize("format_name", sorted({*GUID_FORMATS} - {"ibnetdiscover"}))
@given(st.lists(st.sampled_from([*"\"{}():,#'[] x", "0x1", " LID:1", "==>", "1[  ]"]), max_size=8))
def test_shared_description_with_delimiters_is_preserved(format_name, pieces):
    fabric = build_random_fabric(1, f"a{''.join(pieces)}z")
    assert describe_graph(parse_strictly(format_fabric(fabric, format_name))) == describe_graph(fabric)


@each_format
@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"[root@head ~]# cat dump\nLast login\n{text}[root@head ~]# ",
        lambda text: text.replace("\n", " \n\n\t"),
        lambda text: re.sub(r"[ \t]+", " ", text),
        lambda text: text * 2,
    ],
)
def test_pasted_dump_gives_same_graph(format_name, transform, tmp_path):
    text = format_fabric(build_random_fabric(2), format_name)
    (path := tmp_path / "dump").write_bytes(transform(text).encode())
    assert describe_graph(load_fabric(str(path), pytest.fail, keep_lids=True)) == describe_graph(parse_strictly(text))


@each_format
@given(st.floats(0, 1), st.integers(0, 300), st.text('[](){}":,x019fP \n', max_size=20))
def test_corrupted_file_gives_consistent_fabric_or_file_error(format_name, position, length, inserted):
    text = format_fabric(build_random_fabric(3), format_name)
    start = int(position * len(text))
    try:
        fabric = parse_topology(text[:start] + inserted + text[start + length :], "x", keep_lids=True)
    except FileError:
        return
    ports = fabric.get_linked_ports()
    assert (fabric.peer[fabric.peer[ports]] == ports).all()


@each_format
def test_truncated_record_is_reported_with_its_line(format_name):
    text = format_fabric(load_fabric("star 2"), format_name)
    text = text[: text.index('"H-' if format_name == "ibnetdiscover" else "host0")]
    line_number = text.rstrip().count("\n") + 1
    with pytest.raises(FileError, match=f"x:{line_number}: cannot parse"):
        parse_topology(text, "x")


@each_format
def test_file_is_rejected_at_port_limit(format_name, monkeypatch):
    text = format_fabric(load_fabric("fattree2 8"), format_name)
    monkeypatch.setattr(collector, "MAX_TOTAL_PORTS", 20)
    with pytest.raises(FileError, match=r"x:\d+: .*over 20 ports"):
        parse_topology(text, "x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("CA 'mlx5_0'\n\tPort 1:\n\t\tState: Active\n", "unknown topology format"),
        ('graph fabric {\n "a" -- "b";\n}', "unknown topology format"),
        ("START_NODES\nNodeDesc\nEND_NODES\n", "without a START_LINKS table"),
        ("START_LINKS\nNodeGuid1,PortNum1\n0x1,1\nEND_LINKS\n", "x:3: .*no column 'nodeguid2'"),
        ("START_LINKS\nNodeGuid1\n1.2E+18\nEND_LINKS\n", "x:3: .*not an integer"),
        ("MTS3610 core\n L1/P1 -> MT25408 host P1\n", "x:2: .*modular switch"),
    ],
)
def test_unusable_file_is_reported_with_its_cause(text, message):
    with pytest.raises(FileError, match=message):
        parse_topology(text, "x")


def test_unknown_rate_warns():
    warnings = []
    parse_topology(format_fabric(load_fabric("star 2"), "lst").replace("SPD=25", "SPD=??"), "x", warnings.append)
    assert "4xEDR for 2 links" in warnings[0]


def test_iblinkinfo_without_lids_is_paired_by_description_or_rejected():
    named, unnamed = load_fabric("fattree2 4"), Builder()
    for host, switch in (("a", "left"), ("b", "right")):
        unnamed.add_ca(host, description="localhost")
        unnamed.add_switch(switch, description="switch")
        unnamed.add_link(host, switch)
    unnamed = unnamed.build()
    named.lid[:] = unnamed.lid[:] = 0
    assert describe_graph(parse_strictly(format_fabric(named, "iblinkinfo")), False) == describe_graph(named, False)
    with pytest.raises(FileError, match="ambiguous"):
        parse_strictly(format_fabric(unnamed, "iblinkinfo"))


@pytest.mark.parametrize("format_name", ["iblinkinfo", "iblinkinfo -l", "net_dump"])
def test_switch_missing_from_dump_warns_and_is_not_a_host(format_name):
    builder = Builder()
    builder.add_ca("host")
    builder.add_link("host", "leaf")
    builder.add_switch("core", description="MF0;core:MQM8700/U1")
    builder.add_link("leaf", "core")
    lines = format_fabric(builder.build(), format_name).splitlines()
    warnings = []
    core_line_count = {"iblinkinfo": 2, "iblinkinfo -l": 1, "net_dump": 3}[format_name]
    fabric = parse_topology("\n".join(lines[:-core_line_count]), "x", warnings.append)
    assert (fabric.node_count, len(warnings)) == (2, 1)


def test_ibdm_systems_are_split_into_devices():
    fabric = parse_strictly(
        "# plan\nMQM9700 leaf CFG: main=4x\n P1 -4x-100G-> HCA_mlx5_1 dgx mlx5_0/P1\n P2 -> HCA_2 old U2/P2  # spare\n"
        " P3 -4x-FDR10G-> SW_36 S0002c90300aa0001 U1/P7\n P4 -1x-> MT23108 older P1\n"
    )
    remote_ports = [fabric.peer[find_port(fabric, f"leaf:{number}")] for number in range(1, 5)]
    names = [fabric.format_node(fabric.port_node[port]) for port in remote_ports]
    assert names == ["dgx mlx5_0", "old HCA-2", "S0002c90300aa0001", "older"]
    assert fabric.get_link_gbps(remote_ports).tolist() == [400, 100, 40, 25]
    assert fabric.node_guid[fabric.switches[1]] == 0x0002C90300AA0001


@given(SEEDS)
def test_own_subnet_list_gives_same_graph(seed):
    fabric = build_random_fabric(seed)
    text = b"".join(format_subnet_list(build_snapshot(fabric))).decode()
    assert describe_graph(parse_strictly(text)) == describe_graph(fabric)


def test_plan_cuts_node_by_lid_of_file(tmp_path):
    fabric = load_fabric("star 3")
    fabric.lid[fabric.get_ca_ports()] = 4000, 2, 3
    (path := tmp_path / "dump").write_text(format_fabric(fabric, "iblinkinfo"))
    by_lid, by_name = (
        CliRunner().invoke(main, ["plan", str(path), "--json", "--cut", name]).stdout for name in ("lid 4000", "host0")
    )
    assert json.loads(by_lid) == json.loads(by_name)


@pytest.mark.parametrize(("spec", "exit_code"), [("line 62", 0), ("line 63", 1), ("line 2000", 1)])
def test_plan_rejects_node_beyond_hop_limit(spec, exit_code):
    result = CliRunner().invoke(main, ["plan", spec])
    assert (result.exit_code, "63 hops" in result.output) == (exit_code, bool(exit_code))


def test_dumps_of_real_tools_give_same_graph(start_lab):
    builder = Builder("4xQDR")
    for index, rate in enumerate(("4xEDR", "1xSDR", "4xFDR", "4xHDR", "12xDDR")):
        builder.add_ca(f"host{index} HCA-1")
        builder.add_link(f"host{index} HCA-1", f"MF0;leaf{index % 2}:MQM8700/U1", rate)
    builder.add_link("host1 HCA-1", "MF0;leaf0:MQM8700/U1")
    builder.add_link("MF0;leaf0:MQM8700/U1", "MF0;leaf1:MQM8700/U1", "", 17, 26)
    lab = start_lab(format_topology(builder.build()))
    sm = lab.start_opensm("-D", "0x43")  # 0x40 enables the dump files
    sm.wait_for_line("SUBNET UP")
    expected = describe_graph(parse_strictly(lab.run("ibnetdiscover").stdout))
    assert len(expected[1]) == 14
    for command in (
        "iblinkinfo",
        "iblinkinfo -l",
        "iblinkinfo -p",
        "iblinkinfo -l --switches-only",
        "ibnetdiscover -p",
    ):
        assert describe_graph(parse_strictly(lab.run(*command.split()).stdout)) == expected, command
    switches_only = parse_strictly(lab.run("iblinkinfo", "--switches-only").stdout)
    assert len(switches_only.get_ca_ports()) == 6
    sm.stop()
    assert describe_graph(parse_strictly(next(lab.directory.rglob("opensm-subnet.lst")).read_text())) == expected
