"""Run this file to regenerate the key tables in docs/configuration.md."""

from itertools import groupby
from pathlib import Path

from ibweave.config.options import KEYS
from ibweave.config.unsupported_options import UNSUPPORTED_FLAGS, UNSUPPORTED_KEYS, SupportStatus

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
MARKER = "<!-- tests/config/test_manual.py writes everything below. -->\n"


def format_code(words):
    return " ".join(f"`{word}`" for word in words)


def format_table(title, headings, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows)]
    return "\n".join([f"\n## {title}\n", *lines, ""])


def build_supported_rows():
    for name, key in KEYS.items():
        marks = (" R" if key.restart else "") + (" N" if key.new else "")
        yield (
            f"`{name}`{marks}",
            format_code(key.flags.split()),
            f"`{key.syntax.format_value(key.default)}`",
            key.summary,
        )


def build_unsupported_rows(predicate):
    names = [name for name, key in UNSUPPORTED_KEYS.items() if predicate(key)]
    for explanation, group in groupby(names, lambda name: UNSUPPORTED_KEYS[name].explanation):
        words = [word for name in group for word in (name, *UNSUPPORTED_FLAGS.get(name, [""])[0].split())]
        yield format_code(words), explanation


def render_page():
    sections = {
        "Ignored keys": ("why", lambda key: key.status is SupportStatus.IGNORED),
        "Unsupported keys": ("instead", lambda key: key.status is SupportStatus.UNSUPPORTED),
        "NVIDIA's keys that stop the start if in use": ("without them", lambda key: key.is_security_feature),
        "NVIDIA's other keys": (
            "instead",
            lambda key: key.status is SupportStatus.NVIDIA and not key.is_security_feature,
        ),
    }
    tables = [format_table("Supported keys", ("key", "flags", "default", "meaning"), build_supported_rows())]
    tables += [
        format_table(title, ("keys", column), build_unsupported_rows(predicate))
        for title, (column, predicate) in sections.items()
    ]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(tables)


def test_manual_key_tables_are_up_to_date():
    assert PAGE.read_text() == render_page(), "Run: python tests/config/test_manual.py"


if __name__ == "__main__":
    PAGE.write_text(render_page())
