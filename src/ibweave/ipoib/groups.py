"""The multicast group memberships of an IPoIB interface.

The broadcast group is joined first and must already exist. It determines the link's Q_Key and MTU, and the link has
a carrier while it is joined. Other joins use its parameters, which creates their group if necessary.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from ibweave.ipoib.ca_port import CaPort
from ibweave.ipoib.frames import IPV4_BROADCAST, compute_mgid
from ibweave.ipoib.resolver import ResolverCache, UnresolvedError
from ibweave.ipoib.sa_client import build_join_query, build_leave_query
from ibweave.ipoib.statistics import InterfaceStatistics
from ibweave.sim.host.queue_pair import QueuePair
from ibweave.util.backoff import compute_backoff
from ibweave.wire.sa import JoinState, MCMemberRecord
from ibweave.wire.smp import FULL_MEMBER

FIRST_BACKOFF_S, MAX_BACKOFF_S = 1.0, 16.0
MFT_UPDATE_DELAY_S = 0.05  # an SA responds to a join before the MFTs are updated


class GroupMemberships:
    def __init__(
        self,
        ca_port: CaPort,
        queue_pair: QueuePair,
        partition: int,
        statistics: InterfaceStatistics,
        on_link_change: Callable[[], None],
    ) -> None:
        """`on_link_change` is called when `broadcast` has changed."""
        self._ca_port = ca_port
        self._queue_pair = queue_pair
        self._on_link_change = on_link_change
        self._pkey = partition | FULL_MEMBER  # also for a limited member
        self.broadcast_mgid = compute_mgid(IPV4_BROADCAST, partition)
        self.broadcast: MCMemberRecord | None = None
        self.failures: dict[int, str] = {}  # by MGID
        self.joins_attempted = asyncio.Event()  # set when every desired join has been attempted
        self._desired_mgids: frozenset[int] = frozenset()
        self._joined: dict[int, MCMemberRecord] = {}
        self._confirmed: set[int] = set()  # the MGIDs in `_joined` that the current master SM has acknowledged
        self._send_only = ResolverCache(self._join_as_send_only, statistics)
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def resolve_and_send(self, mgid: int, send: Callable[[MCMemberRecord], None]) -> None:
        if group := self._joined.get(mgid):
            send(group)
        else:
            self._send_only.resolve_and_send(mgid, send)

    def set_desired_groups(self, mgids: frozenset[int]) -> None:
        if mgids != self._desired_mgids:
            self._desired_mgids = mgids
            self._changed.set()
            if self._task:
                self.joins_attempted.clear()

    def start(self) -> None:
        """Join all groups, including those already joined. Traffic continues meanwhile."""
        if self._task:
            self._task.cancel()
        self._confirmed.clear()
        self._send_only.mark_all_stale()
        self.joins_attempted.clear()
        self._task = asyncio.create_task(self._maintain_memberships())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None
        self._send_only.clear()
        self._set_broadcast(None)
        self.joins_attempted.set()

    async def _maintain_memberships(self) -> None:
        backoff_s = FIRST_BACKOFF_S
        while True:
            self._changed.clear()
            await self._reconcile_memberships()
            if not self._changed.is_set():
                self.joins_attempted.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff_s if self.failures else None):
                    await self._changed.wait()
            backoff_s = compute_backoff(backoff_s if self.failures else 0, FIRST_BACKOFF_S, MAX_BACKOFF_S)

    async def _reconcile_memberships(self) -> None:
        desired_mgids = [self.broadcast_mgid, *sorted(self._desired_mgids)]
        self.failures = {mgid: text for mgid, text in self.failures.items() if mgid in desired_mgids}
        for mgid in desired_mgids:
            if mgid not in self._confirmed:
                await self._join_as_full_member(mgid)
            if self.broadcast_mgid not in self._confirmed:
                return
        for mgid in sorted(self._joined.keys() - desired_mgids):
            self._detach_group(mgid)
            with suppress(UnresolvedError, TimeoutError):
                await self._ca_port.query_sa(build_leave_query(mgid, self._queue_pair.gid))

    async def _join_as_full_member(self, mgid: int) -> None:
        try:
            group = await self._send_join(mgid, JoinState.FULL)
        except TimeoutError as error:
            self.failures[mgid] = str(error)
            return
        except UnresolvedError as error:
            self.failures[mgid] = str(error)
            self._detach_group(mgid)
        else:
            self.failures.pop(mgid, None)
            self._detach_group(mgid)  # a new master SM may have assigned another MLID
            self._joined[mgid] = group
            self._confirmed.add(mgid)
            self._queue_pair.attach_multicast(mgid, group.mlid)
        if mgid == self.broadcast_mgid:
            self._set_broadcast(self._joined.get(mgid))

    async def _join_as_send_only(self, mgid: int) -> MCMemberRecord:
        """Join, then wait for the MFT update: queued packets would be lost, and a lost solicitation costs 1 s."""
        group = await self._send_join(mgid, JoinState.SEND_ONLY_FULL)
        await asyncio.sleep(MFT_UPDATE_DELAY_S)
        return group

    async def _send_join(self, mgid: int, state: JoinState) -> MCMemberRecord:
        template = None if mgid == self.broadcast_mgid else self.broadcast
        return MCMemberRecord(
            await self._ca_port.query_sa(build_join_query(mgid, self._queue_pair.gid, self._pkey, state, template))
        )

    def _detach_group(self, mgid: int) -> None:
        self._confirmed.discard(mgid)
        if group := self._joined.pop(mgid, None):
            self._queue_pair.detach_multicast(mgid, group.mlid)

    def _set_broadcast(self, group: MCMemberRecord | None) -> None:
        self.broadcast = group
        self._on_link_change()
