"""Records the allocator's traces from PyTorch, and replays one on PyTorch's own allocator.

    traces.py record FOLDER    writes training.txt and serving.txt; needs transformers
    traces.py replay FILE      prints the peak of reserved bytes, under PYTORCH_CUDA_ALLOC_CONF

A trace has a line for each allocation: its bytes, and how many later allocations it outlives.
The line "wait" stands where the host waited for the device.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

# An allocation of this size marks a wait in PyTorch's history.
WAIT_MARK = 123_457


def wait() -> None:
    torch.cuda.synchronize()
    torch.empty(WAIT_MARK, dtype=torch.uint8, device="cuda")


def llama(layers: int, width: int, dtype: torch.dtype) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 512,
        vocab_size=32_000,
        max_position_embeddings=8192,
    )
    return LlamaForCausalLM(config).to("cuda", dtype)


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(32_000, (batch, length), device="cuda")


def train() -> None:
    """Four steps of AdamW in mixed precision, on batches of 8 x 1,024 tokens."""
    model = llama(12, 1024, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        batch = tokens(8, 1024)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        wait()


@torch.inference_mode()
def serve() -> None:
    """Forty prompts of 16 to 8,000 tokens. Up to six requests decode at a time, each with a growing cache."""
    model = llama(3, 2048, torch.bfloat16)
    lengths = random.Random(1)
    caches = []
    for _ in range(40):
        length = int(16 * 500 ** lengths.random())
        caches.append(model(tokens(lengths.randint(1, 4), length), logits_to_keep=1).past_key_values)
        wait()
        if len(caches) > 6:
            del caches[lengths.randrange(len(caches))]
        for cache in lengths.sample(caches, min(2, len(caches))):
            model(tokens(cache.layers[0].keys.shape[0], 1), past_key_values=cache)
            wait()


def record(work: Callable[[], None], file: Path) -> None:
    torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000)
    work()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    # Each row is the bytes, the allocation's number, and the number of the last one before its free.
    rows: list[list[int]] = []
    alive: dict[int, list[int]] = {}
    count = 0
    for event in events:
        if event["action"] == "alloc":
            count += event["size"] != WAIT_MARK
            rows.append([event["size"], count, -1])
            alive[event["addr"]] = rows[-1]
        elif event["action"] == "free_requested" and event["addr"] in alive:
            alive.pop(event["addr"])[2] = count
    lines = [
        "wait" if size == WAIT_MARK else f"{size} {(count if last < 0 else last) - number}"
        for size, number, last in rows
    ]
    file.write_text("\n".join(lines) + "\n")


def replay(file: Path) -> int:
    freed_after: dict[int, list[torch.Tensor]] = defaultdict(list)
    allocations = [line.split() for line in file.read_text().splitlines() if line != "wait"]
    for number, (size, outlives) in enumerate(allocations):
        freed_after[number + int(outlives)].append(torch.empty(int(size), dtype=torch.uint8, device="cuda"))
        freed_after.pop(number, None)
    return torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", folder]:
            record(train, Path(folder, "training.txt"))
            record(serve, Path(folder, "serving.txt"))
        case ["replay", trace]:
            print(replay(Path(trace)))
        case _:
            sys.exit(__doc__)
