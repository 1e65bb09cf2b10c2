"""The trainer's side of vLLM's NCCL weight transfer. It runs in the process that has the working copy.

That process is rank 0 of one group, and every worker of every server follows it. For each chunk of the weights, an
HTTP request tells each server the tensors' names and shapes, and one broadcast brings all of them the bytes.
"""

import base64
import contextlib
import functools
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import torch
from torch import Tensor

from ninefold.core.background import in_background
from ninefold.core.errors import RunError, first_line
from ninefold.rl.inference.vllm.client import VllmClient
from ninefold.rl.inference.vllm.weights import served_chunks
from ninefold.rl.models.policy import Policy

_CHUNK_BYTES = 1 << 29
_NO_LIMIT = 1 << 50
"""vLLM cuts an update into broadcasts of about its buffer's size. With this one, each update is one broadcast."""
_SECONDS_TO_ABORT = 10.0


class Group(Protocol):
    """Rank 0 of a collective group, which others join by its id. `NcclGroup` has each method's description."""

    unique_id: bytes
    device: torch.device

    def join(self, world_size: int) -> None: ...

    def broadcast(self, buffer: Tensor) -> None: ...

    def abort(self) -> None: ...


_groups: dict[tuple[str, ...], Group] = {}
"""This process's groups, by the servers' addresses. Making one takes seconds, so it is kept from step to step."""


def send_weights(
    policy: Policy, servers: Sequence[VllmClient], tag: str, new_group: Callable[[], Group], *, rejoin: bool
) -> None:
    """Give the servers a policy's weights, under `tag`. `rejoin` says that some may have left the last group.

    When it returns, the servers have their own copy, and the policy may change.
    """
    urls = tuple(server.url for server in servers)
    group = _groups.pop(urls, None)
    try:
        if group is None or rejoin:
            _abort(group)
            group = new_group()
            _join(group, servers)
        _transfer(policy, group, servers, tag)
    except Exception as error:
        _abort(group)
        raise RunError(
            f"sending weights to vLLM by NCCL failed: {first_line(error)}. A server that waits for them must be "
            "restarted. Without --weight-transfer-config, it reads them from the run folder instead."
        ) from error
    _groups[urls] = group


def _join(group: Group, servers: Sequence[VllmClient]) -> None:
    sizes = [server.world_size() for server in servers]
    world_size = 1 + sum(sizes)
    calls = [functools.partial(group.join, world_size)]
    for index, server in enumerate(servers):
        init_info = {
            "nccl_unique_id_b64": base64.b64encode(group.unique_id).decode(),
            "rank_offset": 1 + sum(sizes[:index]),
            "world_size": world_size,
            "packed": True,
            "packed_buffer_size_bytes": _NO_LIMIT,
        }
        calls.append(functools.partial(server.join_group, init_info))
    _together(calls, servers[0].seconds)


def _transfer(policy: Policy, group: Group, servers: Sequence[VllmClient], tag: str) -> None:
    seconds = servers[0].seconds
    with contextlib.ExitStack() as paused:
        for server in servers:
            paused.enter_context(server.changing_weights(tag))
        _together([server.start_transfer for server in servers], seconds)
        for chunk in served_chunks(policy, _CHUNK_BYTES):
            buffer = torch.cat([weight.flatten().view(torch.uint8) for weight in chunk.values()]).to(group.device)
            receivers = [functools.partial(server.receive, chunk) for server in servers]
            _together([functools.partial(group.broadcast, buffer), *receivers], seconds)
        _together([server.finish_transfer for server in servers], seconds)


def _abort(group: Group | None) -> None:
    """Free a group if that is possible. With a rank lost, NCCL may fail at it, or never return."""
    if group is not None:
        with contextlib.suppress(Exception):
            _together([group.abort], _SECONDS_TO_ABORT)


def _together(calls: Sequence[Callable[[], None]], seconds: float) -> None:
    """Make calls at once, and raise the first error as soon as it comes.

    The other calls may then wait for ever on the one that failed. So they run in daemon threads, and not in an
    executor's, which would keep the process from exiting.
    """
    ended: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()
    for call in calls:
        in_background(call).add_done_callback(ended.put)
    for _ in calls:
        try:
            outcome = ended.get(timeout=seconds)
        except queue.Empty:
            raise RunError("it made no progress within rollout.timeout") from None
        outcome.result()
