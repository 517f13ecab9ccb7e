"""The `model` section."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from megadeep.config.experts import FREE_EXPERT_KEYS, ExpertsConfig
from megadeep.config.section import (
    ClassName,
    NonNegative,
    Number,
    Options,
    Positive,
    Section,
    choices,
    one_of_or_own,
)
from megadeep.rules import DEFAULT_EPS, RULES, Arch, BetaPlacement, Depth, StackName, stack_depths

MAX_LAYERS = 1_000_000
MAX_STREAMS = 64
_RULES_WITH_STREAMS = ("deepnorm", "pre-ln")
WINDOW_KEYS = ("window", "full_attention_every", "full_attention_first")
# Settings that the same weights can go on under.
FREE_KEYS = {
    "dropout",
    "embedding_gradient",
    "attend_across_documents",
    *WINDOW_KEYS,
    "rope_base",
    "rope_scaling",
    "options",
}
PositiveNumber = Annotated[Number, Field(gt=0)]
_HEAD_WIDTHS = {128: 16, 64: 4, 32: 4, 16: 1}  # each with the least number of heads that it is chosen for
_SIZES: TypeAdapter[tuple[int, int | None]] = TypeAdapter(tuple[Positive, Positive | None])


def _check_qk_norm(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("must be true, false or all-heads") from None


class RopeScaling(Section):
    type: Literal["linear", "yarn", "llama3"]
    factor: Number = Field(ge=1)
    original_length: Positive | None = None

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.type != "linear" and self.original_length is None:
            raise ValueError(f"{self.type} needs original_length, the data.seq_len that the model trained at")
        return self


class ModelConfig(Section):
    arch: Arch = Field("decoder", description="The model family.")
    layers: Positive = Field(
        le=MAX_LAYERS,
        description="The model's depth, over all pipeline stages. In an encoder-decoder, the decoder's "
        "depth.",
    )
    encoder_layers: NonNegative = Field(0, le=MAX_LAYERS, description="Encoder layers of an encoder-decoder.")
    hidden: Positive = Field(description="The hidden dimension: the width of the residual stream.")
    heads: Positive = Field(description="The number of attention heads.")
    kv_heads: Positive | None = Field(
        None, description="Key and value heads, for grouped-query attention; null: `model.heads`."
    )
    head_dim: Positive | None = Field(
        None, description="The width of a head; null: `model.hidden` / `model.heads`."
    )
    ffn_hidden: Positive | None = Field(None, description="Feed-forward width; null: from `model.ffn_ratio`.")
    ffn_ratio: Number = Field(
        4.0, gt=0, le=1024, description="The feed-forward width as a multiple of `model.hidden`."
    )
    activation: Literal["gelu", "gelu-tanh", "relu", "swiglu"] = Field(
        "gelu", description="Feed-forward activation. gelu-tanh is GPT-2's approximation."
    )
    experts: ExpertsConfig | None = Field(
        None,
        description="Makes the feed-forwards [mixtures of experts](experts.md). Give at least "
        "`{count, active}`; [the next table](#modelexperts) has all keys.",
    )
    positions: Literal["learned", "rope"] = Field(
        "learned", description="Position encoding: a learned table, or rotary (RoPE)."
    )
    rope_base: Number = Field(10_000.0, gt=1, description="Base of the rotary wavelengths.")
    rope_scaling: RopeScaling | None = Field(
        None,
        description="Stretches the rotary wavelengths for a [longer context](phases.md#a-longer-context). "
        "Give `{type, factor, original_length}`, where `type` is linear, yarn or llama3.",
    )
    norm: Literal["layernorm", "rmsnorm"] = Field(
        "layernorm", description="The kind of every norm in the model."
    )
    norm_eps: PositiveNumber | None = Field(
        None, description="The norms' epsilon; null: the residual rule's default."
    )
    bias: bool = Field(True, description="Whether the linear layers and LayerNorms have biases.")
    qk_norm: Annotated[bool | Literal["all-heads"], WrapValidator(_check_qk_norm)] = Field(
        False,
        description="Whether each head's queries and keys are normalised, before RoPE. `all-heads` "
        "normalises a token's heads together, as OLMoE does.",
    )
    embed_norm: bool | None = Field(
        None,
        description="Whether the embeddings are normalised; null: true, unless `model.arch` is `decoder`.",
    )
    residual: Annotated[str, AfterValidator(one_of_or_own(*RULES))] = Field(
        "deepnorm",
        description=f"The residual rule: {choices(*RULES)}, or your own `megadeep.Rule` as "
        "`package.module:Class`.",
    )
    streams: Positive = Field(
        1,
        le=MAX_STREAMS,
        description="The number of [residual streams](streams.md), each `model.hidden` wide and with token "
        "embeddings of its own. More than one needs `deepnorm` or `pre-ln`.",
    )
    alpha: PositiveNumber | None = Field(
        None, description="α, the weight of the skip connection; null: from the residual rule and the depth."
    )
    beta: PositiveNumber | None = Field(
        None,
        description="β, the gain of the branches' initial weights; null: from the rule and the depth.",
    )
    beta_placement: BetaPlacement = Field(
        "published",
        description="Where β scales the feed-forward's initial weights. `published` scales each matrix by β, "
        "and `output` scales only the last one (`down`), by β².",
    )
    init_std: PositiveNumber | None = Field(
        None,
        description="If set, Megatron-LM's initialisation replaces the rule's. Weights are normal with this "
        "standard deviation, divided by √(2 × layers) for the output projections `out` and `down`.",
    )
    dropout: Number = Field(
        0.0, ge=0, lt=1, description="Dropout probability, on the embeddings and on every branch's output."
    )
    tie_embeddings: bool = Field(
        True, description="Whether the output head shares the token embedding's weight."
    )
    vocab_size: Positive | None = Field(
        None, description="Token ids in the vocabulary; null: from the tokenizer or the data."
    )
    attend_across_documents: bool = Field(
        True, description="Whether a token may attend to other documents that are packed into its sequence."
    )
    window: Positive | None = Field(
        None,
        description="A [sliding window](long-context.md#sliding-windows) for a decoder: the tokens that "
        "attention sees, the query's own included; null: all earlier tokens.",
    )
    full_attention_every: Annotated[int, Field(ge=2)] | None = Field(
        None, description="Every n-th layer has no window. With 4, those are layers 3, 7, 11 and so on."
    )
    full_attention_first: NonNegative = Field(
        0, description="So many layers at the start have no window, like Qwen2's `max_window_layers`."
    )
    embedding_gradient: Number = Field(
        1.0,
        ge=0,
        le=1,
        description="A factor on the gradient that the first layer sends to the token embedding.",
    )
    attention_class: ClassName | None = Field(
        None, description="Your own self-attention module, as `package.module:Class`; null: the built-in one."
    )
    ffn_class: ClassName | None = Field(
        None, description="Your own feed-forward module, as `package.module:Class`; null: the built-in one."
    )
    options: Options = Field(
        default_factory=dict, description="Arguments for your own classes, which read `config.options`."
    )

    @model_validator(mode="before")
    @classmethod
    def _derive_heads(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("heads") is not None:
            return keys
        hidden, width = keys.get("hidden"), keys.get("head_dim")
        try:
            hidden, width = _SIZES.validate_python((hidden, width))
        except ValidationError:
            return keys | {"heads": 1}  # The mistake is reported under its own key.
        fitting = (
            each for each, least in _HEAD_WIDTHS.items() if hidden % each == 0 and hidden >= each * least
        )
        if not (width := width or next(fitting, None)):
            raise ValueError(f"model.heads is required, as model.hidden={hidden} is no multiple of 16")
        return keys | {"heads": max(1, hidden // width)}

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        paired = self.arch == "encoder-decoder"
        if paired and not self.encoder_layers:
            raise ValueError("model.arch=encoder-decoder needs model.encoder_layers of 1 or more")
        if self.encoder_layers and not paired:
            raise ValueError(
                f"model.encoder_layers={self.encoder_layers} needs model.arch=encoder-decoder; "
                "the depth of a single stack is model.layers"
            )
        if self.head_dim is None and self.hidden % self.heads:
            raise ValueError(f"model.hidden={self.hidden} must be a multiple of model.heads={self.heads}")
        if self.heads % self.key_heads:
            raise ValueError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}")
        if self.positions == "rope" and self.head_width % 2:
            key = "model.head_dim" if self.head_dim else "model.hidden / model.heads"
            raise ValueError(f"model.positions=rope needs an even {key}, not {self.head_width}")
        if self.rope_scaling and self.positions != "rope":
            raise ValueError("model.rope_scaling needs model.positions=rope")
        if self.alpha is not None and not self.has_own_rule and RULES[self.residual].stream_norm is None:
            raise ValueError(f"model.alpha cannot be set with model.residual={self.residual}, which has no α")
        if self.streams > 1 and self.residual not in _RULES_WITH_STREAMS:
            raise ValueError(
                f"model.streams={self.streams} needs model.residual={' or '.join(_RULES_WITH_STREAMS)}, "
                f"not {self.residual}"
            )
        if paired and not self.attend_across_documents:
            raise ValueError(
                "model.attend_across_documents=false is for packed text; an encoder-decoder reads pairs"
            )
        return self

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.experts is None:
            return self
        if self.ffn_class:
            raise ValueError("model.experts and model.ffn_class both replace the feed-forward; set only one")
        if not self.experts.mixture_layers(layers := max(self.layers, self.encoder_layers)):
            raise ValueError(
                f"model.experts.dense_layers={self.experts.dense_layers} and model.experts.every="
                f"{self.experts.every} leave no mixture among {layers} layer(s)"
            )
        return self

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window and self.arch == "encoder":
            raise ValueError("model.window looks back from each token, so it is not for model.arch=encoder")
        return self

    def window_of(self, stack: StackName, layer: int) -> int | None:
        """The window of a layer's self-attention, or None if it has none."""
        every = self.full_attention_every
        is_full = layer < self.full_attention_first or (every and layer % every == every - 1)
        return None if stack == "encoder" or is_full else self.window

    def window_changes(self, depth: Depth) -> set[int]:
        """The layers of a stack whose window may differ from the previous layer's."""
        if not self.window or depth.stack == "encoder":
            return set()
        every = self.full_attention_every or depth.layers + 1
        full = range(every - 1, depth.layers, every)
        return {min(self.full_attention_first, depth.layers), *full, *(layer + 1 for layer in full)}

    @property
    def has_own_rule(self) -> bool:
        return self.residual not in RULES

    @property
    def stream_width(self) -> int:
        """The width of all residual streams together, which the embeddings and the head have too."""
        return self.streams * self.hidden

    def describe_streams(self) -> str:
        """The words that follow the hidden size in a model's description."""
        return f" in {self.streams} streams" * (self.streams > 1)

    def feeds_decoder(self, depth: Depth) -> bool:
        """Whether cross-attention reads this stack's output. Otherwise the head does."""
        return depth.stack == "encoder" and self.arch == "encoder-decoder"

    def output_width(self, depth: Depth) -> int:
        return self.hidden if self.feeds_decoder(depth) else self.stream_width

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def attention_width(self) -> int:
        """The width of all heads' queries together."""
        return self.heads * self.head_width

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_width(self) -> int:
        """The width of all heads' keys together."""
        return self.key_heads * self.head_width

    @property
    def ffn_width(self) -> int:
        return self.ffn_hidden or math.ceil(self.ffn_ratio * self.hidden)

    @property
    def expert_width(self) -> int:
        assert self.experts is not None
        share = -(-self.ffn_width // (self.experts.active + self.experts.shared))
        # The grouped GEMM needs a multiple of 8 on each tensor rank, and a wide model may have 8 of those.
        return self.experts.ffn_hidden or share + -share % (64 if share > 512 else 8)

    @property
    def active_width(self) -> int:
        """The width of all the experts that one token goes to, shared ones included."""
        assert self.experts is not None
        return self.expert_width * (self.experts.active + self.experts.shared)

    def fixed_expert_keys(self) -> dict[str, Any]:
        """The keys of `experts` that the weights depend on, with each null replaced by its actual value."""
        if (experts := self.experts) is None:
            return {"experts.count": None}
        actual = {
            "ffn_hidden": self.expert_width,
            "normalise": experts.normalises,
            "scale": experts.gate_scale,
        }
        return {f"experts.{k}": v for k, v in (experts.model_dump(exclude=FREE_EXPERT_KEYS) | actual).items()}

    @property
    def windowed_layers(self) -> list[int]:
        """The numbers of the decoder's layers that have a window."""
        return [n for n in range(self.layers) if self.window_of("decoder", n)] if self.window else []

    def describe_window(self) -> str:
        """The words that follow the sizes in a model's description."""
        if not (count := len(self.windowed_layers)):
            return ""
        return f", a window of {self.window:,}" + f" in {count:,} of the layers" * (count < self.layers)

    def describe_experts(self) -> str:
        """The words that follow the sizes in a model's description."""
        if (experts := self.experts) is None:
            return ""
        return f", {experts.active} of {experts.count} experts" + f" and {experts.shared} shared" * bool(
            experts.shared
        )

    @property
    def eps(self) -> float:
        return self.norm_eps or (DEFAULT_EPS if self.has_own_rule else RULES[self.residual].eps)

    @property
    def norm_bias(self) -> bool:
        return self.bias and self.norm == "layernorm"

    @property
    def has_embed_norm(self) -> bool:
        """Whether the embeddings get a norm.

        By default all families but the decoder do, so that they can be exported as BERT and BART.
        """
        return self.arch != "decoder" if self.embed_norm is None else self.embed_norm

    @property
    def embedding_std(self) -> float:
        """A DeepNorm stack starts close to the identity, so a tied head scores each input token by about
        width × std. A wide model needs a smaller deviation, or its first loss is several times too high."""
        width = self.stream_width
        own = min(width**-0.5, max(8 / width, 0.005) if self.tie_embeddings else 1)
        return self.init_std or own

    @property
    def stacks(self) -> list[Depth]:
        return stack_depths(self.arch, self.layers, self.encoder_layers)

    @property
    def own_branches(self) -> dict[str, str]:
        """For each sublayer whose branch is a user's class, the key that names the class."""
        keys = {"attn": "attention_class", "ffn": "ffn_class"}
        return {sublayer: key for sublayer, key in keys.items() if getattr(self, key)}

    @property
    def own_classes(self) -> list[str]:
        """The settings that name a user's class, as `key=value`."""
        keys = [*self.own_branches.values(), *["residual"] * self.has_own_rule]
        return [f"model.{key}={getattr(self, key)}" for key in keys]

    def is_masked(self, depth: Depth) -> bool:
        """Whether a stack's self-attention needs a mask tensor: for padding, or for documents' ends."""
        return depth.stack == "encoder" or not self.attend_across_documents
