"""Small unsplit models whose every weight matters."""

import torch

from megadeep.config.model import ModelConfig
from megadeep.model.own.trial import try_own_classes
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.transformer import Transformer
from megadeep.parallel.shard import shaped, slots_of

END, PAD = 35, 36
VOCABULARY = VocabularySpec(37, END, PAD)
ARCHS = ["decoder", "encoder", "encoder-decoder"]


def spec_of(seq_len=9, vocabulary=VOCABULARY, **settings):
    paired = {"encoder_layers": 2} if settings.get("arch") == "encoder-decoder" else {}
    config = ModelConfig(**{"layers": 3, "hidden": 24, "heads": 4} | paired | settings)
    return ModelSpec(config, vocabulary, seq_len, traces=tried(config, seq_len).traces)


def tried(config, seq_len=9):
    return try_own_classes(config, seq_len, torch.device("cpu"))


def random_model(**settings):
    model, generator = Transformer(spec_of(**settings)), torch.Generator().manual_seed(0)
    model.initialise(seed=0)
    for weight in model.named_weights().values():
        weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def random_inputs(arch):
    """The arguments of `model(...)`: documents end inside the rows, and an encoder's rows are padded."""
    first, second = torch.randint(END, (2, 3, 9), generator=torch.Generator().manual_seed(1))
    first[0, 3] = first[1, 0] = first[1, 5] = END
    if arch != "decoder":
        first[1, 7:] = first[2, 2:] = PAD
    return (first, second[:, :7]) if arch == "encoder-decoder" else (first,)


def named_gradients(model):
    gradients = {}
    for slot in slots_of(model):
        if (gradient := getattr(slot.module, slot.attribute).grad) is None:
            continue
        flat = (gradient.t() if slot.shards[0].column_major else gradient).flatten()
        for shard, offset in slot.placed_shards():
            gradients[shard.name] = shaped(
                flat[offset : offset + len(shard.span)], shard.shape, shard.column_major
            )
    return gradients
