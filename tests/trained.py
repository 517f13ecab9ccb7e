"""Checkpoints of each family from tensor 2 × pipeline 2, with every size and option off its default."""

import json

from tests.engine.test_families import ENCODER, PAIRS
from tests.runs import FEW_PASSES, layout, train

FAMILIES = {"decoder": {}, "encoder": ENCODER, "encoder-decoder": PAIRS}
ODD = layout(2, 2) | FEW_PASSES
ODD |= {"model.layers": 3, "model.hidden": 48, "model.kv_heads": 2, "model.ffn_hidden": 70}
ODD |= {"model.activation": "relu", "model.norm_eps": 1e-2, "model.alpha": 1.7, "model.beta": 0.8}
ODD |= {"model.vocab_size": 270, "model.tie_embeddings": True, "data.seq_len": 24, "data.valid_samples": 17}
ODD |= {"train.steps": 3, "train.label_smoothing": 0.1, "optimizer.lr": 2e-2, "optimizer.warmup_steps": 0}

_FOLDERS = {}


def trained(tmp_path_factory, arch, settings=None):
    """A run folder that tests share, so they must not change it."""
    merged = FAMILIES[arch] | ODD | (settings or {})
    if (key := json.dumps(merged, sort_keys=True, default=str)) not in _FOLDERS:
        _FOLDERS[key] = train(tmp_path_factory.mktemp("trained"), merged).folder
    return _FOLDERS[key]
