"""Each short cut of data preparation, held to the plain way."""

import json
import random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.data.helpers import assistant, user
from tuner.data import encoder
from tuner.data.chat.renderer import Renderer
from tuner.data.encoder import PieceEncoder, choose_encoder
from tuner.data.notes import RowError
from tuner.data.readers.messages import read_messages

ADDED = ["<|im_end|>", "<|im", "<a b>", "  x"]
FRAGMENTS = [
    *ADDED,
    *"astAZ0179'.,<>|/_@`~-  \n\n\r\t\x00\x04\x1c\x7f\x85\xa0\u180e\u2028\u3000é\u0301\u0338²٣中😀\u017f\u212a",
    *["'ll", "'S", "the", " the", "2024", "\n\n", "   ", "----------"],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=25).map("".join)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


FAMILIES = {
    "gpt2": (None, GPT2),
    "smollm2": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])),
    "llama3": (None, split_by(encoder._WORD_PATTERNS[0])),
    "qwen": (normalizers.NFC(), split_by(encoder._WORD_PATTERNS[1])),
}


def random_texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(25))) for _ in range(count)]


@pytest.fixture(scope="module")
def stored():
    """Its merges were learnt with no cuts at all, so that a cut in a wrong place changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    alphabet = [byte for byte in pre_tokenizers.ByteLevel.alphabet() if byte != "\u0104"]  # SmolLM2 lacks 0x04 too
    pairs = [first + second for first in FRAGMENTS[len(ADDED) :] for second in FRAGMENTS[len(ADDED) :]]
    trainer = trainers.BpeTrainer(vocab_size=6000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([pair for pair in pairs if "\x04" not in pair], trainer)
    tokenizer.add_special_tokens(ADDED)
    return tokenizer.to_str()


def of_family(stored, name):
    tokenizer = Tokenizer.from_str(stored)
    tokenizer.normalizer, tokenizer.pre_tokenizer = FAMILIES[name]
    return tokenizer


def assert_as_the_library(encode, tokenizer, texts):
    for text, (tokens, starts, ends) in zip(texts, encode(texts), strict=True):
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert tokens.dtype == np.int32 and tokens.tolist() == expected.ids, ascii(text)
        assert [(starts[index], ends[index]) for index in range(len(starts))] == expected.offsets, ascii(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_give_the_tokens_and_offsets_of_whole_texts(stored, family, monkeypatch):
    monkeypatch.setattr(encoder, "_TOKENS_KEPT", 3000)
    tokenizer = of_family(stored, family)
    encode = choose_encoder(tokenizer)
    assert isinstance(encode, PieceEncoder)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(TEXTS, max_size=3))
    @example([f"Be brief, é.<|im_end|>Row {row}" for row in range(20)])
    def check(texts):
        assert_as_the_library(encode, tokenizer, texts)

    check()
    for seed in range(4):
        assert_as_the_library(encode, tokenizer, random_texts(300, seed))


@pytest.mark.parametrize(
    "change",
    [
        lambda it: setattr(it, "normalizer", normalizers.Prepend("a")),
        lambda it: setattr(it, "pre_tokenizer", None),
        lambda it: setattr(it, "pre_tokenizer", BYTES),
        lambda it: setattr(it, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda it: setattr(it, "pre_tokenizer", split_by(r"\w+ ?|.")),
        lambda it: setattr(it.model, "unk_token", "the"),
        lambda it: setattr(it.model, "end_of_word_suffix", "a"),
        lambda it: it.add_special_tokens([AddedToken("~", rstrip=True, normalized=False)]),
        lambda it: it.add_special_tokens([AddedToken("~", lstrip=True, normalized=False)]),
        lambda it: it.add_special_tokens([AddedToken("1", single_word=True, normalized=False)]),
        lambda it: it.add_special_tokens(["é"]),
        lambda it: it.add_tokens([AddedToken("a<", normalized=True)]),
    ],
)
def test_other_tokenizers_encode_whole_texts(stored, change):
    tokenizer = of_family(stored, "gpt2")
    change(tokenizer)
    encode = choose_encoder(tokenizer)
    assert not isinstance(encode, PieceEncoder)
    assert_as_the_library(encode, tokenizer, random_texts(20, 0))


def test_a_real_tokenizer_is_encoded_by_pieces(smollm2):
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    encode = choose_encoder(tokenizer)
    assert isinstance(encode, PieceEncoder)
    assert_as_the_library(encode, tokenizer, random_texts(500, 0))


@pytest.mark.parametrize("owner", ["m", "messages", "m.content", "loop", "namespace(role=1)"])
def test_the_sandbox_gives_and_refuses_the_attributes_that_jinja_does(owner):
    messages = [user("Hi", items="a key named as a method", _hidden=1), assistant("Yes")]
    plain = ImmutableSandboxedEnvironment()
    names = ["role", "absent", "_hidden", "__class__", "items", "pop", "append", "format", "_iterator"]
    names += [name for name, value in vars(LoopContext).items() if isinstance(value, property | int)]
    shown = "".join(f"{{{{ 'method' if {owner}.{name} is callable else {owner}.{name} }}}}|" for name in names)
    source = f"{{% for m in messages %}}{shown}{{% endfor %}}"
    assert Renderer(source, {})(messages) == plain.from_string(source).render(messages=messages)


@pytest.mark.parametrize("call", ["messages[0].get('role') ~ messages[0].pop('role')", "messages.clear()"])
def test_a_remembered_verdict_still_refuses(call):
    render = Renderer(f"{{{{ {call} }}}}", {})
    for _ in range(2):
        with pytest.raises(RowError, match="unsafe"):
            render([user("Hi")])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["user", "assistant", "system"]), TEXTS)
def test_a_usual_message_is_read_as_its_other_spellings_are(role, text):
    usual, other = read_messages([{"content": text, "role": role}, {"Content": text, "Role": role}])
    assert json.dumps(usual) == json.dumps(other)
