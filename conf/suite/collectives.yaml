# Three problems that span GPUs: all-reduce with RMSNorm, all-gather with matmul, and matmul with reduce-scatter.
name: collectives
