"""The behaviour that every store must show, as pytest tests."""

from result_backends.testing.contract.changes import ChangeContract
from result_backends.testing.contract.groups import GroupContract
from result_backends.testing.contract.guards import GuardContract
from result_backends.testing.contract.ids import IdContract
from result_backends.testing.contract.journal import JournalContract
from result_backends.testing.contract.leases import LeaseContract
from result_backends.testing.contract.once import OnceContract
from result_backends.testing.contract.order import OrderContract
from result_backends.testing.contract.payloads import PayloadContract
from result_backends.testing.contract.push import PushContract
from result_backends.testing.contract.records import RecordContract
from result_backends.testing.contract.retention import RetentionContract
from result_backends.testing.contract.search import SearchContract
from result_backends.testing.contract.sharing import SharingContract
from result_backends.testing.contract.steps import StepContract
from result_backends.testing.contract.upkeep import UpkeepContract
from result_backends.testing.contract.values import ValueContract
from result_backends.testing.contract.waiting import WaitingContract
from result_backends.testing.contract.workflows import WorkflowContract


class BackendContract(
    RecordContract,
    IdContract,
    GuardContract,
    ChangeContract,
    OrderContract,
    ValueContract,
    WaitingContract,
    UpkeepContract,
    SearchContract,
    WorkflowContract,
    SharingContract,
    GroupContract,
    PushContract,
    PayloadContract,
    LeaseContract,
    JournalContract,
    StepContract,
    OnceContract,
    RetentionContract,
):
    """Subclass this as ``TestYourStore`` and give it a fixture named ``backend``.

    For each test the fixture gives a backend with default settings on an empty store. Tests of a
    capability that the store lacks check that it says so, or are skipped.

    Add a fixture ``another_backend`` too, or the tests that need it are skipped. It is a function
    that opens a further backend on the same store, with the same settings but for its keywords.
    """
