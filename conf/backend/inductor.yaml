# torch.compile of each operator.
_target_: orchestrator.backends.inductor.InductorBackend
mode: default  # or max-autotune
