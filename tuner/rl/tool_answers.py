"""`tune eval` of a run with `grpo.tools`: the model may call them, as it could in training."""

from collections.abc import Sequence
from contextlib import closing
from itertools import takewhile

from tuner.config.schema import Config
from tuner.generation.answer import Answer
from tuner.generation.generator import Generator
from tuner.generation.prompt import Prompt
from tuner.rl.episodes import sample_episodes
from tuner.rl.rollout import Episode, PromptRow
from tuner.rl.tools import Tools


def answer_with_tools(cfg: Config, generator: Generator, prompts: Sequence[Prompt], limit: int) -> list[Answer]:
    """The last turn of an episode for each prompt. `limit` counts all its turns and results. Call it on every rank."""
    rows = [
        PromptRow(
            row=request.row,
            where=each.row,
            prompt=each.messages,
            messages=each.messages,
            token_ids=request.prompt,
            images=request.images,
        )
        for each, request in zip(prompts, map(generator._request, prompts), strict=True)
    ]
    with closing(Tools(cfg)) as tools:
        episodes = sample_episodes(
            generator._stages,
            rows,
            generator._sampling,
            encoder=generator._encoder,
            group_size=1,
            max_new_tokens=limit,
            max_batch_tokens=generator._tokens_a_pass,
            tools=tools,
        )
    turns = [(_last_turn(episode), episode.truncated) for episode in episodes]
    return [Answer(generator._encoder.decode(tokens), tokens, cut_off) for tokens, cut_off in turns]


def _last_turn(episode: Episode) -> list[int]:
    """Without its end token."""
    start = len(episode.drawn) - len(list(takewhile(bool, reversed(episode.drawn))))
    return episode.token_ids[start : None if episode.truncated else -1]
