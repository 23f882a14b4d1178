"""The layout of `save_pretrained`, written by hand because transformers is slow to import."""

import json

import torch
from safetensors.torch import save_file

from fedforget.ml.models.weights import for_saving


def save_shards(state, folder, stem="model", suffix=".safetensors"):
    """Gives the index."""
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number in (1, 2):
        name = f"{stem}-0000{number}-of-00002{suffix}"
        shard = for_saving(dict(list(state.items())[number - 1 :: 2]))
        (save_file if suffix == ".safetensors" else torch.save)(shard, folder / name)
        weight_map |= dict.fromkeys(shard, name)
    index = folder / f"{stem}{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, sort_keys=True))
    return index
