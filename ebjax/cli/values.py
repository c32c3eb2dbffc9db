"""How an option's value is read, and what repeating the option means. Plain argparse keeps only the last."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

ByColumn = str | dict[str, str] | None  # what `choice_or_pairs` reads

# A name may hold commas and equals signs, as the terms bs(age, 3) and I(k == 1) do. A value holds neither.
_PAIR = re.compile(r"(.+?)=([^=,]*)(?:,|$)")
_GIVEN = "options given"  # no option can have this name


def _value_or_pairs(text: str, read: Callable[[str], Any]) -> Any:
    """One value for everything, or a dict from "name=value,name=value"."""
    if "=" not in text:
        return read(text)
    if unread := _PAIR.sub("", text):
        raise argparse.ArgumentTypeError(f"{unread!r} is not like name=value")
    pairs: dict[str, Any] = {}
    for name, written in _PAIR.findall(text):
        value = read(written)
        if pairs.setdefault(name.strip(), value) != value:
            raise argparse.ArgumentTypeError(f"{name.strip()!r} has two values. Give it one.")
    return pairs


def number_or_pairs(text: str) -> Any:
    """Either "2", or "age=3,income=2"."""

    def number(text: str) -> float:
        return int(text) if text.strip().isdigit() else float(text)

    return _value_or_pairs(text, number)


def choice_or_pairs(*choices: str) -> Callable[[str], Any]:
    """A reader of either "keep", or "pdays=keep,age=raise"."""

    def choice(text: str) -> str:
        if text.strip() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not {' or '.join(choices)}")
        return text.strip()

    return lambda text: _value_or_pairs(text, choice)


def for_column(option: ByColumn, name: str) -> str | None:
    """What the option says of this column, if anything."""
    if isinstance(option, dict):
        return option.get(name)
    return option


class KeepEvery(argparse.Action):
    """Lists and pairs add up when an option is repeated. Two values that compete are an error."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        given = vars(namespace).setdefault(_GIVEN, set())
        if self.dest in given:
            values = self._combined(getattr(namespace, self.dest), values)
        given.add(self.dest)
        setattr(namespace, self.dest, values)

    def _combined(self, earlier: Any, later: Any) -> Any:
        if self.nargs == "+":
            return [*earlier, *(value for value in later if value not in earlier)]
        if isinstance(earlier, dict) and isinstance(later, dict):
            for name in earlier.keys() & later.keys():
                if earlier[name] != later[name]:
                    raise argparse.ArgumentError(self, f"{name!r} has two values. Give it one.")
            return earlier | later
        if earlier != later:
            raise argparse.ArgumentError(self, f"given twice, as {earlier} and as {later}. Give it once.")
        return earlier
