"""Computes the desired P_Key tables. No I/O."""

from typing import NamedTuple

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import Partitions
from ibweave.events import Alarm
from ibweave.fabric.model import NONE
from ibweave.fabric.per_port import PerPort
from ibweave.sm.configure.pkeys.tables import (
    PKeyTable,
    arrange_pkey_table,
    get_pkey_capacities,
)
from ibweave.sm.context import SmContext
from ibweave.sm.state.foreign_partitions import (
    exclude_tenant_keys,
    get_wrongly_limited_guids,
    is_foreign_table,
)
from ibweave.sm.state.staleness import Staleness
from ibweave.util.arrays import Ints, Mask
from ibweave.wire.smp import DEFAULT_PKEY, FULL_DEFAULT_PKEY, PortState


class PKeyObservation(NamedTuple):
    """The result of `PKeyProgrammer.read_current`."""

    config: Configuration
    tables: PerPort[PKeyTable]
    memberships: PerPort[frozenset[int]]  # with the retained P_Keys
    pending_ports: Ints
    read_end_ports: Ints
    quarantined_links: tuple[Ints, Ints]  # quarantined CA ports, and the switch ports that face them
    affects_all_ports: bool
    is_retaining: bool  # some ports keep P_Keys that a peer may have set


class PKeyEnforcement(NamedTuple):
    """What PortInfo's partition enforcement bits depend on."""

    tables: PerPort[PKeyTable]  # empty for a switch port that enforces nothing
    is_managed: bool  # false while the partitions of another SM are kept


