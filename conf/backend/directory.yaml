# A folder of kernels in BackendBench's layout.
_target_: orchestrator.backends.directory.DirectoryBackend
path: ???
variant: null  # Which implementation: v2, or all for a run of each. See docs/variants.md.
