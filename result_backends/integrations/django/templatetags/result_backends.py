"""The filters that the admin's templates need beyond Django's own."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from django import template
from django.utils import formats, timezone

from result_backends._display import orders, values, words

register = template.Library()

register.filter("line", words.printable)
register.filter("sentence", words.sentence)
register.filter("span", words.span)
register.filter("state_class", words.state_class)
register.filter("summary", values.summary)
register.filter("run_time", values.run_time)
register.filter("field", orders.field_of)


@register.filter
def moment(time: datetime) -> str:
    """Format a time to the second, in the user's zone, also without ``USE_TZ``."""
    return formats.date_format(time.astimezone(timezone.get_current_timezone()), "Y-m-d H:i:s")


@register.filter
def verb(action: str) -> str:
    return orders.VERBS[action][0]


@register.simple_tag(takes_context=True)
def link(context: template.Context, page: str, **params: Any) -> str:
    address: str = context["visit"].url(page, **params)
    return address
