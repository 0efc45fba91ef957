"""Stores with their own state directories, on one real etcd cluster."""

import asyncio
import errno
import ipaddress
import logging
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ibweave.config.diagnostics import FileErrors
from ibweave.config.loader import load_configuration
from ibweave.config.store_settings import load_tls_context
from ibweave.events import EventLog
from ibweave.runtime_config.crdt import log_file
from ibweave.runtime_config.crdt.embedded import EmbeddedStore
from ibweave.runtime_config.etcd import client as etcd_client
from ibweave.runtime_config.etcd import store as etcd_store
from ibweave.runtime_config.etcd.client import EtcdClient, EtcdError
from ibweave.runtime_config.etcd.store import EtcdStore
from ibweave.runtime_config.store import StoreUnavailableError
from ibweave.storage.state_files import StateFileStore
from lab.etcd import HOST, EtcdCluster


class Stores(AsyncExitStack):
    def __init__(self, endpoints, key_prefix, directory):
        super().__init__()
        self.endpoints, self.key_prefix, self.directory = endpoints, key_prefix, directory

    def open_embedded(self, name):
        (self.directory / name).mkdir(exist_ok=True)
        return EmbeddedStore(StateFileStore(self.directory / name, EventLog(logging.Logger(name))), ord(name[0]))

    async def open_etcd(self, name, key_prefix=None, tls_context=None):
        client, event_log = EtcdClient(self.endpoints, tls_context), EventLog(logging.Logger(name))
        self.push_async_callback(client.close)
        store = EtcdStore(self.open_embedded(name), client, key_prefix or self.key_prefix, event_log)
        store.client, store.event_log = client, event_log
        await store.poll_log()
        return store


@pytest.fixture
def run_with_stores(etcd, key_prefix, tmp_path):
    async def run_scenario(scenario):
        async with Stores(etcd.endpoints, key_prefix, tmp_path) as stores:
            await scenario(stores)

    return lambda scenario: asyncio.run(run_scenario(scenario))


def get_values(store):
    return {key: value for key, (value,) in store.entries.items() if value is not None}


def get_alarms(store):
    return [entry.code.number for entry in store.event_log.get_active_alarms()]


def test_100000_memberships_are_one_commit_and_reach_a_follower_in_one_update(run_with_stores):
    changes = {f"member/0020/{guid:016x}": "full" for guid in range(100_000)}

    async def scenario(stores):
        writer, follower = await stores.open_etcd("a"), await stores.open_etcd("b")
        update_sizes = []

        async def record_update(keys):
            update_sizes.append(len(keys))

        follower.add_listener(record_update)
        await writer.commit(changes)
        await writer.commit({"drain": ""})
        await follower.poll_log()
        assert get_values(follower) == changes | {"drain": ""}
        assert update_sizes == [100_001]

    run_with_stores(scenario)


def test_of_two_masters_that_write_at_once_one_is_rejected(run_with_stores):
    async def scenario(stores):
        masters = [await stores.open_etcd(name) for name in "ab"]
        for key in map(str, range(5)):
            commits = [master.commit({key: str(index)}) for index, master in enumerate(masters)]
            results = await asyncio.gather(*commits, return_exceptions=True)
            winner_index = results.index(None)
            assert isinstance(results[1 - winner_index], StoreUnavailableError)
            assert [master.entries[key] for master in masters] == [(str(winner_index),)] * 2

    run_with_stores(scenario)


@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_commit_with_an_unknown_outcome_follows_etcd(run_with_stores, monkeypatch, is_delivered):
    async def scenario(stores):
        store = await stores.open_etcd("a")
        await store.commit({"first": "1"})

        async def lose_reply(*arguments):
            if is_delivered:
                await EtcdClient.run_transaction(store.client, *arguments)
            raise EtcdError("no reply")

        with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
            patch.setattr(store.client, "run_transaction", lose_reply)
            await store.commit({"unknown": "1"})
        assert get_values(store) == {"first": "1"} and get_alarms(store) == [715]
        await store.poll_log()
        await store.commit({"last": "1"})
        expected_keys = {"first", "unknown", "last"} if is_delivered else {"first", "last"}
        assert set(store.entries) == set((await stores.open_etcd("b")).entries) == expected_keys

    run_with_stores(scenario)


def test_a_commit_that_the_cache_cannot_save_takes_effect_once_it_can(run_with_stores, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def scenario(stores):
        store = await stores.open_etcd("a")
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailableError):
            patch.setattr(log_file, "replace_file", fail_write)
            await store.commit({"key": "1"})
        assert get_alarms(store) == [715]
        await store.poll_log()
        assert get_values(store) == {"key": "1"} and not get_alarms(store)

    run_with_stores(scenario)


