"""What ZeRO stages 2 and 3 and offload hold, and what they move in every pass."""

from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import REPLICAS, Layout
from megadeep.config.zero import GRADIENT_PLACES, LEAST_OFFLOAD_PARTS, OFFLOAD_STREAMS, Zero
from megadeep.description.kernels import FP8_COPY_BYTES, FP8_COPY_LAUNCHES
from megadeep.description.work import bytes_sent
from megadeep.optim.buckets import Buckets, pooled_layers, updated_at_once, weight_place_count
from megadeep.plan.contents import Contents
from megadeep.plan.events import Bundle, Collective
from megadeep.plan.parameters import HOLDERS, Holders, Parameters, pooled_in_layer, weight_bytes
from megadeep.plan.passes import PassBundles
from megadeep.plan.pricing import collective_seconds
from megadeep.plan.setting import Setting

_LAUNCHES_TO_GATHER, _LAUNCHES_TO_SUM = 1, 3  # for a bucket; offload adds a copy each way


class Places(NamedTuple):
    """The bytes of the memory that the buckets take in turn."""

    weights: int = 0
    gradients: int = 0
    staging: int = 0  # of offloaded state, during its update
    bucket: Parameters = Parameters()  # the largest


@lru_cache(4096)
def pooled_parameters(stages: tuple[Contents, ...], layout: Layout, zero: Zero, axes: Holders) -> Parameters:
    """Counts the pooled parameters among those that the ranks along `axes` share."""
    total = Parameters()
    for layer, kept, recomputed in (run for stage in stages for run in stage.runs):
        total = total.plus(pooled_in_layer(layer, layout, zero, axes), kept + recomputed)
    return total


