"""A model of transformers' as a Stage, behind the same engine and Head as the decoder.

Its rows run one by one, since recurrent layers would carry state from one packed row into the next. But FSDP needs
every rank to enter each block once, however many rows it has. So a pass has three parts: transformers' own loop runs
for each row with the blocks only noting their arguments; each block then runs once, over all rows; and the loop runs
again for each row, with the last block handing back that row's result, for whatever follows the blocks.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.batch import Batch
from tuner.core.head import Head, Score
from tuner.core.mesh import Mesh
from tuner.core.model_inputs import ModelInputs
from tuner.core.module_mode import eval_mode
from tuner.core.ops.linear import Projection
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.randomness import key_of
from tuner.core.stage import ChooseTokens, Stage
from tuner.core.state_dict_adapter import TensorGroup
from tuner.errors import UserError
from tuner.models.fallback import hf_decode
from tuner.models.fallback.architecture import FallbackArchitecture
from tuner.models.fallback.hf_model import blocks_of, build_model, quiet_transformers, stored_names
from tuner.models.fallback.logit_check import check_logits
from tuner.models.hf_config import HFConfig


class _Row:
    """One sequence, with its ancestors' tokens in front. Not a dataclass, which FSDP would walk through and copy."""

    def __init__(self, inputs: ModelInputs, index: Tensor | slice, sequence_id: int) -> None:
        self.inputs = inputs.with_tokens(inputs.tokens[index], inputs.position_ids[index], inputs.sequence_ids[index])
        self.sequence_id = sequence_id
        self.arguments: dict[int, tuple[tuple, dict]] = {}  # by block, besides the hidden states


class _Context:
    """What a model's blocks and projections need to know, and transformers does not pass them."""

    row: _Row
    generating = False  # transformers' loop then runs the blocks itself, on a padded batch
    on_call: Callable[["_Block", Tensor], Any]
    extras: tuple | None = None  # what the last block to run returned after its hidden states, if it was a tuple

    def enter(self, row: _Row, place: object) -> None:
        """Torch's dropout then draws the same masks for this row, whichever rank and micro-batch it is in."""
        self.row, device = row, row.inputs.tokens.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(key_of(row.inputs.context.step_key, row.sequence_id, place))


class _Block(nn.Module):
    """Mixed into the class of each of transformers' blocks."""

    _context: _Context
    _number: int

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """transformers' loop arrives here."""
        if self._context.generating:
            return super().__call__(hidden_states, *args, **kwargs)
        self._context.row.arguments[self._number] = args, kwargs
        return self._context.on_call(self, hidden_states)

    def run(self, hidden: Sequence[Tensor], rows: Sequence[_Row]) -> tuple[Tensor, ...]:
        """The real call, with FSDP's hooks."""
        return nn.Module.__call__(self, rows, *hidden)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if self._context.generating else self._each_row(*args)

    def _each_row(self, rows: Sequence[_Row], *hidden: Tensor) -> tuple[Tensor, ...]:
        """From and to one [1, tokens, hidden size] for each row."""
        outputs = []
        for row, x in zip(rows, hidden, strict=True):
            self._context.enter(row, self._number)
            args, kwargs = row.arguments[self._number]
            result = super().forward(x, *args, **kwargs)
            self._context.extras = None if isinstance(result, Tensor) else tuple(result[1:])
            outputs.append(result if isinstance(result, Tensor) else result[0])
        return tuple(outputs)


@cache
def _block_class(original: type) -> type:
    return type(original.__name__, (_Block, original), {})


