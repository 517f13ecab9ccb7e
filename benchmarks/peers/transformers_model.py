"""transformers' Qwen3-MoE of the same sizes. It is Pre-LN, and normalises its queries and keys."""

import torch
from torch import Tensor, nn

from benchmarks.peers.shape import ACTIVE, VOCABULARY, Shape


class Decoder(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype, experts_path: str) -> None:
        super().__init__()
        from transformers import AutoModelForCausalLM, Qwen3MoeConfig

        config = Qwen3MoeConfig(
            vocab_size=VOCABULARY,
            hidden_size=shape.hidden,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            num_experts=shape.experts,
            num_experts_per_tok=ACTIVE,
            moe_intermediate_size=shape.expert_width,
            norm_topk_prob=True,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation=experts_path
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits
