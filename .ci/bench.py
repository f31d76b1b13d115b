"""Measure piloop beside piocloop 0.1.6 and a baseline client, on the real pi with a scripted model.

`make bench` runs all of them with the Python in which piocloop is installed. It needs Linux, for
/proc, and the git history, for release 2.0. `make bench ARGS=scale` times piloop on large inputs.
"""

import json
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import fake_pi  # noqa: E402
from fake_pi import Json, ModelRequest, Script, decide, run_bash  # noqa: E402

PILOOP = [sys.executable, str(ROOT / "piloop.py")]
PEER = [sys.executable, "-m", "piocloop"]
RELEASE_2_COMMIT = "a894324"
ROUND_COUNT = 11

BASELINE_CLIENT = """
import json, subprocess
pi = subprocess.Popen(["pi", "--mode", "rpc"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def send(expected, **command):
    pi.stdin.write(json.dumps(command).encode() + b"\\n")
    pi.stdin.flush()
    next(line for line in pi.stdout if expected in line[:60])
for number in range(100):
    send(b'"response"', type="new_session")
    send(b'"agent_settled"', type="prompt", message=f"Do step {number}")
pi.stdin.close()
pi.wait()
"""

PEER_ENGINE = """
import asyncio, pathlib
from piocloop.loop import LoopConfig, LoopEngine
from piocloop.pi_client import build_argv
async def main():
    files = [pathlib.Path(name).resolve() for name in (".loop-prompt.md", "PLAN.md")]
    engine = LoopEngine(LoopConfig(*files, argv=build_argv(pi_bin="pi", no_session=True)))
    assert await engine.boot()
    await engine.run(auto_start=True)
    await engine.shutdown()
asyncio.run(main())
"""


def create_plan(task_count: int, shared_text: str = "A small project.") -> str:
    tasks = (f"- [ ] Task {n:02}. Add the helper for this case\n" for n in range(1, task_count + 1))
    return f"# Plan\n\n{shared_text}\n\n## Phase 1\n\n{''.join(tasks)}"


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "the condition was false for 600 s"
        time.sleep(0.01)


def read_peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure_cpu_percent(pid: int, seconds: float = 20) -> float:
    def read_cpu_seconds() -> float:
        paths = Path(f"/proc/{pid}").glob("task/*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in paths) / 1e9

    time.sleep(1)
    before = read_cpu_seconds()
    time.sleep(seconds)
    return 100 * (read_cpu_seconds() - before) / seconds


def print_row(name: str, result: str) -> None:
    print(f"{name:<52}{result}", flush=True)


class Project:
    """A temporary project, with its own home directory and scripted model."""

    def __init__(self, root: Path, reply: Callable[[ModelRequest], Json]) -> None:
        self.root = root
        self.directory = root / "project"
        self.directory.mkdir()
        self.plan = self.directory / "PLAN.md"
        self.model = fake_pi.ModelServer(reply)
        self.model.configure_pi(root)
        (root / ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.com\n")
        self.environment = {
            "PATH": f"{ROOT}/.tools/pi/node_modules/.bin:{os.environ['PATH']}",
            "HOME": str(root),
            "PI_OFFLINE": "1",
        }
        self.peak_megabytes = 0.0

    def start(self, *command: Any, stream: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.directory,
            env=self.environment,
            stdin=stream,
            stdout=stream,
            stderr=stream,
        )

    def measure(self, *command: Any, code: int = 0) -> float:
        """Run `command`, and return its seconds. This also sets `peak_megabytes`."""
        started_at = time.perf_counter()
        process = self.start(*command)
        self.peak_megabytes = 0
        threading.Thread(target=self.sample_memory, args=[process], daemon=True).start()
        assert process.wait() == code, f"{command[1:]} exited with {process.returncode}"
        return time.perf_counter() - started_at

    def sample_memory(self, process: subprocess.Popen[bytes]) -> None:
        with suppress(OSError, IndexError):
            while process.returncode is None:
                time.sleep(0.1)
                self.peak_megabytes = read_peak_megabytes(process.pid)

    def create_repository(self) -> None:
        self.measure("sh", "-c", "git init -q && git add -A && git -c gc.auto=0 commit -qm Start")

    def count_steps(self) -> int:
        return (self.directory / "work.txt").read_text().count("step")

    def reply_as_peer(self, request: ModelRequest) -> Json:
        """Follow piocloop's starter prompt: read the plan, work, mark the task done, and stop."""
        result_count = sum(message["role"] == "tool" for message in request.body["messages"])
        if result_count == 0:
            return {"tools": [["read", {"path": "PLAN.md"}]]}
        if result_count == 1:
            return run_bash("echo step >> work.txt")
        if result_count > 2:
            return {"text": "Finished."}
        first, *others = (line for line in self.plan.read_text().splitlines() if "[ ]" in line)
        tag = "" if others else "\n\n<plan-complete>All done.</plan-complete>"
        edit = {"oldText": first, "newText": first.replace("[ ]", "[x]") + tag}
        return {"tools": [["edit", {"path": "PLAN.md", "edits": [edit]}]]}

    def prepare_peer(self) -> None:
        self.plan.unlink()
        self.measure(*PEER, "bootstrap")
        self.plan.write_text(create_plan(100))
        self.model.reply = self.reply_as_peer

    @contextmanager
    def start_waiting_goal(self, program: list[str]) -> Iterator[subprocess.Popen[bytes]]:
        self.model.reply = Script(decide("continue", delay_seconds=3600, times=99))
        process = self.start(*program, "run", "--goal", "Watch the build")
        log = self.directory / ".piloop/log"
        try:
            wait_until(lambda: log.exists() and " wait " in log.read_text())
            yield process
        finally:
            process.terminate()
            process.wait()


@contextmanager
def create_project(task_count: int = 1, *steps: Json) -> Iterator[Project]:
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root), Script(*steps))
        project.plan.write_text(create_plan(task_count))
        yield project
        project.model.close()


