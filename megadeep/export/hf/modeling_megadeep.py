"""A Transformer from megadeep, under any of its residual rules. It needs only torch and `transformers`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.masking_utils import (
    create_bidirectional_mask,
    create_causal_mask,
    create_sliding_window_causal_mask,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutput,
    CausalLMOutputWithPast,
    MaskedLMOutput,
    Seq2SeqLMOutput,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import can_return_tuple

ACTIVATIONS: dict[str, Any] = {"gelu": F.gelu, "gelu-tanh": nn.GELU("tanh"), "relu": F.relu, "swiglu": F.silu}


class MegadeepConfig(PreTrainedConfig):
    """config.json gives every setting. The residual rule comes as these:

    stream_norm: "sum" for N(α·x + F), "skip" for α·N(x) + F, or None for x + F.
    input_norm: F reads N(x) instead of x.
    gentle_first_layer: α is 1 in a stack's first layer, whose attention has no stream norm.
    streams: so many residual streams lie side by side. F reads a weighted sum of them, and writes to each.

    experts: None, or the settings of the feed-forwards that are mixtures of experts.
    windowed_layers: the decoder's layers that see only `sliding_window` tokens, the query's own included.
    """

    model_type = "megadeep"


class Context(NamedTuple):
    """What the layers of a stack share."""

    mask: Tensor | None
    rotation: tuple[Tensor, Tensor] | None
    cache: Cache | None
    encoded: Tensor | None  # the encoder's output, for cross-attention
    encoded_mask: Tensor | None


class Norm(nn.Module):
    """It computes in fp32, as the whole stream does: at depth, bf16 would round a branch away."""

    def __init__(self, config: MegadeepConfig, width: int, streams: int = 1) -> None:
        super().__init__()
        self.centred, self.eps, self.shape = config.norm == "layernorm", config.norm_eps, (streams, width)
        self.weight = nn.Parameter(torch.ones(streams * width))
        self.bias = nn.Parameter(torch.zeros(streams * width)) if self.centred and config.bias else None

    def forward(self, x: Tensor) -> Tensor:
        normalize = F.layer_norm if self.centred else F.rms_norm
        x = normalize(x.float().unflatten(-1, self.shape), self.shape[1:], eps=self.eps).flatten(-2)
        return x * self.weight if self.bias is None else x * self.weight + self.bias


class Shares(nn.Module):
    """A learned number for each residual stream."""

    def __init__(self, streams: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(streams))

    def forward(self, x: Tensor) -> Tensor:
        """Scales [..., streams, hidden], or spreads [..., 1, hidden] over the streams."""
        return self.weight[:, None] * x.float()


def eager_attention(
    module: "Attention", q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, Tensor]:
    k, v = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (k, v))
    weights = (q @ k.mT * scaling + (0 if mask is None else mask)).softmax(-1, torch.float32).to(q.dtype)
    return (weights @ v).transpose(1, 2), weights


class Attention(nn.Module):
    def __init__(self, config: MegadeepConfig, layer_idx: int, is_causal: bool, is_cross: bool) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal, self.is_cross = config, layer_idx, is_causal, is_cross
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        queries, keys = (
            config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        self.q, self.k, self.v = (
            nn.Linear(config.hidden_size, n, config.bias) for n in (queries, keys, keys)
        )
        self.out = nn.Linear(queries, config.hidden_size, config.bias)
        normalised = (queries, keys) if config.qk_norm == "all-heads" else (config.head_dim, config.head_dim)
        self.q_norm, self.k_norm = (Norm(config, width) if config.qk_norm else None for width in normalised)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x, cache = x.to(self.q.weight.dtype), context.cache
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.cross_attention_cache if self.is_cross else cache.self_attention_cache
        rotation, mask = (None, context.encoded_mask) if self.is_cross else (context.rotation, context.mask)
        q = self.heads(self.q(x), self.q_norm, rotation)
        if self.is_cross and cache is not None and cache.get_seq_length(self.layer_idx):
            k, v = cache.layers[self.layer_idx].keys, cache.layers[self.layer_idx].values
        else:
            read = context.encoded.to(x.dtype) if self.is_cross and context.encoded is not None else x
            k, v = self.heads(self.k(read), self.k_norm, rotation), self.heads(self.v(read), None, None)
            k, v = (k, v) if cache is None else cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        return self.out(attend(self, q, k, v, mask, scaling=self.config.head_dim**-0.5)[0].flatten(2))

    def heads(self, projected: Tensor, norm: Norm | None, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        """[batch, heads, length, width]."""
        x = projected if norm is None else norm(projected.unflatten(-1, (-1, len(norm.weight)))).flatten(-2)
        x = x.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
        if rotation is not None:
            (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
            x = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return x.to(projected.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: MegadeepConfig, width: int, is_expert: bool = False) -> None:
        super().__init__()
        sizes, self.activation = (config.hidden_size, width), ACTIVATIONS[config.activation]
        self.up = nn.Linear(*sizes, bias=config.bias)
        self.down = nn.Linear(*sizes[::-1], bias=config.bias and not is_expert)
        self.gate = nn.Linear(*sizes, bias=config.bias) if config.activation == "swiglu" else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        up = self.up(x := x.to(self.up.weight.dtype))
        return self.down(self.activation(up) if self.gate is None else self.activation(self.gate(x)) * up)


class Router(nn.Linear):
    """It chooses in fp32. `balance` steers the choice but not the gates, and stays as it is in training."""

    def __init__(self, config: MegadeepConfig) -> None:
        super().__init__(config.hidden_size, config.experts["count"], bias=False)
        self.settings, self.balance = config.experts, nn.Buffer(torch.zeros(self.out_features))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their gates. A tie goes to the lowest number."""
        with torch.autocast(x.device.type, enabled=False):
            logits, settings = F.linear(x.float(), self.weight.float()), self.settings
        chosen = (logits + self.balance).argsort(dim=1, descending=True, stable=True)[:, : settings["active"]]
        scores = F.logsigmoid(logits) if settings["scores"] == "sigmoid" else logits.log_softmax(dim=1)
        scores = scores.gather(1, chosen)
        return chosen, settings["scale"] * (scores.softmax(dim=1) if settings["normalise"] else scores.exp())


