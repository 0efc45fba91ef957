"""Parses the timestamp formats of all OpenSM versions, syslog, the systemd journal and dmesg."""

import calendar
import re
import time
from functools import lru_cache
from typing import Literal, NamedTuple

MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
DAY_S = 86_400

_BOOT_SUFFIX = " s after boot"
_MONTH = f"(?:{'|'.join(MONTHS)})"
_TIME = r"\d\d:\d\d:\d\d"
TIMESTAMP_PATTERN = "|".join(
    [
        rf"{_MONTH}\s+\d\d?\s+(?:\d{{4}}\s+)?{_TIME}",  # OpenSM since 2005, and syslog
        rf"\[{_MONTH}-\d\d-\d{{4}}\s+{_TIME}:\d{{1,6}}\]",  # OpenSM on Windows
        r"\[\d{9,10}:\d{6,9}\]",  # OpenSM until 2005
        rf"20\d\d-[01]\d-\d\d[T ]{_TIME}",  # ISO 8601
        rf"\[\w{{3}}\s+{_MONTH}\s+\d\d?\s+{_TIME}\s+\d{{4}}\]",  # dmesg -T
        r"\[[ ]*\d{1,10}\.\d{6}\]",  # dmesg
    ]
)
FRACTION_AND_ZONE_PATTERN = r"(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"


class LogTimestamp(NamedTuple):
    """A position in the log. A record without a timestamp has the previous record's `seconds` and an empty `text`."""

    seconds: int
    sequence_number: int
    text: str

    @property
    def clock(self) -> Literal["wall", "boot", "none"]:
        """The seconds of two timestamps are comparable only if their clocks are equal."""
        if not self.text:
            return "none"
        return "boot" if self.text.endswith(_BOOT_SUFFIX) else "wall"


@lru_cache(maxsize=1024)
def parse_timestamp(timestamp_text: str, file_mtime: float) -> tuple[int, str]:
    """Return the time in seconds and its display text.

    A date without a year is resolved to its last occurrence before `file_mtime`.
    """
    numbers = [int(number) for number in re.findall(r"\d+", timestamp_text)]
    if len(numbers) == 2:
        if "." in timestamp_text:
            return numbers[0], f"{numbers[0]}{_BOOT_SUFFIX}"
        return numbers[0], time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(numbers[0]))
    years = [numbers.pop(index) for index, number in list(enumerate(numbers[:5])) if number > 1970][:1]
    month_match = re.search(_MONTH, timestamp_text)
    month = MONTHS.index(month_match[0]) + 1 if month_match else min(max(numbers.pop(0), 1), 12)
    day, hour, minute, second = [*numbers, 0][:4]
    time_of_day = f"{hour:02}:{minute:02}:{second:02}"
    year = years[0] if years else time.gmtime(file_mtime).tm_year
    seconds = calendar.timegm((year, month, day, hour, minute, second))
    if years:
        return seconds, f"{year}-{month:02}-{day:02} {time_of_day}"
    if seconds > file_mtime + DAY_S:
        seconds = calendar.timegm((year - 1, month, day, hour, minute, second))
    return seconds, f"{MONTHS[month - 1]} {day:02} {time_of_day}"
