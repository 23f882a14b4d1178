from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends

from fedforget.protocol.api.common import ModelName, Name
from fedforget.protocol.api.models import DatasetOut
from fedforget_server.access.callers import Operator
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.storage.transfers import TAKES_TENSORS, TransferDep
from fedforget_server.registry import datasets
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.datasets import DatasetRole

router = APIRouter(prefix="/models/{model}", tags=["datasets"])

StoreAs = Callable[[DatasetRole, str], DatasetOut]


def _receiver(
    model: ModelName, caller: Operator, backend: BackendDep, transfer: TransferDep
) -> StoreAs:
    with backend.read() as db:
        found = get_model(db, model, caller)

    def store_as(role: DatasetRole, name: str) -> DatasetOut:
        with transfer.receive(model) as upload:
            dataset = datasets.store(backend, found, role, name, upload, caller.id)
        return DatasetOut.model_validate(dataset)

    return store_as


Receiver = Annotated[StoreAs, Depends(_receiver)]


@router.put("/clients/{client}/dataset", **TAKES_TENSORS)
def upload_dataset(client: Name, store_as: Receiver) -> DatasetOut:
    """Make a client a hosted site: `inputs`, `labels`, and the bytes of a JSON list as `ids`."""
    return store_as("client", client)


@router.put("/holdout", **TAKES_TENSORS)
def upload_holdout(store_as: Receiver) -> DatasetOut:
    """`inputs` and `labels` that no client trained on."""
    return store_as("holdout", datasets.HOLDOUT)


@router.put("/probes/{name}", **TAKES_TENSORS)
def upload_probe(name: Name, store_as: Receiver) -> DatasetOut:
    """`inputs` and `labels` that must stop matching, such as a backdoor's."""
    return store_as("probe", name)
