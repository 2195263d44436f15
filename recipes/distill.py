"""Teach a model a teacher's predictions (distillation), in full or with LoRA, on any parallel layout.

    tune run --nproc_per_node 2 distill --config llama1b_distill

To change it, take a copy: `tune cp distill my_recipe.py`. A step that is switched off does nothing.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Everything that can be refused is checked before a weight is read.
    layout = tuner.check_layout(cfg, tuner.world_size())
    source = tuner.find_model(cfg.model)
    tp_plan = tuner.check_tp_plan(cfg, source.architecture, layout)
    data = tuner.prepare_data(cfg, source)
    teacher_source = tuner.find_teacher(cfg, data, layout)  # it must read the same tokens
    output = tuner.claim_output(cfg, source, data, teacher=teacher_source)

    with output, tuner.open_mesh(layout, cfg) as mesh:
        model = tuner.build_meta_model(source, vocab_size=data.vocab_size)
        # Change the student here: it is still whole, and takes no memory.
        tuner.apply_transforms(model, cfg, data)  # before sharding, so that what they add is sharded too
        stages = tuner.split_pipeline(model, mesh, trained_share=data.trained_share)
        tuner.apply_tensor_parallel(stages, mesh, tp_plan)
        tuner.apply_context_parallel(stages, mesh)
        tuner.apply_activation_checkpointing(stages, cfg)
        tuner.apply_compile(stages, cfg)
        tuner.apply_fsdp(stages, mesh, cfg)
        tuner.load_weights(stages, source, mesh, seed=cfg.seed)  # rank 0 reads; each rank keeps its share
        optimizer = tuner.build_optimizer(stages, cfg)
        teacher = tuner.load_teacher(teacher_source, mesh, cfg)  # frozen, and sharded as the student is

        # Not the global rank: the ranks of one TP, CP or pipeline group need the same rows.
        sampler = tuner.Sampler(data, cfg, dp_rank=mesh.dp_rank, dp_size=mesh.dp_size)
        # The engine runs the teacher just ahead of the student; the loss makes the logits of both a chunk at a time.
        engine = tuner.Engine(stages, tuner.DistillationLoss(teacher, cfg), optimizer, mesh, cfg, teacher=teacher)

        with tuner.Run(cfg, engine, sampler, output) as run:  # resumes from the last whole checkpoint
            for micro_batches in run.steps():
                loss = engine.forward_backward(micro_batches)
                grad_norm = engine.update_weights()
                run.finish_step(loss=loss, grad_norm=grad_norm)  # logs; validates and saves when due
            run.export()
