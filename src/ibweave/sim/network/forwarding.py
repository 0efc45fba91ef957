"""Hop-by-hop forwarding of LID-routed packets, using the devices' current tables and port settings."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ibweave.fabric.model import NONE, Fabric
from ibweave.sim.devices.hardware import Hardware
from ibweave.sim.devices.port_info_validation import PortRole
from ibweave.wire.mad import FIRST_MULTICAST_LID, PERMISSIVE_LID
from ibweave.wire.rates import MTU_BYTES, VL_COUNT
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER, NO_ROUTE, PortInfo, PortState, SwitchInfo

MANAGEMENT_SL = -1  # pseudo-SL of SMPs, which use VL15 and need only a physical link
MAX_CACHED_ROUTES = 1 << 16
MAX_MTU = max(MTU_BYTES.values())


class Drop(NamedTuple):
    port: int
    reason: str
    counter: str = ""  # the counter of `port` that the drop increments, if any

    def format_message(self, fabric: Fabric) -> str:
        return f"dropped at {fabric.format_port(self.port)}: {self.reason}"


@dataclass(slots=True)
class Route:
    """A unicast packet has one arrival or one drop; a multicast packet has any number of each."""

    arrivals: list[int] = field(default_factory=list)  # the ingress ports of the destination devices
    links: list[tuple[int, int]] = field(default_factory=list)  # (sending port, receiving port)
    drops: list[Drop] = field(default_factory=list)
    mtu: int = MAX_MTU  # the minimum along the route


def trace_route(hardware: Hardware, source: int, dlid: int, sl: int, pkey: int, size: int = 0) -> Route:
    """Trace a packet from end port `source`. The destination's P_Key and Q_Key checks are not included."""
    cache = hardware.lid_route_cache
    key = (source, dlid, sl, pkey)
    cached_route: Route | None = cache.get(key)
    if cached_route is None:
        if len(cache) >= MAX_CACHED_ROUTES:
            cache.clear()
        cached_route = cache[key] = _RouteTracer(hardware, dlid, sl, pkey, 0).trace_from(source)
    return cached_route if size <= cached_route.mtu else _RouteTracer(hardware, dlid, sl, pkey, size).trace_from(source)


def is_pkey_match(first_pkey: int, second_pkey: int) -> bool:
    """Return whether the PKeys have the same partition and at least one is a full member (IBA 10.9.3)."""
    return bool(
        first_pkey & DEFAULT_PKEY
        and not (first_pkey ^ second_pkey) & DEFAULT_PKEY
        and (first_pkey | second_pkey) & FULL_MEMBER
    )


@lru_cache(maxsize=4096)
def find_pkey_index(table: tuple[int, ...], pkey: int) -> int | None:
    """Return the index of the first entry of `table` that matches a packet's `pkey`, or None."""
    return next((index for index, key in enumerate(table) if is_pkey_match(pkey, key)), None)


