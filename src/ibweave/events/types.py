"""The events of an SM. They identify ports by GUID and port number, so they stay valid outside this process."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ibweave.events.error_code import ErrorCode
from ibweave.wire.smp import SMState


class PortId(NamedTuple):
    node_guid: int
    port_number: int  # 0 for a switch as a whole


@dataclass(frozen=True, slots=True)
class ActiveAlarm:
    code: ErrorCode
    text: str
    ports: tuple[PortId, ...]
    since: float
    causes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Event:
    """The base class of all events."""


@dataclass(frozen=True, slots=True)
class SmStateChanged(Event):
    state: SMState


@dataclass(frozen=True, slots=True)
class SmExiting(Event):
    """The daemon is shutting down."""


@dataclass(frozen=True, slots=True)
class HandedOver(Event):
    successor: PortId


@dataclass(frozen=True, slots=True)
class StandingBy(Event):
    master: PortId


@dataclass(frozen=True, slots=True)
class SubnetUp(Event):
    was_up: bool  # true after a reroute during which the subnet stayed up


@dataclass(frozen=True, slots=True)
class SubnetPartlyUp(Event):
    faults: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Rerouted(Event):
    duration_s: float
    block_count: int


@dataclass(frozen=True, slots=True)
class Rebalanced(Event):
    """The ratios compare the routes before rebalancing with fresh routes."""

    duration_s: float
    block_count: int
    max_link_load_ratio: float
    bisection_ratio: float


@dataclass(frozen=True, slots=True)
class LinkChanged(Event):
    port: PortId
    remote_port: PortId
    is_up: bool
    is_covered: bool  # by an alarm, or by the loss of both of its nodes; the log then has no line for it


@dataclass(frozen=True, slots=True)
class TrapReceived(Event):
    trap_number: int | None  # None for a vendor trap
    source_lid: int
    sender: PortId | None  # None if no port has `source_lid`


@dataclass(frozen=True, slots=True)
class ConfigReloaded(Event):
    changes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class DrainAdded(Event):
    port: PortId
    target_name: str


@dataclass(frozen=True, slots=True)
class DrainsRemoved(Event):
    ports: tuple[PortId, ...]
    target_names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PartitionChanged(Event):
    pkey: int
    outcome: str


@dataclass(frozen=True, slots=True)
class AlarmRaised(Event):
    alarm: ActiveAlarm
    rate_limit_key: Hashable = field(default=None, compare=False, repr=False)  # local to this process


@dataclass(frozen=True, slots=True)
class AlarmCleared(Event):
    alarm: ActiveAlarm
    rate_limit_key: Hashable = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class AlarmWithdrawn(Event):
    """This SM no longer evaluates the alarm, whose cause may persist."""

    alarm: ActiveAlarm


@dataclass(frozen=True, slots=True)
class ProblemOccurred(Event):
    """A transient problem, which has no start and end as an alarm does."""

    code: ErrorCode
    text: str
    ports: tuple[PortId, ...]
    rate_limit_key: Hashable = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class InternalErrorOccurred(Event):
    operation: str
    error: BaseException


@dataclass(frozen=True, slots=True)
class InfoMessage(Event):
    """A message for the operator, with no fields to query."""

    text: str
