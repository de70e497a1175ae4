"""Fused operators, each defined by PyTorch code: ours, KernelBench's, and SOL-ExecBench's or flashinfer-bench's.

`naming` and `files` run none of that code and need no torch, so the driver and the analysis can use them.
"""
