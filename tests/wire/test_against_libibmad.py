"""ibweave's layouts and libibmad's field tables must decode the same values from the same bytes."""

import ctypes
import importlib
import pkgutil
import random

import pytest

import ibweave.wire
from ibweave.wire import congestion, mad, pma, sa, smp
from ibweave.wire.layout import Layout

ERRORS = """symbol_errors=SymbolErrorCounter link_recoveries=LinkErrorRecoveryCounter link_downs=LinkDownedCounter
    receive_errors=PortRcvErrors remote_physical_errors=PortRcvRemotePhysicalErrors
    relay_errors=PortRcvSwitchRelayErrors transmit_discards=PortXmitDiscards
    transmit_constraint_errors=PortXmitConstraintErrors receive_constraint_errors=PortRcvConstraintErrors
    link_integrity_errors=LocalLinkIntegrityErrors buffer_overruns=ExcessiveBufferOverrunErrors
    vl15_dropped=VL15Dropped transmit_wait=PortXmitWait """
TRAFFIC = """port_select=PortSelect counter_select=CounterSelect transmit_words=PortXmitData receive_words=PortRcvData
    transmit_packets=PortXmitPkts receive_packets=PortRcvPkts """

# ibweave=libibmad name pairs. libibmad's names repeat, so each is searched for from the latest @anchor name on.
NAMES = {
    mad.Mad: """base_version=MadBaseVersion mad_class=MadMgmtClass class_version=MadClassVersion
        direction=DrSmpDirection status=DrSmpStatus tid=MadTRID attribute=MadAttr modifier=MadModifier""",
    mad.ClassPortInfo: """@BaseVersion base_version=BaseVersion class_version=ClassVersion
        capability_mask=CapabilityMask capability_mask2=CapabilityMask2 response_time=RespTimeVal
        redirect_qp=RedirectQP redirect_q_key=RedirectQKey trap_q_key=TrapQKey""",
    smp.Smp: """hop_pointer=DrSmpHopPtr hop_count=DrSmpHopCnt m_key=MadMkey dr_slid=DrSmpSLID dr_dlid=DrSmpDLID
        initial_path=DrSmpPath return_path=DrSmpRetPath""",
    smp.NodeInfo: """@BaseVers base_version=BaseVers class_version=ClassVers node_type=NodeType port_count=NumPorts
        system_guid=SystemGuid node_guid=Guid port_guid=PortGuid partition_cap=PartCap device_id=DevId
        revision=Revision local_port=LocalPort vendor_id=VendorId""",
    smp.SwitchInfo: """linear_cap=LinearFdbCap random_cap=RandomFdbCap multicast_cap=McastFdbCap
        linear_top=LinearFdbTop default_port=DefPort default_multicast_port=DefMcastPrimPort
        default_multicast_other_port=DefMcastNotPrimPort lifetime=LifeTime port_state_change=StateChange
        optimized_sl_to_vl=OptSLtoVLMapping lids_per_port=LidsPerPort partition_enforcement_cap=PartEnforceCap
        inbound_enforcement_cap=InboundPartEnf outbound_enforcement_cap=OutboundPartEnf @PartEnforceCap
        filter_raw_inbound_cap=FilterRawInbound filter_raw_outbound_cap=FilterRawOutbound
        enhanced_port0=EnhancedPort0 multicast_top=MulticastFDBTop""",
    smp.PortInfo: """@Mkey m_key=Mkey gid_prefix=GidPrefix lid=Lid sm_lid=SMLid capability_mask=CapMask
        diag_code=DiagCode m_key_lease_s=MkeyLeasePeriod local_port=LocalPort width_enabled=LinkWidthEnabled
        width_supported=LinkWidthSupported width_active=LinkWidthActive speed_supported=LinkSpeedSupported
        state=LinkState physical_state=PhysLinkState link_down_default=LinkDownDefState m_key_protection=ProtectBits
        lmc=LMC speed_active=LinkSpeedActive speed_enabled=LinkSpeedEnabled neighbor_mtu=NeighborMTU sm_sl=SMSL
        vl_cap=VLCap init_type=InitType vl_high_limit=VLHighLimit vl_arbitration_high_cap=VLArbHighCap
        vl_arbitration_low_cap=VLArbLowCap init_type_reply=InitReply mtu_cap=MtuCap vl_stall_count=VLStallCount
        hoq_life=HoqLife operational_vls=OperVLs enforce_inbound=PartEnforceInb enforce_outbound=PartEnforceOutb
        filter_raw_inbound=FilterRawInb filter_raw_outbound=FilterRawOutb m_key_violations=MkeyViolations
        p_key_violations=PkeyViolations q_key_violations=QkeyViolations guid_cap=GuidCap
        client_reregister=ClientReregister multicast_trap_suppression=McastPkeyTrapSuppressionEnabled
        subnet_timeout=SubnetTimeout response_time=RespTimeVal local_phy_errors=LocalPhysErr overrun_errors=OverrunErr
        max_credit_hint=MaxCreditHint round_trip_latency=RoundTrip @TrapQKey capability_mask2=CapabilityMask2
        speed_ext_active=LinkSpeedExtActive speed_ext_supported=LinkSpeedExtSupported
        speed_ext_enabled=LinkSpeedExtEnabled""",
    smp.SMInfo: "guid=SmInfoGuid sm_key=SmInfoKey activity=SmActivity priority=SmPriority state=SmState",
    smp.Notice: """is_generic=NoticeIsGeneric type=NoticeType producer=NoticeProducerType trap=NoticeTrapNumber
        issuer_lid=NoticeIssuerLID toggle=NoticeToggle count=NoticeCount details=NoticeDataDetails""",
    smp.NoticeDetails: "switch_lid=NoticeDataLID lid=NoticeDataTrap144LID capability_mask=NoticeDataTrap144CapMask",
    pma.PerformanceMad: "payload=GsData",
    pma.PortCounters: f"{TRAFFIC} {ERRORS} counter_select2=CounterSelect2",
    pma.PortCountersExtended: f"""@Vendor2Data {TRAFFIC} unicast_transmit_packets=PortUnicastXmitPkts
        unicast_receive_packets=PortUnicastRcvPkts multicast_transmit_packets=PortMulticastXmitPkts
        multicast_receive_packets=PortMulticastRcvPkts @PortFECUncorrectableBlockCtr counter_select2=CounterSelect2
        {ERRORS} qp1_dropped=QP1Dropped""",
    congestion.CongestionMad: "cc_key=CC_Key payload=GsData",
    congestion.SwitchCongestionSetting: """@CC_Key control_map=Control_Map victim_mask=Victim_Mask
        credit_mask=Credit_Mask threshold=Threshold packet_size=Packet_Size starvation_threshold=CS_Threshold
        starvation_return_delay=CS_ReturnDelay marking_rate=Marking_Rate""",
    congestion.CaCongestionSetting: "@Port_Control port_control=Port_Control control_map=Control_Map",
    congestion.CaCongestionEntry: """timer=CCTI_Timer increase=CCTI_Increase trigger_threshold=Trigger_Threshold
        minimum=CCTI_Min""",
    congestion.CctBlockHeader: "last_index=CCTI_Limit",
    congestion.CctEntry: "shift=CCT_Shift multiplier=CCT_Multiplier",
    sa.SaMad: "rmpp_version=RmppVers rmpp_type=RmppType sa_key=SaSMkey record_words=SaAttrOffs components=SaCompMask",
    sa.PathRecord: """dgid=PathRecDGid sgid=PathRecSGid dlid=PathRecDLid slid=PathRecSLid path_count=PathRecNumPath
        sl=PathRecSL""",
    sa.MultiPathRecord: "path_count=MultiPathNumPath source_count=MultiPathNumSrc destination_count=MultiPathNumDest",
    sa.MCMemberRecord: """mgid=McastMemMGid port_gid=McastMemPortGid q_key=McastMemQkey mlid=McastMemMLid sl=McastMemSL
        mtu=McastMemMTU rate=McastMemRate traffic_class=McastMemTClass pkey=McastMemPkey flow_label=McastMemFlowLbl
        join_state=McastMemJoinState proxy_join=McastMemProxyJoin""",
    sa.ServiceRecord: """service_id=ServRecID gid=ServRecGid pkey=ServRecPkey lease_s=ServRecLease key=ServRecKey
        name=ServRecName""",
}
# libibmad defines every field of these layouts, except those listed.
COMPLETE = {
    mad.ClassPortInfo: set(),
    smp.NodeInfo: set(),
    smp.SwitchInfo: set(),
    smp.SMInfo: set(),
    smp.PortInfo: {"speed_ext2"},
    smp.Notice: {"issuer_gid"},
    pma.PortCounters: {"qp1_dropped"},  # libibmad's entry overlaps VL15Dropped; ibweave follows iba_types.h
    pma.PortCountersExtended: set(),
}

