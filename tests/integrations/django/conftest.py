import pytest

from tests.integrations.django.projects import Project, new_database


@pytest.fixture
def project(tmp_path):
    """On SQLite."""
    return Project(tmp_path / "project")


@pytest.fixture
def on(project, shared_server):
    """``on(server, **options)``: the project, on a new database of that kind."""

    def move(server, **options):
        if server != "sqlite":
            project.database = new_database(shared_server(server))
            project.database["OPTIONS"] |= options
            project.set(DATABASES={"default": project.database})
        return project

    return move


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def anywhere(on, request):
    return on(request.param)
