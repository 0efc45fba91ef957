"""Builds the report: findings in descending severity. The dataclass field names are the keys of `--json`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ibweave.events import Severity
from ibweave.log_analyzer.aggregation import EventAggregate
from ibweave.log_analyzer.correlation import correlate_aggregates
from ibweave.log_analyzer.location_names import ROUTE_PREFIX, LocationResolver
from ibweave.log_analyzer.reader import LogAnalyzer
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, IncidentStatistics, Rule
from ibweave.log_analyzer.timeline import MASTER_STATES, MasterlessInterval, Timeline
from ibweave.util.formatting import escape_control_characters, format_count, format_list

MAX_FINDINGS_PER_RULE = 10  # further locations share one additional finding
MAX_SUMMARY_LOCATIONS = 3
MAX_SUMMARY_LOCATION_WIDTH = 100
LONG_GAP_S = 30
MIN_NOISE_FRACTION = 0.8
MIN_NOISE_COUNT = 20
FREQUENT_MESSAGE_COUNT = 5

_SEVERITY_ORDER = [ERROR, WARNING, INFO]
_NOISE_SUBJECTS = {1: "One debug message makes", 2: "Two debug messages make", 3: "Three debug messages make"}
_PLACEHOLDER_DEFAULTS = {
    "request": "SMP",
    "failed_engine": "not named in the log",
    "where": "an unidentified port",
}


@dataclass
class Finding:
    rule: str
    severity: Severity
    summary: str
    cause: str
    advice: str
    count: int = 1
    codes: list[str] = field(default_factory=list)
    settled: bool = True
    first: str | None = None
    last: str | None = None
    places: dict[str, int] = field(default_factory=dict)  # event count by location
    evidence: list[str] = field(default_factory=list)
    follow_ons: list[Finding] = field(default_factory=list)


@dataclass
class StateChange:
    time: str | None
    manager: str
    state: str


@dataclass
class MasterGap:
    start: str | None
    end: str | None
    seconds: int | None


@dataclass
class FrequentMessage:
    message: str
    count: int
    share: float


@dataclass
class Report:
    findings: list[Finding]
    timeline: list[StateChange]
    gaps: list[MasterGap]
    busiest: list[FrequentMessage]
    records: int
    notes: list[str]


def build_report(analyzer: LogAnalyzer, notes: list[str]) -> Report:
    findings = _build_findings(correlate_aggregates(analyzer), analyzer)
    gaps = [gap for gap in analyzer.timeline.find_gaps() if gap.end or not gap.planned]
    findings += _build_gap_findings(gaps)
    if all(finding.severity is not ERROR for finding in findings):  # an error already says why the subnet is not up
        findings += _build_stall_findings(analyzer.timeline)
    findings += _build_overview_findings(analyzer, healthy=all(finding.severity is INFO for finding in findings))
    findings.sort(key=lambda finding: _SEVERITY_ORDER.index(finding.severity))
    origin_warning = (
        any(aggregate.location.route for aggregate in analyzer.aggregates.values())
        and analyzer.locations.get_origin_warning()
    )
    most_frequent = analyzer.template_counts.most_common(FREQUENT_MESSAGE_COUNT)
    return Report(
        findings,
        [
            StateChange(change.timestamp.text or None, escape_control_characters(change.sm_name), change.state)
            for change in analyzer.timeline.get_transitions()
        ],
        [MasterGap(gap.start.text or None, (gap.end and gap.end.text) or None, gap.seconds) for gap in gaps],
        [
            FrequentMessage(escape_control_characters(template.text), count, round(count / analyzer.record_count, 3))
            for template, count in most_frequent
        ],
        analyzer.record_count,
        [escape_control_characters(note) for note in (*notes, origin_warning) if note],
    )


def _build_findings(
    aggregates: list[EventAggregate], analyzer: LogAnalyzer, as_follow_ons: bool = False
) -> list[Finding]:
    groups: defaultdict[Rule, dict[Hashable, list[EventAggregate]]] = defaultdict(dict)
    for aggregate in aggregates:
        by_location = groups[aggregate.rule]
        key = None
        if aggregate.rule.per_location and not as_follow_ons:
            key = analyzer.locations.get_identity(aggregate.location)
        if key not in by_location and len(by_location) >= MAX_FINDINGS_PER_RULE:
            key = None
        by_location.setdefault(key, []).append(aggregate)
    findings = [_build_finding(group, analyzer) for by_location in groups.values() for group in by_location.values()]
    return sorted(findings, key=lambda finding: (_SEVERITY_ORDER.index(finding.severity), -finding.count))


def _build_finding(aggregates: list[EventAggregate], analyzer: LogAnalyzer) -> Finding:
    aggregates = sorted(aggregates, key=lambda aggregate: aggregate.first)
    rule = aggregates[0].rule
    event_count = sum(aggregate.event_count for aggregate in aggregates)
    peak_count = max(aggregate.peak_count for aggregate in aggregates)
    first = aggregates[0].first
    last = max(aggregate.last for aggregate in aggregates)
    last_subnet_up = analyzer.timeline.last_subnet_up
    recovered = last_subnet_up is not None and last_subnet_up > last
    is_escalated = rule.escalate_if(IncidentStatistics(event_count, peak_count, recovered))

    consequences = [consequence for aggregate in aggregates for consequence in aggregate.consequences]
    follow_ons = _build_findings(consequences, analyzer, as_follow_ons=True)
    rank = _SEVERITY_ORDER.index(rule.severity)
    if is_escalated:
        rank -= 1
    ranks = [rank, *(_SEVERITY_ORDER.index(follow_on.severity) for follow_on in follow_ons)]
    codes = {code for aggregate in aggregates for code in aggregate.codes}
    codes.update(code for follow_on in follow_ons for code in follow_on.codes)

    location_counts: Counter[str] = Counter()
    for aggregate in aggregates:
        if name := escape_control_characters(analyzer.locations.format_location(aggregate.location)):
            location_counts[name] += aggregate.event_count
    placeholders = _resolve_placeholders(aggregates, list(location_counts), analyzer.locations)
    return Finding(
        rule.name,
        _SEVERITY_ORDER[min(ranks)],
        _format_sentence((is_escalated and rule.escalated_summary) or rule.summary, placeholders),
        _format_sentence(rule.cause, placeholders),
        _format_sentence(rule.advice, placeholders),
        event_count,
        sorted(codes),
        rule.is_conclusive,
        first.text or None,
        last.text or None,
        dict(location_counts),
        [escape_control_characters(line) for line in aggregates[0].evidence],
        follow_ons,
    )


def _resolve_placeholders(
    aggregates: list[EventAggregate], names: list[str], locations: LocationResolver
) -> dict[str, str]:
    """Return the value of each placeholder in the rule's texts."""
    placeholders = {
        placeholder: locations.expand_port_names(
            format_list({value: None for aggregate in aggregates for value in aggregate.values[placeholder]})
        )
        for placeholder in aggregates[0].rule.placeholders
    }
    if len(names) > 1 and len({locations.get_identity(aggregate.location) for aggregate in aggregates}) == 1:
        placeholders["where"] = locations.format_node(aggregates[0].location)
    else:
        placeholders["where"] = _format_locations(names)
    return {
        placeholder: text or _PLACEHOLDER_DEFAULTS.get(placeholder, "(not logged)")
        for placeholder, text in placeholders.items()
    }


