"""The reports of `ibweave plan`, each as data for --json and as lines of text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.parsers.routing_files import parse_lft_dump
from ibweave.fabric.builder import assign_sequential_lids
from ibweave.fabric.levels import compute_hop_counts
from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import resolve_names
from ibweave.routing.analysis.cabling_check import find_cabling_anomalies
from ibweave.routing.analysis.engine_comparison import (
    EngineMetrics,
    build_result_from_dump,
    compare_engines,
    compute_engine_metrics,
)
from ibweave.routing.analysis.failure_impact import FailureResult, rank_critical_links, simulate_failure
from ibweave.routing.analysis.host_order import list_hosts_in_rank_order
from ibweave.routing.analysis.link_load_svg import render_link_loads
from ibweave.routing.api import plan_routes
from ibweave.routing.jobs.specification import read_jobs_file
from ibweave.routing.jobs.tuning import plan_jobs
from ibweave.routing.model.result import RoutingError, RoutingResult
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.files import read_text, replace_file
from ibweave.util.formatting import escape_control_characters, format_count, format_list
from ibweave.wire.smp import LIDS_PER_BLOCK, MAX_HOPS

SUMMARY_LABELS = {
    "engine": "engine",
    "lanes": "lanes",
    "switches": "switches",
    "hosts": "host ports",
    "unreachable": "routes missing between hosts",
    "switch_unreachable": "routes missing to or from switches",
    "credit_loop": "credit loop",
    "max_link_routes": "host pairs on the busiest link",
    "bisection": "bisection (share of link rate)",
    "mean_hops": "mean hops between switches",
}
COMPARISON_LABELS = {
    "engine": "engine",
    "lanes": "lanes",
    "credit_loop": "credit loop",
    "bisection": "bisection",
    "max_link_routes": "busiest link",
    "mean_hops": "mean hops",
    "seconds": "seconds",
}


class Report(NamedTuple):
    data: object
    lines: list[str]


def print_warning(text: str) -> None:
    click.echo(f"Warning: {escape_control_characters(text)}", err=True)


class OfflinePlanner:
    """Routes and reports for a fabric, after removing the links and nodes in `cuts`."""

    def __init__(self, fabric: Fabric, config: Configuration, cuts: Sequence[str]) -> None:
        if not len(fabric.switches):
            raise OperatorError("FABRIC has no switch, so there is nothing to route", "Use a topology with a switch")
        fabric.names = config.names
        _check_hop_limit(fabric)
        cut_targets = [match for text in cuts for match in resolve_names(fabric, text)]
        assign_sequential_lids(fabric)  # the file's LIDs only name nodes: they may be sparse, missing or duplicated
        self._intact_fabric = fabric
        self._config = config
        self._failure = self._simulate_cuts(cut_targets) if cuts else None
        self._fabric = self._failure.fabric if self._failure else fabric
        self._shown_routes: RoutingResult | None = None  # for --svg, if not the computed ones

    def report_summary(self) -> Report:
        after = compute_engine_metrics(self._routes)
        if not self._failure:
            return Report(after, _format_metrics(after))
        before = compute_engine_metrics(self._intact_routes)
        cut_off = list(map(self._intact_fabric.format_port, self._failure.disconnected_ports.tolist()))
        changed = (self._intact_routes.lfts != self._routes.lfts)[:, self._routes.graph.component != NONE]
        block_count = int(changed.reshape(len(changed) // LIDS_PER_BLOCK, LIDS_PER_BLOCK, -1).any(axis=1).sum())
        lines = [
            *_format_metrics(before, after, headings=("before", "after")),
            "",
            f"{format_count(len(cut_off), 'host port')} cut off: {format_list(cut_off)}"
            if cut_off
            else "No host is cut off.",
            f"The repair changes {format_count(block_count, 'LFT block')}.",
        ]
        return Report({"before": before, "after": after, "cut_off": cut_off, "blocks_changed": block_count}, lines)

    def report_comparison(self) -> Report:
        rows = compare_engines(self._fabric, self._config)
        cells = [[row.get(key) for key in COMPARISON_LABELS] for row in rows]
        rejections = [row["refusal"] for row in rows if "refusal" in row]
        lines = _format_table([list(COMPARISON_LABELS.values()), *cells])
        if rejections:
            lines += ["", *rejections]
        return Report(rows, lines)

    def report_critical_links(self, count: int) -> Report:
        with _convert_routing_errors():
            impacts = rank_critical_links(self._fabric, self._config, self._routes, count)
        names = [self._fabric.format_link(impact.port) for impact in impacts]
        rows = [{"cable": name, **impact._asdict()} for name, impact in zip(names, impacts, strict=True)]
        for row in rows:
            del row["port"]
        lines = _format_table(
            [("hosts cut off", "pairs rerouted", "busiest link after"), *(impact[1:] for impact in impacts)], 0
        )
        return Report(rows, [f"{line}  {name}" for line, name in zip(lines, ["cable", *names], strict=True)])

    def report_cabling(self) -> Report:
        anomalies = find_cabling_anomalies(self._fabric, self._routes)
        lines = [f"{kind + ':':<11}{text}" for kind, text in anomalies] or ["No cabling anomalies found."]
        return Report([anomaly._asdict() for anomaly in anomalies], lines)

    def report_dump(self, path: Path) -> Report:
        dumps = parse_lft_dump(read_text(path), path)
        if not dumps.keys() & set(self._fabric.node_guid.tolist()):
            raise FileError(path, None, "has no switch of this fabric", "Use the topology that it was dumped from")
        dumped_guids = np.concatenate([dump.port_guids for dump in dumps.values()])
        end_ports = self._fabric.get_end_ports()
        if not dumped_guids.any():
            raise FileError(path, None, "has no port GUIDs for its LIDs", "Dump the LFTs with port GUIDs")
        if len(unknown := end_ports[~np.isin(self._fabric.port_guid[end_ports], np.unique(dumped_guids))]):
            names = format_list(map(self._fabric.format_port, unknown.tolist()))
            print_warning(f"{path} lacks the GUID of {format_count(len(unknown), 'port')}: {names}")
        self._shown_routes = _print_warnings(build_result_from_dump(self._routes, self._fabric, dumps))
        dump_metrics, computed_metrics = (
            compute_engine_metrics(self._shown_routes),
            compute_engine_metrics(self._routes),
        )
        return Report({"dump": dump_metrics, "ours": computed_metrics}, _format_metrics(dump_metrics, computed_metrics))

    def report_host_order(self) -> Report:
        entries = list_hosts_in_rank_order(self._fabric, self._routes)
        lines = dict.fromkeys(
            entry.host or f"# port {entry.port_guid} has no host name in its NodeDescription" for entry in entries
        )
        return Report([entry._asdict() for entry in entries], list(lines))

    def report_jobs(self, path: Path) -> Report:
        jobs = read_jobs_file(path, self._intact_fabric)
        with _convert_routing_errors():
            job_plan = plan_jobs(self._fabric, self._routes, jobs)
        if not all(share.is_tunable for share in job_plan.shares_after.values()):
            print_warning(f"The routes of the engine {self._routes.engine} cannot be tuned for jobs")
        self._shown_routes = job_plan.routes
        before = [job_plan.shares_before[job.name].share for job in jobs]
        after = [job_plan.shares_after[job.name].share for job in jobs]
        headings = "name", "pattern", "hosts", "before", "after"
        rows = [
            (job.name, job.pattern, len(job.hosts), *shares) for job, *shares in zip(jobs, before, after, strict=True)
        ]
        records = [dict(zip(headings, row, strict=True)) for row in rows]
        return Report(
            {"jobs": records, "mean_before": fmean(before), "mean_after": fmean(after)},
            [
                *_format_table([headings, *rows, ("mean", "", "", fmean(before), fmean(after))], 2),
                "Shares of link rate, from a flow model with all jobs running at once.",
            ],
        )

    def write_svg(self, path: Path) -> None:
        try:
            replace_file(path, render_link_loads(self._fabric, self._shown_routes or self._routes).encode())
        except OSError as error:
            raise FileError(path, None, f"cannot be written ({error.strerror})", "Check the path") from error

    @property
    def _routes(self) -> RoutingResult:
        return self._failure.routes if self._failure else self._intact_routes

    @cached_property
    def _intact_routes(self) -> RoutingResult:
        with _convert_routing_errors():
            return _print_warnings(plan_routes(self._intact_fabric, self._config, self._intact_fabric.present))

    def _simulate_cuts(self, cut_targets: Sequence[tuple[int, int]]) -> FailureResult:
        fabric = self._intact_fabric
        nodes, ports = np.array(cut_targets, np.int64).T
        is_link = (ports != NONE) & (fabric.port_number[ports] > 0)
        for port in ports[is_link & (fabric.peer[ports] == NONE)].tolist():
            raise OperatorError(f"{fabric.format_port(port)} has no link", "Specify a connected port in --cut")
        with _convert_routing_errors():
            failure = simulate_failure(fabric, self._config, self._intact_routes, ports[is_link], nodes[~is_link])
        _print_warnings(failure.routes, self._intact_routes.warnings)
        return failure


def _check_hop_limit(fabric: Fabric) -> None:
    ports = fabric.get_linked_ports()
    hops = compute_hop_counts(fabric, fabric.port_node[[fabric.origin]], ports, fabric.peer[ports])
    if hops.max() > MAX_HOPS:
        farthest_node = fabric.format_port(fabric.first_port[hops.argmax()])
        cause = f"{farthest_node} is {hops.max():,} hops from the SM on {fabric.format_port(fabric.origin)}"
        raise OperatorError(cause, f"A directed route has at most {MAX_HOPS} hops: add links that shorten the path")


@contextmanager
def _convert_routing_errors() -> Iterator[None]:
    try:
        yield
    except RoutingError as error:
        raise OperatorError(str(error), "Specify another routing_engine, or remove no_fallback") from error


def _print_warnings(routes: RoutingResult, printed: Sequence[str] = ()) -> RoutingResult:
    for text in routes.warnings:
        if text not in printed:
            print_warning(text)
    return routes


def _format_metrics(*columns: EngineMetrics, headings: Sequence[str] = ()) -> list[str]:
    rows = [[label, *(column[key] for column in columns)] for key, label in SUMMARY_LABELS.items()]
    return _format_table([["", *headings], *rows] if headings else rows)


def _format_table(rows: Iterable[Sequence[object]], left_aligned_count: int = 1) -> list[str]:
    cells = [list(map(_format_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < left_aligned_count else cell.rjust(widths[i]) for i, cell in enumerate(row)
        )
        for row in cells
    ]


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)
