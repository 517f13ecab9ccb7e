"""Runs in a process that has `transformers` and cannot import megadeep. It reads and answers in JSON."""

import itertools
import json
import re
import sys

import torch
import transformers

sys.modules["megadeep"] = None
CLASSES = {
    "decoder": transformers.AutoModelForCausalLM,
    "encoder": transformers.AutoModelForMaskedLM,
    "encoder-decoder": transformers.AutoModelForSeq2SeqLM,
}


@torch.no_grad()
def answer(folder, texts, arch=None, inputs=None, prompts=None, new_tokens=None, chat=None, custom=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=custom)
    ids = tokenizer(texts)["input_ids"]
    found = {"ids": ids, "texts": tokenizer.batch_decode(ids), "cut": tokenizer.decode(ids[0][:3])}
    found["markers"] = {role: getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad", "mask")}
    if chat:
        found["chat"] = tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
        found["roles"] = tokenizer.special_tokens_map
    if arch is None:
        return found
    options = {"output_loading_info": True, "use_kernels": False, "trust_remote_code": custom}
    model, loading = CLASSES[arch].from_pretrained(folder, **options)
    found |= {"class": type(model).__name__, "complaints": [str(x) for x in loading.values() if x]}
    inputs = {name: torch.tensor(value) for name, value in inputs.items()}
    found["logits"] = model(**inputs).logits.tolist()
    if arch != "encoder":
        given, options = tokenizer(prompts, return_tensors="pt", padding=True), {"max_new_tokens": new_tokens}
        skipped = given["input_ids"].shape[1] if arch == "decoder" else 1
        batches = (
            model.generate(**given, **options, use_cache=cached)[:, skipped:] for cached in (True, False)
        )
        found["greedy"] = [[until(row, tokenizer.eos_token_id) for row in rows.tolist()] for rows in batches]
    if custom:
        model.set_attn_implementation("eager")
        found["eager"] = model(**inputs).logits.tolist()
        found["loss"] = model(
            **inputs, labels=inputs.get("decoder_input_ids", inputs["input_ids"])
        ).loss.item()
        if arch == "decoder":
            found["differences"] = [
                (a - b).abs().max().item() for a, b in equal_logits(model, inputs["input_ids"])
            ]
        with torch.enable_grad():
            model.train()(**inputs).logits.sum().backward()
        found["untrained"] = [name for name, each in model.eval().named_parameters() if each.grad is None]
        found["bf16"] = with_fixed_routes(model, inputs).bfloat16()(**inputs).logits.float().tolist()
    return found


def with_fixed_routes(model, inputs):
    """Biases each token towards the experts that it has in fp32. Rounding could give it a level rival."""

    def fix(mixture, arguments):
        chosen, _ = mixture.router.route(rows := arguments[0].flatten(0, -2))
        mixture.router.balance = torch.zeros(len(rows), len(mixture.experts)).scatter_(1, chosen, 1e3)

    hooks = [each.register_forward_pre_hook(fix) for each in model.modules() if hasattr(each, "router")]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return model


def equal_logits(model, ids):
    """With the cache passed by hand, with two rows packed into one, and with room for a new token."""
    whole = model(ids).logits
    yield model(ids[:, 3:], cache=model(ids[:, :3]).cache).logits, whole[:, 3:]
    places = torch.arange(ids.shape[1]).repeat(1, 2)
    yield (
        model(ids.view(1, -1), position_ids=places, use_cache=False, return_dict=False)[0],
        whole.flatten(0, 1),
    )
    size = whole.shape[-1]
    model.resize_token_embeddings(size + 1)
    yield model(inputs_embeds=model.get_input_embeddings()(ids)).logits[..., :size], whole
    model.resize_token_embeddings(size)


def until(ids, end):
    return ids[: ids.index(end) + 1] if end in ids else ids


@torch.no_grad()
def make(folder, kind, settings, tokens):
    """Saves a small model with no weight at its initial value, and gives its logits."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model.eval()(torch.tensor(tokens)).logits.tolist()


def make_with_gradients(folder, kind, settings, tokens):
    """Also saves the model with fused experts, and its gradients as if they were a model's weights."""
    found = {"logits": make(folder, kind, settings, tokens)}
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor(tokens)
    model.save_pretrained(f"{folder}, fused", save_original_format=False)
    model(tokens, labels=tokens).loss.backward()
    found["balance"] = model(tokens[:1], output_router_logits=True).aux_loss.item()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(f"{folder}, gradients")
    return found


@torch.no_grad()
def score(name, text, length, rows, logits_file):
    """A published model's ids of a text, and in float64 its mean loss on the first rows of them."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, use_kernels=False)
    tokens = torch.tensor([ids[row * length : (row + 1) * length + 1] for row in range(rows)])
    torch.save(model(tokens[:1, :-1]).logits, logits_file)
    return {"ids": ids, "loss": model(tokens, labels=tokens).loss.item()}


@torch.no_grad()
def logits(folder, tokens):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(tokens)).logits.tolist()


@torch.no_grad()
def steps(folder, arch, inputs):
    """How far the logits in `generate` are from one whole pass's, and each layer's cached tokens."""
    model = CLASSES[arch].from_pretrained(folder, trust_remote_code=True)
    ids, count = torch.tensor(inputs["input_ids"])[:, :9], 12
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    written = out.sequences[:, :-1]
    whole = model(written) if arch == "decoder" else model(ids, decoder_input_ids=written)
    cache = getattr(out.cache, "self_attention_cache", out.cache)
    return {
        "error": (torch.stack(out.logits, dim=1) - whole.logits[:, -count:]).abs().max().item(),
        "cached": [layer.keys.shape[2] for layer in cache.layers],
    }


def chats(folder, records, annotated):
    """Each chat's ids, and for each stretch that the template's `annotated` twin puts in «», its tokens."""
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), []
    for record in records:
        given = {"conversation": record["messages"], "tools": record.get("tools")}
        twin = tokenizer.apply_chat_template(**given, chat_template=annotated, tokenize=False)
        pieces = re.split("[«»]", twin)
        ends = list(itertools.accumulate(map(len, pieces)))
        spans = tokenizer(
            "".join(pieces), add_special_tokens=False, return_offsets_mapping=True
        ).offset_mapping
        turns = [
            [at for at, (first, last) in enumerate(spans) if first < stop and last > start]
            for start, stop in zip(ends[0::2], ends[1::2], strict=False)
        ]
        found.append({"ids": tokenizer.apply_chat_template(**given)["input_ids"], "turns": turns})
    return found


def tokenizer_of(folder, texts, chat=None, tools=None):
    """All that a user sees of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    fields = "special_tokens_map chat_template model_max_length padding_side model_input_names"
    fields += " clean_up_tokenization_spaces all_special_ids"
    found = {name: getattr(tokenizer, name) for name in fields.split()}
    found |= {"class": type(tokenizer).__name__, "size": len(tokenizer), "ids": tokenizer(texts).input_ids}
    found["bare"] = tokenizer(texts, add_special_tokens=False).input_ids
    found["decoded"] = tokenizer.batch_decode(found["ids"], skip_special_tokens=True)
    if chat:
        found["chats"] = [tokenizer.apply_chat_template(chat, each)["input_ids"] for each in (None, tools)]
    return found


@torch.no_grad()
def model_of(folder, prompt, new_tokens):
    """Its settings, and what stock `generate` answers to a user's turn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    given = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**given, max_new_tokens=new_tokens, do_sample=False)
    settings = transformers.AutoConfig.from_pretrained(folder), model.generation_config
    config, generation = (json.loads(each.to_json_string(use_diff=False)) for each in settings)
    return {
        "config": config,
        "generation": generation,
        "ids": written[0, given.input_ids.shape[1] :].tolist(),
    }


questions = json.load(sys.stdin).items()
print(
    json.dumps({name: globals()[question.pop("ask", "answer")](**question) for name, question in questions})
)
