"""An estimate of a step's time, from a replay of the events that `step` counts."""

from collections.abc import Sequence
from typing import NamedTuple

from megadeep.model.cuts import frozen_flops, head_flops
from megadeep.plan.contents import Contents
from megadeep.plan.events import Bundle
from megadeep.plan.hardware import LAUNCHES_AHEAD, Hardware
from megadeep.plan.passes import PassBundles, stage_bundles
from megadeep.plan.pricing import host_seconds
from megadeep.plan.replay import step_seconds
from megadeep.plan.setting import Setting
from megadeep.plan.step import RankStep, chunk_bundles, rank_steps

_PLAYED_PER_RANK = 3  # micro-batches; any more only lengthen the schedule's steady middle


class Speed(NamedTuple):
    seconds: float  # of a step
    bubble: float  # the share of it that the busiest rank would save if it never waited for other stages
    host_bound: bool  # whether that rank takes longer to launch its kernels than to run them


def step_speed(setting: Setting) -> Speed:
    steps = rank_steps(setting)
    busiest = max(steps, key=lambda step: max(_busy(step.bundles, setting.hardware)))
    device, host = _busy(busiest.bundles, setting.hardware)
    seconds = _played(setting, steps, max(device, host))
    alone = _played(setting, [busiest], max(device, host)) if steps[1:] else seconds
    return Speed(seconds, max(0.0, 1 - alone / seconds), host > device)


def least_seconds(setting: Setting, equal_stages: bool = False) -> float:
    """A quick lower bound on a step, with no update and free pipeline transfers. `equal_stages` is quicker.

    A step is no shorter than any rank's work with the wait for its first input, nor than one micro-batch's
    way through all stages and back.
    """
    schedule, count, hardware = setting.schedule, setting.micro_batches, setting.hardware
    ahead = LAUNCHES_AHEAD * hardware.launch
    waited_for = 1 if schedule.defers_weights else 2  # Deferred work can fill the wait for the way back.

    def working(device: float, host: float, waiting: float) -> float:
        return max(count * device + waiting, count * host + max(0.0, waiting - ahead))

    def latency(passes: Sequence[Bundle], share: float = 1.0) -> float:
        """While a GPU waits for its input, the host can launch only so much of the pass."""
        return sum(max(share * each.seconds, share * host_seconds(each, hardware) - ahead) for each in passes)

    if equal_stages:
        whole = stage_bundles(setting, setting.model.whole(setting.parallel.recompute_every))
        (device, host), ranks = _busy([whole], hardware), schedule.ranks
        waiting = latency(whole[:waited_for], 1 / schedule.stages) * (ranks - 1)
        way = latency(whole[:2], 1 / schedule.stages) * schedule.stages
        return max(working(device / ranks, host / ranks, waiting), way)
    least = waiting = way = 0.0
    known: dict[tuple[Contents, ...], tuple[float, float, float, float]] = {}
    for rank, (_, stages) in zip(setting.layout.members(0, "pipeline"), setting.shares, strict=True):
        if stages not in known:
            chunks, _ = chunk_bundles(setting, stages, rank)
            through = sum(latency(chunk[:2]) for chunk in chunks)
            known[stages] = *_busy(chunks, hardware), latency(chunks[0][:waited_for]), through
        device, host, delay, through = known[stages]
        least, waiting, way = max(least, working(device, host, waiting)), waiting + delay, way + through
    return max(least, way)


def mfu(setting: Setting, seconds: float) -> float:
    """Model FLOPs over the GPUs' bf16 peak. Padding counts as work.

    Recomputation does not, nor do the scores beyond a window or between documents.
    """
    spec, whole = setting.spec, setting.model.whole(0)
    length = setting.document_length or spec.seq_len
    per_token = 3 * head_flops(spec) - frozen_flops([spec.head or spec.token_table])
    for layer, count, _ in whole.runs:
        per_token += count * (3 * layer.spec.flops_per_token(length) - frozen_flops(layer.tensors))
    flops = per_token * setting.global_batch * spec.seq_len
    return flops / (seconds * setting.layout.ranks * setting.hardware.peak)


def _busy(chunks: Sequence[PassBundles], hardware: Hardware) -> tuple[float, float]:
    """The seconds that one micro-batch takes of a rank's GPU, and of its host."""
    bundles = [bundle for passes in chunks for bundle in passes]
    return sum(bundle.seconds for bundle in bundles), sum(host_seconds(each, hardware) for each in bundles)


def _played(setting: Setting, steps: list[RankStep], busy: float) -> float:
    """A long step is shortened. Two lengths tell what each further micro-batch adds, at least `busy`."""
    count, ranks = setting.micro_batches, setting.schedule.ranks

    def seconds(micro_batches: int) -> float:
        return step_seconds([step.trace(micro_batches) for step in steps], setting.hardware)

    if count <= (most := _PLAYED_PER_RANK * ranks):
        return seconds(count)
    longer, shorter = seconds(most), seconds(most - ranks)
    return longer + (count - most) * max(busy, (longer - shorter) / ranks)
