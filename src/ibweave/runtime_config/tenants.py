"""A *tenant* is a partition created at run time.

Its members become limited members of the default partition, or an open default would let every tenant reach every
other.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from weakref import WeakValueDictionary

from ibweave.config.partitions import Member, Membership, Partition, Partitions, StaticGroup
from ibweave.runtime_config.steps import Steps
from ibweave.wire.smp import DEFAULT_PKEY

MemberSettings = tuple[Membership, bool]  # the membership, and whether the PKey is at index 0

MAX_UNSHARDED_MEMBERS = 1024
SHARD_COUNT = 127  # a prime, since GUIDs often differ by multiples of a power of two

# The rules that some configuration still uses, by the arguments of `_intern_rule`.
_rule_cache: WeakValueDictionary[tuple[object, ...], Partition] = WeakValueDictionary()


@dataclass(frozen=True)
class Tenant:
    """Immutable, so a tenant that a change does not affect keeps its cached rules.

    A large tenant has rules for each *shard* of its members, and a change rebuilds only the affected shards' rules.
    """

    pkey: int
    name: str
    members: dict[int, MemberSettings] = field(default_factory=dict)  # by port GUID
    isolate: bool = True
    ipoib: bool = True
    mtu: int = StaticGroup.mtu

    @cached_property
    def rules(self) -> list[Partition]:
        groups = (StaticGroup.create_broadcast(self.pkey, mtu=self.mtu),) if self.ipoib else ()
        return [Partition(self.name, self.pkey, (), groups), *self._generate_member_rules()]

    @cached_property
    def isolation_rules(self) -> list[Partition]:
        return list(self._generate_isolation_rules())

    def precompute_rules(self) -> Steps[None]:
        """Fill the caches of the rules in steps, so that the SM applies a bulk change without a long stall."""
        live_rules = []  # `_rule_cache` has only weak references
        for rule in chain(self._generate_member_rules(), self._generate_isolation_rules()):
            live_rules.append((rule, rule.encoded_grants))
            yield len(rule.members)
        _ = self.rules, self.isolation_rules

    @cached_property
    def _shards(self) -> dict[tuple[int, MemberSettings], tuple[int, ...]]:
        """The member GUIDs, by shard index and settings."""
        shard_count = SHARD_COUNT if len(self.members) > MAX_UNSHARDED_MEMBERS else 1
        shards = defaultdict(list)
        for guid, settings in self.members.items():
            shards[guid % shard_count, settings].append(guid)
        return {key: tuple(sorted(guids)) for key, guids in sorted(shards.items())}

    def _generate_member_rules(self) -> Iterator[Partition]:
        for (_, settings), guids in self._shards.items():
            yield _intern_rule(self.name, self.pkey, guids, settings)

    def _generate_isolation_rules(self) -> Iterator[Partition]:
        if self.isolate:
            for guids in self._shards.values():
                yield _intern_rule("Default", DEFAULT_PKEY, guids, (Membership.LIMITED, False))


def _intern_rule(name: str, pkey: int, guids: tuple[int, ...], settings: MemberSettings) -> Partition:
    key = name, pkey, guids, settings
    if (rule := _rule_cache.get(key)) is None:
        membership, index0 = settings
        members = tuple(Member(guid, membership) for guid in guids)
        rule = _rule_cache[key] = Partition(name, pkey, members, index0=index0)
    return rule


def _exclude_guids(rule: Partition, guids: Container[object]) -> Partition:
    members = tuple(member for member in rule.members if member.guid_or_class not in guids)
    return rule if len(members) == len(rule.members) else replace(rule, members=members)


def merge_tenants(
    partitions: Partitions, tenants: Mapping[int, Tenant], isolated_guids: frozenset[int] = frozenset()
) -> Partitions:
    """A tenant overrides a partition of the file with the same PKey: merging them would break the isolation of both.

    `isolated_guids` are limited in the default partition as members are. A port that the file puts in the default
    partition by GUID, such as a storage server, keeps its membership there.
    """
    if not tenants and not isolated_guids:
        return partitions
    rules = [rule for rule in partitions.rules if rule.pkey not in tenants]
    explicit_guids = {member.guid_or_class for rule in rules if rule.pkey == DEFAULT_PKEY for member in rule.members}
    for _, tenant in sorted(tenants.items()):
        if tenant.members.keys() & explicit_guids:
            rules += [_exclude_guids(rule, explicit_guids) for rule in tenant.isolation_rules]
        else:
            rules += tenant.isolation_rules
        rules += tenant.rules
    limited_members = tuple(Member(guid) for guid in sorted(isolated_guids) if guid not in explicit_guids)
    default_sl = partitions.sl_by_pkey[DEFAULT_PKEY]
    rules.append(Partition("Default", DEFAULT_PKEY, limited_members, sl=default_sl))  # the last rule's SL applies
    return replace(partitions, rules=tuple(rules))
