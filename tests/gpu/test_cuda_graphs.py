"""`train.cuda_graphs` gives the eager run's bits, or says why it falls back."""

import functools
import json
from collections import Counter

import pytest
import torch

import megadeep
from benchmarks.runs import PUBLISHED
from megadeep.graphs import stage_graphs
from tests import standin
from tests.engine.test_families import CASES
from tests.gpu.support import BF16, BRIEF, GPU, command_on_gpus, standin_only
from tests.gpu.test_own_code import Gated
from tests.runs import assert_same_bits, events, layout, lines, overrides, train

GRAPHS = {"train.cuda_graphs": True}
# Steps 1 and 3 are replayed. Step 2 is monitored and then validated.
EXACT = BRIEF | GPU | {"train.deterministic": True, "train.eval_every": 2, "data.valid_samples": 3}
DEEPER = {"model.layers": 5, "train.global_batch": 24, "train.micro_batch": 2}
FEW = {"train.global_batch": 10, "train.micro_batch": 2}
THREE = {"train.global_batch": 6, "train.micro_batch": 2}
SEQUENCE = {"parallel.sequence": True}
SPLITS = {
    "1f1b and data ranks": layout(pipeline=2, data=2) | DEEPER | BF16,
    "zero-bubble": layout(pipeline=2, data=2) | DEEPER | {"parallel.schedule": "zero-bubble"},
    "interleaved, tensor ranks": layout(2, 2)
    | THREE
    | {"model.layers": 4, "parallel.schedule": "interleaved"},
    "dualpipev, recomputed": layout(pipeline=2)
    | FEW
    | {"model.layers": 4, "parallel.schedule": "dualpipev", "parallel.recompute": "full"},
    "documents, sequence parallel": CASES["decoder modern"] | layout(tensor=2) | THREE | SEQUENCE | BF16,
    "encoder, plain PyTorch": CASES["encoder keel"] | {"run.kernels": "torch"},
    "pairs, zero-bubble": CASES["pairs skip"]
    | layout(2, 2)
    | SEQUENCE
    | THREE
    | {"parallel.schedule": "zero-bubble"},
    "own layers": {"model.ffn_class": "tests.gpu.test_own_code:Gated", "model.residual": "pre-ln"} | BF16,
    "compiled": {"train.compile": True} | BF16,
}


def assert_same_results(found, expected):
    assert_same_bits(found.gradients, expected.gradients)
    assert_same_bits(found.last, expected.last)
    for key in ("loss", "grad_norm"):
        assert found.column(key) == expected.column(key)
    for name, keys in (("metrics", ["valid_loss"]), ("layers", ["grad_norm", "activation_variance"])):
        logs = [lines(run.folder / f"{name}.jsonl") for run in (found, expected)]
        assert [[line.get(key) for key in keys] for line in logs[0]] == [
            [line.get(key) for key in keys] for line in logs[1]
        ]


def verdicts(run):
    return [(event["used"], event["reason"]) for event in events(run.folder, "cuda_graphs")]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    return train(tmp_path_factory.mktemp("eager"), EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITS)
def test_a_run_has_the_eager_runs_bits(tmp_path, documents, name):
    settings = EXACT | SPLITS[name] | {"train.steps": 3}
    if not settings.get("model.attend_across_documents", True):
        settings |= {"data.train": documents}
    replayed = train(tmp_path / "graphs", settings, GRAPHS)
    assert [used for used, _ in verdicts(replayed)] == [True], verdicts(replayed)
    assert_same_results(replayed, train(tmp_path / "eager", settings))


class Counting(megadeep.Callback):
    """Writes down what each step asks of the GPU, and in which order buckets start among the replays."""

    def on_start(self, trainer):
        engine, self.order = trainer.engine, []
        for owner, name in ((torch.cuda.CUDAGraph, "replay"), (type(engine.replicas), "start_reduction")):
            setattr(owner, name, self._noting(name, getattr(owner, name)))
        step = engine.step

        def counted_step(*args):
            self.order.clear()
            with standin.counted() as counts:
                result = step(*args)
            with open(trainer.job.folder.path / f"counts-{trainer.rank}", "a") as file:
                print(json.dumps(counts | {"order": self.order}), file=file)
            return result

        engine.step = counted_step

    def _noting(self, name, function):
        return lambda *args: (self.order.append(name), function(*args))[1]


