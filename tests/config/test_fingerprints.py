"""SMs of different releases compare fingerprints, so a changed value here raises IW405 during a rolling upgrade."""

from dataclasses import dataclass, replace

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.options import Options
from ibweave.config.parsers.routing_files import DumpedLft, RoutingFiles
from ibweave.config.parsers.torus_conf import Seed, SeedLink, TorusConfig
from ibweave.config.partitions import PortKeyword, parse_partitions
from ibweave.config.qos import MatchRule, PortGroup, QosLevel, QosPolicy
from ibweave.util.content_hash import hash_content

STORAGE_PORTS = PortGroup("storage", guids=((1, 9),), classes=(PortKeyword.SELF,))
CONFIG = Configuration(
    Options(lmc=1, m_key=5, sm_sl=2, routing_engine=("ftree", "updn"), qos=True, congestion_control=True),
    parse_partitions("Default=0x7fff,ipoib: ALL=full; tenant=0x10,sl=1: 0x21=full, 0x22;", "partitions.conf"),
    QosPolicy(QosLevel("default", 0), (MatchRule(QosLevel("bulk", 1, mtu_limit=4), sources=(STORAGE_PORTS,)),)),
    routing=RoutingFiles(
        roots=(7, 8),
        hop_weights={(7, 1): 2, (8, 3): 4},
        tables={7: DumpedLft(np.array([1]), np.array([2], np.uint8), np.array([3], np.uint64))},
        torus=TorusConfig((3, 1, 1), (True, False, False), (Seed((SeedLink(0, 1, 7, 8),), (0, 0, 0)),)),
    ),
)


def test_fingerprints_have_pinned_values():
    assert CONFIG.compute_fingerprints() == {
        "addresses": "8e2e2cf8de09f9b9",
        "keys": "bdb44d43ff1e8824",
        "links": "a24501de432bc3b1",
        "partitions": "5f8fed43c9e2fe0e",
        "routing": "dd42e69030821b0e",
        "qos": "bb074d7fccfefbf5",
        "congestion": "8a0a418cbc6f6fa4",
    }


def test_fingerprints_ignore_mapping_order():
    routing = replace(CONFIG.routing, hop_weights={(8, 3): 4, (7, 1): 2})
    assert replace(CONFIG, routing=routing).compute_fingerprints() == CONFIG.compute_fingerprints()


def test_content_hash_ignores_class_and_field_names():
    @dataclass
    class Original:
        sl: int

    @dataclass
    class Renamed:
        service_level: int

    assert hash_content(Original(1)) == hash_content(Renamed(1)) != hash_content(Renamed(2))
