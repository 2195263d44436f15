"""The defaults of reinforcement learning, and the keys that do not go with it."""

import logging

from tuner.config.changes import replaced
from tuner.config.data_checks import sections
from tuner.config.keys import keys_of
from tuner.config.run_checks import seconds
from tuner.config.schema import Config
from tuner.config.schema.grpo import GRPOConfig
from tuner.config.schema.training import OptimizerConfig
from tuner.config.transform_checks import LORA_LR
from tuner.errors import UserError

log = logging.getLogger("tuner")

_LR, _LORA_LR = 1e-6, 1e-5
_NOT_WITH_PROMPTS = {
    "packed": "completions are never padded, so packing would save nothing",
    "train_on_input": "only the tokens that the model draws have a reward",
    "drop_reasoning": "the rows' own answers are not trained",
}
_ONLY_WITH_TOOLS = {"max_turns": "the model has one turn", "tool_timeout": "the model makes no calls"}


def with_prompts(cfg: Config) -> Config:
    """The config of a training on rewards: with that method's defaults, and no key that it would ignore."""
    if cfg.grpo is None:
        cfg = replaced(cfg, {"grpo": GRPOConfig()})
    assert cfg.grpo is not None
    supervised_rate, own_rate = (LORA_LR, _LORA_LR) if cfg.lora else (OptimizerConfig.lr, _LR)
    if "optimizer.lr" not in cfg.origins and cfg.optimizer.lr == supervised_rate:
        cfg = replaced(cfg, {"optimizer.lr": own_rate})
    if cfg.teacher and not cfg.grpo.rewards and "kd_ratio" not in cfg.origins:  # type: ignore[union-attr]
        cfg = replaced(cfg, {"kd_ratio": 1.0})
    _check_other_sections(cfg)
    return cfg


def check_grpo_training(cfg: Config) -> None:
    """Refuse a run that could learn nothing, or that would ignore a key. `tune data` and `tune eval` need no reward."""
    grpo = cfg.grpo
    if grpo is None:
        return
    for key in ("timeout", "tool_timeout"):
        seconds(grpo, key)
    if not grpo.rewards:
        _check_without_rewards(cfg, grpo)
    elif grpo.group_size == 1 and teacher_share(cfg) < 1:
        raise UserError(
            f"{grpo.describe('group_size')}, but rewards teach by comparing the completions of one prompt.\n"
            f"Set it to 2 or more{', or set kd_ratio=1 to only watch the rewards' if cfg.teacher else ''}."
        )
    if grpo.reward_weights is not None and len(grpo.reward_weights) != len(grpo.rewards):
        raise UserError(
            f"{grpo.describe('reward_weights')}, but {grpo.describe('rewards')}.\nGive one weight for each."
        )
    if grpo.reward_weights and not any(grpo.reward_weights):
        raise UserError(f"{grpo.describe('reward_weights')}, so every reward would be 0.\nRaise one of them.")
    for name, reason in _ONLY_WITH_TOOLS.items():
        if _is_changed(grpo, name) and not grpo.tools:
            raise UserError(f"{grpo.describe(name)}, but without tools {reason}.\nSet grpo.tools, or remove it.")
    if grpo.loss == "cispo" and _is_changed(grpo, "clip"):
        raise UserError(
            f"{grpo.describe('clip')}, but cispo only limits how high a ratio may be.\nSet grpo.clip_high instead."
        )
    if grpo.loss == "cispo" and (grpo.clip_high or 1) < 1:
        raise UserError(
            f"{grpo.describe('clip_high')}, but for cispo that is the highest ratio, and every ratio starts at 1.\n"
            "Raise it above 1, or remove it."
        )


def warn_of_idle_clipping(cfg: Config) -> None:
    grpo = cfg.grpo
    for name in ("clip", "clip_high"):
        if grpo and grpo.iterations == 1 and _is_changed(grpo, name):
            log.warning(f"{grpo.describe(name)}, which has no effect while {grpo.describe('iterations')}.")


def teacher_share(cfg: Config) -> float:
    """Of the loss. The rewards have the rest."""
    return (cfg.kd_ratio or 0.0) if cfg.teacher else 0.0


def require_grpo(cfg: Config) -> GRPOConfig:
    if cfg.grpo is None:
        raise UserError(
            "The recipe trains on sampled completions, but the config has no grpo section.\n"
            "Set grpo.rewards; or to learn from a teacher alone, any other of its keys, such as grpo.group_size=1."
        )
    return cfg.grpo


def refuse_grpo(cfg: Config) -> None:
    """For a recipe that trains on the rows' own answers."""
    if cfg.grpo:
        key = next((name for name in keys_of(GRPOConfig) if _is_changed(cfg.grpo, name)), "group_size")
        recipe = f"the recipe {cfg.recipe.name}" if cfg.recipe else "the recipe"
        raise UserError(
            f"{cfg.grpo.describe(key)}, but {recipe} samples no completions.\nRun the recipe grpo, or set grpo=null."
        )


def _check_without_rewards(cfg: Config, grpo: GRPOConfig) -> None:
    if not cfg.teacher:
        raise UserError(
            "grpo.rewards is not set, so there is nothing to learn from.\nName a function of your own, as in "
            "grpo.rewards=[my_code.reward], or a score, such as final_number. Or set teacher.path to distil."
        )
    if cfg.kd_ratio != 1:
        raise UserError(
            f"{cfg.describe('kd_ratio')}, but without grpo.rewards the teacher has the whole loss.\n"
            "Set grpo.rewards, or kd_ratio=1."
        )
    unread = [name for name in ("scale_rewards", "clip", "clip_high", "timeout") if _is_changed(grpo, name)]
    if unread or grpo.loss in ("gspo", "cispo"):
        raise UserError(f"{grpo.describe([*unread, 'loss'][0])}, which only applies to grpo.rewards.\nRemove it.")


def _check_other_sections(cfg: Config) -> None:
    if cfg.dpo:
        raise UserError("The config has both a dpo and a grpo section, but a run has one loss.\nSet one to null.")
    if cfg.tokenizer.format:
        raise UserError(
            f"{cfg.describe('tokenizer.format')}, but a model is asked through its chat template.\n"
            "Set tokenizer.format=null, and tokenizer.chat_template if the model has none."
        )
    if cfg.lora and cfg.lora.dropout and not cfg.lora.adapter:  # a saved adapter brings its own
        raise UserError(
            f"{cfg.describe('lora.dropout')}, but the model is trained as it samples, without dropout.\nSet it to 0."
        )
    for key, section in sections(cfg):
        for name, reason in _NOT_WITH_PROMPTS.items():
            if getattr(section, name, False):
                raise UserError(f"{cfg.describe(f'{key}.{name}')}, but {reason}.\nSet it to false.")
        if section.format in ("preference", "tokenized"):
            raise UserError(f"{cfg.describe(f'{key}.format')}, but GRPO reads prompts.\nRemove it.")


def _is_changed(grpo: GRPOConfig, name: str) -> bool:
    return bool(getattr(grpo, name) != getattr(GRPOConfig(), name))
