"""Making spans: ops, rollouts, steps, rewards."""
