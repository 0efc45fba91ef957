"""Typical device attributes for loaded and generated topologies, which specify only the links."""

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.rates import SPEED_CODES
from ibweave.wire.smp import (
    LINK_LOCAL_PREFIX,
    Capability,
    Capability2,
    PhysicalState,
    PortInfo,
    PortState,
    SpeedExt2,
    SwitchInfo,
)

_WIDTH_1X, _WIDTH_4X, _WIDTH_2X = 1, 2, 16
_COMMON_CAPABILITIES = (
    Capability.TRAPS | Capability.SL_MAPPING | Capability.SYSTEM_IMAGE_GUID | Capability.CAPABILITY_NOTICE
)
_MASK2_BY_SPEED = {
    "HDR": Capability2.WIDTH_2X | Capability2.HDR,
    "NDR": Capability2.NDR,
    "XDR": Capability2.EXTENDED_SPEEDS_2 | Capability2.XDR,
}


def build_switch_info_rows(enhanced: list[bool]) -> Rows:
    return SwitchInfo.pack_rows(
        len(enhanced),
        linear_cap=MAX_UNICAST_LID + 1,
        multicast_cap=1024,
        optimized_sl_to_vl=1,
        partition_enforcement_cap=32,
        inbound_enforcement_cap=1,
        outbound_enforcement_cap=1,
        filter_raw_inbound_cap=1,
        filter_raw_outbound_cap=1,
        enhanced_port0=enhanced,
    )


def build_port_info_rows(fabric: Fabric, width: Ints, speed: Ints, mtu: Ints, vls: Ints) -> Rows:
    """Return every port's PortInfo with all links Active. A port supports its active speed and all lower speeds."""
    is_switch_port = fabric.is_switch_port(np.arange(fabric.port_count))
    is_end_port = is_switch_port == (fabric.port_number == 0)
    is_up = (fabric.peer != NONE) | (is_switch_port & is_end_port)
    peers = np.where(fabric.peer != NONE, fabric.peer, np.arange(fabric.port_count))
    max_speed = np.maximum.reduceat(speed * (fabric.peer != NONE), fabric.first_port)[fabric.port_node]
    speed = np.where((fabric.peer != NONE) | (max_speed == 0), speed, max_speed)
    max_speed = np.maximum(max_speed, speed)

    mask2 = sum((max_speed >= SPEED_CODES[name]) * int(bits) for name, bits in _MASK2_BY_SPEED.items())
    mask = (
        np.where(
            is_switch_port,
            _COMMON_CAPABILITIES | Capability.MULTICAST_TOP,
            _COMMON_CAPABILITIES | Capability.CLIENT_REREGISTER,
        )
        | (max_speed >= SPEED_CODES["FDR"]) * int(Capability.EXTENDED_SPEEDS)
        | (max_speed >= SPEED_CODES["HDR"]) * int(Capability.MASK2)
    )
    widths = _WIDTH_1X | _WIDTH_4X | width | (speed >= SPEED_CODES["HDR"]) * _WIDTH_2X
    supported = 2 * speed - 1
    rows = PortInfo.pack_rows(
        fabric.port_count,
        gid_prefix=np.uint64(LINK_LOCAL_PREFIX) * is_end_port,
        capability_mask=mask * is_end_port,
        capability_mask2=mask2 * is_end_port,
        local_port=fabric.port_number,
        state=np.where(is_up, PortState.ACTIVE, PortState.DOWN),
        physical_state=np.where(is_up, PhysicalState.LINK_UP, PhysicalState.POLLING),
        link_down_default=PhysicalState.POLLING,
        width_supported=widths,
        width_enabled=widths,
        width_active=width,
        speed_supported=supported & 7,
        speed_enabled=supported & 7,
        speed_active=np.minimum(speed, SPEED_CODES["QDR"]),
        speed_ext_supported=supported >> 4 & 15,
        speed_ext_enabled=supported >> 4 & 15,
        speed_ext_active=np.minimum(speed, SPEED_CODES["NDR"]) >> 4,
        mtu_cap=mtu,
        neighbor_mtu=np.minimum(mtu, mtu[peers]),
        vl_cap=vls,
        operational_vls=np.minimum(vls, vls[peers]),
        vl_arbitration_high_cap=8,
        vl_arbitration_low_cap=8,
        guid_cap=np.where(is_switch_port, 1, 32) * is_end_port,
        response_time=16 * is_end_port,
    )
    SpeedExt2.supported.set_column(rows, supported >> 8)
    SpeedExt2.enabled.set_column(rows, supported >> 8)
    SpeedExt2.active.set_column(rows, speed >> 8)
    return rows
