"""Endpoints that control the SM or the simulator, and `apply_change`, which every change goes through."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Literal

import numpy as np
from msgspec import Struct

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.routes.topology import NodeOrPortName
from ibweave.api.topology_view import TopologyView
from ibweave.fabric.model import NONE
from ibweave.fabric.name_lookup import find_port
from ibweave.runtime_config.errors import ChangeRejectedError, NotFoundError
from ibweave.runtime_config.store import StoreUnavailableError
from ibweave.util.arrays import Guids
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.pma import BYTES_PER_WORD
from ibweave.wire.rates import LANES
from ibweave.wire.smp import Capability

APPLY_TIMEOUT_S = 60.0
SYMBOL_ERRORS_PER_S = 20
SIMULATED_LOAD = 0.8


class HandoverRequest(Struct, forbid_unknown_fields=True):
    to: NodeOrPortName | None = None


class FaultRequest(Struct, forbid_unknown_fields=True):
    """`degrade` sets width 1x, `errors` increases SymbolErrorCounter, `load` adds traffic, and `mend` clears all."""

    port: NodeOrPortName
    fault: Literal["cut", "plug", "degrade", "errors", "load", "mend"]


class SessionRequest(Struct, forbid_unknown_fields=True):
    ticket: str


async def apply_change(api_context: ApiContext, commit_change: Callable[[], Awaitable[None]]) -> models.Copies:
    """Call `commit_change` in the SM's loop, and return once the hardware and reachable standbys have the change."""
    return await api_context.run_in_sm_loop(_apply_change(api_context, commit_change))


async def _apply_change(api_context: ApiContext, commit_change: Callable[[], Awaitable[None]]) -> models.Copies:
    async with api_context.change_lock:
        if api_context.status_publisher.current.snapshot is None:
            raise api_context.create_unavailable_error()
        master_epoch = api_context.status_publisher.current.master_epoch
        try:
            await commit_change()
        except NotFoundError as error:
            raise ApiError(HTTPStatus.NOT_FOUND, error.cause, error.remedy) from None
        except ChangeRejectedError as error:
            raise ApiError(HTTPStatus.CONFLICT, error.cause, error.remedy) from None
        except StoreUnavailableError as error:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, error.cause, error.remedy) from None
        except OSError as error:
            cause = f"The change cannot be saved ({error.strerror}), so it was not applied"
            raise ApiError(HTTPStatus.INSUFFICIENT_STORAGE, cause, "See `ibweave status`") from None
    try:
        async with asyncio.timeout(APPLY_TIMEOUT_S):
            await api_context.sm.wait_until_idle()
    except TimeoutError:
        cause = f"The change is saved, but the SM has not finished applying it after {APPLY_TIMEOUT_S:.0f} s"
        raise ApiError(HTTPStatus.GATEWAY_TIMEOUT, cause, "Repeat the request to wait for completion") from None
    durability = await api_context.runtime_config.wait_for_copies()
    if api_context.status_publisher.current.master_epoch != master_epoch:
        cause = "This SM left the MASTER state before the change was applied"
        raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, cause, "Repeat the request at the master")
    return models.Copies(*durability)


async def run_sweep(api_context: ApiContext) -> models.ActionResult:
    """Run a heavy sweep, which rereads all tables and rewrites those that differ. Responds when it is complete."""
    api_context.get_topology_view()
    await api_context.run_in_sm_loop(api_context.sm.run_heavy_sweep())
    return models.ActionResult(f"Swept. {api_context.status_publisher.current.format_summary()}")


async def hand_over_mastership(api_context: ApiContext, request: HandoverRequest) -> models.ActionResult:
    """Hand mastership over to the standby SM at the port or host `to`, or by default to the highest-ranking one."""
    topology_view = api_context.get_topology_view()
    guid = None if request.to is None else _find_sm_port_guid(topology_view, request.to)
    return models.ActionResult(
        f"Handed over to {format_guid(await api_context.run_in_sm_loop(api_context.sm.hand_over(guid)))}"
    )


