"""The rails of hosts with several HCAs, and HCAs that are linked to another rail's leaf."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ibweave.fabric.hosts import get_rails, group_nodes_by_host
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.formatting import pad_numbers

MIN_MAJORITY = 3  # a leaf belongs to a rail that has this many times the links of another

type Layout = tuple[str, ...]  # HCA names, in rail order


class _Rail(NamedTuple):
    layout: Layout  # only hosts of one layout are compared
    hca_name: str
    port_number: int


def get_hca_name(fabric: Fabric, node: int) -> str:
    """Return `mlx5_0` for the description `host1 mlx5_0`."""
    return fabric.format_node(node).partition(" ")[2].strip().lower()


def find_host_layouts(fabric: Fabric, nodes_by_host: Mapping[str, Sequence[int]]) -> dict[str, Layout]:
    """Return the most common layout that has all of each host's HCAs, so that an absent HCA renumbers no rail."""
    names_by_host = {
        host: frozenset(get_hca_name(fabric, node) for node in nodes) for host, nodes in nodes_by_host.items()
    }
    counts = Counter(names_by_host.values())
    supersets_by_name = defaultdict(list)
    for names in sorted(counts, key=lambda names: (counts[names], len(names)), reverse=True):
        for name in names:
            supersets_by_name[name].append(names)
    layouts = {}
    for names in counts:
        candidates = min((supersets_by_name[name] for name in names), key=len)
        layouts[names] = tuple(sorted(next(filter(names.issubset, candidates)), key=pad_numbers))
    return {host: layouts[names] for host, names in names_by_host.items()}


def describe_rail_errors(fabric: Fabric) -> Iterator[str]:
    """Yield one line for each pair of HCAs that are on each other's rails, and for each other HCA on a wrong rail."""
    nodes_by_host = group_nodes_by_host(fabric)
    layouts = find_host_layouts(fabric, nodes_by_host)
    links = [
        (host, port, _Rail(layouts[host], get_hca_name(fabric, node), int(fabric.port_number[port])))
        for host, nodes in nodes_by_host.items()
        for node in nodes
        for port in get_rails(fabric, [node]).tolist()
        if fabric.peer[port] != NONE
    ]
    leaf_of = fabric.port_node[fabric.peer].tolist()
    rail_counts: dict[tuple[int, Layout], Counter[_Rail]] = defaultdict(Counter)
    for _, port, rail in links:
        rail_counts[leaf_of[port], rail.layout][rail] += 1
    attachments = {(host, rail, leaf_of[port]) for host, port, rail in links}
    rails_with_own_leaf = {
        rail
        for counts in rail_counts.values()
        for rail, count in counts.items()
        if count >= MIN_MAJORITY * max(counts.total() - count, 1)
    }
    misplaced: dict[tuple[str, _Rail, _Rail], int] = {}
    for host, port, rail in links:
        counts = rail_counts[leaf_of[port], rail.layout]
        leaf_rail, leaf_rail_count = counts.most_common(1)[0]
        is_second_link = rail not in rails_with_own_leaf and (host, leaf_rail, leaf_of[port]) in attachments
        if counts[rail] * MIN_MAJORITY <= leaf_rail_count and not is_second_link:
            misplaced[host, rail, leaf_rail] = port
    for (host, rail, leaf_rail), port in misplaced.items():
        if (other_port := misplaced.get((host, leaf_rail, rail))) is None:
            yield f"{fabric.format_link(port)} is on a leaf whose other hosts use {_format_rail(leaf_rail)}"
        elif rail < leaf_rail:
            yield f"swap the cables of {fabric.format_port(port)} and {fabric.format_port(other_port)}"


def _format_rail(rail: _Rail) -> str:
    return f"{rail.hca_name} port {rail.port_number}".lstrip()
