"""A training loop of transformers in bf16 with fused AdamW. On a GPU its blocks and its loss are compiled."""

import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


def train(
    folder: Path, device: str, tokens: int, rows: int, at_a_time: int, steps: int, lora_rank: int
) -> list[dict[str, float]]:
    """Each step's metrics, in the form of tune's."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device).train()
    if lora_rank:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear"), model)

    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    if device == "cuda":
        loss_of = torch.compile(loss_of)
        for block in model.model.layers:
            block.compile()
            if recurrent := getattr(block, "linear_attn", None):  # unrolling its loop over chunks would take minutes
                recurrent.forward = torch.compiler.disable(recurrent.forward)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, lines = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True), []
    for _ in range(steps):
        start = time.perf_counter()
        for ids in torch.randint(256, (rows, tokens + 1), device=device).split(at_a_time):
            hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
            (loss_of(hidden, ids[:, 1:]) * at_a_time / rows).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        lines.append({"step_time_s": time.perf_counter() - start, "input_tokens": rows * tokens})
    return lines
