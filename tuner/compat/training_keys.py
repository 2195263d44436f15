"""The optimizer, schedule, losses, quantizer and layout, with torchtune's defaults where ours differ."""

import re
from importlib.util import find_spec
from typing import Any, Literal

from tuner.compat.recipe_names import ALIASES
from tuner.compat.sections import COMPONENT, TorchtuneSection, is_torchtunes
from tuner.config.keys import keys_of
from tuner.config.muon_settings import MUON
from tuner.config.schema.training import ScheduleConfig

_CROSS_ENTROPY = ["CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss"]
_FORWARD_KL = ["ForwardKLLoss", "ForwardKLWithChunkedOutputLoss"]
# bitsandbytes' names, less Paged and 32bit.
_SAME_PRECISION = {
    **{name: f"torch.optim.{name}" for name in ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad"]},
    **{name: f"torchao.optim.{name}" for name in ["AdamW8bit", "Adam8bit"]},
}
_DEFAULT_DECAY = {"AdamW": 0.01, "AdEMAMix": 0.01, "Muon": 0.1}  # any other optimizer of these libraries has none
_RATE_OF_1E_3 = re.compile(r"SGD|(Paged)?AdamW?(\d+bit|Fp8)?")  # those whose own default is known
_LIBRARIES = ("torch.", "torchao.", "bitsandbytes.")
_QUANTIZERS = {
    f"{name}{suffix}": int8_activations
    for name, int8_activations in {"Int8DynActInt4Weight": True, "Int4WeightOnly": False}.items()
    for suffix in ["QATQuantizer", "QATQuantizerModuleSwap", "Quantizer"]
}
_SHARDING_HINTS = "custom_sharded_layers memory_efficient_fsdp_wrap context_parallel_rotate_method enable_loss_parallel"


def translate_training(top: TorchtuneSection) -> None:
    _optimizer(top.required_section("optimizer"))
    _schedule(top)
    _losses(top)
    _layout(top)
    translate_device(top)
    if top.out.recipe in [*ALIASES, "full_finetune_distributed"] and not top.out.recipe.startswith("qat"):
        top.ignore("quantizer", f"{top.out.recipe} is not a qat_ recipe")
    elif quantizer := top.section("quantizer"):
        translate_quantizer(quantizer)
    if top.value("fake_quant_after_n_steps", int):
        raise top.refuse("fake_quant_after_n_steps", "but QAT rounds from the first step here. Set it to null.")
    top.give("", "clip_grad_norm", None)
    if getattr(top.left.get("clip_grad_norm"), "text", None) in ("inf", ".inf"):  # torchtune's way to log the norm
        top.take("clip_grad_norm")
    top.give("", "export_every_epoch", True)


def translate_device(top: TorchtuneSection) -> None:
    device = top.value("device", str, "auto")
    top.give("device", "device", device.removesuffix(":0"))
    if "seed" in top.left and top.carry("seed", "seed", int) is None:
        top.differs("seed", "the seed is 0 and not a random one, so that the run repeats")
    top.ignore("cudnn_deterministic_mode", "no kernel here is cuDNN's choice")
    top.ignore("log_level", "progress and warnings are always shown", unless=["INFO", "info"])


def translate_quantizer(quantizer: TorchtuneSection) -> None:
    name = quantizer.component(_QUANTIZERS, "It has 4-bit weights, with or without 8-bit activations.")
    quantizer.give(COMPONENT, "qat.int8_activations", _QUANTIZERS[name])
    quantizer.carry("groupsize", "qat.group_size", int, 128 if name == "Int4WeightOnlyQuantizer" else 256)
    quantizer.differs(COMPONENT, "scales are symmetric and clip no weight, and the output layer is not rounded")
    quantizer.ignore("precision scales_precision inner_k_tiles padding_allowed", "the layers' own types and sizes hold")
    quantizer.rest()


def _optimizer(optimizer: TorchtuneSection) -> None:
    name = optimizer.required(COMPONENT).replace("torchao.prototype.low_bit_optim.", "torchao.optim.")
    last = name.rpartition(".")[2]
    if last == "CPUOffloadOptimizer":
        optimizer.differs(
            COMPONENT, "AdamW runs on the CPU through fsdp_cpu_offload, which keeps the weights there too"
        )
        optimizer.ignore("offload_gradients", "gradients are always offloaded", unless=[True])
        optimizer.give(COMPONENT, "fsdp_cpu_offload", True)
        name, last = "torch.optim.AdamW", "AdamW"
    elif name.startswith("bitsandbytes.") and not find_spec("bitsandbytes"):
        plain = last.removeprefix("Paged").removesuffix("32bit")
        plain += "8bit" * (optimizer.value("optim_bits", Literal[8, 32]) == 8 and not plain.endswith("8bit"))
        if plain not in _SAME_PRECISION:
            raise optimizer.refuse(
                COMPONENT,
                "but bitsandbytes is not installed, and torch has no such optimizer. Install it, or use AdamW.",
            )
        name = _SAME_PRECISION[plain]
        optimizer.differs(COMPONENT, f"bitsandbytes is not installed, so {name} is used, with the same precision")
        optimizer.ignore("is_paged min_8bit_size block_wise", "they are settings of bitsandbytes")
    elif not name.startswith(_LIBRARIES):
        optimizer.refuse_code_for_torchtune(COMPONENT, name, "Name an optimizer that needs torch alone.")
    optimizer.give(COMPONENT, f"optimizer.{COMPONENT}", name)

    if optimizer.carry("lr", "optimizer.lr", float, 1e-3 if _RATE_OF_1E_3.fullmatch(last) else None) is None:
        raise optimizer.refuse("lr", "and the optimizer's own default is not used. Set it.")
    decay = next((value for kind, value in _DEFAULT_DECAY.items() if kind in last), None)
    if optimizer.carry("weight_decay", "optimizer.weight_decay", float, decay) is None and not name.startswith(
        _LIBRARIES
    ):
        optimizer.differs("weight_decay", "it is 0, whatever the optimizer's own default")
    if name == MUON:  # torch's own defaults, where ours differ
        optimizer.carry("adjust_lr_fn", "optimizer.adjust_lr_fn", str, "original")
        optimizer.carry("ns_dtype", "optimizer.ns_dtype", str, "bf16")
    optimizer.pass_on("optimizer", optimizer.left)  # the optimizer itself judges its arguments


def _schedule(top: TorchtuneSection) -> None:
    schedule = top.section("lr_scheduler")
    if schedule is None:
        top.give("", "lr_scheduler.name", "constant")
        return
    if COMPONENT in schedule.left:
        schedule.component(
            ["get_cosine_schedule_with_warmup"], "Ours are chosen by lr_scheduler.name, with no component."
        )
        schedule.give(COMPONENT, "lr_scheduler.name", "cosine")
        schedule.give("num_warmup_steps", "lr_scheduler.warmup_steps", schedule.required("num_warmup_steps", int))
        schedule.give(COMPONENT, "lr_scheduler.warmup_from_zero", True)
        schedule.carry("num_cycles", "lr_scheduler.cycles", float)
        schedule.ignore("num_training_steps last_epoch", "the run's own length and step are used, as in torchtune")
    schedule.pass_on("lr_scheduler", keys_of(ScheduleConfig))


def _losses(top: TorchtuneSection) -> None:
    otherwise = (
        "It has cross-entropy, DPO, SimPO and the forward KL. Another loss is a few lines in a copy of a recipe."
    )
    if loss := top.section("loss"):
        if getattr(loss.left.get(COMPONENT), "value", None) == "torch.nn.CrossEntropyLoss":
            loss.take(COMPONENT)
        elif str(getattr(loss.left.get(COMPONENT), "value", "")).endswith(".IPOLoss"):
            raise loss.refuse(
                COMPONENT,
                "which sums an answer's log-probabilities, where IPO's authors average them.\n"
                "For the average, replace loss with dpo: {loss: ipo, beta: TAU}.",
            )
        elif (name := loss.component([*_CROSS_ENTROPY, "DPOLoss", "SimPOLoss"], otherwise)) not in _CROSS_ENTROPY:
            if name == "SimPOLoss":
                loss.give(COMPONENT, "dpo.loss", "simpo")
                loss.carry("gamma", "dpo.simpo_gamma", float)
            loss.carry("beta", "dpo.beta", float, 2.0 if name == "SimPOLoss" else 0.1)
            loss.carry("label_smoothing", "dpo.label_smoothing", float)
        _chunking(loss)
    if loss := top.section("kd_loss"):
        loss.component(_FORWARD_KL, otherwise)
        loss.differs(COMPONENT, "the gradients are the same, but the logged KL leaves out the teacher's entropy")
        _chunking(loss)


def _chunking(loss: TorchtuneSection) -> None:
    loss.ignore("num_output_chunks", "logits are always computed in chunks, whose size follows the device")
    loss.ignore("ignore_index", "untrained tokens are never scored", unless=[-100])
    loss.ignore("mask_ignored_tokens", "untrained tokens are never scored", unless=[True])
    loss.rest()


def translate_plan(top: TorchtuneSection) -> None:
    for key in ("parallelize_plan", "tensor_parallel_plan"):
        node = top.left.get(key)
        named = node.plain().get(COMPONENT) if node and isinstance(node.value, dict) else None
        if not isinstance(named, str):
            if key == "parallelize_plan":
                top.carry(key, "tensor_parallel_plan", Any)
            continue
        plan = top.required_section(key)
        if is_torchtunes(named):
            plan.component(["base_llama_tp_plan"], "Set tensor_parallel_plan=auto.")
            plan.give(COMPONENT, "tensor_parallel_plan", "auto")
            plan.ignore("inference enable_fp8_training", "the plan is the same for every use")
            plan.rest()
        else:
            plan.refuse_code_for_torchtune(COMPONENT, named, "Set tensor_parallel_plan=auto.")
            top.out.put("tensor_parallel_plan", plan.node)


def _layout(top: TorchtuneSection) -> None:
    translate_plan(top)
    top.ignore(_SHARDING_HINTS, "the layout alone decides how the model and the loss are split", unless=[False])
    top.ignore("fsdp", "no recipe of torchtune's reads it either; the key is fsdp_cpu_offload")
    top.ignore("low_cpu_ram", "weights are always read a tensor at a time", unless=[False])
    top.ignore("activation_offloading_use_streams", "offloading chooses its own streams")
    if top.value("fp8_recipe_name", str, "tensorwise") != "tensorwise":
        top.differs("fp8_recipe_name", "float8 has one recipe here, whose scales do not depend on the layout")

    compile = top.value("compile", bool | Literal["auto"] | dict[str, bool], False)
    if isinstance(compile, dict):
        compile = compile.get("model", True)
        top.differs("compile", "the blocks and the loss are compiled together or not at all, as compile.model says")
    top.give("compile", "compile", compile)

    mode = top.value("ac_mode", Literal["selective", "full"])
    if mode and not top.value("enable_activation_checkpointing", bool):
        top.give("ac_mode", "enable_activation_checkpointing", mode == "full" or "selective")
    elif mode:
        top.give("enable_activation_checkpointing", "enable_activation_checkpointing", True)
    top.ignore("ac_option", "selective checkpointing takes every second block", unless=[2])
