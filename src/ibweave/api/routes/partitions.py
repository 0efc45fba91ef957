"""Endpoints that show and change partitions. A change returns once it is on disk, in hardware and at standbys."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.routes.control import apply_change
from ibweave.api.routes.topology import NodeList
from ibweave.api.topology_view import TopologyView
from ibweave.config.partitions import Membership, Partitions
from ibweave.events.types import PartitionChanged
from ibweave.fabric.model import NONE
from ibweave.fabric.name_lookup import split_names
from ibweave.runtime_config.config import MAX_MEMBERSHIPS
from ibweave.runtime_config.errors import PartitionNotFoundError
from ibweave.runtime_config.tenant_audit import TenantAudit
from ibweave.runtime_config.tenants import Tenant
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_count, format_guid, format_list
from ibweave.wire.rates import MTU_BYTES
from ibweave.wire.smp import FULL_MEMBER

PKeyText = Annotated[str, Meta(max_length=20, description="Such as 0x0010. The membership bit is ignored.")]

_GUID_PATTERN = re.compile(r"0x[0-9a-f]{5,16}|[0-9a-f]{16}", re.IGNORECASE)


class PartitionRequest(Struct, forbid_unknown_fields=True):
    pkey: PKeyText


class MembersRequest(PartitionRequest):
    """Port GUIDs need not be in the fabric yet. A host name selects all of the host's discovered ports."""

    members: list[NodeList] = []


class AddMembersRequest(MembersRequest):
    """Omitted settings keep their values; a new partition has IPoIB, and isolates its members."""

    membership: Literal["full", "limited"] = "full"
    index0: bool = False
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}$(?!\n)")] | None = None
    isolate: bool | None = None
    ipoib: bool | None = None
    mtu: Literal[256, 512, 1024, 2048, 4096] | None = None


class _RecordBuilder:
    """Builds the partition records of one response."""

    def __init__(self, api_context: ApiContext) -> None:
        self.topology_view = api_context.get_topology_view()
        self._audit = TenantAudit(self.topology_view.snapshot, self.topology_view.port_by_guid)
        self._tenants = api_context.runtime_config.tenants
        self._withheld_guids = api_context.runtime_config.group_withheld_guids()
        # A deleted tenant has no name, but may have withheld members.
        self.names = dict.fromkeys(self._withheld_guids, "") | self.topology_view.snapshot.config.partitions.names

    def build_record(self, pkey: int, selected_guids: Iterable[int] | None = None) -> models.Partition:
        """List the members among `selected_guids`, or by default all of them."""
        withheld = [format_guid(guid) for guid in sorted(self._withheld_guids.get(pkey, ()))]
        tenant = self._tenants.get(pkey)
        is_configured = pkey in self.topology_view.snapshot.config.partitions.names and not tenant
        record = models.Partition(
            pkey=f"{pkey:#06x}",
            name=tenant.name if tenant else self.names.get(pkey, ""),
            source="configuration" if is_configured else "api",
            full=self._audit.port_count_by_pkey[pkey | FULL_MEMBER],
            limited=self._audit.port_count_by_pkey[pkey],
            members=[],
            withheld=withheld,
            warnings=[],
        )
        if tenant:
            guids = sorted(tenant.members if selected_guids is None else tenant.members.keys() & selected_guids)
            record.members = [self._build_member(tenant, guid) for guid in guids]
            record.warnings += self._audit.generate_warnings(tenant, guids)
        if withheld:
            record.warnings.append(
                f"Changes at two SMs conflict, so the P_Key is withheld from {format_list(withheld)}; "
                "add or remove each port again"
            )
        return record

    def _build_member(self, tenant: Tenant, guid: int) -> models.PartitionMember:
        membership, _ = tenant.members[guid]
        name = self.topology_view.get_node_name(guid)
        return models.PartitionMember(format_guid(guid), name, membership, self._audit.is_programmed(tenant, guid))


def list_partitions(api_context: ApiContext) -> Iterator[models.Partition]:
    """List every partition, whether from the configuration or the API."""
    builder = _RecordBuilder(api_context)
    return map(builder.build_record, sorted(builder.names))


def get_partition(api_context: ApiContext, query: PartitionRequest) -> models.Partition:
    """Return one partition. The members of a configured partition are the ports that have its P_Key."""
    builder = _RecordBuilder(api_context)
    pkey = parse_pkey(query.pkey)
    if pkey not in builder.names:
        error = PartitionNotFoundError(pkey)
        raise ApiError(HTTPStatus.NOT_FOUND, error.cause, error.remedy)
    record = builder.build_record(pkey)
    if record.source == "api":
        return record
    topology_view = builder.topology_view
    for pkey_table, ports in topology_view.snapshot.pkeys.group_by_value(topology_view.fabric.get_end_ports()):
        if membership := "full" if pkey | FULL_MEMBER in pkey_table else "limited" if pkey in pkey_table else None:
            guids = topology_view.fabric.port_guid[ports].tolist()
            record.members += [
                models.PartitionMember(format_guid(guid), topology_view.get_node_name(guid), membership, True)
                for guid in guids
            ]
    return record


