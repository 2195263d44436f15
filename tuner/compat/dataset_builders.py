"""Data set builders, each with its own defaults, into native data sections."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from tuner.compat.sections import COMPONENT, TorchtuneSection, is_torchtunes
from tuner.config.keys import keys_of
from tuner.config.schema.data import DatasetConfig, HeldOutConfig
from tuner.config.tree import Node


class Builder(NamedTuple):
    format: str
    source: str | None = None
    columns: tuple[str, ...] = ()  # the defaults, for the parts of its format
    subset: str | None = None


_STACK_EXCHANGE = "lvwerra/stack-exchange-paired"
_BUILDERS = {
    "alpaca_dataset": Builder("alpaca", "tatsu-lab/alpaca"),
    "alpaca_cleaned_dataset": Builder("alpaca", "yahma/alpaca-cleaned"),
    "instruct_dataset": Builder("prompt_completion", None, ("input", "output")),
    "grammar_dataset": Builder("prompt_completion", "liweili/c4_200m", ("input", "output")),
    "samsum_dataset": Builder("prompt_completion", "Samsung/samsum", ("dialogue", "summary")),
    "chat_dataset": Builder("messages"),
    "slimorca_dataset": Builder("sharegpt", "Open-Orca/SlimOrca-Dedup", ("conversations",)),
    "text_completion_dataset": Builder("text", None, ("text",)),
    "wikitext_dataset": Builder("text", "EleutherAI/wikitext_document_level", ("page",), "wikitext-103-v1"),
    "cnn_dailymail_articles_dataset": Builder("text", "ccdv/cnn_dailymail", ("article",), "3.0.0"),
    "preference_dataset": Builder("preference", None, ("chosen", "rejected")),
    "hh_rlhf_helpful_dataset": Builder("preference", "RLHFlow/HH-RLHF-Helpful-standard", ("chosen", "rejected")),
    "stack_exchange_paired_dataset": Builder("preference", _STACK_EXCHANGE, ("response_j", "response_k", "question")),
}
# The keys of torchtune's `column_map` for each format, with our names for them.
_PARTS = {
    "alpaca": {"instruction": "prompt", "input": "input", "output": "completion"},
    "prompt_completion": {"input": "prompt", "output": "completion"},
    "sharegpt": {"conversations": "messages"},
    "preference": {"chosen": "chosen", "rejected": "rejected", "prompt": "prompt"},
}
_FILE_TYPES = {"json": (".json", ".jsonl"), "csv": (".csv",), "parquet": (".parquet",), "text": (".txt",)}
_LOAD_ARGUMENTS = [
    *("data_files", "data_dir", "cache_dir", "token", "num_proc", "keep_in_memory", "download_mode", "streaming"),
    *("verification_mode", "storage_options", "field", "sep", "column_names", "skiprows", "sample_by"),
    "keep_linebreaks",
]
_OWN_ROWS = "Write a function that returns the rows, untokenised, and name it there; or use one of torchtune's."


def translate_rows(top: TorchtuneSection) -> None:
    out = top.out
    if (node := top.take("dataset")) is None:
        raise top.refuse("dataset", "so there is nothing to train on. Add that section.")
    if isinstance(node.value, list):
        sections = [TorchtuneSection(f"dataset.{index}", each, out) for index, each in enumerate(node.value)]
        out.put("dataset", Node([_section(each) for each in sections], node.origin, node.layer))
    else:
        out.put("dataset", _section(TorchtuneSection("dataset", node, out)))

    validation = top.left.get("dataset_val")
    is_theirs = validation is not None and isinstance(validation.value, dict) and COMPONENT in validation.value
    if is_theirs and top.carry("run_val_every_n_steps", "run_val_every_n_steps", int):
        out.put("dataset_val", _section(top.required_section("dataset_val")))
        top.give("", "save_best", False)
        top.ignore("batch_size_val", "held-out rows are batched as training's are", unless=[_batch_size(top)])
    elif is_theirs:
        top.ignore("dataset_val batch_size_val", "run_val_every_n_steps is null, so nothing is validated")
    top.ignore("batch_size_val", "torchtune's dataset_val is not set")
    top.ignore("shuffle_val", "the order of held-out rows does not change their loss", unless=[False])

    usual = "torchtune.data.padded_collate_sft"
    if top.value("collate_fn", str, usual).rpartition(".")[2] not in ("padded_collate_sft", "padded_collate_dpo"):
        raise top.refuse("collate_fn", "but rows are never padded here, so nothing collates them. Remove it.")
    top.give("", "drop_last", True)


def _batch_size(top: TorchtuneSection) -> Any:
    return getattr(top.node.value.get("batch_size"), "value", None)


def _section(dataset: TorchtuneSection) -> Node:
    native: dict[str, Node] = {}

    def give(key: str, name: str, value: Any) -> None:
        if value is not None:
            native[name] = dataset.node_for(key, dataset.dotted(name), value)

    named = getattr(dataset.left.get(COMPONENT), "text", None)
    if not named:  # a section in our own keys
        return dataset.node
    if not is_torchtunes(named):
        dataset.refuse_code_for_torchtune(COMPONENT, named, _OWN_ROWS)
        dataset.differs(COMPONENT, "it is called without a tokenizer, and must return rows that are not yet tokenised")
        return dataset.node

    builder = _BUILDERS[dataset.component(_BUILDERS, _OWN_ROWS)]
    for group in (_source(dataset, builder), _columns(dataset, builder), _training(dataset, builder)):
        for name, (key, value) in group.items():
            give(key, name, value)
    if dataset.take("filter_fn"):
        raise dataset.refuse(
            "filter_fn",
            f"which is not run. Set {dataset.dotted('transform')} to a function that returns a row or None.",
        )
    ours = keys_of(HeldOutConfig if dataset.name == "dataset_val" else DatasetConfig)
    return Node(native | dataset.rest(ours.keys() - {"arguments"}), dataset.node.origin, dataset.node.layer)


Keys = dict[str, tuple[str, Any]]  # by our name: the user's key that it comes from, and its value


def _source(dataset: TorchtuneSection, builder: Builder) -> Keys:
    """One plain file or hub set is read by our readers, whose messages have line numbers; the rest by `datasets`."""
    dataset.ignore("trust_remote_code", "the datasets library no longer runs a data set's script", unless=[False])
    source = dataset.value("source", str, builder.source) or dataset.value("path", str) or dataset.required("source")
    if "path" in dataset.left:  # our own key, which replaces the source
        dataset.ignore("data_files", f"{dataset.dotted('path')} says where the rows are")
        source = dataset.required("path")
    split = dataset.value("split", str, "train")
    subset = dataset.value("subset", str, builder.subset if source == builder.source else None)
    keys: Keys = {"path": ("source", source), "name": ("name", dataset.value("name", str, subset))}
    arguments = {key: (key, node.plain()) for key in _LOAD_ARGUMENTS if (node := dataset.take(key))}
    if source == _STACK_EXCHANGE:
        arguments.setdefault("data_dir", (COMPONENT, "data/rl"))

    files = arguments.get("data_files", ("", None))[1]
    name, bracket, rows = split.partition("[")
    files = files.get(name) if isinstance(files, dict) else files if name == "train" else None
    files = files[0] if isinstance(files, list) and len(files) == 1 else files
    is_plain = isinstance(files, str) and "://" not in files and "+" not in split and len(arguments) == 1
    if is_plain and Path(str(files)).suffix in _FILE_TYPES.get(source, ()):
        keys["path"], split = ("data_files", files), f"train{bracket}{rows}"
        keys["text_unit"] = ("source", "line" if source == "text" else None)
    elif arguments:
        keys |= {COMPONENT: ("source", "datasets.load_dataset"), **arguments}
    elif source in _FILE_TYPES:
        raise dataset.refuse("source", f"but no file is named. Set {dataset.dotted('data_files')}.")
    is_default = split == "train" and COMPONENT not in keys and dataset.name != "dataset_val"
    return keys | {"split": ("split", None if is_default else split)}


def _columns(dataset: TorchtuneSection, builder: Builder) -> Keys:
    """torchtune reads the columns that it is told of and no others, where we would use any that we know."""
    format, key = builder.format, "column_map"
    if format == "messages":
        style = dataset.required("conversation_style", Literal["sharegpt", "openai"])
        key, format = "conversation_column", "sharegpt" if style == "sharegpt" else format
        mapped = {"messages": dataset.required(key)}
    elif format == "text":
        key, mapped = "column", {"text": dataset.value("column", str, builder.columns[0])}
    else:
        parts, given = _PARTS[format], dataset.value(key, dict[str, str], {})
        if unknown := [part for part in given if part not in parts]:
            problem = f"its keys are {', '.join(parts)}"
            if "image" in unknown:
                problem = "tune does not have torchtune's vision models. Images need a config in tune's own keys"
            raise dataset.refuse(key, f"and maps {unknown[0]}, but {problem}.")
        mapped = dict(zip(parts.values(), builder.columns, strict=False))
        mapped |= {parts[part]: column for part, column in given.items()}
    columns = list(mapped.values())
    if format == "alpaca":  # whose `input` may be missing
        columns = [mapped.get(ours, theirs) for theirs, ours in _PARTS[format].items()]
        mapped = {part: column for part, column in mapped.items() if (part, column) != ("input", "input")}
    return {"format": (COMPONENT, format), "column_map": (key, mapped or None), "columns": (key, columns)}


def _training(dataset: TorchtuneSection, builder: Builder) -> Keys:
    keys: Keys = {}
    if builder.format == "text":
        keys["add_end_token"] = ("add_eos", dataset.value("add_eos", bool))
        dataset.ignore("split_across_pack", "no document is split between packs", unless=[False])
        dataset.ignore("max_seq_len", "tokenizer.max_seq_len is the limit")
    elif builder.format == "preference":
        dataset.ignore("train_on_input", "the prompt is the same on both sides, so it cancels", unless=[False])
    else:
        keys["train_on_input"] = ("train_on_input", dataset.value("train_on_input", bool, builder.format == "alpaca"))
    if builder.format == "alpaca":
        keys["prompt_style"] = (COMPONENT, "alpaca")
    if builder.format != "text":
        keys["system_prompt"] = ("new_system_prompt", dataset.value("new_system_prompt", str))

    if dataset.name == "dataset_val":
        dataset.ignore("packed", "held-out rows are scored one by one, with the same loss", unless=[False])
    elif dataset.value("packed", bool):
        keys["packed"] = ("packed", True)
        dataset.differs("packed", "packs are filled by best fit and not in file order, so there are fewer, fuller ones")
    return keys
