"""Tries the engines of routing_engine in order, with `auto` as the fallback."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import Fabric
from ibweave.routing.deadlock.verify import verify_lfts
from ibweave.routing.engines.registry import DEFAULT_ENGINE, ENGINES
from ibweave.routing.model.request import RoutingRequest
from ibweave.routing.model.result import InternalError, RoutingError, RoutingResult
from ibweave.routing.model.switch_graph import pad_to_shape
from ibweave.routing.update.incremental import repair_routes
from ibweave.wire.smp import NO_ROUTE
lazy from ibweave.routing.deadlock.verify_vls import find_vl_credit_loop


def route_by_chain(request: RoutingRequest) -> RoutingResult:
    """Return verified routes from the first engine that accepts the fabric.

    An engine that rejected it before is skipped unless links were added, so that it does not delay repairs.
    See `retry_engines`.
    """
    configured = request.config.options.routing_engine
    engine_names = [name for name in configured if name != "no_fallback"]
    if "no_fallback" not in configured or not engine_names:
        engine_names.append(DEFAULT_ENGINE)
    known_rejections: Mapping[str, str] = {}
    if request.previous and request.previous.rejections and not request.has_new_links():
        known_rejections = request.previous.rejections
    errors = list(request.previous.internal_errors if request.previous else ())
    routes, rejections = _try_engines(request, engine_names, known_rejections, errors)
    if routes is None:
        reasons = "; ".join(f"{name} cannot route the fabric: {reason}" for name, reason in rejections.items())
        raise RoutingError(reasons, tuple(errors))
    return replace(routes, internal_errors=tuple(errors))


def retry_engines(fabric: Fabric, config: Configuration, routes: RoutingResult) -> RoutingResult:
    """Return routes from an engine in `routes.rejections` that now succeeds, or `routes` with updated rejections."""
    request = RoutingRequest(fabric, config, routes.graph, routes.destinations, routes)
    errors: list[InternalError] = []
    preferred, rejections = _try_engines(request, list(routes.rejections), {}, errors)
    result = preferred or replace(routes, rejections=rejections, rejection_topology=routes.hash_topology())
    return replace(result, internal_errors=tuple(errors))


def import_and_verify(request: RoutingRequest) -> RoutingResult | None:
    """Import `request.current_lfts` for `auto`. Return None if they cannot be completed or fail verification."""
    with suppress(RoutingError):
        return _route_and_verify(request, DEFAULT_ENGINE)
    return None


def _try_engines(
    request: RoutingRequest, engine_names: list[str], known_rejections: Mapping[str, str], errors: list[InternalError]
) -> tuple[RoutingResult | None, dict[str, str]]:
    """Return the first result from `engine_names` and the rejections before it, skipping `known_rejections`.

    Unexpected exceptions are appended to `errors`.
    """
    rejections: dict[str, str] = {}
    for name in engine_names:
        if name in known_rejections:
            rejections[name] = known_rejections[name]
            continue
        try:
            routes = _repair_or_reroute(request, name, errors)
            routes = _preserve_sls(request, routes, is_fallback=bool(rejections))
            routes = _add_diagnostics(request, routes, rejections)
        except Exception as error:
            if name == DEFAULT_ENGINE:
                raise
            if isinstance(error, RoutingError):
                rejections[name] = str(error)
            else:
                rejections[name] = f"internal error {error!r}"
                errors.append(InternalError(f"running the {name} routing engine", error))
            continue
        if known_rejections and request.previous:
            routes = replace(routes, rejection_topology=request.previous.rejection_topology)
        elif rejections:
            routes = replace(routes, rejection_topology=routes.hash_topology())
        return routes, rejections
    return None, rejections


def verify_or_raise(
    fabric: Fabric, routes: RoutingResult, previous: RoutingResult | None = None, allow_loops: bool = False
) -> RoutingResult:
    verification = verify_lfts(routes.graph, routes.destinations, routes.lfts, previous)
    if routes.vl_assignment and routes.multicast_tree:
        loop = find_vl_credit_loop(routes.graph, routes.lfts, routes.vl_assignment, routes.multicast_tree)
        verification = verification._replace(credit_loop=loop)
    if verification.is_valid:
        return replace(routes, verification=verification)
    errors = verification.format_errors(fabric)
    if not (allow_loops and verification.delivers_all_lids):
        raise RoutingError(errors)
    note = f"Routes of {routes.engine} can deadlock, accepted by allow_credit_loops: {errors}"
    return replace(routes, verification=verification, notes=(*routes.notes, note))


def _repair_or_reroute(request: RoutingRequest, name: str, errors: list[InternalError]) -> RoutingResult:
    """Repair the engine's previous routes if possible, or else run the engine. A failed repair is added to `errors`."""
    engine = ENGINES[name]
    previous = request.previous
    if previous and previous.engine == name and (engine.repairs_added_links or not request.has_new_links()):
        try:
            if engine.supports_repair and (
                repaired := repair_routes(request.fabric, request.graph, request.destinations, previous)
            ):
                return verify_or_raise(request.fabric, repaired, previous)
        except Exception as error:
            errors.append(InternalError("repairing the routes, which were recomputed in full instead", error))
            return _run_engine(request, name)
        if previous.turn_model is None:
            request = request._replace(current_lfts=previous.lfts)
    return _run_engine(request, name)


