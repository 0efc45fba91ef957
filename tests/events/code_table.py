"""Writes the error code table in docs/log.md: `python -m tests.events.code_table`."""

from importlib import import_module
from pathlib import Path

import ibweave
from ibweave.events import ErrorCode, error_code

PAGE = Path(__file__).parents[2] / "docs" / "log.md"
HEADING = "| code | severity | meaning | likely cause, and what to do |\n| --- | --- | --- | --- |\n"


def find_declared_codes():
    packages = [path.parent.name for path in Path(ibweave.__file__).parent.glob("*/error_codes.py")]
    modules = [error_code, *(import_module(f"ibweave.{package}.error_codes") for package in packages)]
    declared_codes = {value for module in modules for value in vars(module).values() if isinstance(value, ErrorCode)}
    return sorted(declared_codes, key=lambda code: code.number)


def render_page():
    """Return docs/log.md with a regenerated table, which is the last element of the page."""
    rows = ([str(code), code.severity, code.title, code.advice.replace("|", r"\|")] for code in find_declared_codes())
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(render_page())
