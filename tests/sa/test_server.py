import errno
import random
import tracemalloc
from dataclasses import replace
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from ibweave.fabric.builder import Builder
from ibweave.ipoib.sa_client import SaQuery, SaResponse, build_join_query, build_path_query
from ibweave.sa import dispatcher, error_codes, scheduler
from ibweave.sa.index import subnet_index
from ibweave.sa.records import mcmember_record
from ibweave.sa.scheduler import MAX_QUEUED_PER_PORT
from ibweave.wire.mad import Method, Status
from ibweave.wire.sa import MftRecord, MultiPathRecord, NodeRecord, SaAttribute, SaMad, SaStatus
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.sa.sa_fixture import BROADCAST, GROUP, GROUP_TEMPLATE, SaFixture, build_star, create_sa_fixture
from tests.sa.test_events import build_subscription, in_event_loop
from tests.sa.test_paths import TENANTS
from tests.sa.test_records import build_alias_query, build_service_query


def test_request_flood_does_not_starve_another_port():
    fixture = create_sa_fixture()
    flooding_port, other = fixture.ca_ports[1:3]
    query = build_path_query(fixture.get_gid(flooding_port), fixture.get_gid(other))
    flood = [fixture.build_packet(flooding_port, query)] * 20_000
    replies = [
        Header.from_packet(reply).lid
        for reply in fixture.exchange_packets([*flood, fixture.build_packet(other, query)])
    ]
    assert replies.index(fixture.get_lid(other)) < 2000
    assert len(replies) < MAX_QUEUED_PER_PORT + 2000
    assert fixture.server.get_statistics().dropped == len(flood) + 1 - len(replies)
    (line,) = fixture.get_log_lines(error_codes.QUEUE_OVERFLOW)
    assert line.startswith('"h1"')


