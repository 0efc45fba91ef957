"""The configuration files that all SMs of a scenario share, as plain values that the oracles can read."""

from dataclasses import dataclass

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import Member, Membership, Partition, Partitions, PortKeyword, StaticGroup

DEFAULT_PKEY = 0x7FFF
FILE_PKEY = 0x0042
API_PKEYS = (0x0020, 0x0021)
SINGLE_VL_ENGINES = ("minhop", "sssp", "dor", "updn", "dnup", "ftree")
MULTI_VL_ENGINES = ("nue", "dfsssp", "lash")
QOS_OPTIONS = {
    "qos": True,
    "qos_sl2vl": (0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3),
    "qos_vlarb_low": ((0, 9), (1, 8)),
    "qos_vlarb_high": ((2, 6),),
}


@dataclass(frozen=True)
class SiteConfiguration:
    fixed_options: dict  # keys of opensm.conf that no reload changes
    file_members: frozenset | None  # port GUIDs in FILE_PKEY; None without a partitions file
    is_default_open: bool = True
    has_qos: bool = False
    engine: str | None = None

    def build_policy(self, priority):
        options = self.fixed_options | (QOS_OPTIONS if self.has_qos else {})
        engines = (self.engine,) if self.engine else ()
        config = Configuration.from_options(sm_priority=priority, routing_engine=engines, **options)
        if self.file_members is None:
            return config
        everyone = Member(PortKeyword.ALL, Membership.FULL if self.is_default_open else Membership.LIMITED)
        members = tuple(Member(guid, Membership.FULL) for guid in sorted(self.file_members))
        rules = (
            Partition("Default", DEFAULT_PKEY, (everyone,), (StaticGroup.create_broadcast(DEFAULT_PKEY),)),
            Partition("tenant", FILE_PKEY, members),
        )
        return Configuration(config.options, Partitions(rules, from_file=True))
