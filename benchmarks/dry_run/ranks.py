"""Processes that each play one rank, and return its trace."""

import faulthandler
import math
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
from megadeep.engine.stage_passes import StagePasses
from megadeep.model.spec import ModelSpec
from megadeep.ops import KernelStatus
from megadeep.parallel.shard import slots_of
from megadeep.plan.events import RankTrace
from megadeep.runtime.compute import Compute
from megadeep.runtime.step_agreement import StepAgreement
from megadeep.train.batches import Batches
from megadeep.world import World
from tests.standin import hollow
from tests.standin.hollow.documents import answer_from
from tests.standin.hollow.experts import load_evenly
from tests.standin.hollow.group import BACKEND
from tests.standin.hollow.memory import Ledger


class Job(NamedTuple):
    config: Config
    spec: ModelSpec
    layout: Layout
    document_length: int | None = None  # None: attention crosses documents


class Traced(NamedTuple):
    """One rank's events, and the bytes of its tensors."""

    trace: RankTrace
    parameters: int
    state: int  # before the first step
    peak: int  # in the last
    activations: int  # what its last forward pass left for the backward pass


def trace_job(job: Job, warm_up: bool = True) -> list[Traced]:
    """Of one rank of each pipeline stage. This process must have the stand-in.

    It is the last context rank. The first has less to do, as no keys come before its own.
    """
    traced = []
    for rank in job.layout.members(job.layout.members(0, "context")[-1], "pipeline"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), faulthandler.enable) as process:
            traced.append(process.submit(_play, job, rank, warm_up).result())
    return traced


def _play(job: Job, rank: int, warm_up: bool) -> Traced:
    config, spec, layout, _ = job
    os.environ["LOCAL_RANK"] = "0"
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    trace, ledger = hollow.install()
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=layout.ranks)
    dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
    kernels = KernelStatus("torch" if config.run.kernels == "torch" else "native", "a dry run", "not run")
    compute = Compute(torch.device("cuda", 0), dtype, kernels, fp8=config.train.precision == "fp8")
    engine = Engine(spec, layout, config.parallel, config.train, config.optimizer, compute)
    load_evenly(engine.stage.runtime.backend.routing)
    runtime = engine.stage.runtime
    for label, group in (("expert", runtime.expert_group), ("context", runtime.context_group)):
        if group.process_group:
            group.process_group.label = label  # as in `plan`; the replicas' group may have the same members
    answer_from(torch.from_numpy(_batch(job, config.train.micro_batch).inputs))
    engine.adopt_optimizer_shards(updates=1)  # At 0 it would clear, and so touch, offloaded memory.
    if (
        config.train.cuda_graphs
        and layout.expert == layout.context == 1
        and not compute.why_experts_loop(config)
    ):
        # Without values, there is nothing to compare a replay with.
        engine.use_graphs(World(), lambda *outcome: None).trusted = True
    data = SimpleNamespace(train=SimpleNamespace(batch=lambda samples: _batch(job, len(samples))))
    batches = Batches(data, config.train, config.run.seed, 0, layout.size(*BATCH))
    agree = StepAgreement(World(rank, layout.ranks), compute.device)

    activations = _record_activations(engine.passes, ledger)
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
    return Traced(RankTrace(rank, steps), parameters, state, ledger.peak, activations[-1])


def _record_activations(passes: StagePasses, ledger: Ledger) -> list[int]:
    """The list to which each forward pass will add the bytes that it leaves allocated."""
    forward, grown = passes.forward, []

    def recorded(*arguments: object) -> torch.Tensor | None:
        before, output = ledger.held, forward(*arguments)
        grown.append(ledger.held - before)
        return output

    passes.forward = recorded
    return grown


def _batch(job: Job, rows: int) -> Batch:
    """Without padding. The documents of each row take as much work as typical ones."""
    spec = job.spec
    ids = np.full((rows, spec.seq_len), spec.vocabulary.size - 1)
    starts = _document_starts(spec.seq_len, job.document_length or spec.seq_len)
    ids[:, starts - (spec.config.arch != "decoder")] = spec.vocabulary.end_id
    return Batch(ids, ids, ids if spec.config.encoder_layers else None)


def _document_starts(seq_len: int, typical: int) -> np.ndarray:
    """Equal documents and a shorter last one, the squares of whose lengths add up to `typical × seq_len`."""
    equal = seq_len // typical
    root = math.sqrt(equal * seq_len * ((equal + 1) * typical - seq_len))
    starts = np.rint(np.arange(1, equal + 1) * (equal * seq_len + root) / (equal * (equal + 1))).astype(int)
    return starts[starts < seq_len]
