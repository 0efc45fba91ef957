import pytest

from ibweave.fabric.builder import Builder
from ibweave.fabric.name_lookup import find_port
from ibweave.util.errors import OperatorError


@pytest.fixture(scope="module")
def fabric():
    builder = Builder()
    builder.add_switch("MF0;Edge-1:X8/U1", guid=0xAA00000000000100)
    builder.add_ca("gpu7 mlx5_0", guid=0xAA00000000000200)
    builder.add_ca("gpu7 mlx5_1")
    builder.add_ca("filer HCA-1", guid=0xAA00000000000300, ports=2)
    for host in ("gpu7 mlx5_0", "gpu7 mlx5_1"):
        builder.add_link(host, "MF0;Edge-1:X8/U1")
    builder.add_link("filer HCA-1", "MF0;Edge-1:X8/U1", local_port_number=2)
    return builder.build()


@pytest.mark.parametrize(
    ("texts", "node", "number"),
    [
        (["edge-1", "MF0;Edge-1:X8/U1", "1", "0xAA00000000000100", "S-aa00000000000100"], 0, 0),
        (["edge-1:3", "edge-1/3", "Edge-1[3]", "edge-1 port 3", '"edge-1" 3', "lid 1:3", "0xaa00000000000100/3"], 0, 3),
        ([" GPU7  mlx5_0 ", "lid 2", "0x2", "aa00:0000:0000:0201"], 1, 1),
        (["filer", "0xaa00000000000300", "0xaa00000000000302"], 3, 2),
    ],
)
def test_find_port_accepts_each_name_format(fabric, texts, node, number):
    assert {find_port(fabric, text) for text in texts} == {fabric.first_port[node] + number}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu7:1", "2 nodes.*mlx5_0.*mlx5_1"),
        ("filr:1", "'filr:1'.* filer"),
        ("filer:3", "2 ports.*port 3"),
        ("filer:0", "2 ports.*port 0"),
        ("lid 99", "'lid 99'"),
        ("", "''"),
    ],
)
def test_lookup_error_names_input_and_alternatives(fabric, text, message):
    with pytest.raises(OperatorError, match=message):
        find_port(fabric, text)
