"""Record what a released version stores in `.piloop/`, as fixtures for the migration tests.

Run it in a clone with history, after `make test`:

    .tools/venv/bin/python .ci/create_fixtures.py VERSION
"""

import argparse
import base64
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fake_pi import decide, run_bash
from test_piloop import (
    BARRIER,
    EXIT_BLOCKED,
    EXIT_FAILED,
    EXIT_LIMIT,
    FIXTURES,
    GOAL,
    MARK_ALL_DONE,
    MARK_FIRST_DONE,
    ONE_TASK,
    ROOT,
    TWO_TASKS,
    Project,
    create_plan,
    decide_continue,
    wait_until,
)

RELEASES = {1: "3935924", 2: "a894324", 3: "b51dcd6", 4: "fbada08"}
OBJECT_ID = re.compile(r"\b[0-9a-f]{40}\b")
OMITTED_FILES = "reserve", "log", "index"  # No release reads them after a restart.


def create_paused_plan(project):
    """A paused plan with options, notes, a rejection and a backup branch, after an ended loop."""
    plan = "# Plan\n\n## A\n- [ ] Alpha\n- [ ] Beta\n- [ ] Gamma\n\n## B\n- [ ] Alpha\n"
    project.prepare_repository(decide("fail"), plan=None, files={"PLAN.md": plan})
    project.run("run", *GOAL, code=EXIT_FAILED)
    steps = [run_bash("touch alpha"), decide("complete", "Added alpha", note="Agent note")]
    steps += [run_bash("touch beta"), decide("block", "Which port?")]
    steps += [run_bash("touch gamma ../broken"), decide("complete", "Added gamma")]
    check = "! rm ../broken 2>/dev/null || { echo Gamma is broken; false; }"
    options = "--commit", "--check", check, "--max-cost", 5, "--max-iterations", 1
    project.prepare(None, *steps).run("run", *options, code=EXIT_LIMIT)
    project.run("steer", "Delivered note")
    project.run("resume", "--max-iterations", 3, code=EXIT_LIMIT)
    project.run("steer", "Pending note")


def create_killed_plan(project):
    """A loop that was killed between the agent's done marker and the check."""
    project.prepare(TWO_TASKS, run_bash(MARK_FIRST_DONE), run_bash(BARRIER))
    project.kill_at_barrier("run", "--check", "true", "--max-iterations", 1)
    wait_until(lambda: not project.list_processes())


def create_committed_plan(project):
    """A loop that was killed between the commit of its first task and the record of that commit."""
    steps = run_bash("touch alpha"), decide("complete", "Added alpha")
    project.prepare_repository(*steps, plan=None, files={"PLAN.md": TWO_TASKS})
    project.write_script(".git/hooks/post-commit", BARRIER)
    project.kill_at_barrier("run", "--commit")
    project.release_barrier()
    wait_until(lambda: not project.list_processes())


def create_guarded_plan(project):
    """A loop that was killed with a saved plan guard, after the agent marked all tasks done."""
    project.prepare_repository(run_bash(MARK_ALL_DONE), run_bash(BARRIER), plan=create_plan(3))
    project.kill_at_barrier("run")
    wait_until(lambda: not project.list_processes())
    assert project.read(".piloop/guard.md") == create_plan(3)


def create_completed_plan(project):
    steps = run_bash("touch alpha"), decide("complete", "Added alpha", note="Agent note")
    project.prepare_repository(*steps, plan=None, files={"PLAN.md": ONE_TASK})
    project.run("run", "--commit", "--check", "test -e old", "--max-cost", 5)


def create_uncommitted_plan(project):
    """A loop without --commit that was paused within its second task, with checkpoint refs."""
    steps = run_bash("echo first > alpha"), decide("complete", "Added alpha")
    steps += run_bash("echo half > beta"), decide("continue", "Half of beta")
    project.prepare_repository(*steps).run("run", "--max-iterations", 2, code=EXIT_LIMIT)


def create_blocked_goal(project):
    project.prepare(None, decide_continue(0), decide("block", "Which port?"))
    project.run("run", *GOAL, code=EXIT_BLOCKED)


def remove_system_prompt(session_text):
    """The system prompt is pi's text, and has paths of the recording machine."""
    entries = [json.loads(line) for line in session_text.splitlines()]
    for entry in entries:
        if entry.get("message", {}).get("role") == "system":
            entry["message"] = {"role": "system", "content": "", "timestamp": 0}
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)


def export_trees(project, stored_text):
    """Return the ids of the trees that `stored_text` names, and a pack of them in base64."""
    tree_ids = []
    for object_id in sorted(set(OBJECT_ID.findall(stored_text))):
        if project.shell(f"git cat-file -t {object_id}", code=None) == "tree\n":
            tree_ids.append(object_id)
    if not tree_ids:
        return {}
    project.write("../tree-ids", "\n".join(tree_ids) + "\n")
    project.shell("git pack-objects -q --revs --stdout < ../tree-ids > ../trees.pack")
    pack = (project.root / "trees.pack").read_bytes()
    return {"tree_ids": tree_ids, "tree_pack": base64.b64encode(pack).decode()}


def record_fixture(project):
    files = {
        str(path.relative_to(project.root)): "" if path.suffix == ".js" else path.read_text()
        for path in sorted(project.directory.rglob("*", recurse_symlinks=True))
        if path.is_file() and ".git" not in path.parts and path.name not in OMITTED_FILES
    }
    if not project.plan.exists():  # Only a goal needs its session.
        session = Path(project.get_status()["session"])
        files[str(session.relative_to(project.root))] = remove_system_prompt(session.read_text())
    list_refs = "git for-each-ref --format='%(refname) %(objectname)'"
    refs = dict(line.split() for line in project.shell(list_refs, code=None).splitlines())
    return {
        "report": json.loads(project.run("report", "--json")),
        "git": project.shell("git fast-export --branches", code=None),
        "refs": refs,
        "has_symlink": (project.directory / ".piloop").is_symlink(),
        **export_trees(project, "\n".join([*files.values(), *refs.values()])),
        "files": files,
    }


def extract_release(version, directory):
    path = directory / f"release-{version}" / "piloop.py"
    path.parent.mkdir(exist_ok=True)
    command = ["git", "show", f"{RELEASES[version]}:piloop.py"]
    path.write_bytes(subprocess.check_output(command, cwd=ROOT))
    return path


def main():
    parser = argparse.ArgumentParser(description="Record the migration fixtures of one format.")
    parser.add_argument("version", type=int, choices=RELEASES, help="the state format to record")
    version = parser.parse_args().version
    scenarios = {
        "paused": create_paused_plan,
        "killed": create_killed_plan,
        "goal": create_blocked_goal,
    }
    if version >= 3:
        scenarios["committed"] = create_committed_plan
    if version == 3:  # No other format stores the plan guard in a file.
        scenarios["guarded"] = create_guarded_plan
    if version >= 4:
        scenarios |= {"completed": create_completed_plan, "uncommitted": create_uncommitted_plan}
    FIXTURES.mkdir(exist_ok=True)
    for name, create_scenario in scenarios.items():
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            project = Project(root, extract_release(version, root))
            create_scenario(project)
            if version == 1:  # It has no `report` command.
                project.program = extract_release(2, root)
            text = json.dumps(record_fixture(project), indent=1)
            (FIXTURES / f"{version}-{name}.json").write_text(
                text.replace(str(project.root), "/ROOT") + "\n"
            )
            project.close()


if __name__ == "__main__":
    main()
