"""Score a model on the tasks of EleutherAI's lm-eval, which is the extra `lm-eval`.

    tune run eleuther_eval model.path=runs/first/final tasks=[hellaswag,gsm8k] limit=200
    tune run --nproc_per_node 8 eleuther_eval --config runs/llama70b_tp2/config.yaml tasks=my_task.yaml

To score a model on your own held-out rows, use `tune eval`.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Under the config of a finished run, this is the run's export and not the model that it started from.
    source = tuner.find_generator(cfg)
    tasks = tuner.load_tasks(cfg, source)  # refuses an unknown one before a weight is read

    with tuner.open_generator(source) as generator:
        tuner.score_tasks(generator, tasks, cfg)
