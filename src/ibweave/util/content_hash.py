"""Hashes that SMs of different releases compare, and that must therefore not depend on Python names."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass


def hash_content(value: object) -> bytes:
    """Return the SHA-256 of the values in `value`. Class names, field names and mapping order do not affect it."""
    return hashlib.sha256(json.dumps(_extract_content(value)).encode()).digest()


def _extract_content(value: object) -> object:
    """Convert to nested lists of scalars. Dataclass fields with compare=False are omitted."""
    match value:
        case None | int() | str():
            return value
        case bytes():
            return value.hex()
        case tuple() | list():
            return [_extract_content(item) for item in value]
        case Mapping():
            return [_extract_content((key, value[key])) for key in sorted(value)]
        case _ if is_dataclass(value):
            return [_extract_content(getattr(value, field.name)) for field in fields(value) if field.compare]
    raise TypeError(f"Cannot hash the content of a {type(value).__name__}")
