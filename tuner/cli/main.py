"""The entry point. A command's module is imported only when it runs, so that help and `ls` answer at once."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from tuner.errors import UserError, did_you_mean
from tuner.launch.console import prepare_to_exit, say, set_up_logging
from tuner.launch.exit_status import KNOWN_ENDINGS, exit_status_of
from tuner.launch.start_up import hold_garbage_collection, use_expandable_segments

# Each is a module of this package, with add_arguments(parser) and run(args).
COMMANDS = {
    "run": "finetune a model",
    "sweep": "finetune with each combination of some settings, and rank the runs",
    "ls": "list the bundled recipes, configs and job scripts",
    "cp": "copy one of them, to edit it",
    "cat": "print a config with every setting resolved",
    "validate": "check a config, without weights or data",
    "migrate": "print a config of torchtune's in our own keys",
    "download": "fetch a model from the Hugging Face hub",
    "data": "show what would be trained on",
    "verify": "rehearse a parallel layout on CPU, against one process",
    "plan": "show the memory and disk that a job needs, and which layouts fit",
    "eval": "score generated answers on the held-out rows",
    "export": "make a Hugging Face folder from a checkpoint",
    "push": "upload an export or an adapter to the Hugging Face hub",
    "report": "write a page that compares runs",
    "completion": "print the script that completes commands, configs and keys in a shell",
}


def main(argv: Sequence[str] | None = None) -> int:
    """With `argv`, the process is the caller's, and is left as it was."""
    set_up_logging()
    if argv is not None:
        return _status_of(list(argv))
    if "_ARGCOMPLETE" in os.environ:  # a shell asks what may come next
        from tuner.cli.completion import answer_shell

        answer_shell(COMMANDS, lambda name, parser: import_module(f"tuner.cli.{name}").add_arguments(parser))
    logging.getLogger("tuner").propagate = False  # or a handler that some library adds would repeat each message
    if isinstance(sys.stdout, io.TextIOWrapper):  # results go into files and pipes, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    use_expandable_segments()
    if sys.argv[1:2] == ["run"]:
        hold_garbage_collection()
    status = _status_of(sys.argv[1:])
    prepare_to_exit()
    return status


def _status_of(argv: list[str]) -> int:
    try:
        return _dispatch(argv)
    except KNOWN_ENDINGS as error:
        ending = exit_status_of(error)
        say(ending.message)
        return ending.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tune data | head`
        return 128 + signal.SIGPIPE


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "help"):
        print(_help())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(version("tune-finetuning"))
        return 0
    if name not in COMMANDS:
        raise UserError(f"{name} is not a command.{did_you_mean(name, COMMANDS)} `tune --help` lists them.")

    command = import_module(f"tuner.cli.{name}")
    summary = COMMANDS[name]
    parser = _Parser(prog=f"tune {name}", description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False)
    command.add_arguments(parser)
    args, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        parser.refuse(unknown[0])
    return command.run(args) or 0


def _help() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: tune COMMAND [arguments]\n\nFinetune language models from YAML configs.\n\ncommands:\n{commands}\n\n"
        "`tune COMMAND --help` describes one. A whole run can be one line:\n"
        "  tune run model.path=HuggingFaceTB/SmolLM2-135M-Instruct dataset.path=chats.jsonl output_dir=runs/first"
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\nSee `{self.prog} --help`.")

    def refuse(self, argument: str) -> NoReturn:
        flag = argument.partition("=")[0]
        advice = did_you_mean(flag, self._option_string_actions)
        if any(action.dest == "overrides" for action in self._actions):
            from tuner.config.keys import all_keys
            from tuner.config.other_trainers import advice_for, is_theirs

            key = flag.lstrip("-").replace("-", "_")
            if is_theirs(key):
                advice = f" {advice_for(key)} Settings take no dashes: write KEY=VALUE."
            elif key in all_keys() or not advice:
                advice = f" Settings take no dashes: write {key}=VALUE."
        raise UserError(f"{self.prog} does not take {flag}.{advice}\nSee `{self.prog} --help`.")