class Mixture(nn.Module):
    def __init__(self, config: MegadeepConfig) -> None:
        super().__init__()
        count, shared, width = (config.experts[key] for key in ("count", "shared", "width"))
        self.router = Router(config)
        self.experts = nn.ModuleList(FeedForward(config, width, is_expert=True) for _ in range(count))
        self.shared = FeedForward(config, shared * width, is_expert=True) if shared else None
        self.down = nn.ParameterDict({"bias": torch.zeros(config.hidden_size)}) if config.bias else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rows = x.flatten(0, -2)
        (chosen, gates), mixed = self.router.route(rows), torch.zeros_like(rows, dtype=torch.float32)
        # In training, an idle expert runs on no rows, as data parallelism expects a gradient of each.
        for number in range(len(self.experts)) if self.training else chosen.unique().tolist():
            tokens, choices = (chosen == number).nonzero(as_tuple=True)
            mixed.index_add_(
                0, tokens, gates[tokens, choices, None] * self.experts[number](rows[tokens], context)
            )
        mixed = mixed if self.shared is None else mixed + self.shared(rows, context)
        return (mixed if self.down is None else mixed + self.down["bias"]).view_as(x)


def feed_forward(config: MegadeepConfig, layer: int) -> nn.Module:
    experts = config.experts
    is_mixture = experts and layer >= experts["dense_layers"] and (layer + 1) % experts["every"] == 0
    return Mixture(config) if is_mixture else FeedForward(config, config.intermediate_size)


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: MegadeepConfig, stack: str, number: int) -> None:
        super().__init__()
        gentle, is_decoder = config.gentle_first_layer and number == 0, stack == "decoder"
        self.config, self.alpha = config, 1.0 if gentle else config.alpha[stack]
        self.roles = ["attn", "cross", "ffn"] if is_decoder and config.is_encoder_decoder else ["attn", "ffn"]
        for role in self.roles:
            causal, cross = is_decoder and role == "attn", role == "cross"
            self.add_module(
                role,
                feed_forward(config, number) if role == "ffn" else Attention(config, number, causal, cross),
            )
            if not (gentle and role == "attn"):
                streams = config.streams if config.stream_norm else 1
                self.add_module(f"{role}_norm", Norm(config, config.hidden_size, streams))
            for use in ("read", "write") if config.streams > 1 else ():
                self.add_module(f"{role}_{use}", Shares(config.streams))
            if config.input_norm and config.stream_norm:
                self.add_module(f"{role}_input_norm", Norm(config, config.hidden_size))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for role in self.roles:
            branch, norm = getattr(self, role), getattr(self, f"{role}_norm", nn.Identity())
            if self.config.streams > 1:
                x = self.through_streams(x, role, context)
            elif self.config.stream_norm is None:
                x = x + branch(norm(x), context)
            elif self.config.stream_norm == "skip":
                x = self.alpha * norm(x) + branch(x, context)
            else:
                read = getattr(self, f"{role}_input_norm")(x) if self.config.input_norm else x
                x = norm(self.alpha * x + branch(read, context))
        return x

    def through_streams(self, x: Tensor, role: str, context: Context) -> Tensor:
        branch, norm, read, write = (getattr(self, role + end) for end in ("", "_norm", "_read", "_write"))
        mixed = read(x.unflatten(-1, (self.config.streams, -1))).sum(dim=-2)
        update = branch(mixed if self.config.stream_norm else norm(mixed), context)
        x = self.alpha * x + write(update.unsqueeze(-2)).flatten(-2)
        return norm(x) if self.config.stream_norm else x


