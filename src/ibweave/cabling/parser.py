"""Parses a point-to-point spreadsheet, which has one row for each cable."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from ibweave.cabling.columns import Columns, find_columns
from ibweave.cabling.model import CablingPlan, PlannedCable, PlannedEnd
from ibweave.cabling.spreadsheet import SEPARATORS, Row, is_workbook, read_csv_rows, read_workbook
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.files import read_text
from ibweave.util.formatting import format_count, format_list
from ibweave.wire.rates import LANE_GBPS, RATE_GBPS, SPEED_CODES

MAX_TITLE_ROWS = 50
MAX_TITLE_CHARACTERS = 1 << 16

_EMPTY_VALUES = frozenset(("-", "--", "\N{EN DASH}", "\N{EM DASH}", "n/a", "na", "null", "none", "spare", "unused"))
_RATE = re.compile(
    r"(?:(?:(?P<lanes>1|2|4|8|12) ?X ?)?(?P<speed>FDR10\b|[SDQFEHNX]DR))?[ (/-]*"
    r"(?:(?P<gbps>\d{1,4}(?:[.,]\d{1,2})?) ?(?:G(?:B|BIT|BPS)?(?:/S|/SEC)?)?)?[ ()]*(?:[SDQFEHNX]DR\)?)?"
)


def read_plan(path: Path) -> CablingPlan:
    if is_workbook(path):
        return _parse_sheets(read_workbook(path), path)
    return parse_csv_plan(read_text(path), path)


def parse_csv_plan(text: str, path: Path) -> CablingPlan:
    separator = find_separator(text, path)
    return _parse_sheets({"": read_csv_rows(text, separator, path)} if separator else {}, path)


def find_separator(text: str, path: Path) -> str | None:
    """Return the separator with which `text` has a header row, or None if it is not a cabling plan."""
    for separator in SEPARATORS:
        with suppress(FileError):  # the quotes are valid only with the right separator
            if _consume_header(read_csv_rows(text[:MAX_TITLE_CHARACTERS], separator, path)):
                return separator
    return None


@lru_cache(maxsize=64)
def parse_gbps(text: str) -> float:
    """Return the Gb/s of a rate such as `NDR`, `2xNDR`, `HDR100` or `400G`."""
    match = _RATE.fullmatch(text.upper().rstrip("."))
    if match and match["gbps"] and (gbps := float(match["gbps"].replace(",", "."))) in RATE_GBPS.values():
        return gbps
    if match and match["speed"] and not match["gbps"]:
        return int(match["lanes"] or 4) * LANE_GBPS[SPEED_CODES[match["speed"].replace("FDR10", "QDR")]]
    raise OperatorError(f"{text!r} is not an InfiniBand link rate", "Write it as NDR, 2xNDR, HDR100 or 400G")


def _consume_header(rows: Iterable[Row]) -> Columns | None:
    return next(filter(None, (find_columns(row.cells) for row in islice(rows, MAX_TITLE_ROWS + 1))), None)


def _parse_sheets(sheets: Mapping[str, Iterable[Row]], path: Path) -> CablingPlan:
    cables: list[PlannedCable] = []
    skipped_sheets, incomplete_rows = [], []
    for title, rows in sheets.items():
        if not (columns := _consume_header(remaining_rows := iter(rows))):
            skipped_sheets.append(title)
            continue
        for row in remaining_rows:
            if repeated_header := find_columns(row.cells) if _may_be_header(row, columns) else None:
                columns = repeated_header
                continue
            location = f"{title} row {row.number}" if title else f"line {row.number}"
            try:
                cable = _parse_row(row, columns, location)
            except OperatorError as error:
                raise FileError(f"{path}[{title}]" if title else path, row.number, error.cause, error.remedy) from None
            if all(end.device for end in cable.ends):
                cables.append(cable)
            elif any(end.port for end in cable.ends):  # otherwise a section title or a note
                incomplete_rows.append(location)
    if len(skipped_sheets) == len(sheets):
        remedy = "Name the columns Source, Port, Destination and Port, and optionally Label and Rate"
        raise FileError(path, None, "has no header row of a cabling plan", remedy)
    if not cables:
        raise FileError(path, None, "has no cables", "Add a row with both ends of each cable")
    warnings = []
    if skipped_sheets := [title for title in skipped_sheets if sheets[title]]:
        warnings.append(f"{path}: skipped sheets without a header row: {format_list(skipped_sheets)}")
    if incomplete_rows:
        row_count = format_count(len(incomplete_rows), "row")
        warnings.append(f"{path}: skipped {row_count} with only one cable end: {format_list(incomplete_rows)}")
    return CablingPlan(tuple(cables), tuple(warnings))


def _may_be_header(row: Row, columns: Columns) -> bool:
    """A quick test: a cable's port cells have digits, and few headings do."""
    return not any(_get_cell(row, end.port)[:1].isdigit() for end in columns.ends)


def _parse_row(row: Row, columns: Columns, location: str) -> PlannedCable:
    source, destination = (PlannedEnd(*(_get_cell(row, column) for column in end)) for end in columns.ends)
    if not (source.port or destination.port):
        if source.device and destination.device:
            raise OperatorError("the row has no port", "Enter the port of each switch")
        return PlannedCable(location, location, (PlannedEnd(""), PlannedEnd("")))
    if source.port and destination.port and not (source.device and destination.device):
        raise OperatorError("the row has a port without a device", "Unmerge the cells, and name the device in each row")
    rate = _get_cell(row, columns.rate)
    gbps = parse_gbps(rate) if rate and source.device and destination.device else 0
    return PlannedCable(location, _get_cell(row, columns.label) or location, (source, destination), gbps)


def _get_cell(row: Row, column: int | None) -> str:
    cell = row.cells[column] if column is not None and column < len(row.cells) else ""
    return "" if cell.lower() in _EMPTY_VALUES else cell
