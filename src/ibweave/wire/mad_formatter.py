"""Formats a packet as one line of text, using the layouts. Zero fields are omitted, and keys are redacted."""

import errno
from collections.abc import Iterator
from enum import IntEnum

from ibweave.util.formatting import decode_node_description, format_count, format_gid, format_guid
from ibweave.wire import sa
from ibweave.wire.layout import Field, Layout
from ibweave.wire.mad import MAD_SIZE, ClassPortInfo, Mad, MadClass, Method, Status
from ibweave.wire.pma import CounterAttribute, PerformanceMad, PortCounters, PortCountersExtended
from ibweave.wire.sa import SaAttribute, SaMad
from ibweave.wire.smp import (
    MAX_HOPS,
    NodeInfo,
    Notice,
    NoticeDetails,
    PortInfo,
    SMInfo,
    Smp,
    SmpAttribute,
    SwitchInfo,
    Trap,
)
from ibweave.wire.umad import HEADER_SIZE, Header

COMMON_HEADER_SIZE = Mad.modifier.span.stop  # the kernel returns only this much of a request that timed out
MAX_RECORDS = 3  # the number of records shown for a GetTable response
SECRET_FIELDS = {"m_key", "sm_key", "sa_key", "key"}

_SMP_LAYOUTS: dict[int, type[Layout]] = {
    SmpAttribute.NOTICE: Notice,
    SmpAttribute.NODE_INFO: NodeInfo,
    SmpAttribute.SWITCH_INFO: SwitchInfo,
    SmpAttribute.PORT_INFO: PortInfo,
    SmpAttribute.SM_INFO: SMInfo,
}
_COUNTER_LAYOUTS: dict[int, type[Layout]] = {
    CounterAttribute.CLASS_PORT_INFO: ClassPortInfo,
    CounterAttribute.PORT_COUNTERS: PortCounters,
    CounterAttribute.PORT_COUNTERS_EXTENDED: PortCountersExtended,
}
_RECORD_LAYOUTS: dict[int, type[Layout]] = {
    SaAttribute.CLASS_PORT_INFO: ClassPortInfo,
    SaAttribute.NOTICE: Notice,
    SaAttribute.INFORM_INFO: sa.InformInfo,
    SaAttribute.NODE: sa.NodeRecord,
    SaAttribute.PORT_INFO: sa.PortInfoRecord,
    SaAttribute.SL_TO_VL: sa.SlToVlRecord,
    SaAttribute.SWITCH_INFO: sa.SwitchInfoRecord,
    SaAttribute.LINEAR_FORWARDING: sa.LftRecord,
    SaAttribute.MULTICAST_FORWARDING: sa.MftRecord,
    SaAttribute.SM_INFO: sa.SMInfoRecord,
    SaAttribute.LINK: sa.LinkRecord,
    SaAttribute.GUID_INFO: sa.GuidInfoRecord,
    SaAttribute.SERVICE: sa.ServiceRecord,
    SaAttribute.PKEY_TABLE: sa.PKeyTableRecord,
    SaAttribute.PATH: sa.PathRecord,
    SaAttribute.VL_ARBITRATION: sa.VlArbitrationRecord,
    SaAttribute.MEMBER: sa.MCMemberRecord,
    SaAttribute.MULTIPATH: sa.MultiPathRecord,
    SaAttribute.SUBSCRIPTION: sa.InformInfoRecord,
}
_ATTRIBUTES: dict[int, type[IntEnum]] = {
    MadClass.LID_ROUTED: SmpAttribute,
    MadClass.DIRECTED: SmpAttribute,
    MadClass.ADMINISTRATION: SaAttribute,
    MadClass.PERFORMANCE: CounterAttribute,
}