class FallbackProjection(Projection):
    """Stands in for nn.Linear, or for GPT-2's Conv1D, whose weight is `transposed` in its files."""

    def __init__(self, original: Any, context: _Context) -> None:
        transposed = not isinstance(original, nn.Linear)
        weight = nn.Parameter(original.weight.T.contiguous()) if transposed else original.weight
        super().__init__(weight.shape[1], weight.shape[0], style="colwise")
        self.weight, self.bias, self.transposed = weight, original.bias, transposed
        self._context = context

    def forward(self, x: Tensor, inputs: ModelInputs | None = None) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        flat = x.reshape(-1, self.in_features)
        inputs = None if self._context.generating else self._context.row.inputs  # only an adapter's dropout reads them
        if inputs and len(flat) != len(inputs.tokens):  # not one input for each token, so dropout counts the inputs
            position_ids = torch.arange(len(flat), device=x.device)
            inputs = inputs.with_tokens(inputs.tokens, position_ids, inputs.sequence_ids[-1:])
        return super().forward(flat, inputs).view(*x.shape[:-1], self.out_features)


class FallbackOutputLayer(OutputLayer):
    def forward(self, x: Tensor, inputs: ModelInputs | None = None) -> Tensor:
        """Only transformers' own forward pass comes this way."""
        return nn.functional.linear(x, self.adapted(self.weight), self.bias)


