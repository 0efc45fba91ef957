"""The performance management agent (PMA) of every device (IBA 16.1)."""

from ibweave.sim.devices.hardware import Hardware
from ibweave.wire.mad import ClassPortInfo, Method, Status
from ibweave.wire.pma import (
    ALL_PORTS,
    CLASS_VERSION,
    SELECT_ORDER,
    CounterAttribute,
    CounterCapability,
    CounterCapability2,
    PerformanceMad,
    PortCounters,
    PortCountersExtended,
)

_PAYLOAD = PerformanceMad.payload.span
_CAPABILITIES = CounterCapability.EXTENDED | CounterCapability.XMIT_WAIT | CounterCapability.QP1_DROPPED
_EXTENDED_NAMES = tuple(name for name in PortCountersExtended.fields if "select" not in name)
_LAYOUTS: dict[int, tuple[type[PortCounters | PortCountersExtended], tuple[str, ...], int]] = {
    # The layout, its counters in the order of their select bits, and the number of bits used in CounterSelect.
    CounterAttribute.PORT_COUNTERS: (PortCounters, SELECT_ORDER, 16),
    CounterAttribute.PORT_COUNTERS_EXTENDED: (PortCountersExtended, _EXTENDED_NAMES, 8),
}


def handle_performance_mad(hardware: Hardware, port: int, mad: bytes) -> bytes:
    request = PerformanceMad(mad)
    status, data = _execute_request(hardware, hardware.port_node[port], request)
    header = request.replace(method=Method.GET_RESPONSE, status=status)[: _PAYLOAD.start]
    return (header + data).ljust(PerformanceMad.size, b"\0")


def _execute_request(hardware: Hardware, node: int, request: PerformanceMad) -> tuple[Status, bytes]:
    is_switch = node in hardware.forwarding
    if request.class_version != CLASS_VERSION:
        return Status.BAD_VERSION, b""
    if request.attribute == CounterAttribute.CLASS_PORT_INFO and request.method == Method.GET:
        return Status.OK, ClassPortInfo.pack(
            base_version=1,
            class_version=CLASS_VERSION,
            capability_mask=_CAPABILITIES | CounterCapability.ALL_PORT_SELECT if is_switch else _CAPABILITIES,
            capability_mask2=CounterCapability2.EXTENDED_ERRORS if hardware.counters.supports_extended_errors else 0,
            response_time=18,
        )
    if request.attribute not in _LAYOUTS:
        return Status.UNSUPPORTED_ATTRIBUTE, b""

    layout, names, select_bit_count = _LAYOUTS[request.attribute]
    requested = layout(request.data[_PAYLOAD])
    ports = hardware.get_node_ports(node)
    if is_switch and requested.port_select == ALL_PORTS:
        ports = ports[1:]
    elif (0 if is_switch else 1) <= requested.port_select < len(ports):
        ports = ports[requested.port_select :][:1]
    else:
        return Status.INVALID_FIELD, b""

    clear_mask = requested.counter_select % (1 << select_bit_count) | requested.counter_select2 << select_bit_count
    values = {}
    for bit, name in enumerate(names):
        if request.method == Method.SET and clear_mask >> bit & 1:
            for port in ports:
                hardware.counters.clear(port, layout, name)
        total = sum(hardware.counters.get_since_clear(port, layout, name) for port in ports)
        values[name] = min(total, (1 << layout.fields[name].width) - 1)
    return Status.OK, requested.replace(**values)
