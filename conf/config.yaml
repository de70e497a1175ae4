# Every key is described in orchestrator/config.py and docs/configuration.md.
defaults:
  - schema
  - backend: triton
  - cluster: local
  - suite: sample
  - operators: all
  - measure: default
  - _self_
