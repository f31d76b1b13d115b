"""Measure piloop beside piocloop 0.1.6 and a baseline client, on the real pi with a scripted model.

`make bench` runs all of them with the Python in which piocloop is installed. It needs Linux, for
/proc, and the git history, for releases 3.0 and 4.0. `ARGS` selects keys of `BENCHMARKS`:
`make bench ARGS=scale` times piloop on large inputs.
"""

import bisect
import json
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import fake_pi  # noqa: E402
from fake_pi import Json, ModelRequest, Script, decide, run_bash  # noqa: E402

PILOOP = [sys.executable, str(ROOT / "piloop.py")]
PEER = [sys.executable, "-m", "piocloop"]
RELEASE_3_COMMIT = "b51dcd6"
RELEASE_4_COMMIT = "fbada08"
ROUND_COUNT = 5
EXIT_BLOCKED = 3
EXIT_LIMIT = 4
EXIT_ERROR = 5

EXPENSIVE_MODEL = "model"
CHEAP_MODEL = "cheap"
BYTES_PER_TOKEN = 4
TASK_NUMBER = re.compile(r"Task (\d+)\.")
SOURCE_FILES = [f"src/module_{index}.py" for index in range(10)]
SOURCE_LINE_COUNT = 100
TASKS_THAT_FAIL_ONCE = {2, 5, 8, 11, 14, 17}
TASKS_BEYOND_THE_CHEAP_MODEL = {4, 9, 15, 19}
FIRST_TASK_OVER_QUOTA = 5

BASELINE_CLIENT = """
import json, subprocess
pi = subprocess.Popen(["pi", "--mode", "rpc"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def send(expected, **command):
    pi.stdin.write(json.dumps(command).encode() + b"\\n")
    pi.stdin.flush()
    for line in pi.stdout:
        if expected in line[:60]:
            break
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
    if not await engine.boot():
        raise SystemExit("piocloop could not start pi")
    await engine.run(auto_start=True)
    await engine.shutdown()
asyncio.run(main())
"""


def create_plan(task_count: int, shared_text: str = "A small project.") -> str:
    tasks = (f"- [ ] Task {n:02}. Add the helper for this case\n" for n in range(1, task_count + 1))
    return f"# Plan\n\n{shared_text}\n\n## Phase 1\n\n{''.join(tasks)}"


def get_task_number(request: ModelRequest) -> int:
    match = TASK_NUMBER.search(request.task)
    assert match, f"the task has no number: {request.task!r}"
    return int(match[1])


def wait_until(condition: Callable[[], object], interval: float = 0.01) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "the condition was false for 600 s"
        time.sleep(interval)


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


