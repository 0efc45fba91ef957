"""Rules for startup, configuration, persistent state and SM election."""

from ibweave.log_analyzer.parsing.message_patterns import LogSource, MessagePattern
from ibweave.log_analyzer.rules.rule import ERROR, INFO, WARNING, Rule, is_unresolved

NO_BIND = MessagePattern("5405 C108 1A11 2E11 5403", "No previous bind")
BIND_FAILED = MessagePattern(
    "5415 5416 5419 5421 5422 5424 5426 5428 542A 542B 542C 542D 542E 5431 3118 2E10 1A10 4C03 5404",
    "Error opening UMAD|umad_get_cas_names failed|umad_get_ca() failed|umad_get_port() failed|umad_open_port() failed"
    "|Unable to get CA|Unable to find requested CA guid|Unable to open port|Unable to register class"
    "|Cannot resolve issm path|setting IS_SM cap|Vendor specific bind failed|SM MAD Controller bind failed"
    "|SA MAD Controller bind failed|Error from osm_opensm_bind|Perhaps another instance of OpenSM"
    "|Another subnet manager is running on"
    "|No local ports detected|Error from osm_vendor_get_all_port_attr|Type...is not an IB node|Node type...not an IB",
    continuations=(NO_BIND,),
    chained=True,
)

RULES = (
    Rule(
        "port-taken",
        BIND_FAILED,
        WARNING,
        "The SM could not bind to its port: another program is bound to it",
        "Only one program per port can receive subnet management requests. Most likely an SM already runs there; a "
        "virtual function rejects the registration in the same way",
        "Find it with `fuser /dev/infiniband/issm*`, and stop one of the two",
        condition=lambda fields: fields.contains_any("unabletoregisterclass", "settingis_sm", "anothersubnetmanager"),
        location_fields="guid",
        escalate_if=is_unresolved,
    ),
    Rule(
        "no-such-port",
        BIND_FAILED,
        WARNING,
        "The SM could not bind to {where}: this host has no such port",
        "The guid option or -g names a port that is not on this host, as after an HCA is replaced",
        "Use one of the port GUIDs that `ibstat -p` prints",
        condition=lambda fields: fields.contains_any("unabletofindrequested") and fields.guid,
        location_fields="guid",
        escalate_if=is_unresolved,
    ),
    Rule(
        "bind-failed",
        BIND_FAILED,
        WARNING,
        "The SM could not bind to its InfiniBand port",
        "The ib_umad module is not loaded, the SM lacks permission to open /dev/infiniband, the port's link layer is "
        "Ethernet, or another SM is bound to it",
        "Run `modprobe ib_umad`, check the link layer with `ibstat`, and start one SM, as root",
        escalate_if=is_unresolved,
        is_conclusive=False,
    ),
    Rule(
        "nothing-to-unbind",
        NO_BIND,
        INFO,
        "At exit, the SM unbound services that it had never bound",
        "This is harmless in itself. It follows a failed startup",
        "See the first error of that run",
        caused_by="port-taken no-such-port bind-failed",
    ),
    Rule(
        "own-port-down",
        MessagePattern(
            "3308 3309 330A", "SM port is down|SM port GUID unknown|SM port with GUID|Failed to discover SM port"
        ),
        WARNING,
        "The SM's local port was down",
        "Its cable is disconnected or faulty, the switch is off, or the SM is bound to the HCA's other port",
        "Check that `ibstat` shows LinkUp on that port, and select the connected port with -g",
        escalate_if=is_unresolved,
    ),
    Rule(
        "sm-key",
        MessagePattern(
            "2F18 2F1A 2F1B",
            "Got SM...sm_key|Found remote SM...non-matching sm_key|SMInfo(GET) sender|SMInfo(SET) sender",
            chained=True,
        ),
        ERROR,
        "Another SM, at {where}, has a different SM_Key",
        "SMs with different SM_Keys ignore each other, so both may act as master and overwrite each other's "
        "configuration",
        "Configure the same sm_key on all SMs, or stop the other SM. Managed switches often run one by default",
        location_fields="route",
    ),
    Rule(
        "election-confused",
        MessagePattern(
            "3207 3303 2F04 2F07 2F10", "Invalid signal|...check legality|...check of legality|Error in SM state"
        ),
        WARNING,
        "The SM received a signal that is invalid in its state",
        "Two SMs disagreed about a handover, often because both started at once. If this persists, a standby may "
        "never take over",
        "Check with `sminfo` that there is one master. Give the SMs different priorities and the same version",
    ),
    Rule(
        "m-key",
        MessagePattern("", "Port 0x...has unknown M_Key"),
        ERROR,
        "An M_Key unknown to this SM protects {where}",
        "Another SM set the M_Key, or this SM has lost its guid2mkey file. The port ignores this SM's Sets",
        "Set m_key to the old value or restore guid2mkey; otherwise wait for the M_Key lease to expire, or reset the "
        "device",
        location_fields="guid",
    ),
    Rule(
        "bad-partitions",
        MessagePattern(
            "",
            "PARSE ERROR: line|PARSE ERROR line|PARSE ERROR partition|Partition configuration in error",
            chained=True,
        ),
        ERROR,
        "The partition file has an error at line {line}",
        "The SM ignores all or part of the file, so hosts may be in the wrong partitions",
        "`ibweave check` reports the error",
    ),
    Rule(
        "bad-setting",
        MessagePattern(
            "3A05 3A0D 3A0E 3A0F AA02 AA03 AB2A 331A 1000",
            "Unrecognized token|cannot parse|cannot load plugin|osm_subn_rescan_conf_file failed|Invalid Cached Option",
        ),
        WARNING,
        "An option, or a file that an option names, could not be used",
        "The SM ignores it and continues",
        "Correct the option or file in the evidence. `ibweave check` validates the same files",
    ),
    Rule(
        "qos-overrides-sl",
        MessagePattern("AC15", "pkey 0x...in match rule - overriding partition SL"),
        INFO,
        "The QoS level's SL overrides the SL of partition {value}",
        "A match rule of the QoS policy names this P_Key, and its level has another SL than partitions.conf gives",
        "No action required. To suppress the message, give the same SL in both files",
    ),
    Rule(
        "state-not-saved",
        MessagePattern(
            "6101 6107 6108 6110 6112 4C01 4C08 4C0A 4C0B",
            "Failed to create the db directory|Failed to open the db file...for writing|Failed to rename"
            "|fsync() failed|fflush() failed|cannot open file",
        ),
        WARNING,
        "The SM could not write or open one of its files",
        "The directory is missing, full or read-only. Without guid2lid, LIDs may change at the next start",
        "Check the path in the evidence, and the free space there",
    ),
    Rule(
        "stale-cache",
        MessagePattern(
            "0312 0313 0314 7518 7515",
            "Illegal LID range|LID range...is not aligned|0x...was previously used|neighbor does not point back"
            "|could not find neighbor",
        ),
        INFO,
        "Stale entries in the SM's cache were dropped",
        "The LMC or the topology changed since they were saved. This is harmless, but those ports may get new LIDs",
        "No action required",
    ),
    Rule(
        "killed",
        MessagePattern(
            "",
            "opensm[...segfault at|traps: opensm|opensm...Main process exited, code=dumped"
            "|opensm...Main process exited, code=killed|Out of memory: Kill...(opensm)",
            source=LogSource.SYSTEM,
        ),
        ERROR,
        "The SM crashed or was killed",
        "The system logged the termination, but not its cause",
        "Run `coredumpctl gdb opensm`, and analyze the output of `bt` together with the end of opensm.log",
        is_conclusive=False,
    ),
)
