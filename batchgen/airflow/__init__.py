"""Provides an operator for Airflow 3. It needs batchgen's `airflow` extra."""

from batchgen.airflow.operator import BatchgenOperator

__all__ = ["BatchgenOperator"]
