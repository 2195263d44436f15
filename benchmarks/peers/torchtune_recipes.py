"""The benchmark's jobs in torchtune 0.6.1's single-device recipes."""

import argparse
import json
import runpy
from pathlib import Path
from typing import Any

import torchtune
from common import LORA_RANK, LR, arguments, end_step
from huggingface_hub import snapshot_download
from omegaconf import OmegaConf

DEFAULT_SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
LORA = {
    "_component_": "torchtune.models.llama3_2.lora_llama3_2",
    "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"],
    **{"apply_lora_to_mlp": True, "lora_rank": LORA_RANK, "lora_alpha": 2 * LORA_RANK},
}


def config_for(model: Path, args: argparse.Namespace) -> dict[str, Any]:
    output = str(args.out.resolve())
    shape = json.loads((model / "config.json").read_text())
    return {
        "output_dir": output,
        "model": {
            "_component_": "torchtune.models.llama3_2.llama3_2",
            "vocab_size": shape["vocab_size"],
            "num_layers": shape["num_hidden_layers"],
            "num_heads": shape["num_attention_heads"],
            "num_kv_heads": shape["num_key_value_heads"],
            "embed_dim": shape["hidden_size"],
            "intermediate_dim": shape["intermediate_size"],
            "max_seq_len": 2048,
            "rope_base": shape["rope_theta"],
            "scale_factor": 1,
            **(LORA if args.lora else {}),
        },
        # SmolLM2's tokenizer is a byte-level BPE with ChatML, as Qwen2.5's is.
        "tokenizer": {
            "_component_": "torchtune.models.qwen2_5._tokenizer.Qwen2_5Tokenizer",
            "path": str(model / "vocab.json"),
            "merges_file": str(model / "merges.txt"),
            "special_tokens": {
                "<|endoftext|>": 0,
                "<|im_start|>": 1,
                "<|im_end|>": 2,
                "<tool_call>": 3,
                "</tool_call>": 4,
            },
        },
        "dataset": {
            "_component_": "torchtune.datasets.instruct_dataset",
            "source": "json",
            "data_files": str(args.rows),
            "column_map": {"input": "question", "output": "answer"},
            "new_system_prompt": args.system_prompt or DEFAULT_SYSTEM_PROMPT,
        },
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(model),
            "checkpoint_files": ["model.safetensors"],
            "output_dir": output,
            "model_type": "LLAMA3_2",
        },
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": LR, "fused": True, "weight_decay": 0.0},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "metric_logger": {"_component_": "torchtune.training.metric_logging.DiskLogger", "log_dir": output},
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        **{"batch_size": args.at_a_time, "gradient_accumulation_steps": args.rows_per_step // args.at_a_time},
        **{"epochs": 1, "max_steps_per_epoch": None, "compile": args.compile, "clip_grad_norm": 1.0},
        **{"device": "cpu", "dtype": "fp32", "seed": 0, "shuffle": False, "resume_from_checkpoint": False},
        **{"enable_activation_checkpointing": args.checkpointing, "optimizer_in_bwd": False},
    }


def main() -> None:
    args = arguments(__doc__).parse_args()
    model = Path(args.model)
    if not model.is_dir():
        model = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    file, name = ("lora", "LoRA") if args.lora else ("full", "Full")
    recipes = runpy.run_path(f"{Path(torchtune.__file__).parents[1]}/recipes/{file}_finetune_single_device.py")
    cfg = OmegaConf.create(config_for(model, args))
    recipe = recipes[f"{name}FinetuneRecipeSingleDevice"](cfg)
    recipe.setup(cfg)
    recipe._optimizer.register_step_post_hook(lambda *_: end_step(args.out))
    recipe.train()


if __name__ == "__main__":
    main()
