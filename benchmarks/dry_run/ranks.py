"""Processes that each play one rank, and return its trace."""

import faulthandler
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megadeep.config.layout import BATCH, Layout
from megadeep.config.whole import Config
from megadeep.data import Batch
from megadeep.engine.engine import Engine
from megadeep.model.spec import ModelSpec
from megadeep.ops import KernelStatus
from megadeep.parallel.shard import slots_of
from megadeep.plan.events import RankTrace
from megadeep.runtime.compute import Compute
from megadeep.runtime.step_agreement import StepAgreement
from megadeep.train.batches import Batches
from megadeep.world import World
from tests.standin import hollow
from tests.standin.hollow.experts import load_evenly
from tests.standin.hollow.group import BACKEND


class Job(NamedTuple):
    config: Config
    spec: ModelSpec
    layout: Layout


class Traced(NamedTuple):
    """One rank's events, and the bytes of its tensors."""

    trace: RankTrace
    parameters: int
    state: int  # before the first step
    peak: int  # in the last


def trace_job(job: Job, warm_up: bool = True) -> list[Traced]:
    """Of the first rank of each pipeline stage. This process must have the stand-in."""
    traced = []
    for rank in job.layout.members(0, "pipeline"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), faulthandler.enable) as process:
            traced.append(process.submit(_play, job, rank, warm_up).result())
    return traced


def _play(job: Job, rank: int, warm_up: bool) -> Traced:
    config, spec, layout = job
    os.environ["LOCAL_RANK"] = "0"
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    trace, ledger = hollow.install()
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=layout.ranks)
    dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
    kernels = KernelStatus("torch" if config.run.kernels == "torch" else "native", "a dry run", "not run")
    compute = Compute(torch.device("cuda", 0), dtype, kernels)
    engine = Engine(spec, layout, config.parallel, config.train, config.optimizer, compute)
    load_evenly(engine.stage.runtime.backend.routing)
    if expert_group := engine.stage.runtime.expert_group.process_group:
        expert_group.label = "expert"  # as in `plan`; a group of data ranks may have the same members
    engine.adopt_optimizer_shards(updates=0)
    if config.train.cuda_graphs and layout.expert == 1 and not compute.why_experts_loop(config):
        # Without values, there is nothing to compare a replay with.
        engine.use_graphs(World(), lambda *outcome: None).trusted = True
    data = SimpleNamespace(train=SimpleNamespace(batch=lambda samples: _batch(spec, len(samples))))
    batches = Batches(data, config.train, config.run.seed, 0, layout.size(*BATCH))
    agree = StepAgreement(World(rank, layout.ranks), compute.device)

    steps, captures, state = [], None, ledger.held
    while len(steps) < 1 + warm_up or trace.captures != captures:
        captures = trace.captures
        ledger.reset_peak()
        result = engine.step(batches.for_step(len(steps) + 1, 0) if engine.reads_data else [], 1e-4)
        assert result.fault is None, f"the step was skipped: {result.fault}"
        agree([0], [0.0])  # as the trainer does after each step
        steps.append(trace.take())
    shards = [shard for slot in slots_of(engine.stage) for shard in slot.shards]
    parameters = sum(len(shard.span) for shard in shards)
    return Traced(RankTrace(rank, steps), parameters, state, ledger.peak)


def _batch(spec: ModelSpec, rows: int) -> Batch:
    """Without padding. Each row has a document's end in its middle."""
    ids = np.full((rows, spec.seq_len), spec.vocabulary.size - 1)
    ids[:, spec.seq_len // 2] = spec.vocabulary.end_id
    return Batch(ids, ids, ids if spec.config.encoder_layers else None)
