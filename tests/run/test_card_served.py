"""An export of a real model, converted to GGUF, answers its card's request in llama.cpp as it does in transformers.

It skips unless `llama-server` is on PATH, and LLAMA_CPP is the folder that has llama.cpp's convert_hf_to_gguf.py.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.run.harness import Job
from tests.support.cards import card, requests_in
from tests.support.command import free_port, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER = Path(os.environ.get("LLAMA_CPP", ""), "convert_hf_to_gguf.py")
ASKED = ["Order 1207 came broken.", "I was charged 49.90   twice!", "Mon café n'est pas arrivé.", "How do I log in?"]
MOST_TOKENS = 24

pytestmark = pytest.mark.skipif(not (CONVERTER.exists() and shutil.which("llama-server")), reason="needs llama.cpp")


@pytest.fixture
def export(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        rows = [(f"Order {n} has not come.", f"TICKET {n}: passed on to the shipping team.") for n in range(100, 112)]
        csv.writer(file).writerows([("prompt", "completion"), *rows])
    job = Job(MODEL, tmp_path / "rows.csv", tmp_path / "out")
    job.train("optimizer.lr=3e-4", "dataset.system_prompt=You sort tickets.", "save_at_end=false")
    return job.out / "final"


@pytest.fixture
def ask(export, tmp_path):
    gguf, port = tmp_path / "model.gguf", free_port()
    subprocess.run([sys.executable, CONVERTER, export, "--outfile", gguf, "--outtype", "f32"], check=True)
    options = f"--jinja --host 127.0.0.1 --port {port} --ctx-size 512 --threads 1 -ctk f32 -ctv f32 --flash-attn off"
    server = subprocess.Popen(["llama-server", "-m", gguf, *options.split()])

    def send(route, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def is_up():
        with suppress(OSError):
            return send("health")

    try:
        wait_until(is_up, server)
        yield lambda body: send("v1/chat/completions", body)
    finally:
        server.kill()
        server.wait()


def test_llama_cpp_answers_as_transformers_does(export, ask):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    [request] = requests_in(card(export))
    for text in ASKED:
        request["messages"][-1]["content"] = text
        prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
        length = prompt.input_ids.shape[1]
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=MOST_TOKENS)[0, length:]
        expected, reply = tokenizer.decode(tokens, skip_special_tokens=True), ask(request | {"max_tokens": MOST_TOKENS})
        print(f"{text!r} -> {expected!r}")
        assert text != ASKED[0] or expected.startswith("TICKET")  # which the base model never says
        assert reply["choices"][0]["message"]["content"] == expected
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (length, len(tokens))
