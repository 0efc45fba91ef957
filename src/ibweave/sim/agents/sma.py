"""The subnet management agent (SMA) of every device: M_Key check, then attribute dispatch (IBA 14.2.4)."""

import struct
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from ibweave.sim.agents.smp_attributes import AttributeData, Handler, SmpAttributeHandlers
from ibweave.sim.devices.hardware import Hardware
from ibweave.sim.devices.traps import TrapGenerator
from ibweave.wire.layout import Field
from ibweave.wire.mad import PERMISSIVE_LID, Mad, Method, Status
from ibweave.wire.smp import DATA_SIZE, PortInfo, Smp, SmpAttribute, Trap

_REQUEST = struct.Struct(">BxBB12xH2xI")  # base version, class version, method, attribute, modifier
_PAYLOAD = Smp.payload.span
_M_KEY = Smp.m_key.span
_METHOD = Mad.method.span.start
_STATUS_LOW = Mad.status.span.stop - 1
_READ_ONLY = frozenset({SmpAttribute.NODE_DESCRIPTION, SmpAttribute.NODE_INFO})
_GET = int(Method.GET)
_SET = int(Method.SET)
_GET_RESPONSE = int(Method.GET_RESPONSE)
_PARTIAL_SET_SIZE = 6  # bytes of a table block that a partly applied Set changes
_PROTECTION_HIDES_KEY, _PROTECTION_BLOCKS_GETS = 1, 2  # M_Key protection levels


@dataclass
class FirmwareFaults:
    """The faults injected into one device's firmware. LID-routed forwarding is not affected."""

    unresponsive: bool = False
    forwards_directed: bool = True  # directed-route SMPs addressed to other devices
    ignores_sets: bool = False
    busy_until: float = 0.0
    pause_count: int = 0  # pauses in progress, during which it drops every SMP addressed to it
    relay_pause_count: int = 0  # those during which it also relays no directed-route SMP
    blocks_above_top: Literal["accept", "reject", "ignore"] = "accept"  # LFT and MFT Sets
    partial_set_counts: Counter[int] = field(default_factory=Counter)  # by attribute: Sets still to be partly applied
    delay_s: float = 0.0  # added to each SMP's service time
    dropped_attributes: set[int] = field(default_factory=set)
    rejected_attributes: set[int] = field(default_factory=set)
    fixed_fields: list[tuple[int, Field]] = field(default_factory=list)  # a Set that changes one is rejected

    @property
    def relays_directed(self) -> bool:
        return self.forwards_directed and not self.relay_pause_count

    def should_drop(self, method: int, attribute: int) -> bool:
        if self.unresponsive or self.pause_count:
            return True
        return attribute in self.dropped_attributes or (self.ignores_sets and method == Method.SET)


