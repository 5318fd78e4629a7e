"""Settings from `configure()`, the environment and the config file, merged in that order of strength."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import platformdirs

from . import options
from .errors import ConfigError
from .options import CACHE, POLICY, CacheSettings, Policy
from .system import real_open
from .text import is_url, printable

#: What platformdirs raises for a user with no $HOME and no passwd entry, as in many containers.
NO_HOME = (RuntimeError, KeyError)
_MOST_BYTES = 1 << 20
_OTHER_VARIABLES = ("STEADYFS_CONFIG", "STEADYFS_READERS", "STEADYFS_ROOTS", "STEADYFS_RUN", "STEADYFS_RUNTIME_DIR")
_FLAT_KEYS = (*POLICY, *(f"cache_{key}" for key in CACHE))


class Setting(NamedTuple):
    value: Any
    origin: str

    def __repr__(self) -> str:
        return f"<set by {self.origin}>"  # the value may be a credential


Table = dict[str, Setting]


@dataclass
class Settings:
    cache: Table = field(default_factory=dict)
    defaults: Table = field(default_factory=dict)
    mounts: dict[str, Table] = field(default_factory=dict, repr=False)
    file: str | None = None

    def over(self, weaker: Settings) -> Settings:
        prefixes = weaker.mounts | self.mounts
        mounts = {prefix: weaker.mounts.get(prefix, {}) | self.mounts.get(prefix, {}) for prefix in prefixes}
        return Settings(weaker.cache | self.cache, weaker.defaults | self.defaults, mounts, self.file or weaker.file)

    def for_cache(self) -> CacheSettings:
        return CacheSettings(**{key: setting.value for key, setting in self.cache.items()})

    def may_keep_pixels(self) -> bool:
        tables = [self.defaults, *self.mounts.values()]
        return any(table["keep_pixels"].value for table in tables if "keep_pixels" in table)

    def can_be_sent_whole(self) -> bool:
        """Whether a worker gets all the storage options."""
        tables = [self.defaults, *self.mounts.values()]
        given = [table["storage_options"] for table in tables if "storage_options" in table]
        return all(options.can_pickle(dict(setting.value)) for setting in given)

    def table(self, prefixes: Iterable[str]) -> Table:
        """The settings below `prefixes`, which go from the shortest to the longest."""
        table = dict(self.defaults)
        for prefix in prefixes:
            table |= self.mounts[prefix]
        return table


def policy(table: Table) -> Policy:
    return Policy(**{key: setting.value for key, setting in table.items()})


def load(folders: Sequence[str] = (os.curdir,)) -> Settings:
    """`folders` are the working folder and earlier ones, the latest first."""
    return _from_environment(folders[-1]).over(_from_file(folders))


def from_arguments(arguments: Mapping[str, object]) -> Settings:
    flat = {key: value for key, value in arguments.items() if key != "mounts"}
    for key in flat:
        _known(key, [*_FLAT_KEYS, "mounts"], "configure()")
    settings = _from_flat({key: Setting(value, "configure()") for key, value in flat.items()})
    settings.mounts = _mounts(arguments.get("mounts", {}), "configure()", "")
    return settings


def _from_environment(base: str) -> Settings:
    variables = {f"STEADYFS_{key.upper()}": key for key in _FLAT_KEYS}
    flat = {}
    for name, value in os.environ.items():
        if name.startswith("STEADYFS_") and name not in _OTHER_VARIABLES and value:
            _known(name, [*variables, *_OTHER_VARIABLES], "the environment")
            flat[variables[name]] = Setting(value, f"${name}")
    return _from_flat(flat, base)


def _from_flat(flat: Table, base: str = "") -> Settings:
    settings = Settings()
    for key, (value, origin) in flat.items():
        table, parsers = (settings.cache, CACHE) if key.startswith("cache_") else (settings.defaults, POLICY)
        table |= _parse({key.removeprefix("cache_"): value}, parsers, origin, base)
    return settings


def _from_file(folders: Sequence[str]) -> Settings:
    named = os.environ.get("STEADYFS_CONFIG")
    if named:
        files = [os.path.join(folder, os.path.expanduser(named)) for folder in folders]
    else:
        files = [os.path.join(folder, "steadyfs.toml") for folder in (*folders, *_config_folders())]
    for file in files:
        try:
            with real_open(file, "rb") as stream:
                content = stream.read(_MOST_BYTES + 1)
        except OSError as error:
            # A folder that this user may not enter hides no config that was meant for them.
            if (named and file == files[-1]) or os.access(file, os.F_OK) or not isinstance(error, _ABSENT):
                raise ConfigError(f"{printable(file)}: cannot read the config file: {error.strerror}") from None
        else:
            return parse_file(content, os.path.abspath(file))
    return Settings()


_ABSENT = (FileNotFoundError, NotADirectoryError, PermissionError)


def _config_folders() -> list[str]:
    folders = []
    with contextlib.suppress(*NO_HOME):
        folders.append(platformdirs.user_config_dir("steadyfs", False))
    return folders + platformdirs.site_config_dir("steadyfs", False, multipath=True).split(os.pathsep)


def parse_file(content: bytes, file: str) -> Settings:
    where, base = printable(file), os.path.dirname(file)
    if len(content) > _MOST_BYTES:
        raise ConfigError(f"{where}: a config file may hold 1 MiB at most")
    try:
        document = _keys(tomllib.loads(content.decode("utf-8-sig")), where)
    except UnicodeDecodeError:
        raise ConfigError(f"{where}: not UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Text needs straight quotes, as in timeout = "10s" and [mounts."/data"]; true is in lower case'
        raise ConfigError(f"{where}: not valid TOML: {printable(error)}. {hint}; a note starts with #") from None
    for name in document:
        _known(name, ["cache", "defaults", "mounts"], where)
    return Settings(
        _parse(document.get("cache", {}), CACHE, f"{where} [cache]", base),
        _parse(document.get("defaults", {}), POLICY, f"{where} [defaults]", base),
        _mounts(document.get("mounts", {}), where, base),
        file,
    )


def _mounts(tables: object, origin: str, base: str) -> dict[str, Table]:
    if not isinstance(tables, Mapping):
        raise ConfigError(f'{origin}: "mounts" must be a table of folders or URLs')
    mounts: dict[str, Table] = {}
    for name, table in tables.items():
        where = f'{origin} [mounts."{printable(name)}"]'
        try:
            prefix = name.removesuffix("/") if is_url(str(name)) else _absolute(options.folder(name), base)
        except ValueError as error:
            raise ConfigError(f"{where}: {error}") from None
        if prefix in mounts:
            raise ConfigError(f"{where}: this folder is listed twice")
        mounts[prefix] = _parse(table, POLICY, where, base)
    return mounts


def _parse(table: object, parsers: options.Parsers, origin: str, base: str) -> Table:
    parsed = {}
    for key, value in _keys(table, origin).items():
        _known(key, parsers, origin)
        try:
            result = parsers[key](value)
        except ValueError as error:
            shown = "" if key == "storage_options" else f" = {printable(repr(value))[:200]}"
            raise ConfigError(f"{origin}: {key}{shown}: {error}") from None
        parsed[key] = Setting(_absolute(str(result), base) if key == "dir" else result, origin)
    return parsed


def _absolute(path: str, base: str) -> str:
    return os.path.abspath(os.path.join(base, path))


def _keys(table: object, origin: str) -> dict[str, object]:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{origin}: expected a table of settings")
    plain = {re.sub("[- ]", "_", str(key).lower()): value for key, value in table.items()}
    if len(plain) < len(table):
        raise ConfigError(f"{origin}: a key is given twice, in different spellings")
    return plain


def _known(key: str, valid: Iterable[str], origin: str) -> None:
    valid = list(valid)
    if key in valid:
        return
    section = "[cache]" if key in CACHE else "[defaults]" if key in POLICY else None
    advice = f'did you mean "{options.nearest(key, valid)}"?'
    if f"cache_{key}" in valid:
        advice = f'did you mean "cache_{key}"?'
    elif section:
        advice = f"it belongs under {section}"
    raise ConfigError(f'{origin}: unknown key "{printable(key)}"; {advice}')
