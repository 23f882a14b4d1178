"""Jobs run in the test's own process, with no service."""

from dataclasses import replace

from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.protocol.provenance import exposure
from fedforget.protocol.scope import Scope, hash_record_id

ID_KEY = "00" * 32


def records_scope(client, ids):
    return Scope(records={client: frozenset(hash_record_id(ID_KEY, name) for name in ids)})


def job_for(federation, scope, network=None, original=None, **changes):
    network = network or federation.network
    sites = {
        name: LocalSite(network, records, federation.ids[name], ID_KEY)
        for name, records in federation.clients.items()
    }
    schedule = [RecordedRound(list(sites))] * len(federation.rounds)
    together = Federation(network, sites, list(sites), scope, scope, schedule)
    return replace(
        JobContext(together, original or federation.original, federation.test), **changes
    )


def made_by(method, job, *arguments):
    """The method's weights, and what went into them."""
    with job.federation.aside() as ledger:
        return method(job, *arguments).weights, ledger


def is_exact(job, ledger):
    return exposure(ledger.provenance(()), job.federation.forget) == "never"
