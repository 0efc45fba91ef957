"""The common MAD header (IBA 13.4)."""

from enum import IntEnum

from ibweave.wire.layout import Field, Layout

MAD_SIZE = 256
RESPONSE_BIT = 0x80
PERMISSIVE_LID = 0xFFFF
MAX_UNICAST_LID = 0xBFFF
FIRST_MULTICAST_LID = 0xC000
GSI_Q_KEY = 0x80010000


class MadClass(IntEnum):
    LID_ROUTED = 0x01
    ADMINISTRATION = 0x03
    PERFORMANCE = 0x04
    CONGESTION = 0x21
    DIRECTED = 0x81


class Method(IntEnum):
    GET = 0x01
    SET = 0x02
    SEND = 0x03
    TRAP = 0x05
    REPORT = 0x06
    TRAP_REPRESS = 0x07
    GET_TABLE = 0x12
    GET_TRACE_TABLE = 0x13
    GET_MULTI = 0x14
    DELETE = 0x15
    GET_RESPONSE = 0x81
    REPORT_RESPONSE = 0x86
    GET_TABLE_RESPONSE = 0x92
    GET_MULTI_RESPONSE = 0x94
    DELETE_RESPONSE = 0x95


class Status(IntEnum):
    """The MAD status values common to all management classes."""

    OK = 0x00
    BUSY = 0x01
    REDIRECT = 0x02
    BAD_VERSION = 0x04
    UNSUPPORTED_METHOD = 0x08
    UNSUPPORTED_ATTRIBUTE = 0x0C
    INVALID_FIELD = 0x1C


class Mad(Layout, size=MAD_SIZE):
    base_version = Field(0, 8)
    mad_class = Field(8, 8)
    class_version = Field(16, 8)
    method = Field(24, 8)
    direction = Field(32, 1)  # set on a returning directed-route SMP; other classes leave it clear
    status = Field(33, 15)
    tid = Field(64, 64)
    attribute = Field(128, 16)
    modifier = Field(160, 32)


class ClassPortInfo(Layout, size=72):
    base_version = Field(0, 8)
    class_version = Field(8, 8)
    capability_mask = Field(16, 16)
    capability_mask2 = Field(32, 27)
    response_time = Field(59, 5)
    redirect_qp = Field(264, 24)
    redirect_q_key = Field(288, 32)
    trap_q_key = Field(544, 32)
