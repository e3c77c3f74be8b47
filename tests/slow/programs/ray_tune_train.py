"""One Tuner.fit() with three trials, of which one fails, then one Ray Train fit with two workers."""

import tempfile

import ray
import ray.train
from ray import tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.schedulers import FIFOScheduler

from otel_rollout import rollout_trace_attr, rollout_trace_op


def objective(config):
    for epoch in range(3):
        with rollout_trace_attr(0, epoch, 0):
            pass
        tune.report({"loss": config["lr"] / (epoch + 1)})
        if config["lr"] == 1.0:
            raise FloatingPointError("planted failure")


def train_loop(config):
    rank = ray.train.get_context().get_world_rank()
    rollout_trace_op(abs)(rank)
    for epoch in range(3):
        ray.train.report({"loss": 1 / (epoch + 1), "rank": rank})


class PrivateLogger(tune.logger.LoggerCallback):
    pass


class PrivateScheduler(FIFOScheduler):
    pass


class CountReports(ray.train.UserCallback):
    """Runs in the Train controller actor, so it counts through a file."""

    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        with open(self.path, "a") as f:
            f.write("x" * len(metrics))


def main():
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    with tempfile.TemporaryDirectory() as work:
        grid = tune.Tuner(
            objective,
            param_space={"lr": tune.grid_search([0.01, 0.1, 1.0])},
            run_config=tune.RunConfig(name="sweep", storage_path=work, verbose=0, callbacks=[PrivateLogger()]),
            tune_config=tune.TuneConfig(scheduler=PrivateScheduler()),
        ).fit()
        tune_reports = sum(result.metrics["training_iteration"] for result in grid)
        DataParallelTrainer(
            train_loop,
            train_loop_config={},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(name="fit", storage_path=work, callbacks=[CountReports(f"{work}/reports")]),
        ).fit()
        with open(f"{work}/reports") as f:
            train_reports = len(f.read())
        ray.shutdown()
    print(
        f"trials={len(grid)} failed_trials={grid.num_errors} tune_reports={tune_reports} "
        f"train_workers=2 train_reports={train_reports}"
    )


if __name__ == "__main__":
    main()
