"""Time `kernmill --help`, a first start with an empty JIT cache, and a later start.

python -m benchmarks.start_up [--only help|first|later]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx

from tests.servers import START_TIMEOUT_SECONDS, KernmillServer, find_free_port, wait_until

RUN_COUNT = 5


def time_help_command() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kernmill", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def time_startup(server: KernmillServer) -> dict[str, float]:
    """Return the seconds from launching `kernmill serve --demo` to each start-up stage."""
    port = find_free_port()
    seconds: dict[str, float] = {}
    server.log.write_text("")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:

        def is_ready() -> bool:
            with suppress(httpx.TransportError):
                return http.get("/readyz").is_success
            return False

        stages: dict[str, Callable[[], object]] = {
            "first line": lambda: server.log.read_text(),
            "ready": is_ready,
            "first prediction": lambda: "\ncurl " in server.log.read_text(),
            "worker ready": lambda: "Worker ready" in server.log.read_text(),
        }

        def record_reached_stages() -> bool:
            """Record the time of each new stage, and return whether all have been reached."""
            for name, is_reached in stages.items():
                if name not in seconds and is_reached():
                    seconds[name] = time.perf_counter() - launch_time
            return len(seconds) == len(stages)

        launch_time = time.perf_counter()
        server.api = server.launch("serve", "--demo", "--port", str(port))
        try:
            wait_until(record_reached_stages, START_TIMEOUT_SECONDS)
        finally:
            server.stop()
    return {name: seconds[name] for name in stages}


def print_medians(title: str, runs: list[dict[str, float]]) -> None:
    stages = (f"{name} {statistics.median(run[name] for run in runs):.2f} s" for name in runs[0])
    print(f"{title}: {', '.join(stages)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["help", "first", "later"], action="append")
    selected = parser.parse_args().only or ["help", "first", "later"]
    if "help" in selected:
        print_medians("kernmill --help", [{"done": time_help_command()} for _ in range(RUN_COUNT)])
    with tempfile.TemporaryDirectory(prefix="kernmill-") as directory:
        server = KernmillServer(directory)
        if "first" in selected:
            server.env["NUMBA_CACHE_DIR"] = str(Path(directory, "empty"))
            print_medians("First start", [time_startup(server)])
        elif "later" in selected:
            time_startup(server)
        if "later" in selected:
            print_medians("Later start", [time_startup(server) for _ in range(RUN_COUNT)])


if __name__ == "__main__":
    main()
