"""The distributions from which a seed draws its fabric and its schedule."""

from dataclasses import dataclass

from tests.support.faults.faults import FaultInjector
from tests.support.faults.operations import Operator

FIRST_HUNG_SEED = 1_000_000  # seeds from here on use HUNG_SWITCHES

SHAPES = (
    "pair",
    "star 4",
    "line 4 1",
    "fattree2 4",
    "fattree2 4 spine_hosts=1",
    "fattree3 4 2",
    "torus 3 2 1 1",
    "torus 3 3 1 1",
    "dragonfly 2 1 1",
    "random 6 4 1",
)
SMALL_SHAPES = ("line 2 2", "line 3 1", "torus 3 1 1 1")
PAUSES_S = (0, 0.0002, 0.001, 0.004, 0.02, 0.3, 1.5, 4)
FAULTS = (
    *[FaultInjector.cut_cable] * 2,
    FaultInjector.plug_cable,
    FaultInjector.swap_cables,
    FaultInjector.split_fabric,
    FaultInjector.reboot_node,
    FaultInjector.power_off_node,
    FaultInjector.kill_sm,
    FaultInjector.stop_sm,
    FaultInjector.freeze_sm,
    FaultInjector.start_stopped_sms,
    FaultInjector.add_noise,
    FaultInjector.drop_traps,
    *[Operator.join_group] * 2,
    *[FaultInjector.break_firmware] * 2,
    FaultInjector.repair_firmware,
    FaultInjector.rename_host,
)
OPERATIONS = (
    *[Operator.add_members] * 3,
    *[Operator.remove_members] * 2,
    Operator.delete_tenant,
    *[Operator.change_drains] * 2,
    *[Operator.reload_files] * 2,
)


@dataclass(frozen=True)
class Profile:
    shapes: tuple
    sm_counts: tuple
    pauses_s: tuple
    steps: tuple
    has_operator: bool = True  # also selects QoS, named engines and the PerfMgr

    def generate_schedule(self, random):
        """Yield each step, with the seconds to pause after it, or None for a random pause."""
        for _ in range(random.randint(2, 9)):
            yield random.choice(self.steps), None


class DivergenceProfile(Profile):
    """Separates SMs that were synchronized, and changes the configuration before they meet again."""

    def generate_schedule(self, random):
        yield Operator.add_members, 1
        yield Operator.change_tenants, 1
        if random.random() < 0.6:
            yield FaultInjector.isolate_master, 3
        else:
            yield FaultInjector.kill_sm, 0.5
            yield Operator.change_tenants, 0.2
            if random.random() < 0.5:
                yield FaultInjector.replace_sms, None
        for _ in range(random.randint(1, 5)):
            yield random.choice(self.steps), None


DEVICE_FAULTS = Profile(SHAPES, (1, 1, 2, 3), PAUSES_S, FAULTS, has_operator=False)
FAULTS_AND_OPERATIONS = Profile(SHAPES + SMALL_SHAPES * 2, (1, 1, 1, 2, 2, 3), PAUSES_S, (*FAULTS, *OPERATIONS))
DIVERGENCE = DivergenceProfile(
    SMALL_SHAPES,
    (2, 2, 2, 3),
    (0.0002, 0.004, 0.02, 0.3, 0.3, 1.5),
    (
        *[Operator.change_tenants] * 5,
        *[Operator.change_drains] * 2,
        Operator.reload_files,
        Operator.join_group,
        FaultInjector.restart_sm,
        FaultInjector.replace_sms,
        FaultInjector.plug_all_cables,
        FaultInjector.reboot_node,
    ),
)
# One SM restarts among switches that forward by old tables and do not answer for them.
HUNG_SWITCHES = Profile(
    SHAPES[3:],
    (1,),
    (0.004, 0.3, 1.5, 4, 8),
    (
        FaultInjector.cut_cable,
        FaultInjector.plug_cable,
        Operator.join_group,
        FaultInjector.repair_firmware,
        FaultInjector.break_firmware,
        *[FaultInjector.hang_switch, FaultInjector.restart_sm] * 2,
    ),
    has_operator=False,
)


def select_profile(seed):
    if seed >= FIRST_HUNG_SEED:
        return HUNG_SWITCHES
    return DIVERGENCE if seed % 4 == 3 else FAULTS_AND_OPERATIONS
