import logging
import random

import pytest
from msgspec import Raw

from ibweave.events import EventLog
from ibweave.sm.health.replicated_table import MAX_HISTORY_LENGTH, ReplicatedTable
from ibweave.storage.state_files import StateFileStore
from tests.support.subnet import simulated


def open_table(directory=None):
    event_log = EventLog(logging.Logger("test", logging.CRITICAL))
    store = StateFileStore(directory, event_log)
    return ReplicatedTable("numbers", int, store, event_log), event_log


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_a_replica_converges_from_any_version_and_reopens(seed, tmp_path):
    generator = random.Random(seed)
    expected = {}
    (master, _), (standby, _) = open_table(), open_table(tmp_path)
    standby.update_records({"stale": Raw(b"1")})
    for _ in range(8):
        for _ in range(generator.choice([1, 5, 2 * MAX_HISTORY_LENGTH])):
            key = str(generator.randrange(20))
            value = generator.choice([None, generator.randrange(99)])
            expected[key] = value
            master.update_records({key: None if value is None else Raw(b"%d" % value)})
        await standby.import_delta(master.export_delta(standby.get_version()))
        standby, _ = open_table(tmp_path)
        assert standby.decode_records() == {key: value for key, value in expected.items() if value is not None}
        assert master.export_delta(standby.get_version()) == b""


@simulated
async def test_delta_contains_only_changes_and_invalid_delta_is_rejected():
    (master, _), (standby, _) = open_table(), open_table()
    master.update_records({str(index): Raw(b"%d" % index**3) for index in range(1000)})
    base_version = master.get_version()
    master.update_records({"7": Raw(b"0")})
    delta = master.export_delta(base_version)
    assert len(delta) < 160 < len(master.export_delta(b""))
    master.update_records({"8": Raw(b'"text"')})
    for bad_delta in (delta, delta[:-9], b"garbage", master.export_delta(b"")):
        with pytest.raises(ValueError, match="numbers"):
            await standby.import_delta(bad_delta)
    assert not standby.get_keys()


@pytest.mark.parametrize("text", ['{"format":1,"vers', '{"format":2}', '{"format":1,"version":"","records":{"a":[]}}'])
@simulated
async def test_an_unreadable_file_is_reported_and_kept(text, tmp_path):
    (tmp_path / "numbers.json").write_text(text)
    table, event_log = open_table(tmp_path)
    await table.flush()
    assert not table.get_keys() and [str(entry.code) for entry in event_log.get_history()] == ["IW225"]
    assert (tmp_path / "numbers.json.damaged").read_text() == text