def places(setting: Setting, rank: int, unbucketed_state: int) -> Places:
    """`unbucketed_state` is the bytes that the update of the tables and the norms reads on this rank."""
    stages, layout, zero = setting.shares[rank].contents, setting.layout, setting.zero
    if not zero.pools_gradients(replicas := layout.size(*REPLICAS)):
        return Places()
    layers = sum(stage.layers for stage in stages)
    size = pooled_layers(layers, setting.spec.config, setting.parallel)
    count, bucket, staged = -(-layers // size), Parameters(), 0
    for layer in {run.layer for stage in stages for run in stage.runs}:
        parts = {
            axes: Parameters().plus(pooled_in_layer(layer, layout, zero, axes), size) for axes in HOLDERS
        }
        dense, routed = parts.values()
        bucket = Parameters(*map(max, bucket, dense.plus(routed)))
        read = (
            part.read_by_update(setting.optimizer) // zero.dividing(layout.size(*axes))
            for axes, part in parts.items()
        )
        staged = max(staged, sum(read) * updated_at_once(count, zero, replicas))
    is_pipelined = setting.schedule.stages > 1
    return Places(
        weight_place_count(count, zero, replicas, is_pipelined)
        * (weight_bytes(bucket.total, bucket.low_precision, setting.bf16) + 2 * bucket.fp8 * setting.fp8),
        min(count, GRADIENT_PLACES) * 4 * bucket.trained,
        OFFLOAD_STREAMS * max(staged, unbucketed_state // LEAST_OFFLOAD_PARTS) * zero.offload,
        bucket,
    )


class PassTraffic(NamedTuple):
    """What one kind of transfer of a stage's pooled buckets takes, for one micro-batch."""

    sent: int = 0
    network: float = 0.0  # seconds, as are the next two
    to_gpu: float = 0.0
    to_host: float = 0.0
    launches: int = 0
    kernels: float = 0.0  # seconds

    def plus(self, other: "PassTraffic") -> "PassTraffic":
        return PassTraffic._make(own + theirs for own, theirs in zip(self, other, strict=True))


class PooledTraffic(NamedTuple):
    gathering: PassTraffic  # in the forward pass, and again in the backward pass
    summing: PassTraffic
    buckets: int

    @property
    def tail(self) -> float:
        """The seconds that the step's last bucket takes to leave, when no pass is left to hide it."""
        return (self.summing.network + self.summing.to_gpu + self.summing.to_host) / self.buckets

    def slowed(self, passes: PassBundles, defers_weights: bool, overlap: bool) -> PassBundles:
        """A pass takes as long as its kernels or its busiest link. Without overlap, they take turns."""

        def beside(bundle: Bundle, traffic: PassTraffic) -> Bundle:
            times = bundle.seconds + traffic.kernels, traffic.network, traffic.to_gpu, traffic.to_host
            return Bundle(
                max(times) if overlap else sum(times), bundle.launches + traffic.launches, bundle.waits
            )

        forward = beside(passes.forward, self.gathering)
        if defers_weights and passes.weights.seconds:
            return PassBundles(
                forward, beside(passes.backward, self.gathering), beside(passes.weights, self.summing)
            )
        return PassBundles(
            forward, beside(passes.backward, self.gathering.plus(self.summing)), passes.weights
        )


def pooled_traffic(setting: Setting, stage: Contents, rank: int, layers_on_rank: int) -> PooledTraffic:
    """`rank` is the stage's first rank in the job."""
    layout, zero, hardware = setting.layout, setting.zero, setting.hardware
    buckets = -(-stage.layers // pooled_layers(layers_on_rank, setting.spec.config, setting.parallel))
    gathering = summing = PassTraffic()
    for axes in HOLDERS:
        if not (pooled := pooled_parameters((stage,), layout, zero, axes)).total:
            continue
        ranks = tuple(layout.members(rank, *axes)[: zero.dividing(layout.size(*axes))])
        size = weight_bytes(pooled.total, pooled.low_precision, setting.bf16) * (zero.stage == 3)
        if size:
            up = hardware.host_copy_seconds(size // len(ranks), True) * zero.offload
            launches = buckets * (_LAUNCHES_TO_GATHER + zero.offload)
            gathering = gathering.plus(PassTraffic(*_ring(setting, size, ranks, buckets), up, 0.0, launches))
            if setting.fp8 and pooled.fp8:  # Each pass makes the copies for its own direction.
                casts = hardware.memory_seconds(FP8_COPY_BYTES * pooled.fp8)
                gathering = gathering.plus(PassTraffic(launches=buckets * FP8_COPY_LAUNCHES, kernels=casts))
        if size := 4 * pooled.trained:
            own, launches = size // len(ranks), buckets * (_LAUNCHES_TO_SUM + 2 * zero.offload)
            up, down = (hardware.host_copy_seconds(own, way) * zero.offload for way in (True, False))
            kernels = hardware.memory_seconds(size + 3 * own)  # They add the term, and clear the place.
            summing = summing.plus(
                PassTraffic(*_ring(setting, size, ranks, buckets), up, down, launches, kernels)
            )
    return PooledTraffic(gathering, summing, buckets)


def gathered_share(setting: Setting, rank: int) -> float:
    """The share of a step's visits for which stage 3 gathers a bucket. At a turn, some are still in place."""
    passes = setting.schedule.order(rank, setting.micro_batches)
    buckets = Buckets.of(
        setting.shares[rank].plans, setting.spec.config, setting.parallel, setting.layout, passes
    )
    if not (places := buckets.weight_places):
        return 0.0
    holding = {place: places.index(place) for place in places}
    gathers, visits = len(holding), list(buckets.visits())
    for bucket in visits:
        gathers += holding[places[bucket]] != bucket
        holding[places[bucket]] = bucket
    return gathers / len(visits)


def _ring(setting: Setting, size: int, ranks: tuple[int, ...], buckets: int) -> tuple[int, float]:
    """The bytes and the seconds of all-gathering or reduce-scattering `size` bytes, bucket by bucket."""
    if not (sent := bytes_sent("all-gather", size, len(ranks))):
        return 0, 0.0
    return sent, buckets * collective_seconds(
        Collective(0, "all-gather", "", ranks, sent // buckets), setting.hardware
    )
