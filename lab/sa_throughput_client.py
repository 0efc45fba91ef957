"""sa_throughput_client.py COUNT gid|lid PID: query the SA in process PID for PathRecords between random CAs.

Linux's IPoIB queries by GID.
"""

import json
import random
import struct
import sys
import time

from lab.process import read_cpu_s
from lab.readback import PORT_INFO, Port, read_fabric

SA_CLASS, GET, PATH_RECORD, IPOIB_MASK, PREFIX = 3, 1, 0x35, 0x340C, 0xFE80 << 48
QUERY = struct.Struct(">4B12xH30xQ8xQ8sQ8s9xBH148x")
BY_LID, LID_MASK = struct.Struct(">4B12xH30xQ40x2H156x"), 0x30


def build_queries(count: int, by_lid: bool) -> tuple[int, list[bytes], list[bytes]]:
    """Return the SA's LID, the query MADs, and the expected DLID and SLID of each response."""
    smp_port = Port()
    sm_lid = int.from_bytes(smp_port.get_attributes([((), PORT_INFO, 0)])[0][18:20])
    fabric = read_fabric(smp_port)
    lid = {guid: lid for guid, (*_, lid) in zip(fabric.host_guids, fabric.hosts, strict=True)}
    rng = random.Random(1)
    pairs = [rng.sample(fabric.host_guids, 2) for _ in range(count)]
    mads = [QUERY.pack(1, SA_CLASS, 2, GET, PATH_RECORD, IPOIB_MASK, PREFIX, a, PREFIX, b, 1, 0xFFFF) for a, b in pairs]
    if by_lid:
        mads = [BY_LID.pack(1, SA_CLASS, 2, GET, PATH_RECORD, LID_MASK, lid[a], lid[b]) for a, b in pairs]
    return sm_lid, mads, [struct.pack(">2H", lid[a], lid[b]) for a, b in pairs]


def is_expected_reply(reply: bytes | None, lids: bytes) -> bool:
    return reply is not None and reply[4:6] == bytes(2) and reply[96:100] == lids


def measure_throughput(count: int, by_lid: bool, pid: str) -> dict[str, float]:
    sm_lid, mads, expected = build_queries(count, by_lid)
    sa_port = Port(SA_CLASS, 2)
    start = time.perf_counter()
    cpu_before = read_cpu_s(pid)
    replies = sa_port.exchange(mads, sm_lid, qp=1)
    elapsed_s, cpu_s = time.perf_counter() - start, read_cpu_s(pid) - cpu_before
    success_count = sum(map(is_expected_reply, replies, expected, strict=True))
    return {
        "paths_answered": success_count,
        "paths_failed": count - success_count,
        "paths_per_s": round(success_count / elapsed_s),
        "manager_cpu_s": cpu_s,
    }


if __name__ == "__main__":
    print(json.dumps(measure_throughput(int(sys.argv[1]), sys.argv[2] == "lid", sys.argv[3])))
