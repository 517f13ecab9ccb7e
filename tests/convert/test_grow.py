"""`megadeep grow`, judged by the float64 reference and by training on from its result."""

import shutil

import pytest
import torch

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.convert import check, run_folder
from megadeep.convert.origins import Origins
from megadeep.model.spec import ModelSpec
from megadeep.model.transformer import Transformer
from megadeep.optim.scaling import Scaling
from megadeep.rules import RULES
from tests.commands import call
from tests.engine.comparison import assert_same_run
from tests.model.models import ARCHS, END, PAD, random_inputs, spec_of
from tests.model.reference import Reference, constants
from tests.runs import FEW_PASSES, column, events, in_a_process, layout, small_config, train
from tests.test_stored_formats import LOSSES, VERSION_1

SOURCE = FEW_PASSES | {"model.layers": 2, "model.dropout": 0.0, "train.steps": 12, "train.stop_after": 6}
DEEPER = SOURCE | {"model.layers": 5, "train.stop_after": None}


def grown_weights(old, new_spec, method):
    """What `Origins` says, carried out in memory."""
    new = Transformer(new_spec)
    new.initialise(seed=1)
    origins, was = Origins(old.spec, new_spec, method), old.named_weights()
    tensors = {tensor.name: tensor for tensor in new_spec.tensors()}
    return {
        name: (origin := origins.of(tensors[name])).factor
        * (initial if origin.fresh else was[origin.source.name]).double()
        for name, initial in new.named_weights().items()
    }


def perturbed(**settings):
    """Its embeddings stay as small as a wide model's, at which eps counts in the first norm."""
    model, generator = Transformer(spec_of(**settings)), torch.Generator().manual_seed(0)
    model.initialise(seed=0)
    for name, weight in model.named_weights().items():
        if name.endswith(("tokens.weight", "positions.weight")):
            weight *= 0.02
        else:
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def assert_insertion_keeps_the_logits(depths, **settings):
    old = perturbed(**settings)
    new, inputs = spec_of(**settings | depths), random_inputs(old.spec.config.arch)[::-1]
    want = Reference(old.spec.config, old.named_weights(), END, PAD).logits(*inputs)
    found = Reference(new.config, grown_weights(old, new, "insert"), END, PAD).logits(*inputs)
    assert (found - want).abs().max() < 2e-5 * want.abs().max()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("rule", ["deepnorm", "post-ln", "pre-ln", "keel"])
def test_insertion_keeps_the_function(arch, rule):
    depths = {"layers": 8} | ({"encoder_layers": 7} if arch == "encoder-decoder" else {})
    assert_insertion_keeps_the_logits(depths, arch=arch, residual=rule)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_embeddings": False, "layers": 1},
        {"norm": "rmsnorm", "bias": False, "activation": "swiglu", "positions": "rope", "embed_norm": True},
        {"qk_norm": True, "kv_heads": 2, "beta_placement": "output"},
        {"alpha": 1.5, "beta": 0.5},
        {"arch": "encoder", "embed_norm": False},
        {"arch": "encoder-decoder", "layers": 4, "encoder_layers": 1},
    ],
    ids=str,
)
def test_insertion_keeps_the_function_under_each_option(settings):
    paired = settings.get("arch") == "encoder-decoder"
    assert_insertion_keeps_the_logits({"encoder_layers": 3} if paired else {"layers": 4}, **settings)


@pytest.mark.parametrize("rule", RULES)
def test_stacking_repeats_the_model_and_then_its_top_layers(rule):
    old = perturbed(residual=rule)
    was = old.named_weights()
    for name, weight in grown_weights(old, spec_of(residual=rule, layers=8), "stack").items():
        parts = name.split(".")
        if parts[1] == "layers":
            parts[2] = "01201212"[int(parts[2])]
        if name.startswith("decoder.layers.3.attn_norm") and rule == "keel":  # Its first layer has none.
            assert (weight == name.endswith("weight")).all()
        else:
            assert torch.equal(weight, was[".".join(parts)].double()), name


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(tmp_path_factory.mktemp("source"), SOURCE, layout(tensor=2))


def grow(capsys, source, out, *words):
    status, output, errors = call(capsys, "grow", source, out, *words)
    assert (status, errors) == (0, "")
    return output


def newest(folder):
    return Checkpoint(candidates(folder)[0])


