"""The SM's IW codes: fabric faults (2xx), routing (3xx), and election and state (4xx)."""

from ibweave.events import ErrorCode, Severity

ERROR = Severity.ERROR
WARNING = Severity.WARNING
FABRIC_CODE_NUMBERS = range(200, 400)  # only a master raises these

ISL_DOWN = ErrorCode(
    201,
    WARNING,
    "ISL is down",
    "Routes avoid it. Reseat or replace the cable, or check the remote switch; `ibweave forget` if it was removed.",
)
SMP_TIMEOUT = ErrorCode(
    202,
    ERROR,
    "SMP timeout",
    "The SMA is unresponsive, or has an unknown M_Key. Restart the device, or set m_key to its key.",
)
SET_TIMEOUT = ErrorCode(203, ERROR, "Sets time out although Gets succeed", "The SMA is faulty. Restart the device.")
SET_REJECTED = ErrorCode(
    204, ERROR, "Device rejects a required setting", "Restart the device, and update its firmware."
)
OPTIONAL_SET_REJECTED = ErrorCode(
    205, WARNING, "Device rejects a feature it advertises", "It runs without that feature. Update its firmware."
)
FOREIGN_M_KEY = ErrorCode(
    206,
    ERROR,
    "Port is locked by another M_Key",
    "Another SM set that M_Key. Add it to guid2mkey and restart, wait for its lease to end, or reboot the device.",
)
DUPLICATE_GUID = ErrorCode(
    207, ERROR, "Duplicate GUID", "Two devices were flashed with one GUID. Flash one of them with a unique GUID."
)
LOOPBACK = ErrorCode(208, WARNING, "Loopback plug", "The port is left unused. Remove the plug when the test is over.")
LINK_FLAPPING = ErrorCode(
    209, WARNING, "Link is flapping", "Routes avoid it until it is stable. Reseat, clean or replace the cable."
)
HOP_LIMIT_EXCEEDED = ErrorCode(
    210,
    ERROR,
    "Node is more than 63 hops away",
    "Directed routes have at most 63 hops. Run the SM on a more central node.",
)
INVALID_NODE_INFO = ErrorCode(211, ERROR, "Invalid NodeInfo", "Restart the device, and update its firmware.")
LIDS_EXHAUSTED = ErrorCode(
    212, ERROR, "Unicast LIDs exhausted", "Lower lmc, or split the subnet. Every port that has a LID keeps running."
)
DUPLICATE_LID = ErrorCode(213, WARNING, "Duplicate LID", "Two subnets were probably joined. Restart jobs on that port.")
LFT_TOO_SMALL = ErrorCode(
    214,
    ERROR,
    "LFT capacity exceeded",
    "Replace the switch, or pack the LIDs by restarting with reassign_lids, which interrupts traffic.",
)
TRAP_STORM = ErrorCode(
    215,
    WARNING,
    "Trap storm",
    "Excess traps are repressed and otherwise ignored. Check the device's cables and firmware.",
)
LINK_ERRORS = ErrorCode(216, WARNING, "Link errors over the threshold", "Reseat, clean or replace the cable.")
KEY_VIOLATION = ErrorCode(
    217,
    WARNING,
    "M_Key, P_Key or Q_Key violation",
    "A program or tool is using the wrong key, or is probing for access.",
)
CONFIGURATION_DRIFT = ErrorCode(
    218, WARNING, "Configuration drift", "The settings are restored. Check for another SM, or a tool that sends Sets."
)
INVALID_LINEAR_FDB_TOP = ErrorCode(
    219, WARNING, "Invalid LinearFDBTop", "It is corrected. Some firmware boots with this value; no action is needed."
)
PARTITIONS_KEPT = ErrorCode(
    220,
    WARNING,
    "The fabric has partitions, but there is no partitions file",
    "The P_Key tables are left unchanged, with no IPoIB groups. Name the site's file with -P; or, to open the fabric, "
    "a file holding `Default=0x7fff, ipoib: ALL=full;`.",
)
PKEY_TABLE_FULL = ErrorCode(221, WARNING, "P_Key table is full", "Put the port in fewer partitions.")
LOCAL_PORT_DOWN = ErrorCode(222, ERROR, "The SM's local link is down", "Check this host's cable and its switch.")
SMA_UNRESPONSIVE = ErrorCode(
    223,
    WARNING,
    "SMA of a device in service is unresponsive",
    "The device keeps its routes; a switch is quarantined when its tables must change. Restart it soon.",
)
HOSTS_UNREACHABLE = ErrorCode(
    224,
    ERROR,
    "Switch with hosts is unreachable",
    "Check its power and its uplinks. If it was removed on purpose, run `ibweave forget` with its name.",
)
FAULT_HISTORY_UNREADABLE = ErrorCode(
    225,
    WARNING,
    "Known links or alarms cannot be read",
    "They are copied from the master or learnt again. Links that are already down may go unreported.",
)
QOS_SET_FAILED = ErrorCode(
    230,
    WARNING,
    "Set of QoS tables failed",
    "The device keeps its previous SL2VL and VL arbitration tables. Update its firmware.",
)
CC_SET_FAILED = ErrorCode(
    231,
    WARNING,
    "Set of congestion control settings failed",
    "The device may lack the feature, have a different cc_key, or support fewer entries than cc_cct has.",
)
PORT_LIMIT_REACHED = ErrorCode(
    232,
    ERROR,
    "The SM has reached its limit of known ports",
    "The new nodes are not at fault, and join once others have been absent for 10 minutes. "
    "Look in the log for a link that keeps coming up with new GUIDs, and unplug it.",
)