for module in pkgutil.iter_modules(ibweave.wire.__path__, "ibweave.wire."):
    importlib.import_module(module.name)


def find_layout_subclasses(parent):
    for child in parent.__subclasses__():
        if child.__module__.startswith("ibweave.wire."):
            yield child
            yield from find_layout_subclasses(child)


class Libibmad:
    def __init__(self, library):
        self.library = library
        self.names = [""]
        library.mad_field_name.restype = ctypes.c_char_p
        while self.names[-1] != "QP1Dropped":  # the last name needed; the table has no terminator
            self.names.append(library.mad_field_name(len(self.names)).decode())

    def parse_name_pairs(self, text):
        start = 0
        for word in text.split():
            if word.startswith("@"):
                start = self.names.index(word[1:], start)
            else:
                field_name, libibmad_name = word.split("=")
                yield field_name, self.names.index(libibmad_name, start)

    def decode(self, data, index, width):
        value = ctypes.create_string_buffer(256)
        self.library.mad_decode_field(data, index, value)
        if width > 64:
            assert not any(value.raw[width // 8 :]), "libibmad's field is wider"
            return int.from_bytes(value.raw[: width // 8])
        return (ctypes.c_uint64 if width > 32 else ctypes.c_uint32).from_buffer(value).value


@pytest.fixture(scope="module")
def libibmad(reference_tools):
    return Libibmad(reference_tools.load_library("ibmad"))


SAMPLES = [b"\xff" * 256, *(random.Random(seed).randbytes(256) for seed in range(24))]


@pytest.mark.parametrize("layout", NAMES, ids=lambda layout: layout.__name__)
def test_fields_decode_same_values_as_libibmad(libibmad, layout):
    pairs = dict(libibmad.parse_name_pairs(NAMES[layout]))
    for name, index in pairs.items():
        field = layout.fields[name]
        assert [field.get(data) for data in SAMPLES] == [libibmad.decode(d, index, field.width) for d in SAMPLES], name
    if layout in COMPLETE:
        assert {name for name, _ in layout(SAMPLES[0]).items()} - pairs.keys() == COMPLETE[layout]


def test_fields_with_different_boundaries_in_libibmad(libibmad):
    for data in SAMPLES:
        pairs = libibmad.parse_name_pairs("method=MadMethod response=MadIsResponse flags=RmppFlags")
        expected = {name: libibmad.decode(data, index, 8) for name, index in pairs}
        assert mad.Mad(data).method == expected["response"] << 7 | expected["method"]
        assert sa.SaMad(data).rmpp_active == expected["flags"] & 1


@pytest.mark.parametrize("layout", list(find_layout_subclasses(Layout)), ids=lambda layout: layout.__name__)
def test_fields_are_within_record_and_do_not_overlap(layout):
    fields = sorted(layout.fields.values(), key=lambda field: field.offset)
    assert max(field.span.stop for field in fields) <= layout.size
    if layout is not smp.NoticeDetails:  # its fields are alternatives
        assert all(a.offset + a.width <= b.offset for a, b in zip(fields, fields[1:], strict=False))  # noqa: RUF007
