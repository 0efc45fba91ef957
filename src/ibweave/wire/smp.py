"""Subnet management packets and their attributes (IBA 14.2)."""

from enum import IntEnum, IntFlag

from ibweave.wire.layout import Field, Layout
from ibweave.wire.mad import MAD_SIZE, Mad

DATA_SIZE = 64
MAX_HOPS = 63
SL_COUNT = 16
NO_ROUTE = 0xFF  # the LFT entry of an unrouted LID
LIDS_PER_BLOCK = 64
MLIDS_PER_BLOCK = 32
PORTS_PER_POSITION = 16  # in an MFT block
PKEYS_PER_BLOCK = 32
GUIDS_PER_BLOCK = 8
EXTENDED_SPEEDS_MODIFIER = 1 << 31  # PortInfo AttributeModifier: the SM supports extended speeds
NO_EXTENDED_SPEEDS = 30  # as LinkSpeedExtEnabled in a Set
DEFAULT_PKEY = 0x7FFF
FULL_MEMBER = 0x8000
FULL_DEFAULT_PKEY = DEFAULT_PKEY | FULL_MEMBER
LINK_LOCAL_PREFIX = 0xFE80 << 48


class SmpAttribute(IntEnum):
    NOTICE = 0x02
    NODE_DESCRIPTION = 0x10
    NODE_INFO = 0x11
    SWITCH_INFO = 0x12
    GUID_INFO = 0x14
    PORT_INFO = 0x15
    PKEY_TABLE = 0x16
    SL_TO_VL = 0x17
    VL_ARBITRATION = 0x18
    LINEAR_FORWARDING = 0x19
    MULTICAST_FORWARDING = 0x1B
    HIERARCHY_INFO = 0x1E
    SM_INFO = 0x20
    GENERAL_INFO = 0xFF17  # this and the following are NVIDIA's; see nvidia.py
    AR_INFO = 0xFF20
    VIRTUALIZATION_INFO = 0xFFB0
    VPORT_STATE = 0xFFB3


class NodeType(IntEnum):
    CA = 1
    SWITCH = 2
    ROUTER = 3


class PortState(IntEnum):
    NO_CHANGE = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4


class PhysicalState(IntEnum):
    NO_CHANGE = 0
    SLEEP = 1
    POLLING = 2
    DISABLED = 3
    TRAINING = 4
    LINK_UP = 5


class SMState(IntEnum):
    NOT_ACTIVE = 0
    DISCOVERING = 1
    STANDBY = 2
    MASTER = 3


class SMControl(IntEnum):
    """The AttributeModifier of an SMInfo Set."""

    HANDOVER = 1
    ACKNOWLEDGE = 2
    DISABLE = 3
    STANDBY = 4
    DISCOVER = 5


class Capability(IntFlag):
    """PortInfo.CapabilityMask. On a switch, it is valid only for port 0."""

    IS_SM = 0x2
    TRAPS = 0x8
    SL_MAPPING = 0x40
    NONVOLATILE_PKEYS = 0x100
    SM_DISABLED = 0x400
    SYSTEM_IMAGE_GUID = 0x800
    EXTENDED_SPEEDS = 0x4000
    MASK2 = 0x8000
    CAPABILITY_NOTICE = 0x400000
    CLIENT_REREGISTER = 0x2000000
    MULTICAST_TOP = 0x40000000


class Capability2(IntFlag):
    VIRTUALIZATION = 0x4
    WIDTH_2X = 0x10
    HDR = 0x20
    NDR = 0x400
    EXTENDED_SPEEDS_2 = 0x800
    XDR = 0x1000


class Trap(IntEnum):
    GID_IN_SERVICE = 64
    GID_OUT_OF_SERVICE = 65
    GROUP_CREATED = 66
    GROUP_DELETED = 67
    LINK_STATE_CHANGED = 128
    LINK_INTEGRITY = 129
    BUFFER_OVERRUN = 130
    FLOW_CONTROL_WATCHDOG = 131
    PORT_CHANGED = 144
    SYSTEM_IMAGE_CHANGED = 145
    BAD_M_KEY = 256
    BAD_P_KEY = 257
    BAD_Q_KEY = 258
    BAD_P_KEY_AT_SWITCH = 259


class Smp(Mad, size=MAD_SIZE):
    """In a LID-routed SMP, the hop fields, DrSLID, DrDLID and both paths are zero."""

    hop_pointer = Field(48, 8)
    hop_count = Field(56, 8)
    m_key = Field(192, 64)
    dr_slid = Field(256, 16)
    dr_dlid = Field(272, 16)
    payload = Field(512, 512)
    initial_path = Field(1024, 512)
    return_path = Field(1536, 512)


class NodeInfo(Layout, size=40):
    base_version = Field(0, 8)
    class_version = Field(8, 8)
    node_type = Field(16, 8)
    port_count = Field(24, 8)
    system_guid = Field(32, 64)
    node_guid = Field(96, 64)
    port_guid = Field(160, 64)
    partition_cap = Field(224, 16)
    device_id = Field(240, 16)
    revision = Field(256, 32)
    local_port = Field(288, 8)
    vendor_id = Field(296, 24)


