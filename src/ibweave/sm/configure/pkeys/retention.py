"""Keeps a master that may be stale from undoing P_Keys that a peer wrote.

A port whose table differs from the configuration keeps the P_Keys that it was found with. Later configuration
changes are applied on top of them, so that a revocation still takes effect.
"""

import math

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.fabric.per_port import PerPort
from ibweave.sm.configure.pkeys.tables import PKeyTable, read_pkey_tables
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.state.staleness import RetainedKeys, Staleness, StalenessRisk
from ibweave.util.arrays import Ints, Mask
from ibweave.util.clock import get_loop_time
from ibweave.wire.smp import DEFAULT_PKEY, FULL_DEFAULT_PKEY, FULL_MEMBER, PortInfo, PortState

TAKEOVER_TIMEOUT_S = 10.0  # from the last poll of a master, within which its successor is taken to have its state

Memberships = PerPort[frozenset[int]]


def find_retained_ports(context: SmContext, staleness: Staleness) -> Ints:
    end_ports = context.fabric.get_end_ports()
    return end_ports.compress(
        np.isin(context.fabric.port_guid[end_ports], np.array(list(staleness.retained), np.uint64))
    )


def record_tenant_pkeys(context: SmContext, staleness: Staleness) -> None:
    if not context.config.partitions.from_file:
        staleness.tenant_pkeys.update(context.config.partitions.names.keys() - {DEFAULT_PKEY})


def release_retained_pkeys(context: SmContext, staleness: Staleness) -> Ints:
    """End the retention if the risk has passed. Returns the ports whose tables must be checked as if newly found."""
    ports = np.zeros(0, np.int64)
    if staleness.retained and not staleness.assess_risk().is_present:
        ports = find_retained_ports(context, staleness)
        context.fabric_state.set_pending(ports, PendingWork.WRITE_PKEYS)
        staleness.retained.clear()
    is_confirmed = staleness.is_release_confirmed
    staleness.is_release_confirmed = False
    return ports[:0] if is_confirmed else ports


async def retain_pkeys(
    context: SmContext, staleness: Staleness, read_ports: Ints, tables: PerPort[PKeyTable], members: Memberships
) -> Memberships:
    """Return `members` with the retained keys applied. `tables` holds what `read_ports` were just found with."""
    guids = context.fabric.port_guid
    record_tenant_pkeys(context, staleness)
    suspect_ports = _select_suspect_ports(context, staleness, read_ports, staleness.assess_risk())
    staleness.master_synchronized_at = -math.inf  # ports found after the first pass may come from another master
    is_reset = PortInfo.sm_lid.get_column(context.fabric.port_info[suspect_ports]) == 0
    found_keys = {port: frozenset(tables[port]) - {0} for port in suspect_ports[~is_reset].tolist()}
    found_keys = {port: keys for port, keys in found_keys.items() if not _matches_configuration(keys, members[port])}
    # A reboot has erased these tables, but the switch port may still show that a peer narrowed the host's access.
    found_keys |= {port: members[port] for port in suspect_ports[is_reset].tolist()}
    for port, keys in (await _exclude_blocked_keys(context, found_keys)).items():
        if keys != members[port]:
            staleness.retained[int(guids[port])] = RetainedKeys(keys, members[port])
    if not staleness.retained:
        return members

    members = members.copy()
    for port in find_retained_ports(context, staleness).tolist():
        _apply_retained_keys(context, staleness, port, members)
    return members


async def retain_quarantined_pkeys(
    context: SmContext,
    staleness: Staleness,
    ca_ports: Ints,
    switch_ports: Ints,
    current: PerPort[PKeyTable],
    members: Memberships,
) -> Ints:
    """Apply the retained keys to `members` for quarantined `ca_ports`, whose own tables cannot be read.

    The table of each one's switch port is used instead. Returns the `switch_ports` where that read failed.
    """
    fabric = context.fabric
    guids = fabric.port_guid[ca_ports].tolist()
    is_suspect = (current.ids[switch_ports] == 0) & _is_enforcing(context, switch_ports)
    is_suspect &= np.array([guid not in staleness.retained for guid in guids], np.bool_)
    is_suspect &= staleness.assess_risk().is_present
    tables = PerPort[PKeyTable](fabric.port_count, ())
    unread = await read_pkey_tables(context, switch_ports[is_suspect], tables)
    is_suspect &= ~np.isin(switch_ports, unread)
    for index, (guid, port) in enumerate(zip(guids, ca_ports.tolist(), strict=True)):
        keys = frozenset(tables[int(switch_ports[index])]) - {0}
        if is_suspect[index] and keys and not _matches_configuration(keys, members[port]):
            staleness.retained[guid] = RetainedKeys(keys, members[port])
        if guid in staleness.retained:
            _apply_retained_keys(context, staleness, port, members)
    return unread


