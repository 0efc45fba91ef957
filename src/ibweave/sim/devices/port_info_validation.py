"""Validation of PortInfo Sets, and link width and speed negotiation (IBA 14.2.5.6).

A Set is atomic: one invalid field rejects all of it.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.layout import Data, Field
from ibweave.wire.mad import MAX_UNICAST_LID
from ibweave.wire.rates import LANES
from ibweave.wire.smp import LINK_LOCAL_PREFIX, Capability, PhysicalState, PortInfo, PortState, SpeedExt2


class PortRole(IntEnum):
    CA = 0  # also a router port
    EXTERNAL = 1  # a switch port other than port 0
    BASE_PORT0 = 2
    ENHANCED_PORT0 = 3


class PortInfoSetResult(NamedTuple):
    info: bytes  # the new PortInfo, with PortState and PortPhysicalState unchanged
    state: int  # as requested
    physical_state: int
    reregister: int


class _InvalidFieldError(Exception):
    pass


def _build_field_mask(*fields: Field) -> int:
    return sum(((1 << field.width) - 1) << 8 * PortInfo.size - field.offset - field.width for field in fields)


_ADDRESS_FIELDS = _build_field_mask(
    PortInfo.m_key, PortInfo.gid_prefix, PortInfo.lid, PortInfo.sm_lid, PortInfo.m_key_lease_s,
    PortInfo.m_key_protection, PortInfo.lmc, PortInfo.sm_sl, PortInfo.subnet_timeout, PortInfo.m_key_violations,
    PortInfo.p_key_violations, PortInfo.q_key_violations, PortInfo.multicast_trap_suppression,
)  # fmt: skip
_LINK_FIELDS = _build_field_mask(
    PortInfo.neighbor_mtu, PortInfo.vl_high_limit, PortInfo.local_phy_errors, PortInfo.overrun_errors
)
_SWITCH_RELAY_FIELDS = _build_field_mask(
    PortInfo.vl_stall_count, PortInfo.hoq_life, PortInfo.enforce_inbound, PortInfo.enforce_outbound,
    PortInfo.filter_raw_inbound, PortInfo.filter_raw_outbound,
)  # fmt: skip
# The fields that a Set always overwrites, zero included. A port ignores those that do not apply to it.
_OVERWRITTEN_FIELDS = (  # by PortRole
    _ADDRESS_FIELDS | _LINK_FIELDS,
    _LINK_FIELDS | _SWITCH_RELAY_FIELDS,
    _ADDRESS_FIELDS,
    _ADDRESS_FIELDS | _LINK_FIELDS,
)

_ALL_WIDTHS, _ALL_SPEEDS, _ALL_EXTENDED, _NO_EXTENDED = 255, 15, 31, 30
_NDR = 8  # LinkSpeedExt code; XDR also requires it
_REQUIRED_PREVIOUS_STATE: dict[int, int] = {PortState.ARMED: PortState.INIT, PortState.ACTIVE: PortState.ARMED}


@lru_cache(maxsize=4096)  # switch ports receive the same few Sets thousands of times
def apply_port_info_set(
    current: bytes, requested: bytes, role: int, sm_supports_extended_speeds: bool
) -> PortInfoSetResult | None:
    """Return the result of setting `requested` on a port with PortInfo `current`, or None if the Set is invalid."""
    old = int.from_bytes(current)
    new = int.from_bytes(requested)
    info = bytearray((old ^ (old ^ new) & _OVERWRITTEN_FIELDS[role]).to_bytes(PortInfo.size))
    state = PortInfo.state.get(requested)
    physical_state = PortInfo.physical_state.get(requested)
    try:
        _check_states(PortInfo.state.get(current), state, physical_state, role)
        _check_addresses(current, info, role)
        if role != PortRole.BASE_PORT0:
            _set_link_fields(info, requested, sm_supports_extended_speeds)
    except _InvalidFieldError:
        return None
    return PortInfoSetResult(bytes(info), state, physical_state, PortInfo.client_reregister.get(requested))


def _require(condition: object) -> None:
    if not condition:
        raise _InvalidFieldError


def _check_states(current: int, state: int, physical_state: int, role: int) -> None:
    _require(state <= PortState.DOWN or _REQUIRED_PREVIOUS_STATE.get(state) == current)
    _require(physical_state <= PhysicalState.DISABLED and not (physical_state and state > PortState.DOWN))
    _require(not (physical_state and role >= PortRole.BASE_PORT0) and not (state and role == PortRole.BASE_PORT0))


def _check_addresses(current: bytes, info: bytearray, role: int) -> None:
    for field in (PortInfo.lid, PortInfo.sm_lid):
        _require(info[field.span] == current[field.span] or 0 < field.get(info) <= MAX_UNICAST_LID)
    _require(role != PortRole.BASE_PORT0 or not PortInfo.lmc.get(info))


def _set_link_fields(info: bytearray, requested: bytes, sm_supports_extended_speeds: bool) -> None:
    """Validate the link fields of `requested` and copy them to `info`. In these fields, 0 means no change."""
    _require(1 <= PortInfo.neighbor_mtu.get(info) <= PortInfo.mtu_cap.get(info))
    for field, maximum in (
        (PortInfo.operational_vls, PortInfo.vl_cap.get(info)),
        (PortInfo.link_down_default, PhysicalState.POLLING),
    ):
        if value := field.get(requested):
            _require(value <= maximum)
            field.put(info, value)
    _set_enabled_field(info, requested, PortInfo.width_enabled, PortInfo.width_supported, _ALL_WIDTHS)
    _set_enabled_field(info, requested, PortInfo.speed_enabled, PortInfo.speed_supported, _ALL_SPEEDS)
    if not sm_supports_extended_speeds:
        return
    if PortInfo.speed_ext_enabled.get(requested) == _NO_EXTENDED:
        PortInfo.speed_ext_enabled.put(info, 0)
    else:
        _set_enabled_field(info, requested, PortInfo.speed_ext_enabled, PortInfo.speed_ext_supported, _ALL_EXTENDED)
    if value := SpeedExt2.enabled.get(requested):
        SpeedExt2.enabled.put(info, value & SpeedExt2.supported.get(info))


def _set_enabled_field(
    info: bytearray, requested: bytes, enabled: Field, supported: Field, all_supported_code: int
) -> None:
    value = enabled.get(requested)
    if value and value != enabled.get(info):
        supported_mask = supported.get(info)
        _require(value == all_supported_code or not value & ~supported_mask)
        enabled.put(info, value & supported_mask)


def negotiate_link(local_info: Data, remote_info: Data, max_lanes: int) -> dict[Field, int] | None:
    """Return the active width and speed fields of the widest, fastest link that both ports enable, or None."""

    def get_common_bits(field: Field) -> int:
        return field.get(local_info) & field.get(remote_info)

    def get_highest_common_bit(field: Field) -> int:
        return 1 << get_common_bits(field).bit_length() >> 1

    widths = [
        code for code, lanes in LANES.items() if code & get_common_bits(PortInfo.width_enabled) and lanes <= max_lanes
    ]
    if not widths or not get_common_bits(PortInfo.speed_enabled):
        return None
    extended = get_highest_common_bit(PortInfo.speed_ext_enabled)
    return {
        PortInfo.width_active: max(widths, key=LANES.__getitem__),
        PortInfo.speed_active: get_highest_common_bit(PortInfo.speed_enabled),
        PortInfo.speed_ext_active: extended,
        SpeedExt2.active: get_highest_common_bit(SpeedExt2.enabled) if extended == _NDR else 0,
    }


def build_power_on_port_info(port_info: Rows, roles: Ints, linked: Mask) -> Rows:
    """Return a copy of `port_info` with the values that the ports have before any SM configures them."""
    preserved_mask = ~(_ADDRESS_FIELDS | _LINK_FIELDS | _SWITCH_RELAY_FIELDS) & (1 << 8 * PortInfo.size) - 1
    rows = port_info & np.frombuffer(preserved_mask.to_bytes(PortInfo.size), np.uint8)
    is_up = linked | (roles >= PortRole.BASE_PORT0)
    is_base_port0 = roles == PortRole.BASE_PORT0
    PortInfo.state.set_column(
        rows, np.where(is_base_port0, PortState.ACTIVE, np.where(is_up, PortState.INIT, PortState.DOWN))
    )
    PortInfo.physical_state.set_column(rows, np.where(is_up, PhysicalState.LINK_UP, PhysicalState.POLLING))
    PortInfo.gid_prefix.set_column(
        rows, np.where(roles == PortRole.EXTERNAL, np.uint64(0), np.uint64(LINK_LOCAL_PREFIX))
    )
    PortInfo.neighbor_mtu.set_column(rows, np.where(is_base_port0, PortInfo.mtu_cap.get_column(rows), 1))
    PortInfo.operational_vls.set_column(rows, 1)
    PortInfo.capability_mask.set_column(rows, PortInfo.capability_mask.get_column(rows) & ~int(Capability.IS_SM))
    return rows
