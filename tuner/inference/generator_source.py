"""Finding a model to generate with: a whole one or an adapter, with its tokenizer. No weight is read."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tuner import hub_client
from tuner.assembly.build import tp_plan_of
from tuner.checkpoint.adapters import ADAPTER
from tuner.checkpoint.checkpoint_format import MANIFEST
from tuner.config.generation_keys import for_generating
from tuner.config.layout import Layout, check_layout
from tuner.config.saved_adapter import SETTINGS_FILE, adapter_folder, with_adapter_settings
from tuner.config.schema import Config
from tuner.config.schema.data import TokenizerConfig
from tuner.config.schema.settings import section
from tuner.config.schema.training import ModelConfig
from tuner.config.schema.transforms import LoraConfig
from tuner.config.tree import OVERRIDES
from tuner.core import atomic_files, ranks
from tuner.core.devices import resolve_dtype
from tuner.core.model_source import ModelSource
from tuner.data.images.processor import PROCESSOR_FILES
from tuner.data.system_prompt import SERVING
from tuner.data.tokenizer import Tokenizer
from tuner.data.vocabulary import needed_vocab_size
from tuner.errors import UserError
from tuner.generation.generator import PromptedModel, eos_token_ids_in
from tuner.generation.prompt import PromptEncoder
from tuner.models import model_folder
from tuner.models.hub import find_model, weights_digest
from tuner.run.output.latest_model import latest_model, run_config
from tuner.run.output.run_folder import RECORD_KEY, STAMP, RunFolder

log = logging.getLogger("tuner")


@dataclass(frozen=True, kw_only=True)
class GeneratorSource(PromptedModel):
    """A model that suits the layout. Its `cfg` says how to generate, and may name another model."""

    lora: LoraConfig | None  # of the adapter that goes on top of `source`
    layout: Layout
    tp_plan: Mapping[str, str]
    of_this_run: bool  # it is the config's model, or lies in its output_dir


@section
class _OtherModel(ModelConfig):
    """A model that a flag or another key names. Its `config_key` is that whole name."""

    def name_of(self, key: str) -> str:
        return self.config_key


class _TrainedOn(NamedTuple):
    """What tune knows of an adapter's base model, and peft's files do not say."""

    weights: str | None = None  # their digest
    quantized: bool = False


def find_generator(cfg: Config) -> GeneratorSource:
    """Find the model to generate with, as `latest_model` chooses it, without loading weights. Call it on every rank.

    Returns:
        The model, its tokenizer and its layout, for `read_prompts`, `load_tasks` and `open_generator`.

    Raises:
        UserError: The model can't be found, or can't use the layout.
    """
    return find_named(cfg, latest_model(cfg).path, "model.path")


def find_named(cfg: Config, name: str, named_by: str, *, fair: bool = False) -> GeneratorSource:
    """With `fair`, a model keeps its own chat template where the config's has tokens that it has never seen."""
    cfg = for_generating(cfg, ranks.world_size())
    trained = check_layout(cfg, ranks.world_size())
    replicas = trained.world_size // (trained.ep_across_tokens * trained.tp)
    layout = Layout(dp_replicate=replicas, dp_shard=trained.ep_across_tokens, tp=trained.tp, ep=trained.ep)
    model, lora, folder = ranks.on_rank_zero(lambda: _model_and_adapter(cfg, name, named_by))
    source = find_model(model)
    if layout.ep > 1 and not source.architecture.routings:
        log.warning(f"{cfg.describe('expert_parallel_dim')}, which has no effect on {name}: it has no routed experts.")
    if folder and not (name == cfg.model.path and cfg.lora and cfg.lora.adapter):  # unless the user paired them
        ranks.on_rank_zero(lambda: _check_adapter_base(folder, source))
    encoder, system_prompt = ranks.on_rank_zero(lambda: _read_wording(cfg, lora, source, name, folder, fair))
    return GeneratorSource(
        name=name,
        cfg=replace(cfg, dtype="fp32" if resolve_dtype(cfg) == "fp32" else "bf16"),  # nothing needs master weights
        lora=lora,
        source=source,
        layout=layout,
        tp_plan=tp_plan_of(source.name, source.architecture, cfg, layout),
        encoder=encoder,
        system_prompt=system_prompt,
        of_this_run=ranks.on_rank_zero(lambda: name == cfg.model.path or _is_in_run(cfg, name)),
    )


def check_base(base: GeneratorSource, folder: RunFolder) -> None:
    """Refuse to score as a run's base a model that the run did not start from. Rank 0 only."""
    started_from = folder.read_record().get("identity", {}).get("weights")
    if started_from not in (None, weights_digest(base.source)):
        start = run_config(folder).get("model", {}).get("path")
        raise UserError(
            f"{base.name} does not have the weights that the run in {folder.root} started from ({start}), so it is "
            "not that run's base.\nRestore that model and name it in model.path, or leave it out with --model final."
        )


def overrides_processor(cfg: Config) -> bool:
    """Whether the command, and not a file, sets `vision.processor`."""
    return any(key.startswith("vision.processor") and origin in OVERRIDES for key, origin in cfg.origins.items())


def _check_adapter_base(adapter: Path, source: ModelSource) -> None:
    trained_on = _trained_on(adapter).weights
    if trained_on is not None and trained_on != weights_digest(source):
        raise UserError(
            f"The adapter {adapter} was trained on other weights than {source.name} has now.\n"
            f"Restore that model. If it has moved, set model.path to it, and {shlex.quote(f'lora.adapter={adapter}')}."
        )


