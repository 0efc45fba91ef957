"""Token bucket rate limiting."""

from collections.abc import Hashable


class TokenBuckets[Key: Hashable]:
    """One bucket per key. Each starts with `capacity` tokens, and refills at `rate_per_s` up to `capacity`."""

    def __init__(self, capacity: float, rate_per_s: float) -> None:
        self._capacity = capacity
        self._rate_per_s = rate_per_s
        self._buckets: dict[Key, tuple[float, float]] = {}  # the token count, and the time of its last update

    def get_tokens(self, key: Key, now: float) -> float:
        tokens, updated_at = self._buckets.get(key, (self._capacity, now))
        return min(tokens + (now - updated_at) * self._rate_per_s, self._capacity)

    def try_consume_tokens(self, key: Key, cost: float, now: float) -> bool:
        """Return whether the bucket had `cost` tokens. If not, it is emptied, so that a flood stays limited."""
        tokens = self.get_tokens(key, now)
        self._buckets[key] = max(tokens - cost, 0), now
        return tokens >= cost

    def consume_tokens(self, key: Key, cost: float, now: float) -> None:
        """Subtract a `cost` that was already incurred. The token count may become negative."""
        self._buckets[key] = self.get_tokens(key, now) - cost, now
