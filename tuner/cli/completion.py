"""`tune completion`: the line that makes a shell complete `tune`, and the answers that the shell then asks for."""

import argparse
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import argcomplete

from tuner.config import bundled
from tuner.config.keys import all_keys, section_in, words_of

_SHELLS = ("bash", "zsh", "fish")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SHELLS, help="the shell to print the script for")
    parser.epilog = 'Add eval "$(tune completion bash)" to ~/.bashrc, or the like for your shell.'


def run(args: argparse.Namespace) -> None:
    print(argcomplete.shellcode(["tune"], shell=args.shell))


def answer_shell(commands: Mapping[str, str], add_arguments_of: Callable[[str, argparse.ArgumentParser], None]) -> None:
    """It ends the process. Only the command that was typed is imported, so that the answer comes at once."""
    parser = argparse.ArgumentParser(prog="tune")
    subparsers = parser.add_subparsers()
    typed = os.environ.get("COMP_LINE", "").split()[1:2]
    for name, summary in commands.items():
        command = subparsers.add_parser(name, help=summary)
        if [name] == typed:
            add_arguments_of(name, command)
            _add_completers(command)
    argcomplete.autocomplete(
        parser,
        always_complete_options=False,
        default_completer=lambda prefix, **_: _paths(prefix),  # type: ignore[arg-type]
    )


def _add_completers(parser: argparse.ArgumentParser) -> None:
    takes_settings = any(action.dest == "overrides" for action in parser._actions)

    def naming(names: Iterable[str]) -> Callable[..., list[str]]:
        return lambda prefix, **_: [*names, *_paths(prefix)]

    def settings(prefix: str, **_: object) -> list[str]:
        return _settings(prefix)

    def naming_or_setting(names: Iterable[str]) -> Callable[..., list[str]]:
        """argparse gives an optional positional argument whatever comes first, even a setting."""
        return lambda prefix, **_: [*names, *_paths(prefix), *(_settings(prefix) if prefix and takes_settings else [])]

    completers = {
        "recipe": naming_or_setting(bundled.recipes()),
        "named_config": naming_or_setting(bundled.configs()),
        "config": naming(bundled.configs()),
        "name": lambda **_: [*bundled.recipes(), *bundled.configs(), *bundled.scripts()],
        "overrides": settings,
        "vary": settings,
    }
    for action in parser._actions:
        if action.dest in completers:
            action.completer = completers[action.dest]  # type: ignore[attr-defined]


def _settings(prefix: str) -> list[str]:
    """Keys, a section at a time; after the `=`, the key's fixed words, or paths."""
    keys = all_keys()
    name, equals, value = prefix.partition("=")
    if equals:
        words = words_of(keys[name].type) if name in keys else []
        is_path = name.endswith(("path", "_dir", "adapter", "checkpoint", "template"))
        return [f"{name}={each}" for each in [*words, *(_paths(value) if is_path else [])]]
    shown = [each for each in keys if each.count(".") == prefix.count(".")]
    found = [f"{each}." if section_in(keys[each].type) else f"{each}=" for each in shown if each.startswith(prefix)]
    if len(found) == 1 and found[0].endswith("."):  # the shell would end the word with a space
        return _settings(found[0])
    return found


def _paths(prefix: str) -> list[str]:
    folder, slash, start = prefix.rpartition("/")
    try:
        entries = [each for each in Path(folder + slash).expanduser().iterdir() if each.name.startswith(start)]
        visible = [each for each in entries if start or not each.name.startswith(".")]
        return sorted(folder + slash + each.name + ("/" if each.is_dir() else "") for each in visible)
    except (OSError, RuntimeError):  # RuntimeError: there is no such ~user
        return []
