"""Computes verified routes in a worker thread."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.events import Alarm
from ibweave.fabric.model import Fabric
from ibweave.routing.model.result import InternalError, RoutingError, RoutingResult
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.rebalancer import Rebalancer
from ibweave.sm.state.sl_store import SlStore, get_takeover_warnings
from ibweave.util.arrays import Ints, Mask, Rows
lazy from ibweave.routing.api import import_routes, plan_routes  # first used in a thread, where Numba loads
lazy from ibweave.routing.engine_chain import retry_engines
lazy from ibweave.routing.model.saved_layers import SavedLayers
lazy from ibweave.routing.update.incremental import clear_routes_to_unmanaged_ports


class RouteWorker:
    def __init__(self, context: SmContext, rebalancer: Rebalancer, sl_store: SlStore) -> None:
        self._sl_store = sl_store
        self._context = context
        self._rebalancer = rebalancer
        self.has_failed = False
        self._routes: RoutingResult | None = None  # the last computed, whether or not they were written
        self._routed_config: Configuration | None = None
        self._speculative_task: asyncio.Task[RoutingResult | None] | None = None
        self._engine_retry: asyncio.Task[RoutingResult] | None = None

    @property
    def has_retry_result(self) -> bool:
        """Whether `start_engine_retry` has a result for the next `compute_routes`."""
        return self._engine_retry is not None and self._engine_retry.done()

    def start_engine_retry(self) -> None:
        """Call when idle. If the topology has changed since engines rejected it, retry them in a thread."""
        context, routes = self._context, self._routes
        if self._engine_retry or self.has_failed or not (routes and routes.has_stale_rejections):
            return
        retry = asyncio.to_thread(retry_engines, context.fabric.copy(), context.config, routes)
        self._engine_retry = asyncio.create_task(retry)
        self._engine_retry.add_done_callback(lambda _: context.wakeup_event.set())

    def start_speculative_routing(self, fabric: Fabric, usable_ports: Mask) -> None:
        """Route a topology that is not yet confirmed. The next `compute_routes` reuses or repairs the result."""
        self._routed_config = self._context.config
        self._speculative_task = asyncio.create_task(
            asyncio.to_thread(_try_compute_routes, fabric, self._routed_config, usable_ports)
        )

    async def compute_routes(
        self, fabric: Fabric, usable_ports: Mask, inherited_lfts: Rows | None
    ) -> VerifiedRoutes | None:
        """Return None if there is no switch, or on failure. `inherited_lfts` are the previous master's LFTs."""
        config, event_log = self._context.config, self._context.event_log
        self._apply_retry_result()
        if not len(fabric.get_present_switches()):
            self.has_failed = False
            self._rebalancer.track_routes(fabric, None)
            event_log.set_active_alarms(error_codes.ROUTING_FAILED, {})
            return None
        unmanaged_ports = self._context.quarantine.get_ports_to_unknown_nodes()
        is_speculative = self._speculative_task is not None
        if self._speculative_task:
            self._routes, self._speculative_task = await self._speculative_task, None
        discarded_routes = None
        if (
            self._routed_config
            and config is not self._routed_config
            and _get_routing_fingerprint(config) != _get_routing_fingerprint(self._routed_config)
        ):
            discarded_routes, self._routes, self._engine_retry = self._routes, None, None
        self._routed_config = config
        saved_layers = None if inherited_lfts is None else self._sl_store.load_layers()
        previous, step = self._routes, self._rebalancer.get_step(self._routes)
        try:
            verified = await asyncio.to_thread(
                _compute_routes,
                fabric,
                config,
                usable_ports,
                previous,
                inherited_lfts,
                unmanaged_ports,
                step,
                saved_layers,
            )
        except RoutingError as error:
            self.has_failed = True
            self._rebalancer.track_routes(fabric, None)
            self._log_internal_errors(error.internal_errors)
            event_log.set_active_alarms(error_codes.ROUTING_FAILED, {None: Alarm(str(error))})
            return None
        self.has_failed = False
        event_log.set_active_alarms(error_codes.ROUTING_FAILED, {})
        self._log_internal_errors(verified.result.internal_errors)
        self._routes = replace(verified.result, internal_errors=())
        is_imported = inherited_lfts is not None
        is_fresh = not is_imported and (previous is None or (is_speculative and self._routes.lfts is previous.lfts))
        self._rebalancer.track_routes(fabric, self._routes, is_fresh, is_imported)
        warnings = self._routes.warnings + self._routes.get_sl_change_warnings(discarded_routes)
        event_log.set_active_alarms(error_codes.ROUTING_NOTICE, {text: Alarm(text) for text in warnings})
        if is_imported:
            for text in get_takeover_warnings(self._routes, saved_layers):
                # Only a risk, so it is logged but is no active alarm.
                event_log.log_problem(error_codes.ROUTING_NOTICE, text, text)
        self._sl_store.save_routes(self._routes)
        return VerifiedRoutes(fabric, self._routes, allow_loops=config.options.allow_credit_loops)

    def _log_internal_errors(self, errors: tuple[InternalError, ...]) -> None:
        for operation, error in errors:
            self._context.event_log.log_internal_error(operation, error)

    def _apply_retry_result(self) -> None:
        """Use the retry's routes only as the starting point of a repair: the fabric may have changed since."""
        if not (self._engine_retry and self._engine_retry.done() and self._routes):
            return
        retry, self._engine_retry = self._engine_retry, None
        result = retry.result()
        self._log_internal_errors(result.internal_errors)
        if result.engine in self._routes.rejections:
            self._routes = replace(result, internal_errors=())
        elif result.engine == self._routes.engine:
            self._routes = replace(
                self._routes, rejections=result.rejections, rejection_topology=result.rejection_topology
            )


def _get_routing_fingerprint(config: Configuration) -> str:
    return config.compute_fingerprints()["routing"]


def _try_compute_routes(fabric: Fabric, config: Configuration, usable_ports: Mask) -> RoutingResult | None:
    with suppress(Exception):  # `compute_routes` will hit the same error, and report it
        return _compute_routes(fabric, config, usable_ports, None, None, np.zeros(0, np.int64)).result
    return None


def _compute_routes(
    fabric: Fabric,
    config: Configuration,
    usable_ports: Mask,
    previous_routes: RoutingResult | None,
    inherited_lfts: Rows | None,
    unmanaged_ports: Ints,
    rebalanced_routes: RoutingResult | None = None,
    saved_layers: SavedLayers | None = None,
) -> VerifiedRoutes:
    """`unmanaged_ports` are the Active ports that may lead to an unmanaged switch.

    `rebalanced_routes` replace `previous_routes` only if those need no repair.
    """
    if inherited_lfts is not None:
        previous_routes = import_routes(fabric, config, usable_ports, inherited_lfts, saved_layers)
    routes = plan_routes(fabric, config, usable_ports, previous_routes)
    if rebalanced_routes and routes is previous_routes:
        routes = rebalanced_routes
    final_routes = clear_routes_to_unmanaged_ports(
        routes, fabric.switch_index[fabric.port_node[unmanaged_ports]], fabric.port_number[unmanaged_ports]
    )
    return VerifiedRoutes(fabric, final_routes, routes, config.options.allow_credit_loops)
