"""Import every module of the installed package, and take one step with it."""

import importlib
import pkgutil
import sysconfig
from pathlib import Path

import torch

import curvext

# The modules that exist for one library, which curvext does not require.
OPTIONAL = {
    "curvext.integrations.laplace": "laplace",
    "curvext.integrations.transformers": "transformers",
    "curvext.integrations.trl": "trl",
    "curvext.monitor._dashboard": "matplotlib",
    "curvext.utils.examples": "torchvision",
}

package = Path(curvext.__file__).parent
assert package.parent.samefile(sysconfig.get_path("purelib")), f"curvext was imported from {package}"
assert (package / "py.typed").exists()
for module in pkgutil.walk_packages(curvext.__path__, "curvext."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name != OPTIONAL.get(module.name):
            raise

layer, x = curvext.extend(torch.nn.Linear(3, 1)), torch.randn(5, 3)
with curvext.extract(curvext.extensions.BatchGrad()):
    layer(x).sum().backward()
torch.testing.assert_close(layer.weight.grad_batch[:, 0], x)
print("The wheel works.")
