import errno
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from ibweave.events.sinks import LogSinks
from ibweave.transport.packet_capture import wrap_with_capture
from ibweave.wire.mad import Method
from ibweave.wire.pma import PerformanceMad, PortCounters
from ibweave.wire.sa import SA_HEADER_SIZE, PathRecord, SaAttribute, SaMad
from ibweave.wire.smp import NodeInfo, Smp, SmpAttribute
from ibweave.wire.umad import Header

REPLY = {"base_version": 1, "class_version": 1, "method": Method.GET_RESPONSE}
NODE_INFO = Header(lid=0xFFFF).pack() + Smp.pack(
    **REPLY,
    mad_class=0x81,
    attribute=SmpAttribute.NODE_INFO,
    payload=int.from_bytes(NodeInfo.pack(port_count=36)) << 192,
)
COUNTERS = (
    Header(lid=9, qpn=1).pack()
    + PerformanceMad.pack(**REPLY, mad_class=4, attribute=0x12)[:64]
    + PortCounters.pack(symbol_errors=77).ljust(192, b"\0")
)
PATHS = (
    Header(lid=5, qpn=1).pack()
    + SaMad.pack(
        base_version=1,
        mad_class=3,
        class_version=2,
        method=0x92,
        attribute=SaAttribute.PATH,
        rmpp_active=1,
        record_words=8,
    )[:SA_HEADER_SIZE]
    + PathRecord.pack(dlid=12) * 7
)
TIMEOUT = Header(status=errno.ETIMEDOUT).pack() + NODE_INFO[64:88]


def create_fake_port(received_packets, sent_packets):
    channel = SimpleNamespace(
        send=sent_packets.append, receive=lambda: received_packets.pop(0) if received_packets else None
    )
    return SimpleNamespace(guid=1, name="fake", open=lambda *_: channel, close=lambda: None)


def exchange_packets(directory):
    log = LogSinks(directory / "log", flags=0x20)
    sent_packets = []
    port = wrap_with_capture(
        create_fake_port([NODE_INFO, TIMEOUT, COUNTERS], sent_packets), log.logger, directory / "pcap"
    )
    channel = port.open()
    assert list(iter(channel.receive, None)) == [NODE_INFO, TIMEOUT, COUNTERS]
    channel.send(PATHS)
    assert sent_packets == [PATHS]
    port.close()
    log.close()


def test_port_is_not_wrapped_when_capture_is_disabled():
    port = create_fake_port([], [])
    assert wrap_with_capture(port, LogSinks(None, flags=0x5F).logger, None) is port


def test_frames_are_logged_and_capture_is_private(tmp_path):
    (tmp_path / "pcap").write_text("an older, world-readable capture")
    exchange_packets(tmp_path)
    lines = (tmp_path / "log").read_text().splitlines()
    for line, expected_text in zip(
        lines, ["port_count=36", "ETIMEDOUT", "symbol_errors=77", "Sent ADMIN"], strict=True
    ):
        assert expected_text in line
    capture = (tmp_path / "pcap").stat()
    assert (capture.st_mode & 0o777, capture.st_size) == (0o600, 24 + 5 * (32 + 290))


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs Wireshark's tshark")
def test_wireshark_decodes_capture(tmp_path):
    exchange_packets(tmp_path)
    fields = "lrh.slid lrh.dlid nodeinfo.numports portcounters.symbolerrorcounter pathrecord.dlid rmpp.segmentnumber"
    command = ["tshark", "-n", "-r", tmp_path / "pcap", "-Tfields", "-Eoccurrence=f", "-e_ws.malformed"]
    output = subprocess.check_output([*command, *(f"-einfiniband.{field}" for field in fields.split())], text=True)
    rows = [[int(word, 0) for word in line.split()] for line in output.splitlines()]
    assert rows[:3] == [[0xFFFF, 0xFFFF, 36], [9, 0, 77], [0, 5, 12, 1]]
    assert [row[-1] for row in rows[3:]] == [2, 3]
