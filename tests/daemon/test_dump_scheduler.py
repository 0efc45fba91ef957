import asyncio

from ibweave.daemon import dump_scheduler
from ibweave.daemon.dump_scheduler import SA_DUMP, DumpScheduler
from ibweave.daemon.error_codes import DUMP_FAILED
from ibweave.sm.election.transitions import ElectionEvent
from ibweave.wire.smp import SMState
from tests.support.subnet import Subnet, simulated


async def start_master(output_directory):
    subnet = await Subnet.bring_up("star 2", sa_db_dump=True, log_flags=0x43, dump_files_dir=output_directory)
    return subnet.master, DumpScheduler(subnet.master.service)


@simulated
async def test_failed_dump_raises_alarm_until_retry_succeeds(tmp_path):
    master, scheduler = await start_master(output_directory := tmp_path / "dumps")
    task = asyncio.create_task(scheduler.run())
    await asyncio.sleep(5)
    assert {entry.code for entry in master.event_log.get_active_alarms()} == {DUMP_FAILED}
    output_directory.mkdir()
    await asyncio.sleep(10)
    assert {SA_DUMP, "opensm-lfts.dump"} <= {path.name for path in output_directory.iterdir()}
    assert (output_directory / SA_DUMP).read_text() == master.sa.format_dump() != ""
    assert not master.event_log.get_active_alarms()
    task.cancel()


@simulated
async def test_dump_exception_is_retried_with_backoff_and_other_dump_is_written(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(dump_scheduler, "write_dumps", lambda *_: attempts.append(None) or 1 / 0)
    master, scheduler = await start_master(tmp_path)
    task = asyncio.create_task(scheduler.run())
    await asyncio.sleep(100)
    assert 3 < len(attempts) < 10
    assert isinstance(master.internal_errors[0], ZeroDivisionError)
    assert (tmp_path / SA_DUMP).read_text()
    assert not task.done()
    task.cancel()


@simulated
async def test_demotion_during_dump_does_not_empty_sa_dump(tmp_path):
    master, scheduler = await start_master(tmp_path)
    expected, loop = master.sa.format_dump(), asyncio.get_running_loop()
    run_in_executor = loop.run_in_executor

    async def demote_then_run(*arguments):
        master.sm._state_machine.dispatch_event(ElectionEvent.HANDOVER_ACCEPTED)
        master.sm._state_machine.dispatch_event(ElectionEvent.SHUTDOWN)
        await asyncio.sleep(0.1)
        return await run_in_executor(*arguments)

    loop.run_in_executor = demote_then_run
    await scheduler.write_final_dumps()
    assert master.status_publisher.current.state == SMState.NOT_ACTIVE
    assert (tmp_path / SA_DUMP).read_text() == expected != ""
