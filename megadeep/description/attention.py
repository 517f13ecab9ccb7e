"""The description of the built-in self-attention and cross-attention."""

from dataclasses import dataclass

from megadeep.description.sublayer import Flops, PartSpec
from megadeep.description.tensors import TensorSpec, norm_tensors
from megadeep.multipliers import Influence, Stack, projection


@dataclass(frozen=True, eq=False)
class SelfAttentionSpec(PartSpec):
    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, site, config = self.name, self.site, self.site.config
        tensors = site.from_stream(name, "q", config.attention_width)
        tensors += site.from_stream(name, "k", config.key_width) + site.from_stream(
            name, "v", config.key_width
        )
        for role in ("q_norm", "k_norm") if config.qk_norm else ():
            tensors += norm_tensors(f"{name}.{role}", role, config, config.head_width)
        return tensors + site.to_stream(name, "out", config.attention_width)

    def flops(self) -> Flops:
        config = self.site.config
        return Flops(
            4 * config.hidden * (config.attention_width + config.key_width), 4 * config.attention_width
        )

    def influences(self) -> dict[str, Influence]:
        stack = self.site.stack
        return attention_influences(self.name, stack, stack.reads, self.site.config.qk_norm)


@dataclass(frozen=True, eq=False)
class CrossAttentionSpec(SelfAttentionSpec):
    """It has the same tensors, but makes its keys and values from the encoder's output."""

    def flops(self) -> Flops:
        config = self.site.config
        return Flops(
            per_token=4 * config.hidden * config.attention_width,
            per_source_token=4 * config.hidden * config.key_width,
            per_source_score=4 * config.attention_width,
        )

    def influences(self) -> dict[str, Influence]:
        return attention_influences(self.name, self.site.stack, 1.0, self.site.config.qk_norm)


def attention_influences(name: str, stack: Stack, source: float, qk_norm: bool) -> dict[str, Influence]:
    """`source` is the size of the values that keys and values are made from."""
    gain, reads, pair = stack.gain, stack.reads, stack.muon_pair_rate(source)
    q, k, v = reads * gain("q"), source * gain("k"), source * gain("v")
    output = v * gain("out")
    found = projection(f"{name}.q", reads, output / q if qk_norm else output * k, muon_rate=1 / reads)
    found |= projection(f"{name}.k", source, output / k if qk_norm else output * q, muon_rate=1 / source)
    found |= projection(f"{name}.v", source, gain("out"), muon_rate=pair)
    # A branch's last matrix is what drowns a normalised stream in one vector for all tokens.
    found |= projection(f"{name}.out", v, 1.0, muon_rate=pair, adamw_share=1 / 8)
    return found | {f"{name}.{role}": Influence(output) for role in ("q_norm", "k_norm") if qk_norm}
