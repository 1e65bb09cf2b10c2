"""The schedule of tau, the multiplier that turns a problem's b0 into its token budget.

A domain's experts form a chain, from the highest effort down. Each one lowers tau from where the one before ended.
"""

from collections.abc import Mapping, Sequence

from ninefold.core.settings import not_none
from ninefold.rl.rollout.domains import DomainConfig, ExpertConfig
from ninefold.rl.rollout.prompts import Cell


def multiplier(config: ExpertConfig, previous: float, step: int) -> float:
    """Return tau at a step. It falls in a straight line for `anneal_share` of the steps, and is then held."""
    start = previous if config.tau_start is None else config.tau_start
    progress = (step + 1) / (config.anneal_share * not_none(config.steps))
    return config.tau if progress >= 1 else start + (config.tau - start) * progress


def previous_tau(domain: DomainConfig, efforts: Sequence[str], effort: str) -> float:
    """Return the tau that the expert before ended on. For the first, that is its own."""
    before = efforts[max(efforts.index(effort) - 1, 0)]
    return domain.experts[before].tau


def expert_taus(domain: DomainConfig, efforts: Sequence[str], effort: str) -> list[float]:
    """Return tau at each of an expert's steps."""
    expert = domain.experts[effort]
    previous = previous_tau(domain, efforts, effort)
    return [multiplier(expert, previous, step) for step in range(not_none(expert.steps))]


def joint_taus(domains: Mapping[str, DomainConfig], efforts: Sequence[str], steps: int) -> dict[Cell, list[float]]:
    """Return each cell's tau at each step of the joint baseline.

    The whole chain is stretched over `steps`, and an effort follows it as far as its own expert's end.
    """
    taus = {}
    for name, domain in domains.items():
        by_effort = {effort: expert_taus(domain, efforts, effort) for effort in efforts}
        chain = [tau for own in by_effort.values() for tau in own]
        positions = [((step + 1) * len(chain) - 1) // steps for step in range(steps)]
        end = 0
        for effort, own in by_effort.items():
            end += len(own)
            taus[name, effort] = [chain[min(position, end - 1)] for position in positions]
    return taus
