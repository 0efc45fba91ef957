from pathlib import Path

import pytest

from ibweave.config.options import Options
from ibweave.config.parsers.qos_policy_conf import parse_qos_policy
from ibweave.config.partitions import Partitions, parse_partitions
from ibweave.config.qos import QosLevel, QosSelector
from ibweave.config.qos_tables import VlSettings, resolve_vl_settings
from ibweave.fabric.source import load_fabric
from ibweave.util.errors import FileError

SAMPLE = (Path(__file__).parent / "samples/qos-policy.conf").read_text()
FABRIC = load_fabric("star 5")
SM_PORT, HEAD, DISK, SPARE, OTHER = FABRIC.get_ca_ports().tolist()
SELECTOR = QosSelector(parse_qos_policy(SAMPLE, "q"), Partitions(), FABRIC, SM_PORT)
DEFAULT = "qos-ulps\ndefault : 0\nend-qos-ulps\n"


def format_block(kind, body):
    return f"{kind}s\n{kind}\n{body}\nend-{kind}\nend-{kind}s\n"


@pytest.mark.parametrize(
    ("source", "destination", "query", "sl"),
    [
        (HEAD, DISK, {}, 1),
        (SM_PORT, SPARE, {}, 1),
        (DISK, HEAD, {}, 0),
        (OTHER, DISK, {}, 0),
        (OTHER, SM_PORT, {"qos_class": 8}, 1),
        (OTHER, SM_PORT, {"qos_class": 10}, 0),
        (OTHER, SM_PORT, {"service_id": 0x10000 + 150}, 2),
        (OTHER, SM_PORT, {"service_id": 0x10648CA}, 3),
        (OTHER, SM_PORT, {"service_id": 0x1060CBC}, 4),
        (OTHER, SM_PORT, {"pkey": 0x8010}, 5),
        (OTHER, SM_PORT, {"pkey": 0x8010, "qos_class": 7}, 1),
        (OTHER, SPARE, {}, 6),
        (SPARE, OTHER, {}, 6),
    ],
)
def test_first_matching_rule_selects_level(source, destination, query, sl):
    assert SELECTOR.select_level(source, destination, **query).sl == sl


def test_level_has_its_configured_limits():
    level = SELECTOR.select_level(HEAD, DISK)
    assert level == QosLevel("Bulk", 1, 4, 7, 12, ((0x20, 0x20),))
    assert level.allows_pkey(0x8020) and not level.allows_pkey(0xFFFF)


def test_ports_share_a_class_only_if_they_share_their_groups():
    classes = SELECTOR.port_classes
    assert classes[SM_PORT] == classes[HEAD]
    assert len({classes[port] for port in (HEAD, DISK, SPARE, OTHER)}) == 4


@pytest.mark.parametrize("criterion", ["partition: blue", "pkey: 0x7000-0x7100,\n0x8005"])
def test_port_group_can_select_a_partition(criterion):
    rule = format_block("qos-match-rule", "source: g\nqos-level-name: L") + format_block("qos-level", "name: L\nsl: 9")
    qos_policy = parse_qos_policy(format_block("port-group", f"name: g\n{criterion}") + rule + DEFAULT, "q")
    selector = QosSelector(qos_policy, parse_partitions(f"blue=5 : {FABRIC.port_guid[DISK]};", "p"), FABRIC, SM_PORT)
    assert (selector.select_level(DISK, SM_PORT).sl, selector.select_level(HEAD, SM_PORT).sl) == (9, 0)


def test_qos_setup_is_ignored_with_warning():
    qos_policy = parse_qos_policy("qos-setup\nvlarb-tables\nend-vlarb-tables\nend-qos-setup\n" + DEFAULT, "q")
    assert ["qos-setup" in warning.text for warning in qos_policy.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("qos-ulps\nsdp : 1\nend-qos-ulps", "DEFAULT"),
        ("qos-ulps\ndefault : 16\nend-qos-ulps", "q:2: '16'.*15"),
        ("qos-ulps\ndefault : 0", "q:1: .*end-qos-ulps"),
        ("qos-ulps\nsrp : 0\nend-qos-ulps", "srp, target-port-guid N : SL"),
        (format_block("qos-level", "name: DEFAULT"), "q:2: .*qos-level.*'sl:"),
        (SAMPLE.replace("name: Bulk", "name: Bulky", 1), "'Bulk'.*'Bulky'"),
        (SAMPLE.replace("mtu-limit", "mtu_limit"), "'mtu_limit'.*'mtu-limit'"),
    ],
)
def test_parse_error_names_location_and_cause(text, pattern):
    with pytest.raises(FileError, match=pattern):
        parse_qos_policy(text, "q")


def test_each_vl_setting_falls_back_independently():
    options = Options(qos_high_limit=9, qos_swe_high_limit=0, qos_vlarb_low=((1, 8),), qos_ca_sl2vl=(2, 15))
    assert resolve_vl_settings(options, "swe") == VlSettings(high_limit=0, vlarb_low=((1, 8),))
    assert resolve_vl_settings(options, "ca") == VlSettings(high_limit=9, vlarb_low=((1, 8),), sl2vl=(2, 15, *[0] * 14))
