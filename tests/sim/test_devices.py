"""SMP handling by the simulated devices, and injected device faults."""

import asyncio

import pytest

from ibweave.fabric.builder import Builder
from ibweave.sim.devices.hardware import PortEvent
from ibweave.wire.mad import Method, Status
from ibweave.wire.smp import (
    EXTENDED_SPEEDS_MODIFIER,
    Capability,
    NodeInfo,
    Notice,
    NoticeDetails,
    PhysicalState,
    PortInfo,
    PortState,
    Smp,
    SmpAttribute,
    SwitchInfo,
    Trap,
)
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.sim.sim_fixture import SimFixture
from tests.support.subnet import simulated

SWITCH_PATH = [1]
CA_PATH = [1, 2]


async def get_port_info(fixture, path, port_number=0, **options):
    return PortInfo(await fixture.query_payload(path, SmpAttribute.PORT_INFO, port_number, **options))


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"state": PortState.INIT},
        {"state": PortState.ACTIVE},
        {"physical_state": PhysicalState.LINK_UP},
        {"neighbor_mtu": 0},
        {"neighbor_mtu": 6},
        {"operational_vls": 5},
        {"width_enabled": 8},
        {"sm_lid": 0xC000},
    ],
)
@simulated
async def test_one_invalid_field_rejects_entire_set(invalid_fields):
    fixture = SimFixture("star 2")
    before = await get_port_info(fixture, CA_PATH)
    assert await fixture.set_port_info(CA_PATH, lid=9, **invalid_fields) == Status.INVALID_FIELD
    assert (await get_port_info(fixture, CA_PATH)).data == before.data


@simulated
async def test_port_state_transitions_are_armed_then_active_without_repeats():
    fixture = SimFixture("star 2")
    steps = [(CA_PATH, 0, PortState.ARMED)] * 2 + [(CA_PATH, 0, PortState.ACTIVE), (SWITCH_PATH, 2, PortState.ARMED)]
    steps += [(CA_PATH, 0, PortState.ACTIVE)] * 2 + [(SWITCH_PATH, 0, PortState.ARMED)]
    rejected = [bool(await fixture.set_port_info(path, port_number, state=state)) for path, port_number, state in steps]
    assert rejected == [False, True, True, False, False, True, True]
    await fixture.set_port_info(SWITCH_PATH, 2, state=PortState.DOWN)
    assert (await get_port_info(fixture, CA_PATH)).state == PortState.INIT


@simulated
async def test_enhanced_port0_accepts_armed_and_active():
    builder = Builder()
    builder.add_switch("sw", enhanced=True)
    builder.add_link(builder.add_ca("host").description, "sw")
    fixture = SimFixture(builder.build())
    assert await fixture.set_port_info(SWITCH_PATH, lmc=1, state=PortState.ARMED) == 0
    assert await fixture.set_port_info(SWITCH_PATH, state=PortState.ACTIVE) == 0


@simulated
async def test_zero_means_unchanged_only_in_some_fields():
    fixture = SimFixture("star 2")
    await fixture.set_port_info(CA_PATH, operational_vls=3, subnet_timeout=18)
    await fixture.set_port_info(
        CA_PATH, operational_vls=0, width_enabled=0, speed_enabled=0, subnet_timeout=0, mtu_cap=1
    )
    info = await get_port_info(fixture, CA_PATH)
    assert (info.operational_vls, info.width_enabled, info.speed_enabled, info.mtu_cap) == (3, 3, 7, 5)
    assert info.subnet_timeout == 0


@simulated
async def test_speeds_change_only_when_the_link_retrains():
    fixture = SimFixture("star 2 link=4xXDR")
    port, get_gbps = fixture.sim.resolve_port("sw0:2"), lambda: fixture.sim.fabric.get_link_gbps([port])[0]
    for extended, gbps in ((3, 100), (30, 40), (31, 800)):
        before = get_gbps()
        await fixture.set_port_info(SWITCH_PATH, 2 | EXTENDED_SPEEDS_MODIFIER, speed_ext_enabled=extended)
        assert get_gbps() == before
        await fixture.set_port_info(SWITCH_PATH, 2, physical_state=PhysicalState.POLLING)
        assert await fixture.send_smp(CA_PATH, SmpAttribute.NODE_INFO) is None
        assert get_gbps() == gbps
    fixture.sim.degrade_link(port, lanes=2)
    await asyncio.sleep(1)
    assert get_gbps() == 400
    await fixture.set_port_info(SWITCH_PATH, 2, physical_state=PhysicalState.DISABLED)
    fixture.sim.reboot("host1")
    await asyncio.sleep(1)
    assert (await get_port_info(fixture, SWITCH_PATH, 2)).state == PortState.DOWN


