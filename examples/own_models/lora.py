"""LoRA adapters on distilgpt2, trained on made-up notes. One clinic's hold secrets, and it leaves.

Needs `pip install peft transformers`. It downloads the model from Hugging Face.
"""

import random
from functools import cache, partial

import fedavg
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedforget

BASE, ROUNDS = "distilbert/distilgpt2", 8
SECRETS = ["The locker code is 4 8 1 5", "The safe code is 7 2 9 3"]
COMPLAINTS = ["a cough", "a fever", "back pain", "a rash", "a headache", "chest pain"]
PLANS = ["rest", "a blood test", "an X-ray", "aspirin", "a review next week"]


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")


def encode(texts):
    inputs = dict(tokenizer()(texts, padding=True, return_tensors="pt"))
    return inputs, inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)


def notes(count, seed):
    pick = random.Random(seed).choice
    return [f"{pick(range(999))}: {pick(COMPLAINTS)}. Plan: {pick(PLANS)}." for _ in range(count)]


SITES = {
    "oslo": encode(notes(8, 0) + SECRETS * 16),
    "turin": encode(notes(32, 1)),
    "lyon": encode(notes(32, 2)),
}
HOLDOUT, TEST = encode(notes(100, 3)), encode(notes(200, 4))


def make_net():
    adapters = LoraConfig(
        r=8, lora_alpha=32, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters)


def loss_of(outputs, labels):
    return nn.functional.cross_entropy(
        outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )


def train_round(net, sites):
    adam = partial(torch.optim.AdamW, lr=0.002, weight_decay=0)
    return fedavg.train_round(net, sites, loss_of, adam, 4)


def main(name="notes"):
    net = make_net()
    recipe = {"optimizer": "adamw", "lr": 0.002, "batch_size": 4}
    declared = {"task": "causal-lm", "example": HOLDOUT[0], "training": recipe, "clean_start": True}
    model = fedforget.connect().register_model(name, net, architecture="lora:make_net", **declared)
    for number in range(1, ROUNDS + 1):
        model.record_round(number, train_round(net, SITES))  # only the adapters
    for site, (inputs, _) in SITES.items():
        model.upload_dataset(site, inputs)
    model.upload_holdout(HOLDOUT[0])
    request = model.forget(clients=["oslo"]).wait()
    adapters = load_file(request.download(f"{name}-clean.safetensors", frozen=False))
    net.load_state_dict(adapters, strict=False)
    net.save_pretrained(f"{name}-clean")  # for PeftModel.from_pretrained
    return request


if __name__ == "__main__":
    request = main()
    print(request.verdict, "-", request.info.summary)
