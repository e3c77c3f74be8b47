"""What the integrations of several RL frameworks have in common."""
