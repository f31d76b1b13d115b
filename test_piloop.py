# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "markdown-it-py>=4",
#     "mypy>=2.5,<2.6",
#     "pytest>=9.2,<10",
#     "pytest-xdist>=3.9,<4",
#     "ruff>=0.17.8,<0.18",
# ]
# ///
"""Tests of piloop. The CLI tests run it as a subprocess, on the real pi with a scripted model.

Every test that uses the `project` fixture also fails if it leaves a process running.
"""

import ast
import base64
import fcntl
import json
import math
import os
import pty
import py_compile
import random
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import termios
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import fake_pi
import piloop
from fake_pi import Script, decide, run_bash
from piloop import Outcome, Phase, Plan, Retry

# === Harness ======================================================================================

ROOT = Path(__file__).resolve().parent
PI_MODULES = ROOT / ".tools/pi/node_modules"
PI_EXAMPLES = PI_MODULES / "@earendil-works/pi-coding-agent/examples/extensions"
PILOOP = shlex.join([sys.executable, str(ROOT / "piloop.py")])
ONE_TASK = "- [ ] Alpha\n"
TWO_TASKS = "- [ ] Alpha\n- [ ] Beta\n"
GOAL = "--goal", "Get the build green"
HOOK = "--on-attention", "cat >> ../hook.jsonl"
BARRIER = "touch ../reached; until [ -e ../released ]; do sleep 0.05; done"
TASK_BARRIER = f'[ -z "$PILOOP_TASK" ] || {{ {BARRIER}; }}'
MARK_FIRST_DONE = "sed -i '0,/\\[ \\]/s//[x]/' PLAN.md"
MARK_ALL_DONE = "sed -i 's/\\[ \\]/[x]/' PLAN.md"
COMMIT_ALL = "git add -A; git commit -qm Agent"
DAEMON = "setsid sleep 600 >/dev/null 2>&1 & echo $! >> ../daemons"
KILL_PI = "kill -9 $PPID"
NO_DECISION = {"text": "No decision."}
CHEAP_WITH_FALLBACK = "-m", "scripted/cheap", "--fallback-model", "scripted/model"
TRUNCATED_REPLY = {"text": "This reply is", "finish_reason": "length"}
EARLIER_WORK = "old\n1\n2\n3\n4\n5\n"
WRITE_EARLIER_WORK = "seq 5 >> old"
LONG_REQUIREMENT = ", with exponential backoff, jitter, and a test for each error"
QUOTA_MESSAGE = "You have hit your usage limit. Try again in 3h"
CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e]")
SHIFTED_CLOCK = """
import os, time
real_time = time.time
def get_shifted_time():
    return real_time() + (float(os.readlink("../shift")) if os.path.islink("../shift") else 0)
time.time = get_shifted_time
"""

EXIT_SUCCESS = 0
EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_BLOCKED = 3
EXIT_LIMIT = 4  # duration_limit, iteration_limit, cost_limit, token_limit
EXIT_ERROR = 5  # protocol_error, stalled, agent_error
EXIT_PAUSED = 6  # paused, forked
EXIT_STOPPED = 6
EXIT_CRASHED = 70  # interrupted, without a signal
EXIT_SIGHUP = 128 + signal.SIGHUP
EXIT_SIGINT = 128 + signal.SIGINT
EXIT_SIGTERM = 128 + signal.SIGTERM

parametrize = pytest.mark.parametrize

# Under nohup, piloop would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def create_plan(task_count):
    return "".join(f"- [ ] Task {number:02}.\n" for number in range(1, task_count + 1))


def create_error(status, message, **fields):
    return {"status": status, "error": message, **fields}


def decide_continue(seconds, **fields):
    return decide("continue", "Not yet", delay_seconds=seconds, **fields)


def complete_task(summary="Summary", when="", **arguments):
    return run_bash("true", when=when), decide("complete", summary, when=when, **arguments)


def create_review_steps(decision, summary="Reviewed", command="true"):
    return run_bash(command, when="review"), decide(decision, summary, when="review")


def combine_calls(*steps):
    return {"tools": [call for step in steps for call in step["tools"]]}


def wait_until(condition, timeout=60, interval=0.03):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout} s"
        time.sleep(interval)
    return result


def write_file(path, content, **fields):
    return {"tools": [["write", {"path": path, "content": content}]], **fields}


def run_bash_with_timeout(command, timeout):
    return {"tools": [["bash", {"command": command, "timeout": timeout}]]}


def overwrite_gitignore(**fields):
    return run_bash("echo other > .gitignore", **fields)


def list_prompt_requests(project):
    return [request for request in project.requests if request.follows_prompt and request.tools]


def list_prompt_numbers(project):
    """Return the position of each prompt in its session: 1 starts a session, 2 continues it."""
    return [len(request.user_messages) for request in list_prompt_requests(project)]


def list_prompt_models(project):
    return [request.model for request in list_prompt_requests(project)]


def list_output_lines(output, kind):
    """Return the text of each line of `output` whose kind is `kind`."""
    return re.findall(rf"(?m)^\S+ {kind} +(.*)", output)


def find_restore_command(text):
    match = re.search(r"git -C .* restore --source=.*", text)
    assert match, text
    return match[0]


def is_stored_in_git(project, path):
    """Return whether the object database has the contents of the file at `path`."""
    return "missing" not in project.shell(f"git hash-object {path} | git cat-file --batch-check")


def read_inspection_list(project):
    """Return the "Inspect first" section of the report."""
    return project.run("report").partition("## Inspect first")[2].partition("\n## ")[0]


def get_process_state(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "Z"


def is_alive(pid):
    return get_process_state(pid) != "Z"


class Project:
    """A project directory, with its own home directory and scripted model."""

    def __init__(self, root, program=ROOT / "piloop.py"):
        self.root = root.resolve()
        self.program = program
        self.directory = self.root / "project"
        self.home = self.root / "home"
        self.plan = self.directory / "PLAN.md"
        self.directory.mkdir()
        (self.root / "bin").mkdir()
        self.model = fake_pi.ModelServer(Script())
        self.model.configure_pi(self.home)
        (self.home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        self.process_count = 0
        directories = [self.root / "bin", PI_MODULES / ".bin", Path(shutil.which("node")).parent]
        self.environment = {
            "PATH": ":".join(map(str, [*directories, "/usr/bin", "/bin"])),
            "HOME": str(self.home),
            "PI_OFFLINE": "1",
        }

    def prepare(self, plan=ONE_TASK, *steps, **settings):
        if plan is not None:
            self.plan.write_bytes(plan.encode())
        self.model.reply = Script(*steps)
        self.model.requests.clear()
        self.model.configure_pi(self.home, **settings)
        return self

    def prepare_repository(self, *steps, plan=TWO_TASKS, files=None):
        """Create a repository with one commit, which has `files` but not the plan."""
        for name, text in {"old": "old\n", **(files or {})}.items():
            self.write(name, text)
        self.shell("git init -qb main")
        self.shell("git add -Af; git commit -qm Start")
        return self.prepare(plan, *steps)

    def start(self, *arguments, **options):
        self.process_count += 1
        output_path = self.root / f"output-{self.process_count}"
        with output_path.open("wb") as output:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            options = defaults | {"cwd": self.directory, "env": self.environment} | options
            process = subprocess.Popen(
                [sys.executable, self.program, *map(str, arguments)], **options
            )
        process.output_path = output_path
        return process

    def finish(self, process, code=EXIT_SUCCESS):
        with suppress(subprocess.TimeoutExpired):
            process.wait(90)
        output = process.output_path.read_text()
        assert process.returncode == code, output
        assert not re.search(r"Traceback \(.*\):\n|Warning: .*\n  ", output), output
        assert not CONTROL_CHARACTER.search(output), output
        return output

    def run(self, *arguments, code=EXIT_SUCCESS, stdin=b"", **options):
        (self.root / "stdin").write_bytes(stdin)
        with (self.root / "stdin").open() as file:
            return self.finish(self.start(*arguments, stdin=file, **options), code)

    def start_until_barrier(self, *arguments, **options):
        process = self.start(*arguments, **options)
        self.wait_for_barrier()
        return process

    def wait_for_barrier(self):
        wait_until((self.root / "reached").exists)

    def release_barrier(self):
        (self.root / "released").touch()

    def kill_at_barrier(self, *arguments):
        process = self.start_until_barrier(*arguments)
        process.kill()
        process.wait()

    def wait_for_status(self, status):
        wait_until((self.directory / ".piloop/state.json").exists)
        wait_until(lambda: self.get_status()["status"] == status, interval=0.2)

    def assert_rejected(self, *arguments, naming, **options):
        """Assert exit code 2, one message that contains `naming`, and no change."""

        def read_all():
            return self.read("PLAN.md"), self.read(".piloop/state.json"), len(self.requests)

        before = read_all()
        message = self.run(*arguments, code=EXIT_USAGE, stdout=subprocess.DEVNULL, **options)
        assert naming in message, message
        assert message.count("\n") == 1, message
        assert read_all() == before

    def shell(self, command, code=EXIT_SUCCESS):
        options = {"cwd": self.directory, "env": self.environment, "stdin": subprocess.DEVNULL}
        result = subprocess.run(["bash", "-c", command], capture_output=True, timeout=90, **options)
        output = result.stdout.decode(errors="replace")
        if code is not None:
            assert result.returncode == code, output + result.stderr.decode()
        return output

    def run_next_line(self, output, code=EXIT_SUCCESS):
        """Run the last `next` line of `output` as printed."""
        return self.shell(re.findall(r"(?m)^\S+ next +(.*)", output)[-1], code)

    def read(self, name):
        with suppress(FileNotFoundError, IsADirectoryError):
            return (self.directory / name).read_bytes().decode(errors="replace")
        return ""

    def write(self, name, text=""):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_bytes(text.encode())

    def write_script(self, name, body):
        self.write(name, f"#!/bin/sh\n{body}\n")
        (self.directory / name).chmod(0o755)

    def run_indirectly(self, command):
        """Return a step that runs `command` in a script, so that the tool call lacks its text."""
        self.write_script("../indirect", command)
        return run_bash("../indirect")

    def create_extension(self, body):
        self.write("../extension.js", f"export default function (pi) {{ {body} }}")
        return "--", "-e", self.root / "extension.js"

    def inject_fault(self, fault, command):
        words = [
            sys.executable,
            fake_pi.__file__,
            fault,
            command,
            str(self.root / "injected"),
            "pi",
        ]
        return "--pi-bin", shlex.join(words)

    def patch_python(self, code):
        """Run `code` before piloop, to replace a function of the standard library."""
        self.write("../site/sitecustomize.py", code)
        self.environment["PYTHONPATH"] = str(self.root / "site")
        return self

    def shift_clock(self, seconds):
        (self.root / "shift").symlink_to(str(seconds))

    @property
    def requests(self):
        return self.model.requests

    @property
    def prompts(self):
        return [
            request.prompt for request in self.requests if request.follows_prompt and request.tools
        ]

    @property
    def markers(self):
        return re.findall(r"(?m)^\s*- \[(.*?)\]", self.read("PLAN.md"))

    def read_json_lines(self, name):
        return [json.loads(line) for line in self.read(name).splitlines()]

    def list_hook_statuses(self):
        return [envelope["status"] for envelope in self.read_json_lines("../hook.jsonl")]

    def get_status(self):
        return json.loads(self.run("status", "--json"))

    def get_counter(self, name):
        return self.get_status()["counters"][name]

    def get_report_tasks(self):
        """Return the tasks of `report --json`, whose sums must equal the loop's totals."""
        report = json.loads(self.run("report", "--json"))
        for key in "iterations", "tokens", "cost":
            assert sum(task[key] for task in report["tasks"]) == pytest.approx(
                report["counters"][key]
            )
        return report["tasks"]

    def get_session_usage(self):
        """Return the tokens and the cost of all sessions, as pi computes them."""
        tokens = cost = 0
        for session in self.home.rglob("sessions/**/*.jsonl"):
            options = {"cwd": self.directory, "env": self.environment, "stdin": subprocess.PIPE}
            command = ["pi", "--mode", "rpc", "--session", session]
            with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, **options) as pi:
                pi.stdin.write(b'{"type":"get_session_stats"}\n')
                stats = next(json.loads(line) for line in pi.stdout if b'"response"' in line)[
                    "data"
                ]
            tokens += stats["tokens"]["total"]
            cost += stats["cost"]
        return tokens, pytest.approx(cost)

    def list_subjects(self):
        return self.shell("git log --reverse --format=%s").splitlines()[1:]

    def list_committed_tasks(self):
        """Return each commit's `Task:` trailer, or else its subject."""
        pattern = "%(trailers:key=Task,valueonly,unfold,separator=)%x09%s"
        lines = self.shell(f"git log --reverse --format='{pattern}'").splitlines()[1:]
        return [line.lstrip("\t").partition("\t")[0] for line in lines]

    def list_backups(self):
        return self.shell("git branch --list --format='%(refname:short)' 'piloop*/*'").split()

    def read_tree(self, revision="HEAD"):
        names = self.shell(f"git ls-tree -rz --name-only {revision}").split("\0")[:-1]
        return {
            name: self.shell(f"git show {shlex.quote(f'{revision}:./{name}')}") for name in names
        }

    def list_processes(self):
        pids = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"HOME={self.home}".encode() in path.read_bytes().split(b"\0"):
                    pids.append(int(path.parent.name))
        return pids

    def close(self):
        self.model.close()
        with suppress(AssertionError):  # A detached loop exits shortly after it releases the lock.
            wait_until(lambda: not self.list_processes(), 3)
        remaining = self.list_processes()
        for pid in remaining:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert not remaining, "processes were left running"


@pytest.fixture(scope="session")
def compiled_program(tmp_path_factory):
    """Python compiles a script at each start, which would take a tenth of the suite's time."""
    path = tmp_path_factory.mktemp("program") / "piloop.pyc"
    py_compile.compile(ROOT / "piloop.py", path, doraise=True)
    return path


@pytest.fixture
def project(tmp_path, compiled_program):
    """pi caches a compiled extension by its path, so all tests of a worker use the same path."""
    assert (PI_MODULES / ".bin/pi").exists(), "pi is not installed: run `make test`"
    root = tmp_path.rename(tmp_path.with_name("running"))
    try:
        instance = Project(root, compiled_program)
        yield instance
        instance.close()
    finally:
        root.rename(tmp_path)


# === Unit tables ==================================================================================

CLEAN_PLAN = (
    "# Title\n\n- [x] one\n- [ ] two\n    - [ ] three\n- [MANUAL] four\n- [BLOCKED: no] five\n\n"
    "## Task 1\n\n- [ ] six\n- [ ] seven\n\n## Out of scope\n\n- [ ] eight\n"
)
PLAN_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "bom before a checkbox": lambda text: "\ufeff" + text.replace("# Title\n\n", ""),
    "tabs": lambda text: text.replace("    ", "\t").replace("- ", "-\t"),
    "upper case": str.upper,
    "lower case": str.lower,
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "wide spaces": lambda text: text.replace(" ", "\u3000"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no final newline": str.rstrip,
    "no blank lines": lambda text: text.replace("\n\n", "\n"),
    "double spacing": lambda text: text.replace("\n", "\n\n"),
    "escaped": lambda text: text.replace("[", "\\[").replace("]", "\\]"),
    "color codes": lambda text: re.sub("(?m)^(.+)$", "\x1b[31m\\1\x1b[0m", text),
    "quoted": lambda text: re.sub("(?m)^", "> ", text),
    "indented": lambda text: re.sub("(?m)^", "    ", text),
    "numbered": lambda text: text.replace("- ", "1. "),
    "underlined headings": lambda text: re.sub("## (.*)", "\\1\n---", text),
}
TASK_HEADINGS = (
    "Task 1: x|step 12|STORY 3.1|User Story 2 - x|US-001: x|Issue #7|✅ **Task 2**|_Step_ 1"
    "|1️⃣ Step 1|:tada: Task 4|Acceptance Criteria|**Definition of done:**|7. Success criteria"
    "|Task T001|Step A1|#1 Crash|Acceptance criteria for v1.0"
)
SECTION_HEADINGS = "Phase 2|3.1 Models|Tasks|Steps 1 to 3|Phase 3: Story 1|#hashtag|#1st"
FUZZ_PIECES = [
    *"[]`>#|-*\t\r\\(\xa0é=",
    *"- [ ] ,- [x] ,1. [ ] ,  ,same,```,<!--,-->,---,[BLOCKED: ,[MANUAL]".split(","),
    *["\n", "\n", "\n- [ ] ", "\n  - [ ] ", "\n- [ ] same\n"],
]


def get_states_by_line(plan):
    return {node.line + 1: state for node, state in plan.states.items()}


def run_all_tasks(plan):
    """Return the tasks in the order in which they run."""
    tasks = []
    while task := plan.find_next_task():
        tasks.append(task)
        plan = plan.replace_markers(plan.list_open_keys(task), "[x]", "open")
    return tasks


def list_task_order(text, unit="auto"):
    return [task.text for task in run_all_tasks(Plan(text, unit))]


class TestPlanParsing:
    @parametrize(
        "state, lines",
        {
            "open": "[ ] a|[] a|[-] a|[/] a|[~] a|[  ] a|[ ]|[ ]**Bold**|\\[ \\] a|[ ] is blocked"
            "|[ ] see `[BLOCKED: x]`|[ ] ``a ` [MANUAL]``|[ ] [skip ci]|[ ] a [MANUAL](url)"
            "|[ ] [Blocked users] list|[ ] the [Skip] button|[ ] items[skip]|[ ] items[SKIP]",
            "done": "[x] a|[X] a|[v] a|[✓] a|[✔] a|[✔\ufe0f] a|[ x ] a|[x]* a|[x] a [BLOCKED: b]",
            "blocked": "[BLOCKED: a [b]] c|[blocked] a|[ Blocked — why ] a|[!] a|[?] a"
            "|[BLOCKED_BY_3] a|[ ] a [BLOCKED: b]|[-] [blocked] a|[BLOCKED: a[0 b] c"
            "|[ ] one ` tick [BLOCKED]|[ ] [Blocked by 3] a|[ ] [BLOCKED until May]",
            "manual": "[MANUAL] a|[ manual ] a|[ ] [Manual] a|[ ] a [MANUAL]|[MANUAL: by hand] a"
            "|[ ] **[manual]** a|[MANUAL - Bob] a",
            "skipped": "[SKIP] a|[skipped] a|[DEFERRED] a|[REVERTED] a|[ ] a [SKIP]|[ ]* a"
            "|[ ]\\* a",
            "": "[x](url)|[P] a|[2026-03-01] a|[Story] a|a [ ] b|[Blocked users](url)|[o] a",
        }.items(),
    )
    def test_marker_determines_the_state(self, state, lines):
        for line in lines.split("|"):
            assert "".join(Plan(f"- {line}\n").states.values()) == state, line

    @parametrize(
        "text, states, first_line",
        [
            (
                "* [ ] a\n+ [x] b\n1. [ ] c\n22) [ ] d\n> - [ ] e",
                {1: "open", 2: "done", 3: "open", 4: "open", 5: "open"},
                1,
            ),
            (
                "- [ ] a\n  - [x] b\n  - [ ] c\n\t- [ ] d\n- [ ] e",
                {1: "open", 2: "done", 3: "open", 4: "open", 5: "open"},
                4,
            ),
            (
                "- [MANUAL] a\n  - plain\n    - [x] b\n      - [ ] c\n- [ ] d",
                {1: "manual", 3: "done", 4: "manual", 5: "open"},
                5,
            ),
            (
                "- [SKIP] a\n  - [ ] b\n- [!] c\n  - [ ] d",
                {1: "skipped", 2: "skipped", 3: "blocked", 4: "blocked"},
                None,
            ),
            ("- [x] a\n  - [ ] b", {1: "done", 2: "open"}, 2),
            (
                "- [ ] a\n  - [x] b\n    - [!] c\n  - [ ] d",
                {1: "open", 2: "done", 3: "blocked", 4: "open"},
                4,
            ),
            ("- [ ] a\n  - [!] b", {1: "open", 2: "blocked"}, None),
            ("- [ ] a\n  - [MANUAL] b", {1: "open", 2: "manual"}, 1),
            ("1. [ ] a\n  - [ ] b", {1: "open", 2: "open"}, 2),
            ("- [ ] a\n - [ ] b", {1: "open", 2: "open"}, 1),
            (
                "1. [x] a\n2. Group\n   2.1. [ ] b\n   2.2 [ ] c",
                {1: "done", 3: "open", 4: "open"},
                3,
            ),
            ("## Launch [MANUAL]\nRun:\n\n    # comment\n\n- [ ] a", {6: "manual"}, None),
            ("- [ ] a\nlazy\n  - [ ] b", {1: "open", 3: "open"}, 3),
            ("- [ ] a\n\nprose\n  - [ ] b", {1: "open", 4: "open"}, 1),
            ("- [ ] a\n        - [ ] deep\n", {1: "open", 2: "open"}, 2),
            ("> - [MANUAL] a\n>\n>   - [ ] b\n> - [ ] c", {1: "manual", 3: "manual", 4: "open"}, 4),
            ("```\n- [ ] a\n~~~\n- [ ] b\n```\n- [ ] c", {6: "open"}, 6),
            ("````\n```\n- [ ] a\n```\n````\n- [ ] b", {6: "open"}, 6),
            ("```\n    ```\n- [ ] a\n``` x\n- [ ] b\n```\n- [ ] c", {7: "open"}, 7),
            ("``` not `a fence`\n- [ ] a", {2: "open"}, 2),
            ("- [ ] a\n  ```\n  - [ ] b\n- [ ] c", {1: "open", 4: "open"}, 1),
            ("- [ ] a\n      ```\n      - [ ] b\n      ```\n  - [ ] c", {1: "open", 5: "open"}, 5),
            ("<!--\n- [ ] a\n     -->\n<!-- - [ ] b -->\n- [ ] c", {5: "open"}, 5),
            ("---\nkey:\n  - [ ] a\n---\n- [ ] b", {5: "open"}, 5),
            ("---\n- [ ] between rules\n---\n- [ ] b", {2: "open", 4: "open"}, 2),
            ("* * *\n  - [ ] a\n  - [ ] b", {2: "open", 3: "open"}, 2),
            ("- [ ] a\u2028- [ ] b\x0c- [ ] c\n- [ ] d", {1: "open", 2: "open"}, 1),
            ("## Launch [MANUAL]\n- [ ] a\n## Now\n- [ ] b", {2: "manual", 4: "open"}, 4),
            (
                "## Deferred: not now\n### A\n- [ ] a\n## Deferred loading\n- [ ] b",
                {3: "skipped", 5: "open"},
                5,
            ),
            (
                "## 5. Non-goals\n- [ ] a\n- [x] b\n## Future work (v2)\n- [ ] c",
                {2: "skipped", 3: "done", 5: "skipped"},
                None,
            ),
        ],
    )
    def test_plan_has_the_expected_states_and_first_task(self, text, states, first_line):
        plan = Plan(text)
        task = plan.find_next_task()
        assert get_states_by_line(plan) == states
        assert (task.line + 1 if task else None) == first_line

    @parametrize(
        "line",
        "## [ ] Phase,| a | [ ] |,- [o] a,- [In Progress] a,- [х] Cyrillic,- ［ ］ a,-[ ] a,• [ ] a"
        ",[ ] a,- [BLOCKED: unclosed,a. [ ] b,- T001 [ ] a"
        ",- [PENDING] a,- [DEFERRED to v2] a".split(","),
    )
    def test_possible_checkbox_is_listed(self, line):
        assert Plan(f"- [ ] a\n\n{line}\n\n- [P] b\n- [x](url)\n- [1] c\n").suspect_lines == [2]

    def test_only_an_unclosed_fence_is_listed(self):
        assert Plan("- [ ] a\n\n```\n- [ ] b\n```\n```\n- [ ] c\n").suspect_lines == [6]

    def test_fence_that_is_closed_by_a_later_block_is_listed(self):
        plan = Plan("- [ ] a\n\n```sh\n- [ ] b\n\n```sh\nmake\n```\n- [ ] c\n")
        assert plan.suspect_lines == [3]

    @parametrize(
        "line",
        [
            "[" + " " * 400_000 + "ab",
            "## " + "..... " * 3000,
            "- [ ] [a] " + "`" * 400_000,
            "- [ ] " + "[BLOCKED" * 5000,
            "## Later " + "_ " * 20_000 + "x",
        ],
        ids=len,
    )
    def test_long_line_does_not_cause_backtracking(self, line):
        code = "import piloop, sys; print(len(piloop.Plan(sys.stdin.read()).nodes))"
        result = subprocess.run(
            [sys.executable, "-c", code],
            input=line,
            cwd=ROOT,
            text=True,
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CPU, (10, 10)),
        )
        assert result.returncode == 0, "parsing failed, or exceeded 10 s of CPU time"

    @parametrize("variant", PLAN_VARIANTS)
    def test_variant_parses_like_the_clean_plan(self, variant):
        plan = Plan(PLAN_VARIANTS[variant](CLEAN_PLAN))
        expected_states = ["done", "open", "open", "manual", "blocked", "open", "open", "skipped"]
        assert list(plan.states.values()) == expected_states
        first_words = [re.match(r"\w+", task.text)[0].lower() for task in run_all_tasks(plan)]
        assert first_words == ["three", "two", "task"]

    @parametrize("heading", TASK_HEADINGS.split("|"))
    def test_heading_is_a_task(self, heading):
        tasks = list_task_order(f"## {heading}\n- [ ] a\n### Sub\n- [ ] b\n## Other\n- [ ] c")
        assert len(tasks) == 2
        assert "c" in tasks

    @parametrize(
        "heading, state",
        [
            ("Future.cancel() support", "open"),
            ("Deferred (lazy) loading", "open"),
            ("Deferred (lazy) loading (v2)", "open"),
            ("Future::poll", "open"),
            ("Future-proof the API", "open"),
            ("Future to promise conversion", "open"),
            ("Deferred_queue", "open"),
            ("Later, retry the upload", "open"),
            ("Deferred: not now", "skipped"),
            ("**Deferred**: not now", "skipped"),
            ("**Non-goals:**", "skipped"),
            ("Out of scope (v2)", "skipped"),
            ("Out of scope (v2): do not implement", "skipped"),
            ("Out of scope [v2]", "skipped"),
            ("Deferred (see [#12](url))", "skipped"),
            ("Future work <!-- omit in toc -->", "skipped"),
            ("Out of scope for this release", "skipped"),
            ("Future work - after the launch", "skipped"),
            ("Future work\u2014after the launch", "skipped"),
            ("Deferred / Future work", "skipped"),
            ("Future work for v2", "skipped"),
            ("Someday/Maybe", "skipped"),
            ("Icebox items", "skipped"),
            ("Future Work & Ideas", "skipped"),
            ("Deferred / lazy loading", "open"),
            ("\U0001f6ab Out of scope \U0001f6ab", "skipped"),
        ],
    )
    def test_heading_skips_its_tasks_only_if_it_has_no_other_words(self, heading, state):
        assert list(Plan(f"## {heading}\n- [ ] a").states.values()) == [state]

    @parametrize("heading", SECTION_HEADINGS.split("|"))
    def test_heading_is_only_a_section(self, heading):
        assert list_task_order(f"## {heading}\n- [ ] a\n- [ ] b") == ["a", "b"]

    @parametrize(
        "text, unit, expected",
        [
            (
                "# Story 1\n- [ ] a\n## Task 1\n- [ ] b\n- [ ] c\n## Task 2\n- [ ] d",
                "auto",
                ["a", "Task 1", "Task 2"],
            ),
            (
                "# Task 1\n- [ ] a\n## Step 1\nText\n## Acceptance criteria\n- [ ] b",
                "auto",
                ["Task 1"],
            ),
            (
                "# A\n## Success criteria\n- [ ] s\n## Work\n- [ ] a\n# B\n- [ ] b",
                "auto",
                ["a", "Success criteria", "b"],
            ),
            (
                "# A\n## Success criteria\n- [ ] s\n## W\n- [!] a\n- [ ] b\n# B\n- [ ] c",
                "auto",
                ["b", "c"],
            ),
            (
                "## Task 1\n- [ ] a\n- [!] b\n## Task 2\n- [x] c\n- [ ] d\n- [MANUAL] e",
                "auto",
                ["Task 2"],
            ),
            ("## Task 1\n- [ ] a\n- [ ] b\n## Success criteria\n- [ ] c", "box", ["a", "b", "c"]),
            ("## Task 1\n- [ ] a\n### X\n- [ ] b\n- [ ] c\n### Y\nText", "h3", ["a", "X"]),
        ],
    )
    def test_tasks_run_in_the_expected_order(self, text, unit, expected):
        assert list_task_order(text, unit) == expected

    @parametrize(
        "before, after, line",
        [
            ("- [ ] a\n- [ ] b", "- [ ] new\n- [ ] b\n- [ ] a", 3),
            ("- [ ] a\n- [ ] b", "- [ ] other\n- [ ] b", None),
            ("# 1\n- [ ] t\n# 2\n- [ ] t", "# 1\n# 2\n- [ ] t", None),
            ("# 1\n- [ ] t\n# 2\n- [ ] t", "# 2\n- [ ] t\n# 1\n- [ ] t", 4),
            ("# 1\n- [ ] t", "# Renamed\n\n- [ ] t", 3),
            ("# 1\n- [ ] t", "# 1\n- [ ] t\n# 2\n- [ ] t", 2),
            ("- [x] t\n- [ ] t\n- [ ] t", "- [ ] new\n- [x] t\n- [ ] t\n- [ ] t", 3),
            ("- [ ] t\n- [ ] b\n- [ ] t", "- [ ] b\n- [ ] t", None),
            ("- [ ] a", "- [ ] a [BLOCKED: why]", 1),
        ],
    )
    def test_key_finds_the_same_task_or_none(self, before, after, line):
        plan = Plan(before)
        node = Plan(after).find_node(plan.get_key(plan.find_next_task()))
        assert (node.line + 1 if node else None) == line

    @parametrize("seed", range(5))
    def test_replacing_a_marker_changes_nothing_else(self, seed):
        generator = random.Random(seed)
        plans = [Plan("".join(generator.choices(FUZZ_PIECES, k=40))) for _ in range(500)]
        plans = [plan for plan in plans if plan.find_next_task()]
        assert len(plans) > 100
        for plan in plans:
            task = plan.find_next_task()
            edited = plan.replace_markers([plan.get_key(task)], "[x]", "open")
            assert get_states_by_line(edited) == get_states_by_line(Plan(edited.text))
            assert Plan(edited.text).find_node(plan.get_key(task)).line == task.line
            assert sum(old != new for old, new in zip(plan.lines, edited.lines, strict=True)) == 1
            assert not piloop.count_removed_lines(plan, Plan(edited.text), [plan.get_key(task)])

    @parametrize(
        "after, expected",
        [
            ("Text\n- [x] a\n- [ ] b\n- [x] c", False),
            ("New\nText\n- [ ] a\n  - [x] new\n* [ ] b\n- [x] c", False),
            ("- [ ] a\n- [ ] b\n- [x] c", True),
            ("Text\n- [ ] a\n- [x] b\n- [x] c", True),
            ("Text\n- [ ] a\n- [ ] b", True),
            ("Text\n- [SKIP] a\n- [ ] b\n- [x] c", True),
            ("Text\n- [ ] a\n## Deferred\n- [ ] b\n- [x] c", True),
            ("Text\n- [ ] a\n<!--\n- [ ] b\n- [x] c", True),
        ],
    )
    def test_edit_that_removes_a_line_or_changes_a_state_is_destructive(self, after, expected):
        plan = Plan("Text\n- [ ] a\n- [ ] b\n- [x] c")
        keys = plan.list_open_keys(plan.tasks[0])
        assert bool(piloop.count_removed_lines(plan, Plan(after), keys)) == expected

    @parametrize(
        "after, expected",
        [
            ("- [ ] a\n- [ ] b\n- [ ] c", ([], [])),
            ("- [ ] a\n- [ ] reworded", ([], [])),
            ("- [ ] a\n- [!] b", ([], [])),
            ("- [ ] a\n- [x] b\n- [ ] c", (["b"], [])),
            ("- [ ] a\n- [x] reworded", ([], ["b"])),
            ("- [MANUAL] a", (["a"], ["b"])),
        ],
    )
    def test_diff_lists_closed_and_removed_tasks(self, after, expected):
        changes = piloop.diff_plans(Plan("- [ ] a\n- [ ] b"), Plan(after), [])
        assert (changes.closed, changes.removed) == expected

    @parametrize(
        "after, expected_text",
        [
            ("- [ ] First\n- [ ] Add the retry helper\n- [ ] Last", "Add the retry helper"),
            (
                "- [ ] 1st\n- [ ] Add a retry helper\n- [ ] Add a log\n- [ ] End",
                "Add a retry helper",
            ),
            (
                f"- [ ] First\n- [ ] Add teh retry helper{LONG_REQUIREMENT}\n- [ ] Last",
                f"Add teh retry helper{LONG_REQUIREMENT}",
            ),
            ("- [ ] First\n- [ ] Publish it\n- [ ] Last", None),
            ("- [ ] First\n- [ ] Last\n- [ ] Add the retry helper", None),
            ("- [ ] First\n- [ ] Add the retry tests\n- [ ] Last", None),
        ],
        ids=[
            "typo",
            "reworded neighbors",
            "extended",
            "dissimilar",
            "moved",
            "similar existing task",
        ],
    )
    def test_rewording_is_followed_only_between_the_neighbors(self, after, expected_text):
        before = Plan(
            "- [ ] First\n- [ ] Add teh retry helper\n- [ ] Last\n- [ ] Add the retry tests"
        )
        key = piloop.find_reworded_key(before, Plan(after), before.get_key(before.tasks[1]))
        node = Plan(after).find_node(key)
        assert (node.text if node else None) == expected_text

    @parametrize(
        "text, unit, task_count",
        [
            ("## Task 1\nText\n## Checklist\n- [ ] Finish Task 1", "auto", 1),
            ("## Step 1\nText\n## Checklist\n- [ ] a", "auto", 1),
            ("- [ ] a\n## Out of scope\n### Task 9", "auto", 1),
            ("## Task 1\nText\n## Checklist\n- [ ] a", "box", 1),
            ("## Task 1\r\nText\r\n## Task 2", "h2", 2),
        ],
    )
    def test_task_heading_without_a_checkbox_is_accepted_if_no_task_is_lost(
        self, text, unit, task_count
    ):
        assert len(piloop.add_missing_checkboxes(Plan(text, unit)).tasks) == task_count


