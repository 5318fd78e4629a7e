"""Installed as a user would install it: outside the checkout, and without torch."""

import os
import shutil
import subprocess
import sys

import pytest

from .support import ROOT, encoded, picture, write


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_reads_through_a_mount(mount, source, tmp_path, route):
    def run(*argv, **options):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "COVERAGE"))}
        return subprocess.check_output(argv, text=True, env=environment, **options)

    project, environment = tmp_path / "project", tmp_path / "environment"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, project)
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
        ):
            run("git", "-C", project, *step)
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    requirement = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement)
    write(source / "a.png", encoded(picture()))
    mount.set(error_ppm=200_000)
    script = """if True:
        import importlib.resources, importlib.util, sys, fsspec
        from PIL import Image
        print(importlib.util.find_spec("torch"), importlib.resources.files("steadyfs").joinpath("py.typed").is_file())
        print(Image.open(sys.argv[1]).size, fsspec.open("steady://" + sys.argv[1]).open().read(4)[1:])
    """
    out = run(environment / "bin/steadyfs", "run", "--root", mount.path, python, "-c", script, mount.path / "a.png")
    assert out.splitlines() == ["None True", "(48, 32) b'PNG'"]
    launcher = ["env", "PYTHONPATH=.", python, "-c", "print(open(input(), 'rb').raw)"]
    argv = [environment / "bin/steadyfs", "run", "--root", mount.path, *launcher]
    assert "<steadyfs file" in run(*argv, input=str(mount.path / "a.png"))
    assert run(python, "-c", "import sys; print({'steadyfs', 'importlib.util'} & set(sys.modules))") == "set()\n"
    missing = subprocess.run(
        [python, "-c", "import steadyfs; steadyfs.read_bytes('s3://a/b')"], capture_output=True, text=True
    )
    assert "[s3] extra" in missing.stderr
