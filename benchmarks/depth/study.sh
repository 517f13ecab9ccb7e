#!/usr/bin/env bash
# Trains the runs behind one table of the manual, and draws them in OUT/STUDY.html.
#
#   benchmarks/depth/study.sh STUDY [options of megadeep sweep, such as --jobs 4]
#
# TEXT is tinyshakespeare, and TOKENIZER is the BPE of the gcide and bpe studies. The same command goes on
# after an interruption. A run of 1,000 steps takes about 2.3 s a layer on one core.
set -euo pipefail

here=$(dirname "$0") study=${1:-} options=("${@:2}") folders=()
: "${TEXT:=input.txt}" "${TOKENIZER:=gpt2-tiny-vocab.json}" "${OUT:=runs/depth}"
output=model.beta_placement=output

# sweep FOLDER CONFIG [ARGUMENT ...]. Status 1 is a run that failed, and the study goes on without it.
sweep() {
    megadeep sweep "$2" --out "$OUT/$1" "data.train=$TEXT" "${@:3}" "${options[@]}" || (($? == 1))
    [[ " ${folders[*]} " == *" $OUT/$1 "* ]] || folders+=("$OUT/$1")
}

# recipe NAME LAYERS RATES [ARGUMENT ...]. Each recipe has one folder, so the studies share their runs.
recipe() {
    local rule=${1%%,*} config=muon settings=() swiglu=(model.activation=swiglu model.ffn_hidden=80)
    local depths=model.layers=$2
    case $1 in
        *,adamw) config=adamw ;;
        deepnorm,muon) settings=("$output") ;;
        deepnorm,muon,swiglu) settings=("$output" "${swiglu[@]}") ;;
        deepnorm,muon,modern)
            settings=("$output" "${swiglu[@]}" model.positions=rope model.norm=rmsnorm model.embed_norm=true) ;;
        pre-ln,muon,completep) settings=("$output") depths=model.layers,model.beta=$2 ;;  # β = (2 × layers)^-½
    esac
    sweep "$1" "$here/$config.yaml" "model.residual=$rule" "${settings[@]}" \
        --vary "$depths" --vary "optimizer.lr=$3" "${@:4}"
}

# dictionary NAME [TOKENIZER]. Prepares all of dict-gcide, by default as characters, for the sweeps that follow.
dictionary() {
    [[ -e $OUT/gcide.txt ]] || python3 "$here/gcide.py" "$OUT/gcide.txt" --characters "$OUT/characters.json"
    TEXT=$OUT/gcide-$1
    [[ -e $TEXT.idx ]] || megadeep prepare "$OUT/gcide.txt" --out "$TEXT" --tokenizer "${2:-$OUT/characters.json}"
    options+=("data.tokenizer=$TEXT.tokenizer.json")
}

shape=model.layers,model.hidden,model.heads,model.ffn_hidden,model.streams
deep=16:48:2:40:2 wide=4:64:4:176:1

# contest SHAPES RULE RATES SEEDS
contest() {
    sweep equal-size "$here/gcide.yaml" --vary "$shape=$1" --vary "model.residual=$2" \
        --vary "optimizer.lr=$3" --seeds "$4"
}

