import pytest

from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.formats.writer import format_topology
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import OperatorError
from tests.support.fabrics import list_links


@pytest.mark.parametrize(
    ("spec", "switch_count", "ca_count", "isl_count"),
    [
        ("pair", 0, 2, 0),
        ("star 5", 1, 5, 0),
        ("line 4 2", 4, 8, 3),
        ("fattree2 8", 12, 32, 32),
        ("FatTree2 8 spine_hosts=2", 12, 40, 32),
        ("fattree3 4", 20, 16, 32),
        ("fattree3 4 2", 12, 8, 16),
        ("torus 4 2 1 1", 8, 8, 12),
        ("hyperx 4 3 1 1", 12, 12, 30),
        ("dragonfly 2 1 1", 6, 6, 6),
        ("random 10 4 1 link=4xXDR", 10, 10, 20),
        ("fattree2 4 cut=1", 6, 8, 0),
    ],
)
def test_generated_topology_survives_round_trip(spec, switch_count, ca_count, isl_count):
    fabric = load_fabric(spec)
    linked_ports = fabric.get_linked_ports()
    actual_isl_count = (
        fabric.is_switch_port(linked_ports) & fabric.is_switch_port(fabric.peer[linked_ports])
    ).sum() // 2
    assert (len(fabric.switches), len(fabric.get_ca_ports()), actual_isl_count) == (switch_count, ca_count, isl_count)
    reparsed = parse_topology(format_topology(fabric), "x")
    assert list_links(reparsed) == list_links(fabric)
    assert reparsed.format_port(reparsed.origin).startswith('"host0"')


def test_seed_determines_removed_links():
    remaining_links = list_links(load_fabric("fattree2 8 cut=0.3 seed=2"))
    assert (
        remaining_links
        == list_links(load_fabric("fattree2 8 --cut 0.3 --seed=2"))
        != list_links(load_fabric("fattree2 8 cut=0.3"))
    )
    assert remaining_links.items() < list_links(load_fabric("fattree2 8")).items()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "''.*star HOSTS"),
        ("fattree 8", "fattree2 RADIX"),
        ("fattree3", r"fattree3 RADIX \[PODS\]"),
        ("fattree2 0", "'fattree2 0'.*fattree2 RADIX"),
        ("fattree2 -4", "'fattree2 -4'.*fattree2 RADIX"),
        ("fattree2 8 cut=2", "cut=2'.*cut=FRACTION"),
        ("fattree2 8 cat=1", "cat=1'.*cut=FRACTION"),
        ("star 2 link=fast", "'fast'.*SDR"),
        ("star 255", "sw0.*254 ports"),
        ("torus 9999 9999 9999 0", "10,000 switches"),
    ],
)
def test_invalid_spec_error_has_usage_or_limit(spec, message):
    with pytest.raises(OperatorError, match=message):
        load_fabric(spec)