def _format_locations(names: list[str]) -> str:
    prefix = ""
    if len(names) > 1 and all(name.startswith(ROUTE_PREFIX) for name in names):
        prefix, names = "the ports behind routes ", [name.removeprefix(ROUTE_PREFIX) for name in names]
    if len(names) > 1 and sum(map(len, names)) <= MAX_SUMMARY_LOCATION_WIDTH:
        return f"{prefix}{', '.join(names[:-1])} and {names[-1]}"
    return prefix + format_list(names, MAX_SUMMARY_LOCATIONS)


def _format_sentence(template: str, placeholders: dict[str, str]) -> str:
    text = escape_control_characters(template.format_map(placeholders))
    return f"{text}." if text and not text.endswith(".") else text


def _build_gap_findings(gaps: list[MasterlessInterval]) -> Iterator[Finding]:
    if not (unplanned := [gap for gap in gaps if not gap.planned]):
        return
    longest_s = max((gap.seconds or 0) for gap in unplanned)
    all_ended = all(gap.end for gap in unplanned)
    extent = f" for up to {longest_s:,} s" if longest_s else " temporarily"
    extent = extent if all_ended else ", and none had taken over by the end of the log"
    yield Finding(
        "no-master",
        WARNING if longest_s > LONG_GAP_S or not all_ended else INFO,
        f"The subnet had no master SM{extent}.",
        "The master stopped logging without a shutdown, or handed over to an SM that did not become master. Existing "
        "traffic continues meanwhile, but new ports are not configured and SA queries fail.",
        "Determine why the master stopped. A standby with a shorter sminfo_polling_timeout takes over sooner.",
        len(unplanned),
        first=unplanned[0].start.text or None,
        last=(unplanned[-1].end or unplanned[-1].start).text or None,
    )


