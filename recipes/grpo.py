"""Teach a model from rewards on its own completions (GRPO), in full or with LoRA, on any parallel layout.

    tune run --nproc_per_node 2 grpo --config llama1b_grpo

To change it, take a copy: `tune cp grpo my_recipe.py`. A step that is switched off does nothing.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Everything that can be refused is checked before a weight is read.
    layout = tuner.check_layout(cfg, tuner.world_size())
    source = tuner.find_model(cfg.model)
    tp_plan = tuner.check_tp_plan(cfg, source.architecture, layout)
    data = tuner.prepare_prompts(cfg, source)  # a row is a prompt, with columns for the rewards
    rewards = tuner.load_rewards(cfg, data)
    teacher_source = tuner.find_teacher(cfg, data, layout) if cfg.teacher else None  # on-policy distillation
    output = tuner.claim_output(cfg, source, data, teacher=teacher_source)

    with output, tuner.open_mesh(layout, cfg) as mesh:
        model = tuner.build_meta_model(source, vocab_size=data.vocab_size)
        # Change the model here: it is still whole, and takes no memory.
        tuner.apply_transforms(model, cfg, data)  # before sharding, so that what they add is sharded too
        stages = tuner.split_pipeline(model, mesh, trained_share=data.trained_share)
        tuner.apply_tensor_parallel(stages, mesh, tp_plan)
        tuner.apply_context_parallel(stages, mesh)
        tuner.apply_activation_checkpointing(stages, cfg)
        tuner.apply_compile(stages, cfg)
        tuner.apply_fsdp(stages, mesh, cfg)
        tuner.load_weights(stages, source, mesh, seed=cfg.seed)  # rank 0 reads; each rank keeps its share
        optimizer = tuner.build_optimizer(stages, cfg)
        teacher = tuner.load_teacher(teacher_source, mesh, cfg) if teacher_source else None

        # With grpo.beta, the reference is the model as it is now.
        rollouts = tuner.Rollouts(data, cfg, stages, rewards)
        engine = tuner.Engine(stages, tuner.GRPOLoss(cfg, teacher), optimizer, mesh, cfg, teacher=teacher)

        with tuner.Run(cfg, engine, rollouts, output) as run:  # resumes from the last whole checkpoint
            for micro_batches in run.steps():  # samples from the live weights, and scores the completions
                loss = engine.forward_backward(micro_batches)
                grad_norm = engine.update_weights()
                run.finish_step(loss=loss, grad_norm=grad_norm)  # logs the rewards too; validates and saves when due
            run.export()
