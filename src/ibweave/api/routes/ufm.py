"""The four UFM REST calls that ib-kubernetes makes. It requires status 200, and GUIDs as 16 hexadecimal digits."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.api.routes import partitions
from ibweave.api.routes.status import get_version

Guid = Annotated[str, Meta(pattern=r"^(0x)?[0-9a-fA-F]{16}$")]


class UfmVersion(Struct):
    ufm_release_version: str


class UfmRemoval(Struct):
    pkey: partitions.PKeyText
    guids: list[Guid]


class UfmAddition(UfmRemoval):
    index0: bool = False
    ip_over_ib: bool = True
    membership: Literal["full", "limited"] = "full"


class UfmMember(Struct):
    """`membership` is `withheld` for a port that does not get the P_Key because changes at two SMs conflict."""

    guid: str
    membership: str
    index0: bool


class UfmPartition(Struct):
    partition: str
    ip_over_ib: bool
    guids: list[UfmMember]


async def get_ufm_version(_api_context: ApiContext) -> UfmVersion:
    """For ib-kubernetes: a liveness check."""
    return UfmVersion(f"ibweave {get_version()}")


async def list_ufm_pkeys(api_context: ApiContext) -> dict[str, UfmPartition]:
    """For ib-kubernetes: list the partitions created through the API, by P_Key."""
    api_context.get_topology_view()  # a standby's copy may lag, and the caller frees each GUID that is not listed
    listing = {
        hex(pkey): UfmPartition(
            tenant.name,
            tenant.ipoib,
            [UfmMember(f"{guid:016x}", *member_settings) for guid, member_settings in tenant.members.items()],
        )
        for pkey, tenant in api_context.runtime_config.tenants.items()
    }
    for pkey, guids in api_context.runtime_config.group_withheld_guids().items():
        partition = listing.setdefault(hex(pkey), UfmPartition("", False, []))  # the tenant may be deleted
        partition.guids += [UfmMember(f"{guid:016x}", "withheld", False) for guid in guids]
    return listing


async def add_ufm_guids(api_context: ApiContext, request: UfmAddition) -> models.Partition:
    """For ib-kubernetes: add GUIDs to a partition."""
    add_request = partitions.AddMembersRequest(
        request.pkey, request.guids, request.membership, request.index0, ipoib=request.ip_over_ib
    )
    return await partitions.add_members(api_context, add_request)


async def remove_ufm_guids(api_context: ApiContext, request: UfmRemoval) -> models.ActionResult:
    """For ib-kubernetes: remove GUIDs from a partition. Succeeds if the partition does not exist."""
    pkey = partitions.parse_pkey(request.pkey)
    if (
        pkey in api_context.get_topology_view().snapshot.config.partitions.names
        or api_context.runtime_config.has_tenant_entries(pkey)
    ):
        partition = await partitions.remove_members(api_context, partitions.MembersRequest(request.pkey, request.guids))
        return models.ActionResult("Removed", partition.copies)
    return models.ActionResult("Removed")
