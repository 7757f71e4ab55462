"""The option `--device`, the order and grouping of tests, and the fixtures that several folders share."""

import gc
import re
import traceback
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from test import devices, standin
from test.problems import PROBLEMS
from test.support import Step, forget_old_objects
from test.trial import trial_of

ROOT = Path(__file__).parents[1]
LONGEST = ["test_standin.py", "test_docs.py", "test_distributed.py", "test_properties.py"]


def pytest_addoption(parser):
    meaning = "where the tests make their tensors; sim and sim-mps stand in for CUDA and MPS"
    parser.addoption("--device", default="cpu", choices=devices.NAMES, help=meaning)


def pytest_configure(config):
    name = config.getoption("device")
    if name in ("cuda", "mps") and not torch.get_device_module(name).is_available():
        raise pytest.UsageError(f"--device {name}: torch finds no such device here.")
    choice = devices.choosing(name)
    choice.__enter__()
    config.add_cleanup(lambda: choice.__exit__(None, None, None))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with devices.as_default():
        return (yield)


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Keep the tests of one problem, or else of one file, in one worker: they share references and processes."""
    items.sort(key=lambda item: (LONGEST + [item.path.name]).index(item.path.name))  # So workers end together.
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        problems = [value for value in values if isinstance(value, str) and value in PROBLEMS]
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(problems[0] if problems else item.module.__name__))


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk through all that was imported.


def pytest_runtest_logstart():
    forget_old_objects()


def skip_what_the_device_lacks():
    """Skip a test that itself asks for it. If curvext asks for float64, that is a failure."""
    try:
        return (yield)
    except (TypeError, NotImplementedError) as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        in_package = any(file.is_relative_to(ROOT / "curvext") for file in files)
        if "support float64" in str(error) and not in_package:
            devices.require_float64()
        if devices.chosen.type == "sim" and re.search(
            "'Sparse(sim|PrivateUse1)' backend|Sparse.*TensorImpl", str(error)
        ):
            pytest.skip("The stand-in has no sparse tensors.")
        raise
    except Exception as error:
        if str(error) == "device sim is invalid":
            pytest.skip("safetensors does not load to the stand-in.")
        raise


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_what_the_device_lacks)


@pytest.fixture(autouse=True)
def seeded_on_the_device(request):
    # `torch.manual_seed` takes milliseconds, to seed devices that are not there.
    torch.default_generator.manual_seed(0)
    if devices.chosen.type != "cpu":
        torch.get_device_module(devices.chosen.type).manual_seed(0)
    with nullcontext() if request.node.get_closest_marker("no_default_device") else devices.as_default():
        yield


@pytest.fixture
def trainers_on_the_device(monkeypatch):
    """Accelerate finds the stand-in by itself, and transformers does not."""
    if devices.chosen.type == "sim":
        arguments = pytest.importorskip("transformers").TrainingArguments
        set_up, there = arguments.device.fget, torch.device("sim", 0)
        monkeypatch.setattr(arguments, "device", property(lambda self: (set_up(self), there)[not self.use_cpu]))
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        monkeypatch.setattr("torch.utils.data._utils.pin_memory.pin_memory", lambda data, device=None: data)


@pytest.fixture
def device():
    return devices.chosen.type


@pytest.fixture
def sim(device):
    """The stand-in, for tests that use its switches: `standin.like_mps()` and `standin.without_float64()`."""
    if device != "sim":
        pytest.skip("The test needs --device sim.")
    return device


@pytest.fixture
def transfers(sim):
    """`with transfers() as counted` gives `counted.calls` and `counted.bytes`, by direction and line of curvext."""
    return standin.transfers


@pytest.fixture
def float64():
    """Make it the default type, if the device has it."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if devices.chosen.has_float64 else before)
    yield
    torch.set_default_dtype(before)


@pytest.fixture(params=PROBLEMS)
def trial(request):
    """Each problem beside its reference, which is built once."""
    return trial_of(request.param)


@pytest.fixture(params=[(), (2,)], ids=["vectors", "sequences"])
def positions(request):
    return request.param


@pytest.fixture
def step(float64, positions):
    return Step(positions)