@standin_only
def test_the_host_launches_no_layer_and_still_overlaps_the_reduction(tmp_path):
    settings = (
        EXACT | GRAPHS | layout(data=2) | {"model.layers": 6, "train.callbacks": [f"{__name__}:Counting"]}
    )
    run = train(tmp_path, settings)
    assert "CUDA graphs: a replay matches the eager pass" in run.output
    _, monitored, replayed = lines(tmp_path / "counts-0")
    norms = {name: count for name, count in monitored["launch"].items() if name.endswith("::forward")}
    assert list(norms.values()) == [2 * 6 * 2] and "replayed" not in monitored
    assert norms.items() <= replayed["replayed"].items() and not norms.keys() & replayed["launch"].keys()
    assert not {"attention", "gloo"} & replayed.keys()
    assert Counter(replayed["sync"]) < Counter(monitored["sync"])
    order = replayed["order"]
    assert order[order.index("start_reduction") :].count("replay") > 1


def _leave_no_room(trainer):
    stage_graphs._SPARE_FACTOR = 1e12


@standin_only
@pytest.mark.slow
def test_they_make_way_for_a_monitored_step_and_come_back(tmp_path, eager):
    counting = {"train.callbacks": [f"{__name__}:Counting"]}
    run = train(tmp_path, EXACT, GRAPHS, counting, before=_leave_no_room)
    assert "they make way for each monitored step" in run.output
    assert [step["order"].count("replay") > 0 for step in lines(tmp_path / "counts-0")] == [True, False, True]
    assert_same_results(run, eager)


def _crowd_the_last_step(trainer):
    """On one data rank, every second token ends a document."""
    step, end = trainer.engine.step, trainer.engine.spec.vocabulary.end_id

    def crowded_step(batches, *args):
        for inputs, _ in batches if (trainer.step, trainer.rank) == (2, 1) else ():
            inputs.tokens[:, ::2] = end
        return step(batches, *args)

    trainer.engine.step = crowded_step


@pytest.mark.slow
def test_more_documents_than_were_captured_get_new_graphs(tmp_path):
    settings = EXACT | BF16 | layout(data=2) | {"model.attend_across_documents": False}
    replayed = train(tmp_path / "graphs", settings, GRAPHS, before=_crowd_the_last_step)
    assert [used for used, _ in verdicts(replayed)] == [True]
    assert_same_results(replayed, train(tmp_path / "eager", settings, before=_crowd_the_last_step))


class RollsBack(megadeep.Callback):
    done = False

    def before_step(self, trainer):
        if trainer.step == 2 and not self.done:
            self.done = True
            trainer.roll_back(to_step=None)


@pytest.mark.slow
def test_a_rollback_and_a_resume_keep_the_bits(tmp_path, eager):
    train(tmp_path / "resumed", EXACT, GRAPHS, {"train.stop_after": 1})
    resumed = train(tmp_path / "resumed", EXACT, GRAPHS)
    rolled_back = train(tmp_path / "rolled", EXACT, GRAPHS, {"train.callbacks": [f"{__name__}:RollsBack"]})
    assert [used for used, _ in verdicts(resumed) + verdicts(rolled_back)] == [True] * 3
    for run in (resumed, rolled_back):
        assert_same_bits(run.last, eager.last)


class Faulty(Gated):
    """Eagerly it computes what `Gated` does. The fault is in the last of two stages only."""

    fault, passes = None, 0

    def forward(self, x):
        return super().forward(x if self.fault is None else self.fault(self, x))


def _read_a_value(layer, x):
    return x * x.isfinite().all().item()


def _wait_for_the_device(layer, x):
    torch.cuda.synchronize()
    return x