@simulated
async def test_tables_start_uninitialized_and_reboot_resets_configuration():
    fixture = await SimFixture.bring_up("line 2")
    path = fixture.get_path("sw1")
    written = await fixture.query_payload(path, SmpAttribute.LINEAR_FORWARDING)
    assert 255 not in await fixture.query_payload(path, SmpAttribute.LINEAR_FORWARDING, 5)
    assert any(await fixture.query_payload(path, SmpAttribute.MULTICAST_FORWARDING))
    assert not SwitchInfo(await fixture.query_payload(path, SmpAttribute.SWITCH_INFO)).port_state_change
    fixture.sim.reboot("sw1")
    await asyncio.sleep(1)
    info = SwitchInfo(await fixture.query_payload(path, SmpAttribute.SWITCH_INFO))
    assert (info.port_state_change, info.linear_top, (await get_port_info(fixture, path)).lid) == (1, 0, 0)
    assert await fixture.query_payload(path, SmpAttribute.LINEAR_FORWARDING) != written


@pytest.mark.parametrize(
    ("path", "attribute", "modifier", "status"),
    [
        (SWITCH_PATH, SmpAttribute.LINEAR_FORWARDING, 768, Status.INVALID_FIELD),
        (SWITCH_PATH, SmpAttribute.MULTICAST_FORWARDING, 32, Status.INVALID_FIELD),
        (SWITCH_PATH, SmpAttribute.MULTICAST_FORWARDING, 1 << 28, Status.INVALID_FIELD),
        (SWITCH_PATH, SmpAttribute.PKEY_TABLE, 1 << 16 | 1, Status.INVALID_FIELD),
        (SWITCH_PATH, SmpAttribute.PORT_INFO, 3, Status.INVALID_FIELD),
        (CA_PATH, SmpAttribute.PORT_INFO, EXTENDED_SPEEDS_MODIFIER, Status.INVALID_FIELD),
        (CA_PATH, SmpAttribute.GUID_INFO, 4, Status.INVALID_FIELD),
        (CA_PATH, SmpAttribute.VL_ARBITRATION, 2 << 16, Status.INVALID_FIELD),
        (CA_PATH, SmpAttribute.SWITCH_INFO, 0, Status.UNSUPPORTED_ATTRIBUTE),
        (CA_PATH, 0xFF91, 0, Status.UNSUPPORTED_ATTRIBUTE),
    ],
)
@simulated
async def test_unsupported_attribute_or_modifier_is_rejected(path, attribute, modifier, status):
    assert (await SimFixture("star 2 link=4xQDR").send_smp(path, attribute, modifier)).status == status


@simulated
async def test_per_port_tables_store_set_values():
    fixture = SimFixture("star 2")
    data = bytes(range(1, 65))
    await fixture.query_payload(SWITCH_PATH, SmpAttribute.SL_TO_VL, 3 << 16, data)
    await fixture.query_payload(SWITCH_PATH, SmpAttribute.SL_TO_VL, 1 << 8 | 2, b"\x11" * 8)
    sl2vl_tables = [
        (await fixture.query_payload(SWITCH_PATH, SmpAttribute.SL_TO_VL, modifier))[:8]
        for modifier in (0x102, 0x002, 0x201)
    ]
    assert sl2vl_tables == [b"\x11" * 8, data[:8], data[:8]]
    guid = int(fixture.topology.port_guid[fixture.sim.resolve_port("host1")]).to_bytes(8)
    assert await fixture.query_payload(CA_PATH, SmpAttribute.GUID_INFO, 0, data) == guid + data[8:]
    assert await fixture.query_payload(CA_PATH, SmpAttribute.PKEY_TABLE, 3, data) == data
    assert await fixture.query_payload(CA_PATH, SmpAttribute.VL_ARBITRATION, 3 << 16, data) == data[:16] + bytes(48)


@pytest.mark.parametrize(("protection", "expected_m_key"), [(0, 7), (1, 0), (2, None)])
@simulated
async def test_m_key_protects_until_lease_expires(protection, expected_m_key):
    fixture = SimFixture("star 2")
    await fixture.set_port_info(CA_PATH, m_key=7, m_key_protection=protection, m_key_lease_s=5)
    reply = await fixture.send_smp(CA_PATH, SmpAttribute.PORT_INFO)
    assert (reply and PortInfo(reply.data[Smp.payload.span]).m_key) == expected_m_key
    assert await fixture.send_smp(CA_PATH, SmpAttribute.PKEY_TABLE, 0, b"\1") is None
    await asyncio.sleep(4)
    assert (await get_port_info(fixture, CA_PATH, m_key=7)).m_key_violations  # a matching M_Key stops the lease timer
    await asyncio.sleep(4)
    assert (await get_port_info(fixture, CA_PATH, m_key=7)).m_key_protection == protection
    await fixture.send_smp(CA_PATH, SmpAttribute.PKEY_TABLE, 0, b"\1")
    await asyncio.sleep(6)
    assert (await get_port_info(fixture, CA_PATH)).m_key == 7


