"""Turns a seed into a schedule, runs it, repairs the faults and applies the oracles."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random
from unittest import mock

from ibweave.sim import checks
from ibweave.sim.clock import run_virtual
from ibweave.sim.timing import Timing
from tests.support.faults.cluster import Cluster, get_time
from tests.support.faults.configuration import MULTI_VL_ENGINES, SINGLE_VL_ENGINES, SiteConfiguration
from tests.support.faults.faults import FaultInjector, choose_subset
from tests.support.faults.history import History
from tests.support.faults.lasting_faults import list_lasting_faults
from tests.support.faults.operations import Operator, format_guid
from tests.support.faults.oracles import alarms, convergence, durability, endpoints
from tests.support.faults.oracles.access import AccessOracle
from tests.support.faults.profiles import select_profile
from tests.support.faults.replication import ReplicationTracker
from tests.support.route_quality import find_quality_error
from tests.support.subnet import Subnet

CONVERGENCE_TIMEOUT_S = 150
STABILITY_S = 12  # longer than the longest sweep_interval
SAMPLE_INTERVAL_S = 1.0
RELAY_QUEUE_DEPTHS = (0, 0, 0, 1, 2, 4, 8)  # 0 for no limit
REBALANCE_TIMEOUT_S = 70  # after the last change
REBALANCE_TIMER_SEED_INTERVAL = 16  # the other seeds request rebalancing, because idle time is slow to simulate


@dataclass
class Trace:
    """What happened in a run. It is the same in every run of a seed."""

    steps: list = field(default_factory=list)  # (time, text)
    instances: list = field(default_factory=list)
    smp_counts: Counter = field(default_factory=Counter)  # by method and attribute

    def add_step(self, text):
        self.steps.append((get_time(), text))

    def format_lines(self):
        lines = self.steps.copy()
        for instance in self.instances:
            name = instance.port.name
            lines += [
                (entry.time, f"    {name}: {entry.code or ''} {entry.text}")
                for entry in instance.event_log.get_history()
            ]
        return [f"{time:.4f} {text}" for time, text in sorted(lines, key=lambda line: line[0])]


def run_seed(seed, trace=None, profile=None):
    """Raise AssertionError if an oracle fails, or the exception that an SM logged as an internal error."""

    async def run():
        await Scenario(seed, profile or select_profile(seed), trace or Trace()).run()

    # Random identifiers change the compressed size of replication messages, and so the number of SMPs.
    with mock.patch("secrets.token_bytes", Random(seed).randbytes):
        run_virtual(run())


class Scenario:
    def __init__(self, seed, profile, trace):
        self._random = Random(seed)
        self._profile = profile
        self._waits_for_rebalancing = seed % REBALANCE_TIMER_SEED_INTERVAL == 1
        self._trace = trace
        shape = self._random.choice(profile.shapes)
        timing = Timing(relay_queue=Random(f"relay {seed}").choice(RELAY_QUEUE_DEPTHS))
        subnet = Subnet(f"{shape} seed={seed}", seed=seed, timing=timing)
        trace.instances = subnet.instances
        trace.smp_counts = subnet.sim.census
        fabric = subnet.sim.fabric
        configuration = self._choose_configuration(fabric)
        candidates = [*fabric.get_ca_ports().tolist(), *fabric.first_port[fabric.switches[:1]].tolist()]
        sm_ports = self._random.sample(candidates, min(self._random.choice(profile.sm_counts), len(candidates)))
        priorities = {port: self._random.randrange(3) for port in sm_ports}
        if profile.has_operator:
            configuration = self._choose_features(configuration)
        self._is_multi_vl = configuration.engine in MULTI_VL_ENGINES
        engines = MULTI_VL_ENGINES if self._is_multi_vl else (None, *SINGLE_VL_ENGINES)

        self._cluster = Cluster(subnet, configuration, priorities)
        self._injector = FaultInjector(self._cluster, self._random)
        self._history = History()
        self._tracker = ReplicationTracker(self._cluster, self._injector, self._history)
        self._operator = Operator(self._cluster, self._random, self._history, self._tracker, engines, trace.add_step)
        self._expected_alarm = None
        trace.add_step(f"{shape}; priorities { ({fabric.format_port(port): n for port, n in priorities.items()}) }")
        trace.add_step(str(configuration))

    def _choose_configuration(self, fabric):
        random = self._random
        guids = fabric.port_guid[fabric.get_ca_ports()].tolist()
        file_members = frozenset(choose_subset(random, guids)) if random.random() < 0.5 else None
        keys = {"m_key": 0x5EC, "m_key_protection_level": random.choice((1, 2)), "sm_key": 0x77}
        options = random.choice([{}, {}, keys])
        options |= {"lmc": random.choice((0, 0, 1)), "sweep_interval": random.choice((2, 10)), "perfmgr": False}
        return SiteConfiguration(options, file_members)

    def _choose_features(self, configuration):
        random = self._random
        engine = random.choice((*SINGLE_VL_ENGINES, *MULTI_VL_ENGINES)) if random.random() < 0.3 else None
        return replace(
            configuration,
            fixed_options=configuration.fixed_options | {"perfmgr": random.random() < 0.1},
            is_default_open=configuration.file_members is None or random.random() < 0.7,
            has_qos=engine in MULTI_VL_ENGINES or random.random() < 0.15,
            engine=engine,
        )

    async def run(self):
        cluster = self._cluster
        if len(cluster.priorities) == 1 and not self._is_multi_vl:
            checks.forbid_loops(cluster.sim)
        AccessOracle(cluster, self._injector, self._history)
        for port in cluster.priorities:
            cluster.start_sm(port)
            await self._pause(self._random.choice(self._profile.pauses_s))
        for step, pause_s in self._profile.generate_schedule(self._random):
            self._run_step(step)
            await self._pause(pause_s or self._random.choice(self._profile.pauses_s))

        await self._repair_and_check()
        await self._check_route_quality()
        if self._profile.has_operator and self._random.random() < 0.3:
            await self._take_over_with_lasting_fault()
        (master,) = cluster.get_masters()
        if len(cluster.running) > 1 and self._random.random() < 0.25:
            await endpoints.call_all_endpoints(cluster, min(cluster.running.keys() - {master}), self._random)
        await endpoints.call_all_endpoints(cluster, master, self._random)
        cluster.raise_errors()

    async def _repair_and_check(self):
        cluster = self._cluster
        self._run_step(FaultInjector.repair_all)
        if len(cluster.running) < len(cluster.priorities):
            await self._pause(self._random.choice(self._profile.pauses_s))  # in which a stale SM may be master
        await self._wait_for_convergence(start_all=True)
        self._injector.has_swapped_cables = False
        if self._random.random() < 0.1:
            await self._pause(STABILITY_S)
            error = await self._find_error()
            assert not error, f"After convergence: {error}"
        client = cluster.clients[cluster.get_masters()[0]]
        conflict_lines = [
            line for each in cluster.subnet.instances for line in each.find_log_lines(durability.CONFLICT_CODE)
        ]
        durability.check_changes(self._history, await client.get_tenants(), await client.get_drains(), conflict_lines)

    async def _check_route_quality(self):
        cluster = self._cluster
        graph, deadline = None, math.inf
        while True:
            master = cluster.subnet.master
            if not self._waits_for_rebalancing:
                await master.sm.rebalance_routes()
            status = master.status_publisher.current
            if status.route_quality is None or status.route_quality.state in ("balanced", "degraded"):
                break
            if status.snapshot.routes.graph is not graph:  # the hold-down of a link has ended
                graph, deadline = status.snapshot.routes.graph, get_time() + REBALANCE_TIMEOUT_S
            assert get_time() < deadline, f"The routes have not converged: {status.route_quality}"
            await self._pause(SAMPLE_INTERVAL_S)
        cluster.raise_errors()
        if status.route_quality is None or (self._is_multi_vl and "SL" in (status.route_quality.reason or "")):
            return
        error = find_quality_error(cluster.subnet) or await self._find_error()
        assert not error, f"After rebalancing: {error}"

    def _run_step(self, step):
        is_fault = hasattr(FaultInjector, step.__name__)
        details = step(self._injector if is_fault else self._operator)
        if is_fault:
            self._tracker.record_fault()
        self._trace.add_step(f"{step.__name__} {details or ''}")

    async def _pause(self, duration_s):
        while True:
            await asyncio.sleep(min(duration_s, SAMPLE_INTERVAL_S))
            self._cluster.raise_errors()
            self._tracker.sample_pairs()
            if (duration_s := duration_s - SAMPLE_INTERVAL_S) <= 0:
                return

    async def _take_over_with_lasting_fault(self):
        """Inject one fault, and end the master before or after it notices. Its successor must report the fault."""
        cluster, random = self._cluster, self._random
        (master,) = cluster.get_masters()
        status = await cluster.clients[master].get_status()
        faults = list_lasting_faults(cluster, self._injector)
        if faults and not status["drains"] and alarms.FLAPPING_CODE not in status["finding_counts"]:
            kind = random.choice(list(faults))
            inject, code, ports = random.choice(faults[kind])
            self._trace.add_step(f"lasting fault: {kind} {inject()}")
            self._tracker.record_fault()
            ports = alarms.identify_ports(cluster.fabric, ports)
            self._expected_alarm = alarms.ExpectedAlarm(code, ports, get_time(), math.inf)
            if kind != "hang" and random.random() < 0.7:  # a hang is only noticed by a later sweep
                await self._wait_for_convergence(start_all=False)
                self._expected_alarm = self._expected_alarm._replace(latest_time=get_time())
                await self._pause(self._tracker.detection_s if len(cluster.running) > 1 else SAMPLE_INTERVAL_S)
                (master,) = cluster.get_masters()
        end_sm = random.choice((cluster.kill_sm, cluster.stop_sm))
        self._trace.add_step(f"{end_sm.__name__} {cluster.fabric.format_port(master)}")
        self._tracker.record_fault()
        if stopping := end_sm(master):
            await stopping
        await self._wait_for_convergence(start_all=not cluster.running or random.random() < 0.3)

    async def _wait_for_convergence(self, start_all):
        """Wait until the same SM has been the right master in two samples, and the oracles find no error."""
        previous_masters = None
        error = None
        for _ in range(CONVERGENCE_TIMEOUT_S):
            if start_all:
                self._cluster.start_stopped_sms()
            await self._pause(SAMPLE_INTERVAL_S)
            masters = self._cluster.get_masters()
            if masters == previous_masters and not (error := await self._find_error()):
                return
            previous_masters = masters
        raise AssertionError(error or "the master keeps changing")

    async def _find_error(self):
        cluster = self._cluster
        is_switch_hung = self._expected_alarm and self._expected_alarm.code == alarms.UNRESPONSIVE_CODE
        if error := convergence.find_election_error(cluster, is_switch_hung):
            return error
        if not all(request.done() for request in cluster.requests.values()):
            return "an API request has no response"
        (master,) = cluster.get_masters()
        client = cluster.clients[master]
        tenants = await client.get_tenants()
        status = await client.get_status()
        if not is_switch_hung and (error := convergence.find_device_error(cluster, self._history, tenants, status)):
            return error
        stopped_guids = [format_guid(cluster.get_guid(port)) for port in cluster.priorities.keys() - cluster.running]
        return await alarms.find_alarm_error(client, status, self._expected_alarm, stopped_guids)
