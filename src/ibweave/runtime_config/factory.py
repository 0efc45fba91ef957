"""Opens the store that the options select. A simulated fabric has no state directory, and never uses etcd."""

from ibweave.config.options import Options
from ibweave.config.store_settings import load_tls_context
from ibweave.events import EventLog
from ibweave.runtime_config.crdt.embedded import EmbeddedStore
from ibweave.runtime_config.etcd.staleness import EtcdStaleness, clear_marker
from ibweave.runtime_config.store import ConfigStore
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import OperatorError
lazy from ibweave.runtime_config.etcd.client import EtcdClient, EtcdError
lazy from ibweave.runtime_config.etcd.log import EtcdLog
lazy from ibweave.runtime_config.etcd.store import EtcdStore, import_records


def open_config_store(
    state_files: StateFileStore, port_guid: int, sm: SubnetManager, event_log: EventLog
) -> ConfigStore:
    options = sm.config.options
    embedded_store = EmbeddedStore(state_files, port_guid)
    embedded_store.attach(sm)
    if not options.store or not state_files.directory:
        clear_marker(state_files)
        return embedded_store
    store = EtcdStore(embedded_store, _create_client(options), options.store_prefix, event_log)
    EtcdStaleness(store, options.store_prefix, state_files, sm, event_log).install_hooks()
    return store


async def read_config_store(
    state_files: StateFileStore, port_guid: int, options: Options, event_log: EventLog
) -> ConfigStore:
    """Return the entries that an SM would start with, without writing to `state_files` or to etcd."""
    embedded_store = EmbeddedStore(state_files, port_guid)
    if not options.store or not state_files.directory:
        return embedded_store
    copy = EmbeddedStore(StateFileStore(None, event_log), port_guid)
    await copy.import_delta(embedded_store.export_delta(b""))
    client = _create_client(options)
    try:
        update = await EtcdLog(client, options.store_prefix).read_after(None)
        if update.head:
            await import_records(copy, update.head, update.records)
    except EtcdError as error:
        remedy = "Check --store, or give --store embedded to use the local copy"
        raise OperatorError(f"Cannot use etcd: {error}", remedy) from None
    finally:
        await client.close()
    return copy


def _create_client(options: Options) -> EtcdClient:
    tls_context = load_tls_context(options.store_ca_file, options.store_cert_file, options.store_key_file)
    return EtcdClient(options.store, tls_context)
