"""`eval --layers`, against the float64 reference with the branches of one layer at a time left out."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.data.build import open_data
from megadeep.inference import layer_use
from megadeep.inference.request import Request
from megadeep.report.logs import read_run
from megadeep.train.batches import as_tensors
from tests.commands import call
from tests.inference.test_eval import evaluate_as_rank, evaluated
from tests.model.reference import Reference
from tests.ranks import launches, start
from tests.runs import train
from tests.trained import trained

SEQUENCES = 3
BRIEFLY = {"model.layers": 3, "train.steps": 4, "optimizer.lr": 3e-2, "train.micro_batch": 12}


class Skipping(Reference):
    skipped = None

    def layer(self, stack, number, x, branches, alpha):
        out = super().layer(stack, number, x, branches, alpha)
        if (stack, number) != self.skipped:
            return out
        x = super().layer(stack, number, x, dict.fromkeys(branches, lambda name, x: 0 * x), alpha)
        self.angles = F.cosine_similarity(x.flatten(2), out.flatten(2), dim=-1).acos().rad2deg()
        return x


@torch.no_grad()
def expected_layers(folder):
    model = megadeep.load(folder)
    config = megadeep.load_config(folder / "config.yaml", [f"data.valid_samples={SEQUENCES}"])
    size, end, pad = vars(model.spec.vocabulary).values()
    samples = open_data(config.data, config.run.seed, size, config.model.arch).valid
    inputs, targets = as_tensors(samples.batch(range(SEQUENCES)), None)
    reference = Skipping(config.model, model.named_weights(), end, pad)
    encoded = inputs.tokens if inputs.source is None else inputs.source
    for depth in config.model.stacks:
        for number in range(depth.layers):
            reference.skipped = depth.stack, number
            loss = F.cross_entropy(reference.logits(inputs.tokens, inputs.source).mT, targets)
            angle = reference.angles[encoded != pad if depth.stack == "encoder" else targets >= 0].mean()
            yield {"stack": depth.stack, "layer": number, "loss_skipped": loss, "angle_degrees": angle}


def assert_as_expected(layers, folder, tolerance=1e-5):
    for found, want in zip(layers, expected_layers(folder), strict=True):
        want |= {key: pytest.approx(float(want[key]), rel=tolerance) for key in list(want)[2:]}
        assert found == want


def measure_as_rank(*arguments):
    layer_use._LEAST_TOKENS = 1  # So that a sequence takes several micro-batches, as in a deep model.
    evaluate_as_rank(*arguments)


@pytest.mark.parametrize(
    ("arch", "ranks", "words"),
    [
        ("decoder", 4, ["parallel.tensor=2", "parallel.pipeline=1", "train.micro_batch=2"]),
        ("encoder", 4, ["parallel.data=2", "train.micro_batch=1"]),
        ("encoder-decoder", 1, ["train.micro_batch=2"]),
        ("encoder-decoder", 3, ["train.micro_batch=4"]),
    ],
)
@pytest.mark.slow
def test_each_layer_matches_the_reference_on_any_layout(tmp_path, tmp_path_factory, arch, ranks, words):
    folder, out = trained(tmp_path_factory, arch), tmp_path / "result"
    request = Request(str(folder), None, [*words, f"data.valid_samples={SEQUENCES}"], layers=True)
    for process in [start(measure_as_rank, request, launch, out) for launch in launches(ranks)]:
        process.join(100)
        assert process.exitcode == 0
    assert_as_expected(json.loads(out.read_text())["layers"], folder)


@pytest.mark.slow
def test_the_run_keeps_the_result_and_the_report_draws_it(capsys, tmp_path, tmp_path_factory):
    folder = shutil.copytree(trained(tmp_path_factory, "decoder"), tmp_path / "run")
    result = evaluated(capsys, folder, "--layers", f"data.valid_samples={SEQUENCES}")
    assert_as_expected(result["layers"], folder)
    losses, _ = read_run(folder).layer_use.stacks["decoder"]
    assert losses.tolist() == [each["loss_skipped"] for each in result["layers"]]
    assert call(capsys, "report", folder, "--out", tmp_path / "report.html")[0] == 0
    assert "Use of the layers at step 3" in (tmp_path / "report.html").read_text()
    status, out, _ = call(capsys, "eval", folder, "--layers")
    assert status == 0 and out.splitlines()[-1].split()[:2] == ["decoder", "2"]
    (folder / "layer-use.json").write_text("[]")
    status, _, err = call(capsys, "report", folder, "--out", tmp_path / "report.html")
    assert status == 2 and "layer-use.json is not from" in err


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["deepnorm-skip", "pre-ln", "keel"])
def test_each_rule_keeps_its_norms_in_a_skipped_layer(capsys, tmp_path, rule):
    folder = train(tmp_path, BRIEFLY, {"model.residual": rule}).folder
    assert_as_expected(
        evaluated(capsys, folder, "--layers", f"data.valid_samples={SEQUENCES}")["layers"], folder
    )


@pytest.mark.slow
def test_layers_that_grow_has_just_inserted_show_no_use(capsys, tmp_path):
    shallow, deep = train(tmp_path / "shallow", BRIEFLY, {"model.norm_eps": 1e-9}).folder, tmp_path / "deep"
    assert call(capsys, "grow", shallow, deep, "--layers", 6)[0] == 0
    before, after = (evaluated(capsys, folder, "--layers") for folder in (shallow, deep))
    old, new = after["layers"][::2], after["layers"][1::2]
    losses = [[each["loss_skipped"] for each in layers] for layers in (before["layers"], old, new)]
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-5), pytest.approx([after["loss"]] * 3, rel=1e-6)]
    assert max(each["angle_degrees"] for each in new) < 1e-3 < min(each["angle_degrees"] for each in old)


@pytest.mark.parametrize(
    ("layers", "words", "sequences"),
    [(3, [], 17), (1000, [], 2), (100_000, [], 1), (1000, ["data.valid_samples=null"], None)],
)
@pytest.mark.slow
def test_a_deep_model_reads_fewer_sequences_unless_told(tmp_path_factory, layers, words, sequences):
    manifest = Checkpoint(candidates(trained(tmp_path_factory, "decoder"))[0]).manifest
    manifest.config["model"]["layers"] = layers
    assert Request("", None, words, layers=True).config(manifest).data.valid_samples == sequences
