"""The plain decoder with its weights divided over the ranks, by FSDP2 and by DeepSpeed's ZeRO-3."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import plain
from benchmarks.peers.shape import RATE, Shape

Step = Callable[[Tensor, Tensor], float]


def _own_loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    """Of this rank's share of the batch."""
    inputs, targets = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in (inputs, targets))
    return F.cross_entropy(model(inputs).flatten(0, 1).float(), targets.flatten())


def fsdp2(shape: Shape, dtype: torch.dtype, device: torch.device, compiled: bool) -> Step:
    """Each block is a unit, or several where that is what megadeep's bucket holds.

    In bf16 its residual stream is bf16 too, as is ZeRO-3's.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = plain.Decoder(shape, dtype, device, compiled).to(device)
    size = max(1, shape.layers // 32)
    model.blocks = nn.Sequential(*(model.blocks[n : n + size] for n in range(0, shape.layers, size)))
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in model.blocks:
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    weights = list(model.parameters())
    adam = torch.optim.AdamW(weights, lr=RATE, betas=(0.9, 0.98), fused=True)

    def step(inputs: Tensor, targets: Tensor) -> float:
        (loss := _own_loss(model, inputs, targets)).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


def zero3(shape: Shape, dtype: torch.dtype, device: torch.device, compiled: bool) -> Step:
    """It holds about as many whole weights at a time as megadeep does: two buckets."""
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": os.environ["RANK"]}
    import deepspeed
    from deepspeed.utils import set_z3_leaf_modules

    model = plain.Decoder(shape, torch.float32, device, compiled).to(device)
    set_z3_leaf_modules(model, [type(model.blocks[0])])  # It then gathers a block, not each matrix.
    bucket = max(1, shape.layers // 32) * sum(each.numel() for each in model.blocks[0].parameters())
    zero = {"stage": 3, "reduce_bucket_size": 2 * bucket, "stage3_prefetch_bucket_size": bucket}
    zero |= {"stage3_max_live_parameters": 2 * bucket, "stage3_max_reuse_distance": 2 * bucket}
    zero |= {"stage3_param_persistence_threshold": 4 * shape.hidden, "overlap_comm": True}
    settings = {
        "train_batch_size": shape.batch,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        "steps_per_print": 10**9,
    }
    adam = torch.optim.AdamW(model.parameters(), lr=RATE, betas=(0.9, 0.98), fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=settings)

    def step(inputs: Tensor, targets: Tensor) -> float:
        engine.backward(loss := _own_loss(engine, inputs, targets))
        engine.step()
        return loss.item()

    return step
