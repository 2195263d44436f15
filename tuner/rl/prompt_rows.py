"""A run's prompts: reading them, and looking one up."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from tuner.config.grpo_checks import check_grpo_training, require_grpo, with_prompts
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.model_source import ModelSource
from tuner.data import Data
from tuner.data.images.shown import logged_messages, logged_text
from tuner.data.notes import counted
from tuner.data.preparation import ROW_READER
from tuner.data.splits import Split
from tuner.data.tokenizer import Tokenizer
from tuner.generation.prompt import PromptEncoder
from tuner.rl.rewards import Rewards
from tuner.rl.rollout import PromptRow
from tuner.rl.tools import Tools

log = logging.getLogger("tuner")


def prepare_prompts(cfg: Config, source: ModelSource) -> Data:
    """Like `prepare_data`, for reinforcement learning. A row is a prompt, and its other columns go to the rewards.

    A supervised row's last answer is left out of the prompt, and becomes its column `answer`.

    Raises:
        UserError: A file or a row can't be used, or the config has no `grpo` section.
    """
    grpo = require_grpo(cfg)
    check_grpo_training(cfg)
    if grpo.tools and not source.config_only:
        ranks.on_rank_zero(lambda: _check_tool_format(cfg, source))
    data = ROW_READER.current(with_prompts(cfg), source, "prompt")
    if data.corpora:  # a plan has no rows
        _warn_of_little_room(cfg, data)
    # A guess, which only balances a pipeline: a completion takes half of its limit, and its group shares the prompt.
    completions = grpo.group_size * grpo.max_new_tokens / 2
    return replace(data, trained_share=completions / (completions + data.splits["train"].length(0)))


def load_rewards(cfg: Config, data: Data) -> Rewards:
    """Import `grpo.rewards`, and check them against the rows' columns. Call it on every rank.

    Args:
        cfg: The config.
        data: From `prepare_prompts`.

    Returns:
        The rewards, for `Rollouts`. There may be none, if the run has a teacher.

    Raises:
        UserError: A reward can't be found, or asks for a column that the rows lack.
    """
    require_grpo(cfg)
    rewards = Rewards(cfg)
    if data.corpora:  # a plan has no rows
        ranks.on_rank_zero(lambda: rewards.check(_all_prompts(data)))
    return rewards


def prompt_row(split: Split, row: int) -> PromptRow:
    (sequence,) = split.row(row).sequences
    record = split.prompt(row)
    if sequence.images:
        prompt = record["prompt"]
        record["prompt"] = logged_text(prompt) if isinstance(prompt, str) else logged_messages(prompt)
        record["messages"] = logged_messages(record["messages"])
    tokens = sequence.tokens.tolist()
    return PromptRow(row=row, where=split.describe([row]), token_ids=tokens, images=sequence.images, **record)


def _all_prompts(data: Data) -> Iterator[PromptRow]:
    """Of every split, read as they are asked for."""
    for split in data.splits.values():
        for row in range(len(split)):
            yield prompt_row(split, row)


def _warn_of_little_room(cfg: Config, data: Data) -> None:
    room = data.max_length - max(int(corpus.sequences["length"].max()) for corpus in data.corpora)
    if room < require_grpo(cfg).max_new_tokens:
        limit = f"the model takes {data.max_length:,} tokens"
        if data.max_length < data.architecture.max_positions:
            limit = cfg.describe("tokenizer.max_seq_len")
        log.warning(
            f"{cfg.describe('grpo.max_new_tokens')}, but {limit}, the prompt included. "
            f"So the longest prompt's completions are cut off at {counted(room, 'token')}."
        )


def _check_tool_format(cfg: Config, source: ModelSource) -> None:
    Tools(cfg).format_for(PromptEncoder(Tokenizer(cfg.tokenizer, source), []))
