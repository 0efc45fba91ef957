"""The real SM process, its sockets, and the CLI commands."""

import http.client
import json
import os
import re
import socket
import ssl
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ibweave.api.client import ApiClient
from ibweave.api.server.listeners import MAX_CONNECTIONS
from ibweave.util.errors import OperatorError
from tests.api.support import IBWEAVE, TOKEN, run_command, start_simulated_sm


@pytest.fixture(scope="module")
def sm_process(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run") / ("a-path-too-long-for-a-socket-address-" * 4)
    directory.mkdir()
    process = start_simulated_sm(directory, "--listen", "0")
    try:
        process.wait_for_line("SUBNET UP")
        process.port, process.ticket = re.search(r":(\d+)/#ticket=(\S+)", process.wait_for_line("Page")).groups()
        yield process
        assert "IW100" not in process.output and process.stop() == 0 and not list(directory.glob("*.sock"))
    finally:
        process.kill()


def send_request(connection, method, path, body=None, token=None):
    with closing(connection):
        connection.request(method, path, json.dumps(body), {"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response, response.read()


def send_tcp_request(sm_process, *request, **options):
    return send_request(http.client.HTTPConnection("127.0.0.1", int(sm_process.port), timeout=30), *request, **options)


def test_printed_url_allows_fault_injection(sm_process):
    page, _ = send_tcp_request(sm_process, "GET", "/")
    assert page.status == 200 and page.headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert run_command(sm_process.directory, "status", "--sim").exit_code == 0
    session = json.loads(send_tcp_request(sm_process, "POST", "/v1/session", {"ticket": sm_process.ticket})[1])["token"]
    send_tcp_request(sm_process, "POST", "/v1/sim/faults", {"port": "leaf1:3", "fault": "cut"}, session)
    sm_process.wait_for_line("IW201")
    status = run_command(sm_process.directory, "status", "--sim")
    assert status.exit_code == 1 and re.search(r'(?s)IW201.*"leaf1" \S+ port 3', status.output)
    comparison = run_command(sm_process.directory, "compare", "fattree2 4", "--sim")
    assert comparison.exit_code == 1 and re.fullmatch(r'missing .*"leaf1".*\n', comparison.output)
    send_tcp_request(sm_process, "POST", "/v1/sim/faults", {"port": "leaf1:3", "fault": "plug"}, session)
    sm_process.wait_for_line("Cleared IW201")
    sm_process.wait_for_line("Rerouted")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("nodes --kind switch", r"switch +2 +4/4 +up +spine1"),
        ("links leaf0:1", r"leaf0:1 +host0:1 +up +4x"),
        ("path host0 host7", r"(?s)host0:1 +leaf0:1.*host7:1.*\b4 (cables|links|hops)"),
        ("top", r"\bSA\b"),
        ("groups", r"ff12:401b:ffff::ffff:ffff +0xc000"),
        ("events", "SUBNET UP"),
        ("partitions add 0x10 host6 host7 --name red --mtu 4096", r"0x0010 +red +api +2"),
        ("partitions show 0x7fff", r"0x\w+ +full +(held|yes|programmed) +host0"),
        ("partitions", r"0x7fff +Default"),
        ("drain leaf3:3", r"leaf3.*no routes"),
        ("sweep", "Swept"),
        ("page", "#ticket="),
    ],
)
def test_each_command_prints_a_table_or_json(sm_process, command, expected):
    result = run_command(sm_process.directory, *command.split(), "--sim")
    assert result.exit_code == 0 and re.search(expected, result.output)
    lines = run_command(sm_process.directory, *command.split(), "--sim", "--json").output.splitlines()
    assert [json.loads(line) for line in lines]
    if command.startswith("drain"):
        assert run_command(sm_process.directory, "undrain", "--sim", "leaf3:3").exit_code == 0


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("status", "--sim"),
        ("nodes --sim laef1", "leaf1"),
        ("partitions --sim delete 0x77", "0x0077"),
        ("partitions --sim add 16 host1", "'16'"),
        ("handover --sim", "standby"),
    ],
)
def test_user_errors_name_the_invalid_value(sm_process, command, expected):
    result = run_command(sm_process.directory, *command.split())
    assert result.exit_code == 1 and expected in result.output


def test_commands_load_neither_numpy_nor_the_web_stack_and_complete_names(sm_process, monkeypatch):
    monkeypatch.setenv("OSM_CACHE_DIR", str(sm_process.directory))
    script = "import sys, ibweave.cli.commands.partitions, ibweave.cli.commands.topology; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ibweave.cli.commands.show" in modules and not {"numpy", "starlette", "uvicorn", "asyncio"} & set(modules)
    for name, value in (
        ("_IBWEAVE_COMPLETE", "bash_complete"),
        ("COMP_WORDS", "ibweave drain --sim sp"),
        ("COMP_CWORD", "3"),
    ):
        monkeypatch.setenv(name, value)
    assert subprocess.check_output([IBWEAVE], text=True).split() == ["plain,spine0", "plain,spine1"]


