"""What is learnt: SFT, policy gradient, rewards, advantages, losses, token budgets and judging."""
