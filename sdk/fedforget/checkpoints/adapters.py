"""PEFT saves an adapter without its name: `lora_A.weight` stands for `lora_A.default.weight`."""

import re
from collections.abc import Iterator, Sequence

# The attributes in which PEFT's layers keep one entry for each adapter.
IN_ADAPTER = re.compile(
    r"(?P<layer>.*\.)?"
    r"(?P<slot>(?:lora|ia3|hada|lokr|oft|boft|vera)_\w+|modules_to_save|trainable_tokens_delta)"
    r"\.(?!(?:weight|bias)$)[^.]+(?P<rest>\..+)?"
)
PEFT_MODEL = "base_model.model."


def saved_keys(names: Sequence[str]) -> dict[str, list[str]]:
    """For each key that PEFT would save, the model's names that it may stand for."""
    meanings: dict[str, list[str]] = {}
    for name in names:
        for key in _keys_of(name):
            meanings.setdefault(key, []).append(name)
            if (start := key.find(f".{PEFT_MODEL}")) > 0:  # the user's module holds the PeftModel
                meanings.setdefault(key[start + 1 :], []).append(name)
    # Where a prompt has an encoder, PEFT saves the encoder's output, which is none of its weights.
    prompts = [name for name in names if name.startswith("prompt_encoder.")]
    if prompts and all(name.endswith(".embedding.weight") for name in prompts):
        meanings["prompt_embeddings"] = prompts
    return meanings


def _keys_of(name: str) -> Iterator[str]:
    if found := IN_ADAPTER.fullmatch(name):
        layer, slot, rest = found["layer"] or "", found["slot"], found["rest"] or ""
        yield layer + slot + rest  # for modules_to_save, only biases come so, with bias="all"
        if slot == "modules_to_save":
            yield layer + rest.removeprefix(".")
        elif slot == "lora_magnitude_vector" and rest:
            yield layer + slot
