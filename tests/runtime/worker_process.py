"""Trains on the synthetic dataset, with the devices and processes that the environment specifies.

Each argument is a job, as a JSON list: a run directory, config overrides, and the epoch count after which the process
sends itself SIGTERM, or 0. The program prints one status line per job.
"""

import json
import os
import signal
import sys
from unittest import mock

import imgclf
from imgclf.runtime.signals import TrainingInterrupt
from imgclf.training.session import TrainingSession
from tests import synthetic

# The last batch has 1 of 10 samples, so three of four devices receive only padding.
SETTINGS = {
    "model__name": "cnn",
    "model__filters": 4,
    "model__batch_norm": True,
    "model__dropout": 0.2,
    "augment__rotation": 20,
    "optimizer__name": "sgd",
    "optimizer__learning_rate": 0.02,
    "optimizer__momentum": 0.5,
    "train__batch_size": 10,
    "train__epochs": 3,
    "train__keep_best": True,
}


def train_run(run_directory, overrides):
    splits = ["train"] * 51 + ["validation"] * 19 + ["test"] * 20
    return synthetic.train_run(run_directory, synthetic.create_config(**SETTINGS | overrides), splits=splits)


def run_job(run_directory, overrides, interrupt_epoch):
    """Returns "finished", or the type and message of the exception."""
    report_step = TrainingSession.report_step

    def send_signal_at_epoch(session, step):
        report_step(session, step)
        if interrupt_epoch and step / session.problem.steps_per_epoch >= interrupt_epoch:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        with mock.patch.object(TrainingSession, "report_step", send_signal_at_epoch):
            train_run(run_directory, overrides)
    except (TrainingInterrupt, imgclf.UserError) as error:
        return f"{type(error).__name__}: {error}"
    return "finished"


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(run_job(*json.loads(argument)))
