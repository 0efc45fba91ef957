"""Runs the log analyzer in one call, and transforms logs the way mail and terminals do."""

import quopri
import re
import textwrap
import time

from ibweave.log_analyzer.reader import LogAnalyzer
from ibweave.log_analyzer.report import build_report


def analyze_text(text, fabric=None, block_size=1 << 20):
    lines = (text if isinstance(text, bytes) else text.encode()).splitlines(keepends=True)
    blocks = [b""]
    for line in lines:
        if len(blocks[-1]) >= block_size:
            blocks.append(b"")
        blocks[-1] += line
    analyzer = LogAnalyzer(fabric)
    analyzer.read_log(blocks, "opensm.log", time.time())
    return build_report(analyzer, [])


def get_problems(report):
    return [finding for finding in report.findings if finding.severity != "info"]


def summarize_report(report):
    """Return the parts of `report` that no transformation may change."""
    return sorted(
        (
            finding.rule,
            finding.severity,
            finding.count,
            finding.codes,
            [re.sub(" ", "", location) for location in finding.places],
        )
        for finding in report.findings
    )


def add_quote_prefix(text):
    return "".join(f"> > {line}\n" for line in text.splitlines())


def wrap_words(text, width=72):
    options = {"break_on_hyphens": False, "break_long_words": False}
    return "".join(textwrap.fill(line, width, **options) + "\n" for line in text.splitlines())


def wrap_characters(text, width=80):
    """As a terminal does it: in mid-word and mid-number."""
    return re.sub(rf"(.{{{width}}})(?=.)", "\\1\n", text)


def strip_timestamps(text):
    return re.sub(r"(?m)^\w{3} \d\d [\d:]{8} \d{6} ", "", text)


def strip_prefixes(text):
    return re.sub(r"(?m)^\w{3} \d\d .*? -> ", "", text)


TRANSFORMATIONS = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "quoted": add_quote_prefix,
    "mailed": lambda text: (
        f"Any ideas? It worked on Monday.\n\n{add_quote_prefix(wrap_words(text))}\n-- \nOperations\n"
    ),
    "quoted-printable": lambda text: (
        b"Content-Transfer-Encoding: quoted-printable\n\n" + quopri.encodestring(add_quote_prefix(text).encode())
    ),
    "folded": wrap_characters,
    "folded-and-quoted": lambda text: add_quote_prefix(wrap_characters(text, 67)),
    "one-line": lambda text: text.replace("\n", " "),
    "mailed-on-one-line": lambda text: add_quote_prefix(wrap_words(text)).replace("\n", " "),
    "no-timestamps": strip_timestamps,
    "no-timestamps-on-one-line": lambda text: strip_timestamps(text).replace("\n", " "),
    "no-prefixes": strip_prefixes,
    "grepped": lambda text: re.sub(r"(?m)^(?=\w{3} \d\d )", "/var/log/opensm.log.1:", text),
    "tabs-expanded": lambda text: text.expandtabs(),
}
