"""The policy, its rollouts, rewards, the learner and the training stages."""
