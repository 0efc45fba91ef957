"""Diagnosis of why two IPoIB interfaces cannot communicate: the first step of connection setup that fails."""

from collections.abc import Iterator

from ibweave.ipoib.ca_port import CaPort
from ibweave.ipoib.interface import IpoibInterface
from ibweave.sim.network.forwarding import Route, is_pkey_match, trace_route
from ibweave.util.formatting import format_gid, format_list
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER, PortState


def get_shared_partitions(source: CaPort, destination: CaPort) -> list[int]:
    """Return the partitions in which both ports are members and at least one is a full member."""
    destination_pkeys = destination.sim.get_pkeys(destination.port)
    pkeys = [
        pkey
        for pkey in source.sim.get_pkeys(source.port)
        if any(is_pkey_match(pkey, other_pkey) for other_pkey in destination_pkeys)
    ]
    return [pkey & DEFAULT_PKEY for pkey in pkeys]


def diagnose_connectivity(source: IpoibInterface, destination: IpoibInterface) -> str | None:
    """Return the first failure between two interfaces of one partition, or None if both directions work."""
    return next(_iter_failures(source, destination), None)


def get_path_links(source: IpoibInterface, destination: IpoibInterface) -> list[tuple[int, int]]:
    path = source.paths.get_cached(destination.queue_pair.gid)
    return _trace_from(source, *(path or (destination.ca_port.port_info.lid, 0))).links


def _iter_failures(source: IpoibInterface, destination: IpoibInterface) -> Iterator[str]:
    for ca_port in (source.ca_port, destination.ca_port):
        if not ca_port.is_active:
            yield f"{_format_port(ca_port)} is {PortState(ca_port.port_info.state).name.title()}, not Active"
    if source.partition not in get_shared_partitions(source.ca_port, destination.ca_port):
        yield (
            f"the ports share no partition in which at least one is a full member. "
            f"{_format_memberships(source.ca_port)}. {_format_memberships(destination.ca_port)}"
        )
    for interface in (source, destination):
        yield from _diagnose_carrier(interface)
    for sender, receiver in ((source, destination), (destination, source)):
        path = sender.paths.get_cached(receiver.queue_pair.gid)
        if not path and (failure := sender.paths.get_failure(receiver.queue_pair.gid)):
            cause = failure + _diagnose_sa_path(sender)
            yield f"{_format_port(sender.ca_port)} has no path to {_format_port(receiver.ca_port)}: {cause}"
        lid, sl = path or (receiver.ca_port.port_info.lid, 0)
        yield from _diagnose_route(f"packets for LID {lid}", _trace_from(sender, lid, sl), receiver)
    if group := source.groups.broadcast:
        yield from _diagnose_route("ARP broadcasts", _trace_from(source, group.mlid, group.sl), destination)


def _diagnose_carrier(interface: IpoibInterface) -> Iterator[str]:
    if not interface.mtu:
        mgid = interface.groups.broadcast_mgid
        failure = interface.groups.failures.get(mgid, "the SA has not responded yet")
        advice = _diagnose_sa_path(interface) or (
            f". Partition {interface.partition:#06x} needs the ipoib flag, with an mtu and rate that the port supports"
        )
        yield f"{_format_port(interface.ca_port)} cannot join the broadcast group {format_gid(mgid)}: {failure}{advice}"


def _diagnose_route(packet_kind: str, packet_route: Route, receiver: IpoibInterface) -> Iterator[str]:
    fabric = receiver.ca_port.sim.fabric
    if receiver.ca_port.port not in packet_route.arrivals:
        drop_summary = format_list((drop.format_message(fabric) for drop in packet_route.drops), 2)
        yield f"{packet_kind} are {drop_summary or f'not forwarded to {_format_port(receiver.ca_port)}'}"


def _diagnose_sa_path(interface: IpoibInterface) -> str:
    """Return a clause that says why SA queries or responses are dropped, or "" if they are not."""
    ca_port = interface.ca_port
    sim = interface.ca_port.sim
    pkey = sim.get_pkeys(ca_port.port)[ca_port.get_pkey_index(DEFAULT_PKEY) or 0]
    request_route = trace_route(sim.hardware, ca_port.port, ca_port.port_info.sm_lid, ca_port.port_info.sm_sl, pkey)
    if request_route.drops:
        return f", because SA queries are {request_route.drops[0].format_message(sim.fabric)}"
    sm_port = sim.hardware.end_port_of[request_route.arrivals[0]]
    response_route = trace_route(
        sim.hardware, sm_port, ca_port.port_info.lid, ca_port.port_info.sm_sl, DEFAULT_PKEY | FULL_MEMBER
    )
    if response_route.drops:
        return f", because SA responses are {response_route.drops[0].format_message(sim.fabric)}"
    return ""


def _trace_from(sender: IpoibInterface, lid: int, sl: int) -> Route:
    return trace_route(sender.ca_port.sim.hardware, sender.ca_port.port, lid, sl, sender.queue_pair.pkey)


def _format_memberships(ca_port: CaPort) -> str:
    pkeys = [pkey for pkey in ca_port.sim.get_pkeys(ca_port.port) if pkey & DEFAULT_PKEY]
    memberships = [f"{'full' if pkey & FULL_MEMBER else 'limited'} in {pkey & DEFAULT_PKEY:#06x}" for pkey in pkeys]
    return f"{_format_port(ca_port)} is {format_list(memberships)}"


def _format_port(ca_port: CaPort) -> str:
    return ca_port.sim.fabric.format_port(ca_port.port)