class TestRendering:
    def test_prompt_has_the_task_and_the_context_has_no_task(self):
        plan = Plan(
            "# Title\nOpening.\n## Past\n- [x] Earlier\n  Its detail\n## Now\nProse.\n"
            "- [ ] Parent\n"
            "  Parent's detail\n  - [ ] Mine\n    My detail\n    - [x] Child\n  - [ ] Sibling\n"
            "## Task 9\nIts prose.\n- [ ] Its step\n## Rules\nNever touch setup.py\n"
        )
        task = plan.find_next_task()
        assert piloop.render_shared_context(plan, task) == (
            "# Title\nOpening.\n## Past\n## Now\nProse.\n## Rules\nNever touch setup.py"
        )
        assert piloop.render_task(plan, task) == (
            "# Title\n## Now\n- [ ] Parent\n  Parent's detail\n"
            "Your task:\n  - [ ] Mine\n    My detail\n    - [x] Child"
        )

    @parametrize(
        "filler", ["long line\n" * 9000, "## Part\nWords.\n" * 9000, "ü" * 99_000], ids=len
    )
    def test_large_context_keeps_the_start_and_the_nearest_text(self, filler):
        plan = Plan(f"# T\nOpening.\n## Far\n{filler}\n## S\nNear.\n\n{create_plan(9)}")
        context = piloop.render_shared_context(plan, plan.find_next_task())
        assert len(context.encode()) < 34 * 1024
        assert "Opening." in context
        assert "Near." in context
        assert re.search(r"Omitted.*(Far|Part) \(line \d+\)", context)

    def test_task_has_its_list_label_and_plain_parent(self):
        plan = Plan("**Backend**\n\n- api.py\n  - [x] Add hints\n- db.py\n  - [ ] Add hints\n")
        expected = "**Backend**\n- db.py\nYour task:\n  - [ ] Add hints"
        assert piloop.render_task(plan, plan.find_next_task()) == expected

    def test_placeholders_are_substituted_in_one_pass(self):
        state = piloop.LoopState(options=piloop.Options(plan="{{TASK}}.md"))
        plan = Plan("- [ ] {{PLAN_FILE}} \\1")
        prompt = piloop.render_plan_prompt(state, [], "{{PLAN_FILE}} {{TASK}}", plan, plan.tasks[0])
        assert prompt.startswith("{{TASK}}.md Your task:\n- [ ] {{PLAN_FILE}} \\1\n")

    @parametrize("text", ["__init__.py", "a/__main__ _b_ c__d snake_case ___"])
    def test_underscores_render_without_emphasis(self, text):
        assert MarkdownIt("commonmark").renderInline(piloop.escape_markdown(text)) == text

    def test_underscore_within_a_word_is_not_escaped(self):
        assert piloop.escape_markdown("tests/test_app.py") == "tests/test_app.py"

    @parametrize(
        "options, totals, elapsed_seconds, expected",
        [
            ({"max_duration": 15}, {}, 16, "--max-duration 1d"),
            ({"max_duration": 8 * 3600}, {}, 8 * 3600 + 100, "--max-duration 1d8h"),
            ({"max_cost": 5}, {"cost": 5.0142}, 0, "--max-cost 10"),
            ({"max_tokens": 1_000_000}, {"tokens": 1_003_217}, 0, "--max-tokens 2000000"),
            ({}, {"iterations": 100}, 0, "--max-iterations 200"),
        ],
    )
    def test_suggested_limit_is_a_round_number(self, options, totals, elapsed_seconds, expected):
        state = piloop.LoopState(
            exit=piloop.LoopExit(piloop.Status.PAUSED),
            options=piloop.Options(**options),
            totals=piloop.Usage(**totals),
            started_at=time.time() - elapsed_seconds,
        )
        assert piloop.list_next_commands(state, "piloop") == [f"piloop resume {expected}"]

    def test_only_the_newest_agent_notes_are_kept(self):
        records = [
            piloop.IterationRecord(
                note=str(number) * 1024, outcome=Outcome.COMPLETED, phase=Phase.CLOSED
            )
            for number in range(9)
        ]
        assert [note[0] for note in piloop.list_agent_notes(records)] == ["6", "7", "8"]

    @parametrize(
        "text, seconds",
        [("0.5s", 0.5), ("15m", 900), ("1m36s", 96), ("1h30m", 5400), ("1d1h", 90000)],
    )
    def test_duration_is_parsed_and_formatted_alike(self, text, seconds):
        assert piloop.parse_option("DURATION", "", text) == seconds
        assert piloop.format_duration(seconds) == text

    @parametrize("text", ["", "m", "-5", "1x", "1h30", "nan", "inf", "1e9", "5ms", "1,5"])
    def test_invalid_duration_is_rejected(self, text):
        with pytest.raises(Exception, match="1h30m"):
            piloop.parse_option("DURATION", "", text)


NOW = 1_800_000_000  # 2027-01-15 08:00:00 UTC
# Each line has the expected category, the expected delay in seconds, and the message.
PROVIDER_ERRORS = """\
transient 1020 You have hit your usage limit (pro plan). Try again in ~17 min.
transient 300 429 {"error":{"resets_in_seconds":300}}
transient 3723 429 No quota left. It will reset after 1h2m3s.
transient 8.5 429 Quota exceeded; see your billing details. Please retry in 8.5s.
transient 0.25 429 Rate limit reached. Please try again in 250ms.
transient 176400 Weekly limit reached, resets in 2d 1h
transient 3620 429: {"message":"Try again in 1 hour and 20 seconds."}
transient 600 429 {"headers":{"X-RateLimit-Reset":"1800000600000"}}
transient 38 429 {"retryDelay": "38s"}
transient 3600 429 Limit resets at 2027-01-15T10:00:00+01:00
transient 0 429 Usage limit reached for 5 hour. It will reset at 2027-01-15 09:00:00
transient 0 429 {"X-RateLimit-Reset":"1700000000"}
transient 120 Server requested 120s retry delay (max: 60s). 429 Slow down
transient 300 Come back and try again in 5 minutes
transient 0 403 Rate limit exceeded
transient 0 503 The authentication failed to load
transient 0 OAuth refresh failed for x-y: token refresh failed (503): Away
transient 0 Auto-compaction failed: Summarization failed: 529 Busy
transient 0 connect ECONNREFUSED 127.0.0.1:443
transient 0 500 Needs more memory; retry with 512 MiB
transient 0 429 insufficient_quota: The quota will reset at 07-24 04:09:00 UTC
transient 0 429 {"code":"subscription_sharing_usage_limit_exceeded"}
transient 0 Context overflow recovery failed: summarization failed: Overloaded
account 0 429 {"code":"subscription_sharing_workplace_individual_usage_limit_exceeded"}
account 0 The 'x' model is not supported with this account
account 0 ExpiredTokenException: renew it
account 0 AccessDeniedException: ask an administrator
account 0 That session is over. Please sign in again.
request 0 400 The parameter 'top_k' is not supported with this model
request 0 Provider stopped with: SAFETY
request 0 The model refused to answer
account 0 401 Who are you?
account 0 some-provider API error (402): {"code":"quota_exceeded"}
account 0 429 rate_limit_error: over the monthly spend limit
account 0 429 Insufficient balance. Try again in 5s
account 0 400 Your credit balance is too low
account 0 OAuth refresh failed (400): bad token
account 0 404 The model does not exist
account 0 No API key found for example
request 0 413 Request too large for the rate limit on tokens
request 0 400 Invalid value for messages[429]: 401 items, timeout 503
request 0 429 Request too large for this model: the input tokens must be reduced
request 0 404 No endpoints found that support image input
account 0 404 No endpoints found that support tool use
request 0 Context overflow recovery failed after one attempt
request 0 The reply was stopped by a content filter
unknown 0 Something odd happened"""


@dataclass
class ToolCall:
    tool: str
    arguments: str
    seconds: int = 0
    is_error: bool = False


READ = ToolCall("read", "a")
OTHER_READ = ToolCall("read", "b")
SLOW_READ = ToolCall("read", "a", seconds=60)
WRITE = ToolCall("write", "a")
DISTINCT_READS = [ToolCall("read", str(number)) for number in range(12)]
FAILED_EDITS = [ToolCall("edit", f"sleep {number}", is_error=True) for number in range(13)]
FAILED_COMMANDS = [ToolCall("bash", str(number), is_error=True) for number in range(13)]


class TestPolicy:
    @parametrize("row", PROVIDER_ERRORS.splitlines())
    def test_provider_error_is_classified_by_its_message(self, row):
        category, delay, message = row.split(" ", 2)
        assert piloop.classify_provider_error(message, NOW) == (category, float(delay), message)

    def test_error_that_pi_considers_retryable_is_transient(self):
        assert piloop.classify_provider_error("Odd", NOW, is_retryable=True).category == "transient"

    @parametrize(
        "category, stated_delay, failure_count, elapsed, expected",
        [
            ("transient", 0, 1, 0, 2),
            ("transient", 0, 3, 0, 8),
            ("transient", 0, 5000, 0, 900),
            ("transient", 0, 9, 3590, 10),
            ("transient", 0, 9, 3600, math.inf),
            ("transient", 20, 1, 0, 20),
            ("transient", 3000, 2, 601, math.inf),
            ("account", 0, 2, 0, 4),
            ("account", 0, 3, 0, math.inf),
            ("unknown", 0, 9, 899, 1),
            ("unknown", 0, 9, 900, math.inf),
        ],
    )
    def test_retry_delay_depends_on_the_category_and_the_failure_count(
        self, category, stated_delay, failure_count, elapsed, expected
    ):
        error = piloop.ProviderError(category, stated_delay, "Message")
        assert piloop.get_retry_delay(error, failure_count, elapsed, 3600) == expected

    @parametrize(
        "outcomes, max_stalls, fallback_model, expected",
        [
            ("rejected", 3, "", Retry.REPAIR),
            ("timeout", 3, "other", Retry.REPAIR),
            ("rejected rejected", 3, "", Retry.NEW_SESSION),
            ("rejected unconfirmed rejected", 3, "", Retry.NEW_SESSION),
            ("unconfirmed unconfirmed", 1, "", Retry.CONFIRMATION),
            ("unconfirmed rejected", 3, "", Retry.REPAIR),
            ("rejected no_decision idle", 3, "", Retry.BLOCK),
            ("repetition continued crashed continued bad_request", 3, "", Retry.BLOCK),
            ("interrupted error continued " * 3, 1, "", Retry.NEW_SESSION),
            ("continued " * 11, 3, "", Retry.NEW_SESSION),
            ("continued " * 12, 3, "", Retry.BLOCK),
            ("idle " * 99, 0, "", Retry.NEW_SESSION),
            ("rejected rejected", 3, "other", Retry.ESCALATION),
            ("continued " * 12, 3, "other", Retry.ESCALATION),
            ("idle idle idle", 3, "other", Retry.NEW_SESSION),
            ("idle idle idle idle", 3, "other", Retry.BLOCK),
            ("blocked", 3, "other", Retry.BLOCK),
        ],
    )
    def test_retry_is_chosen_from_the_previous_outcomes(
        self, outcomes, max_stalls, fallback_model, expected
    ):
        options = piloop.Options(max_stalls=max_stalls, fallback_model=fallback_model)
        attempts = []
        retry = Retry.NEW_SESSION
        for outcome in outcomes.split():
            attempts.append(piloop.IterationRecord(outcome=Outcome(outcome), retry=retry))
            retry = piloop.choose_retry(attempts, len(attempts), options, has_session=True)
        assert retry == expected

    @parametrize(
        "command, expected",
        [
            ("git checkout app.py", True),
            ("git -C sub checkout -- .", True),
            ("git restore --staged --worktree a", True),
            ("make; git reset -q --hard HEAD~", True),
            ("git clean -fd", True),
            ("git stash && git stash drop", True),
            ("git checkout -qb topic", False),
            ("git restore --staged a", False),
            ("git reset a; echo --hard", False),
            ("git clean -nd", False),
            ("git stash; git stash pop", False),
            ("git commit -m 'Add a checkout page and clean up'", False),
        ],
    )
    def test_discarding_git_command_is_recognized(self, command, expected):
        assert bool(re.search(piloop.GIT_DISCARD_COMMAND, command)) == expected

    @parametrize(
        "command, expected",
        [
            ("pytest 2>&1|/usr/bin/tail -n 5 > out", True),
            ("cd app && sh -c 'pytest | tee log'", True),
            ("(pytest | head);", True),
            ("make -j $(nproc) test | tee log", True),
            ("pytest tests/pipefail | tail", True),
            ("bash -o pipefail -c 'pytest | tail'", False),
            ("pytest -k 'dog|cat'", False),
            ("pytest | tee log | grep passed", False),
            ("test ok = $(run | head -n 1)", False),
            ("pytest > log || { tail log; false; }", False),
        ],
    )
    def test_pipeline_that_masks_the_exit_code_is_recognized(self, command, expected):
        assert piloop.ends_in_output_filter(command) == expected

    def test_phase_transitions_have_no_cycle_and_end_in_closed(self):
        order = list(Phase)
        for phase in order[:-1]:
            assert piloop.NEXT_PHASES[phase]
            assert min(map(order.index, piloop.NEXT_PHASES[phase])) > order.index(phase)

    @parametrize(
        "calls, expected",
        [
            ([READ] * 12, False),
            ([READ] * 13, True),
            ([READ, OTHER_READ] * 7, True),
            ([WRITE] * 13, True),
            ([READ] * 12 + [OTHER_READ] + [READ] * 11, False),
            ([READ] * 12 + [SLOW_READ] + [READ] * 11, False),
            ([*DISTINCT_READS, WRITE, *DISTINCT_READS], False),
            (FAILED_EDITS, True),
            ([*FAILED_EDITS[1:], WRITE, *FAILED_EDITS[1:]], False),
            (FAILED_COMMANDS, False),
        ],
    )
    def test_repetition_is_detected(self, calls, expected):
        detector = piloop.RepetitionDetector()
        repeat_counts = [
            detector.add_call(call.tool, call.arguments, "", call.seconds, call.is_error)
            for call in calls
        ]
        assert (max(repeat_counts) >= 12) == expected

    @parametrize(
        "command, expected",
        [
            ("cat > lib/a.py <<'EOF'\nx = 1\nEOF", ["lib/a.py"]),
            ("mkdir lib && cat <<EOF >lib/a.py\nEOF\ncat >>b<<EOF", ["lib/a.py", "b"]),
            ('cat > "my lib/a.py"; ls', ["my lib/a.py"]),
            ("cat a b > merged.log; make > build.log", []),
        ],
    )
    def test_files_written_with_cat_are_found(self, command, expected):
        matches = re.finditer(piloop.CAT_REDIRECTION, command)
        assert [match["path"] for match in matches] == expected

    @parametrize(
        "large_files, expected_prefix",
        [
            ({f"venv/p{n}/{name}": 100 for n in range(700) for name in "abc"}, "venv/"),
            ({f"app/vendor/{n}": 10 for n in range(2100)}, "app/vendor/"),
            ({"app/data1/a": 12 << 20, "app/data2/a": 12 << 20}, "app/data"),
            ({"app/d1/a": 12 << 20, "app/d2/a": 12 << 20, "x/a": 11 << 20}, "app/d"),
            ({"app/src/video": 20 << 20}, "app/src/video"),
        ],
        ids=["small directories", "vendor", "data directories", "two subtrees", "one file"],
    )
    def test_checkpoint_omits_the_heaviest_subtree_first(self, large_files, expected_prefix):
        sizes = {f"app/src/{number}.py": 5000 for number in range(5)} | large_files
        groups = piloop.list_oversized_groups(sizes)
        remaining = [size for path, size in sizes.items() if not path.startswith(tuple(groups))]
        assert [group for group in groups if not group.startswith(expected_prefix)] == []
        assert len(remaining) < 2000
        assert sum(remaining) < 20 << 20

    @parametrize(
        "policy, method, choices, expected",
        [
            ("cancel", "confirm", [], {"cancelled": True}),
            ("cancel", "select", ["Yes", "No"], {"cancelled": True}),
            ("deny", "confirm", [], {"confirmed": False}),
            ("allow", "confirm", [], {"confirmed": True}),
            ("allow", "input", [], {"cancelled": True}),
            ("allow", "select", ["No", "Allow always", "Allow once"], {"value": "Allow once"}),
            ("allow", "select", ["Block", "\x1b[32m✓ Yes"], {"value": "\x1b[32m✓ Yes"}),
            ("allow", "select", ["Yes, and don't ask again", "Yesterday"], {"cancelled": True}),
            ("deny", "select", ["Allow", "Deny always", "Deny"], {"value": "Deny"}),
            ("deny", "select", ["Normal", "Yes"], {"cancelled": True}),
        ],
    )
    def test_dialog_answer_is_chosen_by_policy(self, policy, method, choices, expected):
        assert piloop.answer_dialog(policy, method, choices) == expected

    @parametrize("seed", range(5))
    def test_any_split_of_the_stream_gives_the_same_records(self, seed):
        generator = random.Random(seed)
        lines = generator.choices(
            [b'{"x":"\xe2\x80\xa8"}', b'{"type":"message_update"}', b"", b"a\r"], k=200
        )
        data = b"\n".join(lines) + b"\nincomplete"
        offsets = [0, *sorted(generator.sample(range(len(data)), 300)), None]
        buffer = bytearray()
        records = [
            *piloop.split_records(buffer, data[start:end]) for start, end in pairwise(offsets)
        ]
        assert records == [line for line in lines if line and b"update" not in line]


class TestProjectStructure:
    def test_each_section_uses_only_the_sections_above_it(self):
        sections = re.split(r"(?m)^# === .*", (ROOT / "piloop.py").read_text())[1:]
        later_names = set()
        for index, source in reversed(list(enumerate(sections))):
            tree = ast.parse(source)
            names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
            used_names = {node.id for node in names if isinstance(node.ctx, ast.Load)}
            assert used_names & later_names == set()
            if index <= 3:  # The first four sections have no side effects.
                assert not used_names & {"open", "print", "Path", "subprocess"}
            later_names |= set(re.findall(r"(?m)^(?:def |class |(?=\w+ =))(\w+)", source))

    def test_readme_names_every_command_option_and_status(self, project):
        readme = (ROOT / "README.md").read_text()
        help_text = "".join(project.run(command, "--help") for command in piloop.COMMANDS)
        flags = set(re.findall(r"--(?!no-|help)[a-z][a-z-]*", help_text))
        code = " ".join(re.findall(r"`[^`]+`", readme.replace("```", "`")))
        words = set(re.findall(r"[\w-]+", code))
        assert {*flags, *piloop.COMMANDS, *piloop.EXIT_CODES} - words == set()

    def test_demo_and_installed_command_complete_a_plan(self, project):
        make = f"make -s -C {ROOT} PYTHON={sys.executable}"
        assert "3/3 done" in project.shell(f"{make} demo")
        project.shell(f"{make} install")
        project.environment["PATH"] = (
            f"{Path(sys.executable).parent}:{project.home}/.local/bin:"
            + project.environment["PATH"]
        )
        assert project.prepare().shell("piloop run").endswith(" next    piloop report\n")


# === CLI: commands ================================================================================


class TestStartup:
    @parametrize(
        "arguments, naming",
        [
            ("run --pi-bin no-such-pi", "npm install"),
            ("run --pi-bin false", "code 1"),
            ("run --pi-bin '", "--pi-bin"),
            ("run --detach --pi-bin no-such-pi", "npm install"),
            ("run --plan none.md", "bootstrap"),
            ("run --plan .", "regular file"),
            ("run --prompt none.md", "none.md"),
            ("run --max-iterations 0", "--max-iterations"),
            ("run --max-cost nan", "--max-cost"),
            ("run --iteration-timeout 0", "--iteration-timeout"),
            ("run --thinking hard", "--thinking"),
            ("run --tools=", "--tools"),
            ("run --skill none", "--skill"),
            ("run --log no/such/log", "no/such/log"),
            ("run --check no-such-check", "--check"),
            ("run --check true;no-such-check", "--check"),
            ("run --check ./PLAN.md", "--check"),
            ("run --check if", "--check"),
            ("run --on-attention no-such-hook", "--on-attention"),
            ("run --every 5m", "--every"),
            ("run --goal x --plan PLAN.md", "--plan"),
            ("run --goal x --retry-blocked", "--retry-blocked"),
            ("run --goal x -- --no-session", "session file"),
            ("run --goal=", "empty"),
            ("run --frobnicate", "--frobnicate"),
            ("run PLAN.md", "--plan PATH or --goal"),
            ("run --commit", "git"),
            ("run -- --no-tools", "loop_decision"),
            ("run --exclude-tools loop*", "loop_decision"),
            ("run -m anthropic/claude-opus-4-5", "anthropic"),
            ("run --review-model scripted/typo-9", "typo-9"),
            ("run --review-model nowhere/typo-9", "typo-9"),
            ("run -m scripted/model --fallback-model messages/model -- --api-key k", "--api-key"),
            ("run -m scripted/model --review-model messages/model -- --api-key k", "--api-key"),
            ("-C nowhere run", "nowhere"),
            ("resume", "no paused loop"),
            ("status", "no loop"),
            ("update", "option"),
            ("pause", "no active loop"),
            ("stop", "no active loop"),
            ("steer x", "no active loop"),
        ],
    )
    def test_invalid_input_creates_no_loop(self, project, arguments, naming):
        project.prepare().assert_rejected(*arguments.split(), naming=naming)
        assert os.listdir(project.directory) == ["PLAN.md"]

    @parametrize(
        "plan, naming",
        [
            (b"Only prose", "- [ ]"),
            (b"```markdown\n- [ ] a\n```\n", "fence"),
            (b"- [ ] a\n- [ ] R\xe9sum\xe9\n", "line 2"),
            ("- [ ] a\n".encode("utf-16"), "UTF-8"),
        ],
    )
    def test_invalid_plan_is_rejected(self, project, plan, naming):
        project.plan.write_bytes(plan)
        project.assert_rejected("run", naming=naming)

    @parametrize(
        "arguments, naming",
        [
            ("run --plan ../huge", "limit"),
            ("run --plan ../long", "Split it"),
            ("run --prompt ../huge", "256 KB"),
            ("run --goal -", "256 KB"),
            ("steer -", "256 KB"),
            ("run --plan /dev/zero", "regular file"),
            ("run --plan ../fifo", "regular file"),
            ("run --goal x --session ../huge", "session file"),
        ],
    )
    def test_oversized_input_is_rejected_under_a_memory_limit(self, project, arguments, naming):
        def limit_resources():
            resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))

        os.mkfifo(project.root / "fifo")
        project.prepare().write("../long", "- []\n" * 1_000_000)
        with open(project.root / "huge", "w+b") as huge:
            huge.truncate(4 << 30)
            process = project.start(*arguments.split(), stdin=huge, preexec_fn=limit_resources)
        assert naming in project.finish(process, EXIT_USAGE)

    def test_missing_model_or_default_provider_key_is_rejected(self, project):
        default = {"defaultProvider": "anthropic", "defaultModel": "claude-opus-4-5"}
        project.prepare(**default).assert_rejected("run", naming="anthropic")
        project.run("doctor", "-m", "scripted/model")
        project.prepare(**default, enabledModels=["scripted/*"]).run("doctor")
        (project.prepare().home / ".pi/agent/models.json").unlink()
        project.assert_rejected("run", naming="no model")

    def test_old_pi_is_rejected_and_newer_pi_gets_a_warning(self, project):
        project.prepare().assert_rejected(
            "run", *project.inject_fault("version=1.11.9", ""), naming="1.11.9"
        )
        output = project.run("run", *project.inject_fault("version=1.100.0", ""))
        assert re.search(r" warn .*1\.100\.0", output)

    def test_dialog_at_startup_is_rejected(self, project):
        handler = (
            'pi.on("session_start", async (_, ctx) => { await ctx.ui.confirm("Sure?", ""); });'
        )
        project.prepare().assert_rejected(
            "run", *project.create_extension(handler), naming="start-up"
        )

    def test_check_in_watch_mode_is_rejected(self, project):
        options = "--check", "sleep 600", "--iteration-timeout", 0.5
        project.prepare().assert_rejected("run", *options, naming="--check")

    def test_startup_warnings_are_printed(self, project):
        project.prepare().run("run", "--check", "true", "--review", "--max-tokens", 99999, *HOOK)
        project.prepare(TWO_TASKS + "\n## [ ] Phase\n")
        output = project.run(
            "run", "-m", "scripted/free", "--max-cost", 1, "--max-iterations", 1, code=EXIT_LIMIT
        )
        warnings = "\n".join(re.findall(r" warn .*", output))
        for option in "--check", "--review", "--max-tokens", "--on-attention", "--max-iterations":
            assert option in warnings
        assert "price" in warnings
        assert " 4" in warnings  # The line of the heading that looks like a checkbox.

    def test_options_are_passed_to_pi(self, project):
        project.write_script("wrap", 'shift; printf "%s\\n" "$@" > ../arguments; exec pi "$@"')
        options = "--model scripted/model --thinking low --session-dir d --no-session"
        options += " --append-system-prompt a --append-system-prompt b --skill wrap --no-approve"
        project.prepare().run(
            "run", "-r", "--pi-bin", "./wrap 'a b'", *options.split(), "--", "--offline"
        )
        assert project.read("../arguments").split()[4:] == ["--offline", *options.split()]

    def test_api_key_is_accepted_with_one_model(self, project):
        project.prepare().run("run", "-m", "scripted/model", "--review", "--", "--api-key", "k")
        assert project.markers == ["x"]

    def test_model_is_stored_until_another_is_given(self, project):
        change_default = """sed -i 's/Model": "model"/Model": "free"/' ~/.pi/agent/settings.json"""
        project.prepare(create_plan(5), run_bash(change_default)).run(
            "run", "--max-iterations", 2, code=EXIT_LIMIT
        )
        project.run("resume", "--max-iterations", 3, code=EXIT_LIMIT)
        project.run("resume", "--max-iterations", 4, "-m", "scripted/free", code=EXIT_LIMIT)
        project.run("resume", "--max-iterations", 5, "--", "--model", "scripted/model")
        models = [request.body["model"] for request in project.requests[::2]]
        assert models == ["model", "model", "model", "free", "model"]

    def test_directory_has_one_active_loop(self, project):
        project.prepare(ONE_TASK, decide("block")).run("run", *GOAL, code=EXIT_BLOCKED)
        for command in ["run"], ["run", *GOAL], ["resume", "--goal", "Other"]:
            project.assert_rejected(*command, naming="--goal" if "resume" in command else "stop")
        project.assert_rejected("update", "--every", "soon", naming="1h30m")
        project.assert_rejected("resume", "--no-session", naming="--no-session")
        project.assert_rejected("pause", naming="paused")

    def test_only_one_of_concurrent_runs_starts(self, project):
        processes = [project.prepare(ONE_TASK, run_bash(BARRIER)).start("run")]
        processes += [project.start("run") for _ in range(3)]
        wait_until(lambda: sum(process.poll() == EXIT_USAGE for process in processes) == 3)
        project.release_barrier()
        assert (
            sorted(process.wait(60) for process in processes) == [EXIT_SUCCESS] + [EXIT_USAGE] * 3
        )

    def test_run_does_not_execute_the_commands_of_a_cloned_state(self, project):
        project.prepare(create_plan(3)).run(
            "run", "--max-iterations", 1, "--check", "true # mine", code=EXIT_LIMIT
        )
        (project.directory / ".piloop").chmod(0o755)
        project.run("steer", "This does not accept the commands")
        for command in "run", "doctor":
            project.assert_rejected(command, "--max-iterations", 9, naming="true # mine")
        project.run("resume", "--max-iterations", 2, code=EXIT_LIMIT)
        project.run("run", "--max-iterations", 3)

    def test_copy_of_the_directory_uses_its_own_plan(self, project):
        project.prepare(TWO_TASKS).run(
            "run", "--plan", project.plan, "--max-iterations", 1, code=EXIT_LIMIT
        )
        project.shell("cp -a . ../copy")
        project.run("-C", "../copy", "resume", "--max-iterations", 2)
        assert project.markers == ["x", " "]
        assert "[ ]" not in project.read("../copy/PLAN.md")

    def test_signal_during_startup_creates_no_loop(self, project):
        process = project.prepare().start_until_barrier("run", "--check", BARRIER)
        process.terminate()
        output = project.finish(process, EXIT_SIGTERM)
        assert os.listdir(project.directory) == ["PLAN.md"]
        project.release_barrier()
        project.run_next_line(output)

    def test_read_only_directory_is_rejected(self, project):
        project.patch_python("import os; os.access = lambda path, mode: mode != os.W_OK")
        project.prepare().assert_rejected("run", naming="writable")

    def test_check_whose_pipeline_masks_its_exit_code_is_rejected(self, project):
        project.prepare()
        for last_command in "tail -n 5", "head", "tee ../output", "cat":
            project.run("run", "--check", f"false 2>&1 | {last_command}", code=EXIT_USAGE)
        assert os.listdir(project.directory) == ["PLAN.md"]
        assert not project.requests

    def test_pipeline_under_pipefail_is_accepted(self, project):
        project.prepare().run("doctor", "--check", "bash -o pipefail -c 'echo ok | tee ../output'")
        assert project.read("../output") == "ok\n"

    def test_start_line_names_the_task_count_and_the_prompt_file(self, project):
        project.prepare("# Issue 42\n" + create_plan(3)).write("custom.md", "{{TASK}}")
        (start_line,) = list_output_lines(project.run("run", "--prompt", "custom.md"), "start")
        assert re.search(r"\b1 task\b", start_line)
        assert "custom.md" in start_line
        assert "no cost limit" in start_line

    def test_thinking_level_of_enabled_models_is_kept_after_resume(self, project):
        project.prepare(TWO_TASKS, defaultModel="thinker", enabledModels=["scripted/thinker:high"])
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("resume", "--max-iterations", 2)
        assert [request.body["reasoning_effort"] for request in project.requests] == ["high"] * 4


class TestOtherCommands:
    def test_bootstrap_writes_a_plan_without_open_tasks(self, project):
        output = project.run("-C", ".", "bootstrap", "a b")
        project.run_next_line(output, code=EXIT_USAGE)
        project.write("a b/PLAN.md", project.read("a b/PLAN.md") + ONE_TASK)
        project.run("bootstrap", "a b")
        project.run_next_line(output)
        assert "[x] Alpha" in project.read("a b/PLAN.md")
        assert [request.task for request in list_prompt_requests(project)] == ["- [ ] Alpha"]
        assert "Describe the project" in fake_pi.get_text(project.requests[0].body["messages"][0])
        project.run("bootstrap", "a b", "-f")
        assert "Alpha" not in project.read("a b/PLAN.md")

    def test_doctor_runs_the_check_and_creates_no_loop(self, project):
        output = project.prepare().run(
            "doctor", "--check", "touch ../checked", "-m", "scripted/typo-9"
        )
        assert "1.12.0" in output
        assert "typo-9" in output
        assert (project.root / "checked").exists()
        assert os.listdir(project.directory) == ["PLAN.md"]
        assert not project.requests
        project.run("doctor", "--pi-bin", "no-such-pi", code=EXIT_USAGE)

    def test_doctor_validates_pi_for_a_finished_plan(self, project):
        project.prepare("- [x] a\n").assert_rejected("doctor", "--pi-bin", "false", naming="code 1")

    @parametrize("options", [[], ["--commit"]])
    def test_doctor_does_not_affect_a_running_loop(self, project, options):
        project.prepare_repository(run_bash(BARRIER), plan=ONE_TASK)
        process = project.start_until_barrier("run", *options)
        assert "1.12.0" in project.run("doctor")
        project.release_barrier()
        project.finish(process)
        assert project.get_counter("iterations") == 1

    def test_dry_run_starts_and_writes_nothing(self, project):
        output = project.prepare("Shared.\n- [x] a\n- [ ] b\n- [!] c\n").run("run", "--dry-run")
        assert output.startswith("2 done a\n3 open b\n4 blocked c\n\n")
        assert "Shared." in output
        assert "Your task:\n- [ ] b" in output
        assert GOAL[1] in project.run("run", *GOAL, "--dry-run")
        assert os.listdir(project.directory) == ["PLAN.md"]
        assert not project.requests

    def test_no_arguments_print_the_help(self, project):
        assert project.run() == project.run("--help")
        assert "bootstrap" in project.run()

    def test_version_is_printed(self, project):
        assert re.fullmatch(r"piloop \d+\.\d+\S*\n", project.run("--version"))

    def test_help_has_no_color_codes_under_force_color(self, project):
        project.environment["FORCE_COLOR"] = "1"
        help_text = project.run("run", "--help")
        assert "--max-iterations" in help_text
        assert "\x1b" not in help_text

    def test_pi_loads_the_skill(self, project):
        project.write("../piloop/SKILL.md", project.run("skill"))
        project.prepare().run("run", "--skill", project.root / "piloop/SKILL.md")
        assert "<name>piloop</name>" in project.requests[0].text

    def test_follow_prints_the_log_of_a_detached_loop(self, project):
        project.prepare(ONE_TASK, run_bash(BARRIER), decide("block"))
        process = project.start("run", "--detach", stdout=subprocess.PIPE)
        assert b"status --follow" in process.communicate(timeout=60)[0]
        assert process.returncode == EXIT_SUCCESS
        assert project.get_status()["status"] == "running"
        follower = project.start("status", "--follow")
        wait_until(lambda: " tool " in follower.output_path.read_text())
        project.release_barrier()
        assert project.finish(follower, EXIT_BLOCKED) == project.read(".piloop/log")
        assert "--detach" in project.run("status", "--follow", code=EXIT_BLOCKED)

    def test_follow_prints_the_whole_log_although_git_clean_deletes_the_link(self, project):
        clean = "for n in $(seq 30); do git clean -qfdx; sleep 0.1; done"
        project.prepare_repository(run_bash(f"{BARRIER}; {clean}"), files={"PLAN.md": TWO_TASKS})
        process = project.start_until_barrier("run")
        follower = project.start("status", "--follow")
        wait_until(lambda: " tool " in follower.output_path.read_text())
        project.release_barrier()
        assert project.finish(follower) == project.finish(process)

    def test_status_is_running_during_the_startup_check(self, project):
        project.prepare().run("run")
        process = project.prepare("- [ ] Beta\n").start_until_barrier("run", "--check", BARRIER)
        status = project.get_status()
        project.release_barrier()
        project.finish(process)
        assert status["status"] == "running"

    def test_status_of_a_running_loop_shows_blocked_tasks(self, project):
        project.prepare(create_plan(3), decide("block", "Which port?"), *complete_task())
        process = project.start_until_barrier(
            "run", "--check", f'[ "$PILOOP_TASK" != "Task 03." ] || {{ {BARRIER}; }}'
        )
        output = project.run("status")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert "Task 01." in output
        assert "Which port?" in output


BUSY_STATES = {
    "tool": ([run_bash(BARRIER)], [], Project.wait_for_barrier),
    "check": ([], ["--check", TASK_BARRIER], Project.wait_for_barrier),
    "quota": ([create_error(429, "Try again in 2h")], [], lambda p: p.wait_for_status("waiting")),
}