# === Targets ======================================================================================


def measure_failures() -> None:
    with create_project(30, *fake_pi.create_mixed_failure_steps()) as project:
        project.create_repository()
        options = "--commit", "--check", "test ! -e broken", "--iteration-timeout", 10
        project.measure(*PILOOP, "run", *options, code=5)
        print_row(
            "Mixed failures: feasible tasks done", f"{project.plan.read_text().count('[x]')} of 27"
        )


def measure_bytes() -> None:
    with create_project() as project:
        project.measure(*PILOOP, "run")
        requests = project.model.requests
        size = sum(request.size for request in requests)
        print_row("One task", f"{len(requests)} model calls, {size / 1000:.1f} KB")
    with create_project(
        1, run_bash("seq 20000"), run_bash("seq 20001"), decide("complete", tokens=199_000)
    ) as project:
        project.measure(*PILOOP, "run")
        count = sum(not request.tools for request in project.model.requests)
        print_row("Compactions of a finished session", str(count))
    with create_project() as project:
        project.plan.write_text(create_plan(10, "Keep the public interface.\n" * 760))
        project.measure(*PILOOP, "run")
        bodies = [request.body for request in project.model.requests]
        prefixes = {json.dumps([body["tools"], body["messages"][0]]) for body in bodies}
        keys = {body["prompt_cache_key"] for body in bodies}
        size = sum(len(json.dumps(body["messages"][1:])) for body in bodies[2:]) // 9
        result = f"{size / 1000:.1f} KB, {len(prefixes)} prefix, {len(keys)} cache key"
        print_row("Uncached for each task, with 20 KB of shared text", result)


def measure_100_tasks(name: str) -> tuple[float, float]:
    commands = {
        "baseline": [sys.executable, "-c", BASELINE_CLIENT],
        "piloop": [*PILOOP, "run"],
        "commit": [*PILOOP, "run", "--check", "true", "--commit"],
        "peer": [sys.executable, "-c", PEER_ENGINE],
    }
    with create_project(100) as project:
        if name == "commit":
            project.create_repository()
        elif name == "peer":
            project.prepare_peer()
        elif name == "baseline":
            work = run_bash("echo step >> work.txt")
            project.model.reply = lambda request: (
                work if request.follows_prompt else {"text": "Done."}
            )
        seconds = project.measure(*commands[name])
        assert project.count_steps() == 100
        return seconds, project.peak_megabytes


def measure_peer_megabytes() -> float:
    """Measure the whole program, with its terminal interface on a pseudo-terminal."""

    def drain_terminal() -> None:
        with suppress(OSError):
            while os.read(master, 1 << 16):
                pass

    with create_project() as project:
        project.prepare_peer()
        master, terminal = pty.openpty()
        threading.Thread(target=drain_terminal, daemon=True).start()
        process = project.start(*PEER, "run", "-r", stream=terminal)
        try:
            wait_until(lambda: "<plan-complete>" in project.plan.read_text())
            return read_peak_megabytes(process.pid)
        finally:
            process.terminate()
            process.wait()


def measure_speed() -> None:
    names = "baseline", "piloop", "commit"
    rounds = [[measure_100_tasks(name) for name in names] for _ in range(ROUND_COUNT)]
    baseline, plain, commit = (
        statistics.median(seconds for seconds, _ in results)
        for results in zip(*rounds, strict=True)
    )
    print_row(
        "100 tasks", f"{plain:.2f} s, {plain / baseline:.2f}x the baseline's {baseline:.2f} s"
    )
    print_row(
        "  with --check true --commit", f"{commit:.2f} s, {commit / baseline:.2f}x the baseline's"
    )


