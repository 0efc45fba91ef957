"""Parses qos-policy.conf, in which sections contain blocks and blocks contain `field: value` lines.

The first pass groups lines into blocks and the second converts the blocks to values, because a match rule may
reference a level or a port group that is defined after it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ibweave.config.diagnostics import Diagnostics, build_unknown_word_error, iter_content_lines, quote_text
from ibweave.config.partitions import PortKeyword
from ibweave.config.qos import MatchRule, PortGroup, QosLevel, QosPolicy, Ranges
from ibweave.config.value_parsers import MAX_GUID, parse_keyword, parse_number
from ibweave.util.errors import OperatorError
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER

_Fields = Mapping[str, tuple[str, Callable[[str], Any]]]  # by field name: the attribute and its parser

_PARENTS = {
    "port-groups": "", "qos-setup": "", "qos-levels": "", "qos-match-rules": "", "qos-ulps": "",
    "port-group": "port-groups", "qos-level": "qos-levels", "qos-match-rule": "qos-match-rules",
}  # fmt: skip
_MARKERS = (*_PARENTS, *(f"end-{name}" for name in _PARENTS))
_NODE_TYPES = {
    "CA": PortKeyword.ALL_CAS, "SWITCH": PortKeyword.ALL_SWITCHES, "ROUTER": PortKeyword.ALL_ROUTERS,
    "ALL": PortKeyword.ALL, "SELF": PortKeyword.SELF,
}  # fmt: skip

# By ULP: the ServiceID of TCP port 0, and the default ports for a rule that lists none.
_PORT_SPACES = {"sdp": (0x1_0000, "0-0xffff"), "rds": (0x106_0000, "0x48ca"), "iser": (0x106_0000, "0x0cbc")}
_ULP_CRITERIA = {
    "default": ("",),
    **dict.fromkeys(_PORT_SPACES, ("port-num", "")),
    "ipoib": ("pkey", ""),
    "srp": ("target-port-guid",),
    "any": ("service-id", "pkey", "target-port-guid", "source-port-guid", "source-target-port-guid"),
}


@dataclass
class _Block:
    kind: str
    line: int
    entries: list[tuple[int, str, str]] = field(default_factory=list)  # (line number, field, value)


def parse_qos_policy(text: str, path: Path | str) -> QosPolicy | None:
    """Return the policy, or None if `text` has no blocks."""
    diagnostics = Diagnostics(path)
    blocks = _parse_blocks(text, diagnostics)
    groups = _build_named_items(blocks["port-group"], PortGroup, _GROUP_FIELDS, ("name",), diagnostics)
    levels = _build_named_items(blocks["qos-level"], QosLevel, _LEVEL_FIELDS, ("name", "sl"), diagnostics)
    rules = list(_parse_match_rules(blocks["qos-match-rule"], groups, levels, diagnostics))
    default = next((level for name, level in levels.items() if name.upper() == "DEFAULT"), None)
    for line, ulp, sl in (entry for block in blocks["qos-ulps"] for entry in block.entries):
        with diagnostics.capture_errors(line):
            level = QosLevel(" ".join(ulp.lower().split()), parse_number(sl, 15))
            rules += _parse_ulp_rules(ulp, level)
            default = default or (level if level.name == "default" else None)
    if not default and any(blocks.values()) and not diagnostics.errors:
        diagnostics.add_error(
            None, "has no default level", "Add a qos-level named DEFAULT, or 'default : 0' to qos-ulps"
        )
    diagnostics.raise_errors()
    return QosPolicy(default, tuple(rules), tuple(diagnostics.warnings)) if default else None


def _split_statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, statement). A trailing comma continues a statement on the next line."""
    parts: list[tuple[int, str]] = []
    for line, content in iter_content_lines(text):
        parts.append((line, content))
        if not content.endswith(",") or content.lower().startswith("use"):
            yield parts[0][0], " ".join(part for _, part in parts)
            parts = []
    yield from parts[:1]


