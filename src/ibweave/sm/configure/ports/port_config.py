"""Computes each port's PortInfo, and writes it where it differs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import NONE
from ibweave.routing.model.result import RoutingResult
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import build_noop_port_info, write_ports
from ibweave.sm.attributes.switch_info import get_switch_field
from ibweave.sm.configure.pkeys.changes import PKeyEnforcement
from ibweave.sm.configure.ports.end_port_settings import EndPortSettings
from ibweave.sm.configure.qos.tables import get_vl_high_limits
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.state.port_info_masks import build_field_mask
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.wire.layout import Field
from ibweave.wire.smp import (
    NO_EXTENDED_SPEEDS,
    Capability,
    Capability2,
    NodeInfo,
    NodeType,
    PhysicalState,
    PortInfo,
    PortState,
    SwitchInfo,
)

WIDTH_2X = 16

# The fields that a port needs to operate. If it rejects a Set, the retry changes only these.
_ESSENTIAL_FIELDS = build_field_mask(
    PortInfo.m_key,
    PortInfo.m_key_protection,
    PortInfo.gid_prefix,
    PortInfo.lid,
    PortInfo.lmc,
    PortInfo.sm_lid,
    PortInfo.neighbor_mtu,
    PortInfo.operational_vls,
)


class PortInfoChanges(NamedTuple):
    ports: Ints
    unchanged: Rows  # Set payloads, as `compute_port_info` returns them
    desired: Rows


def update_sm_sl(context: SmContext, settings: EndPortSettings, routes: RoutingResult | None) -> None:
    """Set MasterSMSL to the route's SL: SA requests can close a credit loop like any other traffic."""
    fabric = context.fabric
    multi_vl_routes = routes if routes and routes.vl_count > 1 else None
    if multi_vl_routes or len(settings.routed_sm_sl):
        end_ports = fabric.get_end_ports()
        previous_sls = settings.get_sm_sl(context.fabric, end_ports, context.options.sm_sl)
        settings.routed_sm_sl = np.full(fabric.port_count if multi_vl_routes else 0, NONE)
        if multi_vl_routes:
            settings.routed_sm_sl[end_ports] = multi_vl_routes.get_path_sl(
                fabric, end_ports, context.fabric_state.local_port
            )
        context.fabric_state.set_pending(
            end_ports[settings.get_sm_sl(context.fabric, end_ports, context.options.sm_sl) != previous_sls],
            PendingWork.WRITE_PORT_INFO,
        )


def compute_port_info(
    context: SmContext, ports: Ints, enforcement: PKeyEnforcement, settings: EndPortSettings
) -> tuple[Rows, Rows]:
    """Return the Set payloads that leave `ports` unchanged, and those that configure them. Pure."""
    return build_noop_port_info(context.fabric.port_info[ports]), _PortInfoBuilder(
        context, ports, enforcement, settings
    ).rows


async def configure_ports(
    context: SmContext,
    ports: Ints,
    enforcement: PKeyEnforcement,
    settings: EndPortSettings,
    defer_reregister: bool = False,
) -> None:
    """No Set here changes PortState, because a rejected transition may void the rest of the Set.

    With `defer_reregister`, ClientReregister stays pending on Active ports: it stops IPoIB until the SA answers.
    """
    fabric_state, fabric = context.fabric_state, context.fabric
    if not len(ports):
        return
    current, desired = compute_port_info(context, ports, enforcement, settings)
    is_deferred = (fabric_state.get_port_states(ports) == PortState.ACTIVE) & defer_reregister
    is_deferred &= fabric_state.has_pending(ports, PendingWork.CLIENT_REREGISTER)
    is_deferred &= fabric.has_capability(ports, Capability.CLIENT_REREGISTER)
    PortInfo.client_reregister.set_column(desired, PortInfo.client_reregister.get_column(desired) * ~is_deferred)
    differs = (desired != current).any(axis=1)
    targets, current, desired = ports[differs], current[differs], desired[differs]
    replies = await write_ports(context, targets, desired)

    if len(rejected := np.flatnonzero(replies.status > 0)):
        essential_only = current[rejected] & ~_ESSENTIAL_FIELDS | desired[rejected] & _ESSENTIAL_FIELDS
        retry_replies = await write_ports(context, targets[rejected], essential_only, plain=True)
        replies.status[rejected] = retry_replies.status
        for index in rejected[retry_replies.ok]:
            _report_rejection(context, int(targets[index]), PortInfo(current[index]), PortInfo(desired[index]))

    finished = np.concatenate([ports[~differs], targets[replies.ok]])
    fabric_state.clear_pending(finished, PendingWork.WRITE_PORT_INFO)
    fabric_state.clear_pending(np.setdiff1d(finished, ports[is_deferred]), PendingWork.CLIENT_REREGISTER)
    end_ports = finished[fabric.end_port_of[finished] == finished]
    fabric_state.store_m_keys(end_ports, context.m_key_store.active_m_key)
    context.m_key_store.record_key(fabric.port_guid[end_ports].tolist(), context.m_key_store.active_m_key)
    await context.quarantine.handle_failed_sets(targets, replies, "PortInfo")


