"""A slurmctld with nodes but no slurmd, which is enough to allocate jobs and to run its prolog and epilog.

It has no authentication, so it runs in a network namespace of its own that has only a loopback interface.
"""

import os
import re
import subprocess
from pathlib import Path

from lab.process import Process

CONFIG = """
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=nobody
AuthType=auth/none
CredType=cred/none
PluginDir={plugin_directory}
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdTimeout=0
MailProg=/bin/true
ProctrackType=proctrack/pgid
SelectType=select/linear
PrologSlurmctld={hook}
EpilogSlurmctld={hook}
NodeName=host[0-{last_node}] NodeAddr=127.0.0.1 Port=[{first_port}-{last_port}] State=IDLE
PartitionName=all Nodes=ALL Default=YES
"""
FIRST_NODE_PORT = 17000
UNSHARE_COMMAND = "unshare", "--map-user=nobody", "--map-group=nogroup", "--keep-caps", "--net", "--uts"
# getaddrinfo with AI_ADDRCONFIG needs an IPv4 address other than 127.0.0.1.
START_SCRIPT = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && exec "$0" -D'


class SlurmController(Process):
    """Its nodes are host0 to host`node_count - 1`. `root` holds the unpacked packages.

    Allocate jobs right after the start: the nodes become unavailable once slurmctld has failed to reach them.
    """

    def __init__(self, root: Path, directory: Path, node_count: int, hook: Path) -> None:
        self._root = root
        plugin_directory = next(root.glob("usr/lib/*/slurm-wlm"))
        (directory / "state").mkdir(parents=True)
        (directory / "slurm.conf").write_text(
            CONFIG.format(
                plugin_directory=plugin_directory, directory=directory, hook=hook, last_node=node_count - 1,
                first_port=FIRST_NODE_PORT, last_port=FIRST_NODE_PORT + node_count - 1,
            )
        )  # fmt: skip
        self._environment = {
            "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "SLURM_CONF": str(directory / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{plugin_directory}:{plugin_directory.parent}",
        }
        program = directory / "slurmctld"  # under Debian's name, slurmctld-wlm, it runs no prolog
        program.symlink_to(next(root.glob("usr/sbin/slurmctld*")))
        command = [*UNSHARE_COMMAND, "sh", "-c", START_SCRIPT, str(program)]
        super().__init__(command, directory, self._environment, 60)

    def wait_until_ready(self) -> None:
        self.wait_for_line("Running as primary controller")

    def allocate_job(self, nodes: str) -> str:
        """Return the job ID once the prolog has finished."""
        output = self.run_client("salloc", "--no-shell", "--nodelist", nodes)
        job_id: str = re.findall(r"Granted job allocation (\d+)", output)[0]
        self.wait_until(lambda: self.get_job_state(job_id) == "RUNNING", f"start of job {job_id}")
        return job_id

    def get_job_state(self, job_id: str) -> str:
        return self.run_client("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job_id).strip()

    def run_client(self, program: str, *arguments: str) -> str:
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--uts", "--preserve-credentials"]
        command = [*enter, str(self._root / "usr/bin" / program), *arguments]
        return subprocess.run(
            command, env=self._environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True,
            timeout=self.timeout_s,
        ).stdout  # fmt: skip
