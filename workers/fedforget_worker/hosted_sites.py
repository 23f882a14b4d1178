"""A job's hosted sites."""

from collections.abc import Callable
from functools import partial

from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import Network
from fedforget.protocol.orders import Order
from fedforget_server.core.storage.blobs import Blob
from fedforget_worker.files import Files
from fedforget_worker.remote_sites import Dispatcher


class HostedSite(LocalSite):
    dispatcher: Dispatcher

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return partial(self._reply, order, inputs)

    def _reply(self, order: Order, inputs: Inputs) -> Reply:
        self.dispatcher.send()  # so that remote sites work meanwhile
        return self.carry_out(order, inputs)


def hosted_site(blob: Blob, files: Files, dispatcher: Dispatcher, network: Network) -> HostedSite:
    site = files.hosted_site(blob, network, HostedSite)
    site.dispatcher = dispatcher
    return site
