"""What operators and hosts do during the faults. Each method returns details for the trace."""

import asyncio
import contextlib
from dataclasses import replace
from http import HTTPStatus

from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.wire.smp import LINK_LOCAL_PREFIX
from tests.support.faults.cluster import get_time
from tests.support.faults.configuration import API_PKEYS, DEFAULT_PKEY, FILE_PKEY
from tests.support.faults.faults import choose_subset
from tests.support.faults.history import ABSENT, DRAINED, FULL, LEVEL_BY_NAME, LIMITED, UNDRAINED

OPEN_DEFAULT = (DEFAULT_PKEY, None)  # the register of the default partition's membership in the partitions file


def format_guid(guid):
    return f"{guid:#018x}"


class Operator:
    def __init__(self, cluster, random, history, tracker, engines, log):
        """`engines` are those that a reload may name. `log` adds a line to the trace."""
        self._cluster = cluster
        self._random = random
        self._history = history
        self._tracker = tracker
        self._engines = engines
        self._log = log
        self._host_guids = [cluster.get_guid(host) for host in cluster.hosts]
        self._joining_hosts = set()
        self._record_configuration()

    # Changes through the API. Each goes to every master, so both sides of a split get one.

    def add_members(self):
        self._start_requests(self._add_members)

    def remove_members(self):
        self._start_requests(self._remove_members)

    def delete_tenant(self):
        self._start_requests(self._delete_tenant)

    def change_tenants(self):
        """Make a different change on each side of a split."""
        self._start_requests(self._add_members, self._remove_members, self._delete_tenant)

    def change_drains(self):
        self._start_requests(self._change_drain)

    def _start_requests(self, *requests):
        cluster = self._cluster
        for port in cluster.get_masters():
            is_idle = port not in cluster.requests or cluster.requests[port].done()
            if is_idle and not cluster.is_frozen(port):
                cluster.requests[port] = cluster.spawn_task(self._random.choice(requests)(port))

    async def _add_members(self, port):
        if (tenants := await self._cluster.clients[port].get_tenants()) is not None:
            pkey = self._random.choice(API_PKEYS)
            guids = choose_subset(self._random, self._host_guids)[:3]
            membership = self._random.choice(("full", "full", "limited"))
            request = {"pkey": hex(pkey), "members": list(map(format_guid, guids)), "membership": membership}
            changed = [(pkey, guid) for guid in guids if tenants.get(pkey, {}).get(guid) != membership]
            registers = [(pkey, guid) for guid in guids]
            route = "POST /v1/partitions/{pkey}/add"
            await self._send_change(port, route, request, LEVEL_BY_NAME[membership], registers, changed)

    async def _remove_members(self, port):
        tenants = await self._cluster.clients[port].get_tenants() or {}
        if not (pkeys := sorted(pkey for pkey, members in tenants.items() if members)):
            return await self._add_members(port)
        pkey = self._random.choice(pkeys)
        guids = choose_subset(self._random, sorted(tenants[pkey]))
        request = {"pkey": hex(pkey), "members": list(map(format_guid, guids))}
        registers = [(pkey, guid) for guid in guids]
        return await self._send_change(port, "POST /v1/partitions/{pkey}/remove", request, ABSENT, registers, registers)

    async def _delete_tenant(self, port):
        if not (tenants := await self._cluster.clients[port].get_tenants()):
            return await self._add_members(port)
        pkey = self._random.choice(sorted(tenants))
        registers = [(pkey, guid) for guid in self._host_guids]
        changed = [(pkey, guid) for guid in tenants[pkey]]
        route = "DELETE /v1/partitions/{pkey}"
        return await self._send_change(port, route, {"pkey": hex(pkey)}, ABSENT, registers, changed)

    async def _change_drain(self, port):
        drains = await self._cluster.clients[port].get_drains()
        if drains and self._random.random() < 0.5:
            target = self._random.choice(drains)
            await self._send_change(port, "POST /v1/undrain", {"target": target}, UNDRAINED, [target], [target])
        elif isls := self._cluster.get_isls():
            isl = self._random.choice(isls)
            target = self._format_target(self._random.choice((isl, isl, self._cluster.fabric.end_port_of[isl])))
            request = {"target": target, "force": self._random.random() < 0.5}
            # The SM stores a cable's drain under either of the ends that it knows; only its response says which.
            ports = self._cluster.fabric.get_node_ports(self._cluster.fabric.switches)
            registers = list(map(self._format_target, ports)) if ":" in target else [target]
            changed = [register for register in registers if register not in drains]
            await self._send_change(port, "POST /v1/drain", request, DRAINED, registers, changed)

    def _format_target(self, port):
        fabric = self._cluster.fabric
        guid = format_guid(int(fabric.node_guid[fabric.port_node[port]]))
        return f"{guid}:{number}" if (number := fabric.port_number[port]) else guid

    async def _send_change(self, port, route, request, value, registers, changed):
        """Send a request that writes `value` to `registers`. Those in `changed` held another value just before."""
        history = self._history
        name = self._cluster.fabric.format_port(port)
        writes = {register: history.begin_write(register, value, port, get_time()) for register in registers}
        standbys = self._tracker.get_reachable_standbys(port)
        self._log(f"{name}: {route} {request}")
        try:
            status, body = await asyncio.shield(self._cluster.clients[port].call(route, **request))
        finally:
            for write in writes.values():
                write.end_time = get_time()
        self._log(f"{name}: {route} answered {status:d} {body if status != HTTPStatus.OK else ''}")
        for register, write in writes.items():
            is_refused = HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR
            if is_refused or (status == HTTPStatus.OK and body.get("target", register) != register):
                history.writes[register].remove(write)
            elif status == HTTPStatus.OK and register in changed:
                history.commit_write(write, [port, *standbys & self._tracker.get_reachable_standbys(port)])

    # Reloads.

    def reload_files(self):
        configuration = self._cluster.configuration
        changes = [{}, {"has_qos": not configuration.has_qos}, {"engine": self._random.choice(self._engines)}]
        if configuration.file_members is not None:
            changes += [
                {"file_members": frozenset(choose_subset(self._random, self._host_guids))},
                {"is_default_open": not configuration.is_default_open},
            ]
        change = self._random.choice(changes)
        self._cluster.reload_configuration(replace(configuration, **change))
        self._record_configuration()
        return change

    def _record_configuration(self):
        configuration = self._cluster.configuration
        members = configuration.file_members or ()
        values = {(FILE_PKEY, guid): FULL if guid in members else ABSENT for guid in self._host_guids}
        values[OPEN_DEFAULT] = FULL if configuration.is_default_open else LIMITED
        for register, value in values.items():
            write = self._history.begin_write(register, value, None, get_time())
            write.end_time = get_time()
            self._history.commit_write(write, self._cluster.priorities)

    # Hosts.

    def join_group(self):
        for host in choose_subset(self._random, self._cluster.hosts):
            if self._cluster.is_powered(host) and host not in self._joining_hosts:
                self._joining_hosts.add(host)
                self._cluster.spawn_task(self._join_broadcast_group(host))

    async def _join_broadcast_group(self, host):
        cluster = self._cluster
        port = cluster.sim.attach(host)
        group = StaticGroup.create_broadcast(DEFAULT_PKEY)
        with contextlib.closing(port), contextlib.suppress(TimeoutError, OSError):
            query = build_join_query(group.mgid, LINK_LOCAL_PREFIX << 64 | cluster.get_guid(host), group.pkey)
            await SaClient(port, cluster.subnet.get_port_info(host).sm_lid).send_query(query)
        self._joining_hosts.remove(host)
