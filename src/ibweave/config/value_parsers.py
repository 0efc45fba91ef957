"""Value syntaxes of OpenSM's files. Each `Syntax` parses and formats one value type."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ibweave.config.diagnostics import build_unknown_word_error, quote_text
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import SL_COUNT

NULL = "(null)"
MAX_GUID = (1 << 64) - 1

ENGINES = ("auto", "minhop", "updn", "dnup", "ftree", "dor", "sssp", "dfsssp", "lash", "nue", "torus-2QoS", "file")
# NVIDIA's engines, each with the most similar static engine.
STATIC_ENGINES = {
    "ar_minhop": "minhop", "ar_updn": "updn", "ar_ftree": "ftree", "ar_dor": "dor", "ar_torus": "torus-2QoS",
    "pqft": "ftree", "dfp": "auto", "dfp2": "auto", "kdor-hc": "dor", "kdor-ghc": "dor", "chain": "auto",
}  # fmt: skip
_ENGINE_KEYWORDS = (*ENGINES, "no_fallback", *STATIC_ENGINES)

_NUMBER = re.compile(r"(0[xX][0-9a-fA-F]{1,80})|(0[0-7]{0,80})|([1-9][0-9]{0,80})")

Pairs = tuple[tuple[int, int], ...]


def parse_number(text: str, maximum: int, minimum: int = 0) -> int:
    """Parse an integer as strtoul does: the prefix 0x means hexadecimal, and 0 octal."""
    match = _NUMBER.fullmatch(text.strip())
    if not match:
        remedy = "Write it in decimal with no leading 0, or in hexadecimal after 0x"
        raise OperatorError(f"{quote_text(text.strip())} is not a number", remedy)
    value = int(match[0], 16 if match[1] else 8 if match[2] else 10)
    if not minimum <= value <= maximum:
        limit = hex(maximum) if maximum > 255 else maximum
        raise OperatorError(f"{quote_text(match[0])} is out of range", f"Write a number from {minimum} to {limit}")
    return value


def parse_guid(text: str) -> int:
    return parse_number(text, MAX_GUID, minimum=1)


def parse_keyword(text: str, keywords: tuple[str, ...], expected_kind: str) -> str:
    """Return the member of `keywords` that equals `text`, ignoring case."""
    for word in keywords:
        if word.lower() == text.lower():
            return word
    raise build_unknown_word_error(expected_kind, text, keywords)


def split_list(text: str) -> list[str]:
    """Split `text` at commas and white space."""
    return text.replace(",", " ").split()


@dataclass(frozen=True)
class Syntax:
    metavar: str
    parse: Callable[[str], Any]
    format_value: Callable[[Any], str] = str  # one line per occurrence of the key
    merge_values: Callable[[Any, Any], Any] = lambda earlier, later: later  # combines repeats of a key
    keywords: tuple[str, ...] = ()  # in the only letter case that OpenSM accepts


def define_integer(maximum: int, minimum: int = 0, formatter: Callable[[int], str] = str) -> Syntax:
    return Syntax("N", lambda text: parse_number(text, maximum, minimum), formatter)


def define_hex(width: int) -> Syntax:
    return define_integer((1 << width) - 1, formatter=lambda value: f"0x{value:0{width // 4}x}")


def define_encoded(maximum: int, *special_values: int, minimum: int = 0) -> Syntax:
    """Define a field whose valid values are `minimum` to `maximum` and `special_values`; the rest are reserved."""

    def parse_code(text: str) -> int:
        value = parse_number(text, max(special_values), minimum)
        if value > maximum and value not in special_values:
            special_text = " or ".join(map(str, special_values))
            raise OperatorError(f"{value} is reserved", f"Write {minimum} to {maximum}, or {special_text}")
        return value

    return Syntax("N", parse_code)


def define_choice(*keywords: str) -> Syntax:
    return Syntax("|".join(keywords), lambda text: parse_keyword(text, keywords, "a known value"), keywords=keywords)


def _define_nullable(
    metavar: str, parse: Callable[[str], Any], formatter: Callable[[Any], str] = str, null: Any = None
) -> Syntax:
    return Syntax(
        metavar,
        lambda text: null if text.lower() in (NULL, "") else parse(text),
        lambda value: NULL if value == null else formatter(value),
    )


def _define_list(
    metavar: str, parse: Callable[[str], Any], max_length: int, formatter: Callable[[Any], str] = str
) -> Syntax:
    def parse_list(text: str) -> tuple[Any, ...]:
        parts = split_list(":".join(part.strip() for part in text.split(":")))
        if len(parts) > max_length:
            raise OperatorError(f"the list has {len(parts)} entries", f"Give at most {max_length}")
        return tuple(map(parse, parts))

    return _define_nullable(metavar, parse_list, lambda values: ",".join(map(formatter, values)), null=())


def _define_pair(first_name: str, second_name: str, maxima: tuple[int, int], separator: str = ":") -> Syntax:
    def parse_pair(text: str) -> tuple[int, int]:
        parts = text.split(separator.strip() or None)
        if len(parts) != 2:
            raise OperatorError(
                f"{quote_text(text)} is not a pair", f"Write it as {first_name}{separator}{second_name}"
            )
        return parse_number(parts[0], maxima[0]), parse_number(parts[1], maxima[1])

    return Syntax(f"{first_name}{separator}{second_name}", parse_pair, lambda pair: f"{pair[0]}{separator}{pair[1]}")


def _parse_boolean(text: str) -> bool:
    return parse_keyword(text, ("TRUE", "FALSE"), "TRUE or FALSE") == "TRUE"


def _parse_engine(text: str) -> str:
    return parse_keyword(text, _ENGINE_KEYWORDS, "a routing engine")


_WEIGHT = _define_pair("VL", "WEIGHT", (14, 255))

# OpenSM reads every other word as FALSE.
BOOLEAN = Syntax("TRUE|FALSE", _parse_boolean, lambda value: str(value).upper(), keywords=("TRUE",))
COUNT = define_integer(0xFFFF_FFFF)
GUID = define_hex(64)
GUIDS = _define_list("GUID,...", GUID.parse, 1024, format_guid)
TEXT = _define_nullable("TEXT", str)
PATH = _define_nullable("PATH", Path)
ENGINE_LIST = replace(_define_list("ENGINE,...", _parse_engine, 32), keywords=_ENGINE_KEYWORDS)
HIGH_LIMIT = Syntax("N", lambda text: -1 if text == "-1" else parse_number(text, 255))
ARBITRATION = _define_list("VL:WEIGHT,...", _WEIGHT.parse, 64, _WEIGHT.format_value)
SL_TO_VL = _define_list("VL,...", lambda text: parse_number(text, 15), SL_COUNT)
DELAY = _define_pair("SHIFT", "MULTIPLIER", (3, 0x3FFF))
DELAYS = _define_list("SHIFT:MULTIPLIER,...", DELAY.parse, 128, DELAY.format_value)


def define_per_sl(maximum: int) -> Syntax:
    """Define a key that occurs once per SL, and whose value is a tuple of SL_COUNT entries."""
    pair = _define_pair("SL", "VALUE", (SL_COUNT - 1, maximum), " ")
    return Syntax(
        pair.metavar,
        pair.parse,
        lambda values: "\n".join(pair.format_value((sl, value)) for sl, value in enumerate(values) if value or sl == 0),
        lambda values, entry: (*values[: entry[0]], entry[1], *values[entry[0] + 1 :]),
    )
