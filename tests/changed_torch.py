"""Runs loaders on versions of torch whose private API has changed, and prints a line of JSON for each.

Each version is torch's own source after a substitution, so it works, but under other names. Each runs in a fork, so
that torch is imported only once.
"""

import importlib.machinery
import importlib.util
import json
import logging.handlers
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path

from torch.utils import data

NAMES = [
    "_get_iterator",
    "_index_sampler",
    "_auto_collation",
    "_BaseDataLoaderIter",
    "_SingleProcessDataLoaderIter",
    "_MultiProcessingDataLoaderIter",
    "_reset",
    "_next_data",
    "check_worker_number_rationality",
    "WorkerInfo",
]
#: A pattern and its replacement. The first word is the name that the warning should give.
CHANGES = {
    **{f"{name} is renamed": (rf"\b{name}\b", f"{name}_renamed") for name in NAMES},
    "_get_iterator has a new parameter": (r"(_get_iterator\((self)?)\)", r"\1, new=1)"),
    "_reset has another parameter": (r"\bfirst_iter\b", "is_first"),
    "WorkerInfo is a tuple": (r"(@.*\n)?class WorkerInfo:", "import typing\nclass WorkerInfo(typing.NamedTuple):"),
}
HARMLESS = {
    "nothing is changed": (r"\Z", ""),
    "a method is wrapped": (r"def _next_data\(self\)", "def _next_data(self, *args, **kwargs)"),
}
WAYS = ["our loader", "install", "our loader under install"]


class ChangedImporter(importlib.machinery.SourceFileLoader):
    change = "nothing is changed"

    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self) if name == self.name else None

    def get_code(self, name):
        source = Path(self.path).read_text("utf-8")
        pattern, replacement = (HARMLESS | CHANGES)[self.change]
        source = re.sub(pattern, replacement, source).replace("(, ", "(")
        return compile(source, self.path, "exec")


class Numbers(data.Dataset):
    """Each sample tells whether its worker, if there is one, shows the user this very data set."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        worker = data.get_worker_info()
        return index if worker is None or worker.dataset is self else -1


def run(change, way):
    modules = [data._utils.worker, data.dataloader]
    ChangedImporter.change = change
    for module in modules:
        del sys.modules[module.__name__]
        sys.meta_path.insert(0, ChangedImporter(module.__name__, module.__file__))
    warnings = logging.handlers.BufferingHandler(100)
    logging.getLogger("steadyfs").addHandler(warnings)

    import steadyfs

    if "install" in way:
        steadyfs.install(os.getcwd())
    worker, dataloader = (importlib.import_module(module.__name__) for module in modules)
    data.DataLoader, data.get_worker_info = dataloader.DataLoader, worker.get_worker_info

    kind, options = data.DataLoader, {}
    if "our loader" in way:
        kind, options = importlib.import_module("steadyfs.torch").DataLoader, {"skip_corrupt": 1}
    loaders = [kind(Numbers(), 2, **options), kind(Numbers(), 2, num_workers=1, persistent_workers=True, **options)]
    iterators = (iter(loader) for loader in loaders for _ in range(2))
    epochs = [(type(iterator).__module__, [batch.tolist() for batch in iterator]) for iterator in iterators]
    return {"epochs": epochs, "warnings": [record.getMessage() for record in warnings.buffer]}


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    for change in HARMLESS | CHANGES:
        for way in WAYS:
            if os.fork() == 0:
                try:
                    outcome = run(change, way)
                except Exception:
                    outcome = {"error": traceback.format_exc()}
                print(json.dumps({"change": change, "way": way, **outcome}), flush=True)
                os._exit(0)
            os.wait()
