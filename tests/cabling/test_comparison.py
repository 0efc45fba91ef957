import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.cabling.port_labels import parse_switch_port
from ibweave.cabling.rails import describe_rail_errors
from ibweave.fabric.compare import diff_topologies
from ibweave.fabric.name_lookup import find_port
from ibweave.util.errors import OperatorError
from tests.cabling.support import (
    HCA_NAMES,
    HEADER,
    build_fabric,
    find_differences,
    get_switch_description,
    list_rows,
    rotate_plugs,
    summarize,
)


def cut_links(fabric, *names):
    fabric.disconnect_ports(np.array([find_port(fabric, name) for name in names]))


@pytest.mark.parametrize(
    "format_host",
    [
        lambda host, rail: [f"{host} {HCA_NAMES[rail]}", "1"],
        lambda host, rail: [host.upper(), f"{HCA_NAMES[rail]}/1"],
        lambda host, rail: [f"{host}.example.org", HCA_NAMES[rail]],
        lambda host, rail: [host, f"Rail {rail}"],
        lambda host, rail: [host, f"rail{rail + 1}"],
        lambda host, rail: [host, str(rail + 1)],
        lambda host, rail: [host, f"ib{rail}"],
    ],
)
def test_host_notations_find_the_same_swap(format_host):
    rows = list_rows()
    for row in rows[:24]:
        row[1:3] = format_host(row[1], HCA_NAMES.index(row[2]))
    fabric = build_fabric()
    assert not find_differences(fabric, rows)
    rotate_plugs(fabric, "LEAF-3:1", "LEAF-0:6")
    assert summarize(find_differences(fabric, rows)) == [("swapped", "K0003", "K0020")]


def test_absent_hca_does_not_renumber_rails():
    rows = [[*row[:2], "1", *row[3:], HCA_NAMES.index(row[2])] for row in list_rows()[:24]]
    fabric = build_fabric(renamed={"node0 mlx5_0": "MT4129 ConnectX7 Mellanox Technologies"})
    differences = summarize(find_differences(fabric, rows, [*HEADER, "Rail"]))
    assert differences == [("unverified", "K0000")] + [("extra",)] * 16


@pytest.mark.parametrize(
    ("label", "port_count", "expected"),
    [("P7", 40, 7), ("1/7", 41, 7), ("IB1/17/2", 65, 34), ("17/1", 64, 33), ("1/2", 65, 2), ("sw72p2", 145, 144),
     ("1/7/2", 81, 14), ("IB1/2", 81, 3), ("1/2/1/2", 129, 6)],
)  # fmt: skip
def test_cage_label_gives_port_number(label, port_count, expected):
    assert parse_switch_port(label, port_count) == expected


@pytest.mark.parametrize(
    ("label", "port_count", "cause"),
    [
        ("1/2", 81, "2 or 3"),
        ("1/17", 65, "no port"),
        ("4/1", 40, "no port"),
        ("0", 40, "no port"),
        ("4-Jan", 65, "date"),
    ],
)
def test_ambiguous_or_invalid_label_is_rejected(label, port_count, cause):
    with pytest.raises(OperatorError, match=cause):
        parse_switch_port(label, port_count)


def test_invalid_rows_do_not_hide_other_differences():
    rows = [*list_rows(), ["K9000", "SPINE-0", "60", "LEAF-0", "1", ""], ["K9001", "SPINE-0", "99", "LEAF-0", "9", ""]]
    differences = find_differences(build_fabric(slow_label="K0030"), rows)
    assert summarize(differences) == [("invalid", "K9000"), ("invalid", "K9001"), ("slow", "K0030")]


def test_cable_listed_from_both_ends_is_one_cable():
    rows = list_rows()
    rows += [[row[0], *row[3:5], *row[1:3], row[5]] for row in rows]
    assert summarize(find_differences(build_fabric(slow_label="K0001"), rows)) == [("slow", "K0001")]


def test_replaced_switch_is_one_difference_and_its_cables_are_still_checked():
    fabric = build_fabric(renamed={get_switch_description("LEAF-1"): get_switch_description("switch-4f2a")})
    assert summarize(find_differences(fabric)) == [("replaced",)]
    rotate_plugs(fabric, "switch-4f2a:1", "switch-4f2a:2")
    assert summarize(find_differences(fabric)) == [("replaced",), ("swapped", "K0001", "K0005")]


def test_exchanged_switches_are_two_differences():
    first, second = map(get_switch_description, ("LEAF-1", "LEAF-2"))
    assert summarize(find_differences(build_fabric(renamed={first: second, second: first}))) == [("replaced",)] * 2


def test_absent_switch_is_one_difference():
    fabric = build_fabric()
    ports = fabric.get_node_ports(fabric.port_node[[find_port(fabric, "SPINE-1")]])
    fabric.disconnect_ports(ports)
    fabric.present[ports] = False
    (difference,) = find_differences(fabric)
    assert (difference.kind, len(difference.labels)) == ("missing", 8)


def test_moved_and_missing_cables():
    fabric = build_fabric()
    cut_links(fabric, "LEAF-0:1", "LEAF-0:33")
    fabric.connect_ports(find_port(fabric, "node0 mlx5_0"), wrong_port := find_port(fabric, "LEAF-0:20"))
    differences = find_differences(fabric)
    assert summarize(differences) == [("moved", "K0000"), ("missing", "K0024")]
    assert differences[0].ports[0] == wrong_port


def test_host_with_the_name_of_a_switch_does_not_hide_it():
    differences = find_differences(build_fabric(renamed={"node0 mlx5_0": "LEAF-2"}))
    assert summarize(differences) == [("moved", "K0000")]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 39), min_size=2, max_size=3, unique=True), st.randoms(use_true_random=False))
def test_following_the_instructions_repairs_the_fabric(indexes, random):
    fabric, rows = build_fabric(), list_rows()
    rotate_plugs(fabric, *(f"{rows[index][3]}:{rows[index][4]}" for index in indexes))
    random.shuffle(rows)
    differences = find_differences(fabric, rows)
    assert sorted(label for each in differences for label in each.labels) == sorted(f"K{i:04}" for i in indexes)
    for difference in differences:
        if swap := re.fullmatch(r"swap \w+ and \w+ at (.*) and (.*)", difference.text):
            rotate_plugs(fabric, *swap.groups())
        else:
            target, anchor = re.fullmatch(
                r"move \w+ from .* to (.*); its other end is at (.*)", difference.text
            ).groups()
            fabric.connect_ports(find_port(fabric, target), find_port(fabric, anchor))
    assert np.array_equal(fabric.peer, build_fabric().peer)


def test_hcas_swapped_between_rails_need_no_plan():
    fabric = build_fabric()
    cut_links(fabric, "LEAF-0:5")
    assert not list(describe_rail_errors(fabric))
    rotate_plugs(fabric, "node2 mlx5_3", "node2 mlx5_10")
    (text,) = describe_rail_errors(fabric)
    assert sorted(re.findall(r'"(.*?)"', text)) == ["node2 mlx5_10", "node2 mlx5_3"]
    rotate_plugs(fabric, "node0 mlx5_0", "node1 mlx5_9")
    assert len(list(describe_rail_errors(fabric))) == 3


def test_topology_with_short_names_and_placeholder_guids_matches():
    expected = build_fabric(renamed={get_switch_description(f"LEAF-{rail}"): f"LEAF-{rail}" for rail in range(4)})
    expected.node_guid += 16
    assert not list(diff_topologies(expected, build_fabric()))
