"""Recognizes the port groups of NVIDIA's pgrp_policy_file, whose names may replace GUIDs in routing files."""

import re

from ibweave.config.diagnostics import Diagnostics, iter_content_lines, quote_text
from ibweave.config.error_codes import UNSUPPORTED_KEY

_GROUP_NAME = re.compile(r"^[^\S\n]*name[^\S\n]*:[^\S\n]*([^\s#]+)", re.MULTILINE)


def parse_port_group_names(text: str) -> frozenset[str]:
    return frozenset(_GROUP_NAME.findall(text))


def remove_port_group_lines(text: str, group_names: frozenset[str], diagnostics: Diagnostics) -> str:
    """Return `text` with each line that starts with a group name left empty, and warn of it."""
    lines = text.split("\n")
    for line, content in iter_content_lines(text):
        if (name := content.split()[0]) in group_names:
            lines[line - 1] = ""
            diagnostics.line = line
            diagnostics.add_warning(
                f"{quote_text(name)} is a port group of pgrp_policy_file, so the line is skipped; list its GUIDs",
                UNSUPPORTED_KEY,
            )
    return "\n".join(lines)