@pytest.mark.slow
def test_four_times_the_depth_moves_no_logit_by_1e_4(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run_folder, "ELEMENTS_PER_FILE", 100_000)
    monkeypatch.setattr(check, "_PARAMETERS_AT_ONCE", 100_000)
    done = {"model.layers": 16, "train.stop_after": None, "optimizer.lr": 1e-2}
    run = train(tmp_path / "16", SOURCE, done)
    output = grow(capsys, run.folder, tmp_path / "64", "--layers", 64)
    old, new = megadeep.load(run.folder), megadeep.load(tmp_path / "64")
    tokens = torch.randint(256, (8, 16), generator=torch.Generator().manual_seed(0))
    assert (new(tokens) - old(tokens)).abs().max() < 1e-4
    assert 0 < events(tmp_path / "64", "grow")[0]["logit_change"] < 1e-4
    assert "16 -> 64 layers" in output and "train.steps=N" in output
    manifest, config = newest(tmp_path / "64").manifest, megadeep.load_config(tmp_path / "64" / "config.yaml")
    named = {"train.init_from": newest(tmp_path / "64").folder}
    assert config == small_config(tmp_path / "64", SOURCE, done, {"model.layers": 64}, named)
    assert manifest.constants["decoder"] == pytest.approx(constants(config.model, "decoder"))
    assert (
        manifest.scaling.groups
        == Scaling.new(ModelSpec(config.model, manifest.vocabulary, 16), config.optimizer).groups
    )
    assert max(file.size for file in manifest.files.values()) < 1_300_000


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_optimizer_state_is_what_the_grown_models_gradients_would_have_left(tmp_path, capsys, optimizer):
    """At a rate of zero the weights stand still, so both models can gather moments from the same batch."""
    still = {"optimizer.name": optimizer, "optimizer.lr": 0, "optimizer.min_lr": 0, "optimizer.clip_norm": 0}
    still |= {"train.stop_after": 1}
    grow(capsys, train(tmp_path / "old", SOURCE, still).folder, tmp_path / "grown", "--layers", 5)
    grown, start = newest(tmp_path / "grown"), {"train.init_from": tmp_path / "grown"}
    gathered = train(tmp_path / "again", DEEPER, still, start).last
    origins = Origins(newest(tmp_path / "old").manifest.spec, grown.manifest.spec, "insert")
    tensors = {tensor.name: tensor for tensor in grown.manifest.spec.tensors()}
    moments = [key.rpartition(".") for key in gathered if key not in grown.manifest.tensors]
    for name, _, kind in (moment for moment in moments if not moment[0].endswith("k.bias")):
        found, want = grown.whole_tensor(name, kind), gathered[f"{name}.{kind}"]
        if not origins.of(tensors[name]).fresh:
            assert (found - want).norm() < 1e-3 * want.norm(), (name, kind)
        else:
            assert found.all() if kind == "exp_avg_sq" else not found.any(), (name, kind)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["insert", "stack"])
def test_training_goes_on_at_the_same_samples_on_any_layout(tmp_path, capsys, source, method):
    output = grow(capsys, source.folder, tmp_path / "one", "--layers", 5, "--method", method)
    assert "from step 6 of 12" in output
    shutil.copytree(tmp_path / "one", tmp_path / "split")
    assert megadeep.load_config(tmp_path / "split" / "config.yaml") == small_config(
        tmp_path / "split", DEEPER, layout(tensor=2), {"train.init_from": newest(tmp_path / "split").folder}
    )
    single, split = train(tmp_path / "one", DEEPER), train(tmp_path / "split", DEEPER, layout(2, 2))
    assert_same_run(split, single)
    if method == "insert":
        shutil.copytree(source.folder, tmp_path / "shallow")
        train(tmp_path / "shallow", SOURCE, {"train.stop_after": 7})
        assert single.column("step")[0] == 7
        assert single.column("loss")[0] == pytest.approx(column(tmp_path / "shallow", "loss")[-1], rel=1e-5)
        new_layers = [name for name in single.parameters if ".layers.1." in name or ".layers.4." in name]
        for name in (name for name in new_layers if name.endswith("weight")):
            assert single.last[f"{name}.exp_avg"].any(), name
            assert (single.last[name] != single.first[name]).float().mean() > 0.9, name


@pytest.mark.slow
def test_a_format_1_run_grows_and_gets_the_derived_multipliers(tmp_path, capsys):
    grow(capsys, VERSION_1 / "run", tmp_path, "--layers", 20)
    here = [f"data.train={VERSION_1 / 'squares'}", "parallel.tensor=1"]
    in_a_process(resume, tmp_path / "config.yaml", here)
    assert column(tmp_path, "step") == [4, 5, 6]
    assert column(tmp_path, "loss")[0] == pytest.approx(LOSSES[3], rel=1e-5)
    manifest = newest(tmp_path).manifest
    assert manifest.lr_multipliers["decoder.stream_norms"] == 1 / 40


def resume(config_file, overrides):
    megadeep.Trainer(megadeep.load_config(config_file, [*overrides, "run.device=cpu"])).fit()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--layers", 1], "--layers 1 is below the checkpoint's 2"),
        (["--layers", 2], "adds nothing"),
        (["--layers", 4, "--encoder-layers", 4], "--encoder-layers is for an encoder-decoder"),
        (["--layers", 2_000_000], "model.layers=2000000"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(tmp_path, capsys, source, words, message):
    status, _, errors = call(capsys, "grow", source.folder, tmp_path / "out", *words)
    assert status == 2 and message in errors and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_never_overwrites(capsys, source):
    status, _, errors = call(capsys, "grow", source.folder, source.folder, "--layers", 4)
    assert status == 2 and "exists already" in errors


@pytest.mark.parametrize(
    "settings", [{"residual": "deepnorm-skip"}, {"ffn_class": "tests.model.own_classes:Plain"}], ids=str
)
def test_insertion_names_the_setting_that_it_cannot_keep(settings):
    with pytest.raises(megadeep.errors.UserError, match=f"model.{next(iter(settings))}=.*--method stack"):
        Origins(spec_of(**settings), spec_of(layers=6, **settings), "insert")
