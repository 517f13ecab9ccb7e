"""A chat is learned as it was written, under any template and however it is stored."""

import json
import random
import re
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from megadeep.data.examples import tokens
from megadeep.data.text import jobs
from megadeep.data.text.direct import read_direct
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.chat import ChatTemplate
from megadeep.data.tokenizer.loading import load_tokenizer, use_chat_template
from megadeep.errors import UserError
from tests.commands import run
from tests.data.chat_templates import FAMILIES
from tests.data.support import bpe_files, prepare, write
from tests.data.test_examples import TEMPLATE, records, turns
from tests.export.support import ask_transformers

WORDS = ["in", "the", "the", "é你", '"q"', "\n", "<b>x</b>", "[1]", "\\", "a" * 300]
PROPERTIES = {"to": {"type": "string"}, "far": {"type": "integer"}}
SAIL = {"name": "sail", "description": "Moves.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": each} for each in (SAIL, {"name": "rest", "description": "Stays."})]


def a_call(name="sail", **arguments):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def draw_chat(pick):
    def text():
        return pick.choice(["", " ", "\n"]) + " ".join(["in", *pick.choices(WORDS, k=pick.randint(0, 4))])

    def answer(calls=()):
        message = {"role": "assistant", "content": text() if pick.random() < (0.2 if calls else 0.85) else ""}
        if thinks and (calls or message["content"]) and pick.random() < 0.6:
            inline = {"content": f"<think>\n{text()}\n</think>\n\n{message['content']}"}
            message |= inline if message["content"] and pick.random() < 0.5 else {"reasoning_content": text()}
        message |= {"weight": pick.randint(0, 1)} if pick.random() < 0.2 else {}
        return message | ({"tool_calls": calls} if calls else {})

    thinks, acts = pick.random() < 0.4, pick.random() < 0.5
    messages = [{"role": "system", "content": text()}] if pick.random() < 0.3 else []
    for _ in range(pick.randint(1, 3)):
        messages.append({"role": "user", "content": text() if pick.random() < 0.95 else ""})
        for _ in range(pick.randint(0, 2) * acts):
            options = a_call(to=text(), far=3), a_call(far=1), a_call("rest")
            messages.append(answer(calls := pick.choices(options, k=pick.choice([1, 1, 2]))))
            messages += [
                {"role": "tool", "content": pick.choice([text(), ""]), "tool_call_id": "c1"} for _ in calls
            ]
        messages.append(answer())
    last = pick.choice([at for at, each in enumerate(messages) if each["role"] == "assistant"][-2:])
    return {"messages": messages[: last + 1]} | ({"tools": TOOLS} if acts and pick.random() < 0.6 else {})


def can_hold(family, chat):
    messages = chat["messages"]
    return not (
        (messages[0]["role"] == "system" and not family.system)
        or ("tools" in chat and not family.tools)
        or any(len(each.get("tool_calls", ())) > family.most_calls for each in messages)
        or any("tool_calls" in each and each["content"] and not family.text_beside_calls for each in messages)
        or any("reasoning_content" in each and not family.reasoning for each in messages)
        or ("</think>" in messages[-1]["content"] and family.strips_think)
    )


def as_its_caller_would(family, chat):
    """With calls in the form that the template needs."""

    def converted(call):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return chat | {
        "messages": [
            each | {"content": None, "tool_calls": list(map(converted, each["tool_calls"]))}
            if family.takes_text and "tool_calls" in each
            else each
            for each in chat["messages"]
        ]
    }


def learned_turns(chat):
    answers = (each for each in chat["messages"] if each["role"] == "assistant")
    return [bool(each.get("weight", 1) and (each["content"] or "tool_calls" in each)) for each in answers]


def stored(path, tokenizer):
    """The ids, with ~id for one that does not count, and the log's notes."""
    try:
        text = read_direct(str(path), tokenizer, ReadOptions())
    except UserError as error:
        if "is empty" not in str(error):
            raise
        return [], ""
    return text.tokens.tolist(), "; ".join(text.notes)


def with_template(folder, template):
    use_chat_template(tokenizer := load_tokenizer("bytes"), str(write(folder / "t.jinja", template)))
    return tokenizer


