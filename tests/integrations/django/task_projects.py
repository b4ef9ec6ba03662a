"""The example project with tasks of Django's own API, from whichever package is installed."""

from importlib.util import find_spec

PACKAGE = "django.tasks" if find_spec("django.tasks") else "django_tasks"
WORKER = "manage.py", "db_worker", "--no-startup-delay", "--no-reload", "--interval", "0.02"
#: It runs what is in the queue, and ends.
BATCH = (*WORKER, "--batch", "--queue-name", "*")

_JOBS = f"""
import os, signal
from pathlib import Path
from result_backends import current_task
from {PACKAGE} import task

def note(word):
    with open("calls", "a") as file:
        print(word, file=file)
    return word

def calls():
    return Path("calls").read_text().split() if os.path.exists("calls") else []

@task
def add(a, b):
    note("add")
    return a + b

@task
def itself():
    from result_backends.integrations.django import get_backend
    current_task().progress("half")
    meta = get_backend().get_task_meta(current_task().task_id)
    return [meta.task_id, meta.status, meta.result]

@task
async def awaited():
    await current_task().progress_async("half")
    return current_task().task_id

@task
def outer():
    return [itself.enqueue().return_value[0], current_task().task_id]

@task
def interrupted():
    raise KeyboardInterrupt

@task
def order(items, then="fail"):
    paid = current_task().step("pay", note, "pay")
    first = items.pop(0)
    if not os.path.exists("mended"):
        if then == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise LookupError(first)
    return [paid, first, current_task().task_id, current_task().attempt]

@task(takes_context=True)
def log_in(context, user, password):
    if not os.path.exists("mended"):
        raise PermissionError(user)
    return len(password)
"""
_OPERATING = """
from django.contrib.auth.models import User
from django.test import Client
from result_backends.integrations.django import get_backend

LIST = "/admin/result_backends/task/"

def meta_of(result):
    return get_backend().get_task_meta(result.id)

def admin():
    client = Client(headers={"host": "localhost"})
    client.force_login(User.objects.get_or_create(is_superuser=True, is_staff=True)[0])
    return client

def act(action, *task_ids, client=None):
    "Confirms an action in the admin, and returns the page that follows."
    client, form = client or admin(), {"action": action, "id": task_ids}
    asked = client.post(LIST + "confirm/", form).text
    if "No task to" in asked:
        return asked
    seen = asked.split('name="seen" value="')[1].split('"')[0]
    return client.post(LIST + "act/", {"action": action, "seen": seen}, follow=True).text
"""


def with_tasks(project):
    project.add("shop/settings.py", "ALLOWED_HOSTS = ['*']")
    return project.add("shop/jobs.py", _JOBS).add("operating.py", _OPERATING)


def with_a_queue(project):
    """Puts the tasks in django-tasks-db's table."""
    backend = {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["default", "mail"]}
    project.add("shop/settings.py", "INSTALLED_APPS += ['django_tasks_db']")
    return with_tasks(project).set(TASKS={"default": backend})
