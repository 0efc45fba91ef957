"""Infers from the outside which standbys a master is obliged to replicate to."""

from ibweave.sim import checks
from ibweave.wire.smp import SMState
from tests.support.faults.cluster import get_time

DETECTION_S = 2.5  # in which a standby notices that a fault has broken its directed route to the master
M_KEY_DETECTION_S = 7.0  # the same, when it repeats each request with other M_Keys
SYNCHRONIZATION_S = 0.9


class ReplicationTracker:
    def __init__(self, cluster, injector, history):
        self._cluster = cluster
        self._injector = injector
        self._history = history
        self.detection_s = M_KEY_DETECTION_S if "m_key" in cluster.configuration.fixed_options else DETECTION_S
        self._last_fault_time = -self.detection_s
        self._first_seen = {}  # by (master port, standby port)
        self._synchronized = set()

    def record_fault(self):
        self._last_fault_time = get_time()
        self._first_seen = {}
        self._synchronized = set()

    def sample_pairs(self):
        now = get_time()
        self._first_seen = {pair: self._first_seen.get(pair, now) for pair in self._find_pairs()}
        self._synchronized = set()
        if now - self._last_fault_time >= self.detection_s:
            self._synchronized = {pair for pair, time in self._first_seen.items() if now - time >= SYNCHRONIZATION_S}
        for master, standby in sorted(self._synchronized):
            self._history.record_synchronization(master, standby, now)

    def get_reachable_standbys(self, master):
        """Return the standbys that have followed `master` for a while, with no fault since."""
        return {standby for port, standby in self._synchronized if port == master and self._follows(standby, master)}

    def _find_pairs(self):
        cluster = self._cluster
        if self._injector.get_reliable_duration() < self.detection_s:
            return []
        return [
            (master, standby)
            for master in cluster.get_masters()
            for standby in cluster.running
            if self._follows(standby, master)
            and ((master, standby) in self._first_seen or checks.get_reachable_ports(cluster.sim, master)[standby])
        ]

    def _follows(self, standby, master):
        cluster = self._cluster
        status_publisher = cluster.running[standby].status_publisher
        is_following = (
            status_publisher.current.state == SMState.STANDBY
            and status_publisher.current.master_guid == cluster.get_guid(master)
        )
        return is_following and not cluster.is_frozen(standby) and not cluster.is_frozen(master)
