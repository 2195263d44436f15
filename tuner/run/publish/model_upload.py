"""Which files of a folder are the model's own, and their content as it may be published."""

import json
import logging
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner import hub_client
from tuner.checkpoint import checkpoint_format
from tuner.checkpoint.adapters import ADAPTER
from tuner.checkpoint.model_files import without_places
from tuner.config.saved_adapter import SETTINGS_FILE, WEIGHTS_FILE
from tuner.core import atomic_files
from tuner.core.store import is_inside
from tuner.data.system_prompt import SERVING
from tuner.errors import UserError
from tuner.models.model_folder import INDEX, WEIGHTS
from tuner.run.output.run_folder import CARD, RunFolder
from tuner.run.publish.card_settings import without_private_settings

log = logging.getLogger("tuner")

# Exact names, since a pattern such as tokenizer* would also send tokenizer_notes.txt.
_LOADED = re.compile(
    r"config\.json|generation_config\.json|(video_)?(pre)?processor_config\.json|tune\.json"
    r"|tokenizer(\.json|\.model|_config\.json)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)"
    r"|merges\.txt|spiece\.model|tekken\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_(config\.json|model\.safetensors)")
_NOTICES = re.compile(r"README\.md|(LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?")
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?$")


@dataclass(frozen=True)
class ModelUpload:
    folder: Path
    files: dict[str, Path | bytes]  # by their names in the repo; weights stay on the disk
    left_out: list[str]


def affects_loading(name: str) -> bool:
    """Whether a file of that name in a repo decides which model comes out of it."""
    return bool(_LOADED.fullmatch(name) or _WEIGHTS.fullmatch(name))


def model_upload(path: Path, base_model: str | None) -> ModelUpload:
    """`base_model` is the hub id of an adapter's base, for one that was trained on a local folder."""
    folder = _model_in(path)
    files = _own_files(folder, base_model)
    if SETTINGS_FILE not in files and (folder / ADAPTER / SETTINGS_FILE).is_file():
        files |= {f"{ADAPTER}/{name}": each for name, each in _own_files(folder / ADAPTER, base_model).items()}
    if base_model and not {SETTINGS_FILE, f"{ADAPTER}/{SETTINGS_FILE}"} & files.keys():
        raise UserError(f"{folder} holds no adapter, so --base-model has no use. Leave it out.")
    sent = {name.partition("/")[0] for name in files}
    left_out = sorted(each.name + "/" * each.is_dir() for each in folder.iterdir() if each.name not in sent)
    return ModelUpload(folder, dict(sorted(files.items())), left_out)


def _model_in(path: Path) -> Path:
    run = RunFolder(path)
    if run.read_record():
        if atomic_files.read_json(run.summary).get("status") != "finished" or not run.final.is_dir():
            raise UserError(
                f"The run in {path} has not finished, so it has no final model.\n"
                "Finish it, or push what `tune export` makes of one of its checkpoints."
            )
        if run.best.is_dir():
            log.info(f"This is the final model. For the one that validated best, push {run.best}.")
        path = run.final
    if (path / checkpoint_format.MANIFEST).exists():
        raise UserError(
            f"{path} is a checkpoint, which only tune can load.\n"
            f"Push an export of it: tune export {shlex.quote(str(path))} NEW_FOLDER"
        )
    # A run that exported no merged weights has only its adapter.
    if found := next(filter(_weight_names, (path, path / ADAPTER)), None):
        return found
    problem = "holds no model or adapter in safetensors files" if path.is_dir() else "is not a folder"
    raise UserError(f"{path} {problem}.\nGive a run's output_dir, an export such as its final/, or an adapter.")


def _weight_names(folder: Path) -> list[str]:
    """What transformers or peft would load, with the file that describes it. Other shards beside them are stale."""
    if (folder / WEIGHTS).is_file():
        return ["config.json", WEIGHTS]
    if (folder / INDEX).is_file():
        shards = set(_settings(folder / INDEX).get("weight_map", {}).values())
        if not shards or not all(is_inside(shard) and shard.endswith(".safetensors") for shard in map(str, shards)):
            raise UserError(f"{folder / INDEX} is damaged: it does not name the folder's shards. Export it again.")
        return ["config.json", INDEX, *shards]
    return [SETTINGS_FILE, WEIGHTS_FILE] if (folder / WEIGHTS_FILE).is_file() else []


def _own_files(folder: Path, base_model: str | None) -> dict[str, Path | bytes]:
    needed = _weight_names(folder)
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise UserError(f"{folder} is incomplete: it has no {missing[0]}.\nCopy or export it again.")
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    names = {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
    names = {name for name in names if _LOADED.fullmatch(name) or _NOTICES.fullmatch(name)}.union(needed)
    small = {name: (folder / name).read_bytes() for name in names if not name.endswith(".safetensors")}
    places = [str(folder.absolute()), str(folder.resolve())]
    for name in small:
        if name.endswith("config.json"):
            settings = _settings(folder / name)
            if name == SETTINGS_FILE:
                public = settings | _public_base(folder, settings, base_model)
            else:
                public = without_places(settings)
            places += [settings[key] for key in settings if key.endswith("name_or_path") and _is_place(settings[key])]
            if public != settings:
                small[name] = atomic_files.json_bytes(public)
    small = without_private_settings(small, CARD)
    if CARD in small:
        small[CARD] = _card_without(places, small[CARD])
    return {name: small.get(name, folder / name) for name in names}


def _settings(file: Path) -> dict[str, Any]:
    if not (settings := atomic_files.read_json(file)):
        raise UserError(f"{file} is damaged: it holds no JSON object. Copy or export it again.")
    return settings


def _is_place(name: Any) -> bool:
    return isinstance(name, str) and bool(name) and (not hub_client.is_hub_id(name) or Path(name).is_dir())


def _public_base(folder: Path, settings: dict[str, Any], base_model: str | None) -> dict[str, Any]:
    """peft records where the base model was read, which on another machine means nothing."""
    key = "base_model_name_or_path"
    named = settings.get(key) or ""
    if base_model:
        return {key: base_model, "revision": settings.get("revision") if base_model == named else None}
    if cached := _IN_HUB_CACHE.search(named):
        return {key: f"{cached[1]}/{cached[2]}", "revision": cached[3]}
    # tune records a revision for every model from the hub.
    is_local = not settings.get("revision") and (_is_place(named) or (folder / SERVING).exists())
    if not is_local:
        return {}
    log.warning(
        "The adapter was trained on a local folder, whose path is not sent. If that model is on the hub, add "
        "--base-model OWNER/NAME, so that the adapter loads by its own name alone."
    )
    return {key: None}


def _card_without(places: list[str], card: bytes) -> bytes:
    """tune's own cards name no folder, but peft's do, and so may one that was edited."""
    text = card.decode(errors="surrogateescape")
    for place in sorted({place.rstrip("/") for place in places if "/" in place.strip("/")}, key=len, reverse=True):
        quoted = json.dumps(place)[1:-1]
        # The hub refuses a base model that is not one of its ids.
        text = re.sub(rf"(?m)^(base_model|- base_model:adapter): ?['\"]?{re.escape(quoted)}/?['\"]?\r?\n", "", text)
        text = text.replace(place, Path(place).name)
    if (home := str(Path.home())) != "/":
        text = re.sub(rf"(?<![\w/.]){re.escape(home)}/(?:[^\s/]+/)*", "", text)
    return text.encode(errors="surrogateescape")
