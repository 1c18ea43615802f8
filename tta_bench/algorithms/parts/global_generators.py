"""Makes draws from the global random generators of torch, NumPy and Python reproducible for each adapter."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tta_bench.algorithms.parts.state import Stateful
from tta_bench.core.hashing import derive_seed


@contextmanager
def preserve_global_generators(device: torch.device) -> Iterator[None]:
    """Restore the global generators on exit, including that of `device`."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    torch_state = torch.get_rng_state()
    device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        if device_state is not None:
            torch.get_device_module(device).set_rng_state(device_state, device)


def seed_global_generators(seed: int, device: torch.device) -> None:
    """Seed the global generators with a 60-bit `seed`. Unlike `torch.manual_seed`, it changes no other device."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 28)
    random.seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


class SeedSequence(Stateful):
    """The seeds of the global generators for one adapter's `start` and each of its steps.

    Seeding takes a tenth of the time of exchanging the generators' full states, and the saved state is two integers.
    """

    transient_attributes = ("_seed", "_device", "_key_counts")

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._key_counts: Counter[str] = Counter()
        self.next_seed = derive_seed("global generators", seed)
        self.call_count = 0

    def run_seeded[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` with the next seed. The caller preserves the global generators."""
        self._key_counts.clear()
        seed_global_generators(self.next_seed, self._device)
        result = function()
        # The next seed comes from the generators, so an algorithm that seeds them itself affects its later steps.
        values = random.random(), np.random.random(), torch.initial_seed()
        self.next_seed = hash(values) % 2**60
        self.call_count += 1
        return result

    def make_shared_call[Result](self, key: Hashable, function: Callable[[], Result]) -> Callable[[], Result]:
        """Wrap work that several settings share, so that no draw depends on which setting runs it."""
        description = _describe_key(key)
        self._key_counts[description] += 1
        occurrence = self._key_counts[description]

        def run_shared() -> Result:
            with preserve_global_generators(self._device):
                seed_global_generators(derive_seed(self._seed, self.call_count, description, occurrence), self._device)
                return function()

        return run_shared


def _describe_key(key: Hashable) -> str:
    """Return text that is the same in every process, which `hash` and the default `repr` are not."""
    if isinstance(key, tuple):
        return repr([_describe_key(part) for part in key])
    return repr(key) if isinstance(key, str | int | float | None) else type(key).__name__
