"""A migration that makes no table, and keeps ``makemigrations`` from writing one here."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            name="Task",
            fields=[("id", models.CharField(max_length=255, primary_key=True, serialize=False))],
            options={
                "managed": False,
                "base_manager_name": "objects",
                "default_permissions": ("view", "delete"),
                "permissions": (
                    ("retry_task", "Can retry task"),
                    ("cancel_task", "Can cancel task"),
                ),
            },
        ),
    )