def get_deferred_reregister_ports(context: SmContext) -> Ints:
    """Return the ports whose PortInfo is configured except for ClientReregister."""
    ports = context.fabric_state.get_pending_ports(PendingWork.CLIENT_REREGISTER)
    return ports.compress(~context.fabric_state.has_pending(ports, PendingWork.WRITE_PORT_INFO))


def _report_rejection(context: SmContext, port: int, current: PortInfo, desired: PortInfo) -> None:
    fabric = context.fabric
    essential = PortInfo(_ESSENTIAL_FIELDS)
    fields = [
        name for name, value in desired.items() if value != getattr(current, name) and not getattr(essential, name)
    ]
    text = f"{fabric.format_link(port)} rejects a PortInfo that sets {', '.join(fields) or 'extended speeds'}"
    context.event_log.log_problem(error_codes.OPTIONAL_SET_REJECTED, text, int(fabric.end_port_of[port]), (port,))


class _PortInfoBuilder:
    """Builds the desired PortInfo `rows` for `ports`."""

    def __init__(
        self, context: SmContext, ports: Ints, enforcement: PKeyEnforcement, settings: EndPortSettings
    ) -> None:
        self._settings = settings
        self._context = context
        self._ports = ports
        self._options = context.options
        self._current = context.fabric.port_info[ports]
        self.rows: Rows = build_noop_port_info(self._current)
        self._set_address_fields()
        self._set_link_fields()
        self._set_speed_fields()
        self._set_enforcement_fields(enforcement)

    def _set_field(self, field: Field, values: ArrayLike, where: Mask) -> None:
        old = field.get_uint64_column(self.rows)
        field.set_column(self.rows, np.where(where, np.asarray(values).astype(np.uint64), old))

    def _set_enforcement_fields(self, enforcement: PKeyEnforcement) -> None:
        context, ports = self._context, self._ports
        is_managed = (context.fabric.end_port_of[ports] != ports) & enforcement.is_managed
        is_enforcing = enforcement.tables.ids[ports] != 0
        for field, capability, direction in (
            (PortInfo.enforce_inbound, SwitchInfo.inbound_enforcement_cap, "in"),
            (PortInfo.enforce_outbound, SwitchInfo.outbound_enforcement_cap, "out"),
        ):
            is_capable = get_switch_field(context.fabric, ports, capability) == 1
            is_enabled = self._options.part_enforce in ("both", direction)
            self._set_field(field, is_enforcing & is_capable & is_enabled, is_managed)

    def _set_address_fields(self) -> None:
        context, fabric, options, ports = self._context, self._context.fabric, self._options, self._ports
        is_end_port = fabric.end_port_of[ports] == ports
        m_key = context.m_key_store.active_m_key
        self._set_field(PortInfo.m_key, m_key, is_end_port)
        self._set_field(PortInfo.m_key_protection, options.m_key_protection_level if m_key else 0, is_end_port)
        self._set_field(PortInfo.m_key_lease_s, options.m_key_lease_period, is_end_port)
        self._set_field(PortInfo.gid_prefix, options.subnet_prefix, is_end_port)
        self._set_field(PortInfo.lid, fabric.lid[ports], is_end_port)
        self._set_field(PortInfo.lmc, fabric.lmc[ports], is_end_port)
        self._set_field(PortInfo.sm_lid, context.local_lid, is_end_port)
        self._set_field(PortInfo.sm_sl, self._settings.get_sm_sl(fabric, ports, options.sm_sl), is_end_port)
        self._set_field(PortInfo.subnet_timeout, options.subnet_timeout, is_end_port)
        if self._settings.force_client_reregister or not options.no_clients_rereg:
            needs_reregister = context.fabric_state.has_pending(ports, PendingWork.CLIENT_REREGISTER)
            self._set_field(
                PortInfo.client_reregister,
                1,
                needs_reregister & fabric.has_capability(ports, Capability.CLIENT_REREGISTER),
            )

    def _set_link_fields(self) -> None:
        context, fabric, options, ports = self._context, self._context.fabric, self._options, self._ports
        is_linked = fabric.peer[ports] != NONE
        remote_ports = np.where(is_linked, fabric.peer[ports], ports)
        is_enhanced_port0 = (fabric.port_number[ports] == 0) & (
            get_switch_field(context.fabric, ports, SwitchInfo.enhanced_port0) == 1
        )
        is_physical = is_linked | is_enhanced_port0

        def get_link_minimum(field: Field) -> Ints:
            return np.minimum(field.get_column(self._current), field.get_column(fabric.port_info[remote_ports]))

        # Changing these two under traffic requires a link bounce, so an Active link keeps its values.
        is_inactive = is_physical & (PortInfo.state.get_column(self._current) != PortState.ACTIVE)
        self._set_field(PortInfo.neighbor_mtu, get_link_minimum(PortInfo.mtu_cap), is_inactive)
        remote_info = fabric.port_info[remote_ports]
        operational_vls = np.where(
            PortInfo.state.get_column(remote_info) == PortState.ACTIVE,  # that end keeps its value
            np.minimum(PortInfo.operational_vls.get_column(remote_info), get_link_minimum(PortInfo.vl_cap)),
            np.clip(get_link_minimum(PortInfo.vl_cap), 1, options.max_op_vls),
        )
        self._set_field(PortInfo.operational_vls, operational_vls, is_inactive & is_linked)

        is_polling = PortInfo.link_down_default.get_column(self._current) == PhysicalState.POLLING
        self._set_field(PortInfo.link_down_default, PhysicalState.POLLING, is_linked & ~is_polling)
        self._set_field(PortInfo.local_phy_errors, options.local_phy_errors_threshold, is_physical)
        self._set_field(PortInfo.overrun_errors, options.overrun_errors_threshold, is_physical)
        if options.qos:
            self._set_field(PortInfo.vl_high_limit, get_vl_high_limits(fabric, options, ports), is_physical)

        is_switch_port = is_linked & fabric.is_switch_port(ports)
        is_isl = is_switch_port & fabric.is_switch_port(remote_ports)
        is_router = NodeInfo.node_type.get_column(fabric.node_info)[fabric.port_node[ports]] == NodeType.ROUTER
        lifetimes = np.where(is_isl, options.head_of_queue_lifetime, options.leaf_head_of_queue_lifetime)
        self._set_field(PortInfo.hoq_life, lifetimes, is_switch_port | is_router)
        self._set_field(
            PortInfo.vl_stall_count,
            np.where(is_isl, options.vl_stall_count, options.leaf_vl_stall_count),
            is_switch_port,
        )

    def _set_speed_fields(self) -> None:
        """These take effect when the link next trains."""
        fabric, options, ports = self._context.fabric, self._options, self._ports
        is_linked = fabric.peer[ports] != NONE
        has_extended_speeds = fabric.has_capability(ports, Capability.EXTENDED_SPEEDS)
        has_extended_speeds &= fabric.has_capability(
            np.where(is_linked, fabric.peer[ports], ports), Capability.EXTENDED_SPEEDS
        )
        supports_2x = (
            PortInfo.capability_mask2.get_column(fabric.port_info[fabric.end_port_of[ports]]) & Capability2.WIDTH_2X
            != 0
        )
        width = options.force_link_width
        for enabled, supported, forced, is_capable in (
            (
                PortInfo.width_enabled,
                PortInfo.width_supported,
                width,
                supports_2x | (width < WIDTH_2X or width == 0xFF),
            ),
            (PortInfo.speed_enabled, PortInfo.speed_supported, options.force_link_speed, is_linked),
            (
                PortInfo.speed_ext_enabled,
                PortInfo.speed_ext_supported,
                options.force_link_speed_ext,
                has_extended_speeds,
            ),
        ):
            # Enabling an unsupported value may void the whole Set, including partition enforcement.
            disables_extended = enabled is PortInfo.speed_ext_enabled and forced == NO_EXTENDED_SPEEDS
            effective = supported.get_column(self._current) & (0 if disables_extended else forced)
            request = forced if disables_extended or forced == (1 << enabled.width) - 1 else effective
            self._set_field(enabled, request, is_linked & is_capable & (enabled.get_column(self._current) != effective))