def _build_stall_findings(timeline: Timeline) -> Iterator[Finding]:
    if not (stalls := timeline.find_stalled_bring_ups()):
        return
    longest_minutes = round(max(end.seconds - start.seconds for start, end in stalls) / 60)
    has_recovered = timeline.last_subnet_up is not None and timeline.last_subnet_up > stalls[-1].end
    yield Finding(
        "never-up",
        WARNING if has_recovered else ERROR,
        f"The SM was master for {format_count(longest_minutes, 'minute')} with no SUBNET UP.",
        "No sweep completed, so new ports stay in Init. Each trap 128 from a flapping link restarts the sweep, and a "
        "slow routing engine delays it.",
        "Look for links that change state with `ibqueryerrors`, and run the SM with -v to see where the sweep ends.",
        len(stalls),
        settled=False,
        first=stalls[0].start.text,
        last=stalls[-1].end.text,
    )


def _build_overview_findings(analyzer: LogAnalyzer, healthy: bool) -> Iterator[Finding]:
    suffix = "; no faults were found." if healthy else "."
    if not analyzer.record_count:
        cause = "The input contains no OpenSM, ibweave or IPoIB log line, and no backtrace."
        yield Finding("not-a-log", INFO, "No log records were recognized.", cause, "Try /var/log/opensm.log.", 0)
    states = set(analyzer.timeline.states.values())
    if last_subnet_up := analyzer.timeline.last_subnet_up:
        summary = "The subnet came up" + (f", last at {last_subnet_up.text}" if last_subnet_up.text else "")
        yield Finding("subnet-up", INFO, summary + suffix, "", "No action required.")
    elif "standby" in states and states.isdisjoint(MASTER_STATES):
        cause = "It discovered another SM that is master or has a higher priority."
        yield Finding("standby", INFO, "This SM is a standby.", cause, "`sminfo` identifies the master.")
    noise_count = 0
    for template_count, (template, count) in enumerate(analyzer.template_counts.most_common(len(_NOISE_SUBJECTS)), 1):
        if template not in analyzer.noise_templates:
            return
        noise_count += count
        if noise_count >= max(MIN_NOISE_COUNT, MIN_NOISE_FRACTION * analyzer.record_count):
            other_count = analyzer.record_count - noise_count
            extent = {0: "all", 1: "all but one line"}.get(other_count, f"all but {other_count:,} lines")
            summary = f"{_NOISE_SUBJECTS[template_count]} up {extent} of the log{suffix}"
            advice = "Disable debug logging: ib_ipoib's debug_level parameter, or the SM's -v and -V."
            examples = [
                escape_control_characters(template.text)
                for template, _ in analyzer.template_counts.most_common(template_count)
            ]
            yield Finding("noise", INFO, summary, "They report no fault.", advice, noise_count, evidence=examples)
            return
