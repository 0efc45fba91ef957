"""Resolves user input to a node or a port.

A node is given by its name, the first word of its name, a node or port GUID, or a LID (`17` or `lid 17`).
A port number may follow, as `leaf3:7`, `leaf3/7`, `leaf3[7]` or `leaf3 port 7`.
A host name selects all of the host's CAs, and a host list selects what each of its names does.
"""

import re
from collections import defaultdict
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from itertools import groupby

import numpy as np

from ibweave.fabric.host_list import MAX_NAME_LENGTH, expand_host_list
from ibweave.fabric.hosts import group_nodes_by_host
from ibweave.fabric.lid_lookup import find_port_by_lid
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_count, format_list
from ibweave.wire.smp import NodeInfo

_NAME_AND_PORT = re.compile(r"(.*\S) ?(?:[:/]|\[| port | )(\d{1,3})\]?", re.IGNORECASE)
_GUID = re.compile(r"0x([0-9a-f]{5,16})|(?:[shr]-)?([0-9a-f]{12,16})|((?:[0-9a-f]{4}:){3}[0-9a-f]{4})")
_LID = re.compile(r"(?:lid[ :=]?)?(\d{1,5}|0x[0-9a-f]{1,4})")
_SWITCH_NAME = re.compile(r"MF0;([^:]+):", re.IGNORECASE)  # a managed switch's description is MF0;NAME:MODEL/U1


class UnknownNameError(OperatorError):
    """No node has the name, GUID or LID."""


