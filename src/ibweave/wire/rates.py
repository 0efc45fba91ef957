"""Link widths, speeds and MTUs, and the SA's codes for rates. Rates are nominal Gb/s, as ibstat shows them."""

import numpy as np

from ibweave.util.arrays import Floats, Ints, Rows
from ibweave.wire.smp import Capability, Capability2, PortInfo, SpeedExt2

LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}  # by width code

# A speed code merges PortInfo's three speed fields into one mask, in which a higher bit is a higher lane speed.
SPEED_CODES = {"SDR": 1, "DDR": 2, "QDR": 4, "FDR": 0x10, "EDR": 0x20, "HDR": 0x40, "NDR": 0x80, "XDR": 0x100}
SPEED_NAMES = {code: name for name, code in SPEED_CODES.items()}
LANE_GBPS = dict(zip(SPEED_CODES.values(), (2.5, 5, 10, 14, 25, 50, 100, 200), strict=True))

RATE_GBPS = {
    2: 2.5, 5: 5, 3: 10, 11: 14, 6: 20, 15: 25, 19: 28, 4: 30, 7: 40, 20: 50, 12: 56, 8: 60, 9: 80, 16: 100,
    13: 112, 10: 120, 14: 168, 17: 200, 18: 300, 21: 400, 22: 600, 23: 800, 24: 1200, 25: 1600,
}  # fmt: skip
MTU_BYTES = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
VL_COUNT = {1: 1, 2: 2, 3: 4, 4: 8, 5: 15}

_LANES = np.array([LANES.get(code, 1) for code in range(256)])
_LANE_GBPS = np.array([LANE_GBPS.get(code, 2.5) for code in range(1024)])


def get_speed_codes(port_info: Rows, end_port_info: Rows, supported: bool = False) -> Ints:
    """Return each port's active speed code or, if `supported`, its mask of supported speed codes.

    `end_port_info` has the PortInfo with each port's CapabilityMask: its own, or that of its switch's port 0.
    """
    base_field, ext_field, ext2_field = (
        (PortInfo.speed_supported, PortInfo.speed_ext_supported, SpeedExt2.supported)
        if supported
        else (PortInfo.speed_active, PortInfo.speed_ext_active, SpeedExt2.active)
    )
    mask = PortInfo.capability_mask.get_column(end_port_info)
    mask2 = np.where(mask & Capability.MASK2, PortInfo.capability_mask2.get_column(end_port_info), 0)
    base = base_field.get_column(port_info)
    ext = np.where(mask & Capability.EXTENDED_SPEEDS, ext_field.get_column(port_info) << 4, 0)
    ext2 = np.where(mask2 & Capability2.EXTENDED_SPEEDS_2, ext2_field.get_column(port_info) << 8, 0)
    codes: Ints = base | ext | ext2 if supported else np.where(ext2, ext2, np.where(ext, ext, base))
    return codes


def compute_link_gbps(width_codes: Ints, speeds: Ints) -> Floats:
    """Return link rates in Gb/s. An undefined width code counts as 1x, and an undefined speed code as SDR."""
    rates: Floats = _LANES[width_codes] * _LANE_GBPS[speeds]
    return rates


def format_link_rate(width_code: int, speed: int) -> str:
    """Return the width and speed in ibnetdiscover's format, such as `4xHDR`."""
    return f"{LANES.get(width_code, '?')}x{SPEED_NAMES.get(speed, '???')}"
