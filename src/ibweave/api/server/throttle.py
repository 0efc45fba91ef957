"""Prevents large responses from delaying the SM.

The API thread shares the GIL with the SM. A large response is therefore generated in short time slices, no faster than
the client reads it, and is paused while the SM is rerouting.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator

from ibweave.api.context import ApiContext

TIME_SLICE_S = 0.002
IDLE_POLL_INTERVAL_S = 0.004
MAX_TOTAL_WAIT_S = 2.0  # per response, so that a fabric that changes continuously can still be inspected
MAX_OPEN_STREAMS = 16  # each retains a snapshot and its own arrays


class ResponseThrottle:
    """Throttles one response. `open_streams` is shared, and is ordered with the longest-stalled response first."""

    def __init__(self, api_context: ApiContext, open_streams: list[ResponseThrottle]) -> None:
        self._api_context, self._open_streams = api_context, open_streams
        self._remaining_wait_s = MAX_TOTAL_WAIT_S
        self._chunks: Iterator[bytes] | None = None

    async def wait_for_sm_idle(self) -> None:
        await asyncio.sleep(0)
        status_publisher = self._api_context.status_publisher
        while status_publisher.is_busy and status_publisher.current.snapshot and self._remaining_wait_s > 0:
            self._remaining_wait_s -= IDLE_POLL_INTERVAL_S
            await asyncio.sleep(IDLE_POLL_INTERVAL_S)

    def stream_chunks(self, chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
        self._chunks = iter(chunks)
        return self._generate_slices()

    async def _generate_slices(self) -> AsyncIterator[bytes]:
        try:
            while (body_slice := self._encode_next_slice()) is not None:
                yield body_slice
                await self.wait_for_sm_idle()
        finally:
            self._remove_from_open_streams()
            self._chunks = None

    def _encode_next_slice(self) -> bytes | None:
        if self._chunks is None:
            raise ConnectionAbortedError  # so that the client cannot mistake a truncated response for a complete one
        self._remove_from_open_streams()
        self._open_streams.append(self)
        if len(self._open_streams) > MAX_OPEN_STREAMS:
            self._open_streams.pop(0)._chunks = None
        ready_chunks = []
        deadline = time.monotonic() + TIME_SLICE_S
        try:
            for chunk in self._chunks:
                ready_chunks.append(chunk)
                if time.monotonic() > deadline:
                    break
        except Exception as error:
            self._api_context.event_log.log_internal_error("streaming an API response", error)
            raise
        return b"".join(ready_chunks) if ready_chunks else None

    def _remove_from_open_streams(self) -> None:
        if self in self._open_streams:
            self._open_streams.remove(self)
