"""The SA header and records (IBA 15.2).

A request has a record and a component mask. Bit N of the mask selects the record's Nth field.
"""

from collections.abc import Callable
from enum import IntEnum, IntFlag
from functools import lru_cache
from typing import cast

from ibweave.wire.layout import Field, Layout
from ibweave.wire.mad import MAD_SIZE, Mad, Method
from ibweave.wire.smp import NodeInfo, PortInfo, SMInfo, SwitchInfo

CLASS_VERSION = 2
SA_HEADER_SIZE = 56
WELL_KNOWN_SA_KEY = 1
RMPP_VERSION = RMPP_DATA = 1
MATCH_CAPABILITY_BITS = 1 << 31  # PortInfoRecord AttributeModifier: match a subset of CapabilityMask, not equality
EXTENDED_SPEEDS_OPTION = 0x80  # in PortInfoRecord.options: the requester supports extended speeds
INFINITE_LEASE = 0xFFFFFFFF
GUID_BITS = (1 << 64) - 1  # the GUID part of a GID


class SaAttribute(IntEnum):
    """The SA's attributes."""

    CLASS_PORT_INFO = 0x01
    NOTICE = 0x02
    INFORM_INFO = 0x03
    NODE = 0x11
    PORT_INFO = 0x12
    SL_TO_VL = 0x13
    SWITCH_INFO = 0x14
    LINEAR_FORWARDING = 0x15
    MULTICAST_FORWARDING = 0x17
    SM_INFO = 0x18
    LINK = 0x20
    GUID_INFO = 0x30
    SERVICE = 0x31
    PKEY_TABLE = 0x33
    PATH = 0x35
    VL_ARBITRATION = 0x36
    MEMBER = 0x38
    MULTIPATH = 0x3A
    SUBSCRIPTION = 0xF3


class SaStatus(IntEnum):
    NO_RESOURCES = 0x0100
    INVALID_REQUEST = 0x0200
    NO_RECORDS = 0x0300
    TOO_MANY_RECORDS = 0x0400
    INVALID_GID = 0x0500
    INSUFFICIENT_COMPONENTS = 0x0600
    DENIED = 0x0700


class SaCapability(IntFlag):
    MULTICAST = 1 << 9
    MULTIPATH = 1 << 10
    CAPABILITY_MATCH = 1 << 13


class SaCapability2(IntFlag):
    QOS = 1 << 1
    MULTICAST_TOP = 1 << 3
    ALIAS_GUIDS = 1 << 5
    FULL_PORT_INFO = 1 << 6
    EXTENDED_SPEEDS = 1 << 7
    MULTICAST_SERVICES = 1 << 8
    CAPABILITY2_MATCH = 1 << 10
    SEND_ONLY_FULL_MEMBER = 1 << 12
    WIDTH_2X = 1 << 13
    HDR = 1 << 15
    NDR = 1 << 17


class Selector(IntEnum):
    """How a request's MTU, rate or packet lifetime is compared."""

    ABOVE = 0
    BELOW = 1
    EXACTLY = 2
    BEST = 3


class JoinState(IntEnum):
    """Bit flags, which a member may combine."""

    FULL = 1
    NON_MEMBER = 2
    SEND_ONLY = 4
    SEND_ONLY_FULL = 8


