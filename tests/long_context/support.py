"""Settings that the tests of long contexts share, and one step of a run against the float64 equations."""

import torch
import torch.nn.functional as F

from megadeep.train.batches import Batches
from megadeep.train.inputs import checked_inputs
from tests.engine.comparison import assert_same_gradients
from tests.model.reference import Reference
from tests.runs import layout, small_config, train

# No number of ranks divides a micro-batch's tokens, and ranks hold the end of one sequence with the start of
# the next. The 4 heads go to 2 or 4 context ranks, and a third rank makes them gather the keys.
SHORT = {"model.layers": 4, "train.steps": 4, "train.global_batch": 12, "data.valid_samples": 5}
SHORT |= {"train.micro_batch": 3, "data.seq_len": 19}
ROPE, GROUPED = {"model.positions": "rope"}, {"model.kv_heads": 2}
# Such a short window is fetched from the neighbours.
WINDOWS = {"model.window": 2, "model.full_attention_every": 2}


def split(context, tensor=1, pipeline=1, data=1, **others):
    sizes = layout(tensor, pipeline, data) | {"parallel.context": context}
    return sizes | {f"parallel.{key}": value for key, value in others.items()}


def short_documents(folder):
    """Settings under which each sequence holds several documents, which are kept apart."""
    path = folder / "short.jsonl"
    path.write_text("".join(f'{{"text": "{"ab" * (n % 7)}{n * n}"}}\n' for n in range(2000)))
    return {"data.train": path, "model.attend_across_documents": False}


def assert_first_step_is_the_equations(folder, *settings, **arguments):
    settings = SHORT, *settings, {"train.steps": 1, "model.dropout": 0}
    run, config = train(folder, *settings, **arguments), small_config(folder, *settings)
    _, data = checked_inputs(config, None)
    batches = Batches(data, config.train, config.run.seed, 0, 1).for_step(1, 0)
    tokens, targets = (torch.cat(each) for each in zip(*((i.tokens, t) for i, t in batches), strict=True))
    weights = {name: values for name, values in run.first.items() if name in run.parameters}
    reference = Reference(config.model, weights, data.tokenizer.end_id, data.vocabulary.pad_id)
    loss = F.cross_entropy(reference.logits(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    assert run.column("tokens") == [(targets >= 0).sum()], "tokens"
    torch.testing.assert_close(run.column("loss")[0], loss.item(), rtol=1e-5, atol=0, msg="loss")
    assert_same_gradients(run.gradients, {name: each.grad for name, each in reference.weights.items()}, 1e-4)
    return run
