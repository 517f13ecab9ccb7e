"""Fine-tuning records to packed rows."""

import json
import random
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megadeep.data import IGNORE
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.errors import UserError
from tests.commands import call
from tests.data.support import bpe_files, opened, prepare, word_tokenizer, write

TURN = "<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}"
OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = f"{{% for m in messages %}}{TURN}{{% endfor %}}{OPENING}"
MARKING = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
)
THINKING = TEMPLATE.replace(
    "}}>", "}}>{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
)


def records(path, *listed):
    return write(path, "".join(json.dumps(record) + "\n" for record in listed))


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def examples_in(data, tokenizer="bytes"):
    """Each example as text, with what counts in «»."""
    decode, shown = load_tokenizer(str(tokenizer)).decode, []
    for row in range(len(span := data.train.spans[0])):
        inputs, targets, _ = span.row(row, 0)
        starts = np.flatnonzero(inputs < 0)
        for ids, wanted in zip(np.split(inputs, starts)[1:], np.split(targets, starts)[1:], strict=True):
            assert ((wanted[:-1] == ids[1:]) | (wanted[:-1] == IGNORE)).all()
            pieces = [decode([~ids[0].item()])]
            for token, target in zip([*ids[1:].tolist(), wanted[-1].item()], wanted.tolist(), strict=True):
                pieces.append(decode([token]) if target == IGNORE else f"«{decode([token])}»")
            shown.append("".join(pieces).replace("»«", ""))
    return shown


def test_only_the_completion_and_its_end_count(tmp_path):
    pairs = [("2+2=", "4"), ("", "alone"), ("nothing", " "), ("x" * 40, "long"), ("a", "b")]
    file = records(tmp_path / "a.jsonl", *({"prompt": a, "completion": b} for a, b in pairs))
    data = opened(file, seq_len=16, valid=0)
    assert examples_in(data) == ["2+2=«4<|end|>»", "<|end|>«alone<|end|>»", "a«b<|end|>»"]
    line = data.describe(1)[0]
    assert "nothing to learn: 1;" in line and "1 of 4 examples left out as too long" in line


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "<user>a<|end|><assistant>«a<|end|>»<user>c<|end|><assistant>«d<|end|>»"),
        (MARKING, "<user>a<|end|><assistant>«a<|end|>»<user>c<|end|><assistant>«d<|end|>»"),
        (
            MARKING.replace("{{ m.content }}{% endg", "{{ m.content + eos_token }}{% endg").replace(
                "{{ m.content }}{% endif %}{{ eos_token }}", "{{ m.content }}{% endif %}{{ '\\n' }}"
            ),
            "<user>a\n<assistant>«a<|end|>»\n<user>c\n<assistant>«d<|end|>»",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            "user: a\nassistant: «a\n»user: c\nassistant: «d\n<|end|>»",
        ),
        (
            TEMPLATE.replace("eos_token", "'<|more|>' if loop.index == 2 < loop.length else eos_token"),
            "<user>a<|end|><assistant>«a<|more|>»<user>c<|end|><assistant>«d<|end|>»",
        ),
        (
            TEMPLATE.replace(OPENING, ""),
            "<user>a<|end|><assistant>«a<|end|>»<user>c<|end|><assistant>«d<|end|>»",
        ),
        (THINKING, "<user>a<|end|><assistant>«a<|end|>»<user>c<|end|><assistant>«<think></think>d<|end|>»"),
    ],
)
def test_only_the_assistants_turns_count(tmp_path, template, expected):
    file = records(tmp_path / "a.jsonl", {"messages": turns("a", "a", "c", "d")})
    data = opened(file, seq_len=99, valid=0, chat_template=write(tmp_path / "t.jinja", template))
    assert examples_in(data) == [expected]


def test_a_template_that_moves_the_systems_text_and_a_first_turn_of_the_assistant(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex < 3 }}"
        "{{ m.content }}]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    chat = [{"role": "system", "content": "S"}, *turns("", "hello", "a", "b", "c", "d")[1:]]
    file = records(tmp_path / "a.jsonl", {"messages": chat})
    data = opened(file, seq_len=99, valid=0, chat_template=write(tmp_path / "t.jinja", template))
    assert examples_in(data) == ["h«ello<|end|>»[a]«b<|end|>»[Sc]«d<|end|>»"]
    file = records(tmp_path / "a.jsonl", {"messages": chat[1:4]})
    data = opened(file, seq_len=99, valid=0, chat_template=write(tmp_path / "t.jinja", TEMPLATE))
    assert examples_in(data) == ["<assistant>«hello<|end|>»<user>a<|end|><assistant>«b<|end|>»"]


