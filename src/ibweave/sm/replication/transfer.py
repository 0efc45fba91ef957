"""One pull: the requester writes its request in chunks, commits it, and reads the response in chunks.

The responder keeps the response that it built at the commit, so later changes of its state do not disturb the transfer.
"""

import secrets
from collections.abc import Callable

import numpy as np

from ibweave.sm.context import SmContext
from ibweave.sm.replication.protocol import (
    ARGUMENT_MASK,
    EXTENSION,
    EXTENSION_SIZE,
    Cipher,
    Operation,
    PullRequest,
    PullResponse,
)
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import DATA_SIZE, SmpAttribute

HEADER_SIZE = 16  # the requester's GUID and a random transfer ID start every Get of a transfer
WRITE_SIZE = DATA_SIZE - HEADER_SIZE
LENGTH_SIZE = 4
MAX_REQUEST_BYTES = 256 << 10
MAX_RESPONSE_BYTES = 64 << 20
BATCH_CHUNK_COUNT = 1024


class TransferError(Exception):
    """The peer stopped answering, or its response was not authentic."""


class IncomingTransfer:
    """The responder's side of one peer's latest pull."""

    def __init__(self, header: bytes) -> None:
        self.header = header
        self._request = bytearray()
        self._response = b""

    def handle_get(
        self, modifier: int, payload: bytes, context: SmContext, build_response: Callable[[PullRequest], PullResponse]
    ) -> bytes:
        """Return the extension bytes of the reply. Every operation is idempotent, since SMPs are retransmitted."""
        operation = modifier & ~ARGUMENT_MASK
        argument = modifier & ARGUMENT_MASK
        if operation == Operation.READ:
            return self._response[argument * EXTENSION_SIZE : (argument + 1) * EXTENSION_SIZE]
        if operation == Operation.WRITE:
            if (offset := argument * WRITE_SIZE) < MAX_REQUEST_BYTES:
                self._request.extend(bytes(max(0, offset - len(self._request))))
                self._request[offset : offset + WRITE_SIZE] = payload[HEADER_SIZE:]
            return b""
        if not self._response:
            cipher = Cipher(context.options)
            if request := cipher.decrypt_message(bytes(self._request[:argument]), self.header, PullRequest):
                response = cipher.encrypt_message(build_response(request), self.header + context.local_guid.to_bytes(8))
                self._response = response if len(response) <= MAX_RESPONSE_BYTES else b""
        return len(self._response).to_bytes(LENGTH_SIZE)


async def pull_state(context: SmContext, port: int, request: PullRequest) -> PullResponse:
    """Send `request` to the SM at `port`, and return its response. Raises TransferError."""
    cipher = Cipher(context.options)
    peer_guid = int(context.fabric.port_guid[port])
    header = context.local_guid.to_bytes(8) + secrets.token_bytes(8)
    encrypted = cipher.encrypt_message(request, header)
    chunks = [encrypted[offset : offset + WRITE_SIZE] for offset in range(0, len(encrypted), WRITE_SIZE)]
    writes = np.frombuffer(b"".join((header + chunk).ljust(DATA_SIZE, b"\0") for chunk in chunks), np.uint8)
    await _send_gets(context, port, Operation.WRITE + np.arange(len(chunks)), writes.reshape(-1, DATA_SIZE))

    header_row = np.frombuffer(header, np.uint8)[None]
    reply = await _send_gets(context, port, np.array([Operation.COMMIT + len(encrypted)]), header_row)
    length = int.from_bytes(reply[:LENGTH_SIZE])
    if not 0 < length <= MAX_RESPONSE_BYTES:
        raise TransferError(f"the peer rejected the request, or its response exceeds {MAX_RESPONSE_BYTES >> 20} MiB")

    received = bytearray()
    chunk_count = -(-length // EXTENSION_SIZE)
    for start in range(0, chunk_count, BATCH_CHUNK_COUNT):
        indexes = np.arange(start, min(start + BATCH_CHUNK_COUNT, chunk_count))
        received += await _send_gets(context, port, Operation.READ + indexes, header_row.repeat(len(indexes), axis=0))
    response = cipher.decrypt_message(bytes(received[:length]), header + peer_guid.to_bytes(8), PullResponse)
    if response is None:
        raise TransferError("the response failed authentication")
    return response


async def _send_gets(context: SmContext, port: int, modifiers: Ints, payloads: Rows) -> bytes:
    """Return the extension bytes of all replies. Lost Gets are repeated for as long as any is answered."""
    extensions = np.zeros((len(modifiers), EXTENSION_SIZE), np.uint8)
    pending = np.arange(len(modifiers))
    while len(pending):
        if not context.fabric.present[port]:
            raise TransferError("the peer's port is unreachable")
        ports = np.full(len(pending), port)
        replies = await context.smp_client.get(ports, SmpAttribute.SM_INFO, modifiers[pending], payloads[pending])
        if not replies.ok.any():
            raise TransferError("all SMInfo Gets failed or timed out")
        extensions[pending[replies.ok]] = replies.data[replies.ok, EXTENSION]
        pending = pending[~replies.ok]
    return extensions.tobytes()
