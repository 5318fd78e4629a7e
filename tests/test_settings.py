"""Where settings come from, and what a mistake is told."""

import errno
import math
import re

import pytest

import steadyfs
from steadyfs._base import options, settings
from steadyfs._runtime import current_runtime

from .support import ROOT, new_job, posix_only, write

CLEAN = '[cache]\nmax_size = "2GB"\n\n[defaults]\ntimeout = "3s"\nrevalidate = "never"\nretry_also = ["EACCES", 2]\n'


def policy(path="x"):
    return current_runtime().router.locate(path).route.policy


def use(text, tmp_path):
    write(tmp_path / "work" / "steadyfs.toml", text if isinstance(text, bytes) else text.encode())
    new_job()


@pytest.mark.parametrize("file", sorted((ROOT / "config").glob("*.toml")), ids=lambda file: file.name)
def test_each_shipped_file_loads(file, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    monkeypatch.setenv("STEADYFS_CONFIG", str(file))
    assert current_runtime().settings.file == str(file)
    assert current_runtime().settings.mounts


def test_the_example_shows_every_key():
    text = (ROOT / "config" / "example.toml").read_text()
    assert [key for key in (*options.POLICY, *options.CACHE) if not re.search(rf"^(# )?{key} = ", text, re.M)] == []


def test_the_defaults():
    assert policy() == options.Policy(10, 900, 128, 0, frozenset(), None, {})


def test_configure_beats_the_environment_beats_the_file_but_a_mount_beats_all(tmp_path, monkeypatch):
    data = tmp_path / "data"
    use(f"[defaults]\ntimeout = 1\nmax_open = 1\ngive_up_after = 1\n[mounts.'{data}']\ntimeout = 9", tmp_path)
    monkeypatch.setenv("STEADYFS_TIMEOUT", "2s")
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "2")
    steadyfs.configure(timeout="3s")
    assert (policy().timeout, policy().max_open, policy().give_up_after) == (3, 2, 1)
    assert (policy(data / "a").timeout, policy(data / "a").max_open) == (9, 2)


def test_the_longest_prefix_wins_by_whole_components(tmp_path):
    data = tmp_path / "data"
    steadyfs.configure(mounts={data / "set": {"timeout": 2}, f"{data}/": {"timeout": 1, "max_open": 5}})
    steadyfs.configure(mounts={data / "set" / "one.h5": {"timeout": 3}})
    paths = ("set/a", "set/deep/a", "set2/a", "set/../a", "set/one.h5", "../a")
    assert [policy(f"{data}/{path}").timeout for path in paths] == [2, 2, 1, 1, 3, 10]
    assert policy(data / "set/a").max_open == 5


