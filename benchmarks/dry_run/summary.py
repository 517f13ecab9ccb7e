"""A job's dry run as JSON values."""

from collections import defaultdict
from typing import Any

from benchmarks.dry_run import counts
from benchmarks.dry_run.ranks import Job, trace_job
from megadeep.config.layout import Layout
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.garbage import without_collections
from megadeep.model.spec import VocabularySpec
from megadeep.monitor.time_shares import OPTIMIZER
from megadeep.plan.documents import documents_of
from megadeep.plan.events import Collective, HostCopy, Launch, RankTrace, Transfer
from megadeep.plan.gpus import H100, Gpu
from megadeep.plan.hardware import Hardware
from megadeep.plan.memory import gpu_peak
from megadeep.plan.pricing import collective_seconds, host_seconds, kernel_seconds, transfer_seconds
from megadeep.plan.ranges import ranged
from megadeep.plan.replay import step_seconds
from megadeep.plan.speed import mfu
from megadeep.plan.summary import setting_of, spec_of
from megadeep.plan.traffic import axis_of
from megadeep.plan.vocabulary import vocabulary_size

_LARGEST = 12


def job_of(config: Config, devices: int) -> Job:
    if config.train.compile:
        raise UserError("a dry run cannot see the kernels that train.compile would generate; set it to false")
    pad_id = None if config.model.arch == "decoder" else 1
    spec = spec_of(config, VocabularySpec(vocabulary_size(config)[0], 0, pad_id))
    documents = documents_of(config)
    return Job(config, spec, config.layout(devices), documents and documents.length)


def summarise_layer(job: Job, gpu: Gpu = H100) -> dict[str, Any]:
    launches, activations = counts.layer_costs(job)
    kernels = counts.kernel_table(launches)

    def timed(hardware: Hardware) -> dict[str, float]:
        seconds = sum(count * kernel_seconds(kernel, hardware) for kernel, count in launches.items())
        return {"estimated_layer_seconds": seconds}

    others = [kernel for kernel in kernels if kernel["kind"] == "other"]
    return {
        "layer": "mixture" if job.config.model.experts else "dense",
        "launches_per_layer": sum(kernel["launches"] for kernel in others),
        "elementwise_bytes_per_layer": sum(kernel["bytes"] for kernel in others),
        "layer_kernels": kernels,
        "activation_bytes_per_layer": activations,
        **ranged(timed(gpu.best), timed(gpu.realistic)),
    }


@without_collections()  # They would search millions of events, again and again.
def summarise_step(job: Job, gpu: Gpu = H100) -> dict[str, Any]:
    """An estimate without a range is of the best case."""
    config, spec, layout, document_length = job
    ranks, setting = trace_job(job), setting_of(config, spec, layout, True, document_length, gpu)
    traces, hardware = [rank.trace for rank in ranks], setting.hardware
    seconds, tokens = step_seconds(traces, hardware), config.train.global_batch * spec.seq_len
    alone = [step_seconds([trace], hardware) for trace in traces]
    busiest = traces[alone.index(max(alone))]
    traffic = [counts.traffic(trace, layout) for trace in traces]
    waits = max(map(counts.host_waits, traces), key=lambda waits: waits.total())

    def timed(seconds: float, rates: Hardware) -> dict[str, float]:
        return {
            "estimated_step_seconds": seconds,
            "estimated_host_seconds": sum(host_seconds(event, rates) for event in busiest.steps[-1]),
            "estimated_tokens_per_second": tokens / seconds,
            "estimated_mfu": mfu(setting, seconds),
        }

    realistic = setting.gpu.realistic
    return {
        "gpu": {"name": gpu.name, "basis": gpu.basis},
        "layout": str(layout),
        "document_length": document_length,
        "bytes_per_logit": counts.bytes_per_logit(job, traces),
        "host_syncs_per_step": waits.total(),
        "host_syncs": dict(waits),
        "data_parallel_bytes_per_parameter": counts.data_bytes_per_parameter(ranks, layout),
        "overlapped_share": counts.overlapped_share(traces, layout),
        "bytes_sent_by_rank": [sum(sent.values()) for sent in traffic],
        "traffic_by_rank": traffic,
        "bytes_copied_by_rank": [
            sum(event.size for event in counts.last_step(trace, HostCopy)) for trace in traces
        ],
        "kernels_by_rank": list(map(counts.pass_kernels, traces)),
        "parameters_by_rank": [rank.parameters for rank in ranks],
        "state_by_rank": [rank.state for rank in ranks],
        "peak_memory": max(rank.peak for rank in ranks),
        "peak_memory_by_rank": [rank.peak for rank in ranks],
        "estimated_peak_memory": max(
            gpu_peak(setting, place, rank.state, rank.peak - rank.state) for place, rank in enumerate(ranks)
        ),
        "bubble": 1 - max(alone) / seconds,
        **ranged(timed(seconds, hardware), timed(step_seconds(traces, realistic), realistic)),
        "estimated_optimizer_share": max(_optimizer_seconds(trace, hardware) for trace in traces) / seconds,
        "largest_items": _largest_items(busiest, layout, hardware),
        "experts": _summarise_experts(busiest, hardware) if config.model.experts else None,
    }


