"""What an engine takes from its process and from a stored run, and what it leaves behind."""

import io
import os
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megadeep.config.layout import Layout
from megadeep.rules import Constants
from megadeep.runtime.torch_settings import torch_settings
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config

SHORT = {"model.layers": 2, "train.micro_batch": 3}


def _losses_in_two_process_groups(world, config, store):
    losses = []
    for number in range(2):
        with redirect_stdout(io.StringIO()) as stdout, stdout:
            job = build_phase(world, config)
            losses.append([job.engine.step(job.batches.for_step(step, 0), 1e-2).loss for step in (1, 2)])
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{store}{number}", rank=world.rank, world_size=world.size)
    return losses


@pytest.mark.slow
def test_it_can_be_built_again_in_a_new_process_group(tmp_path):
    config = small_config(tmp_path, SHORT, layout(pipeline=2, data=2))
    for first, second in on_ranks(4, _losses_in_two_process_groups, config, tmp_path / "store"):
        assert first == second


def _losses(world, config, evaluates):
    job, losses = build_phase(world, config), []
    for step in (1, 2, 3):
        losses.append(job.engine.step(job.batches.for_step(step, 0), 1e-2)[:3])
        if evaluates:
            job.engine.evaluate(*job.batches.validation(job.batches.data.valid, pytest.fail))
    return losses


def test_an_evaluation_leaves_training_as_it_was(tmp_path):
    config = small_config(tmp_path, SHORT)
    assert on_ranks(1, _losses, config, True) == on_ranks(1, _losses, config, False)


def _pinned_and_configured(world, plain, configured):
    from megadeep.engine.engine import Engine

    job, results = build_phase(world, configured), []
    spec = replace(job.engine.spec, config=plain.model, constants={"decoder": Constants(1.7, 0.3)})
    settings = plain.parallel, plain.train, plain.optimizer, job.engine.compute
    pinned = Engine(spec, Layout(), *settings, job.engine.scaling)
    pinned.initialise(plain.run.seed)
    for engine in (pinned, job.engine):
        results.append([engine.step(job.batches.for_step(step, 0), 1e-2).loss for step in (1, 2)])
    return results


def test_pinned_constants_and_multipliers_act_as_the_same_settings_would(tmp_path):
    same = {"model.alpha": 1.7, "model.beta": 0.3, "optimizer.branch_rate": 0.1}
    configs = small_config(tmp_path, SHORT), small_config(tmp_path, SHORT, same)
    ((pinned, configured),) = on_ranks(1, _pinned_and_configured, *configs)
    assert pinned == configured


def _settings_before_inside_and_after(world, newer_switch):
    matmul = torch.backends.cuda.matmul

    def read():
        tf32 = matmul.fp32_precision == "tf32" if newer_switch else matmul.allow_tf32
        others = torch.are_deterministic_algorithms_enabled(), "CUBLAS_WORKSPACE_CONFIG" in os.environ
        return tf32, torch.backends.cudnn.allow_tf32, matmul.allow_bf16_reduced_precision_reduction, *others

    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    setattr(matmul, *(("fp32_precision", "tf32") if newer_switch else ("allow_tf32", True)))
    before = read()
    with torch_settings(deterministic=True):
        inside = read()
    return before, inside, read()


def test_pytorchs_settings_are_set_and_put_back():
    theirs, ours = (True, True, True, False, False), (False, False, False, True, True)
    for newer_switch in {False, hasattr(torch.backends.cuda.matmul, "fp32_precision")}:
        assert on_ranks(1, _settings_before_inside_and_after, newer_switch) == [(theirs, ours, theirs)]
