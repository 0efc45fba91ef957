"""A port wrapper that logs decoded packets and captures them to a pcap file."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from ibweave.events.async_writer import AsyncWriter, RotatingFile
from ibweave.events.sinks import FRAMES
from ibweave.transport.port import Channel, Port, Registration
from ibweave.wire.mad_formatter import format_packet
from ibweave.wire.pcap import FILE_HEADER, build_pcap_records
from ibweave.wire.umad import HEADER_SIZE, Header

MAX_PCAP_BYTES = 1 << 30


def wrap_with_capture(port: Port, logger: logging.Logger, pcap_file: Path | None) -> Port:
    """Return a capturing wrapper, or `port` itself if the FRAMES level is disabled and `pcap_file` is None."""
    return _CapturingPort(port, logger, pcap_file) if pcap_file or logger.isEnabledFor(FRAMES) else port


class _CapturingPort:
    def __init__(self, port: Port, logger: logging.Logger, pcap_file: Path | None) -> None:
        self.guid = port.guid
        self.name = port.name
        self._port = port
        self._logger = logger
        self._pcap_writer = (  # private, because the capture contains M_Keys and other keys
            AsyncWriter(RotatingFile(pcap_file, MAX_PCAP_BYTES, append=False, private=True, preamble=FILE_HEADER))
            if pcap_file
            else None
        )

    def open(self, *registrations: Registration) -> Channel:
        return _CapturingChannel(self._port.open(*registrations), self._record_packet)

    def advertise_sm(self) -> None:
        self._port.advertise_sm()

    def close(self) -> None:
        self._port.close()
        if self._pcap_writer:
            self._pcap_writer.close()

    def _record_packet(self, packet: bytes, is_sent: bool) -> None:
        if self._logger.isEnabledFor(FRAMES):
            self._logger.log(FRAMES, "%s %s", "Sent" if is_sent else "Received", format_packet(packet))
        if self._pcap_writer and len(packet) > HEADER_SIZE and not Header.from_packet(packet).status:  # skip timeouts
            self._pcap_writer.put(build_pcap_records(packet, is_sent, time.time()))


class _CapturingChannel:
    def __init__(self, channel: Channel, record_packet: Callable[[bytes, bool], None]) -> None:
        self._channel = channel
        self._record_packet = record_packet

    def get_agent_id(self, mad_class: int) -> int:
        return self._channel.get_agent_id(mad_class)

    def send(self, packet: bytes) -> None:
        self._record_packet(packet, True)
        self._channel.send(packet)

    def receive(self) -> bytes | None:
        if (packet := self._channel.receive()) is not None:
            self._record_packet(packet, False)
        return packet

    def watch(self, on_readable: Callable[[], None]) -> None:
        self._channel.watch(on_readable)
