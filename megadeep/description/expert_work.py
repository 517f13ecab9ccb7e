"""What a mixture's passes launch and keep, in the order of model/experts/passes.py.

Every expert is taken to get the same number of tokens. So a rank gets as many rows as it sends.
"""

from typing import NamedTuple

from megadeep.config.model import ModelConfig
from megadeep.description import kernels
from megadeep.description.kernels import moving
from megadeep.description.work import Exchange, HostWait, Kernel, Passes, Work, Workload

Kernels = tuple[Kernel, ...]


class Trained(NamedTuple):
    """Which weights need a gradient. `train.freeze` must treat all routed experts alike."""

    router: bool
    up: bool
    down: bool
    shared_up: bool
    shared_down: bool


class Projection(NamedTuple):
    """The kernels of one linear layer of the experts."""

    product: Kernels = ()  # for its output, and again for its input's gradient
    of_weight: Kernels = ()


def has_grouped_gemm(load: Workload, config: ModelConfig) -> bool:
    """Whether one kernel multiplies for all experts: the rules of `compat.why_no_grouped_mm` on an H100."""
    assert config.experts is not None
    tensor, expert = load.layout.size("tensor"), load.layout.size("expert")
    is_aligned = config.hidden % 8 == config.expert_width % (8 * tensor) == 0
    return load.on_gpu and load.bf16 and is_aligned and config.experts.count // expert < 1024


def host_needs_sizes(load: Workload, config: ModelConfig) -> bool:
    """For the all-to-alls, or for a loop over the experts."""
    return load.layout.size("expert") > 1 or not has_grouped_gemm(load, config)


