"""The embedded store: merging, crash safety and size."""

import errno
import logging
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.events import EventLog
from ibweave.runtime_config.crdt import embedded
from ibweave.runtime_config.crdt.embedded import EmbeddedStore
from ibweave.runtime_config.crdt.log_file import FILE_NAME
from ibweave.runtime_config.crdt.versions import encode_delta
from ibweave.sim.clock import run_virtual
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import FileError
from tests.support.subnet import simulated


def open_store(directory=None, memory=None, port_guid=1):
    files = StateFileStore(directory, EventLog(logging.Logger("test")))
    files.memory = {} if memory is None else memory
    return EmbeddedStore(files, port_guid)


def read_entries(store):
    return {key: set(values) for key, values in store.entries.items()}


async def copy_changes(source, destination):
    await destination.import_delta(source.export_delta(destination.get_version()))


INDEXES = st.integers(0, 2)
CHANGES = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([None, "", "x", "y z"]), min_size=1)


@given(st.lists(st.tuples(INDEXES, st.one_of(CHANGES, INDEXES, st.just("restart"))), max_size=40))
def test_each_key_holds_exactly_the_writes_that_no_known_write_replaced(steps):
    async def run_steps():
        disks = [{}, {}, {}]
        stores = [open_store(memory=disk, port_guid=index) for index, disk in enumerate(disks)]
        writes, replaced = [set(), set(), set()], [set(), set(), set()]
        for step_index, (index, action) in enumerate([*steps, (0, 1), (0, 2), (1, 0), (2, 0)]):
            if action == "restart":
                stores[index] = open_store(memory=disks[index], port_guid=index)
            elif isinstance(action, int):
                await copy_changes(stores[action], stores[index])
                writes[index] |= writes[action]
                replaced[index] |= replaced[action]
            else:
                await stores[index].commit(action)
                replaced[index] |= {write for write in writes[index] if write[0] in action}
                writes[index] |= {(key, value, step_index) for key, value in action.items()}
            expected = {}
            for key, value, _ in writes[index] - replaced[index]:
                expected.setdefault(key, set()).add(value)
            assert read_entries(stores[index]) == expected
        assert len({store.get_version() for store in stores}) == 1
        return disks

    assert run_virtual(run_steps()) == run_virtual(run_steps())


@simulated
async def test_a_small_change_to_a_fragmented_store_is_small_on_disk_and_on_the_wire():
    disk = {}
    store, standby = open_store(memory=disk), open_store(port_guid=2)
    await store.commit({f"key/{index}": "value" for index in range(20_000)})
    await store.commit({f"key/{index}": None for index in range(0, 20_000, 2)})
    await store.commit({"key/1": "first"})
    await copy_changes(store, standby)
    content = disk[FILE_NAME]
    await store.commit({"key/3": "second"})
    assert disk[FILE_NAME].startswith(content) and len(disk[FILE_NAME]) - len(content) < 120
    assert len(store.export_delta(standby.get_version())) <= 80 and len(store.get_version()) <= 10
    assert standby.export_delta(store.get_version()) == b""


@simulated
async def test_the_size_follows_the_live_entries_and_an_old_replica_still_merges(monkeypatch):
    monkeypatch.setattr(embedded, "MAX_TOMBSTONES", 50)
    disk, generator, live_keys, sizes = {}, random.Random(1), [], []
    old_replica, store = open_store(port_guid=2), open_store(memory=disk)
    await store.commit({"removed": "x"})
    await copy_changes(store, old_replica)
    await store.commit({"removed": None})
    await old_replica.commit({"offline": "x"})
    for restart_index in range(12):
        store = open_store(memory=disk)
        for index in range(250):
            live_keys.append(f"key/{restart_index}/{index}")
            expired = [live_keys.pop(generator.randrange(50))] if len(live_keys) > 50 else []
            await store.commit({live_keys[-1]: "value", **dict.fromkeys(expired)})
        sizes.append(len(store.export_delta(b"")))
        assert len(disk[FILE_NAME]) < 80_000
    assert sizes[-1] < sizes[1] + 1500
    await copy_changes(old_replica, store)
    await copy_changes(store, old_replica)
    assert read_entries(store) == read_entries(old_replica)
    assert {key for key, values in store.entries.items() if any(values)} == {*live_keys, "offline"}


@simulated
async def test_the_oldest_tombstones_expire_first_after_a_restart(monkeypatch):
    monkeypatch.setattr(embedded, "MAX_TOMBSTONES", 3)
    disk = {}
    for key in "hgfedcba":
        await open_store(memory=disk).commit({key: None})
    assert open_store(memory=disk).entries.keys() == set("dcba")


@simulated
async def test_an_append_that_is_interrupted_at_any_byte_loses_only_itself(tmp_path):
    store, path = open_store(tmp_path), tmp_path / FILE_NAME
    await store.commit({"a": "1"})
    size = path.stat().st_size
    await store.commit({"a": "2", "b": "2"})
    content = path.read_bytes()
    for length in range(size, len(content)):
        path.write_bytes(content[:length])
        assert read_entries(open_store(tmp_path)) == {"a": {"1"}}
    await open_store(tmp_path).commit({"c": "3"})
    assert read_entries(open_store(tmp_path)) == {"a": {"1"}, "c": {"3"}}
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("offset", [3, 40, -5])
@simulated
async def test_a_damaged_file_is_rejected(tmp_path, offset):
    store, path = open_store(tmp_path), tmp_path / FILE_NAME
    await store.commit({"a": "1"})
    await store.commit({"b": "2"})
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(FileError) as raised:
        open_store(tmp_path)
    assert raised.value.line == {3: 1, 40: 2, -5: 3}[offset]


@simulated
async def test_a_change_that_was_not_saved_never_appears(tmp_path, monkeypatch):
    def fail_to_sync(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, standby = open_store(tmp_path), open_store(port_guid=2)
    await store.commit({"a": "1"})
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fdatasync", fail_to_sync)
        await store.commit({"a": "rejected"})
    assert read_entries(store) == read_entries(open_store(tmp_path)) == {"a": {"1"}}
    await store.commit({"b": "2"})
    await copy_changes(store, standby)
    assert read_entries(standby) == read_entries(open_store(tmp_path)) == {"a": {"1"}, "b": {"2"}}


@simulated
async def test_a_malformed_or_premature_delta_changes_nothing():
    source, store = open_store(), open_store(port_guid=2)
    await source.commit({"a": "1"})
    version = source.get_version()
    await source.commit({"a": "2"})
    whole = source.export_delta(b"")
    for delta in b"x", whole[:-1], encode_delta({5: 5}, b"\xff\xff"), source.export_delta(version):
        with pytest.raises(ValueError):
            await store.import_delta(delta)
        assert not store.entries and store.get_version() == b""
    await store.import_delta(whole)
    assert read_entries(store) == {"a": {"2"}}


def test_an_sm_with_no_entries_does_not_import_the_crdt_library():
    program = (
        "import sys; from tests.support.subnet import Subnet; from ibweave.sim.clock import run_virtual;"
        "run_virtual(Subnet.bring_up('pair')); sys.exit('pycrdt' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
