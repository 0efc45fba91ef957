"""Expands host lists such as `dgx[001-032],login1`, in the order in which they are written."""

import math
import re
from itertools import product

lazy from ClusterShell.RangeSet import RangeSet, RangeSetParseError

from ibweave.util.errors import OperatorError

MAX_NAMES = 49_151  # the number of unicast LIDs
MAX_NAME_LENGTH = 200
MAX_LIST_LENGTH = 200_000

_TERM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?:/([1-9]\d{0,17}))?)?", re.ASCII)
_SYNTAX_REMEDY = "Write it like dgx[001-032,040],login1"


def expand_host_list(text: str) -> list[str]:
    """Return each name once. ClusterShell's NodeSet would sort the names, and their order is the rank order."""
    if len(text) > MAX_LIST_LENGTH:
        raise OperatorError(f"The host list is longer than {MAX_LIST_LENGTH:,} characters", "Use ranges, or split it")
    names: list[str] = []
    for term in filter(None, map(str.strip, _split_terms(text))):
        parts = _BRACKETS.split(term)  # literal text at even indexes, and ranges at odd ones
        if sum(map(len, parts[::2])) + len(parts[1::2]) > MAX_NAME_LENGTH:
            raise OperatorError(f"A name in the host list is longer than {MAX_NAME_LENGTH} characters", _SYNTAX_REMEDY)
        range_lists = [[each.strip() for each in part.split(",")] for part in parts[1::2]]
        if len(names) + math.prod(sum(map(_count_range, ranges)) for ranges in range_lists) > MAX_NAMES:
            raise OperatorError(f"The host list has more than {MAX_NAMES:,} names", "Check its ranges")
        choices = [[part] for part in parts]
        choices[1::2] = [[index for each in ranges for index in _expand_range(each)] for ranges in range_lists]
        names += map("".join, product(*choices))
    if not names:
        raise OperatorError("The host list is empty", _SYNTAX_REMEDY)
    return list(dict.fromkeys(names))


def _split_terms(text: str) -> list[str]:
    if set(_TERM.sub("", text)) - {","}:
        raise OperatorError(f"The host list {text[:MAX_NAME_LENGTH]!r} has unbalanced brackets", _SYNTAX_REMEDY)
    return _TERM.findall(text)


def _count_range(text: str) -> int:
    """RangeSet stores every index, so the size is checked before it parses `text`."""
    match = _RANGE.fullmatch(text)
    if not (match and (count := len(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))))):
        raise OperatorError(f"The range {text[:MAX_NAME_LENGTH]!r} in the host list is invalid", _SYNTAX_REMEDY)
    return count


def _expand_range(text: str) -> list[str]:
    try:
        return list(RangeSet(text))
    except RangeSetParseError as error:
        raise OperatorError(f"A range in the host list is invalid ({error})", _SYNTAX_REMEDY) from None
