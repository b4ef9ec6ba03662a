"""The Azure Cosmos DB store, on azure-cosmos."""

from result_backends.errors import missing_driver

try:
    import azure.cosmos  # noqa: F401
except ModuleNotFoundError:
    raise missing_driver("azure-cosmos", "cosmos") from None

from result_backends.stores.cosmos.backend import CosmosBackend

__all__ = ["CosmosBackend"]
