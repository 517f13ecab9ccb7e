"""What a rank's step takes beyond its passes: the data ranks' transfers that do not hide, and the update."""

from collections.abc import Sequence
from typing import NamedTuple

from megadeep.model.cuts import StagePlan
from megadeep.optim.buckets import plan_buckets
from megadeep.plan import hardware
from megadeep.plan.parameters import held_parameters, muon_matrices
from megadeep.plan.setting import Setting
from megadeep.plan.traffic import muon_exchange
from megadeep.schedules.timeline import Timed

_NEWTON_SCHULZ_STEPS = 5
# Bytes moved for each element that a rank owns. Both include the norm and the rounding of the masters.
_ADAMW_BYTES, _MUON_BYTES = 40, 80
_LAUNCHES = 10  # and one for each bucket


class _Chunk(NamedTuple):
    elements: int  # in its buckets
    buckets: int
    first_share: float  # of the bucket with its first layers, whose transfers are the hardest to hide


class DataTransfers:
    """One rank's reduce-scatters and all-gathers, which take turns on one stream."""

    def __init__(self, setting: Setting, plans: list[StagePlan]) -> None:
        spec, tensor = setting.spec, setting.parallel.tensor
        self.setting, self.chunks = setting, []
        self.unbucketed = self._seconds(4 * held_parameters(spec, plans, tensor).in_fp32, 3)
        buckets = plan_buckets(plans, setting.data)
        for plan in plans:
            spans = {depth.stack: span for depth, span in plan.layers.items()}
            sizes = [len(layers) for stack, layers in buckets if layers[0] in spans.get(stack, ())] or [1]
            elements = held_parameters(spec, [plan], tensor).in_gemms
            self.chunks.append(_Chunk(elements, len(sizes), sizes[0] / sum(sizes)))

    def start_delay(self, timeline: Sequence[Timed]) -> float:
        """By how much the rank's first forward passes are late for want of their weights."""
        done, delay = self.unbucketed, 0.0
        for chunk, (elements, buckets, first_share) in enumerate(self.chunks):
            _, start, end = next(timed for timed in timeline if timed.what.chunk == chunk)
            seconds = self._seconds(self.setting.gemm_bytes * elements, buckets)
            delay = max(delay, done + first_share * seconds - start, done + seconds - end)
            done += seconds
        return delay if self.setting.parallel.overlap else max(0.0, done - timeline[0].start)

    def reduced_at(self, timeline: Sequence[Timed]) -> float:
        """When the gradients have been summed. A chunk's buckets set out during its last pass."""
        last_passes, done = {timed.what.chunk: timed for timed in timeline}, 0.0
        for (_, chunk, _), start, end in sorted(last_passes.values(), key=lambda timed: timed.end):
            if not self.setting.parallel.overlap:
                start = end = timeline[-1].end
            elements, buckets, first_share = self.chunks[chunk]
            seconds = self._seconds(4 * elements, buckets)
            done = max(max(done, start + (end - start) / buckets) + seconds, end + first_share * seconds)
        return done + self.unbucketed

    def _seconds(self, size: int, calls: int) -> float:
        data, per_node = (
            self.setting.data,
            max(1, self.setting.devices_per_node // self.setting.parallel.tensor),
        )
        if data == 1:
            return 0.0
        return calls * hardware.ring_seconds(size * (data - 1) / data / calls, data, per_node)


def tied_table_seconds(setting: Setting, ranks: list[list[StagePlan]]) -> float:
    """To sum a rank's share of the token table's gradient over the stages that hold the table."""
    config = setting.spec.config
    holders = sum(any(plan.holds_tokens(config.tie_embeddings) for plan in plans) for plans in ranks)
    sent = 8 * setting.table_rows * config.hidden / setting.data * (holders - 1) / holders
    return hardware.transfer_seconds(sent, setting.devices <= setting.devices_per_node) * (holders > 1)


def update_seconds(setting: Setting, plans: list[StagePlan]) -> float:
    """The host has just waited for the norm, so none of these launches is made ahead."""
    held = held_parameters(setting.spec, plans, setting.parallel.tensor)
    moved = _ADAMW_BYTES * held.total + (_MUON_BYTES - _ADAMW_BYTES) * held.in_gemms * setting.muon
    launches = _LAUNCHES + len(plan_buckets(plans, setting.data))
    device = hardware.memory_seconds(moved / setting.data + 4 * held.total)  # All gradients are cleared.
    return device + _muon_seconds(setting, plans) + launches * hardware.HOST_SECONDS_PER_LAUNCH


def _muon_seconds(setting: Setting, plans: list[StagePlan]) -> float:
    """A stage's ranks share its whole matrices."""
    if not setting.muon:
        return 0.0
    ranks, seconds = setting.parallel.tensor * setting.data, 0.0
    for (short, long), count in muon_matrices(setting.spec, plans).items():
        flops = _NEWTON_SCHULZ_STEPS * (4 * short * short * long + 2 * short**3)
        seconds += -(-count // ranks) * hardware.gemm_seconds(flops, 0, short, setting.bf16)
    exchange = hardware.all_to_all_seconds(muon_exchange(setting, plans), ranks, setting.devices_per_node)
    return seconds + 2 * exchange * (ranks > 1)
