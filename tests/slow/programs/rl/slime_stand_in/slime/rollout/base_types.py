def call_rollout_fn(fn, *args, evaluation, **kwargs):
    return fn(*args, evaluation=evaluation, **kwargs)
