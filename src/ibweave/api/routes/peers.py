"""The endpoint that removes a decommissioned SM from the known peers."""

from typing import Annotated

from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.util.formatting import format_guid, format_list

PortGuid = Annotated[str, Meta(pattern="^(0[xX])?[0-9a-fA-F]{1,16}$", description="A port GUID, in hexadecimal.")]


class ForgetPeerRequest(Struct, forbid_unknown_fields=True):
    guid: PortGuid | None = None


async def forget_peer(api_context: ApiContext, request: ForgetPeerRequest) -> models.ActionResult:
    """Stop waiting for the missing SM `guid`, or for all of them. Ports then get the P_Keys of this master's state."""
    guid = None if request.guid is None else int(request.guid, 16)
    replication = api_context.sm.replication
    is_unconfirmed = replication.is_confirmed_by_store() is False
    removed_guids = await api_context.run_in_sm_loop(replication.forget_peers(guid))
    if is_unconfirmed and not removed_guids:
        return models.ActionResult("Accepted this master's state without the store's confirmation")
    return models.ActionResult(
        f"Forgot {format_list(map(format_guid, removed_guids))}" if removed_guids else "No known SM is missing"
    )
