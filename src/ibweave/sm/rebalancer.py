"""Restores the quality of fresh routes in the background, once the topology is stable.

It writes nothing itself. It offers one step at a time to the route worker, which takes it in an ordinary pass unless
the topology has changed. A repair therefore waits for at most one step, and discards the rest of the plan.
"""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.events.types import Rebalanced
from ibweave.fabric.model import Fabric
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.sm.context import SmContext
from ibweave.sm.status import RouteQuality, RouteState, StatusPublisher
from ibweave.util.clock import get_loop_time, wait_for_event
lazy from ibweave.routing import rebalance

if TYPE_CHECKING:
    from ibweave.routing.rebalance import QualityRatios, RebalancePlan

MEASUREMENT_DELAY_S = 10.0  # after the last change
REBALANCE_DELAY_S = 30.0  # likewise
ADOPTION_GRACE_PERIOD_S = 60.0  # after LFTs were imported from another SM
MAX_DEFERRAL_S = 600.0  # by changes of CAs alone, which never stop in a large cluster
MAX_BLOCKS_PER_S = 4_000


class Rebalancer:
    def __init__(self, context: SmContext, status_publisher: StatusPublisher) -> None:
        self._context = context
        self._status_publisher = status_publisher
        self.has_applied_step = False  # the routes last passed to `track_routes` are the result of a step
        self._routes: RoutingResult | None = None
        self._fabric = context.fabric  # the copy that `_routes` belong to, once they are set
        self._step_routes: RoutingResult | None = None  # offered to the route worker
        self._revision = 0  # counts the changes of `_routes` other than steps
        self._settled_revision = 0  # the last that needs no more work
        self._stable_since = self._deferred_since = 0.0
        self._grace_end_time = -np.inf
        self._is_enabled = context.options.rebalance_routes
        self._request: asyncio.Future[int | None] | None = None
        self._wakeup_event = asyncio.Event()

    @property
    def has_step(self) -> bool:
        return self._step_routes is not None

    def get_step(self, routes: RoutingResult | None) -> RoutingResult | None:
        """Return the routes that should replace `routes` if the topology is unchanged."""
        if not (self._step_routes and routes and self._routes and routes.lfts is self._routes.lfts):
            return None
        if self._step_routes.engine != routes.engine:
            return self._step_routes
        return replace(self._step_routes, rejections=routes.rejections, rejection_topology=routes.rejection_topology)

    def track_routes(
        self, fabric: Fabric, routes: RoutingResult | None, is_fresh: bool = False, is_imported: bool = False
    ) -> None:
        """Call with the result of every routing; `routes` is None if there are none to rebalance."""
        previous, self._routes, self._fabric = self._routes, routes, fabric
        was_enabled, self._is_enabled = self._is_enabled, self._context.options.rebalance_routes
        self.has_applied_step = _are_same_routes(routes, self._step_routes)
        if self.has_applied_step:
            self._step_routes = None
        if was_enabled == self._is_enabled and (self.has_applied_step or _are_same_routes(routes, previous)):
            return
        self._restart_timer(previous, routes)
        self._step_routes = None
        self._revision += 1
        if is_imported:
            self._grace_end_time = get_loop_time() + ADOPTION_GRACE_PERIOD_S
        if routes is None or is_fresh:
            self._settled_revision = self._revision
            self._status_publisher.set_route_quality(RouteQuality("balanced", 1.0, 1.0) if routes else None)
        else:
            self._status_publisher.set_route_quality(RouteQuality("pending"))
        self._wakeup_event.set()

    async def rebalance_now(self) -> int | None:
        """Skip the delays and ignore rebalance_routes. Return the count of changed blocks, or None if interrupted."""
        await self._status_publisher.wait_until_idle()
        if self._request is None:
            self._request = asyncio.get_running_loop().create_future()
            self._wakeup_event.set()
        return await asyncio.shield(self._request)

    async def run(self) -> None:
        """Run until cancelled."""
        try:
            while True:
                if self._settled_revision == self._revision and not self._request:
                    await wait_for_event(self._wakeup_event, None)
                    continue
                revision = self._revision
                if not await self._wait_until_due(self._stable_since + MEASUREMENT_DELAY_S, revision):
                    continue
                is_requested = self._request is not None
                block_count = await self._try_rebalance(revision)
                self._settled_revision = revision
                if is_requested:  # a request that arrived meanwhile gets the next iteration
                    self._resolve_request(block_count)
        finally:
            self._resolve_request(None)

    def _resolve_request(self, block_count: int | None) -> None:
        if self._request:
            self._request.set_result(block_count)
            self._request = None

    def _restart_timer(self, previous: RoutingResult | None, routes: RoutingResult | None) -> None:
        now = self._stable_since = get_loop_time()
        has_same_isls = previous and routes and all(map(np.array_equal, previous.graph, routes.graph, strict=True))
        if self._settled_revision == self._revision or not has_same_isls:
            self._deferred_since = now
        elif now >= self._deferred_since + MAX_DEFERRAL_S:
            self._deferred_since = now
            self._stable_since = now - REBALANCE_DELAY_S

    async def _wait_until_due(self, due_time: float, revision: int) -> bool:
        """Wait for `due_time` or a request, and then for an idle SM. Return False if `revision` became outdated."""
        while self._revision == revision and not self._request and get_loop_time() < due_time:
            if not await wait_for_event(self._wakeup_event, due_time - get_loop_time()):
                break
        await self._status_publisher.wait_until_idle()
        return self._revision == revision

    async def _try_rebalance(self, revision: int) -> int | None:
        try:
            return await self._rebalance(revision)
        except Exception as error:  # the current routes are valid, so the SM continues with them
            self._context.event_log.log_internal_error("rebalancing the routes", error)
            self._publish_failure(revision, f"internal error {error!r}")
            return 0

    async def _rebalance(self, revision: int) -> int | None:
        if self._routes is None:
            return 0
        try:
            plan = await asyncio.to_thread(_plan_rebalance, self._fabric, self._context.config, self._routes)
        except RoutingError as error:
            self._publish_failure(revision, str(error))
            return 0
        if self._revision != revision:
            return None
        if plan.would_change_sls:
            self._publish_quality("degraded", plan.ratios, "fresh routes would change the SL of live paths")
        elif plan.target is None:
            self._publish_quality("balanced", plan.ratios)
        elif not (self._is_enabled or self._request):
            self._publish_quality("degraded", plan.ratios, "rebalance_routes is FALSE")
        else:
            self._publish_quality("pending", plan.ratios)
            due_time = max(self._stable_since + REBALANCE_DELAY_S, self._grace_end_time)
            is_due = await self._wait_until_due(due_time, revision)
            block_count = await self._run_steps(plan, plan.target, revision) if is_due else None
            self._resolve_request(block_count)
            return block_count
        return 0

    async def _run_steps(self, plan: RebalancePlan, target: RoutingResult, revision: int) -> int | None:
        self._publish_quality("rebalancing", plan.ratios)
        start_time = get_loop_time()
        for step in plan.steps:
            if self._routes is None or self._routes.lfts is target.lfts:
                break
            step_routes = await asyncio.to_thread(rebalance.apply_step, self._fabric, self._routes, target, step)
            await self._status_publisher.wait_until_idle()
            if self._revision != revision:
                return None
            next_step_time = get_loop_time() + step.block_count / MAX_BLOCKS_PER_S
            self._step_routes = step_routes
            self._status_publisher.set_busy()
            self._context.wakeup_event.set()
            await self._status_publisher.wait_until_idle()
            await asyncio.sleep(next_step_time - get_loop_time())
            if self._revision != revision:
                return None
        block_count = sum(step.block_count for step in plan.steps)
        self._publish_quality("balanced", plan.target_ratios)
        self._context.event_log.publish(Rebalanced(get_loop_time() - start_time, block_count, *plan.ratios))
        return block_count

    def _publish_quality(self, state: RouteState, ratios: QualityRatios, reason: str | None = None) -> None:
        self._status_publisher.set_route_quality(RouteQuality(state, ratios.max_link_load, ratios.bisection, reason))

    def _publish_failure(self, revision: int, reason: str) -> None:
        if self._revision == revision:
            self._status_publisher.set_route_quality(RouteQuality("degraded", reason=reason))


def _plan_rebalance(fabric: Fabric, config: Configuration, routes: RoutingResult) -> RebalancePlan:
    """Resolves the lazy import in the worker thread."""
    return rebalance.plan_rebalance(fabric, config, routes)


def _are_same_routes(first: RoutingResult | None, second: RoutingResult | None) -> bool:
    """LFT arrays are copied on write, so identity suffices."""
    return bool(first and second and first.lfts is second.lfts and first.graph is second.graph)
