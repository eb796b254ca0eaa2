import numpy as np
import pandas as pd
import pytest

import kernmill


@pytest.fixture(scope="session")
def customers():
    """Return a factory of data frames in which `churn` is a nonlinear function of `spend`."""

    def make_customers(seed, row_count=150):
        rng = np.random.default_rng(seed)
        spend = rng.uniform(0, 100, row_count).round(3)
        return pd.DataFrame(
            {
                "tenure": rng.integers(1, 60, row_count),
                "spend": spend,
                "plan": rng.choice(["basic", "pro"], row_count),
                "churn": np.where(abs(spend - 50) < 25, "no", "yes"),
            }
        )

    return make_customers


@pytest.fixture
def client_environment(server, monkeypatch, tmp_path):
    """Change to an empty directory, and set the environment variables that select `server`."""
    monkeypatch.setenv("KERNMILL_URL", server.url)
    monkeypatch.setenv("KERNMILL_API_KEY", server.key)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def client(client_environment):
    with kernmill.Client() as client:
        yield client
