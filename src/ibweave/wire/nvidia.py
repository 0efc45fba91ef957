"""SMP attributes of NVIDIA devices.

Their one public source is `iba/ib_types.h` of NVIDIA's OpenSM 5.24, and they are untried on hardware. Only the fields
in use are declared. Except where a constant gives one, the AttributeModifier is undocumented, and 0 is sent.
"""

from ibweave.wire.layout import Field, Layout
from ibweave.wire.smp import DATA_SIZE

CAPABILITIES_MODIFIER = 4  # of GeneralInfo
VPORTS_PER_BLOCK = 128  # of VPortState, which has 4 bits for each
MULTI_PLANE_TEMPLATES = (4, 5)  # of HierarchyInfo


class GeneralCapabilities(Layout, size=DATA_SIZE):
    """GeneralInfo with CAPABILITIES_MODIFIER. Capability n is `1 << n % 32` in the 32-bit word `n // 32`."""

    adaptive_routing = Field(30, 1)


class ARInfo(Layout, size=DATA_SIZE):
    notification_enabled = Field(26, 1)
    fault_routing_enabled = Field(27, 1)
    ar_enabled = Field(31, 1)
    group_cap = Field(52, 12)
    hbf_enabled = Field(176, 1)
    weighted_hbf_enabled = Field(177, 1)
    pfrn_enabled = Field(179, 1)


AR_FEATURE_NAMES = {
    ARInfo.ar_enabled: "adaptive routing",
    ARInfo.fault_routing_enabled: "fault routing",
    ARInfo.hbf_enabled: "hash-based forwarding",
    ARInfo.weighted_hbf_enabled: "weighted hash-based forwarding",
    ARInfo.notification_enabled: "routing notifications",
    ARInfo.pfrn_enabled: "proactive fault notifications",
}


class VirtualizationInfo(Layout, size=DATA_SIZE):
    top_index = Field(16, 16)
    enabled = Field(32, 1)


class HierarchyInfo(Layout, size=DATA_SIZE):
    """The AttributeModifier is `index << 8 | port number`."""

    template = Field(0, 64)
    top_active_index = Field(72, 8)
