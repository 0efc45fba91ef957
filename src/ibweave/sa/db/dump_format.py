"""The line formats of opensm-sa.dump. One template per line type both formats and parses it.

A line holds a record as hexadecimal fields: the placeholder `{4}` stands for the record's next four bytes.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ibweave.util.errors import FileError

_PLACEHOLDER = re.compile(r"\{(\d+|name)\}")
_NAME_SIZE = 64
_UNSAFE = re.compile(rb"[^ -&(-\[\]-~]")  # the quote, the backslash and non-printable bytes
_ESCAPED = re.compile(rb"\\x([0-9a-fA-F]{2})")


class LineTemplate:
    def __init__(self, text: str) -> None:
        parts = _PLACEHOLDER.split(text)
        self._literals = parts[::2]
        self._placeholders = parts[1::2]
        values = (
            "'(.{0,256}?)'" if placeholder == "name" else f"0x([0-9a-f]{{1,{2 * int(placeholder)}}})"
            for placeholder in self._placeholders
        )
        literal_patterns = (r"\s+".join(map(re.escape, literal.split(" "))) for literal in self._literals)
        self._pattern = re.compile("".join(pattern + next(values, "") for pattern in literal_patterns), re.IGNORECASE)

    def format_line(self, data: bytes) -> str:
        line = self._literals[0]
        start = 0
        for placeholder, literal in zip(self._placeholders, self._literals[1:], strict=True):
            end = start + (_NAME_SIZE if placeholder == "name" else int(placeholder))
            line += (_quote_name(data[start:end]) if placeholder == "name" else f"0x{data[start:end].hex()}") + literal
            start = end
        return line + "\n\n"

    def parse_line(self, line: str) -> bytes | None:
        match = self._pattern.fullmatch(line)
        return match and b"".join(
            _unquote_name(value) if placeholder == "name" else int(value, 16).to_bytes(int(placeholder))
            for placeholder, value in zip(self._placeholders, match.groups(), strict=True)
        )


def _quote_name(name: bytes) -> str:
    return "'" + _UNSAFE.sub(lambda match: b"\\x%02x" % match[0][0], name.rstrip(b"\0")).decode() + "'"


def _unquote_name(text: str) -> bytes:
    name = _ESCAPED.sub(lambda match: bytes([int(match[1], 16)]), text.encode())
    return name[:_NAME_SIZE].ljust(_NAME_SIZE, b"\0")


_GROUP_FIELDS = (
    ": mgid={8}:{8} port_gid={8}:{8} qkey={4} mlid={2} mtu={1} tclass={1} pkey={2} rate={1} pkt_life={1}"
    " sl_flow_hop={4} scope_state={1} proxy_join={1}"
)
GROUP = LineTemplate("MC Group {2} " + _GROUP_FIELDS)
CONFIGURED_GROUP = LineTemplate("MC Group {2}  (well known)" + _GROUP_FIELDS)
MEMBER = LineTemplate("mcm_port: port_gid={8}:{8} scope_state={1} proxy_join={1}")
SERVICE = LineTemplate(
    "Service Record: id={8} gid={8}:{8} pkey={2} lease={4} key={8}:{8} name={name} data8={8}:{8} data16={8}:{8}"
    " data32={8}:{8} data64={8}:{8} modified_time={4} lease_period={4}"
)
SUBSCRIPTION = LineTemplate(
    "InformInfo Record: subscriber_gid={8}:{8} subscriber_enum={2} InformInfo: gid={8}:{8} lid_range_begin={2}"
    " lid_range_end={2} is_generic={1} subscribe={1} trap_type={2} trap_num={2} qpn_resp_time_val={4} node_type={4}"
    " rep_addr: lid={2} path_bits={1} static_rate={1} remote_qp={4} remote_qkey={4} pkey_ix={2} sl={1}"
)
ALIASES = LineTemplate(
    "GUIDInfo Record: base_guid={8} lid={2} block_num={1} "
    + " ".join(f"guid{guid_index}={{8}}" for guid_index in range(8))
)
_TEMPLATES = (MEMBER, GROUP, CONFIGURED_GROUP, SERVICE, SUBSCRIPTION, ALIASES)


class DumpLine(NamedTuple):
    template: LineTemplate
    data: bytes


def parse_lines(text: str, path: Path | str) -> Iterator[DumpLine]:
    in_group = False
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        parsed = next(
            (DumpLine(template, data) for template in _TEMPLATES if (data := template.parse_line(line))), None
        )
        if parsed is None or (parsed.template is MEMBER and not in_group):
            cause = (
                "mcm_port line without a preceding MC Group line"
                if parsed
                else f"incomplete or unknown record {line[:40]!r}"
            )
            raise FileError(path, line_number, cause, "Use a file written by sa_db_dump, or start without sa_db_file")
        in_group = parsed.template in (MEMBER, GROUP, CONFIGURED_GROUP)
        yield parsed
