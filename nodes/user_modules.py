"""Imports users' Python files, so that each folder's modules stay its own.

A file may import its neighbours, as a script may, but two pipelines can each have a `helpers.py`. So a folder is a
package with a private name, and its modules get an `__import__` that looks in the folder first. That also holds for an
import inside a function, long after loading, and nothing in it depends on which thread runs.

Code that imports by a name in a string, as `pickle` and `importlib` do, passes `__import__` by. If nothing else has
that name, it is given the calling folder's module.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_PREFIX = "_tightrope_folder_"
_INSTALLED = {"site-packages", "dist-packages"}

_lock = threading.RLock()
_numbers = count()
_newest: dict[Path, _Folder] = {}
_by_package: dict[str, _Folder] = {}
_plain_names: dict[str, Path] = {}  # Folders' modules that are in sys.modules under their plain names too.


class UserFile(NamedTuple):
    """An imported file, and the other files in its folder that it imports, at any depth and in any function."""

    module: ModuleType
    helpers: tuple[Path, ...]


def import_file(path: Path) -> UserFile:
    """Run a file's code, unless it has been run already and neither it nor a module beside it has changed since."""
    with _lock:
        if _PrivateFinder not in sys.meta_path:
            sys.meta_path.insert(0, _PrivateFinder)
            sys.meta_path.append(_PlainNameFinder)
        importlib.invalidate_caches()
        folder = _newest.get(path.parent)
        if folder is None or folder.has_changed():
            folder = _newest[path.parent] = _Folder(path.parent)
        return folder.import_file(path)


class _Folder:
    """One version of a folder's modules."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._package = f"{_PREFIX}{next(_numbers)}"
        self._roots = [str(path)]  # Where its modules are looked for.
        self._files: dict[Path, UserFile] = {}
        self._is_own: dict[str, bool] = {}
        self.sources: dict[Path, bytes] = {}  # As they were run.
        self.builtins = vars(builtins) | {"__import__": self._import}
        package = module_from_spec(ModuleSpec(self._package, None, is_package=True))
        package.__path__ = self._roots
        sys.modules[self._package] = package
        _by_package[self._package] = self

    def has_changed(self) -> bool:
        try:
            return any(path.read_bytes() != source for path, source in list(self.sources.items()))
        except OSError:
            return True

    def import_file(self, path: Path) -> UserFile:
        if path not in self._files:
            _forget_plain_names()
            self._is_own.clear()
            name = f"{self._package}.{path.stem.replace('.', '_')}"
            module = sys.modules.get(name)
            if module is None or module.__file__ != str(path):
                module = self._run(name, path)
            imported_by_name = sorted(filter(Path.is_file, _plain_names.values()))
            self._files[path] = UserFile(module, self._imported_from([path, *imported_by_name])[1:])
        return self._files[path]

    def _run(self, name: str, path: Path) -> ModuleType:
        loader = _FolderLoader(name, str(path), self)
        spec = ModuleSpec(name, loader, origin=str(path))
        spec.has_location = True
        module = sys.modules[name] = module_from_spec(spec)  # pydantic and dataclasses look annotations up there.
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        return module

    def own_module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._package}.{name}")

    def find(self, name: str) -> ModuleSpec | None:
        """Give a top-level module or package in the folder, or in one below it that its code has put on sys.path."""
        for entry in list(sys.path):
            path = Path(entry)
            is_below = path.is_absolute() and path.is_relative_to(self._path) and not _is_installed(path)
            if is_below and entry not in self._roots:
                self._roots.append(entry)
        return _find(name, self._roots)

    def owns(self, name: str) -> bool:
        """Say whether `import name` means a module of the folder's."""
        if name not in self._is_own:
            self._is_own[name] = self._decide(name)
        return self._is_own[name]

    def _decide(self, name: str) -> bool:
        spec = self.find(name)
        if spec is None or name == "tightrope":
            return False
        loaded = None if name in _plain_names else sys.modules.get(name)
        if spec.origin is None:  # A folder with no __init__.py may be only data, so it gives way to any real module.
            elsewhere = _find(name, sys.path)
            return loaded is None and name not in sys.stdlib_module_names and not (elsewhere and elsewhere.origin)
        if loaded is None:
            return True
        # A library that is in use stays itself. So does this very file, if the program has imported it.
        file = getattr(loaded, "__file__", None)
        is_library = name in sys.stdlib_module_names or (file is not None and _is_installed(Path(file)))
        return not is_library and not (file and Path(file).resolve() == Path(spec.origin).resolve())

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        # C code, such as pickle's, passes an empty list and then reads sys.modules under the plain name.
        if level or fromlist == [] or not self.owns(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]

    def _imported_from(self, starts: Sequence[Path]) -> tuple[Path, ...]:
        """These files and all in the folder that they import. It goes by their text, and not by what has run so far."""
        files = list(dict.fromkeys(starts))
        for file in files:  # It grows meanwhile.
            for relative_to, name in _imports_in(file):
                if relative_to or name.partition(".")[0] != "tightrope":
                    roots = [str(relative_to)] if relative_to else self._roots
                    files += [found for found in _files_of(name, roots) if found not in files]
        return tuple(files)


