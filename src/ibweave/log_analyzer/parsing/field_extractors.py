"""Extracts fields from the normalized text of an event. A field that the text lacks is None."""

import re
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from ibweave.log_analyzer import decode
from ibweave.util.formatting import format_guid
from ibweave.wire.mad import MadClass, Method
from ibweave.wire.sa import GUID_BITS

DirectedRoute = tuple[int, ...]  # the egress port number at each hop

HEX = r"0x[0-9a-f]{1,16}"
GUID = r"0x[0-9a-f]{6,16}"
NUMBER = rf"(?:{HEX}|\d{{1,9}})"
GID = rf"(?:{HEX}[:,] ?{HEX}|[0-9a-f]{{0,4}}(?::[0-9a-f]{{0,4}}){{2,7}})"
SEPARATOR = r"[:=. ]*+"


def parse_int(text: str) -> int:
    return int(text, 16 if text.startswith("0x") else 10)


def _parse_hex(text: str) -> int:
    return int(text, 16)


def _parse_gid(text: str) -> int | None:
    if text.startswith("0x"):
        high, low = re.findall(HEX, text)
        return int(high, 16) << 64 | int(low, 16)
    with suppress(ValueError):
        return int(IPv6Address(text))
    return None


def _parse_route(text: str) -> DirectedRoute | None:
    """Some OpenSM versions log the route of a failed SMP as zeros. Routes in brackets are hexadecimal."""
    hops = tuple(int(hop, 16 if "[" in text else 10) for hop in re.findall(r"\w+", text))[1:]
    return hops if all(hops) else None


class FieldExtractor[Value]:
    """A caching descriptor for the first convertible match of the first pattern that has one."""

    def __init__(self, convert: Callable[[str], Value | None], *patterns: str) -> None:
        self._convert = convert
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, fields: Any, _owner: type) -> Value | None:
        value = fields.__dict__[self._name] = self.extract_value(fields.text)
        return value

    def extract_value(self, text: str) -> Value | None:
        for pattern in self._patterns:
            for match in pattern.findall(text):
                if (value := self._convert(match)) is not None:
                    return value
        return None


# The kernel replaces the upper half of a request's TID.
TID = FieldExtractor(lambda text: int(text, 16) & 0xFFFFFFFF, rf"(?:tid|trans_id){SEPARATOR}({HEX})")


class EventContext(NamedTuple):
    """Information about an event that comes from other records of the log."""

    is_standby: bool = False
    has_response: bool = False  # a response with the event's TID was logged
    last_response_route: DirectedRoute | None = None  # the route of the last SMP whose response was logged
    interface: str = ""


