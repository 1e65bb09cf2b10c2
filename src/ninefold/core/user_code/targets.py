"""A user's own class or function, named by Hydra's `_target_`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, first_line
from ninefold.core.user_code.calls import error_location
from ninefold.core.user_code.digests import fingerprint_target


def add_import_path(folder: str | Path) -> None:
    """Add a folder to the import path. It goes last, so that a user's file never hides a library."""
    path = str(Path(folder).resolve())
    if path not in sys.path:
        sys.path.append(path)


class Target:
    """A user's object, built from a config that has a `_target_`.

    It is pickled as that config and built again in each Ray worker, so the object itself need not be picklable.
    """

    def __init__(self, key: str, spec: Any, *, called: bool = False) -> None:
        """With `called`, a function is kept to be called later, with the spec's other keys as further arguments."""
        if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
            raise InputError(f"{key}._target_: must name a class or a function, as MODULE.NAME")
        add_import_path(Path.cwd())
        self.key = key
        self._spec = spec
        self._called = called
        self._sys_path = list(sys.path)
        # Built now, so that a mistake is reported before the run starts.
        with user_code_errors(key):
            self.value  # noqa: B018

    @functools.cached_property
    def value(self) -> Any:
        """The object, or the function with its arguments bound."""
        from hydra.utils import instantiate

        sys.path += [folder for folder in self._sys_path if folder not in sys.path]
        is_partial = self._called and not inspect.isclass(self._resolved)
        return instantiate({"_partial_": is_partial} | self._spec | {"_target_": self._resolved}, _convert_="all")

    @functools.cached_property
    def _resolved(self) -> Any:
        """The class or function that `_target_` names."""
        from hydra.utils import get_object

        name = self._spec["_target_"]
        module, _, attribute = name.rpartition(".")
        try:
            # Hydra would hide an error in the file behind one of its own.
            __import__(module or name)
            return get_object(name)
        except (ImportError, ValueError) as error:
            if module in sys.modules and not hasattr(sys.modules[module], attribute):
                reason = f"{getattr(sys.modules[module], '__file__', module)} has no {attribute}"
            elif isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                reason = f"there is no module {error.name} in this folder, in --config-dir or installed"
            else:
                raise
            raise InputError(f"{self.key}._target_: {reason}") from error

    def check_signature(self, *arguments: str) -> None:
        """Raise InputError unless it can be called with as many arguments as are named."""
        try:
            inspect.signature(self.value).bind(*arguments)
        except TypeError as error:
            raise InputError(f"{self.key}: is called as f({', '.join(arguments)}): {error}") from None

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Its part of a stage's fingerprint: its arguments, with no secrets, and digests of the user's code."""
        return fingerprint_target(self.key, self._spec)

    def __getstate__(self) -> dict[str, Any]:
        # A worker cannot import the script that is running, so what that defines is sent whole.
        dropped = ("value",) if self._spec["_target_"].startswith("__main__.") else ("value", "_resolved")
        return {name: part for name, part in vars(self).items() if name not in dropped}


@contextlib.contextmanager
def user_code_errors(where: str, *expected: type[Exception]) -> Iterator[None]:
    """Turn whatever a user's code raises into a one-line InputError, with the line of their file.

    `where` starts the message. Errors of the `expected` types pass through.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, *expected)):
            raise
        is_from_hydra = type(error).__module__.startswith("hydra")
        cause = error.__cause__ if is_from_hydra and error.__cause__ else error
        location = error_location(cause)
        # A KeyError's message is only the key.
        error_type = f"{type(cause).__name__}: " if location or isinstance(cause, LookupError) else ""
        raise InputError(f"{where}: {error_type}{first_line(cause)}{location}") from error