class Stack(nn.Module):
    main_input_name = "input_ids"

    def __init__(self, config: MegadeepConfig, stack: str, layers: int) -> None:
        super().__init__()
        self.config, self.is_decoder, hidden = config, stack == "decoder", config.hidden_size
        streams, places = config.streams, config.max_position_embeddings
        self.feeds_decoder = config.is_encoder_decoder and not self.is_decoder
        self.positions = None if config.frequencies else nn.Embedding(places, streams * hidden)
        self.embed_norm = Norm(config, hidden, streams) if config.embed_norm else nn.Identity()
        self.layers = nn.ModuleList(Layer(config, stack, number) for number in range(layers))
        leaving = 1 if self.feeds_decoder else streams
        self.final_norm = nn.Identity() if config.stream_norm == "sum" else Norm(config, hidden, leaving)

    def forward(
        self,
        embedded: Tensor,
        padding: Tensor | None,
        places: Tensor | None = None,
        cache: Cache | None = None,
        encoded: Tensor | None = None,
        encoded_padding: Tensor | None = None,
    ) -> Tensor:
        config, x, length, rotation = self.config, embedded.float(), embedded.shape[1], None
        own_cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        if places is None and padding is not None and padding.dim() == 2:
            places = (padding.long().cumsum(dim=1) - 1).clamp(min=0)[:, -length:]
        elif places is None:
            places = torch.arange(length, device=x.device)[None] + (
                0 if cache is None else cache.get_seq_length()
            )
        if self.positions is None:
            angles = places[:, None, :, None] * x.new_tensor(config.frequencies)
            rotation = config.rotary_scale * angles.cos(), config.rotary_scale * angles.sin()
        else:
            x = x + self.positions(places)
        windowed = set(config.windowed_layers if self.is_decoder else ())
        mask = window_mask = None
        if windowed:
            window_mask = create_sliding_window_causal_mask(config, embedded, padding, own_cache, places)
        if self.is_decoder and len(windowed) < len(self.layers):
            mask = create_causal_mask(config, embedded, padding, own_cache, places)
        elif not self.is_decoder:
            mask = create_bidirectional_mask(config, embedded, padding)
        cross = (
            None if encoded is None else create_bidirectional_mask(config, embedded, encoded_padding, encoded)
        )
        x = self.embed_norm(x)
        for number, layer in enumerate(self.layers):
            x = layer(
                x, Context(window_mask if number in windowed else mask, rotation, cache, encoded, cross)
            )
        if self.feeds_decoder:
            x = x.unflatten(-1, (config.streams, -1)).mean(dim=-2)
        return self.final_norm(x)


