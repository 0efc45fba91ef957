"""The recent drops and outages of each link, within one master epoch."""

from dataclasses import dataclass, field
from typing import NamedTuple


class LinkDrops(NamedTuple):
    remote_port: int
    times: list[float]  # in the event loop's time


@dataclass
class LinkHistory:
    """By the link's lower port."""

    down_since: dict[int, float] = field(default_factory=dict)  # of ISLs, in the event log's time
    drops: dict[int, LinkDrops] = field(default_factory=dict)
    flapping_ports: list[int] = field(default_factory=list)
