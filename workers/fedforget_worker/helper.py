"""Serving hosted sites for the job of another worker."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from fedforget.ml.federation.sites.base import Reply
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.devices import best_device
from fedforget.ml.models.weights import Weights
from fedforget.site_inputs import FetchedInputs
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import helping
from fedforget_worker import assembly
from fedforget_worker.files import Files
from fedforget_worker.hosted_sites import kind_of


def serve(backend: Backend, invitation: helping.Invitation) -> None:
    helper = helping.Helper(backend, invitation)
    with backend.blobs.workspace(helper.model.name) as space:
        files = Files(space, best_device(), helper.model)
        network, _ = assembly.build_network(helper, files)
        if kind_of(network) != invitation.kind or not helper.join():
            return
        try:
            sites = {b.key: files.hosted_site(b, network, LocalSite) for b in helper.datasets}
            _carry_out_shares(helper, files, sites, invitation.queues)
        finally:
            helping.dismiss(helper, helper.id)


def _carry_out_shares(
    helper: helping.Helper, files: Files, sites: dict[str, LocalSite], queues: Collection[str]
) -> None:
    """Each reply is stored while the next is computed."""

    def fetch(share: helping.Share, name: str) -> Weights:
        return files.weights(share.inputs[name])

    def answer(share: helping.Share, reply: Reply) -> None:
        with helper.backend.blobs.workspace(helper.model.name) as space:
            blob = replace(files, space=space).stage(reply.weights) if reply.weights else None
            helper.answer(share, reply.summary, blob)

    fetched, storing = FetchedInputs(), None
    with ThreadPoolExecutor(1) as pool:
        for share in helper.shares(queues):
            hashes = {name: blob.sha256 for name, blob in share.inputs.items()}
            order = fetched.with_all_marks(share.order, hashes, partial(fetch, share))
            inputs = fetched.weights(hashes, partial(fetch, share))
            reply = sites[share.dataset].carry_out(order, inputs)
            if storing:
                storing.result()
            storing = pool.submit(answer, share, reply)
