"""MCMemberRecord: create, join, leave and list multicast groups (IBA 15.2.5.17)."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice

from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.component_mask import EXACT_SELECTORS, SelectorConstraint, match_component_mask, stack_records
from ibweave.sa.db.multicast_groups import (
    FULL_MEMBER_STATES,
    GROUP_PARAMETERS,
    Member,
    MulticastGroup,
    MulticastGroupTable,
    get_sharing_key,
)
from ibweave.sa.index.link_capabilities import get_mtu_codes, get_rate_codes
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.request import RecordChunks, SaError, SaRequest
from ibweave.util.formatting import format_gid
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.sa import GUID_BITS, MCMemberRecord, SaStatus, Selector, build_component_mask, get_component_names
from ibweave.wire.smp import FULL_MEMBER

MAX_MEMBERSHIPS_PER_PORT = 4096
RECORDS_PER_CHUNK = 512

_R = MCMemberRecord
_JOIN_COMPONENTS = build_component_mask(_R, _R.mgid, _R.port_gid, _R.join_state)
_CREATE_COMPONENTS = build_component_mask(_R, _R.q_key, _R.traffic_class, _R.pkey, _R.flow_label, _R.sl)
_MTU_AND_RATE_COMPONENTS = build_component_mask(_R, _R.mtu_selector, _R.mtu, _R.rate_selector, _R.rate)
_MEMBER_COMPONENTS = build_component_mask(_R, _R.mlid, _R.scope, _R.join_state, _R.proxy_join)
_EXACT_PARAMETERS = {
    "q_key": "Q_Key",
    "sl": "SL",
    "traffic_class": "TClass",
    "flow_label": "FlowLabel",
    "hop_limit": "HopLimit",
}
_ZERO_GIDS = bytes(GROUP_PARAMETERS.start)
_STATE_BYTE = _R.join_state.span.start
_PROXY_JOIN_BIT = 0x80
_LINK_LOCAL = 2
_IPV4, _IPV6, _SA_ASSIGNED = 0x401B, 0x601B, 0xA01B  # MGID signatures, in bytes 2 and 3


def handle_join(subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest) -> bytes:
    mgid, guid, join_state = _parse_membership(subnet_index, request)
    port = subnet_index.find_port_by_guid(guid)
    requester = request.requester
    if port == NONE or not join_state or (port != requester and not subnet_index.shares_pkey_with(requester, port)):
        raise SaError(SaStatus.INVALID_REQUEST)
    group = groups.by_mgid.get(mgid)
    previous = group.members.get(guid) if group else None
    if group and previous:
        _check_ownership(subnet_index, group, previous, requester)
    elif groups.membership_count_by_creator[requester] >= MAX_MEMBERSHIPS_PER_PORT:
        cause = f"reached the limit of {MAX_MEMBERSHIPS_PER_PORT:,} multicast memberships per port"
        raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)

    if group:
        parameters = group.record.data[GROUP_PARAMETERS]
        if cause := _find_join_violation(subnet_index, request, port, parameters, group.pkey):
            raise _build_join_error(subnet_index, request, port, cause)
    else:
        group = _create_group(subnet_index, groups, request, port)
    if previous:
        join_state |= previous.state
    groups.set_member(group, guid, Member(port, join_state, requester))
    return _build_member_record(group, request.record[_R.port_gid.span], join_state, requester != port)


def handle_leave(subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest) -> bytes:
    mgid, guid, join_state = _parse_membership(subnet_index, request)
    group = groups.by_mgid.get(mgid)
    member = group.members.get(guid) if group else None
    if not group or not member or not join_state or join_state & ~member.state:
        cause = f"sent a leave for {format_gid(mgid)} without holding that JoinState"
        raise SaError(SaStatus.INVALID_REQUEST, error_codes.NON_MEMBER_LEAVE, cause)
    _check_ownership(subnet_index, group, member, request.requester)
    if remaining_state := member.state & ~join_state:
        groups.set_member(group, guid, member._replace(state=remaining_state))
    else:
        groups.remove_member(group, guid)
    # The leave may have deleted the group, and mlx4 serves later joins from this response.
    if guid not in group.members:
        remaining_state = 0
    return _build_member_record(group, request.record[_R.port_gid.span], remaining_state, member.creator != member.port)


def search_records(subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest) -> RecordChunks:
    """Yield one record per group or, for a request with the SA_Key, one per member visible to the requester."""
    records = _generate_visible_records(subnet_index, groups, request)
    while batch := list(islice(records, RECORDS_PER_CHUNK)):
        rows = stack_records(_R, filter(None, batch))
        yield rows[match_component_mask(rows, _R, request.record, request.mask & _MEMBER_COMPONENTS)].tobytes()


def _generate_visible_records(
    subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest
) -> Iterator[bytes | None]:
    """Yield None for each skipped record, so that a search with no matches can still be preempted."""
    requested = _R(request.record)
    components = get_component_names(_R, request.mask)
    candidates = [groups.by_mgid.get(requested.mgid)] if "mgid" in components else list(groups.by_mgid.values())
    for group in filter(None, candidates):
        data = group.record.data
        if not subnet_index.is_partition_member(request.requester, group.pkey) or _get_parameter_mismatch(
            request.mask, requested.data[GROUP_PARAMETERS], data[GROUP_PARAMETERS]
        ):
            yield None
        elif "port_gid" in components:
            yield _build_visible_record(subnet_index, request, group, requested.port_gid & GUID_BITS)
        elif request.sa_key:
            yield from (_build_visible_record(subnet_index, request, group, guid) for guid in list(group.members))
        else:
            yield data


def _build_visible_record(
    subnet_index: SubnetIndex, request: SaRequest, group: MulticastGroup, guid: int
) -> bytes | None:
    member = group.members.get(guid)
    # A multi-chunk response keeps its initial SubnetIndex, which may predate the member's port.
    if (
        member is None
        or member.port >= subnet_index.fabric.port_count
        or not subnet_index.shares_pkey_with(request.requester, member.port)
    ):
        return None
    gid = (subnet_index.prefixes[0] << 64 | guid).to_bytes(16)
    if not request.sa_key:
        return group.record.data
    return _build_member_record(group, gid, member.state, member.creator != member.port)


def _build_member_record(group: MulticastGroup, port_gid: bytes, join_state: int, by_proxy: bool) -> bytes:
    record = bytearray(group.record.data)
    record[_R.port_gid.span] = port_gid
    record[_STATE_BYTE] |= join_state
    record[_STATE_BYTE + 1] = _PROXY_JOIN_BIT if by_proxy else 0
    return bytes(record)


def _parse_membership(subnet_index: SubnetIndex, request: SaRequest) -> tuple[int, int, int]:
    """Return the request's MGID, member GUID and JoinState."""
    if request.mask & _JOIN_COMPONENTS != _JOIN_COMPONENTS:
        raise SaError(SaStatus.INSUFFICIENT_COMPONENTS)
    record = request.record
    port_gid = _R.port_gid.get(record)
    if port_gid >> 64 not in subnet_index.prefixes:
        raise SaError(SaStatus.INVALID_GID)
    return _R.mgid.get(record), port_gid & GUID_BITS, _R.join_state.get(record)


