"""The result of `check_fabric` for a configured fabric."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckResult:
    switches: int
    hosts: int  # linked CA ports
    missing_hosts: int  # in the topology file, but not found
    unanswered: int  # SMPs with no reply; nodes behind them are not checked
    inactive_ports: int  # linked, but not Active
    bad_lids: int  # missing or shared, counting LMC
    unreachable: int  # (switch with CAs, CA LID) pairs with no route
    switch_unreachable: int  # missing routes from CAs to switch LIDs, and back
    credit_loop: bool  # whether CA-to-CA routes, all on one VL, can deadlock

    # These are valid only if `is_clean`: a missing route adds no link load.
    max_link_routes: int  # CA pairs on the most loaded ISL
    bisection: float | None  # mean fraction of the link rate, over random pairings of CAs
    mean_hops: float  # ISL hops per pair of CAs

    @property
    def faults(self) -> dict[str, int]:
        names = ("missing_hosts", "unanswered", "inactive_ports", "bad_lids", "unreachable", "switch_unreachable")
        return {name: value for name in (*names, "credit_loop") if (value := getattr(self, name))}

    @property
    def is_clean(self) -> bool:
        """Whether there are no faults. MTUs, P_Keys and multicast are not checked."""
        return not self.faults
