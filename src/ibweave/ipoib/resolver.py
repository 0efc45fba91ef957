"""A cache with asynchronous lookups, used for neighbors, paths and send-only groups.

Up to MAX_QUEUED_PACKETS packets are queued for a missing value. A stale value stays in use during its refresh, and
also if the refresh times out, so that traffic continues while the subnet has no master SM.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ibweave.ipoib.statistics import InterfaceStatistics

MAX_QUEUED_PACKETS = 3  # per key, as in Linux
MAX_ENTRIES = 4096
RETRY_DELAY_S = 1.0  # after a failed lookup


class UnresolvedError(Exception):
    """The lookup found no value for the key. The message gives the cause."""


@dataclass(slots=True)
class _Entry[Value]:
    value: Value | None = None
    expiry_time: float = -math.inf
    failure: str = ""
    lookup: asyncio.Task[None] | None = None
    queued_sends: list[Callable[[Value], None]] = field(default_factory=list)


class ResolverCache[Key, Value]:
    def __init__(
        self, resolve: Callable[[Key], Awaitable[Value]], statistics: InterfaceStatistics, lifetime_s: float = math.inf
    ) -> None:
        """`resolve` may raise UnresolvedError or TimeoutError."""
        self._resolve = resolve
        self._statistics = statistics
        self._lifetime_s = lifetime_s
        self._now = asyncio.get_running_loop().time
        self._entries: dict[Key, _Entry[Value]] = {}

    def resolve_and_send(self, key: Key, send: Callable[[Value], None]) -> None:
        """Call `send` with the value of `key`, now or after its lookup, or count a dropped packet."""
        entry = self._entries.get(key) or self._add_entry(key)
        if entry.expiry_time <= self._now() and not entry.lookup:
            entry.lookup = asyncio.create_task(self._run_lookup(key, entry))
        if entry.value is not None:
            send(entry.value)
        elif entry.lookup and len(entry.queued_sends) < MAX_QUEUED_PACKETS:
            entry.queued_sends.append(send)
        else:
            self._statistics.dropped_unresolved += 1

    def get_cached(self, key: Key) -> Value | None:
        return self._entries.get(key, _Entry()).value

    def get_failure(self, key: Key) -> str:
        return self._entries.get(key, _Entry()).failure

    def set_value(self, key: Key, value: Value) -> None:
        entry = self._entries.get(key) or self._add_entry(key)
        queued_sends = entry.queued_sends
        entry.queued_sends = []
        self._cancel_lookup(entry)
        entry.value = value
        entry.failure = ""
        entry.expiry_time = self._now() + self._lifetime_s
        for send in queued_sends:
            send(value)

    def mark_all_stale(self) -> None:
        """Expire all entries, and restart running lookups, which may have been sent to a failed master SM."""
        for key, entry in self._entries.items():
            entry.expiry_time = -math.inf
            if entry.lookup:
                entry.lookup.cancel()
                entry.lookup = asyncio.create_task(self._run_lookup(key, entry))

    def clear(self) -> None:
        while self._entries:
            self._cancel_lookup(self._entries.popitem()[1])

    def _add_entry(self, key: Key) -> _Entry[Value]:
        if len(self._entries) >= MAX_ENTRIES:
            self._cancel_lookup(self._entries.pop(next(iter(self._entries))))
        return self._entries.setdefault(key, _Entry())

    async def _run_lookup(self, key: Key, entry: _Entry[Value]) -> None:
        try:
            self.set_value(key, await self._resolve(key))
        except (UnresolvedError, TimeoutError) as error:
            if isinstance(error, UnresolvedError):
                entry.value = None
            entry.failure = str(error)
            entry.expiry_time = self._now() + RETRY_DELAY_S
            self._cancel_lookup(entry)

    def _cancel_lookup(self, entry: _Entry[Value]) -> None:
        if entry.lookup:
            entry.lookup.cancel()
        self._statistics.dropped_unresolved += len(entry.queued_sends)
        entry.lookup = None
        entry.queued_sends = []