def _parse_blocks(text: str, diagnostics: Diagnostics) -> dict[str, list[_Block]]:
    blocks_by_kind: dict[str, list[_Block]] = {kind: [] for kind in _PARENTS}
    stack = [_Block("", 0)]

    def close_blocks_to_depth(depth: int) -> None:
        while len(stack) > depth:
            block = stack.pop()
            diagnostics.add_error(block.line, f"this {block.kind} is not closed", f"Add end-{block.kind}")

    for line, statement in _split_statements(text):
        with diagnostics.capture_errors(line):
            kinds = [block.kind for block in stack]
            before, colon, after = statement.partition(":")
            if kinds[-1] == "qos-setup" and statement.lower() != "end-qos-setup":
                if not stack[-1].entries:
                    diagnostics.add_warning("qos-setup has no effect, as in OpenSM; set the qos_* keys of opensm.conf")
                stack[-1].entries.append((line, before, after))
            elif colon:
                if kinds[-1] in _PARENTS.values():
                    raise OperatorError(
                        f"{quote_text(before)} is outside any block", "Move it into the block that it belongs to"
                    )
                stack[-1].entries.append((line, before.strip(), after.strip()))
            else:
                marker = parse_keyword(statement, _MARKERS, "a section, a block or a 'field: value' line")
                kind = marker.removeprefix("end-")
                required_kind = kind if kind != marker else _PARENTS[kind]
                if required_kind not in kinds:
                    raise OperatorError(f"{marker} is outside any {required_kind}", f"Put {required_kind} before it")
                close_blocks_to_depth(kinds.index(required_kind) + 1)
                if kind != marker:
                    stack.pop()
                else:
                    stack.append(_Block(kind, line))
                    blocks_by_kind[kind].append(stack[-1])
    close_blocks_to_depth(1)
    return blocks_by_kind


def _parse_fields(
    block: _Block, fields: _Fields, required: tuple[str, ...], diagnostics: Diagnostics
) -> dict[str, Any] | None:
    """Return the block's attributes, or None if a `required` field is missing. Repeated list fields accumulate."""
    values: dict[str, Any] = {}
    for line, word, text in block.entries:
        with diagnostics.capture_errors(line):
            name = parse_keyword(word, ("use", *fields), f"a field of a {block.kind}")
            if name == "path-bits":
                diagnostics.add_warning("path-bits has no effect, as in OpenSM")
            elif name != "use":
                attribute, parse = fields[name]
                value = parse(text)
                if isinstance(value, tuple):
                    values.setdefault(attribute, []).extend(value)
                elif values.setdefault(attribute, value) != value:
                    raise OperatorError(f"{name} is given twice", "Remove one")
    for name in set(required) - {word.lower() for _, word, _ in block.entries}:
        diagnostics.add_error(block.line, f"this {block.kind} has no {name}", f"Add a line '{name}: ...'")
    if any(fields[name][0] not in values for name in required):
        return None
    return {attribute: tuple(value) if isinstance(value, list) else value for attribute, value in values.items()}


def _build_named_items[Named: (QosLevel, PortGroup)](
    blocks: list[_Block], item_type: type[Named], fields: _Fields, required: tuple[str, ...], diagnostics: Diagnostics
) -> dict[str, Named]:
    items_by_name: dict[str, Named] = {}
    for block in blocks:
        if values := _parse_fields(block, fields, required, diagnostics):
            item = item_type(**values)
            if items_by_name.setdefault(item.name, item) != item:
                diagnostics.add_error(
                    block.line, f"an earlier {block.kind} is named {quote_text(item.name)}", "Rename one"
                )
    return items_by_name


def _parse_match_rules(
    blocks: list[_Block], groups: dict[str, PortGroup], levels: dict[str, QosLevel], diagnostics: Diagnostics
) -> Iterator[MatchRule]:
    def find_groups(text: str) -> tuple[PortGroup, ...]:
        return tuple(_find_by_name(name, groups, "port-group") for name in _parse_names(text))

    fields: _Fields = {
        "qos-level-name": ("level", lambda text: _find_by_name(_parse_name(text), levels, "qos-level")),
        "source": ("sources", find_groups),
        "destination": ("destinations", find_groups),
        "pkey": ("pkeys", _parse_pkey_ranges),
        "service-id": ("service_ids", _parse_ranges),
        "qos-class": ("qos_classes", lambda text: _parse_ranges(text, 0xFFF)),
    }
    for block in blocks:
        if values := _parse_fields(block, fields, ("qos-level-name",), diagnostics):
            yield MatchRule(**values)


def _find_by_name[Named: (QosLevel, PortGroup)](name: str, items_by_name: dict[str, Named], kind: str) -> Named:
    match = items_by_name.get(name) or next(
        (item for each, item in items_by_name.items() if each.lower() == name.lower()), None
    )
    if not match:
        raise build_unknown_word_error(f"a {kind} of this file", name, items_by_name)
    return match


