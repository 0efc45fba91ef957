"""Reads the file of `jobs add --flows`: one `SOURCE DESTINATION [WEIGHT]` per line."""

import csv
import math
import re
from pathlib import Path

from ibweave.util.errors import FileError
from ibweave.util.files import read_text

MAX_FILE_CHARACTERS = 1 << 20

_FIELD_NAMES = "source", "destination", "weight"
_COMMENT = re.compile(r"^\s*#.*|\s#\s.*")  # but not a spreadsheet's #N/A
_REMEDY = "Write SOURCE DESTINATION [WEIGHT], such as `dgx001 dgx009 0.5`"


def read_flows_file(path: Path) -> list[dict[str, str | float]]:
    """Return the flows as the API takes them. A header row may put the columns in another order."""
    flows: list[dict[str, str | float]] = []
    field_names: tuple[str, ...] = _FIELD_NAMES
    for line_number, line in enumerate(read_text(path, MAX_FILE_CHARACTERS).split("\n"), 1):
        try:
            if not (fields := _split_fields(_COMMENT.sub("", line))):
                continue
            if not flows and {*_FIELD_NAMES[:2]} <= {*map(str.lower, fields)} <= {*_FIELD_NAMES}:
                field_names = tuple(map(str.lower, fields))
            else:
                flows.append(_parse_flow(field_names, fields))
        except (ValueError, csv.Error) as error:
            raise FileError(path, line_number, str(error), _REMEDY) from None
    if not flows:
        raise FileError(path, None, "has no flows", _REMEDY)
    return flows


def _split_fields(line: str) -> list[str]:
    delimiter = next((character for character in ";\t," if character in line.strip()), " ")
    fields = next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True), [])
    return list(filter(None, map(str.strip, fields)))


def _parse_flow(field_names: tuple[str, ...], fields: list[str]) -> dict[str, str | float]:
    values = dict(zip(field_names, fields, strict=False))
    if len(fields) > len(field_names) or not {*_FIELD_NAMES[:2]} <= values.keys():
        raise ValueError(f"the field count is {len(fields)}, and the columns are {', '.join(field_names)}")
    text = values.get("weight", "1")
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) or not 0 < float(text) < math.inf:
        raise ValueError(f"the weight {text[:40]!r} is not a positive number with a decimal point")
    return {**values, "weight": float(text)}
