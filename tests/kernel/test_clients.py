"""The kernel's clients of the SM and SA: IPoIB, rdma_cm and umad."""

import ctypes
import re
import select
import socket
import struct
import time
from contextlib import closing
from itertools import permutations

import pytest

from lab.kernel.guest import prioritize_event_workers, run_command, wait_until
from lab.kernel.rdma_cm import CmId, Event, PortSpace
from lab.kernel.subnet import M_KEY

IPOIB_MAX_PING_SIZE = 2016  # the 2,044-byte MTU, less the IP and ICMP headers
MAX_NEW_PARTITION_DELAY_S = 0.5


def test_ports_are_active_with_distinct_lids(subnet):
    assert {host.read_attribute("state") for host in subnet.hosts} == {"4: ACTIVE"}
    assert len({host.read_attribute("lid") for host in subnet.hosts} - {"0x0"}) == len(subnet.hosts)


def test_ipv4_reaches_every_host_at_full_mtu(subnet):
    for source, destination in permutations(subnet.hosts, 2):
        assert source.can_ping(destination.ipv4, f"-W 3 -M do -s {IPOIB_MAX_PING_SIZE}")


def test_ipv6_reaches_every_host(subnet):
    for source, destination in permutations(subnet.hosts, 2):
        assert source.can_ping(destination.ipv6)


def test_multicast_from_a_send_only_member_is_delivered(subnet):
    group = ("239.1.2.3", 5000)
    with subnet.last.enter_namespace():
        receiver = socket.socket(type=socket.SOCK_DGRAM)
    with subnet.first.enter_namespace():
        sender = socket.socket(type=socket.SOCK_DGRAM)
    with receiver, sender:
        membership = socket.inet_aton(group[0]) + socket.inet_aton(subnet.last.ipv4)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        receiver.bind(group)
        sender.bind((subnet.first.ipv4, 0))

        def is_delivered():
            sender.sendto(b"payload", group)
            return select.select([receiver], [], [], 0.1)[0]

        wait_until("a datagram is delivered", is_delivered, timeout_s=2)  # the kernel joins asynchronously
        assert receiver.recv(100) == b"payload"


def test_rdma_cm_establishes_a_connection(subnet):
    assert subnet.first.can_ping(subnet.last.ipv4)  # fills the ARP cache
    with closing(CmId(subnet.last)) as server, closing(CmId(subnet.first)) as client:
        server.bind_address(subnet.last.ipv4, 7471)
        server.listen()
        client.resolve_route(subnet.last.ipv4, 7471)
        client.send_request()
        request_id = server.expect_event(Event.CONNECT_REQUEST)
        server.accept_request(request_id)
        client.expect_event(Event.CONNECT_RESPONSE)
        client.accept_response()
        assert server.expect_event(Event.ESTABLISHED) == request_id


@pytest.mark.parametrize("send_only", [False, True], ids=["full", "send_only"])
def test_rdma_cm_joins_a_new_group(subnet, send_only):
    with closing(CmId(subnet.last, PortSpace.UDP)) as member:
        member.bind_address(subnet.last.ipv4)
        member.join_group(f"239.4.5.{6 + send_only}", send_only)
        assert member.expect_event(Event.MULTICAST_JOIN) == member.id


def test_multi_segment_request_is_answered(subnet):
    """A MultiPathRecord of two RMPP segments, which the SM cannot read into a buffer for one MAD."""
    if subnet.sm_name == "opensm":
        pytest.skip("MultiPathRecord is a build option of OpenSM")
    umad = ctypes.CDLL("libibumad.so.3")
    port = umad.umad_open_port(subnet.last.device.encode(), 1)
    agent = umad.umad_register(port, 3, 2, 1, None)  # the SA class, version 2, with RMPP
    gids = [socket.inet_pton(socket.AF_INET6, host.read_attribute("gids/0")) for host in (subnet.last, subnet.first)]
    mad_header = struct.pack(">4B4xQH6x", 1, 3, 2, 0x14, 1, 0x3A)  # GetMulti(MultiPathRecord)
    sa_header = struct.pack(">3B21xQ", 1, 1, 1, 1 << 6 | 1 << 19 | 1 << 20)  # NumbPath, SGIDCount and DGIDCount
    mad = mad_header + sa_header + struct.pack(">5xB9x2B7x", 4, 8, 8) + 8 * gids[0] + 8 * gids[1]
    buffer = ctypes.create_string_buffer(bytes(64) + mad, 1 << 16)
    size = ctypes.c_int(1 << 15)
    umad.umad_set_addr(buffer, int(subnet.last.read_attribute("sm_lid"), 16), 1, 0, ctypes.c_uint(0x80010000))
    assert umad.umad_send(port, agent, buffer, len(mad), 5000, 0) == 0
    assert umad.umad_recv(port, buffer, ctypes.byref(size), 10000) == agent
    umad.umad_close_port(port)
    response = buffer.raw[64 : 64 + size.value]
    assert (umad.umad_status(buffer), response[3:6]) == (0, b"\x94\0\0")  # GetMultiResp, status 0
    assert response[64:96] == gids[1] + gids[0]  # the first PathRecord's DGID and SGID


