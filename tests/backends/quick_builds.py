"""For the scripts that build kernels which nothing will run."""

import gc
import importlib.metadata
import os

import triton.runtime.cache


def build_quickly():
    """Triton settles shared memory and the width of loads before LLVM optimises, so that step is left out."""
    os.environ["DISABLE_LLVM_OPT"] = "1"  # It is part of a build's key in the cache, so no real launch gets one.
    # Triton's own key is a hash of its compiler, which is some hundreds of megabytes.
    key = importlib.metadata.distribution("triton").read_text("RECORD")
    triton.runtime.cache.triton_key = lambda: key
    gc.freeze()  # The compiler makes much garbage, and each collection would walk all of PyTorch.
    gc.set_threshold(50_000)
