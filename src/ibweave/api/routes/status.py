"""Endpoints for the SM's status and event log. They work in every SM state, and during bring-up."""

import asyncio
import time
from functools import cache
from importlib import metadata
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.api.routes.drains import build_drain_records
from ibweave.api.routes.rebalance import build_quality_record
from ibweave.api.topology_view import TopologyView
from ibweave.events import ErrorCode, LogEntry, Severity
from ibweave.events.types import ActiveAlarm
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import SMInfo, SMState

MAX_ALARMS_PER_CODE = 50
MAX_LISTED_DOWN_LINKS = 10
EVENT_POLL_INTERVAL_S = 0.05

STATE_NAMES: dict[int, Any] = {state: state.name.lower() for state in SMState}


class StatusQuery(Struct, forbid_unknown_fields=True):
    all: Annotated[bool, Meta(description="Return every alarm, instead of the first 50 per code.")] = False


class EventQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, description="The `last` of the previous response.")] = 0
    wait: Annotated[float, Meta(ge=0, le=60, description="Seconds to wait if there are no new events.")] = 0


@cache
def get_version() -> str:
    return metadata.version("ibweave")


async def get_status(api_context: ApiContext, query: StatusQuery) -> models.Status:
    """Return the SM state, the master, the health of the fabric, and the active alarms."""
    local_sm_info, all_sm_info = await api_context.run_in_sm_loop(_get_sm_info(api_context))
    sm_status = api_context.status_publisher.current
    topology_view = api_context.get_topology_view_or_none(sm_status)
    alarms_by_code: dict[ErrorCode, list[ActiveAlarm]] = {}
    for alarm in sm_status.alarms:
        alarms_by_code.setdefault(alarm.code, []).append(alarm)
    codes = sorted(alarms_by_code, key=lambda code: (list(Severity).index(code.severity), code.number))
    limit = None if query.all else MAX_ALARMS_PER_CODE
    is_operational = sm_status.unresolved_faults == () or sm_status.state == SMState.STANDBY
    managers = [
        models.ManagerInfo(
            format_guid(info.guid),
            topology_view.get_node_name(info.guid) if topology_view else None,
            STATE_NAMES[sm_status.state] if info.guid == local_sm_info.guid else STATE_NAMES.get(info.state, "unknown"),
            info.priority,
            info.guid == local_sm_info.guid,
        )
        for info in all_sm_info
    ]
    return models.Status(
        healthy=is_operational and all(code.severity == Severity.INFO for code in codes),
        state=STATE_NAMES[sm_status.state],
        summary=sm_status.format_summary(),
        stage=sm_status.stage if sm_status.unresolved_faults is None and not sm_status.is_passive else None,
        simulated=api_context.service.simulator is not None,
        version=get_version(),
        uptime_s=round(time.monotonic() - api_context.start_time, 1),
        master=format_guid(guid) if (guid := sm_status.master_guid) else None,
        managers=sorted(managers, key=lambda manager: (manager.state != "master", -manager.priority)),
        fabric=_compute_totals(topology_view) if topology_view else None,
        repairs=sm_status.repair_count,
        last_repair_ms=round(sm_status.last_repair_s * 1000, 1) if sm_status.repair_count else None,
        route_quality=build_quality_record(sm_status),
        left_out=list(sm_status.unresolved_faults or ())[:limit],
        drains=build_drain_records(topology_view, api_context.runtime_config.drains),
        copies=await api_context.run_in_sm_loop(_get_copies(api_context)),
        finding_counts={str(code): len(alarms_by_code[code]) for code in codes},
        findings=[
            _build_event_record(alarm, topology_view) for code in codes for alarm in alarms_by_code[code][:limit]
        ],
    )


async def list_events(api_context: ApiContext, query: EventQuery) -> models.Events:
    """List recent log entries; with `wait`, long-poll. An `after` from before a restart returns all entries."""
    deadline = time.monotonic() + query.wait
    while True:
        entries = api_context.event_log.get_history(query.after - 1)
        after = query.after if entries else 0
        new_entries = (
            [entry for entry in entries if entry.serial > after] if entries else api_context.event_log.get_history()
        )
        if new_entries or time.monotonic() >= deadline:
            missed_count = new_entries[0].serial - after - 1 if new_entries and after else 0
            topology_view = api_context.get_topology_view_or_none() if new_entries else None
            return models.Events(
                [_build_event_record(entry, topology_view) for entry in new_entries],
                new_entries[-1].serial if new_entries else after,
                missed_count,
            )
        await asyncio.sleep(EVENT_POLL_INTERVAL_S)


async def _get_sm_info(api_context: ApiContext) -> tuple[SMInfo, list[SMInfo]]:
    return api_context.sm.get_local_sm_info(), api_context.sm.get_all_sm_info()


async def _get_copies(api_context: ApiContext) -> models.Copies:
    return models.Copies(*api_context.runtime_config.store.get_durability())


def _compute_totals(topology_view: TopologyView) -> models.Totals:
    fabric = topology_view.fabric
    routes = topology_view.snapshot.routes
    down_links = np.flatnonzero(~topology_view.connected)
    down_ca_links = down_links[~fabric.is_switch_port(topology_view.layout.remote_ports[down_links])]
    return models.Totals(
        len(fabric.get_ca_ports()),
        len(fabric.get_present_switches()),
        int(topology_view.connected.sum()),
        len(down_links),
        [topology_view.format_link(link) for link in down_ca_links[:MAX_LISTED_DOWN_LINKS]],
        routes.engine if routes else None,
    )


def _build_event_record(entry: LogEntry | ActiveAlarm, topology_view: TopologyView | None) -> models.Event:
    code = entry.code
    code_fields = (str(code), code.title, code.advice) if code else (None, None, None)
    severity = code.severity if code else Severity.INFO
    ports = topology_view.find_ports(entry.ports) if topology_view else ()
    serial, start_time = (entry.serial, entry.time) if isinstance(entry, LogEntry) else (0, entry.since)
    return models.Event(serial, start_time, severity.value, entry.text, ports, *code_fields)
