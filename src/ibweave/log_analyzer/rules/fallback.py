"""Rules built at run time: for ibweave's IW codes, whose messages include advice, and for unrecognized errors."""

import re
from functools import cache

from ibweave.events import Severity
from ibweave.log_analyzer.parsing.message_patterns import MessageTemplate
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, Rule

# The first two digits of an OpenSM error code identify the component that logged it.
_CODE_PREFIXES_BY_COMPONENT = {
    "discovery": "01 0B 0D 0F 33 36",
    "event reporting": "02 38 43",
    "LID assignment": "03",
    "partition and QoS setup": "05 2C 3F 48 AC",
    "routing": "04 08 0A 3A 4D 4E 63 AA AB AD AE",
    "SA": "14 18 1A 1B 1D 1F 21 24 26 28 2A 44 45 46 4A 4C 51 53",
    "election": "2F 32",
    "transport or PerfMgr": "11 13 31 3E 54",
    "cache": "61 75",
}
_TEXT_AND_ADVICE = re.compile(r'((?>"[^"]*"|.)*?)(?:\. |\.?$)(.*)')
_REPEAT_COUNT = re.compile(r" \((\d[\d,]{0,14}) more times? since this was last logged\)")


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@cache
def build_fallback_rule(code: str, template: MessageTemplate) -> Rule:
    component = next(
        (component for component, prefixes in _CODE_PREFIXES_BY_COMPONENT.items() if code[:2] in prefixes.split()), None
    )
    cause = f"The error code belongs to OpenSM's {component}" if component else "No rule matches this message"
    advice = "Compare it with the other findings in the same time range"
    return Rule(
        "unknown", None, WARNING, f"Unknown error: {_escape_braces(template.text)}", cause, advice, is_conclusive=False
    )


@cache
def build_ibweave_rule(code: str, severity: Severity, advice: str) -> Rule:
    return Rule(code, None, severity, "{where}", "", _escape_braces(advice.rstrip(".")), per_location=True)


def parse_ibweave_severity(line: str) -> Severity:
    match = re.search(r"(ERR|WARN)?\s*IW\d{3}:", line)
    return {"ERR": ERROR, "WARN": WARNING}.get(match[1] if match else "", INFO)


def parse_ibweave_message(body: str) -> tuple[str, str, int]:
    """Return the problem text, the advice and the occurrence count of an ibweave log message."""
    body = " ".join(body.split())
    repeat_match = _REPEAT_COUNT.search(body)
    match = _TEXT_AND_ADVICE.match(_REPEAT_COUNT.sub("", body))
    assert match
    return match[1], match[2], int(repeat_match[1].replace(",", "")) + 1 if repeat_match else 1
