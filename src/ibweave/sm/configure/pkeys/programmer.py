"""Programs each end port's P_Key table, and the same P_Keys on the switch port that enforces them for a CA."""

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.events import Alarm
from ibweave.fabric.per_port import PerPort
from ibweave.fabric.reassignments import ReassignmentTracker
from ibweave.sm import error_codes
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.pkeys.changes import PKeyChanges, PKeyEnforcement, PKeyObservation, get_ca_switch_links
from ibweave.sm.configure.pkeys.retention import release_retained_pkeys, retain_pkeys, retain_quarantined_pkeys
from ibweave.sm.configure.pkeys.tables import (
    PKeyTable,
    read_pkey_tables,
    write_pkey_tables,
)
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.report import format_examples
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.sm.state.foreign_partitions import (
    are_foreign_tables_explained,
)
from ibweave.sm.state.staleness import Staleness
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_count, format_list


class PKeyProgrammer(TableProgrammer[PKeyChanges]):
    table_name = "P_Key table"
    read_phase = Phase.DURING_ROUTING
    write_phases = (Phase.DURING_ROUTING,)

    def __init__(self, context: SmContext, staleness: Staleness) -> None:
        self._staleness = staleness
        self._context = context
        self._failure_policy = FailurePolicy(context, self.invalidate_ports)
        self.current: PerPort[PKeyTable] = PerPort(0, ())  # copy-on-write, because snapshots share it
        self._desired: PerPort[PKeyTable] = PerPort(0, ())  # survives a device reboot, so indexes stay stable
        self._foreign_partition_ports: list[int] = []  # ports in partitions that no partitions file defines
        self._overflow_alarms: dict[int, Alarm] = {}
        self._is_retaining = False  # some ports keep P_Keys that a peer may have set
        self._reassignments = ReassignmentTracker()
        self._applied_config: Configuration | None = None
        self._observation: PKeyObservation | None = None  # None if no table can have changed

    @property
    def enforcement(self) -> PKeyEnforcement:
        return PKeyEnforcement(self.current, not self._foreign_partition_ports)

    async def read_current(self, inputs: PassInputs) -> None:
        self._observation = None
        config_changed = inputs.config is not self._applied_config
        context, fabric_state, fabric = self._context, self._context.fabric_state, self._context.fabric
        was_retaining = bool(self._staleness.retained)
        released = np.union1d(release_retained_pkeys(context, self._staleness), self._release_foreign_partitions())
        config_changed |= was_retaining and not self._staleness.retained  # quarantined CAs are not in `released`
        pending_ports = fabric_state.get_pending_ports(PendingWork.WRITE_PKEYS)
        if not len(pending_ports) and not config_changed and len(self.current.ids) == fabric.port_count:
            return
        current = self.current.copy()
        current.grow(fabric.port_count)
        self._desired.grow(fabric.port_count)
        self._desired[released] = ()
        reassigned = self._reassignments.take_ports(fabric)
        current[reassigned] = self._desired[reassigned] = ()
        for port in reassigned.tolist():
            self._overflow_alarms.pop(port, None)
        current[pending_ports] = ()
        end_ports = pending_ports[fabric.end_port_of[pending_ports] == pending_ports]
        unread = await read_pkey_tables(context, end_ports, current)
        context.quarantine.quarantine_ports(unread, error_codes.SMP_TIMEOUT, "does not answer for its P_Key table")
        end_ports = np.setdiff1d(end_ports[fabric.present[end_ports]], unread)

        memberships = context.config.partitions.compute_memberships(fabric, fabric_state.local_port)
        memberships = await retain_pkeys(context, self._staleness, end_ports, current, memberships)
        quarantined_cas, quarantined_switch_ports = await self._add_quarantined_cas(memberships, current)
        is_retaining = bool(self._staleness.retained)
        self._observation = PKeyObservation(
            inputs.config,
            current,
            memberships,
            pending_ports,
            end_ports[fabric.present[end_ports]],
            (quarantined_cas, quarantined_switch_ports),
            config_changed or is_retaining != self._is_retaining,  # every enforcement table depends on retention
            is_retaining,
        )
        self._is_retaining = is_retaining

    def compute_changes(self, inputs: PassInputs) -> PKeyChanges | None:
        if self._observation is None:
            return None
        return PKeyChanges(
            self._context,
            self._staleness,
            self._observation,
            self._desired,
            self._foreign_partition_ports,
            self._overflow_alarms,
        )

    async def apply_changes(self, changes: PKeyChanges, phase: Phase) -> bool:
        context = self._context
        self._desired = changes.desired
        self._staleness.foreign_tables = changes.foreign_tables
        self._staleness.limited_guids = changes.limited_guids
        self._foreign_partition_ports = changes.foreign_partition_ports
        self._overflow_alarms = changes.overflow_alarms
        context.fabric_state.set_pending(changes.toggled_ports, PendingWork.WRITE_PORT_INFO)
        context.fabric_state.clear_pending(changes.pending_ports, PendingWork.WRITE_PKEYS)
        set_ports, replies = await write_pkey_tables(context, changes.ports, changes.current, changes.desired)
        failures = await self._failure_policy.handle_replies(
            set_ports,
            replies,
            "its P_Key table",
            Criticality.REJECTABLE,  # for a switch port, since the CA still enforces its partitions
            is_required=context.fabric.end_port_of[set_ports] == set_ports,
        )
        context.fabric_state.set_pending(failures.rejected_ports, PendingWork.WRITE_PORT_INFO)
        tables = changes.compute_final_tables()
        tables[set_ports[~replies.ok]] = ()
        tables.remove_unused_values()
        self._desired.remove_unused_values()
        self.current = tables
        self._applied_config = changes.config
        self._update_alarms(changes)
        return True

    async def describe_changes(self, changes: PKeyChanges) -> Report:
        """Also raises the alarms of `changes`, which a dry run lists as problems."""
        fabric, old, new = self._context.fabric, changes.current.copy(), changes.desired
        await read_pkey_tables(self._context, changes.ports[old.ids[changes.ports] == 0], old)
        changed_ports = [port for port in np.unique(changes.ports).tolist() if old[port] != new[port]]
        end_ports = [port for port in changed_ports if fabric.end_port_of[port] == port]
        lines = [f"{format_count(len(end_ports), 'port')} would get other P_Keys"] if end_ports else []
        lines += format_examples(
            f"{fabric.format_port(port)}: {_format_pkeys(old[port])} -> {_format_pkeys(new[port])}"
            for port in end_ports
        )
        if switch_port_count := len(changed_ports) - len(end_ports):
            lines.append(f"{format_count(switch_port_count, 'switch port')} would enforce a different P_Key table")
        self._update_alarms(changes)
        return {"P_Keys": lines}

    async def audit(self, scope: AuditScope) -> Ints:
        current, actual = self.current, self.current.copy()
        ports = np.concatenate([scope.end_ports, scope.linked_ports])
        ports = ports[current.ids[ports] != 0]
        await read_pkey_tables(self._context, ports, actual)
        mismatched: Ints = ports[actual.ids[ports] != current.ids[ports]]
        return mismatched

    def invalidate_ports(self, ports: Ints) -> None:
        self._context.fabric_state.set_pending(ports, PendingWork.WRITE_PKEYS)

    def _release_foreign_partitions(self) -> Ints:
        """End IW220 if merged tenants account for its cause. Return the end ports to check as if newly found."""
        context = self._context
        if not self._foreign_partition_ports or not are_foreign_tables_explained(self._staleness):
            return np.zeros(0, np.int64)
        self._foreign_partition_ports = []
        end_ports = context.fabric.get_end_ports()
        context.fabric_state.set_pending(end_ports, PendingWork.WRITE_PKEYS)
        context.fabric_state.set_pending(get_ca_switch_links(context, end_ports)[1], PendingWork.WRITE_PORT_INFO)
        return end_ports

    async def _add_quarantined_cas(
        self, memberships: PerPort[frozenset[int]], current: PerPort[PKeyTable]
    ) -> tuple[Ints, Ints]:
        """Add the quarantined CAs' P_Keys to `memberships`. Return those CAs, and the switch ports to program."""
        context = self._context
        ca_ports, switch_ports = context.quarantine.get_active_quarantined_cas()
        if not len(ca_ports):
            return ca_ports, switch_ports
        fabric_with_cas = context.fabric.copy()
        fabric_with_cas.present[ca_ports] = True
        configured = context.config.partitions.compute_memberships(fabric_with_cas, context.fabric_state.local_port)
        for port in ca_ports.tolist():
            memberships[port] = configured[port]
        unread = await retain_quarantined_pkeys(context, self._staleness, ca_ports, switch_ports, current, memberships)
        is_known = ~np.isin(switch_ports, unread)
        return ca_ports[is_known], switch_ports[is_known]

    def _update_alarms(self, changes: PKeyChanges) -> None:
        event_log, fabric = self._context.event_log, self._context.fabric
        event_log.set_active_alarms(error_codes.PKEY_TABLE_FULL, changes.overflow_alarms)
        examples = format_list(fabric.format_port(port) for port in changes.foreign_partition_ports)
        alarm = Alarm(f"P_Keys other than the open default are on {examples}")
        event_log.set_active_alarms(
            error_codes.PARTITIONS_KEPT, {None: alarm} if changes.foreign_partition_ports else {}
        )


def _format_pkeys(table: PKeyTable) -> str:
    return " ".join(f"{key:#06x}" for key in table) or "none"
