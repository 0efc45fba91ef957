"""The overlay: LFT entries that jobs *pin* over the base routes, at the switches that their flows cross."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.jobs.flows import TrafficBuilder
from ibweave.routing.jobs.job import Job, JobShare
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import pad_to_shape
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import NO_ROUTE
lazy from ibweave.routing.jobs.merge import merge_pins


class Pins(NamedTuple):
    lids: Ints
    rows: Rows  # the output port by [index into `lids`, switch], or NO_ROUTE where the base routes apply


class PinnedJob(NamedTuple):
    job: Job
    pins: Pins
    prediction: JobShare | None  # None for a job whose routes were adopted from the switches, until it is evaluated


def is_tunable(routes: RoutingResult) -> bool:
    """Without a turn model, as on several VLs, no rule says which routes are safe. Routes from a file are binding."""
    is_loop_free = routes.verification is not None and routes.verification.is_valid
    return routes.turn_model is not None and is_loop_free and routes.engine != "file"


def adopt_jobs(fabric: Fabric, base: RoutingResult, jobs: Iterable[Job], current_lfts: Rows) -> tuple[PinnedJob, ...]:
    """Pin the rows of `current_lfts`, as read from the switches, that `base` did not import for the LIDs of `jobs`."""
    builder = TrafficBuilder(fabric, base)
    current_lfts = pad_to_shape(current_lfts[: len(base.lfts)], base.lfts.shape, NO_ROUTE)
    adopted = []
    for job in jobs:
        lids = np.setdiff1d(builder.find_lids(job), [NONE])
        lids = lids[(current_lfts[lids] != base.lfts[lids]).any(axis=1)]
        adopted.append(PinnedJob(job, Pins(lids, current_lfts[lids]), None))
    return tuple(adopted)


def overlay_pins(base: RoutingResult, all_pins: Iterable[Pins]) -> Rows:
    """Return the LFTs of `base` with each pinned entry that its links and turn model allow."""
    all_pins = [pins for pins in all_pins if len(pins.lids)]
    if not (all_pins and base.turn_model and is_tunable(base)):
        return base.lfts
    lfts = base.lfts.copy()
    rank = base.turn_model.get_active_ranks(base.graph)
    for pins in all_pins:
        merge_pins(base.graph.remote_switch, rank, base.lfts, pins.lids, pins.rows, lfts)
    return lfts


def apply_pins(base: VerifiedRoutes, jobs: Iterable[PinnedJob], previous: RoutingResult | None) -> VerifiedRoutes:
    """Return `base` with the pins of `jobs`. Verification reads only the rows that differ from `previous`."""
    lfts = overlay_pins(base.result, (job.pins for job in jobs))
    if lfts is base.result.lfts:
        return base
    return VerifiedRoutes(base.fabric, replace(base.result, lfts=lfts), previous or base.result)


def have_same_pins(old_jobs: Sequence[PinnedJob], new_jobs: Sequence[PinnedJob]) -> bool:
    """Return whether the jobs, their predictions and their pins are all equal."""
    return len(old_jobs) == len(new_jobs) and all(
        old.prediction == new.prediction
        and np.array_equal(old.pins.lids, new.pins.lids)
        and np.array_equal(old.pins.rows, new.pins.rows)
        for old, new in zip(old_jobs, new_jobs, strict=True)
    )
