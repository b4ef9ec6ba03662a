"""Django's admin on any store, without a server or a database."""

from functools import cache

import django
from django.conf import settings
from django.test import RequestFactory, override_settings
from django.urls import path, resolve

urlpatterns = []


@cache
def _superuser():
    own = ["admin", "auth", "contenttypes"]
    settings.configure(
        INSTALLED_APPS=[
            "result_backends.integrations.django",
            *(f"django.contrib.{a}" for a in own),
        ],
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
        ROOT_URLCONF=__name__,
        SECRET_KEY="none",
        STATIC_URL="/static/",
    )
    django.setup()
    from django.contrib import admin
    from django.contrib.auth.models import User

    urlpatterns.append(path("admin/", admin.site.urls))
    return User(is_staff=True, is_superuser=True)


def showing(url):
    """A block in which ``get`` shows that store."""
    _superuser()
    return override_settings(RESULT_BACKEND_URL=url)


def get(page):
    request = RequestFactory().get(f"/admin/result_backends/task/{page}")
    request.user = _superuser()
    answer = resolve(request.path).func(request)
    assert answer.status_code == 200, answer.content
