"""No PKey Set may give a port access that the operator has not requested, or has since withdrawn."""

from ibweave.fabric.model import NONE
from ibweave.sim import checks
from tests.support.faults.cluster import get_time
from tests.support.faults.configuration import API_PKEYS, DEFAULT_PKEY
from tests.support.faults.history import ABSENT, FULL, LIMITED
from tests.support.faults.operations import OPEN_DEFAULT

FULL_MEMBER_BIT = 0x8000
PASS_S = 0.1  # a pass that began before an SM learned of a change may write for this long
DELAYED_PASS_S = 30.0  # the same, with lost or delayed SMPs
DISCOVERY_S = 3.0  # in which a master notices another SM


def get_levels(table):
    """Return {PKey without the membership bit: LIMITED or FULL}."""
    return {key & ~FULL_MEMBER_BIT: FULL if key & FULL_MEMBER_BIT else LIMITED for key in sorted(table) if key}


class AccessOracle:
    def __init__(self, cluster, injector, history):
        self._cluster = cluster
        self._injector = injector
        self._history = history
        cluster.sim.pkey_change_hooks.append(self._check_set)

    def _check_set(self, port, old_table):
        cluster, fabric = self._cluster, self._cluster.fabric
        if self._injector.has_swapped_cables:  # a directed route may now end at another port than the SM addressed
            return
        end_port = port if fabric.end_port_of[port] == port else int(fabric.peer[port])
        if end_port == NONE or fabric.end_port_of[end_port] != end_port:
            return
        sm_port = cluster.sim.smp_source
        old_levels = get_levels(old_table)
        if port != end_port and not cluster.subnet.get_port_info(port).enforce_inbound:
            old_levels = get_levels([*old_table, *cluster.sim.get_pkeys(end_port)])  # it has been passing all of these
        for pkey, level in get_levels(cluster.sim.get_pkeys(port)).items():
            if level > old_levels.get(pkey, ABSENT):
                assert level <= self._get_highest_level(sm_port, end_port, pkey, old_levels), (
                    f"Access widened: at {get_time():.4f} SM {fabric.format_port(sm_port)} changed the PKey table "
                    f"of {fabric.format_port(port)} from {list(map(hex, old_table))} "
                    f"to {list(map(hex, cluster.sim.get_pkeys(port)))}"
                )

    def _get_highest_level(self, sm_port, end_port, pkey, old_levels):
        guid = self._cluster.get_guid(end_port)

        def get_values(register, is_evident=False):
            values, conflict_values = self._history.get_possible_values(
                register, lambda write: self._is_binding(write, sm_port, is_evident)
            )
            return values | conflict_values

        if pkey != DEFAULT_PKEY:
            return max(get_values((pkey, guid)))
        if end_port == sm_port:
            return FULL
        is_isolated = any(ABSENT not in get_values((tenant, guid), tenant in old_levels) for tenant in API_PKEYS)
        return LIMITED if is_isolated else max(LIMITED, *get_values(OPEN_DEFAULT))

    def _is_binding(self, write, sm_port, is_evident):
        """Return whether the SM at `sm_port` has the committed `write`, could fetch it, or had to suspect it.

        `is_evident` means that the table being overwritten holds the PKey that `write` added.
        """
        cluster, now = self._cluster, get_time()
        is_reliable = self._injector.get_reliable_duration() > DELAYED_PASS_S
        deadline = now - (PASS_S if is_reliable and not cluster.was_frozen(sm_port, now - PASS_S) else DELAYED_PASS_S)
        if self._history.known_writes[sm_port].get(write, now) < deadline:
            return True
        holder = write.sm_port
        if write.end_time >= deadline:
            return False
        if is_evident and holder in self._history.known_peers[sm_port]:
            return True
        return (
            is_reliable
            and holder in cluster.running
            and cluster.start_times[holder] < now - DISCOVERY_S
            and not cluster.was_frozen(holder, now - DISCOVERY_S)
            and checks.get_reachable_ports(cluster.sim, sm_port)[holder]
        )