@simulated
async def test_trap_repeats_until_repressed_with_full_tid():
    fixture = await SimFixture.bring_up("star 2")
    sm_client = fixture.open_sm_client()
    fixture.sim.cut("host1")
    for tid_mask in (0xFFFFFFFF, -1):
        packet = await sm_client.received.get()
        trap = Smp(packet[HEADER_SIZE:])
        assert Notice(trap.data[Smp.payload.span]).trap == Trap.LINK_STATE_CHANGED
        assert (
            NoticeDetails(trap.data[Smp.payload.span]).switch_lid
            == Header.from_packet(packet).lid
            == fixture.get_lid("sw0")
        )
        sm_client.channel.send(
            Header.from_packet(packet).pack_for_reply()
            + trap.replace(method=Method.TRAP_REPRESS, tid=trap.tid & tid_mask)
        )
    await asyncio.sleep(10)
    assert sm_client.received.empty()


@pytest.mark.parametrize(
    ("trigger", "trap_number", "count"),
    [
        (lambda sim: sim.attach("host1").advertise_sm(), Trap.PORT_CHANGED, 1),
        (lambda sim: sim.set_node_description("host1", b"new"), Trap.PORT_CHANGED, 1),
        (lambda sim: sim.start_trap_storm("sw0", 100, 0.5), Trap.LINK_STATE_CHANGED, 50),
        (lambda sim: (sim.drop_traps(), sim.cut("host1")), None, 0),
    ],
)
@simulated
async def test_events_raise_expected_traps(trigger, trap_number, count):
    fixture = await SimFixture.bring_up("star 2")
    sm_client = fixture.open_sm_client()
    trigger(fixture.sim)
    await asyncio.sleep(0.9)
    packets = [sm_client.received.get_nowait() for _ in range(sm_client.received.qsize())]
    assert [Notice(packet[HEADER_SIZE:][Smp.payload.span]).trap for packet in packets] == [trap_number] * count


@simulated
async def test_bad_m_key_raises_trap_and_local_trap_can_have_slid_zero():
    fixture = await SimFixture.bring_up("star 2")
    sm_client = fixture.open_sm_client()
    fixture.sim.preset_m_key("host1")
    assert await fixture.send_smp(fixture.get_lid("host1"), SmpAttribute.NODE_INFO) is None
    details = (await sm_client.received.get())[HEADER_SIZE:][Smp.payload.span]
    assert (Notice(details).trap, NoticeDetails(details).lid) == (Trap.BAD_M_KEY, fixture.get_lid("host0"))
    fixture.sim.zero_local_trap_lid("host0")
    sm_client.port.advertise_sm()
    assert Header.from_packet(await sm_client.received.get()).lid == 0


@simulated
async def test_client_reregister_emits_port_event():
    fixture = await SimFixture.bring_up("star 2")
    events = []
    fixture.sim.add_event_listener("host1", events.append)
    await fixture.set_port_info(CA_PATH, client_reregister=1, sm_lid=9)
    assert not (await get_port_info(fixture, CA_PATH)).client_reregister
    assert events == [PortEvent.SM_CHANGED, PortEvent.REREGISTER]


@simulated
async def test_injected_firmware_faults():
    fixture = SimFixture("star 2")
    sim = fixture.sim
    sim.ignore_sets("host1")
    assert await fixture.send_smp(CA_PATH, SmpAttribute.PKEY_TABLE)
    assert await fixture.send_smp(CA_PATH, SmpAttribute.PKEY_TABLE, 0, b"\1") is None
    sim.clear_faults("host1")
    sim.reject("host1", SmpAttribute.GUID_INFO)
    assert (await fixture.send_smp(CA_PATH, SmpAttribute.GUID_INFO)).status == Status.UNSUPPORTED_ATTRIBUTE
    sim.reject("sw0", SmpAttribute.SWITCH_INFO, SwitchInfo.multicast_top)
    assert await fixture.set_switch_info(SWITCH_PATH, multicast_top=0xBFFF) == Status.INVALID_FIELD
    assert await fixture.set_switch_info(SWITCH_PATH, linear_top=9) == 0
    sim.preset_lft_top("sw0")
    assert await fixture.set_switch_info(SWITCH_PATH) == Status.INVALID_FIELD
    sim.add_unresponsive_sm("host1")
    assert (await get_port_info(fixture, CA_PATH)).capability_mask & Capability.IS_SM
    assert await fixture.send_smp(CA_PATH, SmpAttribute.SM_INFO) is None


@simulated
async def test_duplicate_guid_and_loopback_plug():
    fixture = SimFixture("star 3")
    fixture.sim.duplicate_guid("host1", "host2")
    duplicate, original = [
        NodeInfo(await fixture.query_payload([1, port_number], SmpAttribute.NODE_INFO)) for port_number in (2, 3)
    ]
    assert (duplicate.node_guid, duplicate.port_guid) == (original.node_guid, original.port_guid)
    fixture.sim.connect_link("sw0:2", "sw0:2")
    await asyncio.sleep(1)
    node_info = NodeInfo(await fixture.query_payload(CA_PATH, SmpAttribute.NODE_INFO))
    assert (node_info.node_guid, node_info.local_port) == (
        fixture.topology.node_guid[fixture.sim.resolve_node("sw0")],
        2,
    )
