"""Connections that a team need not have."""

from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException


def optional_connection(name: str) -> Connection | None:
    try:
        return Connection.get(name)
    except AirflowNotFoundException:
        return None
