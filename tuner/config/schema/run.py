"""Keys that say where a run writes, and when it saves, validates and reports."""

from typing import Any, Literal

from tuner.config.schema.fields import setting
from tuner.config.schema.settings import Settings, section

Tracker = Literal["tensorboard", "wandb", "mlflow"]


@section
class MetricLoggerConfig(Settings):
    name: Tracker | list[Tracker] = setting(doc="Where metrics go besides metrics.jsonl: one name, or a list.")
    project: str | None = setting(None, doc="The W&B project or MLflow experiment. Unset: `tune`.")
    run_name: str | None = setting(None, doc="The run's name in W&B or MLflow. Unset: the name of `output_dir`.")
    wandb_options: dict[str, Any] = setting(
        factory=dict, doc="Further arguments of `wandb.init`, such as `entity`, `group`, `tags` and `mode`."
    )
    tracking_uri: str | None = setting(None, doc="The MLflow server. Unset: `MLFLOW_TRACKING_URI`, or logs/mlflow.")

    @property
    def names(self) -> list[Tracker]:
        return list(dict.fromkeys(self.name)) if isinstance(self.name, list) else [self.name]


@section
class ProfilerConfig(Settings):
    enabled: bool = setting(True, doc="Any `profiler` key turns the torch profiler on, unless this is false.")
    wait_steps: int = setting(2, doc="Steps to skip after each launch, before recording.", minimum=0)
    active_steps: int = setting(2, doc="Steps to record.", minimum=1)
    record_shapes: bool = setting(False, doc="Record the shapes of each operator's inputs.")
    profile_memory: bool = setting(False, doc="Record allocations.")
    with_stack: bool = setting(False, doc="Record Python stacks.")


@section
class RunKeys:
    output_dir: str | None = setting(
        None, doc="Folder for the logs, checkpoints and export. A training needs it.", trains=False
    )
    sync_to: str | None = setting(
        None,
        doc="A URL such as `s3://bucket/run`, to which checkpoints, logs and exports are copied in the background. A "
        "launch with an empty `output_dir` restores the run from there.",
        trains=False,
    )
    resume_from_checkpoint: bool | Literal["auto"] | str = setting(
        "auto",
        doc="`auto` continues from the newest whole checkpoint, if there is one. True refuses to start without one, "
        "and false refuses a used folder. The path of a checkpoint continues from there, even with changed settings.",
        trains=False,
    )
    save_every_n_steps: int | None = setting(None, doc="Save at each multiple of this step.", minimum=1, trains=False)
    save_every_n_minutes: float | None = setting(
        30.0, doc="Save when the last save is this old; null turns that off.", above=0, trains=False
    )
    save_at_end: bool = setting(
        True, doc="Save after the last step too, so that the run can be made longer.", trains=False
    )
    save_in_background: bool = setting(
        True, doc="Copy the state to host memory, and write it while training goes on.", trains=False
    )
    keep_last_n_checkpoints: int | None = setting(
        2, doc="Checkpoints to keep; null keeps them all.", minimum=1, trains=False
    )
    export_every_epoch: bool = setting(
        False,
        doc="Also export at the end of each epoch, to epoch_N/, with N counted from 0. With LoRA that is the adapter, "
        "and the merged model is in epoch_N/merged/.",
        trains=False,
    )
    export_shard_gib: float = setting(
        5.0, doc="Size at which exported weights start a new file.", above=0, trains=False
    )
    run_val_every_n_steps: int | None = setting(
        None,
        doc="Score `dataset_val` at each multiple of this step, as well as before and after training.",
        minimum=1,
        trains=False,
    )
    save_best: bool = setting(
        True, doc="With `run_val_every_n_steps`, export the weights that validated best to best/.", trains=False
    )
    early_stopping_patience: int | None = setting(
        None, doc="End the run after this many validations in a row without an improvement.", minimum=1, trains=False
    )
    early_stopping_min_delta: float = setting(
        0.0, doc="The validation loss must fall by more than this to count as an improvement.", minimum=0, trains=False
    )
    max_skipped_steps: int = setting(
        3,
        doc="The run fails after this many steps in a row with a non-finite loss or gradient.",
        minimum=1,
        trains=False,
    )
    max_time: float | str | None = setting(
        None, doc="Save and stop before a launch has lasted this long: seconds, `90m`, `4h` or `3:50:00`.", trains=False
    )
    step_timeout: float | str | None = setting(
        "30m",
        doc="End the job as hung when a step takes this long, or a validation, save or export ten times as long. "
        "Written like `max_time`; null waits for ever.",
        trains=False,
    )
    log_every_n_steps: int = setting(
        1, doc="Steps between lines of progress, and between points sent to `metric_logger`.", minimum=1, trains=False
    )
    metric_logger: MetricLoggerConfig | None = setting(
        None, doc="TensorBoard, Weights & Biases or MLflow.", trains=False
    )
    profiler: ProfilerConfig | None = setting(None, doc="Write a trace of a few steps for each rank.", trains=False)