def _find_sm_port_guid(topology_view: TopologyView, text: str) -> int:
    """Of the ports that `text` selects, prefer one that has an SM."""
    fabric = topology_view.fabric
    nodes, ports = np.array(topology_view.resolve_names(text)).T
    ports = fabric.end_port_of[np.append(ports[ports != NONE], fabric.get_node_ports(nodes[ports == NONE]))]
    preference = fabric.present[ports] * (1 + fabric.has_capability(ports, Capability.IS_SM))
    return int(fabric.port_guid[ports[preference.argmax()]])


async def create_page_link(api_context: ApiContext) -> models.PageLink:
    """Return a URL of the page, with a single-use ticket that is valid for one hour."""
    return models.PageLink(api_context.create_page_link())


async def open_session(api_context: ApiContext, request: SessionRequest) -> models.Session:
    """Exchange a ticket for a session token that is valid for 12 hours."""
    if not api_context.credentials.tickets.consume_secret(request.ticket):
        raise ApiError(HTTPStatus.UNAUTHORIZED, "The ticket is used or expired", "Get a new link with `ibweave page`")
    return models.Session(api_context.credentials.sessions.issue_secret())


async def inject_fault(api_context: ApiContext, request: FaultRequest) -> models.ActionResult:
    """Inject or clear a fault on a link of a simulated fabric."""
    if not (simulator := api_context.service.simulator):
        raise ApiError(
            HTTPStatus.NOT_FOUND, "This fabric is not simulated", "Fault injection needs `ibweave run --sim`"
        )
    fabric = simulator.fabric
    counters = simulator.counters
    port = find_port(fabric, request.port)

    async def apply_fault() -> str:
        remote_port = int(fabric.peer[port]) if fabric.peer[port] != NONE else simulator.previous_peers.get(port, NONE)
        if remote_port == NONE:
            raise OperatorError(f"{fabric.format_port(port)} has no link", "Name a port, such as leaf0:3")
        match request.fault:
            case "cut":
                simulator.cut(port)
            case "plug":
                simulator.connect_link(port)
            case "degrade":
                simulator.degrade_link(port)
            case "errors":
                counters.increment(port, symbol_errors=SYMBOL_ERRORS_PER_S)
                counters.set_rates(port, symbol_errors=SYMBOL_ERRORS_PER_S)
            case "load":
                words_per_s = SIMULATED_LOAD * fabric.get_link_gbps(np.array([port]))[0] * 1e9 / 8 / BYTES_PER_WORD
                counters.set_rates(port, transmit_words=words_per_s)
                counters.set_rates(remote_port, receive_words=words_per_s)
            case "mend":
                simulator.connect_link(port)
                if port in simulator.hardware.lane_limits:
                    simulator.degrade_link(port, max(LANES.values()))
                for end in (port, remote_port):
                    counters.set_rates(end, symbol_errors=0, transmit_words=0, receive_words=0)
        if request.fault in ("errors", "load", "mend"):
            _schedule_counter_polls(api_context, fabric.node_guid[fabric.port_node[[port, remote_port]]])
        return f"{request.fault.capitalize()}: {fabric.format_port(port)} <-> {fabric.format_port(remote_port)}"

    return models.ActionResult(await api_context.run_in_sm_loop(apply_fault()))


def _schedule_counter_polls(api_context: ApiContext, node_guids: Guids) -> None:
    """A PerfMgr sweep of a large fabric takes minutes, and a rate needs two samples, so poll these nodes early."""
    if snapshot := api_context.status_publisher.current.snapshot:
        ports = snapshot.fabric.get_node_ports(np.flatnonzero(np.isin(snapshot.fabric.node_guid, node_guids)))
        for delay_s in (0, 2, 4):
            asyncio.get_running_loop().call_later(delay_s, api_context.service.perfmgr.poll_now, ports)
