"""A job's traffic, and the share of link rate that routes give it. This module does not import Numba."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

MAX_JOB_PORTS = 8192  # the time to tune all-to-all traffic grows with the square of the port count
NO_PORT = 0  # the GUID of a rail that a host lacks


class Pattern(StrEnum):
    DEFAULT = "default"  # either a ring or all-to-all
    RING = "ring"  # on each rail, every rank sends to the next at link rate
    ALL_TO_ALL = "all-to-all"  # every port sends equally to every port of the other hosts, at link rate in total
    FLOWS = "flows"  # `Job.flows`


class Flow(NamedTuple):
    """Traffic between two hosts, on each rail. Weights are scaled so that the busiest port runs at link rate."""

    source_rank: int
    destination_rank: int
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Job:
    name: str
    hosts: tuple[tuple[int, ...], ...]  # port GUIDs by [rank][rail]; ports that are absent carry no traffic
    pattern: Pattern = Pattern.DEFAULT
    flows: tuple[Flow, ...] = ()

    def __post_init__(self) -> None:
        if (port_count := sum(map(len, self.hosts))) > MAX_JOB_PORTS:
            raise ValueError(f"job {self.name} has {port_count} ports, and the limit is {MAX_JOB_PORTS}")
        if bool(self.flows) != (self.pattern is Pattern.FLOWS):
            raise ValueError(f"job {self.name} has pattern {self.pattern} and {len(self.flows)} explicit flows")
        ranks = range(len(self.hosts))
        for flow in self.flows:
            if flow.source_rank not in ranks or flow.destination_rank not in ranks or not 0 < flow.weight < 1e300:
                raise ValueError(f"job {self.name} has an unknown rank or an invalid weight in {flow}")


class JobShare(NamedTuple):
    """A flow model's prediction, with all jobs running at once. Under `Pattern.DEFAULT`, the worse of its patterns."""

    job: Job
    share: float  # of the HCAs' link rate, from 0 to 1
    bottleneck: tuple[int, int] | None  # the switch GUID and output port number of the busiest ISL, if share < 1
    is_tunable: bool  # false under an engine without a turn model, whose routes jobs do not change
