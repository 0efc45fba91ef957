"""Version vectors in the Yjs encoding, and the framing of deltas."""

import zlib
from collections.abc import Iterator, Mapping
from itertools import chain

type Version = Mapping[int, int]
"""By writer ID, the number of characters that the writer has inserted."""

CHECKSUM_SIZE = 4


def includes_version(version: Version, other: Version) -> bool:
    return all(version.get(writer_id, 0) >= clock for writer_id, clock in other.items())


def subtract_version(version: Version, other: Version) -> Version:
    """Return the clocks in which `version` is ahead of `other`."""
    return {writer_id: clock for writer_id, clock in version.items() if clock > other.get(writer_id, 0)}


def encode_version(version: Version) -> bytes:
    """Writers are sorted, so equal versions have equal encodings."""
    encoded = bytearray()
    for number in len(version), *chain.from_iterable(sorted(version.items())):
        while number >= 0x80:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def decode_version(encoded: bytes) -> Version:
    return _read_version(iter(encoded)) if encoded else {}


def encode_delta(end_clocks: Version, update: bytes) -> bytes:
    """`end_clocks` are those that a document has once it has applied all of `update`."""
    body = encode_version(end_clocks) + update
    return zlib.crc32(body).to_bytes(CHECKSUM_SIZE) + body


def decode_delta(delta: bytes) -> tuple[Version, bytes]:
    body = delta[CHECKSUM_SIZE:]
    if zlib.crc32(body).to_bytes(CHECKSUM_SIZE) != delta[:CHECKSUM_SIZE]:
        raise ValueError("the delta has a wrong checksum")
    octets = iter(body)
    return _read_version(octets), bytes(octets)


def _read_version(octets: Iterator[int]) -> Version:
    return {_read_varint(octets): _read_varint(octets) for _ in range(_read_varint(octets))}


def _read_varint(octets: Iterator[int]) -> int:
    number = 0
    for shift, octet in zip(range(0, 35, 7), octets, strict=False):
        number |= (octet & 0x7F) << shift
        if octet < 0x80 and number < 1 << 32:
            return number
    raise ValueError("the version is truncated, or holds a number over 32 bits")
