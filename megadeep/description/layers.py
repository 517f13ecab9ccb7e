"""Which sublayers each layer of a stack has. A new kind of sublayer is chosen here."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import TypeVar

from megadeep.description.attention import CrossAttentionSpec, SelfAttentionSpec
from megadeep.description.experts import MixtureSpec
from megadeep.description.feed_forward import FeedForwardSpec
from megadeep.description.residual import NormConnectionSpec
from megadeep.description.streams import StreamsConnectionSpec
from megadeep.description.sublayer import ConnectionSpec, LayerSpec, PartSpec, Site, SublayerSpec
from megadeep.description.traced import TracedBranchSpec, TracedConnectionSpec, Traces

T = TypeVar("T")
_BUILT_IN = {"attn": SelfAttentionSpec, "cross": CrossAttentionSpec, "ffn": FeedForwardSpec}


def describe_layers(site: Site, traces: Traces) -> list[tuple[range, LayerSpec]]:
    """A stack's layers, as runs of equal ones. The time this takes grows with the runs, not the depth."""
    depth, rule = site.depth, site.rule
    names = [name for name in _BUILT_IN if name != "cross" or depth.has_cross_attention]
    own_rules = traces.rule.traces if traces.rule else ()
    firsts = [first for first, _ in own_rules]

    mixtures = site.config.experts.mixture_layers(depth.layers) if site.config.experts else range(0)

    @cache
    def branch(name: str, is_mixture: bool, window: int | None) -> PartSpec:
        if is_mixture:
            return MixtureSpec(name, site)
        if name in site.config.own_branches:
            return TracedBranchSpec(name, site, traces.branches[name])
        return SelfAttentionSpec(name, site, window) if window else _BUILT_IN[name](name, site)

    def connection(name: str, number: int) -> ConnectionSpec:
        index = number * len(names) + names.index(name)
        if own_rules:
            return TracedConnectionSpec(name, site, own_rules[bisect_right(firsts, index) - 1][1])
        if site.config.streams > 1:
            return StreamsConnectionSpec(name, site, names.index(name), len(names))
        if rule.gentle_first_layer and number == 0:
            return NormConnectionSpec(name, site, rule.stream_norm if index else None, 1.0)
        return NormConnectionSpec(name, site, rule.stream_norm, site.alpha)

    @cache
    def layer(first_alike: int, is_mixture: bool, window: int | None) -> LayerSpec:
        branches = (
            branch(name, is_mixture and name == "ffn", window if name == "attn" else None) for name in names
        )
        return LayerSpec(
            depth, tuple(SublayerSpec(each, connection(each.name, first_alike)) for each in branches)
        )

    changes = {0, int(rule.gentle_first_layer), depth.layers}
    changes |= {bound for first in firsts for bound in (first // len(names), -(-first // len(names)))}
    of_rules = sorted(bound for bound in changes if bound <= depth.layers)
    of_mixtures = mixtures[:1] if mixtures.step == 1 else (*mixtures, *(number + 1 for number in mixtures))

    def layer_at(number: int) -> LayerSpec:
        first_alike = of_rules[bisect_right(of_rules, number) - 1]
        return layer(first_alike, number in mixtures, site.config.window_of(depth.stack, number))

    bounds = sorted({*of_rules, *of_mixtures, *site.config.window_changes(depth)})
    return [(range(start, stop), layer_at(start)) for start, stop in pairwise(bounds)]


def runs_within(runs: Sequence[tuple[range, T]], numbers: range) -> Iterator[tuple[range, T]]:
    """Yields the parts of a stack's ascending `runs` that hold the layers with these numbers."""
    for index in range(bisect_right(runs, numbers.start, key=lambda run: run[0].stop), len(runs)):
        run, layer = runs[index]
        if not (shared := range(max(run.start, numbers.start), min(run.stop, numbers.stop))):
            return
        yield shared, layer