def expected_ids(ids, counted):
    return [
        token if at in counted else ~token for at, token in enumerate(ids[: max(counted, default=-1) + 1])
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_drawn_chat_counts_where_its_templates_twin_says_or_is_refused(tmp_path, name):
    family, pick, held = FAMILIES[name], random.Random(0), 0
    tokenizer = with_template(tmp_path, family.template)
    twin = ChatTemplate({"default": family.annotated}, {"eos_token": "<|end|>"})
    for chat in (draw_chat(pick) for _ in range(150)):
        file = records(tmp_path / "a.jsonl", chat)
        if not can_hold(family, chat):
            with pytest.raises(UserError, match=r"line 1: the chat template (leaves out the|fails on it)"):
                stored(file, tokenizer)
            continue
        given, ids, counted = as_its_caller_would(family, chat), [], set()
        pieces = tokenizer.encode_chats(re.split("[«»]", twin.render(given["messages"], given.get("tools"))))
        for before, turn, is_learned in zip(pieces[:-1:2], pieces[1::2], learned_turns(chat), strict=True):
            ids += [*before.tolist(), *turn.tolist()]
            counted |= set(range(len(ids) - len(turn) * is_learned, len(ids)))
        assert stored(file, tokenizer)[0] == expected_ids(ids, counted), chat
        held += 1
    assert held > 30


@pytest.mark.slow
def test_drawn_chats_have_the_ids_of_transformers_and_the_mask_of_its_offsets(tmp_path):
    questions, pick = {}, random.Random(1)
    for name, family in FAMILIES.items():
        bpe_files(folder := tmp_path / name)
        markers = ["<s>", "<open>", "<close>", "<think>", "</think>", "<call>", "[INST]", "[/INST]"]
        settings = {"tokenizer_class": "Qwen2Tokenizer", "bos_token": "<s>", "chat_template": family.template}
        write(folder / "tokenizer_config.json", json.dumps(settings | {"extra_special_tokens": markers}))
        chats = [chat for chat in (draw_chat(pick) for _ in range(300)) if can_hold(family, chat)]
        # transformers removes a content of None, which such a template needs.
        chats = [chat for chat in chats if as_its_caller_would(family, chat) == chat]
        questions[name] = {"ask": "chats", "folder": folder, "records": chats, "annotated": family.annotated}
    for name, answers in ask_transformers(questions).items():
        tokenizer = load_tokenizer(str(tmp_path / name))
        assert len(answers) > 50
        for chat, theirs in zip(questions[name]["records"], answers, strict=True):
            learned = zip(theirs["turns"], learned_turns(chat), strict=True)
            counted = {at for turn, is_learned in learned if is_learned for at in turn}
            found = stored(records(tmp_path / "a.jsonl", chat), tokenizer)[0]
            assert found == expected_ids(theirs["ids"], counted), (name, chat)


def answer(content="A", **more):
    return {"role": "assistant", "content": content} | more


@pytest.mark.parametrize(
    ("template", "chat", "lost"),
    [
        ("Qwen2.5", [{"role": "critic", "content": "x"}, *turns("q", "a")], "'critic' content of message 1"),
        ("Qwen2.5", [*turns("a"), answer(reasoning="why"), *turns("a", "a")], "reasoning of message 2"),
        ("DeepSeek-R1", turns("q", "<think>why</think>a"), "<think> block of message 2"),
        ("Llama 3.1", [*turns("q"), answer("q", tool_calls=[a_call()])], "content of message 2"),
        ("Gemma", [*turns("q"), answer(tool_calls=[a_call()])], "call of 'sail' in the tool_calls"),
        (TEMPLATE.replace("trim", "truncate(40)"), turns("q " * 99, "a"), "content of message 1"),
        (TEMPLATE.replace("trim", "replace('x', '')"), turns("q", "a x b"), "content of message 2"),
        (
            TEMPLATE.replace("trim }}", "trim }}{{ m.tool_calls[0].function.name if m.tool_calls }}"),
            [*turns("q"), answer(tool_calls=[a_call(far=1)])],
            "argument 'far' in the tool_calls of message 2",
        ),
        (TEMPLATE, {"messages": turns("q", "a"), "tools": TOOLS}, "name of the tool 'sail'"),
        (
            "{% for t in tools %}{{ t.function.name }}{{ t.function.description }}{% endfor %}" + TEMPLATE,
            {"messages": turns("q", "a"), "tools": TOOLS},
            "parameter 'to' of the tool 'sail'",
        ),
    ],
)
def test_a_part_that_the_template_loses_is_named(tmp_path, template, chat, lost):
    tokenizer = with_template(tmp_path, FAMILIES[template].template if template in FAMILIES else template)
    file = records(tmp_path / "a.jsonl", chat if isinstance(chat, dict) else {"messages": chat})
    with pytest.raises(UserError, match=f"line 1: the chat template leaves out the {re.escape(lost)}"):
        stored(file, tokenizer)


def test_what_is_left_out_by_design_is_counted_in_both_logs(tmp_path, capsys):
    chat = [*turns("q"), answer(thinking="why"), *turns("q", " ", "q"), answer(thinking="why")]
    file = records(tmp_path / "a.jsonl", {"messages": chat}, {"messages": chat}, {"messages": turns("q", "")})
    notes = stored(file, with_template(tmp_path, FAMILIES["Qwen3"].template))[1]
    prepare(file, "--out", tmp_path / "out", "--chat-template", tmp_path / "t.jinja")
    for said in (notes, capsys.readouterr().out):
        assert "reasoning the chat template drops: 2" in said and "empty answers left out: 3" in said
        assert "nothing to learn: 1" in said


def test_a_role_is_read_however_it_is_typed_and_an_unusual_one_is_counted(tmp_path):
    tokenizer, file = with_template(tmp_path, TEMPLATE), tmp_path / "a.jsonl"
    typed = [{"role": role, "content": "a"} for role in ("critic", "Human:", " \uff27PT")]
    ids, notes = stored(records(file, {"messages": typed}), tokenizer)
    assert ids == stored(records(file, {"messages": [typed[0], *turns("a", "a")]}), tokenizer)[0]
    assert notes == "messages of an unusual role, which do not count in the loss: 1"


def counted_text(path, tokenizer):
    return tokenizer.decode([token for token in stored(path, tokenizer)[0] if token >= 0])


@pytest.mark.parametrize(
    ("end", "wanted"),
    [
        (
            "eos_token if loop.last else '<|more|>'",
            "<call>sail</call><|more|><b>4</b><|more|><call>sail</call><|end|>",
        ),
        ("''", "<call>sail</call><b>4</b><call>sail</call><|end|>"),
    ],
    ids=["another marker before the last turn", "no marker"],
)
def test_a_closing_tag_is_not_taken_for_the_end_of_a_turn(tmp_path, end, wanted):
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}"
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls
    template += "{% if m.role == 'assistant' %}{{ " + end + " }}{% endif %}{% endfor %}"
    calling = answer("", tool_calls=[a_call()])
    chat = [*turns("q"), calling, *turns("q", "<b>4</b>", "q"), calling]
    assert (
        counted_text(records(tmp_path / "a.jsonl", {"messages": chat}), with_template(tmp_path, template))
        == wanted
    )


