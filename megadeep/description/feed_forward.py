"""The description of the built-in feed-forward."""

from dataclasses import dataclass

from megadeep.description.sublayer import Flops, PartSpec
from megadeep.description.tensors import TensorSpec
from megadeep.multipliers import Influence, Stack, projection


@dataclass(frozen=True, eq=False)
class FeedForwardSpec(PartSpec):
    @property
    def is_gated(self) -> bool:
        return self.site.config.activation == "swiglu"

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, site, width = self.name, self.site, self.site.config.ffn_width
        gate = site.from_stream(name, "gate", width) if self.is_gated else ()
        return site.from_stream(name, "up", width) + gate + site.to_stream(name, "down", width)

    def flops(self) -> Flops:
        return Flops(2 * sum(tensor.numel for tensor in self.tensors if tensor.kind == "matrix"))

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
