"""The integration of an RL framework."""

from collections.abc import Sequence

from otel_rollout._hooks.hook import Hook
from otel_rollout._hooks.integration import Integration
from otel_rollout._record import coverage


class TrainerIntegration(Integration):
    """An `Integration` that tells the user if a job trains and yet records no rollouts, rewards or steps."""

    def __init__(self, name: str, tested: tuple[str, str], hooks: Sequence[Hook], has_steps: bool = True) -> None:
        super().__init__(name, tested, hooks)
        self._records = [coverage.ROLLOUTS, coverage.REWARDS]
        if has_steps:
            self._records.append(coverage.STEPS)

    def apply(self) -> None:
        super().apply()
        coverage.expect(self.name, self._records)
