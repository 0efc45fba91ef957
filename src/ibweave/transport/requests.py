"""Batches of requests and replies, as arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ibweave.util.arrays import Ints, Mask, Rows

NO_REPLY = -1


@dataclass(frozen=True)
class Requests:
    devices: Ints  # a key for each request's destination; the window limits the requests in flight per key
    build: Callable[[Ints], Rows]  # builds the packets for these request indexes; called lazily, chunk by chunk
    reply_span: slice  # the bytes of each reply's MAD to return
    timeout_multiplier: int = 1  # for attributes that devices answer slowly
    is_read_only: bool = False  # a duplicate has no effect, so one may be sent before the timeout


@dataclass(frozen=True)
class Replies:
    status: Ints  # the MAD status, or NO_REPLY, in which case a Set may or may not have been applied
    data: Rows

    @classmethod
    def create_unanswered(cls, count: int, size: int) -> Replies:
        return cls(np.full(count, NO_REPLY), np.zeros((count, size), np.uint8))

    @property
    def ok(self) -> Mask:
        is_ok: Mask = self.status == 0
        return is_ok
