"""The behaviour that every store must show, as pytest tests."""

from result_backends.testing.contract.guards import GuardContract
from result_backends.testing.contract.records import RecordContract
from result_backends.testing.contract.upkeep import UpkeepContract
from result_backends.testing.contract.values import ValueContract
from result_backends.testing.contract.waiting import WaitingContract


class BackendContract(
    RecordContract, GuardContract, ValueContract, WaitingContract, UpkeepContract
):
    """Subclass this as ``TestYourStore`` and give it a fixture named ``backend``.

    For each test the fixture gives a backend with default settings on an empty store. Tests of a
    capability that the store lacks check that it says so, or are skipped.
    """
