"""Runs a function on real ranks."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import traceback

import torch

from llmft.runtime import ConfigError, RunError
from tests.support.ports import reserved_port

multiprocessing.set_forkserver_preload(["tests.support.warm"])
_SECONDS = 600


def run_ranks(world_size, function, *args, ranks_per_node=None, gpu=False, variables=None):
    """Each rank's result. With `gpu`, all ranks share GPU 0 as if each were on a node of its own."""
    port, ranks_per_node = reserved_port(), 1 if gpu else ranks_per_node or world_size
    # A fork cannot use CUDA once its parent has, and importing transformers' models is enough for that.
    context = multiprocessing.get_context("spawn" if gpu else "forkserver")
    pipes, processes = {}, []
    for rank in range(world_size):
        environment = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "LOCAL_RANK": rank % ranks_per_node,
            "LOCAL_WORLD_SIZE": ranks_per_node,
            "NODE_RANK": rank // ranks_per_node,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
        }
        nccl = {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        environment |= (nccl if gpu else {}) | (variables or {})
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=_rank, args=(environment, sender, function, args)))
        processes[-1].start()
        sender.close()
        pipes[receiver] = rank
    try:
        return _results(pipes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _results(pipes):
    results = {}
    while pipes:
        ready = multiprocessing.connection.wait(pipes, _SECONDS)
        assert ready, f"ranks {sorted(pipes.values())} hang"
        for pipe in ready:
            failure, results[pipes.pop(pipe)] = pickle.loads(pipe.recv_bytes())
            if failure:
                raise failure
    return [results[rank] for rank in sorted(results)]


def _rank(environment, pipe, function, args):
    os.environ.update({name: str(value) for name, value in environment.items()})
    if "NCCL_HOSTID" not in environment:
        torch.set_num_threads(1)
    try:
        outcome = None, function(*args)
    except (ConfigError, RunError) as error:
        outcome = error, None
    except BaseException:
        outcome = RuntimeError(f"rank {environment['RANK']} failed:\n{traceback.format_exc()}"), None
    # Plain pickle: torch's own way of sending tensors needs the sender to stay alive.
    pipe.send_bytes(pickle.dumps(outcome))
    # The other ranks may still need this one's store and sockets.
    multiprocessing.parent_process().join()
