"""Background processes that the lab starts, monitors and terminates."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

POLL_S = 0.005
LFT_ATTRIBUTE = 0x19


def read_cpu_s(pid: int | str) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


class LabError(Exception):
    """A process exited unexpectedly or timed out. The message ends with the tail of its output."""


class Process:
    """Runs in its own process group, so that killing the group kills exactly it and its children."""

    def __init__(
        self, command: Sequence[str | Path], directory: Path, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self.directory = directory
        self.timeout_s = timeout_s
        self.output_path = self.log_path = directory / "output"
        with self.output_path.open("w") as output:
            self.popen = subprocess.Popen(
                command, cwd=directory, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, process_group=0
            )
        self.start_time = time.monotonic()
        self._log_offset = 0

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    @property
    def output(self) -> str:
        """Standard output and standard error so far."""
        return self.output_path.read_text(errors="replace")

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until[Result](
        self, condition: Callable[[], Result], description: str = "", timeout_s: float | None = None
    ) -> Result:
        """Return the first truthy result of `condition`. Raises LabError on a timeout, or if the process exits."""
        deadline = time.monotonic() + (timeout_s or self.timeout_s)
        while True:
            alive = self.alive
            if result := condition():
                return result
            if not alive or time.monotonic() > deadline:
                process_state = "is still running" if alive else f"exited with {self.popen.returncode}"
                output_tail = "\n".join(dict.fromkeys([self.output[-2000:], self.log[-2000:]]))
                raise LabError(
                    f"No {description or 'result'} from {self.popen.args[0]}, which {process_state}:\n{output_tail}"
                )
            time.sleep(POLL_S)

    def wait_for_line(self, pattern: str, timeout_s: float | None = None) -> str:
        """Return the next complete log line that matches `pattern`. Each call resumes after the previous match."""

        def find_next_match() -> str | None:
            with self.log_path.open("rb") as log:
                log.seek(self._log_offset)
                for line in log:
                    if not line.endswith(b"\n"):
                        break
                    self._log_offset += len(line)
                    if re.search(pattern, text := line.decode(errors="replace")):
                        return text
            return None

        return self.wait_until(find_next_match, f"line with {pattern!r}", timeout_s).rstrip()

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def stop(self, number: int = signal.SIGTERM) -> int:
        """Send the signal `number`, and return the exit status."""
        self.send_signal(number)
        return self.popen.wait(self.timeout_s)

    def kill(self) -> None:
        if self.popen.returncode is None:  # once it is reaped, its PID may be reused
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        with suppress(BrokenPipeError):
            self.popen.stdin.close()

    def get_cpu_s(self) -> float:
        return read_cpu_s(self.pid)

    def get_peak_mb(self) -> int:
        """Return the summed peak resident memory of the process and its running children."""
        status = ""
        for path in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError):
                if os.getpgid(int(path.parent.name)) == self.pid:
                    status += path.read_text()
        return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) // 1024


class MadCounts:
    """Live counts of the MADs that a process has sent, maintained by kernel_mads.c."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = np.memmap(path, np.uint64, "w+", shape=(256, 2, 256))  # [class, is a Set, attribute]

    def count_smps(self, attribute: int | None = None, sets: bool | None = None) -> int:
        """Count directed-route and LID-routed SMPs: only Sets if `sets` is True, only other methods if False."""
        methods = slice(None) if sets is None else int(sets)
        return int(self.counts[1::0x80, methods, slice(None) if attribute is None else attribute].sum())

    def count_lft_sets(self) -> int:
        return self.count_smps(LFT_ATTRIBUTE, sets=True)


class SmProcess(Process):
    """An SM process. Its directory is also its cache and dump directory."""

    def __init__(
        self, command: Sequence[str | Path], directory: Path, env: Mapping[str, str], timeout_s: float
    ) -> None:
        self.mad_counts = MadCounts(directory / "census")
        log_path = directory / "sm.log"
        log_path.write_bytes(b"")
        sm_env = {
            "MAD_CENSUS": str(self.mad_counts.path),
            "OSM_CACHE_DIR": str(directory),
            "OSM_TMP_DIR": str(directory),
        }
        super().__init__([*command, "-f", log_path], directory, {**env, **sm_env}, timeout_s)
        self.log_path = log_path

    def wait_until_idle(self, idle_s: float = 1.0) -> float:
        """Wait until the SM has been idle for `idle_s`. Return the time of its last LFT Set, or of this call."""
        last_lft_set_time = last_busy_time = time.monotonic()
        lft_set_count = self.mad_counts.count_lft_sets()
        cpu_s = self.get_cpu_s()
        smp_count = self.mad_counts.count_smps()

        def is_idle() -> bool:
            nonlocal last_lft_set_time, last_busy_time, lft_set_count, cpu_s, smp_count
            now = time.monotonic()
            if not self.alive:
                return False
            if lft_set_count != (lft_set_count := self.mad_counts.count_lft_sets()):
                last_lft_set_time = last_busy_time = now
            if self.get_cpu_s() > cpu_s + 0.1 or self.mad_counts.count_smps() > smp_count + 50:
                last_busy_time = now
                cpu_s = self.get_cpu_s()
                smp_count = self.mad_counts.count_smps()
            return now >= last_busy_time + idle_s

        self.wait_until(is_idle, "idle period")
        return last_lft_set_time
