"""What the keys of opensm.conf do to the hardware."""

import re
from pathlib import Path

import pytest

import ibweave
from ibweave.config.configuration import Configuration, Options
from ibweave.config.options import KEYS
from ibweave.config.partitions import StaticGroup, parse_partitions
from ibweave.daemon.dump_scheduler import SA_DUMP, DumpScheduler
from ibweave.fabric.builder import Builder
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.sim.devices.hardware import PortEvent
from ibweave.wire.mad import Method
from ibweave.wire.smp import LINK_LOCAL_PREFIX, PortState, SmpAttribute, SwitchInfo
from tests.support.subnet import Subnet, simulated


def get_port_guid(subnet, port):
    return int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(port)])


async def restart_sm(subnet, **start_options):
    await subnet.master.stop()
    instance = subnet.start_sm(**start_options)
    await subnet.wait_until_idle(1)
    return instance


async def reload_config(subnet, config):
    subnet.master.service.set_config(config)
    await subnet.wait_until_idle()


def test_every_supported_key_is_read_somewhere():
    modules = (path for path in Path(ibweave.__file__).parent.rglob("*.py") if "log_analyzer" not in path.parts)
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in modules if path.name != "options.py")))
    by_kind = re.compile(r"qos_(\w{2,3}_)?(max_vls|high_limit|vlarb_high|vlarb_low|sl2vl)")  # see test_qos.py
    assert [name for name in KEYS if name not in words and not by_kind.fullmatch(name)] == []


@pytest.mark.parametrize(
    ("options", "port", "expected"),
    [
        ({"subnet_prefix": 0xFEC0 << 48}, "host1", {"gid_prefix": 0xFEC0 << 48}),
        ({"sm_sl": 3, "subnet_timeout": 12}, "edge:0", {"sm_sl": 3, "subnet_timeout": 12}),
        ({"lmc": 2}, "edge:0", {"lmc": 0}),
        ({"lmc": 2, "lmc_esp0": True}, "edge:0", {"lmc": 2}),
        ({"max_op_vls": 2}, "host1", {"operational_vls": 2}),
        ({"m_key": 7, "m_key_lease_period": 90}, "host1", {"m_key": 7, "m_key_lease_s": 90}),
        ({"m_key": 7, "m_key_protection_level": 3}, "host1", {"m_key_protection": 3}),
        ({"force_link_width": 1}, "host1", {"width_enabled": 1}),
        ({"force_link_speed": 3}, "edge:2", {"speed_enabled": 3}),
        ({"force_link_speed_ext": 2}, "host1", {"speed_ext_enabled": 2}),
        ({"force_link_speed_ext": 30}, "edge:2", {"speed_ext_enabled": 0}),
        ({"force_link_speed": 5, "subnet_timeout": 12}, "old", {"speed_enabled": 1, "subnet_timeout": 12}),
        ({"force_link_speed": 4, "subnet_timeout": 12}, "old", {"speed_enabled": 3, "subnet_timeout": 12}),
    ],
)
@simulated
async def test_port_settings(options, port, expected):
    builder = Builder("4xHDR")
    builder.add_switch("edge", enhanced=True)
    for host, link in (("host0", ""), ("host1", ""), ("old", "4xDDR")):
        builder.add_ca(host)
        builder.add_link(host, "edge", link)
    subnet = await Subnet.bring_up(builder.build(), **options)
    assert {name: getattr(subnet.get_port_info(port), name) for name in expected} == expected
    assert not subnet.master.find_log_lines("IW205")
    subnet.sim.census.clear()
    await reload_config(subnet, Configuration.from_options(**options, sweep_interval=11))
    assert subnet.count_sets() == 0


@simulated
async def test_forced_speed_applies_at_next_link_training_and_can_be_cleared():
    subnet = await Subnet.bring_up("star 2 link=4xQDR")
    for forced, gbps in ((1, 10), (0, 10), (15, 40)):
        await reload_config(subnet, Configuration.from_options(force_link_speed=forced))
        subnet.sim.cut("host1")
        subnet.sim.connect_link("host1")
        await subnet.wait_until_idle(2)
        assert subnet.sim.fabric.get_link_gbps([subnet.sim.resolve_port("host1")]) == gbps


@pytest.mark.parametrize(("use_mfttop", "is_set"), [(True, True), (False, False)])
@simulated
async def test_switch_settings(use_mfttop, is_set):
    subnet = await Subnet.bring_up("fattree2 4", use_mfttop=use_mfttop)
    await reload_config(subnet, Configuration.from_options(use_mfttop=use_mfttop, packet_life_time=9))
    info = SwitchInfo(subnet.sim.fabric.switch_info[subnet.sim.resolve_node("spine0")])
    assert (info.lifetime, bool(info.multicast_top)) == (9, is_set)


