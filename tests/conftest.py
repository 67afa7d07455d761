from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IVOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def outside():
    """Real checkpoints and logs from other projects, which are kept out of this repository."""
    folder = Path(__file__).parents[2] / "shared" / "outside"
    if not folder.is_dir():
        pytest.skip("the outside files are absent")
    return folder
