"""Turning a meta model into a frozen one with adapters, and saying where each new parameter starts."""

import logging
import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tuner.config.saved_adapter import KEY_PREFIX, SavedAdapter
from tuner.config.schema.transforms import LoraConfig
from tuner.core.adaptation import Adaptation, in_whole_model
from tuner.core.ops.embedding import Embedding
from tuner.core.ops.linear import Projection
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.params import Derived
from tuner.core.stage import Stage
from tuner.errors import UserError
from tuner.transforms import nf4
from tuner.transforms.lora import Lora
from tuner.transforms.lora_targets import peft_targets, targeted
from tuner.transforms.peft_files import saved_rows, saved_tokens, start_from
from tuner.transforms.token_rows import TokenRows

log = logging.getLogger("tuner")


def adapt(
    model: Stage,
    lora: LoraConfig,
    linears: Mapping[str, Projection],
    precision: str,
    *,
    new_tokens: Collection[int] = (),
    kind: type[Lora] = Lora,
    merges: bool = True,
    resumed_layers: Collection[str] = (),
) -> None:
    """`merges` says whether exports merge the adapter. `resumed_layers` are those that a resumed run adapts."""
    provenance, dtype = model.provenance, torch.float32 if precision == "fp32" else torch.bfloat16
    saved = SavedAdapter(lora) if lora.adapter is not None else None
    prefixes = provenance.source.architecture.module_prefixes
    if saved and not any(key.startswith(KEY_PREFIX + prefixes[0]) for key in saved.shapes):
        saved.rename_modules(partial(in_whole_model, prefixes=prefixes))  # it was made on the text-only class
    for name, parameter in model.named_parameters():
        if name not in provenance.initializers:  # what the recipe starts afresh, it means to train
            parameter.requires_grad_(False)
    frozen = {name: linear for name, linear in linears.items() if not linear.weight.requires_grad}
    layers = targeted(lora, model, frozen, resumed_layers)
    blocks = {name: _quantize(model, name, linear, dtype) for name, linear in frozen.items() if lora.quantize_base}
    for parts in layers.values():
        leader = None
        for name in parts:
            linears[name].adapter = adapter = kind(linears[name], lora, leader)
            _declare_start(model, name, adapter, partial(_row_lengths, block=blocks.get(name), dtype=dtype))
            leader = leader or adapter

    tables = {model.hf_name(name): name for name in (*token_tables(model), *_further_embeddings(model))}
    held = {layer: saved_tokens(saved, layer, not index) if saved else [] for index, layer in enumerate(tables)}
    tokens = _tokens(model, lora, {*new_tokens, *(token for ids in held.values() for token in ids)})
    token_layers = _add_token_rows(model, tables, tokens, saved, held) if tokens else {}

    provenance.adaptation = Adaptation(
        scale=lora.scale,
        layers=layers,
        token_layers=token_layers,
        tokens=tokens,
        nf4_blocks=blocks,
        peft_settings=_peft_settings(model, lora, layers, dict.fromkeys(token_layers, tokens)),
        merges=merges,
    )
    if saved:
        start_from(saved, model, provenance.adaptation, {layer: len(ids) for layer, ids in held.items()})
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    rows = f", and the rows of {len(tokens)} token{'s' * (len(tokens) > 1)}" if tokens else ""
    log.info(f"LoRA trains {trained:,} parameters: rank {lora.rank} on {len(layers)} layers{rows}.")


def token_tables(model: Stage) -> list[str]:
    """The names of the embedding and of the head."""
    head_name, head = next((n, m) for n, m in model.named_modules() if isinstance(m, OutputLayer))
    embeddings = [(n, m) for n, m in model.named_modules() if isinstance(m, Embedding | nn.Embedding)]
    return [next((n for n, m in embeddings if len(m.weight) == head.out_features), embeddings[0][0]), head_name]


def _further_embeddings(model: Stage) -> list[str]:
    """Other tables with a row for each token, as Gemma 4 has. They grow with the vocabulary too."""
    first = token_tables(model)[0]
    size = len(model.get_parameter(f"{first}.weight"))
    return [n for n, m in model.named_modules() if isinstance(m, nn.Embedding) and len(m.weight) == size and n != first]


