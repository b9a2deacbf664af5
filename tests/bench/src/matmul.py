"""PyTorch's side of the large product: for each line read, prints the seconds that one takes."""

import sys
import time

import torch

side, repeats = int(sys.argv[1]), int(sys.argv[2])
x, w, out = (torch.rand(side, side, device="cuda").mul(2).sub(1).bfloat16() for _ in range(3))
for _ in sys.stdin:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        torch.mm(x, w.t(), out=out)
    torch.cuda.synchronize()
    print((time.perf_counter() - start) / repeats, flush=True)
