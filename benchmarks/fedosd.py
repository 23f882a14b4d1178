"""Runs FedOSD (Pan et al., 2025) from its authors' code, which has to be on `sys.path`."""

import copy
import math
from typing import Any

import torch

from benchmarks.federations import Case
from fedforget.ml.federation.context import JobContext
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights

LR_DECAY = 0.999  # as in their README


def fedosd(
    case: Case, job: JobContext, flops: float, lr: float, unlearning_rounds: int, rounds: int = 10
) -> Weights:
    """Records to forget act as a client of their own. Rounds are shortened to fit `flops`.

    Their test of every client after every round is left out, and their extra pass for the loss is
    not counted. Both favour them.
    """
    import tfedplat

    federation, network, random = job.federation, job.network, seeded(job.seed)
    leaving = [own for own in case.forgotten(federation.forget).values() if own]
    staying = [own for own in case.retained(federation.exclude).values() if own]
    record_flops = TRAINING_PASSES * network.forward_flops
    read = unlearning_rounds * sum(map(len, leaving)) + rounds * sum(map(len, staying))
    share = min(flops / record_flops / read, 1)

    module = _their_module(tfedplat, copy.deepcopy(network.load(job.original)), network.device)
    setting = {
        "criterion": torch.nn.CrossEntropyLoss(),
        "optimizer": torch.optim.SGD(module.model.parameters(), lr),
        "lr_decay": LR_DECAY,
        "step_type": "bgd",
        "g_clip": -1,
    }
    data: dict[Any, Records] = {}
    for number, records in enumerate(leaving + staying):
        client = tfedplat.Client(number, module, network.device, setting)
        client.unlearn_flag, data[client] = number < len(leaving), records
        if client.unlearn_flag:
            client.criterion = tfedplat.FedOSD.UnLearningCELoss()
    algorithm = tfedplat.FedOSD(
        module=module,
        device=network.device,
        train_setting=setting,
        client_list=list(data),
        params={"UR": unlearning_rounds, "r_lr": -1, "test_module": "module"},
    )
    algorithm.init_model_params = module.span_model_params_to_vec()
    for done in range(rounds):
        algorithm.recovery_stage = done >= unlearning_rounds
        present = [c for c in data if not (algorithm.recovery_stage and c.unlearn_flag)]
        for client in present:
            used = data[client].sample(math.ceil(share * len(data[client])), random)
            batches = used.batches(case.setting.training.batch_size)
            client.update_data([(b.inputs, b.labels) for b in batches], len(used), [], 0)
            network.flops += record_flops * len(used)
        algorithm.online_client_list = present
        algorithm.model_params = module.span_model_params_to_vec()
        algorithm.current_comm_round = done
        algorithm.adjust_learning_rate()
        federation.exchanges += 1
        try:
            algorithm.train_a_round()
        except torch.linalg.LinAlgError:  # it diverged, and is scored as it stands
            break
    return {name: tensor.contiguous() for name, tensor in module.model.state_dict().items()}


def _their_module(tfedplat: Any, model: torch.nn.Module, device: torch.device) -> Any:
    class OfParameters(tfedplat.Module):
        """Their networks have no buffers. Here BatchNorm's have to stay out of the vector."""

        def span_model_params_to_vec(self) -> torch.Tensor:
            return torch.cat([p.detach().reshape(-1) for p in self.model.parameters()])

    module = OfParameters(device)
    module.model = model.to(memory_format=torch.contiguous_format)
    module.create_Loc_reshape_list()
    return module
