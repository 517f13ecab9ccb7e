"""An estimate of a step's time on the cluster that `hardware` models."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan, model_flops, streams_crossing
from megadeep.plan import hardware
from megadeep.plan.kernels import Parts, Passes
from megadeep.plan.setting import Setting
from megadeep.plan.update_time import DataTransfers, tied_table_seconds, update_seconds
from megadeep.schedules.timeline import StageTimes, Timed, play

_PLAYED_PER_RANK = 3  # micro-batches; any more only lengthen the schedule's steady middle


class Speed(NamedTuple):
    seconds: float  # of a step
    bubble: float  # the share of it in which the busiest rank waits for other stages
    host_bound: bool  # whether that rank takes longer to launch its kernels than to run them


def step_speed(setting: Setting, ranks: list[list[StagePlan]], parts: Parts | None = None) -> Speed:
    """`ranks` is what each pipeline rank holds."""
    schedule, parts = setting.schedule, parts or Parts(setting)
    by_rank = [[parts.of_stage(setting, plan) for plan in plans] for plans in ranks]
    paced = [_paced(passes) for passes in by_rank]
    times = [paced[rank][0][chunk] for rank, chunk in map(schedule.place_of, range(schedule.stages))]
    streams = max(streams_crossing(setting.spec, plan)[1] for plans in ranks for plan in plans)
    size = streams * 4 * setting.tokens * setting.spec.config.hidden / setting.parallel.tensor
    transfer = hardware.transfer_seconds(size, setting.devices <= setting.devices_per_node)
    busy, host_bound = max((sum(map(sum, chunks)), bound) for chunks, bound in paced)  # for a micro-batch
    timelines, middle = _timelines(setting, times, transfer, busy)

    data = [DataTransfers(setting, plans) for plans in ranks]
    seconds = max(map(DataTransfers.start_delay, data, timelines)) + middle
    seconds += max(map(DataTransfers.reduced_at, data, timelines)) + tied_table_seconds(setting, ranks)
    seconds += max(update_seconds(setting, plans) for plans in ranks)
    waiting = max(timeline[-1].end for timeline in timelines) + middle - setting.micro_batches * busy
    return Speed(seconds, max(0.0, waiting / seconds) if schedule.ranks > 1 else 0.0, host_bound)


def least_seconds(setting: Setting, parts: Parts, ranks: list[list[StagePlan]] | None = None) -> float:
    """A quick lower bound on a step, with free transfers and no update. Without `ranks`, stages are equal."""
    schedule = setting.schedule
    whole = [[StagePlan({depth: range(depth.layers) for depth in parts.layers}, last=True)]]
    least = filling = 0.0
    for plans in ranks or whole:
        times, _ = _paced([parts.of_stage(setting, plan) for plan in plans])
        busy = setting.micro_batches * sum(map(sum, times))
        there_and_back = times[0].forward + times[0].backward * (not schedule.defers_weights)
        if not ranks:
            return busy / schedule.ranks + there_and_back * (schedule.ranks - 1) / schedule.stages
        least, filling = max(least, filling + busy), filling + there_and_back
    return least


def mfu(setting: Setting, seconds: float) -> float:
    """Model FLOPs over the GPUs' bf16 peak. Padding counts as work, and recomputation does not."""
    flops = 3 * model_flops(setting.spec) * setting.global_batch * setting.spec.seq_len
    return flops / (seconds * setting.devices * hardware.PEAK_FLOPS)


def _paced(chunks: list[Passes]) -> tuple[list[StageTimes], bool]:
    """A rank's times by chunk, and whether the host sets them. It runs ahead, so only its total counts."""
    works = [(passes.forward, passes.backward, passes.weights) for passes in chunks]
    device = [StageTimes(*(work.seconds for work in chunk)) for chunk in works]
    host = [
        StageTimes(*(work.launches * hardware.HOST_SECONDS_PER_LAUNCH for work in chunk)) for chunk in works
    ]
    host_bound = sum(map(sum, host)) > sum(map(sum, device))
    return host if host_bound else device, host_bound


def _timelines(
    setting: Setting, times: list[StageTimes], transfer: float, busy: float
) -> tuple[list[list[Timed]], float]:
    """Each rank's passes in a step that may have been shortened, and the seconds left out of its middle."""
    schedule, count = setting.schedule, setting.micro_batches

    def played(count: int) -> list[list[Timed]]:
        return play(
            schedule, [schedule.order(rank, count) for rank in range(schedule.ranks)], times, transfer
        )

    if count <= (most := _PLAYED_PER_RANK * schedule.ranks):
        return played(count), 0.0
    longer, shorter = played(most), played(most - schedule.ranks)
    growth = max(timeline[-1].end for timeline in longer) - max(timeline[-1].end for timeline in shorter)
    return longer, (count - most) * max(busy, growth / schedule.ranks)