@pytest.mark.parametrize(("mode", "bits"), [("both", (1, 1)), ("in", (1, 0)), ("out", (0, 1)), ("off", (0, 0))])
@simulated
async def test_part_enforce(mode, bits):
    partitions = parse_partitions("Default=0x7fff: ALL, SELF=full;", "partitions.conf")
    subnet = await Subnet.bring_up("fattree2 4", Configuration(Options(), partitions))
    await reload_config(subnet, Configuration(Options(part_enforce=mode), partitions))
    info = subnet.get_port_info("leaf1:1")
    assert (info.enforce_inbound, info.enforce_outbound) == bits


@pytest.mark.parametrize(("keep", "table"), [(True, (0xFFFF, 0, 0x8002)), (False, (0xFFFF, 0x8002))])
@simulated
async def test_keep_pkey_indexes(keep, table):
    def build_config(*keys):
        text = "".join(f"p{key}={key}: ALL=full;" for key in (0x7FFF, *keys))
        return Configuration(Options(keep_pkey_indexes=keep), parse_partitions(text, "partitions.conf"))

    subnet = await Subnet.bring_up("star 2", build_config(1, 2))
    await reload_config(subnet, build_config(2))
    assert subnet.sim.get_pkeys("host1") == table


@pytest.mark.parametrize(("lookup", "state"), [(True, PortState.ACTIVE), (False, PortState.INIT)])
@simulated
async def test_m_key_lookup(lookup, state):
    subnet = Subnet("star 3")
    subnet.sim.preset_m_key("host1", 0xABC)
    subnet.start_sm(memory={"guid2mkey": f"{get_port_guid(subnet, 'host1'):#x} 0xabc\n"}, m_key_lookup=lookup)
    await subnet.wait_until_idle()
    assert subnet.get_port_info("host1").state == state


@pytest.mark.parametrize(
    ("options", "lid"),
    [({}, 200), ({"honor_guid2lid_file": True}, 300), ({"honor_guid2lid_file": True, "reassign_lids": True}, 3)],
)
@simulated
async def test_lid_precedence_for_active_port(options, lid):
    subnet = Subnet("star 2")
    subnet.start_sm(memory={"guid2lid": f"{get_port_guid(subnet, 'host1'):#x} 200 200\n"})
    await subnet.wait_until_idle()
    await restart_sm(subnet, memory={"guid2lid": f"{get_port_guid(subnet, 'host1'):#x} 300 300\n0x99 3 3\n"}, **options)
    assert subnet.get_lid("host1") == lid
    assert not subnet.check_invariants()


@pytest.mark.parametrize("heavy", [False, True])
@simulated
async def test_force_heavy_sweep_reads_every_table_each_time(heavy):
    subnet = await Subnet.bring_up("fattree2 8", force_heavy_sweep=heavy, sweep_interval=4)
    subnet.sim.census.clear()
    await subnet.wait_until_idle(5)
    assert (subnet.sim.census[Method.GET, SmpAttribute.LINEAR_FORWARDING] == 12) == heavy
    assert subnet.count_sets() == 0


@pytest.mark.parametrize(("options", "repairs"), [({}, 1), ({"sweep_on_trap": False}, 0)])
@simulated
async def test_sweep_on_trap(options, repairs):
    subnet = await Subnet.bring_up("fattree2 4", **options)
    subnet.sim.cut("leaf3:3")
    await subnet.wait_until_idle(3)
    assert subnet.master.status_publisher.current.repair_count == repairs
    await subnet.wait_until_idle(10)
    assert subnet.master.status_publisher.current.repair_count == 1


@pytest.mark.parametrize(
    ("no_clients_rereg", "dump", "reregisters", "member_count"),
    [
        (False, None, True, 0),
        (True, None, False, 0),
        (True, SA_DUMP, False, 1),
        (True, "absent", True, 0),
    ],
)
@simulated
async def test_sa_database_is_restored_or_clients_reregister(
    tmp_path, no_clients_rereg, dump, reregisters, member_count
):
    subnet = await Subnet.bring_up("fattree2 4", sa_db_dump=True, dump_files_dir=tmp_path)
    group = StaticGroup.create_broadcast(0x7FFF)
    client = SaClient(subnet.sim.attach("host5"), subnet.get_lid("host0"))
    await client.send_query(
        build_join_query(group.mgid, LINK_LOCAL_PREFIX << 64 | get_port_guid(subnet, "host5"), group.pkey)
    )
    await DumpScheduler(subnet.master.service).write_final_dumps()
    await subnet.master.stop()

    events = []
    subnet.sim.add_event_listener("host5", events.append)
    successor = subnet.start_sm(no_clients_rereg=no_clients_rereg, sa_db_file=dump and tmp_path / dump)
    DumpScheduler(successor.service)
    await subnet.wait_until_idle(1)
    assert (PortEvent.REREGISTER in events) == reregisters
    assert sum(len(group.members) for group in successor.sa.get_groups()) == member_count
