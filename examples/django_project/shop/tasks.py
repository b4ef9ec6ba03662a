from celery import Task, shared_task
from django.contrib.auth.models import User
from django.db import transaction


@shared_task
def count_customers() -> int:
    return User.objects.count()


@shared_task
def greet(username: str) -> str:
    """It fails until there is such a user. Add one, and retry it in the admin."""
    return f"Hello, {User.objects.get(username=username).username}"


@shared_task(bind=True)
def import_customers(self: Task, usernames: list[str]) -> int:
    """All or none. Its progress shows while the transaction is open."""
    with transaction.atomic():
        for done, username in enumerate(usernames, 1):
            User.objects.create(username=username)
            self.update_state(state="PROGRESS", meta={"done": done, "total": len(usernames)})
    return len(usernames)
