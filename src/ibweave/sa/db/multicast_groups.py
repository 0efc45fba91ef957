"""Multicast groups and their members. `records.mcmember_record` validates and authorizes changes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sa.db.mlid_allocator import MlidAllocator, is_solicited_node
from ibweave.subnet.sa_interface import MlidMembers
from ibweave.wire.sa import JoinState, MCMemberRecord
from ibweave.wire.smp import Trap

RECEIVER_STATES = JoinState.FULL | JoinState.NON_MEMBER
# The JoinStates that create a group and prevent its deletion.
FULL_MEMBER_STATES = JoinState.FULL | JoinState.SEND_ONLY_FULL
# An MCMemberRecord without MGID and PortGID.
GROUP_PARAMETERS = slice(MCMemberRecord.q_key.span.start, MCMemberRecord.size)


class Member(NamedTuple):
    port: int
    state: int  # JoinState bits
    creator: int  # the requester; differs from `port` after a proxy join


@dataclass(eq=False, slots=True)
class MulticastGroup:
    mgid: int
    mlid: int
    pkey: int
    record: MCMemberRecord  # PortGID and JoinState are zero
    creator: int | None  # the port whose MLID quota this group counts against
    configured: bool = False
    members: dict[int, Member] = field(default_factory=dict)  # by GUID, which may be an alias
    full_member_count: int = 0


class GroupState(NamedTuple):
    """A copy, for readers that do not hold the lock."""

    record: MCMemberRecord
    configured: bool
    members: dict[int, Member]  # by GUID


def get_sharing_key(record: MCMemberRecord) -> Hashable:
    """Return the MLID sharing key. Groups may share an MLID if their keys are equal and not None."""
    mgid = record.mgid
    return (mgid >> 24, record.pkey, record.mtu, record.rate) if is_solicited_node(mgid) else None


def _update_refcount(counts: dict[int, int], key: int, delta: int) -> bool:
    """Add `delta` (1 or -1) to `counts[key]`, deleting it at zero. Return whether `key` was inserted or deleted."""
    counts[key] = count = counts.get(key, 0) + delta
    if not count:
        del counts[key]
    return count == (1 if delta > 0 else 0)


class MulticastGroupTable:
    def __init__(self, on_change: Callable[[], None], send_notice: Callable[[Trap, MulticastGroup], None]) -> None:
        self.by_mgid: dict[int, MulticastGroup] = {}
        self.mlids = MlidAllocator()
        self.membership_count_by_creator: Counter[int] = Counter()  # by port
        # Group counts by creator and MLID.
        self.mlids_by_creator: defaultdict[int | None, dict[int, int]] = defaultdict(dict)
        # (group, GUID) pairs by member port.
        self._memberships_by_port: defaultdict[int, set[tuple[MulticastGroup, int]]] = defaultdict(set)
        # Receiving and send-only membership counts, by MLID and port.
        self._receivers: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._senders: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._changed_mlids: set[int] = set()
        self._on_change = on_change
        self._send_notice = send_notice

    def create_group(self, record: MCMemberRecord, mlid: int, creator: int | None = None) -> MulticastGroup:
        """Create a group on `mlid`, already allocated from `mlids`. The caller must configure it or add a member."""
        record = MCMemberRecord(record.replace(mlid=mlid))
        group = self.by_mgid[record.mgid] = MulticastGroup(record.mgid, mlid, record.pkey, record, creator)
        _update_refcount(self.mlids_by_creator[creator], mlid, 1)
        self._on_change()
        self._send_notice(Trap.GROUP_CREATED, group)
        return group

    def set_member(self, group: MulticastGroup, guid: int, member: Member) -> None:
        previous = group.members.get(guid)
        if previous != member:
            if previous:
                self._update_member_counts(group, previous, -1)
            group.members[guid] = member
            self._memberships_by_port[member.port].add((group, guid))
            self._update_member_counts(group, member, 1)
            self.delete_if_unused(group)

    def remove_member(self, group: MulticastGroup, guid: int) -> None:
        if guid in group.members:
            self._drop_member(group, guid)
            self.delete_if_unused(group)

    def delete_if_unused(self, group: MulticastGroup) -> None:
        if not group.full_member_count and not group.configured:
            self.delete_group(group)

    def delete_group(self, group: MulticastGroup) -> None:
        for guid in list(group.members):
            self._drop_member(group, guid)
        del self.by_mgid[group.mgid]
        self.mlids.release_mlid(group.mlid)
        _update_refcount(self.mlids_by_creator[group.creator], group.mlid, -1)
        self._on_change()
        self._send_notice(Trap.GROUP_DELETED, group)

    def remove_ports(self, ports: Iterable[int], should_keep: Callable[[int, MulticastGroup, int], bool]) -> None:
        """Remove the memberships of `ports`, except those for which `should_keep(port, group, guid)` is true."""
        for port in self._memberships_by_port.keys() & ports:
            for group, guid in sorted(
                self._memberships_by_port[port], key=lambda membership: (membership[0].mgid, membership[1])
            ):
                if not should_keep(port, group, guid):
                    self.remove_member(group, guid)

    def clear_creators(self, ports: set[int]) -> None:
        """Keep the groups and proxy memberships that `ports` created, but stop counting them against those ports."""
        for group in self.by_mgid.values():
            if group.creator in ports:
                _update_refcount(self.mlids_by_creator[group.creator], group.mlid, -1)
                _update_refcount(self.mlids_by_creator[None], group.mlid, 1)
                group.creator = None
        if any(self.membership_count_by_creator[port] for port in ports):
            for group in list(self.by_mgid.values()):
                for guid, member in list(group.members.items()):
                    if member.creator in ports:
                        self.set_member(group, guid, member._replace(creator=NONE))

    def set_configured_groups(self, desired: Mapping[int, MCMemberRecord]) -> list[MCMemberRecord]:
        """Make `desired` the groups that persist without members. Return the records that could not be applied."""
        for group in [group for group in self.by_mgid.values() if group.configured and group.mgid not in desired]:
            group.configured = False
            self.delete_if_unused(group)
        return [record for record in desired.values() if not self._configure_group(record)]

    def get_group_states(self) -> list[GroupState]:
        return [GroupState(group.record, group.configured, group.members.copy()) for group in self.by_mgid.values()]

    def take_changes(self) -> dict[int, MlidMembers]:
        changed_mlids = self._changed_mlids
        self._changed_mlids = set()
        return {mlid: self._get_mlid_members(mlid) for mlid in sorted(changed_mlids)}

    def _configure_group(self, record: MCMemberRecord) -> bool:
        group = self.by_mgid.get(record.mgid)
        if group and (group.members or record.replace(mlid=group.mlid) == group.record.data):
            group.configured = True
            return record.replace(mlid=group.mlid) == group.record.data
        if group:
            self.delete_group(group)
        mlid = (group and self.mlids.reclaim_mlid(group.mlid)) or self.mlids.allocate_lowest_mlid()
        if mlid:
            self.create_group(record, mlid).configured = True
        return bool(mlid)

    def _drop_member(self, group: MulticastGroup, guid: int) -> None:
        member = group.members.pop(guid)
        self._memberships_by_port[member.port].remove((group, guid))
        self._update_member_counts(group, member, -1)

    def _update_member_counts(self, group: MulticastGroup, member: Member, delta: int) -> None:
        self.membership_count_by_creator[member.creator] += delta
        if member.state & FULL_MEMBER_STATES:
            group.full_member_count += delta
        ports = (self._receivers if member.state & RECEIVER_STATES else self._senders)[group.mlid]
        if _update_refcount(ports, member.port, delta):
            self._changed_mlids.add(group.mlid)
        self._on_change()

    def _get_mlid_members(self, mlid: int) -> MlidMembers:
        receivers = self._receivers[mlid]
        senders = [port for port in self._senders[mlid] if port not in receivers]
        receiver_ports = np.fromiter(receivers, np.int64, len(receivers))
        return MlidMembers(np.sort(receiver_ports), np.sort(np.array(senders, np.int64)))
