"""Computes the SwitchInfo that depends only on the configuration, and writes it where it differs."""

import numpy as np

from ibweave.sm.attributes.switch_info import get_switch_field, write_switch_info
from ibweave.sm.context import SmContext
from ibweave.util.arrays import Ints
from ibweave.wire.smp import SwitchInfo


def compute_switch_lifetimes(context: SmContext) -> tuple[Ints, Ints, Ints]:
    """Return port 0 of every switch, its current LifeTimeValue, and its desired one. Pure."""
    switches = context.fabric_state.get_switch_management_ports()
    current = get_switch_field(context.fabric, switches, SwitchInfo.lifetime)
    return switches, current, np.full(len(switches), context.options.packet_life_time)


async def configure_switches(context: SmContext) -> None:
    switches, current, desired = compute_switch_lifetimes(context)
    is_outdated = current != desired
    await write_switch_info(context, switches[is_outdated], "LifeTimeValue", lifetime=desired[is_outdated])