class SwitchInfo(Layout, size=20):
    linear_cap = Field(0, 16)
    random_cap = Field(16, 16)
    multicast_cap = Field(32, 16)
    linear_top = Field(48, 16)
    default_port = Field(64, 8)
    default_multicast_port = Field(72, 8)
    default_multicast_other_port = Field(80, 8)
    lifetime = Field(88, 5)
    port_state_change = Field(93, 1)
    optimized_sl_to_vl = Field(94, 2)
    lids_per_port = Field(96, 16)
    partition_enforcement_cap = Field(112, 16)
    inbound_enforcement_cap = Field(128, 1)
    outbound_enforcement_cap = Field(129, 1)
    filter_raw_inbound_cap = Field(130, 1)
    filter_raw_outbound_cap = Field(131, 1)
    enhanced_port0 = Field(132, 1)
    multicast_top = Field(144, 16)


class PortInfo(Layout, size=64):
    m_key = Field(0, 64)
    gid_prefix = Field(64, 64)
    lid = Field(128, 16)
    sm_lid = Field(144, 16)
    capability_mask = Field(160, 32)
    diag_code = Field(192, 16)
    m_key_lease_s = Field(208, 16)
    local_port = Field(224, 8)
    width_enabled = Field(232, 8)
    width_supported = Field(240, 8)
    width_active = Field(248, 8)
    speed_supported = Field(256, 4)
    state = Field(260, 4)
    physical_state = Field(264, 4)
    link_down_default = Field(268, 4)
    m_key_protection = Field(272, 2)
    reserved_1 = Field(274, 3)
    lmc = Field(277, 3)
    speed_active = Field(280, 4)
    speed_enabled = Field(284, 4)
    neighbor_mtu = Field(288, 4)
    sm_sl = Field(292, 4)
    vl_cap = Field(296, 4)
    init_type = Field(300, 4)
    vl_high_limit = Field(304, 8)
    vl_arbitration_high_cap = Field(312, 8)
    vl_arbitration_low_cap = Field(320, 8)
    init_type_reply = Field(328, 4)
    mtu_cap = Field(332, 4)
    vl_stall_count = Field(336, 3)
    hoq_life = Field(339, 5)
    operational_vls = Field(344, 4)
    enforce_inbound = Field(348, 1)
    enforce_outbound = Field(349, 1)
    filter_raw_inbound = Field(350, 1)
    filter_raw_outbound = Field(351, 1)
    m_key_violations = Field(352, 16)
    p_key_violations = Field(368, 16)
    q_key_violations = Field(384, 16)
    guid_cap = Field(400, 8)
    client_reregister = Field(408, 1)
    multicast_trap_suppression = Field(409, 2)
    subnet_timeout = Field(411, 5)
    reserved_2 = Field(416, 3)
    response_time = Field(419, 5)
    local_phy_errors = Field(424, 4)
    overrun_errors = Field(428, 4)
    max_credit_hint = Field(432, 16)
    speed_ext2 = Field(448, 8)  # one component for the SA; SpeedExt2 declares its subfields
    round_trip_latency = Field(456, 24)
    capability_mask2 = Field(480, 16)
    speed_ext_active = Field(496, 4)
    speed_ext_supported = Field(500, 4)
    reserved_3 = Field(504, 3)
    speed_ext_enabled = Field(507, 5)


class SpeedExt2(Layout, size=PortInfo.size):
    """The XDR fields of PortInfo."""

    active = Field(449, 2)
    supported = Field(451, 2)
    enabled = Field(453, 3)


class SMInfo(Layout, size=21):
    guid = Field(0, 64)
    sm_key = Field(64, 64)
    activity = Field(128, 32)
    priority = Field(160, 4)
    state = Field(164, 4)


class Notice(Layout, size=80):
    """An SMP carries the first 64 bytes; the SA adds the issuer's GID."""

    is_generic = Field(0, 1)
    type = Field(1, 7)
    producer = Field(8, 24)
    trap = Field(32, 16)
    issuer_lid = Field(48, 16)
    toggle = Field(64, 1)
    count = Field(65, 15)
    details = Field(80, 432)
    issuer_gid = Field(512, 128)


class NoticeDetails(Layout, size=DATA_SIZE):
    """The overlapping fields of Notice.details. The comments give the trap numbers."""

    gid = Field(128, 128)  # 64 to 67
    switch_lid = Field(80, 16)  # 128
    lid = Field(96, 16)  # 129 to 131, 144, 145, 256
    port_number = Field(112, 8)  # 129 to 131
    other_local_changes = Field(127, 1)  # 144: the change flags are valid
    capability_mask = Field(128, 32)  # 144
    description_changed = Field(175, 1)  # 144
    m_key = Field(192, 64)  # 256: the rejected M_Key
