"""What each flag means here. The translation and the manual's tables both read these rows."""

from typing import Any, NamedTuple


class Flag(NamedTuple):
    names: str  # with its other names after it
    kind: type  # `bool` takes no value, and `list` takes several
    default: Any = None  # Megatron-LM's
    key: str = ""  # the key that takes its value as it is
    text: str = ""  # for the manual
    harmless: Any = None  # of a refused flag: the value with which it changes nothing


TRANSLATED = {
    "model": (
        Flag("--num-layers", int, key="model.layers"),
        Flag("--encoder-num-layers", int, text="`model.layers`, or for T5 `model.encoder_layers`"),
        Flag("--decoder-num-layers", int, text="for T5, `model.layers`"),
        Flag("--hidden-size", int, key="model.hidden"),
        Flag("--num-attention-heads", int, key="model.heads"),
        Flag("--kv-channels", int, key="model.head_dim"),
        Flag("--group-query-attention", bool, text="turns on `--num-query-groups`"),
        Flag("--num-query-groups", int, 1, text="`model.kv_heads`"),
        Flag("--num-key-value-heads", int, key="model.kv_heads"),
        Flag(
            "--ffn-hidden-size",
            int,
            text="`model.ffn_hidden`; by default 4 × `hidden`, or with `--swiglu` ⅔ of that, rounded down to "
            "a multiple of 64",
        ),
        Flag("--swiglu", bool, text="`model.activation=swiglu`"),
        Flag("--glu-activation", str, text="`model.activation=swiglu`; other values are refused"),
        Flag("--openai-gelu", bool, text="`model.activation=gelu-tanh`"),
        Flag(
            "--no-bias-gelu-fusion",
            bool,
            text="`model.activation=gelu`. Otherwise a model with biases gets `gelu-tanh`, as that is what "
            "the fused kernel computes.",
        ),
        Flag("--normalization", str, "LayerNorm", text="`model.norm`"),
        Flag("--norm-epsilon --layernorm-epsilon", float, 1e-5, "model.norm_eps"),
        Flag("--embed-layernorm", bool, text="`model.embed_norm=true`"),
        Flag("--qk-layernorm", bool, text="`model.qk_norm=true`"),
        Flag(
            "--disable-bias-linear",
            bool,
            text="`model.bias=false`; refused with LayerNorm, whose biases that drops too",
        ),
        Flag("--add-qkv-bias", bool, text="refused with `--disable-bias-linear`"),
        Flag("--untie-embeddings-and-output-weights", bool, text="`model.tie_embeddings=false`"),
        Flag("--init-method-std", float, 0.02, "model.init_std"),
        Flag("--hidden-dropout", float, 0.1, "model.dropout"),
        Flag(
            "--position-embedding-type",
            str,
            "learned_absolute",
            text="`model.positions`: `learned` or `rope`; other kinds are refused",
        ),
        Flag("--use-rotary-position-embeddings", bool, text="`model.positions=rope`"),
        Flag("--no-position-embedding", bool, text="refused unless the positions are rotary"),
        Flag("--max-position-embeddings", int, text="A learned table has `data.seq_len` rows."),
        Flag("--rotary-base --rope-theta", float, 10000, text="`model.rope_base`"),
        Flag("--rotary-percent", float, 1.0, text="refused unless it is 1"),
        Flag("--use-rope-scaling", bool, text="[`model.rope_scaling`](phases.md#a-longer-context): `llama3`"),
        Flag("--rope-scaling-factor", float, 8.0, text="its `factor`"),
        Flag("--rotary-seq-len-interpolation-factor", float, text="`model.rope_scaling`: `linear`"),
        Flag("--window-size", str, text="`N,0` is [`model.window`](long-context.md#sliding-windows) = N + 1"),
        Flag("--window-attn-skip-freq", int, text="`model.full_attention_every`"),
        Flag("--reset-attention-mask", bool, text="`model.attend_across_documents=false`"),
        Flag(
            "--reset-position-ids",
            bool,
            text="refused with learned positions; Megatron-LM's rotary positions ignore it",
        ),
    ),
    "[mixtures of experts](experts.md)": (
        Flag("--num-experts", int, text="`model.experts.count`; 1 is a dense model"),
        Flag("--moe-router-topk", int, 2, text="`model.experts.active`"),
        Flag("--moe-ffn-hidden-size", int, text="`model.experts.ffn_hidden`; by default the dense width"),
        Flag(
            "--moe-shared-expert-intermediate-size",
            int,
            text="`model.experts.shared`, if it is a whole number of experts",
        ),
        Flag(
            "--moe-layer-freq",
            str,
            "1",
            text="`model.experts.dense_layers` and `every`, if they give the same layers",
        ),
        Flag("--moe-router-score-function", str, "softmax", text="`model.experts.scores`"),
        Flag("--moe-router-pre-softmax", bool, text="`model.experts.normalise=false`"),
        Flag("--moe-router-topk-scaling-factor", float, 1.0, text="`model.experts.scale`"),
        Flag(
            "--moe-router-load-balancing-type",
            str,
            "aux_loss",
            text="`seq_aux_loss` is `model.experts.balance=sequence`. So is `aux_loss` with a micro-batch of "
            "1. With a larger one it is refused, since it would depend on the layout.",
        ),
        Flag("--moe-aux-loss-coeff", float, 0.0, text="`model.experts.balance_weight`"),
        Flag(
            "--moe-router-enable-expert-bias",
            bool,
            text="refused, as the bias of `model.experts.balance=bias` moves by another rule",
        ),
        Flag("--moe-z-loss-coeff", float, 0.0, text="`model.experts.z_loss`"),
        Flag("--topk", int, 1, text="Megatron-DeepSpeed's `model.experts.active`"),
        Flag(
            "--expert-interval",
            int,
            2,
            text="Megatron-DeepSpeed's `model.experts.every`. Its mixtures are refused, as they drop tokens.",
        ),
    ),
    "training": (
        Flag("--global-batch-size", int, text="`train.global_batch`; by default micro-batch × data ranks"),
        Flag("--micro-batch-size", int, key="train.micro_batch"),
        Flag("--rampup-batch-size", list, text="a [phase](phases.md) for each batch size"),
        Flag("--train-iters", int, text="`train.steps`"),
        Flag("--train-samples", int, text="`train.steps` or `train.tokens`"),
        Flag("--train-tokens", int, text="the same"),
        Flag("--optimizer", str, "adam", text="`optimizer.name=adamw`; other values are refused"),
        Flag("--lr", float, key="optimizer.lr"),
        Flag("--min-lr", float, 0.0, "optimizer.min_lr"),
        Flag("--lr-warmup-iters", int, 0, text="`optimizer.warmup_steps` or `optimizer.warmup_tokens`"),
        Flag("--lr-warmup-samples", int, text="the same"),
        Flag("--lr-warmup-tokens", int, text="the same"),
        Flag("--lr-warmup-fraction", float, text="the same, as a share of the time until the decay ends"),
        Flag("--lr-warmup-init", float, key="optimizer.initial_lr"),
        Flag("--lr-decay-style", str, "linear", text="`optimizer.schedule`"),
        Flag("--lr-decay-iters", int, text="`optimizer.decay_steps` or `optimizer.decay_tokens`"),
        Flag("--lr-decay-samples", int, text="the same"),
        Flag("--lr-decay-tokens", int, text="the same"),
        Flag("--lr-wsd-decay-iters", int, text="`optimizer.decay_share`"),
        Flag("--lr-wsd-decay-samples", int, text="the same"),
        Flag("--lr-wsd-decay-style", str, "exponential", text="`optimizer.decay_shape`"),
        Flag("--decoupled-lr", float, text="`optimizer.groups`, for the token embedding and the head"),
        Flag("--decoupled-min-lr", float, text="refused unless it is the same multiple of `--min-lr`"),
        Flag("--adam-beta1", float, 0.9, text="`optimizer.betas`"),
        Flag("--adam-beta2", float, 0.999, text="`optimizer.betas`"),
        Flag("--adam-eps", float, 1e-8, "optimizer.eps"),
        Flag("--weight-decay", float, 0.01, "optimizer.weight_decay"),
        Flag("--clip-grad", float, 1.0, "optimizer.clip_norm"),
        Flag("--seed", int, 1234, "run.seed"),
        Flag("--bf16", bool, text="`train.precision=bf16`. With no such flag it is `fp32`."),
        Flag("--fp16", bool, text="`train.precision=bf16`, with a note"),
        Flag("--fp8-format", str, text="`train.precision=fp8`, with a note"),
        Flag("--deterministic-mode", bool, text="`train.deterministic=true`"),
    ),
    "parallelism and memory": (
        Flag("--tensor-model-parallel-size", int, 1, "parallel.tensor"),
        Flag("--pipeline-model-parallel-size", int, 1, "parallel.pipeline"),
        Flag("--context-parallel-size --ds-sequence-parallel-size", int, key="parallel.context"),
        Flag("--expert-model-parallel-size --moe-expert-parallel-size", int, 1, text="`parallel.expert`"),
        Flag("--sequence-parallel", bool, text="`parallel.sequence=true`"),
        Flag(
            "--num-virtual-stages-per-pipeline-rank",
            int,
            text="[`parallel.schedule=interleaved`](pipelines.md), with `parallel.chunks`",
        ),
        Flag("--num-layers-per-virtual-pipeline-stage", int, text="the same"),
        Flag("--recompute-granularity", str, text="`parallel.recompute`: `full` or `selective`"),
        Flag("--recompute-activations", bool, text="`parallel.recompute=selective`"),
        Flag("--checkpoint-activations", bool, text="`parallel.recompute=full`"),
        Flag("--recompute-method", str, text="`block` is `parallel.recompute=N`, for every N-th layer"),
        Flag("--recompute-num-layers", int, 1, text="with `block`, decides that N"),
        Flag("--zero-stage", int, text="`parallel.zero`; stage 0 is 1, which has the same maths"),
        Flag("--use-torch-fsdp2", bool, text="`parallel.zero=3`"),
        Flag("--use-megatron-fsdp --use-custom-fsdp", bool, text="turns on the next flag"),
        Flag("--data-parallel-sharding-strategy", str, "no_shard", text="`parallel.zero`"),
        Flag("--num-distributed-optimizer-instances", int, 1, text="`parallel.zero_ranks`, from the ranks"),
        Flag("--optimizer-cpu-offload --cpu-optimizer", bool, text="`parallel.offload=true`"),
        Flag("--enable-cuda-graph", bool, text="[`train.cuda_graphs=true`](gpus.md#cuda-graphs)"),
        Flag("--cuda-graph-impl", str, "none", text="the same"),
        Flag("--deepspeed-config", str, text="That file is translated too."),
    ),
    "data": (
        Flag("--data-path --train-data-path", list, text="`data.train`, with any weights"),
        Flag("--mock-data", bool, text="`data.train=builtin:python-docs`"),
        Flag(
            "--split",
            str,
            "969,30,1",
            text="`data.valid`, as the validation and test shares together, so that neither is trained on",
        ),
        Flag("--valid-data-path", list, text="`data.valid`"),
        Flag("--seq-length --encoder-seq-length", int, key="data.seq_len"),
        Flag("--mask-prob", float, 0.15, text="for BERT, `data.mask_rate`"),
        Flag("--tokenizer-type", str, text="says whether megadeep can read the tokenizer"),
        Flag("--tokenizer-model --tokenizer-name-or-path --tokenizer-file", str, text="`data.tokenizer`"),
        Flag("--vocab-file", str, text="for GPT-2's BPE, `data.tokenizer`; its merges must lie beside it"),
        Flag("--vocab-size", int, text="`model.vocab_size`, once it is padded"),
        Flag("--vocab-extra-ids", int, 0, text="is added to it"),
        Flag(
            "--make-vocab-size-divisible-by",
            int,
            128,
            text="pads it to a multiple of this number × `parallel.tensor`",
        ),
        Flag("--padded-vocab-size --pad-vocab-size-to", int, key="model.vocab_size"),
        Flag("--eval-interval", int, 1000, text="`train.eval_every`"),
        Flag("--eval-iters", int, 100, text="`data.valid_samples`, in sequences"),
    ),
    "checkpoints and logs": (
        Flag("--save", str, text="`run.dir`. Running the same command again resumes the run."),
        Flag("--load", str, text="refused unless it is `--save`'s folder"),
        Flag("--save-interval --persistent-save-interval", int, key="checkpoint.every"),
        Flag("--save-retain-interval", int, text="`checkpoint.keep_every`; by default every save is kept"),
        Flag("--async-save", bool, text="`checkpoint.mode=background`"),
        Flag("--exit-duration-in-mins", float, key="train.stop_minutes"),
        Flag("--exit-interval", int, text="`train.stop_after`, which stops the run once"),
        Flag("--tensorboard-dir", str, text="`monitor.tensorboard=true`, which logs into the run folder"),
        Flag("--wandb-project", str, text="`monitor.wandb`"),
        Flag("--use-pytorch-profiler", bool, text="`train.profile`, a list of steps"),
        Flag("--profile-step-start", int, 10, text="those steps follow this one"),
        Flag("--profile-step-end", int, 12, text="and end with this one"),
    ),
}

