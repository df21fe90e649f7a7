"""Callbacks that post to a webhook when a task begins to fail, and when it works again."""

import logging
import time
from urllib.parse import urlsplit

import requests
from airflow.sdk import Context, Variable
from airflow.sdk.log import mask_secret, redact

from freshfeed_airflow.connections import optional_connection

CONNECTION = "freshfeed_alerts"  # its password is the webhook's whole URL, which is often a secret itself
REMIND_SECONDS, TIMEOUT_SECONDS = 6 * 3600, 10
MAX_CAUSE = 1000  # characters

log = logging.getLogger(__name__)


def open_incident(context: Context) -> None:
    """Airflow calls this once the retries are spent. A check that fails every few minutes is told of once."""
    if time.time() - float(Variable.get(_key(context), 0)) < REMIND_SECONDS:
        return
    cause = str(redact(str(context.get("exception") or "See its log.")))[:MAX_CAUSE]
    if _post(context, "open", f"failed. {cause}"):
        Variable.set(_key(context), str(time.time()))


def close_incident(context: Context) -> None:
    if Variable.get(_key(context), None) and _post(context, "closed", "works again."):
        Variable.delete(_key(context))


def _part(context: Context) -> str:
    return f"{context['ti'].dag_id}.{context['ti'].task_id}"


def _key(context: Context) -> str:
    return f"incident.{_part(context)}"


def _post(context: Context, state: str, text: str) -> bool:
    """Whether it was taken. No error of the client is logged, since those quote the URL."""
    if not (connection := optional_connection(CONNECTION)) or not (url := connection.password):
        log.warning("No alert was sent: the connection %s, with a URL as its password, is not set.", CONNECTION)
        return False
    part = _part(context)
    alert = {"text": f"{part} {text}", "part": part, "state": state, "time": time.time(), "run": context["run_id"]}
    try:
        parts = urlsplit(url)
        mask_secret([parts.path, parts.query])  # urllib3 logs them when it debugs
        status = requests.post(url, json=alert, timeout=TIMEOUT_SECONDS, allow_redirects=False).status_code
    except (requests.RequestException, ValueError) as error:
        log.error("The alert was not sent: %s.", type(error).__name__)
        return False
    if status >= 300:
        log.error("The alert was not sent: the receiver answered %s.", status)
    return status < 300
