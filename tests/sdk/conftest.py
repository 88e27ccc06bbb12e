import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    """Installs a component of the build, and then moves it."""
    if "QUENCH_BUILD" not in os.environ:
        pytest.skip("needs a finished build's folder in QUENCH_BUILD, as ./run-tests sets it")

    def install(component):
        folder = tmp_path_factory.mktemp(component)
        command = "cmake", "--install", os.environ["QUENCH_BUILD"], "--component", component
        subprocess.run(
            [*command, "--prefix", folder / "installed"], check=True, capture_output=True
        )
        return (folder / "installed").rename(folder / "moved")

    return install


@pytest.fixture(scope="session")
def prefix(install):
    return install("sdk")
