"""ServiceRecord: the registry of the services that ports provide (IBA 15.2.5.14)."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ibweave.fabric.model import NONE
from ibweave.sa import error_codes
from ibweave.sa.component_mask import match_component_mask, stack_records
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.request import RecordChunks, SaError, SaRequest
from ibweave.util.formatting import format_gid
from ibweave.wire.sa import (
    GUID_BITS,
    INFINITE_LEASE,
    SaStatus,
    ServiceRecord,
    build_component_mask,
    get_component_names,
)
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER

MAX_SERVICES_PER_PORT = 256
RECORDS_PER_CHUNK = 2048
_PKEY = build_component_mask(ServiceRecord, ServiceRecord.pkey)

ServiceIdentity = tuple[int, int, int]  # ServiceID, ServiceGID, partition


class Service(NamedTuple):
    record: ServiceRecord
    port: int  # the port with the ServiceGID, or NONE
    creator: int  # the port that registered it
    expiry_time: float

    def get_remaining_lease_s(self, now: float) -> int:
        return INFINITE_LEASE if self.expiry_time == math.inf else math.ceil(self.expiry_time - now)


class ServiceTable:
    """Registered services. Expired leases are removed lazily on access, so no timer is needed."""

    def __init__(self, clock: Callable[[], float], on_change: Callable[[], None]) -> None:
        self._clock = clock
        self._on_change = on_change
        self._entries: dict[ServiceIdentity, Service] = {}
        self._identities_by_creator: defaultdict[int, set[ServiceIdentity]] = defaultdict(set)

    def get_services(self) -> list[Service]:
        now = self._clock()
        for identity in [identity for identity, service in self._entries.items() if service.expiry_time <= now]:
            self._remove_service(identity)
        return list(self._entries.values())

    def handle_set(self, subnet_index: SubnetIndex, request: SaRequest) -> bytes:
        record, port = _parse_record(subnet_index, request)
        if service := self._get_unexpired_service(_get_identity(record)):
            _check_ownership(service, request.requester)
        own_identities = self._identities_by_creator[request.requester]
        if len(own_identities) >= MAX_SERVICES_PER_PORT:
            for identity in list(own_identities):
                self._get_unexpired_service(identity)
            if len(own_identities) >= MAX_SERVICES_PER_PORT and _get_identity(record) not in own_identities:
                cause = f"reached the limit of {MAX_SERVICES_PER_PORT} ServiceRecords per port"
                raise SaError(SaStatus.NO_RESOURCES, error_codes.LIMIT_EXCEEDED, cause)
        self.add_service(record, port, request.requester, record.lease_s)
        return _redact_service_key(record, request)

    def handle_delete(self, subnet_index: SubnetIndex, request: SaRequest) -> bytes:
        """Delete a service. Clients send the complete record regardless of the component mask."""
        identity = _get_identity(ServiceRecord(request.record))
        service = self._get_unexpired_service(identity)
        if service is None or not _is_visible(subnet_index, request.requester, service):
            raise SaError(SaStatus.NO_RECORDS)
        _check_ownership(service, request.requester)
        self._remove_service(identity)
        return _redact_service_key(service.record, request)

    def search_records(self, subnet_index: SubnetIndex, request: SaRequest) -> RecordChunks:
        services = self.get_services()
        requested = ServiceRecord(request.record)
        for start in range(0, len(services), RECORDS_PER_CHUNK):
            batch = services[start : start + RECORDS_PER_CHUNK]
            rows = stack_records(ServiceRecord, (service.record.data for service in batch))
            is_match = match_component_mask(rows, ServiceRecord, requested.data, request.mask & ~_PKEY)
            if request.mask & _PKEY:
                is_match &= (ServiceRecord.pkey.get_column(rows) ^ requested.pkey) & ~FULL_MEMBER == 0
            visible = (
                batch[row] for row in is_match.nonzero()[0] if _is_visible(subnet_index, request.requester, batch[row])
            )
            yield b"".join(_redact_service_key(service.record, request) for service in visible)

    def add_service(self, record: ServiceRecord, port: int, creator: int, lease_s: float) -> None:
        identity = _get_identity(record)
        if identity in self._entries:
            self._remove_service(identity)
        expiry_time = math.inf if record.lease_s == INFINITE_LEASE else self._clock() + lease_s
        self._entries[identity] = Service(record, port, creator, expiry_time)
        self._identities_by_creator[creator].add(identity)
        self._on_change()

    def remove_ports(self, ports: frozenset[int]) -> None:
        """Remove the services of `ports`. A service that they registered for another port is transferred to it."""
        for identity, service in list(self._entries.items()):
            if service.port in ports or (service.creator in ports and service.port == NONE):
                self._remove_service(identity)
            elif service.creator in ports:
                self._identities_by_creator[service.creator].remove(identity)
                self._identities_by_creator[service.port].add(identity)
                self._entries[identity] = service._replace(creator=service.port)

    def _get_unexpired_service(self, identity: ServiceIdentity) -> Service | None:
        if identity in self._entries and self._entries[identity].expiry_time <= self._clock():
            self._remove_service(identity)
        return self._entries.get(identity)

    def _remove_service(self, identity: ServiceIdentity) -> None:
        self._identities_by_creator[self._entries.pop(identity).creator].remove(identity)
        self._on_change()


def _get_identity(record: ServiceRecord) -> ServiceIdentity:
    return record.service_id, record.gid, record.pkey & ~FULL_MEMBER or DEFAULT_PKEY


def _parse_record(subnet_index: SubnetIndex, request: SaRequest) -> tuple[ServiceRecord, int]:
    """Return the request's record with defaults applied, and the port that has its ServiceGID."""
    components = get_component_names(ServiceRecord, request.mask)
    if not {"service_id", "gid"} <= components:
        raise SaError(SaStatus.INVALID_REQUEST)
    defaults = {"pkey": FULL_MEMBER | DEFAULT_PKEY, "lease_s": INFINITE_LEASE}
    record = ServiceRecord(request.record[: ServiceRecord.size])
    record = ServiceRecord(
        record.replace(**{name: value for name, value in defaults.items() if name not in components})
    )
    is_multicast = record.gid >> 120 == 0xFF
    # Look up by GUID, because some clients omit the subnet prefix.
    port = NONE if is_multicast else subnet_index.find_port_by_guid(record.gid & GUID_BITS)
    pkey = _get_identity(record)[2]
    if not subnet_index.is_partition_member(request.requester, pkey) or not (
        is_multicast or _is_provider_visible(subnet_index, request.requester, port, pkey)
    ):
        raise SaError(SaStatus.INVALID_REQUEST)
    return record, port


def _check_ownership(service: Service, requester: int) -> None:
    """A third party may modify a service only if one port registered it on behalf of another."""
    if requester not in (service.creator, service.port) and service.port in (service.creator, NONE):
        cause = f"attempted to modify service {service.record.service_id:#x} of {format_gid(service.record.gid)}"
        raise SaError(SaStatus.DENIED, error_codes.NOT_PERMITTED, cause)


def _is_provider_visible(subnet_index: SubnetIndex, requester: int, port: int, pkey: int) -> bool:
    return (
        port != NONE and subnet_index.is_partition_member(port, pkey) and subnet_index.shares_pkey_with(requester, port)
    )


def _is_visible(subnet_index: SubnetIndex, requester: int, service: Service) -> bool:
    pkey = _get_identity(service.record)[2]
    return subnet_index.is_partition_member(requester, pkey) and (
        service.port == NONE or _is_provider_visible(subnet_index, requester, service.port, pkey)
    )


def _redact_service_key(record: ServiceRecord, request: SaRequest) -> bytes:
    return record.data if request.sa_key else record.replace(key=0)
