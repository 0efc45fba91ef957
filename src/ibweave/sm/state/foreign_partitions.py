"""Decides whether P_Keys found on the fabric come from another SM's partitions file, or from tenants.

The decision can change: a peer's state that is merged later may contain the tenants.
"""

from ibweave.sm.state.staleness import Staleness
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER


def is_foreign_table(staleness: Staleness, guid: int, keys: frozenset[int]) -> bool:
    """Return whether no past or present tenant membership accounts for `keys` on the port `guid`."""
    keys = exclude_tenant_keys(staleness, keys)
    history = staleness.tenant_history
    if guid in history.guids and all(key == DEFAULT_PKEY or key & ~FULL_MEMBER in history.pkeys for key in keys):
        return False
    return bool(keys)


def exclude_tenant_keys(staleness: Staleness, keys: frozenset[int]) -> frozenset[int]:
    """Return `keys` without those of past or present tenants, and the limited default that comes with them."""
    tenant_keys = {key for key in keys if key & ~FULL_MEMBER in staleness.tenant_pkeys}
    return keys - tenant_keys - {DEFAULT_PKEY} if tenant_keys else keys


def are_foreign_tables_explained(staleness: Staleness) -> bool:
    """Return whether some tables were classified as foreign, and tenants now account for all of them."""
    tables = staleness.foreign_tables
    return bool(tables) and not any(is_foreign_table(staleness, guid, keys) for guid, keys in tables.items())


def get_wrongly_limited_guids(staleness: Staleness) -> set[int]:
    """Return the ports that this SM made limited members because it classified tenants' tables as foreign."""
    return staleness.limited_guids if are_foreign_tables_explained(staleness) else set()
