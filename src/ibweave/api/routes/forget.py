"""The endpoint that deletes permanently removed links and switches from the known topology."""

from http import HTTPStatus

from msgspec import Struct

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.routes.control import apply_change
from ibweave.api.routes.topology import NodeList
from ibweave.util.formatting import format_count, format_list


class ForgetRequest(Struct, forbid_unknown_fields=True):
    target: NodeList


async def forget_links(api_context: ApiContext, request: ForgetRequest) -> models.ActionResult:
    """Delete the down link at a port, or all down links of a node, and the nodes that only those links connect."""
    topology_view = api_context.get_topology_view()
    ports = topology_view.resolve_ports(request.target)
    port_name = format_list(map(topology_view.fabric.format_port, ports))
    link_count = 0

    async def commit_change() -> None:
        nonlocal link_count
        for port in ports:
            link_count += await api_context.sm.forget_links(port)
        if not link_count:
            raise ApiError(
                HTTPStatus.CONFLICT, f"{port_name} has no link that is down", "See `ibweave links --problems`"
            )

    copies = await apply_change(api_context, commit_change)
    message = f"Forgot {format_count(link_count, 'down link')} at {port_name}"
    api_context.event_log.log_info(message)
    return models.ActionResult(message, copies)