class _RouteTracer:
    def __init__(self, hardware: Hardware, dlid: int, sl: int, pkey: int, size: int) -> None:
        self.hardware = hardware
        self.dlid = dlid
        self.sl = sl
        self.pkey = pkey
        self.size = size
        self.multicast = FIRST_MULTICAST_LID <= dlid < PERMISSIVE_LID
        self.route = Route()
        self._pending_in_ports: list[int] = []  # switch ingress ports from which the packet is still to be forwarded
        self._used_out_ports: set[int] = set()

    def trace_from(self, source: int) -> Route:
        hardware = self.hardware
        if hardware.port_node[source] in hardware.unpowered:
            self._record_drop(source, "the device is powered off")
        elif self.sl != MANAGEMENT_SL and hardware.get_port_state(source) != PortState.ACTIVE:
            self._drop_inactive(source)
        elif hardware.has_lid(source, self.dlid):
            self.route.arrivals.append(source)
        elif hardware.roles[source] == PortRole.CA:
            self._transmit(0, source)
        else:
            self._pending_in_ports.append(source)
        while self._pending_in_ports:
            (self._forward_multicast if self.multicast else self._forward_unicast)(self._pending_in_ports.pop())
        return self.route

    def _forward_unicast(self, in_port: int) -> None:
        hardware = self.hardware
        dlid = self.dlid
        node = hardware.port_node[in_port]
        in_port_number = hardware.port_number[in_port]
        lft_top = SwitchInfo.linear_top.get(hardware.get_switch_info(node))
        port_number = hardware.forwarding[node].lft[dlid] if dlid <= lft_top else NO_ROUTE
        adaptive_routing = hardware.tables.adaptive_routing.get(node)
        if adaptive_routing and 0 < port_number <= hardware.port_counts[node]:
            is_link_up = hardware.link[hardware.first_port[node] + port_number] != NONE
            port_number = adaptive_routing.select_port(dlid, port_number, is_link_up)
        if dlid > lft_top:
            self._record_drop(in_port, f"LID {dlid} is above the switch's LinearFDBTop, {lft_top}", "relay_errors")
        elif port_number > hardware.port_counts[node]:
            self._record_drop(in_port, f"the LFT has no port for LID {dlid}", "relay_errors")
        elif port_number == 0:
            self._record_arrival(in_port)
        elif port_number == in_port_number:
            self._record_drop(in_port, f"the LFT entry for LID {dlid} is the ingress port", "relay_errors")
        else:
            self._transmit(in_port_number, hardware.first_port[node] + port_number)

    def _forward_multicast(self, in_port: int) -> None:
        hardware = self.hardware
        node = hardware.port_node[in_port]
        in_port_number = hardware.port_number[in_port]
        port_numbers = get_multicast_ports(hardware, node, self.dlid)
        if not port_numbers:
            self._record_drop(in_port, f"the MFT has no port for MLID {self.dlid:#x}", "relay_errors")
        for port_number in port_numbers:
            if port_number == in_port_number:
                continue
            if port_number:
                self._transmit(in_port_number, hardware.first_port[node] + port_number)
            else:
                self._record_arrival(in_port)

    def _transmit(self, in_port_number: int, out_port: int) -> None:
        hardware = self.hardware
        remote_port = self.hardware.link[out_port]
        if remote_port == NONE:
            self._record_drop(out_port, "the link is down", "transmit_discards")
        elif out_port in self._used_out_ports:
            self._record_drop(out_port, f"forwarding loop for LID {self.dlid}")
        elif self.sl == MANAGEMENT_SL or self._check_egress(in_port_number, out_port, remote_port):
            self._used_out_ports.add(out_port)
            self.route.links.append((out_port, remote_port))
            if hardware.roles[remote_port] == PortRole.CA:
                self._record_arrival(remote_port)
            elif self.sl == MANAGEMENT_SL or self._check_inbound_pkey(remote_port):
                self._pending_in_ports.append(remote_port)

    def _check_egress(self, in_port_number: int, out_port: int, remote_port: int) -> bool:
        hardware = self.hardware
        if hardware.get_port_state(out_port) != PortState.ACTIVE:
            return self._drop_inactive(out_port)
        if hardware.get_port_state(remote_port) < PortState.ARMED:
            return self._drop_inactive(remote_port)
        vl = hardware.tables.get_vl(in_port_number, out_port, self.sl)
        info = hardware.get_port_info(out_port)
        for port, counter in ((out_port, "transmit_discards"), (remote_port, "receive_errors")) if vl else ():
            if vl >= (vl_count := VL_COUNT[PortInfo.operational_vls.get(hardware.get_port_info(port))]):
                return self._record_drop(
                    port, f"SL {self.sl} maps to VL {vl}, but the operational VLs are 0 to {vl_count - 1}", counter
                )
        mtu = MTU_BYTES[PortInfo.neighbor_mtu.get(info)]
        self.route.mtu = min(self.route.mtu, mtu)
        if self.size > mtu:
            return self._record_drop(out_port, f"{self.size} bytes exceed the link's MTU of {mtu}", "transmit_discards")
        if (
            PortInfo.enforce_outbound.get(info)
            and find_pkey_index(hardware.tables.get_pkey_table(out_port), self.pkey) is None
        ):
            return self._record_drop(
                out_port, f"outbound enforcement rejects P_Key {self.pkey:#06x}", "transmit_constraint_errors"
            )
        return True

    def _check_inbound_pkey(self, in_port: int) -> bool:
        """Apply inbound partition enforcement. A limited entry does not admit a packet with the full-member PKey."""
        if PortInfo.enforce_inbound.get(self.hardware.get_port_info(in_port)):
            pkeys = self.hardware.tables.get_pkey_table(in_port)
            if self.pkey not in pkeys and self.pkey | FULL_MEMBER not in pkeys:
                reason = f"inbound enforcement rejects P_Key {self.pkey:#06x}"
                return self._record_drop(in_port, reason, "receive_constraint_errors")
        return True

    def _record_arrival(self, in_port: int) -> None:
        end_port = self.hardware.end_port_of[in_port]
        if not self.multicast and not self.hardware.has_lid(end_port, self.dlid):
            self._record_drop(end_port, f"DLID {self.dlid} does not match the port's LID {self.hardware.lid[end_port]}")
        elif self.sl != MANAGEMENT_SL and self.hardware.get_port_state(end_port) < PortState.ARMED:
            self._drop_inactive(end_port)
        else:
            self.route.arrivals.append(in_port)

    def _drop_inactive(self, port: int) -> bool:
        state = PortState(self.hardware.get_port_state(port)).name.title()
        return self._record_drop(port, f"the port is {state}, not Active", "transmit_discards")

    def _record_drop(self, port: int, reason: str, counter: str = "") -> bool:
        self.route.drops.append(Drop(port, reason, counter))
        return False


def get_multicast_ports(hardware: Hardware, node: int, mlid: int) -> list[int]:
    """Return the port numbers to which switch `node` replicates `mlid`. MulticastFDBTop 0 means no limit."""
    if 0 < SwitchInfo.multicast_top.get(hardware.get_switch_info(node)) < mlid:
        return []
    return hardware.forwarding[node].get_multicast_ports(mlid, hardware.port_counts[node])