def _summarise_experts(trace: RankTrace, hardware: Hardware) -> dict[str, Any]:
    """A rank's all-to-alls in a step. A GEMM beside one may be too short to hide all of it."""
    calls = counts.all_to_alls(trace)
    sent = sum(event.sent for event, _ in calls)
    beside = sum(event.sent for event, kernels in calls if any(each.kind == "gemm" for each in kernels))
    times = [
        (collective_seconds(event, hardware), sum(kernel_seconds(each, hardware) for each in kernels))
        for event, kernels in calls
    ]
    return {
        "all_to_alls": len(calls),
        "all_to_all_bytes": sent,
        "overlapped_share": beside / sent if sent else None,
        "estimated_hidden_share": sum(map(min, times)) / sum(own for own, _ in times) if sent else None,
    }


def _optimizer_seconds(trace: RankTrace, hardware: Hardware) -> float:
    """The update's kernels, and Muon's exchanges. Gradients and weights would travel under any optimizer."""
    launches = [event for event in counts.last_step(trace, Launch) if event.label == OPTIMIZER]
    collectives = counts.last_step(trace, Collective)
    exchanges = [
        event
        for event in collectives
        if event.name == "all-to-all" and event.group not in ("expert", "context")
    ]
    seconds = sum(
        max(kernel_seconds(launch.kernel, hardware), host_seconds(launch, hardware)) for launch in launches
    )
    return seconds + sum(collective_seconds(event, hardware) for event in exchanges)


def _largest_items(trace: RankTrace, layout: Layout, hardware: Hardware) -> list[dict[str, Any]]:
    """By time, whether or not it hides behind other work."""
    items = defaultdict(list)
    for _, kernel, _ in counts.last_step(trace, Launch):
        name = kernel.kind if kernel.kind != "other" else f"{kernel.name} {kernel.place}".strip()
        items[name].append((kernel.moved, kernel_seconds(kernel, hardware)))
    for event in counts.last_step(trace, Collective):
        name = f"{event.name} ({axis_of(event, layout)})"
        items[name].append((event.sent, collective_seconds(event, hardware)))
    for event in counts.last_step(trace, Transfer):
        if event.sends:
            items["send"].append((event.size, transfer_seconds(event, trace.rank, hardware)))
    for _, size, to_gpu in counts.last_step(trace, HostCopy):
        name = "copy from the host" if to_gpu else "copy to the host"
        items[name].append((size, hardware.host_copy_seconds(size, to_gpu)))
    rows = [(name, len(calls), *map(sum, zip(*calls, strict=True))) for name, calls in items.items()]
    rows.sort(key=lambda row: -row[-1])
    return [
        dict(zip(("name", "calls", "bytes", "estimated_seconds"), row, strict=True))
        for row in rows[:_LARGEST]
    ]
