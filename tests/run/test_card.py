"""What an export says of itself, and how the scores of `tune eval` reach it."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from tests.run.harness import Job, transformers_loss
from tests.support.cards import PARSER, card, requests_in
from tests.support.scores import write_scores
from tests.support.tiny import CHATML
from tuner.cli.main import main
from tuner.core.atomic_files import write_files
from tuner.errors import Finished, UserError
from tuner.run.publish import markdown
from tuner.run.publish.eval_scores import record_scores

PROMPT = 'It\'s "$HOME" `id` $(id) \\n é\n```\nJSON\n\n## Scores\n\n<b>x</b> | \x1b[31m\u2028'


@pytest.fixture(scope="module")
def trained(tiny_model, chats, tmp_path_factory):
    """A finished LoRA run. Read-only."""
    folder = tmp_path_factory.mktemp("card")
    data = shutil.copy(chats, folder / "<i>a|b`.jsonl")
    job = Job(tiny_model, data, folder / "out").plus(
        f"dataset.system_prompt={json.dumps(PROMPT)}", "lora.rank=2", "dataset_val.fraction=0.2", "max_steps=2"
    )
    job.train()
    return job


@pytest.fixture
def copy(trained, tmp_path):
    return trained.at(shutil.copytree(trained.out, tmp_path / "out"))


def test_every_export_records_the_system_prompt_and_the_request(trained, tmp_path):
    assert main(["export", str(trained.checkpoint(2)), str(tmp_path / "again")]) == 0
    for export in (trained.out / "final", tmp_path / "again"):
        for folder in (export, export / "adapter"):
            assert (
                json.loads((folder / "tune.json").read_text()).items() >= {"format": 1, "system_prompt": PROMPT}.items()
            )
            [request] = requests_in(card(folder))
            assert request["messages"][0] == {"role": "system", "content": PROMPT}


def test_the_card_names_what_went_in_and_shows_users_text_as_text(trained):
    text = card(trained.out / "final")
    page = PARSER.render(ModelCard(text).text)
    assert "<code>&lt;i&gt;a|b`.jsonl</code>" in page and "<b>" not in page and "\x1b" not in text
    assert page.count("<h2>Scores</h2>") == 1 and str(trained.data.parent) not in text
    summary = trained.summary()
    assert summary["inputs"]["model"]["sha256"] in text and f"{summary['scores']['val_loss']:.4f}" in text
    assert "| `optimizer.lr` | `0.003` |" in text and "| `lora.rank` | `2` |" in text
    assert ModelCard(text).data.library_name == "transformers" and ModelCard(text).data.base_model is None
    assert ModelCard(card(trained.out / "final" / "adapter")).data.library_name == "peft"


@given(st.text(st.sampled_from("`|\\ <b>*_[]()&;\na\x7f"), min_size=1).filter(str.strip))
def test_any_text_stays_text(text):
    assert json.loads(markdown.as_json(text)) == text
    cells = [token for token in PARSER.parse(markdown.table(["a"], [[markdown.code(text)]])) if token.type == "inline"]
    assert [(span.type, span.content) for span in cells[1].children] == [("code_inline", markdown.one_line(text))]


def test_the_model_and_its_adapter_carry_every_tokenizer_file(tiny_model, chats, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    names = ["tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/b.jinja"]
    write_files(model, dict.fromkeys(names, CHATML.encode()) | {"generation_config.json": b'{"repetition_penalty": 2}'})
    Job(model, chats, tmp_path / "out").train("lora.rank=2", "max_steps=1", "save_at_end=false")
    for folder in ("final", "final/adapter"):
        assert {(tmp_path / "out" / folder / name).read_text() for name in names} == {CHATML}
        assert requests_in(card(tmp_path / "out" / folder))[0]["repetition_penalty"] == 1


@pytest.mark.parametrize("style", ["null", "alpaca"])
def test_the_request_renders_to_the_tokens_that_were_trained(tiny_model, tmp_path, capsys, style):
    from transformers import AutoTokenizer

    (tmp_path / "rows.csv").write_text("instruction,input,output\nYOUR PROMPT,YOUR INPUT,Yes\n")
    job = Job(tiny_model, tmp_path / "rows.csv", tmp_path / "out")
    job = job.plus(f"dataset.prompt_style={style}", "dataset.system_prompt=Be brief.", "save_at_end=false")
    job.train()
    [request] = requests_in(card(job.out / "final"))
    turns = [*request["messages"], {"role": "assistant", "content": "Yes"}]
    capsys.readouterr()
    assert main(["data", "--json", *job.overrides()]) == 0
    served = AutoTokenizer.from_pretrained(job.out / "final").apply_chat_template(turns, return_dict=False)
    assert json.loads(capsys.readouterr().out)["input_ids"] == served


def test_a_mix_of_system_prompts_records_none_and_shows_each(tiny_model, chats, tmp_path):
    (tmp_path / "notes.txt").write_text("Plain text has no say in the system prompt.")

    def train(name, *prompts):
        sections = [{"path": str(chats), "system_prompt": each} for each in prompts]
        job = Job(tiny_model, chats, tmp_path / name)
        log = job.train(f"dataset={json.dumps([*sections, {'path': str(tmp_path / 'notes.txt')}])}", "max_steps=1").log
        return json.loads((job.out / "final" / "tune.json").read_text()), card(job.out / "final"), log

    assert train("same", "A", "A")[0] == {"format": 1, "system_prompt": "A"}
    serving, text, log = train("mixed", "A", None)
    assert serving == {"format": 1, "system_prompt": None, "system_prompts": ["A", None]}
    assert [request["messages"][0]["content"] for request in requests_in(text)] == ["A", "YOUR PROMPT"]
    assert "differ in system_prompt" in log


def test_scores_reach_the_summary_and_the_cards_but_not_an_edited_one(copy):
    final = copy.out / "final"
    for value in (0.25, 0.75):
        write_scores(copy.out, base=0.0, final=value)
        record_scores(copy.out)
    assert copy.summary()["scores"]["eval_exact_match"] == 0.75
    assert [model["label"] for model in copy.summary()["evaluation"]["models"]] == ["base", "final"]
    for folder in (final, final / "adapter"):
        assert "| `exact_match` | 0.750 (" in card(folder) and "0.250 (" not in card(folder)
        assert requests_in(card(folder))[0]["messages"][0]["content"] == PROMPT

    (final / "README.md").write_text(edited := card(final).replace("finetuned", "mine", 1))
    write_scores(copy.out, final=0.5)
    record_scores(copy.out)
    assert card(final) == edited and "0.500 (" in card(final / "adapter")
    copy.attempt().ended(Finished)


@pytest.mark.parametrize("removed", [False, True])
def test_an_earlier_models_scores_never_pass_for_a_later_ones(copy, removed):
    write_scores(copy.out, base=0.0, final=0.75)
    record_scores(copy.out)
    copy.stop_after(3, "max_steps=4")
    record_scores(copy.out)  # final/ is still the model of step 2
    assert "evaluation" not in copy.summary() and "eval_exact_match" not in copy.summary()["scores"]
    if removed:
        shutil.rmtree(copy.out / "final")
    copy.train("max_steps=4")
    record_scores(copy.out)
    assert "evaluation" not in copy.summary() and "0.750" not in card(copy.out / "final")
    assert not (copy.out / "eval").exists() and len(list(copy.out.glob("superseded/eval*/scores.json"))) == 1


def test_scores_of_a_model_that_was_replaced_meanwhile_are_dropped(copy, monkeypatch, capsys):
    from tuner.evaluation import evaluator

    answer = evaluator._answers

    def slowly(*arguments):
        answers = answer(*arguments)
        copy.train("max_steps=3")
        return answers

    monkeypatch.setattr(evaluator, "_answers", slowly)
    assert main(["eval", *copy.overrides("max_new_tokens=2"), "--model", "final"]) == 1
    assert "while it was being scored" in capsys.readouterr().err and "evaluation" not in copy.summary()


def test_the_base_model_can_be_scored_before_the_run(tiny_model, chats, tmp_path):
    job = Job(tiny_model, chats, tmp_path / "out")
    write_scores(job.out, base=0.25)
    record_scores(job.out)
    job.train("max_steps=1", "dataset_test.fraction=0.2")
    assert (job.out / "eval" / "scores.json").exists()
    assert f"| test loss | {job.summary()['scores']['test_loss']:.4f} |" in card(job.out / "final")


def test_the_summary_counts_skipped_rows_once_and_names_what_went_in(tiny_model, chats, tmp_path):
    import torch

    (tmp_path / "rows.jsonl").write_text(chats.read_text() + '{"messages": 1}\n')
    job = Job(tiny_model, tmp_path / "rows.jsonl", tmp_path / "out")
    job.stop_after(1, "dataset.on_error=skip", "dataset_val.fraction=0.2")
    summary = job.summary()
    assert summary["rows_skipped"] == 1 and "SIGTERM" in summary["message"]
    assert sum(section["rows"] for split in summary["inputs"]["data"].values() for section in split) == 24
    assert torch.__version__.startswith(summary["inputs"]["versions"]["torch"])


def test_a_run_of_few_steps_names_overrides_that_do_what_it_says(tiny_model, chats, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise UserError("far enough")

    def warning(*overrides):
        log = Job(tiny_model, chats, tmp_path / "out", ("device=cpu",)).attempt(*overrides).ended(UserError, "far").log
        return log.partition("This run has only")[2]

    monkeypatch.setattr("tuner._public.build_meta_model", refuse)
    assert "1 step (24 rows" in warning() and "For 60 steps, add global_batch_size=4 epochs=10," in warning()
    assert "dataset.packed=false" in warning("dataset.packed=true")
    for asked in (["global_batch_size=4", "epochs=10"], ["max_steps=3"], ["max_steps_per_epoch=1"]):
        assert not warning(*asked)


def test_each_epoch_is_exported_once_and_survives_a_resume(tiny_model, chats, tmp_path):
    job = Job(tiny_model, chats, tmp_path / "out").plus("global_batch_size=24", "epochs=3", "export_every_epoch=true")
    job.stop_after(1, "keep_last_n_checkpoints=null")
    job.train("keep_last_n_checkpoints=null")
    assert sorted(path.name for path in job.out.glob("*epoch*")) == ["epoch_0", "epoch_1", "epoch_2"]
    for epoch in (0, 1):  # each step trains every row, so the next one's loss is that of the export
        assert transformers_loss(job.out / f"epoch_{epoch}", chats) == pytest.approx(
            job.column("loss")[epoch + 1], 1e-5
        )

    job.train("optimizer.lr=1e-3", "max_steps=2", f"resume_from_checkpoint={job.checkpoint(1)}")
    assert sorted(path.name for path in job.out.glob("epoch_*")) == ["epoch_0", "epoch_1"]
    assert sorted(path.name for path in job.out.glob("superseded/epoch_*")) == ["epoch_1_step_2", "epoch_2_step_3"]


def test_with_lora_an_epochs_folder_is_the_adapter_which_transformers_applies_once(tiny_model, chats, tmp_path):
    job = Job(tiny_model, chats, tmp_path / "out").plus("global_batch_size=24", "epochs=2", "export_every_epoch=true")
    job.train("lora.rank=2", "optimizer.lr=3e-2", "lr_scheduler.name=constant", ranks=2)
    export, (before, after) = job.out / "epoch_0", job.column("loss")
    assert (export / "adapter_config.json").exists() and (export / "adapter_model.safetensors").exists()
    assert abs(before - after) > 1e-3
    for folder in (export, export / "merged"):
        assert transformers_loss(folder, chats) == pytest.approx(after, rel=1e-5)