def _apply_retained_keys(context: SmContext, staleness: Staleness, port: int, members: Memberships) -> None:
    retained, guid = staleness.retained, int(context.fabric.port_guid[port])
    configured = members[port]
    effective = _apply_config_change(retained[guid], configured)
    if port == context.fabric_state.local_port:
        effective = effective - {DEFAULT_PKEY} | {FULL_DEFAULT_PKEY}
    if effective == configured:
        del retained[guid]
    else:
        retained[guid] = RetainedKeys(effective, configured)
        members[port] = effective


def _is_enforcing(context: SmContext, switch_ports: Ints) -> Mask:
    port_info = context.fabric.port_info[switch_ports]
    is_enforcing: Mask = (
        PortInfo.enforce_inbound.get_column(port_info) | PortInfo.enforce_outbound.get_column(port_info)
    ) == 1
    return is_enforcing


def _matches_configuration(keys: frozenset[int], configured: frozenset[int]) -> bool:
    """A full default P_Key alone is not retained against a limited one: every former master's local port has it."""
    return keys == configured or (
        FULL_DEFAULT_PKEY in keys and keys - {FULL_DEFAULT_PKEY} | {DEFAULT_PKEY} == configured
    )


def _select_suspect_ports(context: SmContext, staleness: Staleness, ports: Ints, risk: StalenessRisk) -> Ints:
    """Return those of `ports` that an SM with unmerged state may have configured."""
    if not risk.is_present:
        return ports[:0]
    fabric = context.fabric
    sm_lids = PortInfo.sm_lid.get_column(fabric.port_info[ports])
    is_suspect = ~np.isin(sm_lids, [0, context.local_lid, *risk.synchronized_sm_lids])
    is_suspect &= context.fabric_state.get_port_states(ports) == PortState.ACTIVE
    is_suspect &= get_loop_time() > staleness.master_synchronized_at + TAKEOVER_TIMEOUT_S
    if risk.is_stale_since_start:
        guids = fabric.port_guid[ports].tolist()
        is_suspect |= np.array([guid not in staleness.inspected_guids for guid in guids], np.bool_)
        staleness.inspected_guids.update(guids)
    return ports.compress(is_suspect)


async def _exclude_blocked_keys(context: SmContext, found_keys: dict[int, frozenset[int]]) -> dict[int, frozenset[int]]:
    """Return each port's keys, less any that its switch port blocks: a host can write its own table."""
    if not found_keys:
        return found_keys
    fabric = context.fabric
    keys = found_keys.copy()
    hosts = context.fabric_state.filter_ca_ports(np.array(list(found_keys), np.int64))
    hosts = hosts[fabric.peer[hosts] != NONE]
    hosts = hosts[_is_enforcing(context, fabric.peer[hosts]) & fabric.is_switch_port(fabric.peer[hosts])]
    switch_ports = fabric.peer[hosts]
    switch_tables = PerPort[PKeyTable](fabric.port_count, ())
    await read_pkey_tables(context, switch_ports, switch_tables)
    for host, switch_port in zip(hosts.tolist(), switch_ports.tolist(), strict=True):
        allowed = {*switch_tables[switch_port], *(key & ~FULL_MEMBER for key in switch_tables[switch_port])}
        keys[host] = keys[host] & allowed
    return {
        port: port_keys if FULL_DEFAULT_PKEY in port_keys else port_keys | {DEFAULT_PKEY}
        for port, port_keys in keys.items()
    }


def _apply_config_change(retained: RetainedKeys, configured: frozenset[int]) -> frozenset[int]:
    removed = retained.configured - configured
    added = configured - retained.configured
    changed_pkeys = {key & ~FULL_MEMBER for key in removed | added}
    untouched = frozenset(key for key in retained.effective if key & ~FULL_MEMBER not in changed_pkeys)
    effective = untouched | {key for key in configured if key & ~FULL_MEMBER in changed_pkeys}
    if FULL_DEFAULT_PKEY in added and FULL_DEFAULT_PKEY not in retained.effective and untouched - configured:
        return effective - {FULL_DEFAULT_PKEY} | {
            DEFAULT_PKEY
        }  # a tenant unknown to this SM may still isolate the port
    return effective
