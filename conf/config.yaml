# Every key is described in docs/reference.md.
defaults:
  - schema
  - backend: triton
  - cluster: local
  - suite: sample
  - operators: all
  - measure: default
  - _self_
