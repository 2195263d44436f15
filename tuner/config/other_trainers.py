"""What TRL's, peft's and axolotl's settings are called here. No spelling distance would find these."""

# By our key, with an example where the value differs too.
_THEIR_NAMES = {
    "model.path": "model_name_or_path base_model",
    "model.revision": "model_revision revision_of_model",
    "dataset.path": "dataset_name datasets train_dataset",
    "dataset.name": "dataset_config",
    "dataset.split": "dataset_train_split",
    "dataset.column_map={text: COLUMN}": "dataset_text_field",
    "dataset.transform": "formatting_func",
    "dataset.packed": "packing sample_packing",
    "dataset.train_on_input": "train_on_inputs",
    "dataset.system_prompt": "default_system_message",
    "dataset_val.path": "eval_dataset test_datasets",
    "dataset_val.split": "dataset_test_split",
    "dataset_val.fraction": "val_set_size",
    "tokenizer.path": "tokenizer_config processing_class",
    "tokenizer.max_seq_len": "max_length max_seq_length sequence_len",
    "tokenizer.chat_template": "chat_template chat_template_path chat_template_jinja",
    "tokenizer.add_tokens": "special_tokens tokens",
    "optimizer._component_": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.betas=[BETA1,BETA2]": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "lr_scheduler.name": "lr_scheduler_type",
    "lr_scheduler.warmup_steps": "warmup_steps",
    "lr_scheduler.warmup_steps=STEPS": "warmup_ratio",
    "clip_grad_norm": "max_grad_norm",
    "epochs": "num_train_epochs num_epochs",
    "batch_size": "per_device_train_batch_size micro_batch_size",
    "drop_last": "dataloader_drop_last",
    "seed": "data_seed",
    "dtype=mixed": "bf16 fp16",
    "dtype": "torch_dtype",
    "device=cpu": "use_cpu",
    "compile": "torch_compile",
    "enable_fp8_training": "fp8",
    "enable_activation_checkpointing": "gradient_checkpointing",
    "enable_activation_offloading": "activation_offloading",
    "lora.rank": "lora_r r use_peft adapter peft_config",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.targets": "lora_target_modules lora_target_parameters target_modules",
    "lora.targets=all-linear": "lora_target_linear",
    "lora.use_dora": "use_dora peft_use_dora",
    "lora.quantize_base": "load_in_4bit",
    "lora.adapter": "lora_model_dir",
    "moe.aux_loss_coef": "router_aux_loss_coef",
    "vision.train": "freeze_vision_tower freeze_multi_modal_projector freeze_mm_modules",
    "vision.processor": "image_size max_pixels min_pixels image_max_pixels",
    "dataset.image_dir": "image_folder media_dir",
    "dpo.beta": "rl_beta dpo_beta orpo_alpha",
    "dpo.label_smoothing": "label_smoothing dpo_label_smoothing",
    "dpo.simpo_gamma": "simpo_gamma",
    "dpo.desirable_weight": "desirable_weight kto_desirable_weight",
    "dpo.undesirable_weight": "undesirable_weight kto_undesirable_weight",
    "dpo.loss or grpo.loss": "loss_type rl",
    "dpo.beta or grpo.beta": "beta",
    "teacher.path": "teacher_model_name_or_path",
    "grpo.rewards": "reward_funcs trl",
    "grpo.reward_weights": "reward_weights",
    "grpo.scale_rewards": "scale_rewards",
    "grpo.group_size": "num_generations",
    "grpo.max_new_tokens": "max_completion_length",
    "grpo.iterations": "num_iterations",
    "grpo.clip": "epsilon",
    "grpo.clip_high": "epsilon_high",
    "grpo.loss=gspo": "importance_sampling_level",
    "grpo.max_turns": "max_tool_calling_iterations",
    "grpo.log_rollouts": "log_completions num_completions_to_print",
    "data_parallel_shard_dim": "fsdp fsdp_config deepspeed dp_shard_size",
    "data_parallel_replicate_dim": "dp_replicate_size",
    "tensor_parallel_dim": "tensor_parallel_size",
    "context_parallel_dim": "context_parallel_size sequence_parallel_degree",
    "expert_parallel_dim": "expert_parallel_size",
    "save_every_n_steps": "save_steps save_strategy saves_per_epoch",
    "keep_last_n_checkpoints": "save_total_limit",
    "run_val_every_n_steps": "eval_steps eval_strategy evals_per_epoch",
    "save_best": "load_best_model_at_end",
    "log_every_n_steps": "logging_steps",
    "metric_logger.name": "report_to use_tensorboard use_wandb use_mlflow",
    "metric_logger.project": "wandb_project",
    "metric_logger.run_name": "wandb_name",
}
OUR_KEYS = {name: key for key, names in _THEIR_NAMES.items() for name in names.split()}

_WHY_NO_KEY = {
    "a conversation's loss covers only the assistant's turns, unless dataset.train_on_input is true": (
        "assistant_only_loss completion_only_loss"
    ),
    "the model's own files name its classes": "model_type tokenizer_type",
    "QLoRA has 4 bits only, with lora.quantize_base": "load_in_8bit",
    "tune chooses the attention kernel": "attn_implementation flash_attention sdp_attention",
    "the fused kernels and the chunked loss are built in": "use_liger_kernel cut_cross_entropy",
    "rows are never padded": "padding_free pad_to_sequence_len pad_to_multiple_of group_by_length",
    "held-out rows are batched as training rows are": "per_device_eval_batch_size eval_batch_size",
    "rows are tokenised on all cores, and cached": "dataset_num_proc dataloader_num_workers dataset_prepared_path",
    "the reference model's scores are always computed first": "precompute_ref_log_probs",
    "SimPO has no cross-entropy term, as with cpo_alpha 0; dpo.loss=orpo has one": "cpo_alpha",
    "GRPO samples from the model in training, with no server": "use_vllm vllm_mode",
    "a launch continues from its last checkpoint by default": "auto_resume_from_checkpoints",
    "`tune push` uploads the finished model": "push_to_hub hub_model_id",
}
NO_KEY = {name: reason for reason, names in _WHY_NO_KEY.items() for name in names.split()}

_THEIR_OPTIMIZERS = {
    "torch.optim.AdamW": "adamw adamw_torch adamw_torch_fused paged_adamw_32bit",
    "torchao.optim.AdamW8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit",
    "torchao.optim.AdamW4bit": "adamw_torch_4bit",
    "torch.optim.Muon": "muon",
}
OUR_OPTIMIZERS = {name: ours for ours, names in _THEIR_OPTIMIZERS.items() for name in names.split()}


def is_theirs(name: str) -> bool:
    return name in OUR_KEYS or name in NO_KEY


def advice_for(name: str) -> str:
    return f"Did you mean {OUR_KEYS[name]}?" if name in OUR_KEYS else f"Remove it: {NO_KEY[name]}."


def describe_all(names: list[str]) -> str:
    """For a whole config of theirs, so that it is mended at once and not a key at a time."""
    width = max(map(len, names))
    lines = [f"  {name:<{width}}  {OUR_KEYS.get(name) or f'(remove it: {NO_KEY[name]})'}" for name in names]
    return "\n".join(["It has more keys of TRL's or axolotl's, which tune calls:", *lines])
