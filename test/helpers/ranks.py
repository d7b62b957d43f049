"""Runs a function on several ranks, which talk through a file and the loopback device."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def _rank(function, rank, count, folder, seconds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), count)
    patience = timedelta(seconds=seconds)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=patience)
    try:
        result = function(rank)
    except Exception:
        result = AssertionError(traceback.format_exc())
    torch.save(result, folder / f"{rank}.pt")
    os._exit(0)


def on_ranks(function, count, folder, seconds=120):
    """What `function(rank)` gives on each rank that lives to the end."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["helpers.distributed"])
    ranks = [
        context.Process(target=_rank, args=(function, rank, count, folder, seconds), daemon=True)
        for rank in range(count)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(2 * seconds)
        process.kill()
    results = [torch.load(path, weights_only=False) for path in sorted(folder.glob("*.pt"))]
    if failures := [str(x) for x in results if isinstance(x, AssertionError)]:
        raise AssertionError("\n".join(failures))
    return results
