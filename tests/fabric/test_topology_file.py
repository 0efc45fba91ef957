import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.fabric.builder import Builder
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.formats.writer import format_topology
from ibweave.fabric.name_lookup import find_port
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import FileError
from ibweave.wire.smp import SwitchInfo
from tests.support.fabrics import list_links

SAMPLE = Path(__file__).with_name("sample.topo").read_text()
PORTS_FORMAT = """\
DR path slid 0; dlid 0; 0,1 -> new Switch {00aa000000000100} portnum 0 lid 0-0 ""
CA     7  1 0x00aa000000000201 4x DDR - SW     4  1 0x00aa000000000100 ( 'filer - left' - 'edge # 1' )
CA     8  2 0x00aa000000000202 4x QDR - SW     4  2 0x00aa000000000100 ( 'filer - left' - 'edge # 1' )
SW     4  1 0x00aa000000000100 4x DDR - CA     7  1 0x00aa000000000201 ( 'edge # 1' - 'filer - left' )
SW     4  3 0x00aa000000000100 4x ???                                    'edge # 1'
"""


def test_sample_is_parsed():
    fabric = parse_topology(SAMPLE, "x")
    assert fabric.format_port(fabric.origin) == '"filer #2 HCA-1" (0x00aa000000000200) port 2'
    assert fabric.get_link_gbps(
        [find_port(fabric, p) for p in ("edge-a:1", "edge-a:2", "edge-a:7", "edge-b:1")]
    ).tolist() == [
        200,
        400,
        40,
        10,
    ]
    assert fabric.port_guid[fabric.get_ca_ports()].tolist() == [0xAA000000000201, 0xAA000000000202, 0xAA000000000300]
    assert SwitchInfo.enhanced_port0.get_column(fabric.switch_info[fabric.switches]).tolist() == [1, 0]
    assert fabric.lid[fabric.get_end_ports()].tolist() == [1, 2, 3, 4, 5]
    assert fabric.format_node(3) == 'worker "one" 1xSDR'


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"=~=~= PuTTY log =~=~=\n[root@head ~]# ibnetdiscover\n[1]+ Done\n{text}[root@head ~]# ",
        lambda text: text.replace("\t", ""),
        lambda text: text.replace("\t", "   ").replace("\n", "\n\n  "),
        lambda text: text.replace("\nvendid", "\nNon-Chassis Nodes\n\nvendid"),
        lambda text: re.sub(r" lid \d+| lmc \d", "", text),
        lambda text: text.replace("switchguid=0xaa000000000110", "switchguid=0xaa000000000100"),
        lambda text: re.sub(r"(?m)^\[(\d)\]\t", r"[\1](\1)\t", text),
        lambda text: text.replace("[7]", "[7][ext 3]"),
        lambda text: text * 2,
    ],
)
def test_pasted_dump_parses_to_same_fabric(transform, tmp_path):
    (path := tmp_path / "dump").write_bytes(transform(SAMPLE).encode())
    assert list_links(load_fabric(str(path))) == list_links(parse_topology(SAMPLE, "x"))


def test_link_to_undefined_node_warns():
    warnings = []
    fabric = parse_topology(SAMPLE[: SAMPLE.index("caguid=0xaa000000000300")], "x", warnings.append)
    assert len(fabric.get_linked_ports()) == 6
    assert "H-00aa000000000300" in warnings[0]


def test_ibnetdiscover_ports_format_is_parsed():
    fabric = parse_topology(PORTS_FORMAT, "x")
    assert [fabric.format_node(node) for node in range(fabric.node_count)] == ["filer - left", "edge # 1"]
    assert fabric.get_link_gbps(fabric.get_ca_ports()).tolist() == [20, 40]
    assert (fabric.node_guid[0], fabric.port_count) == (0xAA000000000200, 3 + 4)


def test_ibsim_format_is_parsed():
    fabric = parse_topology('Switch 4 "core"\n[3] "one"[1]\n\nHca 2 "one"\n[1] "core"[3]\n', "x")
    assert fabric.peer[find_port(fabric, "one")] == find_port(fabric, "core:3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "x: .*ibnetdiscover"),
        (SAMPLE[: SAMPLE.index("000110")], r"x:13: .*`\[\d\]"),
        (SAMPLE[SAMPLE.index("[1]") :], "x:1: .*Switch or Ca"),
        (SAMPLE.replace('110"[8]', '110"[6]'), "x:21: .*line 13"),
        (SAMPLE.replace("Switch\t8", "Switch\t7"), "x:13: .* port 8 .*7 ports"),
        (SAMPLE.replace("Switch\t8", "Switch\t800"), "x:10: 800 .*254"),
        (SAMPLE.replace("4xHDR", "4xZDR"), "x:11: '4xZDR'"),
        ('Ca 1 "lonely"', "x: .*no link"),
    ],
)
def test_invalid_file_error_has_line_number(text, message):
    with pytest.raises(FileError, match=message):
        parse_topology(text, "x")


@given(st.integers(0, len(SAMPLE)), st.integers(0, 40), st.text('[]()"#x019 \n', max_size=5))
def test_corrupted_file_gives_consistent_fabric_or_file_error(start, length, inserted):
    try:
        fabric = parse_topology(SAMPLE[:start] + inserted + SAMPLE[start + length :], "x")
    except FileError:
        return
    ports = fabric.get_linked_ports()
    assert (fabric.peer[fabric.peer[ports]] == ports).all()


@given(st.text(max_size=70) | st.just('x"\n[2] "evil"[1]\nSwitch 2 "evil" w=9'))
def test_node_description_cannot_inject_links(description):
    builder = Builder()
    builder.add_ca("host", description=description)
    builder.add_link("host", "switch", "2xHDR")
    fabric = builder.build()
    reparsed = parse_topology(format_topology(fabric), "x")
    assert reparsed.node_guid.tolist() == fabric.node_guid.tolist()
    assert reparsed.peer.tolist() == fabric.peer.tolist()
    assert reparsed.get_link_gbps(reparsed.get_ca_ports()).tolist() == [100]