def _trained_on(adapter: Path) -> _TrainedOn:
    """As the export records it, or else the run in whose folder it lies."""
    if base := atomic_files.read_json(adapter / SERVING).get("base"):
        return _TrainedOn(base.get("weights"), bool(base.get("quantized")))
    adapter = adapter.resolve()
    for export in (adapter, adapter.parent):
        record = RunFolder(export.parent).read_record()
        if record and atomic_files.read_json(export / STAMP).get("run") == record[RECORD_KEY]:
            identity = record["identity"]
            return _TrainedOn(identity["weights"], bool(identity["settings"].get("lora.quantize_base")))
    return _TrainedOn()


def _is_in_run(cfg: Config, name: str) -> bool:
    return cfg.output_dir is not None and Path(name).expanduser().resolve().is_relative_to(cfg.output_path.resolve())


def _model_and_adapter(cfg: Config, name: str, named_by: str) -> tuple[ModelConfig, LoraConfig | None, Path | None]:
    """The whole model to load. If an adapter goes on top of it, also that adapter's settings and folder."""
    if (Path(name).expanduser() / MANIFEST).is_file():
        raise UserError(f"{name} is a checkpoint. Make a model of it first: tune export {shlex.quote(name)} DEST")
    is_base = name == cfg.model.path
    if (adapter := _adapter_in(Path(name).expanduser())) is not None:
        model = cfg.model if _is_in_run(cfg, name) and not is_base else _base_of(adapter, cfg, is_base)
    elif is_base and cfg.lora and cfg.lora.adapter:  # the run starts from there
        model, adapter = cfg.model, adapter_folder(cfg.lora.adapter)
    elif is_base:
        return cfg.model, None, None
    else:
        return _OtherModel(path=name, config_key=named_by, origins={"path": "the model to answer with"}), None, None
    configured = bool(cfg.lora and cfg.lora.quantize_base and (is_base or _is_in_run(cfg, name)))
    rounded = configured or _trained_on(adapter).quantized
    lora = LoraConfig(adapter=str(adapter), quantize_base=rounded, tokens=[], origins={"adapter": f"from {named_by}"})
    return model, with_adapter_settings(lora), adapter


def _adapter_in(folder: Path) -> Path | None:
    if not folder.is_dir() or (folder / model_folder.weights_entry([file.name for file in folder.iterdir()])).exists():
        return None
    return next((place for place in (folder, folder / ADAPTER) if (place / SETTINGS_FILE).exists()), None)


def _base_of(adapter: Path, cfg: Config, is_base: bool) -> ModelConfig:
    settings = model_folder.read_json(adapter / SETTINGS_FILE)
    named = str(settings.get("base_model_name_or_path") or "")
    if named and Path(named).is_dir():
        return ModelConfig(path=named)
    if named and hub_client.is_hub_id(named):
        return ModelConfig(path=named, revision=settings.get("revision"))
    problem = f"{adapter} is an adapter of {named or 'a model that it does not name'}, which is not here"
    if is_base or _trained_on(adapter).weights is None:
        raise UserError(f"{problem}.\nSet model.path to that model, and {shlex.quote(f'lora.adapter={adapter}')}.")
    log.info(f"{problem}, so {cfg.model.path} is checked against the weights that it was trained on.")
    return cfg.model


def _read_wording(
    cfg: Config, lora: LoraConfig | None, source: ModelSource, name: str, adapter: Path | None, fair: bool
) -> tuple[PromptEncoder, str | None]:
    folders = [source.folder] if adapter is None else [adapter, source.folder]
    home = next((folder for folder in folders if (folder / "tokenizer.json").exists()), None)
    processor = next((at for at in folders for file in PROCESSOR_FILES if (at / file).exists()), source.folder)
    # Another run's export sees images as it was trained to, unless the command itself says otherwise.
    is_configured = name == cfg.model.path or _is_in_run(cfg, name) or overrides_processor(cfg)
    vision = cfg.vision if is_configured else replace(cfg.vision, processor={})

    def read(keys: TokenizerConfig) -> Tokenizer:
        with_tokenizer, with_processor = (replace(source, folder=at) for at in (home or source.folder, processor))
        return Tokenizer(keys, with_tokenizer, vision=vision, processor_source=with_processor)

    keys = cfg.tokenizer
    of_the_run = TokenizerConfig(
        path=keys.path, chat_template=keys.chat_template, add_tokens=keys.add_tokens, origins=keys.origins
    )
    asked = not fair and any(cfg.origins.get(f"tokenizer.{key}") in OVERRIDES for key in ("path", "chat_template"))
    its_own = read(TokenizerConfig()) if home else None
    if its_own is None or not its_own.templates:
        tokenizer = read(of_the_run)
        if fair and not tokenizer.templates:  # its run had a tokenizer.format, or it is another run's base
            tokenizer = read(replace(of_the_run, chat_template="plain"))
            log.info(f"{name} has no chat template, so it is asked in the template plain.")
    elif asked or (name == cfg.model.path and of_the_run != TokenizerConfig()):
        tokenizer = read(of_the_run)
        if fair and tokenizer.added:
            log.info(f"{name} has never seen {tokenizer.added[0]}, so it is asked in its own chat template.")
            tokenizer = its_own
    else:
        tokenizer = its_own

    text_config = source.config.get("text_config") or {}
    settings = [atomic_files.read_json(folders[0] / "generation_config.json"), source.generation_config]
    eos_token_ids = eos_token_ids_in(*settings, source.config, text_config)
    # An export's adapter lies one folder below its record.
    places = [folders[0], *([adapter.parent] if adapter and adapter.name == ADAPTER else [])]
    record = next((model_folder.read_json(at / SERVING) for at in places if (at / SERVING).exists()), {})
    vocab_size = needed_vocab_size(lora, tokenizer, source.architecture.vocab_size)
    return PromptEncoder(tokenizer, eos_token_ids, vocab_size), record.get("system_prompt")
