"""A backend as a class: `python -m orchestrator backend._target_=examples.my_backend.Decomposed`."""

import torch


class Decomposed:
    """Softmax from its parts. Keys added to the config, such as `+backend.compute=float64`, become arguments."""

    def __init__(self, compute="float32"):
        self.compute = getattr(torch, compute)

    def kernel(self, op):
        return self.softmax if op is torch.ops.aten._softmax.default else None

    def digest(self):
        return f"v1-{self.compute}"

    def softmax(self, x, dim, half_to_float):
        wide = x.to(self.compute)
        weights = (wide - wide.amax(dim, keepdim=True)).exp()
        return (weights / weights.sum(dim, keepdim=True)).to(torch.float32 if half_to_float else x.dtype)
