import pytest
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.fabric.builder import Builder
from ibweave.fabric.generators import generate_fabric
from ibweave.fabric.host_list import MAX_NAMES, expand_host_list
from ibweave.fabric.hosts import align_rails, get_rails, group_nodes_by_host, parse_host_name
from ibweave.fabric.model import NONE
from ibweave.fabric.name_lookup import find_port, resolve_names
from ibweave.util.errors import OperatorError


def build_star(*descriptions):
    builder = Builder()
    builder.add_switch("sw0")
    for index in range(len(descriptions)):
        builder.add_link("sw0", builder.add_ca(f"ca{index}").description)
    fabric = builder.build()
    fabric.names = dict(zip(fabric.node_guid[1:].tolist(), descriptions, strict=True))
    return fabric


def list_descriptions(fabric, text):
    return [fabric.format_node(node) for node, _ in resolve_names(fabric, text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("login1,dgx[009-010]", "login1 dgx009 dgx010"),
        ("n[7,1-2], n5,n1,", "n7 n1 n2 n5"),
        ("r[2,1]n[8-12/2]-ib", "r2n8-ib r2n10-ib r2n12-ib r1n8-ib r1n10-ib r1n12-ib"),
    ],
)
def test_host_list_keeps_written_order(text, expected):
    assert expand_host_list(text) == expected.split()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sets(st.from_regex(r"(a|r[12]n)[0-9]{1,3}(-ib)?", fullmatch=True), min_size=1, max_size=30))
def test_host_list_expands_what_clustershell_folds(names):
    assert set(expand_host_list(str(NodeSet(",".join(names), resolver=RESOLVER_NOGROUP)))) == names


@pytest.mark.parametrize(
    "text",
    ["", ",", "n[1-", "n1]", "n[[1]]", "n[]", "n[3-1]", "n[a]", "n[01-100]", "n[1-9/0]", "n" * 201, "n," * 100_001,
     f"n[0-{MAX_NAMES}]", "n[1-999999999999]", "n[1-999]m[1-999]", "n[1-30000],m[1-30000]", "[" * 100_000],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_invalid_or_oversized_host_list_is_rejected(text):
    with pytest.raises(OperatorError):
        expand_host_list(text)


@pytest.mark.parametrize(
    "description",
    ["localhost mlx5_0", "LocalHost.localdomain HCA-1", "(none) mlx5_0", "mlx5_0", "HCA-1", "0x0002c90300000002",
     "MT4123 ConnectX6 Mellanox Technologies", "Mellanox Technologies Aggregation Node", "-oProxyCommand=x"],
)  # fmt: skip
def test_placeholder_is_not_a_host_name(description):
    assert parse_host_name(description) is None


def test_host_selects_all_its_cas_in_rail_order():
    fabric = build_star("cn1 mlx5_1", "CN1 mlx5_0", "cn2.example.org mlx5_0", "cn10 mlx5_0")
    assert list_descriptions(fabric, "cn[2,1],sw0") == ["cn2.example.org mlx5_0", "CN1 mlx5_0", "cn1 mlx5_1", "sw0"]
    assert list_descriptions(fabric, "cn1 mlx5_1") == ["cn1 mlx5_1"]
    assert fabric.format_node(fabric.port_node[find_port(fabric, "cn1")]) == "CN1 mlx5_0"
    assert resolve_names(fabric, "sw0[2]") == [(0, 2)]
    assert resolve_names(fabric, "sw0:[2-3]") == [(0, 2), (0, 3)]


@pytest.mark.parametrize(
    "descriptions",
    [("localhost mlx5_0", "localhost mlx5_1"), ("cn mlx5_0", "cn mlx5_0"), ("cn.a mlx5_0", "cn.b mlx5_1")],
)
def test_different_machines_are_not_merged(descriptions):
    with pytest.raises(OperatorError, match="matches 2 nodes"):
        resolve_names(build_star(*descriptions), descriptions[0].split()[0].split(".")[0])


def test_replaced_ca_is_omitted_and_down_ca_is_kept():
    fabric = build_star("cn1 mlx5_0", "cn1 mlx5_0", "cn1 mlx5_1")
    fabric.present[fabric.get_node_ports(fabric.port_node[fabric.get_ca_ports()[[0, 2]]])] = False
    assert resolve_names(fabric, "cn1") == [(2, NONE), (3, NONE)]


def test_missing_rail_does_not_shift_the_others():
    fabric = build_star("a mlx5_1", "b mlx5_0", "b mlx5_1", "c HCA-1")
    ports = fabric.get_ca_ports().tolist()
    hosts = [get_rails(fabric, nodes).tolist() for nodes in group_nodes_by_host(fabric).values()]
    assert align_rails(fabric, hosts) == [[NONE, ports[0]], ports[1:3], [ports[3], NONE]]


def test_rails_are_in_numeric_order():
    fabric = build_star("a mlx5_10", "a mlx5_2")
    assert [fabric.format_node(node) for node in group_nodes_by_host(fabric)["a"]] == ["a mlx5_2", "a mlx5_10"]


def test_rail_optimised_generator_connects_each_rail_to_its_own_leaf():
    fabric = generate_fabric("rails 2 4 3")
    hosts = group_nodes_by_host(fabric)
    assert len(hosts) == 8
    leaves = [fabric.format_node(node) for node in fabric.port_node[fabric.peer[get_rails(fabric, hosts["host5"])]]]
    assert leaves == ["leaf1-0", "leaf1-1", "leaf1-2"]
    assert len(fabric.switches) == 2 * 3 + 4
