"""Records what the source models compute, for the conversion tests to compare against.

Run it from the repository's root, in an environment of its own:

    pip install torch transformers sentence-transformers sentencepiece protobuf
    python -m tests.engine.convert.record
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import sentencepiece
import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from tests.engine.convert.checkpoints import HERE, LLAMAS, TEXTS, TOKENS, write_bert, write_llama
from tests.support.models import EMBEDDER, STARTER

RECORDED = HERE / "recorded"
LOGITS = 48
QUESTIONS = ["What is the capital of France?", "Count from one to ten.", "What do bees make?"]
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = [
    *TEXTS[:2],
    *QUESTIONS,
    "A small machine in the cupboard answers the whole household, and nothing leaves the house.",
    "Whoever pairs a phone with it can ask about recipes, homework, letters "
    "or the weather in 1987.",
    "The Café on the corner keeps another one running behind the counter for its regular guests.",
] * 3


def main():
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        train_tokenizers(scratch)
        results = {variant: llama(write_llama(scratch / variant, variant)) for variant in LLAMAS}
        results["bert"] = embeddings(str(write_bert(scratch / "bert")))
    results |= {EMBEDDER: embeddings(EMBEDDER), STARTER: chat(STARTER)}
    libraries = ("tokenizers", "transformers", "sentence-transformers")
    results["made with"] = {library: version(library) for library in libraries}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    (RECORDED / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def train_tokenizers(scratch):
    size = TOKENS - 8  # Real embeddings are padded too.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=scratch / "tokenizer",
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    pieces = LlamaTokenizer.from_pretrained(scratch, add_bos_token=True).backend_tokenizer
    # As Llama 2's own file has it. Today's `transformers` leaves out a space that it adds.
    pieces.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    pieces.pre_tokenizer = None

    pairs = Tokenizer(models.BPE(ignore_merges=True))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated")
    pairs.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=byte_level.alphabet()
    )
    pairs.train_from_iterator(CORPUS, trainer)
    pairs.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])

    words = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    words.normalizer = normalizers.BertNormalizer(lowercase=False)
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    markers = ["[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"]
    words.train_from_iterator(
        CORPUS, trainers.WordPieceTrainer(vocab_size=200, special_tokens=markers)
    )
    words.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 1)]
    )
    for name, tokenizer in {
        "sentencepiece": pieces,
        "byte-pairs": pairs,
        "wordpiece": words,
    }.items():
        (RECORDED / f"{name}.json").write_text(tokenizer.to_str() + "\n")


def llama(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([[token for text in ids for token in text]])).logits[0, -1]
    return {"ids": ids, "logits": rounded(logits[:LOGITS])}


def embeddings(name):
    model = SentenceTransformer(name)
    vectors = model.encode(TEXTS, normalize_embeddings=True)
    return {"ids": model.tokenizer(TEXTS)["input_ids"], "vectors": list(map(rounded, vectors))}


def chat(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        made = model.generate(
            **prompt,
            do_sample=False,
            max_new_tokens=20,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = prompt["input_ids"][0].tolist()
        best = torch.cat(made.logits).topk(2).values
        answers.append(
            {
                "question": question,
                "prompt": ids,
                "greedy": made.sequences[0, len(ids) :].tolist(),
                "text": tokenizer.decode(made.sequences[0, len(ids) :], skip_special_tokens=True),
                "margins": rounded(best[:, 0] - best[:, 1]),
            }
        )
    return {"ids": tokenizer(TEXTS)["input_ids"], "answers": answers}


def rounded(values):
    return [round(value, 4) for value in values.tolist()]


if __name__ == "__main__":
    main()