async def add_members(api_context: ApiContext, request: AddMembersRequest) -> models.Partition:
    """Add members to a partition, creating it if it does not exist."""
    pkey = parse_pkey(request.pkey)
    guids = await _resolve_port_guids(api_context.get_topology_view(), request.members)
    mtu = next((code for code, size in MTU_BYTES.items() if size == request.mtu), None)
    requested_settings = {"name": request.name, "isolate": request.isolate, "ipoib": request.ipoib, "mtu": mtu}
    settings: dict[str, Any] = {key: value for key, value in requested_settings.items() if value is not None}
    added_members = dict.fromkeys(guids, (Membership(request.membership), request.index0))

    copies = await _apply_partition_change(
        api_context, pkey, lambda: api_context.runtime_config.add_members(pkey, added_members, **settings), guids
    )
    return _create_reply(api_context, pkey, guids, copies)


async def remove_members(api_context: ApiContext, request: MembersRequest) -> models.Partition:
    """Remove members from a partition."""
    pkey = parse_pkey(request.pkey)
    guids = await _resolve_port_guids(api_context.get_topology_view(), request.members)
    copies = await _apply_partition_change(
        api_context, pkey, lambda: api_context.runtime_config.remove_members(pkey, guids), guids
    )
    return _create_reply(api_context, pkey, guids, copies)


async def delete_partition(api_context: ApiContext, request: PartitionRequest) -> models.ActionResult:
    """Delete a partition that was created through the API."""
    pkey = parse_pkey(request.pkey)
    members = api_context.runtime_config.tenants.get(pkey, Tenant(pkey, "")).members
    copies = await _apply_partition_change(
        api_context, pkey, lambda: api_context.runtime_config.delete_tenant(pkey), members
    )
    return models.ActionResult(f"Deleted partition {pkey:#06x}", copies)


def parse_pkey(text: str) -> int:
    if not re.fullmatch(r"0x[0-9a-f]{1,4}", text, re.IGNORECASE) or not int(text, 16) & ~FULL_MEMBER:
        raise OperatorError(f"{text!r} is not a valid P_Key", "Give a hexadecimal value from 0x0001 to 0x7ffe")
    return int(text, 16) & ~FULL_MEMBER


async def _resolve_port_guids(topology_view: TopologyView, members: Iterable[str]) -> list[int]:
    fabric = topology_view.fabric
    guids: list[int] = []
    for text in (name for member in members for name in split_names(fabric, member, topology_view.layout.name_index)):
        if len(guids) > MAX_MEMBERSHIPS:
            raise OperatorError(f"The request names more than {MAX_MEMBERSHIPS:,} ports", "List each port once")
        guid = int(text, 16) if _GUID_PATTERN.fullmatch(text) else 0
        if guid and (guid in topology_view.port_by_guid or guid not in fabric.node_guid):
            guids.append(guid)
            continue
        nodes, ports = np.array(topology_view.resolve_names(text)).T
        ports = fabric.get_node_ports(nodes) if ports[0] == NONE else fabric.end_port_of[ports]
        if not (port_guids := [guid for guid in fabric.port_guid[ports].tolist() if guid]):
            raise OperatorError(f"The GUID of {fabric.format_port(ports[0])} is not known", "Give the port's GUID")
        guids += port_guids
        await asyncio.sleep(0)
    return guids


async def _apply_partition_change(
    api_context: ApiContext, pkey: int, commit_change: Callable[[], Awaitable[None]], guids: Iterable[int]
) -> models.Copies:
    """Commit the change, and return once the PKey tables of the ports in `guids` reflect it."""
    runtime_config = api_context.runtime_config
    saved_partitions = Partitions()

    async def commit_and_log() -> None:
        nonlocal saved_partitions
        old_tenant = runtime_config.tenants.get(pkey)
        await commit_change()
        if (new_tenant := runtime_config.tenants.get(pkey)) is not old_tenant:
            outcome = f"now has {format_count(len(new_tenant.members), 'member')}" if new_tenant else "was deleted"
            api_context.event_log.publish(PartitionChanged(pkey, outcome))
        saved_partitions = api_context.sm.config.partitions

    port_by_guid = api_context.get_topology_view().port_by_guid
    ports = sorted({port_by_guid[guid] for guid in guids if guid in port_by_guid})
    copies = await apply_change(api_context, commit_and_log)
    topology_view = api_context.get_topology_view()
    audit = TenantAudit(topology_view.snapshot, topology_view.port_by_guid)
    if mismatched_ports := audit.find_mismatched_ports(saved_partitions, pkey, ports):
        port_names = format_list(map(topology_view.fabric.format_port, mismatched_ports))
        cause = f"The change is saved, but is not in the P_Key table of {port_names}"
        raise ApiError(HTTPStatus.BAD_GATEWAY, cause, "See `ibweave status`")
    return copies


def _create_reply(api_context: ApiContext, pkey: int, guids: list[int], copies: models.Copies) -> models.Partition:
    record = _RecordBuilder(api_context).build_record(pkey, guids)
    record.copies = copies
    return record
