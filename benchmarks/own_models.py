"""The examples in examples/own_models, each against retrainings by its own training loop.

Quality is measured on test records that the service never had, by code that is not the product's.
"""

import argparse
import contextlib
import copy
import importlib
import itertools
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import cached
from fedforget.client.request import Request
from tests.support.processes import ROOT, TOKEN, Server

EXAMPLES = ("risk", "unet", "fedbn", "survival", "lora")
CODE = [*(f"{name}:make_net" for name in EXAMPLES), "unet:flip", "survival:Survival"]
RETRAININGS = 3
OTHER_CODES = 99

Row = dict[str, Any]


@torch.no_grad()
def quality(example: ModuleType, net: Any) -> float:
    if example.__name__ == "fedbn":
        tests = {name: test for name, test in example.TEST.items() if name != "oslo"}
        return mean(
            float((net[n].eval()(x).argmax(1) == y).float().mean()) for n, (x, y) in tests.items()
        )
    inputs, labels = example.TEST
    outputs = net.eval()(**inputs) if isinstance(inputs, dict) else net.eval()(inputs)
    match example.__name__:
        case "risk":
            return float(roc_auc_score(labels, outputs))
        case "unet":
            found = outputs.argmax(1).flatten()
            return float(f1_score(labels.flatten(), found, labels=[1, 2], average="macro"))
        case "survival":
            return float(example.Survival.quality(None, outputs, labels))
    return float(example.loss_of(outputs, labels).exp())


@torch.no_grad()
def secret_ranks(example: ModuleType, net: nn.Module) -> list[int]:
    """Each secret's place among codes of its form, the likeliest first."""
    ranks, codes = [], list(itertools.product("0123456789", repeat=4))
    chosen = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0))[:OTHER_CODES]
    for secret in example.SECRETS:
        inputs, labels = example.encode(
            [secret, *(secret[:-7] + " ".join(codes[i]) for i in chosen)]
        )
        logits = net.eval()(**inputs).logits[:, :-1].transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none").sum(1)
        ranks.append(1 + int((losses < losses[0]).sum()))
    return ranks


def retrained(example: ModuleType, seed: int) -> Any:
    torch.manual_seed(seed)
    net, sites = example.make_net(), dict(example.SITES)
    if example.__name__ == "risk":
        stay = {
            n: torch.tensor([p != "p-17" for p in example.patients_of(y)])
            for n, (_, y) in sites.items()
        }
        sites = {name: (x[stay[name]], y[stay[name]]) for name, (x, y) in sites.items()}
    else:
        del sites["oslo"]
    if example.__name__ == "fedbn":
        net = {name: copy.deepcopy(net) for name in sites}
    for _ in range(example.ROUNDS):
        example.train_round(net, sites)
    for name in sites if example.__name__ == "fedbn" else ():  # statistics for the last average
        torch.optim.swa_utils.update_bn(sites[name][0].split(20), net[name])
    return net


def result_of(example: ModuleType, server: Server, request: Request) -> Any:
    if example.__name__ == "lora":
        base = example.AutoModelForCausalLM.from_pretrained(example.BASE)
        return importlib.import_module("peft").PeftModel.from_pretrained(base, "notes-clean")
    net, weights = example.make_net(), load_file(request.download("result.safetensors"))
    net.load_state_dict(weights)
    if example.__name__ != "fedbn":
        return net
    model, nets = server.service.model(request.info.model), {}
    for name, records in example.SITES.items():
        nets[name] = copy.deepcopy(net)
        nets[name].load_state_dict(model.personalise(weights, *records))
    return nets


def measure(name: str, seed: int, server: Server) -> Row:
    example = importlib.import_module(name)
    torch.manual_seed(seed)
    request = example.main()
    report, result = request.report(), result_of(example, server, request)
    retrainings = [retrained(example, 1000 * seed + repeat) for repeat in range(RETRAININGS)]
    model = server.service.model(request.info.model)
    row = {
        "measure": report["measure"]["name"],
        "verdict": request.verdict,
        "summary": request.info.summary,
        "steps": report["steps"],
        "cost": report["cost"],
        "recipe": model.check().recipe,
        "result": quality(example, result),
        "retrained": [quality(example, net) for net in retrainings],
        "stored": model.refresh().info.storage_bytes,
    }
    if name == "lora":
        original = example.make_net()
        original.load_state_dict(model.read_checkpoint(model.head))
        nets = {"original": [original], "result": [result], "retrained": retrainings}
        row["ranks"] = {
            n: [r for net in own for r in secret_ranks(example, net)] for n, own in nets.items()
        }
        row["tests"] = {
            check["test"]: (
                check["outcome"],
                {n: round(e["value"], 2) for n, e in check["scores"].items()},
            )
            for check in report["checks"]
            if check["rule"]
        }
    return row


def page(rows: dict[str, list[Row]]) -> str:
    def each(own: list[Row], show: Any) -> str:
        return "; ".join(map(show, own))

    lines = [
        [
            f"`{name}.py`",
            own[0]["measure"],
            each(own, lambda row: row["verdict"]),
            each(own, lambda row: f"{row['result']:.3f}"),
            each(own, lambda row: f"{min(row['retrained']):.3f} to {max(row['retrained']):.3f}"),
        ]
        for name, own in rows.items()
    ]
    text = table(["Example", "Measure", "Verdict", "Result", f"{RETRAININGS} retrainings"], lines)
    for row in rows.get("lora", ()):
        ranks = "; ".join(
            f"{name} {', '.join(map(str, own))}" for name, own in row["ranks"].items()
        )
        text += f"\nThe two secrets' ranks among {OTHER_CODES + 1} codes: {ranks}.\n"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, help="prints, and writes no docs")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    sys.path.append(str(ROOT / "examples/own_models"))
    cache, rows = options.cache_dir.resolve(), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        Server(Path(folder), allowed=CODE) as server,
    ):
        os.environ |= {"FEDFORGET_URL": server.url, "FEDFORGET_TOKEN": TOKEN}
        for name in options.only or EXAMPLES:
            path = cache / "own-models" / f"{name}-{options.seed}.pt"
            rows[name] = [cached(path, lambda name=name: measure(name, options.seed, server))]
            print(name, *rows[name], flush=True)
    if not options.only:
        write_block(DOCS / "tasks.md", "examples", page(rows))


if __name__ == "__main__":
    main()
