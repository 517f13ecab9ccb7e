"""A stage's passes over one micro-batch: the work that the description counts, and its time."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from megadeep.description.ends import head_passes, lookup_passes, norm_passes
from megadeep.description.kernels import moving
from megadeep.description.work import Arrival, Exchange, HostWait, Kernel, Passes, Work, Workload
from megadeep.plan.contents import Contents, Layer
from megadeep.plan.events import MAIN_WAITS, Bundle, events_of
from megadeep.plan.hardware import Hardware
from megadeep.plan.pricing import as_graph
from megadeep.plan.replay import bundled
from megadeep.plan.setting import Setting


class PassWork(NamedTuple):
    """The work of each kind of pass in a schedule."""

    forward: Work
    backward: Work
    weights: Work = ()


class PassBundles(NamedTuple):
    forward: Bundle = Bundle()
    backward: Bundle = Bundle()
    weights: Bundle = Bundle()

    def plus(self, other: "PassBundles", times: int = 1) -> "PassBundles":
        return PassBundles(*(own.plus(theirs, times) for own, theirs in zip(self, other, strict=True)))


def stage_work(setting: Setting, stage: Contents) -> Iterator[tuple[int, PassWork]]:
    """The pieces of a stage's passes, each with the number of times that it occurs."""
    for count, layer, recomputed, defers in _layers(stage, setting.schedule.defers_weights):
        yield count, _layer_work(setting.load, layer, recomputed, defers)
    yield 1, _outer_work(setting.load, stage._replace(runs=()), setting.uses_graphs)


def stage_bundles(setting: Setting, stage: Contents) -> PassBundles:
    options = setting.schedule.defers_weights, setting.uses_graphs, setting.hardware
    return _stage_bundles(setting.load, stage, *options)


def message_bytes(load: Workload, stage: Contents, streams: int) -> int:
    """What a rank sends to the next stage or the one before. Each tensor rank sends a part."""
    return load.share(4 * streams * load.tokens * stage.hidden)


def reads_tokens(load: Workload, stage: Contents) -> bool:
    """Whether the host waits for the GPU at the start of each of the stage's forward passes."""
    parts = (part for run in stage.runs for part in run.layer.spec.parts)
    return load.layout.context > 1 and any(part.reads_tokens(load) for part in parts)


def _layers(stage: Contents, defers: bool) -> Iterator[tuple[int, Layer, bool, bool]]:
    """Yields each kind of layer as (count, layer, whether recomputed, whether it defers gradients)."""
    for layer, kept, recomputed in stage.runs:
        yield from [(kept, layer, False, defers)] * bool(kept)
        yield from [(recomputed, layer, True, False)] * bool(recomputed)


@lru_cache(1024)
def _layer_passes(load: Workload, layer: Layer) -> Passes:
    return layer.spec.passes(layer.under(load))


def _layer_work(load: Workload, layer: Layer, recomputed: bool, defers: bool) -> PassWork:
    passes = _layer_passes(load._replace(recomputed=recomputed and load.layout.context > 1), layer)
    if not defers:
        return PassWork(passes.forward, passes.forward * recomputed + passes.backward)
    now: list[Kernel | Exchange | Arrival | HostWait] = []
    later: list[Kernel] = []
    for each in passes.backward:
        if isinstance(each, Exchange):
            now.append(each._replace(beside=tuple(kernel for kernel in each.beside if not kernel.deferrable)))
            later += [kernel for kernel in each.beside if kernel.deferrable]
        elif isinstance(each, Kernel) and each.deferrable:
            later.append(each)
        else:
            now.append(each)
    return PassWork(passes.forward, tuple(now), tuple(later))


def _outer_work(load: Workload, stage: Contents, graphs: bool) -> PassWork:
    """Returns a stage's work outside its layers. No CUDA graph holds it, and none of it is deferred."""
    passes = lookup_passes(load, stage.table) * stage.lookups if stage.table else Passes()
    passes += norm_passes(load, stage.norm, stage.others)
    passes += head_passes(load, stage.head) if stage.head else Passes()
    if not load.splits_tokens:  # The tensor ranks put together the parts that they have received.
        sizes = (4 * streams * load.tokens * stage.hidden for streams in stage.linked)
        passes += Passes(*((Exchange("all-gather", ("tensor",), size),) * bool(size) for size in sizes))
    if graphs:  # into the graphs' own tensors, and out of them
        copies = moving("copy", 16 * load.held_tokens * stage.hidden, 4)
        passes += Passes(copies, copies)
    return PassWork(passes.forward, passes.backward)


@lru_cache(16384)
def _stage_bundles(
    load: Workload, stage: Contents, defers: bool, graphs: bool, hardware: Hardware
) -> PassBundles:
    layers = PassBundles()
    for count, layer, recomputed, deferring in _layers(stage, defers):
        layers = layers.plus(_layer_bundles(load, layer, recomputed, deferring, hardware), count)
    if graphs:
        layers = PassBundles(*(as_graph(bundle, hardware) for bundle in layers))
    return layers.plus(_outer_bundles(load, stage._replace(runs=()), graphs, hardware))


@lru_cache(4096)
def _layer_bundles(
    load: Workload, layer: Layer, recomputed: bool, defers: bool, hardware: Hardware
) -> PassBundles:
    return _bundles(_layer_work(load, layer, recomputed, defers), load, hardware)


@lru_cache(4096)
def _outer_bundles(load: Workload, stage: Contents, graphs: bool, hardware: Hardware) -> PassBundles:
    return _bundles(_outer_work(load, stage, graphs), load, hardware)


def _bundles(work: PassWork, load: Workload, hardware: Hardware) -> PassBundles:
    """What a layer has begun for the next one must have arrived by its end."""
    return PassBundles(*(bundled([*events_of(each, load.layout), *MAIN_WAITS], hardware) for each in work))
