import errno

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.wire import sa
from ibweave.wire.mad import Mad, MadClass, Method
from ibweave.wire.mad_formatter import format_packet
from ibweave.wire.pcap import build_pcap_records
from ibweave.wire.smp import NodeInfo, Notice, NoticeDetails, PortInfo, SMInfo, Smp, SmpAttribute
from ibweave.wire.umad import HEADER_SIZE, Header

KEY = 0x1122334455667788


def build_smp_packet(attribute, payload, **fields):
    return Header(lid=7).pack() + Smp.pack(
        **{"mad_class": MadClass.LID_ROUTED, "method": Method.GET_RESPONSE, "tid": 42} | fields,
        attribute=attribute,
        payload=int.from_bytes(payload.ljust(64, b"\0")),
    )


def build_sa_table_packet(attribute, *records):
    header = sa.SaMad.pack(
        mad_class=3,
        method=Method.GET_TABLE_RESPONSE,
        attribute=attribute,
        record_words=len(records[0]) // 8,
        sa_key=KEY,
    )
    return Header(lid=7).pack() + header[: sa.SA_HEADER_SIZE] + b"".join(records)


def test_directed_route_reply_is_formatted():
    path = int.from_bytes(bytes([0, 1, 7]).ljust(64, b"\0"))
    node_info = NodeInfo.pack(port_count=36, node_guid=0xAB)
    assert format_packet(
        build_smp_packet(SmpAttribute.NODE_INFO, node_info, mad_class=0x81, hop_count=2, initial_path=path)
    ) == ("DIRECTED GET_RESPONSE NODE_INFO path=0,1,7 tid=0x2a {port_count=36 node_guid=0x00000000000000ab}")


def test_timed_out_request_shows_only_header():
    packet = (
        Header(status=errno.ETIMEDOUT, lid=7).pack() + build_smp_packet(0x15, b"", method=Method.SET)[HEADER_SIZE:][:24]
    )
    assert format_packet(packet) == "LID_ROUTED SET PORT_INFO lid=7 tid=0x2a failed=ETIMEDOUT"


def test_table_shows_record_count_and_first_records():
    text = format_packet(
        build_sa_table_packet(sa.SaAttribute.PATH, *(sa.PathRecord.pack(dlid=lid) for lid in range(1, 9)))
    )
    assert text.endswith("8 records {dlid=1} {dlid=2} {dlid=3}")


@pytest.mark.parametrize(
    "packet",
    [
        build_smp_packet(SmpAttribute.PORT_INFO, PortInfo.pack(m_key=KEY), m_key=KEY),
        build_smp_packet(SmpAttribute.SM_INFO, SMInfo.pack(sm_key=KEY)),
        build_sa_table_packet(
            sa.SaAttribute.PORT_INFO, sa.PortInfoRecord.pack(port_info=int.from_bytes(PortInfo.pack(m_key=KEY)))
        ),
        build_sa_table_packet(sa.SaAttribute.SERVICE, sa.ServiceRecord.pack(key=KEY)),
    ],
    ids=["M_Key", "SM_Key", "M_Key in a record", "ServiceKey"],
)
def test_keys_are_redacted(packet):
    text = format_packet(packet)
    assert "key=hidden" in text
    assert f"{KEY:x}" not in text
    assert str(KEY) not in text


def test_bad_m_key_trap_omits_m_key():
    notice = Notice(NoticeDetails.pack(lid=0x77, m_key=KEY).ljust(Notice.size, b"\0")).replace(is_generic=1, trap=256)
    trap = Smp.pack(mad_class=1, method=Method.TRAP, attribute=SmpAttribute.NOTICE, payload=int.from_bytes(notice[:64]))
    text = format_packet(Header().pack() + trap)
    assert "trap=256" in text
    assert f"{KEY:x}" not in text


@settings(max_examples=300)
@given(
    st.sampled_from([*MadClass, 0x77]),
    st.sampled_from(Method),
    st.sampled_from([*SmpAttribute, *sa.SaAttribute, 0x1D]),
    st.randoms(use_true_random=True),
    st.integers(0, 700),
)
def test_arbitrary_bytes_give_printable_line_and_complete_pcap_records(mad_class, method, attribute, random, size):
    mad = Mad(random.randbytes(640)).replace(mad_class=mad_class, method=method, attribute=attribute)
    packet = (Header(qpn=random.getrandbits(24)).pack() + mad)[:size]
    assert format_packet(packet).isprintable()
    if size > HEADER_SIZE:
        assert len(build_pcap_records(packet, sent=True, time=1.5)) % (32 + 290) == 0
