"""What each change of the data does at a resume."""

import argparse
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from megadeep.checkpoint import upgrade
from megadeep.cli import inspect
from megadeep.config.data import DataConfig
from megadeep.data import IGNORE, open_data
from megadeep.errors import UserError
from tests.data.support import jsonl, opened, opened_pairs, pairs_in, pairs_jsonl, prepare, write, write_pair

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "v1"


def counting(prefix, count, first=0):
    """A shard in which each token's id says where it is."""
    return str(write_pair(prefix, [range(first, first + count)]))


def blend(*sources):
    return [{"path": path, "weight": weight} for path, weight in sources]


def read(data, start, stop):
    return data.train.batch(range(start, stop)).inputs.ravel().tolist()


def after(earlier, position, train, skipped=(), **keys):
    return opened(train, **keys).continued(json.loads(json.dumps(earlier.identity)), position, skipped)


def upgraded(data, saved, position):
    return data.continued(upgrade.data_position(*saved, data.tasks), position)


def as_first_release(data, train, arch="decoder", **keys):
    config = DataConfig(train=train, **keys).model_dump(mode="json")
    identity = {part: data.identity[part] for part in ("train", "valid")}
    return identity, {"data": config, "run": {"seed": 0}, "model": {"arch": arch}}


@pytest.fixture
def a(tmp_path):
    return counting(tmp_path / "a", 801)


@pytest.fixture
def b(tmp_path):
    return counting(tmp_path / "b", 401, first=1000)


def test_an_unchanged_start_goes_on_as_if_it_had_never_stopped(a, b, tmp_path):
    changed = after(opened(a), 50, blend((a, 1), (b, 2)))
    for suffix in ("bin", "idx"):
        shutil.move(f"{b}.{suffix}", tmp_path / f"moved.{suffix}")
    again = after(changed, 130, blend((a, 5), (str(tmp_path / "moved"), 10)))
    assert changed.changed
    assert (again.changed, again.notices, again.identity) == (False, [], changed.identity)


def test_a_source_goes_on_through_other_weights_an_absence_and_a_new_seed(a, b):
    first = opened(blend((a, 9), (b, 1)), valid=0)
    second = after(first, 100, blend((b, 1), (a, 1)), valid=0)
    third = after(second, 140, b, valid=0)
    fourth = after(third, 150, a, valid=0, seed=1)
    ids = read(first, 0, 100) + read(second, 100, 140) + read(third, 140, 150) + read(fourth, 150, 240)
    assert sorted(n for n in ids if n < 1000) == list(range(800))
    assert read(fourth, 150, 240) != read(after(third, 150, a, valid=0), 150, 240)
    assert fourth.describe(240)[0].endswith("1.00 epochs")
    assert fourth.describe(340, skipped=[(200, 250)])[0].endswith("1.25 epochs")
    assert after(fourth, 340, a, [(200, 250)], valid=0).describe(340)[0].endswith("1.25 epochs")


def test_a_new_shard_is_read_before_the_old_ones_repeat(a, tmp_path):
    first = opened(tmp_path, valid=0)
    before = read(first, 0, 150)
    b = counting(tmp_path / "0", 401, first=1000)
    second = after(first, 150, tmp_path, valid=0)
    everything = [*range(800), *range(1000, 1400)]
    assert sorted(before + read(second, 150, 300)) == sorted(read(second, 300, 600)) == everything
    assert second.notices[1].endswith(f"so it is read from the beginning: {b}")


def test_appended_text_and_the_old_validation_data_join_the_epoch(a, tmp_path):
    first = opened(a, valid=0.1)
    before = read(first, 0, 100)
    second = after(first, 100, counting(tmp_path / "a", 1602), valid=0.1)
    assert sorted(before + read(second, 100, 360)) == list(range(1440))
    assert second.valid.batch([0]).inputs[0, 0] == 1441
    assert "validation data has changed" in second.notices[-1]


def test_a_length_that_divides_the_old_one_repeats_nothing(a):
    first = opened(a, valid=0, seq_len=8)
    second = after(first, 30, a, valid=0, seq_len=4)
    third = after(second, 37, a, valid=0, seq_len=2)
    assert sorted(read(first, 0, 30) + read(second, 30, 37) + read(third, 37, 303)) == list(range(800))
    assert (np.diff(third.train.batch(range(37, 303)).inputs) == 1).all()
    assert not any("repeat" in notice for notice in second.notices + third.notices)