def test_other_names_for_a_calls_arguments_are_read_or_refused(tmp_path):
    def learned(call):
        chat = {"messages": [*turns("q"), answer("", tool_calls=[{"name": "sail"} | call])]}
        return counted_text(records(tmp_path / "a.jsonl", chat), tokenizer)

    tokenizer = with_template(tmp_path, FAMILIES["Qwen2.5"].template)
    for key in ("arguments", "parameters", "args", "input"):
        assert learned({key: {"far": 1}}) == '<call>{"name": "sail", "arguments": {"far": 1}}</call><close>\n'
    with pytest.raises(UserError, match="has 'kwargs', but no 'arguments'"):
        learned({"kwargs": {"far": 1}})


def test_a_records_other_fields_reach_the_text_or_the_log(tmp_path):
    written = "{{ mode }}{{ m.reasoning_content }}{{ m.function_calls }}{{ m.content"
    tokenizer, file = with_template(tmp_path, TEMPLATE.replace("{{ m.content", written)), tmp_path / "a.jsonl"
    alpaca = {"instruction": "I", "context": "C", "reasoning": "R", "output": "O", "system_prompt": "S"}
    ids, notes = stored(records(file, alpaca | {"id": 7, "text": "T", "unset": None}), tokenizer)
    assert "all of their `text` is trained on" in notes
    text = read_direct(str(file), tokenizer, ReadOptions(has_own_template=True))
    assert tokenizer.decode(np.maximum(text.tokens, ~text.tokens).tolist()) == (
        "<system>S<|end|><user>I\nC<|end|><assistant>RO<|end|>"
    )
    assert (ids, text.notes) == ([ord("T"), 256], ["fields that are not read: id, text"])
    chat = {
        "messages": [*turns("q"), answer("", function_calls="f()")],
        "chat_template_kwargs": {"mode": "!"},
    }
    assert counted_text(records(file, chat | {"tools": "null"}), tokenizer) == "!f()<|end|>"
    with pytest.raises(UserError, match="needs text"):
        stored(records(file, {"messages": turns("q", [{"type": "reasoning", "text": "why"}])}), tokenizer)


