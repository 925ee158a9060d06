"""The process in which exported modules run."""

import pytest
from standalone import Standalone


@pytest.fixture(scope="session")
def standalone(tmp_path_factory, pytestconfig):
    runner = Standalone(lambda: tmp_path_factory.mktemp("exported"), pytestconfig.getoption("--compiled"))
    yield runner
    runner.close()
