"""FFTs and cuDNN's recurrent networks."""

import torch

from orchestrator.notation import TensorSpec
from orchestrator.operators.call import Call
from orchestrator.operators.draw import Draw
from orchestrator.operators.operator import parameters_of
from orchestrator.operators.rules import Check, always, define, retype


class NeedsGpu(Exception):
    pass


def _half_fft(call: Call, device: torch.device) -> str | None:
    lengths = [call["self"].shape[dim] for dim in call["dim"]]
    if (device.type == "cpu" or any(length & (length - 1) for length in lengths)) and retype(call, ["c32"], "c64"):
        return "c32 became c64: half-precision FFTs exist only on GPUs, for lengths that are powers of two"
    return None


def _cudnn_only(call: Call, device: torch.device) -> None:
    if device.type == "cpu":
        raise NeedsGpu("cuDNN's operators need a GPU")


def _rnn(draw: Draw) -> None:
    """With weights of unit size the network is chaotic, and rounding alone would change its output."""
    reach = draw["hidden_size"] ** -0.5
    draw.uniform("weight", -reach, reach)
    for name in ("input", "hx", "cx"):
        draw.normal(name)


def _forward(call: Call) -> tuple[torch.Tensor, ...]:
    forward = torch.ops.aten._cudnn_rnn.default
    return forward(**{name: call[name] for name in parameters_of(forward)} | {"weight_buf": None})


def _rnn_backward(draw: Draw) -> None:
    _rnn(draw)
    output, _, _, reserve, weight_buffer = _forward(draw.call)
    draw.assign("output", output)
    draw.assign("reserve", reserve)
    draw.assign("weight_buf", weight_buffer)


def _todays_reserve(call: Call, device: torch.device) -> str | None:
    _cudnn_only(call, device)
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}.get(call["input"].dtype, torch.float64)
    reserve = _forward(call.map(TensorSpec, lambda spec: torch.zeros(spec.shape, dtype=dtype, device=device)))[3]
    recorded, call["reserve"] = call["reserve"], TensorSpec(tuple(reserve.shape), "u8")
    if recorded.numel == reserve.numel():
        return None
    return f"the reserve buffer has the {reserve.numel():,} bytes of this cuDNN, not the recorded {recorded.numel:,}"


define("_fft_c2c", Check.SUMMED, adapt=_half_fft)
# The reserve and the packed weights are cuDNN's own formats, and the backward pass uses the reserve up.
define("_cudnn_rnn", Check.SUMMED, _rnn, rounds=always(), adapt=_cudnn_only, ignored=lambda call: [3, 4])
define(
    "_cudnn_rnn_backward",
    Check.SUMMED,
    _rnn_backward,
    rounds=always(),
    adapt=_todays_reserve,
    scratch=["reserve"],
    widens=False,
)
