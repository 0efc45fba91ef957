"""The log in a real etcd cluster: atomic records, conditional writes, and faults of the cluster."""

import asyncio
import random
import signal
from base64 import b64encode
from contextlib import aclosing

import pytest

from ibweave.runtime_config.etcd import client as etcd_client
from ibweave.runtime_config.etcd.client import EtcdClient, EtcdError
from ibweave.runtime_config.etcd.log import CHUNK_BYTES, EtcdLog, HeadMovedError, OutcomeUnknownError


class InterceptedClient(EtcdClient):
    """Lets a test act before or after a request, as a slow network or another writer would."""

    intercept = None

    async def _request(self, method, body):
        async def send_request():
            return await EtcdClient._request(self, method, body)

        return await (self.intercept(body, send_request) if self.intercept else send_request())

    async def aclose(self):
        await self.close()


@pytest.fixture
def run_with_logs(etcd, key_prefix):
    """Calls scenario(log, other_log, client), where `client` is that of `log`."""

    async def run_scenario(scenario):
        async with (
            aclosing(InterceptedClient(etcd.endpoints)) as client,
            aclosing(InterceptedClient(etcd.endpoints)) as other_client,
        ):
            await scenario(EtcdLog(client, key_prefix), EtcdLog(other_client, key_prefix), client)

    return lambda scenario: asyncio.run(run_scenario(scenario))


async def append_records(log, head, *records, is_snapshot=False):
    for record in records:
        head = await log.append(head, record, b"version", is_authoritative=True, is_snapshot=is_snapshot)
    return head


def test_records_beyond_etcds_limits_are_read_back_whole(run_with_logs):
    sizes = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 6 << 20, *range(70)]
    records = [random.Random(size).randbytes(size) for size in sizes]

    async def scenario(log, other_log, _):
        middle = await append_records(log, None, *records[:4])
        head = await append_records(log, middle, *records[4:])
        assert (await other_log.read_after(None)).records == records
        assert (await other_log.read_after(middle)).records == records[4:]
        assert (await other_log.read_after(head)).records == []

    run_with_logs(scenario)


@pytest.mark.parametrize("staged_count", [0, 1, 2])
def test_a_writer_that_loses_the_race_commits_nothing(run_with_logs, etcd, key_prefix, staged_count):
    async def scenario(log, other_log, client):
        head = await append_records(log, None, b"first")
        request_indexes = iter(range(10))

        async def append_concurrently(_, send_request):
            if next(request_indexes) == staged_count:
                assert (await other_log.read_after(None)).records == [b"first"]
                await append_records(other_log, head, b"winner")
            return await send_request()

        client.intercept = append_concurrently
        with pytest.raises(HeadMovedError):
            await append_records(log, head, bytes(3 * CHUNK_BYTES))
        assert (await other_log.read_after(None)).records == [b"first", b"winner"]
        assert len(etcd.list_keys(f"{key_prefix}/log/")) == 2

    run_with_logs(scenario)


def test_a_commit_whose_reply_is_lost_is_recognised_by_its_retry(run_with_logs):
    async def scenario(log, other_log, client):
        async def lose_first_reply(_, send_request):
            await send_request()
            await append_records(other_log, (await other_log.read_after(None)).head, b"later")
            return await send_request()

        client.intercept = lose_first_reply
        await append_records(log, None, b"once")
        assert (await other_log.read_after(None)).records == [b"once", b"later"]

    run_with_logs(scenario)


def test_a_snapshot_and_a_compaction_during_a_read_lose_nothing(run_with_logs, etcd, key_prefix):
    async def scenario(log, other_log, client):
        known = await append_records(log, None, b"a")
        head = await append_records(log, known, b"b")

        async def compact(body, send_request):
            if "revision" in body:
                client.intercept = None
                await append_records(other_log, head, b"ab", is_snapshot=True)
                etcd.compact_history()
            return await send_request()

        client.intercept = compact
        assert (await log.read_after(known)).records == [b"ab"]
        assert len(etcd.list_keys(f"{key_prefix}/log/")) == 1

    run_with_logs(scenario)


def test_a_reader_from_another_history_gets_every_record(run_with_logs, etcd, key_prefix):
    async def scenario(log, other_log, _):
        known = await append_records(log, None, b"old", b"old", b"old", b"old")
        for records in ([b"x"], [b"y"] * 4, [b"z"] * 5):
            etcd.request("kv/deleterange", {"key": b64encode(f"{key_prefix}/head".encode()).decode()})
            await append_records(other_log, None, *records)
            assert (await log.read_after(known)).records == records
            with pytest.raises(HeadMovedError):
                await append_records(log, known, b"stale")

    run_with_logs(scenario)


@pytest.mark.parametrize("key_index", range(4))
def test_a_deleted_chunk_is_an_error(run_with_logs, etcd, key_prefix, key_index):
    async def scenario(log, other_log, _):
        await append_records(log, None, b"a", bytes(CHUNK_BYTES + 1), b"c")
        key = etcd.list_keys(f"{key_prefix}/log/")[key_index]
        etcd.request("kv/deleterange", {"key": b64encode(key.encode()).decode()})
        with pytest.raises(EtcdError, match="/log/"):
            await other_log.read_after(None)

    run_with_logs(scenario)


def test_a_frozen_member_is_bypassed(run_with_logs, etcd):
    async def scenario(log, other_log, _):
        head = await append_records(log, None, b"a")
        etcd.members[0].send_signal(signal.SIGSTOP)
        try:
            await append_records(log, head, b"b")
        finally:
            etcd.members[0].send_signal(signal.SIGCONT)
        assert (await other_log.read_after(None)).records == [b"a", b"b"]

    run_with_logs(scenario)


def test_without_a_quorum_nothing_is_read_or_acknowledged(run_with_logs, etcd, monkeypatch):
    async def scenario(log, other_log, _):
        head = await append_records(log, None, b"a")
        etcd.kill_members(1, 2)
        monkeypatch.setattr(etcd_client, "REQUEST_TIMEOUT_S", 0.0)
        monkeypatch.setattr(etcd_client, "ATTEMPT_TIMEOUT_S", 0.3)
        with pytest.raises(OutcomeUnknownError):
            await append_records(log, head, b"b")
        with pytest.raises(EtcdError, match=etcd.endpoints[2]):
            await other_log.read_after(None)

    run_with_logs(scenario)
