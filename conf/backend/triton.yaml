# The Triton kernels that ship with the project.
_target_: orchestrator.backends.triton.TritonBackend
