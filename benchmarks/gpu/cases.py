"""What `make gpu` runs, in the order in which cases start. A new model or method needs a line in each part.

A case's function takes the workspace and its model's folder. It raises if the case fails, and returns what it found.
"""

from functools import partial

from benchmarks.gpu.images import learns_from_pictures
from benchmarks.gpu.memory import plan_against_measured
from benchmarks.gpu.recipe import verify_layout, whole_recipe
from benchmarks.gpu.rewards import learns_from_rewards
from benchmarks.gpu.scheduler import ALONE, Case
from benchmarks.gpu.suite import gpu_tests
from benchmarks.gpu.throughput import decoding_speed, training_speed
from benchmarks.gpu.workspace import Model

LLAMA_1B = Model("meta-llama/Llama-3.2-1B-Instruct")
LLAMA_8B = Model("meta-llama/Llama-3.1-8B-Instruct")
SMALL_LLAMA = LLAMA_1B.with_config(num_hidden_layers=4, hidden_size=512, intermediate_size=1024, vocab_size=1001)
HYBRID = Model("Qwen/Qwen3.5-9B").with_config(num_hidden_layers=4, vocab_size=32000)  # one layer of four has attention
SMALL_HYBRID = HYBRID.with_config(hidden_size=512, intermediate_size=1024, vocab_size=1001)
EXPERTS = Model("Qwen/Qwen3-30B-A3B").with_config(num_hidden_layers=4, vocab_size=32000)
SMALL_EXPERTS = EXPERTS.with_config(hidden_size=512, moe_intermediate_size=128, num_experts=30, vocab_size=1001)

LEAN = "dtype=bf16 enable_activation_checkpointing=true optimizer._component_=torchao.optim.AdamW8bit"


def recipe(name: str, settings: str = "", model: Model = SMALL_LLAMA, gpus: int = 1, cpu: bool = False) -> Case:
    run = partial(whole_recipe, settings=settings.split(), processes=gpus)
    return Case(f"recipe/{name}", run, model, gib=2, gpus=gpus, in_cpu_mode=cpu)


def grpo(name: str, settings: str = "", model: Model = SMALL_LLAMA, gpus: int = 1, cpu: bool = False) -> Case:
    run = partial(learns_from_rewards, settings=settings.split(), processes=gpus)
    return Case(f"recipe/{name}", run, model, gib=2, gpus=gpus, in_cpu_mode=cpu)


def layout(name: str, gpus: int, settings: str, model: Model = SMALL_LLAMA, cpu: bool = False) -> Case:
    run = partial(verify_layout, settings=settings.split(), processes=gpus)
    return Case(f"layouts/{name}", run, model, gib=3, gpus=gpus, in_cpu_mode=cpu)


def plan(
    name: str, gib: int, tokens: int, settings: str, model: Model = LLAMA_1B, cpu: bool = False, shared: int = 0
) -> Case:
    run = partial(plan_against_measured, tokens=tokens, settings=settings.split(), shared_tokens=shared)
    return Case(f"plan/{name}", run, model, gib=gib, in_cpu_mode=cpu)


def speed(name: str, model: Model, rows_at_a_time: int, lora_rank: int = 0, cpu: bool = False) -> Case:
    run = partial(training_speed, rows_at_a_time=rows_at_a_time, lora_rank=lora_rank)
    return Case(f"speed/{name}", run, model, gib=ALONE, in_cpu_mode=cpu)


CASES = [
    Case("tests/all", gpu_tests, None, gib=16, in_cpu_mode=True),
    recipe("full", cpu=True),
    recipe("lora", "lora.rank=8", cpu=True),
    recipe("dpo", "dpo.beta=0.1", cpu=True),
    recipe("hybrid", model=SMALL_HYBRID),
    recipe("experts", "moe.aux_loss_coef=0.001", SMALL_EXPERTS),
    recipe("experts-lora", "lora.rank=4", SMALL_EXPERTS),
    recipe("two-gpus", gpus=2),
    Case("recipe/images", learns_from_pictures, None, gib=2, in_cpu_mode=True),
    grpo("grpo", cpu=True),
    grpo("grpo-hybrid-lora", "lora.rank=8 optimizer.lr=1e-2", SMALL_HYBRID),
    grpo("grpo-two-gpus", gpus=2),
    layout("one-gpu", 1, ""),
    layout("fsdp", 2, "data_parallel_shard_dim=2"),
    layout("tp", 2, "tensor_parallel_dim=2 sequence_parallel=true", cpu=True),
    layout("cp", 2, "context_parallel_dim=2"),
    layout("pp", 2, "pipeline_parallel_dim=2"),
    layout("hybrid-tp-cp", 4, "tensor_parallel_dim=2 context_parallel_dim=2", SMALL_HYBRID),
    layout("experts-ep", 2, "expert_parallel_dim=2", SMALL_EXPERTS),
    layout("experts-ep-tp", 4, "expert_parallel_dim=4 tensor_parallel_dim=2", SMALL_EXPERTS),
    layout("hsdp", 4, "data_parallel_replicate_dim=2"),
    layout("pp-fsdp-tp", 8, "pipeline_parallel_dim=2 tensor_parallel_dim=2"),
    plan("mixed", 32, 4096, "compile=false", cpu=True),
    plan("lora", 16, 4096, "compile=false lora.rank=16"),
    plan("hybrid", 24, 4096, "compile=false dtype=bf16", HYBRID),
    plan("experts", 32, 4096, "compile=false dtype=bf16", EXPERTS),
    plan("long-rows", 24, 32768, f"compile=true {LEAN}"),
    plan("shared-prefix", 24, 4096, "compile=false dtype=bf16", shared=1000),
    plan("offloaded", 16, 8192, "compile=false dtype=bf16 enable_activation_offloading=true fsdp_cpu_offload=true"),
    speed("1b-full", LLAMA_1B, rows_at_a_time=4),
    Case("speed/decoding", decoding_speed, LLAMA_1B, gib=ALONE, in_cpu_mode=True),
    speed("hybrid", HYBRID, rows_at_a_time=2),
    speed("experts", EXPERTS, rows_at_a_time=2),
    speed("8b-lora", LLAMA_8B, rows_at_a_time=2, lora_rank=8, cpu=True),
]
