"""The fused operators of a current LLM's training step. They are what `suite=problems` runs without a `suite.path`.

The sizes are those of Llama 3 at 8B and 70B and of Qwen3 at 32B. Each reference rounds where those models do.
"""

import torch
from torch import Tensor
from torch.nn import functional

import orchestrator

TOKENS = [1024, 8192]


@orchestrator.problem(
    grid={"tokens": TOKENS, "hidden": [4096, 5120, 8192], "dtype": "bf16"},
    args="T([tokens, hidden], dtype), T([tokens, hidden], dtype), T([hidden], dtype)",
    backward=True,
)
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum itself, which is the next layer's residual."""
    total = x + residual
    wide = total.float()
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return weight * normalised.to(x.dtype), total


@orchestrator.problem(
    grid={"tokens": [1024, 4096], "intermediate": [14336, 25600], "dtype": "bf16"},
    args="T([tokens, intermediate], dtype), T([tokens, intermediate], dtype)",
    backward=True,
    overwrites=["gate", "up"],
)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def rotations(tokens: int, head_dim: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tables hold each angle twice, as in Transformers, and a kernel may read either half."""
    positions = torch.arange(tokens) + torch.randint(2**16, [1])
    angles = torch.outer(positions, 500_000 ** -(torch.arange(0, head_dim, 2) / head_dim)).repeat(1, 2)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


@orchestrator.problem(
    grid={"tokens": TOKENS, "heads": [32, 64], "kv_heads": 8, "head_dim": 128, "dtype": "bf16"},
    args="T([tokens, heads, head_dim], dtype), T([tokens, kv_heads, head_dim], dtype), "
    "T([tokens, head_dim], dtype), T([tokens, head_dim], dtype)",
    inputs=rotations,
    backward=["q", "k"],
    overwrites=["q", "k"],
)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def labels(tokens: int, vocabulary: int) -> dict[str, Tensor]:
    """Both ends of the vocabulary are among them, and one token in sixteen is padding."""
    target = torch.randint(vocabulary, [tokens]).masked_fill_(torch.rand(tokens) < 1 / 16, -100)
    target[0], target[-1] = 0, vocabulary - 1
    return {"target": target}


@orchestrator.problem(
    grid={"tokens": [512, 2048], "vocabulary": [128256, 151936], "dtype": "bf16"},
    args="T([tokens, vocabulary], dtype), T([tokens], i64)",
    inputs=labels,
    backward=True,
    overwrites=["logits"],
)
def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The loss of each token, which is 0 where the target is -100."""
    return functional.cross_entropy(logits, target, reduction="none")
