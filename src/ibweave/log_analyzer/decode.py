"""Formats the numeric codes in a log as names."""

from enum import IntEnum
from ipaddress import IPv4Address

from ibweave.util.formatting import format_gid
from ibweave.wire.mad import Method, Status
from ibweave.wire.sa import MCMemberRecord, SaAttribute, SaStatus, get_components
from ibweave.wire.smp import SmpAttribute, Trap

IPV4_SIGNATURE, IPV6_SIGNATURE = 0x401B, 0x601B
IPV4_BROADCAST_ADDRESS = 0xFFFFFFFF

# Specification names that differ from the enum member's name in CamelCase.
_SPECIFICATION_NAMES = {
    "SM_INFO": "SMInfo",
    "GUID_INFO": "GUIDInfo",
    "PKEY_TABLE": "P_KeyTable",
    "SL_TO_VL": "SLtoVLMappingTable",
    "VL_ARBITRATION": "VLArbitrationTable",
    "LINEAR_FORWARDING": "LinearForwardingTable",
    "MULTICAST_FORWARDING": "MulticastForwardingTable",
    "MEMBER": "MCMember",
    "GET_RESPONSE": "reply to",
}
_KERNEL_ERRORS = {
    5: "I/O error",
    11: "try again",
    12: "out of memory",
    16: "busy",
    19: "no such device",
    22: "invalid request",
    102: "network reset",
    110: "timed out",
}


def _get_member_name(enum_type: type[IntEnum], value: int) -> str:
    return next((member.name for member in enum_type if member == value), "")


def _format_camel_case(enum_type: type[IntEnum], value: int) -> str:
    name = _get_member_name(enum_type, value)
    return _SPECIFICATION_NAMES.get(name) or name.title().replace("_", "")


def _format_lower_case(enum_type: type[IntEnum], value: int) -> str:
    return _get_member_name(enum_type, value).lower().replace("_", " ")


def format_method(method: int) -> str:
    return _format_camel_case(Method, method) or f"method {method:#x}"


def format_attribute(attribute: int, is_sa_attribute: bool) -> str:
    name = _format_camel_case(SaAttribute if is_sa_attribute else SmpAttribute, attribute)
    if not name:
        return f"vendor attribute {attribute:#x}" if attribute >= 0xFF00 else f"attribute {attribute:#x}"
    return f"{name}Record" if is_sa_attribute and attribute > SaAttribute.INFORM_INFO else name


def find_attribute_id(normalized_name: str) -> int | None:
    return next(
        (member for member in SmpAttribute if _format_camel_case(SmpAttribute, member).lower() == normalized_name), None
    )


def format_status(status: int) -> str:
    status &= 0x7FFF  # bit 15 is the direction bit of a directed-route SMP
    description = (
        _format_lower_case(Status, status)
        or _format_lower_case(SaStatus, status)
        or _format_lower_case(Status, status >> 8)
    )  # byte-swapped in old logs
    return f"{status:#x} ({description or 'unknown'})"


def format_errno(errno: int) -> str:
    return f"-{errno}" + (f" ({_KERNEL_ERRORS[errno]})" if errno in _KERNEL_ERRORS else "")


def format_trap(trap: int) -> str:
    return f"{trap} ({_format_lower_case(Trap, trap) or 'not a standard trap'})"


def format_mcmember_mask(mask: int) -> str:
    names = [component.name for bit, component in enumerate(get_components(MCMemberRecord)) if mask >> bit & 1]
    return f"{mask:#x} ({', '.join(names)})"


def is_broadcast(mgid: int) -> bool:
    return mgid >> 96 & 0xFFFF == IPV4_SIGNATURE and mgid & (1 << 80) - 1 == IPV4_BROADCAST_ADDRESS


def is_ip_group(mgid: int) -> bool:
    return mgid >> 96 & 0xFFFF in (IPV4_SIGNATURE, IPV6_SIGNATURE)


def format_mgid(mgid: int) -> str:
    """Format an MGID, with the IP group and the P_Key that RFC 4391 encodes in it."""
    if not is_ip_group(mgid):
        return format_gid(mgid)
    if is_broadcast(mgid):
        meaning = "IPoIB broadcast"
    elif mgid >> 96 & 0xFFFF == IPV4_SIGNATURE:
        meaning = f"IPv4 {IPv4Address(0xE << 28 | mgid & 0xFFFFFFF)}"
    else:
        meaning = f"IPv6 {format_gid(0xFF02 << 112 | mgid & (1 << 80) - 1).replace('ff02', 'ff0x', 1)}"
    return f"{format_gid(mgid)} ({meaning}, P_Key {mgid >> 80 & 0xFFFF:#06x})"
