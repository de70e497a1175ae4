# A folder of kernels in BackendBench's layout.
_target_: orchestrator.backends.directory.DirectoryBackend
path: ???