def test_short_request_preempts_large_tables(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_JOBS", 2)
    fixture = create_sa_fixture("fattree2 8")
    *table_requesters, other = fixture.ca_ports[1:9]
    tables = [
        fixture.build_packet(ca_port, SaQuery(Method.GET_TABLE, SaAttribute.PATH)) for ca_port in table_requesters
    ]
    first, *rest = fixture.exchange_packets(
        [*tables, fixture.build_packet(other, build_join_query(BROADCAST, fixture.get_gid(other), 0xFFFF))]
    )
    assert Header.from_packet(first).lid == fixture.get_lid(other)
    assert [len(SaResponse.from_mad(reply[HEADER_SIZE:]).records) for reply in rest] == [44**2] * len(table_requesters)


def test_max_jobs_bounds_table_memory(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_JOBS", 2)
    fixture = create_sa_fixture("fattree2 8")
    requests = [
        fixture.build_packet(ca_port, SaQuery(Method.GET_TABLE, SaAttribute.PATH)) for ca_port in fixture.ca_ports
    ]
    sizes = []
    fixture.send = lambda reply: sizes.append(len(reply))
    tracemalloc.start()
    fixture.exchange_packets(requests)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(sizes) == len(requests)
    assert peak < sum(sizes) / 3


def test_oversized_response_is_rejected(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_REPLY_BYTES", 500)
    fixture = create_sa_fixture()
    assert (
        fixture.send_query(fixture.ca_ports[1], SaQuery(Method.GET_TABLE, SaAttribute.NODE)).status
        == SaStatus.NO_RESOURCES
    )


def test_table_is_one_rmpp_message_even_when_empty():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    for query, records in (
        (SaQuery(Method.GET_TABLE, SaAttribute.NODE), 7),
        (SaQuery(Method.GET_TABLE, SaAttribute.SERVICE), 0),
    ):
        (reply,) = fixture.exchange_packets([fixture.build_packet(ca_port, query, timeout_ms=100)])
        header = Header.from_packet(reply)
        mad = SaMad(reply[HEADER_SIZE:])
        assert (header.timeout_ms, header.retries > 0, len(mad.data)) == (0, True, 56 + records * NodeRecord.size)
        assert (mad.method, mad.status, mad.rmpp_active) == (Method.GET_TABLE_RESPONSE, 0, 1)


def test_no_response_for_invalid_sa_key_unknown_lid_or_non_master():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    query = build_path_query(fixture.get_gid(ca_port), fixture.get_gid(ca_port))
    assert (
        fixture.exchange_packets(
            [fixture.build_packet(ca_port, query._replace(sa_key=2)), fixture.build_packet(ca_port, query, lid=999)]
        )
        == []
    )
    assert len(fixture.get_log_lines(error_codes.INVALID_SA_KEY)) == 1
    fixture.join_group(ca_port, GROUP)
    fixture.server.publish_snapshot(None)
    assert fixture.exchange_packets([fixture.build_packet(ca_port, query)]) == []
    fixture.publish_snapshot()
    assert fixture.get_members() == {BROADCAST: []}
    assert fixture.send_query(ca_port, query).status == 0


def test_einval_for_retransmitted_request_is_not_logged():
    fixture = create_sa_fixture()

    def raise_einval(_packet):
        raise OSError(errno.EINVAL, "duplicate")

    fixture.send = raise_einval
    assert (
        fixture.exchange_packets(
            [fixture.build_packet(fixture.ca_ports[1], SaQuery(Method.GET_TABLE, SaAttribute.NODE))]
        )
        == []
    )
    assert fixture.get_log_lines() == []


def test_statistics_count_requests_errors_and_clients():
    fixture = create_sa_fixture()
    busy, quiet = fixture.ca_ports[1:3]
    fixture.exchange_packets(
        [fixture.build_packet(busy, build_path_query(fixture.get_gid(busy), fixture.get_gid(quiet)))] * 5
    )
    assert fixture.send_query(quiet, SaQuery(Method.GET, 0x39)).status == Status.UNSUPPORTED_ATTRIBUTE
    statistics = fixture.server.get_statistics()
    assert (statistics.requests, statistics.error_statuses) == (
        {SaAttribute.PATH: 5, 0: 1},
        {Status.UNSUPPORTED_ATTRIBUTE: 1},
    )
    assert (statistics.requests_by_port.most_common(1), sum(statistics.latencies)) == ([(busy, 5)], 6)


def mutate_packet(packet, rng):
    """Return `packet` with a few MAD bytes changed and, occasionally, a different length."""
    mad = bytearray(packet[HEADER_SIZE:])
    for _ in range(rng.randrange(5)):
        offset = rng.choice([rng.randrange(256), rng.randrange(48, 120), rng.randrange(52, 56), 3, 17])
        mad[offset] = rng.choice([0, 1, 0xFF, rng.randrange(256), mad[offset] ^ 1 << rng.randrange(8)])
    length = rng.choice([256] * 8 + [rng.randrange(256), 5000])
    return packet[:HEADER_SIZE] + bytes(mad.ljust(length, b"\0")[:length])


@given(st.integers(0, 1 << 32), st.sampled_from(["", TENANTS]))
@in_event_loop
async def test_malformed_requests_do_not_affect_other_clients(seed, partitions):
    rng = random.Random(seed)
    fixture = SaFixture(build_star(), partitions)
    other_port, ca_port = fixture.ca_ports[:2]
    fixture.join_group(other_port, GROUP)
    fixture.send_query(other_port, build_service_query(fixture, other_port))
    multipath = SaQuery.from_fields(
        Method.GET_MULTI, SaAttribute.MULTIPATH, MultiPathRecord, source_count=1, destination_count=1
    )
    queries = [
        *(SaQuery(Method.GET_TABLE, record, sa_key=1) for record in SaAttribute),
        *(SaQuery(Method.GET, record, 1, fixture.get_lid(ca_port).to_bytes(2), sa_key=1) for record in SaAttribute),
        multipath._replace(record=multipath.record + fixture.get_gid(ca_port).to_bytes(16) * 2),
        *[
            build_subscription(),
            build_alias_query(fixture, ca_port, 3),
            build_path_query(fixture.get_gid(ca_port), fixture.get_gid(other_port)),
        ]
        * 4,
        *[build_service_query(fixture, port) for port in (ca_port, other_port)] * 3,
        *[
            build_join_query(mgid, fixture.get_gid(port), 0xFFFF, template=GROUP_TEMPLATE)
            for mgid in (GROUP, 0)
            for port in (ca_port, other_port)
        ]
        * 3,
    ]
    queries += [query._replace(method=Method.DELETE) for query in queries if query.method == Method.SET]
    requests = [mutate_packet(fixture.build_packet(ca_port, rng.choice(queries)), rng) for _ in range(300)]
    replies = fixture.exchange_packets(requests)
    assert 100 < len(replies) <= len(requests)
    assert all(len(reply) == HEADER_SIZE + 256 or SaMad(reply[HEADER_SIZE:]).rmpp_active for reply in replies)
    assert other_port in fixture.get_members()[GROUP]
    assert other_port in [service.creator for service in fixture.server.get_services()]
    fixture.server.take_pending_changes()
    assert SaFixture(build_star(), partitions).server.restore_dump(fixture.server.format_dump(), "dump")


def test_queued_retransmissions_are_served_once():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    for query in (
        SaQuery(Method.GET_TABLE, SaAttribute.NODE),
        build_join_query(0, fixture.get_gid(ca_port), 0xFFFF, template=GROUP_TEMPLATE),
    ):
        assert len(fixture.exchange_packets([fixture.build_packet(ca_port, query)] * 3)) == 1
    assert len(fixture.get_members()) == 2


def test_table_responses_are_rate_limited_per_port(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_BURST_BYTES", 2000)
    fixture = create_sa_fixture()
    heavy_user, other = fixture.ca_ports[1:3]
    nodes = SaQuery(Method.GET_TABLE, SaAttribute.NODE)
    assert [fixture.send_query(heavy_user, nodes).status for _ in range(4)] == [0, 0, 0, SaStatus.NO_RESOURCES]
    assert fixture.send_query(other, nodes).status == fixture.join_group(heavy_user, BROADCAST) == 0
    fixture.now += 1
    assert fixture.send_query(heavy_user, nodes).status == 0


def test_multi_chunk_table_tolerates_join_from_new_port(monkeypatch):
    monkeypatch.setattr(mcmember_record, "RECORDS_PER_CHUNK", 1)
    builder = Builder()
    builder.add_switch("leaf", ports=4)
    for name in ("sm", "requester"):
        builder.add_ca(name)
        builder.add_link(name, "leaf")
    fixture = create_sa_fixture(builder.build())
    builder.add_ca("added")
    builder.add_link("added", "leaf")
    requester = fixture.ca_ports[1]
    for number in range(6):
        fixture.join_group(requester, GROUP + number)
    reads = count()

    def receive():
        if next(reads) == 2:  # between two chunks
            fixture.fabric = builder.build()
            new_port = fixture.fabric.get_ca_ports()[-1]
            fixture.publish_snapshot()
            return fixture.build_packet(new_port, build_join_query(GROUP + 5, fixture.get_gid(new_port), 0xFFFF))
        return SaFixture.receive(fixture)

    fixture.receive = receive
    joined, table = fixture.exchange_packets(
        [fixture.build_packet(requester, SaQuery(Method.GET_TABLE, SaAttribute.MEMBER, sa_key=1))]
    )
    assert [len(SaResponse.from_mad(reply[HEADER_SIZE:]).records) for reply in (joined, table)] == [1, 6]


def test_new_mfts_appear_in_records_without_rebuilding_indexes(monkeypatch):
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    assert fixture.join_group(ca_port, BROADCAST) == 0
    monkeypatch.setattr(subnet_index, "LinkCapabilities", None)
    fixture.server.publish_snapshot(replace(fixture.snapshot, mft_masks=fixture.snapshot.mft_masks + 6))
    (block,) = fixture.query_table(ca_port, SaAttribute.MULTICAST_FORWARDING, MftRecord, position=0)
    assert block.table & 0xFFFF == 6