class NodeNameIndex:
    """Nodes by lowercase name. Reuse one instance for many lookups, for as long as no name changes."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric

    @cached_property
    def by_full_name(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for node in range(self._fabric.node_count):
            nodes[" ".join(self._fabric.format_node(node).lower().split())].append(node)
        return nodes

    @cached_property
    def by_short_name(self) -> dict[str, list[int]]:
        nodes: dict[str, list[int]] = defaultdict(list)
        for name, matching_nodes in self.by_full_name.items():
            nodes[get_short_name(name)] += matching_nodes
        return nodes

    @cached_property
    def by_host_name(self) -> dict[str, list[int]]:
        """The CAs of each host, in rail order."""
        return group_nodes_by_host(self._fabric)

    @cached_property
    def qualified_host_names(self) -> dict[str, list[str]]:
        """By their first label, which is the name that a scheduler uses."""
        names = defaultdict(list)
        for name in self.by_host_name:
            names[name.partition(".")[0]].append(name)
        return names


def find_node(fabric: Fabric, text: str, name_index: NodeNameIndex | None = None) -> int:
    return resolve_name(fabric, text, name_index)[0]


def find_port(fabric: Fabric, text: str, name_index: NodeNameIndex | None = None) -> int:
    """Return the port that `text` names. The default is port 0 of a switch, or the first present port of a host."""
    return get_default_port(fabric, resolve_host_or_node(fabric, text, name_index or NodeNameIndex(fabric)))


def get_default_port(fabric: Fabric, matches: list[tuple[int, int]]) -> int:
    node, port = matches[0]
    if port != NONE:
        return port
    ports = fabric.get_node_ports(np.array(matches)[:, 0])
    present = ports[fabric.present[ports]]
    return int(present[0] if len(present) else ports[int(fabric.switch_index[node] == NONE)])


def resolve_name(fabric: Fabric, text: str, name_index: NodeNameIndex | None = None) -> tuple[int, int]:
    """Return the node and the port that `text` names. The port is NONE if `text` names only a node."""
    matches = resolve_host_or_node(fabric, text, name_index or NodeNameIndex(fabric))
    if len(matches) > 1:
        raise _create_ambiguity_error(fabric, text, [node for node, _ in matches])
    return matches[0]


def resolve_names(fabric: Fabric, text: str, name_index: NodeNameIndex | None = None) -> list[tuple[int, int]]:
    """Return each node and port that the name or host list `text` selects, once."""
    names = name_index or NodeNameIndex(fabric)
    matches = (
        match for name in split_names(fabric, text, names) for match in resolve_host_or_node(fabric, name, names)
    )
    return list(dict.fromkeys(matches))


def split_names(fabric: Fabric, text: str, names: NodeNameIndex) -> list[str]:
    """Expand the host list `text`, unless it is one name: `leaf3[7]` is a port, and a description may have a comma."""
    if len(text) <= MAX_NAME_LENGTH:
        if set(text).isdisjoint(",[]"):
            return [text]
        with suppress(UnknownNameError):
            resolve_host_or_node(fabric, text, names, suggest=False)
            return [text]
    return expand_host_list(text)


def resolve_host_or_node(
    fabric: Fabric, text: str, names: NodeNameIndex, *, suggest: bool = True
) -> list[tuple[int, int]]:
    """Like `resolve_name`, but return one match for each CA of a host."""
    text = " ".join(text[:MAX_NAME_LENGTH].split())
    name_and_port = _NAME_AND_PORT.fullmatch(re.sub(" port ", ":", text, flags=re.IGNORECASE))
    if not (name_and_port and _GUID.fullmatch(name_and_port[1].lower())) and (
        matches := _look_up_nodes(fabric, names, text)
    ):
        return matches
    if name_and_port and (matches := _look_up_nodes(fabric, names, name_and_port[1])):
        if len(matches) > 1:
            raise _create_ambiguity_error(fabric, name_and_port[1], [node for node, _ in matches])
        return [(matches[0][0], _get_port_by_number(fabric, matches[0][0], int(name_and_port[2])))]
    query = (name_and_port[1] if name_and_port else text).lower()
    suggestions = get_close_matches(query, names.by_short_name) if suggest else []
    remedy = f"Perhaps you meant {' or '.join(suggestions)}" if suggestions else "Specify a node name, a GUID or a LID"
    raise UnknownNameError(f"No node or port matches {text!r}", remedy)


def _look_up_nodes(fabric: Fabric, names: NodeNameIndex, text: str) -> list[tuple[int, int]]:
    query = text.lower().strip("\"'")
    nodes: list[int] = []
    if (guid := parse_guid(query)) is not None:  # GUIDs first: a CA could set its description to another node's GUID
        value = np.uint64(guid)
        if value and len(ports := np.flatnonzero(fabric.port_guid == value)):
            return [(int(fabric.port_node[ports[0]]), int(ports[0]))]
        nodes = np.flatnonzero(fabric.node_guid == value).tolist()
    nodes = nodes or names.by_full_name.get(query) or names.by_short_name.get(query, [])
    if guid is None and (host_nodes := names.by_host_name.get(query)) and _is_only_host(names, query, nodes):
        return _select_host_nodes(fabric, text, host_nodes)
    if not nodes and (lid_match := _LID.fullmatch(query)):
        lid = int(lid_match[1], 16 if "x" in lid_match[1] else 10)
        if (port := find_port_by_lid(fabric, lid)) is not None:
            return [(int(fabric.port_node[port]), port)]
    if not nodes and (host_names := names.qualified_host_names.get(query)):
        nodes = [node for name in host_names for node in names.by_host_name[name]]
        if len(host_names) == 1:
            return _select_host_nodes(fabric, text, nodes)
    return [(_select_one_node(fabric, text, nodes), NONE)] if nodes else []


def _is_only_host(names: NodeNameIndex, host_name: str, matching_nodes: list[int]) -> bool:
    """False if a switch or a router has the same name."""
    return set(matching_nodes) <= set(names.by_host_name[host_name])


def _select_host_nodes(fabric: Fabric, text: str, nodes: list[int]) -> list[tuple[int, int]]:
    """Two present CAs with the same description are in different machines, so they make `text` ambiguous."""
    return [(_select_one_node(fabric, text, list(group)), NONE) for _, group in groupby(nodes, fabric.format_node)]


def _select_one_node(fabric: Fabric, text: str, nodes: list[int]) -> int:
    if len(nodes) > 1:  # a replaced device remains in the arrays, absent, with the same name
        present_nodes = set(fabric.port_node[fabric.present].tolist())
        nodes = [node for node in nodes if node in present_nodes] or nodes
    if len(nodes) > 1:
        raise _create_ambiguity_error(fabric, text, nodes)
    return nodes[0]


def _create_ambiguity_error(fabric: Fabric, text: str, nodes: list[int]) -> OperatorError:
    choices = format_list(fabric.format_port(fabric.first_port[node]) for node in nodes)
    return OperatorError(f"{text!r} matches {len(nodes):,} nodes: {choices}", "Specify the full name, or a GUID")


def parse_guid(text: str) -> int | None:
    match = _GUID.fullmatch(text.lower())
    return int("".join(match.groups("")).replace(":", ""), 16) if match else None


def get_short_name(name: str) -> str:
    switch_match = _SWITCH_NAME.match(name)
    return switch_match[1] if switch_match else name.partition(" ")[0]


def _get_port_by_number(fabric: Fabric, node: int, port_number: int) -> int:
    first_port = int(fabric.first_port[node])
    port_count = NodeInfo(fabric.node_info[node]).port_count
    if port_number > port_count or (port_number == 0 and fabric.switch_index[node] == NONE):
        cause = f"{fabric.format_port(first_port)} has {format_count(port_count, 'port')}, and no port {port_number}"
        raise OperatorError(cause, f"Specify a port number from 1 to {port_count}")
    return first_port + port_number
