"""One site's fabric and non-default configuration files, for both SMs."""

import json
import sys

from ibweave.fabric.builder import Builder
from ibweave.wire.smp import Smp
from ibweave.wire.umad import HEADER_SIZE, PACKET_SIZE, Header
from lab.harness import IBWEAVE

CONFIG = """
lmc 2
subnet_prefix 0xfe800000000000aa
sm_sl 1
packet_life_time 0x11
head_of_queue_lifetime 0x0f
leaf_head_of_queue_lifetime 0x0d
vl_stall_count 5
leaf_vl_stall_count 3
subnet_timeout 16
local_phy_errors_threshold 4
overrun_errors_threshold 6
max_op_vls 3
m_key 0x5ec2e7
m_key_lease_period 60
force_link_width 2
qos TRUE
qos_high_limit 4
qos_swe_high_limit 6
qos_sl2vl 0,1,2,3,4,5,6,7,0,1,2,3,4,5,15,7
qos_ca_sl2vl 0,1,1,3,2,2,6,7,0,0,0,0,0,0,15,0
qos_sw0_sl2vl 0,1,0,1
qos_vlarb_low 0:192,1:64,2:32,5:16
qos_vlarb_high 3:8
qos_ca_vlarb_high 1:4,3:12
"""
CONGESTION = f"""
congestion_control TRUE
cc_key 0x1234
cc_sw_cong_setting_control_map 0x1f
cc_sw_cong_setting_victim_mask 0x1e
cc_sw_cong_setting_credit_mask 0x100
cc_sw_cong_setting_threshold 0x9
cc_sw_cong_setting_packet_size 8
cc_sw_cong_setting_credit_starvation_threshold 0x3
cc_sw_cong_setting_credit_starvation_return_delay 2:5
cc_sw_cong_setting_marking_rate 10
cc_ca_cong_setting_port_control 0x0001
cc_ca_cong_setting_control_map 0x0003
cc_ca_cong_setting_ccti_timer 1 150
cc_ca_cong_setting_ccti_increase 1 2
cc_ca_cong_setting_trigger_threshold 1 3
cc_ca_cong_setting_ccti_min 1 4
cc_cct {",".join(f"1:{step}" for step in range(66))}
"""
PARTITIONS = """
Default=0x7fff, ipoib : ALL=limited, SELF=full, ALL_SWITCHES=full, {host1}=full ;
compute=0x0010, ipoib, sl=2 : {host1}=full, {host2}=full, {host3}=limited, {host4}=full ;
storage=0x0020 : {host2}=limited, {host4}=limited, {host5}=full ;
"""
QOS_POLICY = """
port-groups
    port-group
        name: Storage
        port-guid: {host5}
    end-port-group
end-port-groups
qos-levels
    qos-level
        name: DEFAULT
        sl: 0
    end-qos-level
    qos-level
        name: Bulk
        sl: 3
        mtu-limit: 3
        rate-limit: 3
        packet-life: 12
    end-qos-level
end-qos-levels
qos-match-rules
    qos-match-rule
        destination: Storage
        qos-level-name: Bulk
    end-qos-match-rule
end-qos-match-rules
"""


def build_site_fabric():
    builder = Builder("4xQDR")
    for name in ("leaf0", "leaf1", "spine0", "spine1"):
        builder.add_switch(name, ports=6, enhanced=name == "leaf1")
    for number in range(6):
        builder.add_ca(f"host{number}")
        builder.add_link(f"host{number}", f"leaf{number // 3}", "4xSDR" if number == 4 else "")
    for leaf in ("leaf0", "leaf1"):
        for spine in ("spine0", "spine1"):
            builder.add_link(leaf, spine)
    return builder.build()


def write_config_files(directory):
    """Write the files that a lab's opensm.conf names."""
    fabric = build_site_fabric()
    guids = {fabric.format_node(fabric.port_node[port]): hex(fabric.port_guid[port]) for port in fabric.get_ca_ports()}
    directory.mkdir(exist_ok=True)
    (directory / "partitions.conf").write_text(PARTITIONS.format(**guids))
    (directory / "qos-policy.conf").write_text(QOS_POLICY.format(**guids))
    return directory


def read_device_state(lab):
    """Return the attributes by table and port. A CA's port is NAME:0."""
    return json.loads(lab.run(sys.executable, "-m", "tests.opensm_compat.probe").stdout)


def start_sm(lab, sm_name, directory, config=CONFIG):
    """Start "opensm" or "ibweave", with its Sets recorded, and wait for the subnet."""
    command = ("opensm", "-d2") if sm_name == "opensm" else (IBWEAVE, "run")
    (directory / "sets").unlink(missing_ok=True)
    sm = lab.start_sm("env", "MAD_SETS=sets", *command, config=config, directory=directory)
    sm.wait_for_line("SUBNET UP")
    return sm


def get_recorded_sets(sm):
    """Return the header and the MAD of each Set that `sm` has sent."""
    data = (sm.directory / "sets").read_bytes()
    packets = (data[start : start + PACKET_SIZE] for start in range(0, len(data), PACKET_SIZE))
    return [(Header.from_packet(packet), Smp(packet[HEADER_SIZE:])) for packet in packets]