class FallbackStage(Stage):
    """A whole model, with transformers' modules under their own names."""

    seeds_torch_dropout = True
    architecture: FallbackArchitecture

    def __init__(self, architecture: FallbackArchitecture) -> None:
        super().__init__(architecture)
        hf = HFConfig(architecture.config, architecture.where)
        model = build_model(hf)
        self._hidden_model = (model,)  # in a tuple, so that it is no child module; its children are ours
        self._modules, self._parameters, self._buffers = model._modules, model._parameters, model._buffers
        self._context, self._where, self._knows_extras = _Context(), architecture.where, False
        self._stored_buffers = sorted(model.state_dict().keys() & dict(model.named_buffers()).keys())
        self._blocks: list[Any] = list(blocks_of(model, hf))
        for number, block in enumerate(self._blocks):
            block.__class__, block._context, block._number = _block_class(type(block)), self._context, number  # type: ignore[arg-type]
        self._replace_linears(model)
        # Cohere multiplies its logits, and Granite divides them.
        multiplier, divisor = (getattr(model.config, key, None) or 1 for key in ("logit_scale", "logits_scaling"))
        self.logit_scale = multiplier / divisor

    @quiet_transformers()
    def forward(self, hidden: Tensor | None, inputs: ModelInputs, score: Score) -> Tensor:
        rows = _rows_of(inputs)
        if not self._knows_extras:  # whether blocks return tuples shows only once one has run
            with torch.no_grad():
                self._own_pass(_Row(inputs, slice(1), -1), self._model.base_model)
            self._knows_extras = True
        states: Sequence[Tensor] = [self._before_blocks(row) for row in rows]
        for block in self._blocks:
            states = block.run(states, rows)
        parts = zip(rows, states, inputs.spans.query_lengths, strict=True)
        x = torch.cat([self._after_blocks(row, state)[-length:] for row, state, length in parts])
        return score(Head(self._head, x if self.logit_scale == 1 else x * self.logit_scale, inputs))

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def head_cost(self) -> int:
        return self._head.weight.numel()

    def stored_groups(self, names: Collection[str], stored: Mapping[str, Any]) -> dict[str, TensorGroup]:
        groups = {}
        for name, sources in stored_names(self._model, [*names, *self._stored_buffers], stored).items():
            if sources is None:
                raise UserError(
                    f"The checkpoint of {self._where} holds {name} in a form that only transformers can convert.\n"
                    "Load it there, and save it again with save_pretrained(FOLDER, save_original_format=False)."
                )
            module, _, key = name.rpartition(".")
            transposed = key == "weight" and getattr(self.get_submodule(module), "transposed", False)
            groups[name] = TensorGroup([name], sources, transposed)
        return groups

    def stray_tensors(self, unused: Collection[str], stored: Collection[str]) -> list[str]:
        return []  # its checkpoint may also have buffers, and layers that only generation uses

    def settings_of(self, module: nn.Module) -> Mapping[str, Any]:
        """transformers' tensors and functions never compare equal, so only plain values count."""
        settings = super().settings_of(module)
        return {key: value for key, value in settings.items() if isinstance(value, int | float | str)}

    @property
    def checks_loaded_weights(self) -> bool:
        return True

    def check_loaded(self, mesh: Mesh, inputs_of: Callable[[Batch], ModelInputs]) -> None:
        def ours_and_theirs(batch: Batch) -> Tensor:
            inputs = inputs_of(batch)

            def score(head: Head) -> Tensor:  # inside the pass, while FSDP has gathered the head's weights
                ours = head.map_logits(lambda logits, _: logits)
                return torch.cat([ours, self._own_pass(_rows_of(inputs)[0], self._model).logits[0].float()])

            return self(None, inputs, score=score)

        source = self.provenance.source
        with eval_mode(self):
            check_logits(ours_and_theirs, source.name, source.architecture.vocab_size, self.architecture.lack, mesh)

    @quiet_transformers()
    def generate_batch(self, prompts: Sequence[list[int]], max_new_tokens: int, choose: ChooseTokens) -> None:
        """The weights must be whole."""
        self._context.generating = True
        try:
            with eval_mode(self._model):
                hf_decode.generate(self._model, prompts, max_new_tokens, choose)
        finally:
            self._context.generating = False

    @property
    def _model(self) -> Any:
        return self._hidden_model[0]

    @property
    def _head(self) -> OutputLayer:
        return self._model.get_output_embeddings()

    def _replace_linears(self, model: Any) -> None:
        from transformers.pytorch_utils import Conv1D

        head, cap = model.get_output_embeddings(), getattr(model.config, "final_logit_softcapping", None)
        for name, module in list(model.named_modules()):
            for key, buffer in module._buffers.items():  # one that two modules shared would reach the device once
                module._buffers[key] = buffer if buffer is None else buffer.clone()
            with torch.device("meta"):
                if module is head:
                    layer = FallbackOutputLayer(head.in_features, head.out_features, cap)
                    layer.weight, layer.bias = head.weight, head.bias
                    model.set_submodule(name, layer)
                elif type(module) in (nn.Linear, Conv1D):
                    model.set_submodule(name, FallbackProjection(module, self._context))

    def _call(self, model: nn.Module, row: _Row, on_call: Callable[[_Block, Tensor], Any]) -> Any:
        self._context.on_call = on_call
        self._context.enter(row, "outside the blocks")
        return model(input_ids=row.inputs.tokens[None], use_cache=False)

    def _own_pass(self, row: _Row, model: nn.Module) -> Any:
        return self._call(model, row, lambda block, x: self._as_result(block.run([x], [row])[0]))

    def _before_blocks(self, row: _Row) -> Tensor:
        calls: list[tuple[int, Tensor]] = []

        def note(block: _Block, x: Tensor) -> Any:
            calls.append((block._number, x))
            return self._as_result(x)

        self._call(self._model.base_model, row, note)
        untouched = all(x is calls[0][1] or x.is_set_to(calls[0][1]) for _, x in calls)
        if not untouched or [number for number, _ in calls] != list(range(len(self._blocks))):
            raise UserError(
                f"{self._where} does not simply run its layers one after another, which tune needs of a model that it "
                "trains through transformers.\nChoose another model."
            )
        return calls[0][1]

    def _after_blocks(self, row: _Row, state: Tensor) -> Tensor:
        """[tokens, hidden size]. It notes arguments on a row of its own, since a checkpointed block needs the first."""
        twin = copy.copy(row)
        twin.arguments = {}
        return self._call(self._model.base_model, twin, lambda block, x: self._as_result(state))[0][0]

    def _as_result(self, x: Tensor) -> Any:
        return x if self._context.extras is None else (x, *self._context.extras)


def _rows_of(inputs: ModelInputs) -> list[_Row]:
    spans = inputs.spans
    ids = chain((segment.sequence_id for segment in inputs.batch.segments), repeat(-1))  # an empty batch has padding
    stops = accumulate(spans.key_lengths)
    runs = [slice(stop - length, stop) for stop, length in zip(stops, spans.key_lengths, strict=True)]
    return [_Row(inputs, run if spans.key_index is None else spans.key_index[run], next(ids)) for run in runs]
