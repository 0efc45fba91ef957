"""Compares a cabling plan with a fabric, and describes each difference as an action on a labelled cable."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from ibweave.cabling.model import CablingPlan, Difference, DifferenceKind, PlannedCable, PlannedEnd
from ibweave.cabling.replacements import find_replacements
from ibweave.cabling.resolver import EndResolver
from ibweave.fabric.levels import is_aggregation_node
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_count, format_guid, format_list

MAX_HOST_PORTS = 64  # an end with more candidates is a default description that many hosts share


class Comparison(NamedTuple):
    differences: list[Difference]  # by kind; `extra` and `unverified` do not contradict the plan
    cable_count: int
    correct_count: int
    unidentified_hca_count: int  # correct cables whose row matches several HCAs


class _End(NamedTuple):
    planned: PlannedEnd
    ports: frozenset[int]

    @property
    def port(self) -> int:
        """NONE unless the end is exactly one port."""
        return min(self.ports) if len(self.ports) == 1 else NONE


@dataclass(eq=False)
class _Cable:
    planned: PlannedCable
    ends: tuple[_End, _End]  # a host's end is first

    @property
    def label(self) -> str:
        return self.planned.label


def compare_plan(plan: CablingPlan, fabric: Fabric, checkpoint: Callable[[], None] = lambda: None) -> Comparison:
    """`checkpoint` is called for each cable, and may raise an exception to abort the comparison."""
    return _PlanComparer(plan, fabric, EndResolver(fabric, plan, checkpoint)).compare()


class _PlanComparer:
    def __init__(self, plan: CablingPlan, fabric: Fabric, resolver: EndResolver) -> None:
        self._plan = plan
        self._fabric = fabric
        self._resolver = resolver
        self._node_of: list[int] = fabric.port_node.tolist()
        self._gbps: list[float] = fabric.get_link_gbps(np.arange(fabric.port_count)).tolist()
        ports = fabric.get_linked_ports()
        # The links that no cable of the plan accounts for yet, in both directions.
        self._links: dict[int, int] = dict(zip(ports.tolist(), fabric.peer[ports].tolist(), strict=True))
        self._owners: dict[int, tuple[_Cable, _End]] = {}  # by planned port: the cable, and its other end
        self._pending: dict[_Cable, None] = {}  # an ordered set
        self._differences: list[Difference] = []

    def compare(self) -> Comparison:
        self._apply_replacements()
        cables = list(self._resolve_cables())
        invalid_count = sum(difference.kind == "invalid" for difference in self._differences)
        correct_count = unidentified_hca_count = 0
        for cable in cables:
            if (port := self._find_planned_link(cable)) == NONE:
                self._pending[cable] = None
                continue
            correct_count += self._check_rate(cable, port)
            unidentified_hca_count += not self._is_one_node(cable.ends[0])
            self._take_link(port)
        for find_difference in (self._report_unverified, self._report_swap, self._report_moves):
            for cable in list(self._pending):
                if cable in self._pending:
                    find_difference(cable)
        self._report_missing()
        self._report_extra()
        kinds = get_args(DifferenceKind.__value__)
        self._differences.sort(key=lambda difference: kinds.index(difference.kind))
        return Comparison(self._differences, len(cables) + invalid_count, correct_count, unidentified_hca_count)

    def _apply_replacements(self) -> None:
        resolver = self._resolver
        replacements = find_replacements(self._fabric, self._plan, resolver)
        ends = (end for cable in self._plan.cables for end in cable.ends) if replacements else ()
        spellings = {end.device.lower(): end.device for end in ends}
        for device, (node, *_) in replacements.items():
            name = resolver.get_host_name(node) or resolver.format_device(node)
            guid = format_guid(self._fabric.node_guid[node])
            text = f"{name} ({guid}) has the cables of {spellings[device]}: check its name and rack position"
            self._differences.append(Difference("replaced", text, (), (int(self._fabric.first_port[node]),)))
        resolver.substitute_devices(replacements)

    def _resolve_cables(self) -> Iterator[_Cable]:
        """Yield each valid cable once, although a plan may list it from both ends."""
        seen: set[frozenset[object]] = set()
        for planned in self._plan.cables:
            try:
                first, second = sorted(map(self._resolve_end, planned.ends), key=self._is_switch_end)
                identity = frozenset(end.ports or end.planned for end in (first, second))
                if identity in seen:
                    continue
                cable = _Cable(planned, (first, second))
                self._claim_ports(cable)
            except OperatorError as error:
                self._differences.append(Difference("invalid", f"{planned.location}: {error}", (planned.label,)))
            else:
                seen.add(identity)
                yield cable

    def _resolve_end(self, end: PlannedEnd) -> _End:
        try:
            return _End(end, self._resolver.find_ports(end))
        except OperatorError as error:
            raise OperatorError(f"{end.device}: {error.cause}", error.remedy) from None

    def _is_switch_end(self, end: _End) -> bool:
        return end.port != NONE and self._resolver.is_switch[self._node_of[end.port]]

    def _claim_ports(self, cable: _Cable) -> None:
        claims = {}
        for end, other_end in (cable.ends, cable.ends[::-1]):
            # A host's only HCA may match several rows because its other HCAs are absent.
            if end.port in self._owners and self._is_switch_end(end):
                location = self._owners[end.port][0].planned.location
                raise OperatorError(f"{self._format_end(end)} is also in {location}", "Correct one of the rows")
            if end.port != NONE:
                claims[end.port] = cable, other_end
        self._owners |= claims

    def _find_planned_link(self, cable: _Cable) -> int:
        fewer, more = sorted((end.ports for end in cable.ends), key=len)
        return next((port for port in fewer if self._links.get(port) in more), NONE)

    def _take_link(self, port: int) -> int:
        peer = self._links.pop(port)
        self._links.pop(peer, None)
        return peer

    def _check_rate(self, cable: _Cable, port: int) -> bool:
        gbps, planned_gbps = self._gbps[port], cable.planned.gbps
        if gbps < planned_gbps:
            text = f"reseat or replace {self._format_cable(cable)}: it runs at {gbps:g} Gb/s, not {planned_gbps:g}"
            self._differences.append(Difference("slow", text, (cable.label,), (port, self._links[port])))
        return gbps >= planned_gbps

    def _add_difference(self, kind: DifferenceKind, text: str, cables: list[_Cable], *ports: int) -> None:
        self._differences.append(Difference(kind, text, tuple(cable.label for cable in cables), ports))
        for cable in cables:
            del self._pending[cable]

    def _report_unverified(self, cable: _Cable) -> None:
        """An HCA has a default description until its host has booted, so it may be the planned one."""
        absent_end, switch_end = cable.ends
        if absent_end.ports or (peer := self._links.get(switch_end.port)) is None or peer in self._owners:
            return
        node = self._node_of[peer]
        if not self._resolver.is_switch[node] and not self._resolver.get_host_name(node):
            text = f"{self._format_cable(cable)} goes to an HCA without a host name: {self._fabric.format_port(peer)}"
            self._check_rate(cable, switch_end.port)
            self._take_link(switch_end.port)
            self._add_difference("unverified", text, [cable], switch_end.port, peer)

    def _report_swap(self, cable: _Cable) -> None:
        for end, switch_end in (cable.ends, cable.ends[::-1]):
            if switch_end.port not in self._links or len(end.ports) > MAX_HOST_PORTS:
                continue
            for port in sorted(filter(self._links.__contains__, end.ports)):
                other_cable, other_end = self._owners.get(self._links[port], (cable, end))
                other_port = self._links[switch_end.port]
                if other_cable is not cable and other_cable in self._pending and other_port in other_end.ports:
                    # Exchanging the plugs at either end repairs it. Two ports of one device are within reach.
                    pairs = (self._take_link(port), switch_end.port), (port, other_port)
                    self._take_link(other_port)
                    first, second = min(pairs, key=lambda pair: not self._is_same_device(*pair))
                    locations = f"{self._resolver.format_port(first)} and {self._resolver.format_port(second)}"
                    text = f"swap {cable.label} and {other_cable.label} at {locations}"
                    self._add_difference("swapped", text, [cable, other_cable], *pairs[0], *pairs[1])
                    return

    def _is_same_device(self, port: int, other_port: int) -> bool:
        node, other_node = self._node_of[port], self._node_of[other_port]
        host_name = self._resolver.get_host_name(node)
        return node == other_node or (host_name is not None and host_name == self._resolver.get_host_name(other_node))

    def _report_moves(self, cable: _Cable) -> None:
        """Report `cable`, then the cable whose port it occupies, and so on, so that each link is described once."""
        anchor = next((end for end in cable.ends if self._find_anchor_port(end) != NONE), None)
        while anchor and cable in self._pending and (port := self._find_anchor_port(anchor)) != NONE:
            target = cable.ends[cable.ends[0] is anchor]
            wrong_port = self._take_link(port)
            text = (
                f"move {cable.label} from {self._resolver.format_port(wrong_port)} to {self._format_end(target)}"
                f"{'' if target.ports else ', which is not in the fabric'}; "
                f"its other end is at {self._resolver.format_port(port)}"
            )
            if (occupant := self._links.get(target.port)) is not None and occupant not in self._owners:
                text += f"; first unplug the link to {self._resolver.format_port(occupant)}"
            self._add_difference("moved", text, [cable], wrong_port, port)
            cable, anchor = self._owners.get(wrong_port, (cable, None))

    def _find_anchor_port(self, end: _End) -> int:
        """Return the end's port if it has an unexplained link. Another HCA of a host may be outside a partial plan."""
        linked_ports = [port for port in end.ports if port in self._links] if self._is_one_node(end) else []
        return linked_ports[0] if len(linked_ports) == 1 else NONE

    def _is_one_node(self, end: _End) -> bool:
        return len(end.ports) <= MAX_HOST_PORTS and len({self._node_of[port] for port in end.ports}) == 1

    def _report_missing(self) -> None:
        cables_by_absent_device = defaultdict(list)
        for cable in list(self._pending):
            devices = (end.planned.device for end in cable.ends)
            if absent_devices := [device for device in devices if not self._resolver.find_nodes(device)]:
                cables_by_absent_device[absent_devices[-1].lower()].append((absent_devices[-1], cable))
            else:
                self._add_difference("missing", f"connect {self._format_cable(cable)}", [cable])
        for entries in cables_by_absent_device.values():
            cables = [cable for _, cable in entries]
            labels = self._format_cable(cables[0]) if len(cables) == 1 else format_list(each.label for each in cables)
            cable_count = format_count(len(cables), "cable")
            text = f"{entries[0][0]} is not in the fabric: check its power, its name and {cable_count}: {labels}"
            self._add_difference("missing", text, cables)

    def _report_extra(self) -> None:
        is_internal = is_aggregation_node(self._fabric)[self._fabric.port_node].tolist()
        for port, peer in self._links.items():
            if port <= peer and not (is_internal[port] or is_internal[peer]):
                text = f"{self._resolver.format_port(port)} <-> {self._resolver.format_port(peer)} is not in the plan"
                self._differences.append(Difference("extra", text, (), (port, peer)))

    def _format_cable(self, cable: _Cable) -> str:
        return f"{cable.label} ({' <-> '.join(map(self._format_end, cable.ends))})"

    def _format_end(self, end: _End) -> str:
        device, port, hca, rail = end.planned
        if end.port == NONE:
            return " ".join(filter(None, (device, hca or (rail and f"rail {rail}"), port and f"port {port}")))
        has_cage_label = self._is_switch_end(end) and not port.isdigit()
        return self._resolver.format_port(end.port) + (f" ({port})" if has_cage_label else "")
