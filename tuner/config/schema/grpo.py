"""Keys of reinforcement learning."""

from typing import Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, found_at, section


@section
class GRPOConfig(Settings):
    config_key: str = found_at("grpo")
    rewards: list[str] = setting(
        factory=list,
        doc="Dotted names of reward functions, which are called as TRL calls them, or names of `tune eval`'s scores, "
        "such as `final_number`.",
    )
    reward_weights: list[float] | None = setting(None, doc="A weight for each of `grpo.rewards`. Unset: 1 each.")
    group_size: int = setting(8, doc="Completions of each prompt.", minimum=1)
    max_new_tokens: int = setting(512, doc="Most tokens in a completion, over all its turns.", minimum=1)
    temperature: float = setting(1.0, doc="The temperature at which completions are sampled and trained.", above=0)
    top_k: int | None = setting(None, doc="Sample from this many of the likeliest tokens.", minimum=2)
    top_p: float | None = setting(
        None, doc="Sample from the likeliest tokens whose probabilities add up to this.", above=0, maximum=1
    )
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = setting(
        "dapo", doc="How the tokens' losses are clipped and averaged. `dapo` weighs all of a step's tokens alike."
    )
    scale_rewards: bool | Literal["group", "batch", "none"] = setting(
        "group",
        doc="Divide advantages by the standard deviation of the rewards in the `group` (or true), or in the whole "
        "`batch`, plus 1e-4; or by nothing (`none` or false).",
    )
    beta: float = setting(0.0, doc="Weight of the KL divergence from the model that the run started with.", minimum=0)
    clip: float = setting(
        0.2, doc="How far a token's probability ratio may move from 1 before its gradient stops.", above=0
    )
    clip_high: float | None = setting(
        None,
        doc="The same upwards, as TRL's `epsilon_high`. Unset: `grpo.clip`. For `cispo` it is the highest ratio, and "
        "unset is 5.",
        above=0,
    )
    iterations: int = setting(1, doc="Optimizer steps on each batch of completions.", minimum=1)
    tools: list[str] = setting(
        factory=list, doc="Dotted names of Python functions that the model may call. Their results are not trained."
    )
    max_turns: int | None = setting(
        None, doc="Most turns that the model takes in an episode with tools. Unset: as many as fit.", minimum=1
    )
    timeout: float | str | None = setting(
        "5m",
        doc="Stop the run when a reward function takes this long to score a step's completions. Written like "
        "`max_time`; null waits for ever.",
        trains=False,
    )
    tool_timeout: float | str | None = setting(
        "30s", doc="Give the model an error when one call of a tool takes this long. Written likewise.", trains=False
    )
    log_rollouts: int | Literal["all"] = setting(
        8, doc="How many of a step's completions go to logs/rollouts.jsonl.", minimum=0, trains=False
    )


@section
class GRPOKeys:
    grpo: GRPOConfig | None = setting(None, doc="Train on rewards. Any of its keys implies the recipe `grpo`.")
