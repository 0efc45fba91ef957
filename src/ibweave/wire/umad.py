"""The kernel's header on every message that a umad descriptor carries (ib_user_mad.h).

A *packet*, everywhere in ibweave, is this header followed by a MAD. The header mixes native and
network byte order, which is why it is not a `Layout`.
"""

import struct
from typing import NamedTuple

from ibweave.wire.mad import MAD_SIZE

_NATIVE = struct.Struct("=5I")
_ADDRESS = struct.Struct(">IIH6B16sI")
_PKEY_INDEX = struct.Struct("=H6x")

HEADER_SIZE = _NATIVE.size + _ADDRESS.size + _PKEY_INDEX.size
PACKET_SIZE = HEADER_SIZE + MAD_SIZE
STATUS = slice(4, 8)
ADDRESS = slice(_NATIVE.size, HEADER_SIZE)
LID = slice(28, 30)
SL = 30


class Header(NamedTuple):
    """On receipt, the address fields are the sender's, and can be used unchanged for the reply."""

    agent: int = 0
    status: int = 0  # an errno; ETIMEDOUT on a request that the kernel returns after a timeout
    timeout_ms: int = 0
    retries: int = 0
    length: int = 0
    qpn: int = 0
    q_key: int = 0
    lid: int = 0
    sl: int = 0
    path_bits: int = 0
    grh_present: int = 0
    gid_index: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
    gid: bytes = bytes(16)
    flow_label: int = 0
    pkey_index: int = 0

    @classmethod
    def from_packet(cls, packet: bytes) -> Header:
        return cls._make(
            _NATIVE.unpack_from(packet)
            + _ADDRESS.unpack_from(packet, _NATIVE.size)
            + _PKEY_INDEX.unpack_from(packet, _NATIVE.size + _ADDRESS.size)
        )

    def pack(self) -> bytes:
        return _NATIVE.pack(*self[:5]) + _ADDRESS.pack(*self[5:-1]) + _PKEY_INDEX.pack(self.pkey_index)

    def pack_for_reply(self, timeout_ms: int = 0, retries: int = 0) -> bytes:
        """Return the header for a response. Only an RMPP response needs `timeout_ms` and `retries`."""
        return self._replace(status=0, timeout_ms=timeout_ms, retries=retries, length=0).pack()
