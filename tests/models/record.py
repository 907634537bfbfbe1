"""Make what the models' tests need from transformers, which CI does not install.

python -m tests.models.record               # rewrites transformers.npz, beside this file
python -m tests.models.record --trim DIR    # writes a 21 MiB MiniLM, for a machine that cannot download it
"""

import argparse
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from examples import semantic_search, text_generation
from numbakern.bench.cases.models import embed_in_transformers

RECORDING = Path(__file__).with_name("transformers.npz")
TEXTS = [*semantic_search.QUERIES, "", " ".join(semantic_search.DOCUMENTS * 4)]
"""The last is longer than the model takes."""
NEW_TOKENS, KEPT_LOGITS = 32, np.s_[::97]


def embeddings(folder):
    """Of `TEXTS`, in float32."""
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")
    batch = tokenizer(TEXTS, padding=True, truncation=True, max_length=semantic_search.MOST_TOKENS, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, add_pooling_layer=False)
    return embed_in_transformers(torch, model.eval(), batch["input_ids"], batch["attention_mask"]).numpy()


def generation():
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(text_generation.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(text_generation.MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": text_generation.PROMPT}]
    given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    found = model.generate(
        **given, max_new_tokens=NEW_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = given["input_ids"][0].numpy()
    logits = torch.cat(found.logits)[:, KEPT_LOGITS].numpy()
    return {"prompt": prompt, "tokens": found.sequences[0, len(prompt) :].numpy(), "logits": logits}


def trim(source, target):
    """The weights in float16, with only the words of `TEXTS`. The special tokens keep their numbers."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.no_truncation()
    used = {token for text in tokenizer.encode_batch(TEXTS) for token in text.ids}
    kept = sorted(used | set(range(max(tokenizer.get_added_tokens_decoder()) + 1)))
    weights = {name: x for name, x in load_file(source / "model.safetensors").items() if x.dtype.kind == "f"}
    weights = {name: x.astype(np.float16) for name, x in weights.items() if not name.startswith("pooler")}
    weights["embeddings.word_embeddings.weight"] = weights["embeddings.word_embeddings.weight"][kept]
    words, config = (json.loads((source / f"{name}.json").read_text()) for name in ("tokenizer", "config"))
    words["model"]["vocab"] = {tokenizer.id_to_token(old): new for new, old in enumerate(kept)}
    target.mkdir(parents=True, exist_ok=True)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    (target / "tokenizer.json").write_text(json.dumps(words))
    (target / "config.json").write_text(json.dumps(config | {"vocab_size": len(kept)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trim", type=Path, metavar="DIR")
    minilm = semantic_search.find(semantic_search.MODEL)
    if target := parser.parse_args().trim:
        trim(minilm, target)
    else:
        import transformers

        np.savez_compressed(RECORDING, embeddings=embeddings(minilm), version=transformers.__version__, **generation())
