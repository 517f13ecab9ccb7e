"""What megatron-core and DeepSpeed themselves make of some settings, and what megadeep makes of a config."""

from contextlib import nullcontext

import torch

from megadeep import load_config
from megadeep.checkpoint.manifest import Progress
from megadeep.config.programme import programme
from megadeep.migrate.run import migrate
from megadeep.train.metrics import next_step

SMALL = (
    "--num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 "
    "--micro-batch-size 2 --global-batch-size 8 --lr 1e-3 --attention-dropout 0 --vocab-size 300 --mock-data"
)
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"


def migrated(folder, flags="", files=(), **options):
    """The config, as `train` would load it from the printed text, and the report."""
    text, translation = migrate([str(file) for file in files], flags.split(), **options)
    (path := folder / "migrated.yaml").write_text(text)
    return load_config(path), "\n".join(translation.report())


def our_steps(config):
    """The batch size and the learning rate of each step, by the trainer's own arithmetic."""
    progress = Progress.model_construct(step=0, samples=0, tokens_read=0, tokens_in_warmup=0)
    for phase in programme(config):
        for _ in range(phase.steps):
            progress, lr = next_step(phase.config, progress, progress.samples)
            yield phase.config.train.global_batch, lr


def _optimizer(lr):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def megatron_steps(batch, lr, style, warmup, decay, *, iters=None, samples=None, ramp=None, **options):
    """The batch size, and the rate that is logged, of each iteration. Lengths are in samples."""
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator as Ramp
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    optimizer, calculator = _optimizer(lr), ramp and Ramp(batch, 1, 1, False, 1, *ramp)
    fixed = {"start_wd": 0, "end_wd": 0, "wd_incr_steps": 1, "wd_incr_style": "constant"}
    options = {"init_lr": 0, "min_lr": 0} | fixed | options
    scheduler = OptimizerParamScheduler(
        optimizer, max_lr=lr, lr_warmup_steps=warmup, lr_decay_steps=decay, lr_decay_style=style, **options
    )
    done = consumed = 0
    while True:
        if calculator:
            calculator.update(consumed, consistency_check=False)
        size = calculator.get_current_global_batch_size() if calculator else batch
        if done == iters or (samples and consumed + size > samples):
            return
        scheduler.step(size)
        done, consumed = done + 1, consumed + size
        yield size, optimizer.param_groups[0]["lr"]


def deepspeed_rates(kind, params, lr, steps):
    """The rate after each of the scheduler's steps."""
    from deepspeed.runtime import lr_schedules

    scheduler = getattr(lr_schedules, kind)(optimizer := _optimizer(lr), **params)
    for _ in range(steps):
        scheduler.step()
        yield optimizer.param_groups[0]["lr"]


def megatron_parameters(vocabulary, length, positions="learned_absolute", tied=True, swiglu=False, **sizes):
    """The size of megatron-core's own model, built without memory. It needs a process of its own."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import TransformerConfig

    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    torch.cuda.current_device = lambda: "meta"
    random.CudaRNGStatesTracker.fork = lambda *args, **options: nullcontext()
    if swiglu:
        sizes |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    config = TransformerConfig(perform_initialization=False, **sizes)
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization)
    with torch.device("meta"):
        model = GPTModel(
            config,
            layers,
            vocabulary,
            length,
            share_embeddings_and_output_weights=tied,
            position_embedding_type=positions,
        )
    return sum(weight.numel() for weight in model.parameters())
