# PyTorch against itself: shows the noise of the timer and the false alarms of the check.
_target_: orchestrator.backends.eager.EagerBackend