def _is_installed(path: Path) -> bool:
    """Say whether this is a part of Python or of a library. A project's folder often has its environment in it."""
    return bool(_INSTALLED & set(path.parts)) or path.is_relative_to(Path(inspect.__file__).parent)


def _find(name: str, roots: Sequence[str]) -> ModuleSpec | None:
    return PathFinder.find_spec(name, list(roots)) if name else None


def _imports_in(file: Path) -> Iterator[tuple[Path | None, str]]:
    """Give each dotted name that a file may import, with the folder that it is relative to, if it is."""
    with suppress(OSError, SyntaxError, ValueError):  # Importing it reports that. It may also be a compiled module.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((None, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
                relative_to = file.parents[node.level - 1] if node.level else None
                for alias in node.names:
                    yield relative_to, f"{node.module}.{alias.name}" if node.module else alias.name


def _files_of(name: str, roots: Sequence[str]) -> Iterator[Path]:
    """Give the file of each package on the way to a dotted name, and its own, as far as they are found."""
    for part in name.split("."):
        spec = _find(part, roots)
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin)
        roots = [str(Path(root, part)) for root in roots]


def _forget_plain_names() -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] in _plain_names:
            del sys.modules[name]
    _plain_names.clear()


class _FolderLoader(SourceFileLoader):
    """Runs a folder's module from its source. Cached bytecode could miss an edit that keeps the size and the second."""

    def __init__(self, name: str, path: str, folder: _Folder) -> None:
        super().__init__(name, path)
        self._folder = folder

    def exec_module(self, module: ModuleType) -> None:
        source = self._folder.sources[Path(self.path)] = Path(self.path).read_bytes()
        vars(module)["__builtins__"] = self._folder.builtins
        exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))


class _PrivateFinder:
    """Finds the modules below a folder's private package."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        folder = _by_package.get(name.partition(".")[0])
        spec = PathFinder.find_spec(name, path) if folder else None
        if folder and spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FolderLoader(name, spec.origin, folder)
        return spec


class _PlainNameFinder:
    """Answers for a name that nothing else has, if code from a folder that has it is on the stack."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        frame = inspect.currentframe() if path is None else None
        while frame:
            folder = _by_package.get(str(frame.f_globals.get("__name__")).partition(".")[0])
            spec = folder.find(name) if folder else None
            if folder and spec:
                return ModuleSpec(name, _AliasLoader(name, spec.origin or "", folder))
            frame = frame.f_back
        return None


class _AliasLoader(_FolderLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = self._folder.own_module(self.name)
        _plain_names[self.name] = Path(self.path)
