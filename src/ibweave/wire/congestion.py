"""Congestion control requests and their attributes (IBA annex A10)."""

from enum import IntEnum

from ibweave.wire.layout import Field, Layout
from ibweave.wire.mad import MAD_SIZE, Mad

CLASS_VERSION = 2
CCT_ENTRIES_PER_BLOCK = 64


class CongestionAttribute(IntEnum):
    SWITCH_SETTING = 0x14
    CA_SETTING = 0x16
    TABLE = 0x17


class CongestionMad(Mad, size=MAD_SIZE):
    cc_key = Field(192, 64)
    payload = Field(512, 1536)


class CctEntry(Layout, size=2):
    shift = Field(0, 2)
    multiplier = Field(2, 14)


class SwitchCongestionSetting(Layout, size=76):
    control_map = Field(0, 32)
    victim_mask = Field(32, 256)
    credit_mask = Field(288, 256)
    threshold = Field(544, 4)
    packet_size = Field(552, 8)
    starvation_threshold = Field(560, 4)
    starvation_return_delay = Field(576, 16)  # a CctEntry
    marking_rate = Field(592, 16)


class CaCongestionSetting(Layout, size=4):
    """Followed by a CaCongestionEntry for each SL."""

    port_control = Field(0, 16)
    control_map = Field(16, 16)


class CaCongestionEntry(Layout, size=8):
    timer = Field(0, 16)
    increase = Field(16, 8)
    trigger_threshold = Field(24, 8)
    minimum = Field(32, 8)


class CctBlockHeader(Layout, size=4):
    """Followed by CCT_ENTRIES_PER_BLOCK CctEntry records. The AttributeModifier is the block number."""

    last_index = Field(0, 16)  # CCTI_Limit: applies to the whole table
