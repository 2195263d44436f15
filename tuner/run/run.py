"""A run: the steps in order, with their metrics, validations, saves and stops, and the export at the end."""

import logging
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, update_wrapper
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, SupportsFloat

from tuner.checkpoint.dcp_chunks import quiet_without_group
from tuner.config import Config
from tuner.config.run_checks import seconds
from tuner.core import atomic_files, ranks
from tuner.core.batch import Batch
from tuner.core.seam import Seam, combined
from tuner.errors import RunError, Stopped, UserError, stopped_without_progress
from tuner.generation.generator import Answer, Generator, PromptedModel
from tuner.generation.live_model import describe_live_model
from tuner.generation.prompt import Prompt
from tuner.generation.sampling import Sampling
from tuner.optim.update_compilation import compile_update_for_length
from tuner.parallel.compilation import compile_for_length
from tuner.run.checkpointer import METRICS, Checkpointer
from tuner.run.metrics.history import MEMORY_KEYS, History, Line, finite
from tuner.run.metrics.profiler import Profiler
from tuner.run.metrics.progress import Progress, objective_metrics, rollout_metrics
from tuner.run.metrics.step_line import step_line
from tuner.run.metrics.summary import describe_run, summarise
from tuner.run.output.claim import Output
from tuner.run.publish.model_card import record_losses
from tuner.run.signals import OUT_OF_TIME, Interrupted, StopRequest
from tuner.run.skipped_steps import SkippedSteps
from tuner.run.step_source import RolloutSource, StepSource, StepUnavailable
from tuner.run.stopwatch import Stopwatch, Work
from tuner.run.validation import Validations
from tuner.run.watchdog import Watchdog
from tuner.training.engine import Engine
from tuner.training.prefix_sharing import limit_sharing

log = logging.getLogger("tuner")

_LAST_SAVE_PATIENCE = 30.0  # seconds that a failing rank waits for a save, which the others may never have begun


