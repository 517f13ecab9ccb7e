"""Reading launch scripts. Bash itself, with a `torchrun` that prints its arguments, is the reference."""

import random
import subprocess

import pytest

from megadeep.errors import UserError
from megadeep.migrate.run import migrate
from megadeep.migrate.shell.script import Script
from tests.migrate.references import SMALL, migrated

RUN = "torchrun pretrain_gpt.py --num-layers"
WHOLE = f"torchrun pretrain_gpt.py {SMALL} --train-iters 10"
SCRIPTS = [
    f'A=1; B=${{B:-$A}}; : "${{C:=3}}"; D=; {RUN} $B $C ${{D:-4}} "${{D-5}}" ${{A:+6}} ${{E:+7}} "$@"',
    f'A=(--a 1 # why\n "--b 2" \\\n # --c\n); A+=(x); {RUN} "${{A[@]}}" ${{A[@]}} "${{A[*]}}" '
    "${#A[@]} ${A[2]}",
    f'A=(1 2 3); E=(); declare -A M=([s]=4 [m]=5); K=m; {RUN} "${{E[@]}}" ${{A[@]:1}} ${{M[$K]}} ${{!K:-0}}',
    f"N=7; let M=N*2; ((N++)); ((M += 2)); {RUN} $((N * 3 / 5)) $[M-1] $(( -7 / 2 )) $((2**10 % (N + 1)))",
    f"N=3; {RUN} $((N > 2 ? N : 0)) $((N == 3 && N < 2)) $(expr $N \\* 4) `echo $N` $((1 << N))",
    f'S=" \\\n --a 1 \\\n --b \'2,3\'\n"; S="$S --c"; S+=" --d"; {RUN} $S \\\n --e=$NONE_ # \\\n'.replace(
        "$NONE_", "5"
    ),
    f'ARGS="$ARGS --a"; ARGS="${{ARGS}} --b"; {RUN} $ARGS a#b \'$ARGS\' "\\$x \\"q\\"" a\\ b',
    f"P=/a/b.tar.gz; T=1_000; U=Ab; {RUN} ${{P%.*}} ${{P%%.*}} ${{P#*/}} ${{P##*/}} "
    "${T//_} ${U,,} ${P:1:3}",
    f'{RUN} $(dirname /a/b/c) "$(basename /a/b)" $(seq 1 3) $(echo aXX | sed "s/X/b/g")',
    f'S=m; if [ $S = s ]; then L=1; elif [[ "$S" == m* && -z $U ]]; then L=2; else L=3; fi; {RUN} $L',
    f'L=1; [ $L -gt 0 ] && L=2 || L=3; ! test -n "$U" && L=$((L + 2)); if ((L > 9)); then L=0; fi; {RUN} $L',
    f'S=7b\ncase "$S" in\n 1b | 3b) L=1 ;;\n (7*) L=2; M=3 ;;\n *) exit 1\nesac\n{RUN} $L $M',
    f'for n in a b c; do [ $n = c ] && break; D+="1 $n "; done;'
    f"for ((i=0; i<2; i++)); do D+=$i; done; {RUN} $D",
    f"up() {{ local n=$1; echo $(((n + $2 - 1) / $2)); return; }}; n=9; {RUN} $(up 10 4) $n",
    f'function go {{\n while [ $# -gt 1 ]; do shift; done\n {RUN} "$@"\n}}\ngo 1 2 "3 4"',
    f"L=2; CMD=\"{RUN} $L --s 'a b'\"; echo $CMD >/dev/null; eval $CMD 2>&1 | cat",
    f"export L=2; export CMD=\"{RUN} $L\"; bash -c '$CMD --rank $L'",
    f"L=1; (L=2); M=$(L=3; echo $L); L=4 true; {RUN} $L $M",
    f"L=2\nA=$(cat <<-EOF\n\t--a $L it's \\$L\n\tEOF\n)\nB=$(cat <<'EOF'\n$L\nEOF\n)\n{RUN} $A $B",
    f"L=2\nbash <<EOF\nM=3\n{RUN} $L \\$M\nEOF\n",
    f"{RUN} 1 --a \\\n# --b \\\ntrue\nexit\n{RUN} 2",
    f'set -e; set -- a b c d; shift 3; A=(x y z); unset "A[1]"; set -- "$@" e; {RUN} "$@" "${{A[@]}}"',
    f"declare -i L=2*3; L+=4; f() {{ local L; declare M=1; echo ${{L:-2}}; }}; f >/dev/null;"
    f"{RUN} $L $(f) ${{M:-0}}",
    f"go() {{ {RUN} ${{L:-2}} $M; }}; L=6 true; M=1; L=7 M=$L go",
    f"env A=1 B=2 bash -c '{RUN} ${{A:-3}} ${{B:-4}}'",
    f'echo \'L=${{1:-2}}\' > ./s.sh; . s.sh 6; export $(echo A=1 B=2) "C=3 4"; {RUN} $L $A $B "$C" $#',
    f"for n in {{08..10}}; do D+=$n; done; {RUN} $D a{{1,2}}b{{2..1}} '{{1,2}}' \"{{1..2}}\"",
    f"for a in 1 2; do for b in 3 4; do D+=$a$b; continue 2; done; D+=x; done; {RUN} $D",
    f"S=7b; [[ $S == '7*' ]] && L=1 || L=2; case $S in '?b') M=1;; \"7b\") M=2;; esac; {RUN} $L $M",
    f"A=1,2,3; IFS=,; for n in $A; do D+=$n-; done; unset IFS; {RUN} $D $A",
]


