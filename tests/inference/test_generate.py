import json
import random
from collections import Counter

import pytest
import torch

import megadeep
from megadeep.data.tokenizer.core import ByteTokenizer, LibraryTokenizer
from megadeep.data.tokenizer.formats import first_format
from megadeep.inference.generation import pieces_of_text
from megadeep.inference.sampling import Sampling
from tests.commands import call
from tests.data.test_examples import TEMPLATE, records, turns
from tests.gpu.support import command_on_gpus
from tests.runs import layout, train
from tests.trained import trained

MODERN = layout() | {"model.positions": "rope", "model.activation": "swiglu", "model.norm": "rmsnorm"}
MODERN |= {"model.qk_norm": True, "model.bias": False}


def generated(capsys, folder, prompt, *words):
    status, out, err = call(capsys, "generate", folder, "--prompt", prompt, "--json", *words)
    assert status == 0, err
    return json.loads(out)


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("decoder", {}),
        ("encoder-decoder", {}),
        ("decoder", MODERN | {"model.residual": "keel", "model.attend_across_documents": False}),
        ("encoder-decoder", MODERN | {"model.residual": "deepnorm-skip"}),
        ("decoder", MODERN | {"model.streams": 3}),
        ("encoder-decoder", MODERN | {"model.streams": 2}),
        ("decoder", MODERN | {"model.experts": {"count": 4, "active": 2}, "model.qk_norm": "all-heads"}),
    ],
)
@pytest.mark.slow
def test_cached_and_uncached_agree_past_the_end_of_the_context(capsys, tmp_path_factory, arch, settings):
    folder, words = trained(tmp_path_factory, arch, settings), ["--temperature=1", "--max-new-tokens=60"]
    rows = [generated(capsys, folder, "A clss", *words, f"--seed={seed}")["ids"] for seed in range(3)]
    assert rows == [
        generated(capsys, folder, "A clss", *words, f"--seed={n}", "--no-cache")["ids"] for n in range(3)
    ]
    assert rows[0] != rows[1] and max(map(len, rows)) == (60 if arch == "decoder" else 24)
    assert max(map(max, rows)) < 259


def test_greedy_follows_the_loaded_model(capsys, tmp_path_factory):
    folder, ids = trained(tmp_path_factory, "decoder"), list(b"A class")
    model = megadeep.load(folder)
    for _ in range(10):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    for words in (["--temperature=0"], ["--top-k=1"], ["--top-p=1e-9"], ["--temperature=1e-300"]):
        assert generated(capsys, folder, "A class", "--max-new-tokens=10", *words)["ids"] == ids[7:]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1, top_k=3), [0, 4, 2, 3]),
        (Sampling(1, top_p=0.6), [0, 4, 0, 3]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    logits, generator = torch.tensor([1.0, 4, 2, 3]).log(), torch.Generator().manual_seed(0)
    counts = Counter(sampling.choose(logits, generator) for _ in range(4000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.03
    )


@pytest.mark.parametrize("seed", range(20))
def test_streamed_pieces_are_whole_characters(seed):
    before, text = ("".join(random.Random(seed + n).choices("aé你🙂 ", k=9)) for n in (0, 99))
    pieces = list(pieces_of_text(ByteTokenizer(), list(before.encode()), text.encode()))
    assert pieces == [*text, ""]
    model = {
        "type": "BPE",
        "byte_fallback": True,
        "merges": [],
        "vocab": {f"<0x{n:02X}>": n for n in range(256)},
    }
    like_llama = LibraryTokenizer("", first_format(model, {}, decoder={"type": "ByteFallback"}), ())
    assert "".join(pieces_of_text(like_llama, list(before.encode()), text.encode())) == text


@pytest.mark.slow
def test_odd_prompts_get_a_result_or_one_message(capsys, tmp_path_factory):
    decoder, pairs, encoder = (
        trained(tmp_path_factory, arch) for arch in ("decoder", "encoder-decoder", "encoder")
    )
    assert generated(capsys, decoder, "", "--max-new-tokens=3")["ids"]
    assert (
        generated(capsys, decoder, "x" * 99 + "y" * 24)["ids"] == generated(capsys, decoder, "y" * 24)["ids"]
    )
    status, out, err = call(capsys, "generate", decoder, "--prompt", "\x1b" * 30, "--max-new-tokens=0")
    assert (status, out, "only the last 24" in err) == (0, "\\x1b" * 30 + "\n", True)
    for folder, prompt, message in [
        (pairs, "", "empty"),
        (pairs, "x" * 24, "at most 23"),
        (encoder, "x", "cannot generate"),
        (decoder, "\udcff", "UTF-8"),
    ]:
        status, out, err = call(capsys, "generate", folder, "--prompt", prompt)
        assert (status, out, message in err) == (2, "", True)


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("decoder", {}),
        ("encoder-decoder", {}),
        ("decoder", MODERN | {"model.residual": "keel", "model.attend_across_documents": False}),
    ],
)
@pytest.mark.slow
def test_each_prompt_of_a_batch_gets_what_it_gets_alone(capsys, tmp_path, tmp_path_factory, arch, settings):
    folder, prompts = trained(tmp_path_factory, arch, settings), ["A clss", "x", "th fr sttmnt s"]
    words = ["--temperature=1", "--max-new-tokens=40"]
    alone = [generated(capsys, folder, prompt, *words) for prompt in prompts]
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(prompts[1:]).encode())
    words += ["--prompts", tmp_path / "prompts.txt"]
    for more in ([], ["--no-cache"], ["--batch-size=2"]):
        batch = generated(capsys, folder, prompts[0], *words, *more)
        assert [each | {"seconds": 0} for each in batch] == [each | {"seconds": 0} for each in alone]
    assert call(capsys, "generate", folder, "--prompt=a", "--prompt=b")[1].count("--- prompt") == 2


@pytest.mark.slow
def test_a_batch_runs_in_bf16_on_a_gpu(capsys, tmp_path, tmp_path_factory):
    folder = trained(
        tmp_path_factory,
        "decoder",
        MODERN | {"model.residual": "keel", "model.attend_across_documents": False},
    )
    words = ["--prompt=x", "--temperature=0", "--max-new-tokens=4", "--json"]
    statuses, out, err = command_on_gpus(tmp_path, 1, "generate", folder, "--prompt=A class", *words)
    assert statuses == [0], err
    exact = generated(capsys, folder, "A class", *words)
    assert [(each["ids"], each["precision"]) for each in json.loads(out)] == [
        (each["ids"], "bf16") for each in exact
    ]


def test_a_chat_is_its_template_around_the_prompt(capsys, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE.replace("{{ eos_token }}", "|"))
    shape = {"model.layers": 1, "train.steps": 1, "data.seq_len": 48}
    folder = train(tmp_path / "run", shape, {"data.chat_template": tmp_path / "t.jinja"}).folder
    expected = generated(capsys, folder, "<system>s|<user>u|<assistant>")["ids"]
    assert generated(capsys, folder, "u", "--chat", "--system=s")["ids"] == expected
    file = records(
        tmp_path / "a.jsonl", {"messages": [{"role": "system", "content": "s"}, *turns("u")]}, {"prompt": "a"}
    )
    assert generated(capsys, folder, "a", "--prompts", file)[1]["ids"] == expected
    plain = train(tmp_path / "plain", shape).folder
    assert "has no chat template" in call(capsys, "generate", plain, "--chat", "--prompt=a")[2]
    assert "a.jsonl, line 1" in call(capsys, "generate", plain, "--prompts", records(file, {"text": "a"}))[2]