class MixtureWork:
    def __init__(self, load: Workload, config: ModelConfig, trained: Trained) -> None:
        assert config.experts is not None
        self.load, self.config, self.experts, self.trained = load, config, config.experts, trained
        self.ranks, self.rows = load.layout.size("expert"), load.tokens * self.experts.active
        self.held = self.experts.count // self.ranks
        self.width = load.share(config.expert_width)
        self.shared_width = load.share(self.experts.shared * config.expert_width)
        self.raising = 2 if config.activation == "swiglu" else 1  # values before the activation for one after
        self.row_bytes = load.gemm_bytes * config.hidden

    def passes(self) -> Passes:
        load, trained, hidden = self.load, self.trained, self.config.hidden
        up = self._grouped(hidden, self.raising * self.width, trained.up)
        down = self._grouped(self.width, hidden, trained.down)
        shared_up = self._shared(hidden, self.raising * self.shared_width, trained.shared_up)
        shared_down = self._shared(self.shared_width, hidden, trained.shared_down)
        activation = self._activation(self.experts.active * self.width)
        shared_activation = self._activation(self.shared_width)
        bias, router, resort = self._bias(), self._router(), self._resort()
        scatter = self._permutation("scatter", self.rows + load.tokens)
        size, is_shared = self.row_bytes * load.tokens, bool(self.experts.shared)
        gather: Work = (Exchange("all-gather", ("tensor",), size),) * load.splits_tokens
        reduce = kernels.summed_into_stream(load, size).forward

        forward = *gather, *router.forward, *self._planning(), *scatter, *self._wait()
        forward += self._all_to_all(shared_up.product, self._placing()), *resort
        forward += *up.product, *bias.forward, *activation.forward, *down.product, *resort
        forward += (self._all_to_all(shared_activation.forward, shared_down.product),)
        forward += *self._permutation("gather", self.rows + load.tokens * (1 + is_shared)), *reduce

        of_shared = *shared_down.product, *shared_activation.backward, *shared_up.product
        of_shared += *shared_down.of_weight, *shared_up.of_weight, *moving("add", 3 * size, is_shared)
        backward = *gather, *gather, *self._permutation("gather's gradients", 2 * self.rows + load.tokens)
        backward += self._all_to_all(router.backward, of_shared), *resort
        backward += *down.product, *activation.backward, *up.product, *resort
        again = scatter * (trained.up and not self._keeps_rows)
        backward += (self._all_to_all(down.of_weight, again, up.of_weight, bias.backward),)
        backward += *self._permutation("gather", self.rows + 2 * load.tokens), *reduce
        return Passes(forward, backward)

    def saved(self) -> int:
        """The routes, what the activations read, and the experts' outputs and maybe inputs."""
        load = self.load
        rows = self.rows * (1 + self._keeps_rows)
        raised = self.raising * (self.rows * self.width + load.tokens * self.shared_width)
        routes = 4 * ((load.tokens + 1) * self.experts.count + 3 * self.rows)
        return self.row_bytes * rows + load.gemm_bytes * raised + routes

    def deferred(self) -> int:
        """The operands of the weights' gradients."""
        trained, hidden = self.trained, self.config.hidden
        of_rows = trained.up * (hidden + self.raising * self.width) + trained.down * (hidden + self.width)
        of_tokens = trained.router * self.experts.count + hidden * (trained.router or trained.shared_up)
        of_tokens += trained.shared_up * self.raising * self.shared_width
        of_tokens += trained.shared_down * (hidden + self.shared_width)
        return self.load.gemm_bytes * (self.rows * of_rows + self.load.tokens * of_tokens)

    @property
    def _keeps_rows(self) -> bool:
        return self.ranks > 1 and self.trained.up

    def _router(self) -> Passes:
        """Its forward GEMM is in fp32."""
        load, hidden, count = self.load, self.config.hidden, self.experts.count
        logits, copies = 4 * load.tokens * count, 1 if load.native else 5
        forward = moving("cast", 6 * load.tokens * hidden, load.bf16, vectorised=False)
        forward += (kernels.gemm(load.tokens, hidden, count, bf16=False),)
        forward += moving("route", logits + 24 * self.rows, 3) * copies
        backward = moving("logits' gradient", 2 * logits + 12 * self.rows) * copies
        backward += moving("cast", 3 * logits // 2 + 6 * count * hidden, 2 * load.bf16, vectorised=False)
        gemms = kernels.linear(load, hidden, count, [count] * self.trained.router)
        losses = moving("router's loss", 24 * logits, 12, vectorised=False) * len(self.experts.losses)
        return Passes(forward + losses, backward + gemms.backward + losses)

    def _grouped(self, inputs: int, outputs: int, trains: bool) -> Projection:
        """A grouped GEMM runs no faster than a GEMM of one expert's rows would."""
        load, held, per_expert = self.load, self.held, -(-self.rows // self.held)
        one = kernels.gemm(per_expert, inputs, outputs, load.bf16)
        if not has_grouped_gemm(load, self.config):
            of_weight = kernels.gemm(per_expert, inputs, outputs, load.bf16, 8)._replace(deferrable=True)
            return Projection((one,) * held, (of_weight,) * held * trains)
        product = one._replace(moved=held * one.moved, flops=2 * self.rows * inputs * outputs)
        # It cannot add into fp32, so a second kernel does.
        elements = held * inputs * outputs
        adding = moving("add", 10 * elements) if load.native else moving("add", 14 * elements, 5, False)
        return Projection((product,), tuple(k._replace(deferrable=True) for k in (product, *adding)) * trains)

    def _shared(self, inputs: int, outputs: int, trains: bool) -> Projection:
        if not self.experts.shared:
            return Projection()
        product, *of_weight = _only_kernels(
            kernels.linear(self.load, inputs, outputs, [outputs] * trains).backward
        )
        return Projection((product,), tuple(of_weight))

    def _activation(self, width: int) -> Passes:
        values = (self.raising + 1) * width
        return kernels.elementwise("activation", self.load, values, 2 * values)

    def _bias(self) -> Passes:
        """A GEMM with a one-hot matrix gives each row its expert's bias, and another sums the gradients."""
        if not self.config.bias:
            return Passes()
        load, raised = self.load, self.raising * self.width
        one_hot = moving("one-hot", (6 + load.gemm_bytes) * self.rows * self.held, 6, vectorised=False)
        product = kernels.gemm(self.rows, self.held, raised, load.bf16)
        adding = moving("add", 3 * load.gemm_bytes * self.rows * raised)
        of_shared = moving("bias", 0, bool(self.experts.shared))
        return Passes((*one_hot, product, *adding), (*one_hot, product, *of_shared))

    def _permutation(self, name: str, rows: int) -> Kernels:
        """A kernel that reads and writes so many rows. PyTorch would take several, in fp32."""
        if self.load.native:
            return moving(name, self.row_bytes * rows)
        return moving(name, 5 * self.row_bytes * rows, 5, vectorised=False)

    def _resort(self) -> Kernels:
        """Rows travel rank by rank, and the GEMMs need them expert by expert."""
        return self._permutation("sort", 2 * self.rows) * (self.ranks > 1 and self.held > 1)

    def _planning(self) -> Work:
        """The ranks tell each other how many rows each expert gets."""
        counts: Work = (Exchange("all-to-all", ("expert",), 4 * self.experts.count),)
        return moving("counts", 0, 3) + counts + moving("counts", 0, 6) if self.ranks > 1 else ()

    def _placing(self) -> Kernels:
        return moving("places", 48 * self.rows, 4) * (self.ranks > 1 and self.held > 1)

    def _wait(self) -> Work:
        return (HostWait("the experts' rows"),) * host_needs_sizes(self.load, self.config)

    def _all_to_all(self, *beside: Work) -> Exchange:
        return Exchange("all-to-all", ("expert",), self.row_bytes * self.rows, _only_kernels(sum(beside, ())))


def _only_kernels(work: Work) -> Kernels:
    return tuple(each for each in work if isinstance(each, Kernel))