def _bake_a_scalar(layer, x):
    """Python's factor changes with each call. Eagerly, the divisor on the GPU cancels it."""
    layer.passes += 1
    if not torch.cuda.is_current_stream_capturing():
        layer.divisor = getattr(layer, "divisor", x.new_empty(())).fill_(2 ** (layer.passes % 2 * 3))
    return x * 2 ** (layer.passes % 2 * 3) / layer.divisor


def _use_a_stale_address(layer, x):
    """The capture reads what the pass before it has made, and frees it."""
    if not torch.cuda.is_current_stream_capturing():
        layer.table = x.new_ones(())
        return x
    return x * vars(layer).pop("table")


def _plant(fault, trainer):
    if trainer.rank == 1:
        next(each for each in trainer.model.modules() if isinstance(each, Faulty)).fault = fault


FAULTY = EXACT | layout(pipeline=2) | {"model.ffn_class": f"{__name__}:Faulty", "train.micro_batch": 12}
FAULTS = {
    _read_a_value: "the capture failed: called a synchronizing CUDA operation",
    _wait_for_the_device: "the capture failed: CUDA error: operation not permitted when stream is capturing",
    _bake_a_scalar: "is off by",
}


@pytest.fixture(scope="module")
def faultless(tmp_path_factory):
    return train(tmp_path_factory.mktemp("faultless"), FAULTY)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_makes_all_fall_back_and_leaves_no_trace(tmp_path, faultless, fault):
    run = train(tmp_path, FAULTY, GRAPHS, before=functools.partial(_plant, fault))
    ((used, reason),) = verdicts(run)
    assert not used and reason.startswith("on rank 1") and FAULTS[fault] in reason
    assert f"WARNING: train.cuda_graphs does nothing, and all ranks run eagerly: {reason}" in run.output
    assert_same_results(run, faultless)


@standin_only
@pytest.mark.slow
def test_a_stale_address_fails(tmp_path):
    with pytest.raises(RuntimeError, match="stale address: aten::mul"):
        train(tmp_path, FAULTY, GRAPHS, before=functools.partial(_plant, _use_a_stale_address))


def _keep_the_captured_dropout_keys(trainer):
    stage_graphs.Operands.tensors = property(lambda self: [*self.streams, self.inputs.tokens])


def _lose_a_weights_gradient(trainer):
    module = next(each for name, each in trainer.model.named_modules() if name.endswith("1.ffn.sublayer.up"))
    gradient, capture = module.weight.main_grad, stage_graphs.Slot.capture

    def capture_elsewhere(slot):
        module.weight.main_grad = slot.elsewhere = torch.zeros_like(gradient)
        capture(slot)
        module.weight.main_grad = gradient

    stage_graphs.Slot.capture = capture_elsewhere


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "named"),
    [(_keep_the_captured_dropout_keys, "the output"), (_lose_a_weights_gradient, "1.ffn.sublayer.up.weight")],
)
def test_the_comparison_notices_a_fault_of_our_own(tmp_path, fault, named):
    ((used, reason),) = verdicts(train(tmp_path, EXACT, GRAPHS, BF16, {"train.steps": 1}, before=fault))
    assert not used and f"{named} is off by" in reason


@pytest.mark.slow
def test_the_command_ends_cleanly_with_collectives_in_its_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_NONDETERMINISTIC", "1")  # Last bits may then differ in the comparison.
    words = overrides(tmp_path / "run", BRIEF, GPU, GRAPHS, BF16, layout(tensor=2), {"train.steps": 1})
    statuses, out, err = command_on_gpus(tmp_path, 2, "train", PUBLISHED, *words)
    assert statuses == [0, 0] and "WARNING" not in err, err
    assert "CUDA graphs: a replay matches" in out


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "on a CPU"), (GPU | {"monitor.layers_every": 1}, "layers_every=1")]
)
def test_it_says_when_it_can_do_nothing(tmp_path, settings, reason):
    run = train(tmp_path, BRIEF, GRAPHS, settings, {"train.steps": 0})
    assert "WARNING: train.cuda_graphs does nothing" in run.output and reason in verdicts(run)[0][1]