ADAPTIVE_ROUTING_ENABLED = ErrorCode(
    250,
    ERROR,
    "Adaptive routing cannot be disabled",
    "Packets may follow another SM's port groups, which can loop or deadlock. It is retried every 10 s. "
    "Reboot the switch, or disable adaptive routing with the SM that enabled it.",
)
ADAPTIVE_ROUTING_UNKNOWN = ErrorCode(
    251,
    WARNING,
    "Switch ignores the query for adaptive routing",
    "It is assumed to have none. If another SM enabled adaptive routing on it, reboot the switch.",
)
ROUTING_NOTICE = ErrorCode(301, WARNING, "Routing notice", "See the routing page of the manual.")
ROUTING_FAILED = ErrorCode(
    302, ERROR, "Routing failed", "The current LFTs stay in use. Allow fallback to the auto engine."
)
ALIASES_NOT_WRITTEN = ErrorCode(
    303,
    WARNING,
    "Alias GUIDs are not written to the port",
    "The port drops packets for those GUIDs until a retry succeeds. If this persists, restart the device.",
)

REMOTE_SM_TIMEOUT = ErrorCode(
    401, WARNING, "SMInfo timeout", "The SM on that port is unresponsive, or a tool has its issm device open. Stop it."
)
UNTRUSTED_SM = ErrorCode(
    402,
    WARNING,
    "Untrusted SM",
    "It will receive no handover. Stop it, or give it this SM's sm_key and list it in allowed_sm_guids.",
)
MULTIPLE_MASTERS = ErrorCode(
    403, ERROR, "Multiple master SMs", "They overwrite each other's configuration. Stop one of them."
)
SMINFO_SET_REJECTED = ErrorCode(404, WARNING, "SMInfo Set rejected", "Check sm_key and allowed_sm_guids on every SM.")
CONFIGURATIONS_DIFFER = ErrorCode(
    405,
    WARNING,
    "Configuration differs from the master's",
    "A failover would change the subnet. Use the same files on both.",
)
REPLICA_MISSING = ErrorCode(
    408,
    WARNING,
    "Standby lacks the current state",
    "Changes are accepted, but would be missing there after a failover. Restore that SM, or if it is retired, "
    "run `ibweave forget-peer`.",
)
POSSIBLY_STALE = ErrorCode(
    409,
    WARNING,
    "The master's state may be stale",
    "Ports keep the P_Keys that they were found with. Start or reconnect the missing SM or store; "
    "or run `ibweave forget-peer` to continue without the SM.",
)
PKEYS_RETAINED = ErrorCode(
    410,
    WARNING,
    "Ports keep P_Keys that are not in this master's configuration",
    "Another SM may have set them. Start or reconnect it; or run `ibweave forget-peer`, which overwrites them.",
)
IMPORT_FAILED = ErrorCode(
    411,
    ERROR,
    "Another SM's state cannot be imported",
    "It is not acknowledged, and is pulled again every 5 s. Free disk space, or run one version on every SM.",
)
MASTER_FAILED = ErrorCode(
    415,
    ERROR,
    "SM stepped down after repeated failures",
    "It takes over only if no other SM can. See the errors before this one in its log, then restart it.",
)
LINK_NOT_ACTIVATED = ErrorCode(
    416,
    ERROR,
    "The master leaves a link inactive",
    "See the master's log. If it names no fault on this link, stop the master, and a standby takes over.",
)
