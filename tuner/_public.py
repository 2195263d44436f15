"""The public Python names. Users' copied recipes depend on each of them for good."""

from tuner.config.layout import Layout, check_layout
from tuner.config.schema import Config
from tuner.core.batch import Batch
from tuner.core.dropout import Dropout
from tuner.core.head import Head
from tuner.core.mesh import Mesh
from tuner.core.ranks import world_size
from tuner.data import Sampler, prepare_data, prepare_pairs
from tuner.errors import UserError
from tuner.evaluation.finding import find_generator
from tuner.evaluation.generator import Answer, Generator, open_generator
from tuner.evaluation.harness import load_tasks, score_tasks
from tuner.evaluation.prompts import chat, print_answers, read_prompts, stream_answer
from tuner.evaluation.wording import Prompt
from tuner.models.hub import find_model
from tuner.objectives.distillation import DistillationLoss
from tuner.objectives.dpo import DPOLoss
from tuner.objectives.next_token import NextTokenLoss
from tuner.objectives.objective import Objective
from tuner.parallel.activations import apply_activation_checkpointing
from tuner.parallel.compiling import apply_compile
from tuner.parallel.context import apply_context_parallel
from tuner.parallel.fsdp import apply_fsdp
from tuner.parallel.mesh import open_mesh
from tuner.parallel.tensor import apply_tensor_parallel
from tuner.training.assembly import build_meta_model, check_tp_plan, load_weights, split_pipeline
from tuner.training.changes import export_with, initialize
from tuner.training.engine import Engine
from tuner.training.optimizer import build_optimizer
from tuner.training.output import claim_output
from tuner.training.quantizing import export_quantized, latest_model
from tuner.training.reference import compute_reference
from tuner.training.run import Run
from tuner.training.teacher import find_teacher, load_teacher
from tuner.training.transforming import apply_transforms

__all__ = [
    "Answer",
    "Batch",
    "Config",
    "DPOLoss",
    "DistillationLoss",
    "Dropout",
    "Engine",
    "Generator",
    "Head",
    "Layout",
    "Mesh",
    "NextTokenLoss",
    "Objective",
    "Prompt",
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
    "load_tasks",
    "load_teacher",
    "load_weights",
    "open_generator",
    "open_mesh",
    "prepare_data",
    "prepare_pairs",
    "print_answers",
    "read_prompts",
    "score_tasks",
    "split_pipeline",
    "stream_answer",
    "world_size",
]
