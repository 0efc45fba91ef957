import json
import os
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from tempfile import mkdtemp
from time import time

import pytest

from ibweave.api.client import ApiClient
from lab.slurm import UNSHARE_COMMAND, SlurmController
from tests.api.support import start_simulated_sm

HOOK = Path(__file__).parents[2] / "packaging/slurm/ibweave-slurmctld.sh"


def install_hook(directory, **settings):
    """Syslog messages go to the file `syslog` in `directory`."""
    lines = [f"{key}='{value}'" for key, value in settings.items()]
    lines.append(f'logger() {{ echo "$*" >> {directory}/syslog; }}')
    (directory / "syslog").touch()
    (directory / "ibweave-slurmctld.conf").write_text("\n".join(lines) + "\n")
    return Path(shutil.copy(HOOK, directory))


def test_slurmctld_adds_and_removes_jobs_and_never_waits(reference_tools, tmp_path, request):
    if subprocess.run([*UNSHARE_COMMAND, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Needs user namespaces")
    sm = start_simulated_sm(tmp_path)
    request.addfinalizer(sm.kill)
    hook = install_hook(tmp_path, IBWEAVE_SMS=f"{tmp_path}/absent.sock {tmp_path}/sim.sock", IBWEAVE_TIMEOUT_S=600)
    sm.wait_for_line("SUBNET UP")
    client = ApiClient(tmp_path / "sim.sock")

    def start_job(nodes):
        slurm = SlurmController(reference_tools.slurm, Path(mkdtemp(dir=tmp_path)), 8, hook)
        request.addfinalizer(slurm.kill)
        slurm.wait_until_ready()
        return slurm, slurm.allocate_job(nodes)

    def get_tuned_jobs():
        return {job["name"]: job["hosts"] for job in client.get("/v1/jobs") if job["state"] == "tuned"}

    slurm, job_id = start_job("host[0,2,4]")
    assert sm.wait_until(get_tuned_jobs) == {f"slurm-{job_id}": "host[0,2,4]"}
    slurm.run_client("scancel", job_id)
    sm.wait_until(lambda: not client.get("/v1/jobs"))

    sm.send_signal(signal.SIGSTOP)  # the job starts although the request cannot complete
    slurm, job_id = start_job("host[1,3]")
    sm.send_signal(signal.SIGCONT)
    assert sm.wait_until(get_tuned_jobs) == {f"slurm-{job_id}": "host[1,3]"}

    sm.stop()
    slurm, job_id = start_job("host[5-6]")
    slurm.wait_until(lambda: f"Cannot add job slurm-{job_id}" in (tmp_path / "syslog").read_text())
    assert slurm.get_job_state(job_id) == "RUNNING"


def test_hook_sends_token_and_end_time_and_removes_only_after_adding(tmp_path, request):
    requests, may_respond = Queue(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            may_respond.wait(60)
            self.record_request(body)

        def do_DELETE(self):
            self.record_request(None)

        def record_request(self, body):
            requests.put((self.command, self.path, self.headers["Authorization"], body))
            self.send_response(200)
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    (tmp_path / "token").write_text("secret\n")
    url = f"http://127.0.0.1:{server.server_port}/"
    hook = install_hook(tmp_path, IBWEAVE_SMS=url, IBWEAVE_TOKEN_FILE=tmp_path / "token", IBWEAVE_PATTERN="ring")
    for nodes, context in (("a1", "prolog"), ("a[1-2]", "prolog"), ("a[1-2]", "epilog")):
        environment = {
            "SLURM_SCRIPT_CONTEXT": f"{context}_slurmctld",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NODELIST": nodes,
            "SLURM_JOB_END_TIME": str(int(time()) + 3600),
        }
        subprocess.run([hook], env=environment, capture_output=True, check=True, timeout=20)
    threading.Timer(0.3, may_respond.set).start()  # an unordered removal would arrive meanwhile
    body = {"name": "slurm-7", "hosts": "a[1-2]", "pattern": "ring", "lifetime_s": pytest.approx(7200, abs=300)}
    assert requests.get(timeout=60) == ("POST", "/v1/jobs", "Bearer secret", body)
    assert requests.get(timeout=60) == ("DELETE", "/v1/jobs/slurm-7", "Bearer secret", None)
