from django.contrib import admin
from django.contrib.admin.views.decorators import staff_member_required
from django.http import HttpRequest, JsonResponse
from django.urls import path

from result_backends.integrations.django import get_backend


@staff_member_required
def status(request: HttpRequest, task_id: str) -> JsonResponse:
    meta = get_backend().using(call_timeout=2).get_task_meta(task_id)
    return JsonResponse({"state": meta.status, "result": str(meta.result)})


urlpatterns = [path("admin/", admin.site.urls), path("tasks/<task_id>/", status)]
