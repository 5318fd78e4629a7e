"""Code that runs while Python shuts down, or that interrupts a read, can use the mount. These also run on NFS."""

import pytest

from .support import KB, finish, make_files, start, write

SAVE = """
    import atexit, pathlib
    root = pathlib.Path(sys.argv[1])
    steadyfs.install(root)

    def save(exists=os.path.exists, open=open, root=root):
        (root / "out").mkdir(exist_ok=True)
        assert exists(root / "a") and not exists(root / "missing")
        with open(root / "a", "rb") as given, open(root / "out/saved", "wb") as saved:
            saved.write(given.read())
"""
FINALISER = """
    class Logger:
        def __del__(self, save=save):
            save()
    logger = Logger()
"""
GENERATOR = """
    def batches(save=save):
        try:
            yield
        finally:
            save()
    unfinished = batches()
    next(unfinished)
"""
HANDLER = """
    atexit.register(save)
"""
EARLIER_READ = """
    (root / "a").read_bytes()
"""


@pytest.mark.parametrize("earlier", ["", EARLIER_READ], ids=["first use", "after a read"])
@pytest.mark.parametrize("when", [FINALISER, GENERATOR, HANDLER], ids=["finaliser", "generator", "atexit"])
def test_a_file_that_is_saved_at_exit_under_install(writable, when, earlier):
    write(writable / "a", b"data")
    (writable / "out").mkdir()
    finish(start(SAVE + when + earlier, writable), 30)
    assert (writable / "out/saved").read_bytes() == b"data"


@pytest.mark.parametrize("earlier", ["", "report()"], ids=["first use", "after a read"])
@pytest.mark.parametrize("when", ["reporter = Reporter()", "atexit.register(report)"], ids=["finaliser", "atexit"])
def test_steadyfs_itself_reads_at_exit(writable, when, earlier):
    write(writable / "a", b"data")
    script = f"""
        import atexit

        def report(path=sys.argv[1]):
            steadyfs.prefetch(path)
            data = steadyfs.read_bytes(path)
            assert not steadyfs.stats()["timeouts"]
            os.write(1, data)

        class Reporter:
            def __del__(self):
                report()

        {earlier}
        {when}
    """
    assert finish(start(script, writable / "a"), 30) == "data" * (1 + bool(earlier))


def test_a_signal_handler_reads_wherever_it_interrupts_a_read(writable):
    """The tracer raises the signal once at each line of steadyfs that the main thread comes to."""
    make_files(writable, 300, KB)
    script = """
        import signal
        root = sys.argv[1]
        paths = [f"{root}/{name}" for name in sorted(os.listdir(root))]
        expected = {path: open(path, "rb").read() for path in paths}
        steadyfs.install(root)
        handled, struck = [], set()

        def checkpoint(*_):
            path = paths[len(handled) % len(paths)]
            assert os.path.exists(path) and open(path, "rb").read() == expected[path]
            handled.append(path)

        def trace(frame, event, _):
            if os.path.dirname(steadyfs.__file__) not in frame.f_code.co_filename:
                return None
            if (frame.f_code, frame.f_lineno) not in struck:
                struck.add((frame.f_code, frame.f_lineno))
                signal.raise_signal(signal.SIGUSR1)
            return trace

        signal.signal(signal.SIGUSR1, checkpoint)
        sys.settrace(trace)
        for _ in range(2):
            assert open(paths[-1], "rb").read() == expected[paths[-1]]
            steadyfs.prefetch(paths[-9:])
            assert all(open(path, "rb").read() == expected[path] for path in paths[-9:])
            assert len(os.listdir(root)) == len(paths)
        sys.settrace(None)
        print(len(handled))
    """
    assert int(finish(start(script, writable), 60)) > 200


def test_a_signal_handler_reads_in_the_middle_of_a_fork(writable):
    script = """
        import signal
        strike = lambda: signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *_: print(steadyfs.read_bytes(sys.argv[1])))
        sys.setprofile(lambda at, event, _: (event, at.f_code.co_name) == ("return", "before_fork") and strike())
        os.fork() or os._exit(0)
    """
    assert finish(start(script, write(writable / "a", b"data")), 30) == "b'data'\n"


def test_a_finaliser_reads_wherever_the_collector_runs_it(writable):
    make_files(writable, 50, KB)
    script = """
        import gc
        root = sys.argv[1]
        paths = [f"{root}/{name}" for name in os.listdir(root)]
        steadyfs.install(root)
        answers = []

        class Garbage:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                answers.append(os.path.exists(paths[0]))
                if len(answers) < 400:
                    Garbage()

        Garbage()
        gc.set_threshold(3, 1, 1)
        while len(answers) < 400:
            steadyfs.prefetch(paths)
            for path in paths:
                open(path, "rb").close()
        print(all(answers))
    """
    assert finish(start(script, writable), 60) == "True\n"
