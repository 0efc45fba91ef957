"""Finds the devices that have taken a planned device's cables, so that each is one difference."""

from collections import Counter, defaultdict
from contextlib import suppress

from ibweave.cabling.model import CablingPlan
from ibweave.cabling.resolver import EndResolver
from ibweave.fabric.model import NONE, Fabric
from ibweave.util.errors import OperatorError

# Fewer cables than this are reported one by one.
MIN_CABLES_IF_ABSENT = 2
MIN_CABLES_IF_PRESENT = 4


def find_replacements(fabric: Fabric, plan: CablingPlan, resolver: EndResolver) -> dict[str, tuple[int, ...]]:
    """Return, by lowercase planned name, the nodes of the other switch or host that has most of its cables."""
    remote_node_of = fabric.port_node[fabric.peer].tolist()
    peers = fabric.peer.tolist()
    votes: dict[str, list[int]] = defaultdict(list)
    for cable in plan.cables:
        for end, remote_end in (cable.ends, cable.ends[::-1]):
            device_votes = votes[end.device.lower()]
            with suppress(OperatorError):  # the comparison reports it
                if len(ports := resolver.find_ports(remote_end)) == 1 and peers[port := min(ports)] != NONE:
                    device_votes.append(remote_node_of[port])

    replacements = {}
    for device, nodes in votes.items():
        planned_nodes = set(resolver.find_nodes(device))
        min_count = MIN_CABLES_IF_PRESENT if planned_nodes else MIN_CABLES_IF_ABSENT
        if len(nodes) < min_count or sum(node in planned_nodes for node in nodes) * 2 >= len(nodes):
            continue
        candidate, count = Counter(_get_device_nodes(resolver, node) for node in nodes).most_common(1)[0]
        if candidate and count >= min_count and count * 2 > len(nodes) and planned_nodes.isdisjoint(candidate):
            replacements[device] = candidate

    # A device can have only one position. Dropping a replacement returns its device to the planned position.
    claim_counts = Counter(replacements.values())
    replacements = {device: nodes for device, nodes in replacements.items() if claim_counts[nodes] == 1}
    claimant_of = {node: device for device, nodes in replacements.items() for node in nodes}
    unmoved_devices = [device for device in votes if device not in replacements]
    while unmoved_devices:
        for node in resolver.find_nodes(unmoved_devices.pop()):
            if node in claimant_of and claimant_of[node] in replacements:
                del replacements[claimant_of[node]]
                unmoved_devices.append(claimant_of[node])
    return replacements


def _get_device_nodes(resolver: EndResolver, node: int) -> tuple[int, ...]:
    """Return the switch, all HCAs of the host, or nothing for an HCA without a host name."""
    if resolver.is_switch[node]:
        return (node,)
    host_name = resolver.get_host_name(node)
    return resolver.find_nodes(host_name) if host_name else ()
