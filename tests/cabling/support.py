"""A rail-optimized NDR fabric, and its cabling plan."""

import csv
import io
from pathlib import Path

from ibweave.cabling.comparison import compare_plan
from ibweave.cabling.parser import parse_csv_plan
from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.name_lookup import find_port

HEADER = ["Label", "Source", "Port", "Destination", "Port", "Rate"]
HCA_NAMES = ("mlx5_0", "mlx5_3", "mlx5_9", "mlx5_10")
HOST_COUNT = 6


def get_switch_description(name):
    return f"MF0;{name}:MQM9701/U1"


def list_rows():
    """K0000 to K0023 are host cables, in the order of hosts, and K0024 to K0039 are ISLs."""
    ends = [
        (f"node{host}", hca_name, f"LEAF-{rail}", host + 1)
        for host in range(HOST_COUNT)
        for rail, hca_name in enumerate(HCA_NAMES)
    ]
    ends += [
        (f"LEAF-{rail}", 33 + uplink, f"SPINE-{uplink // 2}", 1 + 2 * rail + uplink % 2)
        for rail in range(len(HCA_NAMES))
        for uplink in range(4)
    ]
    return [[f"K{index:04}", *map(str, end), "NDR"] for index, end in enumerate(ends)]


def build_topology(renamed=None, slow_label=None):
    """Return the fabric of `list_rows` as ibnetdiscover's output. `renamed` maps descriptions to other ones."""
    links = {}
    for label, source, source_port, destination, port, _ in list_rows():
        is_host = source.startswith("node")
        local = (f"{source} {source_port}", 1) if is_host else (get_switch_description(source), source_port)
        remote = get_switch_description(destination), port
        for (node, number), peer in ((local, remote), (remote, local)):
            links.setdefault(node, []).append((number, *peer, "2xNDR" if label == slow_label else "4xNDR"))
    ids = {node: f"{'S' if 'MF0' in node else 'H'}-{0x2C90000000100 + 16 * i:016x}" for i, node in enumerate(links)}
    lines = []
    for node, node_links in links.items():
        keyword = "Switch\t65" if "MF0" in node else "Ca\t1"
        lines.append(f'\n{keyword} "{ids[node]}"\t# "{(renamed or {}).get(node, node)}"')
        lines += [f'[{number}]\t"{ids[peer]}"[{port}]\t# "" lid 0 {rate}' for number, peer, port, rate in node_links]
    return "\n".join(lines)


def build_fabric(**options):
    return parse_topology(build_topology(**options), "fabric")


def format_plan(rows, header=HEADER, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([header, *rows])
    return output.getvalue()


def find_differences(fabric, rows=None, header=HEADER):
    plan = parse_csv_plan(format_plan(list_rows() if rows is None else rows, header), Path("plan.csv"))
    return compare_plan(plan, fabric).differences


def summarize(differences):
    return [(difference.kind, *sorted(difference.labels)) for difference in differences]


def rotate_plugs(fabric, *names):
    """Move the plug in each of the ports `names` to the previous one."""
    ports = [find_port(fabric, name) for name in names]
    peers = fabric.peer[ports].tolist()
    for port, peer in zip(ports, peers[1:] + peers[:1], strict=True):
        fabric.connect_ports(port, peer)
