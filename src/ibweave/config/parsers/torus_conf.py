"""Parses torus-2QoS.conf: the dimensions of a torus or mesh, and the seed links that define its axes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ibweave.config.diagnostics import Diagnostics, iter_content_lines
from ibweave.config.value_parsers import parse_guid, parse_keyword, parse_number
from ibweave.util.errors import OperatorError

_AXES = "xyz"
_LINKS = tuple(f"{axis}{direction}_link" for axis in _AXES for direction in "pm")
_DATELINES = tuple(f"{axis}_dateline" for axis in _AXES)
_ARGUMENT_COUNTS = {  # required per keyword; further words on the line are ignored
    "torus": 3, "mesh": 3, "next_seed": 0, "portgroup_max_ports": 1, "port_order": 1, "max_changes": 1,
    **dict.fromkeys(_LINKS, 2), **dict.fromkeys(_DATELINES, 1),
}  # fmt: skip
_MAX_RADIX = 0xBFFF


class SeedLink(NamedTuple):
    axis: int  # 0 to 2
    step: int  # +1 or -1: from the seed's origin to the neighbour
    origin: int  # switch GUIDs
    neighbour: int


@dataclass(frozen=True)
class Seed:
    links: tuple[SeedLink, ...]  # all from one switch
    datelines: tuple[int, ...] = (0, 0, 0)  # the offset of coordinate 0 from that switch, by axis


@dataclass(frozen=True)
class TorusConfig:
    radix: tuple[int, ...]  # by axis; 1 for an axis that is not used
    wraps: tuple[bool, ...]  # by axis: True for a torus dimension, False for a mesh dimension
    seeds: tuple[Seed, ...]  # use the first whose switches are all present
    port_order: tuple[int, ...] = ()
    portgroup_max_ports: int = 16


@dataclass
class _TorusBuilder:
    axes: list[tuple[int, bool]] = field(default_factory=list)
    seeds: list[tuple[list[SeedLink], list[int]]] = field(default_factory=lambda: [([], [0, 0, 0])])
    port_order: tuple[int, ...] = ()
    portgroup_max_ports: int = 16

    def apply_directive(self, directive: str, values: list[str]) -> None:
        links, datelines = self.seeds[-1]
        if directive in ("torus", "mesh"):
            self.axes = [_parse_axis(value, wraps=directive == "torus") for value in values[:3]]
        elif directive in _LINKS:
            link = SeedLink(
                _AXES.index(directive[0]),
                1 if directive[1] == "p" else -1,
                parse_guid(values[0]),
                parse_guid(values[1]),
            )
            if links and link.origin != links[0].origin:
                raise OperatorError("the links of one seed start at different switches", "Put next_seed between them")
            links.append(link)
        elif directive in _DATELINES:
            distance = parse_number(values[0].lstrip("+-"), _MAX_RADIX)
            datelines[_AXES.index(directive[0])] = -distance if values[0].startswith("-") else distance
        elif directive == "next_seed":
            self.seeds.append(([], [0, 0, 0]))
        elif directive == "port_order":
            self.port_order = tuple(dict.fromkeys(parse_number(value, 254) for value in values))
        elif directive == "portgroup_max_ports":
            self.portgroup_max_ports = parse_number(values[0], 255, minimum=1)


def _parse_axis(text: str, wraps: bool) -> tuple[int, bool]:
    suffix = text[-1].lower()
    if suffix in "mt":
        text, wraps = text[:-1], suffix == "t"
    return max(parse_number(text, _MAX_RADIX), 1), wraps


def parse_torus(text: str, path: Path | str) -> TorusConfig:
    diagnostics = Diagnostics(path)
    builder = _TorusBuilder()
    for line, content in iter_content_lines(text):
        with diagnostics.capture_errors(line):
            first, *values = content.split()
            directive = parse_keyword(first, tuple(_ARGUMENT_COUNTS), "a keyword of this file")
            if len(values) < _ARGUMENT_COUNTS[directive]:
                raise OperatorError(
                    f"{directive} has too few values",
                    f"Give it {_ARGUMENT_COUNTS[directive]} values, not {len(values)}",
                )
            builder.apply_directive(directive, values)
    diagnostics.raise_errors()

    seeds = tuple(Seed(tuple(links), tuple(datelines)) for links, datelines in builder.seeds if links)
    if not builder.axes:
        diagnostics.add_error(None, "has no torus or mesh line", "Start with a line such as: torus 4 4 1")
    for axis, (radix, _) in enumerate(builder.axes):
        if radix > 1 and not (seeds and all(any(link.axis == axis for link in seed.links) for seed in seeds)):
            diagnostics.add_error(None, f"a seed has no link along {_AXES[axis]}", f"Add {_AXES[axis]}p_link GUID GUID")
    diagnostics.raise_errors()
    radixes, wraps = zip(*builder.axes, strict=True)
    return TorusConfig(radixes, wraps, seeds, builder.port_order, builder.portgroup_max_ports)