class EventFields:
    mad_class = FieldExtractor(parse_int, rf"class{SEPARATOR}({HEX})")
    method = FieldExtractor(_parse_hex, r"method[=. ]*+((?:0x)?[0-9a-f]{1,2})\b")
    named_method = FieldExtractor(str, r"subn(?:adm)?(\w+?)\(")
    attribute = FieldExtractor(_parse_hex, r"attr(?:_id|ibute)?[=.]*+(0x[0-9a-f]{1,4}|(?<==)[0-9a-f]{1,4})")
    named_attribute = FieldExtractor(decode.find_attribute_id, r"subn(?:get|set)\w*\((\w+)\)")
    status_number = FieldExtractor(parse_int, rf"status{SEPARATOR}({HEX})")
    error_number = FieldExtractor(int, r"(?:failed|status|ret=|error)[ (]?-(\d{1,3})")
    route = FieldExtractor(
        _parse_route, r"(?:initialpath|(?<![a-z])path|remotesm|gotsm)[:=( ]+(0(?:,\d{1,3})*|(?:\[[0-9a-f]{1,2}\])+)"
    )
    return_route = FieldExtractor(_parse_route, r"returnpath[:= ]+(0(?:,\d{1,3})+|(?:\[[0-9a-f]{1,2}\]){2,})")
    hop_count = FieldExtractor(int, r"(\d{1,2})hoppath")
    lid = FieldExtractor(
        parse_int, rf"(?<![a-z_])lid{SEPARATOR}({NUMBER})", rf"(?:from|to|by|switch)lid{SEPARATOR}({NUMBER})"
    )
    destination_lid = FieldExtractor(parse_int, rf"tolid{SEPARATOR}({NUMBER})")
    guid = FieldExtractor(
        parse_int,
        rf"(?:guid|port|node|switch){SEPARATOR}({GUID})(?![:,] ?0x)",
        rf"\(({GUID})\)",
        rf"guid{SEPARATOR}({HEX})",
    )
    gid = FieldExtractor(_parse_gid, rf"(?<!m)gid:? ?({GID})")
    port = FieldExtractor(
        parse_int, rf"port(?:number)?{SEPARATOR}(\d{{1,3}}|0x[0-9a-f]{{1,2}})(?![\dxa-f])", r"[\d,]num:? ?(\d{1,3});"
    )
    mgid = FieldExtractor(_parse_gid, rf"mgid:? ?({GID})", rf"(?:for|group) ?((?=ff){GID})")
    mask = FieldExtractor(parse_int, rf"(?:componentmask|comp_mask){SEPARATOR}({HEX})")
    trap = FieldExtractor(int, r"num: ?(\d{1,5})", r"classtrap(\d{1,5})")
    value = FieldExtractor(str, rf"(?:value=|_key:? ?|pkey)({HEX})")
    failed_engine = FieldExtractor(str, r"(?:^|;)([\w-]+): ?cannot ?build", r"engine'([\w-]+)'")
    counter = FieldExtractor(str, r"^(\w+): ?\d+:node")
    line = FieldExtractor(int, r"line:? ?(\d{1,9})")

    def __init__(self, text: str, codes: tuple[str, ...] = (), context: EventContext = EventContext()) -> None:  # noqa: B008
        self.text = text
        self.codes = codes
        self.context = context

    def contains_any(self, *normalized_phrases: str) -> bool:
        return any(phrase in self.text for phrase in normalized_phrases)

    @property
    def is_sa_mad(self) -> bool:
        has_sa_method = self.method in (Method.GET_TABLE_RESPONSE, Method.GET_MULTI_RESPONSE, Method.REPORT)
        return self.mad_class == MadClass.ADMINISTRATION or has_sa_method or "1A06" in self.codes

    @property
    def attribute_id(self) -> int | None:
        return self.attribute or self.named_attribute

    @property
    def is_set(self) -> bool:
        return self.method == Method.SET or self.named_method == "set" or self.contains_any("setmethodfailed")

    @property
    def port_guid(self) -> int | None:
        return self.guid or (self.gid and self.gid & GUID_BITS)

    def format_placeholder(self, name: str) -> str | None:
        """Return the text for the placeholder {name} in a rule's text, or None if the field is absent."""
        value = getattr(self, _PLACEHOLDER_FORMATTERS[name][0])
        return None if value is None else _PLACEHOLDER_FORMATTERS[name][1](value)

    @property
    def request(self) -> str | None:
        if self.attribute_id is None:
            return None
        attribute = decode.format_attribute(self.attribute_id, self.is_sa_mad)
        if self.is_sa_mad or "3111" in self.codes:
            return attribute
        return f"{attribute} {decode.format_method(self.method or (Method.SET if self.is_set else Method.GET))}"

    @property
    def route_hint(self) -> str:
        """Describe what is known about the route of an SMP whose route was not logged."""
        if self.hop_count == 1:
            return "The route has one hop, which indicates the remote port of the SM's own link."
        if self.hop_count is not None:
            return f"Only the hop count of the route is logged: {self.hop_count}."
        if route := self.context.last_response_route:
            return f"The {len(route)}-hop SMP logged before them ({format_route(route)}) succeeded, so it is unrelated."
        return "No route is logged for them."

    @property
    def attachments(self) -> str | None:
        attached_ports = re.findall(rf"(?:remote|old|new)node({GUID}),?port(?:number)?({NUMBER})", self.text)
        return (
            " and ".join(
                sorted(f"{format_guid(parse_int(guid))} port {parse_int(port)}" for guid, port in attached_ports)
            )
            or None
        )


def format_route(route: DirectedRoute) -> str:
    return ",".join(map(str, (0, *route)))


_PLACEHOLDER_FORMATTERS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "status": ("status_number", decode.format_status),
    "error": ("error_number", decode.format_errno),
    "group": ("mgid", decode.format_mgid),
    "mask": ("mask", decode.format_mcmember_mask),
    "trap": ("trap", decode.format_trap),
    "value": ("value", lambda text: f"0x{int(text, 16):04X}"),
    "destination_lid": ("destination_lid", str),
} | {name: (name, str) for name in ("request", "route_hint", "attachments", "failed_engine", "counter", "line")}
