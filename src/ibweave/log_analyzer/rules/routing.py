"""Rules for routing engine failures and unreachable destinations."""

from ibweave.log_analyzer.parsing.message_patterns import MessagePattern
from ibweave.log_analyzer.rules.rule import ERROR, WARNING, Rule, build_burst_predicate

ENGINE_FAILED = MessagePattern(
    "AB09 AB0A AB0B AB0C AB0D AB0F AB11 AB14 AB24 AB25 AB26 AB2B AA0A AA0B AA0E",
    "Different number of|Fabric topology hasn't been identified|Fabric topology is not|Subnet ranking failed"
    "|CA connected directly|Root switch GUID|No valid roots supplied|CN port 0x|Found more than one root"
    "|No guids were provided|This is not a switched subnet|Failed to assign ranks|disabling UPDN algorithm"
    "|Fabric rank is|Failed to find leaf switches|cannot find or setup routing engine|Failed to setup routing engine"
    "|...falling back to default routing|...cannot build lid matrices|...cannot build fwd tables",
    chained=True,
)

RULES = (
    Rule(
        "engine-fallback",
        ENGINE_FAILED,
        WARNING,
        "The routing engine ({failed_engine}) failed, and the SM fell back to the next one",
        "The engine's preconditions are not met: ftree requires a regular fat tree, which one missing link or "
        "misplaced host violates, and updn requires roots. The final fallback, minhop, balances worse and can "
        "deadlock",
        "Repair the fault in the evidence, or list the root switches in root_guid_file. `ibweave plan` verifies the "
        "routes",
    ),
    Rule(
        "no-engine",
        MessagePattern("", "No routing engine able to"),
        ERROR,
        "No routing engine could route the fabric",
        "Every engine in routing_engine failed, and no_fallback excludes minhop. The switches keep their previous LFTs",
        "Repair the topology, or add an engine that supports it",
    ),
    Rule(
        "dead-end",
        MessagePattern(
            "1F02 1F03 1F05 1F06 1F07 3A08 4503 4505 4514 4515 4516",
            "Dead end|Cannot find routing|Can't find routing|Cannot find remote phys port|Can't find remote phys port"
            "|Internal error, bad path|No path to get to LID",
        ),
        WARNING,
        "Paths to LID {destination_lid} have no route at the switch {where}",
        "The switch has no usable LFT entry for that LID. This is transient after a link failure. If it persists, the "
        "engine leaves some pairs unrouted, as updn and ftree do for hosts on root switches or with the wrong roots",
        "Trace the path with `ibtracert`. Check root_guid_file, and try connect_roots",
        location_fields="guid",
        escalate_if=lambda statistics: statistics.peak_count >= (1000 if statistics.recovered else 10),
    ),
    Rule(
        "forwarding-loop",
        MessagePattern("1F25 4520", "Path from GUID...needs more than"),
        ERROR,
        "A path from {where} never reaches its destination",
        "The LFTs contain a forwarding loop",
        "Trace the path with `ibtracert`. If the LFTs come from a file, regenerate it for the current topology",
        location_fields="guid",
    ),
    Rule(
        "multicast-unrouted",
        MessagePattern(
            "0A03 0A04 0A06 0A08 0A17 0A21",
            "Error routing MLID|Unable to route MLID|Unable to locate a suitable switch|Unable to create spanning tree"
            "|Maximal hops number",
        ),
        WARNING,
        "Some multicast groups could not be routed to all their members",
        "A member was disconnected, or the unicast engine gives some switches no route to it",
        "Check the links to the members in the evidence",
        escalate_if=build_burst_predicate(100),
        caused_by="port-lost timeout own-port-down",
    ),
)
