"""What can be counted in a trace, with no model of the hardware."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import product

from benchmarks.dry_run.ranks import Job, Traced, trace_job
from megadeep.config.layout import REPLICAS, Layout
from megadeep.description.feed_forward import RECOMPUTES_UP_EVERY
from megadeep.description.tensors import padded_rows
from megadeep.description.work import Kernel
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.plan.events import (
    Collective,
    HostCollective,
    Launch,
    Mark,
    RankTrace,
    Synchronise,
    Transfer,
    Wait,
    flattened,
)
from megadeep.plan.traffic import axis_of

_REDUCTIONS = ("all-reduce", "reduce", "reduce-scatter")
_axis_of = cache(axis_of)


def last_step(trace: RankTrace, kind: type) -> list:
    return [event for event in flattened(trace.steps[-1]) if type(event) is kind]


def layer_costs(job: Job) -> tuple[dict[Kernel, float], float]:
    """The launches of an average layer's passes over one micro-batch, and the bytes kept between the passes.

    They are what grows with both the layers and the micro-batches, in four short jobs without a pipeline.
    Of a model with experts, the layer is a mixture.
    """
    config, spec, _, document_length = job
    selective = config.parallel.recompute == "selective"
    unit = math.lcm(2, RECOMPUTES_UP_EVERY if selective else config.parallel.recompute_every or 1)
    launches, activations, ranks = Counter(), 0, config.parallel.expert
    experts = config.model.experts and config.model.experts.model_copy(update={"dense_layers": 0, "every": 1})
    for depth, batches in product((1, 2), (2, 3)):
        model = config.model.model_copy(update={"layers": depth * unit, "experts": experts})
        parallel = config.parallel.model_copy(update={"pipeline": 1, "schedule": "1f1b"})
        train = {"global_batch": batches * config.train.micro_batch * ranks, "cuda_graphs": False}
        sections = {"model": model, "parallel": parallel, "train": config.train.model_copy(update=train)}
        short = Job(
            config.model_copy(update=sections),
            replace(spec, config=model),
            parallel.layout(ranks),
            document_length,
        )
        sign = 1 if (depth, batches) in ((1, 2), (2, 3)) else -1
        (traced,) = trace_job(short, warm_up=False)
        for _, kernel, label in last_step(traced.trace, Launch):
            launches[kernel] += sign * (label != OPTIMIZER)
        activations += sign * traced.activations * (batches == 3)
    return {kernel: count / unit for kernel, count in launches.items() if count}, activations / unit


def kernel_table(kernels: dict[Kernel, float]) -> list[dict]:
    """Kernels that each run so many times, summed by their name and place, largest first."""
    launches, moved = Counter(), Counter()
    for kernel, count in kernels.items():
        launches[kernel[:3]] += count
        moved[kernel[:3]] += count * kernel.moved
    rows = [(*key, count, moved[key]) for key, count in launches.items() if count]
    rows.sort(key=lambda row: -row[-1])
    return [dict(zip(("name", "place", "kind", "launches", "bytes"), row, strict=True)) for row in rows]


def bytes_per_logit(job: Job, traces: list[RankTrace]) -> float:
    """Moved outside the head's GEMMs, by the kernels whose rows are as long as a rank's vocabulary."""
    config, spec, layout, _ = job
    ids = spec.vocabulary.size // layout.size("tensor")
    kernels = [launch.kernel for trace in traces for launch in last_step(trace, Launch)]
    moved = sum(k.moved for k in kernels if k.kind == "other" and k.row_length in (ids, padded_rows(ids)))
    return moved / (ids * spec.seq_len * config.train.global_batch // layout.size(*REPLICAS))


def host_waits(trace: RankTrace) -> Counter[str]:
    """The host's waits for its GPU, and for other hosts."""
    names = [event.name for event in last_step(trace, Synchronise)]
    return Counter(names + [f"gloo {event.name}" for event in last_step(trace, HostCollective)])


def pass_kernels(trace: RankTrace) -> dict[str, dict[str, float]]:
    """The totals of a step's kernels by kind, without the optimizer's."""
    launches = Counter(last_step(trace, Launch))
    return totals((launch.kernel, times) for launch, times in launches.items() if launch.label != OPTIMIZER)


def totals(kernels: Iterable[tuple[Kernel, int]]) -> dict[str, dict[str, float]]:
    """Of kernels that each run so many times."""
    found: dict[str, Counter] = defaultdict(Counter)
    for kernel, times in kernels:
        found[kernel.kind].update(launches=times, bytes=times * kernel.moved, flops=times * kernel.flops)
    return {kind: dict(total) for kind, total in found.items()}


def traffic(trace: RankTrace, layout: Layout) -> dict[str, int]:
    """The bytes that the rank sends, by axis."""
    sent = dict.fromkeys(layout.record, 0)
    sent["pipeline"] = sum(event.size for event in last_step(trace, Transfer) if event.sends)
    for event in last_step(trace, Collective):
        sent[_axis_of(event, layout)] += event.sent
    return sent


def crosses_replicas(event: Collective, layout: Layout) -> bool:
    return _axis_of(event, layout) == "data"


def data_bytes_per_parameter(ranks: list[Traced], layout: Layout) -> float:
    events = [event for rank in ranks for event in last_step(rank.trace, Collective)]
    sent = sum(event.sent for event in events if crosses_replicas(event, layout))
    return sent / sum(rank.parameters for rank in ranks)


def all_to_alls(trace: RankTrace) -> list[tuple[Collective, list[Kernel]]]:
    """The experts' all-to-alls, each with the kernels that are launched before anything waits for it."""
    found, on_its_way, mark = [], None, None
    for event in flattened(trace.steps[-1]):
        if type(event) is Collective and event.group == "expert":
            found.append(on_its_way := (event, []))
        elif on_its_way is None:
            continue
        elif type(event) is Mark and event.stream == on_its_way[0].stream:
            mark = event.mark
        elif type(event) is Wait and event.mark == mark:
            on_its_way = None
        elif type(event) is Launch:
            on_its_way[1].append(event.kernel)
    return found


def overlapped_share(traces: list[RankTrace], layout: Layout) -> float | None:
    """Of the gradient's bytes, those handed to NCCL before a rank's last backward GEMM is launched."""
    early = total = 0
    for trace in traces:
        so_far = before_gemm = 0
        for event in flattened(trace.steps[-1]):
            if type(event) is Launch and event.kernel.kind == "gemm" and event.label != OPTIMIZER:
                before_gemm = so_far
            elif type(event) is Collective and event.name in _REDUCTIONS:
                so_far += event.sent * crosses_replicas(event, layout)
        early, total = early + before_gemm, total + so_far
    return early / total if total else None
