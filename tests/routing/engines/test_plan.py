"""`ibweave plan`."""

import json
import re
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from ibweave.cli import main
from ibweave.config import loader
from ibweave.fabric.formats.writer import format_topology
from ibweave.fabric.name_lookup import find_node, find_port
from ibweave.fabric.source import load_fabric
from ibweave.routing.analysis.failure_impact import simulate_failure
from tests.routing.engines.support import copy_without, format_lft_dump, route_with_engines
from tests.routing.support import DEFAULT_CONFIG, get_isl_ports, load_and_route


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Return a function that runs the command on a spec or a Fabric, isolated from the system configuration."""
    monkeypatch.setattr(loader, "SEARCH_DIRECTORIES", (tmp_path,))
    (tmp_path / "partitions.conf").write_text("Default=0x7fff, ipoib : ALL=full ;")

    def run(fabric, *arguments, expect_failure=False):
        if not isinstance(fabric, str):
            (tmp_path / "fabric.net").write_text(format_topology(fabric, fabric.origin))
            fabric = tmp_path / "fabric.net"
        result = CliRunner().invoke(main, ["plan", *map(str, (fabric, *arguments))], catch_exceptions=False)
        assert bool(result.exit_code) == expect_failure, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def set_description(fabric, name, description):
    fabric.description[find_node(fabric, name)] = list(description.encode().ljust(64, b"\0"))


def test_configured_engine_is_used_or_rejection_is_printed(plan):
    assert plan("torus 5 1 1 1", "-R", "lash", "--json")["lanes"] == 2
    assert re.search(r"Warning: minhop.*auto.*credit loop", plan("torus 5 1 1 1", "-R", "minhop"))
    assert "NVIDIA" in plan("fattree2 4", "-R", "ar_ftree")


def test_compare_reports_metrics_per_engine(plan):
    rows = {row["engine"]: row for row in plan("torus 5 5 1 1", "--compare", "--json")}
    assert [rows[name]["credit_loop"] for name in ("auto", "minhop", "dfsssp")] == [False, True, False]
    assert rows["dfsssp"]["mean_hops"] == rows["minhop"]["mean_hops"] < rows["auto"]["mean_hops"]
    assert "fat tree" in rows["ftree"]["refusal"]
    assert [line.split()[0] for line in plan("line 2", "--compare", "-R", "dor").splitlines()] == [
        "engine",
        "auto",
        "dor",
    ]


def test_cut_reports_failure_impact(plan):
    report = plan("fattree2 8", "--cut", "leaf0:5", "--json")
    assert (report["cut_off"], report["after"]["unreachable"]) == ([], 0)
    assert report["after"]["max_link_routes"] > report["before"]["max_link_routes"]
    assert report["blocks_changed"] > 0
    assert re.search(r"3 .*host2.*host3.*host7", plan("fattree2 4", "--cut", "leaf1", "--cut", "host7"))


def test_rank_lists_most_critical_link_first(plan):
    fabric, routes = load_and_route("random 12 4 1 cut=0.4 seed=2")
    no_nodes = get_isl_ports(fabric)[:0]
    disconnected_counts = sorted(
        len(simulate_failure(fabric, DEFAULT_CONFIG, routes, link_port, no_nodes).disconnected_ports)
        for link_port in get_isl_ports(fabric)[:, None]
    )
    ranking = plan("random 12 4 1 cut=0.4 seed=2", "--rank", "2", "--json")
    assert [row["hosts_cut_off"] for row in ranking] == disconnected_counts[:-3:-1]
    assert disconnected_counts[-1] > 0
    (top_link,) = plan(copy_without(load_fabric("fattree2 8"), "leaf5 spine0", "leaf5 spine1"), "--rank", "1", "--json")
    assert "leaf5" in top_link["cable"]


def test_wiring_reports_cabling_errors(plan):
    fabric = load_fabric("fattree3 8")
    assert plan(fabric, "--wiring", "--json") == []
    first_port, second_port = (find_port(fabric, name) for name in ("leaf1-0:5", "leaf6-2:7"))
    fabric.connect_ports([first_port, second_port], fabric.peer[[second_port, first_port]])
    anomalies = plan(fabric, "--wiring", "--json")
    assert [anomaly["kind"] for anomaly in anomalies] == ["misplaced"] * 2
    (text,) = [anomaly["text"] for anomaly in anomalies if anomaly["text"].startswith('"leaf1-0"')]
    assert re.search(r'port 5 .*"spine6-2".*"spine1-0"', text)

    fabric = load_fabric("fattree2 8")
    ports = [find_port(fabric, name) for name in ("leaf1:5", "leaf2:6")]
    fabric.connect_ports(*fabric.peer[ports])
    fabric.connect_ports(*ports)
    assert (
        sorted(anomaly["kind"] for anomaly in plan(fabric, "--wiring", "--json")) == ["missing"] * 2 + ["sideways"] * 2
    )


@pytest.mark.parametrize("spec", ["fattree2 4", "torus 3 3 1 1", "star 2"])
def test_svg_has_every_isl_and_escapes_names(plan, tmp_path, spec):
    fabric = load_fabric(spec)
    set_description(fabric, fabric.format_node(fabric.switches[0]), "<script>&'")
    plan(fabric, "--svg", tmp_path / "load.svg")
    svg = ElementTree.parse(tmp_path / "load.svg")
    assert len(svg.findall(".//{*}path")) == len(get_isl_ports(fabric))
    assert "<script>&'" in [text.text for text in svg.findall(".//{*}text")]


def test_dumped_lfts_are_evaluated_unmodified(plan, tmp_path):
    fabric = load_fabric("torus 5 1 1 1")
    dump = tmp_path / "lfts.dump"
    routes = route_with_engines(fabric, "minhop", allow_credit_loops=True)
    dump.write_text(format_lft_dump(fabric, routes))
    report = plan(fabric, "--tables", dump, "--json")
    assert (report["dump"]["credit_loop"], report["dump"]["unreachable"]) == (True, 0)
    assert not report["ours"]["credit_loop"]
    routes.lfts[fabric.lid[find_port(fabric, "host2")]] = 255
    dump.write_text(format_lft_dump(fabric, routes))
    assert plan(fabric, "--tables", dump, "--json")["dump"]["unreachable"] == 5
    assert re.search(r'GUID.* 1 port.*"host2"', plan(fabric, "--tables", dump))


def test_host_order_lists_only_safe_compute_host_names(plan):
    fabric = load_fabric("fattree2 4 spine_hosts=1")
    set_description(fabric, "host1", "host0 HCA-2")
    set_description(fabric, "host2", "-oProxyCommand=x")
    set_description(fabric, "host3", "MT4123 ConnectX6 Mellanox Technologies")
    lines = plan(fabric, "--host-order").splitlines()
    assert sorted(line.split()[0] for line in lines) == ["#", "#", "host0", "host4", "host5", "host6", "host7"]
    assert len(plan(fabric, "--host-order", "--json")) == 8


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["pair"], "no switch"),
        (["fattree2 4", "--cut", "laef0"], "leaf0"),
        (["line 3", "--cut", "sw0:3"], "sw0.*no link"),
        (["torus 3 3 1 1", "--wiring"], "fat tree"),
        (["torus 3 3 1 1", "-R", "ftree,no_fallback"], "ftree.*fat tree"),
        (["line 2", "--wiring", "--compare"], "--compare.*--wiring"),
        (["line 2", "--tables", "absent.dump"], "absent.dump.*No such file"),
        (["line 2", "-a", "absent.txt"], "absent.txt.*No such file"),
        (["line 2", "--svg", "/dev/null/load.svg"], "load.svg.*Not a directory"),
    ],
)
def test_invalid_arguments_report_cause(plan, arguments, pattern):
    assert re.search(pattern, plan(*arguments, expect_failure=True))
