"""Acting on a module as soon as it has been imported. To import it ourselves could take seconds."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class ImportWatcher:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        self._actions: dict[str, list[Callable[[Any], None]]] = {}
        self._finding: set[tuple[int, str]] = set()  # by thread
        sys.meta_path.insert(0, self)

    def when_imported(self, name: str, action: Callable[[Any], None]) -> None:
        """Now if it has been imported, or else before its importer goes on."""
        if module := sys.modules.get(name):
            action(module)
        else:
            self._actions.setdefault(name, []).append(action)

    def close(self) -> None:
        self._actions = {}
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        """A program may call this only to see whether the module exists."""
        if name not in self._actions or (asker := (threading.get_ident(), name)) in self._finding:
            return None
        self._finding.add(asker)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(asker)
        if spec and spec.loader and not isinstance(spec.loader, type):  # a class would serve other modules too
            self._act_after(spec.loader, name)
        return spec

    def _act_after(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_act(module: Any) -> None:
            if module.__name__ != name:  # one loader serves all of a zip file's modules
                execute(module)
                return
            vars(loader).pop("exec_module", None)
            actions = self._actions.pop(name, [])  # first, as cv2 imports its own name again
            try:
                execute(module)
            except BaseException:
                self._actions[name] = actions
                raise
            for action in actions:
                action(sys.modules.get(name, module))

        loader.exec_module = execute_and_act
