"""Resolves locations to names, from the log itself and from an optional topology.

The topology's LIDs may be older or newer than the log's, so LIDs are resolved only from the log.
"""

import re
from collections.abc import Hashable
from functools import cached_property

from ibweave.fabric.model import NONE, Fabric
from ibweave.log_analyzer.aggregation import Location
from ibweave.log_analyzer.parsing.field_extractors import DirectedRoute, format_route, parse_int
from ibweave.log_analyzer.parsing.message_patterns import join_wrapped_numbers
from ibweave.util.formatting import format_guid

MAX_NAMES = 100_000
ROUTE_PREFIX = "the port behind route "

_PORT_ANNOUNCEMENT = re.compile(
    r"(0x[0-9a-f]{16})\s+LID\s+range\s+\[(0x[0-9A-F]+|\d{1,5}),[^]]*\]\s+of\s+node:\s*(.{1,64})"
)
_GUID_AND_PORT = re.compile(r"(0x[0-9a-f]{16}) port (\d+)")
_GUID_AND_DESCRIPTION = re.compile(r"(0x[0-9a-f]{12,16})\s*\(((?:[^()]|\([^()]*\)){1,64})\)")
# NVIDIA's SM puts the description in quotes.
_SWITCH_AND_PORT = re.compile(r'Switch\s+(0x[0-9a-f]{12,16})\s+"?([^"(\s][^"]{0,63}?)"?\s+port\s+\d')
_DESCRIPTION_AND_GUID = re.compile(r'node\s+"([^"]{1,64})"\s+\(NodeGUID:\s*(0x[0-9a-f]{12,16})')


class LocationResolver:
    def __init__(self, fabric: Fabric | None) -> None:
        self._fabric = fabric
        self.sm_port_guid: int | None = None  # the origin of directed routes
        self._descriptions: dict[int, str] = {}
        self._guid_by_lid: dict[int, int] = {}

    def record_names(self, text: str, location: Location) -> None:
        if location.guid and location.lid:
            self._guid_by_lid[location.lid & 0xFFFF] = location.guid
        if len(self._descriptions) < MAX_NAMES:
            text = join_wrapped_numbers(text)
            if match := _PORT_ANNOUNCEMENT.search(text):
                self._guid_by_lid[parse_int(match[2]) & 0xFFFF] = guid = parse_int(match[1])
                self._descriptions[guid] = match[3].strip()
            elif match := _SWITCH_AND_PORT.search(text) or _GUID_AND_DESCRIPTION.search(text):
                self._descriptions[parse_int(match[1])] = " ".join(match[2].split())
            elif match := _DESCRIPTION_AND_GUID.search(text):
                self._descriptions[parse_int(match[2])] = " ".join(match[1].split())

    def get_origin_warning(self) -> str | None:
        """Return a warning if directed routes may be resolved incorrectly or not at all."""
        if self._fabric is None or self.sm_port_guid in self._port_by_guid:
            return None
        if self.sm_port_guid:
            return f"The SM port {format_guid(self.sm_port_guid)} is not in the topology, so routes are not resolved"
        origin_name = self._fabric.format_port(self._fabric.origin)
        return f"The log does not identify the SM port, so routes are assumed to start at {origin_name}"

    def get_identity(self, location: Location) -> Hashable:
        """Return a key that is equal for equivalent locations, such as one switch reached by two routes."""
        port = self.find_port(location)
        if self._fabric and port != NONE:
            return self._fabric.port_node[port], location.port
        return (guid, location.port) if (guid := self._get_guid(location)) else location

    def format_location(self, location: Location) -> str:
        port = self.find_port(location)
        route = "" if location.route is None else format_route(location.route)
        if self._fabric and port != NONE:
            name = self._fabric.format_link(port)
            return f"{name} (route {route})" if route and not self._get_guid(location) else name
        port_suffix = f" port {location.port}" if location.port else ""
        if guid := self._get_guid(location):
            description = self._descriptions.get(guid)
            name = f'"{description}" ({format_guid(guid)})' if description else format_guid(guid)
            return name + port_suffix + (f" (LID {location.lid})" if location.lid else "")
        if location.lid and (location.port or not route):
            return f"LID {location.lid}{port_suffix}"
        return ROUTE_PREFIX + route if route else location.text

    def format_node(self, location: Location) -> str:
        """Format only the node at `location`, without the link."""
        if self._fabric and (port := self.find_port(location)) != NONE:
            return self._fabric.format_port(port - self._fabric.port_number[port])
        return self.format_location(location)

    def expand_port_names(self, text: str) -> str:
        """Return `text` with each `GUID port N` replaced by the name of its link."""
        return _GUID_AND_PORT.sub(
            lambda match: self.format_location(Location(parse_int(match[1]), int(match[2]))), text
        )

    def find_port(self, location: Location) -> int:
        """Return the fabric's port index for `location`, or NONE."""
        port = self._port_by_guid.get(self._get_guid(location), NONE)
        if port == NONE and location.route is not None:
            port = self._follow_route(location.route)
        return self._get_sibling_port(port, location.port) if port != NONE and location.port else port

    def find_links_between(self, first: Location, second: Location) -> list[str] | None:
        """Return the names of the links between two nodes, or None if either is not in the topology."""
        first_port, second_port = self.find_port(first), self.find_port(second)
        if self._fabric is None or NONE in (first_port, second_port):
            return None
        fabric = self._fabric
        ports = fabric.get_node_ports(fabric.port_node[[first_port]])
        is_connecting = (fabric.peer[ports] != NONE) & (
            fabric.port_node[fabric.peer[ports]] == fabric.port_node[second_port]
        )
        return [fabric.format_link(port) for port in ports[is_connecting]]

    def _get_guid(self, location: Location) -> int | None:
        return location.guid or self._guid_by_lid.get(location.lid or -1)

    def _follow_route(self, route: DirectedRoute) -> int:
        """Return the port at the end of `route`, or the last egress port if the topology lacks the last link."""
        if self._fabric is None:
            return NONE
        port = self._port_by_guid.get(self.sm_port_guid, NONE) if self.sm_port_guid else self._fabric.origin
        for hop_count, port_number in enumerate(route, 1):
            if port == NONE or (egress_port := self._get_sibling_port(port, port_number)) == NONE:
                return NONE
            port = int(self._fabric.peer[egress_port])
            if port == NONE and hop_count == len(route):
                return egress_port
        return port

    def _get_sibling_port(self, port: int, port_number: int) -> int:
        """Return port `port_number` of the node that has `port`, or NONE."""
        assert self._fabric
        sibling = int(port - self._fabric.port_number[port] + port_number)
        is_same_node = (
            sibling < self._fabric.port_count and self._fabric.port_node[sibling] == self._fabric.port_node[port]
        )
        return sibling if is_same_node else NONE

    @cached_property
    def _port_by_guid(self) -> dict[int | None, int]:
        """End ports by port GUID, and each node's port 0 by node GUID."""
        if self._fabric is None:
            return {}
        end_ports = self._fabric.get_end_ports()
        by_node = zip(self._fabric.node_guid.tolist(), self._fabric.first_port.tolist(), strict=True)
        return dict([*by_node, *zip(self._fabric.port_guid[end_ports].tolist(), end_ports.tolist(), strict=True)])
