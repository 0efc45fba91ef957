"""What the request window learns from losses and delays: its width, and the timeout of each slow device."""

INITIAL_WIDTH = 4
CEILING_HOLD_S = 60.0  # the ceiling doubles after each such interval without a loss
MAX_TIMEOUT_MULTIPLIER = 8  # of the configured timeout; a repair may wait this long for each attempt


class WidthController:
    """Grows `width` by one for each full window of replies, up to a ceiling below the width that last lost."""

    def __init__(self, max_width: int) -> None:
        self.width = min(INITIAL_WIDTH, max_width)
        self.ceiling = max_width
        self._max_width = max_width
        self._reply_count = 0
        self._ceiling_time = 0.0

    def record_reply(self) -> None:
        """Call only while `width` is below `ceiling`."""
        self._reply_count += 1
        if self._reply_count >= self.width:
            self.width += 1
            self._reply_count = 0

    def record_loss(self, in_flight_count: int, is_new_event: bool, now: float) -> None:
        """`in_flight_count` requests were ahead of the lost one, so the queue that dropped it holds no more."""
        if is_new_event:
            if self.ceiling == 1:  # a single request overflows no queue, so the losses are random
                self.ceiling = self._max_width
                return
            self.width = max(self.width // 2, 1)
            self._reply_count = 0
        self.ceiling = min(self.ceiling, max(in_flight_count, self.width))
        self._ceiling_time = now

    def relax_ceiling(self, now: float) -> None:
        if now - self._ceiling_time >= CEILING_HOLD_S:
            self.ceiling = min(2 * self.ceiling, self._max_width)
            self._ceiling_time = now


class DeviceTimeouts:
    """Backs off the timeout of a device that replies late. A device that never replies keeps the configured one."""

    def __init__(self, base_timeout_ms: int) -> None:
        self.multipliers: dict[int, int] = {}  # of `base_timeout_ms`, by device; only slow devices have an entry
        self._base_timeout_s = base_timeout_ms / 1000

    def record_reply(self, device: int, latency_s: float) -> None:
        """Allow at least twice `latency_s`. A fast reply halves the timeout."""
        required = int(2 * latency_s / self._base_timeout_s) + 1
        multiplier = min(max(required, self.multipliers.get(device, 1) // 2), MAX_TIMEOUT_MULTIPLIER)
        if multiplier > 1:
            self.multipliers[device] = multiplier
        else:
            self.multipliers.pop(device, None)

    def record_timeout(self, device: int) -> None:
        """A device that has stopped replying is not slow, so its timeout decays."""
        self.record_reply(device, 0)
