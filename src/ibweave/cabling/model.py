"""A cabling plan as it was written, before its names are resolved, and the differences from a fabric."""

from typing import Literal, NamedTuple

type DifferenceKind = Literal["invalid", "replaced", "swapped", "moved", "missing", "slow", "unverified", "extra"]


class PlannedEnd(NamedTuple):
    """The cells of one cable end. Only `device` is never empty."""

    device: str
    port: str = ""
    hca: str = ""
    rail: str = ""


class PlannedCable(NamedTuple):
    location: str  # such as `line 12`
    label: str  # the location, if the plan has no label
    ends: tuple[PlannedEnd, PlannedEnd]
    gbps: float = 0  # 0 if the plan has no rate


class CablingPlan(NamedTuple):
    cables: tuple[PlannedCable, ...]
    warnings: tuple[str, ...] = ()


class Difference(NamedTuple):
    kind: DifferenceKind
    text: str
    labels: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
