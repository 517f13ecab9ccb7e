"""megatron-core's GPT of the same sizes. It has no DeepNorm, so it is Pre-LN, with the same products."""

from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.peers.shape import ACTIVE, VOCABULARY, Shape


def build(shape: Shape, dtype: torch.dtype, device: torch.device) -> nn.Module:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import TransformerConfig

    ranks, on_gpu = dist.get_world_size(), device.type == "cuda"
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=ranks)
    if on_gpu:
        random.model_parallel_cuda_manual_seed(0)
    else:
        torch.cuda.current_device = lambda: "cpu"
        random.CudaRNGStatesTracker.fork = lambda *args, **options: nullcontext()
    engine = bool(on_gpu and find_spec("transformer_engine"))
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        tensor_model_parallel_size=ranks,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=not on_gpu,
        bias_activation_fusion=on_gpu,
        bias_dropout_fusion=on_gpu,
        **(_mixture(shape, engine) if shape.experts else {}),
    )
    specs = gpt_layer_specs
    layer_spec = (
        specs.get_gpt_layer_with_transformer_engine_spec if engine else specs.get_gpt_layer_local_spec
    )
    layer = layer_spec(config.num_moe_experts, config.moe_grouped_gemm)
    size = VOCABULARY + -VOCABULARY % ranks
    return GPTModel(config, layer, size, shape.length, share_embeddings_and_output_weights=True).to(
        device, dtype
    )


def _mixture(shape: Shape, has_engine: bool) -> dict[str, Any]:
    """It keeps LayerNorm and learned positions, which need no CUDA, and it does not balance the experts."""
    from megatron.core.transformer.moe import moe_utils

    if not has_engine:  # Its router tests this name, which it defines only with Transformer Engine.
        moe_utils.te_general_gemm = None
    return {
        "num_query_groups": shape.key_heads,
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "num_moe_experts": shape.experts,
        "moe_router_topk": ACTIVE,
        "moe_ffn_hidden_size": shape.expert_width,
        "moe_router_load_balancing_type": "none",
        "moe_grouped_gemm": has_engine,
        "moe_permute_fusion": has_engine,
    }