def test_tools_that_the_systems_message_describes_need_no_template(tmp_path):
    chat = [{"role": "system", "content": json.dumps(TOOLS)}, *turns("q", "a")]
    tokenizer, file = with_template(tmp_path, TEMPLATE), tmp_path / "a.jsonl"
    with_tools = stored(records(file, {"messages": chat, "tools": TOOLS}), tokenizer)
    assert with_tools == stored(records(file, {"messages": chat}), tokenizer)


def as_sharegpt(chat):
    def turn(message):
        if "tool_calls" in message:
            return {
                "from": "function_call",
                "value": json.dumps([c["function"] for c in message["tool_calls"]]),
            }
        names = {"user": "human", "assistant": "gpt", "tool": "observation"}
        return {"from": names[message["role"]], "value": message["content"]}

    system, *rest = chat["messages"]
    listed = {"conversations": list(map(turn, rest)), "system": system["content"]}
    return listed | {
        "tools": json.dumps([tool["function"] for tool in chat["tools"]]) if "tools" in chat else ""
    }


def as_an_api_logs_it(chat):
    def turn(message):
        logged = {"tool_calls": None, "refusal": None} | message | {"role": message["role"].title()}
        logged["content"] = [{"type": "text", "text": message["content"]}] if message["content"] else None
        if calls := message.get("tool_calls"):
            compact = ({"arguments": json.dumps(c["function"]["arguments"], separators=",:")} for c in calls)
            logged["tool_calls"] = [
                c | {"function": c["function"] | text} for c, text in zip(calls, compact, strict=True)
            ]
        return logged

    return {"messages": list(map(turn, chat["messages"])), "tools": chat.get("tools", [])}


def every_file_of(folder, listed):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(listed)), folder / "a.parquet")
    array = write(folder / "a.json", json.dumps(listed, indent=2))
    return [records(folder / "a.jsonl", *listed), array, folder / "a.parquet"]


@pytest.mark.parametrize("name", ["Llama 3.1", "Qwen2.5", "Qwen3.5"])
def test_the_same_chats_give_the_same_ids_however_they_are_stored(tmp_path, name):
    system, result = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "there"}
    chats = [{"messages": [system, *turns("q", "a")]}] + [
        {"messages": [system, *turns("q"), answer("", tool_calls=[call]), result, answer()], "tools": TOOLS}
        for call in (a_call(to="é", far=2), a_call(far=1), a_call("rest"))
    ]
    tokenizer = with_template(tmp_path, FAMILIES[name].template)
    wanted = stored(records(tmp_path / "a.jsonl", *chats), tokenizer)
    for form in (
        dict,
        as_sharegpt,
        as_an_api_logs_it,
        lambda chat: {k: json.dumps(v) for k, v in chat.items()},
    ):
        for file in every_file_of(tmp_path, list(map(form, chats))):
            assert stored(file, tokenizer) == wanted, (form, file)


