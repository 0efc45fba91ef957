"""A checksummed TCP transfer, for running inside a lab.

    python transfer.py HOST MEGABYTES [COMMAND]

COMMAND is run by the shell while data is in flight, and the transfer continues at least until it exits.
"""

import hashlib
import random
import socket
import subprocess
import sys
import time

PORT = 5001
MEGABYTE = 1_000_000


def receive_data():
    with socket.create_server(("", PORT), family=socket.AF_INET6, dualstack_ipv6=True) as server:
        print("listening", flush=True)
        with server.accept()[0] as connection:
            connection.sendall(hashlib.file_digest(connection.makefile("rb"), "sha256").digest())


def send_data(host, megabytes, fault_command="true"):
    receiver = subprocess.Popen(["on", host, sys.executable, __file__], stdout=subprocess.PIPE)
    receiver.stdout.readline()
    block = random.Random(1).randbytes(MEGABYTE - 4)
    digest = hashlib.sha256()
    sent_megabytes = 0
    with socket.create_connection((host, PORT), timeout=60) as connection:
        start_time = time.monotonic()
        fault_process = subprocess.Popen(fault_command, shell=True)
        while sent_megabytes < int(megabytes) or fault_process.poll() is None:
            digest.update(data := sent_megabytes.to_bytes(4) + block)
            connection.sendall(data)
            sent_megabytes += 1
        connection.shutdown(socket.SHUT_WR)
        intact = connection.makefile("rb").read() == digest.digest()
    megabits_per_s = 8 * sent_megabytes / (time.monotonic() - start_time)
    print(f"{sent_megabytes} MB {'intact' if intact else 'CORRUPTED'}, {megabits_per_s:.0f} Mb/s")
    return fault_process.wait() or not intact


if __name__ == "__main__":
    sys.exit(send_data(*sys.argv[1:]) if sys.argv[1:] else receive_data())
