"""Models as engines, learners and teachers run them: loading, forward passes, LoRA, QAT and export."""
