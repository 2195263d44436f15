"""Loggers, the profiler and the keys for saving."""

from pathlib import Path

from tuner.compat.sections import COMPONENT, TorchtuneSection
from tuner.config.keys import keys_of
from tuner.config.schema.run import MetricLoggerConfig

_LOGGERS = ["DiskLogger", "StdoutLogger", "TensorBoardLogger", "WandBLogger", "MLFlowLogger", "CometLogger"]
_TRACE_OPTIONS = {"record_shapes": True, "profile_memory": False, "with_stack": False}


def translate_reporting(top: TorchtuneSection) -> None:
    if logger := top.section("metric_logger"):
        if COMPONENT in logger.left:
            _logger(logger)
        logger.pass_on("metric_logger", keys_of(MetricLoggerConfig))
    if profiler := top.section("profiler"):
        _profiler(profiler)
    top.carry("log_every_n_steps", "log_every_n_steps", int)
    top.ignore("log_peak_memory_stats", "peak memory is always logged", unless=[True])
    if top.carry("save_every_n_steps", "save_every_n_steps", int):
        top.differs("save_every_n_steps", "it saves checkpoints/step_N, of which `tune export` makes a model's folder")
    top.carry("enable_async_checkpointing", "save_in_background", bool)
    top.ignore("resize_token_embeddings", "the embedding grows to hold the tokenizer, and never shrinks")
    top.ignore("epochs_to_save save_last_epoch_only", "every epoch is exported", unless=[False, "all"])


def _logger(logger: TorchtuneSection) -> None:
    kind = logger.component(_LOGGERS, "Every run writes logs/metrics.jsonl, which your own code can read.")
    output = logger.out.tree.value.get("output_dir")
    logs = Path(output.value if output else "", "logs")
    logger.ignore("log_dir", f"logs are written to {logs}", unless=[str(logs), f"{logs}/"])
    if kind == "TensorBoardLogger":
        logger.give(COMPONENT, "metric_logger.name", "tensorboard")
        logger.ignore("organize_logs", "every launch of a run continues one record")
    elif kind == "WandBLogger":
        logger.give(COMPONENT, "metric_logger.name", "wandb")
        logger.carry("project", "metric_logger.project", str, "torchtune")
        logger.carry("name", "metric_logger.run_name", str)
        for key in list(logger.left):  # torchtune hands every other key to wandb.init
            if node := logger.take(key):
                logger.out.put(f"metric_logger.wandb_options.{key}", node)
    elif kind == "MLFlowLogger":
        logger.give(COMPONENT, "metric_logger.name", "mlflow")
        logger.carry("experiment_name", "metric_logger.project", str)
        logger.ignore("run_id", "every launch of a run continues that run's own record")
    elif kind == "CometLogger":
        logger.ignore(" ".join(logger.left), "nothing is sent to Comet")
        logger.differs(COMPONENT, "tune does not log to Comet; the metrics are in logs/metrics.jsonl")
    elif kind == "StdoutLogger":
        logger.differs(COMPONENT, "progress goes to standard error, and the metrics to logs/metrics.jsonl")
    else:
        logger.ignore("filename", "the metrics are in logs/metrics.jsonl")


def _profiler(profiler: TorchtuneSection) -> None:
    if COMPONENT in profiler.left:
        profiler.component(["setup_torch_profiler"], "Name torchtune.training.setup_torch_profiler.")
    if not profiler.value("enabled", bool):  # as in torchtune, none of its other keys is then read
        return
    waiting = profiler.value("wait_steps", int, 5) + profiler.value("warmup_steps", int, 5)
    profiler.give("wait_steps", "profiler.wait_steps", waiting)
    profiler.carry("active_steps", "profiler.active_steps", int, 2)
    for key, default in _TRACE_OPTIONS.items():
        profiler.carry(key, f"profiler.{key}", bool, default)
    profiler.ignore("output_dir", "traces are written inside the run's folder")
    profiler.ignore("cpu cuda xpu", "the CPU and the run's device are both traced", unless=[True])
    profiler.ignore("with_flops", "FLOPs are not estimated", unless=[False])
    profiler.ignore("num_cycles", "each launch is traced once", unless=[1])
    profiler.rest()
