"""A job's dry run as JSON values."""

from collections import defaultdict
from typing import Any

from benchmarks.dry_run import counts
from benchmarks.dry_run.ranks import Job, trace_job
from benchmarks.dry_run.replay import collective_seconds, host_seconds, kernel_seconds, step_seconds
from megadeep.config.layout import Layout
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.garbage import without_collections
from megadeep.model.cuts import model_flops
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.plan import hardware
from megadeep.plan.vocabulary import vocabulary_size
from tests.standin.hollow.trace import Collective, Launch, RankTrace, Transfer

_LARGEST = 12


def job_of(config: Config, devices: int) -> Job:
    if config.train.compile:
        raise UserError("a dry run cannot see the kernels that train.compile would generate; set it to false")
    pad_id = None if config.model.arch == "decoder" else 1
    spec = ModelSpec(config.model, VocabularySpec(vocabulary_size(config)[0], 0, pad_id), config.data.seq_len)
    layout = config.layout(devices)
    return Job(config, spec, layout)


def summarise_layer(job: Job) -> dict[str, Any]:
    kernels = counts.layer_kernels(job)
    others = [kernel for kernel in kernels if kernel["kind"] == "other"]
    return {
        "launches_per_layer": sum(kernel["launches"] for kernel in others),
        "elementwise_bytes_per_layer": sum(kernel["bytes"] for kernel in others),
        "layer_kernels": kernels,
    }


@without_collections()  # They would search millions of events, again and again.
def summarise_step(job: Job, per_node: int = 8) -> dict[str, Any]:
    config, spec, layout = job
    traces = trace_job(job)
    seconds, tokens = step_seconds(traces, per_node), config.train.global_batch * spec.seq_len
    alone = [step_seconds([trace], per_node) for trace in traces]
    busiest = traces[alone.index(max(alone))]
    waits = max(map(counts.host_waits, traces), key=lambda waits: waits.total())
    return {
        "layout": str(layout),
        "bytes_per_logit": counts.bytes_per_logit(job, traces),
        "host_syncs_per_step": waits.total(),
        "host_syncs": dict(waits),
        "data_parallel_bytes_per_parameter": counts.data_bytes_per_parameter(traces, layout),
        "overlapped_share": counts.overlapped_share(traces, layout),
        "bytes_sent_by_rank": list(map(counts.bytes_sent, traces)),
        "peak_memory": max(trace.peak_memory for trace in traces),
        "peak_memory_by_rank": [trace.peak_memory for trace in traces],
        "bubble": 1 - max(alone) / seconds,
        "estimated_step_seconds": seconds,
        "estimated_host_seconds": sum(map(host_seconds, busiest.steps[-1])),
        "estimated_optimizer_share": max(_optimizer_seconds(trace, per_node) for trace in traces) / seconds,
        "estimated_tokens_per_second": tokens / seconds,
        "estimated_mfu": 3 * model_flops(spec) * tokens / (seconds * layout.ranks * hardware.PEAK_FLOPS),
        "largest_items": _largest_items(busiest, layout, per_node),
    }


def _optimizer_seconds(trace: RankTrace, per_node: int) -> float:
    """The update's kernels, and Muon's exchanges. Gradients and weights would travel under any optimizer."""
    kernels = [event.kernel for event in counts.last_step(trace, Launch) if event.label == OPTIMIZER]
    exchanges = [event for event in counts.last_step(trace, Collective) if event.name == "all-to-all"]
    return sum(max(kernel_seconds(kernel), hardware.HOST_SECONDS_PER_LAUNCH) for kernel in kernels) + sum(
        collective_seconds(event.name, event.sent, event.ranks, per_node) for event in exchanges
    )


def _largest_items(trace: RankTrace, layout: Layout, per_node: int) -> list[dict[str, Any]]:
    """By time, whether or not it hides behind other work."""
    items = defaultdict(list)
    for _, kernel, _ in counts.last_step(trace, Launch):
        name = kernel.kind if kernel.kind != "other" else f"{kernel.name} {kernel.place}".strip()
        items[name].append((kernel.moved, kernel_seconds(kernel)))
    for event in counts.last_step(trace, Collective):
        seconds = collective_seconds(event.name, event.sent, event.ranks, per_node)
        items[f"{event.name} ({counts.group_name(event.ranks, layout)})"].append((event.sent, seconds))
    for _, _, peer, sends, size in counts.last_step(trace, Transfer):
        if sends:
            same_node = peer // per_node == trace.rank // per_node
            items["send"].append((size, hardware.transfer_seconds(size, same_node)))
    rows = [(name, len(calls), *map(sum, zip(*calls, strict=True))) for name, calls in items.items()]
    rows.sort(key=lambda row: -row[-1])
    return [
        dict(zip(("name", "calls", "bytes", "estimated_seconds"), row, strict=True))
        for row in rows[:_LARGEST]
    ]
