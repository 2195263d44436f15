"""Decoding with shapes that seldom change, so that a CUDA graph replays a whole pass in place of its many launches.

A pass covers a power of two of slots, and all the room that is in use. Slots only become fewer and the room only
grows, so one graph is kept at a time.
"""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from tuner.core.batch import Batch, Segment
from tuner.core.decode_cache import DecodeCache
from tuner.core.layer_spec import Feature
from tuner.core.mesh import Mesh
from tuner.core.model_inputs import PassContext
from tuner.core.stage import Stage, Stages
from tuner.parallel.context_parallel import make_inputs

log = logging.getLogger("tuner")
_DEVICES = {"cuda"}  # elsewhere there are no launches to save, and the padding only costs
_TOLERANCE = 0.01  # of the largest logit


def suits_static_steps(stages: Stages) -> bool:
    """A graph repeats no collective here, and no decision on the host, such as LongRoPE's for each sequence."""
    mesh, architecture = stages.mesh, stages.architecture
    is_whole = len(stages) == 1 and mesh.tp.size == mesh.pp.size == mesh.ep.size == 1
    is_static = architecture.supports(Feature.STATIC_DECODING) and architecture.long_from is None
    return mesh.device.type in _DEVICES and is_whole and is_static


class StaticStep:
    """One token for each of the first slots. A graph is trusted only once it has agreed with the plain pass."""

    def __init__(self, stage: Stage, mesh: Mesh, cache: DecodeCache, slots: int, has_grids: bool) -> None:
        """`has_grids` says whether any prompt has a picture with M-RoPE's positions."""
        self._stage, self._mesh, self._cache, self._slots, self._has_grids = stage, mesh, cache, slots, has_grids
        self._shapes: Hashable = None  # of the current bucket
        self._replay: Callable[[], Tensor] | None = None
        self._has_run = self._is_checked = False
        self._may_capture = True

    def logits(self, tokens: Sequence[int], positions: Sequence[int], lags: Sequence[int], unfinished: int) -> Tensor:
        """[len(tokens), vocabulary], valid until the next call. `unfinished` counts the waiting requests too.

        `lags` are the requests' `rope_lag`s.
        """
        width = min(self._slots, 1 << (unfinished - 1).bit_length())
        if (shapes := self._cache.place_static(positions, width)) != self._shapes:
            self._shapes = shapes
            self._start_bucket(width)
        padding = [0] * (width - len(tokens))
        self._inputs.tokens.copy_(torch.tensor([*tokens, *padding]))
        self._inputs.position_ids.copy_(torch.tensor([*positions, *padding]))
        if self._inputs.rope_positions is not None:
            lagged = [position - lag for position, lag in zip(positions, lags, strict=True)]
            self._inputs.rope_positions.copy_(torch.tensor([*lagged, *padding])[:, None])
        return self._run()[: len(tokens)]

    def _start_bucket(self, width: int) -> None:
        self._replay, self._has_run, self._is_checked = None, False, False
        each, zeros = torch.arange(width), torch.zeros(width, dtype=torch.int64)
        batch = Batch(
            tokens=zeros,
            position_ids=zeros,
            segments=tuple(Segment(slot, 1, -1, slot) for slot in range(width)),
            target_positions=each,
            target_tokens=zeros,
            target_sequences=each,
            target_rows=each,
            row_ids=tuple(range(width)),
            sequence_count=width,
            rope_positions=torch.zeros(width, 3, dtype=torch.int64) if self._has_grids else None,
        )
        self._inputs = make_inputs(batch, self._mesh, PassContext(cache=self._cache))

    def _forward(self) -> Tensor:
        """It reads only tensors on the device."""
        inputs = self._inputs
        inputs.shared.clear()
        self._cache.begin_static()
        return self._stage(None, inputs, score=lambda head: head.frozen_logits(inputs.own_targets))

    def _run(self) -> Tensor:
        if self._replay and self._is_checked:
            return self._replay()
        replayed = None
        with self._cache.trial():  # before the real pass, whose keys a trial would otherwise overwrite
            if self._replay:  # a token after the capture, so the check shows whatever the graph took for a constant
                replayed = self._replay()
            elif self._has_run and self._may_capture:
                self._capture()
        logits, self._has_run = self._forward(), True
        if replayed is not None:
            self._is_checked = bool((replayed - logits).abs().max() <= _TOLERANCE * logits.abs().max())
            if not self._is_checked:
                self._give_up("its logits differed from those of the plain pass")
        return logits

    def _capture(self) -> None:
        try:
            self._replay = capture(self._forward, self._mesh.device)
        except RuntimeError as error:
            self._give_up(str(error).partition("\n")[0])

    def _give_up(self, reason: str) -> None:
        log.warning(f"Generating without a CUDA graph, which is slower: {reason}")
        self._replay, self._may_capture = None, False


def capture(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A call that repeats the function's kernels on the same memory. The function must have run once already."""
    if device.type != "cuda":
        return function
    stream, graph, mode = torch.cuda.Stream(device), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        # This warms up the stream. Code that waits for the GPU is refused here, where it can't spoil a capture.
        with warnings.catch_warnings(action="ignore"), torch.cuda.stream(stream):
            torch.cuda.set_sync_debug_mode("error")
            function()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has threads of its own
        result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
