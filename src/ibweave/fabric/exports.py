"""Exports a fabric for Slurm and Graphviz. Links are given as `local_ports` and `remote_ports`, and may be down."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ibweave.fabric.levels import compute_node_levels, is_aggregation_node
from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import get_short_name
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_count
from ibweave.wire.smp import NodeInfo, NodeType

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_UNNAMED = re.compile(r"MT\d+ |0x[0-9a-f]{16}$")  # an HCA's factory default NodeDescription, or none


def generate_slurm_lines(fabric: Fabric, local_ports: Ints, remote_ports: Ints) -> Iterator[str]:
    """Yield topology.conf for Slurm's tree plugin. A host name is the first word of a CA's NodeDescription.

    A host with several HCAs is listed under the leaf of the first, because Slurm requires one leaf per host.
    """
    levels = compute_node_levels(fabric, local_ports, remote_ports).tolist()
    is_ca = (NodeInfo.node_type.get_column(fabric.node_info) == NodeType.CA) & ~is_aggregation_node(fabric)
    tails = fabric.port_node[np.append(local_ports, remote_ports)]
    heads = fabric.port_node[np.append(remote_ports, local_ports)]
    leaf_by_host, omitted_count = _assign_hosts_to_leaves(
        fabric, levels, tails[is_ca[heads]].tolist(), heads[is_ca[heads]].tolist()
    )
    yield "# topology.conf, written by ibweave"
    if omitted_count:
        yield f"# Left out: {format_count(omitted_count, 'adapter port')} with no host name, or not on a leaf"

    switch_names = _get_switch_names(fabric)
    hosts_by_leaf = defaultdict(list)
    neighbors = defaultdict(set)
    for host, leaf in sorted(leaf_by_host.items()):
        hosts_by_leaf[leaf].append(host)
    for tail, head in zip(tails.tolist(), heads.tolist(), strict=True):
        neighbors[tail].add(head)
    written: set[int] = set()
    for switch in sorted(switch_names, key=lambda switch: (levels[switch], switch_names[switch])):
        children = sorted(switch_names[node] for node in neighbors[switch] & written if levels[node] < levels[switch])
        if members := hosts_by_leaf[switch] or children:
            written.add(switch)
            keyword = "Nodes" if hosts_by_leaf[switch] else "Switches"
            yield f"SwitchName={switch_names[switch]} {keyword}={','.join(members)}"
    if len(written) > 1 and all(levels[switch] == 1 for switch in written):  # a mesh: jobs need a common ancestor
        yield f"SwitchName=ibweave-root Switches={','.join(sorted(switch_names[switch] for switch in written))}"


def generate_graphviz_lines(fabric: Fabric, local_ports: Ints, remote_ports: Ints) -> Iterator[str]:
    """Yield a DOT graph in which each level is a rank, and links that are down are dashed."""
    levels = compute_node_levels(fabric, local_ports, remote_ports)
    ids = [f'"{guid:#018x}"' for guid in fabric.node_guid.tolist()]
    yield "graph fabric {\n  rankdir=BT;"
    for level in np.unique(levels).tolist():
        yield f"  {{ rank=same; node [shape={'box' if level else 'ellipse'}];"
        for node in np.flatnonzero(levels == level).tolist():
            label = fabric.format_node(node).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
            yield f'    {ids[node]} [label="{label}"];'
        yield "  }"
    is_reversed = levels[fabric.port_node[local_ports]] > levels[fabric.port_node[remote_ports]]
    lower_ports = np.where(is_reversed, remote_ports, local_ports)
    upper_ports = np.where(is_reversed, local_ports, remote_ports)
    columns = (
        fabric.port_node[lower_ports],
        fabric.port_node[upper_ports],
        fabric.port_number[lower_ports],
        fabric.port_number[upper_ports],
    )
    for tail, head, tail_port, head_port, is_up in zip(
        *(column.tolist() for column in (*columns, fabric.peer[lower_ports] == upper_ports)), strict=True
    ):
        style = "" if is_up else ", style=dashed"
        yield f"  {ids[tail]} -- {ids[head]} [taillabel={tail_port}, headlabel={head_port}{style}];"
    yield "}"


def _assign_hosts_to_leaves(
    fabric: Fabric, levels: list[int], switches: list[int], cas: list[int]
) -> tuple[dict[str, int], int]:
    """Return the leaf switch by host name, and the number of CA ports omitted."""
    leaf_by_host: dict[str, int] = {}
    omitted_count = 0
    for description, switch in sorted(zip(map(fabric.format_node, cas), switches, strict=True)):
        name = description.partition(" ")[0]
        if levels[switch] == 1 and _PLAIN_NAME.fullmatch(name) and not _UNNAMED.match(description):
            leaf_by_host.setdefault(name, switch)
        else:
            omitted_count += 1
    return leaf_by_host, omitted_count


def _get_switch_names(fabric: Fabric) -> dict[int, str]:
    """Return each switch's short name if that is unique and valid for Slurm, and otherwise a name from its GUID."""
    names = {
        node: get_short_name(fabric.format_node(node)) for node in np.flatnonzero(fabric.switch_index != NONE).tolist()
    }
    name_counts = Counter(names.values())
    return {
        node: name if name_counts[name] == 1 and _PLAIN_NAME.fullmatch(name) else f"sw-{fabric.node_guid[node]:016x}x"
        for node, name in names.items()
    }
