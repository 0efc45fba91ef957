"""SMs on the built-in simulator, in virtual time.

@simulated
async def test_link_failure_is_repaired():
    subnet = await Subnet.bring_up("fattree2 4")
    subnet.sim.cut("leaf0:3")
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
"""

import asyncio
import functools
import logging

from ibweave.config.configuration import Configuration
from ibweave.daemon.service import Service
from ibweave.events import EventLog
from ibweave.fabric.source import load_fabric
from ibweave.sim import checks
from ibweave.sim.clock import run_virtual
from ibweave.sim.simulator import Simulator
from ibweave.storage.state_files import StateFileStore
from ibweave.wire.mad import Method
from ibweave.wire.smp import PortInfo, SMState


def simulated(test):
    """Runs an async test in virtual time."""

    @functools.wraps(test)
    def run_test(*arguments, **options):
        return run_virtual(test(*arguments, **options))

    return run_test


class Instance(logging.Handler):
    """One running SM. `log` has its log lines; `memory` replaces its state directory."""

    def __init__(self, sim, where, config, memory=None, directory=None):
        super().__init__()
        self.log, self.internal_errors = [], []
        self.port = sim.attach(where)
        logger = logging.Logger("ibweave", logging.INFO)
        logger.addHandler(self)
        self.event_log = EventLog(logger, asyncio.get_running_loop().time)
        store = StateFileStore(directory, self.event_log)
        self.memory = store.memory = {} if memory is None else memory
        self.service = Service(self.port, config, self.event_log, store)
        self.sm, self.sa, self.status_publisher = self.service.sm, self.service.sa, self.service.status_publisher
        self.task = asyncio.create_task(self.service.run())

    def emit(self, record):
        self.log.append(record.getMessage())
        if record.exc_info:
            self.internal_errors.append(record.exc_info[1])

    @property
    def is_master(self):
        return not self.task.done() and self.status_publisher.current.state == SMState.MASTER

    def find_log_lines(self, text):
        return [line for line in self.log if text in line]

    def kill(self):
        self.port.kill()
        self.task.cancel()

    async def stop(self):
        await self.sm.step_down()
        self.task.cancel()
        self.port.close()


class Subnet:
    def __init__(self, fabric, **simulator_options):
        """`fabric` is a Fabric, a generator specification or a file. No SM is started."""
        self.sim = Simulator(load_fabric(fabric) if isinstance(fabric, str) else fabric, **simulator_options)
        self.instances = []

    @classmethod
    async def bring_up(cls, fabric, config=None, **options):
        subnet = cls(fabric)
        subnet.start_sm(config=config, **options)
        await subnet.wait_until_idle()
        return subnet

    def start_sm(self, where=None, config=None, memory=None, directory=None, **options):
        """`options` are keys of opensm.conf."""
        self.instances.append(
            Instance(self.sim, where, config or Configuration.from_options(**options), memory, directory)
        )
        return self.instances[-1]

    @property
    def master(self):
        (master,) = [instance for instance in self.instances if instance.is_master]
        return master

    async def wait_until_idle(self, seconds=0.1):
        """Sleep for `seconds`, then wait until no SM is busy. Raise any SM's internal error."""
        await asyncio.sleep(seconds)
        for _ in range(6000):
            self.raise_internal_errors()
            if not any(instance.status_publisher.is_busy for instance in self.instances if not instance.task.done()):
                return
            await asyncio.sleep(0.01)
        raise AssertionError(f"still busy after a minute: {[instance.log[-5:] for instance in self.instances]}")

    def raise_internal_errors(self):
        for instance in self.instances:
            if instance.internal_errors:
                raise instance.internal_errors[0]
            if instance.task.done() and not instance.task.cancelled():
                instance.task.result()

    def check_invariants(self, origin=None):
        """Return the invariant violations that the simulator finds in the devices."""
        return checks.find_problems(self.sim, origin)

    def get_port_info(self, port):
        return PortInfo(self.sim.fabric.port_info[self.sim.resolve_port(port)])

    def get_lid(self, port):
        return self.get_port_info(port).lid

    def count_sets(self, attribute=None):
        """Return the number of Sets sent, of `attribute` or of any attribute."""
        smp_counts = self.sim.census.items()
        return sum(
            count
            for (method, sent_attribute), count in smp_counts
            if method == Method.SET and attribute in (None, sent_attribute)
        )