def test_idle_clients_do_not_block_new_connections(sm_process):
    with ExitStack() as stack:
        address = "127.0.0.1", int(sm_process.port)
        idle_connections = [
            stack.enter_context(socket.create_connection(address, 30)) for _ in range(MAX_CONNECTIONS + 20)
        ]
        assert send_tcp_request(sm_process, "GET", "/v1/status")[0].status == 200
        assert idle_connections[0].recv(1) == b""


def test_files_are_for_owner_and_group_only(sm_process):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in sm_process.directory.glob("sim.*")}
    assert modes == {"sim.sock": 0o660, "sim.token": 0o640}


def write_self_signed_certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(certificate + key.private_bytes(pem, key_format, serialization.NoEncryption()))
    return path


def test_tls_with_a_token_file_leaves_another_process_socket_intact(tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    flags = (
        "--listen",
        "127.0.0.1:0",
        "--tls-cert",
        write_self_signed_certificate(tmp_path / "pem"),
        "--token-file",
        tmp_path / "token",
    )
    with socket.socket(socket.AF_UNIX) as other_socket, ExitStack() as stack:
        other_socket.bind(str(tmp_path / "sim.sock"))
        other_socket.listen()
        other_inode = (tmp_path / "sim.sock").stat().st_ino
        process = start_simulated_sm(tmp_path, *flags, fabric="pair")
        stack.callback(process.kill)
        port = int(re.search(r"https://127.0.0.1:(\d+)", process.wait_for_line("Page"))[1])
        assert run_command(
            tmp_path, "status", "--socket", process.wait_for_line("--socket").split()[-1]
        ).output.startswith(("Master", "Discovering"))
        context = ssl.create_default_context(cafile=tmp_path / "pem")
        context.check_hostname = False
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        assert send_request(connection, "POST", "/v1/invitation", {}, TOKEN)[0].status == 200
        assert process.stop() == 0 and (tmp_path / "sim.sock").stat().st_ino == other_inode


@pytest.mark.parametrize(
    "flags", ["--listen 70000", "--listen x", "--listen 0 --tls-cert absent", "--listen 0 --token-file absent"]
)
def test_invalid_listener_flags_abort_startup(flags, tmp_path):
    result = run_command(tmp_path, "run", "--sim", "pair", *flags.split())
    assert result.exit_code == 1 and result.output.startswith("Error: ")


def test_sm_in_the_default_directory_is_selected_by_guid(sm_process, tmp_path):
    (tmp_path / "api.sock").symlink_to(sm_process.directory / "sim.sock")
    assert "host0" in run_command(tmp_path, "nodes", "-g", "0x0002c90300000003").output
    assert "No SM is running" in run_command(tmp_path, "nodes", "-g", "0x0002c90300000005").output


def test_inaccessible_socket_is_reported_as_permission_denied(tmp_path):
    inaccessible_directory = tmp_path / "0x0002c90300000003"
    inaccessible_directory.mkdir(0)
    drop_capabilities = ["setpriv", "--bounding-set=-all"] * (os.geteuid() == 0)
    environment = os.environ | {"OSM_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([*drop_capabilities, IBWEAVE, "status"], env=environment, capture_output=True, text=True)
    inaccessible_directory.rmdir()
    assert f"Permission denied for {inaccessible_directory}/api.sock" in result.stderr


def test_under_systemd_the_daemon_key_does_not_detach(tmp_path):
    (tmp_path / "opensm.conf").write_text(f"daemon TRUE\npartition_config_file {tmp_path}/partitions.conf\n")
    command = IBWEAVE, "run", "--sim", "pair", "--once", "-F", tmp_path / "opensm.conf", "-B"
    environment = os.environ | {"OSM_CACHE_DIR": str(tmp_path), "NOTIFY_SOCKET": str(tmp_path / "notify")}
    assert "SUBNET UP" in subprocess.check_output(command, env=environment, text=True)


def test_metrics_agree_with_perfquery_on_ibsim(start_lab):
    lab = start_lab("fattree2 4")
    for counter, value in (("SymbolErrorCounter", 0xFFFF), ("PortRcvErrors", 7)):
        lab.set_counter("leaf1", 3, f"PortCounters.{counter}", value)
    sm = lab.start_ibweave()
    sm.wait_for_line("IW605")
    client = ApiClient(sm.directory / "api.sock")
    metrics = client.send_request("GET", "/metrics", {}).decode()
    metric_values = dict(re.findall(r'^ibweave_port_(\w+)\{node="leaf1",guid="\w+",port="3".*\} (\d+)$', metrics, re.M))
    lid = client.get("/v1/nodes", node="leaf1")[0]["addresses"][0]["lid"]
    perfquery_values = dict(re.findall(r"^(\w+):\.+(\d+)$", lab.run("perfquery", str(lid), "3").stdout, re.M))
    assert metric_values["symbol_errors_total"] == perfquery_values["SymbolErrorCounter"] == "65535"
    assert (
        metric_values["receive_errors_total"] == perfquery_values["PortRcvErrors"] == "7"
        and metric_values["saturated_counters"] == "1"
    )

    assert run_command(sm.directory, "partitions", "add", "0x10", "leaf1").exit_code == 0
    assert "0x8010" in lab.run("smpquery", "pkeys", str(lid)).stdout
    assert sm.stop() == 0
    with pytest.raises(OperatorError, match="No SM is running"):
        client.get("/v1/status")
