"""A parsed SA request, and the construction of its response."""

from collections.abc import Iterator
from struct import Struct

from ibweave.events import ErrorCode
from ibweave.wire.mad import MAD_SIZE, Method
from ibweave.wire.sa import RMPP_DATA, RMPP_VERSION, SA_HEADER_SIZE, SaAttribute, get_response_method
from ibweave.wire.umad import HEADER_SIZE, PACKET_SIZE

RMPP_RETRIES = 3
MAX_REPLY_BYTES = 32 << 20  # about twice the PortInfoRecord table of a subnet that uses all LIDs

# Large results are produced in chunks, so that other clients are served in between.
RecordChunks = Iterator[bytes]

# The umad and SA headers, as wire.umad.Header and wire.sa.SaMad declare them, in one Struct for speed.
_REQUEST = Struct(">4s16x44sBBBB4x8sH2xI12xQ4xQ")
_REPLY = Struct(">4s8x4s4x44s3BBH2x8sH2xI3s17xH2xQ")
_RMPP_ACTIVE = bytes([RMPP_VERSION, RMPP_DATA, 1])
_RETRIES = Struct("=I").pack(RMPP_RETRIES)
RECORD_START = HEADER_SIZE + SA_HEADER_SIZE


class SaError(Exception):
    """Respond with MAD status `status`. If `code` is set, also log the requester's name followed by `cause`."""

    def __init__(self, status: int, code: ErrorCode | None = None, cause: str = "") -> None:
        self.status = status
        self.code = code
        self.cause = cause


class SaRequest:
    __slots__ = (
        "_address", "_agent", "_class", "_tid", "attribute", "base_version", "class_version", "mask",
        "method", "modifier", "packet", "record", "requester", "sa_key",
    )  # fmt: skip

    def __init__(self, packet: bytes, requester: int) -> None:
        self.requester = requester  # an end port
        self.packet = packet = packet.ljust(PACKET_SIZE, b"\0")  # RMPP delivers a packet without padding
        self.record = packet[RECORD_START:]
        (
            self._agent, self._address, self.base_version, self._class, self.class_version, self.method, self._tid,
            self.attribute, self.modifier, self.sa_key, self.mask,
        ) = _REQUEST.unpack_from(packet)  # fmt: skip

    @property
    def is_table_query(self) -> bool:
        return self.method in (Method.GET_TABLE, Method.GET_MULTI)

    def build_response(self, records: bytes | bytearray, record_size: int) -> bytes:
        """Build a successful response. A table always uses RMPP, whatever its length; the kernel segments it."""
        record_words = (record_size + 7) // 8 if records else 0
        if self.is_table_query:
            return self._build_header(0, record_words, _RMPP_ACTIVE, _RETRIES) + records
        return (self._build_header(0, record_words) + records).ljust(PACKET_SIZE, b"\0")

    def build_error_response(self, status: int) -> bytes:
        return self._build_header(status, 0) + self.record[: MAD_SIZE - SA_HEADER_SIZE]

    def _build_header(self, status: int, record_words: int, rmpp: bytes = b"", retries: bytes = b"") -> bytes:
        attribute = SaAttribute.PATH if self.attribute == SaAttribute.MULTIPATH else self.attribute
        return _REPLY.pack(
            self._agent, retries, self._address, self.base_version, self._class, self.class_version,
            get_response_method(self.method), status, self._tid, attribute, self.modifier, rmpp, record_words,
            self.mask,
        )  # fmt: skip
