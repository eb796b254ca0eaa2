"""The modules that the fork server imports once, so that its children start quickly."""

from contextlib import suppress

import psycopg  # noqa: F401
import sqlalchemy.dialects.postgresql
import sqlalchemy.dialects.sqlite  # noqa: F401

import kernmill_app.ingest.uploads
import kernmill_app.jobs.validation  # noqa: F401

with suppress(ImportError):  # Arrow imports these on first use if pandas is installed.
    import pandas  # noqa: F401
    import pyarrow.pandas_compat  # noqa: F401
