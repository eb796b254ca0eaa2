import subprocess
import sys
from pathlib import Path

import psutil

from tests.servers import REPOSITORY_ROOT, wait_until

OWNER_SCRIPT = """
import sys
from kernmill_app.core.temporary_directories import create_process_directory
print(create_process_directory(sys.argv[1]), flush=True)
sys.stdin.read()
"""


def start_owner_process(parent):
    """Return a process that runs until its input closes, and its directory."""
    command = [sys.executable, "-c", OWNER_SCRIPT, parent]
    process = subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    directory = Path(process.stdout.readline().strip())
    (directory / "upload").touch()
    return process, directory


def test_start_removes_only_orphaned_directories(tmp_path):
    unrelated_directory = tmp_path / "kernmill-data"
    unrelated_directory.mkdir()
    running, running_directory = start_owner_process(tmp_path)
    crashed, crashed_directory = start_owner_process(tmp_path)
    with running, crashed:
        (watchdog,) = psutil.Process(crashed.pid).children()
        watchdog.kill()
        crashed.kill()
        crashed.wait()
        assert crashed_directory.exists()
        restarted, restarted_directory = start_owner_process(tmp_path)
        with restarted:
            assert set(tmp_path.iterdir()) == {
                unrelated_directory,
                running_directory,
                restarted_directory,
            }
    wait_until(lambda: list(tmp_path.iterdir()) == [unrelated_directory])
