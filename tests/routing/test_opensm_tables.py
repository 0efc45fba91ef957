"""Import of the LFTs that OpenSM wrote on ibsim."""

import numpy as np
import pytest

from ibweave.config.parsers.routing_files import parse_lft_dump
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import import_routes
from ibweave.routing.deadlock.verify import find_multicast_loop
from ibweave.routing.model.result import create_empty_lfts
from ibweave.routing.multicast import compute_tree_masks
from tests.routing.support import DEFAULT_CONFIG, ReferenceTracer, compute_routes, get_isl_ports


def load_opensm_lfts(lab, engine, fabric):
    """Return OpenSM's LFTs, and copy its LID assignment into `fabric`."""
    opensm = lab.start_opensm("-R", engine, "-D", "0x43")
    opensm.wait_for_line("SUBNET UP")
    opensm.stop()
    path = opensm.directory / "opensm-lfts.dump"
    dumped = parse_lft_dump(path.read_text(), path)
    end_ports = fabric.get_end_ports()
    lids = {int(guid): lid for dump in dumped.values() for guid, lid in zip(dump.port_guids, dump.lids, strict=True)}
    fabric.lid[end_ports] = [lids[guid] for guid in fabric.port_guid[end_ports].tolist()]
    lfts = create_empty_lfts((fabric.lid.max() // 64 + 1) * 64, len(fabric.switches))
    for switch, guid in enumerate(fabric.node_guid[fabric.switches].tolist()):
        lfts[dumped[guid].lids, switch] = dumped[guid].ports
    return lfts


@pytest.mark.parametrize(
    ("spec", "engine"),
    [
        ("fattree2 8", "minhop"),
        ("fattree2 8", "ftree"),
        ("fattree3 6", "ftree"),
        ("fattree3 6", "updn"),
        ("fattree3 6", "minhop"),
    ],
)
def test_opensm_lfts_are_imported_unless_they_have_loop(start_lab, spec, engine):
    fabric = load_fabric(spec)
    current_lfts = load_opensm_lfts(start_lab(fabric), engine, fabric)
    ca_ports = fabric.get_ca_ports()
    routes = import_routes(fabric, DEFAULT_CONFIG, fabric.present, current_lfts)
    assert (routes is None) == ReferenceTracer(fabric).has_loop(current_lfts)
    if routes is None:
        return
    assert np.array_equal(routes.lfts[current_lfts != 255], current_lfts[current_lfts != 255])
    for port in np.random.default_rng(0).choice(get_isl_ports(fabric), 3):
        assert ReferenceTracer(fabric).delivers_all_lids(routes.lfts)
        assert not len(
            find_multicast_loop(
                routes.graph, routes.verification, [compute_tree_masks(fabric, routes, ca_ports, ca_ports[:0])]
            )
        )
        fabric.disconnect_ports(np.array([port]))
        routes = compute_routes(fabric, routes)
