"""How the model of a training in progress is asked."""

from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.model_source import ModelSource
from tuner.data import Data
from tuner.data.tokenizer import Tokenizer
from tuner.generation.generator import PromptedModel, configured_system_prompt, eos_token_ids_in
from tuner.generation.prompt import PromptEncoder


def describe_live_model(cfg: Config, source: ModelSource, data: Data) -> PromptedModel:
    """With the tokenizer, template, system prompt and end tokens that it is trained with. Call it on all ranks."""
    ends = [*data.tokenizer_files.end_token_ids, *eos_token_ids_in(source.generation_config, source.config)]
    configured = configured_system_prompt(cfg)
    return PromptedModel(
        name=source.name,
        cfg=cfg,
        source=source,
        encoder=ranks.on_rank_zero(lambda: PromptEncoder(Tokenizer(cfg.tokenizer, source, vision=cfg.vision), ends)),
        system_prompt=data.inherited_system_prompt if configured is None else configured,
    )
