"""The process in which exported modules run."""

import pytest
from standalone import Standalone


@pytest.fixture(scope="session")
def standalone(tmp_path_factory):
    runner = Standalone(lambda: tmp_path_factory.mktemp("exported"))
    yield runner
    runner.close()
