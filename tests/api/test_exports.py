import json
import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ibweave.fabric.compare import diff_topologies
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.name_lookup import find_port
from ibweave.fabric.source import load_fabric
from ibweave.sim.clock import run_virtual
from tests.api.support import start_subnet_with_api

ALERT_RULES_PATH = Path(__file__).parents[2] / "packaging" / "alerts.yml"
HOSTILE_DESCRIPTIONS = [
    b'<b onclick="x">&amp;"} 1\nfake 2 \\',
    b"\x1b[2J\x07\r\xff\xe2\x80\xae,Switches=x $(x)",
    b'"\n[1] "S-1"[2]',
]


def fetch_with_hostile_descriptions(*paths):
    async def fetch_paths():
        subnet, api = await start_subnet_with_api()
        for node, name in zip(("host1", "leaf1", "host2"), HOSTILE_DESCRIPTIONS, strict=True):
            subnet.sim.set_node_description(node, name)
        await api.inject_fault("spine0:2", "errors")
        await api.inject_fault("spine1:3", "degrade")
        await subnet.wait_until_idle(6)
        return [await api.get_text(path) for path in paths]

    return run_virtual(fetch_paths())


def test_promtool_accepts_the_metrics_and_the_rules(reference_tools):
    (metrics,) = fetch_with_hostile_descriptions("/metrics")
    assert reference_tools.run("promtool", "check", "metrics", input=metrics).returncode == 0
    assert reference_tools.run("promtool", "check", "rules", ALERT_RULES_PATH).returncode == 0
    assert set(re.findall(r"ibweave_\w+", ALERT_RULES_PATH.read_text())) <= set(
        re.findall(r"^(?:# TYPE )?(ibweave_\w+)", metrics, re.M)
    )
    assert re.search(
        r'^ibweave_port_symbol_errors_total\{node="spine0",.*port="2",peer="\\\\x1b.*\} [1-9]', metrics, re.M
    )
    assert all(line.startswith(("# ", "ibweave_")) and line.isprintable() for line in metrics.splitlines())


def get_annotations(alert, labels):
    """Return the annotations of `alert` in the rules file, with `labels` substituted."""
    rule = ALERT_RULES_PATH.read_text().partition(f"- alert: {alert}\n")[2].partition("- alert:")[0]
    rule = re.sub(r"{{ \$labels\.(\w+) }}", lambda match: labels[match[1]], rule)
    return dict(re.findall(r'^ +(summary|description): "(.*)"$', rule, re.M))


def test_alert_rules_fire(reference_tools, tmp_path):
    def build_rule_test(series, values, alert, labels, annotations):
        expected = [{"exp_labels": labels, "exp_annotations": annotations}]
        inputs = [{"series": name, "values": value} for name, value in zip(series, values, strict=True)]
        checks = [{"eval_time": "10m", "alertname": alert, "exp_alerts": expected}]
        return {"interval": "1m", "input_series": inputs, "alert_rule_test": checks}

    link_labels = {"node": "leaf1", "port": "3", "peer": "spine0", "peer_port": "2", "state": "slow"}
    selector = ",".join(f'{name}="{value}"' for name, value in link_labels.items())
    summary = get_annotations("IbweaveCableSlow", link_labels)
    no_master_annotations = get_annotations("IbweaveNoMaster", {"job": "ibweave"})
    series = ['up{job="ibweave"}', 'ibweave_state{job="ibweave",state="master"}']
    tests = [
        build_rule_test(
            [f"ibweave_cable_state{{{selector}}}"],
            ["1x10"],
            "IbweaveCableSlow",
            link_labels | {"severity": "warning"},
            summary,
        ),
        build_rule_test(
            series,
            ["1x10", "1 1 0x8"],
            "IbweaveNoMaster",
            {"job": "ibweave", "severity": "critical"},
            no_master_annotations,
        ),
    ]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERT_RULES_PATH)], "tests": tests}))
    assert reference_tools.run("promtool", "test", "rules", tmp_path / "test.yml").returncode == 0


def test_node_descriptions_are_escaped_in_every_export():
    slurm, dot, as_json, topology_file = fetch_with_hostile_descriptions(
        *(f"/v1/export/{export_format}" for export_format in ("slurm", "dot", "json", "ibnetdiscover"))
    )
    lines = [line for line in slurm.splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"SwitchName=[\w-]+ (Nodes|Switches)=[\w,-]+", line) for line in lines)
    assert "SwitchName=leaf3 Nodes=host6,host7" in lines
    assert re.search(r"^#.*\b2 \w+ ports", slurm, re.M)  # the two with invalid host names are omitted
    assert len(re.findall(r'^    "0x\w+" \[label="(?:[^"\\\n]|\\["\\])*"\];$', dot, re.M)) == 14
    assert dot.count(" -- ") == len(json.loads(as_json)["links"]) == 16
    assert all(node["name"].isprintable() for node in json.loads(as_json)["nodes"])
    assert not list(diff_topologies(load_fabric("fattree2 4"), parse_topology(topology_file, "export")))


def test_an_exported_topology_loads_in_ibsim(start_lab):
    lab = start_lab(fetch_with_hostile_descriptions("/v1/export/ibnetdiscover")[0])
    discovered = lab.run("ibnetdiscover").stdout
    assert not list(diff_topologies(load_fabric("fattree2 4"), parse_topology(discovered, "ibnetdiscover")))


def test_compare_reports_missing_moved_and_extra_links():
    expected, actual = load_fabric("fattree2 4"), load_fabric("fattree2 4")
    actual.node_guid += 1 << 20  # a planned topology has synthetic GUIDs
    host2, host4, leaf1, leaf2, cut_port = (
        find_port(actual, name) for name in ("host2", "host4", "leaf1:1", "leaf2:1", "leaf3:4")
    )
    actual.connect_ports(host2, leaf2)
    actual.connect_ports(host4, leaf1)
    actual.peer[[cut_port, actual.peer[cut_port]]] = -1
    actual_differences = {
        (kind, *re.findall(r'"(\w+)" \S+ port (\d+)', text)) for kind, text in diff_topologies(expected, actual)
    }
    assert actual_differences == {
        ("moved", ("host2", "1"), ("leaf2", "1"), ("leaf1", "1")),
        ("moved", ("host4", "1"), ("leaf1", "1"), ("leaf2", "1")),
        ("missing", ("spine1", "4"), ("leaf3", "4")),
    }
    assert sorted(kind for kind, _ in diff_topologies(actual, expected)) == ["extra", "moved", "moved"]


@given(st.randoms(use_true_random=False), st.integers(0, 6))
def test_compare_reports_each_changed_link_once(random, count):
    expected, actual = load_fabric("fattree2 4"), load_fabric("fattree2 4")
    ports = random.sample(actual.get_linked_ports().tolist(), 2 * count)
    for local_port, remote_port in zip(ports[::2], ports[1::2], strict=True):
        actual.disconnect_ports(
            actual.get_linked_ports()[[port in (local_port, remote_port) for port in actual.get_linked_ports()]]
        )
        actual.connect_ports(local_port, remote_port)
    expected_links, actual_links = (
        {(port, remote_port) for port, remote_port in enumerate(fabric.peer.tolist()) if port < remote_port}
        for fabric in (expected, actual)
    )
    kinds = [kind for kind, _ in diff_topologies(expected, actual)]
    assert kinds.count("missing") + kinds.count("moved") == len(expected_links - actual_links)
    assert kinds.count("extra") + kinds.count("moved") == len(actual_links - expected_links)
