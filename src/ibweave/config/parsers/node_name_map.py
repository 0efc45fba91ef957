"""Parses the node name map, in the format of infiniband-diags: a GUID and a name on each line."""

import re

from ibweave.config.diagnostics import Diagnostics
from ibweave.config.value_parsers import parse_guid
from ibweave.util.errors import OperatorError

_ENTRY = re.compile(r'\s*([^\s#"]*)\s*(?:"([^"]*)|([^#"]*))')


def parse_node_name_map(text: str, diagnostics: Diagnostics) -> dict[int, str]:
    """Return names by node GUID. The first name for a GUID is used. A # inside quotes is part of the name.

    Names are cosmetic, so a malformed line is only a warning.
    """
    names: dict[int, str] = {}
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip()[:1] not in ("", "#"):
            guid_text, quoted_name, unquoted_name = _ENTRY.findall(content)[0]
            try:
                node_guid = parse_guid(guid_text)
            except OperatorError as error:
                diagnostics.line = line
                diagnostics.add_warning(f"{error.cause}, so the line is skipped")
                continue
            if name := re.sub(r"\s", " ", quoted_name or unquoted_name).strip():
                names.setdefault(node_guid, name)
    return names
