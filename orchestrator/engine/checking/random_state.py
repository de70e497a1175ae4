"""Lets a kernel or a check draw and seed random numbers without changing those of the program around it."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """For the global generators of Python, NumPy and PyTorch. Those of the GPUs exist only once CUDA has started."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        with contextlib.suppress(RuntimeError):  # After a fault, the GPU's generator refuses.
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