@contextmanager
def extract_release(commit: str) -> Iterator[list[str]]:
    """Yield the command that runs the piloop.py of `commit`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "piloop.py")
        path.write_bytes(subprocess.check_output(["git", "show", f"{commit}:piloop.py"], cwd=ROOT))
        yield [sys.executable, str(path)]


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

    def start(self, *command: object, stream: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.directory,
            env=self.environment,
            stdin=stream,
            stdout=stream,
            stderr=stream,
        )

    def measure(self, *command: object, code: int = 0) -> float:
        """Run `command`, and return its seconds. This also sets `peak_megabytes`."""
        started_at = time.perf_counter()
        process = self.start(*command)
        self.peak_megabytes = 0
        threading.Thread(target=self.sample_memory, args=[process], daemon=True).start()
        exit_code = process.wait()
        assert exit_code == code, f"{command[1:]} exited with {exit_code}, not {code}"
        return time.perf_counter() - started_at

    def sample_memory(self, process: subprocess.Popen[bytes]) -> None:
        with suppress(OSError, IndexError):
            while process.returncode is None:
                time.sleep(0.1)
                self.peak_megabytes = read_peak_megabytes(process.pid)

    def create_repository(self) -> None:
        self.measure("sh", "-c", "git init -q && git add -A && git -c gc.auto=0 commit -qm Start")

    def create_files(self, count: int, suffix: str) -> None:
        """Spread `count` small files with distinct contents over 500 directories."""
        for number in range(count):
            path = self.directory / f"d{number % 500}" / f"{number}{suffix}"
            path.parent.mkdir(exist_ok=True)
            path.write_text(path.name)

    def read_status(self, program: list[str]) -> Json:
        command = [*program, "status", "--json"]
        output = subprocess.check_output(command, cwd=self.directory, env=self.environment)
        status: Json = json.loads(output)
        return status

    def is_waiting(self, program: list[str]) -> bool:
        has_state = (self.directory / ".piloop/state.json").exists()
        return has_state and self.read_status(program)["status"] == "waiting"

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
        try:
            wait_until(lambda: self.is_waiting(program), interval=0.5)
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
        project.measure(*PILOOP, "run", *options, code=EXIT_ERROR)
        print_row(
            "Mixed failures: feasible tasks done", f"{project.plan.read_text().count('[x]')} of 27"
        )


class PromptCache:
    """Bills a request by its size. The longest prefix that its model has seen counts as cached."""

    def __init__(self) -> None:
        self.sorted_prompts: dict[str, list[str]] = {}

    def count_tokens(self, request: ModelRequest) -> Json:
        prompt = json.dumps([request.body.get("tools"), request.body["messages"]])
        earlier_prompts = self.sorted_prompts.setdefault(request.model, [])
        # In a sorted list, the longest common prefix is shared with an adjacent item.
        index = bisect.bisect(earlier_prompts, prompt)
        cached_size = 0
        for neighbor in earlier_prompts[max(index - 1, 0) : index + 1]:
            cached_size = max(cached_size, count_common_prefix(prompt, neighbor))
        earlier_prompts.insert(index, prompt)
        return {
            "tokens": len(prompt) // BYTES_PER_TOKEN,
            "cached_tokens": cached_size // BYTES_PER_TOKEN,
        }


def count_common_prefix(first: str, second: str) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


def choose_cost_step(request: ModelRequest, directory: Path) -> Json:
    """Read one file in each call, once in each session. Then write the result, and complete."""
    result_count = sum(message["role"] == "tool" for message in request.body["messages"])
    if result_count < len(SOURCE_FILES):
        return {"tools": [["read", {"path": SOURCE_FILES[result_count]}]]}
    if result_count > len(SOURCE_FILES) and not request.follows_prompt:
        return decide("complete", "Add the helper")
    number = get_task_number(request)
    result_file = f"result-{number}"
    is_first_try = not (directory / result_file).exists()
    has_mistake = number in TASKS_THAT_FAIL_ONCE and is_first_try
    is_too_hard = number in TASKS_BEYOND_THE_CHEAP_MODEL and request.model == CHEAP_MODEL
    result = "wrong" if has_mistake or is_too_hard else "correct"
    return run_bash(f"echo {result} > {result_file}")


def run_cost_workload(program: list[str], *options: str) -> tuple[float, str]:
    """Return the cost in dollars, and a description of the run."""
    with create_project(20) as project:
        (project.directory / "src").mkdir()
        for name in SOURCE_FILES:
            lines = (f"value_{n} = load({name!r}, {n})\n" for n in range(SOURCE_LINE_COUNT))
            (project.directory / name).write_text("".join(lines))
        project.create_repository()
        cache = PromptCache()
        project.model.reply = lambda request: (
            choose_cost_step(request, project.directory) | cache.count_tokens(request)
        )
        project.measure(*program, "run", "--check", "! grep -s wrong result-*", *options)
        counters = project.read_status(program)["counters"]
        requests = project.model.requests
        session_count = sum(
            request.follows_prompt and len(request.user_messages) == 1 for request in requests
        )
        return counters["cost"], (
            f"{counters['tasks_done']} of 20 done, {session_count} sessions, {len(requests)} calls"
        )


def measure_cost() -> None:
    for model in EXPENSIVE_MODEL, CHEAP_MODEL:
        factor = fake_pi.PRICE_FACTORS[model]
        prices = {kind: price * factor for kind, price in fake_pi.PRICES.items()}
        print_row(
            f"Price of a million tokens on scripted/{model}",
            f"${prices['input']:g} input, ${prices['cacheRead']:g} cached,"
            f" ${prices['output']:g} output",
        )
    expensive, cheap = f"scripted/{EXPENSIVE_MODEL}", f"scripted/{CHEAP_MODEL}"
    with extract_release(RELEASE_3_COMMIT) as release_3:
        old_cost, description = run_cost_workload(release_3, "-m", expensive)
    print_row("Cost of 20 tasks: release 3.0", f"${old_cost:.2f}, {description}")
    variants = {
        "  on the same model": ["-m", expensive],
        "  on the cheap model, with --fallback-model": ["-m", cheap, "--fallback-model", expensive],
    }
    for name, options in variants.items():
        cost, description = run_cost_workload(PILOOP, *options)
        print_row(name, f"${cost:.2f}, {description}, {cost / old_cost:.2f}x release 3.0's")


def run_quota_workload(program: list[str], *options: str) -> str:
    """Run until the loop exits or starts to wait for the quota, and describe the result."""
    script = Script()
    failed_requests: list[ModelRequest] = []

    def choose_step(request: ModelRequest) -> Json:
        if request.model == EXPENSIVE_MODEL and get_task_number(request) >= FIRST_TASK_OVER_QUOTA:
            failed_requests.append(request)
            return {"status": 429, "error": "You have hit your usage limit. Try again in 3 hours."}
        return script(request)

    with create_project(20) as project:
        project.model.reply = choose_step
        project.model.configure_pi(project.root, retry={"enabled": True})
        started_at = time.perf_counter()
        process = project.start(*program, "run", *options)
        try:
            wait_until(
                lambda: process.poll() is not None or project.is_waiting(program), interval=0.5
            )
            seconds = time.perf_counter() - started_at
            status = project.read_status(program)
        finally:
            process.terminate()
            process.wait()
    parts = [
        f"{status['counters']['tasks_done']} of 20 done in {seconds:.0f} s",
        f"failed requests: {len(failed_requests)}",
    ]
    if status["next_iteration_at"]:
        parts.append(f"then waits {(status['next_iteration_at'] - time.time()) / 60:.0f} min")
    else:
        parts.append("no wait")
    return ", ".join(parts)


def measure_quota() -> None:
    with extract_release(RELEASE_3_COMMIT) as release_3:
        print_row("Quota ends at the fifth task: release 3.0", run_quota_workload(release_3))
    result = run_quota_workload(PILOOP, "--fallback-model", f"scripted/{CHEAP_MODEL}")
    print_row("  with --fallback-model", result)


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


def prepare_baseline(project: Project) -> None:
    work = run_bash("echo step >> work.txt")
    project.model.reply = lambda request: work if request.follows_prompt else {"text": "Done."}


def measure_100_tasks(
    *command: str, prepare: Callable[[Project], None] | None = None
) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of `command`, in a git repository."""
    with create_project(100) as project:
        if prepare:
            prepare(project)
        project.create_repository()
        seconds = project.measure(*command)
        step_count = project.count_steps()
        assert step_count == 100, f"{step_count} of 100 tasks were done"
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
    commit_options = "--check", "true", "--commit"
    rounds: list[list[float]] = []
    with extract_release(RELEASE_4_COMMIT) as release_4:
        for _ in range(ROUND_COUNT):
            results = [
                measure_100_tasks(sys.executable, "-c", BASELINE_CLIENT, prepare=prepare_baseline),
                measure_100_tasks(*PILOOP, "run"),
                measure_100_tasks(*release_4, "run"),
                measure_100_tasks(*PILOOP, "run", *commit_options),
                measure_100_tasks(*release_4, "run", *commit_options),
            ]
            rounds.append([seconds for seconds, _ in results])
    baseline, plain, old_plain, commit, old_commit = map(
        statistics.median, zip(*rounds, strict=True)
    )
    print_row("100 tasks in a git repository: baseline", f"{baseline:.2f} s")
    for name, seconds, old_seconds in [
        ("  with no options", plain, old_plain),
        ("  with --check true --commit", commit, old_commit),
    ]:
        ratios = f"{seconds / baseline:.2f}x the baseline's (4.0: {old_seconds / baseline:.2f}x)"
        print_row(name, f"{seconds:.2f} s, {ratios}")