class PKeyChanges:
    """The desired tables of `ports`. The constructor computes them on copies of its arguments."""

    def __init__(
        self,
        context: SmContext,
        staleness: Staleness,
        observation: PKeyObservation,
        desired: PerPort[PKeyTable],
        foreign_partition_ports: list[int],
        overflow_alarms: dict[int, Alarm],
    ) -> None:
        self._context = context
        self._staleness = staleness
        self._is_retaining = observation.is_retaining
        self.config = observation.config
        self.pending_ports = observation.pending_ports
        self.current = observation.tables.copy()
        self.desired = desired.copy()
        self.foreign_partition_ports = foreign_partition_ports.copy()
        self.overflow_alarms = overflow_alarms.copy()
        self.foreign_tables = staleness.foreign_tables
        self.limited_guids = staleness.limited_guids.copy()
        self.toggled_ports: Ints = np.zeros(0, np.int64)  # switch ports that start or stop enforcing

        fabric = context.fabric
        self._detect_foreign_partitions(observation.read_end_ports, self.current, observation.memberships)
        end_ports = fabric.get_end_ports() if observation.affects_all_ports else observation.read_end_ports
        self._compute_end_port_tables(end_ports, self.current, observation.memberships)
        links = get_ca_switch_links(context, np.union1d(end_ports, fabric.peer[self.pending_ports]))
        switch_ports = self._compute_enforcement_tables(*links, self.current)
        if observation.affects_all_ports:
            # A CA must not stay in a partition by ignoring Sets.
            quarantined_cas, facing_ports = observation.quarantined_links
            self._compute_end_port_tables(quarantined_cas, self.current, observation.memberships)
            enforcing_ports = self._compute_enforcement_tables(quarantined_cas, facing_ports, self.current)
            switch_ports = np.concatenate([switch_ports, enforcing_ports])
        self.ports: Ints = np.concatenate([end_ports, switch_ports])

    def compute_final_tables(self) -> PerPort[PKeyTable]:
        """Return every port's table as it is once all Sets have succeeded."""
        tables = self.current.copy()
        tables.copy_from(self.desired, self.ports)
        return tables

    def compute_enforcement(self) -> PKeyEnforcement:
        return PKeyEnforcement(self.compute_final_tables(), not self.foreign_partition_ports)

    def _detect_foreign_partitions(
        self, end_ports: Ints, current: PerPort[PKeyTable], memberships: PerPort[frozenset[int]]
    ) -> None:
        """Without a partitions file, the open default must not replace partitions that another SM configured."""
        context = self._context
        if context.config.partitions.from_file:
            self.foreign_partition_ports = []
            self.foreign_tables = {}
        elif not self.foreign_partition_ports:
            tables = self._find_foreign_tables(end_ports, current, memberships)
            self.foreign_partition_ports = list(tables)
            self.foreign_tables = {int(context.fabric.port_guid[port]): keys for port, keys in tables.items()}
        if not self.foreign_partition_ports:
            self.limited_guids.clear()

    def _find_foreign_tables(
        self, end_ports: Ints, current: PerPort[PKeyTable], memberships: PerPort[frozenset[int]]
    ) -> dict[int, frozenset[int]]:
        """Return, by port, the P_Keys of those newly found `end_ports` that another SM has partitioned."""
        fabric_state, staleness = self._context.fabric_state, self._staleness
        active = end_ports[fabric_state.get_port_states(end_ports) == PortState.ACTIVE]
        new_ports = active[self.desired.ids[active] == 0] if self.desired.ids.any() else end_ports
        limited_guids = get_wrongly_limited_guids(staleness).union(*staleness.wrongly_limited_guids_by_peer.values())
        foreign_tables = {}
        for table, ports in current.group_by_value(new_ports):
            keys = exclude_tenant_keys(staleness, frozenset(table) - {0, FULL_DEFAULT_PKEY})
            if not keys:
                continue
            is_only_limited = keys == {DEFAULT_PKEY}
            if is_only_limited:  # some devices power on with it, so it is evidence only on an Active CA
                ports = np.intersect1d(fabric_state.filter_ca_ports(ports), active)
            for port, guid in zip(ports.tolist(), fabric_state.fabric.port_guid[ports].tolist(), strict=True):
                # A retained port is checked when it is released.
                is_exempt = guid in staleness.retained or (is_only_limited and guid in limited_guids)
                if not is_exempt and not keys <= memberships[port] and is_foreign_table(staleness, guid, keys):
                    foreign_tables[port] = keys
        return foreign_tables

    def _compute_end_port_tables(
        self, end_ports: Ints, current: PerPort[PKeyTable], memberships: PerPort[frozenset[int]]
    ) -> None:
        context, desired = self._context, self.desired
        index0_pkeys = context.config.partitions.compute_index0_pkeys(context.fabric, context.fabric_state.local_port)
        new_ports = end_ports[desired.ids[end_ports] == 0]
        desired.copy_from(current, new_ports)
        if self.foreign_partition_ports:
            self._add_default_pkeys(new_ports[context.fabric_state.get_port_states(new_ports) != PortState.ACTIVE])
            return
        if not context.options.keep_pkey_indexes:
            desired[end_ports] = ()

        table_ids_by_input: dict[tuple[int, ...], int] = {}
        columns = (
            desired.ids[end_ports],
            memberships.ids[end_ports],
            index0_pkeys.ids[end_ports],
            get_pkey_capacities(context, end_ports),
        )
        inputs = list(zip(*(column.tolist() for column in columns), strict=True))
        for old_id, membership_id, index0_id, capacity in dict.fromkeys(inputs):
            table = arrange_pkey_table(
                desired.values[old_id], memberships.values[membership_id], index0_pkeys.values[index0_id], capacity
            )
            table_ids_by_input[old_id, membership_id, index0_id, capacity] = desired.intern_value(table)
        desired.ids[end_ports] = [table_ids_by_input[port_input] for port_input in inputs]
        pkey_counts = np.array([len(membership_id) for membership_id in memberships.values])[memberships.ids[end_ports]]
        self._record_overflows(end_ports, pkey_counts > columns[-1], "has more P_Keys than its PartitionCap")

    def _add_default_pkeys(self, inactive_ports: Ints) -> None:
        """Keep existing P_Keys. In the default partition, make new CAs limited members and the SM a full member."""
        context, desired, local_port = self._context, self.desired, self._context.fabric_state.local_port
        ca_ports = context.fabric_state.filter_ca_ports(inactive_ports)
        open_ports = ca_ports[np.isin(desired.ids[ca_ports], [0, desired.intern_value((FULL_DEFAULT_PKEY,))])]
        desired[open_ports] = (DEFAULT_PKEY,)
        self.limited_guids.update(context.fabric.port_guid[open_ports].tolist())
        pkeys = frozenset(desired[local_port]) - {0, DEFAULT_PKEY} | {FULL_DEFAULT_PKEY}
        desired[local_port] = arrange_pkey_table(
            desired[local_port], pkeys, DEFAULT_PKEY, int(get_pkey_capacities(context, np.array([local_port]))[0])
        )

    def _compute_enforcement_tables(self, ca_ports: Ints, switch_ports: Ints, current: PerPort[PKeyTable]) -> Ints:
        """Compute the tables of the `switch_ports` that face `ca_ports`, and return the ports that enforce one."""
        context, desired = self._context, self.desired
        if self.foreign_partition_ports:
            return switch_ports[:0]
        desired[switch_ports] = ()
        is_open = context.config.partitions == Partitions(allow_both=context.options.allow_both_pkeys)
        if (self._is_retaining or not is_open) and context.options.part_enforce != "off":
            table_ids, table_of_ca = np.unique(desired.ids[ca_ports], return_inverse=True)
            tables = [desired.values[table_id] for table_id in table_ids.tolist()]
            lengths = np.array([len(table) for table in tables], np.int64)[table_of_ca]
            key_counts = lengths - np.array([table.count(0) for table in tables], np.int64)[table_of_ca]
            capacities = get_pkey_capacities(context, switch_ports)
            desired.ids[switch_ports] = np.where(capacities >= lengths, desired.ids[ca_ports], 0)
            fits_packed = (capacities < lengths) & (capacities >= key_counts)
            for ca_port, switch_port in zip(
                ca_ports[fits_packed].tolist(), switch_ports[fits_packed].tolist(), strict=True
            ):
                desired[switch_port] = tuple(filter(None, desired[ca_port]))
            self._record_overflows(
                switch_ports,
                (capacities > 0) & (capacities < key_counts),
                "needs more P_Keys than its PartitionEnforcementCap",
            )
        is_enforcing = desired.ids[switch_ports] != 0
        toggled_ports = switch_ports[is_enforcing != (current.ids[switch_ports] != 0)]
        self.toggled_ports = np.concatenate([self.toggled_ports, toggled_ports])
        current[switch_ports[~is_enforcing]] = ()
        return switch_ports.compress(is_enforcing)

    def _record_overflows(self, ports: Ints, is_overflowing: Mask, reason: str) -> None:
        for port in self.overflow_alarms.keys() & ports.tolist():
            del self.overflow_alarms[port]
        for port in ports[is_overflowing].tolist():
            self.overflow_alarms[port] = Alarm(f"{self._context.fabric.format_link(port)} {reason}", (port,))


def get_ca_switch_links(context: SmContext, ports: Ints) -> tuple[Ints, Ints]:
    """Return the CA ports among `ports` that are linked to a switch, and those switch ports."""
    fabric = context.fabric
    ca_ports = context.fabric_state.filter_ca_ports(ports[ports != NONE])
    ca_ports = ca_ports[(fabric.peer[ca_ports] != NONE) & fabric.is_switch_port(fabric.peer[ca_ports])]
    return ca_ports, fabric.peer[ca_ports]