def test_any_other_length_says_what_share_repeats(a):
    first = opened(a, valid=0)
    second = after(first, 60, a, valid=0, seq_len=5)
    epoch = read(second, 60, 220)
    assert sorted(epoch) == list(range(800))
    assert len(set(epoch) & set(read(first, 0, 60))) / 800 == 0.3
    assert re.search(r"data\.seq_len .* 30\.0% .* will repeat", second.notices[-1])


def test_validation_data_that_was_trained_on_is_refused(a, b, tmp_path):
    first = opened([a, b], valid=0.01)
    with pytest.raises(UserError, match=r"data\.valid=0\.05 .* trained on: 78% of .*a\. Keep .* 0\.01"):
        after(first, 9, [a, b], valid=0.05)
    assert len(after(first, 0, [a, b], valid=0.05).valid) > len(first.valid)
    lowered = after(first, 9, a, valid=0)
    with pytest.raises(UserError, match="trained on: 100%"):
        after(lowered, 10, a, valid=0.01)
    with pytest.raises(UserError, match=r"data\.valid: .*b holds text that the run has trained on"):
        after(lowered, 10, a, valid=b)
    with pytest.raises(UserError, match=r"the end of .*a is now text that the run has trained on"):
        after(first, 9, counting(tmp_path / "a", 600), valid=0.01)


def test_trained_text_is_known_inside_a_dataset_that_is_prepared_later(a, tmp_path):
    texts = [write(tmp_path / f"{name}.txt", name * 50) for name in "xyz"]
    prepare(texts[1], texts[0], "--out", tmp_path / "both")
    with pytest.raises(UserError, match="trained on"):
        after(opened(texts[0], valid=0), 3, texts[2], valid=tmp_path / "both")


@pytest.mark.parametrize("orders", [["zyx"], ["x", "y"]], ids=["another order", "another sharding"])
def test_trained_files_that_are_prepared_anew_give_no_validation_share(tmp_path, orders):
    def prepared(names):
        prepare(*(tmp_path / f"{name}.txt" for name in names), "--out", tmp_path / "prepared" / names)
        return str(tmp_path / "prepared" / names)

    for name in "xyz":
        write(tmp_path / f"{name}.txt", name * 400)
    first, anew = opened(prepared("xy"), valid=0.05), list(map(prepared, orders))
    with pytest.raises(UserError, match="holds files that the run has trained on, in another arrangement"):
        after(first, 9, anew, valid=0.05)
    second = after(first, 9, anew, valid=0)
    assert any("will repeat" in notice for notice in second.notices)
    assert not after(second, 12, anew, valid=0).notices
    assert len(after(first, 9, prepared("xyz"), valid=0.05).valid)


def test_a_part_cut_from_a_trained_file_is_refused_but_not_a_file_with_the_same_footer(tmp_path):
    text = " ".join(map(str, range(1000)))
    book, end = write(tmp_path / "book.txt", text), write(tmp_path / "end.txt", text[-1000:])
    first = opened(book, valid=0.01)
    assert len(after(first, 9, book, valid=write(tmp_path / "other.txt", "x" * 900 + text[-300:])).valid)
    with pytest.raises(UserError, match=r"end\.txt holds text that the run has trained on"):
        after(first, 9, write(tmp_path / "book.txt", text[:-1000]), valid=end)


def test_a_file_added_early_in_a_folder_does_not_move_the_cut_into_trained_text(tmp_path):
    write(tmp_path / "m.txt", "m" * 89 + "V" * 10)
    first = opened(tmp_path, valid=0.1)
    write(tmp_path / "a.txt", "a" * 199)
    second = after(first, 5, tmp_path, valid=0.1)
    targets = second.valid.batch(range(len(second.valid))).targets
    assert targets[targets != IGNORE].tolist() == [*b"V" * 8, 256]
    assert any("less than data.valid" in notice for notice in second.notices)


@pytest.mark.parametrize("place", [0, 400])
def test_nor_does_text_that_is_inserted_in_a_file(a, tmp_path, place):
    first = opened(a, valid=0.1)
    write_pair(tmp_path / "a", [range(place), range(1000, 2000), range(place, 801)])
    second = after(first, 5, a, valid=0.1)
    assert second.valid.batch([0]).inputs[0, 0] == 720  # As before.
    assert "new or was edited" in second.notices[1]