def _check_ownership(subnet_index: SubnetIndex, group: MulticastGroup, member: Member, requester: int) -> None:
    """Only the member may change its own join; any port in the partition may change a proxy join (o15-0.2.1)."""
    if requester != member.port and (
        member.creator == member.port or not subnet_index.is_partition_member(requester, group.pkey)
    ):
        cause = (
            f"attempted to modify the membership of {subnet_index.fabric.format_port(member.port)} "
            f"in {format_gid(group.mgid)}"
        )
        raise SaError(SaStatus.INVALID_REQUEST, error_codes.NOT_PERMITTED, cause)


def _build_join_error(
    subnet_index: SubnetIndex, request: SaRequest, port: int, cause: str, status: int = SaStatus.INVALID_REQUEST
) -> SaError:
    behalf = f" on behalf of {subnet_index.fabric.format_port(port)}" if port != request.requester else ""
    mgid = _R.mgid.get(request.record)
    code = error_codes.BROADCAST_JOIN_REJECTED if mgid == _get_broadcast_mgid(mgid) else error_codes.JOIN_REJECTED
    operation = f"join {format_gid(mgid)}" if mgid else "create a group"
    return SaError(status, code, f"cannot {operation}{behalf}: {cause}")


def _find_join_violation(subnet_index: SubnetIndex, request: SaRequest, port: int, parameters: bytes, pkey: int) -> str:
    """Return why `port` cannot join a group with `parameters` and `pkey`, or "" if it can."""
    if not subnet_index.is_partition_member(port, pkey) or (
        port != request.requester and not subnet_index.is_partition_member(request.requester, pkey)
    ):
        return f"not a member of partition {pkey & ~FULL_MEMBER:#06x}"
    mask = request.mask if subnet_index.options.mcgroup_join_validation else request.mask & _MTU_AND_RATE_COMPONENTS
    link_error = _get_link_error(subnet_index.links.egress_capacities[port], parameters)
    return link_error or _get_parameter_mismatch(mask, request.record[GROUP_PARAMETERS], parameters)