@pytest.mark.parametrize("text", SCRIPTS, ids=range(len(SCRIPTS)))
def test_the_words_are_those_that_bash_passes(tmp_path, text):
    printing = "torchrun() { printf '%s\\n' \"$@\"; }; export -f torchrun\n"
    bash = subprocess.run(
        ["bash", "-c", printing + text],
        cwd=tmp_path,
        env={"PATH": "/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    (script := Script({})).read("a.sh", text)
    assert not bash.stderr
    assert [words[1:] for _, words in script.commands] == [bash.stdout.splitlines()]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, flags="", **options):
        (tmp_path / "a.sh").write_text(text)
        return migrated(tmp_path, flags, ["a.sh"], **options)

    return read


def test_nothing_runs_and_nothing_is_written(read, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERS", "9")
    (tmp_path / "kept").touch()
    text = "rm kept; mkdir made; A=$(touch one) B=`touch two`; echo x > three\n"
    text += "eval 'touch four'; bash -c 'touch five'\n"
    config, _ = read(f"{text}{WHOLE} --num-layers ${{LAYERS:-3}} | tee log > >(touch six)")
    assert config.model.layers == 3
    assert {path.name for path in tmp_path.iterdir()} == {"a.sh", "kept", "migrated.yaml"}


@pytest.mark.parametrize(
    ("text", "cause", "variable"),
    [
        ("LR=$(python -c 'print(1)')", r"`python …` \(a.sh, line 1\)", "LR"),
        ("f() { LR=1; [ -f x ] && return; LR=2; }; f", r"a condition .* gives \$LR `1` or `2`", "LR"),
        ("f() { [ -f x ] && { echo 1; return; }; echo 2; }; LR=$(f)", "a condition", "LR"),
        ("f() { for LR in 1 2; do [ -f x ] && return; done; }; f", "a condition", "LR"),
        ("f() { for n in 1; do LR=1; [ -f x ] && break; return; done; LR=2; }; f", "a condition", "LR"),
        ("for LR in 1 2; do [ -d $LR ] && break; done", "a condition", "LR"),
        ("for LR in 1 2; do for n in 1; do [ -d x ] && break 2; done; done", "a condition", "LR"),
        ("LR=1; for n in 1; do [ -d x ] || continue; LR=2; done", "a condition", "LR"),
        ("LR=1; while true; do [ -d run$LR ] || break; ((LR++)); done", "a condition", "LR"),
        ("LR=$2", r"the script's argument \$2", "2"),
        ("LR=${RATE}", r"\$RATE", "RATE"),
        ("LR=<Your rate>", r"\$LR, which a.sh leaves to be filled in", "LR"),
        ("LR=1; [ -d x ] && LR=2", r"a condition \(a.sh, line 1\), which gives \$LR `2` or `1`", "LR"),
        ("case $1 in a) LR=1;; *) LR=0.5;; esac", r"a condition on the script's argument \$1", "1"),
        ("read LR", "`read LR`", "LR"),
    ],
)
def test_an_unknown_value_is_named_and_can_be_given_in_two_ways(read, text, cause, variable):
    text += f"\n{WHOLE} --lr $LR"
    with pytest.raises(UserError, match=f"(?s)--lr depends on {cause}.*`-- --lr VALUE`"):
        read(text, accepts=True)
    assert read(text, "--lr 0.5")[0].optimizer.lr == 0.5
    assert read(text, variables={variable: "0.5"})[0].optimizer.lr == 0.5


@pytest.mark.parametrize("before", ["--bf16", "--log-throughput", "--log-interval 1", "--seed 1"])
@pytest.mark.parametrize("text", ["MORE=$(cat nowhere)", 'test -d x && MORE="--swiglu"', "source nowhere"])
def test_unknown_flags_are_not_taken_for_a_value(read, text, before):
    with pytest.raises(UserError, match="further flags: they depend on"):
        read(f"{text}\n{WHOLE} {before} $MORE")


@pytest.mark.parametrize(
    "text",
    [
        "L=3; while true; do [ -f ready ] && break; sleep 1; done",
        "L=3; f() { local L=1; [ -f x ] && return; L=2; }; f",
        "for n in 1 2; do [ -f x ] && break; done; L=3",
        "f() { L=3; if [ -f x ]; then return; else exit 1; fi; L=1; }; f",
        "L=3; cp weights.bin /tmp; cat weights.bin > copy",
    ],
)
def test_what_every_way_through_a_script_agrees_on_is_known(read, tmp_path, text):
    (tmp_path / "weights.bin").write_bytes(bytes(9))
    assert read(f"{text}\n{WHOLE} --num-layers $L")[0].model.layers == 3


@pytest.mark.parametrize(
    "text",
    [
        'D=$(curl -H "Authorization: Bearer $KEY" host); RUN --data-path $D',
        "RUN --save $(fetch --token $KEY) $(fetch $KEY)",
        "RUN --hf-token $KEY --wandb-key=$KEY --bf16 TOKEN=$KEY $KEY",
        "RUN\n--hf-token=$KEY",
        '[ -f x ] && A="--hf-token $KEY"; RUN $A',
        "source <(vault $KEY); printf -v LR %s $KEY; RUN --lr $LR",
        "RUN --load s3://me:$KEY@bucket/a",
        "{ true; } TOKEN=hf_a1b2c3",
    ],
)
def test_no_secret_is_shown(read, tmp_path, text):
    text = f"export KEY=hf_a1b2c3\n{text.replace('RUN', WHOLE)}"
    try:
        said = read(text, accepts=True)[1] + (tmp_path / "migrated.yaml").read_text()
    except UserError as error:
        said = str(error)
    assert "a1b2c3" not in said


def test_settings_that_cannot_be_read_or_are_not_used_are_named(read):
    text = f'eval "$(python sizes.py)"\nexport $(grep -v "^#" .env)\neval "{WHOLE} --log-interval $(nproc)"'
    report = read(text, variables={"LAYRES": "6", "1": "a"})[1]
    for said in (
        "eval of `python …` (a.sh, line 1)",
        "export of `grep …`",
        "--var LAYRES: no",
        "--var 1: no",
    ):
        assert said in report
    assert "nproc" not in report
    assert "--var" not in read(f"{WHOLE} --seed $1 --lr $LR", variables={"LR": "1", "1": "1"})[1]


def test_the_deepspeed_config_is_the_one_that_the_script_leaves(read, tmp_path):
    (tmp_path / "ds.json").write_text('{"gradient_clipping": 7}')
    (tmp_path / "template.json").write_text('{"gradient_clipping": 3}')
    text = f"cp template.json ./ds.json\nEDIT\n{WHOLE} --deepspeed_config ds.json"
    assert read(text.replace("EDIT", ""))[0].optimizer.clip_norm == 3
    assert read(text.replace("EDIT", "sed -i s/3/5/ ds.json"))[0].optimizer.clip_norm == 5
    with pytest.raises(UserError, match=r"ds\.json depends on `sed …`"):
        read(text.replace("EDIT", "sed -i -E 's/[0-9]+/5/' ds.json"))
    (tmp_path / "template.json").write_text('{"steps_per_print": 3}')
    assert "DeepSpeed ignores --clip-grad" in read(text)[1]


def test_a_script_that_another_starts(tmp_path):
    (tmp_path / "a.sh").write_text("export LAYERS=6\nsrun bash b.sh")
    (tmp_path / "b.sh").write_text(f"{WHOLE} --num-layers ${{LAYERS:-2}}")
    assert migrated(tmp_path, files=[tmp_path / "a.sh", tmp_path / "b.sh"])[0].model.layers == 6


def test_what_is_assumed_is_said(read):
    text = f'[ "$BIG" = 1 ] && L=8\n[ -f x ] || {{ L=1; exit 1; }}\n{WHOLE} --num-layers ${{L:-2}} $MORE'
    config, report = read(f"[ $# = 0 ] && exit 1\n{text}\n--swiglu")
    assert (config.model.layers, config.model.activation) == (2, "gelu-tanh")
    for said in ("$BIG: not set", "$MORE: it is not set", "line 5: no \\ joins --swiglu"):
        assert said in report


def test_sourced_files_and_a_template_of_the_deepspeed_config_are_read(tmp_path):
    (tmp_path / "sizes.sh").write_text("STAGE=2 LAYERS=6")
    (tmp_path / "template.json").write_text(
        '{"zero_optimization": {"stage": ZERO}, "gradient_clipping": CLIP}'
    )
    (tmp_path / "a.sh").write_text(
        'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" &> /dev/null && pwd); . $HERE/sizes.sh\n'
        'sed "s/ZERO/$STAGE/" template.json | sed s/CLIP/0.5/ > ds.$JOB.json\n'
        f"{WHOLE} --num-layers $LAYERS --deepspeed --deepspeed_config=ds.$JOB.json"
    )
    config, _ = migrated(tmp_path, files=[tmp_path / "a.sh"])
    assert (config.model.layers, config.parallel.zero, config.optimizer.clip_norm) == (6, 2, 0.5)


def test_a_config_in_a_here_document_may_have_unknown_values_that_do_not_matter(read, tmp_path):
    text = (
        'cat > ds.json <<EOT\n{"train_batch_size": $(nproc), "steps_per_print": ${N}0,\n'
        '"bf16": {"enabled": true},'
        f'"zero_optimization": {{"stage": $STAGE}}}}\nEOT\n{WHOLE} --deepspeed_config ds.json'
    )
    config, report = read(text, variables={"STAGE": "3"})
    assert (config.parallel.zero, config.train.precision, config.train.global_batch) == (3, "bf16", 8)
    assert "train_batch_size: Megatron-LM's flags decide it" in report
    with pytest.raises(UserError, match=r"zero_optimization.stage cannot be known .* depends on \$STAGE"):
        read(text)
    (tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 2}}')
    assert migrated(tmp_path, files=["own.json", "a.sh"])[0].parallel.zero == 2


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("#SBATCH --nodes=3\nsrun torchrun --nproc_per_node 4 --nnodes=$SLURM_NNODES", 12),
        ("deepspeed --num_gpus 2 --num_nodes 2", 4),
        ("mpirun -np 6 python -u", 6),
    ],
)
def test_without_a_global_batch_the_launcher_decides_it(read, launcher, ranks):
    flags = f"{SMALL.replace('--global-batch-size 8', '')} --train-iters 1 --tensor-model-parallel-size 2"
    assert read(f"{launcher} pretrain_gpt.py {flags}")[0].train.global_batch == ranks
    with pytest.raises(UserError, match="give it as --ranks N"):
        read(f"torchrun --nproc_per_node 2 --nnodes $N pretrain_gpt.py {flags}")
    with pytest.raises(UserError, match="give it as --ranks N"):
        read(f"deepspeed -H hosts --num_gpus 2 pretrain_gpt.py {flags}")
    assert read(f"torchrun --nnodes $N $PROGRAM {flags}", ranks=8)[0].train.global_batch == 8