def test_the_validation_set_does_not_depend_on_the_weights_or_their_order(a, b):
    def samples(*sources):
        data = opened(blend(*sources), valid=0.2, valid_samples=7)
        return sorted(data.valid.batch(range(7)).inputs.tolist())

    assert samples((a, 1), (b, 99)) == samples((b, 1), (a, 99))


def test_a_checkpoint_of_the_first_release_keeps_its_order_and_its_positions(a, b):
    train = blend((a, 3), (b, 1))
    first = opened(train, valid=0.1)
    saved = as_first_release(first, train, seq_len=4, valid=0.1)
    same = upgraded(opened(train, valid=0.1), saved, 100)
    assert (same.changed, same.notices, same.identity) == (False, [], first.planned_for(None).identity)
    without = upgraded(opened(b, valid=0.1), saved, 100)
    back = after(without, 100, a, valid=0.1)
    assert sorted(n for n in read(first, 0, 100) + read(back, 100, 204) if n < 1000) == list(range(716))
    with pytest.raises(UserError, match="trained on"):
        upgraded(opened(train, valid=0.2), saved, 100)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a"])
def test_a_checkpoint_of_the_first_release_knows_its_text_after_more_is_appended(tmp_path, name):
    def save(count):
        text = "".join(map(chr, range(32, 32 + count)))
        if name == "a":
            return counting(tmp_path / name, count + 1, first=32)
        return str(
            write(tmp_path / name, text if name == "a.txt" else jsonl(filter(None, [text[:40], text[40:]])))
        )

    first = opened(save(40), valid=0)
    before, saved = read(first, 0, 6), as_first_release(first, save(40), seq_len=4, valid=0)
    ids = before + read(upgraded(opened(save(80), valid=0), saved, 6), 6, 20)
    assert len(set(ids)) == len(ids) == 80


def test_pairs_of_the_first_release_keep_their_positions(tmp_path):
    pairs = [(f"s{n}", "t") for n in range(40)]
    path = str(write(tmp_path / "a.jsonl", pairs_jsonl(pairs)))
    first = opened_pairs(path, valid=0.1)
    saved = as_first_release(first, path, "encoder-decoder", seq_len=32, valid=0.1)
    second = upgraded(opened_pairs(path, valid=0.1, seed=1), saved, 20)
    assert sorted(pairs_in(first.train, range(20)) + pairs_in(second.train, range(20, 36))) == sorted(
        pairs[:36]
    )
    with pytest.raises(UserError, match="trained on"):
        upgraded(opened_pairs(path, valid=0.2), saved, 20)


def test_items_that_are_appended_to_a_dataset_object_join_the_epoch():
    config, items = DataConfig(train="not-read", seq_len=1, valid=0), np.arange(200).reshape(-1, 2)
    first = open_data(config, 0, None, dataset=items[:60])
    second = open_data(config, 0, None, dataset=items).continued(first.identity, 25)
    assert sorted(read(first, 0, 25) + read(second, 25, 100)) == items[:, 0].tolist()


def inspected(capsys, *arguments):
    parser = argparse.ArgumentParser()
    inspect.add_arguments(parser)
    inspect.run(parser.parse_args([str(argument) for argument in arguments]))
    return capsys.readouterr().out


def test_inspect_shows_what_a_step_trained_on_before_and_after_a_change(tmp_path, capsys):
    texts = {str(tmp_path / name): "".join(f"{name}{n}\n" for n in range(50)) for name in "ab"}
    a, b = (str(write(Path(path), text)) for path, text in texts.items())
    first = opened(a)
    write(Path(a), texts[a] + "more")
    texts[a] += "more"
    second = after(first, 4, [b, a])

    def start(step, data, train):
        config = {"data": {"train": train, "seq_len": 4}, "train": {"global_batch": 4}}
        config["model"] = {"arch": "decoder", "vocab_size": None}
        return json.dumps({"event": "start", "step": step, "data": data.identity, "config": config}) + "\n"

    write(tmp_path / "run/events.jsonl", start(0, first, a) + start(1, second, [b, a]))
    write(
        tmp_path / "run/metrics.jsonl",
        '{"step": 1, "first_sample": 0}\n{"step": 2, "first_sample": 12}\n{"st',
    )
    for step, data, number in ((1, first, 0), (2, second, 12)):
        samples = json.loads(inspected(capsys, tmp_path / "run", "--batch", step, "--json"))["samples"]
        expected = [
            bytes(row).decode() for row in data.train.batch(range(number, number + 4)).inputs.tolist()
        ]
        assert [texts[each["source"]][each["start"] : each["stop"]] for each in samples] == expected
        assert [each["text"] for each in samples] == expected
    assert inspected(capsys, tmp_path / "run", "--batch", 2, "--trust-code").count("\n") == 8
    with pytest.raises(UserError, match="has no step 3"):
        inspected(capsys, tmp_path / "run", "--batch", 3)
    write(Path(a), "something else")
    with pytest.raises(UserError, match="has since been changed"):
        inspected(capsys, tmp_path / "run", "--batch", 1)


