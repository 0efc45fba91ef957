"""The SL2VL and VL arbitration table settings for each port type."""

from dataclasses import dataclass
from typing import Any, Literal

from ibweave.config.options import KEYS, Options
from ibweave.config.value_parsers import Pairs
from ibweave.wire.smp import SL_COUNT

PortKind = Literal["ca", "sw0", "swe", "rtr"]


@dataclass(frozen=True)
class VlSettings:
    """The defaults are OpenSM's: all VLs have the same weight, and VL 0 has high priority."""

    max_vls: int = 15
    high_limit: int = 0
    vlarb_high: Pairs = tuple((vl, 0 if vl else 4) for vl in range(15))  # (VL, weight)
    vlarb_low: Pairs = tuple((vl, 4 if vl else 0) for vl in range(15))
    sl2vl: tuple[int, ...] = (*range(15), 7)  # always 16 entries


def resolve_vl_settings(options: Options, kind: PortKind) -> VlSettings:
    """Return each setting from qos_KIND_*, or else from qos_*, or else its default."""
    overrides: dict[str, Any] = {}
    for setting in VlSettings.__dataclass_fields__:
        for name in (f"qos_{setting}", f"qos_{kind}_{setting}"):
            if (value := getattr(options, name)) != KEYS[name].default:
                overrides[setting] = value
    if "sl2vl" in overrides:
        overrides["sl2vl"] += (0,) * (SL_COUNT - len(overrides["sl2vl"]))
    return VlSettings(**overrides)
