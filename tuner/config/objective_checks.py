"""Which method a config asks for, and the keys that do not go with it."""

from tuner.config.batches import rows_per_step
from tuner.config.changes import replaced
from tuner.config.data_checks import sections
from tuner.config.grpo_checks import refuse_grpo, with_prompts
from tuner.config.keys import keys_of
from tuner.config.schema import Config
from tuner.config.schema.data import LABEL, SIDES, RowKind
from tuner.config.schema.objectives import DEFAULT_KD_RATIO, DPOConfig, TeacherConfig
from tuner.config.schema.training import OptimizerConfig
from tuner.config.transform_checks import LORA_LR
from tuner.errors import UserError

_DPO_LR, _DPO_LORA_LR = 5e-7, 5e-6
_NOT_WITH_PAIRS = {
    "packed": "a pair is always a row of its own; pairs are never padded, so packing would save nothing",
    "train_on_input": "DPO compares the two answers, and the prompt is the same in both",
}
_NOT_WITH_LABELS = {
    "packed": "KTO scores each answer as a row of its own; rows are never padded, so packing would save nothing",
    "train_on_input": "KTO's label judges the answer, and not the prompt",
}
_LOSSES_THAT_READ = {
    "label_smoothing": ("sigmoid", "simpo"),
    "simpo_gamma": ("simpo",),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
}


class PairsWanted(UserError):
    """The recipe trains on pairs, and the config says that its rows have another format."""


def settle_objective(cfg: Config) -> Config:
    """Fill in the defaults of the method that is asked for, so that the saved config implies its recipe."""
    for key, section in sections(cfg):
        if LABEL in section.column_map and implied_row_kind(cfg) != "labelled":
            raise UserError(
                f"{cfg.describe(f'{key}.column_map')}, but only KTO reads a label. Set dpo.loss=kto.\n"
                "To learn to give that label as the answer, map it as the completion."
            )
    if cfg.grpo:
        cfg = with_prompts(cfg)
    elif cfg.dpo or _key_of_pairs(cfg):
        cfg = with_pairs(cfg)
    if cfg.kd_ratio is not None and cfg.teacher is None:
        raise UserError(f"{cfg.describe('kd_ratio')}, but there is no teacher.\nSet teacher.path, or kd_ratio=null.")
    if cfg.teacher and cfg.kd_ratio is None:
        cfg = replaced(cfg, {"kd_ratio": DEFAULT_KD_RATIO})
    return cfg


def implied_row_kind(cfg: Config) -> RowKind:
    """For a command that reads the rows without a recipe, such as `tune eval`."""
    if cfg.grpo:
        return "prompt"
    if cfg.dpo:
        return "labelled" if cfg.dpo.loss == "kto" else "pair"
    return "single"


def with_pairs(cfg: Config) -> Config:
    """The config of a training on preferences: with that method's defaults, and no key that it would ignore."""
    refuse_grpo(cfg)
    if cfg.dpo is None:
        cfg = replaced(cfg, {"dpo": DPOConfig()})
    supervised_rate, own_rate = (LORA_LR, _DPO_LORA_LR) if cfg.lora else (OptimizerConfig.lr, _DPO_LR)
    if "optimizer.lr" not in cfg.origins and cfg.optimizer.lr == supervised_rate:  # a recipe may have set another
        cfg = replaced(cfg, {"optimizer.lr": own_rate})
    if cfg.teacher:
        raise UserError(
            f"{cfg.describe('teacher.path')}, but this run is DPO, whose reference is the model that it starts from.\n"
            "Set teacher=null. To distil instead, set dpo=null and run the recipe distill."
        )
    _check_loss_settings(cfg)
    is_kto = implied_row_kind(cfg) == "labelled"
    for key, section in sections(cfg):
        for name, reason in (_NOT_WITH_LABELS if is_kto else _NOT_WITH_PAIRS).items():
            if getattr(section, name, False):
                raise UserError(f"{cfg.describe(f'{key}.{name}')}, but {reason}.\nSet it to false.")
        if is_kto and section.format in ("text", "tokenized"):
            raise UserError(f"{cfg.describe(f'{key}.format')}, but KTO needs a prompt and its answer.\nRemove it.")
        if not is_kto and section.format not in (None, "preference"):
            raise PairsWanted(
                f"{cfg.describe(f'{key}.format')}, but DPO trains on pairs.\nRemove it, or set it to preference."
            )
    return cfg


def _check_loss_settings(cfg: Config) -> None:
    assert cfg.dpo is not None
    for name, losses in _LOSSES_THAT_READ.items():
        if cfg.dpo.loss not in losses and getattr(cfg.dpo, name) != getattr(DPOConfig, name):
            raise UserError(
                f"{cfg.describe(f'dpo.{name}')}, but {cfg.describe('dpo.loss')}, which does not use it.\n"
                f"Remove it, or set dpo.loss to {' or '.join(losses)}."
            )
    if not (cfg.dpo.desirable_weight or cfg.dpo.undesirable_weight):
        weights = " and ".join(map(cfg.describe, ("dpo.desirable_weight", "dpo.undesirable_weight")))
        raise UserError(f"{weights}, so nothing would train. Raise one of them.")


def check_kto_step(cfg: Config, dp_size: int | None) -> None:
    """`dp_size` is None where the job's size is not known yet."""
    if implied_row_kind(cfg) == "labelled" and rows_per_step(cfg, dp_size or 2) == 1:
        raise UserError(
            f"{cfg.describe('dpo.loss')}, whose baseline gives each prompt the answer of another row of its step, but "
            "a step has one row.\nSet global_batch_size to 16 or more; batch_size=1 still keeps the memory low."
        )


def refuse_pairs(cfg: Config) -> None:
    """For a recipe that reads single rows."""
    if cfg.dpo:
        changed = [name for name in keys_of(DPOConfig) if getattr(cfg.dpo, name) != getattr(DPOConfig, name)]
        key = _key_of_pairs(cfg) or f"dpo.{(changed or ['beta'])[0]}"
        raise UserError(
            f"{cfg.describe(key)}, but {_recipe(cfg)} does not train on preference pairs.\n"
            f"Run the recipe dpo, or {'set dpo=null' if key.startswith('dpo') else 'remove that key'}."
        )


def refuse_teacher(cfg: Config) -> None:
    """For a recipe that loads none."""
    if cfg.teacher:
        raise UserError(
            f"{cfg.describe('teacher.path')}, but {_recipe(cfg)} uses no teacher.\n"
            "Run the recipe distill, or set teacher=null."
        )


def require_teacher(cfg: Config) -> TeacherConfig:
    if not cfg.teacher:
        raise UserError(
            f"teacher.path is not set, and {_recipe(cfg)} needs a model to learn from.\n"
            "Add it to the config, or add teacher.path=... to the command."
        )
    return cfg.teacher


def _key_of_pairs(cfg: Config) -> str | None:
    for key, section in sections(cfg):
        if section.format == "preference":
            return f"{key}.format"
        if section.column_map.keys() & SIDES:
            return f"{key}.column_map"
    return None


def _recipe(cfg: Config) -> str:
    return f"the recipe {cfg.recipe.name}" if cfg.recipe else "the recipe"
