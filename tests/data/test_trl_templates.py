"""Every chat template that trl ships, held to transformers' rendering and to trl's hand-marked twins."""

import re
from itertools import groupby

import pytest
from transformers import PreTrainedTokenizerFast

from tests.data.helpers import (
    TEMPLATES,
    WEATHER,
    assistant,
    call,
    decoded,
    prepare,
    tokenizer_for,
    trl_template,
    user,
    write_chats,
)
from tests.support.tiers import quick_of
from tuner.data.chat.renderer import Renderer
from tuner.errors import UserError

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
# Most are revisions of another, with a longer name. `make test` takes the first and the last of each maker's.
_MAKERS = [list(names) for _, names in groupby(NAMES, lambda name: re.match("[a-z]+", name)[0])]
SAMPLE = sorted({name for names in _MAKERS for name in (names[0], names[-1])})
CASES = quick_of(NAMES, SAMPLE)
TURNS = [user("First question?"), assistant("Réponse <one> & 1."), user("Second question?"), assistant("Answer two.")]
TOOL_TURNS = [
    {"role": "system", "content": "Be brief."},
    user("Rain?"),
    assistant("", tool_calls=[call({"city": "Tromsø"})]),
    {"role": "tool", "name": "weather", "content": "wet"},
    assistant("Yes.", reasoning_content="It is wet.", thinking="It is wet."),
]
WANT_PARTS = re.compile(r"idefics.|llava_next|smolvlm")
# Where a twin marks other characters than we train: the templates, and a change to its marks that gives ours.
DIFFERENCES = [
    # The twin also marks the end-of-text token that Phi's template puts after the whole conversation.
    (r"phi3|phi3_5|phi4_mini.*", "<|end|></s>", "<|end|>"),
    # An earlier turn is trained as it was generated, with the token at which generation stops, not the history's.
    (r"gptoss", "<|end|>", "<|return|>"),
    (r"olmo3.*", "<|im_end|>", "</s>"),
    # The generation prompt has opened the reasoning, so the model must close it in every turn.
    (r"deepseekv4_1.*", "Réponse", "</think>Réponse"),
    # And since the prompt holds that opening tag, the model never produces it.
    (r"nemotron.*", "<think>", ""),
]


def as_wanted(name, messages):
    if not WANT_PARTS.fullmatch(name):
        return messages
    return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


def without_space(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", CASES)
def test_text_is_that_of_transformers_and_masks_are_those_of_the_twin(tmp_path, name):
    model = tokenizer_for(tmp_path, name)
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"), bos_token="<s>", eos_token="</s>")
    oracle.chat_template = trl_template(name)

    found = decoded(prepare(model, write_chats(tmp_path / "rows.jsonl", TURNS)))
    ours = [answer for _, trained in found for answer in trained]
    stop = "<|user|>" if name.startswith("glm") else ""  # GLM ends a turn by starting the next
    assert found[-1][0] == oracle.apply_chat_template(as_wanted(name, TURNS), tokenize=False) + stop
    assert len(ours) == 2 and "Réponse <one> & 1." in ours[0] and "Answer two." in ours[1]
    assert "question" not in "".join(ours) and all(answer.endswith(">") for answer in ours)

    render = Renderer(oracle.chat_template, {"bos_token": "<s>", "eos_token": "</s>"})
    for messages, tools, prompt in ((TURNS[:3], None, True), (TOOL_TURNS, [WEATHER], False)):
        messages = as_wanted(name, messages)
        try:
            expected = oracle.apply_chat_template(messages, tools, add_generation_prompt=prompt, tokenize=False)
        except Exception:
            with pytest.raises(Exception, match="refuses the conversation"):
                render(messages, tools, prompt)
        else:
            assert render(messages, tools, prompt) == expected

    if (TEMPLATES / f"{name}_training.jinja").exists():
        marked = oracle.apply_chat_template(
            as_wanted(name, TURNS),
            chat_template=trl_template(f"{name}_training"),
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        ids = [token for token, mark in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if mark]
        theirs = without_space(oracle.decode(ids))  # twins mark the white space around a turn, or not, as it comes
        for pattern, old, new in DIFFERENCES:
            if re.fullmatch(pattern, name):
                assert old in theirs
                theirs = theirs.replace(old, new)
        assert without_space("".join(ours)) == theirs


def test_the_package_has_templates_to_test():
    assert len(NAMES) > 30


@pytest.mark.parametrize("name", CASES)
def test_a_call_is_trained_or_refused_whatever_the_words_beside_it_are(tmp_path, name):
    searching = assistant("Let me search for that.", tool_calls=[call({"city": "Oslo"}, "search")])
    path = write_chats(tmp_path / "rows.jsonl", [user("Rain?"), searching])
    try:
        [(_, [answer])] = decoded(prepare(tokenizer_for(tmp_path, name), path))
    except UserError as refused:
        assert "chat template" in str(refused)
    else:
        assert "Let me search for that." in answer and answer.count("search") > 1 and "Oslo" in answer
