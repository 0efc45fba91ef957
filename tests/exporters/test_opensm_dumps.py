import re

import numpy as np
import pytest

from ibweave.config.configuration import Configuration
from ibweave.config.parsers.routing_files import parse_lft_dump
from ibweave.exporters.opensm_dumps import DUMPS, write_dumps
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.multicast import compute_tree_masks
from tests.support.snapshots import build_snapshot


def build_routed_snapshot(shape):
    fabric = load_fabric(shape)
    routes, hosts = plan_routes(fabric, Configuration.from_options(), fabric.present), fabric.get_ca_ports()
    groups = [compute_tree_masks(fabric, routes, members, hosts[:0]) for members in (hosts, hosts[1::3], hosts[-2:])]
    return build_snapshot(fabric, routes, np.stack(groups))


def run_ibdmchk(reference_tools, snapshot, directory):
    write_dumps(snapshot, directory)
    files = [directory / name for name in ("opensm-subnet.lst", "opensm.fdbs", "opensm.mcfdbs")]
    return reference_tools.run("ibdmchk", "-a", "-M", "-s", files[0], "-f", files[1], "-m", files[2]).stdout


@pytest.mark.parametrize("shape", ["fattree2 8", "fattree3 6 cut=0.05", "torus 3 3 3 1"])
def test_ibdmchk_finds_all_paths_and_no_credit_loop(reference_tools, tmp_path, shape):
    snapshot = build_routed_snapshot(shape)
    report, hosts = run_ibdmchk(reference_tools, snapshot, tmp_path), len(snapshot.fabric.get_ca_ports())
    assert f"Scanned:{hosts * (hosts - 1)} CA to CA paths" in report
    assert re.search(rf"Group:0xC000 has:\d+ switches and:{hosts} ", report)
    assert "no credit loops found" in report
    assert "-E-" not in report


def test_ibdmchk_detects_missing_route(reference_tools, tmp_path):
    snapshot = build_routed_snapshot("fattree2 8")
    snapshot.routes.lfts[snapshot.fabric.lid[snapshot.local_port]] = 255
    assert "-E- Found 31 missing paths" in run_ibdmchk(reference_tools, snapshot, tmp_path)


def test_hop_counts_match_lfts(tmp_path):
    snapshot = build_routed_snapshot("torus 5 3 1 1")
    fabric, lfts = snapshot.fabric, snapshot.routes.lfts
    write_dumps(snapshot, tmp_path)
    sections = (tmp_path / "opensm.fdbs").read_text().split("dump_ucast_routes: ")[1:]
    detour_count = 0
    for switch, section in zip(fabric.switches, sections, strict=True):
        lines = re.findall(r"^0x(\w+) : (\d+)  : (\d+)   : (?:yes|No (\d+) hop)", section, re.M)
        assert len(lines) == snapshot.routes.top_lid
        for lid, port, hops, min_hops in lines:
            node, hop_count, row = switch, 0, lfts[int(lid, 16)]
            while fabric.switch_index[node] >= 0 and (number := row[fabric.switch_index[node]]):
                node, hop_count = fabric.port_node[fabric.peer[fabric.first_port[node] + number]], hop_count + 1
            assert (int(port), int(hops)) == (row[fabric.switch_index[switch]], hop_count)
            assert int(min_hops or -1) < hop_count
            detour_count += bool(min_hops)
    assert detour_count, "no route on a ring of five can be loop-free and always shortest"


def test_dumps_parse_with_delimiters_in_node_description(reference_tools, tmp_path):
    snapshot = build_routed_snapshot("fattree2 4")
    fabric = snapshot.fabric
    fabric.description = fabric.description.copy()  # the snapshot's is read-only
    fabric.description[[0, -1], :28] = np.frombuffer(b"x} LID:0001 }'):\n0x0001 009\x1b", np.uint8)
    assert "Scanned:56 CA to CA paths" in run_ibdmchk(reference_tools, snapshot, tmp_path)
    assert all(line.isprintable() for name in DUMPS for line in (tmp_path / name).read_text().split("\n"))
    tables = parse_lft_dump((tmp_path / "opensm-lfts.dump").read_text(), tmp_path)
    for index, switch in enumerate(fabric.switches):
        ports = tables[int(fabric.node_guid[switch])].ports
        assert list(ports) == snapshot.routes.lfts[1 : snapshot.routes.top_lid + 1, index].tolist()


def test_back_to_back_cas_dump_only_one_link(tmp_path):
    write_dumps(build_snapshot(load_fabric("pair")), tmp_path)
    assert [len((tmp_path / name).read_text().splitlines()) for name in DUMPS] == [2, 0, 0, 0]
