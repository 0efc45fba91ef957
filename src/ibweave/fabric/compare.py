"""Compares a fabric's links with an expected topology.

Nodes are matched by GUID and name, then by name, then by short name, then by GUID. The expected topology may
therefore have placeholder GUIDs, and a replaced or renamed device is not a difference.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import get_short_name
from ibweave.wire.smp import NodeInfo


class Difference(NamedTuple):
    kind: Literal["missing", "moved", "extra"]
    text: str


def diff_topologies(expected: Fabric, actual: Fabric) -> Iterator[Difference]:
    """Yield the link differences. A link is `moved` if one of its expected ports is linked to a different peer."""
    actual_port_of = _match_ports(expected, actual)
    extra_links = {port: peer for port, peer in enumerate(actual.peer.tolist()) if peer != NONE}
    unmatched_links = []
    for port, peer in enumerate(expected.peer.tolist()):
        if port <= peer and extra_links.get(actual_port_of[port]) == actual_port_of[peer]:
            extra_links.pop(actual_port_of[port])
            extra_links.pop(actual_port_of[peer], None)
        elif port <= peer:
            unmatched_links.append((port, peer))
    for link in unmatched_links:
        ca_port_first = sorted((link, link[::-1]), key=lambda ports: expected.end_port_of[ports[0]] != ports[0])
        for matched_port, expected_peer in ca_port_first:
            if actual_port_of[matched_port] in extra_links:
                extra_links.pop(actual_peer := extra_links.pop(actual_port_of[matched_port]), None)
                text = f"{actual.format_port(actual_port_of[matched_port])} goes to {actual.format_port(actual_peer)}"
                yield Difference("moved", f"{text}, not to {expected.format_port(expected_peer)}")
                break
        else:
            yield Difference("missing", expected.format_link(link[0]))
    yield from (Difference("extra", actual.format_link(port)) for port, peer in extra_links.items() if port <= peer)


def _match_ports(expected: Fabric, actual: Fabric) -> list[int]:
    """Return, for each port of `expected`, the matching port of `actual` or NONE."""
    node_keys: tuple[Callable[[Fabric, int], Hashable], ...] = (
        lambda fabric, node: (int(fabric.node_guid[node]), fabric.format_node(node)),
        lambda fabric, node: fabric.format_node(node),
        lambda fabric, node: get_short_name(fabric.format_node(node)),
        lambda fabric, node: int(fabric.node_guid[node]),
    )
    actual_node_of: dict[int, int] = {}
    for key in node_keys:
        expected_nodes = _index_by_unique_key(
            {node: key(expected, node) for node in range(expected.node_count) if node not in actual_node_of}
        )
        actual_nodes = _index_by_unique_key(
            {node: key(actual, node) for node in set(range(actual.node_count)).difference(actual_node_of.values())}
        )
        actual_node_of |= {
            expected_nodes[name]: actual_nodes[name] for name in expected_nodes.keys() & actual_nodes.keys()
        }
    first_ports = actual.first_port.tolist()
    port_counts = NodeInfo.port_count.get_column(actual.node_info).tolist()
    return [
        first_ports[actual_node_of[node]] + number
        if node in actual_node_of and number <= port_counts[actual_node_of[node]]
        else NONE
        for node, number in zip(expected.port_node.tolist(), expected.port_number.tolist(), strict=True)
    ]


def _index_by_unique_key(node_keys: dict[int, Hashable]) -> dict[Hashable, int]:
    key_counts = Counter(node_keys.values())
    return {key: node for node, key in node_keys.items() if key_counts[key] == 1}
