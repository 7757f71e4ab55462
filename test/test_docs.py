"""The Python blocks of each page run, in order and in one namespace."""

import re
import sys
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest
import torch

pytestmark = pytest.mark.no_default_device  # A page runs as it is written.

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A module of the page's own, so that its classes can be pickled. What the page changes is put back."""
    module, dtype = ModuleType("page"), torch.get_default_dtype()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield vars(module)
    torch.set_default_dtype(dtype)
    plt.close("all")


def require_the_hub():
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=10)
    except Exception as error:  # Its type depends on the hub's release, and on whether it is set to be offline.
        pytest.skip(f"The page downloads a model, but {constants.ENDPOINT} cannot be reached: {error!r}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_runs(page, namespace, tmp_path, trainers_on_the_device):
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(re.findall(r"^ *```python", text, re.MULTILINE)), "An indented block would not be run."
    if "from_pretrained(" in text:
        require_the_hub()
    if "from laplace import" in text:
        pytest.importorskip("laplace")
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks then point into the page.
        exec(compile(lines_above + block[1], page, "exec"), namespace)
    for picture in tmp_path.glob("*.png"):
        assert f"images/{picture.name})" in text, "The page draws a picture that it does not show."
