"""The replication transport, tested with a custom replicated state."""

import asyncio
import random

import numpy as np
import pytest

from ibweave.config.configuration import Configuration
from ibweave.sm.replication.protocol import ARGUMENT_MASK, Cipher, Operation, PullRequest, PullResponse
from ibweave.sm.replication.status import ReplicationStatus
from ibweave.sm.replication.transfer import MAX_REQUEST_BYTES
from ibweave.wire.smp import DATA_SIZE, SMState
from tests.support.subnet import Subnet, simulated


class AppendLog:
    """Each SM appends to its own log. The version is the length of each."""

    name = "test"
    is_bidirectional = True

    def __init__(self, index):
        self.index = index
        self.logs = [b""] * 3
        self.write_delay_s = 0
        self.is_disk_full = False
        self.imported_byte_count = 0

    def append_data(self, data):
        self.logs[self.index] += data

    def get_version(self):
        return np.array([len(log) for log in self.logs]).tobytes()

    def export_delta(self, remote_version):
        offsets = np.frombuffer(remote_version, np.int64).tolist()
        suffixes = [log[offset:] for log, offset in zip(self.logs, offsets, strict=True)]
        header = np.array([*offsets, *map(len, suffixes)]).tobytes()
        return header + b"".join(suffixes) if any(suffixes) else b""

    async def import_delta(self, delta):
        await asyncio.sleep(self.write_delay_s)
        if self.is_disk_full:
            raise OSError("No space left on device")
        offsets, lengths = np.frombuffer(delta[:48], np.int64).reshape(2, 3).tolist()
        data = delta[48:]
        self.imported_byte_count += len(data)
        for index, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
            self.logs[index] = max(self.logs[index], self.logs[index][:offset] + data[:length], key=len)
            data = data[length:]


async def start_sms(count=2, **standby_options):
    subnet = Subnet("fattree2 4")
    states = [AppendLog(index) for index in range(count)]
    for host, state in zip(("host0", "host7", "host4"), states, strict=False):
        options = standby_options if state.index else {"sm_priority": 10}
        subnet.start_sm(host, perfmgr=False, **options).sm.add_replicated_state(state)
        await subnet.wait_until_idle(1.5)
    return subnet, subnet.master.sm, states


def get_guid(subnet, host):
    return int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(host)])


def get_alarm_codes(instance):
    return {entry.code.number for entry in instance.event_log.get_active_alarms()}


@simulated
async def test_acknowledgement_waits_for_the_disk_of_every_standby():
    _, master, states = await start_sms(3)
    states[2].write_delay_s = 3
    states[0].append_data(b"change")
    assert await master.wait_until_replicated() == ReplicationStatus(3)
    assert [state.logs[0] for state in states] == [b"change"] * 3


@simulated
async def test_a_change_is_announced_without_waiting_for_a_poll():
    _, master, states = await start_sms()
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    for _ in range(5):
        states[0].append_data(b"change")
        assert (await master.wait_until_replicated()).copy_count == 2
    assert loop.time() - started_at < 0.25  # virtual time: one poll interval


@simulated
async def test_a_standby_change_reaches_the_master_and_the_other_standby():
    subnet, _, states = await start_sms(3)
    states[1].append_data(b"made elsewhere")
    await subnet.wait_until_idle(2)
    assert [state.logs[1] for state in states] == [b"made elsewhere"] * 3


@pytest.mark.parametrize("loss", [0, 0.05])
@simulated
async def test_a_large_transfer_completes_once_while_the_state_keeps_changing(loss):
    subnet, master, states = await start_sms()
    subnet.sim.set_packet_loss(loss)
    states[0].append_data(random.Random(1).randbytes(20_000 if loss else 100_000))
    expected = states[0].logs[0]
    acknowledgement = asyncio.create_task(master.wait_until_replicated())
    while not acknowledgement.done():
        states[0].append_data(b"x")
        await asyncio.sleep(0.002)
    assert acknowledgement.result().copy_count == 2
    assert states[1].logs[0].startswith(expected)
    assert states[1].imported_byte_count == len(states[1].logs[0])


@simulated
async def test_a_standby_with_a_full_disk_acknowledges_only_after_it_recovers():
    subnet, master, states = await start_sms()
    states[1].is_disk_full = True
    states[0].append_data(b"change")
    assert await master.wait_until_replicated() == ReplicationStatus(1, (get_guid(subnet, "host7"),))
    await subnet.wait_until_idle(1)
    assert list(map(get_alarm_codes, subnet.instances)) == [{408}, {411}]
    states[1].is_disk_full = False
    await subnet.wait_until_idle(8)
    assert master.get_replication_status() == ReplicationStatus(2)
    assert not any(map(get_alarm_codes, subnet.instances))


