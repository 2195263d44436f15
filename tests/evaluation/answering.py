"""What the tests of generation and scoring share."""

import json
from itertools import takewhile

import torch

from tests.models import zoo
from tests.support.tiny import CHATML
from tuner.config import load_config
from tuner.generation.request import Request
from tuner.inference.generator_loader import open_generator
from tuner.inference.generator_source import find_generator

END = 258


def our_tokens(folder, prompts, most, ends, *settings):
    """Call on every rank. `most` has a limit for each prompt."""
    cfg = load_config(None, [f"model.path={folder}", *settings])
    with open_generator(find_generator(cfg)) as generator:
        requests = [Request(index, *each, ends) for index, each in enumerate(zip(prompts, most, strict=True))]
        return [answer.tokens for answer in generator._answers(requests)]


def run_jobs(jobs):
    return [our_tokens(*job) for job in jobs]


def their_tokens(model, prompt, most, ends=(END,), **options):
    tokens = torch.tensor([prompt])
    options |= {"max_new_tokens": most, "do_sample": False, "eos_token_id": list(ends), "pad_token_id": END}
    generated = model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
    return list(takewhile(lambda token: token not in ends, generated[0, len(prompt) :].tolist()))


def their_answers(folder, conversations, most, model=None, template=CHATML):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), model or zoo.load(folder)
    options = {"add_generation_prompt": True, "chat_template": template, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(messages, **options) for messages in conversations]
    return [tokenizer.decode(their_tokens(model, prompt, most)).strip() for prompt in prompts]


def asked(text, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]


def read_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
