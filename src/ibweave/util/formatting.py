"""Formats identifiers, counts and untrusted strings for display."""

import re
from collections.abc import Iterable
from ipaddress import IPv6Address

MAX_LISTED = 5


def format_guid(guid: int) -> str:
    return f"0x{guid:016x}"


def format_gid(gid: int) -> str:
    return str(IPv6Address(gid))


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that untrusted `text` cannot inject log lines or terminal control sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def decode_node_description(raw: bytes) -> str:
    """Decode a NodeDescription: UTF-8 up to the first NUL. Its content is untrusted, because the node sets it."""
    return escape_control_characters(raw.partition(b"\0")[0].decode(errors="replace").strip())


def pad_numbers(name: str) -> str:
    """Return a sort key that puts mlx5_10 after mlx5_9."""
    return re.sub(r"\d+", lambda match: match[0].zfill(8), name)


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_list(names: Iterable[str], limit: int = MAX_LISTED) -> str:
    """Join the first `limit` of `names`, followed by the count of those omitted."""
    all_names = list(names)
    omitted_count = len(all_names) - limit
    return ", ".join(all_names[:limit]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
