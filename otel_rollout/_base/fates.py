"""What can become of a rollout, and the reasons that our integrations give, as constants for `record_training`.

The fates are `TRAINED`, `MASKED` and `DROPPED`. The reasons include `EQUAL_REWARDS`, `TRUNCATED`, `STALE`, `SURPLUS`,
`OFF_POLICY` and `FILTERED`. Unlike your own words, they are recorded even where content is not.
"""

TRAINED, MASKED, DROPPED = FATES = ("trained", "masked", "dropped")

EQUAL_REWARDS = "all rewards in its group were equal"
TRUNCATED = "it was cut off at the length limit"
RATIO_OUT_OF_BOUNDS = "its importance ratio was out of bounds"
OFF_POLICY = "it was too far off-policy"
LOW_ENTROPY = "none of its tokens had enough entropy"
STALE = "its weights were too old"
SURPLUS = "the batch was already full"
ABORTED = "it was aborted"
GROUP_FAILED = "a rollout of its group failed"
REWARD_OUT_OF_RANGE = "its group's mean reward was outside the filter's range"
FILTERED = "the job's filter rejected it"
CRITIC_WARMUP = "only the critic was being trained"
TRAINING_ENDED = "training ended before its turn"
# These quote nothing of the task.
KNOWN_REASONS = frozenset(
    (
        *(EQUAL_REWARDS, TRUNCATED, RATIO_OUT_OF_BOUNDS, OFF_POLICY, LOW_ENTROPY, STALE, SURPLUS, ABORTED),
        *(GROUP_FAILED, REWARD_OUT_OF_RANGE, FILTERED, CRITIC_WARMUP, TRAINING_ENDED),
    )
)
