"""The description of a built-in residual connection."""

from dataclasses import dataclass

from megadeep.description.sublayer import ConnectionSpec
from megadeep.description.tensors import TensorSpec, norm_tensors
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
