"""Free memory is the least that the machine, the container and the process's own limit leave."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from curvext._engine.forms.kernels import memory

CPU = torch.device("cpu")
VERSIONS = {
    "v2": ("0::/job/step", "", "memory.max", "memory.current", "inactive_file"),
    "v1": ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_limit_of_an_enclosing_control_group_counts(version, tmp_path, monkeypatch):
    line, folder, limit, usage, idle = VERSIONS[version]
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    for group, most in {"job": "1000", "job/step": "max"}.items():
        (place := tmp_path / folder / group).mkdir(parents=True)
        for name, text in {limit: most, usage: "700", "memory.stat": f"anon 1\n{idle} 200\n"}.items():
            (place / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available_bytes(CPU) == 500


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="This system has no such limit.")
def test_the_limit_on_the_address_space_counts(monkeypatch):
    process = SimpleNamespace(rlimit=lambda _: (1000, -1), memory_info=lambda: SimpleNamespace(vms=600))
    monkeypatch.setattr(psutil, "Process", lambda: process)
    assert memory.available_bytes(CPU) == 400
