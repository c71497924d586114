import functools
import gc

import pytest

from kpad.runtime.compatibility import obstacle_to
from kpad.targets import find_target


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_device(target): skipped where the target cannot run")


def pytest_collection_modifyitems(items):
    """Vulkan comes last: lavapipe keeps two cores busy from when its device is opened.

    The tuner's long tests come first, or one worker would still be at them by then.
    """
    items.sort(key=lambda item: ("vulkan" in devices_of(item), item.path.parent.name != "tuning"))


def pytest_collection_finish():
    """PyTorch, JAX and the rest are imported by now. No later collection need walk them."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    for target in devices_of(item):
        if obstacle := missing_for(target):
            pytest.skip(f"it needs {obstacle}")


def devices_of(item):
    return [mark.args[0] for mark in item.iter_markers("needs_device")]


@functools.cache
def missing_for(target):
    return obstacle_to(find_target(target))


@pytest.fixture(autouse=True, scope="session")
def temporary_cache(tmp_path_factory):
    """Keeps the tests out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KPAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
