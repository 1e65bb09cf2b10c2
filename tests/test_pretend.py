"""The pretend device and the counter of launches and syncs, on which the tests of the GPU path rest."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.pretend import NAME, Work, pretend_device

REFUSED = {
    "a CPU operand": lambda x: x + torch.ones(4),
    "a device index into a CPU tensor": lambda x: torch.ones(4)[x.long()],
    "a CPU index outside brackets": lambda x: x.index_select(0, torch.arange(2)),
    "a CPU scalar as the output": lambda x: torch.zeros(()).add_(x.sum()),
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
    "an integer matmul": lambda x: x.long()[None] @ x.long()[:, None],
    "numpy": lambda x: x.numpy(),
}
SYNCING = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: torch.empty(4).copy_(x),
    "upload": lambda x: torch.ones(4).to(x.device),
    "a CPU index": lambda x: x[torch.arange(2)],
}


@pytest.mark.parametrize("misuse", REFUSED)
def test_it_refuses_what_cuda_refuses(misuse, gpu):
    x = torch.ones(4, device=gpu)
    with pytest.raises((RuntimeError, TypeError), match=r"device|not implemented|numpy"):
        REFUSED[misuse](x)


def test_values_views_and_gradients_are_the_cpus(gpu):
    def work(device):
        weight = nn.Parameter(torch.arange(12.0).view(3, 4).to(device))
        x = torch.tensor([[1.0, -2.0, 3.0, 0.5]] * 2, device=device)
        x[1, 1:].mul_(torch.tensor(2.0))
        checkpoint(lambda x: nn.functional.linear(x, weight).square(), x, use_reentrant=False).sum().backward()
        return weight.grad.tolist()

    assert work(gpu) == work("cpu")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [NAME, "meta"])
def test_kernels_are_counted_and_views_and_host_work_are_not(name, mode, pretend):
    with mode(), Work() as work:
        x = (torch.ones(2, 4) * 2).to(name, non_blocking=True)
        nn.functional.linear(x.float().contiguous(), torch.empty(3, 4, device=name))[0].sort()
    assert work.launches == {"_to_copy": 1, "mm": 1, "sort": 12}
    assert ("mm", (2, 3)) in work.outputs
    assert not work.syncs


@pytest.mark.parametrize("cause", SYNCING)
@pytest.mark.parametrize("name", [NAME, "meta"])
def test_each_wait_for_the_device_is_counted(name, cause, pretend):
    x = torch.ones(4, device=name)
    with Work() as work:
        SYNCING[cause](x)
    assert work.syncs.total() == 1


def test_an_output_whose_size_depends_on_values_is_a_sync(pretend):
    x = torch.ones(4, dtype=torch.long, device=pretend)
    with Work() as work:
        x[x > 0].unique().bincount().nonzero()
    assert work.syncs.total() == 4


def test_it_leaves_the_process_as_it_was():
    before = torch.accelerator.current_accelerator()
    with pretend_device() as name:
        torch.ones(2, device=name, requires_grad=True).sum().backward()
    assert torch.accelerator.current_accelerator() == before
    assert not hasattr(torch, NAME)
