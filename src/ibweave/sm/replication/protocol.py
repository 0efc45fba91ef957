"""The messages of the replication protocol, and their authentication.

They travel in SMInfo Gets and in the 40 bytes that an SMInfo reply leaves unused. So they need no LID, route or
partition, the M_Key protects them, and another kind of SM answers with zeros. The attribute modifier holds the
operation in its top byte and an argument in the rest.
"""

import hashlib
import hmac
import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

lazy import msgspec  # an SM without peers needs neither library
lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from ibweave.config.options import Options
from ibweave.wire.smp import DATA_SIZE

EXTENSION = slice(24, DATA_SIZE)
EXTENSION_SIZE = EXTENSION.stop - EXTENSION.start
ARGUMENT_MASK = 0xFFFFFF
MAX_UNPACKED_BYTES = 128 << 20
MAGIC = b"IBW2"
LEGACY_MAGIC = b"IBW1"  # of release 0.1.0, which polls with the modifier of BEACON

_BEACON = struct.Struct(">4s6sI6sI?")
_MAC_SIZE = EXTENSION_SIZE - _BEACON.size
EPOCH_SIZE = 6


class Operation(IntEnum):
    BEACON = 0x69000000  # request and reply each carry a beacon
    WRITE = 0x6A000000  # plus the index of a chunk of a PullRequest
    COMMIT = 0x6B000000  # plus the PullRequest's length; the reply has the PullResponse's
    READ = 0x6C000000  # plus the index of a chunk of the PullResponse


class Position(NamedTuple):
    """Identifies the state that one SM offers. The epoch is random, and changes with the SM's role."""

    epoch: bytes = bytes(EPOCH_SIZE)
    revision: int = 0

    def includes(self, other: Position) -> bool:
        return self.epoch == other.epoch and self.revision >= other.revision


class Beacon(NamedTuple):
    offered: Position
    imported: Position  # of the receiver's state, on the sender's disk
    has_import_failed: bool


class PullRequest(NamedTuple):
    versions: dict[str, bytes]  # of the states that the requester accepts, by name


class PullResponse(NamedTuple):
    position: Position
    deltas: dict[str, bytes]
    merged_guids: list[int]  # the SMs whose state the responder has merged since it started
    tenant_pkeys: list[int]
    wrongly_limited_guids: list[int]  # ports whose limited default P_Key is no evidence of foreign partitions


class Cipher:
    """Authenticates beacons and encrypts pulls, with keys derived from sm_key and sa_key."""

    def __init__(self, options: Options) -> None:
        secret = struct.pack(">4sQQ", MAGIC, options.sm_key, options.sa_key)
        self._pull_key = hmac.digest(secret, b"pull", hashlib.sha512)
        self._beacon_key = hmac.digest(secret, b"beacon", hashlib.sha256)

    def encode_beacon(self, sender_guid: int, beacon: Beacon) -> bytes:
        body = _BEACON.pack(MAGIC, *beacon.offered, *beacon.imported, beacon.has_import_failed)
        return body + self._compute_mac(sender_guid, body)

    def decode_beacon(self, sender_guid: int, data: bytes) -> Beacon | None:
        """Return None unless `sender_guid` encoded `data` with the same keys."""
        body = data[: _BEACON.size]
        mac = data[_BEACON.size :]
        if not hmac.compare_digest(mac, self._compute_mac(sender_guid, body)):
            return None
        _, epoch, revision, imported_epoch, imported_revision, has_failed = _BEACON.unpack(body)
        return Beacon(Position(epoch, revision), Position(imported_epoch, imported_revision), has_failed)

    def encrypt_message(self, message: PullRequest | PullResponse, header: bytes) -> bytes:
        """`header` binds the message to one transfer, so that it cannot be replayed in another."""
        compressed = zlib.compress(msgspec.msgpack.encode(message), 1)
        return AESSIV(self._pull_key).encrypt(compressed, [header, type(message).__name__.encode()])

    def decrypt_message[Message](self, data: bytes, header: bytes, message_type: type[Message]) -> Message | None:
        """Return None if `data` is forged, malformed or larger than MAX_UNPACKED_BYTES."""
        try:
            compressed = AESSIV(self._pull_key).decrypt(data, [header, message_type.__name__.encode()])
            encoded = zlib.decompressobj().decompress(compressed, MAX_UNPACKED_BYTES)
            return msgspec.msgpack.decode(encoded, type=message_type)
        except InvalidTag, ValueError, zlib.error, msgspec.DecodeError:
            return None

    def _compute_mac(self, sender_guid: int, body: bytes) -> bytes:
        return hmac.digest(self._beacon_key, sender_guid.to_bytes(8) + body, hashlib.sha256)[:_MAC_SIZE]
