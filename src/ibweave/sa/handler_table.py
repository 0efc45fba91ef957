"""Maps an SA request's method and attribute to its handler."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ibweave.sa.db.database import SaDatabase
from ibweave.sa.index.subnet_index import SubnetIndex
from ibweave.sa.records import mcmember_record
from ibweave.sa.records.path_record import PathResolver
from ibweave.sa.records.topology_records import RECORD_TYPES, RecordType
from ibweave.sa.request import RecordChunks, SaError, SaRequest
from ibweave.wire import sa
from ibweave.wire.layout import Layout
from ibweave.wire.mad import GSI_Q_KEY, ClassPortInfo, Method, Status
from ibweave.wire.sa import SaAttribute, SaCapability, SaCapability2

_TIME_UNIT_MS = 4.096e-3


class Handler(NamedTuple):
    layout: type[Layout]  # of the response's records
    handle_request: Callable[[SaRequest], bytes | RecordChunks]


class HandlerTable:
    """The handlers, bound to one `SubnetIndex`."""

    def __init__(self, database: SaDatabase) -> None:
        subnet_index = database.subnet_index
        groups = database.groups
        aliases = database.aliases
        self.subnet_index = subnet_index
        self.path_resolver = PathResolver(subnet_index)
        record_types = RECORD_TYPES | {SaAttribute.GUID_INFO: RecordType(sa.GuidInfoRecord, aliases.build_rows, 4)}
        services = database.services
        subscriptions = database.subscriptions

        def bind_handler(layout: type[Layout], function: Callable[..., bytes | RecordChunks], *args: object) -> Handler:
            return Handler(layout, partial(function, subnet_index, *args))

        search_handlers = {
            attribute: bind_handler(record_type.layout, record_type.search_records)
            for attribute, record_type in record_types.items()
        } | {
            SaAttribute.PATH: Handler(sa.PathRecord, partial(self.path_resolver.search_records, groups)),
            SaAttribute.MEMBER: bind_handler(sa.MCMemberRecord, mcmember_record.search_records, groups),
            SaAttribute.SERVICE: bind_handler(sa.ServiceRecord, services.search_records),
            SaAttribute.SUBSCRIPTION: bind_handler(sa.InformInfoRecord, subscriptions.search_records),
        }
        self._table: dict[tuple[int, int], Handler] = {
            **{(Method.GET, attribute): handler for attribute, handler in search_handlers.items()},
            **{(Method.GET_TABLE, attribute): handler for attribute, handler in search_handlers.items()},
            (Method.GET, SaAttribute.CLASS_PORT_INFO): bind_handler(ClassPortInfo, _build_class_port_info),
            (Method.GET_MULTI, SaAttribute.MULTIPATH): Handler(sa.PathRecord, self.path_resolver.search_multipath),
            (Method.SET, SaAttribute.MEMBER): bind_handler(sa.MCMemberRecord, mcmember_record.handle_join, groups),
            (Method.DELETE, SaAttribute.MEMBER): bind_handler(sa.MCMemberRecord, mcmember_record.handle_leave, groups),
            (Method.SET, SaAttribute.SERVICE): bind_handler(sa.ServiceRecord, services.handle_set),
            (Method.DELETE, SaAttribute.SERVICE): bind_handler(sa.ServiceRecord, services.handle_delete),
            (Method.SET, SaAttribute.GUID_INFO): bind_handler(sa.GuidInfoRecord, aliases.handle_set),
            (Method.DELETE, SaAttribute.GUID_INFO): bind_handler(sa.GuidInfoRecord, aliases.handle_delete),
            (Method.SET, SaAttribute.INFORM_INFO): bind_handler(sa.InformInfo, subscriptions.handle_set),
        }

    def find_handler(self, request: SaRequest) -> Handler:
        if (request.base_version, request.class_version) != (1, sa.CLASS_VERSION):
            raise SaError(Status.BAD_VERSION)
        handler = self._table.get((request.method, request.attribute))
        if handler is None:
            raise SaError(Status.UNSUPPORTED_ATTRIBUTE)
        return handler


def _build_class_port_info(subnet_index: SubnetIndex, _request: SaRequest) -> bytes:
    options = subnet_index.options
    capabilities = set(SaCapability)
    capabilities2 = set(SaCapability2)
    if options.disable_multicast:
        capabilities.remove(SaCapability.MULTICAST)
    if not options.qos:
        capabilities2.remove(SaCapability2.QOS)
    if not options.use_mfttop:
        capabilities2.remove(SaCapability2.MULTICAST_TOP)
    return ClassPortInfo.pack(
        base_version=1,
        class_version=sa.CLASS_VERSION,
        capability_mask=sum(capabilities),
        capability_mask2=sum(capabilities2),
        response_time=min(31, math.ceil(math.log2(max(1, options.transaction_timeout) / _TIME_UNIT_MS))),
        redirect_qp=1,
        redirect_q_key=GSI_Q_KEY,
        trap_q_key=GSI_Q_KEY,
    )
