import shutil

import pytest

from tests import toy_task


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The toy's default run, which no test may change."""
    workdir = tmp_path_factory.mktemp("unbroken") / "a run 运行"
    toy_task.train(workdir)
    return workdir


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of it."""
    return shutil.copytree(unbroken, tmp_path / "run")
