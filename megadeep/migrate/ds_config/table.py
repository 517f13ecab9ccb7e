"""What each key means here. The translation and the manual's tables both read these rows.

A row names dotted keys, in which * stands for any text.
"""

TRANSLATED = {
    "train_batch_size": "`train.global_batch`",
    "train_micro_batch_size_per_gpu": "`train.micro_batch`",
    "gradient_accumulation_steps": "gives whichever of those two is missing, with the number of data ranks",
    "gradient_clipping": "`optimizer.clip_norm`",
    "bf16.enabled bfloat16.enabled": "`train.precision`: `bf16`, or `fp32` if it is false",
    "fp16.enabled amp.enabled torch_autocast.enabled": "`train.precision=bf16`, with a note",
    "optimizer.type": "`Adam` and `AdamW` are `optimizer.name=adamw`; other types are refused",
    "optimizer.params.lr": "`optimizer.lr`, which all tensors then share",
    "optimizer.params.betas": "`optimizer.betas`; by default 0.9 and 0.999",
    "optimizer.params.eps": "`optimizer.eps`",
    "optimizer.params.weight_decay": "`optimizer.weight_decay`, which spares norms and biases; by default 0",
    "optimizer.params.adam_w_mode": "false is refused if there is a weight decay",
    "optimizer.params.bias_correction": "false is refused",
    "scheduler.type": "`WarmupLR`, `WarmupDecayLR` and `WarmupCosineLR` are `optimizer.schedule`: "
    "`constant`, `linear` and `cosine`. Other types are refused. A stated `lr` with no scheduler is "
    "`constant`.",
    "scheduler.params.warmup_max_lr": "`optimizer.lr`",
    "scheduler.params.warmup_min_lr": "`optimizer.initial_lr`, and under `WarmupDecayLR` `optimizer.min_lr`; "
    '`"auto"` is 0',
    "scheduler.params.warmup_min_ratio": "`optimizer.initial_lr`, as a share of `lr`",
    "scheduler.params.cos_min_ratio": "`optimizer.min_lr`, as a share of `lr`; by default 0.0001",
    "scheduler.params.warmup_num_steps": "`optimizer.warmup_steps`; by default 1000",
    "scheduler.params.warmup_type": "`optimizer.warmup_shape`; by default `log`",
    "scheduler.params.total_num_steps": "`train.steps` and `optimizer.decay_steps`",
    "zero_optimization.stage": "`parallel.zero`; stage 0 is 1, which has the same maths",
    "zero_optimization.zero_hpz_partition_size zero_optimization.mics_shard_size": "`parallel.zero_ranks`",
    "zero_optimization.offload_optimizer.device zero_optimization.cpu_offload": "`parallel.offload=true`; "
    "`nvme` is host memory too, with a note",
    "zero_optimization.offload_param.device zero_optimization.cpu_offload_param "
    "zero_optimization.cpu_offload_params": "the same, with a note: the weights that the passes read stay "
    "on the GPUs",
    "tensor_parallel.autotp_size": "`parallel.tensor`",
    "tensorboard.enabled": "`monitor.tensorboard`",
    "wandb.enabled wandb.project": "`monitor.wandb`",
}

# They pass if they are false or 0, or in a section whose `enabled` is false.
REFUSED = {
    "optimizer.params.amsgrad": "AdamW has no AMSGrad",
    "zero_optimization.zero_quantized_*": "transfers are not quantised",
    "zero_optimization.zenflow.*": "every step updates every weight",
    "curriculum_learning.* data_efficiency.*": "there is no curriculum, but `phases` can change the data",
    "compression_training.* quantize_training.* progressive_layer_drop.*": "the whole model trains",
    "sparse_attention.*": "attention is dense; `model.window` is the nearest key",
    "elasticity.*": "the batch does not follow the number of ranks",
}

_ZERO = """
    overlap_comm contiguous_gradients reduce_scatter *bucket* allgather_* stage3_* sub_group_size *_threshold
    max_live_parameters max_reuse_distance round_robin_gradients memory_efficient_linear legacy_stage1
    ignore_unused_parameters offload_optimizer.* offload_param.* cpu_offload_use_pin_memory elastic_checkpoint
    mics_hierarchical_params_gather load_from_fp32_weights gather_16bit_weights_on_model_save"""
NO_EFFECT = {
    "megadeep sizes and overlaps its own buffers": " ".join(
        f"zero_optimization.{key}" for key in _ZERO.split()
    ),
    "it is for a part of DeepSpeed that megadeep does not use": """
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather sparse_gradients aio.*
        pipeline.* autotuning.* hybrid_engine.* compile.* optimizer.params.torch_adam
        optimizer.legacy_fusion""",
    "`train.precision` settles all rounding, and needs no loss scale": """
        fp16.* bf16.* bfloat16.* amp.* torch_autocast.* data_types.* *communication_data_type
        prescale_gradients gradient_predivide_factor fp32_allreduce""",
    "it only tunes checkpointing that the model's code asks for; set `parallel.recompute`": """
        activation_checkpointing.*""",
    "checkpoints have one format, and a resume restores everything": """
        checkpoint.* scheduler.params.last_batch_iteration""",
    "megadeep has its own logs": """
        steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level flops_profiler.*
        comms_logger.* csv_monitor.* comet.* tensorboard.* wandb.*""",
}