def _run_engine(request: RoutingRequest, name: str) -> RoutingResult:
    """Run a full reroute, which keeps entries of `request.current_lfts` if the result passes verification."""
    if request.current_lfts is not None:
        padded_lfts = pad_to_shape(request.current_lfts, request.lft_shape, NO_ROUTE)
        with suppress(RoutingError):
            return _route_and_verify(request._replace(current_lfts=padded_lfts), name)
    return _route_and_verify(request._replace(current_lfts=None), name)


def _route_and_verify(request: RoutingRequest, name: str) -> RoutingResult:
    engine = ENGINES[name]
    route = engine.load_function()
    allow_loops = engine.obeys_allow_credit_loops and request.config.options.allow_credit_loops
    return verify_or_raise(request.fabric, route(request, name), allow_loops=allow_loops)


def _preserve_sls(request: RoutingRequest, routes: RoutingResult, is_fallback: bool) -> RoutingResult:
    """Let a fallback engine keep the SLs of the preferred engine, which may succeed again later.

    Routes that satisfy a turn model are deadlock-free on any SL.
    """
    vl_assignment = request.previous.vl_assignment if request.previous else None
    if not (request.previous and vl_assignment and routes.turn_model):
        return routes
    if is_fallback and vl_assignment.port_class.shape == request.graph.remote_switch.shape:
        return replace(
            routes,
            vl_assignment=vl_assignment,
            vl_count=request.previous.vl_count,
            sl_to_vl=vl_assignment.build_sl2vl_tables(request.fabric, request.graph),
        )
    return replace(routes, vl_assignment=None, vl_count=1, sl_to_vl=None)


def _add_diagnostics(request: RoutingRequest, routes: RoutingResult, rejections: dict[str, str]) -> RoutingResult:
    """Record `rejections`, and warn of traffic on SLs that verification does not cover."""
    previous = request.previous
    notes = routes.notes + routes.get_sl_change_warnings(previous)
    if routes.multicast_tree and routes.vl_assignment and routes.vl_count > 1:
        unsafe_sls = sorted(
            {group.sl for group in request.config.partitions.groups if group.sl & ~routes.vl_assignment.qos_bit}
        )
        notes += tuple(
            f"Multicast on SL {sl} could deadlock under {routes.engine}, so its groups use another SL"
            for sl in unsafe_sls
        )
    top_lid = max(routes.top_lid, previous.top_lid if previous else 0)
    return replace(routes, rejections=rejections, notes=notes, top_lid=top_lid)
