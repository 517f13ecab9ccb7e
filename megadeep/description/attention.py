"""The description of the built-in self-attention and cross-attention."""

from dataclasses import dataclass

from megadeep.description import kernels
from megadeep.description.context import SplitAttention
from megadeep.description.context_work import HeadsWork, KeysWork, Scores
from megadeep.description.sublayer import Flops, PartSpec
from megadeep.description.tensors import TensorSpec, norm_tensors
from megadeep.description.work import Exchange, Passes, Workload
from megadeep.multipliers import Influence, Stack, projection

_FLASH_WIDTHS = range(8, 193, 8)


@dataclass(frozen=True, eq=False)
class SelfAttentionSpec(PartSpec):
    window: int | None = None

    takes_fp8 = True

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, site, config = self.name, self.site, self.site.config
        tensors = site.from_stream(name, "q", config.attention_width)
        tensors += site.from_stream(name, "k", config.key_width) + site.from_stream(
            name, "v", config.key_width
        )
        for role, width in (("q_norm", config.attention_width), ("k_norm", config.key_width)):
            if config.qk_norm == "all-heads":
                whole = norm_tensors(f"{name}.{role}", role, config, width)
                tensors += tuple(each._replace(split="rows") for each in whole)
            elif config.qk_norm:
                tensors += norm_tensors(f"{name}.{role}", role, config, config.head_width)
        return tensors + site.to_stream(name, "out", config.attention_width)

    def flops(self) -> Flops:
        config = self.site.config
        return Flops(
            4 * config.hidden * (config.attention_width + config.key_width), 4 * config.attention_width
        )

    def influences(self) -> dict[str, Influence]:
        stack = self.site.stack
        return attention_influences(self.name, stack, stack.reads, bool(self.site.config.qk_norm))

    def passes(self, load: Workload) -> Passes:
        passes = kernels.from_stream(load, self.with_roles("q", "k", "v"))
        if self.site.config.positions == "rope":
            passes += kernels.elementwise("rotation", load, 2 * sum(self._widths(load)), 0)
        return passes + self._after_projections(load, causal=self.site.depth.stack == "decoder")

    def saved(self, load: Workload) -> int:
        """The bytes saved for backward: the input, the queries, keys and values, and the heads' output."""
        config, narrow, (queries, keys) = self.site.config, load.gemm_bytes, self._widths(load)
        split = self._split(load)
        values = 2 * (queries + keys * (split.split.key_copies if isinstance(split, HeadsWork) else 1))
        # On context ranks, the kernel and the projection each keep the output for other rows.
        if isinstance(split, KeysWork):
            size = narrow * (values + queries * split.by_offsets)
        elif not load.on_gpu and not load.native and load.bf16:  # It runs on fp32 copies.
            size = 4 * values + narrow * queries
        else:
            repeats_keys = load.on_gpu and keys < queries and (self._needs_mask() or not load.bf16)
            size = narrow * (values + 2 * queries * repeats_keys + queries * bool(split))
        size += 4 * (queries + keys) * bool(config.qk_norm)
        return load.tokens * size + kernels.saved_input(load, self.site) * self._needs_input(load)

    def deferred(self, load: Workload) -> int:
        return kernels.deferred_operands(load, self.with_roles("q", "k", "v"), self.with_roles("out"))

    def temporaries(self, load: Workload) -> int:
        return split.temporaries() if (split := self._split(load)) else 0

    def reads_tokens(self, load: Workload) -> bool:
        """To find the documents or the padding, from which the sizes of the transfers follow."""
        return isinstance(self._split(load), KeysWork) and self.site.config.is_masked(self.site.depth)

    def _needs_input(self, load: Workload) -> bool:
        return kernels.needs_input(load, self.with_roles("q", "k", "v"))

    def _split(self, load: Workload) -> HeadsWork | KeysWork | None:
        """How the context ranks compute it, if there are several."""
        if (ranks := load.layout.context) == 1:
            return None
        config, scores = self.site.config, self._scores(load, self.site.depth.stack == "decoder")
        heads = load.share(config.heads), load.share(config.key_heads)
        split = SplitAttention(ranks, load.tokens, load.seq_len, *heads, self.window)
        kind = HeadsWork if split.transport == "heads" else KeysWork
        return kind(load, split, config.head_width, scores, self._takes_offsets(load))

    def _scores(self, load: Workload, causal: bool) -> Scores:
        """A mask tensor hides the pairs between documents, but saves no work."""
        return Scores(causal, self.window, load.document_length if self._takes_offsets(load) else None)

    def _takes_offsets(self, load: Workload) -> bool:
        return load.on_gpu and load.bf16 and self.site.config.head_width in _FLASH_WIDTHS

    def _widths(self, load: Workload) -> tuple[int, int]:
        """The widths of one tensor rank's queries and keys."""
        return load.share(self.site.config.attention_width), load.share(self.site.config.key_width)

    def _needs_mask(self) -> bool:
        """Whether attention needs a mask tensor even in bf16.

        A decoder's bf16 kernel can take the documents' offsets in place of a mask.
        """
        config, depth = self.site.config, self.site.depth
        by_offsets = depth.stack == "decoder" and config.head_width in _FLASH_WIDTHS
        return (config.is_masked(depth) or bool(self.window)) and not by_offsets

    def _after_projections(self, load: Workload, causal: bool) -> Passes:
        config, (queries, keys) = self.site.config, self._widths(load)
        packed = 2 * (queries + 2 * keys)
        if split := self._split(load):  # It packs the gradients itself, and PyTorch sums the biases'.
            passes = kernels.elementwise("rotation", load, 0, packed * (config.positions == "rope"))
            of_biases = kernels.moving("sum", load.gemm_bytes * load.tokens * packed // 2, config.bias, False)
            passes += Passes(backward=of_biases) + split.passes()
        else:
            flops = 4 * self._scores(load, causal).of(load) * queries
            passes = kernels.attention(load, flops, 2 * (queries + keys), config.head_width)
            passes += kernels.elementwise("pack gradients", load, 0, packed)
        if config.qk_norm:  # Their results are packed again, as are their gradients.
            packing = kernels.moving("pack", load.gemm_bytes * load.tokens * packed, 1, False)
            passes += Passes(packing, packing) + kernels.plain_norm(config.norm, load.tokens * queries)
            passes += kernels.plain_norm(config.norm, load.tokens * keys)
        if config.qk_norm == "all-heads":  # Each norm sums its statistics over the tensor ranks.
            summing = (Exchange("all-reduce", ("tensor",), 4 * load.tokens),)
            passes += Passes(summing, summing) * (4 if config.norm == "layernorm" else 2)
        passes += Passes(backward=kernels.recomputed_input(load, self.site) * self._needs_input(load))
        # A row of the heads' output, or of the packed gradients, comes from many blocks of a kernel.
        casts = (kernels.fp8_cast(load, load.tokens * width) for width in (queries, queries + 2 * keys))
        passes += Passes(*casts) + kernels.fp8_stream_casts(load, self.site)
        return passes + kernels.to_stream(load, self.with_roles("out"))


@dataclass(frozen=True, eq=False)
class CrossAttentionSpec(SelfAttentionSpec):
    """Describes cross-attention: self-attention's tensors, with keys and values from the encoder."""

    def flops(self) -> Flops:
        config = self.site.config
        return Flops(
            per_token=4 * config.hidden * config.attention_width,
            per_source_token=4 * config.hidden * config.key_width,
            per_source_score=4 * config.attention_width,
        )

    def influences(self) -> dict[str, Influence]:
        return attention_influences(self.name, self.site.stack, 1.0, bool(self.site.config.qk_norm))

    def passes(self, load: Workload) -> Passes:
        # The encoder's output is on every tensor rank already, so the keys and values need no collective.
        passes = kernels.from_stream(load, self.with_roles("q"))
        passes += kernels.packed_linear(load, self.with_roles("k", "v"))
        passes += Passes(
            kernels.fp8_cast(load, load.tokens * self.site.config.hidden), kernels.fp8_cast(load, 0)
        )
        summing = kernels.moving("encoder's gradient", 18 * load.tokens * self.site.config.hidden, 3, False)
        # PyTorch packs the three gradients, and reads them once more for the biases'.
        queries, keys = self._widths(load)
        moved = (2 + self.site.config.bias) * load.gemm_bytes * load.tokens * (queries + 2 * keys)
        passes += Passes(backward=kernels.moving("pack gradients", moved, 3) + summing)
        return passes + self._after_projections(load, causal=False)

    def _needs_input(self, load: Workload) -> bool:
        return kernels.needs_input(load, self.with_roles("q"))

    def _needs_mask(self) -> bool:
        return True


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