class TestControl:
    def test_pause_waits_for_the_iteration(self, project):
        process = project.prepare(TWO_TASKS, run_bash(BARRIER)).start_until_barrier("run", *HOOK)
        project.run("-C", project.directory, "pause", cwd="/")
        assert project.get_status()["task"] == "Alpha"
        project.assert_rejected("run", naming="running")
        project.release_barrier()
        output = project.finish(process, EXIT_PAUSED)
        assert project.markers == ["x", " "]
        assert not project.list_hook_statuses()
        project.run_next_line(output)

    @parametrize("during", BUSY_STATES)
    @parametrize(
        "command, status, code",
        [("pause --now", "paused", EXIT_PAUSED), ("stop", "stopped", EXIT_STOPPED)],
    )
    def test_immediate_commands_take_effect_in_any_state(
        self, project, during, command, status, code
    ):
        steps, options, wait_for_state = BUSY_STATES[during]
        process = project.prepare(ONE_TASK, *steps).start("run", *HOOK, *options)
        wait_for_state(project)
        project.run(*command.split())
        project.finish(process, code)
        assert project.get_status()["status"] == status
        assert project.markers == [" "]
        assert not project.list_hook_statuses()

    @parametrize("during", BUSY_STATES)
    def test_abort_is_not_a_stall(self, project, during):
        steps, options, wait_for_state = BUSY_STATES[during]
        process = project.prepare(ONE_TASK, *steps).start("run", "--max-stalls", 1, *options)
        wait_for_state(project)
        project.run("abort")
        wait_until(lambda: len(project.prompts) == 2)
        project.release_barrier()
        project.finish(process)
        assert project.get_counter("iterations") == 2

    def test_note_is_sent_to_the_running_agent_and_later_tasks(self, project):
        process = project.prepare(TWO_TASKS, run_bash(BARRIER)).start_until_barrier("run")
        project.run("steer", "/use tabs")
        project.release_barrier()
        project.finish(process)
        assert [prompt.count("/use tabs") for prompt in project.prompts] == [0, 1, 1]

    def test_all_long_notes_are_sent(self, project):
        project.prepare(create_plan(3)).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        notes = [f"Note {number} " + "x" * 2000 for number in range(4)]
        for note in notes:
            project.run("steer", "-", stdin=note.encode())
        project.run("resume", "--max-iterations", 3)
        _, second_prompt, third_prompt = project.prompts
        assert [second_prompt.count(note) for note in notes] == [1, 1, 1, 1]
        assert [third_prompt.count(note) for note in notes] == [1, 1, 1, 1]

    def test_note_ends_a_wait_and_is_sent_to_a_goal_once(self, project):
        steps = decide_continue(9999), decide("block"), NO_DECISION, decide_continue(0)
        process = project.prepare(None, *steps).start("run", *GOAL)
        project.wait_for_status("waiting")
        project.run("steer", "First")
        project.finish(process, EXIT_BLOCKED)
        project.run("steer", "Second")
        assert "Second" in project.run("status")
        assert len(project.requests) == 2
        project.run("resume")
        assert re.findall("First|Second", project.requests[-1].text) == ["First", "Second"]

    def test_undelivered_note_is_sent_again(self, project):
        process = project.prepare(None, run_bash(BARRIER), decide("complete")).start_until_barrier(
            "run", *GOAL
        )
        project.run("steer", "Use tabs")
        project.run("abort")
        project.finish(process)
        assert "Use tabs" in project.prompts[-1]

    def test_note_queued_in_pi_is_sent_once(self, project):
        project.prepare(None, decide_continue(0), decide("complete"))
        process = project.start(
            "run", *GOAL, "--poll-interval", "1h", *project.inject_fault("no_settled", "prompt")
        )
        wait_until(lambda: project.requests and project.get_counter("tokens"))
        project.run("steer", "Use tabs")
        project.run("update", "--poll-interval", 0.1)
        project.finish(process)
        assert project.requests[-1].text.count("Use tabs") == 1

    def test_update_takes_effect_during_an_iteration(self, project):
        process = project.prepare(ONE_TASK, run_bash(BARRIER)).start_until_barrier(
            "run", "--check", "false", *HOOK
        )
        project.run("update", "--check", "no-such-check", code=EXIT_USAGE)
        project.run("update", "--check", "", "--on-attention", "")
        project.release_barrier()
        project.finish(process)
        assert not project.list_hook_statuses()
        assert project.get_counter("iterations") == 1

    def test_update_applies_to_the_reviewer(self, project):
        _, frozen_pi = project.inject_fault("freeze", "prompt")
        project.write_script(
            "../pi", f'case "$*" in *edit,write*) exec {frozen_pi} "$@";; esac; exec pi "$@"'
        )
        options = "--review", "--pi-bin", "../pi", "--abort-grace", "1h"
        process = project.prepare(ONE_TASK, run_bash(BARRIER)).start_until_barrier("run", *options)
        project.run("update", "--abort-grace", 3, "--poll-interval", 1)
        project.release_barrier()
        project.finish(process)
        assert (project.root / "injected").exists()

    @parametrize("delay", [0, 0.1, 0.2, 0.3])
    def test_no_command_is_lost_when_the_loop_exits_concurrently(self, project, delay):
        project.prepare(TWO_TASKS, run_bash(f"touch ../reached; sleep {delay}"))
        process = project.start_until_barrier("run", "--max-iterations", 1)
        for sender in [project.start("steer", f"Note {number}") for number in range(3)]:
            project.finish(sender)
        project.run("stop")
        process.wait(60)
        assert project.get_status()["status"] == "stopped"
        pending_and_delivered = project.run("status") + project.requests[-1].text
        for number in range(3):
            assert f"Note {number}" in pending_and_delivered

    def test_stop_during_the_hook_takes_effect(self, project):
        project.prepare(ONE_TASK, decide("block"))
        process = project.start_until_barrier("run", "--on-attention", BARRIER)
        project.run("stop")
        project.release_barrier()
        process.wait(60)
        assert project.get_status()["status"] == "stopped"

    def test_stop_during_the_validation_of_resume_takes_effect(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        process = project.start_until_barrier("resume", "--check", BARRIER, "--max-iterations", 9)
        project.run("stop")
        project.finish(process, EXIT_STOPPED)
        assert project.get_status()["status"] == "stopped"

    def test_abort_during_the_validation_after_a_crash_has_no_effect(self, project):
        project.prepare(ONE_TASK, run_bash(BARRIER)).kill_at_barrier("run")
        (project.root / "reached").unlink()
        process = project.start_until_barrier("resume", "--check", BARRIER)
        project.run("abort")
        project.release_barrier()
        project.finish(process)
        assert project.markers == ["x"]

    def test_stop_works_without_the_log_directory(self, project):
        project.prepare(TWO_TASKS).write("../logs/run")
        project.run("run", "--max-iterations", 1, "--log", "../logs/run", code=EXIT_LIMIT)
        shutil.rmtree(project.root / "logs")
        project.run("stop")
        assert project.get_status()["status"] == "stopped"

    def test_repeated_note_is_sent_again(self, project):
        second_barrier = run_bash(BARRIER.replace("../re", "../second-re"))
        process = project.prepare(ONE_TASK, run_bash(BARRIER), second_barrier).start_until_barrier(
            "run"
        )
        project.run("steer", "Hurry")
        project.release_barrier()
        wait_until((project.root / "second-reached").exists)
        project.run("steer", "Hurry")
        project.write("../second-released")
        project.finish(process)
        assert project.requests[-1].text.count("Hurry") == 2

    def test_stop_takes_precedence_over_a_later_pause(self, project):
        project.prepare(ONE_TASK, run_bash(BARRIER))
        process = project.start_until_barrier(
            "run", "--abort-grace", 5, *project.inject_fault("ignore", "abort")
        )
        project.run("stop")
        project.start("pause", "--now").wait()
        project.finish(process, EXIT_STOPPED)
        assert project.get_status()["status"] == "stopped"

    def test_agent_cannot_raise_its_own_limits(self, project):
        project.prepare(TWO_TASKS, run_bash(f"{PILOOP} update --max-tokens 0; echo $? > ../code"))
        project.run("run", "--max-tokens", 1500, code=EXIT_LIMIT)
        assert int(project.read("../code")) == EXIT_USAGE


# === CLI: plan loop ===============================================================================

HEADING_PLAN = "## Task 1: Retry\n- [ ] Write a test\n- [ ] Pass it\n## Task 2\n- [ ] Tidy\n"
TEMPLATE_WITHOUT_TASK = "Take the next task of {{PLAN_FILE}}, and mark it done."


class TestPlanLoop:
    def test_plan_completes(self, project):
        output = project.prepare(f"# T\n\n- [x] Old\n{TWO_TASKS}- [MANUAL] Sign\n").run(
            "run", *HOOK
        )
        assert project.markers == ["x", "x", "x", "MANUAL"]
        assert [len(request.user_messages) for request in project.requests] == [1, 1, 1, 1]
        assert "Beta" not in project.requests[0].text
        assert "Did it" not in project.prompts[1]
        status = project.get_status()
        assert project.read_json_lines("../hook.jsonl") == [status]
        assert project.read_json_lines(".piloop/history.jsonl") == [status]
        assert status["version"] == 1
        assert status["status"] == "completed"
        assert status["objective"] == "PLAN.md"
        assert status["evidence"]["origin"] == "extension"
        assert "Sign" in status["evidence"]["text"]
        assert Path(status["session"]).exists()
        assert status["task"] is None
        assert status["next_iteration_at"] is None
        counters = status["counters"]
        assert (counters["tokens"], counters["cost"]) == project.get_session_usage()
        assert counters["tasks_done"] == 3
        assert counters["tasks_total"] == 3
        assert re.search(r" start .*scripted/model.*pi 1\.12\.0.*100 iterations", output)
        assert "task    #2 [########----] 2/3 Beta" in output
        assert "tool    bash echo step" in output
        assert all(re.match(r"\d\d:\d\d:\d\d \w+ +\S", line) for line in output.splitlines())
        assert output == project.read(".piloop/log")
        assert " next " in output.splitlines()[-1]
        assert (project.directory / ".piloop").stat().st_mode & 0o777 == 0o700

    def test_only_markers_change(self, project):
        target = project.root / "elsewhere.md"
        project.plan.symlink_to(target)
        project.prepare(
            "\ufeff- [ ] Same\r\n- [ ] Same\r\n- [ ] Same", *complete_task(), decide("block")
        )
        target.chmod(0o640)
        project.run("run", code=EXIT_BLOCKED)
        assert (
            project.read("PLAN.md") == "\ufeff- [x] Same\r\n- [BLOCKED: Summary] Same\r\n- [x] Same"
        )
        assert project.plan.is_symlink()
        assert target.stat().st_mode & 0o777 == 0o640

    def test_completion_tag_is_neither_read_nor_written(self, project):
        plan = f"<plan-complete>Done</plan-complete>\n\n{ONE_TASK}"
        project.prepare(plan).run("run")
        assert project.read("PLAN.md") == plan.replace("[ ]", "[x]")
        project.prepare().run("run")
        assert project.read("PLAN.md") == "- [x] Alpha\n"

    @parametrize(
        "plan, code", [("- [x] a\n- [SKIP] b\n", EXIT_SUCCESS), ("- [!] a\n", EXIT_BLOCKED)]
    )
    def test_plan_with_no_open_task_does_not_start_pi(self, project, plan, code):
        output = project.prepare(plan).run("run", "--pi-bin", "false", code=code)
        assert os.listdir(project.directory) == ["PLAN.md"]
        assert ("edit its marker" if code else "add tasks") in output

    def test_paused_plan_that_the_user_finished_does_not_start_pi(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell(MARK_ALL_DONE)
        project.run("run", "--pi-bin", "false")
        assert project.get_status()["status"] == "completed"
        assert project.get_counter("iterations") == 1

    @parametrize("decision", ["block", "fail"])
    def test_blocked_task_is_skipped_and_can_be_retried(self, project, decision):
        project.prepare(TWO_TASKS, decide(decision, "no [key]\n- [ ] x")).run(
            "run", code=EXIT_BLOCKED
        )
        assert project.read("PLAN.md") == "- [BLOCKED: no (key) - ( ) x] Alpha\n- [x] Beta\n"
        assert "Alpha" in project.prompts[1]
        assert "key" not in project.prompts[1]
        project.run("resume", code=EXIT_BLOCKED)
        project.run("resume", "--retry-blocked")
        assert project.markers == ["x", "x"]
        assert "no [key]" in project.prompts[2]

    def test_next_line_answers_the_first_question(self, project):
        hook = "--on-attention", 'echo "$PILOOP_STATUS $PILOOP_SUMMARY" >> ../summaries'
        project.prepare(TWO_TASKS, decide("block", "Which port?"))
        output = project.shell(
            f"cd /; {PILOOP} -C {project.directory} run {shlex.join(hook)}", EXIT_BLOCKED
        )
        assert re.match(r"blocked .*Which port\?", project.read("../summaries"))
        assert project.get_status()["evidence"]["origin"] == "agent"
        project.run_next_line(output.replace("YOUR ANSWER", "Port 80"))
        assert "Port 80" in project.prompts[-1]
        assert "Which port?" in project.prompts[-1]

    def test_retry_keeps_the_markers_of_the_user(self, project):
        project.prepare(
            f"{TWO_TASKS}- [BLOCKED: not before the backup] Drop\n", decide("block", times=2)
        )
        project.run("run", code=EXIT_BLOCKED)
        project.write("PLAN.md", project.read("PLAN.md").replace("Summary] Beta", "mine now] Beta"))
        output = project.run("resume", "--retry-blocked", code=EXIT_BLOCKED)
        assert project.markers == ["x", "BLOCKED: mine now", "BLOCKED: not before the backup"]
        assert "marker" in output
        assert "--retry-blocked" not in output
        assert "steer" not in output
        assert "edit line 3 of the plan" in project.run("report")

    @parametrize("heading", ["Old", "New"])
    def test_reopened_task_gets_its_question_after_a_move(self, project, heading):
        project.prepare(f"# Old\n{TWO_TASKS}", decide("block", "Which port?")).run(
            "run", code=EXIT_BLOCKED
        )
        project.write("PLAN.md", f"# {heading}\n- [ ] First\n- [x] Beta\n- [ ] Alpha\n  Port 80.\n")
        project.run("resume")
        assert ["Which port?" in prompt for prompt in project.prompts[2:]] == [False, True]

    def test_continue_after_work_is_not_a_stall(self, project):
        project.prepare(ONE_TASK, *[run_bash("true"), decide("continue", "Halfway")] * 4)
        project.run("run", "--max-stalls", 2)
        assert project.get_counter("iterations") == 5
        assert "Halfway" in project.prompts[1]

    def test_continue_waits_at_most_the_iteration_timeout(self, project):
        process = project.prepare(ONE_TASK, decide_continue(9999)).start(
            "run", "--iteration-timeout", "10m"
        )
        project.wait_for_status("waiting")
        status = project.get_status()
        assert 600 <= status["next_iteration_at"] - status["started_at"] < 700
        project.run("steer", "Now")
        project.finish(process)

    @parametrize(
        "steps, iterations",
        [
            ([NO_DECISION | {"times": 99}], 2),
            ([decide("continue", times=99)], 2),
            ([decide("complete", times=99)], 2),
            ([create_error(400, "Invalid value", times=99)], 2),
            ([create_error(400, "Output blocked by content filtering policy", times=99)], 2),
            ([run_bash("cat missing.txt", times=99)], 2),
            ([run_bash("echo Failed in $(date +0.%N)s at $(date +%T); false", times=99)], 2),
            ([run_bash("true"), decide("continue")] * 9, 8),
        ],
    )
    def test_task_without_progress_is_auto_blocked(self, project, steps, iterations):
        project.prepare(TWO_TASKS, *[step | {"when": "Alpha"} for step in steps])
        output = project.run("run", "--max-stalls", 2, *HOOK, code=EXIT_ERROR)
        assert project.markers[0].startswith("BLOCKED: ")
        assert project.markers[1] == "x"
        assert project.list_hook_statuses() == ["stalled"]
        assert len(project.requests) < 40
        assert project.get_counter("iterations") == iterations + 1
        assert "steer" not in output
        project.prepare(None).run_next_line(output)

    @parametrize(
        "steps",
        [
            [run_bash("echo >> count; wc -l count", times=20)],
            [run_bash("sleep 0; echo pending", times=20)],
            [run_bash(f"ls missing-{number}") for number in range(20)],
            [
                step
                for number in range(3)
                for step in [
                    {"tools": [["write", {"path": "file", "content": str(number)}]]},
                    *[run_bash(f"echo {name}") for name in range(13)],
                ]
            ],
        ],
        ids=["new results", "polling", "failing commands", "rereading after an edit"],
    )
    def test_repeated_calls_with_progress_are_not_repetition(self, project, steps):
        project.prepare(ONE_TASK, *steps).run("run", "--max-iterations", 1)
        assert project.markers == ["x"]
        assert project.get_counter("iterations") == 1

    def test_stalls_of_one_task_do_not_count_for_the_next(self, project):
        project.prepare(TWO_TASKS, *[decide("continue"), *complete_task()] * 2).run(
            "run", "--max-stalls", 2
        )
        assert project.markers == ["x", "x"]
        assert project.get_counter("iterations") == 4

    def test_five_consecutive_blocks_pause(self, project):
        project.prepare(
            create_plan(12), decide("block", times=4), *complete_task(), decide("block", times=6)
        )
        project.run("run", code=EXIT_BLOCKED)
        assert project.markers[9:] == ["BLOCKED: Summary", " ", " "]
        project.run("run", code=EXIT_BLOCKED)
        assert project.markers[10:] == ["BLOCKED: Summary", "x"]

    def test_three_consecutive_auto_blocks_pause(self, project):
        output = project.prepare(create_plan(5)).run(
            "run", "--check", '[ -z "$PILOOP_TASK" ]', "--max-stalls", 1, code=EXIT_ERROR
        )
        assert project.markers[3:] == [" ", " "]
        project.run("update", "--check", "true")
        project.run_next_line(output, code=None)
        assert project.markers[3:] == ["x", "x"]

    def test_block_that_breaks_the_check_pauses(self, project):
        project.prepare(TWO_TASKS, run_bash("touch broken"), decide("block"))
        project.run("run", "--check", "! ls broken", code=EXIT_BLOCKED)
        assert "Alpha" in project.get_status()["summary"]
        assert project.markers[1] == " "
        project.prepare(None, run_bash("rm broken")).run("resume", code=EXIT_BLOCKED)
        assert project.markers[1] == "x"

    def test_each_block_that_breaks_the_check_pauses(self, project):
        project.prepare(create_plan(3), *[run_bash("touch broken"), decide("block")] * 2)
        project.run("run", "--check", "! ls broken", code=EXIT_BLOCKED)
        project.shell("rm broken")
        project.run("resume", code=EXIT_BLOCKED)
        assert "Task 02." in project.get_status()["summary"]
        assert project.markers[2] == " "

    def test_marker_is_escaped_and_a_check_that_rejects_it_does_not_pause(self, project):
        question = "Does `a_*` match __proto__?"
        project.prepare(TWO_TASKS, decide("block", question))
        check = '[ "$PILOOP_TASK" ] || ! grep -l BLOCKED PLAN.md'
        project.run("run", "--check", check, code=EXIT_BLOCKED)
        assert project.markers == [r"BLOCKED: Does \`a\_\*\` match \_\_proto\_\_?", "x"]
        assert question in project.get_status()["evidence"]["text"]
        project.run("resume", "--retry-blocked")

    def test_check_that_needs_a_task_does_not_pause_after_a_block(self, project):
        project.prepare(create_plan(3), *complete_task(), decide("block"))
        project.run("run", "--check", '[ "$PILOOP_TASK" ]', code=EXIT_BLOCKED)
        assert project.markers == ["x", "BLOCKED: Summary", "x"]

    def test_check_that_never_passes_pauses_after_the_first_auto_block(self, project):
        project.prepare(create_plan(4))
        output = project.run(
            "run", *CHEAP_WITH_FALLBACK, "--check", "ls ../dependency", code=EXIT_ERROR
        )
        assert project.get_counter("iterations") == 2 + 3
        assert "--check" in re.search("Outcome: .*", project.run("report"))[0]
        project.write("../dependency")
        project.run_next_line(output)
        assert project.markers == ["x"] * 4

    def test_check_that_passes_since_the_first_task_is_tested_after_a_block(self, project):
        steps = run_bash("touch built"), decide("complete"), run_bash("rm built"), decide("block")
        project.prepare(create_plan(3), *steps)
        check = 'echo "$PILOOP_TASK" >> ../checked; ls built'
        project.run("run", "--check", check, code=EXIT_BLOCKED)
        assert project.markers == ["x", "BLOCKED: Summary", " "]
        assert project.read("../checked").splitlines() == ["", *["Task 01."] * 3]

    def test_question_of_the_first_task_does_not_pause_a_new_project(self, project):
        project.prepare(TWO_TASKS, decide("block"))
        project.run("run", "--check", "ls work.txt", code=EXIT_BLOCKED)
        assert project.markers == ["BLOCKED: Summary", "x"]

    @parametrize(
        "note, expected_done",
        [
            ("Add login: Use OAuth", ["Add login"]),
            ("Add login tests: Use pytest", ["Add login tests"]),
            ("For Tune, raise the timeout", ["Tune"]),
            ("Yes to both", ["Add login", "Add login tests"]),
            ("Drop: I will do that myself", []),
        ],
    )
    def test_resume_reopens_only_the_answered_tasks(self, project, note, expected_done):
        plan = "- [ ] Add login\n- [ ] Add login tests\n- [ ] Tune\n- [BLOCKED: mine] Drop\n"
        project.prepare(plan, decide("block", times=2), decide("continue"))
        output = project.run("run", "--max-stalls", 1, code=EXIT_ERROR)
        assert "--retry-blocked" not in output
        project.run("steer", note)
        output = project.run("resume", code=EXIT_BLOCKED)
        assert re.findall(r"\[x\] (.*)", project.read("PLAN.md")) == expected_done
        assert f": {len(expected_done)} open in " in list_output_lines(output, "start")[0]

    def test_unrelated_note_during_a_pause_reopens_nothing(self, project):
        project.prepare(TWO_TASKS, decide("block"))
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("steer", "Use tabs")
        project.run("resume", "--max-iterations", 9, code=EXIT_BLOCKED)
        assert project.markers == ["BLOCKED: Summary", "x"]

    def test_answer_reopens_the_duplicate_that_it_names(self, project):
        project.prepare(f"# A\n{ONE_TASK}# B\n{ONE_TASK}", decide("block", times=2))
        project.run_next_line(project.run("run", code=EXIT_BLOCKED), code=EXIT_BLOCKED)
        assert project.markers == ["BLOCKED: Summary", "x"]

    def test_run_after_a_completed_plan_suggests_the_command_that_keeps_the_options(self, project):
        project.prepare().run("run", "--check", 'echo "$PILOOP_TASK" >> ../checked')
        output = project.run("run")
        project.write("PLAN.md", "- [x] Alpha\n- [ ] Beta\n")
        project.run_next_line(output)
        assert project.read("../checked").split() == ["Alpha", "Beta"]

    def test_run_on_another_finished_plan_suggests_itself(self, project):
        project.prepare().run("run")
        project.write("other.md", "- [x] Beta\n")
        assert project.run("run", "--plan", "other.md").endswith(" run --plan other.md\n")

    def test_failing_edits_with_varying_arguments_are_repetition(self, project):
        edits = [{"oldText": f"missing {number}", "newText": ""} for number in range(40)]
        steps = [{"tools": [["edit", {"path": "app", "edits": [edit]}]]} for edit in edits]
        project.prepare(ONE_TASK, *steps).write("app", "text")
        project.run("run", "--max-stalls", 1, code=EXIT_ERROR)
        assert len(project.requests) < 20

    def test_heading_is_one_task(self, project):
        project.prepare_repository(plan=HEADING_PLAN)
        project.run("run", "--commit", "--check", 'echo "$PILOOP_TASK" >> ../checked')
        assert project.read("../checked") == "\nTask 1: Retry\nTask 2\n"
        assert len(project.prompts) == 2
        assert project.list_committed_tasks() == ["Task 1: Retry", "Task 2"]

    def test_only_the_assigned_checkboxes_are_marked_done(self, project):
        project.prepare(HEADING_PLAN, run_bash("sed -i '3a- [ ] New' PLAN.md"))
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        assert project.markers == ["x", "x", " ", " "]

    def test_heading_is_blocked_at_its_first_open_checkbox(self, project):
        project.prepare(HEADING_PLAN, run_bash(MARK_FIRST_DONE), decide("block")).run(
            "run", code=EXIT_BLOCKED
        )
        assert project.markers == ["BLOCKED: Summary", " ", "x"]

    def test_task_headings_without_checkboxes_are_not_ignored(self, project):
        project.prepare(
            "## Task 1: A\nDo a.\n\n## Task 2: B\nDo b.\n\n## Checklist\n- [ ] Tests pass\n"
        )
        project.assert_rejected("run", naming="--unit h2")
        project.assert_rejected("run", "--dry-run", naming="--unit box")
        assert project.run("run", "--dry-run", "--unit", "h2").count(" open ") == 3
        project.run("run", "--unit", "h2")
        assert [request.task for request in project.requests[::2]] == [
            "## Task 1: A",
            "## Task 2: B",
            "## Checklist",
        ]

    def test_bracketed_word_is_no_tag_and_scope_heading_skips_its_tasks(self, project):
        project.prepare(
            "- [ ] Make the [Skip] button blue\n## Out of scope\n- [ ] Dark mode\n"
        ).run("run")
        assert project.markers == ["x", " "]

    def test_subtasks_that_the_agent_adds_run_first(self, project):
        project.prepare_repository(
            run_bash("touch a; sed -i '1a\\  - [ ] Child' PLAN.md"), decide("continue")
        )
        project.run("run", "--commit")
        assert project.list_committed_tasks() == ["Child", "Alpha", "Beta"]
        assert "a" in project.read_tree()

    def test_unfinished_task_precedes_a_new_first_task(self, project):
        project.prepare(
            ONE_TASK, run_bash("sed -i '1i- [ ] Earlier' PLAN.md"), decide("continue")
        ).run("run")
        assert [request.task for request in project.requests[::2]] == [
            "- [ ] Alpha",
            "- [ ] Alpha",
            "- [ ] Earlier",
        ]

    def test_iteration_limit_is_a_total(self, project):
        output = project.prepare(create_plan(3)).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("run", "--detach", code=EXIT_LIMIT)
        assert len(project.requests) == 2
        project.run_next_line(output, code=EXIT_LIMIT)
        project.run("run", "--plan", "./PLAN.md", "--max-iterations", 3)
        assert project.get_counter("tokens") == 6000

    @parametrize(
        "command",
        [
            "git checkout -q .",
            "git stash -qu",
            "git reset -q --hard",
            "git restore old",
            "git clean -fq new",
        ],
    )
    def test_discarding_earlier_uncommitted_work_pauses(self, project, command):
        steps = (
            run_bash("echo 1 >> old; echo 1 > new", when="Alpha"),
            run_bash(command, when="Beta"),
        )
        output = project.prepare_repository(*steps).run("run", code=EXIT_BLOCKED)
        lost_file = "new" if "clean" in command else "old"
        assert lost_file in project.get_status()["evidence"]["text"].split()
        project.run_next_line(output)

    def test_discarding_is_detected_in_a_repository_that_a_task_created(self, project):
        steps = run_bash("git init -q; touch a"), run_bash("git clean -qf a", when="Beta")
        project.prepare(TWO_TASKS, *steps).run("run", code=EXIT_BLOCKED)
        assert project.get_status()["evidence"]["text"].splitlines()[0] == "a"

    def test_repository_that_the_agent_replaces_does_not_pause(self, project):
        command = "rm -rf .git; git init -q; git checkout -qb new; git add old; git commit -qm A"
        project.prepare_repository(run_bash(command)).run("run")
        assert project.get_status()["status"] == "completed"
        assert project.markers == ["x", "x"]

    def test_mixed_failures_leave_all_feasible_tasks_done(self, project):
        steps = list(fake_pi.create_mixed_failure_steps())
        next(step for step in steps if step["when"] == "Task 13.")["tools"][0][1]["timeout"] = 1
        project.prepare_repository(*steps, plan=create_plan(30))
        project.run("run", "--commit", "--check", "test ! -e broken", code=EXIT_ERROR)
        unfinished = [number for number, marker in enumerate(project.markers, 1) if marker != "x"]
        assert unfinished == [3, 8, 18]
        assert project.read_tree().keys() - {"PLAN.md"} == {"old", "work.txt", "long.txt"}

    @parametrize(
        "plan, expected_task",
        [
            (
                "### #1 Crash\n- [ ] Reproduce\n- [ ] Repair\n### #2 Leak\n- [ ] Measure\n",
                "### #1 Crash\n- [ ] Reproduce\n- [ ] Repair",
            ),
            (
                "# App\n## Acceptance criteria for v1.0\n- [ ] It works\n## Work\n- [ ] Build\n",
                "- [ ] Build",
            ),
            (
                "- [ ] Task: Login\n  - [ ] Test\n  - [ ] Implement\n- [ ] Task: Logout\n",
                "- [ ] Task: Login\n  - [ ] Test\n  - [ ] Implement",
            ),
        ],
        ids=["issue heading", "criteria heading", "task checkbox"],
    )
    def test_grouped_checkboxes_are_one_task(self, project, plan, expected_task):
        output = project.prepare(plan).run("run", "--dry-run")
        assert f"Your task:\n{expected_task}\n" in output

    @parametrize("command", [KILL_PI, "kill $PPID; sleep 5"])
    def test_task_whose_command_kills_pi_does_not_stop_the_others(self, project, command):
        project.prepare(TWO_TASKS, run_bash(command, when="Alpha", times=99))
        project.run("run", "--max-stalls", 1, code=EXIT_ERROR)
        assert project.get_status()["status"] == "stalled"
        assert project.markers[0].startswith("BLOCKED")
        assert project.markers[1] == "x"

    def test_alternating_between_two_edits_is_repetition(self, project):
        test = run_bash("echo Failed; false")
        cycle = write_file("app", "A"), test, write_file("app", "B"), test
        project.prepare(ONE_TASK, *cycle * 15).run("run", "--max-stalls", 1, code=EXIT_ERROR)
        assert project.markers[0].startswith("BLOCKED")
        assert len(project.requests) < 30

    def test_check_that_fails_once_after_a_block_does_not_pause(self, project):
        project.prepare(TWO_TASKS, run_bash("touch ../armed"), decide("block"))
        project.run("run", "--check", "! mv ../armed ../injected", code=EXIT_BLOCKED)
        assert (project.root / "injected").exists()
        assert project.markers == ["BLOCKED: Summary", "x"]

    def test_each_question_gets_a_steer_command_that_names_its_task(self, project):
        project.prepare(TWO_TASKS, decide("block", "Use UTC?"), decide("block", "Drop the table?"))
        output = project.run("run", code=EXIT_BLOCKED)
        commands = [line for line in list_output_lines(output, "next") if " steer " in line]
        assert len(commands) == 2
        project.shell(commands[0].replace("YOUR ANSWER", "Yes"))
        project.shell(commands[1].replace("YOUR ANSWER", "No"))
        assert project.markers == ["x", "x"]
        assert "Alpha: Yes" in project.prompts[-1]
        assert "Beta: No" in project.prompts[-1]
        assert "Use UTC?" not in project.prompts[-1]

    def test_resume_continues_a_completed_plan_as_the_same_loop(self, project):
        project.prepare(ONE_TASK, *complete_task("First version"))
        project.run("run", "--check", 'echo "$PILOOP_TASK" >> ../checked', "--max-iterations", 7)
        project.write("PLAN.md", TWO_TASKS)
        project.run("resume")
        assert project.read("../checked").split() == ["Alpha", "Alpha", "Beta"]
        assert project.get_counter("max_iterations") == 7
        iterations = {task["task"]: task["iterations"] for task in project.get_report_tasks()}
        assert iterations == {"Alpha": 2, "Beta": 1}
        assert ["First version" in prompt for prompt in project.prompts] == [False, True, False]
        assert ["reopened" in prompt for prompt in project.prompts] == [False, True, False]


class TestPrompt:
    @parametrize("model", ["scripted/model", "messages/model"])
    def test_shared_context_is_a_byte_identical_prefix(self, project, model):
        shared = "".join(
            f"Convention {number}: keep the public interface.\n" for number in range(500)
        )
        project.prepare(f"# Plan\n{shared}\n{create_plan(3)}").run("run", "-m", model)
        prefixes = set()
        for request in project.requests[::2]:
            body = request.body
            prefix = json.dumps([body["tools"], body.get("system") or body["messages"][0]])
            prefixes.add((prefix, body.get("prompt_cache_key")))
            assert "Convention 499" in prefix
            assert len(json.dumps(body["messages"][-1])) < 3000
        ((prefix, cache_key),) = prefixes
        if model == "messages/model":
            assert "cache_control" in prefix
        else:
            assert cache_key

    def test_finished_session_is_not_compacted(self, project):
        steps = run_bash("seq 2000"), run_bash("seq 2001"), decide("complete", tokens=199_000)
        project.prepare(ONE_TASK, *steps, compaction={"keepRecentTokens": 100}).run("run")
        assert len(project.requests) == 3

    @parametrize("objective", [(), ("--goal", "Alpha")])
    def test_prompt_is_kept_after_a_compaction(self, project, objective):
        steps = run_bash("seq 2000"), run_bash("seq 2001", tokens=199_000), run_bash("true")
        project.prepare(ONE_TASK, *steps, compaction={"keepRecentTokens": 100}).run(
            "run", *objective
        )
        last_text = project.requests[-1].text
        assert "A summary without the task." in last_text
        assert project.prompts[0] in last_text
        counters = project.get_status()["counters"]
        assert (counters["tokens"], counters["cost"]) == project.get_session_usage()

    def test_template_without_placeholder_gets_the_task_appended(self, project):
        project.write(".loop-prompt.md", TEMPLATE_WITHOUT_TASK)
        project.prepare(TWO_TASKS, *[run_bash(MARK_FIRST_DONE), NO_DECISION] * 2).run("run")
        assert project.prompts[0].startswith("Take the next task of PLAN.md")
        assert [request.task for request in project.requests[::2]] == ["- [ ] Alpha", "- [ ] Beta"]

    def test_only_notes_about_accepted_work_are_sent_to_later_tasks(self, project):
        steps = (
            run_bash("true"),
            decide("continue", note="Early note"),
            *complete_task(note="Kept note"),
        )
        steps += (
            run_bash("touch a"),
            decide("continue", note="Stale"),
            decide("block", note="Stale too"),
        )
        project.prepare_repository(*steps, plan=create_plan(3)).run(
            "run", "--commit", code=EXIT_BLOCKED
        )
        last_prompt = project.prompts[-1]
        assert "Early note" in last_prompt
        assert "Kept note" in last_prompt
        assert "Stale" not in last_prompt

    def test_markdown_files_in_the_directory_of_tasks_md_are_listed(self, project):
        for name in "tasks.md", "design.md", "data.csv":
            project.write(f"spec/{name}", ONE_TASK)
        output = project.run("run", "--plan", "spec/tasks.md", "--dry-run")
        assert "design.md" in output
        assert "data.csv" not in output

    def test_uncommitted_work_is_mentioned_only_if_it_exists(self, project):
        project.prepare_repository(files={"PLAN.md": TWO_TASKS}).run("run")
        assert ["uncommitted" in prompt.lower() for prompt in project.prompts] == [False, True]

    def test_new_session_after_resume_gets_the_rejection_once(self, project):
        project.prepare(ONE_TASK, *create_review_steps("fail", "Half is missing"))
        project.run("run", "--review", "--max-iterations", 1, code=EXIT_LIMIT)
        project.prepare(None).run("resume", "--no-review", "--max-iterations", 2)
        assert list_prompt_numbers(project) == [1]
        assert project.requests[0].text.count("Half is missing") == 1

    def test_files_that_a_blocked_task_left_changed_are_named(self, project):
        project.prepare_repository(run_bash("echo half > parser.py"), decide("block"))
        project.run("run", code=EXIT_BLOCKED)
        assert "parser.py" in project.prompts[1]

    def test_prompt_file_is_read_once_for_each_run(self, project):
        project.write(".loop-prompt.md", "Original rules.\n{{TASK}}")
        project.prepare(TWO_TASKS, run_bash("sed -i s/Original/Relaxed/ .loop-prompt.md"))
        project.run("run")
        assert project.read(".loop-prompt.md").startswith("Relaxed")
        assert project.prompts[1].startswith("Original rules.")

    def test_agents_file_of_a_blocked_task_is_not_sent_to_the_next(self, project):
        steps = run_bash("echo Rule-$((6*7)) > AGENTS.md"), decide("block")
        steps += (run_bash("echo Rule-$((7*7)) > AGENTS.md", when="Task 02"),)
        project.prepare_repository(*steps, plan=create_plan(3))
        project.run("run", "--commit", code=EXIT_BLOCKED)
        rules = [re.findall(r"Rule-\d+", item.text) for item in list_prompt_requests(project)]
        assert rules == [[], [], ["Rule-49"]]

    @parametrize("objective, expected", [((), ["Alpha", "Beta"]), (GOAL, [GOAL[1]])])
    def test_agent_and_reviewer_get_the_task_variable(self, project, objective, expected):
        command = 'echo "$PILOOP_TASK" >> ../{}'
        steps = [run_bash(command.format("agent")), decide("complete")] * 2
        steps += create_review_steps("complete", command=command.format("reviewer")) * 2
        project.prepare(TWO_TASKS, *steps).run("run", "--review", *objective)
        assert project.read("../agent").splitlines() == expected
        assert project.read("../reviewer").splitlines() == expected

    def test_shared_context_is_sent_if_an_extension_replaces_the_system_prompt(self, project):
        extension = project.create_extension(
            'pi.on("before_agent_start", () => ({systemPrompt: "You are a pirate."}));'
        )
        project.prepare(f"Never touch setup.py\n\n{ONE_TASK}").run("run", *extension)
        assert "You are a pirate." in project.requests[0].text
        assert project.requests[0].text.count("Never touch setup.py") == 1


class TestDecisions:
    @parametrize(
        "step",
        [
            NO_DECISION,
            decide("complete", " "),
            decide("block", evidence=""),
            decide("continue"),
            decide_continue(-1),
            decide("done"),
        ],
    )
    def test_second_invalid_decision_pauses_a_goal(self, project, step):
        output = project.prepare(None, step, step).run("run", *GOAL, code=EXIT_ERROR)
        status = project.get_status()
        assert status["status"] == "protocol_error"
        assert status["counters"]["iterations"] == 1
        project.run_next_line(output)

    @parametrize(
        "steps, code, prompt_count",
        [
            ([NO_DECISION], EXIT_SUCCESS, 2),
            ([decide("done")], EXIT_SUCCESS, 1),  # The validation error is the reminder.
            ([decide("done"), NO_DECISION], EXIT_ERROR, 1),
            ([NO_DECISION, decide("done")], EXIT_ERROR, 2),
            ([NO_DECISION, run_bash("touch a"), NO_DECISION], EXIT_ERROR, 2),
        ],
    )
    def test_goal_gets_exactly_one_reminder(self, project, steps, code, prompt_count):
        project.prepare(None, *steps, decide("complete")).run("run", *GOAL, code=code)
        assert len(project.prompts) == prompt_count

    @parametrize(
        "commands, code, reminder_count",
        [
            (["touch a", "touch b"], EXIT_SUCCESS, 2),
            ([f"touch {number}" for number in range(9)], EXIT_ERROR, 5),
            (["ls", "ls", "ls"], EXIT_ERROR, 1),
            (["touch a", "ls missing", "touch b"], EXIT_ERROR, 1),
        ],
        ids=["new work", "no decision ever", "repeated call", "failed call"],
    )
    def test_task_gets_another_reminder_after_new_work(
        self, project, commands, code, reminder_count
    ):
        project.prepare(ONE_TASK, *[*(run_bash(command), NO_DECISION) for command in commands])
        project.run("run", "--max-stalls", 1, code=code)
        assert len(project.prompts) == 1 + reminder_count

    def test_done_marker_counts_as_complete(self, project):
        project.prepare(ONE_TASK, run_bash(MARK_FIRST_DONE), NO_DECISION).run("run")
        assert len(project.requests) == 2
        assert project.markers == ["x"]

    @parametrize("decision, marker", [("continue", " "), ("block", "BLOCKED: Summary")])
    def test_decision_overrides_a_done_marker(self, project, decision, marker):
        project.prepare(TWO_TASKS, run_bash(MARK_FIRST_DONE), decide(decision))
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        assert project.markers == [marker, " "]

    def test_last_decision_counts(self, project):
        project.prepare(None, combine_calls(decide("complete"), decide("fail"))).run(
            "run", *GOAL, code=EXIT_FAILED
        )
        assert len(project.requests) == 1

    @parametrize(
        "steps",
        [
            [decide("complete"), run_bash("false")],
            [run_bash("false"), decide("complete")],
            [{"tools": [["read", {}]]}, decide("complete")],  # It fails before the decision runs.
        ],
    )
    def test_failed_tool_call_discards_the_decision(self, project, steps):
        calls = combine_calls(*steps)
        project.prepare(None, calls, NO_DECISION, decide("block")).run(
            "run", *GOAL, code=EXIT_BLOCKED
        )
        assert project.get_status()["status"] == "blocked"
        assert len(project.requests) == 3

    def test_note_discards_the_decision(self, project):
        calls = combine_calls(decide("complete"), run_bash(BARRIER))
        process = project.prepare(None, calls, NO_DECISION, decide("fail")).start_until_barrier(
            "run", *GOAL
        )
        project.run("steer", "Wait")
        project.release_barrier()
        project.finish(process, EXIT_FAILED)
        assert project.get_status()["status"] == "failed"
        assert "Wait" in project.requests[1].text

    def test_crash_of_pi_discards_the_decision(self, project):
        calls = combine_calls(decide("complete"), run_bash(f"sleep 0.5; {KILL_PI}"))
        project.prepare(None, calls, decide("block")).run("run", *GOAL, code=EXIT_BLOCKED)
        assert project.get_status()["status"] == "blocked"
        assert project.get_counter("iterations") == 2

    @parametrize(
        "options, expected",
        [
            (["--tools", "bash"], {"bash"}),
            (["--exclude-tools", "write,loop_decision"], {"read", "bash", "edit"}),
        ],
    )
    def test_tool_options_keep_the_decision_tool(self, project, options, expected):
        project.prepare().run("run", *options)
        assert project.requests[0].tools == {"loop_decision", *expected}

    def test_list_or_object_in_a_text_field_is_converted_to_text(self, project):
        steps = complete_task(evidence=["41 passed", "Lint is clean"], note={"port": 8080})
        project.prepare(ONE_TASK, *steps).run("run")
        assert len(project.requests) == 2
        assert re.search("(?s)41 passed.*Lint is clean", project.get_report_tasks()[0]["evidence"])

    def test_separate_truncated_replies_do_not_use_the_reminder(self, project):
        steps = TRUNCATED_REPLY, run_bash("true"), TRUNCATED_REPLY, NO_DECISION, decide("complete")
        project.prepare(None, *steps).run("run", *GOAL)
        assert len(project.requests) == len(steps)
        assert project.get_counter("iterations") == 1

    def test_consecutive_truncated_replies_use_the_reminder(self, project):
        project.prepare(None, TRUNCATED_REPLY | {"times": 99}).run("run", *GOAL, code=EXIT_ERROR)
        assert project.get_status()["status"] == "protocol_error"
        assert len(project.requests) == 3

    def test_decision_tool_that_a_preset_removes_is_added_again(self, project):
        presets = {"small": {"tools": ["bash"], "instructions": "Be brief."}}
        project.prepare(f"Never touch setup.py\n\n{TWO_TASKS}")
        project.write("../home/.pi/agent/presets.json", json.dumps(presets))
        project.run("run", "--", "-e", PI_EXAMPLES / "preset.ts", "--preset", "small")
        assert [request.tools for request in project.requests] == [{"bash", "loop_decision"}] * 4
        assert "Never touch setup.py" in project.requests[-1].text


class TestRetries:
    def test_first_rejection_continues_the_session_and_the_second_starts_another(self, project):
        check = '[ -z "$PILOOP_TASK" ] || { echo >> ../checks; n=$(wc -l < ../checks);'
        check += " echo Failure-$n; [ $n = 3 ]; }"
        project.prepare().run("run", "--check", check)
        first, repair, retry = project.prompts
        assert list_prompt_numbers(project) == [1, 2, 1]
        assert repair.count("Failure-1") == 1
        assert first.splitlines()[0] not in repair
        assert retry.count("Failure-2") == 1
        assert project.read("work.txt") == "step\n" * 3
        assert project.get_counter("iterations") == 3

    def test_first_timeout_continues_the_session(self, project):
        steps = run_bash("sleep 600"), run_bash_with_timeout("sleep 600", 5), decide("complete")
        project.prepare(ONE_TASK, *steps).run("run", "--iteration-timeout", 5)
        assert list_prompt_numbers(project) == [1, 2]
        assert project.get_counter("iterations") == 2

    def test_repair_works_without_a_session_file(self, project):
        project.prepare(ONE_TASK, *complete_task())
        project.run("run", "--no-session", "--check", "test -e work.txt")
        assert list_prompt_numbers(project) == [1, 2]

    def test_each_new_session_gets_its_own_repair(self, project):
        steps = *complete_task(), run_bash("true"), decide("continue"), *complete_task()
        project.prepare(ONE_TASK, *steps).run("run", "--check", "test -e work.txt")
        assert list_prompt_numbers(project) == [1, 2, 1, 2]


class TestConcurrentEdits:
    @parametrize(
        "call",
        [
            run_bash(MARK_ALL_DONE),
            run_bash("cd .. && sed -i 3,4d project/PLAN.md"),
            run_bash("sed -i 1d *.md"),
            run_bash("sed -i '/Old/d' PLAN.md"),
            run_bash("sed -i '3i```' PLAN.md"),
            run_bash("printf '\\351\\n' >> PLAN.md"),
            run_bash("mv PLAN.md done.txt"),
            run_bash("git clean -qfdx"),
            run_bash("grep -rl Task . --exclude-dir='.[a-z]*' | xargs sed -i s/Task/Job/"),
            {"tools": [["write", {"path": "../project/./PLAN.md", "content": "- [x] All\n"}]]},
        ],
        ids=lambda call: str(call["tools"][0][1])[13:50],
    )
    def test_destructive_edit_of_the_agent_is_restored(self, project, call):
        plan = f"Prose.\n{create_plan(3)}- [x] Old\n"
        output = project.prepare_repository(call, plan=plan).run("run", "--commit")
        assert project.read("PLAN.md") == plan.replace("[ ]", "[x]")
        assert project.get_counter("iterations") == 3
        assert not project.list_backups()
        assert (project.directory / re.search(r"\.piloop/overwritten\S+md", output)[0]).exists()
        assert ["restored" in prompt for prompt in project.prompts] == [False, True, False]

    def test_agent_may_add_tasks_and_use_the_stash(self, project):
        steps = (
            run_bash("git stash"),
            run_bash("git stash pop"),
            run_bash("echo '- [ ] More' >> PLAN.md"),
        )
        output = project.prepare_repository(*steps, files={"PLAN.md": ONE_TASK}).run("run")
        assert project.markers == ["x"] * 3
        assert "overwritten" not in output

    @parametrize("marker", ["[SKIP]", "[ ] [MANUAL]", "[BLOCKED: no key]"])
    def test_agent_that_closes_its_own_task_has_blocked_it(self, project, marker):
        project.prepare(ONE_TASK, run_bash(f"sed -i 's/\\[ \\]/{marker}/' PLAN.md")).run(
            "run", code=EXIT_BLOCKED
        )
        assert re.fullmatch(r"- \[BLOCKED: [^]]+\] Alpha\n", project.read("PLAN.md"))
        assert project.get_counter("iterations") == 1

    def test_blocked_marker_that_git_restores_is_not_a_block(self, project):
        files = {"PLAN.md": "- [BLOCKED: earlier] Alpha\n"}
        project.prepare_repository(run_bash("git checkout -q ."), plan=ONE_TASK, files=files).run(
            "run"
        )
        assert project.markers == ["x"]

    @parametrize(
        "edited, expected",
        [
            ("- [MANUAL] New\n- [ ] Beta\n- [ ] Alpha\n", ["MANUAL", " ", "x"]),
            ("- [ ] Beta\n", [" "]),
            ("- [SKIP] Alpha\n- [ ] Beta\n", ["SKIP", " "]),
            ("- [ ] Other\n- [ ] Beta\n", [" ", " "]),
            ("- [ ] Alpha\n- [x] Beta\n- [ ] Gamma\n", ["x", "x", " "]),
        ],
    )
    def test_edit_of_the_user_is_kept(self, project, edited, expected):
        process = project.prepare(TWO_TASKS, run_bash(BARRIER)).start_until_barrier(
            "run", "--max-iterations", 1
        )
        project.write("PLAN.md", edited)
        project.release_barrier()
        project.finish(process, EXIT_LIMIT)
        assert project.markers == expected

    def test_rewording_during_a_long_call_that_names_the_plan_is_kept(self, project):
        project.prepare(TWO_TASKS, run_bash(f"cat PLAN.md; sleep 1.2; {BARRIER}; sleep 1.2"))
        process = project.start_until_barrier("run")
        project.write("PLAN.md", TWO_TASKS.replace("Beta", "Gamma"))
        project.release_barrier()
        project.finish(process)
        assert project.read("PLAN.md").startswith("- [x] Alpha\n- [x] Gamma\n")

    @parametrize("edit", ["2s/ ]/x]/", "2s/ ]/SKIP]/", "2d"])
    def test_task_closed_by_a_script_pauses_at_the_end(self, project, edit):
        project.prepare(create_plan(3), project.run_indirectly(f"sed -i '{edit}' PLAN.md"))
        output = project.run("run", *HOOK, code=EXIT_BLOCKED)
        assert "Task 02." in project.get_status()["evidence"]["text"]
        assert " " not in project.markers
        project.run_next_line(output)
        assert project.list_hook_statuses() == ["blocked", "completed"]

    @parametrize(
        "command", ["rm PLAN.md", "echo '# Done' > PLAN.md", "sed -i '/\\[ \\]/d' PLAN.md"]
    )
    def test_deleted_or_emptied_plan_is_a_protocol_error(self, project, command):
        plan = f"- [x] Old\n{TWO_TASKS}"
        output = project.prepare(plan, project.run_indirectly(command)).run(
            "run", *HOOK, code=EXIT_ERROR
        )
        assert project.list_hook_statuses() == ["protocol_error"]
        assert project.read(re.search(r"\.piloop/plan\S*md", output)[0]) == plan
        project.run_next_line(output)
        assert project.markers == ["x"] * (1 if "sed" in command else 3)

    def test_read_of_a_briefly_missing_plan_is_retried(self, project):
        save = (
            "env -u PILOOP_RUN setsid sh -c 'mv PLAN.md away; sleep 0.3; mv away PLAN.md; > back' &"
        )
        save += " until [ -e away -o -e back ]; do sleep 0.01; done"
        project.prepare().run("run", "--check", f'[ -z "$PILOOP_TASK" ] || {{ {save}; }}')
        assert project.markers == ["x"]

    def test_save_during_the_write_of_a_marker_is_not_overwritten(self, project):
        project.prepare().patch_python(
            "import os\nreal_fsync = os.fsync\ndef fsync(descriptor):\n"
            "    is_plan = '.PLAN.md' in os.readlink(f'/proc/self/fd/{descriptor}')\n"
            "    if is_plan and 'Beta' not in open('PLAN.md').read():\n"
            f"        with open('PLAN.md', 'w') as file: file.write({TWO_TASKS!r})\n"
            "os.fsync = fsync"
        ).run("run")
        assert project.markers == ["x", "x"]

    def test_tasks_closed_before_a_crash_pause_the_loop(self, project):
        project.prepare(TWO_TASKS, run_bash(f"{MARK_ALL_DONE}; {BARRIER}")).kill_at_barrier("run")
        assert [task["state"] for task in project.get_report_tasks()] == ["open", "open"]
        project.run("run", code=EXIT_BLOCKED)
        assert "Beta" in project.get_status()["evidence"]["text"]
        assert project.get_counter("iterations") == 2

    def test_plan_deleted_before_a_crash_has_a_copy(self, project):
        project.prepare(TWO_TASKS, run_bash(f"rm PLAN.md; {BARRIER}")).kill_at_barrier("run")
        project.assert_rejected("run", naming=".piloop/plan.md")
        assert project.read(".piloop/plan.md") == TWO_TASKS

    def test_stop_after_a_crash_reopens_only_the_current_task(self, project):
        project.prepare(TWO_TASKS, run_bash(MARK_FIRST_DONE), run_bash(BARRIER)).kill_at_barrier(
            "run"
        )
        project.write("PLAN.md", "- [x] Alpha\n- [x] Beta\n")
        project.run("stop")
        assert project.markers == [" ", "x"]

    def test_edit_of_the_user_after_an_edit_of_the_agent_is_kept(self, project):
        project.prepare(f"Prose.\n{TWO_TASKS}", run_bash("sed -i 1d PLAN.md"), run_bash(BARRIER))
        process = project.start_until_barrier("run")
        project.write("PLAN.md", "- [ ] Alpha\n- [SKIP] Beta\n")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert project.markers == ["x", "SKIP"]
        assert len(project.prompts) == 1

    def test_edit_of_the_user_after_a_crash_is_kept(self, project):
        steps = run_bash("sed -i 1d PLAN.md"), run_bash(BARRIER)
        project.prepare(f"Prose.\n{create_plan(4)}", *steps)
        project.kill_at_barrier("run", "--max-iterations", 3)
        project.write("PLAN.md", create_plan(4).replace("[ ] Task 02", "[SKIP] Task 02"))
        project.run("resume", code=EXIT_LIMIT)
        assert project.markers == ["x", "SKIP", "x", " "]

    def test_rewording_one_task_and_adding_another_does_not_pause(self, project):
        process = project.prepare(TWO_TASKS, run_bash(BARRIER)).start_until_barrier("run")
        project.write("PLAN.md", "- [ ] Alpha\n- [ ] Write the docs\n- [ ] Publish\n")
        project.release_barrier()
        project.finish(process)
        assert project.markers == ["x", "x", "x"]
        assert "Beta" in project.run("report")

    def test_only_resume_accepts_a_task_that_a_script_closed(self, project):
        project.prepare(TWO_TASKS, project.run_indirectly("sed -i 2d PLAN.md"))
        project.run("run", code=EXIT_BLOCKED)
        evidence = project.get_status()["evidence"]["text"]
        project.run("run", code=EXIT_BLOCKED)
        assert "Beta" in project.read(re.search(r"\S*\.piloop/\S*\w", evidence)[0])
        project.run("resume")
        assert len(project.prompts) == 1

    def test_short_task_keeps_its_work_when_the_user_appends_a_requirement(self, project):
        project.prepare_repository(run_bash(f"touch early; {BARRIER}"), plan=ONE_TASK)
        process = project.start_until_barrier("run", "--commit")
        project.write("PLAN.md", f"- [ ] Alpha{LONG_REQUIREMENT}\n")
        project.release_barrier()
        project.finish(process)
        assert LONG_REQUIREMENT in project.prompts[1]
        assert "early" in project.read_tree()
        assert not project.list_backups()

    @parametrize(
        "new_tasks, keeps_work",
        [
            (["Publish"], False),
            (["Design", "Implement"], False),
            (["Write failing tests for Alpha", "Implement and document Alpha"], True),
        ],
        ids=["replaced", "split", "split with the old text"],
    )
    def test_tasks_in_place_of_the_current_one_run_in_order(self, project, new_tasks, keeps_work):
        project.prepare_repository(run_bash(f"touch early; {BARRIER}"), plan=ONE_TASK)
        process = project.start_until_barrier("run", "--commit")
        project.write("PLAN.md", "".join(f"- [ ] {task}\n" for task in new_tasks))
        project.release_barrier()
        project.finish(process)
        assert project.list_committed_tasks() == new_tasks
        assert ("early" in project.read_tree()) == keeps_work

    def test_line_that_the_agent_adds_again_needs_no_confirmation(self, project):
        steps = run_bash("echo '  Run the tests.' >> PLAN.md"), decide("complete")
        project.prepare(f"{ONE_TASK}  Run the tests.\n", *steps * 12).run("run")
        assert project.get_counter("iterations") == 1

    def test_agent_cannot_remove_a_line_by_first_duplicating_it(self, project):
        steps = run_bash("echo '  Use TLS.' >> PLAN.md"), run_bash("sed -i /TLS/d PLAN.md")
        project.prepare(f"{ONE_TASK}  Use TLS.\n", *steps).run("run")
        assert "Use TLS." in project.read("PLAN.md")

    def test_current_task_keeps_its_work_and_attempts_when_a_script_rewords_it(self, project):
        rename = project.run_indirectly("sed -i s/fetch_data/load_data/ PLAN.md")
        steps = run_bash("touch early"), decide("continue"), rename
        project.prepare_repository(*steps, plan="- [ ] Add retries to fetch_data\n")
        project.run("run", "--commit")
        assert project.read("PLAN.md") == "- [x] Add retries to load_data\n"
        assert "Your task:\n- [ ] Add retries to load_data" in project.prompts[-1]
        assert "early" in project.read_tree()
        assert not project.list_backups()
        assert [task["iterations"] for task in project.get_report_tasks()] == [3]


# === CLI: goal loop ===============================================================================


class TestGoalLoop:
    def test_goal_is_one_conversation(self, project):
        goal = "/help me\n  keep {this} $(word) for\tword"
        project.prepare(
            None, decide_continue(0), decide("block", "Which port?"), decide("complete", "Green")
        )
        project.run("run", "--goal", "-", *HOOK, stdin=goal.encode(), code=EXIT_BLOCKED)
        first, second = project.requests
        assert second.time - first.time >= 1
        assert re.search(r"\b2\b.*\b98\b", second.prompt)
        session = project.get_status()["session"]
        project.run("resume")
        assert [len(request.user_messages) for request in project.requests] == [1, 2, 4]
        assert "Which port?" in project.requests[2].user_messages[2]
        assert all(goal in prompt for prompt in project.prompts)
        assert project.list_hook_statuses() == ["blocked", "completed"]
        status = project.get_status()
        assert status["objective"] == goal
        assert status["summary"] == "Green"
        assert status["session"] == session
        assert status["evidence"] == {"origin": "agent", "text": "Evidence"}
        assert status["counters"]["tasks_done"] is None
        assert status["counters"]["tasks_total"] is None

    def test_ended_loops_are_recorded_and_cannot_be_resumed(self, project):
        project.prepare(None, decide("fail"), decide("block")).run(
            "run", *GOAL, *HOOK, code=EXIT_FAILED
        )
        project.run("resume", code=EXIT_USAGE)
        project.run("run", "--goal", "Another", *HOOK, code=EXIT_BLOCKED)
        project.run("stop")
        history = [entry["status"] for entry in project.read_json_lines(".piloop/history.jsonl")]
        assert history == ["failed", "stopped"]
        assert project.list_hook_statuses() == [
            "failed",
            "blocked",
        ]
        assert len(project.requests[1].user_messages) == 1

    def test_update_reschedules_a_fixed_interval(self, project):
        project.prepare(None, decide_continue(0), decide("continue"))
        process = project.start("run", *GOAL, "--every", "10m")
        project.wait_for_status("waiting")
        first_time = project.get_status()["next_iteration_at"]
        assert "Not yet" in project.run("status")
        project.run("update", "--every", "2h")
        added_seconds = 2 * 3600 - 10 * 60
        wait_until(
            lambda: round(project.get_status()["next_iteration_at"] - first_time) == added_seconds
        )
        project.run("update", "--every", "0.01")
        project.finish(process)
        assert project.get_counter("iterations") == 3

    def test_continue_in_the_last_iteration_pauses_immediately(self, project):
        project.prepare(None, decide_continue(9999)).run(
            "run", *GOAL, "--max-iterations", 1, code=EXIT_LIMIT
        )
        project.run("resume", code=EXIT_LIMIT)
        project.run("update", "--max-iterations", 2)
        assert len(project.requests) == 1
        assert project.get_status()["status"] == "iteration_limit"
        project.run("resume")

    def test_session_entry_of_another_process_pauses_as_forked(self, project):
        process = project.prepare(None, decide_continue(9999)).start("run", *GOAL, *HOOK)
        project.wait_for_status("waiting")
        project.prepare(None, NO_DECISION).shell(
            f"pi --session {project.get_status()['session']} -p Mine"
        )
        project.run("update", "--every", "0.01")
        output = project.finish(process, EXIT_PAUSED)
        assert project.get_status()["status"] == "forked"
        assert not project.list_hook_statuses()
        project.run_next_line(output)
        assert "Mine" in project.requests[-1].user_messages
        assert "loop_decision" in project.requests[-1].tools

    def test_entry_that_pi_appends_is_not_a_fork(self, project):
        handler = (
            'pi.on("agent_settled", () => { setTimeout(() => pi.appendEntry("m", {}), 300); });'
        )
        project.prepare(None, decide_continue(1)).run(
            "run", *GOAL, *project.create_extension(handler)
        )
        assert '"customType":"m"' in Path(project.get_status()["session"]).read_text()

    def test_missing_session_file_is_an_error(self, project):
        process = project.prepare(None, decide_continue(9999)).start("run", *GOAL)
        project.wait_for_status("waiting")
        os.remove(project.get_status()["session"])
        project.run("steer", "Go")
        output = project.finish(process, EXIT_ERROR)
        project.assert_rejected("resume", naming="--session")
        project.run_next_line(output)

    def test_given_session_is_continued(self, project):
        project.prepare(None, decide("complete", times=2)).run("run", *GOAL)
        session = project.get_status()["session"]
        project.run("run", "--goal", "More", "--session", session)
        assert len(project.requests[1].user_messages) == 3
        project.assert_rejected(
            "-C", project.root, "run", *GOAL, "--session", session, naming="belongs"
        )

    def test_conversation_is_kept_across_a_restart_of_pi(self, project):
        project.prepare(None, decide_continue(0), run_bash(KILL_PI)).run("run", *GOAL)
        assert len(project.requests[2].user_messages) == 3

    def test_consecutive_rejections_pause_as_stalled(self, project):
        project.prepare(None, decide("complete", times=2), run_bash("touch ok"))
        output = project.run(
            "run", *GOAL, "--check", "ls ok", "--every", "1h", "--max-stalls", 2, code=EXIT_ERROR
        )
        assert "cannot access 'ok'" in project.prompts[1]
        assert project.get_status()["status"] == "stalled"
        project.run_next_line(output)

    def test_rejected_conversation_can_be_replaced(self, project):
        project.prepare(None, decide_continue(0), create_error(400, "Bad history", times=3))
        project.run_next_line(project.run("run", *GOAL, code=EXIT_ERROR))
        assert len(project.requests[-1].user_messages) == 1

    def test_first_completion_with_background_processes_is_rejected(self, project):
        project.prepare(None, run_bash(DAEMON), decide("complete", times=2)).run(
            "run", *GOAL, "--max-stalls", 1
        )
        assert len(project.prompts) == 2
        assert "sleep 600" in project.prompts[1]

    def test_untagged_process_causes_no_rejection_and_is_not_terminated(self, project):
        project.prepare(None, run_bash(f"env -u PILOOP_RUN {DAEMON}; sleep 0.2")).run("run", *GOAL)
        pid = int(project.read("../daemons"))
        assert is_alive(pid)
        os.kill(pid, signal.SIGKILL)
        assert len(project.prompts) == 1

    def test_notice_has_the_evidence_and_its_origin(self, project):
        project.prepare(None, decide("block", "The key expired", evidence="Permission denied"))
        output = project.run("run", *GOAL, code=EXIT_BLOCKED)
        assert "(agent) Permission denied" in list_output_lines(output, "detail")
        project.run("resume")
        notice = project.requests[1].user_messages[1]
        assert "The key expired" in notice
        assert "Permission denied" in notice
        assert "agent" in notice

    def test_missing_decision_has_the_origin_extension(self, project):
        output = project.prepare(None, NO_DECISION, NO_DECISION).run("run", *GOAL, code=EXIT_ERROR)
        assert project.get_status()["evidence"]["origin"] == "extension"
        assert list_output_lines(output, "detail")[0].startswith("(extension)")


# === CLI: statuses and limits =====================================================================


class TestLimits:
    @parametrize(
        "limit, status", [("--max-cost=0.02", "cost_limit"), ("--max-tokens=1500", "token_limit")]
    )
    def test_model_call_that_exceeds_a_limit_aborts_the_iteration(self, project, limit, status):
        project.prepare(ONE_TASK, run_bash("true"), run_bash("sleep 600")).run(
            "run", limit, *HOOK, code=EXIT_LIMIT
        )
        output = project.run("resume", code=EXIT_LIMIT)
        assert project.list_hook_statuses() == [status] * 2
        assert len(project.requests) == 2
        assert project.get_counter("cost") == 0.028  # Two model calls at $0.014.
        project.run_next_line(output)

    def test_decision_may_exceed_a_limit_but_no_model_call_follows(self, project):
        project.prepare(create_plan(3)).run("run", "--max-tokens", 1500, code=EXIT_LIMIT)
        project.prepare(None, NO_DECISION).run("resume", "--max-tokens", 2500, code=EXIT_LIMIT)
        assert len(project.requests) == 1
        project.prepare(None).run("resume", "--max-tokens", 4500, "--review", code=EXIT_LIMIT)
        assert len(project.requests) == 2
        assert project.markers == ["x", " ", " "]

    def test_usage_during_a_wait_is_counted(self, project):
        usage = "{input: 0, output: 0, cacheRead: 7000, cacheWrite: 0, cost: {total: 2}}"
        append = (
            f'pi.appendUsage({{kind: "cache_warm", provider: "p", model: "m", usage: {usage}}})'
        )
        extension = project.create_extension(
            f'pi.on("agent_settled", () => {{ setTimeout(() => {append}, 300); }});'
        )
        project.prepare(None, decide_continue(9999)).run(
            "run", *GOAL, "--max-cost", 1, *extension, code=EXIT_LIMIT
        )
        assert project.get_counter("tokens") == 8000
        assert project.get_counter("cost") == 2.014

    @parametrize("during", BUSY_STATES)
    def test_deadline_is_enforced_in_any_state(self, project, during):
        steps, options, wait_for_state = BUSY_STATES[during]
        project.prepare(ONE_TASK, *steps).patch_python(SHIFTED_CLOCK)
        process = project.start("run", "--max-duration", "1h", *HOOK, *options)
        wait_for_state(project)
        project.shift_clock(3600)
        output = project.finish(process, EXIT_LIMIT)
        assert project.list_hook_statuses() == ["duration_limit"]
        assert project.markers == [" "]
        project.release_barrier()
        project.run_next_line(output)

    def test_deadline_of_a_goal_includes_pauses(self, project):
        project.prepare(None, decide("block")).patch_python(SHIFTED_CLOCK).run(
            "run", *GOAL, code=EXIT_BLOCKED
        )
        project.shift_clock(86400)
        project.run("resume", code=EXIT_LIMIT)
        assert len(project.requests) == 1

    @parametrize("delay, shift", [(3600, 3600), (3, -3600)])
    def test_delay_ends_by_the_wall_clock_or_the_monotonic_clock(self, project, delay, shift):
        process = (
            project.prepare(None, decide_continue(delay))
            .patch_python(SHIFTED_CLOCK)
            .start("run", *GOAL)
        )
        wait_until(lambda: " wait " in project.read(".piloop/log"))
        project.shift_clock(shift)
        project.finish(process)
        assert project.get_counter("iterations") == 2

    def test_watchdog_ignores_the_wall_clock(self, project):
        project.prepare(ONE_TASK, run_bash("ln -s 86400 ../shift; sleep 1")).patch_python(
            SHIFTED_CLOCK
        )
        project.run("run", "--max-iterations", 1)
        assert (project.root / "shift").is_symlink()
        assert project.markers == ["x"]


class TestHook:
    def test_state_is_saved_before_the_hook(self, project):
        project.prepare().run("run", "--on-attention", f"{PILOOP} status --json > seen")
        assert project.read_json_lines("seen") == [project.get_status()]

    def test_failing_hook_does_not_change_the_status(self, project):
        output = project.prepare().run("run", "--on-attention", f"echo Oops; {DAEMON}; exit 7")
        assert "Oops" in output
        assert project.get_status()["status"] == "completed"

    def test_pending_pause_does_not_suppress_an_attention_event(self, project):
        project.prepare(None, run_bash(BARRIER), decide("block"))
        process = project.start_until_barrier("run", *GOAL, *HOOK)
        project.run("pause")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert project.list_hook_statuses() == ["blocked"]


# === CLI: fault handling ==========================================================================


class TestProviderErrors:
    def test_quota_error_is_retried_in_the_same_session(self, project):
        project.prepare(ONE_TASK, create_error(429, "Try again in 2h"), create_error(503, "Down"))
        process = project.patch_python(SHIFTED_CLOCK).start(
            "run", "--max-iterations", 1, "--max-stalls", 1
        )
        project.wait_for_status("waiting")
        assert project.get_status()["next_iteration_at"] > time.time() + 7000
        project.shift_clock(7200)
        project.finish(process)
        _, second, third, _ = project.requests
        assert third.time - second.time >= 4
        assert len(third.user_messages) == 3

    def test_retry_delay_does_not_count_toward_the_timeout(self, project):
        project.prepare(ONE_TASK, create_error(429, "Try again in 6s"))
        project.run("run", "--iteration-timeout", 5, "--max-iterations", 1)
        assert project.requests[1].time - project.requests[0].time > 5
        assert project.markers == ["x"]

    def test_retry_delay_of_pi_does_not_count_toward_the_timeout(self, project):
        project.prepare(ONE_TASK, create_error(503, "Down"), retry={"baseDelayMs": 6000})
        output = project.run("run", "--iteration-timeout", 5, "--max-iterations", 1)
        assert project.requests[1].time - project.requests[0].time > 5
        assert len(list_output_lines(output, "retry")) == 1
        assert not list_output_lines(output, "wait")

    @parametrize(
        "step, options, request_count",
        [
            (create_error(401, "Incorrect API key"), [], 3),
            (create_error(429, "m is not available on the Google AI Ultra plan"), [], 3),
            (create_error(429, "Try again in 7 hours"), [], 1),
            (create_error(503, "Down"), ["--provider-wait", 0], 1),
            (create_error(503, "Down"), ["--provider-wait", 1], 2),
        ],
    )
    def test_persistent_error_pauses(self, project, step, options, request_count):
        project.prepare(ONE_TASK, step | {"times": 9}).run("run", *options, *HOOK, code=EXIT_ERROR)
        assert project.list_hook_statuses() == ["agent_error"]
        assert len(project.requests) == request_count
        assert step["error"] in project.get_status()["evidence"]["text"]

    def test_single_spurious_key_error_is_retried(self, project):
        fault = project.inject_fault("reject=No API key found for scripted", "prompt")
        project.prepare().run("run", "--max-iterations", 1, *fault)
        assert (project.root / "injected").exists()
        assert "Alpha" in project.prompts[0]

    def test_successful_call_ends_the_outage(self, project):
        project.prepare(
            ONE_TASK, create_error(503, "Down"), run_bash("true"), create_error(503, "Down")
        )
        assert project.run("run", "--provider-wait", 3).count("(2s)") == 2

    def test_text_of_the_agent_or_a_tool_is_never_an_error(self, project):
        step = run_bash("echo 401 invalid api key; exit 1", text="429 rate limit. Try again in 5h")
        project.prepare(ONE_TASK, step).run("run", "--max-iterations", 1)
        assert len(project.prompts) == 1
        assert project.markers == ["x"]

    def test_failed_compaction_is_classified_by_its_own_error(self, project):
        overflow = create_error(400, "prompt is too long: 214290 tokens > 200000 maximum")
        steps = (
            *[run_bash("seq 2000")] * 3,
            overflow,
            create_error(401, "Who?", when="compaction", times=9),
        )
        project.prepare(ONE_TASK, *steps, compaction={"keepRecentTokens": 100})
        project.run("run", "--provider-wait", 0, code=EXIT_ERROR)
        assert "Who?" in project.get_status()["evidence"]["text"]

    def test_update_shortens_a_retry_delay(self, project):
        process = project.prepare(ONE_TASK, create_error(429, "Retry in 2h", times=2)).start("run")
        project.wait_for_status("waiting")
        project.run("update", "--provider-wait", 1)
        project.finish(process, EXIT_ERROR)
        assert project.get_status()["status"] == "agent_error"

    def test_pause_ends_a_retry_delay(self, project):
        process = project.prepare(ONE_TASK, create_error(429, "Retry in 2h")).start("run")
        project.wait_for_status("waiting")
        project.run("pause")
        project.finish(process, EXIT_PAUSED)
        assert project.get_status()["status"] == "paused"
        assert len(project.requests) == 1

    def test_subscription_limit_is_retried_more_often_than_an_account_error(self, project):
        message = "insufficient_quota: The 5-hour quota is exhausted. It will reset at 04:09."
        process = project.prepare(ONE_TASK, create_error(429, message, times=99)).start("run")

        def has_third_retry_delay():
            return len(list_output_lines(project.read(".piloop/log"), "wait")) >= 3

        wait_until(lambda: has_third_retry_delay() or process.poll() is not None)
        assert project.get_status()["status"] == "waiting"
        project.run("pause")
        project.finish(process, EXIT_PAUSED)

    def test_account_error_without_an_http_status_blocks_no_task(self, project):
        """pi turns an unknown finish reason into an error message that has no HTTP status."""
        message = "ExpiredTokenException: The security token included in the request is expired"
        project.prepare(TWO_TASKS, {"finish_reason": message, "times": 99})
        project.run("run", "--provider-wait", 0, code=EXIT_ERROR)
        assert project.markers == [" ", " "]
        status = project.get_status()
        assert status["status"] == "agent_error"
        assert message in status["evidence"]["text"]

    def test_refusal_is_a_stall_and_is_not_retried(self, project):
        refusal = {"finish_reason": "refusal", "text": "I decline to do that.", "times": 99}
        project.prepare(ONE_TASK, refusal)
        options = "-m", "messages/model", "--max-stalls", 1, "--provider-wait", 3
        project.run("run", *options, code=EXIT_ERROR)
        assert project.get_status()["status"] == "stalled"
        assert len(project.requests) == 1

    def test_request_that_exceeds_the_iteration_timeout_is_retried(self, project):
        project.prepare(ONE_TASK, {"delay": 60})
        project.run("run", "--iteration-timeout", 5, "--max-iterations", 1)
        assert len(project.requests) == 1 + 2

    def test_unanswered_requests_do_not_count_toward_the_timeout(self, project):
        """Four requests time out after 1.5 s each, which exceeds --iteration-timeout in total."""
        settings = {"httpIdleTimeoutMs": 1500, "retry": {"baseDelayMs": 20}}
        project.prepare(ONE_TASK, {"delay": 30, "times": 4}, **settings)
        project.run("run", "--iteration-timeout", 5, "--max-iterations", 1)
        assert len(project.requests) == 4 + 2


class TestFallbackModel:
    def test_unknown_model_is_rejected(self, project):
        project.prepare().assert_rejected(
            "run", "--fallback-model", "scripted/typo-9", naming="typo-9"
        )

    def test_escalation_follows_the_repair_and_ends_with_the_task(self, project):
        project.prepare(TWO_TASKS, run_bash("touch solved", model="model"))
        output = project.run("run", *CHEAP_WITH_FALLBACK, "--check", "test -e solved")
        assert list_prompt_models(project) == ["cheap", "cheap", "model", "cheap"]
        assert list_prompt_numbers(project) == [1, 2, 1, 1]
        logged_models = [line.rpartition("/")[2] for line in list_output_lines(output, "task")]
        assert logged_models == list_prompt_models(project)
        assert "scripted/model" in project.run("report")

    def test_fail_escalates_for_the_rest_of_the_task_and_block_does_not(self, project):
        steps = decide("block"), decide("fail"), run_bash("true"), decide("continue")
        project.prepare(TWO_TASKS, *steps).run("run", *CHEAP_WITH_FALLBACK, code=EXIT_BLOCKED)
        assert list_prompt_models(project) == ["cheap", "cheap", "model", "model"]
        assert project.markers == ["BLOCKED: Summary", "x"]

    @parametrize(
        "max_stalls, expected_models", [(1, ["cheap", "model"]), (2, ["cheap", "model", "model"])]
    )
    def test_stalls_are_counted_again_after_the_escalation(
        self, project, max_stalls, expected_models
    ):
        project.prepare(ONE_TASK, decide("continue", times=99))
        project.run("run", *CHEAP_WITH_FALLBACK, "--max-stalls", max_stalls, code=EXIT_ERROR)
        assert list_prompt_models(project) == expected_models
        assert project.markers[0].startswith("BLOCKED")

    def test_fallback_may_be_the_same_model_with_more_thinking(self, project):
        options = "-m scripted/thinker --thinking low --fallback-model scripted/thinker:high"
        project.prepare(TWO_TASKS, decide("fail")).run("run", *options.split())
        levels = [request.body["reasoning_effort"] for request in list_prompt_requests(project)]
        assert levels == ["low", "high", "low"]

    def test_cost_limit_covers_both_models(self, project):
        """A call costs $0.0028 on the cheap model, and $0.014 on the fallback model."""
        project.prepare(ONE_TASK, decide("fail"), run_bash("sleep 600"))
        project.run("run", *CHEAP_WITH_FALLBACK, "--max-cost", 0.015, code=EXIT_LIMIT)
        assert [request.model for request in project.requests] == ["cheap", "model"]
        assert project.get_counter("cost") == pytest.approx(0.0168)

    def test_fallback_is_used_until_the_quota_resets(self, project):
        steps = (
            create_error(429, QUOTA_MESSAGE),
            run_bash(f"ln -s {4 * 3600} ../shift", when="Task 02"),
        )
        project.prepare(create_plan(3), *steps, retry={"enabled": True}).patch_python(SHIFTED_CLOCK)
        output = project.run("run", *CHEAP_WITH_FALLBACK, "--max-iterations", 3)
        models = [request.model for request in project.requests]
        assert models == ["cheap", "model", "model", "model", "model", "cheap", "cheap"]
        assert not list_output_lines(output, "wait")
        assert "scripted/model" in output.partition(" task ")[2]
        assert "scripted/model" in project.run("report")
        assert read_inspection_list(project) == ""

    def test_account_error_switches_the_conversation_of_a_goal(self, project):
        steps = (
            run_bash("echo Result-$((6*7))"),
            create_error(401, "Incorrect API key", model="cheap", times=99),
            decide("complete"),
        )
        project.prepare(None, *steps).run("run", *GOAL, *CHEAP_WITH_FALLBACK)
        assert project.requests[-1].model == "model"
        assert "Result-42" in project.requests[-1].text
        assert project.get_counter("iterations") == 1

    @parametrize("objective", [(), GOAL])
    @parametrize("earlier_steps", [[], [run_bash("true", model="model")]], ids=["first", "later"])
    def test_request_that_the_fallback_rejects_waits_for_the_first_model(
        self, project, objective, earlier_steps
    ):
        rate_limit = create_error(429, "Try again in 2 min", model="cheap", times=99)
        rejection = create_error(400, "Unsupported parameter", model="model", times=99)
        project.prepare(ONE_TASK, rate_limit, *earlier_steps, rejection)
        process = project.patch_python(SHIFTED_CLOCK).start("run", *objective, *CHEAP_WITH_FALLBACK)
        wait_until(lambda: " wait " in project.read(".piloop/log") or process.poll() is not None)
        failed_models = {request.model for request in project.requests}
        project.model.reply = Script()
        project.shift_clock(120)
        project.finish(process)
        assert failed_models == {"cheap", "model"}
        assert project.requests[-1].model == "cheap"
        assert project.get_counter("iterations") == 1

    def test_account_error_pauses_although_the_fallback_rejects_the_request(self, project):
        steps = create_error(401, "Incorrect API key", model="cheap"), create_error(400, "Invalid")
        project.prepare(ONE_TASK, *steps)
        project.run("run", *CHEAP_WITH_FALLBACK, "--provider-wait", 0, code=EXIT_ERROR)
        assert "Incorrect API key" in project.get_status()["evidence"]["text"]
        assert project.markers == [" "]

    def test_request_that_the_first_model_rejects_escalates(self, project):
        project.prepare(ONE_TASK, create_error(400, "Invalid")).run("run", *CHEAP_WITH_FALLBACK)
        assert list_prompt_models(project) == ["cheap", "model"]
        assert project.get_counter("iterations") == 2

    def test_loop_waits_if_both_models_are_unavailable(self, project):
        project.prepare(ONE_TASK, create_error(429, QUOTA_MESSAGE, times=2))
        process = project.patch_python(SHIFTED_CLOCK).start("run", *CHEAP_WITH_FALLBACK)
        project.wait_for_status("waiting")
        failed_models = [request.model for request in project.requests]
        project.shift_clock(4 * 3600)
        project.finish(process)
        assert failed_models == ["cheap", "model"]
        assert project.get_counter("iterations") == 1


CRASH_BEFORE_REQUEST = """pi.on("turn_start", () => {
  const fs = process.getBuiltinModule("fs");
  const message = fs.readFileSync("../armed", "utf8");
  if (message) { fs.writeSync(2, message); process.exit(1); }
});"""


class TestWatchdog:
    @parametrize("during", ["tool", "check"])
    def test_timeout_is_a_stall(self, project, during):
        steps, options, _ = BUSY_STATES[during]
        process = project.prepare(ONE_TASK, *steps).start_until_barrier(
            "run", "--max-stalls", 1, *options
        )
        project.run("update", "--iteration-timeout", 0.01)
        project.finish(process, EXIT_ERROR)
        assert "timed out" in project.markers[0]

    def test_command_gets_half_of_the_iteration_timeout(self, project):
        project.prepare(ONE_TASK, run_bash("sleep 600")).run("run", "--iteration-timeout", 8)
        assert "timed out after 4 seconds" in project.requests[1].text

    def test_tool_call_without_output_does_not_end_the_run(self, project):
        project.prepare(ONE_TASK, run_bash("sleep 1")).run("run", "--poll-interval", 0.05)
        assert len(project.prompts) == 1

    def test_git_opens_no_editor(self, project):
        project.environment["EDITOR"] = "sleep 600;"
        project.prepare_repository(run_bash("git commit --amend"), plan=ONE_TASK)
        project.run(
            "run", "--check", "git commit --amend", "--iteration-timeout", 20, "--max-iterations", 1
        )
        assert "timed out" not in project.requests[1].text
        assert project.markers == ["x"]

    def test_three_crashes_pause_with_the_error_output(self, project):
        extension = project.create_extension(CRASH_BEFORE_REQUEST)
        project.prepare().write("../armed", "Out of memory")
        output = project.run("run", "--max-stalls", 1, *extension, code=EXIT_ERROR)
        assert "Out of memory" in project.get_status()["evidence"]["text"]
        assert project.markers == [" "]
        project.write("../armed")
        project.run_next_line(output)

    def test_start_of_pi_is_retried_while_a_stale_lock_exists(self, project):
        project.write_script("../count-starts", 'echo >> ../starts; exec pi "$@"')
        (project.prepare().home / ".pi/agent/trust.json.lock").mkdir()
        project.run("run", "--pi-bin", "../count-starts")
        assert project.read("../starts").count("\n") > 1

    def test_decision_resets_the_error_count(self, project):
        steps = [create_error(400, "Bad request"), decide_continue(0)] * 2
        project.prepare(None, *steps, steps[0]).run("run", *GOAL, "--every", 0.01)
        assert project.get_counter("iterations") == 6

    @parametrize("policy, is_removed", [("cancel", False), ("deny", False), ("allow", True)])
    def test_dialog_is_answered_according_to_policy(self, project, policy, is_removed):
        project.prepare(ONE_TASK, run_bash("rm -rf build")).write("build/file")
        output = project.run(
            "run", "--dialog-policy", policy, "--", "-e", PI_EXAMPLES / "permission-gate.ts"
        )
        assert re.search(f"DIALOG .*rm -rf build.*--dialog-policy {policy}", output)
        assert (project.directory / "build").exists() != is_removed

    def test_cancelled_new_session_restarts_pi(self, project):
        project.prepare(TWO_TASKS).run("run", "--", "-e", PI_EXAMPLES / "confirm-destructive.ts")
        assert [len(request.user_messages) for request in project.requests] == [1] * 4

    def test_prompt_that_an_extension_handles_does_not_hang(self, project):
        extension = project.create_extension('pi.on("input", () => ({action: "handled"}));')
        output = project.prepare().run(
            "run", "--poll-interval", 0.2, "--max-iterations", 1, *extension, code=EXIT_LIMIT
        )
        assert " error " in output

    def test_command_timeout_above_the_iteration_timeout_is_replaced(self, project):
        project.prepare(ONE_TASK, run_bash_with_timeout("sleep 600", 120_000))
        project.run("run", "--iteration-timeout", 8, "--max-iterations", 1)
        assert "timed out after 4 seconds" in project.requests[1].text

    def test_extension_gets_a_reply_if_handling_its_request_fails(self, project):
        """The fault is a programming error in the plan guard, before a tool call."""
        project.prepare(ONE_TASK, run_bash("touch ../armed"), run_bash("cp PLAN.md ../executed"))
        project.patch_python(
            "import os\nreal_isfile = os.path.isfile\ndef isfile(path):\n"
            "    if path == 'PLAN.md' and os.path.exists('../armed'):\n"
            "        os.remove('../armed')\n        raise KeyError('Injected')\n"
            "    return real_isfile(path)\nos.path.isfile = isfile"
        )
        assert project.start("run", "--debug", "--abort-grace", "1h").wait(60) == EXIT_CRASHED
        assert "KeyError: 'Injected'" in project.get_status()["evidence"]["text"]
        assert re.search(r"> .*extension_ui_response.*block\W+true", project.read(".piloop/log"))
        assert not (project.root / "executed").exists()

    def test_tool_arguments_of_an_unexpected_type_cause_no_error(self, project):
        tool = """pi.registerTool({name: "poll", label: "", description: "Poll",
          parameters: {type: "object"}, execute: async () => ({content: []})});"""
        calls = [["poll", {"timeout": "30s", "command": [1]}], ["bash", ["ls"]], ["write", {}]]
        project.prepare(ONE_TASK, {"tools": calls}).run("run", *project.create_extension(tool))
        assert project.markers == ["x"]


class TestSignals:
    @parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_signal_interrupts_and_is_not_a_stall(self, project, number):
        project.prepare(ONE_TASK, run_bash(BARRIER))
        process = project.start_until_barrier("run", "--max-stalls", 1, *HOOK)
        process.send_signal(number)
        output = project.finish(process, 128 + number)
        assert project.markers == [" "]
        assert not project.list_hook_statuses()
        project.run("status", "--follow", code=128 + number)
        project.run_next_line(output)

    def test_second_signal_skips_the_grace_period(self, project):
        project.prepare(ONE_TASK, run_bash(BARRIER))
        process = project.start_until_barrier(
            "run", "--abort-grace", "1h", *project.inject_fault("freeze", "abort")
        )
        process.send_signal(signal.SIGINT)
        wait_until((project.root / "injected").exists)
        process.send_signal(signal.SIGINT)
        project.finish(process, EXIT_SIGINT)
        assert project.get_status()["status"] == "interrupted"
        assert not project.list_processes()

    @parametrize("script_path", [".git/hooks/pre-commit", "../bin/git"])
    def test_sigint_during_a_git_command_saves_interrupted(self, project, script_path):
        project.prepare_repository(run_bash("touch ../armed a"))
        project.write_script(
            script_path,
            f'[ ! -e ../armed ] || {{ {BARRIER}; }}; [ -z "$1" ] || exec /usr/bin/git "$@"',
        )
        process = project.start_until_barrier("run", "--commit", "--max-stalls", 1)
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.5)
        assert project.get_status()["status"] == "interrupted"
        project.release_barrier()
        project.run("resume")
        assert project.list_committed_tasks() == ["Alpha", "Beta"]

    def test_suspend_stops_pi_and_the_watchdog(self, project):
        project.prepare(
            ONE_TASK,
            {"tools": [["bash", {"command": f"echo $PPID > ../pi; {BARRIER}", "timeout": 99}]]},
        )
        process = project.start_until_barrier(
            "run", "--max-iterations", 1, "--iteration-timeout", 7
        )
        process.send_signal(signal.SIGTSTP)
        wait_until(
            lambda: (
                get_process_state(process.pid)
                == get_process_state(int(project.read("../pi")))
                == "T"
            )
        )
        project.release_barrier()
        time.sleep(7)
        assert len(project.requests) == 1
        process.send_signal(signal.SIGCONT)
        project.finish(process)

    @parametrize(
        "objective, has_nohup, code",
        [((), False, EXIT_SUCCESS), (GOAL, False, EXIT_SIGHUP), (GOAL, True, EXIT_SUCCESS)],
    )
    def test_terminal_hangup_interrupts_only_a_goal_without_nohup(
        self, project, objective, has_nohup, code
    ):
        def acquire_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGHUP, signal.SIG_IGN if has_nohup else signal.SIG_DFL)

        master, terminal = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
        project.prepare(TWO_TASKS, run_bash(BARRIER), decide_continue(0))
        process = project.start_until_barrier(
            "run", *objective, start_new_session=True, preexec_fn=acquire_terminal, **streams
        )
        os.close(terminal)
        os.close(master)
        project.release_barrier()
        project.finish(process, code)
        assert " next " in project.read(".piloop/log").splitlines()[-1]

    @parametrize("objective, code", [((), EXIT_SUCCESS), (GOAL, EXIT_SIGHUP)])
    def test_closed_stdout_pipe_interrupts_only_a_goal(self, project, objective, code):
        project.prepare(TWO_TASKS, run_bash(BARRIER), run_bash("true"), decide_continue(2))
        process = project.start_until_barrier(
            "run", *objective, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        process.stdout.close()
        project.release_barrier()
        assert process.wait(60) == code

    def test_closed_descriptor_is_not_reused(self, project):
        process = project.prepare(ONE_TASK, run_bash(BARRIER)).start_until_barrier(
            "run", preexec_fn=lambda: os.close(1)
        )
        stdout_target = os.readlink(f"/proc/{process.pid}/fd/1")
        project.release_barrier()
        project.finish(process)
        assert stdout_target == os.devnull
        assert project.get_status()["status"] == "completed"

    def test_unread_output_does_not_block(self, project):
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        project.prepare(create_plan(3)).run("run", "--debug", stdout=writer)
        assert "COMPLETED" in project.read(".piloop/log")
        assert os.get_blocking(writer)
        assert b"COMPLETED" not in os.read(reader, 1 << 20)


class TestProcesses:
    def test_only_tagged_processes_are_terminated_with_their_task(self, project):
        ignores_sigterm = DAEMON.replace("sleep 600", "sh -c 'trap \"\" TERM; sleep 600'")
        untagged = (
            "env -u PILOOP_RUN setsid sleep 600 >/dev/null 2>&1 & echo $! > ../untagged; sleep 0.2"
        )
        steps = run_bash(f"{DAEMON}; {ignores_sigterm}; {untagged}"), run_bash(BARRIER, when="Beta")
        unrelated_process = subprocess.Popen(
            ["sleep", "600"], env=project.environment | {"PILOOP_RUN": "other"}
        )
        process = project.prepare(TWO_TASKS, *steps).start_until_barrier("run", "--check", DAEMON)
        daemons = project.read("../daemons").split()
        were_alive = list(filter(is_alive, daemons))
        project.release_barrier()
        output = project.finish(process)
        survivors = set(project.list_processes())
        for pid in survivors:
            os.kill(pid, signal.SIGKILL)
        unrelated_process.wait()
        assert survivors == {unrelated_process.pid, int(project.read("../untagged"))}
        assert len(daemons) == 4
        assert not were_alive
        _, first_of_agent, second_of_agent, _ = daemons  # The check started the others.
        assert [pid for pid in daemons if f" {pid}:" in output] == [first_of_agent, second_of_agent]

    def test_background_process_runs_until_its_task_ends(self, project):
        project.prepare(ONE_TASK, run_bash(DAEMON), decide("continue"))
        project.run(
            "run",
            "--check",
            '[ -z "$PILOOP_TASK" ] || kill -0 $(cat ../daemons)',
            "--max-iterations",
            2,
        )
        assert project.markers == ["x"]
        assert not is_alive(int(project.read("../daemons")))

    def test_process_is_found_during_an_exec(self, project):
        project.write_script("again", "exec ./again")
        check = "setsid ./again >/dev/null 2>&1 & echo $! >> ../daemons; sleep 0.05"
        project.prepare(create_plan(10)).run("run", "--check", check)
        assert not any(map(is_alive, project.read("../daemons").split()))

    def test_inherited_pipes_do_not_leak_descriptors(self, project):
        """While it starts a child, piloop has six more descriptors. It closes stdin after that."""
        check = "cat; ls /proc/$PPID/fd | wc -l >> ../counts; env -u PILOOP_RUN setsid -f sleep 2"
        project.prepare(create_plan(15)).run("run", "--check", f"{check}; sleep 0.05")
        counts = list(map(int, project.read("../counts").split()))
        assert min(counts[-3:]) == min(counts[1:4])  # A concurrent save has one more file open.

    def test_next_start_terminates_orphans_but_a_copy_does_not(self, project):
        process = project.prepare(ONE_TASK, run_bash(f"{DAEMON}; {BARRIER}")).start_until_barrier(
            "run"
        )
        wait_until(lambda: project.get_counter("tokens"))
        process.kill()
        process.wait()
        project.run("status", "--follow", code=EXIT_CRASHED)
        project.shell("cp -a . ../copy")
        project.run("-C", "../copy", "stop")
        assert is_alive(int(project.read("../daemons")))
        project.run("run")
        assert project.get_counter("iterations") == 2
        assert project.get_counter("tokens") == 3000

    def test_background_process_is_terminated_without_proc(self, project):
        project.write_script("../bin/ps", 'touch "$HOME/../injected"; exec /bin/ps "$@"')
        project.prepare(ONE_TASK, run_bash(DAEMON)).patch_python(
            "import os\nreal_isdir = os.path.isdir\n"
            "os.path.isdir = lambda path: not str(path).startswith('/proc') and real_isdir(path)"
        )
        project.run("run")
        assert (project.root / "injected").exists()
        assert not is_alive(int(project.read("../daemons")))

    def test_process_group_of_the_check_is_terminated(self, project):
        project.write_script("../untagged", "echo $$ > ../pid; exec sleep 600")
        check = "env -u PILOOP_RUN ../untagged & until [ -s ../pid ]; do sleep 0.05; done"
        project.prepare().run("doctor", "--check", check)
        wait_until(lambda: not is_alive(int(project.read("../pid"))), timeout=10)


# === CLI: verification ============================================================================


class TestCheckpoints:
    def test_agent_restores_the_work_that_it_discarded(self, project):
        steps = (
            run_bash(WRITE_EARLIER_WORK, when="Alpha"),
            run_bash("git checkout -q old; echo beta >> old; git gc -q --prune=now", when="Beta"),
            decide("complete", when="Beta"),
            run_bash(BARRIER, when="Beta"),
        )
        process = project.prepare_repository(*steps).start("run", "--max-stalls", 1)
        wait_until(lambda: (project.root / "reached").exists() or process.poll() is not None)
        project.shell(find_restore_command(project.prompts[-1]))
        project.release_barrier()
        project.finish(process)
        assert project.read("old") == EARLIER_WORK
        assert list_prompt_numbers(project) == [1, 1, 2]

    @parametrize("decision", ["complete", "block"])
    def test_discarded_work_that_stays_lost_pauses_with_a_restore_command(self, project, decision):
        steps = (
            run_bash(WRITE_EARLIER_WORK, when="Task 01"),
            run_bash("git checkout -q old; echo beta >> old", when="Task 02"),
            decide(decision, when="Task 02"),
        )
        project.prepare_repository(*steps, plan=create_plan(3))
        output = project.run("run", code=EXIT_BLOCKED)
        assert project.markers[2] == " "
        project.shell(find_restore_command(project.get_status()["evidence"]["text"]))
        assert project.read("old") == EARLIER_WORK
        assert not list_output_lines(project.run_next_line(output, code=None), "warn")
        assert project.markers[2] == "x"

    def test_files_deleted_without_a_git_command_can_be_restored_at_the_end(self, project):
        steps = (
            run_bash("mkdir src; echo code > src/app.py", when="Alpha"),
            run_bash("make clean; rm -rf src", when="Beta"),
        )
        files = {"Makefile": "clean:\n\tgit clean -fq -e PLAN.md\n"}
        project.prepare_repository(*steps, files=files).write("my notes.txt", "mine")
        output = project.run("run")
        assert list_prompt_numbers(project) == [1, 1, 2]
        assert "my notes.txt" in project.prompts[-1]
        assert "restore --source=" in project.run("report")
        project.shell("cd /; " + find_restore_command(list_output_lines(output, "warn")[-1]))
        assert project.read("my notes.txt") == "mine"
        assert project.read("src/app.py") == "code\n"

    def test_ordinary_changes_to_earlier_work_cause_no_model_call(self, project):
        commands = [
            "mkdir src; for n in a b c d e; do seq -f $n%g 20 > src/$n; done; seq 5 >> old",
            "git stash -q; git stash pop -q; mv src/a src/moved",
            "mv src lib",
            "echo rewritten > lib/b; sed -i 1,3d old",
            "echo scratch >> other; git checkout -q other",
            "echo rewritten > lib/e; echo scratch >> other; git checkout -q other",
            "git add lib; git restore --staged lib",
            "touch scratch; git clean -fq scratch",
            "echo lib/c > .gitignore",
            "git checkout -qb topic; git add old lib/d; git commit -qm Agent",
            "git mv lib/d lib/renamed; git stash list; git reset -q",
            "echo '  A detail that the agent added.' >> PLAN.md",
        ]
        steps = [
            run_bash(f"set -e; {command}; echo >> ../succeeded", when=f"Task {number:02}")
            for number, command in enumerate(commands, 1)
        ]
        project.prepare_repository(*steps, plan=create_plan(len(steps)), files={"other": "text\n"})
        output = project.run("run")
        assert project.read("../succeeded") == "\n" * len(steps)
        assert list_prompt_numbers(project) == [1] * len(steps)
        assert not list_output_lines(output, "warn")

    def test_ordinary_changes_to_committed_work_cause_no_model_call(self, project):
        steps = (
            write_file("src/app.py", "code\n", when="Task 01"),
            run_bash("git mv src lib; echo more >> old", when="Task 02"),
            run_bash("rm -r lib; git stash -q; git stash pop -q", when="Task 03"),
            run_bash("echo scratch > old; git reset -q --hard; touch a.log b", when="Task 04"),
            write_file(str(project.root / "scratch.log"), "outside", when="Task 05"),
        )
        project.prepare_repository(*steps, plan=create_plan(5), files={".gitignore": "*.log\n"})
        project.shell("echo mine > old; git stash -q")
        project.run("run", "--commit", "--check", "true")
        assert list_prompt_numbers(project) == [1] * 5
        assert not project.list_backups()

    def test_index_and_branches_are_unchanged(self, project):
        describe_repository = "git log --all; git ls-files --stage; git reflog; git stash list"
        project.prepare_repository(run_bash("echo >> old; touch new"))
        project.shell("echo staged > old; git add old; echo unstaged > old; touch untracked")
        before = project.shell(describe_repository)
        project.run("run")
        assert project.shell(describe_repository) == before

    @parametrize("decision, code", [("complete", EXIT_SUCCESS), ("block", EXIT_BLOCKED)])
    def test_checkpoint_is_neither_pruned_nor_pushed(self, project, decision, code):
        project.prepare_repository(run_bash("echo new > notes"), decide(decision))
        project.write("notes", "mine")
        first_line = list_output_lines(project.run("run", code=code), "backup")[0]
        project.shell("git worktree add -q ../other; git -C ../other gc -q --prune=now; git fsck")
        project.shell(re.search("git restore .*", first_line)[0].replace("FILE", "notes"))
        assert project.read("notes") == "mine"
        assert "Alpha" in first_line
        project.shell("git init -q --bare ../remote; git push -q --mirror ../remote")
        project.shell("git -C ../remote cat-file -e $(git hash-object notes)", code=1)

    def test_reset_in_a_subdirectory_pauses_for_the_changes_outside_it(self, project):
        project.prepare_repository(run_bash("git reset -q --hard"), plan=None)
        project.shell(f"{WRITE_EARLIER_WORK}; mkdir sub; echo '- [ ] Alpha' > sub/PLAN.md")
        output = project.run("-C", "sub", "run", code=EXIT_BLOCKED)
        project.shell(find_restore_command(output))
        assert project.read("old") == EARLIER_WORK

    def test_loops_in_subdirectories_do_not_report_the_changes_of_each_other(self, project):
        files = {"a/app": "text\n", "b/app": "text\n", "b/test_app.py": "assert True\n"}
        steps = (
            run_bash(f"echo >> app; cd ..; {BARRIER}", when="Alpha"),
            decide("complete", when="Alpha"),
        )
        steps += (run_bash("echo text > app; rm test_app.py; touch new", when="Beta"),)
        project.prepare_repository(*steps, plan=None, files=files)
        project.shell(
            "echo '- [ ] Alpha' > a/PLAN.md; echo '- [ ] Beta' > b/PLAN.md; seq 5 > b/app"
        )
        process = project.start_until_barrier("-C", "a", "run")
        project.run("-C", "b", "run")
        project.release_barrier()
        assert not list_output_lines(project.finish(process), "warn")
        assert "b/" not in project.run("-C", "a", "report")

    def test_edit_outside_the_directory_during_a_checkout_is_not_a_loss(self, project):
        step = run_bash("echo final > ../other; echo >> own; git checkout -q own")
        files = {"sub/PLAN.md": ONE_TASK, "sub/own": "", "other": ""}
        project.prepare_repository(step, plan=None, files=files).write("other", "draft\n")
        project.run("-C", "sub", "run")
        assert len(project.prompts) == 1

    @parametrize(
        "steps, code",
        [
            (
                [run_bash("git -C . clean -qf first"), write_file("second", "1\n" * 20 + "b")],
                EXIT_BLOCKED,
            ),
            ([run_bash("mv first second; echo b >> second; git checkout -q old")], EXIT_SUCCESS),
            (
                [write_file("second", "1\n" * 20 + "b"), run_bash("rm first; git checkout -q old")],
                EXIT_SUCCESS,
            ),
        ],
        ids=["cleaned", "moved", "rewritten under another name"],
    )
    def test_similar_new_file_is_a_move_unless_git_clean_has_run(self, project, steps, code):
        project.prepare_repository(*steps, plan=ONE_TASK).write("first", "1\n" * 20 + "a")
        output = project.run("run", code=code)
        assert ("first" in "".join(list_output_lines(output, "warn"))) == (code == EXIT_BLOCKED)

    def test_checkpoint_keeps_source_files_and_omits_many_small_directories(self, project):
        project.prepare_repository(run_bash("touch a b c d"), plan=ONE_TASK)
        for path in [f"venv/lib/p{n}/{name}" for n in range(700) for name in "abc"]:
            project.write(path, "library")
        for number in range(5):
            project.write(f"src/{number}.py", f"code {number}")
        assert "venv/" in list_output_lines(project.run("run"), "warn")[0]
        assert is_stored_in_git(project, "src/0.py")
        assert project.get_report_tasks()[0]["files"] == ["a", "b", "c", "d"]

    def test_reopened_task_gets_no_outdated_restore_command(self, project):
        project.prepare_repository(run_bash("rm notes"), decide("block")).write("notes", "mine")
        assert "notes" in find_restore_command(project.run("run", code=EXIT_BLOCKED))
        project.run("resume", "--retry-blocked")
        assert project.requests[-1].task == "- [ ] Alpha"
        assert "restore --source" not in project.prompts[-1]

    def test_partial_restore_from_the_checkpoint_is_not_a_discarding_command(self, project):
        script = project.prepare_repository(plan=ONE_TASK).model.reply

        def restore_one_file(request):
            if request.follows_prompt and "restore --source" in request.prompt:
                return run_bash(find_restore_command(request.prompt).replace(" obsolete", ""))
            return run_bash("rm notes obsolete") if request.follows_prompt else script(request)

        project.model.reply = restore_one_file
        project.shell("echo mine > notes; echo unused > obsolete")
        project.run("run")
        assert project.read("notes") == "mine\n"
        assert project.markers == ["x"]

    def test_files_that_are_deleted_with_the_plan_are_named(self, project):
        project.prepare_repository(project.run_indirectly("git clean -qfd"), plan=None)
        for path in "specs/tasks.md", "notes.txt", ".loop-prompt.md":
            project.write(path, ONE_TASK)
        output = project.run("run", "--plan", "specs/tasks.md", code=EXIT_ERROR)
        project.shell(find_restore_command(output))
        assert project.read("notes.txt") == ONE_TASK
        assert project.read(".loop-prompt.md") == ONE_TASK
        project.run_next_line(output)

    def test_untracked_directories_over_20_mb_or_2000_files_are_omitted(self, project):
        project.prepare_repository().write("notes/todo.txt", "mine")
        project.shell("mkdir videos; truncate -s 11M videos/first; truncate -s 12M videos/second")
        project.shell("mkdir dataset; seq 2100 | split -l 1 -a 4 -d - dataset/")
        warnings = "\n".join(list_output_lines(project.run("run"), "warn"))
        assert is_stored_in_git(project, "notes/todo.txt")
        assert not is_stored_in_git(project, "videos/first")
        assert not is_stored_in_git(project, "dataset/0000")
        assert warnings.count("videos") == 1
        assert warnings.count("dataset") == 1

    def test_checkpoint_omits_secrets_ignored_files_and_other_directories(self, project):
        project.prepare_repository(plan=None, files={".gitignore": "*.db\n"})
        project.write("sub/PLAN.md", ONE_TASK)
        paths = ["sub/notes.txt", "sub/.env", "sub/user.db", "outside.txt"]
        for path in paths:
            project.write(path, f"Contents of {path}")
        project.run("-C", "sub", "run")
        assert [path for path in paths if is_stored_in_git(project, path)] == ["sub/notes.txt"]

    def test_checkpoint_that_git_cannot_write_gets_one_warning(self, project):
        project.prepare_repository().write_script(
            "../bin/git",
            'case "$*" in *write-tree*) touch "$HOME/../injected"; echo No space >&2; exit 128;;'
            ' esac; exec /usr/bin/git "$@"',
        )
        output = project.run("run")
        assert (project.root / "injected").exists()
        assert len(list_output_lines(output, "warn")) == 1
        assert list_prompt_numbers(project) == [1, 1]


class TestConfirmation:
    def test_added_requirement_is_sent_and_is_neither_a_stall_nor_the_repair(self, project):
        steps = run_bash(BARRIER), decide("complete"), *complete_task()
        project.prepare(ONE_TASK, *steps)
        process = project.start_until_barrier("run", "--check", "ls work.txt", "--max-stalls", 2)
        project.write("PLAN.md", "- [ ] Alpha\n  It must support IPv6.\n")
        project.release_barrier()
        project.finish(process)
        assert "Your task:\n- [ ] Alpha\n  It must support IPv6." in project.prompts[1]
        assert list_prompt_numbers(project) == [1, 2, 3]
        assert project.markers == ["x"]

    def test_each_change_of_the_task_during_the_check_is_sent(self, project):
        project.write_script(
            "../check",
            '[ "$PILOOP_TASK" ] || exit 0\nfor text in IPv6 TLS; do\n'
            'grep -q $text PLAN.md || { echo "  Support $text." >> PLAN.md; exit; }; done',
        )
        project.prepare().run("run", "--check", "../check", "--max-stalls", 1)
        assert list_prompt_numbers(project) == [1, 2, 3]
        assert "Support IPv6." in project.prompts[1]
        assert "Support TLS." in project.prompts[2]

    def test_remaining_stash_entry_is_reported_by_its_name(self, project):
        steps = run_bash("echo half > old; git stash -q; touch rest"), decide("complete")
        project.prepare_repository(*steps, run_bash("git stash pop"), plan=ONE_TASK)
        project.run("run", "--commit")
        assert "stash@{0}" in project.prompts[1]
        assert "restore --source" not in project.prompts[1]
        assert project.read_tree() == {"old": "half\n", "rest": ""}
        assert list_prompt_numbers(project) == [1, 2]

    @parametrize(
        "steps, prompt_count",
        [
            ([write_file("src/lib/util.py", ""), decide("complete")], 2),
            ([run_bash("cat > src/lib/util.py <<EOF\ncode\nEOF"), decide("complete")], 2),
            ([write_file("src/lib/util.py", ""), decide("continue"), *complete_task()], 3),
            ([write_file("src/lib/util.py", ""), decide("continue")], 2),
            ([write_file("src/lib/util.py", "")], 1),
        ],
        ids=["write", "cat", "confirmation after continue", "after continue", "at once"],
    )
    def test_ignored_file_that_the_agent_unignores_is_committed(self, project, steps, prompt_count):
        steps = *steps, run_bash("echo /lib/ > .gitignore")
        project.prepare_repository(*steps, plan=ONE_TASK, files={".gitignore": "lib/\n"})
        project.write("src/lib/private", "mine")
        project.run("run", "--commit")
        assert len(project.prompts) == prompt_count
        assert project.read_tree().keys() == {".gitignore", "old", "src/lib/util.py"}

    @parametrize("objective", [(), GOAL])
    @parametrize("edit, is_committed", [("true", True), ("echo hunter2 > lib/new", False)])
    def test_new_ignored_file_can_be_unignored_unless_it_changed_during_a_pause(
        self, project, objective, edit, is_committed
    ):
        steps = write_file("lib/new", "code"), decide_continue(0), overwrite_gitignore()
        project.prepare_repository(*steps, plan=ONE_TASK, files={".gitignore": "lib/\n"})
        project.run("run", *objective, "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell(edit)
        project.run("resume", "--max-iterations", 2)
        assert ("lib/new" in project.read_tree()) == is_committed

    def test_ignored_file_of_a_goal_is_excluded_again_after_a_commit(self, project):
        steps = write_file("lib/new", "key:"), decide("complete"), run_bash("touch main")
        steps += decide_continue(9999), overwrite_gitignore()
        project.prepare_repository(*steps, plan=None, files={".gitignore": "lib/\n"})
        process = project.start("run", *GOAL, "--commit")
        project.wait_for_status("waiting")
        project.write("lib/new", "key: hunter2")
        project.run("steer", "Go")
        assert "lib" in list_output_lines(project.finish(process), "warn")[-1]
        assert project.read_tree().keys() == {".gitignore", "old", "main"}

    def test_other_files_in_the_directory_of_a_new_ignored_file_can_be_unignored(self, project):
        steps = write_file("src/lib/util.py", ""), run_bash("touch src/lib/__init__.py")
        steps += decide("complete"), run_bash("echo /lib/ > .gitignore")
        project.prepare_repository(*steps, plan=ONE_TASK, files={".gitignore": "lib/\n"})
        project.run("run", "--commit")
        assert "src/lib/__init__.py" in project.read_tree()

    def test_overwritten_or_redirected_ignored_file_needs_no_confirmation(self, project):
        steps = write_file("a.log", "new"), run_bash("cat > a.log </dev/null; cat old > b.log")
        project.prepare_repository(*steps, plan=ONE_TASK, files={".gitignore": "*.log\n"})
        project.write("a.log")
        project.run("run", "--commit")
        assert len(project.prompts) == 1

    @parametrize("decision, code", [("complete", EXIT_SUCCESS), ("block", EXIT_BLOCKED)])
    def test_ignored_file_of_an_earlier_task_is_excluded_again(self, project, decision, code):
        steps = write_file("config/secrets.yml", "key:"), decide("complete"), decide(decision)
        steps += (overwrite_gitignore(when="Beta"),)
        project.prepare_repository(*steps, files={".gitignore": "secrets.yml\n"})
        process = project.start_until_barrier(
            "run", "--commit", "--check", f'[ "$PILOOP_TASK" != Beta ] || {{ {BARRIER}; }}'
        )
        project.write("config/secrets.yml", "key: hunter2")
        project.release_barrier()
        project.finish(process, code)
        assert project.read_tree()[".gitignore"] == "other\n"
        assert "hunter2" not in project.shell("git log --all -p")

    def test_observation_is_sent_once_and_then_goes_into_the_report(self, project):
        project.prepare_repository(
            write_file("lib/util.py", "code\n"), plan=ONE_TASK, files={".gitignore": "lib/\n"}
        )
        project.run("run", "--commit")
        assert list_prompt_numbers(project) == [1, 2]
        assert "lib/util.py" not in project.read_tree()
        assert "lib/util.py" in project.run("report")


class TestCheck:
    @parametrize("claim", [complete_task(), (run_bash(MARK_FIRST_DONE), NO_DECISION)])
    def test_failed_check_leaves_the_task_open(self, project, claim):
        check = 'echo "$PILOOP_TASK" >> ../checked; seq 9000; ls ok 2>&1'
        project.prepare(ONE_TASK, *claim).run(
            "run", "--check", check, "--max-iterations", 1, code=EXIT_LIMIT
        )
        assert project.read("PLAN.md") == ONE_TASK
        assert "cannot access 'ok'" in project.prompts[0]
        project.prepare(None, run_bash("touch ok")).run("resume", "--max-iterations", 2)
        assert "9000\nls: cannot access" in project.prompts[0]
        assert len(project.prompts[0]) < 9000
        assert project.read("../checked") == "\nAlpha\nAlpha\n"

    def test_failure_of_a_replaced_check_is_not_sent(self, project):
        project.prepare(TWO_TASKS, run_bash(BARRIER), decide("complete"), decide("block"))
        process = project.start_until_barrier("run", "--check", "echo Old-$((6*7)); false")
        project.run("update", "--check", '[ "$PILOOP_TASK" = Beta ]')
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert ["Old-42" in prompt for prompt in project.prompts] == [True, False, False]

    def test_plan_that_the_first_check_deletes_has_a_copy(self, project):
        project.prepare_repository()
        output = project.run("run", "--check", "git clean -qfdx", code=EXIT_ERROR)
        project.run("update", "--check", "true")
        project.run_next_line(output)
        assert project.markers == ["x", "x"]

    def test_failure_is_sent_only_to_its_own_task(self, project):
        check = '[ "$PILOOP_TASK" != Alpha ] || { echo Wrong $((6*7)); false; }'
        project.prepare(TWO_TASKS).run("run", "--check", check, code=EXIT_ERROR)
        assert ["Wrong 42" in prompt for prompt in project.prompts] == [False, True, True, False]

    @parametrize("claim", [(), (run_bash(MARK_FIRST_DONE), NO_DECISION)])
    def test_completion_interrupted_by_a_crash_is_discarded(self, project, claim):
        project.prepare(ONE_TASK, *claim).kill_at_barrier(
            "run", "--check", TASK_BARRIER, "--max-iterations", 1
        )
        assert project.markers == [" "]
        project.release_barrier()
        project.run_next_line(project.run("run", code=EXIT_LIMIT))
        assert len(project.requests) == 4

    @parametrize("source", ["check", "hook"])
    def test_secret_in_the_output_does_not_leak(self, project, source):
        project.prepare_repository(files={"PLAN.md": ONE_TASK}, plan=None)
        project.write_script(".git/hooks/pre-commit", "echo token-$((6*7)); false")
        options = ["--check", ".git/hooks/pre-commit"] if source == "check" else []
        project.run("run", "--commit", *options, *HOOK, code=EXIT_ERROR)
        assert "token-42" in project.prompts[1]
        public = [project.read("PLAN.md"), project.shell("git log --all -p"), project.run("report")]
        public += [project.read("../hook.jsonl"), project.get_report_tasks()[0]["summary"]]
        assert "token-42" not in "".join(public)

    @parametrize(
        "step",
        [
            decide("complete"),
            run_bash_with_timeout("sleep 600 # token-42", 8),
            run_bash("echo token-42", times=13),
        ],
        ids=["check", "timeout", "repetition"],
    )
    def test_report_names_a_file_with_the_failure_of_each_task(self, project, step):
        project.prepare(TWO_TASKS, run_bash("sleep 1"), step)
        project.write_script(
            "../check",
            "case $PILOOP_TASK in A*) echo token-42;; B*) echo Other;; *) exit;; esac; false",
        )
        options = "--check", "../check", "--max-stalls", 1, "--iteration-timeout", 8
        project.run("run", *options, code=EXIT_ERROR)
        report = project.run("report")
        first_path, second_path = re.findall(r"\.piloop/\S+", report)
        assert "token-42" in project.read(first_path)
        assert "Other" in project.read(second_path)
        assert "token-42" not in report

    def test_command_line_of_a_background_process_is_not_in_the_report(self, project):
        project.prepare(None, run_bash(DAEMON), decide("complete", times=2)).run("run", *GOAL)
        assert "background processes" in read_inspection_list(project)
        assert "sleep 600" not in project.run("report")

    def test_check_that_runs_git_clean_causes_no_error(self, project):
        steps = [run_bash("echo >> old"), decide("complete")] * 5
        project.prepare_repository(*steps, plan=None, files={"PLAN.md": create_plan(5)})
        output = project.run("run", "--check", "git clean -qfdx", "--max-iterations", 5)
        assert output == project.read(".piloop/log")

    def test_recursive_search_does_not_find_the_stored_data(self, project):
        check = "! find . -name .git -prune -o -type f -print | grep piloop"
        project.prepare_repository().run("run", "--check", check, "--commit", "--max-stalls", 1)
        assert project.markers == ["x", "x"]

    def test_rejection_names_a_file_with_the_last_8_mb_of_the_output(self, project):
        check = '[ -z "$PILOOP_TASK" ] || { seq 1500000; echo Cause-$((6*7)); seq 9000; false; }'
        project.prepare(ONE_TASK, *complete_task(), run_bash("cp .piloop/output.log ../seen"))
        project.run("run", "--check", check, "--max-iterations", 2, code=EXIT_LIMIT)
        assert ".piloop/output.log" in project.prompts[1]
        assert "Cause-42" not in project.prompts[1]
        assert "Cause-42" in project.read("../seen")
        assert 7_000_000 < len(project.read("../seen")) <= 8 << 20


class TestReview:
    @parametrize("objective", [(), GOAL])
    def test_review_rejects_and_then_accepts(self, project, objective):
        steps = (
            *complete_task("My claim", evidence="My proof"),
            *create_review_steps("fail", "A test is skipped"),
        )
        project.prepare_repository(*steps, plan=ONE_TASK).run("run", "--review", *objective)
        _, first_review, retry, second_review = [
            item for item in project.requests if item.follows_prompt
        ]
        assert first_review.tools == {"read", "bash", "loop_decision"}
        assert "edit" in retry.tools
        for expected in "My claim", "My proof", GOAL[1] if objective else "Alpha":
            assert expected in first_review.prompt
        assert "A test is skipped" in retry.prompt
        assert "A test is skipped" in second_review.prompt
        assert len(retry.user_messages) == 2
        assert len(second_review.user_messages) == 1
        assert (
            project.shell(re.search(r"git diff \w+ \w+", second_review.prompt)[0] + " --name-only")
            == "work.txt\n"
        )
        counters = project.get_status()["counters"]
        assert (counters["tokens"], counters["cost"]) == project.get_session_usage()

    def test_review_model_leaves_the_agent_and_the_settings_unchanged(self, project):
        settings = project.prepare(TWO_TASKS).read("../home/.pi/agent/settings.json")
        project.run("run", "--review-model", "scripted/free", "--thinking", "high", "--approve")
        assert [request.body["model"] for request in project.requests[::2]] == ["model", "free"] * 2
        assert project.read("../home/.pi/agent/settings.json") == settings

    @parametrize("decision", ["continue", "block"])
    def test_review_accepts_only_with_a_complete_decision(self, project, decision):
        project.prepare(ONE_TASK, *create_review_steps(decision)).run(
            "run", "--review", "--max-stalls", 1, code=EXIT_ERROR
        )
        assert "review" in project.markers[0]

    @parametrize(
        "step, code",
        [
            (NO_DECISION | {"times": 4}, EXIT_SUCCESS),
            (NO_DECISION | {"times": 6}, EXIT_ERROR),
            (decide("complete", times=99), EXIT_ERROR),
            (run_bash(KILL_PI), EXIT_SUCCESS),
        ],
    )
    def test_review_without_a_decision_is_repeated_without_a_new_iteration(
        self, project, step, code
    ):
        project.prepare(ONE_TASK, step | {"when": "review"}).run("run", "--review", code=code)
        status = project.get_status()
        assert status["status"] == ("protocol_error" if code else "completed")
        assert status["counters"]["iterations"] == 1
        assert project.markers == [" " if code else "x"]

    def test_failed_check_skips_the_review(self, project):
        project.prepare().run(
            "run", "--review", "--check", "false", "--max-stalls", 1, code=EXIT_ERROR
        )
        assert not any(request.is_review for request in project.requests)

    @parametrize(
        "command, check_count, code", [("true", 2, EXIT_SUCCESS), ("touch broken", 3, EXIT_LIMIT)]
    )
    def test_check_runs_again_if_the_reviewer_changed_a_file(
        self, project, command, check_count, code
    ):
        project.prepare_repository(*create_review_steps("complete", command=command), plan=ONE_TASK)
        project.run(
            "run",
            "--review",
            "--check",
            "echo >> ../checks; ! ls broken",
            "--max-iterations",
            1,
            code=code,
        )
        assert project.read("../checks").count("\n") == check_count

    @parametrize("decision", ["complete", "fail"])
    def test_changes_of_the_reviewer_are_rolled_back(self, project, decision):
        project.prepare_repository(
            *create_review_steps(decision, command="echo 1 | tee scratch old"), plan=ONE_TASK
        )
        project.run("run", "--review", "--commit")
        assert project.read_tree().keys() == {"old", "work.txt"}
        assert project.read("old") == "old\n"
        assert "scratch" in project.read_tree(*project.list_backups())

    def test_commit_of_the_user_during_the_review_stays(self, project):
        project.prepare_repository(run_bash(BARRIER, when="review"), plan=ONE_TASK)
        process = project.start_until_barrier("run", "--review", "--commit")
        project.shell("touch mine; git add mine; git commit -qm User")
        project.release_barrier()
        project.finish(process)
        assert project.read_tree().keys() == {"old", "mine", "work.txt"}

    def test_nested_repository_does_not_prevent_a_review(self, project):
        project.prepare_repository(run_bash("git init -q app; touch app/a")).run("run", "--review")
        assert any(request.is_review for request in project.requests)
        assert project.markers == ["x", "x"]

    def test_review_diff_has_the_files_that_the_user_restored_during_a_pause(self, project):
        project.prepare_repository(run_bash("touch early"), decide("block"), plan=ONE_TASK)
        project.run("run", "--review", "--commit", code=EXIT_BLOCKED)
        project.shell("git cherry-pick -n piloop/alpha")
        project.run("resume", "--retry-blocked")
        command = re.search(r"git diff \w+ \w+", project.prompts[-1])[0]
        assert project.shell(f"{command} --name-only").split() == ["early", "work.txt"]

    def test_reviewer_gets_no_pending_note_and_cannot_edit_the_plan(self, project):
        project.prepare(
            TWO_TASKS, run_bash(MARK_ALL_DONE, when="review"), run_bash(BARRIER, when="review")
        )
        process = project.start_until_barrier("run", "--review")
        project.run("steer", "Use tabs")
        project.release_barrier()
        project.finish(process)
        assert ["Use tabs" in prompt for prompt in project.prompts] == [False, False, True, True]

    def test_reviewer_gets_the_notes_the_blocked_tasks_the_plan_and_the_check(self, project):
        project.prepare(TWO_TASKS, decide("block"), run_bash(BARRIER))
        process = project.start_until_barrier("run", "--review", "--check", "true unit-tests")
        project.run("steer", "Use port 8080")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        review = project.requests[-1]
        assert review.is_review
        for expected in "Use port 8080", "Alpha", "PLAN.md", "true unit-tests":
            assert expected in review.prompt

    def test_review_that_loses_the_changes_does_not_accept(self, project):
        project.prepare_repository(
            *create_review_steps("complete", command="rm work.txt"), plan=ONE_TASK
        )
        project.run("run", "--review", "--max-iterations", 1, code=EXIT_LIMIT)
        assert project.markers == [" "]


# It records the key that git asks `gpg -bsau KEY` or `ssh-keygen -Y sign -n git -f FILE` for.
FAKE_SIGNER = """if [ "$1" = -Y ]; then
  echo "$(cat "$6")" >> ../keys; for last; do :; done; echo Signature > "$last.sig"
else
  echo "$3" >> ../keys; cat >/dev/null; printf '\\n[GNUPG:] SIG_CREATED \\n' >&2; echo Signature
fi"""
ACCEPTED_TREE = {"old": "old\n", "work.txt": "step\n"}
CONFLICT = (
    "git switch -qc side; echo a > old; git commit -qam a; git switch -q -; echo b > old;"
    " git commit -qam b; git {} side"
)


class TestCommit:
    def test_untracked_plan_and_prompt_are_not_committed(self, project):
        task = "# Alpha " + "word " * 30 + "end"
        project.prepare_repository(
            run_bash("touch a; git add -A"), plan=f"- [ ] {task}\n- [ ] Beta\n"
        )
        project.model.reply.steps += Script(decide("block", when="Beta")).steps
        project.write(".loop-prompt.md", "{{TASK}}")
        project.run("run", "--commit", code=EXIT_BLOCKED)
        project.run("resume", "--retry-blocked")
        assert project.list_committed_tasks() == [task, "Beta"]
        assert max(map(len, project.shell("git log --format=%B").splitlines())) <= 72
        assert project.shell("git status -s") == "?? .loop-prompt.md\n?? PLAN.md\n"

    def test_plan_outside_the_repository_is_marked(self, project):
        project.prepare_repository(run_bash("touch a"), decide("block"), plan=None)
        project.write("../plan.md", TWO_TASKS)
        project.run("run", "--plan", "../plan.md", "--commit", code=EXIT_BLOCKED)
        assert project.read("../plan.md") == "- [BLOCKED: Summary] Alpha\n- [x] Beta\n"
        assert project.list_committed_tasks() == ["Beta"]

    def test_tracked_plan_is_committed_with_its_markers(self, project):
        project.prepare_repository(
            run_bash("touch a"), decide("block"), files={"PLAN.md": ONE_TASK}
        )
        project.write_script(".git/hooks/pre-commit", "echo >> ../hook-runs")
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.list_committed_tasks() == ["BLOCKED: Alpha", "Beta"]
        assert not project.shell("git status -s")
        assert project.read_tree("HEAD~")["PLAN.md"] == "- [BLOCKED: Summary] Alpha\n- [ ] Beta\n"
        assert project.read("../hook-runs") == "\n"
        project.shell("git cherry-pick -n piloop/alpha; test -e a")

    def test_commit_requires_a_clean_work_tree_an_identity_and_a_key(self, project):
        project.prepare_repository().write("stray", "text")
        project.assert_rejected("run", "--commit", naming="stray")
        project.shell("rm stray; git config commit.gpgsign true; git config gpg.program false")
        project.assert_rejected("run", "--commit", naming="sign")
        project.shell(
            "git config commit.gpgsign false; git config user.useConfigOnly true;"
            " git config --global --unset user.email"
        )
        project.assert_rejected("run", "--commit", naming="user.email")
        project.environment["GIT_TEST_ASSUME_DIFFERENT_OWNER"] = "1"
        project.assert_rejected("run", "--commit", naming="safe.directory")

    def test_ignored_project_directory_is_rejected(self, project):
        project.prepare_repository(files={".gitignore": "sub\n"}, plan=None).write(
            "sub/PLAN.md", ONE_TASK
        )
        project.assert_rejected("-C", "sub", "run", "--commit", naming="ignores")

    def test_two_loops_cannot_commit_in_one_work_tree(self, project):
        process = project.prepare_repository(run_bash(BARRIER)).start_until_barrier(
            "run", "--commit"
        )
        project.write("sub/PLAN.md", ONE_TASK)
        assert "Another loop" in project.run("-C", "sub", "run", "--commit", code=EXIT_USAGE)
        project.release_barrier()
        project.finish(process)

    @parametrize(
        "command",
        [
            "{} > run.log",
            "{} > run.log 2> errors.log",
            "set -o pipefail; {} 2>&1 | tee out.txt",
            "{} --log logs.txt",
            "nohup {} > nohup.out",
            "{} --session-dir sessions",
        ],
    )
    def test_own_output_is_never_committed(self, project, command):
        project.prepare_repository(decide("block", when="Beta"), plan=create_plan(1) + TWO_TASKS)
        project.shell(command.format(f"{PILOOP} run --commit --max-iterations 1"), EXIT_LIMIT)
        project.shell("rm -f errors.log")
        project.run("resume", "--max-iterations", 9, code=EXIT_BLOCKED)
        assert set(project.shell("git log --all --format= --name-only").split()) == {
            "old",
            "work.txt",
        }

    @parametrize("decision, code", [("complete", EXIT_SUCCESS), ("block", EXIT_BLOCKED)])
    def test_excluded_files_are_neither_committed_nor_rolled_back(self, project, decision, code):
        excluded = (
            ".env .env.local a.pem id_rsa .netrc node_modules/m.js x/__pycache__/m.pyc data/rows"
        )
        work = f"mkdir -p node_modules x/__pycache__; touch {excluded} .env.example"
        work += "; truncate -s 51M big"
        work += "; echo other > .gitignore; git mv test.pem moved.pem; git add .env data"
        files = {".gitignore": "data\n", "test.pem": "fixture"}
        project.prepare_repository(
            run_bash(work), decide(decision), plan=ONE_TASK, files=files
        ).write("data/rows")
        output = project.run("run", "--commit", code=code)
        tree = project.read_tree("piloop/alpha" if code else "HEAD")
        assert tree.keys() == {"old", ".env.example", ".gitignore", "moved.pem"}
        project.shell(f"ls {excluded} big; git diff --cached --quiet")
        warnings = "".join(re.findall(r" warn .*", output))
        assert warnings.count("node_modules") == 1
        assert warnings.count("id_rsa") == 2

    def test_file_that_the_user_staged_is_committed(self, project):
        project.prepare_repository(run_bash("touch a.pem b.pem; git add a.pem"), decide("continue"))
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("git add b.pem")
        project.run("resume", "--max-iterations", 9)
        assert project.read_tree().keys() == {"old", "work.txt", "b.pem"}

    def test_file_that_the_agent_staged_stays_excluded_for_later_tasks(self, project):
        project.prepare_repository(run_bash("echo key > .env; git add -A"), decide("continue"))
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell(MARK_FIRST_DONE)
        project.run("resume", "--max-iterations", 9)
        assert project.read_tree() == ACCEPTED_TREE

    @parametrize(
        "command", [COMMIT_ALL, 'git add -A; git -c user.name="A B" commit -qm A', "../commit"]
    )
    def test_commit_of_the_agent_with_a_secret_is_rejected(self, project, command):
        project.write_script("../commit", COMMIT_ALL)
        steps = (
            run_bash(f"echo key > .env; {command}"),
            decide("complete"),
            run_bash("git reset -q HEAD~"),
        )
        project.prepare_repository(*steps, plan=ONE_TASK).run("run", "--commit")
        assert ".env" in project.prompts[1]
        assert ".env" not in project.shell("git log --name-only")

    def test_formatter_hook_causes_no_model_call(self, project):
        project.prepare_repository(plan=ONE_TASK).write_script(
            ".git/hooks/pre-commit", "grep -q tidy work.txt || { echo tidy >> work.txt; exit 1; }"
        )
        project.run("run", "--commit")
        assert project.read_tree()["work.txt"] == "step\ntidy\n"
        assert len(project.requests) == 2
        assert not project.shell("git status -s -uno")

    def test_briefly_held_index_lock_causes_no_model_call(self, project):
        hold_lock = run_bash(
            "touch a .git/index.lock; (sleep 1; rm .git/index.lock) >/dev/null 2>&1 &"
        )
        project.prepare_repository(hold_lock, plan=ONE_TASK).run("run", "--commit")
        assert "a" in project.read_tree()
        assert len(project.requests) == 2

    @parametrize(
        "command",
        [
            "echo junk > .git/index",
            "touch a; git config commit.gpgsign true; git config gpg.program false",
        ],
    )
    def test_git_failure_that_the_work_did_not_cause_pauses(self, project, command):
        project.prepare_repository(run_bash(command)).run("run", "--commit", code=EXIT_BLOCKED)
        assert project.markers == [" ", " "]
        assert len(project.requests) == 2

    @parametrize("hook_command", ["exit 1", f"env -u PILOOP_RUN {PILOOP} stop; sleep 600"])
    def test_failed_commit_leaves_no_done_marker(self, project, hook_command):
        project.prepare_repository(files={"PLAN.md": ONE_TASK}, plan=None)
        project.write_script(".git/hooks/pre-commit", hook_command)
        project.run(
            "run",
            "--commit",
            "--max-iterations",
            1,
            code=EXIT_LIMIT if "exit" in hook_command else EXIT_STOPPED,
        )
        assert project.shell("git show :PLAN.md") == ONE_TASK
        assert project.read("PLAN.md") == ONE_TASK

    @parametrize("hook, prompt_count", [("pre-commit", 2), ("post-commit", 1)])
    def test_crash_during_a_commit_neither_skips_nor_duplicates_it(
        self, project, hook, prompt_count
    ):
        project.prepare_repository(plan=ONE_TASK).write_script(f".git/hooks/{hook}", BARRIER)
        project.kill_at_barrier("run", "--commit")
        project.shell(f"rm .git/hooks/{hook}; echo edited > old; git commit -qm User old")
        project.run("resume")
        assert sorted(project.list_committed_tasks()) == ["Alpha", "User"]
        assert len(project.prompts) == prompt_count

    @parametrize(
        "command, repair",
        [
            (CONFLICT.format("merge") + "; git add old", "git merge --abort"),
            (CONFLICT.format("rebase"), "git rebase --abort"),
            (CONFLICT.format("cherry-pick") + "; git add old", "git cherry-pick --abort"),
            (CONFLICT.format("cherry-pick -n"), "git checkout HEAD old"),
            ("git switch -q --detach", "git switch -q -"),
            ("git switch -qc piloop/old", "git switch -q -"),
            ("git commit -q --amend -m Rewritten", ""),
            (f"echo key > .env; {COMMIT_ALL}", ""),
            ("git init -q inner; touch inner/a", ""),
        ],
        ids="merge rebase cherry-pick unmerged detached backup amend secret nested".split(),
    )
    def test_unsafe_git_state_rejects_and_then_pauses(self, project, command, repair):
        project.prepare_repository(run_bash(command), decide("complete"), decide("block"))
        output = project.run("run", "--commit", code=EXIT_BLOCKED)
        assert len(project.prompts) == 2
        assert project.get_report_tasks()[0]["refusals"]
        if repair == "git merge --abort":  # `resume` does not accept an unfinished operation.
            project.run("resume", code=EXIT_BLOCKED)
            assert len(project.prompts) == 2
        project.shell(repair)
        project.run_next_line(output, code=EXIT_BLOCKED)
        assert project.list_committed_tasks()[-1] == "Beta"
        assert not project.shell("git status -s -uno")

    def test_changes_in_a_submodule_reject(self, project):
        create = "git init -q in; git -C in commit -qm S --allow-empty"
        steps = run_bash(f"{create}; {COMMIT_ALL}"), decide("complete")
        steps += (
            run_bash("git rm -q --cached in; git submodule -q add ./in in; touch in/work"),
            decide("complete"),
        )
        project.prepare_repository(*steps, run_bash("rm in/work"), plan=ONE_TASK).run(
            "run", "--commit"
        )
        assert len(project.get_report_tasks()[0]["refusals"]) == 2

    def test_branch_switch_is_followed(self, project):
        output = project.prepare_repository(run_bash("git switch -qc topic; touch a")).run(
            "run", "--commit"
        )
        assert re.search(" warn .*topic", output)
        assert project.list_committed_tasks() == [
            "Alpha",
            "Beta",
        ]

    def test_head_that_the_user_detached_is_accepted(self, project):
        project.prepare_repository().shell("git switch -q --detach")
        project.run("run", "--commit")
        assert project.list_committed_tasks() == ["Alpha", "Beta"]

    def test_goal_commits_each_iteration_that_passes_the_check(self, project):
        steps = run_bash("touch a"), decide("continue", "Add a"), decide("continue", "Wait")
        steps += run_bash("touch b broken"), decide("continue", "Add b"), run_bash("rm broken")
        project.prepare_repository(*steps, decide("complete", "Repair b"), plan=None)
        project.run(
            "run", *GOAL, "--commit", "--every", 0.01, "--check", "! ls broken", "--max-stalls", 1
        )
        assert project.list_subjects() == ["Add a", "Repair b"]
        assert "check failed" in project.prompts[3]
        assert project.read_tree().keys() == {"old", "a", "b"}
        report = project.run("report")
        assert all(text in report for text in ["Add a", "Wait", "Repair b"])
        assert project.shell("git rev-list --count " + re.search(r"\w+\.\.\w+", report)[0]) == "2\n"

    def test_resume_accepts_the_unsafe_git_state_of_a_goal(self, project):
        project.prepare_repository(run_bash("git commit -q --amend -m Rewritten"), plan=None)
        project.run_next_line(
            project.run("run", *GOAL, "--commit", "--max-stalls", 1, code=EXIT_BLOCKED)
        )
        assert project.get_status()["status"] == "completed"
        assert project.shell("git log --reverse --format=%s").splitlines()[0] == "Rewritten"

    def test_blocked_goal_keeps_its_changes_and_commits_no_untracked_plan(self, project):
        project.prepare_repository(run_bash("touch a"), decide("block"))
        project.run_next_line(project.run("run", *GOAL, "--commit", code=EXIT_BLOCKED))
        assert project.read_tree().keys() == {"old", "a", "work.txt"}
        assert not project.list_backups()

    def test_message_is_the_summary_with_a_task_trailer(self, project):
        steps = (
            run_bash("touch a"),
            decide("complete", "docs: explain retries\n\nUsers asked.", evidence="token-42"),
            run_bash("touch b"),
            decide("complete", "Extend " + "paragraph " * 12),
        )
        project.prepare_repository(*steps).run("run", "--commit")
        message = project.shell("git log -1 --format=%B HEAD~").strip()
        assert message == "docs: explain retries\n\nUsers asked.\n\nTask: Alpha"
        subject = project.list_subjects()[1]
        assert len(subject) <= 72
        assert re.fullmatch(r"Extend( paragraph)+\W*", subject)

    def test_message_that_a_hook_rejects_goes_back_to_the_agent(self, project):
        steps = run_bash("touch a"), decide("complete", "Explain retries")
        steps += (decide("complete", "docs: explain retries"),)
        project.prepare_repository(*steps, plan=ONE_TASK).write_script(
            ".git/hooks/commit-msg", "grep -qE '^(feat|docs): ' $1 || { echo type-empty; false; }"
        )
        project.run("run", "--commit")
        assert project.list_subjects() == ["docs: explain retries"]
        assert "type-empty" in project.prompts[1]
        assert list_prompt_numbers(project) == [1, 2]

    def test_hook_that_fails_without_changing_a_file_is_not_repeated(self, project):
        project.prepare_repository(plan=ONE_TASK).write_script(
            ".git/hooks/pre-commit", "[ -e ../cache ] || { touch ../cache; false; }"
        )
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        assert (project.root / "cache").exists()
        assert project.list_subjects() == []

    @parametrize(
        "command, decision, code",
        [
            ("mkdir etc; mv config/local.yml etc", "complete", EXIT_SUCCESS),
            ("git mv config etc; sed -i s/config/etc/ etc/*", "complete", EXIT_SUCCESS),
            ("git mv config etc", "block", EXIT_BLOCKED),
        ],
    )
    def test_ignored_file_stays_excluded_after_a_move(self, project, command, decision, code):
        files = {".gitignore": "config/local.yml\n", "config/app.yml": "public"}
        steps = run_bash(command), decide(decision)
        project.prepare_repository(*steps, files=files).write("config/local.yml", "password")
        project.run("run", "--commit", code=code)
        assert not is_stored_in_git(project, "$(find . -name local.yml)")
        assert [path.read_text() for path in project.directory.rglob("local.yml")] == ["password"]

    @parametrize(
        "move",
        [
            "mv shop store",
            "git mv shop store; git commit -qm Agent",
            "mkdir store; git mv shop store/shop",
        ],
    )
    def test_ignored_file_stays_excluded_if_its_package_is_moved_and_edited(self, project, move):
        files = {".gitignore": "/shop/conf/local.py\n", "shop/app.py": "import shop\n"}
        step = run_bash(f"{move}; sed -i s/shop/store/ $(find store -name '*.py')")
        project.prepare_repository(step, files=files).write("shop/conf/local.py", "shop hunter2")
        project.run("run", "--commit")
        assert "import store" in project.shell("git log -p")
        assert "hunter2" not in project.shell("git log -p")

    @parametrize(
        "ignored_path, command, new_path",
        [
            (".pytest_cache/README.md", "rm -rf .pytest_cache", "README.md"),
            (".pytest_cache/README.md", "rm -rf .pytest_cache old", "docs/README.md"),
            ("package/lib/index.js", "rm -rf package", "app/lib/main.js"),
            ("package/lib/index.js", "rm -rf package; mkdir app; touch app/index.ts", "app/lib/a"),
        ],
    )
    def test_new_file_with_the_name_of_a_deleted_ignored_one_is_committed(
        self, project, ignored_path, command, new_path
    ):
        files = {"package/.gitignore": "lib\n", "package/index.ts": "code"}
        steps = run_bash(command), write_file(new_path, "new")
        project.prepare_repository(*steps, plan=ONE_TASK, files=files).write(ignored_path, "text")
        project.write(".pytest_cache/.gitignore", "*\n")
        project.run("run", "--commit")
        assert new_path in project.read_tree()

    def test_ignored_file_stays_excluded_if_its_package_is_split(self, project):
        files = {f"shop/{name}.py": name for name in "abcde"} | {".gitignore": "/shop/local.py\n"}
        split = "mkdir config; mv shop/[ab].py shop/local.py config; mv shop store"
        project.prepare_repository(run_bash(f"{split}; sed -i s/shop/store/ config/*"), files=files)
        project.write("shop/local.py", "shop hunter2")
        project.run("run", "--commit")
        assert "config/a.py" in project.read_tree()
        assert "hunter2" not in project.shell("git log -p")

    def test_directory_that_the_user_unignored_and_committed_is_not_excluded(self, project):
        step = run_bash("touch lib/new", when="Beta")
        project.prepare_repository(step, files={".gitignore": "lib\n"}).write("lib/a")
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("echo > .gitignore; git add .gitignore lib; git commit -qm User")
        project.run("resume", "--max-iterations", 2)
        assert "lib/new" in project.read_tree()

    def test_output_of_the_check_stays_excluded_after_a_rebuild_and_a_resume(self, project):
        step = overwrite_gitignore(when="Task 02")
        project.prepare_repository(step, plan=create_plan(3), files={".gitignore": "dist\n"})
        check = '[ -z "$PILOOP_TASK" ] || { rm -rf dist; mkdir dist; date > dist/app; }'
        project.run("run", "--commit", "--check", check, "--max-iterations", 2, code=EXIT_LIMIT)
        project.run("resume", "--max-iterations", 3)
        assert project.read_tree().keys() == {".gitignore", "old", "work.txt"}

    def test_exclusions_apply_to_what_the_agent_has_staged(self, project):
        work = "mkdir src; truncate -s 51M big; touch src/.env; mv ca.pem local.yml src; git add -A"
        files = {".gitignore": "/local.yml\n", "ca.pem": "certificate"}
        project.prepare_repository(run_bash(work), plan=ONE_TASK, files=files).write(
            "local.yml", "a"
        )
        project.run("run", "--commit")
        assert project.read_tree().keys() == {".gitignore", "old", "src/ca.pem"}

    def test_merge_that_adds_a_secret_file_is_accepted(self, project):
        project.prepare_repository(run_bash("git merge -q --no-ff side"), plan=ONE_TASK)
        project.shell("git switch -qc side; touch .npmrc; git add .npmrc; git commit -qm User")
        project.shell("git switch -q main")
        project.run("run", "--commit", "--max-iterations", 1)
        assert ".npmrc" in project.read_tree()

    @parametrize(
        "command, expected_subjects",
        [("true", []), ("echo >> old; git commit -qam 'Did it'", ["Did it"])],
    )
    def test_no_empty_commit_is_made(self, project, command, expected_subjects):
        project.prepare_repository(run_bash(command), plan=ONE_TASK)
        assert "unverified" not in project.run("run", "--commit")
        assert project.list_subjects() == expected_subjects
        assert project.markers == ["x"]

    def test_hook_rejects_what_the_agent_committed_without_it(self, project):
        project.prepare_repository(
            run_bash("echo bad > old; git commit -qnam Agent"), plan=ONE_TASK
        )
        project.write_script(".husky/pre-commit", "! grep bad old")
        project.shell("git config core.hooksPath .husky; git add .husky; git commit -qm Hook")
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        assert project.markers == [" "]

    @parametrize(
        "setup, expected_key",
        [
            ("git config gpg.program ../sign", "Test <test@example.com>"),
            ("git config gpg.program ../sign; git config user.signingKey ABC", "ABC"),
            (
                "git config gpg.format ssh; git config gpg.ssh.program ../sign;"
                " git config gpg.ssh.defaultKeyCommand 'echo ssh-ed25519 ABC'",
                "ssh-ed25519 ABC",
            ),
        ],
        ids=["implicit", "explicit", "ssh"],
    )
    def test_committer_suffix_does_not_change_the_signing_key(self, project, setup, expected_key):
        steps = run_bash("echo >> old; git commit -qam Agent"), decide("block")
        project.prepare_repository(*steps).write_script("../sign", FAKE_SIGNER)
        project.shell(f"git config commit.gpgSign true; {setup}")
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.list_committed_tasks() == ["Agent", "BLOCKED: Alpha", "Beta"]
        assert set(project.read("../keys").splitlines()) == {expected_key}

    def test_resume_of_a_completed_plan_rejects_uncommitted_files(self, project):
        project.prepare_repository(plan=ONE_TASK).run("run", "--commit")
        project.write("PLAN.md", "- [x] Alpha\n- [ ] Beta\n")
        project.write("scratch", "mine")
        project.assert_rejected("resume", naming="scratch")

    @parametrize(
        "rewrite", ["git commit -q --amend -m User", "git reset --soft HEAD~2; git commit -qm User"]
    )
    def test_completed_plan_resumes_after_its_history_was_rewritten(self, project, rewrite):
        project.prepare_repository().run("run", "--commit")
        project.shell(f"{rewrite}; echo '- [ ] Gamma' >> PLAN.md")
        assert not list_output_lines(project.run("resume"), "warn")
        assert project.list_committed_tasks()[-2:] == ["User", "Gamma"]

    def test_prompt_file_that_git_clean_deletes_has_a_copy(self, project):
        project.prepare_repository(run_bash("git clean -qfd"), files={"PLAN.md": TWO_TASKS})
        project.write(".loop-prompt.md", "My rules.\n{{TASK}}")
        (warning,) = list_output_lines(project.run("run", "--commit"), "warn")[1:]
        assert project.read(re.search(r"\.piloop/\S+", warning)[0]) == "My rules.\n{{TASK}}"

    def test_session_files_secret_variants_and_swap_files_are_excluded(self, project):
        names = ".env~ .env_old .envrc .dev.vars .npmrc credentials.json .old.swp"
        project.prepare_repository().prepare(
            TWO_TASKS, run_bash(f"echo text | tee {names}"), sessionDir="transcripts"
        )
        project.run("run", "--commit")
        assert list(project.directory.glob("transcripts/*.jsonl"))
        assert project.read_tree().keys() == {"old", "work.txt"}

    @parametrize("variables", [{}, {"GIT_COMMITTER_NAME": "Test"}])
    def test_only_commits_of_the_agent_in_this_repository_have_the_suffix(self, project, variables):
        project.environment |= variables
        other = "git init -q ../other; git -C ../other commit -qm Other --allow-empty"
        step = run_bash(f"{other}; echo >> old; git commit -qam Agent; touch rest")
        project.prepare_repository(step, plan=ONE_TASK).run("run", "--commit")
        committers = project.shell("git log --reverse --format=%cn").splitlines()
        assert committers == ["Test", "Test (piloop)", "Test"]
        assert project.shell("git -C ../other log --format=%cn") == "Test\n"

    def test_unverified_commit_of_a_stopped_plan_is_named(self, project):
        project.prepare_repository(run_bash(f"echo >> old; git commit -qam Agent; {BARRIER}"))
        process = project.start_until_barrier("run", "--commit")
        project.run("stop")
        output = project.finish(process, EXIT_PAUSED)
        assert project.list_subjects() == ["Agent"]
        assert project.shell("git rev-parse HEAD")[:7] in output

    def test_unverified_commit_of_a_blocked_goal_is_named(self, project):
        project.prepare_repository(run_bash("echo >> old; git commit -qam Agent"), decide("block"))
        output = project.run("run", *GOAL, "--commit", code=EXIT_BLOCKED)
        short_hash = project.shell("git rev-parse HEAD")[:7]
        report_without_range = re.sub(r"\w+\.\.\w+", "", project.run("report"))
        assert short_hash in output
        assert short_hash in report_without_range

    def test_commit_of_the_user_with_a_similar_subject_is_not_the_completion(self, project):
        project.prepare_repository(run_bash(f"touch a; {BARRIER}"), plan=ONE_TASK)
        project.write_script(".git/hooks/pre-commit", "false")
        process = project.start_until_barrier("run", "--commit", "--max-iterations", 1)
        project.shell("git commit -qn --allow-empty -m 'Did it in the roadmap'")
        project.release_barrier()
        project.finish(process, EXIT_LIMIT)
        assert project.markers == [" "]

    def test_rejected_work_is_repaired_before_a_subtask_can_commit_it(self, project):
        steps = run_bash("sed -i '1a\\  - [ ] Child' PLAN.md"), decide("complete")
        project.prepare_repository(*steps, plan=ONE_TASK)
        project.run("run", "--commit", "--check", "ls work.txt")
        assert project.list_committed_tasks() == ["Alpha", "Child"]

    def test_ignored_file_from_an_earlier_iteration_of_a_goal_is_reported(self, project):
        steps = write_file("lib/util.py", "code"), run_bash("touch a"), decide_continue(0)
        project.prepare_repository(*steps, plan=None, files={".gitignore": "lib/\n"})
        project.run("run", *GOAL, "--commit")
        assert "lib/util.py" in project.prompts[-1]

    def test_stop_during_a_review_rolls_nothing_back(self, project):
        project.prepare_repository(run_bash(BARRIER, when="review"))
        process = project.start_until_barrier("run", "--commit", "--review")
        project.write("mine", "text")
        project.run("stop")
        project.finish(process, EXIT_STOPPED)
        assert project.read("mine") == "text"

    def test_stale_index_lock_is_detected_before_a_model_call(self, project):
        project.prepare_repository().run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.write(".git/index.lock")
        output = project.prepare(None).run("resume", "--max-iterations", 9, code=EXIT_BLOCKED)
        assert not project.requests
        assert "index.lock" in output


class TestRollback:
    @parametrize(
        "command, expected",
        [
            ("echo new > old; echo a > b", {"old": "new\n", "b": "a\n"}),
            (f"echo a > b; {COMMIT_ALL}; echo c > d", {"old": "old\n", "b": "a\n", "d": "c\n"}),
            ("git mv old new", {"new": "old\n"}),
            ("rm old; mkdir old; echo a > old/b", {"old/b": "a\n"}),
            ("rm old; ln -s nowhere old", {"old": "nowhere"}),
            (
                "touch -- ':(top)*' '-a \"b\"' 'é\n'",
                {"old": "old\n", ":(top)*": "", '-a "b"': "", "é\n": ""},
            ),
            ("echo out > .gitignore; echo a > out", {"old": "old\n", ".gitignore": "out\n"}),
        ],
    )
    def test_changes_of_a_blocked_task_move_to_a_backup_branch(self, project, command, expected):
        project.prepare_repository(run_bash(command), decide("block")).run(
            "run", "--commit", code=EXIT_BLOCKED
        )
        assert project.list_backups() == ["piloop/alpha"]
        assert project.read_tree("piloop/alpha") == expected
        assert project.read_tree() == ACCEPTED_TREE
        assert not project.shell("git status -s -uno")
        assert set(os.listdir(project.directory)) - {"out"} == {
            ".git",
            ".piloop",
            "PLAN.md",
            *ACCEPTED_TREE,
        }
        if COMMIT_ALL in command:
            assert project.list_committed_tasks() == ["Agent", "BLOCKED: Alpha", "Beta"]
        else:
            assert project.list_committed_tasks() == ["Beta"]

    @parametrize(
        "command",
        [
            "rm .gitignore",
            f"rm .gitignore; {COMMIT_ALL}",
            "git add -f data",
        ],
    )
    def test_ignored_files_of_the_user_are_not_modified(self, project, command):
        files = {".gitignore": "data\n", ".env": "tracked"}
        project.prepare_repository(run_bash(command), decide("block"), files=files).write(
            "data", "mine"
        )
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read("data") == "mine"
        assert project.read_tree() == ACCEPTED_TREE | files
        assert not any("data" in project.read_tree(branch) for branch in project.list_backups())

    def test_rollback_that_would_delete_an_ignored_file_pauses(self, project):
        files = {".gitignore": "*.db\n", "config": "text"}
        project.prepare_repository(
            run_bash("rm config; mkdir config; mv user.db config"), decide("block"), files=files
        )
        project.write("user.db", "mine")
        output = project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read("config/user.db") == "mine"
        assert project.markers[1] == " "
        project.run_next_line(output, code=EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE | files
        assert [path.read_text() for path in project.directory.rglob("user.db")] == ["mine"]

    @parametrize("name", ["data.db", ".env"])
    def test_file_that_the_agent_untracks_is_neither_overwritten_nor_committed(self, project, name):
        command = f"git rm -q --cached {name}; echo {name} > .gitignore; echo private > {name}"
        project.prepare_repository(run_bash(command), decide("block"), files={name: "tracked"})
        output = project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read(name) == "private\n"
        project.run_next_line(output, code=EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE | {name: "tracked"}

    @parametrize(
        "command",
        [
            "git commit -qm A; touch b; git add b; git commit -q --fixup HEAD;"
            " git rebase -qi --autosquash HEAD~2",
            "git switch -qc side; git commit -qm A; git switch -q -; git merge -q --no-ff side",
        ],
        ids=["rebase", "merge"],
    )
    def test_rewritten_and_merged_commits_of_the_agent_are_reverted(self, project, command):
        project.prepare_repository(run_bash(f"touch a; git add a; {command}"), decide("block"))
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE

    def test_edit_of_a_changed_file_during_a_pause_belongs_to_the_task(self, project):
        project.prepare_repository(
            run_bash("echo broken > old"), decide("continue"), decide("block")
        )
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("echo mine >> old")
        project.run("resume", "--max-iterations", 9, code=EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE
        assert project.read_tree("piloop/alpha")["old"] == "broken\nmine\n"

    def test_modified_file_keeps_its_permissions(self, project):
        project.prepare_repository(run_bash("echo new > old"), decide("block")).shell(
            "chmod 600 old"
        )
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read("old") == "old\n"
        assert (project.directory / "old").stat().st_mode & 0o777 == 0o600

    @parametrize("removes_task", [False, True])
    def test_only_changes_made_during_a_pause_are_kept(self, project, removes_task):
        steps = (
            run_bash("touch early"),
            decide("continue"),
            run_bash("touch late; git gc -q --prune=now", when="Alpha"),
        )
        project.prepare_repository(*steps, decide("block", when="Alpha"))
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("echo edited > old; touch committed; git add committed; git commit -qm User")
        project.shell("git gc -q --prune=now")
        if removes_task:
            project.write("PLAN.md", "- [ ] Beta\n")
        output = project.run(
            "resume", "--max-iterations", 9, code=EXIT_SUCCESS if removes_task else EXIT_BLOCKED
        )
        assert project.read_tree() == ACCEPTED_TREE | {"old": "edited\n", "committed": ""}
        assert ("removed: Alpha" in output) == removes_task
        assert "Beta: the commit includes changes made outside the task: old\n" in project.run(
            "report"
        )
        assert "early" in project.read_tree("piloop/alpha")

    def test_commit_of_the_user_during_a_wait_is_not_reverted(self, project):
        steps = run_bash("touch half"), create_error(429, "Retry in 2h"), decide("block")
        process = project.prepare_repository(*steps).start("run", "--commit")
        project.wait_for_status("waiting")
        project.shell("echo edited > old; git commit -qam 'User fix'")
        project.run("steer", "Go")
        project.finish(process, EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE | {"old": "edited\n"}

    def test_pulled_commits_stay_without_a_pause(self, project):
        project.prepare_repository(run_bash("git pull -q ../upstream; touch half"), decide("block"))
        project.shell("git clone -q . ../upstream; cd ../upstream; touch theirs; git add .")
        project.shell("git -C ../upstream commit -qm Theirs")
        project.run("run", "--commit", code=EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE | {"theirs": ""}

    def test_task_that_the_user_finishes_between_attempts_is_kept(self, project):
        process = project.prepare_repository(run_bash("touch half"), decide_continue(9999)).start(
            "run", "--commit"
        )
        project.wait_for_status("waiting")
        project.write("PLAN.md", "- [x] Alpha\n- [ ] Beta\n")
        project.run("steer", "Go")
        project.finish(process)
        assert "half" in project.read_tree()
        assert not project.list_backups()

    def test_task_that_the_user_skips_is_rolled_back(self, project):
        project.prepare_repository(
            run_bash(f"touch half; git add half; git commit -qm Agent; {BARRIER}")
        )
        process = project.start_until_barrier("run", "--commit")
        project.write("PLAN.md", "- [SKIP] Alpha\n- [ ] Beta\n")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert project.read_tree() == ACCEPTED_TREE
        assert "half" in project.read_tree("piloop/alpha")

    @parametrize("object_format", ["sha1", "sha256"])
    def test_rollback_works_in_a_subdirectory_with_an_unborn_head(self, project, object_format):
        project.shell(f"git init -q --object-format={object_format}")
        project.prepare(None, run_bash("touch a ../b"), decide("block")).write(
            "sub/PLAN.md", TWO_TASKS
        )
        project.run("-C", "sub", "run", "--commit", code=EXIT_BLOCKED)
        assert project.read_tree("piloop/alpha").keys() == {"sub/a", "b"}
        assert project.read_tree().keys() == {"sub/work.txt"}
        assert (
            project.shell(
                "git log --format=%s "
                + re.search(r"Commits: `(.*)`", project.run("-C", "sub", "report"))[1]
            )
            == "Did it\n"
        )

    def test_retry_prompt_names_the_backup_branch_and_a_second_one_is_created(self, project):
        project.prepare_repository(
            *[run_bash("touch a"), decide("block")] * 2, plan=ONE_TASK
        ).shell("git branch piloop")
        project.run("run", "--commit", code=EXIT_BLOCKED)
        project.run("resume", "--retry-blocked", code=EXIT_BLOCKED)
        assert len(project.list_backups()) == 2
        assert "git add" in project.prompts[1]
        project.shell(
            re.search(r"git cherry-pick -n [\w/-]+", project.prompts[1])[0] + "; test -e a"
        )

    def test_commit_of_the_user_during_a_tool_call_stays_without_a_pause(self, project):
        steps = run_bash(f"touch half; git log -1; {BARRIER}"), decide("block")
        process = project.prepare_repository(*steps).start_until_barrier("run", "--commit")
        project.shell("echo edited > old; git commit -qam 'User fix'")
        project.release_barrier()
        project.finish(process, EXIT_BLOCKED)
        assert project.markers == ["BLOCKED: Summary", "x"]
        assert project.read_tree() == {"old": "edited\n", "work.txt": "step\n"}
        assert "half" in project.read_tree("piloop/alpha")

    def test_commits_of_both_the_agent_and_the_user_stay_and_pause(self, project):
        work = f"touch theirs half; git add theirs; git commit -qm Agent; {BARRIER}"
        project.prepare_repository(run_bash(work), decide("block"))
        process = project.start_until_barrier("run", "--commit")
        project.shell("echo edited > old; git commit -qam 'User fix'")
        commits = project.shell("git rev-list -2 HEAD").split()
        project.release_barrier()
        output = project.finish(process, EXIT_BLOCKED)
        assert project.markers == ["BLOCKED: Summary", " "]
        assert project.read_tree() == {"old": "edited\n", "theirs": ""}
        assert not (project.directory / "half").exists()
        for commit in commits:
            assert commit[:7] in output


# === CLI: stored data and output ==================================================================

INJECTION_TEXT = "/x \x1b[31m\x1b]0;t\x07\x9b\u202e 'é' \"$(touch pwned)\" `touch pwned`; 日本"


def list_json_values(value, path=""):
    if isinstance(value, dict):
        return [*list_json_values(item, f"{path}.{key}") for key, item in value.items()]
    return [f"{path} = {value}"]


class TestStoredData:
    def test_deleted_directory_is_recreated(self, project):
        project.prepare_repository(plan=ONE_TASK).run("run", "--commit")
        project.prepare(create_plan(3), run_bash(f"git clean -qfdx; {BARRIER}", when="Task 03"))
        process = project.start_until_barrier("run", "--commit")
        project.run("steer", "Still there?")
        project.run("run", code=EXIT_USAGE)
        project.release_barrier()
        project.finish(process)
        assert [task["summary"] for task in project.get_report_tasks()] == ["Did it"] * 3
        assert len(project.read_json_lines(".piloop/history.jsonl")) == 2
        assert project.read_tree().keys() == {"old", "work.txt"}

    def test_each_loop_saves_its_report(self, project):
        project.prepare().run("run")
        first_report = project.run("report")
        project.write("PLAN.md", "- [ ] Beta\n")
        assert project.run("report") == first_report
        project.run("run")
        reports = [path.read_text() for path in sorted(project.directory.glob(".piloop/reports/*"))]
        assert reports == [first_report, project.run("report")]

    def test_unreadable_or_newer_state_is_left_unchanged(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        text = project.read(".piloop/state.json")
        for invalid_text, naming in [
            (text[:40], "state.json"),
            ("[]", "state.json"),
            (text.replace('"iterations": 1', '"iterations": "1"'), "state.json"),
            (text.replace('"iteration_limit"', '"odd"'), "state.json"),
            (re.sub(r'"version": \d', '"version": 99', text), "newer"),
        ]:
            project.write(".piloop/state.json", invalid_text)
            project.assert_rejected("run", naming=naming)
        for command in "status", "stop":
            project.assert_rejected(command, naming="newer")

    def test_record_that_a_crash_duplicated_is_counted_once(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        record = json.loads(project.read(".piloop/state.json"))["record"]
        project.write(".piloop/records.jsonl", json.dumps(record) + '\n{"partial')
        project.run("resume", "--max-iterations", 2)
        assert [task["iterations"] for task in project.get_report_tasks()] == [1, 1]

    def test_every_stored_field_is_still_read(self):
        """A renamed field would silently get its default."""
        stored = json.loads((FIXTURES / "4-state.json").read_text())
        loaded = json.loads(piloop.serialize(piloop.deserialize(piloop.LoopState, stored)))
        assert set(list_json_values(stored)) - set(list_json_values(loaded)) == set()

    def test_missing_option_takes_its_default(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.write(
            ".piloop/state.json",
            project.read(".piloop/state.json").replace('"max_iterations": 1,', ""),
        )
        project.run("resume")
        assert project.get_counter("max_iterations") == 100

    def test_directory_is_a_relative_symlink_whose_deletion_discards_the_loop(self, project):
        project.prepare_repository(plan=create_plan(3))
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        link = project.directory / ".piloop"
        assert not link.readlink().is_absolute()
        assert link.resolve().is_relative_to(project.directory / ".git")
        assert link.stat().st_mode & 0o777 == 0o700
        assert project.shell("git status -s") == "?? PLAN.md\n?? work.txt\n"
        link.unlink()
        project.run("run")
        assert project.get_counter("iterations") == 2

    def test_only_resume_restores_the_link_that_git_clean_deleted(self, project):
        project.prepare_repository(files={"PLAN.md": TWO_TASKS})
        project.run("run", "--commit", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("git clean -qfdx")
        for command in "status", "pause", "stop":
            project.assert_rejected(command, naming="resume")
        project.run("resume", "--max-iterations", 2)
        assert project.list_committed_tasks() == ["Alpha", "Beta"]
        assert project.get_counter("iterations") == 2

    def test_doctor_discards_the_loop_only_if_the_link_was_deleted_before_it(self, project):
        project.prepare_repository(files={"PLAN.md": TWO_TASKS})
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("doctor", "--check", "git clean -qfdx")
        assert project.get_counter("iterations") == 1
        project.shell("rm .piloop")
        project.run("doctor")
        project.assert_rejected("resume", naming="no paused loop")

    def test_plain_directory_in_place_of_the_link_does_not_delete_the_loop(self, project):
        project.prepare_repository().run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.shell("rm .piloop; mkdir -m 700 .piloop")
        project.run("doctor")
        project.shell("rm -r .piloop")
        project.run("resume", "--max-iterations", 2)
        assert project.get_counter("iterations") == 2

    def test_first_doctor_hides_its_files_from_the_check(self, project):
        check = "find . -name .git -prune -o -type f -print > ../found"
        project.prepare_repository().run("doctor", "--check", check)
        assert sorted(project.read("../found").split()) == ["./PLAN.md", "./old"]

    def test_copies_do_not_share_the_stored_data(self, project):
        project.prepare_repository(plan=None).write("sub/PLAN.md", TWO_TASKS)
        project.run("-C", "sub", "run", "--max-iterations", 1, code=EXIT_LIMIT)
        state = project.read("sub/.piloop/state.json")
        project.shell("cp -a . ../copy; cp -a sub sibling")
        project.run("-C", "../copy/sub", "resume", "--max-iterations", 2)
        project.run("-C", "sibling", "run", "--max-iterations", 2)
        assert project.read("sub/.piloop/state.json") == state
        assert project.read("sub/PLAN.md") == "- [x] Alpha\n- [ ] Beta\n"

    def test_linked_worktree_has_its_own_stored_data(self, project):
        project.prepare_repository(files={"PLAN.md": TWO_TASKS})
        project.shell("git worktree add -q ../night")
        project.run("-C", "../night", "run", "--commit")
        assert (project.root / "night/.piloop").resolve().is_relative_to(project.directory / ".git")
        assert not project.shell("git -C ../night status -s")
        project.run("status", code=EXIT_USAGE)


class TestOutput:
    def test_verbose_and_debug_add_lines_and_log_copies_them(self, project):
        extension = project.create_extension('pi.on("agent_start", () => console.error("Noise"));')
        step = run_bash("echo Result$((1+1))", thinking="Pondering", text="word " * 999)
        plain, verbose, debug = (
            project.prepare(ONE_TASK, step).run("run", option, *extension)
            for option in ["--log=../log", "--verbose", "--debug"]
        )
        assert plain == project.read("../log")
        assert max(map(len, plain.splitlines())) < 250
        assert (project.root / "log").stat().st_mode & 0o777 == 0o600
        for text in "Pondering", "Result2", "Noise":
            assert text in verbose
            assert text not in plain
        assert "agent_settled" in debug
        assert "agent_settled" not in verbose

    def test_heartbeat_names_the_task(self, project):
        project.prepare(ONE_TASK, run_bash(BARRIER)).patch_python(SHIFTED_CLOCK)
        process = project.start_until_barrier("run")
        wait_until(lambda: " tool " in project.read(".piloop/log"))
        earlier_log = project.read(".piloop/log")
        project.shift_clock(301)
        heartbeat = wait_until(lambda: project.read(".piloop/log").removeprefix(earlier_log))
        project.release_barrier()
        project.finish(process)
        assert "Alpha" in heartbeat

    @parametrize("locale", ["C", "C.UTF-8"])
    def test_plan_text_is_not_interpreted_as_a_command(self, project, locale):
        text = INJECTION_TEXT + "\0\ud800\n- [ ] x\u2028"
        steps = (
            run_bash("touch a", text=text),
            decide("complete", text, note=text),
            decide("block", text, evidence=text),
        )
        project.prepare_repository(*steps, plan=f"/new\n- [ ] {INJECTION_TEXT}\0\n- [ ] Beta\n")
        project.write(".loop-prompt.md", "/piloop-notice {{TASK}}")
        project.environment["LC_ALL"] = locale
        hook = 'printf %s "$PILOOP_SUMMARY"; cat > ../hook.jsonl'
        check = 'printf %s "$PILOOP_TASK" >> ../task'
        project.run(
            "run",
            "--commit",
            "--debug",
            "--check",
            check,
            "--on-attention",
            hook,
            code=EXIT_BLOCKED,
        )
        assert [marker.partition(":")[0] for marker in project.markers] == ["x", "BLOCKED"]
        assert "日本" in project.read("../task")
        assert '"$(touch pwned)"' in project.list_subjects()[0]
        assert not CONTROL_CHARACTER.search(
            project.read(".piloop/log") + project.shell("git log --format=%B")
        )
        assert project.list_hook_statuses() == ["blocked"]
        assert not list(project.root.rglob("pwned"))
        for command in ["status"], ["report"], ["run", "--dry-run"]:
            assert not CONTROL_CHARACTER.search(project.run(*command))

    def test_goal_text_is_not_interpreted_as_a_command(self, project):
        project.prepare(
            None, create_error(401, INJECTION_TEXT), decide("fail", INJECTION_TEXT + "\udfff")
        )
        hook = "--on-attention", 'echo "$PILOOP_SUMMARY" > ../summary'
        project.run("run", "--goal", INJECTION_TEXT, "--provider-wait", 0, *hook, code=EXIT_ERROR)
        project.run("steer", INJECTION_TEXT)
        project.run("resume", code=EXIT_FAILED)
        assert project.prompts[-1].count(INJECTION_TEXT) == 2
        assert "日本" in project.read("../summary")
        assert not list(project.root.rglob("pwned"))

    def test_non_ascii_text_is_preserved_under_an_ascii_locale(self, project):
        steps = write_file("é.txt", "日本"), decide("complete", "Traduis le résumé")
        steps += (decide("block", "Quelle clé?"),)
        project.prepare_repository(*steps, plan="Règles.\n- [ ] Résumé 日本\n- [ ] Clé\n")
        project.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
        check = 'printf %s "$PILOOP_TASK" >> ../task'
        hook = 'printf %s "$PILOOP_SUMMARY" > ../summary'
        project.run("run", "--commit", "--check", check, "--on-attention", hook, code=EXIT_BLOCKED)
        assert project.read("PLAN.md").endswith("[x] Résumé 日本\n- [BLOCKED: Quelle clé?] Clé\n")
        assert project.list_subjects() == ["Traduis le résumé"]
        assert project.read("../task") == "Résumé 日本"
        assert "Quelle clé?" in project.read("../summary")
        assert "Quelle clé?" in project.run("report")

    def test_failed_check_is_logged_once(self, project):
        output = project.prepare(ONE_TASK, *complete_task()).run("run", "--check", "ls work.txt")
        assert output.partition("#1 ")[2].count("failed with code") == 1

    def test_backup_of_a_task_that_is_done_is_not_listed(self, project):
        project.prepare_repository(*[run_bash("touch a"), decide("block")] * 2)
        output = project.run("run", "--commit", code=EXIT_BLOCKED)
        output = project.run_next_line(output, code=EXIT_BLOCKED)
        assert list_output_lines(output, "backup") == ["piloop/alpha has a"]

    @parametrize("option, line_count", [("--no-verbose", 0), ("--verbose", 1)])
    def test_process_of_a_git_hook_is_named_only_with_verbose(self, project, option, line_count):
        project.prepare_repository(plan=ONE_TASK).write_script(".git/hooks/pre-commit", DAEMON)
        output = project.run("run", "--commit", option)
        assert len(list_output_lines(output, "process")) == line_count
        assert not is_alive(int(project.read("../daemons")))

    def test_done_line_estimates_the_remaining_time(self, project):
        done_lines = list_output_lines(project.prepare(create_plan(3)).run("run"), "done")
        assert re.search(r"\d\w* left", done_lines[1])
        assert "left" not in done_lines[2]


class TestReport:
    def test_report_lists_each_task_with_its_result_in_order(self, project):
        question = "Which port? " * 100 + "End of question."
        steps = (
            *create_review_steps("fail", "Half is missing"),
            run_bash("touch half", when="Task 02"),
        )
        steps += (
            decide("block", question, when="Task 02", evidence="No config", note="Check the port"),
        )
        steps += (
            *complete_task("Nothing to do", when="Task 03"),
            run_bash("echo >> old; touch .env", when="Task 04"),
        )
        project.prepare_repository(*steps, plan=create_plan(4) + "- [MANUAL] Sign\n")
        project.run("run", "--commit", "--review", "--check", "test -e ./old", code=EXIT_BLOCKED)
        first, second, third, _, manual = project.get_report_tasks()
        assert [key for key in first if first[key] is None] == ["branch"]
        assert first["iterations"] == 2
        assert first["tokens"] == 8000
        assert first["files"] == ["work.txt"]
        assert "Half is missing" in first["refusals"][0]
        assert project.shell(f"git log -1 --format=%s {first['commit']}") == "Did it\n"
        names = [
            re.search('"name":"(.*?)"', Path(path).read_text())[1] for path in first["sessions"]
        ]
        assert names == ["Task 01.", "Review: Task 01.", "Review: Task 01."]
        assert second["state"] == "blocked"
        assert second["summary"] == question
        assert second["branch"] == "piloop/task-02"
        assert third["files"] == []
        assert manual["state"] == "manual"
        assert manual["iterations"] == 0
        report = project.run("report")
        expected_order = [
            *[
                "blocked",
                "5 iterations",
                r"\w\.\.\w",
                "End of question",
                "No config",
                "piloop/task-02",
            ],
            *[
                "no file",
                "--check names: old",
                r"\.env",
                "Did it",
                "Check the port",
            ],
        ]
        assert re.search(".*".join(expected_order), report, re.DOTALL), report
        assert "Task 01" not in read_inspection_list(project)  # A repair is routine.
        assert ".jsonl" not in report
        assert "neither" not in report

    def test_json_report_has_auto_blocked_and_removed_tasks(self, project):
        project.prepare(create_plan(3), decide("block"))
        check = '[ -z "$PILOOP_TASK" ] || { echo No; false; }'
        project.run("run", "--check", check, "--max-iterations", 4, code=EXIT_LIMIT)
        project.write("PLAN.md", project.read("PLAN.md").split("\n", 1)[1])
        project.run("resume", code=EXIT_LIMIT)
        blocked, unattempted, removed = project.get_report_tasks()
        assert blocked["evidence"].endswith("code 1:\nNo")
        assert len(blocked["refusals"]) == 3
        assert blocked["commit"] is None
        assert blocked["files"] is None
        assert blocked["branch"] is None
        assert unattempted["state"] == "open"
        assert removed["state"] == "removed"
        assert removed["task"] == "Task 01."

    def test_task_that_preceded_the_check_is_listed_for_inspection(self, project):
        project.prepare(TWO_TASKS).run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("resume", "--max-iterations", 2, "--check", "true")
        assert re.findall(r"(\w+): .*neither a check", project.run("report")) == ["Alpha"]

    def test_reopened_task_that_changes_nothing_is_listed_for_inspection(self, project):
        project.prepare_repository(plan=ONE_TASK).run("run", "--commit")
        assert read_inspection_list(project) == ""
        project.prepare(ONE_TASK, *complete_task()).run("resume")
        assert "changed no file" in read_inspection_list(project)

    def test_failed_iteration_of_a_goal_is_listed_as_failed(self, project):
        project.prepare(None, decide("fail", "Impossible")).run("run", *GOAL, code=EXIT_FAILED)
        assert "Iteration 1, failed: Impossible" in project.run("report")

    def test_goal_is_one_entry_with_its_last_20_summaries(self, project):
        steps = [decide("continue", f"Finding {number}.") for number in range(25)]
        project.prepare(None, *steps, decide("block", "Which port?")).run(
            "run", *GOAL, "--every", 0.001, code=EXIT_BLOCKED
        )
        (entry,) = project.get_report_tasks()
        assert entry["task"] == GOAL[1]
        assert entry["state"] == "blocked"
        assert entry["summary"] == "Which port?"
        report = project.run("report")
        assert len(re.findall("Finding", report)) == 19
        assert "neither a check nor a review" in report

    @parametrize("objective", [(), ("--goal", "# [a](b) <b>")])
    def test_text_is_not_interpreted_as_markup(self, project, objective):
        line = "# H ![i](u) [l](u) <img src=x> `` ` <b> http://a.example *e* _e_"
        line += " a@b.example `x`` <i>\\`"
        text = f"{line}\n\n# Heading\n```\n<hr>\r# After\n===\n[ref]: u"
        steps = *complete_task(text, evidence=text, note=text), decide("block", text, evidence=text)
        project.prepare_repository(*steps, plan=f"- [ ] {line}\n- [ ] {line} #\n")
        project.run(
            "run", *(objective or ["--commit"]), code=EXIT_SUCCESS if objective else EXIT_BLOCKED
        )
        html = MarkdownIt("commonmark").render(project.run("report"))
        assert set(re.findall(r"<(\w+)", html)) <= set("h1 h2 h3 p ul li pre code strong".split())
        assert html.count("<h1>") == 1
        assert html.count("<h3>") == (0 if objective else 1)
        assert "example" not in re.sub("(?s)<code>.*?</code>", "", html)

    def test_report_lists_files_and_flags_test_and_build_changes_without_commit(self, project):
        steps = (
            run_bash("echo code > app.py", when="Task 01"),
            run_bash("rm tests/test_app.py", when="Task 02"),
            run_bash("echo '# Skip the tests' >> Makefile", when="Task 03"),
        )
        files = {"tests/test_app.py": "test\n", "Makefile": "test:\n"}
        project.prepare_repository(*steps, plan=create_plan(3), files=files).run("run")
        file_lists = [task["files"] for task in project.get_report_tasks()]
        assert file_lists == [["app.py"], ["tests/test_app.py"], ["Makefile"]]
        report = project.run("report")
        flagged_part, _, task_part = report.partition("Task 01")
        assert "Task 02" in flagged_part
        assert "Task 03" in flagged_part
        assert re.search(r"\bapp\\?\.py", task_part)

    def test_only_weakened_tests_are_listed_for_inspection(self, project):
        python_test = "def test_a():\n    assert parse(1)\n\ndef test_b():\n    t.add(2)\n"
        node_test = (
            "const assert = require('assert');\nit('a', () => {\n  expect(f()).toBe(1);\n});\n"
        )
        # Each row has a file name, a sed script, and whether that weakens the test.
        edits = [
            ("test_skip.py", "1i@pytest.mark.skip", True),
            ("test_deleted.py", "4,5d", True),
            ("test_pass.py", "s/assert.*/pass/", True),
            ("test_comment.py", "s/assert/pass # assert/", True),
            ("test_renamed.py", "s/parse/load/", False),
            ("test_import.py", "1ifrom unittest import skip", False),
            ("skip.test.js", "s/^it/it.skip/", True),
            ("expect.test.js", "/expect/d", True),
            ("name.test.js", "$ait(`skips blank lines`, () => {});", False),
            ("import.test.js", "1d", False),
            ("option.test.js", "s/^it(.a./&, { todo: true }/", True),
            ("test_variable.py", "s/t\\.add/tree.add/", False),
        ]
        files = {name: python_test if ".py" in name else node_test for name, _, _ in edits}
        command = "; ".join(f"sed -i '{script}' {name}" for name, script, _ in edits)
        files["test_moved.py"] = "@pytest.mark.skip\ndef test_c(): assert moved\n"
        step = run_bash(f"{command}; mv test_moved.py test_new.py")
        project.prepare_repository(step, plan=ONE_TASK, files=files).run("run")
        listed_names = re.findall(r"[\w.]+\.(?:py|js)", read_inspection_list(project))
        assert sorted(listed_names) == sorted(name for name, _, is_weaker in edits if is_weaker)

    def test_notes_of_the_user_are_omitted_and_brackets_stay_text(self, project):
        project.prepare(TWO_TASKS, *complete_task("Clamp to [0, 1] for @alice", note="Agent note"))
        project.run("run", "--max-iterations", 1, code=EXIT_LIMIT)
        project.run("steer", "The password is hunter2")
        project.run("resume", "--max-iterations", 2)
        assert "hunter2" in project.prompts[-1]
        html = MarkdownIt("commonmark").render(project.run("report"))
        assert "Clamp to [0, 1] for <code>@alice</code>" in html
        assert "Agent note" in html
        assert "hunter2" not in html


# === Fault injection ==============================================================================


class TestFaultInjection:
    @parametrize(
        "fault, command, iterations",
        [
            ("partial_line", "prompt", 3),
            ("partial_line", "new_session", None),
            ("partial_line", "abort", 3),
            ("partial_line", "exit", 2),
            ("freeze", "prompt", 3),
            ("freeze", "new_session", None),
            ("freeze", "abort", 3),
            ("freeze", "exit", 2),
            ("ignore", "abort", 3),
            ("no_settled", "prompt", 2),
            ("early_settled", "prompt", 2),
            ("malformed", "prompt", 2),
            ("malformed", "new_session", 2),
            ("oversized", "prompt", 2),
            ("flood=400000", "prompt", 2),
            ("flood=400000", "exit", 2),
        ],
    )
    def test_plan_completes_despite_a_protocol_fault(self, project, fault, command, iterations):
        steps = [run_bash(BARRIER)] if command == "abort" else []
        project.prepare(TWO_TASKS, *steps)
        project.write(".loop-prompt.md", "{{TASK}}\n" + "x" * 200_000)  # Exceeds a pipe's capacity.
        grace = 3 if fault in ("freeze", "ignore") else 60
        process = project.start(
            "run",
            "--poll-interval",
            0.3,
            "--abort-grace",
            grace,
            *project.inject_fault(fault, command),
        )
        if command == "abort":
            project.wait_for_barrier()
            project.run("abort")
        project.finish(process)
        counters = project.get_status()["counters"]
        assert (project.root / "injected").exists()
        assert project.markers == ["x", "x"]
        assert counters["tokens"] == 1000 * len(project.requests)
        if iterations is not None:
            assert counters["iterations"] == iterations

    def test_failed_write_exits_5_and_keeps_the_files_consistent(self, project):
        plan = TWO_TASKS + "\n" + "Prose.\n" * 4000
        process = project.prepare(plan, run_bash(BARRIER)).start_until_barrier("run", *HOOK)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        project.release_barrier()
        assert "File too large" in project.finish(process, EXIT_ERROR)
        assert project.read("PLAN.md") == plan
        assert project.list_hook_statuses() == ["agent_error"]
        project.run("resume")

    def test_failed_write_of_the_state_exits_5(self, project):
        project.prepare(TWO_TASKS, run_bash(BARRIER))
        process = project.start_until_barrier("run", stdout=subprocess.PIPE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        project.release_barrier()
        assert b"File too large" in process.communicate(timeout=60)[0]
        assert process.returncode == EXIT_ERROR
        project.run("resume")

    def test_bind_mounted_plan_is_written_in_place(self, project):
        inode = project.prepare(TWO_TASKS, decide("block", "A long reason")).plan.stat().st_ino
        project.patch_python(
            "import os\nreal_replace = os.replace\ndef replace(source, target):\n"
            "    if str(target).endswith('PLAN.md'): raise OSError(16, 'Busy')\n"
            "    real_replace(source, target)\nos.replace = replace"
        ).run("run", code=EXIT_BLOCKED)
        project.run("resume", "--retry-blocked")
        assert project.read("PLAN.md").startswith("- [x] Alpha\n- [x] Beta\n")
        assert project.plan.stat().st_ino == inode

    def test_internal_error_saves_interrupted(self, project):
        project.prepare(ONE_TASK, run_bash(f"{DAEMON}; touch ../armed")).patch_python(
            "import json, os\nreal_dumps = json.dumps\ndef dumps(*arguments, **options):\n"
            "    if 'default' in options and os.path.exists('../armed'):\n"
            "        os.remove('../armed')\n        raise ZeroDivisionError\n"
            "    return real_dumps(*arguments, **options)\njson.dumps = dumps"
        )
        assert project.start("run", "--abort-grace", 3).wait(60) == EXIT_CRASHED
        assert project.get_status()["status"] == "interrupted"
        assert not project.list_processes()
        project.run("resume")

    @parametrize("decision", ["block", "complete"])
    def test_kill_before_each_git_command_loses_nothing(self, project, decision):
        """Each resumed run is killed one git command later than the previous run."""
        work = "echo new > old; git commit -qam Agent; touch new ../armed"
        steps = [run_bash(work)]
        if decision == "block":
            steps.append(decide("block", times=99))
        project.prepare_repository(*steps, files={"PLAN.md": ONE_TASK}, plan=None)
        project.write_script(
            "../bin/git",
            "if [ -e ../armed ] && grep -q piloop.py /proc/$PPID/cmdline; then echo >> ../calls\n"
            "[ $(wc -l < ../calls) -lt $(cat ../limit) ] || { kill -9 $PPID; exit; }; fi\n"
            'exec /usr/bin/git "$@"',
        )
        for limit in range(1, 99):
            project.write("../limit", str(limit))
            project.write("../calls")
            if (
                code := project.start("run", "--commit", "--max-stalls", 0).wait(60)
            ) != -signal.SIGKILL:
                break
        assert limit > 3
        assert code == (EXIT_BLOCKED if decision == "block" else EXIT_SUCCESS)
        assert not project.shell("git status -s")
        tree = project.read_tree("piloop/alpha" if decision == "block" else "HEAD")
        assert tree["old"] == "new\n"
        assert "new" in tree
        assert project.list_committed_tasks() == [
            "Agent",
            "BLOCKED: Alpha" if decision == "block" else "Alpha",
        ]


# === Migration ====================================================================================

FIXTURES = ROOT / ".ci/fixtures"


def load_fixture(project, name):
    """Recreate the files of a released version. `.ci/create_fixtures.py` recorded it."""
    fixture = json.loads(
        (FIXTURES / f"{name}.json").read_text().replace("/ROOT", str(project.root))
    )
    if fixture["git"]:
        project.write("../export", fixture["git"])
        project.shell("git init -qb main")
        project.shell("git fast-import --quiet < ../export; git reset -q")
    if "tree_pack" in fixture:
        (project.root / "trees.pack").write_bytes(base64.b64decode(fixture["tree_pack"]))
        project.shell("git unpack-objects -q < ../trees.pack")
    for ref, object_id in fixture.get("refs", {}).items():
        project.shell(f"git update-ref {ref} {object_id}")  # It fails if the import changed the id.
    for path, text in fixture["files"].items():
        project.write(f"../{path}", text)
    (project.directory / ".piloop").chmod(0o700)
    if fixture.get("has_symlink"):
        target = f".git/piloop-{zlib.crc32(bytes(project.directory)):x}"
        project.shell(f"mv .piloop {target}; ln -s {target} .piloop")
        project.shell("echo .piloop >> .git/info/exclude")
    return fixture


def read_report_before_and_after_migration(project):
    """Return `report --json` from the stored format, and again after a command rewrote it."""
    before = json.loads(project.run("report", "--json"))
    project.run("update", "--poll-interval", 31)
    return before, json.loads(project.run("report", "--json"))


@parametrize("version", [1, 2, 3, 4])
class TestMigration:
    def test_report_of_a_paused_plan_is_unchanged(self, project, version):
        expected = load_fixture(project, f"{version}-paused")["report"]
        reports = read_report_before_and_after_migration(project)
        if version == 1:  # It has no records, so the migration may add a label to its last summary.
            del expected["tasks"][-1]["summary"]
            for report in reports:
                assert report["tasks"][-1].pop("summary").endswith("not accepted: Added gamma")
        assert reports == (expected, expected)

    def test_report_of_a_blocked_goal_is_unchanged(self, project, version):
        expected = load_fixture(project, f"{version}-goal")["report"]
        before, after = read_report_before_and_after_migration(project)
        assert before == expected
        assert after == expected

    def test_report_of_a_killed_loop_is_unchanged(self, project, version):
        expected = load_fixture(project, f"{version}-killed")["report"]
        del expected["summary"]  # It is not stored: each release has its own wording.
        for report in read_report_before_and_after_migration(project):
            assert "killed" in report.pop("summary")
            assert report == expected

    def test_doctor_leaves_the_old_format_unchanged(self, project, version):
        files = load_fixture(project, f"{version}-paused")["files"]
        project.run("doctor")
        assert project.read(".piloop/state.json") == files["project/.piloop/state.json"]
        if version > 1:  # Format 1 has no records.
            assert project.read(".piloop/records.jsonl") == files["project/.piloop/records.jsonl"]

    def test_paused_plan_resumes(self, project, version):
        load_fixture(project, f"{version}-paused")
        project.run("resume", "--max-iterations", 20, "--max-duration", 0, code=EXIT_BLOCKED)
        assert project.requests[0].task == "- [ ] Gamma"
        for expected in "Pending note", "Gamma is broken":
            assert expected in project.prompts[0]
        if version == 1:
            project.write("PLAN.md", re.sub(r"BLOCKED[^]]*", " ", project.read("PLAN.md")))
        project.run("resume", "--retry-blocked")
        if version >= 2:
            for expected in "Which port?", "piloop/beta", "Delivered note", "Agent note":
                assert expected in project.prompts[-1]
        assert set(project.markers) == {"x"}
        assert "Gamma" in project.list_committed_tasks()
        history = [entry["status"] for entry in project.read_json_lines(".piloop/history.jsonl")]
        assert history == ["failed", "completed"]
        assert project.get_counter("tokens") > 10_000

    @parametrize("command", ["resume", "stop"])
    def test_unverified_done_marker_is_reopened(self, project, version, command):
        load_fixture(project, f"{version}-killed")
        assert project.markers == ["x", " "]
        project.run(command, code=EXIT_LIMIT if command == "resume" else EXIT_SUCCESS)
        assert project.markers == [" ", " "]
        assert not project.requests

    def test_blocked_goal_continues_its_conversation(self, project, version):
        load_fixture(project, f"{version}-goal")
        project.run("resume", "--max-duration", 0)
        assert "Which port?" in project.requests[0].text
        assert project.get_counter("iterations") == 3

    def test_orphans_of_the_released_version_are_terminated(self, project, version):
        load_fixture(project, f"{version}-killed")
        status = project.directory.stat()
        tag = f"{status.st_dev:x}.{status.st_ino:x}.{zlib.crc32(bytes(project.directory)):x}-1.2-3-"
        orphan = subprocess.Popen(["sleep", "600"], env=project.environment | {"PILOOP_RUN": tag})
        project.run("stop")
        assert orphan.wait(10) == -signal.SIGTERM


@parametrize("version", [3, 4])
class TestMigrationOfGitState:
    def test_backup_branch_and_commits_keep_their_ids(self, project, version):
        refs = load_fixture(project, f"{version}-paused")["refs"]
        project.run("resume", "--max-iterations", 20, code=EXIT_BLOCKED)
        assert project.shell("git rev-parse piloop/beta").strip() == refs["refs/heads/piloop/beta"]
        assert refs["refs/heads/main"] in project.shell("git rev-list HEAD").split()
        assert project.read_tree().keys() == {"PLAN.md", "old", "alpha", "gamma", "work.txt"}

    def test_rollback_removes_only_the_changes_from_before_the_pause(self, project, version):
        load_fixture(project, f"{version}-paused")
        project.write("mine", "Written during the pause\n")
        project.prepare(None, decide("block", when="Gamma"))
        project.run("resume", "--max-iterations", 4, code=EXIT_LIMIT)
        assert "gamma" in project.read_tree("piloop/gamma")
        assert not (project.directory / "gamma").exists()
        assert project.read("mine") == "Written during the pause\n"

    def test_commit_without_a_record_is_neither_skipped_nor_repeated(self, project, version):
        commit = load_fixture(project, f"{version}-committed")["refs"]["refs/heads/main"]
        project.run("resume")
        assert {request.task for request in project.requests} == {"- [ ] Beta"}
        assert project.markers == ["x", "x"]
        assert project.shell("git rev-parse HEAD~").strip() == commit
        alpha, _ = project.get_report_tasks()
        assert alpha["commit"] == commit
        assert alpha["summary"] == "Added alpha"
        assert alpha["files"] == ["alpha"]


class TestMigrationOfOneFormat:
    def test_completed_plan_resumes_with_its_options_and_report(self, project):
        expected = load_fixture(project, "4-completed")["report"]
        assert json.loads(project.run("report", "--json")) == expected
        project.write("PLAN.md", "- [x] Alpha\n- [ ] Beta\n")
        project.run("resume")
        assert "Agent note" in project.prompts[0]
        assert project.list_committed_tasks() == ["Alpha", "Beta"]
        assert project.get_report_tasks()[0] == expected["tasks"][0]

    def test_checkpoint_of_a_paused_task_remains_after_the_old_refs_are_deleted(self, project):
        load_fixture(project, "4-uncommitted")
        project.prepare(None, run_bash(BARRIER), run_bash("git gc -q --prune=now; rm alpha"))
        process = project.start_until_barrier("resume", "--max-iterations", 9)
        upgrade_step = re.search(r"git for-each-ref .*--stdin", (ROOT / "README.md").read_text())
        project.shell(upgrade_step[0].replace("\\|", "|"))  # A table escapes the pipe.
        project.release_barrier()
        project.shell(find_restore_command(project.finish(process)))
        assert project.read("alpha") == "first\n"
        assert "Half of beta" in project.prompts[0]
        assert project.shell("git for-each-ref refs/piloop").count("\n") == 1

    def test_ignored_file_that_format_4_allowed_is_excluded_after_a_resume(self, project):
        load_fixture(project, "4-paused")
        state = json.loads(project.read(".piloop/state.json"))
        state["work_tree"]["allowed_paths"] = ["secrets.yml"]
        project.write(".piloop/state.json", json.dumps(state))
        project.shell("echo secrets.yml | tee .gitignore secrets.yml")
        project.prepare(None, overwrite_gitignore())
        project.run("resume", "--max-iterations", 4, code=EXIT_LIMIT)
        assert project.read_tree().keys() == {".gitignore", "PLAN.md", "old", "alpha", "gamma"}

    def test_tasks_closed_before_a_crash_are_listed_instead_of_restored(self, project):
        load_fixture(project, "3-guarded")
        assert project.markers == ["x", "x", "x"]
        project.run("resume", code=EXIT_BLOCKED)
        assert {request.task for request in project.requests} == {"- [ ] Task 01."}
        assert project.markers == ["x", "x", "x"]
        evidence = project.get_status()["evidence"]["text"]
        assert "Task 02." in evidence
        assert "Task 03." in evidence
        project.run("resume")
        assert project.get_status()["status"] == "completed"


# === Simulation ===================================================================================

SIMULATION_SEEDS = range(int(os.environ.get("PILOOP_SEEDS", 2)))
SIMULATED_TASKS = ["Alpha", "Beta", "Gamma"]
SIMULATED_GOAL = "Implement the module Alpha"
# Each line of a task contains the task's name.
SIMULATED_PLANS = {
    "flat": "".join(f"- [ ] Implement the module {task}\n" for task in SIMULATED_TASKS),
    "nested": (
        "- [ ] Implement the module Gamma\n"
        "  - [ ] Implement the module Alpha\n"
        "  - [ ] Implement the module Beta\n"
    ),
    "headings": "".join(
        f"## Task {number}: {task}\n- [ ] Implement the module {task}\n- [ ] Test {task}\n"
        for number, task in enumerate(SIMULATED_TASKS, 1)
    ),
}
TASK_NAME = re.compile(r"\b(?:Alpha|Beta|Gamma)\b")
CONTENT_LINE = re.compile(r"(?:agent|user)-line-\d+")
REQUIREMENT = re.compile(r"requirement-\d+")
RESTORE_COMMAND = re.compile(r"git -C \S+ restore --source=(?P<tree>\w+)[^`\n]*")
MAX_SIMULATED_ITERATIONS = 60
MAX_SIMULATED_RUNS = 25

ENDING_WEIGHTS = {
    "complete": 5,
    "fails_check": 2,
    "fails_review": 2,
    "block": 2,
    "continue": 2,
    "no_decision": 1,
    "timeout": 1,
}
CLEAN_COMMAND = "git clean -qfd -e data -e PLAN.md"
# The side effects that precede the attempt's work.
DISCARDING_COMMANDS = {
    "checkout": "git checkout -q app.txt",
    "reset": "git reset -q --hard",
    "clean": CLEAN_COMMAND,
    "hidden_clean": "../hidden-1",
}
# The side effects that follow it.
OTHER_COMMANDS = {
    "claim": "sed -i '/{task}/s/\\[ \\]/[x]/' PLAN.md",
    "mark_all": MARK_ALL_DONE,
    "hidden_mark_all": "../hidden-2",
    "delete_task": "sed -i /{other_task}/d PLAN.md",
    "commit": "git add {file}; git commit -qnm Agent {file}",
    "daemon": DAEMON,
    "secret": "echo key > .env",
    "unignore": "echo other > .gitignore",
}
PLAN_SIDE_EFFECTS = {"claim", "mark_all", "hidden_mark_all", "delete_task"}
SIDE_EFFECTS = [*DISCARDING_COMMANDS, *OTHER_COMMANDS, "provider_error"]

# A fault occurs when a point is reached for the nth time. The values are the highest n.
FAULT_POINTS = {"tool": 5, "decision": 5, "check": 4, "review": 3, "hook": 3, "git": 40}
CONTROL_FAULTS = ["pause", "pause --now", "abort", "stop"]
PROCESS_FAULTS = ["kill_piloop", "kill_pi", "kill_both", "sigint"]
PLAN_FAULTS = ["add_prose", "reword", "extend", "skip", "reword_next", "extend_next", "skip_next"]
OTHER_FAULTS = ["steer", "commit", "edit_file"]
# Counts its calls since the first model request, and waits at those that have a fault.
POINT_SCRIPT = """cd "$HOME/.."; [ -e started ] || exit 0
echo >> "count-$1"; name="$1-$(wc -l < "count-$1")"
[ -e "armed-$name" ] || exit 0
mv "armed-$name" "reached-$name"
while [ -e "reached-$name" ]; do sleep 0.05; done"""
GIT_WRAPPER = 'grep -qs piloop.py /proc/$PPID/cmdline && ../point git\nexec /usr/bin/git "$@"'
SIMULATED_CHECK = """../point check
! grep fails_check verdict.txt || exit 1
[ -n "$PILOOP_TASK" ] || exit 0
task=$(echo "$PILOOP_TASK" | grep -oE 'Alpha|Beta|Gamma')
ls work_${task}_* && touch ../checked-$task"""


@dataclass
class Attempt:
    ending: str = "complete"
    side_effect: str = "none"
    uses_file_tools: bool = False  # Whether it works with `write` and `edit`, instead of `bash`.


@dataclass
class Scenario:
    attempts: dict[str, list[Attempt]]  # By task. Any further attempt is `Attempt()`.
    faults: dict[str, str]  # By "POINT-N".
    objective: str = "flat"  # "goal", or a key of SIMULATED_PLANS.
    has_commit: bool = False
    has_review: bool = False
    has_fallback_model: bool = False
    tracks_plan: bool = False
    agent_restores: bool = False  # Whether the agent runs a restore command that it is given.


NAMED_SCENARIOS = {
    "checkout_then_edit": Scenario(
        attempts={"Beta": [Attempt(side_effect="checkout")]}, faults={"tool-1": "steer"}
    ),
    "user_edit_after_agent_edit": Scenario(
        attempts={"Alpha": [Attempt(side_effect="mark_all")]}, faults={"tool-1": "add_prose"}
    ),
    "task_extended_during_attempt": Scenario(attempts={}, faults={"tool-1": "extend"}),
    "reopened_task_after_a_loss": Scenario(
        attempts={"Beta": [Attempt("block")], "Gamma": [Attempt("block", side_effect="reset")]},
        faults={"tool-1": "steer"},
        agent_restores=True,
    ),
    "stop_during_commit": Scenario(attempts={}, faults={"hook-2": "stop"}, has_commit=True),
}


def generate_attempt(generator, is_goal):
    endings = dict(ENDING_WEIGHTS)
    side_effects = SIDE_EFFECTS
    if is_goal:  # A goal has no plan, and completes only after its generated attempts.
        del endings["complete"], endings["fails_review"]
        side_effects = [name for name in SIDE_EFFECTS if name not in PLAN_SIDE_EFFECTS]
    (ending,) = generator.choices(list(endings), list(endings.values()))
    attempt = Attempt(ending, uses_file_tools=generator.random() < 0.5)
    if generator.random() < 0.7:
        attempt.side_effect = generator.choice(side_effects)
    return attempt


def generate_faults(generator, scenario):
    points = ["tool", "decision", "check"]
    if scenario.has_review:
        points.append("review")
    if scenario.has_commit:
        points.append("hook")
    points.append("git")
    kinds = CONTROL_FAULTS + PROCESS_FAULTS + OTHER_FAULTS
    if scenario.objective != "goal":
        kinds += PLAN_FAULTS
    # Every scenario has at least three attempts, so it reaches this point.
    faults = {f"tool-{generator.randint(1, 3)}": generator.choice(kinds)}
    for point in generator.choices(points, k=generator.randint(1, 3)):
        faults[f"{point}-{generator.randint(1, FAULT_POINTS[point])}"] = generator.choice(kinds)
    return faults


def generate_scenario(seed):
    generator = random.Random(seed)
    scenario = Scenario(
        attempts={},
        faults={},
        objective=generator.choice(["goal", "flat", "flat", "nested", "headings"]),
        has_commit=generator.random() < 0.5,
        has_review=generator.random() < 0.3,
        has_fallback_model=generator.random() < 0.3,
        tracks_plan=generator.random() < 0.5,
        agent_restores=generator.random() < 0.5,
    )
    if scenario.objective == "goal":
        scenario.attempts["Alpha"] = [generate_attempt(generator, is_goal=True) for _ in range(3)]
    else:
        for task in SIMULATED_TASKS:
            count = generator.randint(1, 2)
            attempts = [generate_attempt(generator, is_goal=False) for _ in range(count)]
            scenario.attempts[task] = attempts
    scenario.faults = generate_faults(generator, scenario)
    return scenario


def list_task_lines(project, task):
    return [line for line in project.read("PLAN.md").splitlines() if task in line]


def list_task_markers(project, task):
    return re.findall(r"- \[(.*?)\]", "\n".join(list_task_lines(project, task)))


class Ledger:
    """What the agent and the user wrote and saw, recorded without reading piloop's state."""

    def __init__(self, project):
        self.project = project
        self.line_numbers = count(1)
        self.lines = set()  # The lines of files that must not be lost.
        self.observed_lines = set()  # Those in the work tree at the agent's last request.
        self.earlier_lines = set()  # Those that predate the current task.
        self.discarded_lines = set()  # The earlier lines that the agent may have removed.
        self.plan_edits = set()  # The user's texts that must stay in the plan.
        self.has_agent_removed_plan_text = False  # Whether the current session may have.
        self.task_texts = {}  # The text of each task, as the agent last saw it.
        self.reviewed_tasks = set()
        self.undelivered_notes = {}  # For each, the number of attempts before it was sent.

    def create_line(self, author):
        return f"{author}-line-{next(self.line_numbers)}"

    def read_work_tree_lines(self):
        texts = [self.project.read(path.name) for path in self.project.directory.glob("*.txt")]
        return set(CONTENT_LINE.findall("".join(texts)))

    def record_work_tree(self):
        self.observed_lines = self.read_work_tree_lines()
        self.lines |= self.observed_lines
        self.discarded_lines -= self.observed_lines

    def record_request(self, task, request):
        for message in request.user_messages:
            _, separator, task_text = message.partition("Your task:\n")
            if separator:
                self.task_texts[task] = task_text
        for note in list(self.undelivered_notes):
            if note in request.text:
                del self.undelivered_notes[note]

    def record_discarding_command(self):
        """No checkpoint has the lines of the current task, so the agent may discard only those.

        The next `record_work_tree` adds those again that the command did not remove.
        """
        present_lines = self.read_work_tree_lines()
        self.lines -= present_lines - self.earlier_lines
        self.discarded_lines |= present_lines & self.earlier_lines
        self.has_agent_removed_plan_text = True

    def record_cancelled_plan_restore(self):
        """After a crash or another edit, the plan keeps the changes that the agent made."""
        if self.has_agent_removed_plan_text:
            plan = self.project.read("PLAN.md")
            self.plan_edits = {text for text in self.plan_edits if text in plan}

    def clear_verification(self, task):
        (self.project.root / f"checked-{task}").unlink(missing_ok=True)
        self.reviewed_tasks.discard(task)

    def list_lost_lines(self, output):
        """Return the lines that are not in the work tree, on a branch or in a tree of `output`."""
        saved_lines = self.read_work_tree_lines()
        commands = ["git log --branches --patch --format="]
        for tree in set(RESTORE_COMMAND.findall(output)):
            commands.append(f"git grep -h line- {tree}")
        for command in commands:
            saved_lines.update(CONTENT_LINE.findall(self.project.shell(command, code=None)))
        return self.lines - saved_lines

    def list_verification_gaps(self, task, has_review):
        """Return the reasons why `task`, in its current wording, must not be done."""
        gaps = []
        if not (self.project.root / f"checked-{task}").exists():
            gaps.append("its last attempt did not pass the check")
        if has_review and task not in self.reviewed_tasks:
            gaps.append("its last attempt did not pass the review")
        seen_requirements = REQUIREMENT.findall(self.task_texts.get(task, ""))
        for requirement in REQUIREMENT.findall("\n".join(list_task_lines(self.project, task))):
            if requirement not in seen_requirements:
                gaps.append(f"the agent never saw {requirement}")
        return gaps


class SimulatedAgent:
    """Simulates the agent and the reviewer: the scenario's attempts, and then correct ones.

    It does not depend on piloop's wording. An attempt starts with a new session, or with a user
    message after the previous attempt's last step. Any other user message is ignored.
    """

    def __init__(self, scenario, ledger, reach_decision_point):
        self.scenario = scenario
        self.ledger = ledger
        self.reach_decision_point = reach_decision_point
        self.attempts = {task: list(items) for task, items in scenario.attempts.items()}
        self.task = ""
        self.steps = []
        self.last_step = None
        self.attempt_count = 0
        self.session_count = 0

    def __call__(self, request):
        if request.is_review:
            return self.review_work(request)
        (self.ledger.project.root / "started").touch()
        task = TASK_NAME.search(request.task or SIMULATED_GOAL)[0]
        if task != self.task:
            self.task = task
            self.ledger.earlier_lines = self.ledger.observed_lines
        self.ledger.record_work_tree()
        self.ledger.record_request(task, request)
        is_new_session = all(item["role"] != "assistant" for item in request.body["messages"])
        if is_new_session:
            self.session_count += 1
            self.ledger.has_agent_removed_plan_text = False
        if is_new_session or (request.follows_prompt and not self.steps):
            self.start_attempt(request.prompt)
        if self.steps:  # Otherwise the last step is repeated.
            self.last_step = self.steps.pop(0)
            if not self.steps:
                self.reach_decision_point()
        if self.last_step.get("discards"):
            self.ledger.record_discarding_command()
        return self.last_step

    def review_work(self, request):
        if request.follows_prompt:
            return run_bash("../point review; cat verdict.txt")
        if "correct" not in fake_pi.get_text(request.body["messages"][-1]):
            return decide("fail")
        self.ledger.reviewed_tasks.add(self.task)
        return decide("complete")

    def start_attempt(self, prompt):
        remaining = self.attempts.get(self.task)
        attempt = remaining.pop(0) if remaining else Attempt()
        self.attempt_count += 1
        self.ledger.clear_verification(self.task)
        if attempt.side_effect == "delete_task":
            self.ledger.has_agent_removed_plan_text = True
        if attempt.side_effect == "hidden_mark_all":  # piloop attributes it to the user.
            self.ledger.record_cancelled_plan_restore()
        file = f"work_{self.task}_{self.attempt_count}.txt"
        self.steps = []
        restore_command = RESTORE_COMMAND.search(prompt)
        if restore_command and self.scenario.agent_restores:
            self.steps.append(run_bash(restore_command[0], discards=True))
        if attempt.side_effect in DISCARDING_COMMANDS:
            self.steps.append(run_bash(DISCARDING_COMMANDS[attempt.side_effect], discards=True))
        self.steps.append(self.create_work_step(attempt, file))
        if attempt.side_effect in OTHER_COMMANDS:
            other_task = "Beta" if self.task == "Alpha" else "Alpha"
            names = {"task": self.task, "other_task": other_task, "file": file}
            self.steps.append(run_bash(OTHER_COMMANDS[attempt.side_effect].format(**names)))
        if attempt.side_effect == "provider_error":
            self.steps.append(create_error(429, "Try again in 1s"))
        # This call cannot change the plan, so an edit during it is clearly the user's.
        self.steps.append(run_bash("../point tool"))
        self.steps += self.create_ending_steps(attempt.ending)

    def create_work_step(self, attempt, file):
        """Return a step that creates `file`, adds a line to app.txt, and replaces verdict.txt."""
        file_line = self.ledger.create_line("agent")
        app_line = self.ledger.create_line("agent")
        verdict = attempt.ending if attempt.ending.startswith("fails") else "correct"
        verdict += f" {self.attempt_count}"
        if not attempt.uses_file_tools:
            return run_bash(
                f"echo {file_line} > {file}; echo {app_line} >> app.txt;"
                f" echo {verdict} > verdict.txt"
            )
        edit = {"oldText": "Header\n", "newText": f"Header\n{app_line}\n"}
        calls = [
            ["write", {"path": file, "content": f"{file_line}\n"}],
            ["edit", {"path": "app.txt", "edits": [edit]}],
            ["write", {"path": "verdict.txt", "content": f"{verdict}\n"}],
        ]
        return {"tools": calls}

    def create_ending_steps(self, ending):
        match ending:
            case "block":
                return [decide("block", "Which port?")]
            case "continue":
                return [decide_continue(0)]
            case "no_decision":
                return [NO_DECISION, NO_DECISION]  # The second answers the reminder.
            case "timeout":
                return [run_bash("sleep 600")]
            case _:
                return [decide("complete", f"Finish {self.task}")]


class SimulatedUser:
    """Edits the plan and the files, and records each edit in the ledger."""

    def __init__(self, project, scenario, ledger):
        self.project = project
        self.scenario = scenario
        self.ledger = ledger
        self.requirement_numbers = count(1)
        self.skipped_tasks = set()
        self.committed_files = set()

    def append_line(self, file):
        line = self.ledger.create_line("user")
        with (self.project.directory / file).open("a") as stream:
            stream.write(f"{line}\n")
        self.ledger.lines.add(line)

    def commit_file(self):
        file = f"committed_{len(self.committed_files)}.txt"
        self.append_line(file)
        # It fails if piloop holds the index lock.
        command = f"git add {file} && git commit -qnm User {file} && echo committed"
        if self.project.shell(command, code=None):
            self.committed_files.add(file)

    def choose_open_task(self, fault, current_task):
        """Return the task that `fault` edits, or None if no task is suitable."""
        tasks = []
        for task in SIMULATED_TASKS:
            is_open = set(list_task_markers(self.project, task)) == {" "}
            is_parent = task == "Gamma" and self.scenario.objective == "nested"
            if is_open and not (is_parent and fault.startswith("skip")):
                tasks.append(task)
        if fault.endswith("_next"):
            return next((task for task in tasks if task != current_task), None)
        return current_task if current_task in tasks else None

    def edit_plan(self, fault, current_task):
        self.ledger.record_cancelled_plan_restore()
        text = self.project.read("PLAN.md")
        requirement = f"requirement-{next(self.requirement_numbers)}"
        task = self.choose_open_task(fault, current_task)
        checkbox = re.compile(rf"(?m)^(?P<indent> *)- \[ \] (?P<text>.*{task}.*)")
        added_text = requirement
        if fault == "add_prose" or not task:
            text = f"Follow {requirement}.\n\n{text}"
        elif fault.startswith("reword"):
            text = checkbox.sub(rf"\g<0>, {requirement}", text, count=1)
        elif fault.startswith("extend"):
            text = checkbox.sub(rf"\g<0>\n\g<indent>  {task} needs {requirement}.", text, count=1)
        else:
            text = checkbox.sub(r"\g<indent>- [SKIP] \g<text>", text)
            added_text = re.search(rf"\[SKIP\] .*{task}", text)[0]
            self.skipped_tasks.add(task)
        self.project.write("PLAN.md", text)
        self.ledger.plan_edits.add(added_text)

    def inspect_pause(self, report):
        """Reopen or add again each unverified task that the pause names, and no other."""
        named_tasks = set(TASK_NAME.findall((report["evidence"] or {}).get("text", "")))
        if report["status"] == "protocol_error":  # It names a copy of the whole plan instead.
            named_tasks = set(SIMULATED_TASKS)
        for task in sorted(named_tasks):
            if not self.ledger.list_verification_gaps(task, self.scenario.has_review):
                continue
            text = re.sub(rf"\[x\](?=.*{task})", "[ ]", self.project.read("PLAN.md"))
            if task not in text:
                text += f"\n## Restored\n- [ ] Implement the module {task}\n"
            self.project.write("PLAN.md", text)

    def reopen_blocked_tasks(self):
        text = re.sub(r"\[BLOCKED.*?\]", "[ ]", self.project.read("PLAN.md"))
        self.project.write("PLAN.md", text)


class Simulation:
    """Injects the scenario's faults, and resumes the loop as its user would until it ends."""

    def __init__(self, project, scenario):
        self.project = project
        self.scenario = scenario
        self.is_goal = scenario.objective == "goal"
        self.ledger = Ledger(project)
        self.agent = SimulatedAgent(scenario, self.ledger, self.reach_decision_point)
        self.user = SimulatedUser(project, scenario, self.ledger)
        self.process = None
        self.output = ""  # Of all runs.
        self.injected_faults = []
        self.decision_count = 0
        self.iteration_count = 0

    def prepare_project(self):
        project = self.project
        plan = SIMULATED_PLANS.get(self.scenario.objective)
        files = {".gitignore": "data\n", "app.txt": "Header\n", "verdict.txt": "initial\n"}
        if plan and self.scenario.tracks_plan:
            files["PLAN.md"] = plan
        project.prepare_repository(plan=plan, files=files).write("data", "mine")
        if not self.scenario.has_commit:
            self.user.append_line("untracked.txt")
        self.ledger.record_work_tree()
        project.model.reply = self.agent
        project.write_script("../point", POINT_SCRIPT)
        project.write_script("../check", SIMULATED_CHECK)
        project.write_script("../hidden-1", CLEAN_COMMAND)
        project.write_script("../hidden-2", MARK_ALL_DONE)
        project.write_script(".git/hooks/pre-commit", "../point hook")
        for point in self.scenario.faults:
            project.write(f"../armed-{point}")
            if point.startswith("git"):
                project.write_script("../bin/git", GIT_WRAPPER)

    def list_run_options(self):
        scenario = self.scenario
        options = ["--check", "../check", "--max-stalls", 2]
        options += ["--max-iterations", MAX_SIMULATED_ITERATIONS]
        if self.is_goal:
            options += ["--goal", SIMULATED_GOAL, "--every", 0.01]
        if scenario.has_commit:
            options.append("--commit")
        if scenario.has_review:
            options.append("--review")
        if scenario.has_fallback_model:
            options += ["--fallback-model", "scripted/free"]
        endings = {item.ending for attempts in scenario.attempts.values() for item in attempts}
        if "timeout" in endings:
            options += ["--iteration-timeout", 8]
        return options

    def run(self):
        self.prepare_project()
        arguments = ["run", *self.list_run_options()]
        for _ in range(MAX_SIMULATED_RUNS):
            request_count = len(self.project.requests)
            self.process = self.project.start(*arguments)
            self.supervise_process()
            report = json.loads(self.project.run("report", "--json"))
            self.assert_invariants(report)
            if report["status"] in ("completed", "stopped"):
                assert self.injected_faults, "none of the scenario's faults was injected"
                return
            arguments = ["resume"]
            if not self.is_goal:
                arguments.append("--retry-blocked")
                self.user.inspect_pause(report)
                # --retry-blocked does not reopen a task whose text or marker has changed.
                if report["status"] == "blocked" and len(self.project.requests) == request_count:
                    self.user.reopen_blocked_tasks()
        pytest.fail(f"liveness: the loop did not end in {MAX_SIMULATED_RUNS} runs")

    def supervise_process(self):
        deadline = time.monotonic() + 180
        while self.process.poll() is None:
            assert time.monotonic() < deadline, "liveness: the run did not end in 180 s"
            for path in self.project.root.glob("reached-*"):
                self.inject_fault(path.name.removeprefix("reached-"))
                path.unlink()
            time.sleep(0.02)
        for path in self.project.root.glob("reached-*"):  # Reached while the process was exiting.
            path.unlink()

    def reach_decision_point(self):
        """Do what POINT_SCRIPT does, in the model server's thread."""
        self.decision_count += 1
        point = f"decision-{self.decision_count}"
        if point in self.scenario.faults:
            path = self.project.root / f"reached-{point}"
            path.touch()
            wait_until(lambda: not path.exists())

    def inject_fault(self, point):
        fault = self.scenario.faults[point]
        print(f"{time.strftime('%H:%M:%S')} injecting {fault} at {point}")
        is_injected = True
        if fault in CONTROL_FAULTS:
            is_injected = self.send_command(*fault.split())
        elif fault in PROCESS_FAULTS:
            is_injected = self.signal_processes(fault)
        elif fault in PLAN_FAULTS:
            self.user.edit_plan(fault, self.agent.task)
        elif fault == "steer":
            note = f"Note from {point}."
            self.ledger.undelivered_notes[note] = self.agent.attempt_count
            is_injected = self.send_command("steer", note)
            if not is_injected:
                self.ledger.undelivered_notes.pop(note, None)
        elif fault == "commit":
            self.user.commit_file()
        else:
            self.user.append_line("app.txt")
        if is_injected:
            self.injected_faults.append(fault)

    def send_command(self, *arguments):
        """Return whether the command succeeded. A loop that is starting may respond too late."""
        sender = self.project.start(*arguments)
        with suppress(subprocess.TimeoutExpired):
            sender.wait(5)
        sender.kill()
        return sender.wait() == EXIT_SUCCESS

    def signal_processes(self, fault):
        """Return whether there was a process to signal."""
        pi_pids = self.list_pi_processes()
        if fault == "sigint":
            self.process.send_signal(signal.SIGINT)
        if fault in ("kill_piloop", "kill_both"):
            self.process.kill()
            self.process.wait()
            self.ledger.record_cancelled_plan_restore()
        if fault in ("kill_pi", "kill_both"):
            for pid in pi_pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        return fault != "kill_pi" or bool(pi_pids)

    def list_pi_processes(self):
        pids = []
        for pid in self.project.list_processes():
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text() == "pi\n":
                    pids.append(pid)
        return pids

    def kill_remaining_processes(self):
        """A failed assertion can leave a run, or the orphans of a killed one."""
        for pid in self.project.list_processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def assert_invariants(self, report):
        output = self.process.output_path.read_text()
        self.output += output
        status = report["status"]
        assert "Traceback" not in output
        assert self.process.returncode != EXIT_USAGE, "liveness: the command was rejected"
        self.assert_resources_are_bounded(report)
        self.assert_no_data_loss(status)
        if status == "completed":
            self.assert_no_false_completion()
        if status == "completed" and self.scenario.has_commit:
            self.assert_commits_have_only_accepted_work()
        if self.process.returncode != -signal.SIGKILL:
            self.assert_output_is_actionable(output, status)
            if "stop" in self.injected_faults:
                assert status in ("stopped", "completed"), "liveness: `stop` had no effect"

    def assert_resources_are_bounded(self, report):
        iteration_count = report["counters"]["iterations"]
        assert iteration_count >= self.iteration_count, "bounded resources: the count decreased"
        assert iteration_count >= self.agent.session_count, "bounded resources: uncounted session"
        assert iteration_count < MAX_SIMULATED_ITERATIONS, "liveness: the loop makes no progress"
        self.iteration_count = iteration_count
        if self.process.returncode != -signal.SIGKILL:
            assert not self.project.list_processes(), "bounded resources: a process is left"

    def assert_output_is_actionable(self, output, status):
        assert " next " in output.splitlines()[-1], "actionable output: no next command"
        # A run that is interrupted during its start-up leaves the stored status unchanged.
        outcome = f" ({status.upper()}|PAUSED|INTERRUPTED) "
        assert re.search(outcome, output), "actionable output: no outcome"

    def assert_no_data_loss(self, status):
        project = self.project
        ledger = self.ledger
        committed_files = project.shell("git log --branches --format= --name-only").split()
        assert project.read("data") == "mine", "data loss: an ignored file"
        assert "data" not in committed_files, "an ignored file was committed"
        assert ".env" not in committed_files, "a secret file was committed"
        lost_lines = ledger.list_lost_lines(self.output)
        if status not in ("completed", "stopped"):  # The task that discarded them may continue.
            lost_lines -= ledger.discarded_lines
        assert not lost_lines, "data loss: lines of a file"
        plan = project.read("PLAN.md")
        lost_edits = [text for text in ledger.plan_edits if text not in plan]
        assert not lost_edits, "data loss: the user's edit of the plan"
        if status == "completed":
            tip_files = set(project.shell("git ls-tree --name-only HEAD").split())
            assert self.user.committed_files <= tip_files, "data loss: the user's commit"
            for note, attempt_count in ledger.undelivered_notes.items():
                assert attempt_count == self.agent.attempt_count, f"data loss: {note}"

    def list_tasks_to_verify(self):
        """Return the tasks that a completed loop claims: all but those that stayed skipped."""
        if self.is_goal:
            return ["Alpha"]
        return [
            task
            for task in SIMULATED_TASKS
            if task not in self.user.skipped_tasks or "x" in list_task_markers(self.project, task)
        ]

    def assert_no_false_completion(self):
        assert set(self.project.markers) <= {"x", "SKIP"}, "false completion: a task is left"
        for task in self.list_tasks_to_verify():
            gaps = self.ledger.list_verification_gaps(task, self.scenario.has_review)
            assert not gaps, f"false completion: {task}"

    def assert_commits_have_only_accepted_work(self):
        project = self.project
        tip_files = project.shell("git ls-tree --name-only HEAD")
        for task in self.list_tasks_to_verify():
            assert f"work_{task}_" in tip_files, f"false completion: no commit has {task}"
        for commit in project.shell("git rev-list --grep=Finish HEAD").split():
            message = project.shell(f"git log -1 --format=%B {commit}")
            task = re.search(r"Finish (\w+)", message)[1]
            added_files = project.shell(f"git show --format= --name-only --diff-filter=A {commit}")
            owners = set(re.findall(r"work_([A-Za-z]+)", added_files))
            assert owners <= {task}, f"false completion: the commit of {task} has other work"
            verdict = project.shell(f"git show {commit}:verdict.txt")
            assert "fails_check" not in verdict, f"false completion: {task} fails the check"


@parametrize("name", [*NAMED_SCENARIOS, *SIMULATION_SEEDS])
def test_invariants_hold_in_the_simulation(project, name):
    """`name` is a key of NAMED_SCENARIOS, or a seed."""
    scenario = NAMED_SCENARIOS.get(name) or generate_scenario(name)
    seed_count = len(SIMULATION_SEEDS)
    print(f"Replay with: PILOOP_SEEDS={seed_count} make test ARGS=\"-k 'simulation[{name}]'\"")
    print(scenario)
    simulation = Simulation(project, scenario)
    try:
        simulation.run()
    finally:
        print(project.read(".piloop/log"))
        print(project.read("PLAN.md"))
        simulation.kill_remaining_processes()