class Run:
    """The training loop's bookkeeping: steps, metrics, validation, checkpoints, stop signals and the export.

    Use it in a `with` statement. Entering it resumes from the checkpoint that `claim_output` chose. Every rank calls
    `steps`, `finish_step`, `generate` and `export`.

    Args:
        cfg: The config.
        engine: The engine that trains each step.
        sampler: The source of each step's micro-batches, usually a `Sampler` or `Rollouts`.
        output: From `claim_output`.
    """

    def __init__(self, cfg: Config, engine: Engine, sampler: StepSource, output: Output) -> None:
        self.step = output.start.step
        """The step in progress, from 1; between steps, the last one done."""
        self._cfg, self._engine, self._source, self._output = cfg, engine, sampler, output
        self._folder = output.folder
        self._rollouts = sampler if isinstance(sampler, RolloutSource) else None
        self._validates_by_reward = bool(self._rollouts and cfg.grpo and cfg.grpo.rewards)
        # Where only its rows made a copied recipe DPO, it built its optimizer before DPO's default rate applied.
        if output.cfg.dpo and not cfg.dpo and output.cfg.optimizer.lr != cfg.optimizer.lr:
            engine.change_peak_lr(output.cfg.optimizer.lr)
        limit_sharing(sampler.batcher, sampler.data, engine.stages, engine.teacher.stages if engine.teacher else None)
        checkpoint = output.start.checkpoint
        earlier = (checkpoint.folder / METRICS).read_bytes() if checkpoint and ranks.rank() == 0 else b""
        self._history = History(self._folder.metrics, earlier)
        self._validations = Validations(cfg)
        self._skipped = SkippedSteps(cfg, engine, sampler, lambda: self._checkpointer.last_good())
        if checkpoint:
            saved = checkpoint.manifest
            sampler.resume(self.step, saved["position"])
            self._skipped.in_a_row = saved["skipped_in_a_row"]
            if saved["identity"]["data"].get("val") == sampler.data.fingerprint.get("val"):
                self._validations.resume(saved["val_losses"], self.step, sampler.total_steps)
        self._checkpointer = Checkpointer(engine, output, sampler, self._losses_at)
        self._stop = StopRequest(seconds(cfg, "max_time"), output.sizes.checkpoint)
        self._watchdog = Watchdog(seconds(cfg, "step_timeout"), cfg.describe("step_timeout"), self._folder.logs)
        self._progress = Progress(self.step, sampler.total_steps)
        self._profiler = Profiler(cfg.profiler, self._folder.logs, self.step, sampler.total_steps)
        # A resumed run that has no step left does not validate again.
        validated = next((line for line in reversed(self._history.lines) if "val_loss" in line), {})
        self._scores = {key: value for key, value in validated.items() if key.startswith("val_") and key != "val_loss"}
        self._in_step = self._updated = self._exported = False
        self._stopwatch = Stopwatch()
        self._early_stop: str | None = None  # this rank's recipe has asked for one, for this reason

    def __new__(cls, *args: Any, **kwargs: Any) -> "Run":
        return super().__new__(combined(cls, RUN_CLASS.current))

    update_wrapper(__new__, __init__, assigned=())  # the class shows that signature; a subclass may have another

    def __enter__(self) -> "Run":
        with ExitStack() as stack:
            stack.enter_context(self._stop.listening())
            stack.enter_context(self._watchdog.running())
            stack.enter_context(quiet_without_group())
            self._engine.stages.applied.add("Run")  # the weights may no longer be the starting ones
            self._checkpointer.restore()
            ranks.on_rank_zero(self._take_over_folder)
            if self._rollouts:
                self._rollouts.begin(self._output)
            stack.enter_context(self._profiler.available())
            self._held = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._held:
            self._progress.close()
            self._watchdog.watch(f"the save of step {self.step}", slow=True)
            if error is None:
                self._checkpointer.writer.wait()
                if not self._exported:
                    if self._cfg.save_at_end and not self._in_step:  # or the training would be lost
                        self._save(wait=True)
                    log.warning("The recipe did not call run.export(), so there is no final/.")
                    ranks.on_rank_zero(lambda: self._write_summary("unexported"))
                return
            with suppress(Exception):  # the first failure is the one to report
                agreed = ranks.world_size() == 1 or isinstance(error, RunError | UserError)
                self._checkpointer.writer.wait(None if agreed else _LAST_SAVE_PATIENCE)
            with suppress(RunError):
                if ranks.rank() == 0:
                    self._write_summary("stopped" if isinstance(error, Stopped) else "failed", error)

    def steps(self) -> Iterator[Sequence[Batch]]:
        """Yield this rank's micro-batches for each step that is left. End every step with `finish_step`."""
        if self._source.data.has_split("val"):
            with self._stopping_on_signal():
                self._validate_before_steps()
        compile_update_for_length(self._engine.optimizer, self._engine.stages, self._cfg, self._source.total_steps)
        self._held.enter_context(self._progress.shown())
        self._stopwatch.start()
        flops = self._engine.stages.flops.per_token * self._source.estimate_tokens()
        while self.step < self._source.total_steps:
            if reason := self._reason_to_stop_early():
                self._progress.close()
                log.info(f"Stopping early, at step {self.step}: {reason}.")
                break
            self.step += 1
            self._watchdog.watch(f"step {self.step}")
            self._profiler.begin_step(self.step)
            self._in_step = True
            compile_for_length(self._engine.stages, self._cfg, self.step, flops)
            self._engine.begin_step(self.step, self._source.total_steps)
            yield self._micro_batches()
            self._require_finished_step()
        self._progress.close()
        self._watchdog.watch(f"the work after step {self.step}", slow=True)

    def finish_step(self, *, loss: SupportsFloat, grad_norm: SupportsFloat, **more_metrics: SupportsFloat) -> Line:
        """Log the step. Then validate, save a checkpoint or stop, if any of those is due.

        Args:
            loss: From `engine.forward_backward`.
            grad_norm: From `engine.update_weights`.
            **more_metrics: Further numbers to log. Rank 0's values are used.

        Returns:
            The step's metrics as a dict, which has `val_loss` if the step was validated.

        Raises:
            UserError: It is called twice in one step, or outside `steps()`.
            RunError: Too many steps in a row had a loss or gradient that is not finite.
        """
        if not self._in_step:
            raise UserError("The recipe called run.finish_step() twice in one step, or outside run.steps().")
        self._in_step = False
        cfg, step, total_steps = self._cfg, self.step, self._source.total_steps
        sampled = self._rollouts.finish_step(step) if self._rollouts else {}
        elapsed = self._stopwatch.end_step()
        line = step_line(step, self._source.epoch(step), self._engine, elapsed, loss, grad_norm, more_metrics, sampled)
        self._profiler.end_step(step)
        self._skipped.note(step)
        ruined = self._skipped.too_many
        if self._source.data.has_split("val") and self._validations.due(step, total_steps) and not ruined:
            try:
                with suppress(Interrupted):  # the run saves and stops below, and the next launch validates first
                    line |= self._validate_and_keep_best()
            except StepUnavailable:  # likewise
                ranks.on_rank_zero(lambda: self._report(finite(line), due=True))
                self._save_what_is_sound()
                raise

        last = step == total_steps or self._validations.out_of_patience
        reason = self._stop.reason(self._seconds_to_next_stop(), self._checkpointer.writer.longest_seconds)
        own = (
            0 if last and reason == OUT_OF_TIME else reason,
            self._checkpointer.due(step),
            self._checkpointer.writer.failed,
        )
        memory_keys = [key for key in MEMORY_KEYS if key in line]
        votes = ranks.from_all_ranks((*own, *(line[key] for key in memory_keys)))
        stop, save_due, save_failed, *most_memory = map(max, zip(*votes, strict=True))
        line.update(zip(memory_keys, most_memory, strict=True))
        ranks.on_rank_zero(lambda: self._report(finite(line), due=last or step % cfg.log_every_n_steps == 0))

        if ruined:
            raise self._skipped.ruin(step, f"{self._skipped.in_a_row} steps in a row had a non-finite loss or gradient")
        if save_failed:
            self._checkpointer.writer.wait()
        if not self._updated and not self._engine.skipped:
            self._after_first_update()
        # Before any save of this step, since a resumed run never comes back to it.
        if cfg.export_every_epoch and self._source.epoch(step + 1) != self._source.epoch(step):
            self._export_epoch()
        if stop:
            self._save_and_stop(stop)
        # After a skipped step the weights are in doubt, and must not displace a good checkpoint.
        if save_due and not self._engine.skipped:
            self._save(wait=last)
        elif step + 1 < total_steps:
            self._checkpointer.look_ahead(step + 1, line["step_time_s"])
        return dict(line)

    def stop_early(self, reason: str = "the recipe asked for it") -> None:
        """End `steps()` after this step, and log `reason`. The run then exports and finishes as usual.

        A call on one rank is enough.
        """
        self._early_stop = reason or "the recipe asked for it"

    def new_checkpoints(self) -> list[Path]:
        """On rank 0, the checkpoints that have become whole since the last call, oldest first. Elsewhere, none.

        A save runs in the background, so its path appears a step or more after it began. This call never waits.
        """
        return self._checkpointer.take_whole()

    def generate(
        self,
        prompts: Sequence[str | Prompt],
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[Answer]:
        """Answer prompts with the model as it is now. Sampling changes nothing about the training.

        Every rank passes the same prompts, and gets all the answers. Above temperature 0, the draws depend on `seed`,
        the step and the prompt, and on neither the layout nor a resume.

        Args:
            prompts: A list, in which a string is one message from the user.
            max_new_tokens: The most tokens in an answer. `None` leaves that to the config.
            temperature: 0 takes the likeliest token.
            top_k: Sample only among this many of the likeliest tokens.
            top_p: Sample only among the likeliest tokens that have this much probability together.

        Returns:
            An answer to each prompt, in order.

        Raises:
            UserError: `prompts` is not a list, or the ranks were given different prompts or settings.
        """
        if isinstance(prompts, str | Prompt):
            raise UserError("run.generate takes a list of prompts. Put the one prompt in a list.")
        conversations = [Prompt([{"role": "user", "content": p}]) if isinstance(p, str) else p for p in prompts]
        sampling = Sampling(temperature, top_k, top_p, self._cfg.seed, self.step)
        self._watchdog.watch(f"generating at step {self.step}", slow=True)
        generator = Generator(self._engine.stages, self._live_model, sampling, in_training=True)
        answers = generator.answer(conversations, max_new_tokens)
        self._watchdog.watch(f"step {self.step}", slow=not self._in_step)
        return answers

    @cached_property
    def _live_model(self) -> PromptedModel:
        return describe_live_model(self._cfg, self._engine.stages.source, self._source.data)

    def export(self) -> None:
        """Save the last checkpoint if `save_at_end` is on, and write the model to `final/`. Call it after the loop.

        If the run has kept its best weights, this then loads those and writes `best/`. `dataset_test` is scored on the
        best weights, or else on the final ones.

        Raises:
            RunError: The final validation loss is not finite, or no reward ever told two completions apart.
        """
        self._require_finished_step()
        self._progress.close()
        data, checkpointer, folder = self._source.data, self._checkpointer, self._folder
        self._skipped.refuse_ruined_weights(self.step)
        if self._rollouts:
            self._rollouts.check_outcome()
        if data.has_split("val"):
            if self.step not in self._validations.losses:
                try:
                    with self._stopping_on_signal():
                        self._validate_and_keep_best()
                except StepUnavailable:
                    self._save_what_is_sound()
                    raise
            # A reward that applies to no held-out row says nothing about the weights.
            if self._validations.losses[self.step] is None and not self._validates_by_reward:
                raise self._skipped.ruin(self.step, "the final validation loss is not finite")
        if self._cfg.save_at_end:
            self._save(wait=True)
        self._watchdog.watch(f"the export of step {self.step}", slow=True)
        checkpointer.writer.wait()
        checkpointer.writer.release_memory()
        with self._between_steps("export"):
            checkpointer.export(folder.final, self.step)
        if checkpointer.best_step is not None:
            with self._between_steps("export", checkpointer.best_step):
                checkpointer.restore_best()
                checkpointer.export(folder.best, checkpointer.best_step)
        if data.has_split("test"):
            self._score_test_rows()
            tested, step = (
                (folder.final, self.step) if checkpointer.best_step is None else (folder.best, checkpointer.best_step)
            )
            ranks.on_rank_zero(lambda: record_losses(tested, finite(self._scores) | self._losses_at(step)))
        self._exported = True
        ranks.on_rank_zero(lambda: log.info(describe_run(self._write_summary("finished"), self._history)))

    def _micro_batches(self) -> Sequence[Batch]:
        try:
            return self._source.micro_batches(self.step)
        except StepUnavailable:
            self.step, self._in_step = self.step - 1, False
            self._save_what_is_sound()
            raise

    def _evaluate(
        self, split: str, until_signalled: Callable[[Iterable[Any]], Iterator[Any]]
    ) -> tuple[float, dict[str, float]]:
        """The loss on held-out rows, and the other metrics under their names in the log."""
        if self._rollouts is None:
            loss = self._engine.evaluate(until_signalled(self._source.held_out(split)))
            named = self._engine.held_out_metrics
        else:
            loss, named = self._rollouts.evaluate(split, self.step, self._engine, until_signalled)
        return loss, {f"{split}_{name}": value for name, value in named.items()}

    def _save_what_is_sound(self) -> None:
        """Before the run fails for a cause outside the model, such as a reward function."""
        if self.step > self._output.start.step and not self._skipped.in_a_row:
            self._save(wait=True)

    def _reason_to_stop_early(self) -> str | None:
        if self._validations.out_of_patience:
            return self._cfg.describe("early_stopping_patience")
        return next(filter(None, ranks.from_all_ranks(self._early_stop)), None)

    def _score_test_rows(self) -> None:
        self._watchdog.watch("the scoring of dataset_test", slow=True)
        # Once the best weights have replaced the last ones, those can no longer be saved for the next launch.
        may_stop = self._checkpointer.has_saved(self.step) or self._checkpointer.best_step in (None, self.step)
        with self._stopping_on_signal():
            loss, named = self._evaluate("test", self._stop.until_signalled if may_stop else iter)
        self._scores |= {"test_loss": loss, **named}
        self._output.loggers.send(self.step, finite(self._scores))

    @contextmanager
    def _stopping_on_signal(self) -> Iterator[None]:
        try:
            yield
        except Interrupted as interruption:
            self._save_and_stop(interruption.signal)

    def _save_and_stop(self, number: int) -> NoReturn:
        if self.step == self._output.start.step:
            raise stopped_without_progress(number) from None
        self._save(wait=True)
        raise Stopped(number, self._how_to_continue(number)) from None

    def _export_epoch(self) -> None:
        with self._between_steps("export"):
            self._skipped.refuse_ruined_weights(self.step)
            self._checkpointer.export_epoch(self.step)

    def _seconds_to_next_stop(self) -> float:
        """The longest that a step has taken, with the work that may follow one."""
        longest, uploader = self._stopwatch.longest, self._output.uploader
        validation = longest["validation"] if self._cfg.run_val_every_n_steps else 0
        upload = uploader.seconds_for(self._output.sizes.checkpoint) if uploader else 0
        return longest["step"] + longest["export"] + validation + upload

    def _losses_at(self, step: int) -> dict[str, Any]:
        measured = self._validations.losses
        line = next((line for line in reversed(self._history.lines) if line["step"] == step), {})
        val_loss = measured.get(step, line.get("val_loss"))
        losses = {"loss": line.get("loss"), "initial_val_loss": measured.get(0), "val_loss": val_loss}
        return losses | self._as_rewards(losses) | {"reward": line.get("reward") if self._rollouts else None}

    def _as_rewards(self, scores: dict[str, Any]) -> dict[str, float]:
        """Where rewards validate, a validation loss is minus the mean reward."""
        if not self._validates_by_reward:
            return {}
        losses = {key: value for key, value in scores.items() if key.endswith("val_loss") and value is not None}
        return {key.replace("loss", "reward"): 0.0 - value for key, value in losses.items()}

    def _take_over_folder(self) -> None:
        start = self._output.start
        with atomic_files.writing(self._folder.root):
            self._output.take_over(bytes(self._history.text))
        self._write_summary("running")
        if self._output.uploader:
            self._output.uploader.start()
        if start.checkpoint:
            log.info(f"Resuming from {start.checkpoint.folder}, after step {start.step} of {self._source.total_steps}.")
        for change in start.changes:
            log.warning(f"Changed since that checkpoint: {change}.")

    def _require_finished_step(self) -> None:
        if self._in_step:
            raise UserError(f"The recipe did not call run.finish_step() in step {self.step}. Call it in every step.")

    def _report(self, line: Line, *, due: bool) -> None:
        self._history.append(line)
        shown = rollout_metrics(line) if self._rollouts else objective_metrics(self._engine.metrics)
        self._progress.update(line, due=due, shown=shown)
        if due or "val_loss" in line:
            self._output.loggers.send(self.step, line)

    def _after_first_update(self) -> None:
        self._updated = True
        self._checkpointer.check_optimizer()
        for key, wanted in self._cfg.custom.misspelt().items():
            origin = self._cfg.origins.get(key, "in the config")
            log.warning(f"The recipe asked for {wanted}, which is not set. Is {key} ({origin}) a misspelling of it?")

    def _validate_before_steps(self) -> None:
        """The starting model's validation, or the one that a signal cut short in the last launch."""
        validations = self._validations
        if not validations.losses:
            self._output.loggers.send(self.step, finite(self._validate()))
        elif self.step not in validations.losses and validations.due(self.step, self._source.total_steps):
            scores = finite(self._validate_and_keep_best())
            ranks.on_rank_zero(lambda: self._history.add_to_last_line(scores))
            self._output.loggers.send(self.step, scores)

    def _validate_and_keep_best(self) -> Line:
        scores = self._validate()
        with self._between_steps("save of the best model"):
            self._checkpointer.offer_as_best(self.step, scores["val_loss"])
        return scores

    def _validate(self) -> Line:
        with self._between_steps("validation"):
            loss, named = self._evaluate("val", self._stop.until_signalled)
        self._validations.losses[self.step] = loss if math.isfinite(loss) else None
        self._scores |= named
        scores = {"val_loss": loss, **named}
        shown = named if self._validates_by_reward else scores
        text = "  ".join(f"{name} {value:.4f}" for name, value in shown.items())
        log.info(f"{text} " + (f"at step {self.step}" if self.step else "before training"))
        return scores

    def _save(self, *, wait: bool) -> None:
        progress = {
            "position": self._source.position(self.step),
            "val_losses": list(self._validations.losses.items()),
            "skipped_in_a_row": self._skipped.in_a_row,
        }
        with self._between_steps("save"):
            files = self._rollouts.checkpoint_files(self.step) if self._rollouts else {}
            self._checkpointer.save(self.step, progress, files | {METRICS: bytes(self._history.text)}, wait=wait)

    @contextmanager
    def _between_steps(self, work: Work, step: int | None = None) -> Iterator[None]:
        """Work that may take long, and is no part of a step's time. It is on the current step, unless one is given."""
        preposition = "at" if work == "validation" else "of"
        self._watchdog.watch(f"the {work} {preposition} step {step or self.step}", slow=True)
        with self._stopwatch.between_steps(work):
            yield

    def _how_to_continue(self, number: int) -> str:
        cause = f"as {self._cfg.describe('max_time')}" if number == OUT_OF_TIME else f"on {signal.Signals(number).name}"
        addition = " with resume_from_checkpoint=auto" if self._cfg.resume_from_checkpoint is False else ""
        return (
            f"Stopped after step {self.step} of {self._source.total_steps}, {cause}. "
            f"Saved in {self._checkpointer.latest}.\n"
            f"To continue, run the same command again{addition}."
        )

    def _write_summary(self, status: str, error: BaseException | None = None) -> dict[str, Any]:
        scores = self._validations.scores() | self._checkpointer.best_scores() | finite(self._scores)
        scores |= self._as_rewards(scores)
        patience = self._validations.out_of_patience
        summary = summarise(
            status, error, self._output, self._source, self._engine.mesh, self._history, scores, patience
        )
        with atomic_files.writing(self._folder.summary):
            atomic_files.replace_file(self._folder.summary, atomic_files.json_bytes(summary))
        return summary


RUN_CLASS: Seam[type[Run]] = Seam(Run)
