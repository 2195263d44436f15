"""transformers in bf16, blocks and loss compiled, fused AdamW: MODEL TOKENS ROWS ROWS_AT_A_TIME STEPS LORA_RANK."""

import json
import sys
import time

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


def main() -> None:
    tokens, rows, at_a_time, steps, rank = map(int, sys.argv[2:])
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map="cuda").train()
    if rank:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"), model)
    for block in model.model.layers:
        block.compile()

    @torch.compile
    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, lines = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True), []
    for _ in range(steps):
        start = time.perf_counter()
        for ids in torch.randint(256, (rows, tokens + 1), device="cuda").split(at_a_time):
            hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
            (loss_of(hidden, ids[:, 1:]) * at_a_time / rows).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
        lines.append({"step_time_s": seconds, "input_tokens": rows * tokens, "peak_memory_gib": peak})
    print(json.dumps(lines))


if __name__ == "__main__":
    main()