class Embedded(Field):
    """An attribute inside a record. Each of its fields is a separate component."""

    def __init__(self, offset: int, layout: type[Layout]) -> None:
        super().__init__(offset, 8 * layout.size)
        self.parts = [field.add_byte_offset(offset // 8) for field in layout.fields.values()]


class Repeated(Embedded):
    """An array inside a record. Each of its elements is a separate component."""

    def __init__(self, offset: int, count: int, width: int) -> None:
        Field.__init__(self, offset, count * width)
        self.parts = [Field(offset + i * width, width) for i in range(count)]


class SaMad(Mad, size=MAD_SIZE):
    rmpp_version = Field(192, 8)
    rmpp_type = Field(200, 8)
    rmpp_active = Field(215, 1)
    sa_key = Field(288, 64)
    record_words = Field(352, 16)  # AttributeOffset: the record stride, in units of 8 bytes
    components = Field(384, 64)


class NodeRecord(Layout, size=112):
    lid = Field(0, 16)
    reserved = Field(16, 16)
    node_info = Embedded(32, NodeInfo)
    description = Field(352, 512)


class PortInfoRecord(Layout, size=72):
    lid = Field(0, 16)
    port_number = Field(16, 8)
    options = Field(24, 8)
    port_info = Embedded(32, PortInfo)


class SwitchInfoRecord(Layout, size=24):
    lid = Field(0, 16)
    reserved = Field(16, 16)
    switch_info = Embedded(32, SwitchInfo)


class SMInfoRecord(Layout, size=32):
    lid = Field(0, 16)
    reserved = Field(16, 16)
    sm_info = Embedded(32, SMInfo)


class LinkRecord(Layout, size=8):
    lid = Field(0, 16)
    port_number = Field(16, 8)
    remote_port_number = Field(24, 8)
    remote_lid = Field(32, 16)


class SlToVlRecord(Layout, size=16):
    lid = Field(0, 16)
    input_port = Field(16, 8)
    output_port = Field(24, 8)
    reserved = Field(32, 32)
    table = Field(64, 64)


class LftRecord(Layout, size=72):
    lid = Field(0, 16)
    block = Field(16, 16)
    reserved = Field(32, 32)
    table = Field(64, 512)


class MftRecord(Layout, size=72):
    lid = Field(0, 16)
    position = Field(16, 4)
    reserved_1 = Field(20, 3)
    block = Field(23, 9)
    reserved_2 = Field(32, 32)
    table = Field(64, 512)


class PKeyTableRecord(Layout, size=72):
    lid = Field(0, 16)
    block = Field(16, 16)
    port_number = Field(32, 8)
    reserved = Field(40, 24)
    table = Field(64, 512)


class VlArbitrationRecord(Layout, size=72):
    lid = Field(0, 16)
    port_number = Field(16, 8)
    block = Field(24, 8)
    reserved = Field(32, 32)
    table = Field(64, 512)


class GuidInfoRecord(Layout, size=72):
    lid = Field(0, 16)
    block = Field(16, 8)
    reserved_1 = Field(24, 8)
    reserved_2 = Field(32, 32)
    guids = Repeated(64, 8, 64)


class PathRecord(Layout, size=64):
    service_high = Field(0, 8)
    service_low = Field(8, 56)
    dgid = Field(64, 128)
    sgid = Field(192, 128)
    dlid = Field(320, 16)
    slid = Field(336, 16)
    raw_traffic = Field(352, 1)
    reserved = Field(353, 3)
    flow_label = Field(356, 20)
    hop_limit = Field(376, 8)
    traffic_class = Field(384, 8)
    reversible = Field(392, 1)
    path_count = Field(393, 7)
    pkey = Field(400, 16)
    qos_class = Field(416, 12)
    sl = Field(428, 4)
    mtu_selector = Field(432, 2)
    mtu = Field(434, 6)
    rate_selector = Field(440, 2)
    rate = Field(442, 6)
    lifetime_selector = Field(448, 2)
    lifetime = Field(450, 6)
    preference = Field(456, 8)


class MultiPathRecord(Layout, size=24):
    """Followed by the source GIDs, and then the destination GIDs."""

    raw_traffic = Field(0, 1)
    reserved = Field(1, 3)
    flow_label = Field(4, 20)
    hop_limit = Field(24, 8)
    traffic_class = Field(32, 8)
    reversible = Field(40, 1)
    path_count = Field(41, 7)
    pkey = Field(48, 16)
    qos_class = Field(64, 12)
    sl = Field(76, 4)
    mtu_selector = Field(80, 2)
    mtu = Field(82, 6)
    rate_selector = Field(88, 2)
    rate = Field(90, 6)
    lifetime_selector = Field(96, 2)
    lifetime = Field(98, 6)
    service_high = Field(104, 8)
    independence = Field(112, 2)
    reserved_2 = Field(114, 6)
    source_count = Field(120, 8)
    destination_count = Field(128, 8)
    service_low = Field(136, 56)


class MCMemberRecord(Layout, size=56):
    """A multicast group, and one port's membership of it."""

    mgid = Field(0, 128)
    port_gid = Field(128, 128)
    q_key = Field(256, 32)
    mlid = Field(288, 16)
    mtu_selector = Field(304, 2)
    mtu = Field(306, 6)
    traffic_class = Field(312, 8)
    pkey = Field(320, 16)
    rate_selector = Field(336, 2)
    rate = Field(338, 6)
    lifetime_selector = Field(344, 2)
    lifetime = Field(346, 6)
    sl = Field(352, 4)
    flow_label = Field(356, 20)
    hop_limit = Field(376, 8)
    scope = Field(384, 4)
    join_state = Field(388, 4)
    proxy_join = Field(392, 1)


class ServiceRecord(Layout, size=176):
    service_id = Field(0, 64)
    gid = Field(64, 128)
    pkey = Field(192, 16)
    reserved = Field(208, 16)
    lease_s = Field(224, 32)
    key = Field(256, 128)
    name = Field(384, 512)
    data8 = Repeated(896, 16, 8)
    data16 = Repeated(1024, 8, 16)
    data32 = Repeated(1152, 4, 32)
    data64 = Repeated(1280, 2, 64)


class InformInfo(Layout, size=36):
    """For vendor notices, `trap` is a device ID and `producer` a vendor ID. A field of all ones is a wildcard."""

    gid = Field(0, 128)
    first_lid = Field(128, 16)
    last_lid = Field(144, 16)
    reserved_1 = Field(160, 16)
    is_generic = Field(176, 8)
    subscribe = Field(184, 8)
    type = Field(192, 16)
    trap = Field(208, 16)
    qpn = Field(224, 24)
    reserved_2 = Field(248, 3)
    response_time = Field(251, 5)
    reserved_3 = Field(256, 8)
    producer = Field(264, 24)


class InformInfoRecord(Layout, size=64):
    """One event subscription."""

    subscriber_gid = Field(0, 128)
    serial = Field(128, 16)
    reserved = Field(144, 48)
    inform_info = Embedded(192, InformInfo)


def get_response_method(method: int) -> int:
    return Method.GET_RESPONSE if method == Method.SET else method | 0x80


def cache_by_layout[Function: Callable[..., object]](function: Function) -> Function:
    """Cache results by layout and mask. The cast is needed because type checkers do not treat a class as hashable."""
    return cast("Function", lru_cache(maxsize=1024)(function))


@cache_by_layout
def get_components(layout: type[Layout]) -> tuple[Field, ...]:
    """Return the fields of `layout` in component mask bit order."""
    return tuple(
        part for field in layout.fields.values() for part in (field.parts if isinstance(field, Embedded) else [field])
    )


@cache_by_layout
def build_component_mask(layout: type[Layout], *fields: Field) -> int:
    """Return the component mask that selects `fields` of `layout`."""
    return sum(
        1 << bit
        for bit, part in enumerate(get_components(layout))
        if any(field.offset <= part.offset < field.offset + field.width for field in fields)
    )


@cache_by_layout
def get_component_names(layout: type[Layout], mask: int) -> frozenset[str]:
    """Return the names of the components of `layout` that `mask` selects."""
    return frozenset(part.name for bit, part in enumerate(get_components(layout)) if mask >> bit & 1)