NO_CHECKPOINTS = (
    "megadeep cannot read Megatron-LM's checkpoints, so the weights start at random; `megadeep import` a "
    "Hugging Face copy, and set `train.init_from`"
)
REFUSED = (
    Flag("--attention-dropout", float, 0.1, text="attention's probabilities get no dropout", harmless=0),
    Flag("--eod-mask-loss", bool, text="in pretraining, every position counts in the loss"),
    Flag("--squared-relu --quick-geglu", bool, text="the activation is GELU, ReLU or SwiGLU"),
    Flag("--init-method-xavier-uniform", bool, text="the initial weights are normal"),
    Flag("--embedding-init-method-std", float, text="one deviation serves the embeddings and the layers"),
    Flag(
        "--apply-residual-connection-post-layernorm",
        bool,
        text="the layers stay Pre-LN; `model.residual=post-ln` is the nearest rule",
    ),
    Flag("--multi-latent-attention", bool, text="attention has whole keys and values"),
    Flag("--mtp-num-layers", int, text="the model predicts one token ahead", harmless=0),
    Flag("--spec --yaml-cfg", list, text="what it names is not read"),
    Flag("--weight-decay-incr-style", str, text="the weight decay is constant", harmless="constant"),
    Flag("--moe-expert-capacity-factor", float, text="no token is dropped, as that depends on the layout"),
    Flag("--moe-input-jitter-eps", float, text="the router gets no noise", harmless=0),
    Flag(
        "--moe-router-num-groups --moe-router-topk-limited-devices",
        int,
        text="each token chooses among all experts",
    ),
    Flag("--finetune", bool, text=NO_CHECKPOINTS),
    Flag("--pretrained-checkpoint", str, text=NO_CHECKPOINTS),
    Flag("--use-checkpoint-args", bool, text="the model is the one that the flags describe"),
    Flag("--skip-train", bool, text="the config trains; `megadeep eval` only evaluates"),
)

