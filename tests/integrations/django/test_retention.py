"""The setting ``retention`` among a project's settings."""


def test_rules_come_from_either_kind_of_options(project):
    seen = project.without_celery().python("""
        from django.test import override_settings
        from result_backends import Keep
        from result_backends.integrations.django.checks import check_settings
        from result_backends.testing.contract.helpers import lifetime_of

        def kept(task_id):
            get_backend().mark_as_started(task_id, name="a.tick")
            get_backend().mark_as_done(task_id)
            return lifetime_of(get_backend(), task_id)

        with override_settings(RESULT_BACKEND_OPTIONS={"retention": [Keep("5m", name="*.tick")]}):
            own = kept("own")
        with override_settings(
            CELERY_RESULT_BACKEND="rb+django://default",
            CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"retention": '{"expires": 60, "name": "a*"}'},
        ):
            celerys = kept("celerys")
        with override_settings(RESULT_BACKEND_OPTIONS={"retention": [{"name": "x"}]}):
            (problem,) = check_settings()
        show(own, celerys, problem.id, "rule 1: {'name': 'x'} lacks expires" in problem.msg)
    """)
    assert seen == [300, 60, "result_backends.E003", True]