def test_a_file_of_flags_saved_on_windows(tmp_path):
    text = "\ufeff# sizes\n" + f"{SMALL} --train-iters 7".replace(" --", "\n--")
    (tmp_path / "flags.txt").write_text(text, newline="\r\n")
    assert migrated(tmp_path, files=[tmp_path / "flags.txt"])[0].train.steps == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("echo hello", "found no command with Megatron-LM's --num-layers.*only its ds_config.json"),
        (f"for n in 1 2; do {WHOLE} --seed $n; done", "2 training commands, with different flags"),
        (f"{WHOLE} --deepspeed_config ds.json", "names ds.json, which is not here"),
        ('A=1\nB="open', 'a.sh, line 2: the " is never closed'),
        ("if true; then\nA=1\n", "unexpected end of the text, where Bash needs `fi`"),
        ("cat <<EOF\n{}\n EOF", "no line holds just EOF"),
        ("while true; do :; done", "loops too long"),
        ("f() { f; }; f", "calls itself"),
        ("source a.sh", "calls itself"),
        ("A=x; while true; do A=$A$A; done", "grows beyond"),
        (WHOLE.replace(" --train", " \\ \n--train"), r"(?s)is required.*line 2: no \\ joins --train-iters"),
        ("A\0=1", "not UTF-8 text"),
    ],
)
def test_a_script_that_cannot_be_read(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_damaged_script_gives_a_config_or_one_error(tmp_path):
    chance, path = random.Random(0), tmp_path / "a.sh"
    for _ in range(300):
        text = list(chance.choice(SCRIPTS).replace(RUN, f"{WHOLE} --seed"))
        for _ in range(chance.randint(1, 3)):
            text[chance.randrange(len(text))] = chance.choice(["", *"$(){}[]'\"`\\#;&|<>=-\n 0"])
        path.write_text("".join(text))
        try:
            assert "\nmodel:\n" in migrate([str(path)], accepts=True)[0]
        except UserError as error:
            assert "\0" not in str(error)