def test_a_prompt_of_messages_counts_only_in_its_completion(tmp_path):
    chat = turns("a", "b", [{"type": "text", "text": "c"}], "d", "ignored")
    file = records(tmp_path / "a.jsonl", {"prompt": chat[:3], "completion": chat[3:]})
    data = opened(file, seq_len=99, valid=0, chat_template=write(tmp_path / "t.jinja", TEMPLATE))
    assert examples_in(data) == ["<user>a<|end|><assistant>b<|end|><user>c<|end|><assistant>«d<|end|>»"]


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.jinja"])
def test_the_tokenizers_own_template_goes_through_prepare(capsys, tmp_path, place):
    (folder := tmp_path / "tokenizer").mkdir()
    bpe_files(folder)
    settings = {"eos_token": {"content": "<|endoftext|>"}, "chat_template": TEMPLATE * place.endswith("json")}
    write(folder / "chat_template.jinja", TEMPLATE) if place.endswith("jinja") else None
    write(folder / "tokenizer_config.json", json.dumps(settings))
    chats = [{"messages": turns(f"the {n}", "in the end")} for n in range(30)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    prepare(tmp_path / "a.parquet", "--out", tmp_path / "chats", "--tokenizer", folder)
    direct = opened(records(tmp_path / "a.jsonl", *chats), seq_len=99, tokenizer=folder)
    stored = opened(tmp_path / "chats", seq_len=99, tokenizer=tmp_path / "chats.tokenizer.json")
    assert examples_in(stored, folder)[7] == "<user>the 7<|endoftext|><assistant>«in the end<|endoftext|>»"
    np.testing.assert_array_equal(direct.train.batch(range(20))[:2], stored.train.batch(range(20))[:2])
    assert stored.tokenizer.chat_template == TEMPLATE
    capsys.readouterr()
    summary = json.loads(call(capsys, "inspect", tmp_path / "chats", "--verify", "--json")[1])
    assert (summary["examples"], summary["documents"], summary["sample_text"][:11]) == (
        True,
        30,
        "<user>the 0",
    )


def test_a_prompt_keeps_the_ids_that_it_has_alone(tmp_path):
    file = records(tmp_path / "a.jsonl", {"prompt": "in t", "completion": "he"})
    data = opened(file, seq_len=9, valid=0, tokenizer=bpe_files(tmp_path))
    assert examples_in(data, tmp_path / "vocab.json") == ["in t«he<|endoftext|>»"]


def test_a_word_that_the_prompt_cuts_stays_whole_where_the_text_would_change(tmp_path):
    words = word_tokenizer(tmp_path / "t.json", {"a": 0, "b": 1, "c": 2, "bc": 3, "</s>": 4})
    data = opened(
        records(tmp_path / "a.jsonl", {"prompt": "a b", "completion": "c"}), valid=0, tokenizer=words
    )
    assert examples_in(data, words) == ["a«bc</s>»"]


@pytest.mark.parametrize("seed", range(10))
def test_an_epoch_packs_each_example_that_fits_once(tmp_path, seed):
    pick = random.Random(seed)
    pairs = [(f"{n}:", "x" * pick.randint(1, 30)) for n in range(60)]
    length = pick.randint(8, 40)
    file = records(tmp_path / "a.jsonl", *({"prompt": a, "completion": b} for a, b in pairs))
    data = opened(file, seq_len=length, valid=0, seed=seed)
    fitting = [(a, b) for a, b in pairs if len(a + b) <= length]
    assert examples_in(data) == [f"{a}«{b}<|end|>»" for a, b in fitting]
    rows, room = 0, 0
    for size in (len(a + b) for a, b in fitting):
        rows, room = (rows, room - size) if size <= room else (rows + 1, length - size)
    batch = data.train.batch(range(rows))
    assert ((batch.inputs < 0).sum(), (batch.targets >= 0).sum()) == (
        len(fitting),
        sum(len(b) + 1 for _, b in fitting),
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": "hello"}, "'messages' is not a list"),
        ({"messages": [{"value": "a"}]}, "message 1 of 'messages': it needs a 'role'"),
        ({"messages": turns([{"type": "image"}], "b")}, "text as its 'content'"),
        ({"messages": turns("a")}, "no message has the role 'assistant'"),
        ({"messages": [{"role": "assistant", "text": "a"}]}, "text as its 'content'"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "is 0.5, not 0 or 1"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a tool call needs a 'name'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "leaves out the call of 'f'"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a": '}]}]},
            "call of 'f' are not a JSON object",
        ),
        ({"instruction": "a", "output": 4}, "'output' is not text"),
        ({"instruction": "a", "output": "b", "history": ["a"]}, "'history' is not a list of"),
        ({"messages": turns("\ud800", "b")}, "half of a surrogate pair"),
        ({"prompt": "a", "completion": 4}, "text under both"),
        ({"prompt": "\ud800", "completion": "a"}, "half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_named_or_skipped(capsys, tmp_path, record, message):
    file = records(tmp_path / "a.jsonl", {"prompt": "a", "completion": "b"}, record)
    words = file, "--out", tmp_path / "out", "--chat-template", write(tmp_path / "t.jinja", TEMPLATE)
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{re.escape(message)}"):
        prepare(*words)
    prepare(*words, "--skip-bad")
    assert "bad records skipped: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (TEMPLATE.replace("m.content", "m.text"), "leaves out the content of message 1"),
        (TEMPLATE.replace("trim", "length"), "leaves out the content of message 1"),
        (TEMPLATE.replace("trim }}", "trim }}{{ m.content | length }}"), "rewrites a message"),
        ("{% for %}", "line 1 of the chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception.__globals__.items() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "fails on it"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_named(tmp_path, template, message):
    file = records(tmp_path / "a.jsonl", {"messages": turns("a", "b")})
    with pytest.raises(UserError, match=message):
        opened(file, seq_len=99, chat_template=template and write(tmp_path / "t.jinja", template))


def test_examples_are_for_a_decoder_and_are_not_blended_with_text(tmp_path):
    file = records(tmp_path / "a.jsonl", *[{"prompt": "a", "completion": "b"}] * 9)
    with pytest.raises(UserError, match="only a decoder"):
        opened(file, arch="encoder")
    with pytest.raises(UserError, match="cannot be blended"):
        opened([str(file), str(write(tmp_path / "a.txt", "text " * 9))])
    assert not opened(file, key="prompt").has_examples