def measure_peer() -> None:
    seconds, megabytes = measure_100_tasks(*PILOOP, "run")
    peer_seconds, _ = measure_100_tasks(
        sys.executable, "-c", PEER_ENGINE, prepare=Project.prepare_peer
    )
    print_row(
        "Speed on 100 tasks", f"{peer_seconds / seconds:.1f}x piocloop's ({peer_seconds:.1f} s)"
    )
    peer_megabytes = measure_peer_megabytes()
    ratio = f"{megabytes / peer_megabytes:.2f}x piocloop's {peer_megabytes:.1f} MB"
    print_row("Peak memory on 100 tasks", f"{megabytes:.1f} MB, {ratio}")
    with extract_release(RELEASE_4_COMMIT) as release_4:
        _, old_megabytes = measure_100_tasks(*release_4, "run")
    print_row("", f"{megabytes / old_megabytes:.2f}x release 4.0's {old_megabytes:.1f} MB")


def measure_status() -> None:
    with (
        extract_release(RELEASE_4_COMMIT) as release_4,
        create_project() as project,
        create_project() as old_project,
        project.start_waiting_goal(PILOOP) as process,
        old_project.start_waiting_goal(release_4) as old_process,
    ):
        pairs = [
            (project.measure(*PILOOP, "status"), old_project.measure(*release_4, "status"))
            for _ in range(101)
        ]
        new, old = map(statistics.median, zip(*pairs, strict=True))
        print_row("status", f"{new:.3f} s, {new / old:.2f}x release 4.0's")
        new, old = measure_cpu_percent(process.pid), measure_cpu_percent(old_process.pid)
        print_row("CPU while waiting", f"{new:.3f} %, {new / old:.2f}x release 4.0's")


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


