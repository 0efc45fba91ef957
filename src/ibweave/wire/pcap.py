"""Encodes packets as pcap records that Wireshark decodes.

umad provides only the MAD and the remote address, so the LRH, BTH and DETH are reconstructed.
Fields that umad does not provide are zero: the local LID, the PSN and the CRCs.
"""

import struct
from collections.abc import Iterator

from ibweave.wire.mad import GSI_Q_KEY, MAD_SIZE, PERMISSIVE_LID, Mad, MadClass
from ibweave.wire.sa import RMPP_DATA, RMPP_VERSION, SA_HEADER_SIZE, SaMad
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER
from ibweave.wire.umad import HEADER_SIZE, Header

_LINKTYPE_ERF = 197  # Wireshark reads InfiniBand only in Endace's Extensible Record Format
FILE_HEADER = struct.pack("=IHH8xII", 0xA1B2C3D4, 2, 4, 0xFFFF, _LINKTYPE_ERF)

_RECORD = struct.Struct("=4I")  # seconds, microseconds, captured length, original length
_ERF = struct.Struct(">8sBBH2xH")  # timestamp, type, flags, record length, wire length
_ERF_INFINIBAND, _ERF_VARYING_LENGTH = 21, 4
_LRH = struct.Struct(">BBHHH")  # VL; SL and LNH; DLID; packet length in words; SLID
_BTH_DETH = struct.Struct(">BxHI4xII")  # BTH: opcode, P_Key, destination QP; DETH: Q_Key, source QP
_ICRC_SIZE, _VCRC_SIZE = 4, 2
_PACKET_WORDS = (_LRH.size + _BTH_DETH.size + MAD_SIZE + _ICRC_SIZE) // 4
_LNH_IBA_LOCAL = 2
_UD_SEND_ONLY = 0x64
_MANAGEMENT_VL = 15

_RMPP = struct.Struct(">BBBxII")  # version, type, flags, segment number, payload length
_RMPP_START = Mad.modifier.span.stop
_RMPP_END = _RMPP_START + _RMPP.size
_ACTIVE, _FIRST, _LAST = 1, 2, 4


def build_pcap_records(packet: bytes, sent: bool, time: float) -> bytes:
    header = Header.from_packet(packet)
    mad = packet[HEADER_SIZE:]
    mad_class = Mad.mad_class.get(mad)
    is_smp = mad_class in (MadClass.LID_ROUTED, MadClass.DIRECTED)
    local_address = (PERMISSIVE_LID if mad_class == MadClass.DIRECTED else 0, 0 if is_smp else 1)
    remote_address = (header.lid, header.qpn)
    (slid, source_qp), (dlid, destination_qp) = (
        (local_address, remote_address) if sent else (remote_address, local_address)
    )
    vl = _MANAGEMENT_VL if is_smp else 0
    headers = _LRH.pack(vl << 4, (header.sl & 15) << 4 | _LNH_IBA_LOCAL, dlid, _PACKET_WORDS, slid)
    headers += _BTH_DETH.pack(
        _UD_SEND_ONLY, DEFAULT_PKEY | FULL_MEMBER, destination_qp, 0 if is_smp else GSI_Q_KEY, source_qp
    )
    wire_size = 4 * _PACKET_WORDS + _VCRC_SIZE
    record_size = _ERF.size + wire_size
    record = _RECORD.pack(int(time), int(time % 1 * 1e6), record_size, record_size)
    record += _ERF.pack(
        int(time * 2**32).to_bytes(8, "little"), _ERF_INFINIBAND, _ERF_VARYING_LENGTH, record_size, wire_size
    )
    uses_rmpp = mad_class == MadClass.ADMINISTRATION and len(mad) >= SA_HEADER_SIZE and SaMad(mad).rmpp_active
    segments = _split_rmpp_segments(mad) if uses_rmpp else [mad[:MAD_SIZE]]
    return b"".join(record + (headers + segment).ljust(wire_size, b"\0") for segment in segments)


def _split_rmpp_segments(mad: bytes) -> Iterator[bytes]:
    """Segment an SA message as the kernel does (IBA 13.6). Each segment repeats and counts the SA header."""
    sa_header, body = mad[_RMPP_END:SA_HEADER_SIZE], mad[SA_HEADER_SIZE:]
    segment_capacity = MAD_SIZE - SA_HEADER_SIZE
    segments = [
        sa_header + body[start : start + segment_capacity] for start in range(0, max(len(body), 1), segment_capacity)
    ]
    for number, segment in enumerate(segments, 1):
        flags = _ACTIVE
        length = 0
        if number == len(segments):
            flags |= _LAST
            length = len(segment)
        if number == 1:
            flags |= _FIRST
            length = sum(map(len, segments))
        yield mad[:_RMPP_START] + _RMPP.pack(RMPP_VERSION, RMPP_DATA, flags, number, length) + segment
