"""Latencies and buffer sizes of the simulated hardware."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timing:
    hop_s: float = 0.2e-6  # one link and one switch, for a LID-routed packet
    directed_hop_s: float = 5e-6  # slower, because firmware forwards directed-route SMPs
    service_s: float = 20e-6  # per SMP; an SMA processes one at a time
    vl15_buffer: int = 4  # SMPs queued per port; more are dropped
    relay_queue: int = 0  # directed-route SMPs that a switch queues for relaying; 0 for no limit
    training_s: float = 0.01  # from connecting a link to PortState Init
    trap_repeat_s: float = 1.0
