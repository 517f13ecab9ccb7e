"""Describes a sublayer's connection to several residual streams. docs/streams.md has the equations."""

from dataclasses import dataclass

from megadeep.description.kernels import moving, plain_norm
from megadeep.description.sublayer import ConnectionSpec
from megadeep.description.tensors import TensorSpec, Turn, norm_tensors
from megadeep.description.work import Kernel, Passes, Workload
from megadeep.multipliers import Influence


@dataclass(frozen=True, eq=False)
class StreamsConnectionSpec(ConnectionSpec):
    """F reads a weighted sum of the streams, and a share of its output is added to each."""

    position: int  # among the sublayers of its layer
    sublayers: int  # in a layer

    @property
    def norms_streams(self) -> bool:
        """Whether each stream has a norm after the write. Otherwise the weighted sum has one."""
        return self.site.rule.stream_norm is not None

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, config = self.name, self.site.config
        turn = Turn(self.position, self.sublayers)
        read = TensorSpec(f"{name}_read.weight", (config.streams,), "read", one_hot=turn)
        write = TensorSpec(f"{name}_write.weight", (config.streams,), "write", mean=1.0)
        if self.norms_streams:
            return read, write, *norm_tensors(f"{name}_norm", "stream_norm", config, config.stream_width)
        return read, write, *norm_tensors(f"{name}_norm", "input_norm", config)

    def influences(self) -> dict[str, Influence]:
        """A share scales the branch's input or its output, and so moves it by the branch's own size."""
        return {"stream_shares": Influence(self.site.beta**2)}

    def passes(self, load: Workload) -> Passes:
        """Under the fused op, this sublayer's write and the next one's read are one kernel."""
        config, size = self.site.config, load.gemm_bytes
        row, streams = load.held_tokens * config.hidden, load.held_tokens * config.stream_width
        if not load.native:
            sums = Passes(moving("mix", 40 * streams, 5, False), moving("mix", 64 * streams, 10, False))
            return sums + plain_norm(config.norm, streams if self.norms_streams else row)

        def fused(forward: int, backward: int) -> Passes:
            return Passes(*((Kernel("mix streams", "", "norm", moved),) for moved in (forward, backward)))

        read, is_last = size * row * (1 if self.norms_streams else 2), self.position == self.sublayers - 1
        then_read, update = 0 if is_last else read, size * row * (config.bias or config.dropout > 0)
        recomputed = (4 + size) * streams * (self.norms_streams or not is_last)
        passes = fused(
            8 * streams + size * row + update + then_read,
            4 * streams + recomputed + size * row * (2 + self.position) + then_read,
        )
        if self.position == 0:
            passes += fused((4 + 2 * load.bf16) * streams + read, (8 + size) * streams + read)
        return passes

    def saved(self, load: Workload) -> int:
        """The fused op keeps the streams once for each layer. PyTorch keeps them for every step."""
        config, size = self.site.config, load.gemm_bytes
        normalized = config.stream_width if self.norms_streams else config.hidden
        statistics = 8 * normalized // config.hidden
        if load.compiled:  # At most the streams, and what their norms make of them, in fp32.
            return load.held_tokens * (4 * (config.stream_width + normalized) + statistics)
        if load.native:
            rows = config.streams * (self.position == 0) + 1 + (not self.norms_streams)
            return load.held_tokens * (size * rows * config.hidden + statistics)
        by_norm = 4 * normalized * (1 + (self.norms_streams or config.norm == "rmsnorm"))
        by_sums = 4 * config.stream_width + (4 + (config.dropout > 0)) * config.hidden
        return load.held_tokens * (by_norm + by_sums + statistics)
