import random
from pathlib import Path

import pytest
import yaml

from megadeep import load_config
from megadeep.checkpoint import run_config
from megadeep.config import yaml_text
from megadeep.config.files import shipped_configs
from megadeep.errors import UserError

CLEAN = """\
run: {dir: runs/é}
model:
  layers: 4
  hidden: 32
  heads: 4
data: {train: builtin:python-docs, seq_len: 16}
train: {steps: 10, global_batch: 8, micro_batch: 2}
optimizer:
  lr: 1e-3
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides):
        (tmp_path / "sub").mkdir(exist_ok=True)
        (tmp_path / "sub/c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config("sub/c.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.rstrip(),
        f"---\n# a comment\n{CLEAN}parallel:\n",
        CLEAN.replace("1e-3", "1.0E-3").replace("steps: 10", "steps: 1e1"),
        CLEAN.replace("heads: 4", "heads: *n").replace("layers: 4", "layers: &n 4"),
        CLEAN.replace("  lr: 1e-3", "  <<: {lr: 5}\n  lr: .001"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved) == load(CLEAN)
    assert load(saved).optimizer.lr == 0.001


def test_paths_start_at_the_working_folder_or_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    config = load(CLEAN, "data.train=~/text")
    assert (config.run.dir, config.data.train) == (str(tmp_path / "runs/é"), "/home/someone/text")


@pytest.mark.parametrize(
    "name",
    ["2026-12-25", "no", "007", "12:30", "a #1", "a: b", "*x", "a=b", "5", "1.10", "3e-4", "20261225_0949"],
)
def test_an_override_that_is_text_stays_text(load, name):
    assert Path(load(CLEAN, f"run.dir={name}").run.dir).name == name


@pytest.mark.parametrize("name", ["2026-12-25", "2026-13-45", "no", "on", "007", "0x1F", "12:30", "=", "-_"])
def test_what_only_looks_like_a_date_a_boolean_or_a_number_is_text(load, name):
    assert load(f"{CLEAN}monitor:\n  wandb: {name}").monitor.wandb == name
    assert load(CLEAN, f"monitor.wandb={name}").monitor.wandb == name


@pytest.mark.parametrize(
    "override",
    [
        "run.dir=s3://bucket/run",
        "data.train=https://example.org/a.txt",
        "data.valid=hf://datasets/a/b",
        "data.tokenizer=s3://bucket/tokenizer.json",
        "data.train=[a, 's3://bucket/b']",
        "data.train={source: a, target: 's3://bucket/b'}",
    ],
)
def test_a_url_is_not_taken_for_a_folder(load, override):
    with pytest.raises(UserError, match=rf"^{override.partition('=')[0]}.*: is a URL"):
        load(CLEAN, override)


def test_overrides_take_yaml_values(load):
    blend = "data.train=[{path: a, weight: 1}, {path: b, weight: 2}]"
    config = load(
        CLEAN, "optimizer.betas=[0.8, 9e-1]", "model.ffn_hidden=null", blend, "data.train.1.weight=5"
    )
    assert config.optimizer.betas == (0.8, 0.9)
    assert [source.weight for source in config.data.train] == [1, 5]
    assert load(CLEAN, "model={layers: 9}", "model.tie_embeddings=false").model.hidden == 32


BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}1]\n" for i in range(15))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("layers", "layrs"),
            r"c.yaml, line 3: unknown key model.layrs; did you mean model.layers\?",
        ),
        (CLEAN.replace("optimizer", "optimiser"), r"unknown key optimiser; did you mean optimizer\?"),
        (CLEAN + "  lr: 2\n", "line 10: duplicate key optimizer.lr, first set on line 9"),
        (CLEAN + "model.dropout: 0.1\n", "indented under its section"),
        (CLEAN.replace("  layers: 4\n", ""), "^model.layers is required"),
        (
            CLEAN.replace("hidden: 32", "hidden: 36").replace("  heads: 4\n", ""),
            "^model.heads is required, as",
        ),
        (
            "extends: recommended",
            r"^model.layers, model.hidden, data.train and train.steps \(or train.tokens\) are",
        ),
        (CLEAN.replace("  heads", "\theads"), "line 5: .*tabs"),
        (CLEAN.replace("hidden: 32", "hidden: wide"), "line 4: model.hidden='wide'"),
        (CLEAN.replace("hidden: 32", "hidden: true"), "model.hidden=True: must be a number"),
        (CLEAN.replace("1e-3", ".nan"), "optimizer.lr=nan"),
        (CLEAN.replace("1e-3", "!!python/object/apply:os.getcwd []"), "line 9"),
        (CLEAN.replace("1e-3", "9" * 5000), "cannot be read"),
        (CLEAN.encode("latin-1"), "line 1: not valid text"),
        (CLEAN + "\0", "line 10: character U\\+0000"),
        (CLEAN + "parallel: 2", "parallel must hold keys"),
        ("", "must hold the sections"),
        (CLEAN + "#" * yaml_text.MAX_BYTES, "256 KiB"),
        (BOMB, "aliases expanded"),
        ("a: &a [*a]", "aliases expanded"),
        pytest.param("[" * 100_000, "nested", marks=pytest.mark.slow),
        ("[" * 21 + "1" + "]" * 21, "line 1: .*nested more than 20 deep"),
        ("- " * 100_000, "nested"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_in_the_file_is_named(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=1", r"^unknown key train.lr; did you mean optimizer.lr\?"),
        ("steps=5", r"did you mean train.steps\?"),
        ("optimizer.warmup=5", r"did you mean optimizer.warmup_steps\?"),
        ("stepz=5", r"did you mean train.steps\?"),
        ("optimizer.lr_decay=1", "^unknown key optimizer.lr_decay; optimizer takes name, lr, min_lr, "),
        ("banana=1", "^unknown key banana; a config takes extends, run, model, "),
        ("extend=tiny", r"did you mean extends\?"),
        ("extends=tiny", "only a file can extend another"),
        ("model={layers: x}", "^model.layers='x'"),
        ("train.steps", "section.key=value"),
        ("optimizer.betas.1=0.9", "give it whole"),
        ("data.train=[{path: a, wieght: 2}]", r"did you mean weight\?"),
        ('run.dir="\\UFFFFFFFF"', "cannot be read"),
        ('run.dir="a\\0b"', "zero character"),
        ("train.steps.x=1", "train.steps.x"),
        ("train.steps=-1", "^train.steps=-1"),
        ("optimizer.betas=[0.9", "override optimizer.betas"),
        ("model.heads=5", "model.hidden=32 must be a multiple of model.heads=5"),
        ("model.kv_heads=3", "model.kv_heads=3"),
        ("model.residual=deep", "'deepnorm', 'deepnorm-skip'"),
        ("model.arch=encoder-decoder", "model.encoder_layers"),
        ("parallel.tensor=3", "model.heads=4 must be a multiple of parallel.tensor=3"),
        ("parallel.pipeline=5", "parallel.pipeline=5 is more stages than model.layers=4"),
        ("optimizer.min_lr=1", "optimizer.min_lr"),
    ],
)
def test_a_mistake_in_an_override_is_named(load, override, message):
    with pytest.raises(UserError, match=message):
        load(CLEAN, override)


def test_the_data_degree_follows_the_launcher(load):
    config = load(CLEAN, "parallel.pipeline=2")
    assert [config.layout(ranks).data for ranks in (None, 2, 8)] == [1, 1, 4]
    for ranks, message in [(1, "multiple of 2"), (3, "started 3"), (6, "train.global_batch=8")]:
        with pytest.raises(UserError, match=message):
            config.layout(ranks)
    with pytest.raises(UserError, match="needs 2"):
        load(CLEAN, "parallel.data=2").layout(4)


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - {"recommended"}))
def test_shipped_configs_load_and_survive_being_written(load, name):
    config = load_config(name)
    config.layout()
    assert load(yaml_text.dump(config.model_dump(mode="json"))) == config


def test_written_text_and_numbers_read_back():
    value = {
        "text": ["1e3", "no", "null", "007", "~", "", "a\u2028b", "1_0"],
        "numbers": [1e-8, 1e22, -3, None],
    }
    assert yaml_text.parse(yaml_text.dump(value), "test")[0] == value
    assert yaml.safe_load(yaml_text.dump(value))["numbers"] == value["numbers"]  # as users' scripts read it


def test_a_mangled_file_loads_or_gives_one_error(load):
    pick, refused = random.Random(0), 0
    for _ in range(400):
        text = bytearray(CLEAN.encode())
        for _ in range(pick.randint(1, 3)):
            place = pick.randrange(len(text))
            text[place : place + pick.randint(0, 2)] = pick.choice(
                b"{}[]:,&*!?|>'\"%@ \n\t-.0\xff<"
            ).to_bytes()
        try:
            load(bytes(text))
        except UserError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 200


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(contents):
        for name, content in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)

    return write


def test_a_file_changes_the_files_that_it_extends(files):
    files(
        {
            "a/base.yaml": CLEAN + "parallel: {pipeline: 2}\n",
            "a/wide.yaml": "extends: base.yaml\nmodel: {hidden: 64, layers: 6}\ndata: {train: [x, y]}",
            "b/last.yaml": "model: {layers: 8}\nparallel:\ndata: {train: [z]}\nextends: ../a/wide.yaml",
            "b/tiny.yaml": "extends: tiny\ntrain: {steps: 7}",
            "b/alone.yaml": f"extends: null\n{CLEAN}",
        }
    )
    changes = ["model.hidden=64", "model.layers=8", "data.train=[z]", "train.steps=3"]
    assert load_config(Path("b/last.yaml"), changes[-1:]) == load_config("a/base.yaml", changes)
    assert load_config("b/tiny.yaml") == load_config("tiny", ["train.steps=7"])
    assert load_config("b/alone.yaml") == load_config("a/base.yaml", ["parallel.pipeline=1"])


@pytest.mark.parametrize(
    ("top", "base", "message"),
    [
        ("model: {layers: 2}", CLEAN.replace("32", "wide"), "^a/base.yaml, line 4: model.hidden='wide'"),
        ("model: {hidden: wide}", CLEAN, "^a/top.yaml, line 2: model.hidden='wide'"),
        ("", CLEAN.replace("heads", "haeds"), "^a/base.yaml, line 5: unknown key model.haeds"),
        ("", "\nextends: top.yaml", "^a/base.yaml, line 2: .*cycle: a/top.yaml → a/base.yaml → a/top.yaml"),
        ("", "extends: gone.yaml", "^a/base.yaml, line 1: extends: no config file a/gone.yaml"),
        ("", "extends: [tiny]", "^a/base.yaml, line 1: extends must be one path"),
        ("", "", "^a/base.yaml must hold the sections"),
    ],
)
def test_a_mistake_is_named_in_the_file_that_has_it(files, top, base, message):
    files({"a/top.yaml": f"extends: base.yaml\n{top}", "a/base.yaml": base})
    with pytest.raises(UserError, match=message):
        load_config("a/top.yaml")


def test_a_moved_run_folder_goes_on_where_it_lies(files, tmp_path):
    own = run_config.HEADER + CLEAN
    files({"moved/config.yaml": own, "moved/events.jsonl": "", "moved/copy.yaml": own})
    files({"plain/config.yaml": own, "child.yaml": "extends: moved/config.yaml"})
    files({"by-hand/config.yaml": CLEAN, "by-hand/events.jsonl": ""})
    assert load_config("moved/config.yaml").run.dir == str(tmp_path / "moved")
    assert load_config("moved/config.yaml", ["run.dir=other"]).run.dir == str(tmp_path / "other")
    for name in ("moved/copy.yaml", "plain/config.yaml", "by-hand/config.yaml"):
        assert load_config(name).run.dir == str(tmp_path / "runs/é")
    assert load_config("child.yaml").run.dir == str(tmp_path / "runs/child")
    Path("runs").mkdir()
    Path("runs/é").symlink_to("../moved")
    assert load_config("moved/config.yaml").run.dir == str(tmp_path / "runs/é")


def test_the_header_is_the_first_releases():
    assert (
        (Path(__file__).parents[1] / "fixtures/v1/run/config.yaml").read_text().startswith(run_config.HEADER)
    )
