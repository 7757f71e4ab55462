"""Random streams that share nothing across purposes, ranks and steps, even where the seeds are equal."""

import hashlib
import random
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_WORDS = 624  # Of a Mersenne twister, which torch, NumPy and Python all use on the host.
_TWISTER_WORDS = slice(24, 24 + 8 * _WORDS)  # Where a CPU generator's stored state has them, eight bytes each.
_UNSEEDED, _SEEDED = torch.Generator("cpu"), torch.Generator("cpu").manual_seed(0)
_numpy: Any = np.random  # Its stubs lack two public functions.
_NUMPYS = np.random.MT19937()  # Swapping it in is much quicker than saving and restoring a state.


def require_generator(generator: object) -> None:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}.")
    if generator is torch.default_generator or (generator and generator.initial_seed() == _UNSEEDED.initial_seed()):
        raise ValueError(
            "This generator's numbers are public: it is torch's global one, or nobody has seeded it. Leave it out, "
            "or pass torch.Generator().manual_seed(seed) with a seed that stays secret."
        )


def require_no_seed(collate: object) -> None:
    """Hugging Face's collators take a `seed`, and then draw their masks from a generator of their own."""
    if getattr(collate, "seed", None):
        raise ValueError(
            f"{type(collate).__name__} has a seed, so its draws are public, and one sample shifts those of all the "
            "others. Leave out its seed."
        )


def fresh_secret(generator: torch.Generator | None) -> list[int]:
    """Torch's global generator is no fallback: scripts and trainers seed it with numbers that everybody knows."""
    if generator is None:
        return [secrets.randbits(256)]
    return torch.randint(2**62, (4,), generator=generator, device=generator.device).tolist()


def stream(secret: list[int], *labels: int | str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr((secret, labels)).encode()).digest()))


def torch_generator(source: np.random.Generator, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int(source.integers(2**63)))
    if device.type == "cpu":  # It keeps 32 bits of a seed, so steps would repeat and an attacker could try them all.
        generator.set_state(_twister_state(source.integers(2**32, size=_WORDS, dtype=np.uint64)))
    return generator


def _twister_state(words: np.ndarray) -> torch.Tensor:
    state = _SEEDED.get_state()
    state.numpy()[_TWISTER_WORDS] = words.view(np.uint8)
    return state


@contextmanager
def drawing_from(source: np.random.Generator, devices: Collection[torch.device]) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python from a stream, and leave them as they were afterwards.

    Under a known seed, one added sample shifts the draws of all the others, and the state counts the numbers drawn.
    """
    accelerators = _accelerators(devices)
    on_host, in_numpy, in_python = torch.get_rng_state(), _numpy.get_bit_generator(), random.getstate()
    on_devices = [module.get_rng_state(device) for device, module in accelerators]
    try:
        words = source.bit_generator.random_raw(_WORDS + 16) >> 32
        torch.set_rng_state(_twister_state(words[:_WORDS]))
        _numpy.set_bit_generator(_NUMPYS)
        np.random.seed(words[-16:-8].view(np.int64))
        random.seed(words[-8:].tobytes())
        for device, module in accelerators:
            module.set_rng_state(torch_generator(source, device).get_state(), device)
        yield
    finally:
        torch.set_rng_state(on_host)
        _numpy.set_bit_generator(in_numpy)
        random.setstate(in_python)
        for (device, module), state in zip(accelerators, on_devices):
            module.set_rng_state(state, device)


def generator_states(devices: Collection[torch.device]) -> bytes:
    """Return what changes whenever a global generator draws."""
    states = [torch.get_rng_state(), *(module.get_rng_state(device) for device, module in _accelerators(devices))]
    others = repr((np.random.get_state(legacy=False), random.getstate())).encode()
    return b"".join(state.numpy().tobytes() for state in states) + others


def _accelerators(devices: Collection[torch.device]) -> list[tuple[torch.device, Any]]:
    return [(device, torch.get_device_module(device)) for device in devices if device.type not in ("cpu", "meta")]
