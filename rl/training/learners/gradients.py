"""Adding up a step's gradient in the masters' dtype, from the working copy's gradient on each micro-batch."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ninefold.core.settings import not_none
from ninefold.rl.models.flat import FlatLayout
from ninefold.rl.models.forward.experts import is_routed_expert
from ninefold.rl.models.forward.low_rank import GRADIENT, LEFT, RIGHT
from ninefold.rl.models.lora import Adapted
from ninefold.rl.models.policy import Policy, PolicySpec, Weights
from ninefold.rl.models.vision.config import is_in_encoder


def add_gradient(total: Tensor, gradient: Tensor) -> None:
    """Add a gradient, which may be sparse or of a narrower dtype, to a contiguous total."""
    if gradient.is_sparse:
        total.index_add_(0, gradient._indices()[0], gradient._values().to(total.dtype))
    elif gradient.is_cpu:
        # A CPU first converts the whole addend to the total's type, so pieces keep that copy in its cache.
        for into, piece in zip(total.reshape(-1).split(1 << 18), gradient.reshape(-1).split(1 << 18), strict=True):
            into += piece
    else:
        total += gradient


def streaming_leaf(weight: Tensor, accumulate: Callable[[Tensor], None]) -> Tensor:
    """Return a view of a weight, whose gradient a backward pass hands to `accumulate` and frees at once."""

    def hand_over(leaf: Tensor) -> None:
        gradient = leaf.grad
        leaf.grad = None
        # There is none if a linear layer has added it in place.
        if gradient is not None:
            accumulate(gradient)

    leaf = nn.Parameter(weight.detach())
    leaf.register_post_accumulate_grad_hook(hand_over)
    return leaf


def leaves_adding_to(totals: Weights, blocks: Weights, spec: PolicySpec) -> dict[str, Tensor]:
    """Return what a forward pass is to run on in place of these blocks, so that its backward pass adds to `totals`."""
    leaves = {}
    for block, total in totals.items():
        leaves[block] = streaming_leaf(blocks[block], functools.partial(add_gradient, total))
        if spec.adds_gradients_in_place and block.endswith(".weight"):
            leaves[block.removesuffix(".weight") + GRADIENT] = total
    return leaves


def gradient_norm(*gradients: Tensor) -> float:
    """Return the norm of some contiguous tensors together."""
    # In pieces, since one fp32 sum over a whole model loses digits. A GPU sums in a tree, which loses few.
    size = 1 << 20 if gradients[0].is_cpu else 1 << 28
    pieces = [piece for gradient in gradients for piece in gradient.view(-1).split(size) if len(piece)]
    return float(torch.nn.utils.get_total_norm(pieces))


def encoder_gradient_norm(masters: Weights) -> float | None:
    """Return the norm of the gradients of the encoder's weights among these, or None if there are none."""
    gradients = [not_none(master.grad) for name, master in masters.items() if is_in_encoder(name)]
    return gradient_norm(*gradients) if gradients else None


class FlatMasters:
    """Master weights that are views of one buffer, with gradients that are views of another."""

    def __init__(self, layout: FlatLayout, flat: Tensor, initial: Weights) -> None:
        """Fill `flat` from `initial`."""
        self.named = layout.named(flat)
        self._layout = layout
        self._flat = flat
        self._gradient: Tensor | None = None
        for name, master in self.named.items():
            master.copy_(initial[name])

    @classmethod
    def of_adapter(cls, factors: Weights, policy: Policy) -> "FlatMasters":
        """Return a copy of an adapter's factors, on a policy's device."""
        layout = FlatLayout({name: factor.shape for name, factor in factors.items()}, str)
        return cls(layout, torch.empty(layout.size, dtype=policy.master_dtype, device=policy.device), factors)

    @property
    def gradient(self) -> Tensor:
        """The buffer behind every master's `grad`. It is allocated when it is asked for."""
        if self._gradient is None:
            self._gradient = torch.empty_like(self._flat)
            for name, gradient in self._layout.named(self._gradient).items():
                self.named[name].grad = gradient
        return self._gradient

    def free_gradient(self) -> None:
        self._gradient = None
        for master in self.named.values():
            master.grad = None


class AdapterGradients:
    """Leads the gradient from a merged working copy to an adapter's factors, for one step.

    Most of it comes through `forward/low_rank.py`. The rest, as for embeddings and experts, comes through the merged
    weight's own gradient.
    """

    def __init__(self, policy: Policy, adapter: Adapted, home_experts: Tensor | None = None) -> None:
        """Gradients are added to the `grad` of the adapter's factors.

        With expert parallelism, a block of experts has only the `home_experts`.
        """
        self._home_experts = home_experts
        self._layout = policy.layout
        self._scale = adapter.scale
        self._has_thin_gradients = policy.spec.tier == "fused"
        self._totals = {name: adapter.gradient_sides(name) for name in adapter.pairs}
        self._sides = {name: [side.to(policy.dtype) for side in adapter.sides(name)] for name in adapter.pairs}

    def leaves(self, blocks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what the forward pass is to run on, in place of these blocks of the working copy."""
        leaves = {}
        for block, weight in blocks.items():
            names = self._layout.names(block)
            adapted = [name for name in names if name in self._sides]
            if not adapted:
                leaves[block] = weight.detach()
                continue
            leaves[block] = streaming_leaf(weight, functools.partial(self._add_merged, block))
            if self._has_thin_gradients and weight.ndim == 2 and adapted == names:
                lefts, rights = zip(*(self._sides[name] for name in names), strict=True)
                module = block.removesuffix(".weight")
                add_left = functools.partial(self._add_left, names)
                add_right = functools.partial(self._add_right, names)
                leaves[module + LEFT] = streaming_leaf(torch.block_diag(*lefts), add_left)
                leaves[module + RIGHT] = streaming_leaf(torch.cat(rights), add_right)
        return leaves

    def _add_left(self, names: list[str], gradient: Tensor) -> None:
        """Each weight of a block has its part on the diagonal."""
        for name in names:
            total = self._totals[name][0]
            rows, rank = total.shape
            total.add_(gradient[:rows, :rank], alpha=self._scale)
            gradient = gradient[rows:, rank:]

    def _add_right(self, names: list[str], gradient: Tensor) -> None:
        for name, part in zip(names, gradient.chunk(len(names)), strict=True):
            self._totals[name][1].add_(part, alpha=self._scale)

    def _add_merged(self, block: str, gradient: Tensor) -> None:
        if self._home_experts is not None and is_routed_expert(block):
            self._add_home_experts(block, self._home_experts, gradient)
            return
        for name, part in self._layout.members(block, gradient.to_dense()).items():
            if name in self._sides:
                left, right = self._sides[name]
                left_total, right_total = self._totals[name]
                left_total.add_(part @ right.mT, alpha=self._scale)
                right_total.add_(left.mT @ part, alpha=self._scale)

    def _add_home_experts(self, name: str, home: Tensor, gradient: Tensor) -> None:
        left, right = (side[home] for side in self._sides[name])
        for total, part in zip(self._totals[name], (gradient @ right.mT, left.mT @ gradient), strict=True):
            total.index_add_(0, home, part.to(total), alpha=self._scale)