def test_rmpp_table_arrives_complete_after_a_lost_packet(subnet, firmware):
    """The kernel on the SM's host must resend a segment, from the message that the SM wrote once."""
    client = subnet.get_other_host(subnet.master.host)
    expected = client.run_saquery("PR").stdout
    assert expected.count("PathRecord dump") >= 4  # more than one segment
    firmware.execute_command("drop_segment 2")
    assert client.run_saquery("-t 20000 PR").stdout == expected
    assert firmware.execute_command("dropped") == "1"


def test_m_key_protects_every_port(subnet):
    for host in subnet.hosts[1:]:
        command = f"smpquery -C {subnet.first.device} -t 100 portinfo {host.read_attribute('lid')}"
        assert run_command(command, check=False).returncode != 0
        assert re.search(r"ProtectBits:\.+2", run_command(f"{command} --m_key {M_KEY:#x}").stdout)


def test_new_partition_pings_promptly_and_follows_membership(subnet, kernel_log):
    first, last = subnet.first, subnet.last
    for number, host in enumerate((first, last), 1):
        host.run_ip(f"link add link {host.interface} name blue{number} up type ipoib pkey 0x8001")
        host.run_ip(f"address add 198.51.100.{number}/24 dev blue{number}")
        # The SA answers a join before the MFTs are written, and a lost ARP request is by default resent after 1 s.
        host.run_ip(f"ntable change name arp_cache dev blue{number} retrans 50")

    def is_connected():
        return first.has_carrier("blue1") and last.has_carrier("blue2") and first.can_ping("198.51.100.2")

    subnet.master.wait_until_idle()
    prioritize_event_workers()
    start_time = time.monotonic()
    subnet.reload_partitions("blue=0x0001, ipoib : ALL=full;\n")
    wait_until("the partition pings", is_connected, poll_s=0.02)
    delay_s = time.monotonic() - start_time
    print(f"The new partition pinged after {delay_s:.3f} s")
    assert delay_s < MAX_NEW_PARTITION_DELAY_S

    subnet.reload_partitions(f"blue=0x0001, ipoib : {first.guid}=full;\n")
    wait_until("the removed host has no carrier", lambda: not last.has_carrier("blue2"))
    assert not first.can_ping("198.51.100.2", "-W 0.3")
    subnet.reload_partitions(f"blue=0x0001, ipoib : {first.guid}=full, {last.guid}=limited;\n")
    wait_until("the limited member pings", is_connected)
    first.run_ip("link delete blue1")
    last.run_ip("link delete blue2")
    # IPoIB warns whenever an interface is up without its P_Key: before the partition exists, and after the removal.
    assert [warning for warning in kernel_log.pop_warnings() if "P_Key 0x8001 is not found" not in warning] == []


def test_host_recovers_from_a_link_flap(subnet, firmware):
    master = subnet.master.host
    host = subnet.get_other_host(master)
    lid = host.read_attribute("lid")
    firmware.execute_command(f"unlink {host.name}")
    wait_until("the host has no carrier", lambda: not host.has_carrier())
    time.sleep(1)
    firmware.execute_command(f"relink {host.name}")
    subnet.wait_for_master(master)
    subnet.assert_new_traffic_flows()
    assert host.read_attribute("lid") == lid


@pytest.mark.sends_invalid_joins
def test_osmtest_passes(subnet):
    client = subnet.get_other_host(subnet.master.host)
    for flow in "ca":  # create the inventory, then run all validations
        command = f"osmtest -g {client.guid} -f {flow} -i /run/osmtest.dat -l /run/logs/osmtest-{flow}.log"
        assert "PASS" in run_command(command, timeout_s=400).stdout.splitlines()[-1]
