"""Finds the virtual and multi-plane ports that NVIDIA's SM manages. Only ports that advertise them are queried."""

import numpy as np

from ibweave.fabric.model import Fabric
from ibweave.sm.configure.report import format_ports
from ibweave.sm.context import SmContext
from ibweave.util.arrays import Ints, concatenate_ranges
from ibweave.util.formatting import format_count
from ibweave.wire.nvidia import MULTI_PLANE_TEMPLATES, VPORTS_PER_BLOCK, HierarchyInfo, VirtualizationInfo
from ibweave.wire.smp import Capability, Capability2, PortInfo, PortState, SmpAttribute


async def describe_virtual_ports(context: SmContext) -> list[str]:
    """Count the Active virtual ports. Only block 0 of VPortState is read: the modifier is not public."""
    fabric, smp_client = context.fabric, context.smp_client
    capable_ports = _filter_by_capability(fabric, fabric.get_ca_ports(), Capability2.VIRTUALIZATION)
    info = await smp_client.get(capable_ports, SmpAttribute.VIRTUALIZATION_INFO)
    is_enabled = info.ok & (VirtualizationInfo.enabled.get_column(info.data) == 1)
    ports, top_indexes = capable_ports[is_enabled], VirtualizationInfo.top_index.get_column(info.data[is_enabled])
    replies = await smp_client.get(ports, SmpAttribute.VPORT_STATE)
    states = np.stack([replies.data >> 4, replies.data & 0xF], axis=2).reshape(len(ports), VPORTS_PER_BLOCK)
    is_active = (states == PortState.ACTIVE) & (np.arange(VPORTS_PER_BLOCK) <= top_indexes[:, None])
    counts = is_active[:, 1:].sum(axis=1) * replies.ok  # virtual port 0 is the physical function

    lines = []
    if counts.any():
        count = format_count(int(counts.sum()), "active virtual port")
        lines.append(f"Found {count} on {format_ports(fabric, ports[counts > 0])}")
    unread_ports = np.union1d(capable_ports[~info.ok], ports[~replies.ok | (top_indexes >= VPORTS_PER_BLOCK)])
    if len(unread_ports):
        lines.append(f"Not every virtual port could be read on {format_ports(fabric, unread_ports)}")
    return lines


async def describe_multi_plane_ports(context: SmContext) -> list[str]:
    fabric, smp_client = context.fabric, context.smp_client
    xdr_ports = _filter_by_capability(fabric, fabric.get_linked_ports(), Capability2.XDR)
    first = await smp_client.get(xdr_ports, SmpAttribute.HIERARCHY_INFO, fabric.port_number[xdr_ports])
    record_counts = HierarchyInfo.top_active_index.get_column(first.data) * first.ok
    ports, indexes = np.repeat(xdr_ports, record_counts), concatenate_ranges(np.ones_like(record_counts), record_counts)
    rest = await smp_client.get(ports, SmpAttribute.HIERARCHY_INFO, indexes << 8 | fabric.port_number[ports])
    multi_plane_ports = np.union1d(
        *(
            queried[replies.ok & np.isin(HierarchyInfo.template.get_column(replies.data), MULTI_PLANE_TEMPLATES)]
            for queried, replies in ((xdr_ports, first), (ports, rest))
        )
    )
    if not len(multi_plane_ports):
        return []
    return [
        f"Found multi-plane ports, which would be routed as unrelated links: {format_ports(fabric, multi_plane_ports)}"
    ]


def _filter_by_capability(fabric: Fabric, ports: Ints, capability: Capability2) -> Ints:
    end_ports = fabric.end_port_of[ports]
    masks = PortInfo.capability_mask2.get_column(fabric.port_info[end_ports])
    return ports.compress(fabric.has_capability(end_ports, Capability.MASK2) & (masks & int(capability) != 0))