def test_alpacas_records_are_chats(tmp_path):
    alpaca = [
        {"instruction": "Add.", "input": "2, 2", "output": "4"},
        {"instruction": "More.", "input": "", "output": "5", "system": "S", "history": [["q", "a"]]},
    ]
    chats = turns("Add.\n2, 2", "4"), [{"role": "system", "content": "S"}, *turns("q", "a", "More.", "5")]
    tokenizer = with_template(tmp_path, TEMPLATE)
    wanted = stored(records(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats)), tokenizer)
    assert [stored(file, tokenizer) for file in every_file_of(tmp_path, alpaca)] == [wanted] * 3


@pytest.mark.parametrize(
    "written", ["c.function.arguments", "'' + c.function.arguments", "c.arguments | tojson"]
)
def test_a_template_gets_the_arguments_in_the_form_that_it_writes_as_json(tmp_path, written):
    calls = "{% for c in m.tool_calls or [] %}{{ (c.function or c).name }}{{ " + written + " }}{% endfor %}"
    tokenizer = with_template(tmp_path, TEMPLATE.replace("trim }}", "trim }}" + calls))
    file = records(
        tmp_path / "a.jsonl", {"messages": [*turns("q"), answer("", tool_calls=[a_call(to=None)])]}
    )
    counted = [token for token in stored(file, tokenizer)[0] if token >= 0]
    assert tokenizer.decode(counted) == 'sail{"to": null}<|end|>'


def test_long_examples_in_parts_give_the_ids_and_the_mask_of_the_whole(tmp_path, monkeypatch):
    pick, tokenizer = random.Random(0), load_tokenizer(str(bpe_files(tmp_path)))
    use_chat_template(tokenizer, str(write(tmp_path / "t.jinja", TEMPLATE.replace("}}>", "}}> "))))
    texts = [" ".join(pick.choices(WORDS[:-1], k=pick.randint(1, 900))) + "." for _ in range(20)]
    file = records(
        tmp_path / "a.jsonl", {"messages": turns(*texts)}, {"prompt": texts[0], "completion": texts[1]}
    )
    monkeypatch.setattr(tokens, "CONTEXT_CHARACTERS", 10**9)
    whole = stored(file, tokenizer)
    monkeypatch.undo()
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 1200)
    assert stored(file, tokenizer) == whole


def test_the_work_grows_with_a_chats_length_and_not_with_its_square(tmp_path, monkeypatch):
    tokenizer, work = with_template(tmp_path, FAMILIES["Qwen3"].template), []
    render, encode = ChatTemplate.render, tokenizer.encode_chats
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *given: work.append(len(text := render(*given))) or text
    )
    monkeypatch.setattr(
        tokenizer, "encode_chats", lambda texts: work.extend(map(len, texts)) or encode(texts)
    )
    steps = [answer("", tool_calls=[a_call(to="x" * 200)]), {"role": "tool", "content": "y" * 200}]
    totals = []
    for count in (30, 300):
        stored(
            records(tmp_path / "a.jsonl", {"messages": [*turns("q" * 99 * count), *steps * count]}), tokenizer
        )
        totals.append(sum(work))
        work.clear()
    assert totals[1] < 11 * totals[0]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", "vocab.json"])
def test_a_chat_of_6_mb_in_3000_turns_takes_under_500_mb(tmp_path, tokenizer):
    text = " ".join(random.Random(0).choices(WORDS[:-1], k=999))[:1999] + "."
    bpe_files(tmp_path), records(tmp_path / "a.jsonl", {"messages": turns(*[text] * 3000)})
    write(tmp_path / "t.jinja", FAMILIES["Qwen3"].template)
    code = "import runpy, sys\ntry: runpy.run_module('megadeep', run_name='__main__')\n"
    code += "finally: print(open('/proc/self/status').read())"
    words = "prepare", "a.jsonl", "--out", "out", "--chat-template", "t.jinja", "--tokenizer", tokenizer
    status, out, err = run(sys.executable, "-c", code, *words, cwd=tmp_path)
    assert status == 0, err
    assert int(re.search(r"VmHWM:\s*(\d+) kB", out)[1]) < 500_000
    counted = np.fromfile(tmp_path / "out.bin", "<i4") >= 0
    assert (np.diff(counted.astype(int)) == 1).sum() == 1500
