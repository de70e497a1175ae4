# The FlagGems library, installed apart: see docs/backends.md.
_target_: orchestrator.backends.flag_gems.FlagGemsBackend
