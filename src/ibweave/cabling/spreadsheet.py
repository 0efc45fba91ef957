"""Reads the rows of CSV and xlsx files as text, and writes CSV."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple
lazy import zipfile

lazy import openpyxl

from ibweave.util.errors import FileError
from ibweave.util.formatting import escape_control_characters

SEPARATORS = ",;\t|"
MAX_WORKBOOK_BYTES = 128 << 20  # after decompression
MAX_ROWS = 1 << 20
MAX_COLUMNS = 100
MAX_CELL_LENGTH = 200

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_WORKBOOK_REMEDY = "Save it as xlsx without a password, or as CSV"
_WHOLE_NUMBER = re.compile(r"\d+\.0")


class Row(NamedTuple):
    number: int
    cells: list[str]


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in _WORKBOOK_SUFFIXES or (path.is_file() and zipfile.is_zipfile(path))


def read_csv_rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    """Yield the non-empty rows."""
    lines = io.StringIO(text).readlines()
    create_reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    reader = create_reader(lines)
    line = 1
    try:
        for values in reader:
            _check_row_count(line, path)
            if reader.line_num > line:  # an unclosed quote would silently absorb the following rows
                next(create_reader(lines[line - 1 : reader.line_num], strict=True))
            if any(cells := _normalize_cells(values)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise FileError(path, line, f"is not valid CSV ({error})", "Check the quotes in this row") from None


def read_workbook(path: Path) -> dict[str, list[Row]]:
    """Return the non-empty rows of each visible sheet, by title. A formula gives its saved value."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and extensions
            with zipfile.ZipFile(file) as archive:  # it reads no more than the sizes that the archive declares
                expanded_bytes = sum(member.file_size for member in archive.infolist())
            if expanded_bytes > MAX_WORKBOOK_BYTES:
                cause = f"expands to more than the limit of {MAX_WORKBOOK_BYTES >> 20} MiB"
                raise FileError(path, None, cause, "Save the sheet with the cables as CSV")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
                return _read_sheets(workbook, path)
    except FileError:
        raise
    except Exception as error:  # openpyxl has no exception type for a malformed workbook
        if isinstance(error, OSError) and error.strerror:
            cause, remedy = f"cannot be read ({error.strerror})", "Check the path and its permissions"
            raise FileError(path, None, cause, remedy) from error
        raise FileError(path, None, "is not a valid xlsx workbook", _WORKBOOK_REMEDY) from error


def format_csv(rows: Iterable[Sequence[str]]) -> str:
    """A cell that starts with no letter gets an apostrophe, so that it is not read as a formula, number or date."""
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for row in rows:
        cells = map(escape_control_characters, row)
        writer.writerow(f"'{cell}" if cell and not cell[0].isalpha() else cell for cell in cells)
    return output.getvalue()


def _read_sheets(workbook: openpyxl.Workbook, path: Path) -> dict[str, list[Row]]:
    sheets: dict[str, list[Row]] = {}
    row_count = 0
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows = sheets[escape_control_characters(sheet.title)] = []
        # An explicit range, because some programs declare wrong dimensions.
        for number, values in enumerate(sheet.iter_rows(1, MAX_ROWS + 1, 1, MAX_COLUMNS, values_only=True), 1):
            row_count += 1
            _check_row_count(row_count, path)
            if any(values) and any(cells := _normalize_cells(values)):
                rows.append(Row(number, cells))
    return sheets


def _check_row_count(row_count: int, path: Path) -> None:
    if row_count > MAX_ROWS:
        raise FileError(path, None, f"exceeds the limit of {MAX_ROWS:,} rows", "Check that it is the right file")


def _normalize_cells(values: Sequence[object]) -> list[str]:
    cells = ["" if value is None else _normalize_cell(str(value)) for value in values[:MAX_COLUMNS]]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _normalize_cell(value: str) -> str:
    text = unicodedata.normalize("NFKC", value[:MAX_CELL_LENGTH])
    text = " ".join(text.replace("\N{ZERO WIDTH SPACE}", "").split())
    return text.removesuffix(".0") if _WHOLE_NUMBER.fullmatch(text) else escape_control_characters(text)
