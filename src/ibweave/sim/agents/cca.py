"""The congestion control agent (CCA) of every device (IBA annex A10). It stores settings but does not apply them."""

from ibweave.sim.devices.hardware import Hardware
from ibweave.wire.congestion import (
    CCT_ENTRIES_PER_BLOCK,
    CLASS_VERSION,
    CctBlockHeader,
    CongestionAttribute,
    CongestionMad,
)
from ibweave.wire.mad import Method, Status

TABLE_BLOCKS = 2

_PAYLOAD = CongestionMad.payload.span
_SWITCH_ATTRIBUTES = {CongestionAttribute.SWITCH_SETTING}
_CA_ATTRIBUTES = {CongestionAttribute.CA_SETTING, CongestionAttribute.TABLE}


def handle_congestion_mad(hardware: Hardware, port: int, mad: bytes) -> bytes:
    request = CongestionMad(mad)
    stored = hardware.tables.congestion.setdefault(port, {})
    status = _validate_request(request, is_switch=hardware.port_node[port] in hardware.forwarding)
    if not status and request.method == Method.SET:
        stored[request.attribute, request.modifier] = mad[_PAYLOAD]
    header = request.replace(method=Method.GET_RESPONSE, status=status)[: _PAYLOAD.start]
    return (header + stored.get((request.attribute, request.modifier), b"")).ljust(CongestionMad.size, b"\0")


def _validate_request(request: CongestionMad, is_switch: bool) -> Status:
    if request.class_version != CLASS_VERSION:
        return Status.BAD_VERSION
    if request.attribute not in (_SWITCH_ATTRIBUTES if is_switch else _CA_ATTRIBUTES):
        return Status.UNSUPPORTED_ATTRIBUTE
    if request.attribute != CongestionAttribute.TABLE:
        return Status.INVALID_FIELD if request.modifier else Status.OK
    last_block = max(request.modifier, CctBlockHeader(request.data[_PAYLOAD]).last_index // CCT_ENTRIES_PER_BLOCK)
    return Status.OK if last_block < TABLE_BLOCKS else Status.INVALID_FIELD
