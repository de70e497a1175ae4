"""The same product for Helion, which has to be installed."""

import helion
import helion.language as hl
import torch


@helion.kernel(static_shapes=True)
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    m, k = a.size()
    n = b.size(1)
    out = torch.empty([m, n], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile([m, n]):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for terms in hl.tile(k):
            total = torch.addmm(total, a[rows, terms], b[terms, columns])
        out[rows, columns] = total
    return out
