"""Exponential backoff."""


def compute_backoff(previous_delay_s: float, first_delay_s: float, max_delay_s: float) -> float:
    """Return twice `previous_delay_s`, up to `max_delay_s`, or `first_delay_s` if `previous_delay_s` is 0."""
    return min(2 * previous_delay_s, max_delay_s) if previous_delay_s else first_delay_s