class MegadeepModel(PreTrainedModel):
    config_class = MegadeepConfig
    supports_gradient_checkpointing = _supports_sdpa = _supports_attention_backend = True
    _no_split_modules = ("Layer",)
    accepts_loss_kwargs = False  # The loss is a micro-batch's mean.

    def __init__(self, config: MegadeepConfig) -> None:
        super().__init__(config)
        width = config.streams * config.hidden_size
        self.embed = nn.ModuleDict({"tokens": nn.Embedding(config.vocab_size, width)})
        self.head = None if config.tie_word_embeddings else nn.Linear(width, config.vocab_size, False)
        for stack, layers in config.stacks.items():
            self.add_module(stack, Stack(config, stack, layers))
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embed["tokens"]

    def set_input_embeddings(self, tokens: nn.Module) -> None:
        self.embed["tokens"] = tokens

    def get_output_embeddings(self) -> nn.Module | None:
        return self.head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.head = head

    def starts_a_cache(self, use_cache: bool | None) -> bool:
        return use_cache is not False and not self.training

    def scored(self, x: Tensor, labels: Tensor | None) -> dict[str, Tensor | None]:
        table: Any = (self.head or self.embed["tokens"]).weight
        logits = F.linear(x.to(table.dtype), table)
        loss = None if labels is None else F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return {"logits": logits, "loss": loss}


class MegadeepForCausalLM(MegadeepModel, GenerationMixin):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = kwargs.get("past_key_values", cache)
        cache = (
            DynamicCache(config=self.config) if cache is None and self.starts_a_cache(use_cache) else cache
        )
        embedded = self.embed["tokens"](input_ids) if inputs_embeds is None else inputs_embeds
        x = self.decoder(embedded, attention_mask, position_ids, cache)
        following = None if labels is None else F.pad(labels[:, 1:], (0, 1), value=-100)
        return CausalLMOutputWithPast(cache=cache, **self.scored(x, following))


class MegadeepForMaskedLM(MegadeepModel):
    @can_return_tuple
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> MaskedLMOutput:
        return MaskedLMOutput(
            **self.scored(self.encoder(self.embed["tokens"](input_ids), attention_mask), labels)
        )


class Encoder(nn.Module):
    """The embeddings and the encoder, as `generate` calls them."""

    def __init__(self, model: MegadeepModel) -> None:
        super().__init__()
        self.tokens, self.stack = model.embed["tokens"], model.encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=self.stack(self.tokens(input_ids), attention_mask))


class MegadeepForSeq2SeqLM(MegadeepModel, GenerationMixin):
    def get_encoder(self, modality: str | None = None) -> Encoder:
        return Encoder(self)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: BaseModelOutput | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        cache = kwargs.get("past_key_values", cache)
        cache = (
            EncoderDecoderCache(DynamicCache(), DynamicCache())
            if cache is None and self.starts_a_cache(use_cache)
            else cache
        )
        encoded = (encoder_outputs or self.get_encoder()(input_ids, attention_mask))[0]
        if decoder_input_ids is None and labels is not None:
            decoder_input_ids = F.pad(
                labels[:, :-1].clamp(min=0), (1, 0), value=self.config.decoder_start_token_id
            )
        embedded = self.embed["tokens"](decoder_input_ids)
        x = self.decoder(embedded, decoder_attention_mask, None, cache, encoded, attention_mask)
        return Seq2SeqLMOutput(cache=cache, encoder_last_hidden_state=encoded, **self.scored(x, labels))
