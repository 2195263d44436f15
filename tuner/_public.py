"""The public Python names. Users' copied recipes depend on each of them for good."""

from tuner.assembly.build import build_meta_model, check_tp_plan, load_weights, split_pipeline
from tuner.assembly.model_edits import export_with, initialize
from tuner.assembly.model_transforms import apply_transforms
from tuner.config.layout import Layout, check_layout
from tuner.config.schema import Config
from tuner.core.batch import Batch
from tuner.core.dropout import Dropout
from tuner.core.head import Head
from tuner.core.mesh import Mesh
from tuner.core.ranks import rank, world_size
from tuner.data import Sampler, prepare_data, prepare_pairs
from tuner.errors import UserError
from tuner.evaluation.lm_eval_tasks import load_tasks, score_tasks
from tuner.generation.answer import Answer
from tuner.generation.generator import Generator
from tuner.generation.prompt import Prompt
from tuner.inference.chat import chat, print_answers, read_prompts, stream_answer
from tuner.inference.generator_loader import open_generator
from tuner.inference.generator_source import find_generator
from tuner.models.hub import find_model
from tuner.objectives.distillation import DistillationLoss
from tuner.objectives.dpo import DPOLoss
from tuner.objectives.grpo import GRPOLoss
from tuner.objectives.next_token import NextTokenLoss
from tuner.objectives.objective import Objective
from tuner.optim.optimizer import build_optimizer
from tuner.parallel.activation_checkpoint import apply_activation_checkpointing
from tuner.parallel.compilation import apply_compile
from tuner.parallel.context_parallel import apply_context_parallel
from tuner.parallel.fsdp import apply_fsdp
from tuner.parallel.process_groups import open_mesh
from tuner.parallel.tensor_parallel import apply_tensor_parallel
from tuner.rl.prompt_rows import load_rewards, prepare_prompts
from tuner.rl.rollout_source import Rollouts
from tuner.run.output.claim import claim_output
from tuner.run.output.latest_model import latest_model
from tuner.run.publish.quantized_export import export_quantized
from tuner.run.ref_logprobs import compute_reference
from tuner.run.run import Run
from tuner.training.engine import Engine
from tuner.training.teacher import find_teacher, load_teacher

__all__ = [
    "Answer",
    "Batch",
    "Config",
    "DPOLoss",
    "DistillationLoss",
    "Dropout",
    "Engine",
    "GRPOLoss",
    "Generator",
    "Head",
    "Layout",
    "Mesh",
    "NextTokenLoss",
    "Objective",
    "Prompt",
    "Rollouts",
    "Run",
    "Sampler",
    "UserError",
    "apply_activation_checkpointing",
    "apply_compile",
    "apply_context_parallel",
    "apply_fsdp",
    "apply_tensor_parallel",
    "apply_transforms",
    "build_meta_model",
    "build_optimizer",
    "chat",
    "check_layout",
    "check_tp_plan",
    "claim_output",
    "compute_reference",
    "export_quantized",
    "export_with",
    "find_generator",
    "find_model",
    "find_teacher",
    "initialize",
    "latest_model",
    "load_rewards",
    "load_tasks",
    "load_teacher",
    "load_weights",
    "open_generator",
    "open_mesh",
    "prepare_data",
    "prepare_pairs",
    "prepare_prompts",
    "print_answers",
    "rank",
    "read_prompts",
    "score_tasks",
    "split_pipeline",
    "stream_answer",
    "world_size",
]
