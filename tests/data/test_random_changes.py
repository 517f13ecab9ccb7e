"""Random sequences of changes to the data, judged only by the ids that come out: each id occurs once."""

import json
import random
from itertools import count

import numpy as np
import pytest

from megadeep.config.data import DataConfig
from megadeep.data import IGNORE, open_data
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.errors import UserError
from tests.data.support import pairs_jsonl, word_tokenizer, write, write_pair

WORDS = 9000
LENGTHS = (2, 3, 4, 8)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "t.json"
    return load_tokenizer(str(word_tokenizer(path, {f"w{n}": n for n in range(WORDS)}, ["</s>"])))


class Source:
    """A text file, a folder of text files or a folder of shards. It knows the ids of each file."""

    def __init__(self, path, kind, pick, ids, pairs):
        self.path, self.kind, self.pick, self.ids, self.pairs = path, kind, pick, ids, pairs
        self.files, self.removed, self.seams = {}, {}, 0
        for _ in range(1 if kind == "file" else 3):
            self.add_file()

    def add_file(self):
        self.append(f"{self.pick.randrange(10**9):09}")

    def append(self, name=None):
        name = name or self.pick.choice(sorted(self.files))
        more = self.pick.randint(15, 40) if self.pairs else self.pick.randint(90, 200)
        self.files[name] = self.files.get(name, []) + [next(self.ids) for _ in range(more)]
        self.save(name)

    def remove_file(self):
        name = self.pick.choice(sorted(self.files))
        self.removed[name] = self.files.pop(name)
        self.seams += 1
        for path in self.path.glob(f"{name}.*"):
            path.unlink()

    def restore_file(self):
        name, ids = self.removed.popitem()
        self.files[name] = ids
        self.save(name)

    def save(self, name):
        ids, self.seams = self.files[name], self.seams + 1
        if self.kind == "shards":
            write_pair(self.path / name, [ids])
        elif self.pairs:
            write(self.path / f"{name}.jsonl", pairs_jsonl((f"w{n}", "w0 " * (1 + n % 3)) for n in ids))
        else:
            write(self.path / f"{name}.txt", " ".join(f"w{n}" for n in ids))

    def everything(self, seq_len):
        return {n for ids in self.files.values() for n in ids if not self.pairs or 2 + n % 3 <= seq_len}

    @property
    def may_leave_out(self):
        """Less than a sequence at the end, and wherever samples that were cut earlier meet new text."""
        return 0 if self.pairs else (max(LENGTHS) + 1) * self.seams * (2 if self.kind == "folder" else 1)


def ids_in(batch, arch):
    if arch == "encoder-decoder":
        rows = batch.source[:, :1]
    elif arch == "encoder":
        rows = np.where(batch.targets == IGNORE, batch.inputs, batch.targets)
    else:
        rows = np.where(batch.targets == IGNORE, WORDS, batch.inputs)
    return [{n for n in row if n < WORDS} for row in rows.tolist()]


def change(pick, sources, settings):
    source, listed = pick.choice(sources), settings["listed"]
    match pick.choice(["weights", "list", "order", "seed", "length", "append", "files", "files", "valid"]):
        case "weights":
            settings["weights"] = pick.choice([None, *[{each: pick.randint(1, 9) for each in sources}] * 2])
        case "list" if source not in listed:
            listed.insert(pick.randint(0, len(listed)), source)
        case "list" if len(listed) > 1:
            listed.remove(source)
        case "order":
            pick.shuffle(listed)
        case "seed":
            settings["seed"] += 1
        case "length":
            settings["seq_len"] = pick.choice(LENGTHS)
        case "append":
            source.append()
        case "files" if source.kind != "file":
            ways = [source.add_file] + [source.remove_file] * (len(source.files) > 1)
            pick.choice(ways + [source.restore_file] * 2 * bool(source.removed))()
        case "valid":
            settings["valid"] = pick.choice([0.05, 0.1, 0.2])


@pytest.mark.parametrize("arch", ["decoder", "encoder", "encoder-decoder"])
@pytest.mark.parametrize(
    "seed", [2, 36, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1, 5, 13, 27))]
)
def test_no_token_repeats_in_an_epoch_unannounced_or_is_left_out_or_validates(
    arch, seed, tmp_path, tokenizer
):
    pick, ids, pairs = random.Random(seed), count(1), arch == "encoder-decoder"
    kinds = ["file", "folder", "folder" if pairs else "shards", "file"]
    sources = [Source(tmp_path / f"s{n}", kind, pick, ids, pairs) for n, kind in enumerate(kinds)]
    settings = {"listed": sources[:3], "weights": None, "seed": 0, "seq_len": 8, "valid": 0.1}
    saved, position, epochs = None, 0, 0
    trained, in_epoch = set(), set()
    announced, announced_before = set(), set()  # Read before a new length that was said to repeat text.

    for _ in range(25):
        listed, weights, seq_len = settings["listed"], settings["weights"], settings["seq_len"]
        blend = [{"path": str(each.path), "weight": weights and weights[each]} for each in listed]
        config = DataConfig(train=blend, seq_len=seq_len, valid=settings["valid"], valid_samples=None)
        data = open_data(config, settings["seed"], None, arch, tokenizer)
        try:
            data = data.continued(saved, position) if saved else data
        except UserError as error:
            assert "trained on" in str(error)
            settings["valid"] = 0.05 if settings["valid"] > 0.05 else 0.0
            continue
        validation = set().union(*ids_in(data.valid.batch(range(len(data.valid))), arch))
        assert not validation & trained

        pools = [[each] for each in listed] if weights else [listed]
        tokens = [set().union(*(each.everything(seq_len) for each in pool)) for pool in pools]
        for pool in pools:
            if any("will repeat" in notice and str(pool[0].path) in notice for notice in data.notices):
                own = set().union(*(each.everything(max(LENGTHS)) for each in pool))
                announced |= in_epoch & own
                in_epoch -= own

        samples = pick.choice([0, 5, 30, 100, 250])
        for sample in ids_in(data.train.batch(range(position, position + samples)), arch):
            assert not sample & validation
            if sample & in_epoch:
                [number] = [number for number, own in enumerate(tokens) if sample <= own]
                left_out = tokens[number] - in_epoch - validation - announced - announced_before
                assert len(left_out) <= sum(each.may_leave_out for each in pools[number])
                own = set().union(*(each.everything(max(LENGTHS)) for each in pools[number]))
                announced_before = announced_before - own | announced & own
                announced, in_epoch, epochs = announced - own, in_epoch - own, epochs + 1
            in_epoch |= sample
            trained |= sample
        saved, position = json.loads(json.dumps(data.identity)), position + samples
        for _ in range(pick.randint(0, 3)):
            change(pick, sources, settings)
    assert epochs
