"""A Celery task that retries on the curve whose index it is sent."""

import os

from celery import Celery

from result_backends import Exponential, Linear, ObanBackoff, Polynomial, Schedule

#: Each curve, with the ranges of its first four delays.
CURVES = [
    (Schedule([60, 120, 300]), [(60, 60), (120, 120), (300, 300), (300, 300)]),
    (ObanBackoff(), [(17, 18), (19, 20), (23, 25), (31, 34)]),
    (Polynomial(), [(16, 46), (31, 61), (96, 126), (271, 301)]),
    (Exponential(60, jitter=False), [(60, 60), (120, 120), (240, 240), (480, 480)]),
    (Exponential(60, 200), [(0, 60), (0, 120), (0, 200), (0, 200)]),
    (Linear(60, 60), [(60, 60), (120, 120), (180, 180), (240, 240)]),
    (Linear(0, 4, 10), [(0, 0), (4, 4), (8, 8), (10, 10)]),
]


def build():
    app = Celery(broker=os.environ["TEST_BROKER"], set_as_current=False)
    app.conf.broker_transport_options = {"global_keyprefix": os.environ["TEST_QUEUE"]}

    @app.task(bind=True, name="flaky", max_retries=None, shared=False)
    def flaky(self, index):
        curve, _ = CURVES[index]
        # To a queue that the test reads, so that nobody sits through the countdown.
        raise self.retry(countdown=curve(self.request.retries + 1), queue="parked")

    return app


def __getattr__(name):
    if name == "worker_app":
        return build()
    raise AttributeError(name)