def _parse_ulp_rules(text: str, level: QosLevel) -> list[MatchRule]:
    first, _, rest = text.partition(",")
    ulp = parse_keyword(first.strip(), tuple(_ULP_CRITERIA), "an upper-layer protocol")
    word, values, *_ = *rest.split(None, 1), "", ""
    if word.lower() not in _ULP_CRITERIA[ulp]:
        forms = [f"'{ulp}, {each} N : SL'" if each else f"'{ulp} : SL'" for each in _ULP_CRITERIA[ulp]]
        raise OperatorError(f"{quote_text(text)} is not a form of {ulp}", f"Write {' or '.join(forms)}")
    criterion = word.lower()
    if ulp == "default":
        return []
    if ulp in _PORT_SPACES:
        base, default_ports = _PORT_SPACES[ulp]
        ports = _parse_ranges(values if criterion else default_ports, 0xFFFF)
        return [MatchRule(level, service_ids=tuple((base + minimum, base + maximum) for minimum, maximum in ports))]
    if ulp == "ipoib" or criterion == "pkey":
        return [MatchRule(level, pkeys=_parse_pkey_ranges(values if criterion else hex(DEFAULT_PKEY)))]
    if criterion == "service-id":
        return [MatchRule(level, service_ids=_parse_ranges(values))]
    group = (PortGroup(level.name, guids=_parse_ranges(values)),)
    rule_by_endpoint = {"source": MatchRule(level, sources=group), "target": MatchRule(level, destinations=group)}
    return [rule for endpoint, rule in rule_by_endpoint.items() if endpoint in criterion]


def _parse_name(text: str) -> str:
    if name := text.strip().strip('"'):
        return name
    raise OperatorError("a name is missing", "Write it after the colon, or remove the extra comma")


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(map(_parse_name, re.findall(r'\s*"[^"]*"|[^,]+', text) or [""]))


def _parse_ranges(text: str, maximum: int = MAX_GUID) -> Ranges:
    bounds = ([parse_number(end, maximum) for end in item.split("-", 1)] for item in text.split(","))
    return tuple((min(pair), max(pair)) for pair in bounds)


def _parse_pkey_ranges(text: str) -> Ranges:
    """Parse P_Key ranges without the full-member bit. A range that crosses 0x8000 is split in two."""
    return tuple(
        (max(minimum, offset) - offset, min(maximum, offset + DEFAULT_PKEY) - offset)
        for minimum, maximum in _parse_ranges(text, 0xFFFF)
        for offset in (0, FULL_MEMBER)
        if minimum <= offset + DEFAULT_PKEY and maximum >= offset
    )


def _parse_port_name(text: str) -> tuple[str, int]:
    if match := re.fullmatch(r"(.+)/[Pp](\d{1,3})", text):
        return match[1], int(match[2])
    raise OperatorError(
        f"{quote_text(text)} is not a port name", "Write the node description, then /P and the port number"
    )


def _parse_node_types(text: str) -> tuple[PortKeyword, ...]:
    return tuple(_NODE_TYPES[parse_keyword(word, tuple(_NODE_TYPES), "a node type")] for word in _parse_names(text))


_GROUP_FIELDS: _Fields = {
    "name": ("name", _parse_name),
    "port-guid": ("guids", _parse_ranges),
    "port-name": ("port_names", lambda text: tuple(map(_parse_port_name, _parse_names(text)))),
    "pkey": ("pkeys", _parse_pkey_ranges),
    "partition": ("partitions", _parse_names),
    "node-type": ("classes", _parse_node_types),
}
_LEVEL_FIELDS: _Fields = {
    "name": ("name", _parse_name),
    "sl": ("sl", lambda text: parse_number(text, 15)),
    "mtu-limit": ("mtu_limit", lambda text: parse_number(text, max(MTU_BYTES), min(MTU_BYTES))),
    "rate-limit": ("rate_limit", lambda text: parse_number(text, max(RATE_GBPS), min(RATE_GBPS))),
    "packet-life": ("packet_life", lambda text: parse_number(text, 63)),
    "pkey": ("pkeys", _parse_pkey_ranges),
    "path-bits": ("", _parse_ranges),
}
