"""Groups each aggregate under its cause, if the rules, the time and the location are all consistent with that."""

from collections import defaultdict
from dataclasses import replace
from itertools import combinations

from ibweave.log_analyzer.aggregation import CORRELATION_MARGIN_S, EventAggregate, Location
from ibweave.log_analyzer.decode import format_status
from ibweave.log_analyzer.location_names import LocationResolver
from ibweave.log_analyzer.parsing.field_extractors import DirectedRoute
from ibweave.log_analyzer.parsing.message_patterns import LogSource
from ibweave.log_analyzer.parsing.timestamps import LogTimestamp
from ibweave.log_analyzer.reader import LogAnalyzer
from ibweave.log_analyzer.rules.devices import ISL_CHANGED, PORT_FLAPPED
from ibweave.log_analyzer.rules.mad_errors import FAILOVER
from ibweave.log_analyzer.rules.rule import INFO, Rule
from ibweave.wire.mad import Status

MAX_CANDIDATES = 50  # per rule: only the most frequent aggregates are tested as causes
SAME_LINK_EVENT_S = 2


def correlate_aggregates(analyzer: LogAnalyzer) -> list[EventAggregate]:
    """Return the aggregates that have no cause, each with its `consequences` filled in."""
    aggregates = sorted(_downgrade_recovered(analyzer), key=lambda aggregate: -aggregate.event_count)
    aggregates = _merge_link_changes(aggregates, analyzer.locations)
    by_rule: defaultdict[str, list[EventAggregate]] = defaultdict(list)
    by_route: defaultdict[DirectedRoute | None, list[EventAggregate]] = defaultdict(list)
    for aggregate in aggregates:
        by_rule[aggregate.rule.name].append(aggregate)
        by_route[aggregate.location.route].append(aggregate)
    causes: dict[EventAggregate, EventAggregate] = {}
    for aggregate in aggregates:
        cause_rule_names = aggregate.rule.caused_by.split()
        candidates = [
            other
            for route in _get_route_prefixes(aggregate.location)
            for other in by_route[route]
            if other.rule.name in cause_rule_names
        ]
        candidates += [other for name in cause_rule_names for other in by_rule[name][:MAX_CANDIDATES]]
        if cause := next((other for other in candidates if _is_cause_of(other, aggregate, analyzer.locations)), None):
            causes[aggregate] = cause
    for aggregate, cause in causes.items():
        while cause in causes:
            cause = causes[cause]
        cause.consequences.append(aggregate)
    return [aggregate for aggregate in aggregates if aggregate not in causes]


def _downgrade_recovered(analyzer: LogAnalyzer) -> list[EventAggregate]:
    """Return copies of the aggregates, with a less severe rule for those that recovered later."""
    aggregates = []
    cleared_rules: dict[Rule, Rule] = {}
    takeovers = analyzer.timeline.find_takeovers()
    for aggregate in analyzer.aggregates.values():
        rule = aggregate.rule
        recovery_time = analyzer.recovery_times.get(aggregate.location)
        if recovery_time and recovery_time > aggregate.last:
            if rule.name == "port-lost":
                rule = PORT_FLAPPED
            elif rule.name.startswith("IW"):
                rule = cleared_rules.setdefault(rule, replace(rule, severity=INFO, summary="Since cleared: {where}"))
        if _is_failed_master_poll(aggregate) and any(_precedes_closely(aggregate.last, time) for time in takeovers):
            rule = FAILOVER
        aggregates.append(replace(aggregate, rule=rule, consequences=[]))
    return aggregates


def _is_failed_master_poll(aggregate: EventAggregate) -> bool:
    """An excerpt may lack the attribute of a rejected poll, or the line that made the SM a standby."""
    if aggregate.rule.name == "refused":
        statuses = list(aggregate.values["status"])
        return not aggregate.values["request"] and statuses == [format_status(Status.UNSUPPORTED_ATTRIBUTE)]
    return aggregate.rule.name in ("master-silent", "master-stopped", "silent-manager")


def _precedes_closely(earlier: LogTimestamp, later: LogTimestamp) -> bool:
    return earlier < later and later.seconds - earlier.seconds <= CORRELATION_MARGIN_S


def _merge_link_changes(aggregates: list[EventAggregate], locations: LocationResolver) -> list[EventAggregate]:
    """Merge simultaneous traps 128 from two adjacent switches into one link change; the trap names only a switch."""
    traps = [aggregate for aggregate in aggregates if aggregate.rule.name == "link-changed"][:MAX_CANDIDATES]
    links = []
    for first, second in combinations(traps, 2):
        is_simultaneous = any(abs(a - b) <= SAME_LINK_EVENT_S for a, _ in first.intervals for b, _ in second.intervals)
        if is_simultaneous and (names := locations.find_links_between(first.location, second.location)):
            links.append((first, second, " or ".join(names)))
    link_ends = [end for first, second, _ in links for end in (first, second)]
    for first, second, name in links:
        if link_ends.count(first) == link_ends.count(second) == 1:  # otherwise a switch or several links changed
            link_change = replace(
                first, rule=ISL_CHANGED, location=Location(text=name), evidence=first.evidence + second.evidence
            )
            aggregates = [link_change, *(aggregate for aggregate in aggregates if aggregate not in (first, second))]
    return aggregates


def _get_route_prefixes(location: Location) -> list[DirectedRoute]:
    """Return the directed routes whose failure would also affect `location`, shortest first."""
    if location.route is None:
        return []
    route = (*location.route, location.port) if location.port else location.route
    return [route[:hop_count] for hop_count in range(1, len(route) + 1)]


def _is_cause_of(cause: EventAggregate, aggregate: EventAggregate, locations: LocationResolver) -> bool:
    if cause is aggregate:
        return False
    if _is_ipoib(aggregate):
        return _is_cause_of_ipoib_event(cause, aggregate)
    if not aggregate.is_within_intervals_of(cause):
        return False
    cause_node = locations.get_identity(cause.location._replace(port=None))
    is_same_node = cause_node == locations.get_identity(aggregate.location._replace(port=None))
    if aggregate.rule.name == "link-changed":  # the switch must be at one end of the link, if that is known
        return is_same_node or locations.find_links_between(cause.location, aggregate.location) != []
    if cause.location.route is not None and aggregate.location.route is not None:
        is_downstream = cause.rule is not aggregate.rule or cause.location.route != aggregate.location.route
        return is_downstream and cause.location.route in _get_route_prefixes(aggregate.location)
    if cause.location.route is not None and aggregate.location.guid:
        return is_same_node
    return cause.rule is not aggregate.rule


def _is_ipoib(aggregate: EventAggregate) -> bool:
    return aggregate.rule.message is not None and aggregate.rule.message.source is LogSource.IPOIB


def _is_cause_of_ipoib_event(cause: EventAggregate, aggregate: EventAggregate) -> bool:
    """A host's clock need not agree with the SM's, and dmesg counts from boot, so the group is the better evidence."""
    if _is_ipoib(cause) and cause.location != aggregate.location:
        return False
    groups, cause_groups = aggregate.values["group"].keys(), cause.values["group"].keys()
    if groups and cause_groups:
        return groups <= cause_groups
    return cause.first.clock != aggregate.first.clock or aggregate.is_within_intervals_of(cause)