case $study in
    equal-size)
        dictionary characters
        contest "$deep,$wide,16:48:2:48:1,4:64:4:160:2,4:96:4:80:1" deepnorm 0.01 3
        contest "$wide" pre-ln 0.02 3
        contest "$deep" deepnorm 0.02 3
        contest "$deep" deepnorm 0.005,0.04 1
        contest "$wide" deepnorm 0.005,0.007,0.014,0.02 1
        contest "$wide" pre-ln 0.01,0.04 1
        contest 3:80:5:176:1,4:80:5:96:1 deepnorm 0.01 1
        ;;
    equal-time)
        dictionary characters
        sweep equal-time "$here/gcide.yaml" --vary "$shape,train.steps=$deep:4000,$wide:8000" --seeds 3
        ;;
    bpe)
        dictionary bpe "$TOKENIZER"
        sweep bpe "$here/gcide-bpe.yaml" --vary "$shape=16:96:4:144:2,4:160:10:432:1"
        ;;
    experts)
        dictionary characters
        for model in dense experts; do
            sweep "$model" "$here/gcide-$model.yaml" --vary model.layers=16,64 --vary optimizer.lr=0.01,0.02 --seeds 3
            sweep "$model" "$here/gcide-$model.yaml" --vary model.layers=16,64 --vary optimizer.lr=0.005,0.04
        done
        ;;
    hops)
        TEXT=builtin:hops models=model.layers,model.hidden,model.residual=16:32:deepnorm,16:32:pre-ln,4:64:deepnorm
        sweep hops tiny-hops --vary "$models" --vary optimizer.lr=0.01 --seeds 3
        half=(train.global_batch=8 train.micro_batch=8 train.precision=fp32 --vary "$models")
        sweep hops,half tiny-hops "${half[@]}" --vary optimizer.lr=0.005,0.01 --seeds 3
        sweep hops,half tiny-hops "${half[@]}" --vary optimizer.lr=0.02
        ;;
    deepest)
        sweep deepest "$here/muon.yaml" "$output" train.precision=bf16 \
            --vary model.layers=256,1024 --vary model.streams,train.steps=4:1000,1:2000
        ;;
    depths)
        recipe deepnorm,muon 4,16,64 0.01 --seeds 3
        recipe deepnorm,muon,swiglu 4,16,64 0.01 --seeds 3
        recipe deepnorm,muon,modern 4,16,64 0.01 --seeds 3
        recipe pre-ln,muon 4,16,64 0.02 --seeds 3
        recipe pre-ln,muon,completep 4:0.3536,16:0.1768,64:0.0884 0.02 --seeds 3
        recipe deepnorm,adamw 4,16,64 0.01 --seeds 3
        recipe deepnorm-skip,adamw 4,16,64 0.01 --seeds 3
        recipe pre-ln,adamw 4,16,64 0.08 --seeds 3
        recipe deepnorm-skip,muon 16 0.01 --seeds 3
        recipe keel,muon 16 0.02 --seeds 3
        recipe post-ln,muon 16 0.005 --seeds 3
        recipe keel,adamw 16 0.01 --seeds 3
        recipe post-ln,adamw 16 0.01 --seeds 3
        recipe deepnorm,muon 256 0.01
        recipe pre-ln,muon 256 0.02
        recipe deepnorm,adamw 256 0.01
        recipe deepnorm-skip,adamw 256 0.01
        recipe deepnorm,muon 1024 0.01 parallel.pipeline=2
        ;;
    rates)
        recipe deepnorm,muon 4,16,64 0.005,0.01,0.02
        recipe deepnorm,adamw 4,16,64 0.005,0.01,0.02
        recipe deepnorm,adamw 4,64 0.04
        recipe deepnorm,muon,swiglu 16 0.005,0.01,0.02
        recipe deepnorm,muon,modern 16 0.005,0.01,0.02
        recipe pre-ln,muon 16 0.005,0.01,0.02,0.04
        recipe pre-ln,muon,completep 16:0.1768 0.005,0.01,0.02,0.04
        recipe pre-ln,adamw 16 0.005,0.01,0.02,0.04,0.08,0.16
        recipe deepnorm-skip,muon 16 0.005,0.01,0.02
        recipe keel,muon 16 0.005,0.01,0.02,0.04
        recipe post-ln,muon 16 0.0025,0.005,0.01,0.02
        recipe keel,adamw 16 0.005,0.01,0.02
        recipe post-ln,adamw 16 0.005,0.01,0.02
        ;;
    margin)  # A collapse at this rate would come early.
        sweep margin "$here/adamw.yaml" optimizer.lr=0.03 train.stop_after=200 \
            --vary model.layers=4,16,64,256 --vary model.residual=deepnorm,deepnorm-skip
        ;;
    widths)
        brief=(model.layers=2 train.steps=300 optimizer.warmup_steps=30)
        wide=(model.hidden=256 model.heads=16 optimizer.base_hidden=32 --vary optimizer.lr=0.01,0.02,0.04,0.08)
        sweep widths,muon,32 "$here/muon.yaml" "$output" "${brief[@]}" --vary optimizer.lr=0.005,0.01,0.02,0.04,0.08
        sweep widths,muon,256 "$here/muon.yaml" "$output" "${brief[@]}" "${wide[@]}"
        sweep widths,adamw,32 "$here/adamw.yaml" "${brief[@]}" --vary optimizer.lr=0.005,0.01,0.02,0.04
        sweep widths,adamw,256 "$here/adamw.yaml" "${brief[@]}" "${wide[@]}"
        ;;
    defaults)  # Each width at its derived rate, which null asks for, and at twice that.
        sizes=(train.steps=200 --vary model.layers=4,16,64 --seeds 3)
        sweep defaults,recommended "$here/task-recommended.yaml" "${sizes[@]}" \
            --vary model.hidden=32,64,128 --vary optimizer.lr=null,0.02
        sweep defaults,keys "$here/task.yaml" "${sizes[@]}" \
            --vary model.hidden,optimizer.lr=32:null,32:0.01,64:null,64:0.005,128:null,128:0.0025
        ;;
    schedules)
        sweep schedules "$here/task-recommended.yaml" --vary optimizer.schedule=linear,cosine --seeds 3
        sweep schedules "$here/task-recommended.yaml" --vary optimizer.schedule=wsd \
            --vary optimizer.decay_share=0.6,0.3 --seeds 3
        ;;
    compute)
        keys=model.layers,model.hidden,model.heads,optimizer.base_hidden,train.steps
        sweep compute "$here/muon.yaml" "$output" --vary "$keys=64:32:2:null:1000,16:32:2:null:1300,4:128:8:32:1000"
        if [[ ! -e $OUT/grown/config.yaml ]]; then
            megadeep train "$here/muon.yaml" "run.dir=$OUT/before-growing" "data.train=$TEXT" "$output" \
                train.steps=1300 train.stop_after=800
            megadeep grow "$OUT/before-growing/checkpoints/step-00000800" "$OUT/grown" --layers 64
        fi
        megadeep train "$OUT/grown/config.yaml" train.stop_after=null
        folders+=("$OUT/before-growing" "$OUT/grown")
        ;;
    gcide)
        TEXT=$OUT/gcide-8MB.txt
        [[ -e $TEXT ]] || python3 "$here/gcide.py" "$TEXT" --megabytes 8
        task=("data.tokenizer=$TOKENIZER" data.valid=0.01 data.valid_samples=128)
        task+=(train.steps=400 train.precision=bf16 optimizer.base_hidden=32)
        shapes=model.layers,model.hidden,model.heads=8:128:8,64:128:8
        sweep gcide,deepnorm "$here/muon.yaml" "${task[@]}" "$output" --vary "$shapes,16:256:16"
        sweep gcide,pre-ln "$here/muon.yaml" "${task[@]}" model.residual=pre-ln optimizer.lr=0.02 --vary "$shapes"
        ;;
    nanogpt)
        sweep nanogpt nanogpt-cpu monitor.on_spike=ignore
        ;;
    *)
        echo "usage: $0 STUDY [OPTION ...]; the studies are equal-size, equal-time, bpe, experts, hops," \
            "deepest, depths, rates, margin, widths, defaults, schedules, compute, gcide and nanogpt" >&2
        exit 2
        ;;
esac
megadeep report "${folders[@]}" --out "$OUT/$study.html"
