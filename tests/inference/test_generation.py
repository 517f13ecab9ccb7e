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
    assert "has no chat template" in call(capsys, "generate", plain, "--chat")[2]
    assert "a.jsonl, line 1" in call(capsys, "generate", plain, "--prompts", records(file, {"text": "a"}))[2]
