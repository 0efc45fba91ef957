"""Programs the SL2VL and VL arbitration tables.

Nothing is written unless QoS is enabled or the routes use several VLs. When neither applies any more,
the programmed ports get the default tables. A device that rejects its tables runs without them,
unless the routes rely on its SL2VL table for deadlock freedom.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ibweave.events import Alarm
from ibweave.fabric.model import Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.fabric.reassignments import ReassignmentTracker
from ibweave.sm import error_codes
from ibweave.sm.attributes.switch_info import get_switch_field
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.programmer import AuditScope, PassInputs, Phase, Report, TableProgrammer
from ibweave.sm.configure.qos.tables import (
    ENTRIES_PER_BLOCK,
    SL2VL_SIZE,
    compute_sl2vl_tables,
    compute_vlarb_tables,
    get_qos_ports,
    get_settings_by_kind,
    get_vlarb_capacities,
    group_ports_by_row,
)
from ibweave.sm.configure.report import format_ports
from ibweave.sm.context import SmContext
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.transport.requests import NO_REPLY, Replies
from ibweave.util.arrays import Ints, Mask, Rows
from ibweave.util.backoff import compute_backoff
from ibweave.util.clock import get_loop_time
from ibweave.wire.mad import Status
from ibweave.wire.smp import DATA_SIZE, NodeInfo, PortState, SmpAttribute, SwitchInfo

ALL_OUTPUTS, ALL_INPUTS = 1 << 16, 1 << 17  # AttributeModifier bits of optimized SL2VL programming
VLARB_BLOCK_SHIFT = 16  # AttributeModifier bits 31:16 hold the block number, 1 to 4
MIN_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S = 30.0, 3600.0  # for devices whose Sets failed
PORT_BATCH_SIZE = 4096  # bounds memory: an SL2VL table can take one Set per input port, millions in all

SetBatch = tuple[Ints, dict[int, bytes]]  # ports, and their data by AttributeModifier without the port number

_TABLE_NAMES = {SmpAttribute.SL_TO_VL: "SL2VL table", SmpAttribute.VL_ARBITRATION: "VL arbitration table"}


class QosChanges(NamedTuple):
    ports: Ints
    sl_to_vl: PerPort[bytes]  # the current tables, with the desired ones interned
    arbitration: PerPort[bytes]
    sl2vl_ids: Ints  # the desired table of each of `ports`, or 0 if it has none
    vlarb_ids: Ints
    is_sl2vl_required: bool  # the routes rely on it for deadlock freedom


class QosProgrammer(TableProgrammer[QosChanges]):
    table_name = "SL-to-VL table"
    read_phase = Phase.AFTER_ROUTING
    write_phases = (Phase.AFTER_ROUTING,)

    def __init__(self, context: SmContext) -> None:
        self._context = context
        self._failure_policy = FailurePolicy(context, self.invalidate_ports)
        self.sl_to_vl = PerPort(0, b"")  # copy-on-write, because snapshots share them
        self.arbitration = PerPort(0, b"")
        self._applied_settings: object = None  # what the tables were last computed from
        self._rejecting_devices: dict[SmpAttribute, set[int]] = {
            attribute: set() for attribute in _TABLE_NAMES
        }  # end ports
        self._unoptimized_switches: set[int] = set()  # switches that advertise optimized SL2VL Sets, but fail them
        self._failed_ports: set[int] = set()  # their tables are unknown, and may not be the default ones
        self._retry_interval_s = MIN_RETRY_INTERVAL_S
        self._retry_at = 0.0
        self._reassignments = ReassignmentTracker()
        # The ports to program, their SL2VL tables and their VL arbitration tables; None if none can have changed.
        self._observation: tuple[Ints, PerPort[bytes], PerPort[bytes]] | None = None

    def schedule_retries(self) -> None:
        """Repeat the failed Sets, with exponential backoff: a device may recover without a reboot."""
        devices = set[int]().union(*self._rejecting_devices.values())
        if not devices:
            self._retry_interval_s = MIN_RETRY_INTERVAL_S
        elif get_loop_time() < self._retry_at:
            return
        else:
            self._context.fabric_state.set_pending(np.array(list(devices)), PendingWork.WRITE_QOS)
            self._context.wakeup_event.set()
            self._retry_interval_s = compute_backoff(self._retry_interval_s, MIN_RETRY_INTERVAL_S, MAX_RETRY_INTERVAL_S)
        self._retry_at = get_loop_time() + self._retry_interval_s

    async def read_current(self, inputs: PassInputs) -> None:
        """Mark the tables of new and reset ports as unknown. They are overwritten, since a read costs as many SMPs."""
        self._observation = None
        context, fabric_state, fabric = self._context, self._context.fabric_state, self._context.fabric
        routed_sl2vl = inputs.routes.result.sl_to_vl if inputs.routes else None
        pending_ports = fabric_state.get_pending_ports(PendingWork.WRITE_QOS)
        settings = context.options.qos, get_settings_by_kind(context.options), routed_sl2vl
        if (
            not len(pending_ports)
            and settings == self._applied_settings
            and len(self.sl_to_vl.ids) == fabric.port_count
        ):
            return
        fabric_state.clear_pending(pending_ports, PendingWork.WRITE_QOS)
        for rejecting_devices in self._rejecting_devices.values():
            rejecting_devices.difference_update(
                pending_ports.tolist() if settings == self._applied_settings else list(rejecting_devices)
            )
        self._applied_settings = settings

        sl2vl_tables, arbitration = self.sl_to_vl.copy(), self.arbitration.copy()
        for tables in (sl2vl_tables, arbitration):
            tables.grow(fabric.port_count)
        reassigned = self._reassignments.take_ports(fabric)
        sl2vl_tables[reassigned] = arbitration[reassigned] = b""
        for devices in (self._unoptimized_switches, self._failed_ports, *self._rejecting_devices.values()):
            devices.difference_update(reassigned.tolist())
        ports = get_qos_ports(fabric)
        if not context.options.qos and routed_sl2vl is None:
            is_programmed = (sl2vl_tables.ids[ports] != 0) | (arbitration.ids[ports] != 0)
            ports = ports[is_programmed | np.isin(ports, list(self._failed_ports))]
        sl2vl_tables[pending_ports] = arbitration[pending_ports] = b""
        self._observation = ports, sl2vl_tables, arbitration

    def compute_changes(self, inputs: PassInputs) -> QosChanges | None:
        if self._observation is None:
            return None
        ports, sl2vl_tables, arbitration = self._observation
        sl2vl_tables, arbitration = sl2vl_tables.copy(), arbitration.copy()
        fabric, options = inputs.fabric, self._context.options
        routed_sl2vl = inputs.routes.result.sl_to_vl if inputs.routes else None
        routed_vl_count = inputs.routes.result.vl_count if inputs.routes else 1
        sl2vl_ids = compute_sl2vl_tables(fabric, options, routed_sl2vl, ports, sl2vl_tables)
        vlarb_ids = compute_vlarb_tables(fabric, options, routed_vl_count, ports, arbitration)
        return QosChanges(ports, sl2vl_tables, arbitration, sl2vl_ids, vlarb_ids, routed_sl2vl is not None)

    async def apply_changes(self, changes: QosChanges, phase: Phase) -> bool:
        await self._program_vlarb(changes)
        await self._program_sl2vl(changes)
        changes.sl_to_vl.remove_unused_values()
        changes.arbitration.remove_unused_values()
        self.sl_to_vl = changes.sl_to_vl
        self.arbitration = changes.arbitration
        self._update_alarms()
        return True

    async def describe_changes(self, changes: QosChanges) -> Report:
        """Compare each output port's SL2VL table for input port 0 only: all inputs would take millions of Gets."""
        sl2vl_batches = [
            (group, {0: changes.sl_to_vl.values[table_id][:SL2VL_SIZE]})
            for (table_id,), group in group_ports_by_row(changes.ports, changes.sl2vl_ids)
            if table_id
        ]
        vlarb_batches = self._compute_vlarb_batches(changes, changes.vlarb_ids != 0)
        lines = []
        for name, attribute, batches in (
            ("The SL-to-VL map", SmpAttribute.SL_TO_VL, sl2vl_batches),
            ("VL arbitration", SmpAttribute.VL_ARBITRATION, vlarb_batches),
        ):
            differing_ports = changes.ports[:0]
            for ports, modifiers, data in _expand_batches(self._context.fabric, batches):
                replies = await self._context.smp_client.get(ports, attribute, modifiers)
                differs = (replies.data[:, : data.shape[1]] != data).any(axis=1)
                differing_ports = np.union1d(differing_ports, ports[differs])
            if len(differing_ports):
                lines.append(f"{name} would change on {format_ports(self._context.fabric, differing_ports)}")
        return {"QoS": lines}

    def invalidate_ports(self, ports: Ints) -> None:
        self._context.fabric_state.set_pending(ports, PendingWork.WRITE_QOS)

    async def audit(self, scope: AuditScope) -> Ints:
        """Sample each switch port's SL2VL table for one input port."""
        ports = scope.linked_ports
        fabric, current = self._context.fabric, self.sl_to_vl
        ports = ports[ports < len(current.ids)]
        ports = ports[current.ids[ports] != 0]
        outputs = fabric.port_number[ports]
        inputs = outputs % NodeInfo.port_count.get_column(fabric.node_info[fabric.port_node[ports]]) + 1
        replies = await self._context.smp_client.get(ports, SmpAttribute.SL_TO_VL, inputs << 8 | outputs)
        tables = [np.frombuffer(current[port], np.uint8).reshape(-1, SL2VL_SIZE) for port in ports.tolist()]
        expected = np.array(
            [table[number % len(table)] for table, number in zip(tables, inputs, strict=True)], np.uint8
        )
        is_mismatched = replies.ok & (replies.data[:, :SL2VL_SIZE] != expected.reshape(-1, SL2VL_SIZE)).any(axis=1)
        mismatched_ports: Ints = ports[is_mismatched]
        return mismatched_ports

    def _compute_vlarb_batches(self, changes: QosChanges, is_selected: Mask) -> list[SetBatch]:
        ports, current = changes.ports[is_selected], changes.arbitration
        capacities = get_vlarb_capacities(self._context.fabric, ports)
        groups = group_ports_by_row(ports, current.ids[ports], changes.vlarb_ids[is_selected], *capacities)
        return [
            (group, _diff_vlarb_blocks(current.values[old], current.values[new], low_capacity, high_capacity))
            for (old, new, low_capacity, high_capacity), group in groups
        ]

    async def _program_vlarb(self, changes: QosChanges) -> None:
        ports, current, attribute = changes.ports, changes.arbitration, SmpAttribute.VL_ARBITRATION
        is_stale = (
            (changes.vlarb_ids != 0)
            & (changes.vlarb_ids != current.ids[ports])
            & ~self._is_on_devices(ports, self._rejecting_devices[attribute])
        )
        writes = self._compute_vlarb_batches(changes, is_stale)
        current.ids[ports[is_stale]] = changes.vlarb_ids[is_stale]
        await self._handle_failed_sets(attribute, *await self._send_sets(attribute, writes, current))

    async def _program_sl2vl(self, changes: QosChanges) -> None:
        context, fabric, attribute = self._context, self._context.fabric, SmpAttribute.SL_TO_VL
        current = changes.sl_to_vl
        desired = np.zeros(fabric.port_count, np.int64)
        desired[changes.ports] = changes.sl2vl_ids
        ports = changes.ports[fabric.present[changes.ports]]
        ports = ports[(desired[ports] != 0) & ~self._is_on_devices(ports, self._rejecting_devices[attribute])]
        if context.options.use_optimized_slvl:
            await self._write_whole_switches(ports, current, desired)
            await self._write_all_inputs(ports, current, desired)

        ports = ports[desired[ports] != current.ids[ports]]
        input_counts = (
            NodeInfo.port_count.get_column(fabric.node_info)[fabric.port_node[ports]] * fabric.is_switch_port(ports) + 1
        )
        groups = group_ports_by_row(ports, current.ids[ports], desired[ports], input_counts)
        writes = [
            (group, _diff_sl2vl_tables(current.values[old], current.values[new], input_count))
            for (old, new, input_count), group in groups
        ]
        current.ids[ports] = desired[ports]
        rejecting_devices = await self._handle_failed_sets(
            attribute, *await self._send_sets(attribute, writes, current)
        )
        if changes.is_sl2vl_required:
            context.quarantine.quarantine_ports(
                rejecting_devices, error_codes.SET_REJECTED, "rejects the SL2VL table that its routes need"
            )

    async def _write_whole_switches(self, ports: Ints, current: PerPort[bytes], desired: Ints) -> None:
        """Give each switch its most common SL2VL table in one Set, unless that would disturb an Active port."""
        fabric = self._context.fabric
        stale = self._filter_optimizable_ports(ports, current, desired)
        switch_table_pairs, counts = np.unique(fabric.end_port_of[stale] << 32 | desired[stale], return_counts=True)
        switch_table_pairs = switch_table_pairs[np.argsort(counts, kind="stable")][np.sort(counts) > 1]
        common_table_ids = np.zeros(fabric.port_count, np.int64)  # by switch; the most common is assigned last
        common_table_ids[switch_table_pairs >> 32] = switch_table_pairs & 0xFFFFFFFF
        in_use = ports[self._context.fabric_state.get_port_states(ports) == PortState.ACTIVE]
        common_table_ids[
            fabric.end_port_of[in_use[desired[in_use] != common_table_ids[fabric.end_port_of[in_use]]]]
        ] = 0

        switches = np.flatnonzero(common_table_ids)
        writes = [
            (group, {ALL_OUTPUTS | ALL_INPUTS: current.values[new]})
            for (new,), group in group_ports_by_row(switches, common_table_ids[switches])
        ]
        failed = np.concatenate(await self._send_sets(SmpAttribute.SL_TO_VL, writes, current, long_timeout=True))
        self._unoptimized_switches.update(failed.tolist())
        covered = ports[common_table_ids[fabric.end_port_of[ports]] != 0]
        common_table_ids[failed] = 0
        current.ids[covered] = common_table_ids[fabric.end_port_of[covered]]

    async def _write_all_inputs(self, ports: Ints, current: PerPort[bytes], desired: Ints) -> None:
        ports = self._filter_optimizable_ports(ports, current, desired)
        writes = [
            (group, {ALL_INPUTS: current.values[new]}) for (new,), group in group_ports_by_row(ports, desired[ports])
        ]
        current.ids[ports] = desired[ports]
        failed = np.concatenate(await self._send_sets(SmpAttribute.SL_TO_VL, writes, current, long_timeout=True))
        self._unoptimized_switches.update(self._context.fabric.end_port_of[failed].tolist())

    def _filter_optimizable_ports(self, ports: Ints, current: PerPort[bytes], desired: Ints) -> Ints:
        """Return the outdated `ports` that need the same SL2VL table for all inputs, and support one Set for it."""
        is_uniform = np.array([len(table) == SL2VL_SIZE for table in current.values])
        is_outdated: Mask = (
            (desired[ports] != current.ids[ports])
            & is_uniform[desired[ports]]
            & ~self._is_on_devices(ports, self._unoptimized_switches)
        )
        is_supported: Mask = get_switch_field(self._context.fabric, ports, SwitchInfo.optimized_sl_to_vl) & 1 == 1
        return ports[is_outdated & is_supported]

    async def _send_sets(
        self, attribute: SmpAttribute, writes: Iterable[SetBatch], current: PerPort[bytes], long_timeout: bool = False
    ) -> tuple[Ints, Ints]:
        """Return the ports that rejected a Set, and those that timed out. Their tables are unknown from then on."""
        context, fabric, options = self._context, self._context.fabric, self._context.options
        timeout_multiplier = -(-options.long_transaction_timeout // options.transaction_timeout) if long_timeout else 1
        rejected = timed_out = np.zeros(0, np.int64)
        for set_ports, modifiers, data in _expand_batches(fabric, writes):
            replies = await context.smp_client.set(set_ports, attribute, modifiers, data, timeout_multiplier)
            rejected = np.union1d(rejected, set_ports[replies.status > 0])
            timed_out = np.union1d(timed_out, set_ports[replies.status == NO_REPLY])
        current[rejected] = current[timed_out] = b""
        self._failed_ports.update(rejected.tolist(), timed_out.tolist())
        return rejected, timed_out

    async def _handle_failed_sets(self, attribute: SmpAttribute, rejected: Ints, timed_out: Ints) -> Ints:
        """Record and return the devices that run without the table."""
        ports = np.concatenate([rejected, timed_out])
        replies = Replies.create_unanswered(len(ports), 0)
        replies.status[: len(rejected)] = Status.INVALID_FIELD
        failures = await self._failure_policy.handle_replies(
            ports, replies, f"its {_TABLE_NAMES[attribute]}", Criticality.OPTIONAL
        )
        rejecting_devices = np.unique(self._context.fabric.end_port_of[failures.rejected_ports])
        self._rejecting_devices[attribute].update(rejecting_devices.tolist())
        return rejecting_devices

    def _is_on_devices(self, ports: Ints, devices: set[int]) -> Mask:
        return np.isin(self._context.fabric.end_port_of[ports], list(devices))

    def _update_alarms(self) -> None:
        fabric = self._context.fabric
        missing_tables: dict[int, list[str]] = {}
        for attribute, rejecting_devices in self._rejecting_devices.items():
            for port in sorted(rejecting_devices):
                missing_tables.setdefault(port, []).append(_TABLE_NAMES[attribute])
        alarms = {
            port: Alarm(f"{fabric.format_link(port)} rejects its {' or '.join(names)}", (port,))
            for port, names in missing_tables.items()
            if fabric.present[port]
        }
        self._context.event_log.set_active_alarms(error_codes.QOS_SET_FAILED, alarms)


def _expand_batches(fabric: Fabric, writes: Iterable[SetBatch]) -> Iterator[tuple[Ints, Ints, Rows]]:
    """Yield the port, AttributeModifier and data of each SMP, for at most PORT_BATCH_SIZE ports at a time."""
    for ports, sets in writes:
        for start in range(0, len(ports) if sets else 0, PORT_BATCH_SIZE):
            batch = ports[start : start + PORT_BATCH_SIZE]
            smp_ports = np.repeat(batch, len(sets))
            port_numbers = np.where(fabric.is_switch_port(smp_ports), fabric.port_number[smp_ports], 0)
            data = np.frombuffer(b"".join(sets.values()), np.uint8).reshape(len(sets), -1)
            yield smp_ports, np.tile(list(sets), len(batch)) | port_numbers, np.tile(data, (len(batch), 1))


def _diff_vlarb_blocks(old: bytes, new: bytes, low_capacity: int, high_capacity: int) -> dict[int, bytes]:
    """Return the VLArbitrationTable blocks to Set, keyed by AttributeModifier without the port number.

    `low_capacity` and `high_capacity` are PortInfo.VLArbitrationLowCap and HighCap, in entries.
    """
    entry_counts = low_capacity, low_capacity - ENTRIES_PER_BLOCK, high_capacity, high_capacity - ENTRIES_PER_BLOCK
    changed_blocks = {}
    for block_index, entry_count in enumerate(entry_counts):
        span = slice(block_index * DATA_SIZE, (block_index + 1) * DATA_SIZE)
        if entry_count > 0 and old[span] != new[span]:
            changed_blocks[(block_index + 1) << VLARB_BLOCK_SHIFT] = new[span]
    return changed_blocks


def _diff_sl2vl_tables(old: bytes, new: bytes, input_count: int) -> dict[int, bytes]:
    """Return the SL2VL tables that differ, keyed by the input port's AttributeModifier bits."""
    old, new = (table * input_count if len(table) == SL2VL_SIZE else table for table in (old, new))
    spans = {number << 8: slice(number * SL2VL_SIZE, (number + 1) * SL2VL_SIZE) for number in range(input_count)}
    return {modifier: new[span] for modifier, span in spans.items() if new[span] not in (old[span], b"")}
