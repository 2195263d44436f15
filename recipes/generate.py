"""Answer a prompt or a file of prompts, or chat in the terminal.

    tune run generate model.path=runs/first/final prompt="Where is order 4411?"
    tune run generate model.path=runs/first/final prompt.path=questions.csv > answers.jsonl
    tune run generate model.path=runs/first/final temperature=0.7

The model is a folder, a hub id or a PEFT adapter. It gets the system prompt that it was trained with.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Under the config of a finished run, this is the run's export and not the model that it started from.
    source = tuner.find_generator(cfg)
    prompts = tuner.read_prompts(cfg, source)  # refuses a bad one before a weight is read

    with tuner.open_generator(source) as generator:
        if cfg.prompt and cfg.prompt.path:
            tuner.print_answers(prompts, generator.answer(prompts))
        elif prompts:
            tuner.stream_answer(generator, prompts[0])
        else:
            tuner.chat(generator, cfg)
