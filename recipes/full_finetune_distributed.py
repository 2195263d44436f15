"""Finetune every weight of a model, on one process or on any parallel layout.

    tune run --nproc_per_node 8 full_finetune_distributed --config llama70b_tp2

To change it, take a copy: `tune cp full_finetune_distributed my_recipe.py`. A step that is switched off does nothing.
"""

import tuner


def main(cfg: tuner.Config) -> None:
    # Everything that can be refused is checked before a weight is read.
    layout = tuner.check_layout(cfg, tuner.world_size())
    source = tuner.find_model(cfg.model)
    tp_plan = tuner.check_tp_plan(cfg, source.architecture, layout)
    data = tuner.prepare_data(cfg, source)
    output = tuner.claim_output(cfg, source, data)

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

        # Not the global rank: the ranks of one TP, CP or pipeline group need the same rows.
        sampler = tuner.Sampler(data, cfg, dp_rank=mesh.dp_rank, dp_size=mesh.dp_size)
        engine = tuner.Engine(stages, tuner.NextTokenLoss(), optimizer, mesh, cfg)

        with tuner.Run(cfg, engine, sampler, output) as run:  # resumes from the last whole checkpoint
            for micro_batches in run.steps():
                loss = engine.forward_backward(micro_batches)
                grad_norm = engine.update_weights()
                run.finish_step(loss=loss, grad_norm=grad_norm)  # logs; validates and saves when due
            run.export()
