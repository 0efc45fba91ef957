"""Port counters. Totals are monotonic; a PMA attribute reports the increase since its last clear, and saturates."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from ibweave.wire.layout import Layout
from ibweave.wire.pma import BYTES_PER_WORD

_OVERHEAD_BYTES = 32  # a UD packet's LRH, BTH, DETH and ICRC


class SimCounters:
    """Counters are named like the fields of `wire.pma.PortCountersExtended`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.supports_extended_errors = True  # in PortCountersExtended
        self._clock = clock
        self._totals: defaultdict[str, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))  # by port
        self._totals_at_clear: defaultdict[int, dict[tuple[type[Layout], str], int]] = defaultdict(dict)
        self._rates: defaultdict[int, dict[str, tuple[float, float]]] = defaultdict(dict)  # start time, rate

    def increment(self, port: int, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._totals[name][port] += amount

    def set_rates(self, port: int, **rates_per_s: float) -> None:
        """Make the named counters increase at a constant rate from now on. A rate of 0 stops a counter."""
        for name, rate in rates_per_s.items():
            self._totals[name][port] = self.get_total(port, name)
            self._rates[port][name] = self._clock(), rate

    def record_packet(self, links: Iterable[tuple[int, int]], byte_count: int, multicast: bool) -> None:
        """Count one packet on each of `links`, which are (sending port, receiving port) pairs."""
        word_count = (byte_count + _OVERHEAD_BYTES + BYTES_PER_WORD - 1) // BYTES_PER_WORD
        totals = self._totals
        sent = totals["multicast_transmit_packets" if multicast else "unicast_transmit_packets"]
        received = totals["multicast_receive_packets" if multicast else "unicast_receive_packets"]
        words_sent = totals["transmit_words"]
        words_received = totals["receive_words"]
        for sender, receiver in links:
            sent[sender] += 1
            words_sent[sender] += word_count
            received[receiver] += 1
            words_received[receiver] += word_count

    def get_total(self, port: int, name: str) -> int:
        total = self._totals[name].get(port, 0)
        if name in ("transmit_packets", "receive_packets"):
            total += self.get_total(port, f"unicast_{name}") + self.get_total(port, f"multicast_{name}")
        start_time, rate = self._rates[port].get(name, (0, 0))
        return total + int((self._clock() - start_time) * rate)

    def get_since_clear(self, port: int, layout: type[Layout], name: str) -> int:
        return self.get_total(port, name) - self._totals_at_clear[port].get((layout, name), 0)

    def clear(self, port: int, layout: type[Layout], name: str) -> None:
        self._totals_at_clear[port][layout, name] = self.get_total(port, name)

    def reset(self, port: int) -> None:
        for totals in self._totals.values():
            totals.pop(port, None)
        for table in (self._totals_at_clear, self._rates):
            table.pop(port, None)
