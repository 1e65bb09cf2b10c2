"""A user's own class or function, named by Hydra's `_target_`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ninefold.core.errors import InputError, first_line
from ninefold.core.user_code.calls import place_of
from ninefold.core.user_code.digests import identify


def search_in(folder: str | Path) -> None:
    """Last, so that a user's file never hides a library."""
    if (path := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(path)


class Target:
    """It travels to a Ray worker as its name, and is made again there, so it may hold what cannot be pickled."""

    def __init__(self, key: str, spec: Any, *, called: bool = False) -> None:
        """With `called`, a function is kept to be called later, with the spec's other keys as further arguments."""
        if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
            raise InputError(f"{key}._target_: must name a class or a function, as MODULE.NAME")
        search_in(Path.cwd())
        self.key, self._spec, self._called, self._path = key, spec, called, list(sys.path)
        with user_code_errors(key):
            self.value  # noqa: B018

    @functools.cached_property
    def value(self) -> Any:
        from hydra.utils import instantiate

        sys.path += [folder for folder in self._path if folder not in sys.path]
        later = self._called and not inspect.isclass(self._named)
        return instantiate({"_partial_": later} | self._spec | {"_target_": self._named}, _convert_="all")

    @functools.cached_property
    def _named(self) -> Any:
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

    @property
    def identity(self) -> dict[str, Any]:
        """By name, what decides how it behaves: its arguments, with no secrets, and digests of the user's code."""
        return identify(self.key, self._spec)

    def __getstate__(self) -> dict[str, Any]:
        # A worker cannot import the script that is running, so what that defines is sent whole.
        dropped = ("value",) if self._spec["_target_"].startswith("__main__.") else ("value", "_named")
        return {name: part for name, part in vars(self).items() if name not in dropped}


@contextlib.contextmanager
def user_code_errors(where: str, *expected: type[Exception]) -> Iterator[None]:
    """Turns whatever a user's code raises into one line, with the place in their file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (InputError, *expected)):
            raise
        cause = error.__cause__ if type(error).__module__.startswith("hydra") and error.__cause__ else error
        place = place_of(cause)
        kind = f"{type(cause).__name__}: " * bool(place or isinstance(cause, LookupError))
        raise InputError(f"{where}: {kind}{first_line(cause)}{place}") from error
