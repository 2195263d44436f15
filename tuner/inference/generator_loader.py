"""Loading a model to generate with, on any number of processes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tuner.assembly.build import build_meta_model, load_weights
from tuner.assembly.parallelize import parallelize
from tuner.config.saved_adapter import KEY_PREFIX, SavedAdapter
from tuner.core.images import is_vision_name
from tuner.core.out_of_memory import failed_allocation
from tuner.errors import RunError
from tuner.generation.generator import Generator
from tuner.generation.sampling import Sampling
from tuner.inference.generator_source import GeneratorSource, overrides_processor
from tuner.parallel.process_groups import open_mesh
from tuner.transforms import adapt

log = logging.getLogger("tuner")


@contextmanager
def open_generator(source: GeneratorSource, *, images: bool = False) -> Iterator[Generator]:
    """Build, shard and load a model to generate with. Use it in a `with` statement, on every rank.

    Each tensor-parallel group holds a copy of the model, and answers its share of the prompts.

    Args:
        source: From `find_generator`. Its config gives the layout and the sampling settings.
        images: Load the vision tower, for prompts with images. If `read_prompts` found any, it is loaded anyway.

    Yields:
        The generator.

    Raises:
        RunError: The model ran out of memory.
    """
    cfg, images = source.cfg, images or source.encoder.has_met_images
    if overrides_processor(cfg) and not images:
        log.warning(f"{cfg.vision.describe('processor')}, which has no effect: no prompt has an image.")
    try:
        with open_mesh(source.layout, cfg) as mesh:
            model = build_meta_model(source.source, vocab_size=source.encoder.vocab_size)
            if images or _adapts_tower(source):
                model.add_tower()
            if source.lora:
                with _without_notices():  # they speak of training
                    adapt(model, source.lora, cfg.dtype)
            stages = parallelize(model, mesh, cfg, source.tp_plan, "generating")
            load_weights(stages, source.source, mesh, seed=cfg.seed)
            yield Generator(stages, source, Sampling(cfg.temperature, cfg.top_k, cfg.top_p, cfg.seed))
    except (RuntimeError, MemoryError) as error:
        if not failed_allocation(error):
            raise
        raise RunError(
            f"{source.name} ran out of memory.\nLower batch_size or max_new_tokens, or split the model over more "
            "devices with --nproc_per_node N tensor_parallel_dim=N."
        ) from error


def _adapts_tower(source: GeneratorSource) -> bool:
    if not (source.lora and source.source.architecture.vision):
        return False
    return any(is_vision_name(key.removeprefix(KEY_PREFIX)) for key in SavedAdapter(source.lora).shapes)


@contextmanager
def _without_notices() -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
