"""Dump and restore the SA database, so that a restart needs no client reregistration."""

import time
from collections.abc import Callable, Iterator
from struct import Struct

from ibweave.fabric.model import NONE
from ibweave.sa.db import dump_format
from ibweave.sa.db.database import SaDatabase
from ibweave.sa.db.dump_format import DumpLine
from ibweave.sa.db.multicast_groups import FULL_MEMBER_STATES, GroupState, Member, get_sharing_key
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.records.inform_info import SECURITY_TRAPS, Subscription
from ibweave.sa.records.mcmember_record import build_group_record
from ibweave.sa.records.service_record import Service
from ibweave.wire.mad import GSI_Q_KEY
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.sa import GUID_BITS, InformInfo, MCMemberRecord, ServiceRecord
from ibweave.wire.smp import GUIDS_PER_BLOCK
from ibweave.wire.umad import Header

# Binary layout of each dump line type. The dump omits reserved fields.
_GROUP = Struct(">H49sB")
_MEMBER = Struct(">QQBB")
_SERVICE = Struct(">26s148sII")
_SUBSCRIPTION = Struct(">QQH20s14sHBBIIHB")
_ALIASES = Struct(f">QHB{GUIDS_PER_BLOCK}Q")
_FIELDS_CACHED_BY_MEMBERS = ("q_key", "mtu", "rate", "sl", "pkey")
_GROUP_PARAMETERS = [
    name for name in MCMemberRecord.fields if not name.endswith(("selector", "port_gid", "state", "join"))
]