def test_snapshots_bound_the_log(run_with_stores, etcd, key_prefix, monkeypatch):
    monkeypatch.setattr(etcd_store, "SNAPSHOT_RECORD_COUNT", 4)

    async def scenario(stores):
        writer, follower = await stores.open_etcd("a"), await stores.open_etcd("b")
        for index in range(21):
            await writer.commit({str(index): "1", str(index // 2): None})
            await writer.poll_log()
            if index % 7 == 0:
                await follower.poll_log()
        etcd.compact_history()
        await follower.poll_log()
        assert len(etcd.list_keys(key_prefix)) <= 5
        assert follower.entries == (await stores.open_etcd("c")).entries == writer.entries

    run_with_stores(scenario)


def test_moving_to_etcd_and_back_loses_nothing(run_with_stores, key_prefix):
    async def scenario(stores):
        await stores.open_embedded("a").commit({"from-a": "1", "removed": "1"})
        await stores.open_embedded("b").commit({"from-b": "1"})
        first, second = await stores.open_etcd("a"), await stores.open_etcd("b")
        await second.commit({"in-etcd": "1", "removed": None})
        await first.poll_log()
        for name in "ab":
            assert set(get_values(stores.open_embedded(name))) == {"from-a", "from-b", "in-etcd"}
        assert not (await stores.open_etcd("c", f"{key_prefix}/other-subnet")).entries

    run_with_stores(scenario)


@pytest.mark.parametrize("has_backup", [False, True])
def test_a_wiped_or_restored_cluster_is_rebuilt_from_the_cache(run_with_stores, etcd, tmp_path, has_backup):
    async def scenario(stores):
        store = await stores.open_etcd("a")
        store.can_certify_log = lambda: True
        await store.commit({"old": "1", "revoked": "1"})
        await store.poll_log()
        store.can_certify_log = lambda: False
        if has_backup:
            etcd.back_up(tmp_path / "backup")
        await store.commit({"new": "1", "revoked": None})
        assert store.head.is_authoritative
        etcd.restore(tmp_path / "backup" if has_backup else None)
        await store.poll_log()
        assert get_values(store) == get_values(await stores.open_etcd("b")) == {"old": "1", "new": "1"}
        assert not store.head.is_authoritative
        assert 716 in [entry.code.number for entry in store.event_log.get_history() if entry.code]

    run_with_stores(scenario)


def write_self_signed_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))]), False)
    builder = builder.add_extension(x509.BasicConstraints(True, None), True)
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    path.with_suffix(".key").write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))
    return path, path.with_suffix(".key")


def test_tls_authenticates_both_sides(reference_tools, tmp_path, monkeypatch):
    server, client, other = (write_self_signed_certificate(tmp_path / f"{name}.pem") for name in ("s", "c", "o"))
    (tmp_path / "trusted.pem").write_text(server[0].read_text() + client[0].read_text())
    flags = [f"--cert-file={server[0]}", f"--key-file={server[1]}", f"--trusted-ca-file={tmp_path / 'trusted.pem'}"]

    async def scenario(endpoints):
        async with Stores(endpoints, "/tls", tmp_path) as stores:
            store = await stores.open_etcd("a", tls_context=load_tls_context(server[0], *client))
            await store.commit({"key": "1"})
            monkeypatch.setattr(etcd_client, "REQUEST_TIMEOUT_S", 0.0)
            for paths in [(other[0], *client), (server[0], *other), (server[0], None, None), (None, None, None)]:
                store = await stores.open_etcd("b", tls_context=load_tls_context(*paths))
                assert get_alarms(store) == [715] and not store.entries

    with EtcdCluster(reference_tools.etcd, tmp_path, 1, [*flags, "--client-cert-auth"]) as cluster:
        asyncio.run(scenario(cluster.endpoints))


def load_options(directory, text):
    (directory / "opensm.conf").write_text(f"partition_config_file {directory / 'partitions.conf'}\n{text}\n")
    return load_configuration(directory / "opensm.conf", {}).config.options


def test_the_keys_are_read_from_opensm_conf(tmp_path):
    options = load_options(tmp_path, "store etcd://One:2379, two,[::1]:7/\nstore_prefix /ibweave/rail1/")
    assert (options.store, options.store_prefix) == (("one:2379", "two:2379", "[::1]:7"), "/ibweave/rail1")


@pytest.mark.parametrize(
    "text",
    [
        *(f"store {url}" for url in ("etcd://", "https://one", "etcd://one:70000", "etcd://user:secret@one")),
        "store_prefix /",
        "store etcd://one\nstore_ca_file {0}/a.key",
        "store etcd://one\nstore_cert_file {0}/a.pem\nstore_key_file {0}/a.key",
        "store etcd://one\nstore_ca_file {0}/a.pem\nstore_cert_file {0}/a.pem\nstore_key_file {0}/b.key",
        "stor etcd://one",
    ],
)
def test_invalid_settings_abort_startup(tmp_path, text):
    for name in "ab":
        write_self_signed_certificate(tmp_path / f"{name}.pem")
    with pytest.raises(FileErrors) as raised:
        load_options(tmp_path, text.format(tmp_path))
    assert "secret" not in str(raised.value)