@lru_cache(maxsize=4096)
def _get_link_error(capacity: int, parameters: bytes) -> str:
    group = _R(_ZERO_GIDS + parameters)
    mtus = get_mtu_codes(capacity)
    rates = get_rate_codes(capacity)
    if not rates:
        return "link is down"
    if group.rate not in rates:
        return f"link is {RATE_GBPS[rates[-1]]:g} Gb/s, group needs {RATE_GBPS[group.rate]:g} Gb/s"
    if group.mtu not in mtus:
        return f"link MTU is {MTU_BYTES[mtus[-1]]}, group needs {MTU_BYTES[group.mtu]}"
    return ""


@lru_cache(maxsize=4096)
def _get_parameter_mismatch(mask: int, requested_parameters: bytes, parameters: bytes) -> str:
    """Describe the first requested component that conflicts with the group's `parameters`, or return ""."""
    requested = _R(_ZERO_GIDS + requested_parameters)
    group = _R(_ZERO_GIDS + parameters)
    components = get_component_names(_R, mask)
    if "pkey" in components and (requested.pkey ^ group.pkey) & ~FULL_MEMBER:
        return f"requested P_Key {requested.pkey:#06x}, group has {group.pkey:#06x}"
    for name, label in _EXACT_PARAMETERS.items():
        requested_value = getattr(requested, name)
        value = getattr(group, name)
        if name in components and requested_value != value:
            return f"requested {label} {requested_value:#x}, group has {value:#x}"
    if not (mtu := SelectorConstraint.from_record(requested, mask, "mtu")).accepts_code(group.mtu):
        return f"requested MTU {mtu}, group has {MTU_BYTES[group.mtu]}"
    if not (rate := SelectorConstraint.from_record(requested, mask, "rate")).accepts_code(group.rate):
        return f"requested rate {rate} Gb/s, group has {RATE_GBPS[group.rate]:g} Gb/s"
    return ""


