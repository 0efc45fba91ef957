"""After the faults there is one master, and the devices hold what its configuration says."""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sim import checks
from tests.support.faults.configuration import API_PKEYS, DEFAULT_PKEY, FILE_PKEY, MULTI_VL_ENGINES
from tests.support.faults.history import FULL, LEVEL_BY_NAME, LIMITED
from tests.support.faults.oracles.access import get_levels
from tests.support.faults.oracles.durability import CONFLICT_CODE


def find_election_error(cluster, allow_partly_up):
    masters = cluster.get_masters()
    if len(masters) != 1:
        return f"{len(masters)} masters"
    left_out = cluster.running[masters[0]].status_publisher.current.unresolved_faults
    if left_out is None or (left_out and not allow_partly_up):
        return f"the master has not logged SUBNET UP: {left_out}"
    if masters[0] != max(cluster.running, key=lambda port: (cluster.priorities[port], -cluster.get_guid(port))):
        return "the master is not the SM with the highest priority"
    return None


def find_device_error(cluster, history, tenants, status):
    """`tenants` and `status` are the master's responses."""
    subnet, fabric = cluster.subnet, cluster.fabric
    (master,) = cluster.get_masters()
    master_lid = subnet.get_lid(master)
    end_ports = fabric.get_end_ports()
    for port in end_ports[checks.get_reachable_ports(cluster.sim, master)[end_ports]].tolist():
        if subnet.get_port_info(port).sm_lid != master_lid:
            return f"{fabric.format_port(port)} has another master's LID"
        expected = _get_expected_levels(cluster, master, port, tenants)
        guid = cluster.get_guid(port)
        if CONFLICT_CODE in status["finding_counts"] and any(history.writes.get((pkey, guid)) for pkey in API_PKEYS):
            expected[DEFAULT_PKEY] = min(expected[DEFAULT_PKEY], get_levels(cluster.sim.get_pkeys(port))[DEFAULT_PKEY])
        if error := _find_pkey_error(cluster, port, expected, tenants):
            return error
    return "; ".join(checks.find_problems(cluster.sim, master, _get_sl_function(cluster, master)))


def _get_expected_levels(cluster, master, port, tenants):
    configuration, guid = cluster.configuration, cluster.get_guid(port)
    levels = {pkey: LEVEL_BY_NAME[members[guid]] for pkey, members in tenants.items() if guid in members}
    levels[DEFAULT_PKEY] = FULL if port == master or (configuration.is_default_open and not levels) else LIMITED
    if guid in (configuration.file_members or ()):
        levels[FILE_PKEY] = FULL
    return levels


def _find_pkey_error(cluster, port, expected, tenants):
    fabric = cluster.fabric
    switch_port = fabric.peer[port]
    is_partitioned = cluster.configuration.file_members is not None or any(tenants.values())
    is_enforced = is_partitioned and switch_port != NONE and fabric.end_port_of[switch_port] != switch_port
    for holder in (port, switch_port) if is_enforced else (port,):
        if get_levels(table := cluster.sim.get_pkeys(holder)) != expected:
            return f"{fabric.format_port(holder)} has P_Keys {list(map(hex, table))}, expected levels {expected}"
    if is_enforced and not cluster.subnet.get_port_info(switch_port).enforce_inbound:
        return f"{fabric.format_port(switch_port)} does not enforce partitions"
    return None


def _get_sl_function(cluster, master):
    """Engines that use several VLs are free of credit loops only on the SLs that the SM assigns."""
    snapshot = cluster.running[master].status_publisher.current.snapshot
    if cluster.configuration.engine not in MULTI_VL_ENGINES or snapshot.routes is None:
        return None
    ends = snapshot.fabric.get_end_ports()
    index_by_guid = dict(zip(snapshot.fabric.port_guid[ends].tolist(), ends.tolist(), strict=True))
    indexes = np.array([index_by_guid.get(guid, 0) for guid in cluster.fabric.port_guid.tolist()])
    return lambda sources, targets: snapshot.routes.get_path_sl(snapshot.fabric, indexes[sources], indexes[targets])
