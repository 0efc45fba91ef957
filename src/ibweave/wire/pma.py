"""Performance management MADs, and the PortCounters and PortCountersExtended attributes (IBA 16.1).

Counters saturate at their maximum; they never wrap. A Set clears those selected by its CounterSelect fields. The
field names are public (metric names, JSON fields, the simulator's `count` command), so the specification's name is
given beside each.
"""

from enum import IntEnum, IntFlag

from ibweave.wire.layout import Field, Layout
from ibweave.wire.mad import MAD_SIZE, Mad

CLASS_VERSION = 1
ALL_PORTS = 0xFF  # as PortSelect: the sum over a switch's ports
BYTES_PER_WORD = 4  # the unit of the data counters


class CounterAttribute(IntEnum):
    CLASS_PORT_INFO = 0x01
    PORT_COUNTERS = 0x12
    PORT_COUNTERS_EXTENDED = 0x1D


class CounterCapability(IntFlag):
    """ClassPortInfo.CapabilityMask."""

    ALL_PORT_SELECT = 0x100
    EXTENDED = 0x200
    EXTENDED_WITHOUT_CASTS = 0x400  # 64-bit data and packet counters, but no unicast or multicast counters
    XMIT_WAIT = 0x1000
    QP1_DROPPED = 0x8000


class CounterCapability2(IntFlag):
    EXTENDED_ERRORS = 0x2  # PortCountersExtended also has the error counters, after the multicast counters


class PerformanceMad(Mad, size=MAD_SIZE):
    payload = Field(512, 1536)


class PortCounters(Layout, size=44):
    port_select = Field(8, 8)
    counter_select = Field(16, 16)
    symbol_errors = Field(32, 16)  # SymbolErrorCounter
    link_recoveries = Field(48, 8)  # LinkErrorRecoveryCounter
    link_downs = Field(56, 8)  # LinkDownedCounter
    receive_errors = Field(64, 16)  # PortRcvErrors
    remote_physical_errors = Field(80, 16)  # PortRcvRemotePhysicalErrors
    relay_errors = Field(96, 16)  # PortRcvSwitchRelayErrors
    transmit_discards = Field(112, 16)  # PortXmitDiscards
    transmit_constraint_errors = Field(128, 8)  # PortXmitConstraintErrors
    receive_constraint_errors = Field(136, 8)  # PortRcvConstraintErrors
    counter_select2 = Field(144, 8)
    link_integrity_errors = Field(152, 4)  # LocalLinkIntegrityErrors
    buffer_overruns = Field(156, 4)  # ExcessiveBufferOverrunErrors
    qp1_dropped = Field(160, 16)  # QP1Dropped
    vl15_dropped = Field(176, 16)  # VL15Dropped
    transmit_words = Field(192, 32)  # PortXmitData
    receive_words = Field(224, 32)  # PortRcvData
    transmit_packets = Field(256, 32)  # PortXmitPkts
    receive_packets = Field(288, 32)  # PortRcvPkts
    transmit_wait = Field(320, 32)  # PortXmitWait


class PortCountersExtended(Layout, size=184):
    port_select = Field(8, 8)
    counter_select = Field(16, 16)
    counter_select2 = Field(32, 32)
    transmit_words = Field(64, 64)  # PortXmitData
    receive_words = Field(128, 64)  # PortRcvData
    transmit_packets = Field(192, 64)  # PortXmitPkts
    receive_packets = Field(256, 64)  # PortRcvPkts
    unicast_transmit_packets = Field(320, 64)  # PortUnicastXmitPkts
    unicast_receive_packets = Field(384, 64)  # PortUnicastRcvPkts
    multicast_transmit_packets = Field(448, 64)  # PortMulticastXmitPkts
    multicast_receive_packets = Field(512, 64)  # PortMulticastRcvPkts
    symbol_errors = Field(576, 64)  # SymbolErrorCounter
    link_recoveries = Field(640, 64)  # LinkErrorRecoveryCounter
    link_downs = Field(704, 64)  # LinkDownedCounter
    receive_errors = Field(768, 64)  # PortRcvErrors
    remote_physical_errors = Field(832, 64)  # PortRcvRemotePhysicalErrors
    relay_errors = Field(896, 64)  # PortRcvSwitchRelayErrors
    transmit_discards = Field(960, 64)  # PortXmitDiscards
    transmit_constraint_errors = Field(1024, 64)  # PortXmitConstraintErrors
    receive_constraint_errors = Field(1088, 64)  # PortRcvConstraintErrors
    link_integrity_errors = Field(1152, 64)  # LocalLinkIntegrityErrors
    buffer_overruns = Field(1216, 64)  # ExcessiveBufferOverrunErrors
    vl15_dropped = Field(1280, 64)  # VL15Dropped
    transmit_wait = Field(1344, 64)  # PortXmitWait
    qp1_dropped = Field(1408, 64)  # QP1Dropped


# The counters of PortCounters in the order of their select bits: CounterSelect from bit 0, then CounterSelect2.
SELECT_ORDER = (
    "symbol_errors",
    "link_recoveries",
    "link_downs",
    "receive_errors",
    "remote_physical_errors",
    "relay_errors",
    "transmit_discards",
    "transmit_constraint_errors",
    "receive_constraint_errors",
    "link_integrity_errors",
    "buffer_overruns",
    "vl15_dropped",
    "transmit_words",
    "receive_words",
    "transmit_packets",
    "receive_packets",
    "transmit_wait",
    "qp1_dropped",
)
