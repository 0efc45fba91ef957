"""Writes a fabric in `ibnetdiscover`'s format, which both ibsim and `parse_topology` load."""

from collections.abc import Iterator

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.formatting import decode_node_description
from ibweave.wire.rates import format_link_rate
from ibweave.wire.smp import DATA_SIZE, NodeInfo, NodeType, PortInfo, SwitchInfo

_KEYWORD_AND_PREFIX = {NodeType.SWITCH: ("Switch", "S"), NodeType.CA: ("Ca", "H"), NodeType.ROUTER: ("Rt", "R")}


def format_topology(fabric: Fabric, origin: int = NONE) -> str:
    """Format the present nodes. The node of `origin` (or `fabric.origin`) is first: ibsim attaches clients to it."""
    return "\n".join(generate_topology_lines(fabric, origin))


def generate_topology_lines(fabric: Fabric, origin: int = NONE) -> Iterator[str]:
    return _TopologyWriter(fabric).generate_lines(fabric.origin if origin == NONE else origin)


class _TopologyWriter:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.node_types = [
            NodeType(node_type) for node_type in NodeInfo.node_type.get_column(fabric.node_info).tolist()
        ]
        guids = fabric.node_guid.tolist()
        self.node_ids = [
            f'"{_KEYWORD_AND_PREFIX[node_type][1]}-{guid:016x}"'
            for node_type, guid in zip(self.node_types, guids, strict=True)
        ]
        self.descriptions = [
            decode_node_description(bytes(raw))[:DATA_SIZE].replace('"', "'") for raw in fabric.description
        ]

    def generate_lines(self, origin: int) -> Iterator[str]:
        fabric = self.fabric
        nodes = np.unique(fabric.port_node[fabric.present]).tolist()
        yield "#\n# Topology file: written by ibweave\n#"
        if origin != NONE:
            origin_node = fabric.port_node[origin]
            nodes.sort(key=lambda node: node != origin_node)
            yield f"# Initiated from node {fabric.node_guid[origin_node]:016x} port {fabric.port_guid[origin]:016x}"
        link_lines = self._format_link_lines()
        for node in nodes:
            yield from self._generate_node_header(node)
            yield from link_lines.get(node, ())
        yield ""

    def _generate_node_header(self, node: int) -> Iterator[str]:
        node_info = NodeInfo(self.fabric.node_info[node])
        keyword = _KEYWORD_AND_PREFIX[self.node_types[node]][0]
        yield (
            f"\nvendid={node_info.vendor_id:#x}\ndevid={node_info.device_id:#x}\nsysimgguid={node_info.system_guid:#x}"
        )
        port_guid_suffix = detail = ""
        if self.node_types[node] == NodeType.SWITCH:
            port = self.fabric.first_port[node]
            enhanced = SwitchInfo(self.fabric.switch_info[node]).enhanced_port0
            port_guid_suffix = f"({node_info.node_guid:x})"
            detail = (
                f" {'enhanced' if enhanced else 'base'} port 0 lid {self.fabric.lid[port]} lmc {self.fabric.lmc[port]}"
            )
        yield f"{keyword.lower()}guid={node_info.node_guid:#x}{port_guid_suffix}"
        yield f'{keyword}\t{node_info.port_count} {self.node_ids[node]}\t\t# "{self.descriptions[node]}"{detail}'

    def _format_link_lines(self) -> dict[int, list[str]]:
        fabric = self.fabric
        ports = fabric.get_linked_ports()
        ports = ports[fabric.present[fabric.peer[ports]]]
        nodes = fabric.port_node.tolist()
        lids = fabric.lid[fabric.end_port_of].tolist()
        lmcs = fabric.lmc.tolist()
        is_switch_port = fabric.is_switch_port(np.arange(fabric.port_count)).tolist()
        port_labels = [
            f"[{number}]" if is_switch else f"[{number}]({guid:x}) "
            for number, guid, is_switch in zip(
                fabric.port_number.tolist(), fabric.port_guid.tolist(), is_switch_port, strict=True
            )
        ]
        rates = map(
            format_link_rate,
            PortInfo.width_active.get_column(fabric.port_info[ports]).tolist(),
            fabric.get_speed_codes(ports).tolist(),
            strict=True,
        )
        lines: dict[int, list[str]] = {}
        for port, peer, rate in zip(ports.tolist(), fabric.peer[ports].tolist(), rates, strict=True):
            local_lid_text = "" if is_switch_port[port] else f"lid {lids[port]} lmc {lmcs[port]} "
            peer_name = self.descriptions[nodes[peer]].replace("=", " ")  # ibsim would parse `w=1` as an option
            lines.setdefault(nodes[port], []).append(
                f"{port_labels[port]}\t{self.node_ids[nodes[peer]]}{port_labels[peer]}\t\t"
                f'# {local_lid_text}"{peer_name}" lid {lids[peer]} {rate}'
            )
        return lines
