"""Writing a model with quantised linear layers, for the `quantize` recipe."""

import logging
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from tuner.assembly.build import build_meta_model
from tuner.checkpoint.adapters import ADAPTER
from tuner.checkpoint.export import DTYPES
from tuner.checkpoint.model_files import for_other_tools, labelled
from tuner.checkpoint.weight_reader import SourceFiles
from tuner.config.schema import Config
from tuner.core import atomic_files, ranks
from tuner.core.model_source import ModelSource
from tuner.data.system_prompt import SERVING
from tuner.data.tokenizer import FILE_PATTERNS
from tuner.errors import UserError
from tuner.models.model_folder import weight_names
from tuner.transforms import check_groups, linears_of, warn_of_unrounded_experts

log = logging.getLogger("tuner")
_QUANTIZED = "quantized"  # within output_dir


def export_quantized(source: ModelSource, cfg: Config) -> None:
    """Write a model to `output_dir/quantized`, with its linear layers quantised. Call it on every rank.

    Rank 0 does all the work.

    Args:
        source: The model, from `find_model`.
        cfg: The config, for `output_dir` and the `qat` keys.

    Raises:
        UserError: That folder exists, or the model's weights are not finite.
    """
    ranks.on_rank_zero(lambda: _export(source, cfg))


def _export(source: ModelSource, cfg: Config) -> None:
    from tuner.checkpoint.quantized_files import (  # imports torchao
        quantization_config,
        quantized,
        write_quantized_files,
    )

    folder, qat = cfg.output_path / _QUANTIZED, cfg.quantization
    if folder.exists():
        raise UserError(f"{folder} already exists. Move it away, or set another output_dir.")
    if folder.resolve().is_relative_to(source.folder.resolve()):
        raise UserError(f"{cfg.describe('output_dir')}, which lies inside the model's folder. Set it to another.")
    if source.revision is None and (source.folder / ADAPTER).is_dir() and not _has_weights(source.folder):
        raise UserError(
            f"{source.name} holds an adapter, and its run has exported no weights.\n"
            "Set model.path to what `tune export` makes of one of the run's checkpoints."
        )
    stored = SourceFiles.of(source)
    linears = _linear_weights(source, stored, cfg)
    dtype = cfg.export_dtype or ("bf16" if source.architecture.quantization else None)  # None: as they are stored

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in stored.headers:
            tensor = stored.read(name).clone()  # tied tensors of a .bin file share their memory
            if dtype and tensor.is_floating_point():
                tensor = tensor.to(DTYPES[dtype])
            if name in linears and not tensor.isfinite().all():
                raise UserError(f"{source.name} has values in {name} that are not finite, so it can't be quantised.")
            yield name, quantized(tensor, qat) if name in linears else tensor

    patterns = (*FILE_PATTERNS, "generation_config.json", "additional_chat_templates/*", SERVING)
    paths = [path for pattern in patterns for path in source.folder.glob(pattern) if path.is_file()]
    others = {str(path.relative_to(source.folder)): path.read_bytes() for path in paths}
    others["config.json"] = atomic_files.json_bytes({**source.config, "quantization_config": quantization_config(qat)})
    if dtype:
        others = labelled(others, str(DTYPES[dtype]).removeprefix("torch."))
    with atomic_files.writing(folder), atomic_files.assembling(folder) as partial:
        write_quantized_files(partial, tensors(), stored.headers, cfg.export_shard_gib * 2**30)
        atomic_files.write_files(partial, for_other_tools(others))
        atomic_files.publish(partial, folder)
    inputs = ", with 8-bit inputs" if qat.int8_activations else ""
    log.info(
        f"Wrote {source.name} to {folder}: {len(linears)} layers in {qat.weight_bits} bits, in groups of "
        f"{qat.group_size}{inputs}."
    )


def _has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in weight_names(folder))


def _linear_weights(source: ModelSource, stored: SourceFiles, cfg: Config) -> set[str]:
    """transformers finds a quantised tensor only under the name of an nn.Linear, and converts none."""
    model = build_meta_model(source)
    linears = linears_of(model)
    names = {f"{model.hf_name(name)}.weight" for name in linears}
    transposed = any(getattr(linear, "transposed", False) for linear in linears.values())
    if transposed or source.config.get("text_config") or not names <= stored.headers.keys():
        raise UserError(
            f"transformers could not load a quantised copy of {source.name}: it renames or transposes that model's "
            "linear layers.\nQuantise it while loading, with transformers' TorchAoConfig."
        )
    from tuner.transforms.qat import group_of

    for name, linear in linears.items():
        if group_of(cfg.quantization, linear.in_features) == 1:
            raise UserError(
                f"qat.group_size is {cfg.quantization.group_size}, so the {linear.in_features} inputs of {name} would "
                f"form groups of one, which torchao can't store.\nSet it to a divisor of {linear.in_features} above 1."
            )
    check_groups(cfg.quantization, linears)
    warn_of_unrounded_experts(source.architecture, "The quantize recipe")
    return names
