"""Whether this SM's state may be older than what the fabric holds, and the P_Keys that it retains meanwhile."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class StalenessRisk(NamedTuple):
    is_stale_since_start: bool = False  # a known peer, or the external store, has not been read since the start
    has_lost_contact: bool = False  # with a known peer, which may have been master of another part of the fabric
    synchronized_sm_lids: tuple[int, ...] = ()  # of the peers whose state has been merged

    @property
    def is_present(self) -> bool:
        return self.is_stale_since_start or self.has_lost_contact


@dataclass
class TenantHistory:
    """The P_Keys and port GUIDs of all membership entries in the run-time configuration, deleted ones included."""

    pkeys: set[int] = field(default_factory=set)
    guids: set[int] = field(default_factory=set)


class RetainedKeys(NamedTuple):
    effective: frozenset[int]  # the P_Keys to set on the port
    configured: frozenset[int]  # the port's configured P_Keys when `effective` was computed


@dataclass
class Staleness:
    """Persists across master epochs. The replicator supplies `assess_risk`."""

    assess_risk: Callable[[], StalenessRisk] = StalenessRisk
    master_synchronized_at: float = -math.inf  # the last poll of a master whose state was merged
    is_release_confirmed: bool = False  # the operator has accepted the loss of the retained P_Keys
    retained: dict[int, RetainedKeys] = field(default_factory=dict)  # by port GUID
    inspected_guids: set[int] = field(default_factory=set)  # ports whose tables were read while stale since the start
    tenant_history: TenantHistory = field(default_factory=TenantHistory)  # unlike the next, survives a restart
    tenant_pkeys: set[int] = field(default_factory=set)  # ever used at run time by this SM or a peer
    foreign_tables: dict[int, frozenset[int]] = field(default_factory=dict)  # by port GUID: the keys that raised IW220
    limited_guids: set[int] = field(default_factory=set)  # ports that this SM made limited members during IW220
    wrongly_limited_guids_by_peer: dict[int, list[int]] = field(default_factory=dict)
