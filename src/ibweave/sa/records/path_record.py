"""PathRecord and MultiPathRecord: resolve the endpoints of a request and build the paths between them.

PathRecord Gets dominate the SA's load and come in few forms. Ports that `compute_path_parameters` treats identically
share a *port class*, and its result is cached by query, port classes and route capacity. A typical Get then costs a
few lookups.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from struct import Struct

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.component_mask import SelectorConstraint, match_component_mask, stack_records
from ibweave.sa.db.multicast_groups import MulticastGroupTable
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.records.path_parameters import PATH_PARAMETERS, Route, compute_path_parameters
from ibweave.sa.request import MAX_REPLY_BYTES, RecordChunks, SaError, SaRequest
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.sa import (
    CLASS_VERSION,
    GUID_BITS,
    MultiPathRecord,
    PathRecord,
    SaAttribute,
    SaStatus,
    build_component_mask,
    get_component_names,
)

MAX_CACHE_ENTRIES = 1 << 14
LID_PAIRS_PER_CHUNK = 256
MAX_LID_PAIRS = MAX_REPLY_BYTES // PathRecord.size
MAX_MULTIPATHS = 127
OVERLAPPING_PREFERENCE = 2  # Preference of a path that shares a LID with a preferred one

_P = PathRecord
_SGID, _DGID, _SLID, _DLID = (build_component_mask(_P, field) for field in (_P.sgid, _P.dgid, _P.slid, _P.dlid))
_SERVICE = build_component_mask(_P, _P.service_high, _P.service_low)
_GROUP_COMPONENTS = build_component_mask(_P, _P.dlid, _P.pkey, _P.sl, _P.flow_label, _P.hop_limit, _P.traffic_class)
_PREFERENCE_OFFSET = _P.preference.span.start - PATH_PARAMETERS.start

# A complete packet: the umad header, the SA header and a PathRecord.
_GET = Struct(">4s16x44s4s4x8sH18xQ4xQQQQQQHH20s136x")
_REPLY = Struct(">4s16x44s4s4x8sH26xH2xQQQQQQHH20s136x")
_RECORD = Struct(">QQQQQHH20s")
_GET_HEADER = bytes([1, MadClass.ADMINISTRATION, CLASS_VERSION, Method.GET])
_RESPONSE_HEADER = bytes([1, MadClass.ADMINISTRATION, CLASS_VERSION, Method.GET_RESPONSE])
_PATH_ATTRIBUTE = int(SaAttribute.PATH)
_RECORD_WORDS = _P.size // 8

Endpoint = tuple[int, int, int, int]  # port, port or alias GUID, first LID, LID count


class PathResolver:
    def __init__(self, subnet_index: SubnetIndex) -> None:
        fabric = subnet_index.fabric
        self._subnet_index = subnet_index
        self._get_route_capacity = subnet_index.links.get_route_capacity
        self._by_lid = subnet_index.end_ports.by_lid
        self._by_guid = subnet_index.end_ports.by_guid
        self._lids = fabric.lid.data
        self._guids = fabric.port_guid.data
        self._accepted_sa_keys = (0, subnet_index.options.sa_key)
        self._parameter_cache: dict[tuple[object, ...], bytes | None] = {}
        end_ports = subnet_index.end_ports.ports
        port_classes = np.zeros(fabric.port_count, np.int64)
        for port_attribute in (
            subnet_index.snapshot.pkeys.ids,
            subnet_index.links.rate_code_masks,
            *([subnet_index.qos.port_classes] if subnet_index.qos else []),
        ):
            port_classes[end_ports] = (
                port_classes[end_ports] << 16 | np.unique(port_attribute[end_ports], return_inverse=True)[1]
            )
        self._port_classes = port_classes.data

    def build_fast_reply(self, packet: bytes, requester: int) -> bytes | None:
        """Return the response to a successful Get that identifies each endpoint by either GID or LID.

        Return None for any other packet, which `search_records` then handles.
        """
        if len(packet) != _GET.size:
            return None
        (
            agent, address, header, tid, attribute, sa_key, mask,
            service_id, dprefix, dguid, sprefix, sguid, dlid, slid, query_bytes,
        ) = _GET.unpack(packet)  # fmt: skip
        if attribute != _PATH_ATTRIBUTE or header != _GET_HEADER or sa_key not in self._accepted_sa_keys:
            return None
        source, sguid, slid = self._resolve_port(mask & _SGID, mask & _SLID, sprefix, sguid, slid)
        destination, dguid, dlid = self._resolve_port(mask & _DGID, mask & _DLID, dprefix, dguid, dlid)
        if source == NONE or destination == NONE:
            return None
        if not mask & _SERVICE:
            service_id = 0
        parameters = self._get_parameters(requester, mask, service_id, query_bytes, source, slid, destination, dlid)
        prefix = self._subnet_index.prefixes[0]
        return parameters and _REPLY.pack(
            agent, address, _RESPONSE_HEADER, tid, _PATH_ATTRIBUTE, _RECORD_WORDS, mask,
            service_id, prefix, dguid, prefix, sguid, dlid, slid, parameters,
        )  # fmt: skip

    def search_records(self, groups: MulticastGroupTable, request: SaRequest) -> RecordChunks:
        requested = _P(request.record)
        mask = request.mask
        components = get_component_names(_P, request.mask)
        _validate_query(requested, mask)
        if mask & _DGID and requested.dgid >> 120 == 0xFF:
            yield self._build_multicast_path(groups, request)
            return
        sources = self._resolve_endpoints(
            request.requester, requested.sgid if mask & _SGID else None, requested.slid if mask & _SLID else None
        )
        destinations = self._resolve_endpoints(
            request.requester, requested.dgid if mask & _DGID else None, requested.dlid if mask & _DLID else None
        )
        if len(sources) * len(destinations) > MAX_LID_PAIRS:
            cause = (
                f"requested paths for {len(sources) * len(destinations):,} port pairs; the limit is {MAX_LID_PAIRS:,}"
            )
            raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
        if request.is_table_query:
            max_per_pair = requested.path_count if "path_count" in components else 1 << 14
        else:
            max_per_pair = 1
        candidates = self._generate_records(
            request.requester, mask, requested, product(sources, destinations), max_per_pair
        )
        yield from _generate_chunks(candidates, None if request.is_table_query else 1)

    def search_multipath(self, request: SaRequest) -> RecordChunks:
        """Yield paths between two GID lists. Paths with disjoint ports come first, then those with disjoint LIDs."""
        multipath = MultiPathRecord(request.record)
        components = get_component_names(MultiPathRecord, request.mask)
        if not {"source_count", "destination_count"} <= components:
            raise SaError(SaStatus.INSUFFICIENT_COMPONENTS)
        shared_fields = {name: getattr(multipath, name) for name in components & _P.fields.keys()}
        requested = _P(_P.pack(**shared_fields))
        mask = build_component_mask(_P, *map(_P.fields.__getitem__, shared_fields))
        _validate_query(requested, mask)
        gid_offsets = range(
            multipath.size, multipath.size + 16 * (multipath.source_count + multipath.destination_count), 16
        )
        if not multipath.source_count or not multipath.destination_count or gid_offsets[-1] + 16 > len(request.record):
            raise SaError(SaStatus.INVALID_REQUEST)
        endpoints = [
            self._resolve_endpoints(request.requester, int.from_bytes(request.record[offset : offset + 16]), None)
            for offset in gid_offsets
        ]
        if not all(endpoints):
            raise SaError(SaStatus.INVALID_GID)
        source_count = multipath.source_count
        pairs = (
            (endpoints[i][0], endpoints[source_count + j][0])
            for i, j in _generate_index_pairs(source_count, multipath.destination_count)
        )
        path_count = multipath.path_count if "path_count" in components else MAX_MULTIPATHS
        max_per_pair = -(-path_count // (multipath.source_count * multipath.destination_count))
        yield from _generate_chunks(
            self._generate_records(request.requester, mask, requested, pairs, max_per_pair), path_count
        )

    def _resolve_port(self, by_gid: int, by_lid: int, prefix: int, guid: int, lid: int) -> tuple[int, int, int]:
        """Return the port, GUID and LID. The port is NONE unless exactly one of `by_gid` and `by_lid` is set."""
        if by_gid and not by_lid and prefix in self._subnet_index.prefixes:
            port = self._by_guid.get(guid) or self._subnet_index.find_port_by_guid(guid)
            return port, guid, self._lids[port]
        port = self._by_lid[lid] if by_lid and not by_gid else NONE
        return port, self._guids[port], lid

    def _get_parameters(
        self,
        requester: int,
        mask: int,
        service_id: int,
        query_bytes: bytes,
        source: int,
        slid: int,
        destination: int,
        dlid: int,
    ) -> bytes | None:
        forward = self._get_route_capacity(source, destination, dlid)
        reverse = self._get_route_capacity(destination, source, slid)
        port_classes = self._port_classes
        routing_sl = self._subnet_index.get_routing_sl(source, destination)
        cache_key = (
            mask, self._subnet_index.qos and service_id, query_bytes,
            port_classes[requester], port_classes[source], port_classes[destination],
            requester == source, requester == destination, source == destination, forward, reverse, routing_sl,
        )  # fmt: skip
        try:
            return self._parameter_cache[cache_key]
        except KeyError:
            requested = _P(_RECORD.pack(service_id, 0, 0, 0, 0, 0, 0, query_bytes))
        if len(self._parameter_cache) >= MAX_CACHE_ENTRIES:
            self._parameter_cache.clear()
        try:
            _validate_query(requested, mask)
        except SaError:
            return None
        route = Route(source, destination, forward, reverse, routing_sl)
        parameters = self._parameter_cache[cache_key] = compute_path_parameters(
            self._subnet_index, requester, mask, requested, route
        )
        return parameters

    def _resolve_endpoints(self, requester: int, gid: int | None, lid: int | None) -> list[Endpoint]:
        subnet_index = self._subnet_index
        fabric = self._subnet_index.fabric
        matches = {subnet_index.find_port_by_gid(gid)} if gid is not None else set()
        matches |= {self._by_lid[lid]} if lid is not None else set()
        if NONE in matches or not all(subnet_index.shares_pkey_with(requester, port) for port in matches):
            return []
        if len(matches) > 1:
            raise SaError(SaStatus.INVALID_REQUEST)
        if matches:
            port = matches.pop()
            guid = self._guids[port] if gid is None else gid & GUID_BITS
            return [(port, guid, lid or self._lids[port], 1 if lid else 1 << int(fabric.lmc[port]))]
        aliases = {
            guid: port for guid, port in subnet_index.aliases.items() if subnet_index.shares_pkey_with(requester, port)
        }
        ports = subnet_index.filter_by_shared_pkey(requester, subnet_index.end_ports.ports)
        guids = [*fabric.port_guid[ports].tolist(), *aliases]
        ports = np.append(ports, np.array([*aliases.values()], np.int64))
        return list(
            zip(ports.tolist(), guids, fabric.lid[ports].tolist(), (1 << fabric.lmc[ports]).tolist(), strict=True)
        )

    def _generate_records(
        self,
        requester: int,
        mask: int,
        requested: PathRecord,
        pairs: Iterable[tuple[Endpoint, Endpoint]],
        max_per_pair: int,
    ) -> Iterator[bytes]:
        """Yield a record (empty if there is no path) per LID pair, up to `max_per_pair` records per endpoint pair."""
        service_id = _RECORD.unpack_from(requested.data)[0] if mask & _SERVICE else 0
        query_bytes = requested.data[PATH_PARAMETERS]
        prefix = self._subnet_index.prefixes[0]
        for (source, sguid, slid, slid_count), (destination, dguid, dlid, dlid_count) in pairs if max_per_pair else ():
            record_count = 0
            for i, j in _generate_index_pairs(slid_count, dlid_count):
                parameters = self._get_parameters(
                    requester, mask, service_id, query_bytes, source, slid + i, destination, dlid + j
                )
                if parameters and i != j:
                    parameters = parameters[:_PREFERENCE_OFFSET] + bytes([OVERLAPPING_PREFERENCE])
                if parameters:
                    yield _RECORD.pack(service_id, prefix, dguid, prefix, sguid, dlid + j, slid + i, parameters)
                    record_count += 1
                else:
                    yield b""
                if record_count == max_per_pair:
                    break

    def _build_multicast_path(self, groups: MulticastGroupTable, request: SaRequest) -> bytes:
        requested = _P(request.record)
        subnet_index = self._subnet_index
        group = groups.by_mgid.get(requested.dgid)
        if group is None or not subnet_index.is_partition_member(request.requester, group.pkey):
            return b""
        if request.mask & _SGID and requested.sgid & GUID_BITS not in group.members:
            return b""
        if request.mask & _SLID and all(
            member.port != self._by_lid[requested.slid] for member in group.members.values()
        ):
            return b""
        parameters = {name: value for name, value in group.record.items() if name in _P.fields}
        path = _P.pack(
            **parameters, dgid=group.mgid, dlid=group.mlid, sgid=requested.sgid, slid=requested.slid, path_count=1
        )
        is_match = match_component_mask(stack_records(_P, [path]), _P, requested.data, request.mask & _GROUP_COMPONENTS)
        return path if is_match[0] else b""


def _validate_query(requested: PathRecord, mask: int) -> None:
    if mask & _SERVICE not in (0, _SERVICE):
        raise SaError(SaStatus.INSUFFICIENT_COMPONENTS)
    for name in ("mtu", "rate"):
        SelectorConstraint.from_record(requested, mask, name)


def _generate_chunks(candidates: Iterator[bytes], limit: int | None) -> RecordChunks:
    pair_count = 0
    while limit != 0 and (
        batch := list(islice(candidates, min(pair_count + (limit or LID_PAIRS_PER_CHUNK), LID_PAIRS_PER_CHUNK)))
    ):
        if (pair_count := pair_count + len(batch)) > MAX_LID_PAIRS:
            cause = f"requested paths for more than {MAX_LID_PAIRS:,} LID pairs"
            raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
        records = list(islice(filter(None, batch), limit))
        limit = limit and limit - len(records)
        yield b"".join(records)


def _generate_index_pairs(first_count: int, second_count: int) -> Iterable[tuple[int, int]]:
    """Return every index pair of two lists, starting with the diagonal, whose pairs share no index."""
    if first_count == second_count == 1:
        return ((0, 0),)
    diagonal = ((i, i) for i in range(min(first_count, second_count)))
    return chain(diagonal, ((i, j) for i, j in product(range(first_count), range(second_count)) if i != j))
