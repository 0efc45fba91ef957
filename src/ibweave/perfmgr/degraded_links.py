"""Finds, from PortInfo alone, links whose active width or speed is below what both ends support."""

import numpy as np

from ibweave.config.options import Options
from ibweave.events import Alarm
from ibweave.fabric.model import Fabric
from ibweave.util.arrays import Ints
from ibweave.wire.rates import LANES, compute_link_gbps, format_link_rate, get_speed_codes
from ibweave.wire.smp import NO_EXTENDED_SPEEDS, PortInfo, SpeedExt2

ALL_SPEEDS = 0x3FF

_WIDEST = np.array(
    [max((code for code in LANES if code & mask), key=LANES.__getitem__, default=0) for mask in range(256)]
)
_FASTEST = np.array([1 << mask.bit_length() >> 1 for mask in range(ALL_SPEEDS + 1)])


def find_degraded_links(fabric: Fabric, options: Options) -> dict[int, Alarm]:
    """Return alarms by each link's lower port. Widths and speeds disabled at both ends or by `options` are exempt."""
    local = fabric.get_linked_ports()
    local = local[local < fabric.peer[local]]
    remote = fabric.peer[local]
    local_widths, local_enabled = _get_width_masks(fabric, local)
    remote_widths, remote_enabled = _get_width_masks(fabric, remote)
    best_width = _WIDEST[
        local_widths & remote_widths & (local_enabled | remote_enabled) & (options.force_link_width or 0xFF)
    ]
    local_speeds, local_enabled = _get_speed_masks(fabric, local)
    remote_speeds, remote_enabled = _get_speed_masks(fabric, remote)
    best_speed = _FASTEST[
        local_speeds & remote_speeds & (local_enabled | remote_enabled) & _get_allowed_speed_mask(options)
    ]

    width = PortInfo.width_active.get_column(fabric.port_info)[local]
    speed = fabric.get_speed_codes(local)
    degraded = np.flatnonzero(
        (compute_link_gbps(width, speed) < compute_link_gbps(best_width, best_speed)) & (width > 0) & (speed > 0)
    )
    return {
        port: Alarm(
            f"{fabric.format_link(port)} runs at {format_link_rate(width[i], speed[i])}, "
            f"though both ends support {format_link_rate(best_width[i] or width[i], best_speed[i] or speed[i])}",
            (port, int(remote[i])),
        )
        for i, port in zip(degraded.tolist(), local[degraded].tolist(), strict=True)
    }


def _get_width_masks(fabric: Fabric, ports: Ints) -> tuple[Ints, Ints]:
    """Return the masks of supported and of enabled link widths."""
    supported = PortInfo.width_supported.get_column(fabric.port_info)[ports]
    enabled = PortInfo.width_enabled.get_column(fabric.port_info)[ports]
    return supported, enabled


def _get_speed_masks(fabric: Fabric, ports: Ints) -> tuple[Ints, Ints]:
    """Return the masks of supported and of enabled link speeds."""
    rows = fabric.port_info[ports]
    enabled = _combine_speed_masks(
        PortInfo.speed_enabled.get_column(rows),
        PortInfo.speed_ext_enabled.get_column(rows),
        SpeedExt2.enabled.get_column(rows),
    )
    return get_speed_codes(rows, fabric.port_info[fabric.end_port_of[ports]], supported=True), enabled


def _get_allowed_speed_mask(options: Options) -> Ints:
    base = np.array([options.force_link_speed or 15])
    extended = np.array([options.force_link_speed_ext or 31])
    return _combine_speed_masks(base, extended, np.where(extended == 31, 3, 0))


def _combine_speed_masks(base: Ints, extended: Ints, extended2: Ints) -> Ints:
    mask: Ints = base | np.where(extended == NO_EXTENDED_SPEEDS, 0, extended & 15) << 4 | (extended2 & 3) << 8
    return mask
