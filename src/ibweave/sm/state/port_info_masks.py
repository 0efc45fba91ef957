"""Compares PortInfo records by selected fields."""

import numpy as np

from ibweave.util.arrays import Mask, Rows
from ibweave.wire.layout import Field
from ibweave.wire.smp import PortInfo


def build_field_mask(*fields: Field) -> Rows:
    """Return a PortInfo with all bits of `fields` set."""
    return np.frombuffer(PortInfo.pack(**{field.name: (1 << field.width) - 1 for field in fields}), np.uint8)


# These change without a change to the port's configuration or link.
VOLATILE_FIELDS = build_field_mask(
    PortInfo.local_port,
    PortInfo.client_reregister,
    PortInfo.m_key_violations,
    PortInfo.p_key_violations,
    PortInfo.q_key_violations,
)


def differ_in_bits(first: Rows, second: Rows, bits: Rows) -> Mask:
    return np.asarray(((first ^ second) & bits).any(axis=1))