@simulated
async def test_standby_with_blocked_disk_write_does_not_block_changes():
    _, master, states = await start_sms()
    states[1].write_delay_s = 1000
    for timeout_s in (10, 0.1):
        states[0].append_data(b"change")
        async with asyncio.timeout(timeout_s):
            assert (await master.wait_until_replicated()).copy_count == 1


@simulated
async def test_a_standby_with_another_sa_key_never_acknowledges():
    subnet, master, states = await start_sms(sa_key=7)
    states[0].append_data(b"secret")
    assert await master.wait_until_replicated() == ReplicationStatus(1, (get_guid(subnet, "host7"),))
    await subnet.wait_until_idle(2)
    assert states[1].logs[0] == b""
    assert list(map(get_alarm_codes, subnet.instances)) == [{408}, {405}]


@simulated
async def test_an_unreachable_standby_is_reported_until_it_returns():
    subnet, master, states = await start_sms()
    subnet.sim.cut("host7")
    states[0].append_data(b"change")
    assert await master.wait_until_replicated() == ReplicationStatus(1, (get_guid(subnet, "host7"),))
    assert 408 in get_alarm_codes(subnet.master)
    subnet.sim.connect_link("host7")
    await subnet.wait_until_idle(5)
    assert master.get_replication_status() == ReplicationStatus(2)
    assert states[1].logs[0] == b"change"
    assert 408 not in get_alarm_codes(subnet.master)


@simulated
async def test_stopping_master_replicates_unannounced_change():
    subnet, _, states = await start_sms()
    states[0].append_data(b"last change")
    await subnet.master.stop()
    assert states[1].logs[0] == b"last change"


@simulated
async def test_master_does_not_wait_for_peer_without_replication():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=10, perfmgr=False)
    other = subnet.start_sm("host7", perfmgr=False)
    replicator = other.sm.replication.replicator
    replicator.handle_get = lambda modifier, payload: b""  # as OpenSM answers

    async def poll_without_beacon(port):
        return subnet.instances[0].sm.get_local_sm_info()

    replicator.poll_master = poll_without_beacon
    await subnet.wait_until_idle(5)
    assert other.status_publisher.current.state == SMState.STANDBY
    assert await subnet.master.sm.wait_until_replicated() == ReplicationStatus(1)
    assert not get_alarm_codes(subnet.master)


@simulated
async def test_malformed_requests_change_nothing_and_take_bounded_memory():
    subnet, master, states = await start_sms()
    generator = random.Random(2)
    standby_guid = get_guid(subnet, "host7")
    replicator = master.replication.replicator
    for _ in range(3000):
        argument = generator.choice([0, 1, 100, 5461, ARGUMENT_MASK, generator.getrandbits(24)])
        guid = generator.choice([standby_guid, generator.getrandbits(64)])
        payload = guid.to_bytes(8) + bytes(8) + generator.randbytes(DATA_SIZE - 16)
        replicator.handle_get(generator.choice(list(Operation)) + argument, payload)
    assert list(replicator.sessions) == [standby_guid]
    assert len(replicator.sessions[standby_guid].incoming._request) < MAX_REQUEST_BYTES + DATA_SIZE
    states[0].append_data(b"change")
    assert await master.wait_until_replicated() == ReplicationStatus(2)


def test_a_message_is_bound_to_its_keys_transfer_and_type():
    cipher = Cipher(Configuration.from_options().options)
    request = PullRequest({"lids": b"version"})
    encrypted = cipher.encrypt_message(request, b"transfer")
    assert cipher.decrypt_message(encrypted, b"transfer", PullRequest) == request
    assert cipher.decrypt_message(encrypted, b"other transfer", PullRequest) is None
    assert cipher.decrypt_message(encrypted, b"transfer", PullResponse) is None
    assert cipher.decrypt_message(b"", b"transfer", PullRequest) is None
    assert (
        Cipher(Configuration.from_options(sa_key=7).options).decrypt_message(encrypted, b"transfer", PullRequest)
        is None
    )


@simulated
async def test_a_new_lid_is_replicated_as_a_delta():
    subnet = Subnet("fattree2 16")
    subnet.sim.power_off("host3")
    subnet.start_sm("host0", sm_priority=10, perfmgr=False)
    await subnet.wait_until_idle()
    standby = subnet.start_sm("host7", perfmgr=False)
    await subnet.wait_until_idle(3)
    state = subnet.master.sm.replication.replicator._states["lids"]
    version = state.get_version()
    subnet.sim.power_on("host3")
    await subnet.wait_until_idle(2)
    assert 0 < len(state.export_delta(version)) < 40 < len(state.export_delta(b""))
    assert f"0x{get_guid(subnet, 'host3'):016x}" in standby.memory["guid2lid"]
