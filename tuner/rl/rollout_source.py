"""The steps of reinforcement learning: prompts are chosen, completed by the live model, and scored."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tuner.config.grpo_checks import require_grpo, teacher_share
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.batch import Batch
from tuner.core.stage import Stages
from tuner.data import Data, Sampler
from tuner.data.notes import counted
from tuner.data.splits import Split
from tuner.errors import RunError, UserError
from tuner.generation.generator import prefill_tokens
from tuner.generation.live_model import describe_live_model
from tuner.generation.sampling import Sampling
from tuner.objectives.grpo import NEW_LOG_PROB, OLD_LOG_PROB, REFERENCE_LOG_PROB, SAMPLER_LOG_PROB
from tuner.rl import rollout_log
from tuner.rl.advantages import advantages_of, by_group
from tuner.rl.episodes import sample_episodes
from tuner.rl.prompt_rows import prompt_row
from tuner.rl.reference import Reference
from tuner.rl.reward_functions import TrainerState
from tuner.rl.rewards import Rewards, Scored
from tuner.rl.rollout import Episode
from tuner.rl.rollout_metrics import EpisodeMeans, metrics_of
from tuner.rl.tools import Tools
from tuner.rl.trajectories import Rollout, Trajectory, collect, deal, with_columns
from tuner.run.output.claim import Output
from tuner.run.step_source import StepUnavailable
from tuner.training.engine import Engine

log = logging.getLogger("tuner")

_SAVED_ROLLOUT = "rollout.json"  # in a checkpoint that falls between two iterations
_STEPS_BEFORE_WARNING = 5  # without any signal
_LEAST_ROUND = 64  # of held-out prompts that are answered together


class Rollouts(Sampler):
    """The source of a `Run`'s steps in reinforcement learning: it samples completions, and has the rewards score them.

    Make it on every rank, after `load_weights` and before `Run`: with `grpo.beta`, the model as it is then is the
    reference. It turns dropout off, because the model that is trained must be the one that sampled.

    Args:
        data: From `prepare_prompts`.
        cfg: The config, for the `grpo` section, the batch sizes and the length of the run.
        stages: The stages that are trained.
        rewards: From `load_rewards`.
    """

    def __init__(self, data: Data, cfg: Config, stages: Stages, rewards: Rewards) -> None:
        if data.row_kind != "prompt":
            raise UserError("The recipe gives tuner.Rollouts other rows than those of tuner.prepare_prompts.")
        super().__init__(data, cfg, dp_rank=stages.mesh.dp_rank, dp_size=stages.mesh.dp_size)
        self._cfg, self._grpo, self._stages, self._rewards = cfg, require_grpo(cfg), stages, rewards
        _turn_dropout_off(stages)
        self._reference = Reference(stages, self._grpo.temperature) if self._grpo.beta else None
        self.is_rehearsal = False  # then a step is as large as it can be, and too few are made to expect any signal
        if not stages.source.config_only:
            self._encoder = describe_live_model(cfg, stages.source, data).encoder
        self._tools = Tools(cfg)
        self._rollout: Rollout | None = None
        self._batches: list[Batch] = []  # of the step in progress
        self._unlogged: list[dict[str, Any]] = []
        self._sampling_seconds = 0.0
        self._had_signal = False

    def begin(self, output: Output) -> None:
        self._folder, start = output.folder, output.start
        output.held.callback(self._rewards.close)
        output.held.callback(self._tools.close)
        repeats = start.checkpoint is not None and not start.diverges
        ranks.on_rank_zero(lambda: rollout_log.rewind(self._folder, start.step, repeats=repeats))
        # A run that goes on with other settings or rows samples anew.
        if start.checkpoint and _SAVED_ROLLOUT in start.checkpoint.manifest["files"] and not start.changes:
            self._rollout = Rollout.from_bytes((start.checkpoint.folder / _SAVED_ROLLOUT).read_bytes())

    def micro_batches(self, step: int) -> list[Batch]:
        """This rank's share of a step. Collective: every `grpo.iterations` steps, it samples and scores."""
        began, rollout = time.perf_counter(), self._rollout
        if rollout is None or not step - self._order.iteration(step) <= rollout.step <= step:
            rollout = self._sample_step(step)
        # After skipped steps, the run asks for an earlier one again, only to see whether the weights are sound.
        if self._rollout is None or self._rollout.step <= step:
            self._rollout = rollout
        self._sampling_seconds = time.perf_counter() - began
        self._batches = self._batches_of(rollout, self._split)
        if self._grpo.iterations > 1 and rollout.step == step:
            self._batches = [
                replace(each, columns={**each.columns, NEW_LOG_PROB: torch.full([each.target_count], torch.nan)})
                for each in self._batches
            ]
        return list(self._batches)

    def finish_step(self, step: int) -> dict[str, float]:
        rollout = self._rollout
        assert rollout is not None
        if self._grpo.iterations > 1 and rollout.step == step:
            computed = [each.columns[NEW_LOG_PROB] for each in self._batches]
            collect(rollout, OLD_LOG_PROB, self._batches, computed, default=SAMPLER_LOG_PROB)
        lines, self._unlogged = self._unlogged, []
        ranks.on_rank_zero(lambda: rollout_log.append(self._folder, lines))
        self._had_signal |= any(each.advantage for each in rollout.trajectories)
        if step == _STEPS_BEFORE_WARNING * self._grpo.iterations and self._learnt_nothing:
            log.warning(f"So far {self._describe_no_signal()}")
        tokens = sum(each.length for each in rollout.trajectories)
        return {"tokens": tokens, **rollout.metrics, "sampling_time_s": self._sampling_seconds}

    def evaluate(
        self, name: str, step: int, engine: Engine, until_signalled: Callable[[Iterable[Any]], Iterator[Any]]
    ) -> tuple[float, dict[str, float]]:
        """By one greedy completion of each held-out prompt. With rewards, the loss is minus their mean."""
        split, means = self.data.splits[name], EpisodeMeans()

        def rollouts() -> Iterator[Rollout]:
            for rows in until_signalled(self.held_out_rows(name)):
                episodes = self._sample(split, rows, Sampling(), group_size=1)
                means.add(episodes, self._score(episodes, step, steps_done=step))
                yield Rollout.of(step, episodes, [0.0] * len(episodes), {})

        if self._grpo.rewards:
            deque(rollouts(), maxlen=0)
            if "reward" not in (named := means.result()):
                log.warning(f"Every reward returned None for every row of dataset_{name}, so it has no score.")
            return 0.0 - named.get("reward", math.nan), named
        loss = engine.evaluate(self._batches_of(self._with_reference(each, split), split) for each in rollouts())
        return loss, engine.held_out_metrics | means.result()

    def held_out_rows(self, name: str) -> list[range]:
        """As many completions at a time as a step has, or more."""
        count, size = len(self.data.splits[name]), max(self.rows_per_step * self._grpo.group_size, _LEAST_ROUND)
        return [range(start, min(start + size, count)) for start in range(0, count, size)]

    def checkpoint_files(self, step: int) -> dict[str, bytes]:
        """The rollout, if the next step is another iteration on it."""
        return {_SAVED_ROLLOUT: self._rollout.to_bytes()} if self._rollout and self._order.iteration(step + 1) else {}

    def check_outcome(self) -> None:
        if self._learnt_nothing and self.is_rehearsal:
            log.warning(f"In these few steps, {self._describe_no_signal()}")
        elif self._learnt_nothing:
            raise RunError(f"the run ends without an export. In all its steps, {self._describe_no_signal()}")

    def position(self, step: int) -> dict[str, Any]:
        return super().position(step) | {"had_signal": self._had_signal}

    def resume(self, step: int, position: Mapping[str, Any]) -> None:
        super().resume(step, position)
        self._had_signal = position.get("had_signal", False)

    def estimate_tokens(self) -> int:
        """As if a completion took half of its limit."""
        completions = self.total_steps * self.rows_per_step * self._grpo.group_size
        return super().estimate_tokens() + completions * self._grpo.max_new_tokens // 2

    def _sample_step(self, step: int) -> Rollout:
        grpo, rows = self._grpo, self.rows_of(step)
        if self._stages.source.config_only:
            return self._longest_rollout(step, rows)
        sampling = Sampling(grpo.temperature, grpo.top_k, grpo.top_p, self._cfg.seed, step)
        episodes = self._sample(self._split, rows, sampling, grpo.group_size)
        scored = self._score(episodes, step, steps_done=step - 1)
        advantages = advantages_of(by_group(scored.totals, grpo.group_size), grpo.scale_rewards).tolist()
        self._unlogged = rollout_log.lines_of(step, episodes, scored, advantages, grpo.log_rollouts, self._encoder)
        rollout = Rollout.of(step, episodes, advantages, metrics_of(episodes, scored, grpo))
        return self._with_reference(rollout, self._split)

    def _sample(self, split: Split, rows: Sequence[int], sampling: Sampling, group_size: int) -> list[Episode]:
        # A set with a weight can bring a row twice to one step. Under another number, it draws other completions.
        seen, prompts = Counter[int](), []
        for row in rows:
            prompts.append(replace(prompt_row(split, row), row=row + seen[row] * len(split)))
            seen[row] += 1
        episodes = sample_episodes(
            self._stages,
            prompts,
            sampling,
            encoder=self._encoder,
            group_size=group_size,
            max_new_tokens=self._grpo.max_new_tokens,
            max_length=self.data.max_length,
            max_batch_tokens=prefill_tokens(self._cfg, self._stages),
            tools=self._tools,
        )
        return [replace(each, prompt=replace(each.prompt, row=each.prompt.row % len(split))) for each in episodes]

    def _score(self, episodes: Sequence[Episode], step: int, steps_done: int) -> Scored:
        state = TrainerState(steps_done, self.total_steps, self._order.epochs_before(steps_done + 1))
        try:
            return self._rewards.score(episodes, step, state)
        except RunError as error:
            raise StepUnavailable(str(error)) from None

    def _with_reference(self, rollout: Rollout, split: Split) -> Rollout:
        if self._reference:
            batches = deal(rollout.trajectories, range(len(rollout.trajectories)), split, self.batcher)
            collect(rollout, REFERENCE_LOG_PROB, batches, self._reference.log_probs(batches), SAMPLER_LOG_PROB)
        return rollout

    def _batches_of(self, rollout: Rollout, split: Split) -> list[Batch]:
        # A completion without an advantage has no gradient. Only these would notice that it is missing.
        every = self._grpo.beta or self._cfg.teacher or self._stages.architecture.routings or self.is_rehearsal
        trained = [index for index, each in enumerate(rollout.trajectories) if every or each.advantage]
        return with_columns(deal(rollout.trajectories, trained, split, self.batcher), rollout, trained, self._grpo)

    def _longest_rollout(self, step: int, rows: Sequence[int]) -> Rollout:
        """For a plan, which has no weights to sample with: no completion ends early, and no two begin alike."""
        grpo, trajectories = self._grpo, []
        for row in rows:
            length = max(1, min(grpo.max_new_tokens, self.data.max_length - self._split.length(row)))
            log_probs = dict.fromkeys([SAMPLER_LOG_PROB, REFERENCE_LOG_PROB], [0.0] * length)
            for sample in range(grpo.group_size):
                trajectories.append(Trajectory(row, [sample] * length, [True] * length, 1.0, log_probs))
        return Rollout(0, trajectories, {})

    @property
    def _learnt_nothing(self) -> bool:
        return not (self._had_signal or teacher_share(self._cfg))

    def _describe_no_signal(self) -> str:
        metrics = self._rollout.metrics if self._rollout else {}
        cause = ""
        if self._rollout and "reward" not in metrics:
            cause = " In the last step, every reward returned None."
        elif metrics.get("cut_off_share", 0) > 0.5:
            cause = f" Most completions were cut off: {self._grpo.describe('max_new_tokens')}."
        return (
            f"the {counted(self._grpo.group_size, 'completion')} of each prompt got the same reward, so the model has "
            f"learnt nothing.{cause}\nRead some in {self._folder.rollouts}. Reward partial success too, choose "
            "prompts that the model sometimes gets right, or raise grpo.group_size."
        )


def _turn_dropout_off(stages: Stages) -> None:
    if stages.has_dropout:
        log.info("Dropout is off, because the model is trained as it samples.")
    stages.has_dropout = False
    for stage in stages:
        stage.eval()
