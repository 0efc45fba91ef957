"""Two SMs on identical fabrics, whose stores are synchronised only by `merge_sides`."""

from tests.api.support import ApiFixture
from tests.support.subnet import Subnet


class Side:
    def __init__(self, host, memory=None):
        self.subnet = Subnet("fattree2 4")
        self.instance = self.subnet.start_sm(host, memory=memory)
        self.api = ApiFixture(self.subnet, self.instance)
        self.config = self.instance.service.runtime_config

    def get_guid(self, host):
        return int(self.subnet.sim.fabric.port_guid[self.subnet.sim.resolve_port(host)])

    def read_pkeys(self, host):
        return set(self.subnet.sim.get_pkeys(host)) - {0}

    def has_conflict_alarm(self):
        return any(alarm.code.number == 705 for alarm in self.instance.event_log.get_active_alarms())

    async def add_members(self, pkey, *members, **settings):
        return (await self.api.post(f"/v1/partitions/{pkey}/add", members=members, **settings)).json

    async def remove_members(self, pkey, *members):
        return (await self.api.post(f"/v1/partitions/{pkey}/remove", members=members)).json

    async def delete_tenant(self, pkey):
        return (await self.api.send_request("DELETE", f"/v1/partitions/{pkey}")).json


async def start_sides(first_memory=None, second_memory=None):
    sides = Side("host0", first_memory), Side("host7", second_memory)
    for side in sides:
        await side.subnet.wait_until_idle()
    return sides


async def merge_sides(first, second):
    for source, destination in (first, second), (second, first):
        store = destination.config.store
        await store.import_delta(source.config.store.export_delta(store.get_version()))
        await destination.subnet.wait_until_idle()
    assert first.config.tenants == second.config.tenants and first.config.drains == second.config.drains
    assert set(first.config.conflicts) == set(second.config.conflicts)