def capture_lines(database: SaDatabase, now: float) -> Callable[[], Iterator[DumpLine]]:
    """Copy the records and return a repeatable generator of their dump lines. The caller must hold the SA lock."""
    subnet_index, aliases = database.subnet_index, database.aliases
    blocks = sorted(
        {(port, slot // GUIDS_PER_BLOCK) for port, slots in aliases.slots_by_port.items() for slot in slots}
    )
    guids = [(port, block, aliases.get_block_guids(subnet_index, port, block)) for port, block in blocks]
    records = (
        database.groups.get_group_states(),
        database.subscriptions.get_subscriptions(),
        database.services.get_services(),
    )
    return lambda: _generate_lines(subnet_index, guids, *records, now)


def _generate_lines(
    subnet_index: SubnetIndex,
    aliases: list[tuple[int, int, list[int]]],
    groups: list[GroupState],
    subscriptions: list[Subscription],
    services: list[Service],
    now: float,
) -> Iterator[DumpLine]:
    prefix = subnet_index.prefixes[0]
    lids = subnet_index.fabric.lid.data
    guids = subnet_index.fabric.port_guid.data
    for port, block, block_guids in aliases:
        yield DumpLine(dump_format.ALIASES, _ALIASES.pack(guids[port], lids[port], block, *block_guids))
    for group in groups:
        template = dump_format.CONFIGURED_GROUP if group.configured else dump_format.GROUP
        yield DumpLine(template, _GROUP.pack(group.record.mlid, group.record.data, 0))
        scope = group.record.scope << 4
        for guid, member in group.members.items():
            by_proxy = member.creator != member.port
            yield DumpLine(dump_format.MEMBER, _MEMBER.pack(prefix, guid, scope | member.state, by_proxy))
    for port, address, inform_info, _ in subscriptions:
        report_address = lids[port], address.path_bits, 0, address.qpn, GSI_Q_KEY, address.pkey_index, address.sl
        data = _SUBSCRIPTION.pack(prefix, guids[port], 0, inform_info.data, inform_info.data[22:], *report_address)
        yield DumpLine(dump_format.SUBSCRIPTION, data)
    for service in services:
        data = service.record.data
        remaining_lease_s = service.get_remaining_lease_s(now)
        yield DumpLine(dump_format.SERVICE, _SERVICE.pack(data, data[28:], int(time.time()), remaining_lease_s))


def restore_database(database: SaDatabase, lines: list[DumpLine]) -> bool:
    """Return whether every record was restored. The current topology and partitions take precedence over the dump."""
    restored = [_restore_aliases(database, data) for template, data in lines if template is dump_format.ALIASES]
    groups: list[tuple[bytes, list[bytes]]] = []
    for template, data in lines:
        if template in (dump_format.GROUP, dump_format.CONFIGURED_GROUP):
            groups.append((data, []))
        elif template is dump_format.MEMBER:
            groups[-1][1].append(data)
        elif template is dump_format.SERVICE:
            _restore_service(database, data)
        elif template is dump_format.SUBSCRIPTION:
            _restore_subscription(database, data)

    # Clients cache MLIDs, so the still empty configured groups release their MLIDs for the restored groups.
    configured = {mgid: group.record for mgid, group in database.groups.by_mgid.items() if group.configured}
    database.groups.set_configured_groups({})
    restored += [_restore_group(database, data, members, configured) for data, members in groups]
    database.configure_groups()
    return all(restored)


def _restore_aliases(database: SaDatabase, data: bytes) -> bool:
    port_guid, _, block, *guids = _ALIASES.unpack(data)
    port = database.subnet_index.end_ports.by_guid.get(port_guid)
    slots = [(slot, guid) for slot, guid in enumerate(guids, block * GUIDS_PER_BLOCK) if slot and guid]
    if port is None:
        return True
    is_assigned = [database.aliases.assign_guid(database.subnet_index, port, slot, guid) for slot, guid in slots]
    return all(is_assigned)


def _restore_group(
    database: SaDatabase, data: bytes, lines: list[bytes], configured: dict[int, MCMemberRecord]
) -> bool:
    subnet_index, groups = database.subnet_index, database.groups
    mlid, head, _ = _GROUP.unpack(data)
    parameters = {name: MCMemberRecord.fields[name].get(head) for name in _GROUP_PARAMETERS}
    record = build_group_record(**parameters | {"mlid": mlid})
    members = {}
    for _, guid, scope_state, by_proxy in map(_MEMBER.unpack, lines):
        port = subnet_index.find_port_by_guid(guid)
        join_state = scope_state & 0xF
        if port != NONE and subnet_index.is_partition_member(port, record.pkey) and join_state:
            members[guid] = Member(port, join_state, NONE if by_proxy else port)
    configured_record = configured.get(record.mgid)
    if configured_record is None and not any(member.state & FULL_MEMBER_STATES for member in members.values()):
        return True
    if configured_record and any(
        getattr(configured_record, name) != getattr(record, name) for name in _FIELDS_CACHED_BY_MEMBERS
    ):
        return not members
    record = configured_record or record
    is_valid = record.mtu in MTU_BYTES and record.rate in RATE_GBPS and record.mgid not in groups.by_mgid
    if (
        not is_valid
        or record.sl & ~subnet_index.free_sl_bits
        or not groups.mlids.reclaim_mlid(mlid, get_sharing_key(record))
    ):
        return False
    group = groups.create_group(record, mlid)
    group.configured = True  # until `configure_groups` runs: the first restored member may not be a full member
    for guid, member in members.items():
        groups.set_member(group, guid, member)
    return True


def _restore_service(database: SaDatabase, data: bytes) -> None:
    head, tail, _, remaining_lease_s = _SERVICE.unpack(data)
    record = ServiceRecord(head + bytes(2) + tail)
    port = database.subnet_index.find_port_by_guid(record.gid & GUID_BITS)
    database.services.add_service(record, port, port, remaining_lease_s)


def _restore_subscription(database: SaDatabase, data: bytes) -> None:
    _, guid, _, head, tail, _, path_bits, _, qpn, _, pkey_index, sl = _SUBSCRIPTION.unpack(data)
    if (port := database.subnet_index.find_port_by_guid(guid)) != NONE:
        inform_info = InformInfo(head + bytes(2) + tail)
        address = Header(qpn=qpn, sl=sl, path_bits=path_bits, pkey_index=pkey_index)
        # The dump has no trusted flag, but only a trusted client can have subscribed to a security trap.
        is_trusted = inform_info.trap in SECURITY_TRAPS
        database.subscriptions.add_subscription(Subscription(port, address, inform_info, is_trusted))
