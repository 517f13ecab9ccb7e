"""Runs in a process that has `transformers` and cannot import megadeep. It reads and answers in JSON."""

import json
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
def answer(folder, texts, arch=None, inputs=None, prompt=None, new_tokens=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts)["input_ids"]
    found = {"ids": ids, "texts": tokenizer.batch_decode(ids), "cut": tokenizer.decode(ids[0][:3])}
    found["markers"] = {role: getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad", "mask")}
    if arch is None:
        return found
    model, loading = CLASSES[arch].from_pretrained(folder, output_loading_info=True, use_kernels=False)
    found |= {"class": type(model).__name__, "complaints": [str(x) for x in loading.values() if x]}
    found["logits"] = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits.tolist()
    if arch != "encoder":
        given, options = tokenizer(prompt, return_tensors="pt"), {"max_new_tokens": new_tokens}
        skipped = given["input_ids"].shape[1] if arch == "decoder" else 1
        rows = [model.generate(**given, **options, use_cache=cached)[0, skipped:] for cached in (True, False)]
        found["greedy"] = [row.tolist() for row in rows]
    return found


print(json.dumps({name: answer(**question) for name, question in json.load(sys.stdin).items()}))
