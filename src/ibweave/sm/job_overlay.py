"""Tunes routes for jobs in the background, and overlays the result on the base routes of each pass."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ibweave.routing.jobs.job import Job, JobShare
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.sm.context import SmContext
from ibweave.util.arrays import Rows
lazy from ibweave.routing.jobs.pins import adopt_jobs, apply_pins, have_same_pins
lazy from ibweave.routing.jobs.tuning import tune_jobs

if TYPE_CHECKING:
    from ibweave.routing.jobs.pins import PinnedJob


class JobOverlay:
    """A pass never waits for tuning: it applies the latest pins, less those that its base routes prohibit."""

    def __init__(self, context: SmContext, get_jobs: Callable[[], tuple[Job, ...]]) -> None:
        self._context = context
        self._get_jobs = get_jobs
        self.has_changes = False  # the next `apply_pins` has new pins or shares
        self.has_applied_changes = False  # the last `apply_pins` had, so its writes are no repair
        self.shares: Mapping[str, JobShare] = {}  # for the routes that `apply_pins` returned last
        self._pinned_jobs: tuple[PinnedJob, ...] = ()
        self._base: VerifiedRoutes | None = None
        self._overlaid: RoutingResult | None = None
        self._tuned_base: RoutingResult | None = None
        self._tuned_jobs: tuple[Job, ...] = ()
        self._tuning_requested = asyncio.Event()

    def start_tuning(self) -> None:
        """Call when idle."""
        self._tuning_requested.set()

    async def run(self) -> None:
        """Run until cancelled."""
        stop_event = threading.Event()
        try:
            while True:
                await self._tuning_requested.wait()
                self._tuning_requested.clear()
                if self._base and self._needs_tuning(self._base.result):
                    await self._tune_jobs(self._base, stop_event)
        finally:
            stop_event.set()

    async def apply_pins(self, base: VerifiedRoutes | None, inherited_lfts: Rows | None) -> VerifiedRoutes | None:
        """Return the routes to write. The jobs' entries in `inherited_lfts`, the previous master's LFTs, are kept."""
        is_same_graph = bool(base and self._base and base.result.graph is self._base.result.graph)
        self.has_applied_changes = self.has_changes and is_same_graph
        self.has_changes = False
        self._base = base
        if base is None:
            return None
        if inherited_lfts is not None and (jobs := self._get_jobs()):
            self._pinned_jobs = adopt_jobs(base.fabric, base.result, jobs, inherited_lfts)
        routes, pinned_jobs = base, self._pinned_jobs
        try:
            if pinned_jobs:
                routes = await asyncio.to_thread(apply_pins, base, pinned_jobs, self._overlaid)
        except Exception as error:
            self._context.event_log.log_internal_error("applying the routes of jobs", error)
            pinned_jobs = self._pinned_jobs = ()
        self._overlaid = routes.result
        self.shares = {pinned.job.name: pinned.prediction for pinned in pinned_jobs if pinned.prediction}
        return routes

    def _needs_tuning(self, base: RoutingResult) -> bool:
        jobs, tuned_base = self._get_jobs(), self._tuned_base
        if not (jobs or self._pinned_jobs):
            return False
        if tuned_base is None or jobs != self._tuned_jobs:
            return True
        return base.lfts is not tuned_base.lfts or base.graph is not tuned_base.graph

    async def _tune_jobs(self, base: VerifiedRoutes, stop_event: threading.Event) -> None:
        jobs, previous, previous_base = self._get_jobs(), self._pinned_jobs, self._tuned_base
        self._tuned_jobs, self._tuned_base = jobs, base.result  # even on failure, which would only repeat
        try:
            # The lambda resolves the lazy import, which loads kernels, in the thread.
            tuned = await asyncio.to_thread(
                lambda: tune_jobs(base.fabric, base.result, jobs, previous, previous_base, stop_event)
            )
        except Exception as error:
            self._context.event_log.log_internal_error("tuning the routes of jobs", error)
            tuned = tuple(pinned for pinned in previous if pinned.job in jobs)
        if not have_same_pins(previous, tuned):
            self._pinned_jobs = tuned
            self.has_changes = True
            self._context.wakeup_event.set()
