"""Tests of the small file parsers, and of the properties that all parsers share."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config.diagnostics import MAX_ERRORS, Diagnostics
from ibweave.config.parsers import routing_files
from ibweave.config.parsers.node_name_map import parse_node_name_map
from ibweave.config.parsers.opensm_conf import ExplicitSettings
from ibweave.config.parsers.qos_policy_conf import parse_qos_policy
from ibweave.config.parsers.torus_conf import Seed, SeedLink, parse_torus
from ibweave.config.partitions import parse_partitions
from ibweave.util.errors import FileError
from ibweave.util.files import read_text

SAMPLES = Path(__file__).parent / "samples"
LEAF, SPINE = 0x0002C90200000001, 0x0002C90200000002


def parse_config(text, path):
    explicit, diagnostics = ExplicitSettings(), Diagnostics(path)
    explicit.parse_file(text, diagnostics)
    explicit.check_unsupported_keys()
    diagnostics.raise_errors()
    return explicit.values


def parse_lfts_as_lists(text, path):
    tables = routing_files.parse_lft_dump(text, path)
    return {switch: [column.tolist() for column in table] for switch, table in tables.items()}


PARSERS = {
    "opensm.conf": parse_config,
    "partitions.conf": parse_partitions,
    "qos-policy.conf": parse_qos_policy,
    "names.map": lambda text, path: parse_node_name_map(text, Diagnostics(path)),
    "roots.txt": routing_files.parse_guids,
    "weights.txt": routing_files.parse_hop_weights,
    "port-order.txt": routing_files.parse_port_order,
    "torus-2QoS.conf": parse_torus,
    "lfts.dump": parse_lfts_as_lists,
}


def parse_sample(name):
    return PARSERS[name](read_text(SAMPLES / name), name)


def test_node_names_may_be_quoted_unquoted_or_missing():
    assert parse_sample("names.map") == {LEAF: "leaf #1", SPINE: "spine a"}


def test_routing_files_are_parsed():
    assert parse_sample("roots.txt") == (LEAF, SPINE)
    assert parse_sample("weights.txt") == {(LEAF, 3): 10, (SPINE, 4): 20}
    assert parse_sample("port-order.txt") == {LEAF: (3, 1, 2)}
    assert routing_files.parse_ids("0x12 0x7", "f") == {0x12: 7}
    assert routing_files.parse_ignored_ports("0x12 7", "f") == ((0x12, 7),)


def test_lft_dumps_of_opensm_and_ibroute_are_parsed():
    host = 0x0002C90300000003
    assert parse_sample("lfts.dump") == {LEAF: [[1, 3], [0, 10], [LEAF, host]], SPINE: [[3, 4], [2, 1], [host, 0]]}
    with pytest.raises(FileError, match="f:9: '0x0004 300'"):
        parse_lfts_as_lists((SAMPLES / "lfts.dump").read_text().replace("0x0004 001", "0x0004 300"), "f")
    with pytest.raises(FileError, match="f:5: 'Unikast"):
        parse_lfts_as_lists((SAMPLES / "lfts.dump").read_text().replace("Unicast lids [0x0", "Unikast lids [0x0"), "f")


def test_torus_conf_is_parsed():
    torus = parse_sample("torus-2QoS.conf")
    assert (torus.radix, torus.wraps, torus.port_order) == ((4, 3, 1), (True, False, True), (7, 5))
    assert torus.seeds[1] == Seed((SeedLink(0, 1, 0x15, 0x16), SeedLink(1, 1, 0x15, 0x19)), (-1, 0, 0))
    with pytest.raises(FileError, match="yp_link"):
        parse_torus("mesh 2 2 1\nxp_link 1 2", "f")


@pytest.mark.parametrize("name", PARSERS)
def test_bom_crlf_and_white_space_do_not_change_result(name, tmp_path):
    text = (SAMPLES / name).read_text()
    lines = [f"\t{line.replace('  ', chr(9))} " for line in text.splitlines()]
    (tmp_path / name).write_bytes(("\ufeff# Banner\r\n" + "\r\n\r\n".join(lines)).encode())
    assert PARSERS[name](read_text(tmp_path / name), name) == parse_sample(name)


@pytest.mark.parametrize("name", ["roots.txt", "torus-2QoS.conf", "lfts.dump"])
def test_parsing_is_case_insensitive(name):
    assert PARSERS[name]((SAMPLES / name).read_text().upper(), name) == parse_sample(name)


def test_parser_aborts_after_max_errors():
    with pytest.raises(FileError) as caught:
        routing_files.parse_guids("word\n" * 10_000, "f")
    assert len(caught.value.errors) == MAX_ERRORS + 1


INSERTIONS = st.sampled_from([*'\n ,;:=#"-0x', "", "0x", "9" * 5000, "²", "mgid=", "(null)"]) | st.text(max_size=4)


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=3 * settings().max_examples)
@given(edits=st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 30), INSERTIONS), min_size=1, max_size=6))
def test_corrupted_text_raises_only_file_errors(name, edits):
    text = (SAMPLES / name).read_text()
    for offset, length, insertion in edits:
        offset %= len(text) + 1
        text = text[:offset] + insertion + text[offset + length :]
    with suppress(FileError):
        PARSERS[name](text, name)
