"""Record what the released versions store in `.piloop/`, as fixtures for the migration tests.

Run it in a clone with history, after `make test`: `.tools/venv/bin/python .ci/create_fixtures.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fake_pi import decide, run_bash
from test_piloop import (
    BARRIER,
    FIXTURES,
    GOAL,
    MARK_FIRST_DONE,
    ROOT,
    TWO_TASKS,
    Project,
    continue_after,
    wait_until,
)

RELEASES = {1: "3935924", 2: "a894324"}


def create_paused_plan(project):
    """A paused plan with options, notes, a rejection and a backup branch, after an ended loop."""
    plan = "# Plan\n\n## A\n- [ ] Alpha\n- [ ] Beta\n- [ ] Gamma\n\n## B\n- [ ] Alpha\n"
    project.prepare_repository(decide("fail"), plan=None, files={"PLAN.md": plan})
    project.run("run", *GOAL, code=1)
    steps = [run_bash("touch alpha"), decide("complete", "Added alpha", note="Agent note")]
    steps += [run_bash("touch beta"), decide("block", "Which port?")]
    steps += [run_bash("touch gamma ../broken"), decide("complete", "Added gamma")]
    check = "! rm ../broken 2>/dev/null || { echo Gamma is broken; false; }"
    options = "--commit", "--check", check, "--max-cost", 5, "--max-iterations", 1
    project.prepare(None, *steps).run("run", *options, code=4)
    project.run("steer", "Delivered note")
    project.run("resume", "--max-iterations", 3, code=4)
    project.run("steer", "Pending note")


def create_killed_plan(project):
    """A loop that was killed between the agent's done marker and the check."""
    project.prepare(TWO_TASKS, run_bash(MARK_FIRST_DONE), run_bash(BARRIER))
    project.kill_at_barrier("run", "--check", "true", "--max-iterations", 1)
    wait_until(lambda: not project.list_processes())


def create_blocked_goal(project):
    project.prepare(None, continue_after(0), decide("block", "Which port?"))
    project.run("run", *GOAL, code=3)


def remove_system_prompt(session_text):
    """The system prompt is pi's text, and has paths of the recording machine."""
    entries = [json.loads(line) for line in session_text.splitlines()]
    for entry in entries:
        if entry.get("message", {}).get("role") == "system":
            entry["message"] = {"role": "system", "content": "", "timestamp": 0}
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


def record_fixture(project):
    files = {
        str(path.relative_to(project.root)): "" if path.suffix == ".js" else path.read_text()
        for path in sorted(project.directory.rglob("*"))
        if path.is_file() and ".git" not in path.parts and path.name not in ("reserve", "log")
    }
    if not project.plan.exists():  # Only a goal needs its session.
        session = Path(project.get_status()["session"])
        files[str(session.relative_to(project.root))] = remove_system_prompt(session.read_text())
    return {
        "report": json.loads(project.run("report", "--json")),
        "git": project.shell("git fast-export --branches", code=None),
        "files": files,
    }


def main():
    scenarios = {
        "paused": create_paused_plan,
        "killed": create_killed_plan,
        "goal": create_blocked_goal,
    }
    FIXTURES.mkdir(exist_ok=True)
    for version in RELEASES:
        for name, create in scenarios.items():
            with tempfile.TemporaryDirectory() as directory:
                for number, commit in RELEASES.items():
                    source = subprocess.check_output(
                        ["git", "show", f"{commit}:piloop.py"], cwd=ROOT
                    )
                    Path(directory, f"{number}.py").write_bytes(source)
                project = Project(Path(directory), Path(directory, f"{version}.py"))
                create(project)
                project.program = Path(directory, "2.py")  # Version 1 has no `report`.
                text = json.dumps(record_fixture(project), indent=1)
                (FIXTURES / f"{version}-{name}.json").write_text(
                    text.replace(str(project.root), "/ROOT") + "\n"
                )
                project.close()


if __name__ == "__main__":
    main()
