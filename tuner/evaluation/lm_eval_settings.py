"""The `generation_kwargs` of an lm-eval task. Each of them is honoured or refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tuner.config.schema import Config
from tuner.errors import UserError
from tuner.generation.sampling import Sampling

_NEW_TOKENS = 256  # lm-eval's default
# Settings of other backends, with the value at which they change nothing.
_NEUTRAL = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "n": 1,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "min_tokens": 0,
    "min_new_tokens": 0,
    "use_cache": True,
}


class TaskSettings(NamedTuple):
    sampling: Sampling
    max_new_tokens: int
    stops: list[str]
    skip_special_tokens: bool


def task_settings(options: Mapping[str, Any], cfg: Config, task: str) -> TaskSettings:
    """The task's settings, except those that the config sets."""
    from lm_eval.models.utils import normalize_gen_kwargs

    given = {key: value for key, value in options.items() if value is not None}
    if given.get("do_sample"):
        given.setdefault("temperature", 1.0)
    left: dict[str, Any] = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
    del left["do_sample"]  # where it is false, the temperature is now 0
    temperature, top_k, top_p = left.pop("temperature", 0.0), left.pop("top_k", 0), left.pop("top_p", None)
    more_stops, max_new_tokens = left.pop("stop", []), left.pop("max_gen_toks")
    stops = [*left.pop("until"), *([more_stops] if isinstance(more_stops, str) else more_stops)]
    sampling = Sampling(
        temperature=cfg.temperature if "temperature" in cfg.origins else float(temperature),
        top_k=cfg.top_k or (top_k if top_k > 0 else None),
        top_p=cfg.top_p or top_p,
        seed=cfg.seed,
    )
    skip_special_tokens = bool(left.pop("skip_special_tokens", True))
    for key, value in left.items():
        if _NEUTRAL.get(key) != value:
            raise UserError(
                f"The task {task} sets generation_kwargs.{key} to {value!r}, which tune cannot generate with.\n"
                "Remove it from a copy of the task's file, and name that copy in tasks."
            )
    return TaskSettings(sampling, cfg.max_new_tokens or max_new_tokens, list(filter(None, stops)), skip_special_tokens)
