import pytest


@pytest.fixture(autouse=True, scope="session")
def temporary_cache(tmp_path_factory):
    """Keeps the tests out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KPAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