def _create_group(
    subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest, port: int
) -> MulticastGroup:
    requested = _R(request.record)
    if subnet_index.options.disable_multicast or not requested.join_state & FULL_MEMBER_STATES:
        raise SaError(SaStatus.INVALID_REQUEST)  # not logged: senders routinely probe for groups
    if request.mask & _CREATE_COMPONENTS != _CREATE_COMPONENTS:
        if requested.mgid != _get_broadcast_mgid(requested.mgid):  # older kernels probe for groups with such requests
            raise SaError(SaStatus.INSUFFICIENT_COMPONENTS)
        cause = "the group does not exist, because its partition lacks the `ipoib` flag"
        raise _build_join_error(subnet_index, request, port, cause, SaStatus.INSUFFICIENT_COMPONENTS)
    mgid = requested.mgid or _generate_mgid(
        subnet_index, groups, requested.scope if "scope" in get_component_names(_R, request.mask) else _LINK_LOCAL
    )
    if requested.mgid and (cause := _get_mgid_error(subnet_index, groups, request, mgid)):
        raise _build_join_error(subnet_index, request, port, cause)
    if requested.sl & ~subnet_index.free_sl_bits:
        cause = f"requested SL {requested.sl} is reserved by the routing engine for deadlock avoidance"
        raise _build_join_error(subnet_index, request, port, cause)
    capacity = subnet_index.links.egress_capacities[port]
    # IPoIB requests the broadcast group's exact rate code, even one that its port does not advertise.
    if SelectorConstraint.from_record(requested, request.mask, "rate").selector != Selector.EXACTLY:
        capacity &= int(subnet_index.links.rate_code_masks[port])
    parameters = _choose_group_parameters(
        request.mask, request.record[GROUP_PARAMETERS], mgid >> 112 & 0xF, capacity, subnet_index.options.subnet_timeout
    )
    if not parameters:
        raise _build_join_error(subnet_index, request, port, "link does not support the requested MTU and rate")
    if cause := _find_join_violation(subnet_index, request, port, parameters, requested.pkey):
        raise _build_join_error(subnet_index, request, port, cause)

    record = _R(mgid.to_bytes(16).ljust(GROUP_PARAMETERS.start, b"\0") + parameters)
    if len(groups.mlids_by_creator[request.requester]) >= max(1, groups.mlids.capacity // 2):
        cause = "reached the limit of MLIDs per port (half of the MFT capacity)"
        raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
    mlid = groups.mlids.allocate_mlid(get_sharing_key(record), mgid)
    if not mlid:
        cause = f"all {groups.mlids.capacity:,} MLIDs (the smallest MulticastFDBCap) are in use"
        raise _build_join_error(subnet_index, request, port, cause, SaStatus.NO_RESOURCES)
    return groups.create_group(record, mlid, request.requester)


@lru_cache(maxsize=4096)
def _choose_group_parameters(
    mask: int, requested_parameters: bytes, scope: int, capacity: int, default_lifetime: int
) -> bytes | None:
    """Choose the best parameters that satisfy the request and the first member's link `capacity` (o15-0.1.8)."""
    requested = _R(_ZERO_GIDS + requested_parameters)
    mtu = SelectorConstraint.from_record(requested, mask, "mtu").select_best_code(get_mtu_codes(capacity))
    rate = SelectorConstraint.from_record(requested, mask, "rate").select_best_code(get_rate_codes(capacity))
    lifetime = SelectorConstraint.from_record(requested, mask, "lifetime")
    nearest_lifetime = min(
        filter(lifetime.accepts_code, range(64)), key=lambda code: abs(code - default_lifetime), default=None
    )
    if mtu is None or rate is None or nearest_lifetime is None:
        return None
    copied_fields = {
        name: getattr(requested, name) for name in _EXACT_PARAMETERS.keys() & get_component_names(_R, mask)
    }
    return build_group_record(
        **copied_fields, pkey=requested.pkey, mtu=mtu, rate=rate, lifetime=nearest_lifetime, scope=scope
    ).data[GROUP_PARAMETERS]


def build_group_record(**values: int) -> MCMemberRecord:
    return _R(_R.pack(**EXACT_SELECTORS, **values))


def _get_broadcast_mgid(mgid: int) -> int | None:
    """Return the broadcast MGID of the IPoIB link that `mgid` belongs to, or None if it is not IPoIB (RFC 4391)."""
    if mgid >> 96 & 0xFFFF not in (_IPV4, _IPV6):
        return None
    return (0xFF10 | mgid >> 112 & 0xF) << 112 | _IPV4 << 96 | mgid & 0xFFFF << 80 | 0xFFFFFFFF


def _get_mgid_error(subnet_index: SubnetIndex, groups: MulticastGroupTable, request: SaRequest, mgid: int) -> str:
    first_byte = mgid >> 120
    flags = mgid >> 116 & 0xF
    scope = mgid >> 112 & 0xF
    signature = mgid >> 96 & 0xFFFF
    if first_byte != 0xFF:
        return "MGID is not a multicast GID"
    if (broadcast := _get_broadcast_mgid(mgid)) is None:
        is_reserved = flags > 1 or (signature, scope) == (_SA_ASSIGNED, _LINK_LOCAL)
        return "MGID has reserved flags or the signature of SA-assigned MGIDs" if is_reserved else ""
    # Otherwise a port could create another partition's group before that partition's members do.
    if (mgid >> 80 ^ _R.pkey.get(request.record)) & 0xFFFF & ~FULL_MEMBER:
        return "the P_Key in the MGID differs from the requested P_Key"
    if mgid == broadcast or not subnet_index.options.ipoib_mcgroup_creation_validation:
        return ""
    if (broadcast_group := groups.by_mgid.get(broadcast)) is None:
        return f"broadcast group {format_gid(broadcast)} does not exist"
    return _get_parameter_mismatch(
        request.mask, request.record[GROUP_PARAMETERS], broadcast_group.record.data[GROUP_PARAMETERS]
    )


def _generate_mgid(subnet_index: SubnetIndex, groups: MulticastGroupTable, scope: int) -> int:
    """Return an unused MGID: transient flag, `scope`, signature, subnet prefix and a serial number (o15-0.1.5)."""
    first_mgid = (0xFF10 | scope) << 112 | _SA_ASSIGNED << 96 | subnet_index.prefixes[0] << 32
    return next(mgid for mgid in count(first_mgid + len(groups.by_mgid)) if mgid not in groups.by_mgid)
