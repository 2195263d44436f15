"""What a person sees during a run: a bar in a terminal, and plain lines anywhere else."""

import logging
import statistics
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

from tqdm import tqdm

from tuner.core import ranks
from tuner.run.metrics.history import Line

log = logging.getLogger("tuner")
_METRICS_SHOWN = 2  # of those that the objective names; metrics.jsonl has them all
_OF_ROLLOUTS = {
    "completion_length": "length {:.0f}",
    "cut_off_share": "cut off {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.4f}",
    "kd_loss": "kd_loss {:.3f}",
    "no_signal_share": "no signal {:.0%}",
}


def objective_metrics(named: Mapping[str, float]) -> str:
    return "".join(f"  {name} {value:.3f}" for name, value in islice(named.items(), _METRICS_SHOWN))


def rollout_metrics(line: Line) -> str:
    """The reward, its parts where there are several, and what shows whether the sampling is healthy."""
    known = {key: value for key, value in line.items() if value is not None}
    parts = [key for key in known if key.startswith("reward/")]
    rewards = [key for key in ["reward", *(parts if len(parts) > 1 else [])] if key in known]
    texts = [f"{key.removeprefix('reward/')} {known[key]:.3f}" for key in rewards]
    texts += [layout.format(known[key]) for key, layout in _OF_ROLLOUTS.items() if key in known]
    return "".join(f"  {text}" for text in texts)


class Progress:
    def __init__(self, step: int, total_steps: int) -> None:
        self._first_step = step
        self._total_steps = total_steps
        self._recent: deque[float] = deque(maxlen=20)
        self._bar: tqdm | None = None

    @contextmanager
    def shown(self) -> Iterator[None]:
        if ranks.rank() != 0 or not sys.stderr.isatty() or not log.isEnabledFor(logging.INFO):
            yield
            return
        layout = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
        bar = tqdm(initial=self._first_step, total=self._total_steps, bar_format=layout, dynamic_ncols=True)
        with bar as self._bar:
            yield

    def update(self, line: Line, *, due: bool, shown: str) -> None:
        self._recent.append(line["step_time_s"])
        left = statistics.median(self._recent) * (self._total_steps - line["step"])
        loss = "not finite" if line["loss"] is None else f"{line['loss']:.4f}"
        loss += shown
        speed = f"{line['tokens'] / line['step_time_s']:,.0f} tokens/s  {tqdm.format_interval(left)} left"
        if "mfu" in line:
            speed = f"MFU {line['mfu']:.0%}  {speed}"
        if self._bar is not None:
            self._bar.set_description_str(f"loss {loss}  {speed}", refresh=False)
            self._bar.update()
        elif due:
            # A Python call draws its own bar from `progress`.
            log.info(
                f"step {line['step']}/{self._total_steps}  loss {loss}  lr {line['lr']:.2e}  {speed}",
                extra={"progress": (line["step"], self._total_steps, f"loss {loss}  {speed}")},
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
