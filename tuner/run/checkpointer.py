"""What a run saves and exports, and when a save is due."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from tuner.checkpoint import checkpoint_format
from tuner.checkpoint.adapters import ADAPTER
from tuner.checkpoint.async_writer import AsyncWriter, SaveJob
from tuner.checkpoint.export import MODEL_FILES, Export, export_model
from tuner.checkpoint.model_files import model_files
from tuner.checkpoint.state_dict import optimizer_class, restore_optimizer, restore_weights, take_snapshot
from tuner.core import atomic_files, ranks
from tuner.run.output import disk_space
from tuner.run.output.claim import Output
from tuner.run.output.run_folder import RECORD_KEY, STAMP
from tuner.run.publish.model_card import Card
from tuner.run.step_source import StepSource
from tuner.training.engine import Engine

log = logging.getLogger("tuner")

METRICS = "logs/metrics.jsonl"  # within a checkpoint


class Checkpointer:
    """Every method that reads or writes is collective."""

    def __init__(
        self, engine: Engine, output: Output, step_source: StepSource, losses_at: Callable[[int], dict[str, Any]]
    ) -> None:
        self._cfg, self._folder, self._start = output.cfg, output.folder, output.start
        self._engine, self._stages = engine, engine.stages
        self._step_source, self._losses_at = step_source, losses_at
        adaptation = self._stages[0].provenance.adaptation
        self._has_adapter = bool(adaptation and adaptation.stands_alone)
        self._card = Card(output, step_source.data, adaptation)
        self._background = self._cold = output.saves_in_background
        self._layout = str(engine.mesh.layout)
        self._export = Export(
            files=model_files(
                self._stages.config, self._stages.source.generation_config, step_source.data.tokenizer_files
            ),
            names=self._stages.exported_names,
            dtype=disk_space.export_dtype(self._cfg, self._stages.architecture),
            shard_gib=self._cfg.export_shard_gib,
        )
        self._saved_at = time.monotonic()
        self._saved_step = self._start.step
        self._whole: SimpleQueue[Path] = SimpleQueue()  # filled on rank 0, by the writer's thread
        self._uploader = output.uploader
        self._discard = self._uploader.discard if self._uploader else checkpoint_format.discard
        self.writer = AsyncWriter()
        self.latest = self._start.checkpoint.folder if self._start.checkpoint else None
        best = self._start.best if disk_space.keeps_best(self._cfg) else None
        self.best_step: int | None = best.step if best else None
        self.best_loss: float = best.manifest["val_loss"] if best else float("inf")

    def restore(self) -> None:
        if checkpoint := self._start.checkpoint:
            ranks.on_every_rank(lambda: restore_weights(checkpoint, self._stages))
            ranks.on_every_rank(lambda: restore_optimizer(checkpoint, self._stages, self._engine.optimizer))
            if self._engine.balancer:
                self._engine.balancer.restore(checkpoint.manifest)

    def check_optimizer(self) -> None:
        """Refuse state that cannot be saved as soon as it exists, and not at the first save."""
        if disk_space.saves_periodically(self._cfg) or self._cfg.save_at_end:
            ranks.on_every_rank(lambda: take_snapshot(self._stages, self._engine.optimizer))

    def due(self, step: int, in_seconds: float = 0.0) -> bool:
        """By this rank's clock."""
        every, minutes = self._cfg.save_every_n_steps, self._cfg.save_every_n_minutes
        by_step = every and step // every > self._saved_step // every
        return bool(by_step or (minutes and time.monotonic() + in_seconds - self._saved_at >= 60 * minutes))

    def look_ahead(self, next_step: int, step_seconds: float) -> None:
        """Take the memory for a background save only once one is near, since a short run makes none."""
        if self._cold and self.due(next_step, in_seconds=2 * step_seconds):
            self._cold = False
            self.writer.warm_up(take_snapshot(self._stages, self._engine.optimizer))

    def save(self, step: int, progress: dict[str, Any], files: dict[str, bytes], *, wait: bool) -> None:
        """Save the training with those small files, unless this step is saved already."""
        if self.has_saved(step):
            self.writer.wait()
            return
        folder, optimizer = checkpoint_format.step_folder(self._folder.checkpoints, step), self._engine.optimizer
        origin = self._start.record["origin"]

        def when_whole() -> None:
            if not progress["skipped_in_a_row"]:  # or weights that are in doubt would displace good ones
                keep, spared = self._cfg.keep_last_n_checkpoints, [origin["id"]] if origin else []
                for older in checkpoint_format.outdated(folder.parent, keep, spared):
                    self._discard(older)
            log.info(f"Saved {folder}.")
            self._whole.put(folder)
            if self._uploader:
                self._uploader.wake()

        manifest = {
            "step": step,
            **progress,
            **(self._engine.balancer.state() if self._engine.balancer else {}),
            "identity": self._start.record["identity"],
            "optimizer": {"class": optimizer_class(optimizer), "layout": self._layout},
            **self._export.describe(self._stages),
        }
        snapshot = ranks.on_every_rank(lambda: take_snapshot(self._stages, optimizer))
        job = SaveJob(folder, snapshot, manifest, {**self._model_files(step), **files}, when_whole)
        self.writer.save(job, background=self._background and not wait)
        self.latest, self._saved_step, self._saved_at = folder, step, time.monotonic()

    def take_whole(self) -> list[Path]:
        """The checkpoints that became whole since the last call, and have not been pruned since. Not collective."""
        folders = [self._whole.get() for _ in range(self._whole.qsize())]
        return [folder for folder in folders if folder.exists()]

    def has_saved(self, step: int) -> bool:
        return step == self._saved_step

    def last_good(self) -> Path | None:
        """The newest checkpoint that did not follow a skipped step."""
        saved = [*filter(None, [self.latest]), *checkpoint_format.list_steps(self._folder.checkpoints).values()]
        return next(
            (at for at in saved if not atomic_files.read_json(at / checkpoint_format.MANIFEST).get("skipped_in_a_row")),
            None,
        )

    def offer_as_best(self, step: int, val_loss: float) -> None:
        """Keep the weights if none validated better. They are exported once, at the end."""
        if not disk_space.keeps_best(self._cfg) or not val_loss < self.best_loss:
            return
        self.writer.wait()
        parent = self._folder.best_weights
        folder = checkpoint_format.step_folder(parent, step)

        def drop_others() -> None:
            for other in checkpoint_format.list_steps(parent).values():
                if other != folder and not self._discard(other):
                    self._folder.set_aside(other, f"best_weights_{other.name}")

        if step == self.best_step:  # a repeated step, which a new schedule or a GPU's rounding made better
            ranks.on_rank_zero(lambda: self._folder.set_aside(folder, f"best_weights_{folder.name}"))
        manifest = {"step": step, "val_loss": val_loss, **self._export.describe(self._stages)}
        job = SaveJob(folder, take_snapshot(self._stages), manifest, self._model_files(step), drop_others)
        self.writer.save(job, background=self._background)
        self.best_step, self.best_loss = step, val_loss

    def best_scores(self) -> dict[str, Any]:
        return {} if self.best_step is None else {"best_step": self.best_step, "best_val_loss": self.best_loss}

    def restore_best(self) -> None:
        assert self.best_step is not None
        best = checkpoint_format.open_checkpoint(
            checkpoint_format.step_folder(self._folder.best_weights, self.best_step)
        )
        ranks.on_every_rank(lambda: restore_weights(best, self._stages))

    def export(self, destination: Path, step: int) -> None:
        """Export the weights that the model holds now."""
        self._export_once(destination, step, {}, adapter_on_top=False)

    def export_epoch(self, step: int) -> None:
        self.writer.wait()
        destination = self._folder.epoch_export(self._step_source.epoch(step))
        # A step that is repeated in a run of another length has another learning rate.
        self._export_once(destination, step, {"total_steps": self._step_source.total_steps}, self._has_adapter)
        log.info(f"Exported {destination}.")

    def _export_once(self, destination: Path, step: int, more: dict[str, int], adapter_on_top: bool) -> None:
        """Unless a killed launch got that far."""
        stamp = {"run": self._start.record[RECORD_KEY], "step": step, "dtype": self._export.dtype, **more}
        if ranks.on_rank_zero(lambda: atomic_files.read_json(destination / STAMP)) != stamp:
            stamps = dict.fromkeys(
                [STAMP, f"{ADAPTER}/{STAMP}"] if adapter_on_top else [STAMP], atomic_files.json_bytes(stamp)
            )
            export = replace(self._export, files=self._files(step) | stamps, adapter_on_top=adapter_on_top)
            export_model(self._stages, destination, export, lambda: self._folder.set_export_aside(destination))

    def _files(self, step: int) -> dict[str, bytes]:
        return {**self._export.files, **self._card.files(step, self._step_source.epoch(step), self._losses_at(step))}

    def _model_files(self, step: int) -> dict[str, bytes]:
        return {f"{MODEL_FILES}/{name}": content for name, content in self._files(step).items()}
