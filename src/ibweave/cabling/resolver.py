"""Resolves the cable ends of a plan to the ports of a fabric."""

import re
from collections.abc import Callable
from functools import cached_property

from ibweave.cabling.model import CablingPlan, PlannedEnd
from ibweave.cabling.port_labels import parse_port_number, parse_switch_port
from ibweave.cabling.rails import Layout, find_host_layouts, get_hca_name
from ibweave.fabric.hosts import parse_host_name
from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import NodeNameIndex, get_short_name, parse_guid
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import NodeInfo

_RAIL = re.compile(r"rail[ _-]?(\d{1,2})")
_RAIL_CELL = re.compile(r"(?:r|rail)?[ _-]?(\d{1,2})")
_HCA_AND_PORT = re.compile(r"(.*\d)(?:[/: ] ?(?:p|port ?)?)(\d)")


class EndResolver:
    """An end resolves to no port if its device is absent, and to several if the plan does not identify one HCA."""

    def __init__(self, fabric: Fabric, plan: CablingPlan, checkpoint: Callable[[], None]) -> None:
        self._checkpoint = checkpoint
        self._fabric = fabric
        self._plan = plan
        self._names = NodeNameIndex(fabric)
        self._present_nodes = set(fabric.port_node[fabric.present].tolist())
        self._first_ports: list[int] = fabric.first_port.tolist()
        self._port_counts: list[int] = NodeInfo.port_count.get_column(fabric.node_info).tolist()
        self.is_switch: list[bool] = (fabric.switch_index != NONE).tolist()
        self._nodes_by_device: dict[str, tuple[int, ...]] = {}
        self._ports_by_end: dict[PlannedEnd, frozenset[int]] = {}

    def find_nodes(self, device: str) -> tuple[int, ...]:
        name = device.lower()
        if name not in self._nodes_by_device:
            self._nodes_by_device[name] = self._look_up_nodes(name)
        return self._nodes_by_device[name]

    def substitute_devices(self, nodes_by_device: dict[str, tuple[int, ...]]) -> None:
        self._nodes_by_device |= nodes_by_device
        self._ports_by_end = {
            end: ports for end, ports in self._ports_by_end.items() if end.device.lower() not in nodes_by_device
        }

    def find_ports(self, end: PlannedEnd) -> frozenset[int]:
        """Raises OperatorError if the device exists and `end` is invalid for it."""
        self._checkpoint()
        if end not in self._ports_by_end:
            self._ports_by_end[end] = self._look_up_ports(end)
        return self._ports_by_end[end]

    def get_host_name(self, node: int) -> str | None:
        name = None if self.is_switch[node] else parse_host_name(self._fabric.format_node(node))
        return name and name.lower()

    def format_device(self, node: int) -> str:
        name = self._fabric.format_node(node)
        return get_short_name(name) if name.startswith("MF0;") else name

    def format_port(self, port: int) -> str:
        return f"{self.format_device(self._fabric.port_node[port])} port {self._fabric.port_number[port]}"

    def _look_up_nodes(self, name: str) -> tuple[int, ...]:
        names = self._names
        if (guid := parse_guid(name)) and guid in self._node_by_guid:
            return (self._node_by_guid[guid],)
        host, _, hca_name = name.partition(" ")
        nodes = self._select_present(names.by_full_name.get(name, []) + names.by_short_name.get(name, []))
        if not nodes:  # either name may have a domain
            hosts = names.qualified_host_names.get(host) or [host.partition(".")[0]]
            nodes = self._select_present([node for each in hosts for node in names.by_host_name.get(each, [])])
            nodes = tuple(node for node in nodes if hca_name in ("", get_hca_name(self._fabric, node)))
        # A host chooses its own description, and must not hide a switch with it.
        return tuple(node for node in nodes if self.is_switch[node]) or nodes

    def _select_present(self, nodes: list[int]) -> tuple[int, ...]:
        return tuple(sorted(self._present_nodes.intersection(nodes)))

    def _look_up_ports(self, end: PlannedEnd) -> frozenset[int]:
        nodes = self.find_nodes(end.device)
        if not nodes:
            return frozenset()
        if not self.is_switch[nodes[0]]:
            return self._look_up_host_ports(end, nodes)
        if len(nodes) > 1:
            raise OperatorError(f"{len(nodes):,} switches have this name", "Name them uniquely, or write the GUID")
        return frozenset([self._first_ports[nodes[0]] + parse_switch_port(end.port, self._port_counts[nodes[0]])])

    def _look_up_host_ports(self, end: PlannedEnd, nodes: tuple[int, ...]) -> frozenset[int]:
        hca_name, number = _split_host_port(end)
        names_one_hca = " " in end.device or parse_guid(end.device) is not None
        if (rail := _get_rail(end)) is not None and not names_one_hca:
            layout = self._layouts.get(self.get_host_name(nodes[0]) or "", ())
            if not 0 <= rail - self._first_rail < len(layout):
                return frozenset()
            nodes = self._select_hcas(nodes, layout[rail - self._first_rail])
        elif hca_name and not names_one_hca:
            # A name of another scheme, such as ib0 for mlx5_0, does not identify an HCA.
            if any(_get_scheme(get_hca_name(self._fabric, node)) == _get_scheme(hca_name) for node in nodes):
                nodes = self._select_hcas(nodes, hca_name)
        elif not names_one_hca and (len(nodes) > 1 or (number or 0) > self._port_counts[nodes[0]] or number == 0):
            number = None  # it may count the host's ports in any order
        ports = frozenset(
            self._first_ports[node] + each
            for node in nodes
            for each in range(1, self._port_counts[node] + 1)
            if number in (None, each)
        )
        if nodes and not ports:
            raise OperatorError(f"the HCA has no port {number}", "Write the port number that ibstat shows")
        return ports

    def _select_hcas(self, nodes: tuple[int, ...], hca_name: str) -> tuple[int, ...]:
        return tuple(
            node
            for node in nodes
            if _remove_separators(get_hca_name(self._fabric, node)) == _remove_separators(hca_name)
        )

    @cached_property
    def _node_by_guid(self) -> dict[int, int]:
        fabric = self._fabric
        by_guid = dict(zip(fabric.port_guid.tolist(), fabric.port_node.tolist(), strict=True))
        by_guid |= {guid: node for node, guid in enumerate(fabric.node_guid.tolist())}
        return {guid: node for guid, node in by_guid.items() if node in self._present_nodes}

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return find_host_layouts(self._fabric, self._names.by_host_name)

    @cached_property
    def _first_rail(self) -> int:
        return 0 if any(_get_rail(end) == 0 for cable in self._plan.cables for end in cable.ends) else 1


def _split_host_port(end: PlannedEnd) -> tuple[str, int | None]:
    """Return the HCA name, which may be empty, and the port number. The port cell may have both: `mlx5_0/1`."""
    number = parse_port_number(end.port)
    text = (end.hca or (end.port if number is None else "")).lower()
    match = _HCA_AND_PORT.fullmatch(text)
    return (match[1], int(match[2])) if match else (text, number)


def _get_rail(end: PlannedEnd) -> int | None:
    """The rail column applies only if the row names no HCA."""
    hca_name, _ = _split_host_port(end)
    match = _RAIL.fullmatch(hca_name) if hca_name else _RAIL_CELL.fullmatch(end.rail.lower())
    return int(match[1]) if match else None


def _get_scheme(hca_name: str) -> str:
    return _remove_separators(hca_name).rstrip("0123456789")


def _remove_separators(hca_name: str) -> str:
    return hca_name.replace("-", "").replace(" ", "")
