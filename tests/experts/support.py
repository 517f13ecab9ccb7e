"""Settings that the tests of mixtures share, and one step of a run against the float64 equations."""

import torch

from megadeep.train.batches import Batches
from megadeep.train.inputs import checked_inputs
from tests.engine.comparison import assert_same_gradients
from tests.model.reference import Reference
from tests.runs import layout, lines, small_config, train

SHORT = {"model.layers": 4, "train.steps": 4, "train.global_batch": 8, "train.micro_batch": 2}
MODERN = {
    "model.norm": "rmsnorm",
    "model.bias": False,
    "model.activation": "swiglu",
    "model.tie_embeddings": False,
}
MUON = {"optimizer.name": "muon"}


def experts(**keys):
    return {"model.experts": {"count": 8, "active": 2} | keys}


def split(expert, tensor=1, pipeline=1, data=None, **others):
    sizes = layout(tensor, pipeline, data or expert) | {"parallel.expert": expert}
    return sizes | {f"parallel.{key}": value for key, value in others.items()}


def biases(state):
    return {name: values for name, values in state.items() if name.endswith(".router.balance")}


def loads(run):
    """The tokens of each expert, by monitored step and by the mixture's name."""
    return {
        (line["step"], f"{line['stack']}.layers.{line['layer']}.ffn"): line["expert_tokens"]
        for line in lines(run.folder / "layers.jsonl")
        if "expert_tokens" in line
    }


def assert_first_step_is_the_equations(folder, *settings, **arguments):
    """Checks the loss, its added terms, each gradient, the experts' loads and the bias that follows."""
    one_step = {"train.steps": 1, "model.dropout": 0, "monitor.layers_every": 1}
    settings = SHORT, *settings, one_step
    run, config = train(folder, *settings, **arguments), small_config(folder, *settings)
    _, data = checked_inputs(config, None)
    batches = Batches(data, config.train, config.run.seed, 0, 1).for_step(1, 0)
    tokens, targets = (torch.cat(each) for each in zip(*((i.tokens, t) for i, t in batches), strict=True))
    source = None if batches[0][0].source is None else torch.cat([inputs.source for inputs, _ in batches])
    weights = {name: values for name, values in run.first.items() if name in run.parameters}
    pad_id, mixture = data.vocabulary.pad_id, config.model.experts
    reference = Reference(config.model, weights, data.tokenizer.end_id, pad_id)
    logits = reference.logits(tokens, source)
    terms = {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())}
    counts = {}
    for name, (of_router, chosen) in reference.routed.items():
        counts[name] = 0
        for row in range(len(tokens)):
            if name.startswith("encoder"):
                real = (tokens if source is None else source)[row] != pad_id
            else:
                real = torch.arange(targets.shape[1]) <= (targets[row] >= 0).nonzero().max()
            counts[name] += chosen[row, real].sum(0)
            for key, term in _terms(of_router[row, real], chosen[row, real], mixture).items():
                terms[key] = terms.get(key, 0) + term / len(tokens)
    terms["loss"] = sum(terms.values())
    terms["loss"].backward()
    for key, term in terms.items():
        torch.testing.assert_close(run.column(key)[0], term.item(), rtol=1e-5, atol=0, msg=key)
    gradients = {name: each.grad for name, each in reference.weights.items() if each.grad is not None}
    assert_same_gradients(run.gradients, gradients, 1e-4)
    norm = torch.cat([each.flatten() for each in gradients.values()]).norm().item()
    torch.testing.assert_close(run.column("grad_norm")[0], norm, rtol=1e-5, atol=0, msg="grad_norm")
    assert loads(run) == {(1, name): each.tolist() for name, each in counts.items()}, "loads"
    for name, each in counts.items():
        moved = (1 - each / each.double().mean()).clamp(min=-1) * mixture.balance_rate
        want = (moved - moved.mean()) * (mixture.balance == "bias")
        torch.testing.assert_close(run.last[f"{name}.router.balance"], want.float())
    return run


def _terms(logits, chosen, config):
    scores = logits.exp() if config.scores == "softmax" else logits.sigmoid()
    shares = (scores / scores.sum(1, keepdim=True)).mean(0)
    balance = config.count * (chosen.sum(0) / chosen.sum() * shares).sum()
    terms = {"loss/balance": config.balance_weight * balance} if config.balance == "sequence" else {}
    z_loss = config.z_loss * logits.exp().sum(1).log().square().mean()
    return terms | ({"loss/router_z": z_loss} if config.z_loss else {})
