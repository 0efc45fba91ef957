from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.ipoib.frames import DiscoveryMessage, LinkAddress, compute_mgid, parse_arp, parse_neighbor_discovery
from ibweave.util.formatting import format_gid

LINK_ADDRESS = LinkAddress(0x48, int(ip_address("fe80::2:c903:0:3")))
LINK_ADDRESS_HEX = "00 000048 fe80000000000000 0002c90300000003"


def pack_address(text):
    return ip_address(text).packed


@pytest.mark.parametrize(
    ("group", "partition", "mgid"),
    [
        ("255.255.255.255", 0x7FFF, "ff12:401b:ffff::ffff:ffff"),
        ("224.0.0.2", 0x0006, "ff12:401b:8006::2"),
        ("239.1.2.3", 0x7FFF, "ff12:401b:ffff::f01:203"),
        ("ff02::1:ff00:5", 0x0010, "ff12:601b:8010::1:ff00:5"),
        ("ff05:1:2:3:4:5:6:7", 0x7FFF, "ff12:601b:ffff:3:4:5:6:7"),
    ],
)
def test_groups_map_to_mgids(group, partition, mgid):
    assert format_gid(compute_mgid(pack_address(group), partition)) == mgid


def test_arp_request_encoding():
    frame = DiscoveryMessage(True, pack_address("10.0.0.1"), LINK_ADDRESS, pack_address("10.0.0.5")).build_frame(None)
    assert frame == bytes.fromhex(f"0806 0000  0020 0800 14 04 0001  {LINK_ADDRESS_HEX} 0a000001 {'00' * 20} 0a000005")


def test_neighbor_solicitation_encoding():
    source, target = pack_address("fd00::1"), pack_address("fd00::12:3456")
    frame = DiscoveryMessage(True, source, LINK_ADDRESS, target).build_frame(None)
    assert frame[:44] == bytes.fromhex("86dd 0000  60000000 0030 3a ff") + source + pack_address("ff02::1:ff12:3456")
    assert frame[44:46] + frame[48:] == bytes.fromhex(f"87 00  00000000 {target.hex()}  01 03 0000 {LINK_ADDRESS_HEX}")
    covered = frame[12:44] + bytes.fromhex("00000030 0000003a") + frame[44:]
    total = sum(int.from_bytes(covered[offset : offset + 2]) for offset in range(0, len(covered), 2))
    assert (total & 0xFFFF) + (total >> 16) == 0xFFFF


@given(st.booleans(), st.sampled_from([4, 16]), st.binary(min_size=32, max_size=32), st.integers(0, 2**24 - 1))
def test_discovery_message_round_trip(is_request, size, addresses, qpn):
    message = DiscoveryMessage(is_request, addresses[:size], LinkAddress(qpn, LINK_ADDRESS.gid), addresses[-size:])
    parse = parse_arp if size == 4 else parse_neighbor_discovery
    assert parse(message.build_frame(LINK_ADDRESS)[4:]) == message


def test_connected_mode_flag_is_excluded_from_qpn():
    assert LinkAddress.from_bytes(b"\x80" + LINK_ADDRESS.pack()[1:]) == LINK_ADDRESS


@pytest.mark.parametrize("byte_index", [7, 20, 50, 80])
def test_corrupted_or_routed_solicitation_is_rejected(byte_index):
    packet = bytearray(
        DiscoveryMessage(True, pack_address("fd00::1"), LINK_ADDRESS, pack_address("fd00::2")).build_frame(None)[4:]
    )
    packet[byte_index] ^= 1
    assert parse_neighbor_discovery(bytes(packet)) is None
