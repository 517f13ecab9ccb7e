"""The description of the built-in feed-forward."""

from dataclasses import dataclass

from megadeep.description import kernels
from megadeep.description.sublayer import Flops, PartSpec
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Passes, Workload
from megadeep.multipliers import Influence, Stack, projection

# Under selective recomputation, the feed-forward of every n-th layer runs its first GEMM again. That GEMM is
# about an eighth of a layer's time, and its output over a third of the layer's activations.
RECOMPUTES_UP_EVERY = 4


@dataclass(frozen=True, eq=False)
class FeedForwardSpec(PartSpec):
    takes_fp8 = True

    @property
    def is_gated(self) -> bool:
        return self.site.config.activation == "swiglu"

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, site, width = self.name, self.site, self.site.config.ffn_width
        gate = site.from_stream(name, "gate", width) if self.is_gated else ()
        return site.from_stream(name, "up", width) + gate + site.to_stream(name, "down", width)

    def flops(self) -> Flops:
        return Flops(2 * sum(tensor.numel for tensor in self.tensors if tensor.kind == "matrix"))

    def passes(self, load: Workload) -> Passes:
        passes = self._activation(load) + kernels.fp8_stream_casts(load, self.site)
        up = kernels.from_stream(load, self.with_roles("up", "gate"))
        of_input = kernels.recomputed_input(load, self.site)
        cast = kernels.fp8_cast(load, load.tokens * self.site.config.hidden)
        again = (*of_input, *cast, *up.forward) * load.recomputes_up + of_input * self._needs_input(load)
        passes += Passes(backward=again) + up
        return passes + kernels.to_stream(load, self.with_roles("down"))

    def saved(self, load: Workload) -> int:
        """The bytes saved for backward: the feed-forward's input, and the activation's input."""
        if load.recomputes_up:
            return kernels.saved_input(load, self.site)
        of_activation = load.gemm_bytes * load.tokens * self._raised(load)
        return kernels.saved_input(load, self.site) * self._needs_input(load) + of_activation

    def deferred(self, load: Workload) -> int:
        return kernels.deferred_operands(load, self.with_roles("up", "gate"), self.with_roles("down"))

    def _activation(self, load: Workload) -> Passes:
        """Its backward pass also computes its output again."""
        raised, width = self._raised(load), load.share(self.site.config.ffn_width)
        if load.fp8 and load.native:  # It writes its output only in FP8, and its gradient in FP8 as well.
            moved = 2 * raised + width, 5 * raised + 4 * width
            return Passes(*(kernels.moving("activation", load.tokens * each) for each in moved))
        casts = Passes(*(kernels.fp8_cast(load, load.tokens * each) for each in (width, raised)))
        return kernels.elementwise("activation", load, raised + width, 2 * (raised + width)) + casts

    def _needs_input(self, load: Workload) -> bool:
        return kernels.needs_input(load, self.with_roles("up", "gate"))

    def _raised(self, load: Workload) -> int:
        """The values that the activation reads for each token, on one tensor rank."""
        return load.share(self.site.config.ffn_width) * (2 if self.is_gated else 1)

    def influences(self) -> dict[str, Influence]:
        return feed_forward_influences(self.name, self.site.stack, self.is_gated)


def feed_forward_influences(name: str, stack: Stack, gated: bool) -> dict[str, Influence]:
    gain, reads = stack.gain, stack.reads
    up, gate = reads * gain("up"), reads * gain("gate") if gated else 1.0
    muon = {role: stack.muon_pair_rate(reads) * gain(role) / stack.beta for role in ("up", "down")}
    # `up` must leave the activation's linear range, and `down` is what drowns a normalised stream.
    found = projection(f"{name}.up", reads, gate * gain("down"), muon["up"], adamw_share=2.0)
    if gated:
        found |= projection(f"{name}.gate", reads, up * gain("down"), muon_rate=1 / reads)
    return found | projection(f"{name}.down", up * gate, 1.0, muon["down"], adamw_share=1 / 8)
