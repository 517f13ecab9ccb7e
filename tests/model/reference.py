"""The manual's equations in float64, from whole tensors by name. It shares no code with the model."""

import math

import torch


def constants(config, stack):
    """α and β, from the papers' formulas."""
    encoder, own = config.encoder_layers, config.layers
    paired = config.arch == "encoder-decoder"
    count = encoder if paired and stack == "encoder" else own
    alpha, beta = 1.0, 1.0
    if config.residual == "keel":
        alpha = count * (3 if paired and stack == "decoder" else 2)
    elif config.residual.startswith("deepnorm") and not paired:
        alpha, beta = (2 * count) ** 0.25, (8 * count) ** -0.25
    elif config.residual == "deepnorm-skip":
        alpha, beta = (8 * count) ** 0.25, (8 * count) ** -0.25
    elif config.residual == "deepnorm" and stack == "encoder":
        alpha, beta = 0.81 * (encoder**4 * own) ** (1 / 16), 0.87 * (encoder**4 * own) ** (-1 / 16)
    elif config.residual == "deepnorm":
        alpha, beta = (3 * own) ** 0.25, (12 * own) ** -0.25
    return config.alpha or alpha, config.beta or beta


class Reference:
    def __init__(self, config, weights, end_id=None, pad_id=None):
        self.config, self.end_id, self.pad_id = config, end_id, pad_id
        self.routed = {}  # by a mixture's name: its logits and its choices, for each sequence and token
        self.weights = {name: value.detach().double().requires_grad_() for name, value in weights.items()}

    def logits(self, tokens, source=None):
        if source is None:
            x = self.stack(self.config.arch, tokens)
        else:
            x = self.stack("decoder", tokens, self.stack("encoder", source), source)
        return x @ self.weights["embed.tokens.weight" if self.config.tie_embeddings else "head.weight"].T

    def stack(self, stack, tokens, memory=None, source=None):
        config = self.config
        x = self.weights["embed.tokens.weight"][tokens]
        x = config.embedding_gradient * x + (1 - config.embedding_gradient) * x.detach()
        if config.positions == "learned":
            x = x + self.weights[f"{stack}.positions.weight"][: tokens.shape[1]]
        x = x.unflatten(-1, (config.streams, -1)) if config.streams > 1 else x
        if config.embed_norm or (config.embed_norm is None and config.arch != "decoder"):
            x = self.norm(f"{stack}.embed_norm", x)
        visible = self.visible(stack, tokens)
        branches = {
            "attn": lambda name, x: self.attention(
                name, x, x, self.near(name, visible), config.positions == "rope"
            ),
            "cross": lambda name, x: self.attention(name, x, memory, (source != self.pad_id)[:, None], False),
            "ffn": self.feed_forward,
        }
        alpha = constants(config, stack)[0]
        for layer in range(
            config.encoder_layers if stack != config.arch and memory is None else config.layers
        ):
            x = self.layer(stack, layer, x, branches, alpha)
        if config.streams > 1 and stack != config.arch and memory is None:
            x = x.mean(-2)
        x = self.norm(f"{stack}.final_norm", x) if config.residual in ("deepnorm-skip", "pre-ln") else x
        return x.flatten(2)

    def layer(self, stack, number, x, branches, alpha):
        paired = stack == "decoder" and self.config.encoder_layers
        for role in ("attn", "cross", "ffn") if paired else ("attn", "ffn"):
            x = self.residual(f"{stack}.layers.{number}.{role}", x, branches[role], alpha)
        return x

    def residual(self, name, x, branch, alpha):
        rule, norm = self.config.residual, f"{name}_norm"
        if self.config.streams > 1:
            read = torch.einsum("s,btsh->bth", self.weights[f"{name}_read.weight"], x)
            update = branch(name, self.norm(norm, read) if rule == "pre-ln" else read)
            written = torch.einsum("s,bth->btsh", self.weights[f"{name}_write.weight"], update)
            return x + written if rule == "pre-ln" else self.norm(norm, alpha * x + written)
        if rule in ("deepnorm", "post-ln"):
            return self.norm(norm, alpha * x + branch(name, x))
        if rule == "deepnorm-skip":
            return alpha * self.norm(norm, x) + branch(name, x)
        if rule == "pre-ln":
            return x + branch(name, self.norm(norm, x))
        update = branch(name, self.norm(f"{name}_input_norm", x))
        if name.endswith(".0.attn"):
            return x + update
        return self.norm(norm, (1 if ".layers.0." in name else alpha) * x + update)

    def near(self, name, visible):
        """Takes from `visible` what lies beyond this attention's window."""
        (stack, _, number, _), config = name.split("."), self.config
        counted_from_one = int(number) + 1
        is_full = counted_from_one <= config.full_attention_first or (
            config.full_attention_every and counted_from_one % config.full_attention_every == 0
        )
        if stack == "encoder" or is_full or not config.window:
            return visible
        places = torch.arange(visible.shape[1])
        return visible & (places[:, None] - places < config.window)

    def visible(self, stack, tokens):
        def sees(row, query, key):
            if stack == "decoder":
                allowed, between = key <= query, row[key + 1 : query + 1]
            else:
                allowed, between = row[key] != self.pad_id, row[min(query, key) : max(query, key)]
            if self.config.attend_across_documents:
                return allowed
            return query == key or (allowed and self.end_id not in between)

        places = range(tokens.shape[1])
        return torch.tensor([[[sees(row, q, k) for k in places] for q in places] for row in tokens.tolist()])

    def norm(self, name, x):
        eps = self.config.norm_eps or (1e-6 if self.config.residual == "deepnorm-skip" else 1e-5)
        centred = self.config.norm == "layernorm"
        x = x - x.mean(-1, keepdim=True) if centred else x
        x = (
            x
            / (x.square().mean(-1, keepdim=True) + eps).sqrt()
            * self.weights[f"{name}.weight"].view(x.shape[2:])
        )
        return x + self.weights[f"{name}.bias"].view(x.shape[2:]) if centred and self.config.bias else x

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + (
            self.weights[f"{name}.bias"] if self.config.bias else 0
        )

    def attention(self, name, x, attended, visible, rotary):
        width = self.config.head_dim or self.config.hidden // self.config.heads
        queries = self.linear(f"{name}.q", x).split(width, -1)
        keys, values = (self.linear(f"{name}.{role}", attended).split(width, -1) for role in "kv")
        if self.config.qk_norm == "all-heads":
            queries = self.norm(f"{name}.q_norm", torch.cat(queries, -1)).split(width, -1)
            keys = self.norm(f"{name}.k_norm", torch.cat(keys, -1)).split(width, -1)
        elif self.config.qk_norm:
            queries = [self.norm(f"{name}.q_norm", q) for q in queries]
            keys = [self.norm(f"{name}.k_norm", k) for k in keys]
        heads = []
        for head, q in enumerate(queries):
            shared = head * len(keys) // len(queries)
            q, k = (self.rotate(part) if rotary else part for part in (q, keys[shared]))
            scores = (q @ k.mT / math.sqrt(width)).masked_fill(~visible, -math.inf)
            heads.append(scores.softmax(-1) @ values[shared])
        return self.linear(f"{name}.out", torch.cat(heads, -1))

    def rotate(self, x):
        half = x.shape[-1] // 2
        speeds = torch.tensor(
            [self.config.rope_base ** (-i / half) for i in range(half)], dtype=torch.float64
        )
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(
            1j * torch.arange(x.shape[1])[:, None] * speeds
        )
        return torch.cat([turned.real, turned.imag], -1)

    def feed_forward(self, name, x):
        if f"{name}.router.weight" in self.weights:
            return self.mixture(name, x)
        return self.linear(f"{name}.down", self.activated(name, x))

    def activated(self, name, x):
        up = self.linear(f"{name}.up", x)
        if self.config.activation == "swiglu":
            gate = self.linear(f"{name}.gate", x)
            return up * gate / (1 + (-gate).exp())
        if self.config.activation == "gelu-tanh":
            return up * (1 + (math.sqrt(2 / math.pi) * (up + 0.044715 * up**3)).tanh()) / 2
        return up * ((up > 0) if self.config.activation == "relu" else (1 + torch.erf(up / math.sqrt(2))) / 2)

    def mixture(self, name, x):
        """Every expert runs on every token, and those that were not chosen get a gate of 0."""
        experts, weights = self.config.experts, self.weights
        logits = x @ weights[f"{name}.router.weight"].T
        ranks = logits + weights[f"{name}.router.balance"]
        ahead, lower = ranks[..., None, :] - ranks[..., None], torch.ones(2 * [experts.count]).tril(-1) > 0
        chosen = ((ahead > 0) | ((ahead == 0) & lower)).sum(-1) < experts.active
        self.routed[name] = logits, chosen
        gates = chosen * (logits.softmax(-1) if experts.scores == "softmax" else logits.sigmoid())
        gates = experts.gate_scale * (gates / gates.sum(-1, keepdim=True) if experts.normalises else gates)

        def expert(own):
            return self.activated(f"{name}.{own}", x) @ weights[f"{name}.{own}.down.weight"].T

        total = sum(gates[..., n, None] * expert(f"experts.{n}") for n in range(experts.count))
        return total + (expert("shared") if experts.shared else 0) + weights.get(f"{name}.down.bias", 0)
