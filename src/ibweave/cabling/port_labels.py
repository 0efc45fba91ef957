"""Converts the port labels on a switch's front panel to port numbers."""

import math
import re

from ibweave.util.errors import OperatorError

# By port count, without the aggregation node's port: the range of each number of a label, from the cage inward.
_LABEL_RANGES = {64: (32, 2), 80: (40, 2), 128: (32, 2, 2), 144: (72, 2)}
_SPLIT_PORT_COUNTS = (80, 128)  # a port that is not split omits the last number

_PORT_NUMBER = re.compile(r"(?:p|port)? ?#?(\d{1,3})")
_CAGE_LABEL = re.compile(r"(ib|sw|cage|osfp|port|p)? ?(\d{1,3}(?:(?:[/.:-]| ?p)\d{1,3}){1,3})")
_DATE = re.compile(r"\d{4}|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")


def parse_port_number(text: str) -> int | None:
    match = _PORT_NUMBER.fullmatch(text.lower())
    return int(match[1]) if match else None


def parse_switch_port(text: str, port_count: int) -> int:
    """Return the port number of `7`, `4/1`, `1/4/1` or `IB1/4/1` on a switch with `port_count` ports."""
    remedy = f"Write a port number from 1 to {port_count}"
    if (number := parse_port_number(text)) is not None:
        numbers = {number} if 1 <= number <= port_count else set()
    elif match := _CAGE_LABEL.fullmatch(text.lower()):
        parts = list(map(int, re.findall(r"\d+", match[2])))
        readings = [] if match[1] == "ib" else [parts]
        if parts[0] == 1 and match[1] not in ("sw", "cage", "osfp"):  # a leading 1 may be the module
            readings.append(parts[1:])
        numbers = {number for reading in readings if (number := _convert_label(reading, port_count))}
    elif _DATE.search(text.lower()):
        raise OperatorError(f"port {text!r} was converted to a date", "Format the column as text, and enter it again")
    else:
        numbers = set()
    if len(numbers) > 1:
        raise OperatorError(f"port {text!r} may be port {' or '.join(map(str, sorted(numbers)))}", remedy)
    if not numbers:
        raise OperatorError(f"the switch has no port {text!r}" if text else "the switch's port is empty", remedy)
    return numbers.pop()


def _convert_label(parts: list[int], port_count: int) -> int | None:
    panel_port_count = port_count - port_count % 2
    ranges = _LABEL_RANGES.get(panel_port_count, (port_count,))
    if panel_port_count in _SPLIT_PORT_COUNTS and len(parts) == len(ranges) - 1:
        parts = [*parts, 1]
    if len(parts) != len(ranges) or not all(1 <= part <= limit for part, limit in zip(parts, ranges, strict=True)):
        return None
    return 1 + sum((part - 1) * math.prod(ranges[index + 1 :]) for index, part in enumerate(parts))
