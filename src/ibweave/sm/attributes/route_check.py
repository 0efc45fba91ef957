"""Finds another directed route for a request whose route has been cut.

Only a master receives traps. Any other SM would notice the cut by timeouts, which take seconds after packet loss.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm.attributes.port_info import read_ports
from ibweave.sm.context import SmContext

ROUTE_CHECK_DELAY_S = 0.1  # without a reply


async def resend_on_route_change[Reply](
    context: SmContext, port: int, send_request: Callable[[], Coroutine[Any, Any, Reply]]
) -> Reply:
    """Await `send_request`, which addresses `port`. Start it again if another route replaces one that is down."""
    while True:
        request = asyncio.create_task(send_request())
        check = asyncio.create_task(_wait_for_new_route(context, port, get_egress_ports(context, port)))
        try:
            await asyncio.wait([request, check], return_when=asyncio.FIRST_COMPLETED)
        finally:
            request.cancel()
            check.cancel()
        if request.done():
            return request.result()
        check.result()


async def is_disconnected(context: SmContext, port: int) -> bool:
    """Return whether PortInfo shows a dropped link on every known route to `port`. A timeout is not evidence."""
    fabric = context.fabric
    checked_ports: set[int] = set()
    while fabric.present[port] and context.fabric_state.directed_routes.can_reach(fabric, np.array([port]))[0]:
        route = [*get_egress_ports(context, port), int(fabric.peer[port])]
        egress_port = next((hop for hop in route if hop != NONE and hop not in checked_ports), NONE)
        if egress_port == NONE or len(await read_ports(context, np.array([egress_port]))):
            return False
        checked_ports.add(egress_port)
    return True


async def _wait_for_new_route(context: SmContext, port: int, egress_ports: list[int]) -> None:
    """Read `egress_ports` in order, so that no Get crosses a down link. Never return if there is no other route."""
    await asyncio.sleep(ROUTE_CHECK_DELAY_S)
    for egress_port in egress_ports:
        if get_egress_ports(context, port) == egress_ports:  # a discovery may have started meanwhile
            await read_ports(context, np.array([egress_port]))
    if get_egress_ports(context, port) in (egress_ports, []):
        await asyncio.Future()


def get_egress_ports(context: SmContext, port: int) -> list[int]:
    """Return the switch ports whose ISLs the route to `port` crosses, nearest first; none if it is unreachable."""
    fabric = context.fabric
    routes = context.fabric_state.directed_routes
    (gateway,), _ = routes.get_gateways(fabric, np.array([port]))
    egress_ports: list[int] = []
    while gateway != NONE and (gateway := routes.parent_port[fabric.port_node[gateway]]) != NONE:
        egress_ports.insert(0, int(gateway))
    return [egress_port for egress_port in egress_ports if egress_port != routes.local_port]
