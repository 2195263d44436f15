"""A small tokenizer of each family, in torchtune's files and as tokenizer.json: TEXT_FILE FOLDER.

It runs in torchtune's environment, which has sentencepiece.
"""

import base64
import json
import sys
from pathlib import Path

import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

SIZE = 600
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\w+| ?[^\s\w]+|\s+(?!\S)|\s+"
LLAMA3 = "begin_of_text end_of_text finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id"


def marked(names: str) -> list[str]:
    return [f"<|{name}|>" for name in names.split()]


def save(tokenizer: Tokenizer, folder: Path, special: list[str], **named: str) -> None:
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def byte_level(text: Path, folder: Path, words: str, special: list[str], *, is_tiktoken: bool = False) -> None:
    folder.mkdir()
    tokenizer = Tokenizer(models.BPE(ignore_merges=is_tiktoken))
    if folder.name == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    bytes_alone = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), bytes_alone])
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train([str(text)], trainers.BpeTrainer(vocab_size=SIZE, initial_alphabet=alphabet, show_progress=False))
    tokenizer.model.save(str(folder))
    if is_tiktoken:
        # The alphabet spells printable bytes as themselves, and the others, in order, from 256 up.
        unprintable = iter(byte for byte in range(256) if chr(byte) not in alphabet)
        byte_of = {letter: ord(letter) if ord(letter) < 256 else next(unprintable) for letter in alphabet}
        ranks = {bytes(map(byte_of.__getitem__, piece)): rank for piece, rank in tokenizer.get_vocab().items()}
        lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items())
        (folder / "tokenizer.model").write_text("".join(lines))
    save(tokenizer, folder, special, eos_token=special[1])


def sentence_piece(text: Path, folder: Path, special: list[str]) -> None:
    folder.mkdir()
    is_gemma = folder.name == "gemma"
    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not is_gemma,
        user_defined_symbols=special if is_gemma else [],
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = {trained.id_to_piece(index): index for index in range(SIZE)}
    splits = ((piece[:at], piece[at:]) for piece in ids if "<" not in piece for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if folder.name == "mistral":  # the hub has both ways of putting a space first
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        first = [] if is_gemma else [normalizers.Prepend("▁")]
        tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    save(tokenizer, folder, ["<unk>", "<s>", "</s>", *special], bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def main() -> None:
    text, root = map(Path, sys.argv[1:])
    llama3 = marked(f"{LLAMA3} python_tag image")
    byte_level(text, root / "llama3", WORDS.replace("DIGITS", r"\p{N}{1,3}"), llama3, is_tiktoken=True)
    qwen = [*marked("endoftext im_end im_start"), "<tool_call>", "</tool_call>"]
    byte_level(text, root / "qwen2", WORDS.replace("DIGITS", r"\p{N}"), qwen)
    byte_level(text, root / "phi4", GPT2_WORDS, marked("endoftext im_end im_start im_sep dummy_85"))
    sentence_piece(text, root / "llama2", [])
    sentence_piece(text, root / "mistral", [])
    sentence_piece(text, root / "gemma", ["<start_of_turn>", "<end_of_turn>"])
    sentence_piece(text, root / "phi3", marked("endoftext assistant system end user"))


if __name__ == "__main__":
    main()
