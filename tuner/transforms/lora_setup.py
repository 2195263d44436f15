"""Turning a meta model into a frozen one with adapters, and saying where each new parameter starts."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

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
from tuner.transforms.expert_lora import adapt_stack, quantize_stack, stacks_of
from tuner.transforms.lora import Lora
from tuner.transforms.lora_targets import Candidate, candidates_of, peft_targets, targeted
from tuner.transforms.peft_files import saved_rows, saved_stack, saved_tokens, saves_layer, start_from
from tuner.transforms.token_rows import TokenRows

log = logging.getLogger("tuner")


class Resumed(NamedTuple):
    """What the checkpoint of a resumed run records, by our names."""

    layers: Collection[str]  # that it adapts
    quantized: Collection[str]


_NEW_RUN = Resumed((), ())


def adapt(
    model: Stage,
    lora: LoraConfig,
    precision: str,
    *,
    new_tokens: Collection[int] = (),
    kind: type[Lora] = Lora,
    merges: bool = True,
    freeze_router: bool = False,
    resumed: Resumed = _NEW_RUN,
) -> None:
    """`merges` says whether exports merge the adapter."""
    provenance, dtype = model.provenance, torch.float32 if precision == "fp32" else torch.bfloat16
    saved = SavedAdapter(lora) if lora.adapter is not None else None
    prefixes = provenance.source.architecture.module_prefixes
    if saved and not any(key.startswith(KEY_PREFIX + prefixes[0]) for key in saved.shapes):
        saved.rename_modules(partial(in_whole_model, prefixes=prefixes))  # it was made on the text-only class
    for name, parameter in model.named_parameters():
        if name not in provenance.initializers:  # what the recipe starts afresh, it means to train
            parameter.requires_grad_(False)
    candidates, stacks = candidates_of(model), stacks_of(model)
    chosen = _chosen(model, lora, candidates, saved, resumed.layers)
    if freeze_router and (router := next((layer for layer, each in chosen.items() if each.is_router), None)):
        raise UserError(f"{lora.describe('targets')}, which adapts {router}, but moe.freeze_router is on. Keep one.")
    blocks = _quantize_base(model, candidates, resumed.quantized, dtype) if lora.quantize_base else {}
    layers = {layer: each.parts for layer, each in chosen.items() if each.parts[0] not in stacks}
    adapted_stacks = {layer: each.parts[0] for layer, each in chosen.items() if layer not in layers}
    for parts in layers.values():
        leader = None
        for name in parts:
            linear: Any = model.get_submodule(name)
            linear.adapter = adapter = (Lora if linear.is_bare_weight or model.vision_part(name) else kind)(
                linear, lora, leader
            )
            _declare_start(model, name, adapter, partial(_row_lengths, block=blocks.get(name), dtype=dtype))
            leader = leader or adapter
    stack_ranks = {}
    for layer, name in adapted_stacks.items():
        found = saved_stack(saved, layer, stacks[name]) if saved else None
        stack_ranks[layer] = found[1] if found else lora.rank
        adapt_stack(model, name, stacks[name], stack_ranks[layer], lora.scale)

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
        peft_settings=_peft_settings(model, lora, chosen, stack_ranks, dict.fromkeys(token_layers, tokens)),
        merges=merges,
        stacks=adapted_stacks,
        stacks_transposed=any(experts.transposed for experts in stacks.values()),
    )
    if saved:
        start_from(saved, model, provenance.adaptation, {layer: len(ids) for layer, ids in held.items()})
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    rows = f", and the rows of {len(tokens)} {'tokens' if len(tokens) > 1 else 'token'}" if tokens else ""
    experts = f" and {len(adapted_stacks)} stacks of experts" if adapted_stacks else ""
    log.info(f"LoRA trains {trained:,} parameters: rank {lora.rank} on {len(layers)} layers{experts}{rows}.")


def _chosen(
    model: Stage,
    lora: LoraConfig,
    candidates: Mapping[str, Candidate],
    saved: SavedAdapter | None,
    resumed_layers: Collection[str],
) -> dict[str, Candidate]:
    """A target may match more than it did for the run that is resumed, or for peft when it made the saved adapter."""
    if recorded := {layer: each for layer, each in candidates.items() if each.parts[0] in resumed_layers}:
        return recorded
    if saved:  # to peft, a target such as q_proj also means the tower's
        candidates = {layer: each._replace(is_saved=saves_layer(saved, layer)) for layer, each in candidates.items()}
    chosen = targeted(lora, candidates)
    if not (saved and model.architecture.routings and lora.targets == saved.as_keys()["targets"]):
        return chosen
    stacks = stacks_of(model)

    def is_saved(layer: str, name: str) -> bool:
        return bool(saved_stack(saved, layer, stacks[name])) if name in stacks else saves_layer(saved, layer)

    return {layer: each for layer, each in chosen.items() if is_saved(layer, each.parts[0])} or chosen


def _quantize_base(
    model: Stage, candidates: Mapping[str, Candidate], resumed: Collection[str], dtype: torch.dtype
) -> dict[str, int]:
    """Returns the size of each matrix's blocks. A router is small, and its rounding would change the routes."""
    stacks, blocks = stacks_of(model), {}
    for each in (each for each in candidates.values() if not each.vision_part):
        for name in (name for name in each.parts if (name in resumed if resumed else not each.is_router)):
            if name in stacks:
                blocks[name] = quantize_stack(model, name, stacks[name], dtype)
            else:
                blocks[name] = _quantize(model, name, dtype)
    return blocks


def token_tables(model: Stage) -> list[str]:
    """The names of the embedding and of the head."""
    head_name, head = next((n, m) for n, m in model.named_modules() if isinstance(m, OutputLayer))
    embeddings = [(n, m) for n, m in model.named_modules() if isinstance(m, Embedding | nn.Embedding)]
    return [next((n for n, m in embeddings if len(m.weight) == head.out_features), embeddings[0][0]), head_name]


def _further_embeddings(model: Stage) -> list[str]:
    """Other tables with a row for each token, as Gemma 4 has. They grow with the vocabulary too."""
    first = token_tables(model)[0]
    size = len(model.get_parameter(f"{first}.weight"))
    tables = [(name, module) for name, module in model.named_modules() if isinstance(module, Embedding | nn.Embedding)]
    return [name for name, table in tables if len(table.weight) == size and name != first]


def _quantize(model: Stage, name: str, dtype: torch.dtype) -> int:
    linear: Any = model.get_submodule(name)
    block = nf4.block_for(linear.column_block)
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
    model: Stage,
    lora: LoraConfig,
    chosen: Mapping[str, Candidate],
    stack_ranks: Mapping[str, int],
    tokens: dict[str, list[int]],
) -> dict[str, Any]:
    source, alpha = model.provenance.source, lora.alpha or 2 * lora.rank
    layers = {layer: each.parts for layer, each in chosen.items() if not each.is_parameter}
    first = next((model.get_submodule(parts[0]) for parts in layers.values()), None)
    parameters = [layer if layer in stack_ranks else f"{layer}.weight" for layer in chosen if layer not in layers]
    ranks = {re.escape(layer): rank for layer, rank in stack_ranks.items() if rank != lora.rank}
    optional = {
        "target_parameters": parameters,
        "rank_pattern": ranks,
        "alpha_pattern": {pattern: rank * lora.scale for pattern, rank in ranks.items()},
        "trainable_token_indices": tokens,
    }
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
        **{key: value for key, value in optional.items() if value},
    }
