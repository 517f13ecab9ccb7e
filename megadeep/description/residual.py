"""The description of a built-in residual connection."""

from dataclasses import dataclass

from megadeep.description.kernels import moving, plain_norm
from megadeep.description.sublayer import ConnectionSpec
from megadeep.description.tensors import TensorSpec, norm_tensors
from megadeep.description.work import Kernel, Passes, Workload
from megadeep.rules import StreamNorm


@dataclass(frozen=True, eq=False)
class NormConnectionSpec(ConnectionSpec):
    """N(α·x + F(x)), α·N(x) + F(x) or x + F(x), where F may read x through a norm of its own."""

    stream_norm: StreamNorm | None
    alpha: float

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, rule, config = self.name, self.site.rule, self.site.config
        input_name = f"{name}_input_norm" if rule.stream_norm else f"{name}_norm"
        of_input = norm_tensors(input_name, "input_norm", config) if rule.input_norm else ()
        return of_input + (norm_tensors(f"{name}_norm", "stream_norm", config) if self.stream_norm else ())

    def passes(self, load: Workload) -> Passes:
        config, input_norm = self.site.config, self.site.rule.input_norm
        elements = load.held_tokens * config.hidden
        if self._is_fused(load):
            forward, backward = (8 + 3 * load.gemm_bytes + casts for casts in self.site.casts_in_norm(load))
            # A norm that saves its output does not write the normalised rows.
            forward -= load.gemm_bytes * (self.site.input_source(load) == "shared")
            fused = ((Kernel("add and norm", "", "norm", elements * size),) for size in (forward, backward))
            return Passes(*fused) + plain_norm(config.norm, elements) * input_norm
        adds = moving("add", 20 * elements, 2, False)
        return Passes(adds, adds) + plain_norm(config.norm, elements) * (input_norm + bool(self.stream_norm))

    def saved(self, load: Workload) -> int:
        """What the norms keep, with their statistics, and dropout's mask where no kernel draws it again."""
        config, fused = self.site.config, self._is_fused(load)
        by_pytorch = 8 if config.norm == "rmsnorm" else 4  # An RMSNorm keeps its scaled input too.
        size = by_pytorch * self.site.rule.input_norm + (config.dropout > 0 and not fused)
        if self.stream_norm == "sum":
            size += load.gemm_bytes if fused else by_pytorch
        elif self.stream_norm == "skip":  # In fp32, the norm and the branch keep the same input.
            size += (4 if fused else by_pytorch) - 4 * (not load.bf16)
        return load.held_tokens * (config.hidden * size + 8)

    def _is_fused(self, load: Workload) -> bool:
        return load.native and self.stream_norm is not None