def print_command(project: Project, name: str, *arguments: object, code: int = 0) -> None:
    seconds = project.measure(*PILOOP, *arguments, code=code)
    parts = [f"{seconds:.2f} s"]
    if project.peak_megabytes:
        parts.append(f"{project.peak_megabytes:.0f} MB")
    print_row(name, ", ".join(parts))


def print_read_commands(project: Project) -> None:
    for command in "status", "report", "report --json":
        print_command(project, f"  {command}", *command.split())


def measure_tracked_files(program: list[str]) -> float:
    with create_project(10) as project:
        project.create_files(50_000, ".c")
        project.create_repository()
        return project.measure(*program, "run")


def measure_untracked_files(program: list[str]) -> float:
    with create_project(10) as project:
        project.create_repository()
        project.create_files(50_000, ".c")
        return project.measure(*program, "run")


def measure_formerly_ignored_files(program: list[str]) -> float:
    """Each formerly ignored file could be the deleted file under a new name."""
    with create_project(1, run_bash("echo > .gitignore; rm d0/0.c")) as project:
        (project.directory / ".gitignore").write_text("*.o\n")
        project.create_files(10, ".c")
        project.create_files(5000, ".o")
        project.create_repository()
        return project.measure(*program, "run", "--commit")


def measure_checkpoints() -> None:
    workloads = {
        "10 tasks among 50,000 files, without --commit": measure_tracked_files,
        "10 tasks among 50,000 untracked files": measure_untracked_files,
        "1 commit: 5,000 formerly ignored files, 1 deleted": measure_formerly_ignored_files,
    }
    with extract_release(RELEASE_4_COMMIT) as release_4:
        for name, measure in workloads.items():
            print_row(name, f"{measure(PILOOP):.2f} s (4.0: {measure(release_4):.2f} s)")


def measure_scale() -> None:
    for count in 10_000, 100_000:
        with create_project(count, decide("block", when="Task 05.")) as project:
            print_command(
                project,
                f"10 iterations among {count:,} checkboxes",
                "run",
                "--max-iterations",
                10,
                code=EXIT_LIMIT,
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
            print_command(
                project, f"{count:,} iterations of a goal", "run", *options, code=EXIT_LIMIT
            )
            print_read_commands(project)
    for count in 5000, 50_000:
        with create_project(
            11, run_bash("touch a", when="Task 11."), decide("block", when="Task 11.")
        ) as project:
            (project.directory / ".gitignore").write_text("*.o\n")
            project.create_files(count, ".c")
            project.create_files(count // 10, ".o")
            project.create_repository()
            name = f"10 commits among {count:,} files, {count // 10:,} ignored"
            print_command(project, name, "run", "--commit", "--max-iterations", 10, code=EXIT_LIMIT)
            print_command(
                project,
                "  resume, block and roll back",
                "resume",
                "--max-iterations",
                11,
                code=EXIT_BLOCKED,
            )
    measure_checkpoints()
    with create_project() as project:
        check = "head -c 50000000 /dev/zero | tr '\\0' '\\n'"
        print_command(project, "A check that prints 50 MB, twice", "run", "--check", check)
    with create_project() as project, project.start_waiting_goal(PILOOP):
        for command in "update --max-cost 9", "steer Note", "pause":
            print_command(project, f"{command}, to a running loop", *command.split())


BENCHMARKS = {
    "failures": measure_failures,
    "cost": measure_cost,
    "quota": measure_quota,
    "bytes": measure_bytes,
    "speed": measure_speed,
    "peer": measure_peer,
    "status": measure_status,
    "growth": measure_growth,
    "scale": measure_scale,
}

if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    default_names = [name for name in BENCHMARKS if name != "scale"]
    for name in sys.argv[1:] or default_names:
        BENCHMARKS[name]()