def format_packet(packet: bytes) -> str:
    """`DIRECTED GET_RESPONSE NODE_INFO path=0,1,7 tid=0x2a {node_type=2 port_count=36 ...}`"""
    data = packet[HEADER_SIZE:]
    if len(data) < COMMON_HEADER_SIZE:
        return f"truncated packet of {format_count(len(packet), 'byte')}"
    header = Header.from_packet(packet)
    mad = Mad(data)
    attribute_enums = [_ATTRIBUTES[mad.mad_class]] if mad.mad_class in _ATTRIBUTES else []
    words = [
        _get_enum_name(mad.mad_class, MadClass),
        _get_enum_name(mad.method, Method),
        _get_enum_name(mad.attribute, *attribute_enums),
    ]
    if mad.modifier:
        words.append(f"modifier={mad.modifier:#x}")
    words += [*_format_address(header, data), f"tid={mad.tid:#x}"]
    if mad.status:
        words.append(f"status={_get_enum_name(mad.status, Status, sa.SaStatus)}")
    if header.status:
        return " ".join([*words, f"failed={errno.errorcode.get(header.status, header.status)}"])
    return " ".join([*words, *_format_payload(mad)])


def _format_address(header: Header, data: bytes) -> Iterator[str]:
    smp = Smp(data)
    if smp.mad_class != MadClass.DIRECTED:
        yield f"lid={header.lid}" + (f" qp={header.qpn}" if header.qpn > 1 else "")
    elif len(data) >= MAD_SIZE:
        yield "path=" + ",".join(map(str, data[Smp.initial_path.span][: min(smp.hop_count, MAX_HOPS) + 1]))


def _format_payload(mad: Mad) -> Iterator[str]:
    if mad.mad_class == MadClass.ADMINISTRATION:
        yield from _format_sa_payload(SaMad(mad.data))
    elif mad.mad_class == MadClass.PERFORMANCE:
        yield from _format_record(_COUNTER_LAYOUTS.get(mad.attribute), mad.data[PerformanceMad.payload.span])
    elif mad.mad_class in (MadClass.LID_ROUTED, MadClass.DIRECTED):
        payload = mad.data[Smp.payload.span]
        if mad.attribute == SmpAttribute.NODE_DESCRIPTION:
            yield f'"{decode_node_description(payload)}"'
        else:
            yield from _format_record(_SMP_LAYOUTS.get(mad.attribute), payload)
    # The key offsets of other classes are unknown, so their payload is omitted.


def _format_sa_payload(mad: SaMad) -> Iterator[str]:
    layout = _RECORD_LAYOUTS.get(mad.attribute)
    body = mad.data[sa.SA_HEADER_SIZE :]
    if mad.components:
        yield f"components={mad.components:#x}"
    if mad.method not in (Method.GET_TABLE_RESPONSE, Method.GET_MULTI_RESPONSE):
        yield from _format_record(layout, body)
        return
    stride = 8 * mad.record_words
    record_count = len(body) // stride if stride else 0
    yield format_count(record_count, "record")
    for index in range(min(record_count, MAX_RECORDS)):
        yield from _format_record(layout, body[index * stride : (index + 1) * stride])


def _format_record(layout: type[Layout] | None, data: bytes) -> Iterator[str]:
    if layout is None:
        text = data.rstrip(b"\0").hex()
    else:
        data = data.ljust(layout.size, b"\0")
        if layout is Notice and Notice.trap.get(data) == Trap.BAD_M_KEY:  # the M_Key may be valid for other ports
            data = NoticeDetails(data).replace(m_key=0) + data[Notice.issuer_gid.span]
        text = " ".join(
            _format_field(field, value) for field in sa.get_components(layout) if (value := field.get(data))
        )
    if text:
        yield f"{{{text}}}"


def _format_field(field: Field, value: int) -> str:
    name = field.name or f"byte{field.span.start}"
    if name in SECRET_FIELDS:
        return f"{name}=hidden"
    if name in ("description", "name"):
        return f'{name}="{decode_node_description(value.to_bytes(field.width // 8))}"'
    if name.endswith("gid"):
        return f"{name}={format_gid(value)}"
    if name.endswith("guid"):
        return f"{name}={format_guid(value)}"
    if field.width > 64:
        return f"{name}={value.to_bytes(field.width // 8).hex()}"
    return f"{name}={value:#x}" if any(word in name for word in ("mask", "key", "_id", "prefix")) else f"{name}={value}"


def _get_enum_name(value: int, *enums: type[IntEnum]) -> str:
    return next((member.name for enum in enums for member in enum if member == value), f"{value:#x}")