# A name that ends in = takes values.
NO_EFFECT = {
    "megadeep always does this": """
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --exit-signal-handler
        --calculate-per-token-loss --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32
        --fp32-residual-connection --deepspeed --distributed-backend= --local-rank=""",
    "the same function is computed without it": """
        --apply-layernorm-1p --rotary-interleaved --apply-query-key-layer-scaling
        --no-query-key-layer-scaling""",
    "megadeep chooses its own kernels": """
        --use-mcore-models --use-legacy-models --transformer-impl= --attention-backend= --use-flash-attn*
        --no-*-fusion --cross-entropy-loss-fusion --cross-entropy-fusion-impl= --no-persist-layer-norm
        --disable-mem-efficient-ln --abort-on-unmet-fused-kernel-constraints --moe-grouped-gemm
        --moe-use-legacy-grouped-gemm --moe-permute-fusion --moe-router-fusion --cuda-graph-scope=
        --cuda-graph-warmup-steps= --te-rng-tracker --use-cpu-initialization --manual-gc --manual-gc-interval=
        --no-manual-gc-eval --empty-unused-memory-level= --cpu-torch-adam --ds-fused-adam""",
    "`train.precision` settles all rounding, and needs no loss scale": """
        --loss-scale= --initial-loss-scale= --min-loss-scale= --loss-scale-window= --hysteresis=
        --fp16-lm-cross-entropy --grad-reduce-in-bf16 --use-precision-aware-optimizer --main-grads-dtype=
        --main-params-dtype= --exp-avg-dtype= --exp-avg-sq-dtype= --moe-router-dtype= --fp8-recipe=
        --fp8-margin= --fp8-interval= --fp8-amax-history-len= --fp8-amax-compute-algo= --fp8-param-gather
        --no-fp8-wgrad""",
    "megadeep arranges its own stages, buffers and transfers": """
        --tp-comm-overlap --tp-comm-overlap-cfg= --tp-comm-overlap-rs-dgrad --disable-tp-comm-*
        --tp-comm-bootstrap-backend= --no-async-tensor-model-parallel-allreduce --cp-comm-type=
        --hierarchical-context-parallel-sizes= --no-overlap-p2p-communication --overlap-p2p-communication*
        --no-scatter-gather-tensors-in-pipeline --use-ring-exchange-p2p --no-align-*
        --overlap-param-gather-with-optimizer-step --ddp-bucket-size= --ddp-num-buckets=
        --ddp-average-in-collective --ddp-pad-buckets-for-high-nccl-busbw --DDP-impl=
        --*-contiguous-buffers-in-*ddp --use-tp-pp-dp-mapping --nccl-communicator-config-path=
        --defer-embedding-wgrad-compute --wgrad-deferral-limit= --decoder-*-pipeline-num-layers=
        --account-for-*-in-pipeline-split --standalone-embedding-stage --pipeline-model-parallel-layout=
        --pipeline-model-parallel-split-rank= --microbatch-group-size-per-virtual-pipeline-stage=
        --pp-partition-method= --no-pipeline-parallel --expert-tensor-parallel-size=
        --moe-token-dispatcher-type= --moe-enable-deepep --moe-shared-expert-overlap --moe-layer-recompute
        --recompute-modules= --distribute-saved-activations --deepspeed-activation-checkpointing
        --checkpoint-num-layers= --partition-activations --contigious-checkpointing --checkpoint-in-cpu
        --synchronize-each-layer --zero-reduce-scatter --zero-contigious-gradients --zero-*-bucket-size=
        --remote-device= --use-pin-memory --optimizer-offload-fraction= --overlap-cpu-optimizer-d2h-h2d
        --create-moe-param-group --distributed-timeout-minutes=""",
    "it only adjusts a flag that is refused": """
        --start-weight-decay= --end-weight-decay= --moe-pad-expert-input-to-capacity --moe-token-drop-policy=
        --moe-router-bias-update-rate= --moe-router-group-topk= --moe-loss-coeff= --moe-*-capacity-factor=
        --moe-min-capacity= --disable-moe-token-dropping --q-lora-rank= --kv-lora-rank= --qk-head-dim=
        --qk-pos-emb-head-dim= --v-head-dim= --mtp-loss-scaling-factor= --sgd-momentum= --bert-no-binary-head
        --decoder-seq-length= --short-seq-prob=""",
    "megadeep reads data in its own way": """
        --data-impl= --data-cache-path= --no-mmap-bin-files --mmap-warmup --num-workers= --valid-num-workers=
        --num-dataset-builder-threads= --dataloader-type= --no-create-attention-mask-in-dataloader
        --merge-file= --tiktoken-*= --test-data-path= --trust-remote-code --legacy-tokenizer""",
    "checkpoints have one format, and a resume restores everything": """
        --ckpt-format= --ckpt-fully-parallel-* --no-ckpt-fully-parallel-save --ckpt-assume-constant-structure
        --use-dist-ckpt --dist-ckpt-*= --auto-detect-ckpt-format --universal-checkpoint --no-save-optim
        --no-save-rng --no-load-optim --no-load-rng --non-persistent-*= --override-*-scheduler
        --use-checkpoint-*-scheduler --exit-on-missing-checkpoint""",
    "megadeep has its own logs and checks": """
        --log-interval= --log-* --no-log-* --logging-level= --tensorboard-*= --wandb-*= --timing-log-*=
        --no-barrier-with-level-1-timing --moe-per-layer-logging --no-one-logger --one-logger-*= --profile
        --profile-ranks= --profile-backward --record-memory-history --memory-snapshot-path=
        --no-check-for-nan-in-loss-and-grad --check-for-spiky-loss --rerun-mode= --straggler-*=
        --check-weight-hash-across-dp-replicas-interval= --adlr-autoresume --adlr-autoresume-interval=
        --enable-ft-package --kill-switch-path= --trigger-path=""",
}
