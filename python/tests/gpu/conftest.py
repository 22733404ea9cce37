import os

import driver
import pytest
from rings import Rings

from harness import connect, start_agents


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not driver.gpu_count():
        assert "EMULATED_GPU_DIR" not in os.environ, "the emulated GPU's driver did not load"
        pytest.skip("needs a GPU, or scripts/emulate-gpu")


@pytest.fixture(scope="session")
def agents():
    """Two agents of one machine, which use rings on the GPU over this transport."""
    with start_agents(transport="tcp") as started:
        yield started


@pytest.fixture
def gpus():
    devices = [driver.Gpu(index) for index in range(min(driver.gpu_count(), 2))]
    yield devices
    for device in devices:
        device.open_gates()
        device.close()


@pytest.fixture
def gpu(gpus):
    return gpus[0]


@pytest.fixture
def clients(agents, gpus):
    """They close after a failed test's gates have opened, and before its memory is freed."""
    with connect(agents) as connected:
        yield connected
        for device in gpus:
            device.open_gates()


@pytest.fixture
def rings(agents):
    return Rings(agents)
