"""Measuring a model's head for signs that erased data has been learned again."""

import logging
from functools import cache

from fedforget.ml.audit import probes
from fedforget.ml.audit.rules import RECALL_RULE
from fedforget.ml.federation.rounds import MOST_SCORED
from fedforget.ml.models.devices import best_device
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.records import Records
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import file_of, relearning
from fedforget_worker.files import Files

logger = logging.getLogger(__name__)


def watch(backend: Backend, model_name: str) -> None:
    if (due := relearning.next_watch(backend, model_name)) is None:
        return
    try:
        with backend.blobs.workspace(model_name) as space:
            relearned: list[str] | None = _relearned(due, Files(space, best_device(), due.model))
    except Exception:  # most likely the operator's own model code. The next head is tried anew
        logger.exception("The head could not be searched for relearning")
        relearned = None
    relearning.note(backend, due, relearned)


def _relearned(due: relearning.Watch, files: Files) -> list[str]:
    network = Network(due.model.spec, files.device, allowed_architectures(), files.stored_once)
    head = files.weights(file_of(due.head))
    holdout = cache(lambda: files.records(due.holdout.blob) if due.holdout else None)

    def lowest_rate(records: Records) -> float:
        """The bottom of the 95% interval of the share that the head gets right."""
        if len(records) < FEWEST_SCORED:
            return 0
        if network.spec.has_classes:
            return probes.match_rate(network, head, records, None).low
        unseen = holdout()
        margins = network.score(head, unseen[:MOST_SCORED]).margins if unseen else None
        return 0 if margins is None else probes.match_rate(network, head, records, margins).low

    @cache
    def of_probe(name: str) -> float:
        return lowest_rate(files.records(due.probes[name].blob)) if name in due.probes else 0

    @cache
    def of_class(label: int) -> float:
        records = holdout()
        return lowest_rate(records[records.labels == label]) if records else 0

    def shows(sign: relearning.Sign) -> bool:
        if "probe" in sign:
            return bool(of_probe(sign["probe"]) > sign["above"])
        return of_class(sign["class"]) > RECALL_RULE.found_above

    return [request for request, signs in due.signs.items() if any(map(shows, signs))]