def measure_peer() -> None:
    seconds, megabytes = measure_100_tasks("piloop")
    peer_seconds, _ = measure_100_tasks("peer")
    print_row(
        "Speed on 100 tasks", f"{peer_seconds / seconds:.1f}x piocloop's ({peer_seconds:.1f} s)"
    )
    peer_megabytes = measure_peer_megabytes()
    ratio = f"{megabytes / peer_megabytes:.2f}x piocloop's {peer_megabytes:.1f} MB"
    print_row("Peak memory on 100 tasks", f"{megabytes:.1f} MB, {ratio}")


def measure_status() -> None:
    with create_project() as project, create_project() as old_project:
        old_file = old_project.root / "piloop.py"
        old_file.write_bytes(
            subprocess.check_output(["git", "show", f"{RELEASE_2_COMMIT}:piloop.py"], cwd=ROOT)
        )
        old_program = [sys.executable, str(old_file)]
        with (
            project.start_waiting_goal(PILOOP) as process,
            old_project.start_waiting_goal(old_program),
        ):
            pairs = [
                (project.measure(*PILOOP, "status"), old_project.measure(*old_program, "status"))
                for _ in range(101)
            ]
            new, old = map(statistics.median, zip(*pairs, strict=True))
            print_row("status", f"{new:.3f} s, {new / old:.2f}x release 2.0's")
            print_row("CPU while waiting", f"{measure_cpu_percent(process.pid):.3f} %")


def measure_growth() -> None:
    def measure_checkboxes(count: int) -> float:
        with create_project(count) as project:
            return min(project.measure(*PILOOP, "run", "--dry-run") for _ in range(3))

    def measure_tasks(count: int) -> float:
        with create_project(count) as project:
            return project.measure(*PILOOP, "run", "--max-iterations", count)

    def measure_events(count: int) -> float:
        with create_project() as project:
            proxy = f"{sys.executable} {fake_pi.__file__} flood={count} prompt injected pi"
            return project.measure(*PILOOP, "run", "--pi-bin", proxy)

    workloads = {
        "checkboxes": (measure_checkboxes, 10_000),
        "tasks": (measure_tasks, 100),
        "events": (measure_events, 200_000),
    }
    for name, (measure, count) in workloads.items():
        small, large = measure(count), measure(10 * count)
        print_row(
            f"{10 * count:,} {name}", f"{large:.2f} s, {large / small:.1f}x the time of {count:,}"
        )


# === Large inputs =================================================================================


def print_command(project: Project, name: str, *arguments: Any, code: int = 0) -> None:
    seconds = project.measure(*PILOOP, *arguments, code=code)
    print_row(
        name,
        f"{seconds:.2f} s" + f", {project.peak_megabytes:.0f} MB" * bool(project.peak_megabytes),
    )


def print_read_commands(project: Project) -> None:
    for command in "status", "report", "report --json":
        print_command(project, f"  {command}", *command.split())


def measure_scale() -> None:
    for count in 10_000, 100_000:
        with create_project(count, decide("block", when="Task 05.")) as project:
            print_command(
                project,
                f"10 iterations among {count:,} checkboxes",
                "run",
                "--max-iterations",
                10,
                code=4,
            )
            print_read_commands(project)
            for command in "doctor", "steer Note", "stop":
                print_command(project, f"  {command}", *command.split())
    for count in 100, 1000:
        with create_project(count) as project:
            print_command(project, f"{count:,} tasks", "run", "--max-iterations", count)
            print_read_commands(project)
        with create_project(1, decide("continue", times=count)) as project:
            options = "--goal", "Watch", "--every", 0.001, "--max-iterations", count
            print_command(project, f"{count:,} iterations of a goal", "run", *options, code=4)
            print_read_commands(project)
    for count in 5000, 50_000:
        with create_project(
            11, run_bash("touch a", when="Task 11."), decide("block", when="Task 11.")
        ) as project:
            (project.directory / ".gitignore").write_text("*.o\n")
            for number in range(count + count // 10):
                path = (
                    project.directory
                    / f"d{number % 500}"
                    / f"{number}.{'c' if number < count else 'o'}"
                )
                path.parent.mkdir(exist_ok=True)
                path.write_text(str(number))
            project.create_repository()
            name = f"10 commits among {count:,} files, {count // 10:,} ignored"
            print_command(project, name, "run", "--commit", "--max-iterations", 10, code=4)
            print_command(
                project, "  resume, block and roll back", "resume", "--max-iterations", 11, code=3
            )
    with create_project() as project:
        print_command(
            project, "A check that prints 50 MB, twice", "run", "--check", "yes | head -c 50000000"
        )
    with create_project() as project, project.start_waiting_goal(PILOOP):
        for command in "update --max-cost 9", "steer Note", "pause":
            print_command(project, f"{command}, to a running loop", *command.split())


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for part in sys.argv[1:] or ["failures", "bytes", "speed", "peer", "status", "growth"]:
        globals()[f"measure_{part}"]()