@posix_only
def test_the_file_is_the_first_of_the_working_user_and_site_folders(tmp_path):
    for number, folder in enumerate(["site-config/steadyfs", "user-config/steadyfs", "work"], 1):
        write(tmp_path / folder / "steadyfs.toml", b"[defaults]\nmax_open = %d" % number)
        new_job()
        assert policy().max_open == number


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n\n# My settings\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.upper(),
        CLEAN.replace("max_size", "Max-Size").replace("2GB", "2 gb").replace("3s", "3 seconds"),
        CLEAN.replace('["EACCES", 2]', '"eacces; ENOENT"'),
    ],
)
def test_a_file_as_people_save_it(text, tmp_path):
    use(text, tmp_path)
    assert (policy().timeout, policy().revalidate, policy().retry_also) == (3, math.inf, {errno.EACCES, 2})
    assert current_runtime().location.settings.max_size == 2 * 10**9


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[defaults]\ntimout = 3", 'unknown key "timout"; did you mean "timeout"'),
        ("[default]\ntimeout = 3", 'did you mean "defaults"'),
        ("timeout = 3", "belongs under [defaults]"),
        ("[defaults]\nmax_size = 3", "belongs under [cache]"),
        ('[mounts."/d"]\nrevalidate = "nevr"', 'did you mean "never"'),
        ('[defaults]\ntimeout = "soon"', "timeout = 'soon': expected a duration"),
        ("[defaults]\ntimeout = -1", "expected a duration"),
        ("[defaults]\ntimeout = 0", "expected a duration"),
        ("[defaults]\nrevalidate = false", "expected a duration"),
        ("[defaults]\nmax_open = 0", "from 1 to 4096"),
        ("[defaults]\nmax_open = true", "whole number"),
        ('[defaults]\nuse_cache = "maybe"', "true or false"),
        ('[defaults]\nuse_cache = ""', "true or false"),
        pytest.param('[cache]\ndir = "~nobody-of-that-name/cache"', "no such home folder", marks=posix_only),
        ('[defaults]\nretry_also = ["EACCESS"]', 'did you mean "EACCES"'),
        ('[defaults]\nstorage_options = "hunter22"', "storage_options: expected a table"),
        ('[cache]\nmax_size = "1,5GB"', "expected a size"),
        ("[cache]\nmin_free = 0.15", '"15%"'),
        ('[cache]\nmin_free = "150%"', "below 100%"),
        ('[cache]\ndir = "$NO_SUCH_VARIABLE/cache"', "NO_SUCH_VARIABLE is not set"),
        ('[cache]\ndir = "${NO_SUCH_VARIABLE}"', "NO_SUCH_VARIABLE is not set"),
        ("[cache]\ndir = 3", "name of a folder"),
        ('[mounts."$NO_SUCH_VARIABLE"]', "is not set"),
        ("[defaults]\ntimeout = 1\nTimeout = 2", "twice"),
        ('[mounts."/d"]\n[mounts."/d/"]', "twice"),
        ("mounts = 3", "table of folders"),
        ("[mounts]\ntimeout = 3", "table of settings"),
        ("My settings\n[defaults]", "not valid TOML"),
        (CLEAN.encode("utf-16"), "save the file as UTF-8"),
        pytest.param("#" * 2**21, "1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, words, tmp_path):
    use(text, tmp_path)
    with pytest.raises(steadyfs.ConfigError) as raised:
        steadyfs.read_bytes("x")
    assert words in str(raised.value)
    assert "steadyfs.toml" in str(raised.value)
    assert "hunter22" not in str(raised.value)


def test_mistakes_in_configure_and_the_environment(monkeypatch):
    for arguments, words in [
        ({"timout": 1}, '"timeout"'),
        ({"max_size": 1}, '"cache_max_size"'),
        ({"max_open": 0}, "1 to"),
    ]:
        with pytest.raises(steadyfs.ConfigError, match=words):
            steadyfs.configure(**arguments)
    assert policy().max_open == 128
    for name, value, words in [
        ("STEADYFS_TIMEOUTS", "1", '"STEADYFS_TIMEOUT"'),
        ("STEADYFS_CONFIG", "gone.toml", "gone.toml"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(steadyfs.ConfigError, match=words):
            patch.setenv(name, value)
            settings.load()


def test_folders_in_a_file_are_relative_to_it(tmp_path, monkeypatch):
    monkeypatch.delenv("STEADYFS_CACHE_DIR")
    monkeypatch.setenv("NAME", "fast")
    monkeypatch.setenv("STEADYFS_CONFIG", str(write(tmp_path / "project" / "a.toml", b'[cache]\ndir = "${NAME}/c"')))
    assert current_runtime().location.settings.dir == str(tmp_path / "project" / "fast" / "c")


def test_a_working_folder_that_hangs_is_reported(mount, monkeypatch, warned):
    monkeypatch.setattr(options.Policy, "timeout", 0.1)
    monkeypatch.setattr(options.Policy, "give_up_after", 0.2)
    monkeypatch.chdir(mount.path)
    mount.set(hang=1)
    try:
        with pytest.raises(steadyfs.SourceUnavailableError, match="STEADYFS_CONFIG"):
            steadyfs.stats()
    finally:
        mount.set(hang=0)
    assert "config file" in warned()[0]


@pytest.mark.parametrize("first_use", [policy, steadyfs.configure])
@pytest.mark.parametrize("named", [False, True])
def test_the_config_file_stays_in_force_after_a_chdir(tmp_path, monkeypatch, first_use, named):
    if named:
        monkeypatch.setenv("STEADYFS_CONFIG", "steadyfs.toml")
    use("[defaults]\ntimeout = 7", tmp_path)
    first_use()
    monkeypatch.chdir(tmp_path)
    steadyfs.configure(max_open=3)
    assert (policy().timeout, policy().max_open) == (7, 3)


def test_a_config_file_in_a_later_working_folder_is_found(tmp_path, monkeypatch):
    steadyfs.configure(max_open=3)
    monkeypatch.chdir(write(tmp_path / "project/steadyfs.toml", b"[defaults]\ntimeout = 7").parent)
    assert (policy().timeout, policy().max_open) == (7, 3)
