import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from kernmill.client.discovery import find_server
from kernmill_app import state
from kernmill_app.core.settings import Settings
from tests.servers import KernmillServer, wait_until


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_demo_prints_working_curl_command(tmp_path, monkeypatch):
    directory = tmp_path / "it's here"
    directory.mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(directory / "state"))
    with KernmillServer(directory, "--demo") as server:
        match = server.wait_for_log(r"(?m)^(curl .*)\n|The example failed.*")
        assert match[1], match[0]
        stdout = subprocess.run(match[1], shell=True, capture_output=True, check=True).stdout
        assert json.loads(stdout)["predictions"] == ["versicolor"]
        assert find_server() == (server.url, server.key)
        assert find_server("http://127.0.0.1:1") is None
    assert server.api.returncode == 0
    assert find_server() is None


def test_setup_error_is_reported_without_traceback(server, tmp_path):
    occupied_port = server.url.rpartition(":")[2]
    for settings, args, expected_message in (
        ({}, ["serve", "--port", occupied_port], "another --port"),
        ({"time_limit": "soon"}, ["migrate"], "KERNMILL_TIME_LIMIT"),
        ({"database_url": "mysql://host/name"}, ["worker"], "KERNMILL_DATABASE_URL"),
    ):
        failing_server = KernmillServer(tmp_path, **settings)
        assert failing_server.launch(*args).wait() == 1
        assert expected_message in failing_server.log.read_text()
        assert "Traceback" not in failing_server.log.read_text()


@pytest.mark.parametrize("is_cache_cold", [True, False])
def test_compilation_is_logged_and_delays_readiness(is_cache_cold, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    app_state = state.AppState(Settings(data_dir=tmp_path, database_url=None, redis_url=None))

    def warm_up_stub(**options):
        if is_cache_cold:
            wait_until(lambda: "Compiling the solver" in caplog.text)
        assert not app_state.warm.is_set()

    monkeypatch.setattr(state, "is_cold", lambda: is_cache_cold)
    monkeypatch.setattr(state, "warm_up", warm_up_stub)
    app_state._warm_up(SimpleNamespace(call_soon_threadsafe=lambda callback: callback()))
    assert app_state.warm.is_set()
    assert ("Compiling" in caplog.text) == is_cache_cold
