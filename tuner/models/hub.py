"""Finding a model, in a folder or on the Hugging Face hub. No weight is fetched until `fetch_weights`."""

import hashlib
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tuner import hub_client
from tuner.config.saved_adapter import SETTINGS_FILE
from tuner.config.schema.training import ModelConfig
from tuner.core.model_source import ModelSource
from tuner.core.ranks import on_rank_zero
from tuner.core.seam import Seam
from tuner.errors import UserError
from tuner.models import model_folder
from tuner.models.families import architecture_of

log = logging.getLogger("tuner")

_PUBLISHED = Path(__file__).with_name("published_shapes.json")


def find_model(model: ModelConfig, *, weights: bool = True) -> ModelSource:
    """Find a model in a folder or on the hub, and read its config.json. Call it on every rank.

    Rank 0 does the work. For a hub model it fetches the config and the tokenizer, but no weights.

    Args:
        model: A model's section of the config, usually `cfg.model`.
        weights: Whether to check that a hub model's weights can be fetched, and have room on the disk.

    Returns:
        The model's source, which later calls take. `source.architecture` describes its layers and sizes.

    Raises:
        UserError: The model does not exist, is gated, or is of a kind that can't be trained.
    """
    return on_rank_zero(lambda: MODEL_FINDER.current(model, weights))


def fetch_weights(source: ModelSource) -> list[Path]:
    """The model's weight files, downloaded if they are not here yet. Rank 0 only."""
    if missing := _unfetched(source):
        assert source.revision is not None
        log.info(f"Downloading the weights of {source.name}")
        hub_client.download(source.name, source.revision, missing)
    return model_folder.weight_files(source.folder)


def weights_digest(source: ModelSource) -> str:
    """A hash of the weights' content, equal for a hub model and any copy of it. Rank 0 only."""
    hashes = {name: file.sha256 for name, file in _remote_weights(source).items() if file.sha256}
    names = _weight_names(source)
    if len(hashes) < len(names):
        if set(_unfetched(source)) - set(hashes) or source.revision is None:
            fetch_weights(source)
        here = [name for name in names if name not in hashes]
        with ThreadPoolExecutor(8) as threads:  # hashlib releases the GIL
            hashes |= zip(here, threads.map(model_folder.sha256, [source.folder / name for name in here]), strict=True)
    return hashlib.sha256(" ".join(hashes[name] for name in names).encode()).hexdigest()


def describe_model(model: ModelConfig, with_tower: bool = False) -> dict[str, Any]:
    """The model's config.json alone. The bundled configs' models need no network or token, except for their towers."""
    description = description_at_hand(model, use_bundled=not with_tower)
    return description or model_folder.read_config(_open_on_hub(model, only_config=True))


def description_at_hand(model: ModelConfig, use_bundled: bool = True) -> dict[str, Any] | None:
    """The model's config.json, if that can be had without the network."""
    if folder := _folder_of(model) or hub_client.cached_folder(model.path, model.revision):
        return model_folder.read_config(folder, model.name_of("path"))
    is_main = model.revision in (None, "main")
    return json.loads(_PUBLISHED.read_bytes()).get(model.path) if use_bundled and is_main else None


def _find(model: ModelConfig, weights: bool) -> ModelSource:
    local = _folder_of(model)
    folder = local or _open_on_hub(model)
    config = model_folder.read_config(folder, model.name_of("path"))
    generation = folder / "generation_config.json"
    source = ModelSource(
        name=model.path,
        revision=None if local else folder.name,
        folder=folder,
        config=config,
        generation_config=model_folder.read_json(generation) if generation.exists() else {},
        architecture=architecture_of(config, f"{model.path}/config.json"),
        setting=model.describe("path"),
    )
    if weights:
        hub_client.check_room(source.name, folder, sum(file.size for file in _remote_weights(source).values()))
    return source


MODEL_FINDER: Seam[Callable[[ModelConfig, bool], ModelSource]] = Seam(_find)


def _open_on_hub(model: ModelConfig, only_config: bool = False) -> Path:
    """Fetch all but the weights. The folder is in the hub's cache, and its name is the commit."""
    name, listed = model.path, False

    def choose(files: list[str]) -> list[str]:
        nonlocal listed
        listed = True
        if "config.json" not in files:
            advice = f"\nIt is an adapter: set lora.adapter={name}, and model.path to its base model."
            if model.config_key != "model":
                advice = f"\nIt is an adapter. Set {model.name_of('path')} to a whole model, such as the merged one."
            raise UserError(
                f"{name} has no config.json, so it is not a whole model in Hugging Face format."
                + (advice if SETTINGS_FILE in files else "")
            )
        entry = model_folder.weights_entry(files)
        others = [file for file in files if model_folder.is_small_file(file) or file == entry == model_folder.BIN_INDEX]
        if entry == model_folder.WEIGHTS:  # a stale index would name other weights
            others = [file for file in others if file != model_folder.INDEX]
        return ["config.json"] if only_config else ["config.json", *others]

    try:
        return hub_client.fetch(name, model.revision, choose, hub_client.cached_folder(name, model.revision))
    except UserError:
        if not listed and "/" in name and Path(name).parent.is_dir():  # runs/frist was never meant as a hub id
            raise UserError(model_folder.no_such_folder(name, model.name_of("path"))) from None
        raise


def _folder_of(model: ModelConfig) -> Path | None:
    """None for a hub id."""
    path = Path(model.path).expanduser()
    if path.is_dir():
        if model.revision not in (None, "main"):
            raise UserError(
                f"{model.name_of('revision')} is {model.revision}, but {model.name_of('path')} is the folder "
                f"{model.path}, which has no revisions.\nSet {model.name_of('revision')}=null."
            )
        return path.absolute()
    if path.exists():
        raise UserError(
            f"{model.name_of('path')} is {model.path}, which is a file.\n"
            "Set it to a folder that has config.json and safetensors weights, or to a hub id."
        )
    if not hub_client.is_hub_id(model.path):
        raise UserError(model_folder.no_such_folder(model.path, model.name_of("path")))
    return None


def _weight_names(source: ModelSource) -> list[str]:
    names = model_folder.weight_names(source.folder)
    if source.revision and names == [model_folder.WEIGHTS] and not (source.folder / names[0]).exists():
        # With no index, and no weights here yet, only the hub knows their format.
        listed = hub_client.list_files(source.name, source.revision).files
        if (entry := model_folder.weights_entry(listed)) not in listed:
            raise UserError(model_folder.no_weights(source.name))
        return [entry]
    return names


def _unfetched(source: ModelSource) -> list[str]:
    if source.revision is None:
        return []
    return [name for name in _weight_names(source) if not (source.folder / name).exists()]


def _remote_weights(source: ModelSource) -> dict[str, hub_client.RemoteFile]:
    return {name: hub_client.remote_file(source.name, source.revision, name) for name in _unfetched(source)}
