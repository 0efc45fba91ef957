"""Formats computed changes for `--dry-run`."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ibweave.fabric.model import Fabric
from ibweave.util.arrays import Ints
from ibweave.util.formatting import MAX_LISTED
from ibweave.wire.layout import Field
from ibweave.wire.smp import PortInfo, SwitchInfo


def describe_field_change(
    fabric: Fabric, field: Field, ports: Ints, old: NDArray[np.integer], new: NDArray[np.integer]
) -> list[str]:
    """Return one line if `old` and `new`, the values of `field` on `ports`, differ. An M_Key is never shown."""
    changed = np.flatnonzero(old != new)
    if not len(changed):
        return []
    line = f"{field.name} would change on {format_ports(fabric, ports[changed])}"
    if field is PortInfo.m_key:
        return [line]
    format_spec = "#x" if field in (PortInfo.gid_prefix, SwitchInfo.multicast_top) else "d"
    return [f"{line}: {old[changed[0]]:{format_spec}} -> {new[changed[0]]:{format_spec}}"]


def format_ports(fabric: Fabric, ports: Ints) -> str:
    name = fabric.format_port(ports[0])
    kind = "ports" if fabric.port_number[ports].any() else "switches"
    return name if len(ports) == 1 else f"{len(ports):,} {kind}, such as {name}"


def format_examples(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in islice(lines, MAX_LISTED)]
