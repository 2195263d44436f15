"""Memory by arithmetic. It only decides what is worth a trace; no figure of it is ever shown."""

from tuner.config import Config
from tuner.config.batches import rows_per_step
from tuner.config.layout import Layout
from tuner.config.muon_settings import MUON
from tuner.config.objective_checks import implied_row_kind
from tuner.core.architecture import Architecture
from tuner.core.devices import auto_micro_batch_tokens, cpu_micro_batch_tokens, resolve_device, resolve_dtype

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
_USUAL_ROW = 4096


def row_tokens(cfg: Config, architecture: Architecture) -> int:
    """The longest row that the config allows; where it sets no limit, a usual one."""
    return cfg.tokenizer.max_seq_len or min(architecture.max_positions, _USUAL_ROW)


def guess_peak(cfg: Config, a: Architecture, layout: Layout, row: int) -> float:
    """Bytes on a rank."""
    device, dtype = resolve_device(cfg), resolve_dtype(cfg)
    size, master = (4 if dtype == "fp32" else 2), (2 if dtype == "bf16" else 4)
    moments = next((2.1 * bits / 8 for bits in (4, 8) if f"{bits}bit" in cfg.optimizer._component_), 2 * master)
    if cfg.optimizer._component_ == MUON:
        moments = master
    per_value = master * (1 if cfg.optimizer_in_bwd else 2) + moments
    if cfg.lora:
        per_value = 0.7 if cfg.lora.quantize_base else size + 0.1
    table = a.vocab_size * a.hidden_size / layout.tp
    tables = table * (1 if a.tied_embeddings else 2)
    block = max(0.0, a.parameter_count / layout.tp - tables) / a.num_layers
    own_tables = table if layout.pp > 1 else tables
    values, sharers = block * -(-a.num_layers // layout.pp) + own_tables, layout.dp_shard * layout.cp
    state = 0 if cfg.fsdp_cpu_offload and device == "cuda" else values * per_value / sharers

    # What other expert-parallel ranks hold is never gathered.
    on_other_ranks = a.expert_parameter_count / layout.tp * (1 - 1 / layout.ep_across_tokens) / a.num_layers
    block, values = block - on_other_ranks, values - on_other_ranks * -(-a.num_layers // layout.pp)
    gathered = 0.0
    if sharers > 1 or cfg.fsdp_cpu_offload:
        reduced = 0 if cfg.lora else size + 4
        gathered = max((own_tables + 3 * block) * size + table * size + block * reduced, own_tables * (size + reduced))
        gathered += 0 if cfg.fsdp_reshard_after_forward else values * size
        gathered = max(gathered, values * size if cfg.grpo else 0)  # to sample, a rank gathers all its blocks
    elif dtype == "mixed" and not cfg.lora:  # the bf16 copies
        gathered = values * size

    row *= 2 if implied_row_kind(cfg) == "pair" else 1
    rows = -(-rows_per_step(cfg, layout.dp_size) * (cfg.grpo.group_size if cfg.grpo else 1) // layout.dp_size)
    budget = cfg.micro_batch_tokens or auto_micro_batch_tokens(cfg, a, cpu_micro_batch_tokens(cfg, a, layout.dp_size))
    rows_at_once = min(cfg.batch_size or rows, max(1, rows // (4 * layout.pp)) if layout.pp > 1 else rows)
    tokens = min(max(row, budget), row * rows_at_once) / layout.cp
    between = tokens * a.hidden_size * size / (layout.tp if layout.sequence_parallel else 1)
    inside = sum(sublayer.activation_values(layout.cp) for sublayer in a.sublayers) / a.num_layers
    layer = 2 * between + tokens * size * (2 * a.hidden_size + inside / layout.tp)
    kept = {False: layer, "selective": (layer + between) / 2, True: between}[cfg.enable_activation_checkpointing]
    if cfg.enable_activation_offloading and device == "cuda":
        kept = 0
    in_flight = rows / rows_at_once if layout.pipeline_schedule == "gpipe" else min(rows, layout.pp)
    layers = a.num_layers / layout.pp * (in_flight if layout.pp > 1 else 1)
    logits = min(tokens * a.vocab_size / layout.tp, _CHUNK_LOGITS[device]) * (
        6 if cfg.teacher or cfg.grpo else size + 2
    )
    return state + gathered + kept * layers + max(1.5 * layer, logits)