class SubnetManagementAgent:
    def __init__(self, hardware: Hardware, traps: TrapGenerator) -> None:
        self._hardware = hardware
        self._traps = traps
        self.attributes = SmpAttributeHandlers(hardware)
        self.faults: dict[int, FirmwareFaults] = {}  # by node
        self.lease_expiry_times: dict[int, float] = {}  # by end port; an M_Key violation starts the lease timer

    def handle_smp(self, arrival_port: int, mad: bytearray, sender_lid: int = PERMISSIVE_LID) -> bool:
        """Convert `mad` into its response, in place. Return False if no response is sent."""
        hardware = self._hardware
        node = self._hardware.port_node[arrival_port]
        base_version, version, method, attribute, modifier = _REQUEST.unpack_from(mad)
        faults = self.faults.get(node)
        if faults and faults.should_drop(method, attribute):
            return False
        m_key = hardware.m_keys.get(hardware.end_port_of[arrival_port])
        if m_key and not self._check_m_key(
            hardware.end_port_of[arrival_port], method, mad[_M_KEY] == m_key, sender_lid
        ):
            return False
        if method != _GET and method != _SET:
            if method == Method.TRAP_REPRESS:
                self._traps.repress_trap(hardware.end_port_of[arrival_port], mad)
                return False
            return _set_error_response(mad, Status.UNSUPPORTED_METHOD)
        if base_version != 1 or version != 1:
            return _set_error_response(mad, Status.BAD_VERSION)
        if faults and hardware.loop.now < faults.busy_until:
            return _set_error_response(mad, Status.BUSY)

        handlers = self.attributes.switch_handlers if node in hardware.forwarding else self.attributes.ca_handlers
        handler = handlers.get(attribute)
        data = bytes(mad[_PAYLOAD]) if method == _SET else None
        if not handler or (data and attribute in _READ_ONLY) or (faults and attribute in faults.rejected_attributes):
            return _set_error_response(mad, Status.UNSUPPORTED_ATTRIBUTE)
        if faults and data and _changes_fixed_field(faults, attribute, handler, arrival_port, modifier, data):
            reply = None
        elif faults and data:
            reply = self._handle_faulty_set(faults, attribute, handler, arrival_port, modifier, data)
        else:
            reply = handler(arrival_port, modifier, data)
        if reply is None:
            mad[_STATUS_LOW] = Status.INVALID_FIELD
            reply = handler(arrival_port, modifier, None) or b""
        mad[_METHOD] = _GET_RESPONSE
        mad[_PAYLOAD] = reply.ljust(DATA_SIZE, b"\0")
        if m_key and attribute == SmpAttribute.PORT_INFO and mad[_M_KEY] != m_key:
            self._hide_m_key(hardware.end_port_of[arrival_port], mad)
        return True

    def _handle_faulty_set(
        self, faults: FirmwareFaults, attribute: int, handler: Handler, arrival_port: int, modifier: int, data: bytes
    ) -> AttributeData:
        if faults.blocks_above_top != "accept" and self.attributes.is_above_top(arrival_port, attribute, modifier):
            return None if faults.blocks_above_top == "reject" else handler(arrival_port, modifier, None)
        if faults.partial_set_counts[attribute] and (current := handler(arrival_port, modifier, None)):
            faults.partial_set_counts[attribute] -= 1
            if attribute == SmpAttribute.PORT_INFO:
                data = bytes(PortInfo(data).replace(lid=PortInfo.lid.get(current)))
            else:
                data = data[:_PARTIAL_SET_SIZE] + bytes(current[_PARTIAL_SET_SIZE:]).ljust(
                    DATA_SIZE - _PARTIAL_SET_SIZE, b"\0"
                )
        return handler(arrival_port, modifier, data)

    def should_drop(self, port: int, method: int, attribute: int) -> bool:
        """Return whether a firmware fault drops a MAD that is addressed to another agent of the device."""
        faults = self.faults.get(self._hardware.port_node[port])
        return faults is not None and faults.should_drop(method, attribute)

    def _check_m_key(self, port: int, method: int, key_matches: bool, sender_lid: int) -> bool:
        hardware = self._hardware
        now = self._hardware.loop.now
        if port in self.lease_expiry_times and self.lease_expiry_times[port] <= now:
            del self.lease_expiry_times[port]
            hardware.update_port_info(port, m_key_protection=0)  # so that a new SM can read the M_Key
        if key_matches:
            self.lease_expiry_times.pop(port, None)
            return True
        info = PortInfo(hardware.get_port_info(port))
        if method == Method.GET and info.m_key_protection < _PROTECTION_BLOCKS_GETS:
            return True
        hardware.update_port_info(port, m_key_violations=min(info.m_key_violations + 1, 0xFFFF))
        if info.m_key_lease_s:
            self.lease_expiry_times.setdefault(port, now + info.m_key_lease_s)
        if Trap.BAD_M_KEY not in self._traps.unrepressed.get(port, ()):
            self._traps.raise_trap(port, Trap.BAD_M_KEY, lid=sender_lid)
        return False

    def _hide_m_key(self, port: int, mad: bytearray) -> None:
        if PortInfo.m_key_protection.get(self._hardware.get_port_info(port)) == _PROTECTION_HIDES_KEY:
            PortInfo.m_key.add_byte_offset(_PAYLOAD.start).put(mad, 0)


def _set_error_response(mad: bytearray, status: Status) -> bool:
    mad[_METHOD] = _GET_RESPONSE
    mad[_STATUS_LOW] = status
    return True


def _changes_fixed_field(
    faults: FirmwareFaults, attribute: int, handler: Handler, arrival_port: int, modifier: int, data: bytes
) -> bool:
    fields = [fixed for field_attribute, fixed in faults.fixed_fields if field_attribute == attribute]
    current = handler(arrival_port, modifier, None) if fields else None
    return current is not None and any(fixed.get(data) not in (0, fixed.get(current)) for fixed in fields)
