"""Random streams that share nothing across purposes, ranks and steps, even where the seeds are equal."""

import hashlib
import secrets

import numpy as np
import torch

_TWISTER_WORDS = slice(24, 24 + 8 * 624)  # Where a CPU generator's stored state has them, eight bytes each.


def require_generator(generator: object) -> None:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}.")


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
        state = generator.get_state()
        state.numpy()[_TWISTER_WORDS] = source.integers(2**32, size=624, dtype=np.uint64).view(np.uint8)
        generator.set_state(state)
    return generator