def test_inspect_works_out_a_step_of_the_first_release_unless_it_rolled_back(tmp_path, capsys):
    run, squares = shutil.copytree(FIRST_RELEASE / "run", tmp_path / "run"), str(FIRST_RELEASE / "squares")
    config = json.loads((run / "checkpoints/step-00000003/manifest.json").read_text())["config"]
    config["data"]["train"] = squares
    with open(run / "events.jsonl", "a") as events:
        print(json.dumps({"event": "start", "step": 3, "config": config}), file=events)
    samples = json.loads(inspected(capsys, run, "--batch", 2, "--json"))["samples"]
    data, size = open_data(DataConfig(**config["data"]), config["run"]["seed"], None), len(samples)
    assert [each["ids"] for each in samples] == data.train.batch(range(size, 2 * size)).inputs.tolist()
    with open(run / "events.jsonl", "a") as events:
        print(json.dumps({"event": "rollback", "step": 3, "to_step": 0}), file=events)
    with pytest.raises(UserError, match="logged without its sample numbers"):
        inspected(capsys, run, "--batch", 2)


@pytest.fixture
def best_and_all(tmp_path):
    """One file, and a folder that holds it: as text, and prepared."""
    for number, name in enumerate(("apex", "best", "rest")):
        write(tmp_path / f"corpus/{name}.txt", random.Random(number).randbytes(300).hex())
    prepare(tmp_path / "corpus/best.txt", "--out", tmp_path / "best", "--workers", 1)
    prepare(tmp_path / "corpus", "--out", tmp_path / "all", "--workers", 1)
    return [str(tmp_path / name) for name in ("best", "corpus/best.txt", "all")]


def test_no_source_trains_on_the_end_that_another_sets_aside(best_and_all):
    *bests, everything = best_and_all
    for best in bests:
        with pytest.raises(UserError, match="share an input file"):
            opened([best, everything], valid=0.1)
        assert not len(opened([best, everything], valid=0).valid)
    assert len(opened(bests, valid=0.1).valid)


@pytest.mark.parametrize("part", [slice(0, 900), slice(-900, None)], ids=["head", "tail"])
def test_a_file_that_was_cut_from_another_is_not_validated_on(tmp_path, part):
    text, other = (random.Random(seed).randbytes(2000).hex() for seed in range(2))
    write(tmp_path / "corpus/a.txt", other)
    write(tmp_path / "corpus/b.txt", text)
    write(tmp_path / "cut.txt", text[part])
    write(tmp_path / "alike.txt", text[:300] + other[::-1][:600] + text[-300:])
    prepare(tmp_path / "corpus/b.txt", "--out", tmp_path / "b", "--workers", 1)
    cut, alike = str(tmp_path / "cut.txt"), str(tmp_path / "alike.txt")
    for whole in (str(tmp_path / name) for name in ("corpus/b.txt", "corpus", "b")):
        for train, valid in ((whole, cut), (cut, whole), ([whole, cut], 0.1)):
            with pytest.raises(UserError, match=r"cut\.txt is the beginning or the end of"):
                opened(train, valid=valid)
        assert len(opened([whole, cut], valid=alike).valid)


def test_nor_has_one_in_an_earlier_phase(best_and_all):
    best, _, everything = best_and_all
    second = opened(everything, valid=0).continued(opened(best, valid=0.1).identity, 5)
    with pytest.raises(UserError, match="holds files that the run has trained on"):
        opened(best, valid=0.1).continued(second.identity, 400)
