"""Endpoints that tune routes for jobs, and show the share of link rate that a flow model predicts for each."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Annotated

from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.api.routes.control import APPLY_TIMEOUT_S, apply_change
from ibweave.api.topology_view import TopologyView
from ibweave.events.types import PortId
from ibweave.routing.jobs.job import NO_PORT, JobShare
from ibweave.routing.jobs.specification import JobName, JobSpecification, build_job
from ibweave.runtime_config.jobs import DEFAULT_LIFETIME_S, MAX_LIFETIME_S, JobEntry
from ibweave.util.formatting import escape_control_characters, format_count


class AddJobRequest(JobSpecification):
    """`hosts` is a host list, or an array of them, in rank order. The job expires after `lifetime_s`."""

    lifetime_s: Annotated[int, Meta(ge=1, le=MAX_LIFETIME_S)] = DEFAULT_LIFETIME_S


class RemoveJobRequest(Struct, forbid_unknown_fields=True):
    name: JobName


def list_jobs(api_context: ApiContext) -> list[models.Job]:
    """List the jobs, oldest first, with their predicted shares of link rate."""
    topology_view = api_context.get_topology_view()
    return [_build_job_record(topology_view, entry) for entry in api_context.runtime_config.list_jobs()]


async def add_job(api_context: ApiContext, request: AddJobRequest) -> models.Job:
    """Tune routes for a job, replacing any job of the same name. Responds once the LFTs are programmed."""
    topology_view = api_context.get_topology_view()
    runtime_config = api_context.runtime_config
    job = await asyncio.to_thread(build_job, topology_view.fabric, topology_view.layout.name_index, request)

    def find_entry() -> JobEntry | None:
        return next((entry for entry in runtime_config.list_jobs() if entry.job == job), None)

    def is_settled(shares: Mapping[str, JobShare]) -> bool:
        return (job.name in shares and shares[job.name].job == job) or not find_entry()

    async def commit_change() -> None:
        await runtime_config.add_job(job, escape_control_characters(request.host_list), request.lifetime_s)
        api_context.event_log.log_info(f"Added job {job.name}, with {format_count(len(job.hosts), 'host')}")

    copies = await apply_change(api_context, commit_change)
    await api_context.run_in_sm_loop(_wait_for_routes(api_context, is_settled))
    if not (entry := find_entry()):
        cause = f"Job {job.name} was removed, was replaced or expired before its routes were programmed"
        raise ApiError(HTTPStatus.CONFLICT, cause, "See `ibweave jobs`")
    record = _build_job_record(api_context.get_topology_view(), entry)
    record.copies = copies
    return record


async def remove_job(api_context: ApiContext, request: RemoveJobRequest) -> models.ActionResult:
    """Remove a job. Responds once its routes are released."""
    message = f"Removed job {request.name}"

    def is_settled(shares: Mapping[str, JobShare]) -> bool:
        return request.name not in shares or any(job.name == request.name for job in api_context.sm.jobs)

    async def commit_change() -> None:
        await api_context.runtime_config.remove_job(request.name)
        api_context.event_log.log_info(message)

    copies = await apply_change(api_context, commit_change)
    await api_context.run_in_sm_loop(_wait_for_routes(api_context, is_settled))
    return models.ActionResult(message, copies)


async def _wait_for_routes(api_context: ApiContext, is_settled: Callable[[Mapping[str, JobShare]], bool]) -> None:
    publisher = api_context.status_publisher
    try:
        async with asyncio.timeout(APPLY_TIMEOUT_S):
            await publisher.wait_until(
                lambda: not (snapshot := publisher.current.snapshot) or is_settled(snapshot.job_shares)
            )
    except TimeoutError:
        cause = f"The change is saved, but its routes are not in the switches after {APPLY_TIMEOUT_S:.0f} s"
        raise ApiError(HTTPStatus.GATEWAY_TIMEOUT, cause, "See `ibweave jobs` and `ibweave status`") from None
    if not publisher.current.snapshot:
        raise api_context.create_unavailable_error()


def _build_job_record(topology_view: TopologyView, entry: JobEntry) -> models.Job:
    job = entry.job
    guids = [guid for rails in job.hosts for guid in rails if guid != NO_PORT]
    record = models.Job(
        name=job.name,
        hosts=entry.host_list,
        pattern=job.pattern,
        host_count=len(job.hosts),
        port_count=len(guids),
        absent_port_count=sum(guid not in topology_view.port_by_guid for guid in guids),
        added_at=entry.added_at,
        expires_at=entry.expires_at,
    )
    if (share := topology_view.snapshot.job_shares.get(job.name)) and share.job == job:
        record.state = "tuned" if share.is_tunable else "untuned"
        record.share = share.share
        for port in topology_view.find_ports([PortId(*share.bottleneck)] if share.bottleneck else []):
            record.bottleneck = topology_view.fabric.format_link(port)
    return record
