"""`train.loss_class`, against plain autograd and against one process."""

import json
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megadeep
from megadeep.config.model import ModelConfig
from megadeep.model.loss import Loss
from megadeep.model.own.loss_class import LossClass, try_loss
from tests.engine.comparison import assert_same_gradients, assert_same_run
from tests.gpu.support import BRIEF, GPU, Counted, standin_only
from tests.model import own_classes
from tests.model.reference import Reference
from tests.runs import EXAMPLE_SPLITS, assert_same_bits, layout, small_config, train

TokenWeighted = own_classes.TokenWeighted
OPTIONS = {"ids": [10, 32, 101], "weight": 3.0}
WEIGHTED = BRIEF | {
    "model.layers": 4,
    "train.steps": 4,
    "train.loss_class": f"{__name__}:TokenWeighted",
    "model.options": OPTIONS,
}


NO_CLASS = {"train.loss_class": None, "model.options": {}}


def own(kind):
    return {"train.loss_class": f"{__name__}:{kind.__name__}"}


class Awkward(TokenWeighted):
    """Its gradients are negative, zero and positive. Where a token has no label, it gives NaN."""

    def forward(self, cross_entropy, log_z, labels):
        signed = (labels % 3 - 1) * super().forward(cross_entropy, log_z, labels)
        return (signed + (labels % 2) * log_z.sin() + cross_entropy.sqrt()) * (labels / labels)