def _quantize(model: Stage, name: str, linear: Projection, dtype: torch.dtype) -> int:
    block = nf4.block_of(linear)
    model.provenance.derived[f"{name}.weight"] = _from_weight(model, name, partial(nf4.pack, block=block, dtype=dtype))
    shape = linear.out_features, nf4.packed_width(linear.in_features, block, dtype)
    linear.weight = nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
    linear.use_format(nf4.NF4(block))
    return block


def _declare_start(model: Stage, name: str, adapter: Lora, row_lengths: Any) -> None:
    """As in peft: the adapted layer starts as the frozen one."""
    initializers = model.provenance.initializers
    initializers[f"{name}.adapter.b"] = nn.init.zeros_
    if adapter.a is not None:
        initializers[f"{name}.adapter.a"] = partial(nn.init.kaiming_uniform_, a=math.sqrt(5))
    if adapter.magnitude is not None:
        model.provenance.derived[f"{name}.adapter.magnitude"] = _from_weight(model, name, row_lengths)


def _row_lengths(weight: Tensor, block: int | None, dtype: torch.dtype) -> Tensor:
    held = nf4.NF4(block).matrix(nf4.pack(weight, block, dtype)) if block else weight.to(dtype)
    return torch.linalg.vector_norm(held, dim=1, dtype=torch.float32)


def _from_weight(model: Stage, module: str, function: Any) -> Derived:
    layer = model.get_submodule(module)
    shape = (layer.out_features, layer.in_features) if isinstance(layer, Projection) else layer.weight.shape
    return Derived(f"{module}.weight", tuple(shape), function)  # type: ignore[arg-type]


def _tokens(model: Stage, lora: LoraConfig, wanted: set[int]) -> list[int]:
    size = len(model.get_parameter(f"{token_tables(model)[0]}.weight"))
    listed = [] if lora.tokens == "auto" else lora.tokens
    tokens = sorted({*wanted, *listed, *range(model.provenance.source.architecture.vocab_size, size)})
    if tokens and tokens[-1] >= size:
        key = "tokens" if tokens[-1] in listed else "adapter"
        fix = "Remove it" if key == "lora.tokens" else "Set tokenizer.path to the tokenizer that it was trained with"
        raise UserError(
            f"{lora.describe(key)}, which has token {tokens[-1]}, but the model has {size:,} tokens.\n{fix}."
        )
    return tokens


def _add_token_rows(
    model: Stage, tables: dict[str, str], tokens: list[int], saved: SavedAdapter | None, held: dict[str, list[int]]
) -> dict[str, str]:
    """Returns the tables with rows of their own."""

    def first_rows(layer: str, table: Tensor) -> Tensor:
        rows = table[tokens].float()
        if saved and held[layer]:
            rows[[tokens.index(token) for token in held[layer]]] = saved_rows(saved, layer).to(rows)
        return rows

    owners, rows_of = {}, {}
    for layer, name in tables.items():
        table: Any = model.get_submodule(name)
        if table.weight not in rows_of:
            rows_of[table.weight] = nn.Parameter(torch.empty(len(tokens), table.weight.shape[1], device="meta"))
            model.provenance.derived[f"{name}.adapter.rows"] = _from_weight(model, name, partial(first_rows, layer))
            owners[layer] = name
        table.adapter = TokenRows(tokens, rows_of[table.weight])
        if isinstance(table, nn.Embedding):
            table.register_forward_hook(table.adapter)  # type: ignore[arg-type]
    return owners


def _peft_settings(
    model: Stage, lora: LoraConfig, layers: dict[str, list[str]], tokens: dict[str, list[int]]
) -> dict[str, Any]:
    source, alpha = model.provenance.source, lora.alpha or 2 * lora.rank
    first = model.get_submodule(next(iter(layers.values()))[0])
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name if source.revision else str(source.folder),
        "revision": source.revision,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": lora.dropout,
        "use_dora": lora.use_dora,
        "target_modules": peft_targets(model, layers),
        "fan_in_fan_out": getattr(first, "transposed", False),
        "bias": "none",
        "inference_mode": True,
        **({"trainable_token_indices": tokens} if tokens else {}),
    }
