"""Renders a report for a terminal. Log content is always rendered as `Text`, never as markup."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ibweave.log_analyzer.report import Finding, Report
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING
from ibweave.util.formatting import format_count, format_list

MAX_CHANGES = 20
MAX_LOCATIONS = 20

_STYLES = {ERROR: "bold red", WARNING: "bold yellow", INFO: "bold green"}


def render_report(report: Report) -> Iterator[RenderableType]:
    for finding in report.findings:
        yield Text.assemble((finding.severity.upper(), _STYLES[finding.severity]), " ", (finding.summary, "bold"))
        yield from _render_table(list(_format_details(finding)))
    if report.timeline:
        yield Text("SM states", "bold")
        yield from _render_table(list(_format_timeline(report)))
    if report.busiest and report.busiest[0].count > 1:
        yield Text("Most frequent messages", "bold")
        yield from _render_table([(f"{entry.share:4.0%} {entry.count:>9,}", entry.message) for entry in report.busiest])
    for note in report.notes:
        yield Text(f"Note: {note}.")
    severity_counts = Counter(finding.severity for finding in report.findings)
    problem_counts = (
        f"{format_count(severity_counts[ERROR], 'error')} and {format_count(severity_counts[WARNING], 'warning')}"
    )
    yield Text(f"{problem_counts} in {format_count(report.records, 'message')}.")


def _format_details(finding: Finding) -> Iterator[tuple[str, str]]:
    if finding.first or finding.codes or finding.count > 1:
        time_range = " to ".join(dict.fromkeys(filter(None, [finding.first, finding.last])))
        codes = f"codes {' '.join(finding.codes)}" if finding.codes else ""
        yield "Seen", "; ".join(filter(None, [format_count(finding.count, "time"), time_range, codes]))
    if any(location not in finding.summary for location in finding.places) and len(finding.places) > 1:
        yield (
            "Where",
            format_list((f"{location} ({count:,})" for location, count in finding.places.items()), MAX_LOCATIONS),
        )
    if finding.cause:
        yield "Cause" if finding.settled else "Cause (unsettled)", finding.cause
    if finding.advice not in ("", "No action required."):
        yield "Next", finding.advice
    for follow_on in finding.follow_ons:
        yield "Led to", f"{follow_on.summary} ({format_count(follow_on.count, 'time')})"
    for index, line in enumerate(finding.evidence if finding.severity is not INFO else finding.evidence[:2]):
        yield "" if index else "Evidence", line


def _format_timeline(report: Report) -> Iterator[tuple[str, str]]:
    has_several_sms = len({change.manager for change in report.timeline}) > 1
    if (omitted_count := len(report.timeline) - MAX_CHANGES) > 0:
        yield "", f"({format_count(omitted_count, 'earlier change')}; see --json)"
    for change in report.timeline[-MAX_CHANGES:]:
        yield change.time or "", f"{change.state} ({change.manager})" if has_several_sms else change.state
    for gap in report.gaps[-MAX_CHANGES:]:
        yield "No master", f"from {gap.start or '?'}" + ("" if gap.seconds is None else f", for {gap.seconds:,} s")


def _render_table(rows: list[tuple[str, str]]) -> Iterator[RenderableType]:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(label), Text(text))
    yield Padding(table, (0, 0, 1, 2), expand=False)