class OnlyLogZ(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return log_z * (labels % 2 - 0.25)


class Plain(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Their prompts and their padding have no labels."""
    path = tmp_path_factory.mktemp("examples") / "sums.jsonl"
    records = ({"prompt": f"{n}+{n % 7}", "completion": f" e{n + n % 7}"} for n in range(10_000, 10_300))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {"data.train": path, "data.valid": 0.1}


class KeepsBatch(megadeep.Callback):
    def on_start(self, trainer):
        batch = trainer.samples(range(12))
        torch.save([torch.from_numpy(each) for each in batch[:2]], f"{trainer.config.run.dir}.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "kernels"), [(Awkward, "native"), (Awkward, "torch"), (OnlyLogZ, "native")])
def test_one_process_matches_plain_autograd(tmp_path, examples, kind, kernels):
    penalties = {"train.label_smoothing": 0.1, "train.z_loss": 0.01, "model.dropout": 0, "train.steps": 1}
    settings = WEIGHTED | examples | penalties | own(kind) | {"run.kernels": kernels}
    run = train(tmp_path / "run", settings, callbacks=[KeepsBatch()])
    inputs, labels = torch.load(tmp_path / "run.pt")
    assert (inputs < 0).sum() == 12 and (labels < 0).any()  # One example fills a row.

    config = small_config(tmp_path, settings).model.model_copy(update={"vocab_size": 259})
    reference = Reference(config, {name: each for name, each in run.first.items() if name in run.gradients})
    logits, labels = reference.logits(inputs.maximum(~inputs))[labels >= 0], labels[labels >= 0]
    cross_entropy = F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
    log_z = logits.logsumexp(dim=1)
    loss = (kind(config)(cross_entropy, log_z, labels) + 0.01 * log_z.square()).mean()
    loss.backward()
    assert run.column("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(
        run.gradients, {name: w.grad.float() for name, w in reference.weights.items()}, 1e-4
    )


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tmp_path_factory.mktemp("single"), WEIGHTED)


@pytest.mark.slow
@pytest.mark.parametrize("split", EXAMPLE_SPLITS.values(), ids=EXAMPLE_SPLITS)
def test_the_example_gives_one_processs_losses_across_a_resume(tmp_path, single, split):
    begun = train(tmp_path, WEIGHTED, split, {"train.stop_after": 2})
    assert begun.column("step") == [1, 2]
    train(tmp_path, WEIGHTED, split, {"train.stop_after": None})
    assert_same_run(begun, single)


@pytest.mark.slow
def test_validation_is_the_plain_cross_entropy_and_the_identity_changes_no_bit(tmp_path):
    frozen = WEIGHTED | {"train.steps": 1, "optimizer.lr": 1e-30, "optimizer.min_lr": 0}
    frozen |= {"train.label_smoothing": 0.1}
    weighted = train(tmp_path / "weighted", frozen)
    plain = train(tmp_path / "plain", frozen, NO_CLASS)
    identity = train(tmp_path / "identity", frozen, own(Plain))
    assert weighted.column("valid_loss") == plain.column("valid_loss")
    assert weighted.column("loss") > identity.column("loss") == plain.column("loss")
    assert_same_bits(identity.gradients, plain.gradients)


class CountedExactly(Counted):
    def on_step(self, trainer, metrics):
        self.counting.close()
        metrics |= {kind: dict(self.counts[kind]) for kind in self.kinds}


@pytest.mark.slow
@standin_only
def test_on_gpus_it_matches_one_process_and_adds_no_wait_and_no_collective(tmp_path, examples):
    settings = WEIGHTED | examples | own(Awkward) | {"train.steps": 3, "model.layers": 2}
    split = GPU | layout(tensor=2) | {"train.cuda_graphs": True, "train.micro_batch": 6}
    counted = {"callbacks": [CountedExactly("sync", "nccl", "connect")]}
    run = train(tmp_path / "gpu", settings, split, **counted)
    assert_same_run(run, train(tmp_path / "cpu", settings))
    plain = train(tmp_path / "plain", settings, split, NO_CLASS, **counted)
    assert all(plain.column("sync")) and all(plain.column("nccl"))
    for kind in ("sync", "nccl", "connect"):
        assert run.column(kind) == plain.column(kind)


class Normalised(Loss):
    """Only one id of a large vocabulary has another weight."""

    def forward(self, cross_entropy, log_z, labels):
        weights = 1 + 0.5 * (labels == 4321)
        return cross_entropy * weights / weights.mean()


class MixesGradients(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy + (log_z.max() - log_z.max().detach())


class ByPosition(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy * (torch.arange(len(labels)) > 0)


class Learned(Plain):
    def __init__(self, config):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


class Drops(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return F.dropout(cross_entropy)


class DrawsInPython(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy * (self.__dict__.setdefault("pick", random.Random(0)).random())


class Averages(Loss):
    def __init__(self, config):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, cross_entropy, log_z, labels):
        self.seen += 1
        return cross_entropy


class Mean(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy.mean()


class InPlace(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy + log_z.mul_(0.1)


class Detached(Loss):
    def forward(self, cross_entropy, log_z, labels):
        return cross_entropy.detach()


class Adds(Loss):
    def forward(self, cross_entropy, log_z, labels):
        megadeep.add_loss("z", log_z)
        return cross_entropy


class NoForward(Loss):
    pass


class NoLoss(nn.Module):
    pass


def try_class(kind):
    model = ModelConfig.model_validate({"layers": 2, "hidden": 32, "heads": 4, "options": OPTIONS})
    try_loss(LossClass.of(f"{__name__}:{kind.__name__}", model, 5000), torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (Normalised, "mixes tokens"),
        (MixesGradients, "mixes tokens"),
        (ByPosition, "mixes tokens"),
        (Learned, "has the parameter scale"),
        (Drops, "draws random numbers"),
        (DrawsInPython, "gives another result each time"),
        (Averages, "changes seen"),
        (Mean, "must return one floating-point value for each token, but gave torch.float32 []"),
        (InPlace, "changes its arguments in place"),
        (Detached, "returns values with no gradient"),
        (Adds, "calls add_loss"),
        (NoForward, "must define forward"),
        (NoLoss, "is not a subclass of megadeep.Loss"),
    ],
)
def test_a_class_that_would_depend_on_the_layout_is_refused(kind, problem):
    with pytest.raises(megadeep.UserError, match=re.escape(f"{kind.__name__} {problem}")):
        try_class(kind)


def test_a_later_phases_class_is_refused_on_all_ranks_before_any_file_is_written(tmp_path):
    phases = {"phases": [{"after_step": 2, "set": own(Mean)}]}
    with pytest.raises(megadeep.UserError, match="Mean must return"):
        train(tmp_path / "run", WEIGHTED, phases, layout(pipeline=2))
    assert not (tmp_path / "run").exists()
