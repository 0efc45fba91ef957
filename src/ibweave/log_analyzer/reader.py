"""Streams logs through the parsing stages, and keeps only aggregates."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from ibweave.fabric.model import Fabric
from ibweave.log_analyzer.aggregation import EventAggregate, Location, format_evidence
from ibweave.log_analyzer.location_names import LocationResolver
from ibweave.log_analyzer.parsing.backtrace_parser import parse_backtrace
from ibweave.log_analyzer.parsing.events import Event, EventAssembler
from ibweave.log_analyzer.parsing.field_extractors import EventContext, EventFields
from ibweave.log_analyzer.parsing.message_patterns import LogSource, MessagePattern, MessageTemplate
from ibweave.log_analyzer.parsing.prefilter import Prefilter
from ibweave.log_analyzer.parsing.records import INFO_LEVEL, LogRecord, RecordParser, classify_noise
from ibweave.log_analyzer.parsing.timestamps import LogTimestamp
from ibweave.log_analyzer.rules import RULES_BY_MESSAGE
from ibweave.log_analyzer.rules.fallback import (
    build_fallback_rule,
    build_ibweave_rule,
    parse_ibweave_message,
    parse_ibweave_severity,
)
from ibweave.log_analyzer.rules.rule import Rule
from ibweave.log_analyzer.rules.state_changes import (
    CLEARED,
    NEW_PORT,
    NOTICE,
    ROUTING_DONE,
    SIGNAL,
    SM_PORT,
    STACK_FRAME,
    STATES,
)
from ibweave.log_analyzer.timeline import Timeline

MAX_AGGREGATES = 20_000  # above this, all new locations share one aggregate
FIRST_DEVICE_TRAP = 128  # a notice with this trap number or higher has the LID and GUID of one port
MAX_TEMPLATES = 5_000

_ANY_TID = re.compile(r"tid[:= ]?0x[0-9a-f]+")  # removed so that repeats hit the cache of _classify_event
_OVERFLOW_TEMPLATE = MessageTemplate("", "many other messages")

PlaceholderValues = tuple[tuple[str, str], ...]


class LogAnalyzer:
    def __init__(self, fabric: Fabric | None = None) -> None:
        self.locations = LocationResolver(fabric)
        self.timeline = Timeline()
        self.aggregates: dict[tuple[Rule, Location], EventAggregate] = {}
        self.template_counts: Counter[MessageTemplate] = Counter()
        self.noise_templates: set[MessageTemplate] = set()  # verbose output with no diagnostic value
        self.record_count = 0
        self.recovery_times: dict[Location, LogTimestamp] = {}  # when a port was rediscovered or an alarm cleared
        self._prefilter = Prefilter(classify_noise)
        self._sequence_numbers = itertools.count()

    def read_log(self, blocks: Iterable[bytes], log_name: str, file_mtime: float) -> None:
        """Analyze one file. The files of a rotated log share a `log_name`, and must be read oldest first."""
        parser, assembler = RecordParser(file_mtime, self._sequence_numbers), EventAssembler(self._count_event)
        for block in blocks:
            filtered_block, removed_counts = self._prefilter.filter_block(block)
            for template, count in removed_counts.items():
                self._count_template(template, count, is_noise=True)
            for record in parser.parse_block(filtered_block):
                self._process_record(record, log_name, assembler)
        for record in parser.flush_record():
            self._process_record(record, log_name, assembler)
        assembler.flush_events()

    def _process_record(self, record: LogRecord, log_name: str, assembler: EventAssembler) -> None:
        message = record.content.message
        is_noise = record.is_noise
        if not (record.has_known_prefix or message):
            return
        self._count_template(record.content.template, 1, is_noise)
        if is_noise:
            return
        sm_name = record.host or log_name
        if record.source is LogSource.SM:
            self.timeline.observe_record(sm_name, record.timestamp, STATES.get(message) if message else None)
            if record.level == INFO_LEVEL or message is ROUTING_DONE:
                self.timeline.sms_with_info_level.add(sm_name)
        if message is SM_PORT:
            self.locations.sm_port_guid = EventFields(record.content.text).guid
        elif message is NEW_PORT:
            location = Location(guid=EventFields(record.content.text).guid)
            self.locations.record_names(record.body, location)
            self._record_recovery(location, record.timestamp)
        elif (
            message is NOTICE
            and ((fields := EventFields(record.content.text)).trap or FIRST_DEVICE_TRAP) >= FIRST_DEVICE_TRAP
        ):
            self.locations.record_names("", Location(guid=fields.port_guid, lid=fields.lid))
        elif message is CLEARED:
            self._record_recovery(
                Location(text=parse_ibweave_message(record.body.partition(":")[2])[0]), record.timestamp
            )
        assembler.add_record(record, is_standby=self.timeline.states.get(sm_name) == "standby")

    def _record_recovery(self, location: Location, timestamp: LogTimestamp) -> None:
        if location in self.recovery_times or len(self.recovery_times) < 5 * MAX_AGGREGATES:
            self.recovery_times[location] = timestamp

    def _count_template(self, template: MessageTemplate, count: int, is_noise: bool) -> None:
        self.record_count += count
        if template in self.template_counts or len(self.template_counts) < MAX_TEMPLATES:
            self.template_counts[template] += count
            if is_noise:
                self.noise_templates.add(template)

    def _count_event(self, event: Event) -> None:
        first = event.records[0]
        location = Location()
        occurrence_count = 1
        codes = tuple(record.code for record in event.records if record.code)
        values: PlaceholderValues = ()
        rule: Rule | None
        if event.message in (STACK_FRAME, SIGNAL):
            rule = parse_backtrace("\n".join(record.body for record in event.records), event.message is SIGNAL)
        elif event.message:
            text = ";".join([*(record.content.text for record in event.records), event.request_dump])
            rule, location, values = _classify_event(event.message, _ANY_TID.sub("tid;", text), codes, event.context)
        elif first.code.startswith("IW"):
            text, advice, occurrence_count = parse_ibweave_message(first.body)
            rule, location = (
                build_ibweave_rule(first.code, parse_ibweave_severity(first.raw), advice),
                Location(text=text),
            )
        else:
            template = first.content.template
            rule = (
                build_fallback_rule(first.code, template)
                if template in self.template_counts
                else build_fallback_rule("", _OVERFLOW_TEMPLATE)
            )
        if rule is None:
            return
        if (rule, location) not in self.aggregates and len(self.aggregates) >= MAX_AGGREGATES:
            location = Location(text="many other locations")
        if (rule, location) not in self.aggregates:
            self.locations.record_names(first.body, location)
            self.aggregates[rule, location] = EventAggregate(
                rule, location, first.timestamp, first.timestamp, format_evidence(event.records)
            )
        self.aggregates[rule, location].add_event(first.timestamp, codes, values, occurrence_count)


@lru_cache(maxsize=4096)
def _classify_event(
    message: MessagePattern, text: str, codes: tuple[str, ...], context: EventContext
) -> tuple[Rule, Location, PlaceholderValues]:
    fields = EventFields(text, codes, context)
    rule = next(rule for rule in RULES_BY_MESSAGE[message] if rule.condition(fields))
    location_fields = rule.location_fields.split()
    location = Location(
        guid=fields.port_guid if "guid" in location_fields else None,
        port=fields.port if "port" in location_fields else None,
        lid=fields.lid if "lid" in location_fields else None,
        route=fields.route if "route" in location_fields else None,
        text=context.interface,
    )
    return (
        rule,
        location,
        tuple(
            (placeholder, value)
            for placeholder in {*rule.placeholders, "group"}  # the group also relates causes to consequences
            if (value := fields.format_placeholder(placeholder))
        ),
    )
