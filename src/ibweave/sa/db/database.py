"""The SA database: all client registrations, kept consistent with the topology and the configuration."""

from collections.abc import Callable

import numpy as np

from ibweave.config import partitions
from ibweave.events import Alarm, EventLog
from ibweave.fabric.model import NONE
from ibweave.fabric.reassignments import ReassignmentTracker
from ibweave.sa import error_codes
from ibweave.sa.db.mlid_allocator import MLID_COUNT
from ibweave.sa.db.multicast_groups import MulticastGroup, MulticastGroupTable
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.notice_reporter import NoticeEvent, build_sm_event
from ibweave.sa.records.guid_info_record import AliasGuidTable
from ibweave.sa.records.inform_info import SubscriptionTable
from ibweave.sa.records.mcmember_record import build_group_record
from ibweave.sa.records.service_record import ServiceTable
from ibweave.subnet.sa_interface import SaPendingChanges
from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_gid
from ibweave.wire.sa import MCMemberRecord
from ibweave.wire.smp import FULL_MEMBER, SwitchInfo, Trap


class SaDatabase:
    def __init__(
        self,
        snapshot: Snapshot,
        event_log: EventLog,
        clock: Callable[[], float],
        on_change: Callable[[], None],
        enqueue_event: Callable[[NoticeEvent], None],
    ) -> None:
        self.groups = MulticastGroupTable(on_change, self._send_group_notice)
        self.services = ServiceTable(clock, on_change)
        self.subscriptions = SubscriptionTable(on_change)
        self.aliases = AliasGuidTable(on_change, self._on_alias_removed)
        self.subnet_index = SubnetIndex(snapshot, self.aliases.port_by_guid, None)
        self._event_log = event_log
        self._enqueue_event = enqueue_event
        self._rejoin_ports: set[int] = set()
        self._reassignments = ReassignmentTracker()
        self._reassignments.take_ports(snapshot.fabric)
        # Cached, because packing is slow.
        self._configured_records: dict[tuple[partitions.StaticGroup, int, int], MCMemberRecord] = {}
        self._update_mlid_capacity()
        self.configure_groups()

    def apply_snapshot(self, snapshot: Snapshot) -> None:
        if self.subnet_index.is_valid_for(snapshot):
            self.subnet_index.snapshot = snapshot
            return
        previous = self.subnet_index
        self.subnet_index = SubnetIndex(snapshot, self.aliases.port_by_guid, self.subnet_index)
        if len(reassigned := self._reassignments.take_ports(snapshot.fabric)):
            self._remove_registrations(reassigned.tolist())
        if self.subnet_index.end_ports is not previous.end_ports:
            old_ports = previous.end_ports.ports
            new_ports = self.subnet_index.end_ports.ports
            is_removed = ~np.isin(old_ports, new_ports, kind="table") | np.isin(old_ports, reassigned)
            self._handle_removed_ports(previous, old_ports[is_removed])
            is_added = ~np.isin(new_ports, old_ports, kind="table") | np.isin(new_ports, reassigned)
            self._handle_added_ports(new_ports[is_added])
            self._update_mlid_capacity()
        if snapshot.pkeys is not previous.snapshot.pkeys:
            self.groups.remove_ports(
                _find_ports_with_changed_pkeys(previous, self.subnet_index),
                lambda port, group, _: self.subnet_index.is_partition_member(port, group.pkey),
            )
        if sl_bits_changed := self.subnet_index.free_sl_bits != previous.free_sl_bits:
            self._delete_groups_on_reserved_sls()
        if (
            sl_bits_changed
            or snapshot.config is not previous.snapshot.config
            or self.subnet_index.end_ports is not previous.end_ports
        ):
            self.configure_groups()

    def take_pending_changes(self) -> SaPendingChanges:
        rejoin_ports = tuple(filter(self.subnet_index.has_end_port, sorted(self._rejoin_ports)))
        self._rejoin_ports = set()
        return SaPendingChanges(self.groups.take_changes(), self.aliases.take_changes(self.subnet_index), rejoin_ports)

    def configure_groups(self) -> None:
        subnet_index = self.subnet_index
        cached = self._configured_records
        groups = subnet_index.snapshot.config.partitions.groups if self.groups.mlids.capacity else ()
        keys = [(group, subnet_index.options.subnet_timeout, subnet_index.free_sl_bits) for group in groups]
        self._configured_records = {key: cached.get(key) or _build_group_record(*key) for key in keys}
        desired = {group.mgid: record for (group, _, _), record in self._configured_records.items()}
        mismatched = self.groups.set_configured_groups(desired)
        alarms = {record.mgid: self._build_group_alarm(record) for record in mismatched}
        self._event_log.set_active_alarms(error_codes.GROUP_NOT_AS_CONFIGURED, alarms)

    def _build_group_alarm(self, record: MCMemberRecord) -> Alarm:
        exists = record.mgid in self.groups.by_mgid
        cause = "has members, so it keeps its previous parameters" if exists else "has no MLID: the MFT is full"
        return Alarm(f"Group {format_gid(record.mgid)} {cause}")

    def _delete_groups_on_reserved_sls(self) -> None:
        """Delete groups on an SL that routing now reserves. Members learn an SL only by joining, so must rejoin."""
        reserved_sl_bits = ~self.subnet_index.free_sl_bits
        for group in [group for group in self.groups.by_mgid.values() if group.record.sl & reserved_sl_bits]:
            self._rejoin_ports.update(member.port for member in group.members.values())
            if group.members:
                message = (
                    f"Deleted group {format_gid(group.mgid)}: the routing engine now reserves SL {group.record.sl}"
                )
                self._event_log.log_problem(error_codes.GROUP_SL_CONFLICT, message, group.mgid)
            self.groups.delete_group(group)

    def _update_mlid_capacity(self) -> None:
        """Limit MLIDs to the smallest MulticastFDBCap, ignoring switches with no MFT, which the trees exclude."""
        fabric = self.subnet_index.fabric
        switches = fabric.get_present_switches()
        mft_caps = SwitchInfo.multicast_cap.get_column(fabric.switch_info[switches])
        capacity = int(mft_caps[mft_caps > 0].min(initial=MLID_COUNT))
        undersized = switches[(mft_caps > 0) & (mft_caps < self.groups.mlids.span)]
        for port in fabric.first_port[undersized].tolist():
            message = (
                f"{fabric.format_port(port)}: MulticastFDBCap is below the {self.groups.mlids.span:,} MLIDs in use"
            )
            self._event_log.log_problem(error_codes.MFT_TOO_SMALL, message, port, (port,))
        self.groups.mlids.capacity = 0 if self.subnet_index.options.disable_multicast else capacity

    def _handle_removed_ports(self, before: SubnetIndex, ports: Ints) -> None:
        self.groups.remove_ports(ports.tolist(), lambda *_: False)
        self.aliases.remove_ports(ports)
        if self.subnet_index.options.drop_event_subscriptions:
            self.subscriptions.remove_ports(ports.tolist())
        self._send_port_notices(before, Trap.GID_OUT_OF_SERVICE, ports)

    def _remove_registrations(self, ports: list[int]) -> None:
        """`ports` were reassigned to other nodes, which must not inherit the previous nodes' registrations."""
        self.groups.clear_creators(set(ports))
        self.services.remove_ports(frozenset(ports))
        self.subscriptions.remove_ports(ports)

    def _handle_added_ports(self, ports: Ints) -> None:
        self.aliases.remove_conflicting_aliases(self.subnet_index, ports)
        self._send_port_notices(self.subnet_index, Trap.GID_IN_SERVICE, ports)

    def _send_port_notices(self, subnet_index: SubnetIndex, trap: Trap, ports: Ints) -> None:
        if self.subscriptions.has_subscribers(trap):
            for port in ports.tolist():
                gid = subnet_index.get_gid(port)
                pkeys = subnet_index.snapshot.pkeys[port]
                self._enqueue_event(build_sm_event(self.subnet_index, trap, gid, pkeys))

    def _send_group_notice(self, trap: Trap, group: MulticastGroup) -> None:
        if self.subscriptions.has_subscribers(trap):
            self._enqueue_event(build_sm_event(self.subnet_index, trap, group.mgid, pkeys=(group.pkey | FULL_MEMBER,)))

    def _on_alias_removed(self, port: int, alias: int) -> None:
        self.groups.remove_ports([port], lambda _port, _group, guid: guid != alias)


def _build_group_record(group: partitions.StaticGroup, lifetime: int, free_sl_bits: int) -> MCMemberRecord:
    return build_group_record(
        mgid=group.mgid,
        q_key=group.qkey,
        mtu=group.mtu,
        traffic_class=group.tclass,
        pkey=group.pkey,
        rate=group.rate,
        lifetime=lifetime,
        sl=group.sl & free_sl_bits,
        flow_label=group.flow_label,
        hop_limit=group.hop_limit,
        scope=group.scope,
    )


def _find_ports_with_changed_pkeys(before: SubnetIndex, after: SubnetIndex) -> list[int]:
    """Return the end ports whose PKey table differs between `before` and `after`."""
    old_pkeys, new_pkeys = before.snapshot.pkeys, after.snapshot.pkeys
    ports = before.end_ports.ports
    new_ids = {table: table_id for table_id, table in enumerate(new_pkeys.values)}
    translated = np.array([new_ids.get(table, NONE) for table in old_pkeys.values])[old_pkeys.ids[ports]]
    changed: list[int] = ports[translated != new_pkeys.ids[ports]].tolist()
    return changed
