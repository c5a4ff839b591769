"""Starts gpucheck in a test's child, if that ever imports torch.

Any Python 3 may run this, with or without the plugin, so it imports nothing that is not loaded already.
"""

import os
import sys


class TorchTripwire:
    is_spent = False  # It stays on `sys.meta_path`, over which its caller is looping.

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.is_spent:
            return None
        self.is_spent = True
        try:
            from pytest_gpucheck.engine.children.child import await_torch
        except Exception as error:
            _leave_note(error)
            return None
        watcher = await_torch(_FOLDER, ends_last=True)
        return watcher and watcher.find_spec(name)

    def invalidate_caches(self) -> None:
        pass


def _leave_note(error: Exception) -> None:
    """For `journal.take_notes`."""
    import contextlib
    import importlib.util

    if importlib.util.find_spec("torch"):
        from pathlib import Path

        note = Path(_FOLDER, "children", f"stranger-{os.getpid()}")
        with contextlib.suppress(OSError):
            note.parent.mkdir(exist_ok=True)
            note.symlink_to(sys.executable + ": " + str(error)[:200])


def _end_last() -> None:
    """Exit handlers run in reverse order, so ours must be the first, long before `import torch`."""
    was_loaded = "atexit" in sys.modules
    import atexit

    atexit.register(lambda: getattr(sys.modules.get(_CHILD), "end", int)())
    if not was_loaded:
        del sys.modules["atexit"]


def _mark_hidden_gpus() -> None:
    """For `device/visibility.py`, which then sees whether the program has set the variable itself."""
    visible = os.environb.get(b"CUDA_VISIBLE_DEVICES")
    if visible is not None and visible == os.environb.get(b"GPUCHECK_IGNORED_VISIBLE_DEVICES"):
        os.environb[b"CUDA_VISIBLE_DEVICES"] = type("Inherited", (bytes,), {})(visible)


def _step_aside() -> None:
    """Loads the `sitecustomize` that we hide. If there is none, `site` expects the ImportError."""
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    del sys.modules[__name__]
    __import__(__name__)


_FOLDER = os.environ.get("GPUCHECK_CHILDREN", "")
_CHILD = "pytest_gpucheck.engine.children.child"

if __name__ == "sitecustomize":
    if _FOLDER:
        sys.meta_path.insert(0, TorchTripwire())  # type: ignore[arg-type]
        _mark_hidden_gpus()
        if sys.version_info >= (3, 10):  # noqa: UP036
            _end_last()
    _step_aside()
