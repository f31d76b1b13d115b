#!/usr/bin/env python3
"""Run the pi coding agent unattended, through a Markdown plan or toward a goal.

Invariants: nothing hangs; only verified work is reported as done; no work is lost, however the
process ends; limits hold and no child process outlives the loop; the last lines of output state
the outcome and the next command.

Each section uses only the sections above it, and the first four have no side effects. All waiting
is done by `Reactor.wait_until`, so the code above it is sequential. `IterationError` ends an
iteration, and `LoopExit` ends the run.

An iteration of a plan writes in this order. Every start terminates orphans and then calls the
idempotent `finalize_iteration` and `close_task`, so recovery is the normal path.

    Write                                     What the next start does after a crash
    1. plan.md, and a record in state.json    Counts the iteration as interrupted.
    2. The plan guard, before a tool call     Restores the plan if the call removed from it.
    3. The agent's done markers, reopened     Reopens them.
    4. The record, as verified                Discards the completion, unless step 5 finished.
    5. The done markers, then the commit      Accepts the completion if all of them exist.
    6. The record, with a blocked marker      Writes that marker to the plan.
    7. The backup branch, then the rollback   Backs up and rolls back what remains.

MIT license. Copyright (c) 2027 the piloop contributors.
"""

lazy import argparse  # piloop requires Python 3.15 or later: `uv python install 3.15`
lazy import copy
lazy import errno
lazy import fcntl
lazy import glob
lazy import io
lazy import json
lazy import math
lazy import os
lazy import queue
lazy import re
lazy import selectors
lazy import shlex
lazy import shutil
lazy import signal
lazy import subprocess
lazy import sys
lazy import textwrap
lazy import threading
lazy import time
lazy import traceback
lazy import zlib
lazy from abc import ABC, abstractmethod
lazy from bisect import bisect
lazy from collections import Counter
lazy from collections.abc import Callable, Container, Iterable, Iterator
lazy from contextlib import contextmanager, suppress
lazy from dataclasses import dataclass, field, fields, is_dataclass
lazy from datetime import datetime
lazy from enum import StrEnum, auto
lazy from functools import cache, cached_property, partial
lazy from itertools import batched, pairwise, starmap
lazy from operator import attrgetter, itemgetter
lazy from pathlib import Path
lazy from typing import Any, NoReturn

# === Data model ===================================================================================

VERSION = "3.0.0"
STATE_VERSION = 3
PI_VERSION = [1, 12]
INSTALL_PI = "npm install -g @earendil-works/pi-coding-agent"
DEFAULT_PROMPT_FILE = ".loop-prompt.md"

KB = 1024
MB = 1024 * KB
MAX_PLAN_BYTES = 8 * MB
MAX_PLAN_LINES = 300_000
MAX_TEXT_BYTES = 256 * KB
MAX_RPC_RECORD_BYTES = 64 * MB
MAX_DELAY_SECONDS = 1e9  # Keeps every timestamp within the range of `time.localtime`.

type Json = dict[str, Any]
type TaskKey = list[Any]  # The result of `Plan.get_key`.
type Records = list[IterationRecord]
type Nodes = list[PlanNode]

RUNNING_STATUSES = "running", "waiting"
ENDED_STATUSES = "completed", "failed", "stopped"
LAST_ATTENTION_EXIT_CODE = 5  # A status is an attention event if its exit code is at most this.
EXIT_CODES = frozendict(
    completed=0,
    failed=1,
    blocked=3,
    duration_limit=4,
    iteration_limit=4,
    cost_limit=4,
    token_limit=4,
    protocol_error=5,
    stalled=5,
    agent_error=5,
    paused=6,
    forked=6,
    stopped=6,
    interrupted=70,
)


class Outcome(StrEnum):
    """How an iteration ended."""

    RUNNING = auto()
    COMPLETED = auto()
    CONTINUED = auto()
    BLOCKED = auto()  # The decision was `block` or `fail`.
    REJECTED = auto()
    PROCESSES_RUNNING = auto()  # A goal's completion may depend on background processes.
    IDLE = auto()  # The decision was `continue`, with no other tool call.
    NO_DECISION = auto()
    TIMEOUT = auto()
    REPETITION = auto()
    BAD_REQUEST = auto()
    ERROR = auto()
    INTERRUPTED = auto()


class UsageError(Exception):
    """Invalid input or configuration: exit 2. The message names the cause and the fix."""


# Each start generates the methods of a dataclass, so the unused ones are disabled.
@dataclass(eq=False, repr=False)
class IterationError(Exception):
    """Ends the current iteration. The fields are those of `IterationRecord`."""

    outcome: Outcome
    reason: str
    output: str = ""


@dataclass(eq=False, repr=False)
class LoopExit(Exception):
    """Ends the run. It is also the stored status of the loop."""

    status: str = "running"
    summary: str = ""
    evidence: str = ""
    origin: str = "extension"  # "agent" if `summary` or `evidence` contains the agent's text.
    signal_number: int = 0
    cause: str = ""  # The condition that `resume` accepts: "git", or a key of `PAUSE_SUMMARIES`.
    has_question: bool = False
    repair_command: str = ""  # A shell command that must precede `resume`.
    resume_options: str = ""

    @property
    def exit_code(self) -> int:
        return 128 + self.signal_number if self.signal_number else EXIT_CODES[self.status]


def declare_option(default: Any, metavar: str, traits: str, doc: str) -> Any:
    """Declare a field of `Options` for the command line, the help and the state.

    `metavar` selects the parser. The first word of `traits` is the group in the help. The others
    are "plan" or "goal" (applies only to that objective), "update" (accepted by that command),
    "positive", and "forward" (passed to pi).
    """
    metadata = {"metavar": metavar, "traits": traits}
    if default == []:
        return field(default_factory=list, doc=doc, metadata=metadata)
    return field(default=default, doc=doc, metadata=metadata)


@dataclass(eq=False, repr=False)
class Options:
    """The stored options. Durations are in seconds; 0 and the empty string mean disabled."""

    plan: str = declare_option("PLAN.md", "PATH", "objective plan", "Markdown plan (PLAN.md)")
    prompt: str = declare_option(
        "", "PATH", "objective plan", "prompt template (.loop-prompt.md, else built in)"
    )
    unit: str = declare_option(
        "auto",
        "auto|box|h1|h2|h3|h4|h5|h6",
        "objective plan",
        "make each checkbox, or each heading of one level, a task (auto)",
    )
    goal: str = declare_option("", "TEXT", "objective", "run a goal; - reads standard input")
    every: float = declare_option(
        0.0,
        "INTERVAL",
        "objective goal update positive",
        "time between a goal's iterations (auto: the agent chooses)",
    )
    session: str = declare_option(
        "", "FILE", "objective goal", "pi conversation that a goal continues; '' starts one"
    )
    check: str = declare_option(
        "", "CMD", "verification update", "shell command that must pass before work is done"
    )
    review: bool = declare_option(False, "", "verification", "have a new session review the work")
    review_model: str = declare_option("", "MODEL", "verification", "--review, on this model")
    commit: bool = declare_option(
        False, "", "verification", "commit accepted work; move blocked work to a backup branch"
    )
    max_iterations: int = declare_option(
        100, "N", "limits update positive", "pause after N iterations in total (100)"
    )
    max_stalls: int = declare_option(
        3,
        "N",
        "limits update",
        "block a task, or pause a goal, after N iterations without progress (3)",
    )
    max_duration: float = declare_option(
        0.0, "DURATION", "limits update", "pause this long after the start (24h for a goal)"
    )
    max_cost: float = declare_option(0.0, "USD", "limits update", "pause at this total cost")
    max_tokens: int = declare_option(0, "N", "limits update", "pause at this total of tokens")
    iteration_timeout: float = declare_option(
        1800.0, "DURATION", "timeouts update positive", "abort an attempt or a check after (30m)"
    )
    poll_interval: float = declare_option(
        30.0, "DURATION", "timeouts update positive", "query pi after no output for (30s)"
    )
    abort_grace: float = declare_option(
        30.0, "DURATION", "timeouts update positive", "restart pi after no response for (30s)"
    )
    provider_wait: float = declare_option(
        21600.0, "DURATION", "timeouts update", "retry a rate limit or an outage for (6h)"
    )
    on_attention: str = declare_option(
        "",
        "CMD",
        "output update",
        "shell command to run when the loop ends or pauses itself; its input is `status --json`",
    )
    log: str = declare_option("", "PATH", "output", "also append the output to this file")
    verbose: bool = declare_option(False, "", "output", "add thinking, tool results and stderr")
    debug: bool = declare_option(False, "", "output", "add all messages to and from pi")
    pi_bin: str = declare_option("pi", "CMD", "pi", "command that starts pi (pi)")
    dialog_policy: str = declare_option(
        "cancel", "cancel|allow|deny", "pi", "answer to dialogs of pi's extensions (cancel)"
    )
    model: str = declare_option("", "MODEL", "pi forward", "model, such as PROVIDER/ID")
    thinking: str = declare_option(
        "", "off|minimal|low|medium|high|xhigh|max", "pi forward", "thinking level"
    )
    session_dir: str = declare_option("", "DIR", "pi forward", "directory for session files")
    no_session: bool = declare_option(False, "", "pi forward plan", "save no session files")
    tools: str = declare_option("", "LIST", "pi forward", "enable only these tools")
    exclude_tools: str = declare_option("", "LIST", "pi forward", "disable these tools")
    append_system_prompt: list[str] = declare_option(
        [], "TEXT", "pi forward", "add to the system prompt; repeatable"
    )
    skill: list[str] = declare_option([], "PATH", "pi forward", "load a skill; repeatable")
    approve: bool | None = declare_option(None, "", "pi", "trust the project's .pi resources")
    pi_args: list[str] = declare_option([], "", "", "the arguments after --")


def list_options(trait: str) -> list[str]:
    return [option.name for option in fields(Options) if trait in option.metadata["traits"]]


def declare_list() -> Any:
    return field(default_factory=list)


@dataclass(eq=False, repr=False)
class Decision:
    """The arguments of a valid call of the decision tool."""

    decision: str = ""
    summary: str = ""
    evidence: str = ""
    delay_seconds: float = 0.0
    note: str = ""


@dataclass(eq=False, repr=False, kw_only=True)
class IterationRecord(Decision):
    """One iteration. Prompts, stall counts and the report are queries over these."""

    task: str = ""  # The task's text, or the goal.
    key: TaskKey = declare_list()
    checkbox_keys: list[TaskKey] = declare_list()  # The checkboxes assigned to the agent.
    iterations: int = 1  # Only a migrated record has another count.
    outcome: Outcome = Outcome.RUNNING
    reason: str = ""  # What rejected or interrupted it. The text before a colon is piloop's own.
    output: str = ""  # Of a check, a hook or pi. It may contain secrets.
    seconds: float = 0.0
    tokens: int = 0
    cost: float = 0.0
    sessions: list[str] = declare_list()
    user_notes: list[str] = declare_list()  # Delivered during this iteration.
    plan_restored: bool = False
    ran_git_discard: bool = False  # The agent ran a git command that can discard changes.
    warnings: list[str] = declare_list()  # Reasons to inspect this task first.
    marker: str = ""  # The marker with which this loop blocked the task.
    commit_parent: str = ""  # HEAD, saved before `git commit` runs.
    commit: str = ""
    files: list[str] = declare_list()  # In `commit`, or on `branch`.
    branch: str = ""
    had_no_verifier: bool = False  # Neither a check nor a review was enabled.
    is_verified: bool = False
    is_finalized: bool = False
    is_closed: bool = False  # The task has ended, and needs no further rollback.


def describe_failure(source: IterationRecord | IterationError) -> str:
    return f"{source.reason}:\n{source.output}" if source.output else source.reason


@dataclass(eq=False, repr=False)
class CheckState:
    """The last result of `--check` with an empty `PILOOP_TASK`."""

    command: str = ""
    passed: bool = False
    failure: str = ""  # Sent to the agent until a completion passes.


@dataclass(eq=False, repr=False)
class GitState:
    """What separates the current task's changes from all others."""

    start_commit: str = ""  # HEAD at the start of the loop.
    branch: str = ""
    base_commit: str = ""  # The last accepted commit. An unborn HEAD is the empty tree.
    base_tree: str = ""  # The work tree without the task's changes; empty if it is not known yet.
    review_tree: str = ""  # The work tree before the review, while a review is running.
    review_commit: str = ""
    pause_commit: str = ""
    pause_tree: str = ""
    agent_staged: list[str] = declare_list()  # Excluded files that were staged when last read.
    user_staged: list[str] = declare_list()  # These are never excluded.
    commit_intervals: list[list[float]] = declare_list()  # The agent's calls of `git commit`.
    excluded: Json = field(default_factory=dict)  # The kind of each exclusion that was logged.


@dataclass(eq=False, repr=False)
class LoopState:
    """The contents of `.piloop/state.json`."""

    version: int = STATE_VERSION
    exit: LoopExit = field(default_factory=LoopExit)
    options: Options = field(default_factory=Options)
    check: CheckState = field(default_factory=CheckState)
    git: GitState = field(default_factory=GitState)
    iterations: int = 0
    tokens: int = 0
    cost: float = 0.0
    tasks_done: int = 0
    tasks_total: int = 0
    started_at: float = field(default_factory=time.time)
    elapsed_seconds: float = 0.0
    next_iteration_at: float = 0.0
    model: str = ""  # The model of the first start.
    session: str = ""
    is_detached: bool = False
    log_offset: int = 0  # Where the output of the latest run starts in the log.
    pending_notes: list[str] = declare_list()
    latest_summary: str = ""
    pending_pauses: Json = field(default_factory=dict)  # The lines of evidence, by cause.
    # The last record is stored here, so that it and the totals are written atomically.
    record: IterationRecord = field(
        default_factory=lambda: IterationRecord(iterations=0, is_finalized=True, is_closed=True)
    )
    record_count: int = 0  # Lines of records.jsonl beyond this count were left by a crash.

    @property
    def is_running(self) -> bool:
        return self.exit.status in RUNNING_STATUSES

    @property
    def has_ended(self) -> bool:
        return self.exit.status in ENDED_STATUSES

    def list_reached_limits(self) -> list[tuple[str, str, float]]:
        """Return the status, the option name and the amount used of each reached limit."""
        limits = [
            ("duration_limit", "max_duration", time.time() - self.started_at),
            ("cost_limit", "max_cost", round(self.cost, 9)),
            ("token_limit", "max_tokens", self.tokens),
            ("iteration_limit", "max_iterations", self.iterations),
        ]
        return [limit for limit in limits if 0 < getattr(self.options, limit[1]) <= limit[2]]


# === Plan parsing =================================================================================

OPEN = "open"
DONE = "done"
BLOCKED = "blocked"
MANUAL = "manual"
SKIPPED = "skipped"
CHECKBOX_LEVEL = 7  # Headings have the levels 1 to 6, and the root has level 0.

MARKER_PATTERNS = frozendict(
    open=r"[-/~]?",
    done=r"[xv\N{CHECK MARK}\N{HEAVY CHECK MARK}]\ufe0f?",
    blocked=r"[!?]|blocked.*",
    manual=r"manual(?:\s*+:.*|\s++[^\w\s].*)?",
    skipped=r"(?:skip|skipped|deferred|reverted)(?:\s*+:.*|\s++[^\w\s].*)?",
)
MARKER_STATE = "(?i)" + "|".join(f"(?P<{name}>{text})" for name, text in MARKER_PATTERNS.items())
LINE_PREFIX = r"""(?x)
    (?P<indent> (?: [\s>\ufeff\u200b] | \x1b\[[\d;]*m )*+ )     # Includes pasted color codes.
    (?P<bullets> (?: (?: [-*+] | \d[\d.]{0,9}[.)] | \d[\d.]{2,9}(?=\s+\[) ) \s+ (?=\S) )*+ )
"""
MARKER = r"""(?x)
    \\?\[ (?P<label> (?: [^][] | \[ [^][]* \] )*+ | [^]]* ) \]  # A reason may contain brackets.
    (?!\()                                                      # Not a link.
    (?P<star> \\?\* (?!\S) )?
"""
TAG = r"""(?x)
    (?<!`) (?P<ticks>`++) .{1,500}? (?P=ticks)                  # Inline code is skipped.
    | (?: ^[\s*_]*+ \[ (?= (?i: manual | skip | deferred | reverted
                                | blocked \s* (?: [^\w\s] | by\b | on\b ) ) )
        | \s? (?<![\w\]]) \[ (?= MANUAL | SKIP | DEFERRED | REVERTED | BLOCKED ) )
      (?P<label> (?: [^][] | \[ [^][]{0,99} \] ){1,999}+ ) \] (?!\()
"""
POSSIBLE_CHECKBOX = r"""(?xi)
    ^ [^\w`<]{0,99}? (?: [\w.]{1,9}[.)\d]\s++ | \d+[.)] )?      # Any bullet, number or id.
      [\[\uff3b] \s*+ (?: [^\]\dp]? \s*+ []\uff3d] | todo | wip | done | doing | in.progress
                        | pending | blocked | manual | skip | deferred ) (?! \( | [\w\s]*+ \]\( )
    | (?: ^\s*+\#[^`]*? | \|\s*+ ) \[[\sx]?\]
"""
LIST_LABEL = r"\*\*.*\*\*:?|.*:"  # A paragraph that introduces the lists after it.
HEADING = r"(#(?=\s)|#{2,6}(?!#))(.*)"
FRONT_MATTER = r"\ufeff?---\s*[\r\n][\w-]+:"
# Emoji, emphasis or a section number.
HEADING_PREFIX = r"(?i)(?:\d\ufe0f?\u20e3|:\w{1,30}:|\d[\d.]{0,8}\s|[\W_]){0,20}?"
TASK_NUMBER = r"[\W_]{0,4}((?-i:[A-Z]?)\d+(?:\.\d+)*)"
NUMBERED_HEADING = HEADING_PREFIX + r"(?:task|step|story|user story|us|issue)" + TASK_NUMBER
CRITERIA_HEADING = HEADING_PREFIX + r"(?:(?:acceptance|success) criteria|definition of done)[\W_]*$"
OUT_OF_SCOPE_HEADING = HEADING_PREFIX + (
    r"(?:out.of.scope|not.in.scope|non.?goals?|deferred|postponed|not planned|won.?t (?:do|fix)"
    r"|future(?: enhancements| improvements| considerations| ideas)?|later|someday|icebox)"
    r"(?: work| tasks| items)?(?: (?:for|to|until) .*)?\s*(?:$|[^\w\s-]|_|-\s)"
)


class PlanNode:
    """A heading, a checkbox or the root. Line numbers are indexes into `Plan.lines`."""

    def __init__(self, level: int, line: int, text: str, parent: Any, scope: str) -> None:
        self.level = level
        self.line = line
        self.text = text  # Without the marker and tags.
        self.parent = parent
        self.scope = scope  # What identifies it as a parent in a task key.
        self.state = OPEN  # Its own state, or else one that it inherits.
        self.label = ""  # The text between the brackets of the marker or tag that set `state`.
        self.column = 0  # Where the marker starts, or the indent of a heading.
        self.lines: list[int] = []  # Its own lines, without those of its descendants.
        self.outer_lines: tuple[int, ...] = ()  # The list label and the items that contain it.
        self.end = 0  # The last line of its subtree.
        self.has_checkbox = level == CHECKBOX_LEVEL  # In its subtree.
        self.task: Any = None  # The task that contains it, or None. A task contains itself.
        self.anchor: Any = None  # A task runs after the other tasks under this node.
        self.checkboxes: Nodes = []  # Set for a task only.

    def list_path(self) -> Nodes:
        """Return this node and its ancestors, innermost first."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path


@cache
def get_marker_state(label: str | None) -> str | None:
    """Return the state for the `label` of a match of `MARKER` or `TAG`, if it has one."""
    match = label is not None and re.fullmatch(MARKER_STATE, label.rstrip("\\").strip())
    return match.lastgroup if match else None


def remove_tags(text: str) -> str:
    if "[" not in text:
        return text
    return re.sub(TAG, lambda tag: "" if get_marker_state(tag["label"]) else tag[0], text)


class PlanParser:
    """Builds the tree of a plan, and assigns each line to a node."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.section = PlanNode(0, -1, "", None, "")
        self.nodes = [self.section]
        self.section.column = MAX_PLAN_BYTES  # The first heading may have any indent.
        self.items: list[tuple[int, PlanNode, int]] = []  # Open list items: indent, owner, line.
        self.label_lines: list[int] = []
        self.suspect_lines: list[int] = []  # These may have been intended as checkboxes.
        self.hidden_lines: list[int] = []  # The same, in code fences and comments.
        self.block_end = ""  # Matches the last line of the open code fence or comment.
        self.block_start = self.block_indent = 0
        self.follows_text = False
        for index, line in enumerate(lines):
            self.parse_line(index, line)
            self.get_owner().lines.append(index)
        if self.block_end:
            self.report_unclosed_block()

    def report_unclosed_block(self) -> None:
        self.suspect_lines += self.hidden_lines[bisect(self.hidden_lines, self.block_start) :]

    def get_owner(self) -> PlanNode:
        return self.items[-1][1] if self.items else self.section

    def parse_line(self, index: int, line: str) -> None:
        prefix: Any = re.prefixmatch(LINE_PREFIX, line)
        content = line[prefix.end() :].rstrip()
        indent = len(re.sub(r"> ?|[\ufeff\u200b]|\x1b.*?m", "", prefix["indent"]).expandtabs(4))
        marker: Any = prefix["bullets"] and re.prefixmatch(MARKER, content)
        state = marker and get_marker_state(marker["label"])
        is_suspect = not state and re.search(POSSIBLE_CHECKBOX, line)
        if state and self.items and indent <= self.items[-1][0] < self.block_indent:
            self.block_end = ""  # A block ends with the list item that contains it.
        if self.block_end:
            if state or is_suspect:
                self.hidden_lines.append(index)
            if indent < self.block_indent + 4 and re.search(self.block_end, line):
                self.block_end = ""
            elif re.search(self.block_end, re.sub(r"(?<=[`~])\w+", "", content)):
                self.report_unclosed_block()  # This line opens a fence inside of one.
                self.block_start = index
            return
        if is_suspect:
            self.suspect_lines.append(index)
        is_list_item = prefix["bullets"] and content.strip("*- ")
        heading = not is_list_item and re.prefixmatch(HEADING, content)
        is_rule = not state and re.fullmatch(r"[-=*_]+", content)
        if is_list_item or heading or is_rule or (content and not self.follows_text):
            # One additional space is a typing error, not a level of nesting.
            while self.items and indent < self.items[-1][0] + 2:
                self.follows_text = False
                self.items.pop()
        if state:
            node = self.add_node(CHECKBOX_LEVEL, index, content[marker.end() :], marker)
            node.column = prefix.end()
            node.outer_lines = *self.label_lines, *(item[2] for item in self.items)
            self.items.append((indent, node, index))
        elif is_list_item:
            self.items.append((indent, self.get_owner(), index))
        elif not self.items and indent < self.section.column + 4:  # Otherwise it is indented code.
            self.parse_section_line(index, indent, content)
        self.open_block(index, indent, content)
        self.follows_text = bool(content) and not (heading or is_rule or self.block_end)

    def parse_section_line(self, index: int, indent: int, content: str) -> None:
        if heading := re.prefixmatch(HEADING, content):
            self.add_heading(len(heading[1]), index, indent, heading[2].strip("# "))
        elif self.follows_text and re.fullmatch(r"=+|--+", self.lines[index].strip()):
            text_line = self.section.lines.pop()
            self.add_heading(1 if "=" in content else 2, text_line, indent, self.lines[text_line])
            self.section.lines.append(text_line)
        elif re.fullmatch(LIST_LABEL, content):
            self.label_lines = [index]

    def open_block(self, index: int, indent: int, content: str) -> None:
        self.block_start = index
        self.block_indent = indent
        if fence := re.prefixmatch(r"`{3,}(?=[^`]*$)|~{3,}", content):
            self.block_end = rf"^[\s>]*{fence[0]}+\s*$"
        elif content.startswith("<!--") and "-->" not in content:
            self.block_end = "-->"
            self.block_indent = indent if self.items else MAX_PLAN_BYTES  # Any indent closes it.
        elif index == 0 and re.prefixmatch(FRONT_MATTER, "".join(self.lines[:3])):
            self.block_end = r"^(---|\.\.\.)\s*$"

    def add_heading(self, level: int, index: int, indent: int, text: str) -> None:
        while self.section.level >= level:
            self.section = self.section.parent
        self.section = self.add_node(level, index, text, None)
        self.section.column = indent
        self.label_lines = []
        if re.prefixmatch(OUT_OF_SCOPE_HEADING, self.section.text):
            self.section.state = SKIPPED

    def add_node(self, level: int, index: int, text: str, marker: Any) -> PlanNode:
        plain_text = " ".join(remove_tags(text).split())
        scope = f"{self.section.scope} > {plain_text[:100]}"
        node = PlanNode(level, index, plain_text, self.get_owner(), scope)
        for bracket in [marker, *re.finditer(TAG, text)] if "[" in text else [marker]:
            if bracket and node.state == OPEN and (state := get_marker_state(bracket["label"])):
                node.state = state
                node.label = bracket["label"]
        if node.state == OPEN and marker and marker["star"]:
            node.state = SKIPPED
        elif node.state == OPEN:
            ancestor = node.parent
            while ancestor.state == DONE:
                ancestor = ancestor.parent
            node.state = ancestor.state
            node.label = ancestor.label
        self.nodes.append(node)
        return node


class Plan:
    """One version of a plan: its tree, its tasks and the state of each checkbox."""

    def __init__(self, text: str, unit: str = "auto") -> None:
        self.text = text
        self.unit = unit
        self.lines = io.StringIO(text, newline="").readlines()
        parser = PlanParser(self.lines)
        self.nodes = parser.nodes
        self.states = {node: node.state for node in self.nodes if node.has_checkbox}
        self.suspect_lines = parser.suspect_lines + ([] if self.states else parser.hidden_lines)
        self.nodes_by_text: dict[str, Nodes] = {}
        for node in reversed(self.nodes[1:]):
            self.nodes_by_text.setdefault(node.text, []).append(node)
            node.end = max(node.end, node.lines[-1])
            node.parent.end = max(node.parent.end, node.end)
            node.parent.has_checkbox |= node.has_checkbox
        self.assign_tasks()
        self.tasks = [node for node in self.nodes if node.task is node]
        self.shared_nodes = [node for node in self.nodes if not node.task]

    def assign_tasks(self) -> None:
        headings = [node for node in self.nodes if node.has_checkbox and node not in self.states]
        criteria = {node for node in headings if re.prefixmatch(CRITERIA_HEADING, node.text)}
        task_headings = {node for node in headings if f"h{node.level}" == self.unit}
        if self.unit == "auto":
            numbered = {node for node in headings if re.prefixmatch(NUMBERED_HEADING, node.text)}
            task_headings = (numbered | criteria) - {*node.list_path()[1:] for node in numbered}
        for node in self.nodes[1:]:
            if node.parent.task in task_headings:
                node.task = node.parent.task
            elif node in task_headings or node in self.states:
                node.task = node
                node.anchor = node.parent if node in criteria else node
            if node in self.states:
                node.task.checkboxes.append(node)

    def list_checkboxes(self, state: str, task: PlanNode | None = None) -> Nodes:
        nodes = task.checkboxes if task else self.states
        return [node for node in nodes if self.states[node] == state]

    def get_task_state(self, task: PlanNode) -> str:
        states = map(self.states.__getitem__, task.checkboxes)
        return min(states, key=[BLOCKED, OPEN, DONE, MANUAL, SKIPPED].index, default="removed")

    def count_progress(self) -> tuple[int, int]:
        """Return the number of checkboxes that are done, and of all that count."""
        counts = Counter(self.states.values())
        return counts[DONE], counts[OPEN] + counts[DONE] + counts[BLOCKED]

    def find_next_task(self, within: PlanNode | None = None) -> PlanNode | None:
        """Return the first task that can run, children before their parent and criteria last."""
        within = within or self.nodes[0]
        blocked = {*node.list_path() for node in self.list_checkboxes(BLOCKED)}
        candidates: Nodes = [
            node.task
            for node in self.list_checkboxes(OPEN)
            if within.line <= node.line <= within.end and node.task.anchor not in blocked
        ]
        return min(candidates, key=lambda task: (task.anchor.end, -task.anchor.line), default=None)

    def list_duplicates(self, text: str, scope: str) -> Nodes:
        return [node for node in self.nodes_by_text.get(text, []) if node.parent.scope == scope]

    def get_key(self, node: PlanNode) -> TaskKey:
        """Return a JSON value that identifies `node` in other versions of the plan."""
        duplicates = self.list_duplicates(node.text, node.parent.scope)
        is_unique = len(self.nodes_by_text[node.text]) == 1
        return [node.text, node.parent.scope, duplicates.index(node), len(duplicates), is_unique]

    def list_open_keys(self, task: PlanNode) -> list[TaskKey]:
        return list(map(self.get_key, self.list_checkboxes(OPEN, task)))

    def find_node(self, key: TaskKey) -> PlanNode | None:
        if not key:
            return None
        text, scope, index, duplicate_count, was_unique = key
        duplicates = self.list_duplicates(text, scope)
        # The index alone would select the wrong checkbox after a duplicate is deleted.
        if len(duplicates) == duplicate_count:
            return duplicates[int(index)]
        matches = self.nodes_by_text.get(text, [])
        return matches[0] if was_unique and len(matches) == 1 else None

    def find_checkboxes(self, keys: list[TaskKey], *states: str) -> Nodes:
        """Return the checkboxes that match `keys` and have one of `states`."""
        return [
            node for node in map(self.find_node, keys) if node and self.states.get(node) in states
        ]

    def replace_markers(self, keys: list[TaskKey], marker: str, *states: str) -> Plan:
        """Return the plan with `marker` in place of the marker and tags of `find_checkboxes`."""
        nodes = self.find_checkboxes(keys, *states)
        plan = copy.copy(self)
        plan.lines = self.lines.copy()
        for node in nodes:
            line = self.lines[node.line]
            rest = re.sub(MARKER, "", line[node.column :], count=1)
            plan.lines[node.line] = line[: node.column] + marker + remove_tags(rest)
        plan.text = "".join(plan.lines)
        # Marking an open checkbox done affects no other node, so the tree is reused.
        plan.states = self.states | dict.fromkeys(nodes, DONE)
        return Plan(plan.text, self.unit) if nodes and marker != "[x]" else plan


def add_missing_checkboxes(plan: Plan) -> Plan:
    """Apply the rules of a new loop to "Task N" headings, which must not be ignored silently."""
    lines = plan.lines.copy()
    newline = "\r\n" if "\r\n" in plan.text else "\n"
    mentioned = {*re.findall(rf"(?i)\btask{TASK_NUMBER}", node.text) for node in plan.states}
    for node in plan.shared_nodes:
        match = re.prefixmatch(f"{HEADING_PREFIX}task{TASK_NUMBER}", node.text)
        if not match or node.has_checkbox or node.state != OPEN:
            continue
        if plan.unit == f"h{node.level}":
            index = node.lines[-1]
            last_line = lines[index].rstrip("\r\n")
            lines[index] = newline.join([last_line, f"- [ ] Complete {node.text}", "", ""])
        elif plan.unit == "auto" and match[1] not in mentioned:
            raise UsageError(
                f'The heading "{node.text[:80]}" on line {node.line + 1} has no checkbox, so it'
                f" would not run. Pass --unit h{node.level} to run such headings as tasks, or"
                " --unit box to run only the checkboxes."
            )
    return plan if lines == plan.lines else Plan("".join(lines), plan.unit)


def is_destructive_edit(before: Plan, after: Plan, assigned_keys: list[TaskKey]) -> bool:
    """Return whether an edit removed a line or changed a state, other than by a claim."""

    def count_lines(plan: Plan) -> Counter[str]:
        assigned = plan.find_checkboxes(assigned_keys, OPEN, DONE)
        lines = list(map(str.strip, plan.lines))
        for node, state in (plan.states | dict.fromkeys(assigned, "assigned")).items():
            lines[node.line] = f"{state}\n{node.text}"
        return Counter(filter(None, lines))

    return before.text != after.text and not count_lines(before) <= count_lines(after)


def diff_plans(before: Plan, after: Plan) -> tuple[list[str], list[str]]:
    """Return the texts of the open checkboxes that were closed, and of those that were removed."""

    def count_texts(plan: Plan, *states: str) -> Counter[str]:
        return Counter(node.text for node, state in plan.states.items() if state in states)

    if before.text == after.text:
        return [], []
    pending_before = count_texts(before, OPEN, BLOCKED)
    pending_after = count_texts(after, OPEN, BLOCKED)
    missing = count_texts(before, OPEN) & (pending_before - pending_after)
    finished = DONE, MANUAL, SKIPPED
    closed = missing & (count_texts(after, *finished) - count_texts(before, *finished))
    removed = missing - closed
    is_rewording = removed.total() == (pending_after - pending_before).total()
    return list(closed), [] if is_rewording else list(removed)


# === Rendering ====================================================================================

DECISION_TOOL = "loop_decision"
MAX_CONTEXT_BYTES = 32 * KB
MAX_AGENT_NOTES_BYTES = 3 * KB
UNIT_SECONDS = frozendict(d=86400, h=3600, m=60, s=1)
ELLIPSIS = "\u2026"  # The source is ASCII, which Python compiles faster.
NUMBER = r"(?:\d++\.?\d*+|\.\d++)"
REPORTED_EXCLUSIONS = "secret", "large", "formerly ignored", "nested repository"
RESTORE_HINT = "run `git cherry-pick -n {}`, resolve any conflicts, and `git add` those files"
# Escape sequences, C0 and C1 controls, bidirectional overrides and lone surrogates.
UNPRINTABLE = (
    r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Inline code that stands alone, or a word that could be a link, HTML, emphasis or a mention.
MARKDOWN_WORD = r"""(?xi) (?<!\S)
    (?: (?P<code> \(? `[^`]+` [.,;:)]* ) (?!\S)
      | \S*? (?: [][<>`*~\\&@\#] | :// | www\. | \b_ | _\b ) \S* )
"""

PLAN_TEMPLATE = """\
Do one task of {{PLAN_FILE}}; other sessions do the rest. Nobody can answer questions.
- Verify each requirement. Never narrow the task or weaken a test.
- piloop marks checkboxes done. You may add checkboxes, but change nothing else in the plan.
- Stop processes by id only.
End by calling loop_decision:
- complete: the summary is the commit message, so cover the whole task.
- continue: work remains; say what.
- block: only a person can help; the summary is your question. Difficulty is no reason.
- fail: it is impossible.

{{TASK}}
"""

GOAL_TEMPLATE = """\
Your objective:

{goal}

Continue from the current state; do not start over. Nobody can answer questions.
Stop processes by id only. Your background processes are terminated when the loop pauses or ends,
unless you start them with `env -u PILOOP_RUN`.
End by calling loop_decision:
- continue: the objective is not met yet. You will be prompted again.
- complete: the objective is met, and you verified it.
- fail: you observed a final, negative result.
- block: only a person can help; the summary is your question.

This is iteration {iteration}; {remaining} more remain, and {time_left}. The time is {now}.
{pacing}"""

REVIEW_TEMPLATE = """\
You are a reviewer. Another session claims to have completed the work below. Its report is
unverified: read the changes and run what you need. Do not do the work or change any file.
1. Is each requirement met? A stub, a hard-coded result or an omitted part does not meet it.
   What the plan leaves to other tasks is not required.
2. Was a test deleted, skipped or weakened?
Ignore style. End by calling loop_decision:
- complete: each requirement is met, and no test was weakened.
- fail: otherwise. In the summary, tell the author what must change.

The work, as its author received it:

{task}

The author's summary: {summary}
The author's evidence: {evidence}"""


def sanitize_text(text: str) -> str:
    """Remove what a terminal would interpret, and what UTF-8 or an environment cannot contain."""
    if text.isprintable():
        return text
    return re.sub(UNPRINTABLE, "", re.sub(r"\r\n?|\u2028", "\n", text))


def shorten_text(text: str, width: int = 200) -> str:
    """Return `text` as one printable line of at most `width` characters."""
    line = " ".join(sanitize_text(text[: width + 4 * KB]).split())
    return line if len(line) <= width else line[: width - 1] + ELLIPSIS


def join_parts(separator: str, *parts: Any) -> str:
    """Join the strings among `parts`; a false value stands for an omitted part."""
    return separator.join(filter(None, parts))


def join_paragraphs(*paragraphs: Any) -> str:
    return join_parts("\n\n", *paragraphs)


def format_list(title: str, items: Iterable[Any]) -> str:
    text = join_parts("\n- ", *items)
    return text and f"{title}\n- {text}"


def format_items(items: Iterable[object], separator: str = ", ", limit: int = 20) -> str:
    texts = list(map(str, items))
    if len(texts) > limit:
        texts[limit:] = [f"and {len(texts) - limit} more"]
    return separator.join(shorten_text(text, 500) for text in texts)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def format_duration(seconds: float) -> str:
    """Return the two largest units of `seconds`, in the syntax of a duration option."""
    parts = []
    remainder = round(seconds)
    for unit, unit_seconds in UNIT_SECONDS.items():
        count, remainder = divmod(remainder, unit_seconds)
        if count:
            parts.append(f"{count}{unit}")
    return f"{round(seconds, 1):g}s" if seconds < 10 else "".join(parts[:2])


def format_time(timestamp: float, pattern: str) -> str:
    return time.strftime(pattern, time.localtime(timestamp))


def format_usage(seconds: float, tokens: int, cost: float, iterations: int = 0) -> str:
    token_count = f"{tokens // 1000}k" if tokens >= 10_000 else tokens
    usage = f"{format_duration(seconds)}, {token_count} tokens, ${cost:.2f}"
    return join_parts(", ", iterations and format_count(iterations, "iteration"), usage)


def format_totals(state: LoopState) -> str:
    return format_usage(state.elapsed_seconds, state.tokens, state.cost, state.iterations)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_limit(name: str, value: float) -> str:
    text = format_duration(value) if name == "max_duration" else f"{round(value, 6):.15g}"
    return f"{format_flag(name)} {text}"


def format_limits(options: Options) -> str:
    return join_parts(
        ", ",
        format_count(options.max_iterations, "iteration"),
        options.max_duration and format_duration(options.max_duration),
        options.max_tokens and f"{options.max_tokens} tokens",
        f"${options.max_cost:.2f}" if options.max_cost else "no cost limit",
    )


def format_suspect_lines(plan: Plan) -> str:
    numbers = format_items(sorted({line + 1 for line in plan.suspect_lines}))
    return numbers and (
        "These lines are not read as checkboxes (a code fence, comment, heading or table, an"
        f' unknown marker, or no "- " before the marker): {numbers}.'
    )


def render_shared_context(plan: Plan, task: PlanNode) -> str:
    """Return the text that belongs to no task. It depends on `task` only if it is too large."""
    indexes = sorted([*node.lines for node in plan.shared_nodes])
    # The first lines have priority; the others, by their distance from the task.
    indexes[50:] = sorted(indexes[50:], key=lambda index: abs(index - task.line))
    included = set()
    budget = MAX_CONTEXT_BYTES
    for index in indexes:
        if (size := len(plan.lines[index].encode())) <= budget:
            included.add(index)
            budget -= size
    omitted = format_items(
        f"{node.text[:60]} (line {node.lines[0] + 1})"
        for node in plan.shared_nodes
        if not included.issuperset(node.lines)
    )
    text = sanitize_text("".join(plan.lines[index] for index in sorted(included)))
    return join_paragraphs(
        re.sub(r"\n\s*\n", "\n\n", text).strip("\ufeff\n"),
        omitted and f"Omitted here; read if needed: {omitted}",
    )


def render_task(plan: Plan, task: PlanNode) -> str:
    """Return the value of {{TASK}}."""
    indexes = {*(node.lines if node.task else [node.line]) for node in task.list_path()[1:-1]}
    lines = [plan.lines[index] for index in sorted(indexes.union(task.outer_lines))]
    lines += ["Your task:\n", *plan.lines[task.line : task.end + 1]]
    return sanitize_text("".join(lines)).replace("\ufeff", "").rstrip()


def describe_attempt(record: IterationRecord) -> str:
    return join_parts(
        "\n  ",
        record.summary and f"Decision {record.decision}: {shorten_text(record.summary, 2000)}",
        record.reason and f"Not accepted: {describe_failure(record)}",
        record.branch
        and f"Its changes were rolled back. To restore them, {RESTORE_HINT.format(record.branch)}.",
    )


def list_agent_notes(records: Records) -> list[str]:
    """Return the newest notes of the attempts whose work was accepted, oldest first."""
    notes: list[str] = []
    budget = MAX_AGENT_NOTES_BYTES
    is_accepted = False
    for record in reversed(records):
        if record.is_closed:
            is_accepted = record.outcome == Outcome.COMPLETED
        if record.note and is_accepted and budget > 0 and record.note not in notes:
            notes.insert(0, shorten_text(record.note, budget))
            budget -= len(notes[0].encode())
    return notes


def list_attempts(records: Records, plan: Plan, task: PlanNode) -> Records:
    return [
        item for item in records if item.key[:1] == [task.text] and plan.find_node(item.key) is task
    ]


def render_metadata(state: LoopState) -> str:
    """Return the facts that an iteration of a plan and of a goal both need."""
    options = state.options
    failure = options.check == state.check.command and state.check.failure
    return join_parts(
        "\n",
        f"Time limit: {format_duration(options.iteration_timeout)}.",
        "piloop commits your work." if options.commit else "Earlier work is uncommitted; keep it.",
        options.check and f"This check must pass: {options.check}",
        failure and f"The check failed before this work began:\n{failure}",
    )


def render_plan_prompt(
    state: LoopState, records: Records, template: str, plan: Plan, task: PlanNode
) -> str:
    values = {"{{PLAN_FILE}}": state.options.plan, "{{TASK}}": render_task(plan, task)}
    if "{{TASK}}" not in template:
        template += "\n{{TASK}}"
    attempts = list_attempts(records, plan, task)
    attempts = [record for record in attempts[:-3] if record.marker][-2:] + attempts[-3:]
    blocked = format_items((node.text for node in plan.list_checkboxes(BLOCKED)), "; ")
    return join_paragraphs(
        re.sub(r"{{(PLAN_FILE|TASK)}}", lambda match: values[match[0]], template).rstrip(),
        render_metadata(state),
        format_list("Previous attempts:", map(describe_attempt, attempts)),
        state.record.plan_restored
        and "The previous session removed or changed parts of the plan, and piloop restored them.",
        blocked and f"These tasks are blocked; block yours if it depends on one: {blocked}",
        format_list("Notes from completed tasks:", list_agent_notes(records)),
        format_list("Earlier notes from the user:", [*record.user_notes for record in records]),
    )


def render_goal_prompt(state: LoopState, now: float) -> str:
    options = state.options
    time_left = format_duration(max(0, state.started_at + options.max_duration - now))
    pacing = "Pacing: with continue, set delay_seconds to the time until your next iteration."
    if options.every:
        pacing = f"Pacing: piloop waits {format_duration(options.every)} between iterations."
    instructions = GOAL_TEMPLATE.format(
        goal=options.goal,
        iteration=state.iterations + 1,
        remaining=options.max_iterations - state.iterations - 1,
        time_left=f"{time_left} until the deadline" if options.max_duration else "no deadline",
        now=format_time(now, "%Y-%m-%d %H:%M:%S %z"),
        pacing=pacing,
    )
    failure = describe_failure(state.record)
    return join_paragraphs(
        instructions,
        render_metadata(state),
        failure and f"The previous iteration was not accepted: {failure}",
    )


def render_commit_message(title: str, body: str) -> str:
    """Return a message whose subject fits in 72 columns; the body repeats a truncated title."""
    subject = shorten_text(title, 72) or "(empty task)"
    body = sanitize_text(join_paragraphs(subject.endswith(ELLIPSIS) and title, body))
    return join_paragraphs(subject, "\n".join(map(textwrap.fill, body.split("\n")))) + "\n"


def build_envelope(state: LoopState) -> Json:
    exit = state.exit
    goal = state.options.goal
    has_task = state.is_running and not state.record.is_closed
    return {
        "version": 1,
        "status": exit.status,
        "summary": exit.summary or state.latest_summary or None,
        "evidence": {"origin": exit.origin, "text": exit.evidence} if exit.evidence else None,
        "objective": goal or state.options.plan,
        "session": state.session or None,
        "counters": {
            "iterations": state.iterations,
            "max_iterations": state.options.max_iterations,
            "tokens": state.tokens,
            "cost": round(state.cost, 6),
            "elapsed_seconds": round(state.elapsed_seconds, 1),
            "tasks_done": None if goal else state.tasks_done,
            "tasks_total": None if goal else state.tasks_total,
        },
        "started_at": state.started_at,
        "task": shorten_text(state.record.task) if has_task else None,
        "next_iteration_at": state.next_iteration_at if exit.status == "waiting" else None,
    }


def render_status(state: LoopState) -> list[tuple[str, str]]:
    """Return the kind and text of each line that states the loop's status."""
    exit = state.exit
    headline = shorten_text(exit.summary or state.record.task, 1000)
    if state.is_running and state.tasks_total:
        headline = f"{state.tasks_done}/{state.tasks_total} done, {headline}"
    lines = [("warn", f"note not delivered: {note}") for note in state.pending_notes]
    kinds = state.git.excluded
    if excluded := [
        f"{path} ({kinds[path]})" for path in kinds if kinds[path] in REPORTED_EXCLUSIONS
    ]:
        lines.append(("warn", f"not committed: {format_items(excluded)}"))
    lines.append((exit.status.upper(), f"{headline} | {format_totals(state)}"))
    return lines + [("detail", line) for line in exit.evidence.splitlines()[:50] if line]


def render_next_command(state: LoopState, program: str) -> str:
    """Return the shell command that gets past the current status, or "" if the loop has ended."""
    exit = state.exit
    if state.has_ended:
        return ""
    if state.is_running:
        return f"{program} status --follow"
    # The deadline keeps running during the pause, so it is extended by a day.
    limits = [
        format_limit(name, used + (UNIT_SECONDS["d"] if name == "max_duration" else used))
        for _, name, used in state.list_reached_limits()
    ]
    return join_parts(
        " && ",
        exit.repair_command,
        exit.has_question and f'{program} steer "YOUR ANSWER"',
        join_parts(
            " ", program, "resume", exit.resume_options, *limits, state.is_detached and "--detach"
        ),
    )


def escape_markdown(text: str, width: int = 600) -> str:
    """Return `text` for use within a line. A word that could be markup becomes inline code."""

    def escape_word(match: re.Match[str]) -> str:
        return match["code"] or "`" + match[0].replace("`", "'") + "`"

    return re.sub(MARKDOWN_WORD, escape_word, shorten_text(text, width))


def render_code_block(title: str, text: str) -> str:
    text = sanitize_text(text).strip()
    return text and f"{title}\n\n" + textwrap.indent(text, "    ")


class TaskResult:
    """The result of one task, or of a goal, summed over its attempts."""

    def __init__(self, text: str, state: str, records: Records, blocked: Nodes) -> None:
        self.text = text
        self.state = state
        self.records = records
        self.blocked_checkbox = blocked[0] if blocked else None
        self.summary = self.get_last("summary")
        self.evidence = self.get_last("evidence")
        self.is_question = bool(records) and records[-1].outcome == Outcome.BLOCKED
        if blocked and not self.is_question:
            self.summary = re.sub(
                r"(?i)^\W*(blocked)?[\s:\u2013\u2014-]*", "", blocked[0].label
            ).strip()
            self.evidence = "".join(
                [describe_failure(item) for item in records if item.reason][-1:]
            )
        marker = self.get_last("marker")
        # Only a marker that this loop wrote, and that the user has not changed, is reopened.
        self.is_retryable = blocked and marker and f"[{blocked[0].label}]".startswith(marker)
        rejected = Outcome.REJECTED, Outcome.PROCESSES_RUNNING
        self.rejections = [record for record in records if record.outcome in rejected]
        self.commit = self.get_last("commit")
        self.branch = self.get_last("branch")
        files = [*record.files for record in records if record.commit] or self.get_last("files")
        self.files = list(dict.fromkeys(files))

    def get_last(self, name: str) -> Any:
        return next(filter(None, map(attrgetter(name), reversed(self.records))), "")

    def sum_usage(self) -> Json:
        precisions = {"iterations": None, "seconds": 1, "tokens": None, "cost": 9}
        return {
            name: round(sum(map(attrgetter(name), self.records)), digits)
            for name, digits in precisions.items()
        }

    def build_json(self, options: Options) -> Json:
        return {
            "task": self.text,
            "state": self.state,
            **self.sum_usage(),
            "summary": self.summary or None,
            "evidence": self.evidence or None,
            "refusals": list(map(describe_failure, self.rejections)),
            "commit": self.commit or None,
            "files": self.files if options.commit else None,
            "branch": self.branch or None,
            "sessions": list(dict.fromkeys(*record.sessions for record in self.records)),
        }

    def render_block(self) -> str:
        # The evidence of an auto-block is the output of a check, which may contain secrets.
        evidence = self.evidence if self.is_question else self.get_last("reason")
        return join_paragraphs(
            f"### {escape_markdown(self.text, 200)}",
            render_code_block("Question:" if self.is_question else "Reason:", self.summary),
            evidence not in self.summary and render_code_block("Evidence:", evidence),
            self.branch and f"To restore its changes, {RESTORE_HINT.format(self.branch)}.",
            self.blocked_checkbox
            and f"To reopen only this task, edit line {self.blocked_checkbox.line + 1} of the plan:"
            " change the marker to `[ ]`, and write any answer on an indented line below.",
        )

    def list_warnings(self, options: Options) -> list[str]:
        check_words = map(os.path.normpath, re.findall(r"[\w./-]+", options.check))
        check_files = self.commit and format_items(
            word for word in check_words if word in self.files
        )
        warnings = [
            self.state == DONE
            and self.rejections
            and f"passed only after {self.rejections[-1].reason}",
            (options.check or options.review)
            and self.records[-1].had_no_verifier
            and "was done while neither a check nor a review was enabled",
            self.commit and not self.files and "changed no file",
            check_files and f"changed {check_files}, which --check names",
            self.state != BLOCKED and self.branch and f"has rolled-back changes on {self.branch}",
            *dict.fromkeys(*record.warnings for record in self.records),
        ]
        text = escape_markdown(self.text, 100)
        return [
            f"**{self.state}** {text}: {escape_markdown(warning)}"
            for warning in warnings
            if warning
        ]

    def render_item(self) -> str:
        item = f"**{self.state}** {escape_markdown(self.text, 200)}"
        if self.records:
            item += f" ({join_parts(', ', self.commit[:7], format_usage(**self.sum_usage()))})"
        if self.summary and self.state != BLOCKED:
            item += f"\n  - Summary: {escape_markdown(self.summary)}"
        return item


def list_task_results(state: LoopState, records: Records, plan: Plan) -> list[TaskResult]:
    """Return a result for each task of `plan`, then for each task that was removed from it."""
    if state.options.goal:
        states = {"completed": DONE, "blocked": BLOCKED, "failed": "failed"}
        return [TaskResult(state.options.goal, states.get(state.exit.status, OPEN), records, [])]
    attempts: dict[object, Records] = {}
    for record in records:
        attempts.setdefault(plan.find_node(record.key) or record.task, []).append(record)
    results = [
        TaskResult(
            task.text,
            plan.get_task_state(task),
            attempts.pop(task, []),
            plan.list_checkboxes(BLOCKED, task),
        )
        for task in plan.tasks
    ]
    for group in attempts.values():
        results.append(
            TaskResult(group[0].task, "removed" if group[0].key else "unknown", group, [])
        )
    return results


def render_report(state: LoopState, records: Records, plan: Plan, next_command: str) -> str:
    options = state.options
    results = list_task_results(state, records, plan)
    commits = [record.commit[:12] for record in records if record.commit]
    verifiers = join_parts(
        " and ",
        options.check and f"the check ({escape_markdown(options.check)})",
        options.review and "a review",
    )
    overview = [
        f"Objective: {escape_markdown(options.goal or options.plan)}",
        f"Outcome: {escape_markdown(state.exit.summary or state.exit.status)}",
        f"Totals: {format_totals(state)}",
        commits and f"Commits: `{state.git.start_commit[:12]}..{commits[-1]}`",
        f"Verified by: {verifiers or 'neither a check nor a review; only the agent'}",
    ]
    blocks = [result.render_block() for result in results if result.state == BLOCKED]
    summaries = [
        f"Iteration {number}, "
        + join_parts(
            " ", "failed" if record.decision == "fail" else record.outcome, record.commit[:7]
        )
        + f": {escape_markdown(record.summary or record.reason)}"
        for number, record in enumerate(records if options.goal else [], 1)
    ]
    notes = [f"From the user: {note}" for record in records for note in record.user_notes]
    notes += [f"From the user, not delivered: {note}" for note in state.pending_notes]
    notes += [f"From the agent: {record.note}" for record in records if record.note]
    warnings = [*result.list_warnings(options) for result in results if result.records]
    report = join_paragraphs(
        format_list(f"# piloop report: {state.exit.status}\n", overview),
        state.exit.cause and render_code_block("Details:", state.exit.evidence),
        render_code_block("To continue:", next_command),
        blocks and join_paragraphs("## Blocked", *blocks),
        format_list("## Inspect first\n", warnings),
        format_list("## Recent iterations\n", summaries[-20:])
        or format_list("## Tasks\n", map(TaskResult.render_item, results)),
        format_list("## Notes\n", [escape_markdown(note, MAX_TEXT_BYTES) for note in notes]),
    )
    return report + "\n"


# === Policy =======================================================================================

MAX_BACKOFF_SECONDS = 900
MAX_CONSECUTIVE_ERRORS = 3
MAX_REPEATED_CALLS = 12
PLAN_STALLS = (
    Outcome.REJECTED,
    Outcome.IDLE,
    Outcome.NO_DECISION,
    Outcome.TIMEOUT,
    Outcome.REPETITION,
    Outcome.BAD_REQUEST,
)
PAUSE_SUMMARIES = frozendict(
    files="The agent's git command discarded uncommitted changes of earlier work to these files."
    " Restore them (see `git stash list`), or reopen their tasks.",
    commits="A task was blocked, but its commits were not reverted, because the agent did not"
    " create all of them. Revert those that are unwanted.",
    plan="Open tasks were closed or removed during an iteration, without verification. Reopen"
    " them, or resume to accept the changes.",
)

# Each row is a category, a pattern for the HTTP status and a pattern for the message. The first
# row that matches both applies.
PROVIDER_ERROR_RULES = (
    (
        "account",
        r".*",
        r"insufficient.(quota|balance|credit|funds)|credit balance|extra usage|spend(ing)? limit"
        r"|out of (credit|budget)|invalid.(grant|x-api-key|api.key)|(no|incorrect) api.key"
        r"|api.key (not valid|expired)|authentication_error|(token|login).{0,8} expired"
        r"|not configured|model.not.found|unknown model|no model selected|requires --\w"
        r"|account is not active|not available on .{0,40}plan|subscription_sharing\w+exceeded",
    ),
    ("transient", r"5..|408|429", r""),
    ("transient", r"40[03]|", r"rate.?limit|usage.limit|too many requests|throttl"),
    ("account", r"40[1-4]", r""),
    ("account", r"400", r"refresh failed"),
    ("request", r"4..", r""),
    ("request", r"", r"content.filter|context.(overflow|length|window)|prompt is too long"),
    (
        "transient",
        r"",
        r"fetch failed|conn(ect|reset)|timed? ?out|terminated|socket|network|side closed|overload"
        r"|unavailable|gateway|(server|returned).error|quota|limit reached|demand|can retry"
        r"|request to \S+ failed|malformed_response|cannot read properties",
    ),
)
HTTP_STATUS = r"(?:^|\(|[:.] |\b(?:http|error|status|code)\W{1,3})([45]\d\d)(?![^\s:),}])"
DELAY_TERM = (
    rf"({NUMBER}) ?(ms|milli|[dhms])(?:ays?|ours?|rs?|in|inute|ec|econd|second)?s?(?![a-z])"
)
DELAY = rf"""(?x)
    (?:again|retry|reset|wait|requested) [a-z\ ]{{0,16}} [\W_]{{1,6}}
        (?P<terms> (?-x:{DELAY_TERM}(?:,? and |[, ]*)){{1,4}} )
    | (?:resets_in_seconds|retry.?after) \W{{1,6}} (?P<seconds> {NUMBER} ) (?![\d-])
    | reset(?:s?_?at)? \W{{1,6}} (?P<epoch> \d{{10}} ) (?:\d{{3}})? \b
    | (?P<date> \d{{4}}-\d\d-\d\d [t\ ] [\d:.]+ (?:z\b|[+-]\d\d:\d\d) )
"""
DENIAL = r"\b(?:no|deny|block|reject|refuse|decline|disallow|don.t|do not)\b"
# For each dialog policy, the start of an option that it may select.
DIALOG_OPTIONS = frozendict(
    cancel=r"(?!)",
    deny=rf"(?i)[\W\d]*{DENIAL}",
    allow=rf"(?i)(?!.*{DENIAL})[\W\d]*(?:yes|allow|approve|permit|grant|accept|proceed|ok)\b",
)
PERMANENT_OPTION = (
    r"(?i)\b(always|never|all|every\w*|session|project|forever|permanent\w*|remember)\b"
)


def get_backoff_seconds(failure_count: int) -> int:
    return min(1 << failure_count, MAX_BACKOFF_SECONDS)


def parse_retry_delay(message: str, now: float) -> float:
    """Return the delay in seconds that the lower-case `message` states, or 0."""
    match = re.search(DELAY, message)
    if not match:
        return 0
    if match["terms"]:
        terms = re.findall(DELAY_TERM, match["terms"])
        return sum(float(count) * UNIT_SECONDS.get(unit, 0.001) for count, unit in terms)
    if match["date"]:
        with suppress(ValueError):
            return datetime.fromisoformat(match["date"].upper()).timestamp() - now
    return float(match["epoch"]) - now if match["epoch"] else float(match["seconds"] or 0)


def classify_provider_error(message: str, now: float, retryable: bool = False) -> tuple[str, float]:
    """Return the error category and the stated delay. `retryable` is pi's own assessment."""
    message = message[: 4 * KB].lower().strip()
    status = "".join(re.findall(HTTP_STATUS, message)[:1])
    delay = max(0, parse_retry_delay(message, now))
    for category, status_pattern, message_pattern in PROVIDER_ERROR_RULES:
        if re.fullmatch(status_pattern, status) and re.search(message_pattern, message):
            return category, delay if category == "transient" else 0
    return "transient" if delay or retryable else "unknown", delay


def get_retry_delay(
    category: str, stated_delay: float, failure_count: int, elapsed: float, provider_wait: float
) -> float | None:
    """Return the delay before the next retry of a provider error, or None if there is none."""
    period = min(provider_wait, 900) if category == "unknown" else provider_wait
    remaining = period - elapsed
    is_exhausted = category == "request" or (category == "account" and failure_count > 2)
    if is_exhausted or stated_delay >= remaining:
        return None
    # A provider that keeps stating a short delay is also subject to the backoff.
    backoff = get_backoff_seconds(failure_count - bool(stated_delay))
    return min(max(stated_delay, backoff), remaining)


def should_auto_block(outcomes: list[Outcome], max_stalls: int) -> bool:
    """Decide from the `outcomes` of one task's attempts since the start or resume."""
    stall_count = sum(map(outcomes.count, PLAN_STALLS))
    attempt_count = stall_count + outcomes.count(Outcome.CONTINUED)
    return 0 < max_stalls <= max(stall_count, attempt_count // 4)


def validate_decision(arguments: Json, needs_work: bool, needs_delay: bool) -> str:
    """Return why a call of the decision tool is invalid, or "". pi has checked the schema."""
    decision = arguments["decision"]
    if not arguments["summary"].strip():
        return "summary must not be empty"
    if decision != "continue" and not arguments.get("evidence", "").strip():
        return f"{decision} requires evidence"
    if decision == "continue" and needs_delay and "delay_seconds" not in arguments:
        return "continue requires delay_seconds"
    if decision == "complete" and needs_work:
        return "complete is invalid before any other tool call; verify the work first"
    return ""


def answer_dialog(policy: str, method: str, choices: list[str]) -> Json:
    if policy != "cancel" and method == "confirm":
        return {"confirmed": policy == "allow"}
    for choice in choices:
        text = shorten_text(choice)
        if re.prefixmatch(DIALOG_OPTIONS[policy], text) and not re.search(PERMANENT_OPTION, text):
            return {"value": choice}
    return {"cancelled": True}


class RepetitionDetector:
    """Counts consecutive tool calls that repeat an earlier call and its result."""

    def __init__(self) -> None:
        self.signatures: set[int] = set()
        self.repeat_count = 0

    def add_call(self, call: str, result: str, seconds: float, changed_files: bool) -> bool:
        """Record a finished call, and return whether the calls are repetition."""
        signature = hash(
            (call, re.sub(r"(?<!\d)\d++(?:(?:[.:]\d+)+| ?ms\b)", "", result[-16 * KB :]))
        )
        is_polling = seconds > 10 or re.search(r"\bsleep\b", call)
        self.repeat_count += 1
        if is_polling or signature not in self.signatures:
            self.repeat_count = 0
            if changed_files:
                self.signatures.clear()
        self.signatures.add(signature)
        return self.repeat_count >= MAX_REPEATED_CALLS


def enforce_limits(state: LoopState, *statuses: str) -> None:
    """Raise if a limit with one of `statuses` is reached."""
    for status, name, _ in state.list_reached_limits():
        if status in statuses:
            limit = format_limit(name, getattr(state.options, name))
            raise LoopExit(status, f"Reached {limit}.", f"Used: {format_totals(state)}")


def enforce_usage_limits(state: LoopState) -> None:
    enforce_limits(state, "cost_limit", "token_limit")


def build_plan_exit(state: LoopState, records: Records, plan: Plan, reason: str = "") -> LoopExit:
    """Return the exit of a plan loop that has no task to run, or that pauses for `reason`."""
    summary = "{}/{} done".format(*plan.count_progress())
    results = list_task_results(state, records, plan)
    blocked = [result for result in results if result.state == BLOCKED]
    if not blocked and not reason:
        lines = [
            f"{item.state}: {item.text}" for item in results if item.state in (MANUAL, SKIPPED)
        ]
        return LoopExit("completed", summary, format_items(lines, "\n"))
    retryable = [result for result in blocked if result.is_retryable]
    questions = [result.summary for result in retryable if result.is_question]
    lines = [
        f"{result.text[:80]}: {result.summary[:300]}"
        + ("" if result.is_retryable else " (to run it, edit its marker)")
        for result in blocked
    ]
    return LoopExit(
        "blocked",
        join_parts(
            ": ",
            f"{summary}, {len(blocked)} blocked",
            join_parts(". Question: ", reason, *questions[:1]),
        ),
        format_items(lines, "\n"),
        "agent" if any(result.is_question for result in blocked) else "extension",
        has_question=bool(questions),
        resume_options="--retry-blocked" if questions or (retryable and not reason) else "",
    )


# === Persistence ==================================================================================

STATE_DIRECTORY = ".piloop"  # A Path would make `status` import pathlib.
STATE_FILE = "state.json"
RECORDS_FILE = "records.jsonl"
HISTORY_FILE = "history.jsonl"
PLAN_COPY_FILE = "plan.md"  # The plan at the start of the last iteration.
GUARD_FILE = "guard.md"  # The plan before a tool call that may change it; otherwise empty.
IGNORED_FILE = "ignored"  # The paths that git has ignored during this loop.
UNCOMMITTED_FILE = "uncommitted"  # Without --commit, the changes that preceded the current task.
LOG_PATH = ".piloop/log"


def read_text(source: Any, name: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the UTF-8 contents of a path, or of stdin for 0. Errors refer to it as `name`."""
    if source and not os.path.isfile(source):
        raise UsageError(f"{name} does not exist, or is not a regular file.")
    try:
        with open(source, "rb", closefd=bool(source)) as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise UsageError(f"{name} exceeds the limit of {max_bytes // KB} KB. Shorten it.")
        return data.decode()
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name} is not UTF-8 on line {line}. Save it as UTF-8.") from error


def read_raw_text(path: str | Path, max_bytes: int = -1) -> str:
    """Return text that `write_atomically` writes back byte for byte, or "" if there is no file."""
    if os.path.isfile(path):  # Opening a FIFO would block.
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return os.fsdecode(file.read(max_bytes))
    return ""


def get_file_size(path: str | Path) -> int:
    with suppress(OSError):
        return os.lstat(path).st_size
    return 0


def write_text(path: str | Path, text: str, mode: str, sync: bool = True) -> None:
    """Write to a file. A new one gets the mode 0600."""
    with open(path, mode, opener=partial(os.open, mode=0o600)) as file:
        file.write(os.fsencode(text))
        if sync:
            file.truncate()
            os.fsync(file.fileno())


def write_atomically(path: Path, text: str, expected_text: str | None = None) -> bool:
    """Replace a file durably. Return False if it no longer contains `expected_text`."""
    temporary_path = path.with_name(f".{path.name[:50]}.piloop-tmp")
    try:
        temporary_path.unlink(missing_ok=True)
        write_text(temporary_path, text, "xb")
        with suppress(OSError):  # The file is new, or chown fails in a user namespace.
            status = path.stat()
            temporary_path.chmod(status.st_mode)
            os.chown(temporary_path, status.st_uid, status.st_gid)
        if expected_text is not None and read_raw_text(path) != expected_text:
            return False
        temporary_path.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        write_text(path, text, "r+b")  # A bind-mounted file cannot be replaced.
    finally:
        temporary_path.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # Some file systems cannot sync a directory.
        os.fsync(directory)
    os.close(directory)
    return True


def try_lock(descriptor: int, shared: bool = False) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        return True
    return False


def serialize(value: object) -> str:
    return json.dumps(value, default=vars) + "\n"


def deserialize[T](instance: T, data: Json) -> T:
    """Fill a dataclass from `data`. A missing key keeps its default, so fields can be added."""
    for name in vars(instance).keys() & data:
        default = getattr(instance, name)
        value = data[name]
        if is_dataclass(default):
            value = deserialize(default, value)
        elif default is not None and (value := type(default)(value)) != data[name]:
            raise ValueError(f"{name} has the wrong type")
        setattr(instance, name, value)
    return instance


def annotate_note(text: str, task: str) -> str:
    """Name the task during which a note was sent, because later tasks receive the note too."""
    return f'{text} (sent during the task "{shorten_text(task, 80)}")' if task else text


FORMAT_2_OUTCOMES = {
    "no valid decision": "no_decision",
    "going in circles": "repetition",
    "timed out": "timeout",
    "cut off": "interrupted",
    "complete": "completed",
    "continue": "continued",
    "block": "blocked",
    "fail": "blocked",
}


def build_migrated_keys(plan: Plan, text: str, candidates: Nodes) -> Json:
    if not candidates:
        return {"key": [text, "", 0, -1, True]}  # This matches by text alone.
    return {"key": plan.get_key(candidates[0]), "checkbox_keys": plan.list_open_keys(candidates[0])}


def migrate_format_1(old: Json, plan: Plan) -> list[Json]:
    """Return records for a state of format 1, which had only totals and the last summaries."""
    goal = old["options"]["goal"]
    handover = old["handover"]
    summaries = handover["summaries"]
    totals = old["counters"] | {
        "task": goal or "(iterations from before records were kept)",
        "outcome": "continued",
        "summary": "\n".join(summaries),
        "seconds": old["counters"]["seconds_worked"],
        "sessions": [old["session"]] * bool(old["session"]),
        "is_finalized": True,
        "is_closed": True,
    }
    was_continued = "".join(summaries[-1:]).startswith("continue: ")
    if not (plan.text or handover["cut_off"] or handover["failure"] or was_continued):
        return [totals]
    claimed = [node for node in plan.states if node.line + 1 == old["claim"]["line"]]
    unfinished = {
        "task": goal or old["task"],
        "iterations": 0,
        "outcome": "interrupted",
        "reason": "the attempt ended unfinished",
        "output": join_parts("\n", *summaries[-1:], handover["failure"]),
        "is_finalized": not claimed,
    }
    return [totals, unfinished | build_migrated_keys(plan, old["task"], claimed)]


def migrate_format_2_record(old: Json, plan: Plan) -> Any:
    """Return a record in format 3. `plan` is the copy that its key refers to."""
    if "result" not in old:  # A crash followed the write of the migrated records.
        return old
    kind, detail, decision = itemgetter("kind", "detail", "decision")(old["result"])
    outcome = FORMAT_2_OUTCOMES.get(decision["verdict"] if kind == "decided" else kind, "error")
    failure = old["refusal"]["reason"] or join_parts(": ", kind != "decided" and kind, detail)
    if outcome == "completed" and old["step"] != "finish":
        outcome = "rejected" if failure else "interrupted"
    reason, _, output = failure.partition(":\n")
    # The key is the headings, the parent, the text, and "#N" for the Nth duplicate.
    path, _, number = old["key"].rpartition("#")
    matches = [
        node
        for node in reversed(plan.nodes_by_text.get(old["task"], []))
        if all(ancestor.text[:100] in path for ancestor in node.list_path())
    ]
    keys = (
        build_migrated_keys(plan, old["task"], matches[int(number) - 1 :]) if path else {"key": []}
    )
    return (
        old
        | decision
        | keys
        | {
            "outcome": outcome,
            "decision": decision["verdict"],
            "reason": reason,
            "output": output,
            "user_notes": [annotate_note(**note) for note in old["notes"]],
            "plan_restored": bool(old["mends"]),
            "warnings": old["mends"]
            + old["unverified"]
            + [f"{path} was excluded" for path in old["left_out"]],
            "marker": "[BLOCKED" if old["over"] and old["step"] in ("block", "set aside") else "",
            "is_finalized": old["over"],
            "is_closed": old["closed"],
        }
    )


def migrate_format_2_fields(old: Json, records: list[Json]) -> Json:
    """Return the fields of the state that format 1 lacks or stores differently."""
    commits = [record["commit"] for record in records if record["commit"]]
    baseline = old["baseline"]
    state = {
        "is_detached": old["detached"],
        "pending_notes": [annotate_note(**note) for note in old["notes"]],
        "check": baseline | {"passed": not baseline["failure"] and not baseline["task"]},
        "git": {
            "start_commit": commits[0][:11] + "~" if commits else old["base"]["head"],
            "branch": old["branch"],
            "base_commit": old["base"]["head"],
            "base_tree": old["base"]["tree"] or old["review_base"],
            "pause_commit": old["left"]["head"],
            "pause_tree": old["left"]["tree"],
            "agent_staged": old["left"]["left_out"],
        },
    }
    if unverified := [*record["unverified"] for record in records]:
        state["pending_pauses"] = {"plan": unverified}
    if any(record["marker"] for record in records):
        state["exit"] = old["halt"] | {"resume_options": "--retry-blocked"}
    return state


def migrate_state(old: Json, files: dict[str, str]) -> Any:
    """Return a state of format 1 or 2 in format 3, and update the other `files` to match."""
    is_format_1 = old["version"] == 1
    if is_format_1 or old["record"]["any_box"]:
        old["options"]["unit"] = "box"
    plan = Plan(
        old["claim"]["plan"] if is_format_1 else files[PLAN_COPY_FILE], old["options"]["unit"]
    )
    state = (
        old
        | old["counters"]
        | {
            "version": STATE_VERSION,
            "exit": old["halt"],
            "started_at": old["started"],
            "elapsed_seconds": old["elapsed"],
            "next_iteration_at": old["wake_at"],
            "pending_notes": old["notes"],
        }
    )
    if is_format_1:
        records = migrate_format_1(old, plan)
    else:
        lines = files[RECORDS_FILE].splitlines()[: old["recorded"]]
        records = [
            migrate_format_2_record(item, plan) for item in [*map(json.loads, lines), old["record"]]
        ]
        state |= migrate_format_2_fields(old, records)
    *earlier, last = records
    files[RECORDS_FILE] = "".join(map(serialize, earlier))
    files[PLAN_COPY_FILE] = plan.text
    # Such a file existed while the plan could contain unverified edits of the agent.
    has_agent_edits = os.path.exists(".piloop/observer.js" if is_format_1 else ".piloop/plan.seen")
    if has_agent_edits and not last["is_finalized"]:
        files[GUARD_FILE] = plan.text
    return state | {"record": last, "record_count": len(earlier)}


@contextmanager
def reject_invalid_contents(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise UsageError(
            f"Cannot read .piloop/{name}: {error}. Repair it, or move .piloop away to start a new"
            " loop; the plan keeps its progress."
        ) from error


class StateStore:
    """The state, the records and the other files of `.piloop/`.

    The agent may delete that directory at any time, so every file is also kept in memory.
    """

    def __init__(self) -> None:
        # The lock is on the project directory, because `git clean -fdx` deletes a lock file.
        self.lock_descriptor = os.open(".", os.O_RDONLY)
        self.state = LoopState()
        self.records: Records = []  # The last one is `state.record`.
        self.files = {".gitignore": "*\n"}
        self.unwritten_files: set[str] = set()
        self.is_new = True  # No loop is stored, or the stored loop has ended.
        self.is_active = False  # Start-up validation has passed, so the state may be saved.

    def load_unlocked(self) -> bool:
        """Load the state without keeping the lock. Return whether another process holds it."""
        is_locked = not try_lock(self.lock_descriptor, shared=True)
        self.load(is_locked)
        os.close(self.lock_descriptor)
        return is_locked

    def load(self, has_process: bool = False) -> None:
        if not os.path.exists(f"{STATE_DIRECTORY}/{STATE_FILE}"):
            return
        with reject_invalid_contents(STATE_FILE):
            data = json.loads(self.read(STATE_FILE))
            if data["version"] > STATE_VERSION:
                raise UsageError("A newer piloop wrote .piloop/state.json. Use that version.")
            if data["version"] < STATE_VERSION:
                files = {name: self.read(name) for name in (RECORDS_FILE, PLAN_COPY_FILE)}
                data = migrate_state(data, files)
                self.files |= files
            state = self.state = deserialize(LoopState(record=IterationRecord()), data)
            if state.exit.status not in (*EXIT_CODES, *RUNNING_STATUSES):
                raise ValueError("the status is unknown")
        if state.is_running and not has_process:
            state.exit = LoopExit("interrupted", "piloop was killed, or the host stopped.")
        self.is_new = state.has_ended
        self.update_elapsed_time()

    def load_records(self) -> None:
        with reject_invalid_contents(RECORDS_FILE):
            lines = self.read(RECORDS_FILE).splitlines()[: self.state.record_count]
            self.records = [deserialize(IterationRecord(), json.loads(line)) for line in lines]
        if self.state.iterations:
            self.records.append(self.state.record)

    def read(self, name: str) -> str:
        if name not in self.files and (text := read_raw_text(f"{STATE_DIRECTORY}/{name}")):
            self.files[name] = text
        return self.files.get(name, "")

    def write(self, name: str, text: str) -> None:
        if self.files.get(name) != text:
            self.files[name] = text
            self.unwritten_files.add(name)
        self.flush()

    def flush(self) -> list[str]:
        """Write each file that has changed or was deleted. Return the directory's entries."""
        for _ in range(100):
            with suppress(FileNotFoundError):  # The directory is being deleted.
                os.makedirs(STATE_DIRECTORY, 0o700, exist_ok=True)
                entries = os.listdir(STATE_DIRECTORY)
                for name, text in self.files.items():
                    if name in self.unwritten_files or name.partition("/")[0] not in entries:
                        path = Path(STATE_DIRECTORY, name)
                        path.parent.mkdir(0o700, exist_ok=True)
                        write_atomically(path, text)
                        self.unwritten_files.discard(name)
                return entries
        raise OSError("Cannot recreate .piloop: another process keeps deleting it")

    def activate(self) -> None:
        """Take ownership of the stored files. Before this call, the stored loop is unchanged."""
        self.unwritten_files |= self.files.keys() & {RECORDS_FILE, PLAN_COPY_FILE}  # If migrated.
        self.write(RECORDS_FILE, "".join(map(serialize, self.records[:-1])))
        self.state.record_count = len(self.records[:-1])
        for name in [HISTORY_FILE, *glob.glob("reports/*.md", root_dir=STATE_DIRECTORY)]:
            self.read(name)
        self.is_active = True

    def update_elapsed_time(self) -> None:
        if self.state.is_running:
            self.state.elapsed_seconds = max(0, time.time() - self.state.started_at)

    def save(self) -> None:
        if self.is_active:
            self.update_elapsed_time()
            self.write(STATE_FILE, serialize(self.state))

    def add_record(self, record: IterationRecord) -> None:
        """Count a new iteration, and move the previous record to the records file."""
        state = self.state
        if self.records:
            line = serialize(state.record)
            self.flush()
            write_text(Path(STATE_DIRECTORY, RECORDS_FILE), line, "ab")
            self.files[RECORDS_FILE] += line
        state.record_count = len(self.records)
        self.records.append(record)
        state.record = record
        state.iterations += 1
        self.save()

    def load_plan(self) -> Plan:
        """Return the plan for the report. The file may contain claims, or the next loop's plan."""
        state = self.state
        text = self.read(PLAN_COPY_FILE)
        if not text or (state.record.is_finalized and not state.has_ended):
            with suppress(UsageError):
                return PlanFile(state.options).read()
        return Plan(text, state.options.unit)

    def archive(self) -> None:
        """Add the ended loop to the history and save its report, once."""
        state = self.state
        history = self.read(HISTORY_FILE)
        if f'"started_at": {state.started_at},' not in history:
            self.write(HISTORY_FILE, history + serialize(build_envelope(state)))
        name = f"reports/{datetime.fromtimestamp(state.started_at):%Y%m%d-%H%M%S-%f}.md"
        if not self.read(name):
            self.write(name, render_report(state, self.records, self.load_plan(), ""))


class Component:
    """A part of the loop, with access to its store."""

    def __init__(self, store: StateStore) -> None:
        self.store = store
        self.state = store.state
        self.options = store.state.options

    @property
    def record(self) -> IterationRecord:
        return self.state.record


class PlanFile:
    """Reads the plan, and changes its markers without overwriting a concurrent edit."""

    def __init__(self, options: Options) -> None:
        self.name = options.plan
        self.plan = Plan("", options.unit)  # The last version that was read or written.

    @property
    def path(self) -> Path:
        return Path(self.name).resolve()

    def parse(self, text: str) -> Plan:
        if text == self.plan.text:
            return self.plan
        if max(map(text.count, "\r\n")) > MAX_PLAN_LINES:
            raise UsageError(f"The plan exceeds the limit of {MAX_PLAN_LINES} lines. Split it.")
        return Plan(text, self.plan.unit)

    def read(self) -> Plan:
        for _ in range(20):  # While an editor saves, the file can be missing or empty.
            if not self.plan.text or get_file_size(self.name):
                break
            time.sleep(0.05)
        self.plan = self.parse(read_text(self.name, self.name, MAX_PLAN_BYTES))
        return self.plan

    def update(self, edit: Callable[[Plan], Plan]) -> Plan:
        for _ in range(10):
            current = self.read()
            self.plan = edit(current)
            if self.plan.text == current.text or write_atomically(
                self.path, self.plan.text, current.text
            ):
                return self.plan
        raise UsageError(f"Cannot update {self.name}: another process keeps writing it.")

    def set_marker(self, keys: list[TaskKey], marker: str, *states: str) -> Plan:
        return self.update(lambda plan: plan.replace_markers(keys, marker, *states))


GIT_COMMAND = r"\bgit\b[^|;&\n]{0,200}?\s"  # With any options, up to the subcommand.
GIT_DISCARD_COMMAND = GIT_COMMAND + r"(?:checkout|restore|reset|stash|clean)\b"
GIT_REWRITE_COMMAND = (
    rf"{GIT_DISCARD_COMMAND}|{GIT_COMMAND}"
    r"(?:switch|pull|merge|rebase|cherry-pick|revert|apply|am|rm|mv)\b"
)
GIT_COMMIT_COMMAND = GIT_COMMAND + r"(?:commit|cherry-pick|revert|am|merge|rebase)\b"
IN_PLACE_EDIT = r"\b(?:sed|perl)\b[^|;&\n]{0,500}\s(?:-\w*i|--in-place)|\*\.md\b"


class PlanGuard(Component):
    """Keeps the plan from before a suspicious tool call, and restores it if the call damaged it."""

    def __init__(self, store: StateStore, file: PlanFile) -> None:
        super().__init__(store)
        self.file = file
        self.call_ids: set[str] = set()  # The calls of one message run in parallel.
        self.started_at = 0.0
        self.ran_git = False

    def begin_call(self, call_id: str, call: str) -> bool:
        """Save the plan if `call` may change it, and return whether it may."""
        names = "|".join(re.escape(path.name) for path in (Path(self.file.name), self.file.path))
        runs_git = bool(re.search(GIT_REWRITE_COMMAND, call))
        if not runs_git and not re.search(rf"(?i:(?<![\w-])({names}))|{IN_PLACE_EDIT}", call):
            return False
        if not self.store.read(GUARD_FILE):
            self.store.write(GUARD_FILE, read_raw_text(self.file.path, MAX_PLAN_BYTES))
            self.started_at = time.time()
            self.ran_git = False
        self.ran_git |= runs_git
        self.call_ids.add(call_id)
        return True

    def end_calls(self, *call_ids: str) -> None:
        """After the last running call, discard the saved plan unless the agent damaged it."""
        self.call_ids.difference_update(call_ids)
        if self.call_ids:
            return
        is_by_user = False
        with suppress(OSError):  # ctime is like mtime, but also changes when a file is moved.
            is_by_user = self.started_at + 1 < self.file.path.stat().st_ctime < time.time() - 1
        self.started_at = math.inf  # From now on, a saved plan means that it is damaged.
        self.store.write(GUARD_FILE, "" if is_by_user else self.get_text_to_restore())

    def get_text_to_restore(self) -> str:
        saved_text = self.store.read(GUARD_FILE)
        with suppress(UsageError):  # An unreadable plan is damaged.
            if saved_text and not is_destructive_edit(
                self.file.parse(saved_text), self.file.read(), self.record.checkbox_keys
            ):
                return ""
        return saved_text

    def find_agent_block(self) -> Decision | None:
        """If the agent marked its own task blocked, manual or skipped, reopen it: it is a block."""
        keys = self.record.checkbox_keys
        if self.store.read(GUARD_FILE) and not self.ran_git:
            with suppress(UsageError):
                for node in self.file.read().find_checkboxes(keys, BLOCKED, MANUAL, SKIPPED):
                    self.file.set_marker(keys, "[ ]", BLOCKED, MANUAL, SKIPPED)
                    evidence = f"The agent marked the task {node.state}."
                    return Decision(
                        "block", node.label.partition(":")[2].strip() or evidence, evidence
                    )
        return None

    def restore_plan(self) -> str:
        """Undo the agent's destructive edits. Return a message if there were any."""
        if self.call_ids:
            self.end_calls(*self.call_ids)
        message = ""
        if saved_text := self.get_text_to_restore():
            path = self.file.path
            name = f"overwritten-{time.time_ns()}.md"
            self.store.write(name, read_raw_text(path, 2 * MAX_PLAN_BYTES))
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, saved_text)
            message = f"restored the plan; the overwritten text is in .piloop/{name}"
        self.store.write(GUARD_FILE, "")
        return message


# === Processes ====================================================================================

TICK_SECONDS = 0.5  # Control commands take effect within this time.
OUTPUT_TAIL_BYTES = 3 * KB
NONINTERACTIVE_GIT = frozendict(
    GIT_EDITOR="true",
    GIT_SEQUENCE_EDITOR="true",
    GIT_PAGER="cat",
    GIT_TERMINAL_PROMPT="0",
    GIT_ASKPASS="",
    SSH_ASKPASS_REQUIRE="never",
)


def write_output(text: str) -> None:
    data = text.encode(errors="replace")
    while data:
        data = data[os.write(1, data) :]


def format_log_line(kind: str, text: str) -> str:
    return f"{time.strftime('%H:%M:%S')} {kind:<7} {shorten_text(text, 4 * KB)}\n"


class Logger:
    """Writes lines to the log files and, from a thread, to a stdout that may block."""

    options = Options()
    is_stdout_closed = False
    error: OSError | None = None
    last_line_at = 0.0

    @cached_property
    def stdout_queue(self) -> queue.Queue[str]:
        # O_NONBLOCK is not an option: the user's shell shares the file description.
        lines: queue.Queue[str] = queue.Queue(5000)
        threading.Thread(target=self.write_stdout, args=[lines], daemon=True).start()
        return lines

    def write_stdout(self, lines: queue.Queue[str]) -> None:
        while True:
            try:
                write_output(lines.get())
            except OSError:
                self.is_stdout_closed = True
            lines.task_done()

    def log(self, kind: str, text: str) -> None:
        line = format_log_line(kind, text)
        self.last_line_at = time.time()
        for path in filter(None, [LOG_PATH, self.options.log]):
            try:
                with suppress(FileNotFoundError):  # `StateStore.flush` recreates the directory.
                    write_text(path, line, "ab", sync=False)
            except OSError as error:
                self.error = error
        with suppress(queue.Full):
            self.stdout_queue.put_nowait(line)


# There is one stdout and one set of signal handlers, so the logger and the reactor are global.
logger = Logger()
log = logger.log


def log_lines(kind: str, text: str) -> None:
    for line in [*filter(str.strip, text.splitlines())][-12:]:
        log(kind, shorten_text(line, 500))


def log_verbose(kind: str, text: str) -> None:
    if logger.options.verbose or logger.options.debug:
        log_lines(kind, text)


class Reactor:
    """The only place that waits: it reads every pipe and runs the periodic work."""

    def __init__(self) -> None:
        self.children: set[ChildProcess] = set()
        self.clock = 0.0  # Seconds, without the time for which the process or host was suspended.
        self.last_monotonic = self.next_tick = 0.0
        self.is_forced = False  # A second signal has arrived.
        self.on_tick: Callable[[], None] = lambda: None
        self.raise_interrupt = self.on_tick

    @cached_property
    def run_tag(self) -> str:
        return f"{get_directory_tag()}{os.getpid()}.{time.time_ns()}-"

    @cached_property
    def selector(self) -> selectors.BaseSelector:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # Wakes `select` when a child exits.
        selector = selectors.DefaultSelector()
        selector.register(reader, selectors.EVENT_READ, lambda: os.read(reader, KB))
        return selector

    def update_clock(self) -> float:
        now = time.monotonic()
        # No wait is longer than a tick, so a much longer step means that the process was stopped.
        self.clock += min(now - self.last_monotonic, 2 * TICK_SECONDS)
        self.last_monotonic = now
        return self.clock

    def wait_until(
        self,
        condition: Callable[[], object],
        timeout: float = math.inf,
        interruptible: bool = False,
    ) -> bool:
        """Return True when `condition` holds, or False after `timeout` seconds."""
        started_at = self.update_clock()
        while True:
            if interruptible:
                self.raise_interrupt()
            if condition():
                return True
            remaining = started_at + (min(timeout, 1) if self.is_forced else timeout) - self.clock
            if remaining <= 0:
                return False
            for key, _ in self.selector.select(min(remaining, self.next_tick - self.clock)):
                key.data()
            if self.update_clock() >= self.next_tick:
                self.next_tick = self.clock + TICK_SECONDS
                self.on_tick()

    def sleep(self, seconds: float) -> None:
        self.wait_until(lambda: False, seconds)


reactor = Reactor()


class ChildProcess:
    """A child process whose pipes the reactor serves."""

    def __init__(
        self,
        command: list[str],
        role: str,
        on_stdout: Callable[[bytes], None] | None = None,
        **environment: str,
    ) -> None:
        self.tag = f"{reactor.run_tag}{role}-"
        self.input = bytearray()
        self.is_input_complete = False
        self.output = ""  # The tail of stderr, and of stdout unless `on_stdout` is given.
        # In its own session, it receives no signal from the terminal and cannot prompt on it.
        process: Any = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            env={**os.environ, **NONINTERACTIVE_GIT, **environment, "PILOOP_RUN": self.tag},
        )
        self.process = process
        reactor.children.add(self)
        self.readers = {
            process.stdout: on_stdout or self.append_output,
            process.stderr: self.append_output,
        }
        os.set_blocking(process.stdin.fileno(), False)
        for pipe in self.readers:
            os.set_blocking(pipe.fileno(), False)
            reactor.selector.register(pipe, selectors.EVENT_READ, partial(self.read_pipe, pipe))

    def append_output(self, data: bytes) -> None:
        text = data[-OUTPUT_TAIL_BYTES:].decode(errors="replace")
        self.output = (self.output + sanitize_text(text))[-OUTPUT_TAIL_BYTES:]
        log_verbose("stderr", text)

    def read_pipe(self, pipe: Any) -> bool:
        data = None if pipe.closed else pipe.read(64 * KB)
        if data:
            self.readers[pipe](data)
        elif data is not None:
            unregister_pipe(pipe).close()
        return bool(data)

    def write(self, data: bytes = b"", close: bool = False) -> None:
        """Queue `data` for stdin and write what the pipe accepts. `close` closes it afterwards."""
        stdin = unregister_pipe(self.process.stdin)
        self.input += data
        self.is_input_complete |= close
        try:
            del self.input[: stdin.write(self.input) or 0]
        except BrokenPipeError, ValueError:  # Either end is closed.
            self.input.clear()
        if self.input:
            reactor.selector.register(stdin, selectors.EVENT_WRITE, self.write)
        elif self.is_input_complete:
            stdin.close()

    def has_exited(self) -> bool:
        if self in reactor.children and self.process.poll() is not None:
            reactor.children.remove(self)
            unregister_pipe(self.process.stdin).close()
            for pipe in self.readers:
                # Read each pipe at most 32 times: a grandchild may write indefinitely.
                all(self.read_pipe(pipe) for _ in range(32))
                unregister_pipe(pipe).close()
        return self not in reactor.children

    def describe_exit(self) -> str:
        code = self.process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def terminate(self) -> None:
        """Terminate the process, if it is running, and its descendants."""
        terminate_processes(self.tag)
        if not os.path.isdir("/proc/self"):
            send_signal(-self.process.pid, signal.SIGKILL)


def unregister_pipe(pipe: Any) -> Any:
    with suppress(KeyError, ValueError):
        reactor.selector.unregister(pipe)
    return pipe


def get_directory_tag() -> str:
    """Return the prefix of `PILOOP_RUN`. It identifies orphans, also those of earlier releases."""
    status = os.stat(".")
    return f"{status.st_dev:x}.{status.st_ino:x}.{zlib.crc32(os.getcwdb()):x}-"


def send_signal(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def read_process_file(pid: object, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()
    return b""


def find_processes(tag: str) -> dict[int, str]:
    """Return the command line of each process whose `PILOOP_RUN` starts with `tag`."""
    pids = [
        child.process.pid
        for child in list(reactor.children)
        if child.tag.startswith(tag) and not child.has_exited()
    ]
    entry = f"\0PILOOP_RUN={tag}".encode()
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        for _ in range(5):  # During an exec, the environment reads as empty.
            environment = read_process_file(pid, "environ")
            if environment or not os.access(f"/proc/{pid}/exe", os.F_OK):
                break
            time.sleep(0.001)
        if entry in b"\0" + environment:
            pids.append(int(pid))
    return {pid: os.fsdecode(read_process_file(pid, "cmdline")).replace("\0", " ") for pid in pids}


def terminate_processes(tag: str) -> None:
    """Send SIGTERM, and SIGKILL after two seconds, until no process with `tag` remains."""
    started_at = reactor.update_clock()
    signaled = set()
    while (processes := find_processes(tag)) and reactor.clock < started_at + 6:
        for pid, command in processes.items():
            if pid not in signaled:
                signaled.add(pid)
                log("process", f"terminating {pid}: {shorten_text(command)}")
                send_signal(pid, signal.SIGTERM)
                send_signal(pid, signal.SIGCONT)  # A stopped process does not handle SIGTERM.
            elif reactor.clock > started_at + 2 or reactor.is_forced:
                send_signal(pid, signal.SIGKILL)
        reactor.sleep(0.02)


def run_command(
    command: list[str],
    get_timeout: Callable[[], float],
    stdin: str = "",
    interruptible: bool = True,
    **environment: str,
) -> tuple[str, str]:
    """Run a command and terminate its descendants. Return how it failed (or ""), and its output."""
    values = {name: sanitize_text(text[: 16 * KB]) for name, text in environment.items()}
    child = ChildProcess(command, "command", None, **values)
    started_at = reactor.update_clock()
    try:
        child.write(stdin.encode(), close=True)
        # `update` can change the timeout during the wait.
        reactor.wait_until(
            lambda: child.has_exited() or reactor.clock > started_at + get_timeout(),
            interruptible=interruptible,
        )
        has_exited = child.has_exited()
    finally:
        child.terminate()
    code = child.process.returncode
    failure = f"failed with code {code}" if code else ""
    return failure if has_exited else "timed out", child.output.strip()


def validate_commands(options: Json) -> None:
    """Reject a check or a hook with a syntax error or a missing program, without running it."""
    script = 'sh -nc -- "$1" && { command -v -- "$2" >/dev/null || ! echo "$2 was not found"; }'
    for name in "check", "on_attention":
        if command := options.get(name):
            program = re.prefixmatch(r"\s*([\w./+-]+)(?:\s(?!\s*\()|$)", command)
            failure, output = run_command(
                ["sh", "-c", script, "sh", command, program[1] if program else "true"], lambda: 10
            )
            if failure:
                raise UsageError(f"Cannot execute {format_flag(name)}: {output}. Correct it.")


# === Control ======================================================================================

HEARTBEAT_SECONDS = 300


def apply_options(state: LoopState, given: Json) -> None:
    """Replace stored options with those given on the command line."""
    objective, other = ("goal", "plan") if state.options.goal else ("plan", "goal")
    for name in given.keys() & list_options(other):
        raise UsageError(f"{format_flag(name)} applies to a {other}, not a {objective}. Remove it.")
    if given.get("tools") == "" and not state.options.tools:
        raise UsageError("An empty --tools would enable all tools. List the tools to enable.")
    if "model" in given or "--model" in given.get("pi_args", []):
        state.model = state.options.model = ""
    if "session" in given:
        state.session = given["session"] and os.path.abspath(given["session"])
    if given.get("review_model"):
        state.options.review = True
    for name, value in given.items():
        setattr(state.options, name, getattr(Options(), name) if value == "" else value)


class Controller(Component):
    """Turns signals, control commands and limits into exceptions that interruptible waits raise."""

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.immediate_exit: LoopExit | None = None
        self.deferred_exit: LoopExit | None = None  # Takes effect after the current iteration.
        self.is_abort_requested = False
        self.saved_progress: object = None
        # nohup ignores SIGHUP.
        self.ignores_hangup = (
            self.state.is_detached or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        )
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGQUIT:
            signal.signal(number, self.handle_termination)
        signal.signal(signal.SIGHUP, lambda *_: setattr(logger, "is_stdout_closed", True))
        signal.signal(signal.SIGTSTP, self.handle_suspend)
        reactor.raise_interrupt = self.raise_interrupt
        logger.options = self.options
        logger.last_line_at = time.time()

    def handle_termination(self, number: int, _frame: object) -> None:
        reactor.is_forced = bool(self.immediate_exit)
        summary = f"Received {signal.Signals(number).name}."
        self.request_exit(LoopExit("interrupted", summary, signal_number=number))

    def handle_suspend(self, *_: object) -> None:
        """Stop the children too: otherwise pi would keep spending with no limit enforced."""
        for number in signal.SIGSTOP, signal.SIGCONT:
            for child in reactor.children:
                send_signal(-child.process.pid, number)
            os.kill(os.getpid(), number)

    def request_exit(self, exit: LoopExit) -> None:
        if not self.immediate_exit or exit.status == "stopped":
            self.immediate_exit = exit

    def raise_interrupt(self) -> None:
        if self.immediate_exit:
            raise self.immediate_exit
        if (
            self.is_abort_requested
            and self.record.outcome != Outcome.INTERRUPTED
            and not self.record.is_finalized
        ):
            raise IterationError(Outcome.INTERRUPTED, "the user aborted the iteration")
        if self.store.is_active:
            enforce_limits(self.state, "duration_limit")

    def raise_deferred_exit(self) -> None:
        if logger.is_stdout_closed and self.options.goal and not self.ignores_hangup:
            raise LoopExit("interrupted", "The terminal was closed.", signal_number=signal.SIGHUP)
        if self.deferred_exit:
            raise self.deferred_exit

    def require_next_iteration(self) -> None:
        """Raise if a control request or a limit rules out another iteration."""
        self.is_abort_requested = False
        self.raise_interrupt()
        enforce_limits(self.state, *EXIT_CODES)
        self.raise_deferred_exit()

    def sleep(self, summary: str, get_delay: Callable[[], float]) -> None:
        """Wait with the status `waiting`. A new note ends the wait, and `update` can change it."""
        state = self.state
        started_at = time.time()
        started_clock = reactor.update_clock()
        note_count = len(state.pending_notes)

        def is_over() -> bool:
            enforce_usage_limits(state)  # pi pays to keep the prompt cache warm.
            self.raise_deferred_exit()
            delay = min(get_delay(), MAX_DELAY_SECONDS)
            if state.next_iteration_at != started_at + delay:
                state.next_iteration_at = started_at + delay
                end = format_time(started_at + delay, "%a %H:%M:%S")
                state.exit = LoopExit("waiting", f"{summary} at {end} ({format_duration(delay)})")
                self.store.save()
                log("wait", state.exit.summary)
            # The wall clock includes a system suspend; the reactor's clock cannot step back.
            elapsed = max(time.time() - started_at, reactor.clock - started_clock)
            reactor.next_tick = min(reactor.next_tick, reactor.clock + delay - elapsed)
            return elapsed >= delay or len(state.pending_notes) > note_count

        try:
            reactor.wait_until(is_over, interruptible=True)
        finally:
            state.exit = LoopExit()

    def start_serving(self) -> None:
        """Begin to serve control commands. A sender that is still waiting repeats its request."""
        for path in Path(STATE_DIRECTORY).glob("*.request"):
            path.unlink(missing_ok=True)
        reactor.on_tick = self.run_periodic_work

    def run_periodic_work(self) -> None:
        if time.time() - logger.last_line_at > HEARTBEAT_SECONDS:
            log("alive", shorten_text(self.state.exit.summary or self.record.task))
        try:
            progress = self.state.tokens, self.state.exit.status, self.state.session
            if progress != self.saved_progress:
                self.saved_progress = progress
                self.store.save()
            for name in sorted(self.store.flush()):
                if name.endswith(".request"):
                    self.serve_request(Path(STATE_DIRECTORY, name))
            if logger.error:
                raise logger.error
        except OSError as error:  # Raising it here would interrupt a cleanup.
            self.request_exit(LoopExit("agent_error", f"A write failed: {error}"))

    def serve_request(self, path: Path) -> None:
        if text := read_raw_text(path):  # Otherwise the sender has withdrawn it.
            request = json.loads(text)
            if request["command"] in ("steer", "update") and not (
                self.store.is_active or self.store.is_new
            ):
                return  # The validation of `resume` may still fail, and nothing is saved then.
            try:
                reply = {"message": self.handle_request(**request)}
                log("control", reply["message"])
            except UsageError as error:
                reply = {"error": str(error)}
            with suppress(FileNotFoundError):
                write_atomically(path.with_suffix(".reply"), json.dumps(reply))
        path.unlink(missing_ok=True)

    def handle_request(self, command: str, argument: Any) -> str:
        """Apply a control command to the running or paused loop, and return the reply."""
        state = self.state
        if state.has_ended or (command in ("pause", "abort") and not state.is_running):
            condition = "has ended" if state.has_ended else "is already paused"
            raise UsageError(f"The loop {condition}. Its status is {state.exit.status}.")
        is_iterating = state.is_running and not self.record.is_finalized
        match command:
            case "stop":
                self.request_exit(LoopExit("stopped", "Stopped by the user."))
                message = "Stopping the loop."
            case "pause":
                self.deferred_exit = LoopExit("paused", "Paused by the user.")
                if argument:
                    self.request_exit(self.deferred_exit)
                message = (
                    "Pausing after this iteration." if is_iterating and not argument else "Pausing."
                )
            case "abort":
                self.is_abort_requested = is_iterating
                message = "Aborting the iteration." if is_iterating else "No iteration is running."
            case "steer":
                task = self.record.task if is_iterating and self.record.key else ""
                if state.exit.has_question and self.record.key:  # Other tasks have other questions.
                    argument += f' (in reply to "{shorten_text(state.exit.summary, 500)}")'
                state.pending_notes.append(annotate_note(argument, task))
                message = "Queued the note."
            case _:
                apply_options(state, argument)
                message = f"Updated {format_items(map(format_flag, argument))}."
        self.store.save()
        return message if state.is_running else f"{message} The loop is paused."


def send_request(store: StateStore, request: Json) -> str:
    """Return the reply of the lock holder. If there is none, take the lock and return ""."""
    path = Path(STATE_DIRECTORY, f"{time.time_ns()}-{os.getpid()}.request")
    reply_path = path.with_suffix(".reply")
    try:
        for _ in range(2000):
            # The holder writes the reply, deletes the request and exits: test in reverse order.
            has_lock = try_lock(store.lock_descriptor)
            is_posted = path.exists()
            reply = json.loads(read_raw_text(reply_path) or "{}")
            if "error" in reply:
                raise UsageError(reply["error"])
            if reply or has_lock:
                return str(reply.get("message", ""))
            if not is_posted:
                with suppress(FileNotFoundError):
                    write_atomically(path, json.dumps(request))
            time.sleep(0.01)
    finally:
        path.unlink(missing_ok=True)
        reply_path.unlink(missing_ok=True)
    raise UsageError("The loop did not respond, and nothing changed. Is it starting or suspended?")


# === Git ==========================================================================================

GIT_TIMEOUT_SECONDS = 600
MAX_COMMITTED_FILE_BYTES = 50 * MB
UNTRACKED = "??"
UNSUITABLE_BRANCH = r"\(detached\)|piloop(-backup|-shelf)?/"
SECRET_PATH = r"""(?xi) (?:^|/) (?! [^/]*\.(?:example|sample|template|dist)$ )
    (?: [^/]*\.(?:env|pem|key|p12|pfx|jks|keystore) | \.env[.-][^/]* | id_(?:rsa|dsa|ecdsa|ed25519)
      | \.netrc | \.pgpass | \.pypirc | \.git-credentials | \.aws/credentials ) $
"""
GENERATED_PATH = r"(?:^|/)(?:node_modules|\.venv|__pycache__|\.piloop)(?:/|$)|\.piloop-tmp$"
# The start of piloop's redirected output: a kind of line that can be the first, or an error.
FIRST_OUTPUT_LINE = (
    r"\d\d:\d\d:\d\d (start  |warn   |process|plan   |rpc    |stderr |notify |commit |backup ) "
    r"|piloop: |nohup: "
)
# A reflog entry of a commit that was created here. A pulled commit has no such entry.
LOCAL_COMMIT_ENTRY = (
    r"(?m)^(\w+) HEAD@{(\d+)} (?:commit|cherry-pick|revert|am|merge(?=[^:]*: Merge)"
    r"|[^:]*\((?:pick|reword|squash|fixup|continue)\))[^:]*: (.*)"
)

type TreeChanges = dict[str, str]  # For each path, "MODE OBJECT"; the mode of a deletion is 0.


@dataclass(eq=False, repr=False)
class WorkTreeStatus:
    head: str  # The empty tree if HEAD is unborn.
    branch: str = ""
    changes: Json = field(default_factory=dict)  # The "XY" code of `git status`, by path.
    excluded: Json = field(default_factory=dict)  # The same, for excluded paths.
    deleted_objects: list[str] = declare_list()  # The contents of deleted tracked files.
    ignored: list[str] = declare_list()
    unmerged: list[str] = declare_list()
    repositories: list[str] = declare_list()  # Changed submodules, and nested repositories.
    committed_secrets: list[str] = declare_list()


def wait_for_index_lock(error_output: str) -> bool:
    """Wait briefly if git failed on a lock. Only the lock's path is not localized."""
    if is_locked := "index.lock" in error_output and not reactor.is_forced:
        reactor.sleep(0.5)
    return is_locked


class GitRepository:
    """Plumbing commands. Paths are relative to the top level, and a failure pauses the loop."""

    def __init__(self) -> None:
        self.root = Path()
        self.environment: dict[str, str] = {}
        paths = self.run("rev-parse --show-toplevel --absolute-git-dir")
        self.root, self.directory = map(Path, paths.split("\n"))
        self.empty_tree = self.run("hash-object -t tree --stdin")

    def run(self, words: str, *arguments: str, stdin: str = "") -> str:
        """Run git with the constant `words`, then `arguments`. Return its output."""
        command = ["git", "--literal-pathspecs", "-C", str(self.root), *words.split(), *arguments]
        for _ in range(20):
            output = bytearray()
            child = ChildProcess(command, "git", output.extend, **self.environment)
            child.write(os.fsencode(stdin), close=True)
            if not reactor.wait_until(child.has_exited, GIT_TIMEOUT_SECONDS):
                child.terminate()
            if child.process.returncode == 0:
                return os.fsdecode(output.take_bytes()).removesuffix("\n")
            if not wait_for_index_lock(child.output):
                break
        raise LoopExit("blocked", f"git {command[4]} failed. Repair the repository.", child.output)

    def list_values(self, words: str, *arguments: str) -> list[str]:
        """Run a command whose `words` include -z."""
        return self.run(words, *arguments).split("\0")[:-1]

    def get_relative_path(self, path: str) -> str:
        return os.path.relpath(os.path.realpath(path), self.root)

    def read_status(self, *options: str) -> WorkTreeStatus:
        status = WorkTreeStatus(self.empty_tree)
        words = "status -z --porcelain=v2 -b --no-ahead-behind --no-renames -uall"
        for entry in self.list_values(words, "--ignore-submodules=none", *options):
            kind, text = entry.split(" ", 1)
            if kind == "!":
                status.ignored.append(text.rstrip("/"))
            elif kind == "?":
                status.changes[text.rstrip("/")] = UNTRACKED
            elif kind in "1u":
                columns = text.split(" ", 7 if kind == "1" else 9)
                code, submodule, _, _, _, old_object, *_, path = columns
                status.changes[path] = code
                if kind == "u":
                    status.unmerged.append(path)
                elif submodule.strip("NS."):
                    status.repositories.append(path)
                elif "D" in code and not os.path.lexists(self.root / path):
                    status.deleted_objects.append(old_object)
            elif text.startswith("branch.head "):
                status.branch = text.split()[1]
            elif text.startswith("branch.oid ") and "(" not in text:
                status.head = text.split()[1]
        return status

    def list_missing_objects(self, *names: str) -> list[str]:
        output = self.run("cat-file --batch-check", stdin=join_parts("\n", *names))
        return re.findall(r"(?m)^(\S+) missing$", output)

    def find_unfinished_operation(self) -> str:
        refs = {"MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"}
        entries = set(os.listdir(self.directory))
        if "reftable" in entries:  # Refs are not files in that format.
            entries |= refs.difference(self.list_missing_objects(*refs))
        return format_items(entries & {*refs, "rebase-merge", "rebase-apply"})

    def list_commits(self, base: str, head: str, *options: str) -> list[str]:
        """Return the commits in `base..head`. Either may be the empty tree."""
        return [] if base == head else self.run("rev-list", *options, head, f"^{base}").split()

    def list_committed_paths(self, commits: list[str], *options: str) -> list[str]:
        return commits and self.list_values("show -z --format= --name-only", *options, *commits)

    def list_added_paths(self, commits: list[str]) -> list[str]:
        return self.list_committed_paths(commits, "-M", "--diff-filter=A")

    def diff_trees(self, old: str, new: str) -> TreeChanges:
        values = [] if old == new else self.list_values("diff-tree -z -r --no-renames", old, new)
        return {
            path: " ".join(entry.split()[1:4:2]) for entry, path in batched(values, 2, strict=True)
        }

    @contextmanager
    def use_temporary_index(self) -> Iterator[Path]:
        index = Path(STATE_DIRECTORY, "index").absolute()
        for path in index.parent.glob("index*"):  # Including the lock of a killed git.
            path.unlink()
        self.environment = {"GIT_INDEX_FILE": str(index)}
        try:
            yield index
        finally:
            self.environment = {}

    def update_index(self, options: str, entries: Iterable[str]) -> None:
        if stdin := "".join(f"{entry}\0" for entry in entries):
            self.run(f"update-index -z {options}", stdin=stdin)

    def stage_changes(self, status: WorkTreeStatus) -> None:
        # `--force-remove` also works for a path whose parent directory has become a symlink.
        removed = [path for path, code in status.changes.items() if code[1] == "D"]
        removed += [path for path, code in status.excluded.items() if code != UNTRACKED]
        self.update_index("--force-remove --stdin", removed)
        changed = [path for path, code in status.changes.items() if code[1] not in ".D"]
        self.update_index(
            "--add --remove --replace --stdin", set(changed).difference(status.repositories)
        )

    def overlay_tree(self, tree: str, changes: TreeChanges) -> str:
        if not changes:
            return tree
        with self.use_temporary_index():
            self.run("read-tree", tree)
            self.update_index("--index-info", (f"{changes[path]}\t{path}" for path in changes))
            return self.run("write-tree")

    def keep_tree(self, name: str, tree: str) -> str:
        """Protect `tree` from `git gc`, and return it."""
        self.run("update-ref", f"refs/worktree/piloop/{name}", tree)
        return tree

    def create_snapshot(self, status: WorkTreeStatus, name: str) -> str:
        """Return a tree of all files that are not excluded. The real index is not changed."""
        if not status.changes and set(status.excluded.values()) <= {UNTRACKED}:
            return status.head
        with self.use_temporary_index() as index:
            with suppress(FileNotFoundError):  # git needs the mtime to detect recent changes.
                shutil.copy2(self.directory / "index", index)
            self.stage_changes(status)
            return self.keep_tree(name, self.run("write-tree"))

    def commit_tree(self, tree: str, parent: str, message: str, sign: bool = False) -> str:
        options = [] if parent == self.empty_tree else ["-p", parent]
        # `commit-tree` ignores commit.gpgsign.
        if sign and self.run("config --bool --default=no commit.gpgsign") == "true":
            options.append("-S")
        return self.run("commit-tree", *options, tree + "^{tree}", stdin=message)


def find_repository() -> GitRepository | None:
    with suppress(LoopExit, FileNotFoundError):  # Outside a repository, or without git.
        return GitRepository()
    return None


def is_secret(path: str) -> bool:
    return bool(re.search(SECRET_PATH, path))


def find_listed_ancestor(path: str, paths: Container[str]) -> str:
    """Return `path` or its parent directory that is in `paths`, or ""."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return path


class WorkTree(Component):
    """Reads which changes in the work tree may be committed or rolled back."""

    def __init__(self, store: StateStore, git: GitRepository) -> None:
        super().__init__(store)
        options = self.options
        self.git = git
        self.baseline = self.state.git
        # The plan and its target, if it is a symlink.
        self.plan_paths = {
            os.path.relpath(options.plan, git.root),
            git.get_relative_path(options.plan),
        }
        paths = filter(
            None, [options.prompt or DEFAULT_PROMPT_FILE, options.log, options.session_dir]
        )
        self.own_paths = self.plan_paths.union(map(git.get_relative_path, paths))
        if options.goal:  # An earlier loop's untracked plan still stays out of the history.
            self.plan_paths.clear()
        self.output_inodes = os.fstat(1)[1:3], os.fstat(2)[1:3]
        self.ignored_paths = set() if store.is_new else set(store.read(IGNORED_FILE).split("\0"))

    def add_ignored_paths(self, paths: list[str]) -> None:
        self.ignored_paths.update(path for path in paths if not re.search(GENERATED_PATH, path))
        self.store.write(IGNORED_FILE, "\0".join(sorted(self.ignored_paths)))

    def find_exclusion(self, path: str) -> tuple[str, str] | None:
        """Return the kind of exclusion of a new file, and the path that the rule matched."""
        if match := re.search(GENERATED_PATH, path):
            return "generated", match[0].strip("/")
        if is_secret(path):
            return "secret", path
        if ancestor := find_listed_ancestor(path, self.own_paths):
            return "piloop's file", ancestor
        if ancestor := find_listed_ancestor(path, self.ignored_paths):
            return "formerly ignored", ancestor
        file = self.git.root / path
        if get_file_size(file) > MAX_COMMITTED_FILE_BYTES:
            return "large", path
        if file.is_file() and (
            file.name == "nohup.out"
            or file.stat()[1:3] in self.output_inodes
            or re.prefixmatch(FIRST_OUTPUT_LINE, read_raw_text(file, 20))
        ):
            return "piloop's file", path
        return None

    def apply_exclusion(self, status: WorkTreeStatus, path: str, accepts_staged: bool) -> None:
        """If the new file `path` is excluded, move it to `status.excluded`."""
        baseline = self.baseline
        exclusion = self.find_exclusion(path)
        if not exclusion or path in baseline.user_staged:
            return
        kind, name = exclusion
        code = status.changes.get(path, "A.")
        if accepts_staged and "A" in code and path not in baseline.agent_staged:
            baseline.user_staged.append(path)
            baseline.excluded.pop(path, None)
            return
        # A file that was moved from a tracked path is not new.
        may_be_moved = (
            status.deleted_objects and kind != "generated" and (self.git.root / path).is_file()
        )
        if may_be_moved and self.git.run("hash-object --", path) in status.deleted_objects:
            return
        status.excluded[path] = code
        status.changes.pop(path, None)
        if self.options.commit and name not in baseline.excluded and name not in self.plan_paths:
            baseline.excluded[name] = kind
            log("warn", f"excluded from commits ({kind}): {name}")
            if kind in REPORTED_EXCLUSIONS and not self.record.is_closed:
                self.record.warnings.append(f"{name} was excluded ({kind})")

    def classify_commits(self, head: str) -> tuple[list[str], list[str], list[str]]:
        """Return all of the task's commits, those the agent created, and those the user did."""
        commits = self.git.list_commits(self.baseline.base_commit or head, head)
        reflog = self.git.run("log -g --date=unix", "--format=%H %gd %gs") if commits else ""
        by_agent: list[str] = []
        by_user: list[str] = []
        for commit, timestamp, subject in re.findall(LOCAL_COMMIT_ENTRY, reflog):
            is_in_call = any(
                int(start) <= int(timestamp) <= end for start, end in self.baseline.commit_intervals
            )
            if commit in commits:
                (by_agent if is_in_call or subject == "piloop" else by_user).append(commit)
        return commits, by_agent, by_user

    def read_status(self, accepts_staged: bool = False) -> WorkTreeStatus:
        """With `accepts_staged`, a file that was staged since the last call is the user's."""
        git = self.git
        status = git.read_status("--ignored=matching")
        self.add_ignored_paths(status.ignored)
        _, by_agent, by_user = self.classify_commits(status.head)
        committed = set(git.list_added_paths(by_agent))
        # A script of the agent's, or a call that a crash ended, may have made the other commits.
        committed.update(filter(is_secret, git.list_added_paths(by_user)))
        new_paths = committed.union(
            path
            for path, code in status.changes.items()
            # "D." with an existing file is the result of `git rm --cached`.
            if code == UNTRACKED
            or "A" in code
            or (code == "D." and os.path.lexists(git.root / path))
        )
        for path in sorted(new_paths):
            self.apply_exclusion(status, path, accepts_staged and path not in committed)
        self.baseline.agent_staged = [path for path, code in status.excluded.items() if "A" in code]
        status.committed_secrets = list(filter(is_secret, committed.intersection(status.excluded)))
        # git would commit a nested repository as a link with no content.
        submodules = read_raw_text(git.root / ".gitmodules")
        for path in new_paths.difference(status.excluded):
            if os.path.lexists(f"{git.root}/{path}/.git") and f"path = {path}\n" not in submodules:
                status.repositories.append(path)
        for path in self.ignored_paths.intersection(status.repositories):  # `resume` accepted it.
            status.repositories.remove(path)
            status.changes.pop(path, None)
            self.baseline.excluded[path] = "nested repository"
        return status

    def find_obstacle(self, status: WorkTreeStatus) -> str:
        """Return why a commit or a rollback would lose or leak work, or ""."""
        baseline = self.baseline
        base = baseline.base_commit
        if operation := self.git.find_unfinished_operation():
            return f"a merge, rebase or cherry-pick is unfinished ({operation}); finish or abort it"
        if status.unmerged:
            return f"resolve the unmerged paths and `git add` them: {format_items(status.unmerged)}"
        if status.branch != baseline.branch and re.prefixmatch(UNSUITABLE_BRANCH, status.branch):
            return f"HEAD is detached or on a backup branch; run `git switch {baseline.branch}`"
        if base and self.git.list_commits(status.head, base, "-1"):
            return f"HEAD does not contain the accepted commit {base}; restore it"
        if secrets := format_items(status.committed_secrets):
            return f"a commit contains {secrets}; undo it with `git reset {base}`"
        if repositories := format_items(status.repositories):
            return f"a submodule or nested repository has changes: {repositories}"
        if baseline.branch not in ("", status.branch):
            log("warn", f"commits now go to the branch {status.branch}")
        baseline.branch = status.branch
        return ""

    def require_no_obstacle(self, status: WorkTreeStatus) -> None:
        if obstacle := self.find_obstacle(status):
            raise LoopExit("blocked", f"git needs manual intervention: {obstacle}.", cause="git")


def validate_work_tree(tree: WorkTree) -> None:
    """Raise unless git can commit, and the first commit of a new loop would contain only work."""
    git = tree.git
    if not try_lock(os.open(git.directory, os.O_RDONLY)):
        raise UsageError("Another loop commits in this work tree. Use a separate git worktree.")
    git.commit_tree(git.empty_tree, git.empty_tree, "Test the identity and the key", sign=True)
    if not tree.store.is_new:
        return
    status = tree.read_status(accepts_staged=True)
    tree.baseline.branch = status.branch
    if find_listed_ancestor(git.get_relative_path("."), status.ignored):
        raise UsageError("--commit would commit nothing: git ignores this directory.")
    tree.require_no_obstacle(status)
    uncommitted = format_items(
        path
        for path, code in status.changes.items()
        # `tee` creates its file empty.
        if path not in tree.own_paths and (code != UNTRACKED or get_file_size(git.root / path))
    )
    if uncommitted:
        raise UsageError(
            f"--commit found uncommitted changes: {uncommitted}. Commit, stash or ignore them."
        )


def set_baseline(tree: WorkTree) -> None:
    """At the start of a task, record the commit and the tree that a rollback returns to."""
    baseline = tree.baseline
    if baseline.base_tree:
        return
    baseline.base_commit = ""
    baseline.commit_intervals = []
    status = tree.read_status(accepts_staged=True)
    if tree.options.commit:
        tree.require_no_obstacle(status)
        baseline.start_commit = baseline.start_commit or status.head
    baseline.base_commit = status.head
    baseline.base_tree = tree.git.create_snapshot(status, "base")


def pause_baseline(tree: WorkTree) -> None:
    baseline = tree.baseline
    if baseline.base_tree and not baseline.pause_tree:
        status = tree.read_status()
        baseline.pause_commit = status.head
        baseline.pause_tree = tree.git.create_snapshot(status, "pause")


def resume_baseline(tree: WorkTree, accepts_commits: bool) -> None:
    """Add the changes made during the pause to the baseline, so that no rollback has them."""
    baseline = tree.baseline
    git = tree.git
    has_open_task = not tree.record.is_closed and tree.record.outcome != Outcome.COMPLETED
    if accepts_commits:
        tree.add_ignored_paths(tree.read_status().repositories)
    is_missing = git.list_missing_objects(
        baseline.base_commit, baseline.base_tree, baseline.pause_tree
    )
    if is_missing or not (has_open_task and baseline.base_commit):
        baseline.base_tree = ""
    elif baseline.pause_tree:
        status = tree.read_status(accepts_staged=True)
        old_head = baseline.base_commit if accepts_commits else baseline.pause_commit
        changes = git.diff_trees(old_head, status.head)
        edits = git.diff_trees(baseline.pause_tree, git.create_snapshot(status, "resume"))
        # An edit of a file that the task has changed belongs to the task, like the rest of it.
        for path in edits.keys() - git.diff_trees(baseline.base_tree, baseline.pause_tree):
            changes[path] = edits[path]
        baseline.base_tree = git.keep_tree("base", git.overlay_tree(baseline.base_tree, changes))
        was_rewritten = old_head != status.head and git.list_commits(
            status.head, baseline.base_commit, "-1"
        )
        if old_head == baseline.base_commit or was_rewritten:
            baseline.base_commit = status.head
    baseline.pause_tree = ""


def commit_changes(tree: WorkTree, title: str, body: str) -> None:
    """Commit the work tree with the repository's hooks, or raise a rejection."""
    git = tree.git
    message_file = git.directory / "COMMIT_EDITMSG"
    # An automatic `git gc` would be terminated with the hooks' other processes.
    words = (
        "-c gc.auto=0 -c maintenance.auto=false commit -q --allow-empty --cleanup=whitespace -F -"
    )
    failed_hooks: list[str] = []
    for _ in range(20):
        status = tree.read_status()
        if obstacle := tree.find_obstacle(status):
            raise IterationError(Outcome.REJECTED, f"git cannot commit: {obstacle}")
        if tree.options.goal and not status.changes:  # The changes are already committed.
            return accept_commit(tree, status.head)
        tree.record.commit_parent = status.head
        tree.store.save()
        git.stage_changes(status)
        message_file.unlink(missing_ok=True)
        command = ["git", "-C", str(git.root), *words.split()]
        failure, output = run_command(
            command, lambda: tree.options.iteration_timeout, render_commit_message(title, body)
        )
        if not failure:
            return accept_commit(tree, git.run("rev-parse HEAD"))
        if wait_for_index_lock(output):
            continue
        log_lines("commit", output)
        # git writes the message file only after `pre-commit` has passed.
        hook = "commit-msg" if message_file.exists() else "pre-commit"
        if hook in failed_hooks or failure == "timed out":
            if hook == "pre-commit":
                raise IterationError(Outcome.REJECTED, f"the pre-commit hook {failure}", output)
            break
        failed_hooks.append(hook)  # A formatter fails only the first time.
        if hook == "commit-msg":  # It may require Conventional Commits.
            title = f"feat: {title[:1].lower()}{title[1:].rstrip('.')}"
    raise LoopExit("blocked", "git commit failed, but not because of the changes. See the log.")


def recover_commit(tree: WorkTree, title: str) -> None:
    """Accept the last record's commit if git created it before it was interrupted."""
    record = tree.record
    if record.commit_parent and not record.commit:
        pattern = "--grep=" + shorten_text(title, 30).rstrip("." + ELLIPSIS)
        head = tree.git.read_status().head
        for commit in tree.git.list_commits(record.commit_parent, head, "-i", "-F", pattern)[-1:]:
            accept_commit(tree, commit)


def accept_commit(tree: WorkTree, commit: str) -> None:
    record = tree.record
    baseline = tree.baseline
    record.files = sorted(
        tree.git.diff_trees(baseline.base_commit, commit).keys() - tree.plan_paths
    )
    log("commit", f"{commit[:7]} {format_items(record.files) or 'no file changed'}")
    outside = tree.git.diff_trees(baseline.base_commit, baseline.base_tree or baseline.base_commit)
    if paths := format_items(path for path in record.files if path in outside):
        record.warnings.append(f"the commit includes changes made outside the task: {paths}")
        log("warn", record.warnings[-1])
    record.commit = baseline.base_commit = baseline.base_tree = commit
    baseline.commit_intervals = []


def unstage_plan(tree: WorkTree) -> None:
    """Remove a done marker from the index, where the agent or a failed commit may have left it."""
    if paths := tree.plan_paths.intersection(tree.read_status().changes):
        tree.git.run("reset -q --", *paths)


def create_backup(git: GitRepository, changes: TreeChanges, parent: str, title: str) -> str:
    branches = git.run("for-each-ref --format=%(refname:lstrip=2) refs/heads").split()
    prefix = "piloop-backup" if "piloop" in branches else "piloop"  # A ref cannot be a directory.
    name = f"{prefix}/{'-'.join(re.findall('[a-z0-9]+', title.lower())[:6])[:40] or 'task'}"
    names = [name, *(f"{name}-{number + 2}" for number in range(len(branches)))]
    branch = next(item for item in names if item not in branches)
    message = render_commit_message(f"Backup: {title}", "")
    commit = git.commit_tree(git.overlay_tree(parent, changes), parent, message)
    git.run("update-ref", f"refs/heads/{branch}", commit, "")
    log("backup", f"{branch} has {format_items(changes)}")
    return branch


def require_no_overwrite(git: GitRepository, changes: TreeChanges) -> None:
    """Pause if undoing the deletions in `changes` would delete an ignored or excluded file."""
    for path in [git.root / path for path, entry in changes.items() if entry.startswith("0")]:
        existing = next(filter(os.path.lexists, [path, *path.parents]))
        for file in [existing, *(path.rglob("*") if existing == path else [])]:
            is_backed_up = not changes.get(str(file.relative_to(git.root)), "0").startswith("0")
            if not is_backed_up and not file.is_dir(follow_symlinks=False):
                raise LoopExit(
                    "blocked",
                    f"The rollback would delete {file}, which no backup has. Move it away.",
                    repair_command=shlex.join(
                        ["mv", str(existing), f"{git.directory}/piloop-moved-{time.time_ns()}"]
                    ),
                )


def restore_tree(
    tree: WorkTree, status: WorkTreeStatus, target: str, parent: str, record: IterationRecord
) -> None:
    """Back up the differences from `target` in a child of `parent`, and then remove them."""
    git = tree.git
    git.stage_changes(status)
    snapshot = git.run("write-tree")
    reverse = git.diff_trees(snapshot, target)
    for path in tree.plan_paths | (status.excluded.keys() & reverse):
        # Any other excluded file in `target` was tracked, so it must not simply stay.
        if path in tree.own_paths or re.search(GENERATED_PATH, path):
            reverse.pop(path, None)
    if not reverse:
        return
    target = git.overlay_tree(snapshot, reverse)
    changes = git.diff_trees(target, snapshot)
    branch = create_backup(git, changes, parent, record.task)
    if not record.branch:  # After a crash, the first backup is the complete one.
        record.branch = branch
        record.files = sorted(changes)
    tree.store.save()
    require_no_overwrite(git, changes)
    # `read-tree` resets the permissions of a file, even if git's own mode for it is unchanged.
    modified = [
        git.root / path for path in changes if changes[path][:6] == reverse[path][:6] != "120000"
    ]
    modes = {file: file.stat().st_mode for file in modified}
    git.run("update-index -q --refresh")
    git.run("read-tree -m -u", snapshot, target)  # This fails if a file has changed since.
    for file, mode in modes.items():
        file.chmod(mode)


def roll_back_review(tree: WorkTree) -> None:
    baseline = tree.baseline
    if target := baseline.review_tree:
        backup = IterationRecord(task=f"Review of {tree.record.task}")
        status = tree.read_status()
        if status.head not in tree.classify_commits(status.head)[1]:  # The user's commits stay.
            target = tree.git.overlay_tree(
                target, tree.git.diff_trees(baseline.review_commit, status.head)
            )
        restore_tree(tree, status, target, status.head, backup)
        baseline.review_tree = ""
        if backup.branch:
            tree.record.warnings.append(f"the reviewer's changes are on {backup.branch}")


def roll_back_task(tree: WorkTree) -> None:
    git = tree.git
    record = tree.record
    base = tree.baseline.base_commit
    status = tree.read_status()
    tree.require_no_obstacle(status)
    commits, by_agent, by_user = tree.classify_commits(status.head)
    tip = base if set(commits) == set(by_agent) else status.head
    if tip == status.head and (by_agent or by_user):
        tree.state.pending_pauses["commits"] = git.run("show -s --oneline", *commits).splitlines()
    target = git.overlay_tree(tree.baseline.base_tree, git.diff_trees(base, tip))
    restore_tree(tree, status, target, tip, record)
    # The branch gets the tree of `tip` again, but with the current plan if git tracks that.
    changes = git.diff_trees(tip, git.run("write-tree"))
    new_tree = git.overlay_tree(
        tip, {path: changes[path] for path in changes.keys() & tree.plan_paths}
    )
    git.run("read-tree --reset", new_tree)
    if git.diff_trees(status.head, new_tree):
        body = join_paragraphs(
            record.marker.strip("[]"), record.branch and f"Backup: {record.branch}"
        )
        message = render_commit_message(f"BLOCKED: {record.task}", body)
        commit = git.commit_tree(new_tree, status.head, message, sign=True)
        old_head = "" if status.head == git.empty_tree else status.head
        # After a crash, `classify_commits` recognizes this commit by its reflog entry.
        git.run("update-ref -m", "commit: piloop", "HEAD", commit, old_head)


def save_uncommitted_paths(git: GitRepository, store: StateStore) -> None:
    """Without `--commit`, record the changes of earlier tasks, which only the work tree has."""
    status = git.read_status("--", os.getcwd())
    if not store.state.record.is_closed:  # The task's own changes are the agent's to discard.
        _, earlier = json.loads(store.read(UNCOMMITTED_FILE) or "[0, {}]")
        status.changes = {path: status.changes[path] for path in status.changes.keys() & earlier}
    store.write(UNCOMMITTED_FILE, json.dumps([status.head, status.changes]))


def list_discarded_paths(git: GitRepository, store: StateStore) -> list[str]:
    head, earlier = json.loads(store.read(UNCOMMITTED_FILE))
    status = git.read_status("--", os.getcwd())
    committed = git.list_committed_paths(git.list_commits(head, status.head))
    discarded = []
    for path in earlier.keys() - committed - {git.get_relative_path(store.state.options.plan)}:
        if "D" in earlier[path]:
            is_kept = path in status.changes
        else:  # An untracked file also leaves the status when a new rule ignores it.
            is_kept = os.path.lexists(git.root / path) and (
                path in status.changes or earlier[path] == UNTRACKED
            )
        if not is_kept and not re.search(GENERATED_PATH, path):
            discarded.append(path)
    return sorted(discarded)


# === Pi ===========================================================================================

# pi loads this at each new session. It only forwards; `AgentRun.answer_extension` decides.
EXTENSION = """\
import { VERSION } from "@earendil-works/pi-coding-agent";
import { isRetryableAssistantError } from "@earendil-works/pi-ai";

export default function (pi) {
  const notify = (ctx, key, data) => ctx.ui.setStatus(key, JSON.stringify(data));
  const request = async (ctx, data) =>
    JSON.parse((await ctx.ui.input("piloop", JSON.stringify(data))) ?? "{}");
  const watchedCalls = new Set();
  const piTag = process.env.PILOOP_RUN;
  let run = {};

  pi.registerTool({
    name: "loop_decision",
    label: "Loop decision",
    description: "End this iteration. Call it last, on its own.",
    exposure: "model-only",
    parameters: {
      type: "object",
      required: ["decision", "summary"],
      properties: {
        decision: { type: "string", enum: ["continue", "complete", "fail", "block"] },
        summary: { type: "string" },
        evidence: { type: "string", description: "What you ran and saw; optional for continue" },
        delay_seconds: { type: "number", minimum: 0, description: "Wait after continue" },
        note: { type: "string", description: "Only what later tasks must know" },
      },
    },
    async execute(_id, input, _signal, _onUpdate, ctx) {
      const { error } = await request(ctx, { event: "decision", input });
      if (error) throw new Error(error);
      return { content: [{ type: "text", text: "Recorded." }], details: input, terminate: true };
    },
  });

  pi.registerCommand("piloop-notice", {
    description: "Used by piloop",
    handler: async (json) => pi.sendMessage(
      { customType: "piloop", content: JSON.parse(json), display: true }, { triggerTurn: false }),
  });

  pi.on("session_start", (_event, ctx) => {
    // A conversation that was continued in plain pi records the tool as removed.
    const tools = pi.getActiveTools();
    if (!tools.includes("loop_decision")) pi.setActiveTools([...tools, "loop_decision"]);
    notify(ctx, "piloop-session", {
      version: VERSION,
      hasTool: pi.getActiveTools().includes("loop_decision"),
      isTrusted: ctx.isProjectTrusted(),
      defaultProvider: ctx.scopedModels?.length ? null : pi.getSettings?.().defaultProvider,
      model: `${ctx.model?.provider ?? "unknown"}/${ctx.model?.id}`,
      hasPrice: Boolean(ctx.model?.cost?.input || ctx.model?.cost?.output),
      file: ctx.sessionManager.getSessionFile() ?? "",
    });
  });

  pi.on("before_agent_start", async (event, ctx) => {
    run = await request(ctx, { event: "run" });
    // Providers cache the system prompt across sessions, but not the first message.
    if (run.context) event.systemPromptOptions.sections.plan = run.context;
    process.env.PILOOP_RUN = piTag + "agent-";
  });
  // The MCP servers of the next session must not count as processes of the agent.
  pi.on("session_shutdown", () => void (process.env.PILOOP_RUN = piTag));

  pi.on("before_provider_request", ({ payload }) => {
    if (payload?.prompt_cache_key && run.cacheKey) {
      return { ...payload, prompt_cache_key: run.cacheKey };
    }
  });

  // Keep the iteration's prompt verbatim after a compaction.
  pi.on("context", ({ messages }) => {
    const summary = messages.find((message) => message.role === "compactionSummary");
    const hasPrompt = (message) =>
      message.role === "user" && message.content?.[0]?.text?.includes(run.prompt);
    if (!summary || !run.prompt || messages.some(hasPrompt)) return;
    const extended = { ...summary, summary: `${summary.summary}\\n\\n${run.prompt}` };
    return { messages: messages.map((message) => (message === summary ? extended : message)) };
  });

  pi.on("session_before_compact", (_event, ctx) => request(ctx, { event: "compact" }));

  // pi awaits these handlers, so piloop sees the plan just before and just after a call.
  pi.on("tool_call", async ({ toolCallId: id, toolName: name, input }, ctx) => {
    if (name === "loop_decision") return;
    const { block, timeout, watch } = await request(ctx, { event: "call", id, name, input });
    if (watch) watchedCalls.add(id);
    if (block) return { block, reason: "piloop is ending this iteration.", terminate: true };
    if (name === "bash") input.timeout ||= timeout;
  });
  pi.on("tool_execution_end", async ({ toolCallId: id }, ctx) => {
    if (watchedCalls.delete(id)) await request(ctx, { event: "call_end", id });
  });

  pi.on("message_end", ({ message }, ctx) => {
    if (isRetryableAssistantError(message)) notify(ctx, "piloop", { event: "retryable" });
  });
}
"""

UNPARSED_EVENTS = b'{"type":"message_update"', b'{"type":"tool_execution_update"'
DIALOG_METHODS = "select", "confirm", "input", "editor"
REMINDER = "piloop has no valid decision. Finish the work, then call the loop_decision tool."
RETRY_MESSAGE = "The model provider was unavailable. Continue where you stopped."


def build_pi_arguments(options: Options) -> list[str]:
    """Return the arguments that `options` pass to pi, with the decision tool always enabled."""
    values = {name: getattr(options, name) for name in list_options("forward")}
    for name in "tools", "exclude_tools":
        values[name] = ",".join(
            re.findall(r"(?<![^,\s])(?![+-]?loop_decision\b)[^,\s]+", values[name])
        )
    if options.tools and options.tools[0] not in "+-":
        values["tools"] += f",{DECISION_TOOL}"
    values["approve" if options.approve else "no_approve"] = options.approve is not None
    arguments = options.pi_args.copy()  # pi uses the last of two values.
    for name, value in values.items():
        for item in filter(None, value if isinstance(value, list) else [value]):
            arguments += [format_flag(name)] if item is True else [format_flag(name), item]
    return arguments


def split_records(buffer: bytearray, data: bytes) -> list[bytes]:
    """Append `data` to `buffer`, and take the complete records that need parsing from it."""
    buffer += data
    if b"\n" not in data:
        if len(buffer) > MAX_RPC_RECORD_BYTES:
            buffer[:] = UNPARSED_EVENTS[0]  # The rest of the oversized record is then skipped.
        return []
    records = buffer.take_bytes(buffer.rfind(b"\n") + 1).split(b"\n")
    return [record for record in records if record and not record.startswith(UNPARSED_EVENTS)]


class PiClient(Component):
    """One pi process at a time: its RPC protocol, its dialogs and its sessions."""

    def __init__(self, store: StateStore, options: Options, role: str) -> None:
        super().__init__(store)
        self.arguments = build_pi_arguments(options)
        self.role = role
        self.agent_tag = f"{reactor.run_tag}{role}-agent-"
        self.on_event: Callable[[Json], Json | None] = lambda _event: None
        self.child: Any = None  # A ChildProcess, once started.
        self.responses: dict[int, Json] = {}
        self.request_count = 0
        self.last_output_at = 0.0
        self.model = ""  # Of the first start. Without --model, pi rereads it for each session.
        self.session: Json = {}  # What the extension reported when the session started.
        self.is_session_used = False
        self.session_request = 0  # The id of a pending `new_session`.

    @property
    def is_running(self) -> bool:
        return bool(self.child) and not self.child.has_exited()

    def start(self, session_file: str = "") -> None:
        # A killed pi can leave a lock, on which the next one fails for 10 s or waits for 30 s.
        for retries_left in reversed(range(12)):
            self.spawn(session_file)
            try:
                self.wait_for_response(self.send("get_state"), min_timeout=45)
                break
            except IterationError as error:
                if "ELOCKED" not in error.output or not retries_left:
                    raise
                reactor.sleep(1)
        self.model = self.model or self.session.get("model", "")

    def spawn(self, session_file: str) -> None:
        self.close()
        self.store.write("extension.js", EXTENSION)
        arguments = ["--mode", "rpc", "-e", os.path.abspath(".piloop/extension.js")]
        if model := self.model or self.state.model:
            arguments += ["--model", model]
        arguments += self.arguments
        if session_file:
            arguments += ["--session", session_file]
        self.session = {}
        self.is_session_used = False
        self.session_request = 0
        try:
            command = [*map(os.path.expanduser, shlex.split(self.options.pi_bin)), *arguments]
            self.child = ChildProcess(command, self.role, partial(self.read_records, bytearray()))
        except (OSError, ValueError) as error:
            reason = f"cannot execute --pi-bin ({error}). To install pi, run {INSTALL_PI}"
            raise IterationError(Outcome.ERROR, reason) from error

    def close(self, grace: float = 5) -> None:
        """Close stdin first: a signal during an OAuth refresh can log the user out."""
        if self.child:
            self.child.write(close=True)
            reactor.wait_until(self.child.has_exited, grace)
            self.child.terminate()

    def write_record(self, **record: Any) -> None:
        text = serialize(record)
        if self.options.debug:
            log("rpc", f"> {text}")
        self.child.write(text.encode())

    def send(self, command: str, **arguments: Any) -> int:
        self.request_count += 1
        self.write_record(type=command, id=self.request_count, **arguments)
        return self.request_count

    def require_running(self) -> None:
        if not self.is_running:
            self.close()
            raise IterationError(
                Outcome.ERROR, f"pi {self.child.describe_exit()}", self.child.output.strip()
            )

    def wait_for_response(
        self, request_id: int, min_timeout: float = 0, interruptible: bool = True
    ) -> Json:
        timeout = max(self.options.abort_grace, min_timeout)
        if not reactor.wait_until(
            lambda: not self.is_running or request_id in self.responses, timeout, interruptible
        ):
            self.close(grace=0)
            raise IterationError(
                Outcome.ERROR, "pi did not respond within --abort-grace", self.child.output
            )
        if request_id not in self.responses:
            self.require_running()
        return self.responses.pop(request_id)

    def request(self, command: str, interruptible: bool = True, **arguments: Any) -> Json:
        return self.wait_for_response(self.send(command, **arguments), 0, interruptible)

    def request_new_session(self) -> None:
        """Let pi create the next session while piloop does other work."""
        if self.is_session_used and self.is_running:
            self.store.flush()  # pi reloads the extension, which the agent may have deleted.
            self.session = {}
            self.is_session_used = False
            self.session_request = self.send("new_session")

    def open_new_session(self, name: str) -> None:
        self.request_new_session()
        if self.session_request and self.is_running:
            self.wait_for_response(self.session_request, min_timeout=10)
        # If an extension vetoed `new_session`, no session was reported.
        if not self.is_running or self.session.get("model") != self.model:
            self.start()
        self.session_request = 0
        self.is_session_used = True
        self.responses.clear()
        self.send("set_session_name", name=shorten_text(name, 100))

    def read_records(self, buffer: bytearray, data: bytes) -> None:
        self.last_output_at = reactor.clock
        for line in split_records(buffer, data):
            text = line.decode(errors="replace")
            if self.options.debug:
                log("rpc", f"< {text}")
            # Extensions can print anything, and pi's records can have any shape.
            try:
                self.handle_record(json.loads(text))
            except ValueError, TypeError, LookupError, AttributeError, RecursionError:
                log_verbose("stdout", text[:KB])

    def handle_record(self, record: Json) -> None:
        answer = None
        match record:
            case {"type": "response", "id": int(request_id)}:
                self.responses[request_id] = record
            case {"statusKey": "piloop-session", "statusText": text}:
                self.session = json.loads(text)
            case {"statusKey": "piloop", "statusText": text}:
                self.on_event(json.loads(text))
            case {"method": "input", "title": "piloop", "placeholder": text}:
                answer = {"value": json.dumps(self.on_event(json.loads(text)) or {})}
            case {"method": method} if method in DIALOG_METHODS:
                policy = self.options.dialog_policy
                answer = answer_dialog(policy, method, record.get("options", []))
                question = shorten_text(f"{record.get('title')} {record.get('message', '')}")
                log("DIALOG", f'"{question}" {json.dumps(answer)} (--dialog-policy {policy})')
            case {"method": "notify", "message": text} | {"type": "extension_error", "error": text}:
                log("notify", shorten_text(text))
            case _:
                self.on_event(record)
        if answer:
            self.write_record(type="extension_ui_response", id=record["id"], **answer)


def get_message_text(message: Json, kind: str = "text") -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part.get(kind, "") for part in content)


def describe_tool_call(name: str, arguments: Json) -> str:
    return f"{name} {arguments.get('command') or arguments.get('path') or json.dumps(arguments)}"


class AgentRun(Component):
    """One prompt with its reminder and retries. It records pi's events, and never waits."""

    is_review = False
    started_at = 0.0  # On the reactor's clock; provider retry delays move it forward.
    decision: Decision | None = None
    failure: Exception | None = None  # Ends the run at the next wait.
    reminder_count = 0
    has_worked = False
    has_started = False
    has_settled = False
    has_failed_call = False  # In the current message, whose calls run in parallel.
    error_message: str | None = None  # Of the last reply; None before the first.
    is_retryable = False
    provider_failure_count = 0

    def __init__(
        self, store: StateStore, prompt: str, context: str = "", guard: PlanGuard | None = None
    ) -> None:
        super().__init__(store)
        self.prompt = prompt
        self.context = context  # For the system prompt.
        self.guard = guard
        self.sent_notes: list[str] = []
        self.visible_notes: list[str] = []  # The next reply follows these.
        self.running_calls: dict[str, tuple[str, Json, float]] = {}
        self.repetition = RepetitionDetector()

    @property
    def is_conversation(self) -> bool:
        """Whether the session continues in the next iteration."""
        return bool(self.options.goal) and not self.is_review

    def take_notes(self) -> str:
        """Return the text of the pending notes that this run has not sent yet."""
        notes = [
            note
            for note in self.state.pending_notes
            if note not in self.sent_notes and not self.is_review
        ]
        self.sent_notes += notes
        return format_list("Notes from the user:", notes)

    def handle_event(self, event: Json) -> Json | None:
        try:
            if "event" in event:
                return self.answer_extension(event)
            self.record_event(event)
        except (OSError, LoopExit, IterationError) as error:
            self.failure = self.failure or error
        return {"block": True}

    def answer_extension(self, event: Json) -> Json | None:
        match event:
            case {"event": "run"}:
                cache_key = f"piloop-{self.state.started_at}"
                return {"prompt": self.prompt, "context": self.context, "cacheKey": cache_key}
            case {"event": "decision", "input": arguments}:
                needs_work = not (self.has_worked or self.is_conversation)
                needs_delay = self.is_conversation and not self.options.every
                if error := validate_decision(arguments, needs_work, needs_delay):
                    return {"error": f"Invalid decision: {error}."}
                if not self.has_failed_call:
                    self.decision = deserialize(Decision(), arguments)
            case {"event": "compact"}:
                return {"cancel": bool(self.decision) and not self.is_conversation}
            case {"event": "call", "id": call_id, "name": name, "input": arguments}:
                call = describe_tool_call(name, arguments)
                if re.search(GIT_DISCARD_COMMAND, call):
                    self.record.ran_git_discard = True
                    self.store.save()
                return {
                    "block": bool(self.failure),
                    "timeout": min(self.options.iteration_timeout / 2, 2_000_000),  # pi's maximum.
                    "watch": self.guard and name != "read" and self.guard.begin_call(call_id, call),
                }
            case {"event": "call_end", "id": call_id} if self.guard:
                self.guard.end_calls(call_id)
            case {"event": "retryable"}:
                self.is_retryable = True
        return None

    def record_event(self, event: Json) -> None:
        match event:
            case {"type": "agent_start"}:
                self.has_started = True
            case {"type": "agent_settled"}:
                self.has_settled = self.has_started
            case {"type": "message_end", "message": message}:
                self.record_usage(message)
                self.record_message(message)
            case {"type": "tool_execution_start", "toolName": name} if name != DECISION_TOOL:
                self.has_worked = True
                call = describe_tool_call(name, event["args"])
                self.running_calls[event["toolCallId"]] = call, event["args"], time.time()
                log("tool", shorten_text(call))
            case {"type": "tool_execution_end"}:
                self.record_result(event)
            case {"type": "compaction_end", "result": dict(result)}:
                self.repetition = RepetitionDetector()
                self.record_usage(result)
                log("compact", "pi compacted the conversation")
            case {"type": "compaction_end", "errorMessage": str(text)} if self.error_message:
                self.error_message = text  # The compaction was to recover from that error.
            case {"type": "entry_appended", "entry": {"type": "usage"} as entry}:
                self.record_usage(entry)
            case {"type": "auto_retry_start", "delayMs": delay}:
                self.started_at += delay / 1000
                log("retry", shorten_text(event["errorMessage"]))

    def record_usage(self, source: Json) -> None:
        if usage := source.get("usage"):
            tokens = sum(
                usage.get(key, 0) for key in ("input", "output", "cacheRead", "cacheWrite")
            )
            cost = usage.get("cost", {}).get("total", 0)
            if 0 <= tokens < 1e12 and 0 <= cost < 1e12:
                for total in self.state, self.record:
                    total.tokens += int(tokens)
                    total.cost += cost

    def record_message(self, message: Json) -> None:
        text = get_message_text(message)
        notes = [note for note in self.sent_notes if note in text]
        if message["role"] == "user" and notes:
            self.visible_notes += notes
            self.decision = None
        if message["role"] != "assistant":
            return
        self.has_failed_call = False
        log_verbose("think", get_message_text(message, "thinking"))
        if text.strip():
            log("agent", shorten_text(text))
        if message["stopReason"] in ("error", "aborted"):
            self.error_message = str(message.get("errorMessage") or "The request was aborted.")
            return
        self.error_message = ""
        self.is_retryable = False
        self.provider_failure_count = 0
        for note in [note for note in self.state.pending_notes if note in self.visible_notes]:
            self.state.pending_notes.remove(note)
            self.record.user_notes.append(note)
            log("note", f"delivered: {shorten_text(note)}")
        self.sent_notes = [note for note in self.sent_notes if note not in self.visible_notes]
        self.visible_notes = []
        if {part["name"] for part in message["content"] if "name" in part} != {DECISION_TOOL}:
            enforce_usage_limits(self.state)

    def record_result(self, event: Json) -> None:
        name, is_error = event["toolName"], event["isError"]
        text = get_message_text(event["result"])
        log_verbose("result", text)
        if is_error:
            self.decision = None
            self.has_failed_call |= name != DECISION_TOOL
        if name != DECISION_TOOL:
            call, arguments, started_at = self.running_calls.pop(event["toolCallId"])
            if re.search(GIT_COMMIT_COMMAND, call):
                self.state.git.commit_intervals.append([started_at, time.time()])
                self.store.save()
            changed_files = name in ("edit", "write") and not is_error
            seconds = time.time() - started_at
            if self.repetition.add_call(f"{call} {arguments}", text, seconds, changed_files):
                reason = f"the agent kept repeating tool calls: {shorten_text(call)}"
                raise IterationError(Outcome.REPETITION, reason)
        elif is_error:
            self.count_reminder(text)

    def count_reminder(self, problem: str) -> None:
        """A validation error serves as the reminder, and there is only one."""
        self.reminder_count += 1
        if self.reminder_count > 1:
            raise IterationError(Outcome.NO_DECISION, f"no valid decision: {shorten_text(problem)}")
        enforce_usage_limits(self.state)
        log("remind", shorten_text(problem))


@dataclass(eq=False, repr=False)
class AgentRunner:
    """Runs a prompt to its decision: the reminder, provider retries and the watchdog."""

    controller: Controller
    client: PiClient
    run: AgentRun

    def run_prompt(self, infer_decision: Callable[[], Decision | None] = lambda: None) -> Decision:
        """Return the agent's decision, or raise IterationError or LoopExit with pi idle."""
        run = self.run
        self.client.on_event = run.handle_event
        run.started_at = reactor.update_clock()
        if not run.is_conversation:  # A goal's notes are sent once, also after a compaction.
            run.prompt = join_paragraphs(run.prompt, run.take_notes())
        message = run.prompt
        while True:
            message = join_paragraphs(message, run.take_notes())
            was_accepted = self.send_message(message)
            if run.error_message:
                if not run.provider_failure_count:
                    outage_started_at = time.time()
                self.wait_for_provider(run.error_message, time.time() - outage_started_at)
                message = RETRY_MESSAGE if was_accepted else message
            elif decision := run.decision or infer_decision():
                return decision
            else:
                run.count_reminder("the reply had no call of loop_decision")
                message = REMINDER

    def send_message(self, text: str) -> bool:
        """Send `text` and wait until pi is idle. Return whether pi accepted it."""
        run = self.run
        client = self.client
        self.controller.raise_interrupt()
        enforce_usage_limits(run.state)
        run.has_started = run.has_settled = False
        run.error_message = None
        # pi parses a message that starts with "/" as a command.
        request_id = client.send("prompt", message=re.sub("^/", " /", text))
        try:
            self.watch_run(request_id)
        except BaseException:
            self.abort_run(request_id)
            raise
        response = client.responses.pop(request_id)
        if not response.get("success"):
            run.error_message = str(response.get("error"))
            return False
        if run.sent_notes != run.visible_notes:  # The others are sent with the next message.
            client.request("clear_queue")
            run.sent_notes = run.visible_notes.copy()
        if run.error_message is None:
            raise IterationError(Outcome.ERROR, "pi accepted the prompt, but called no model")
        return True

    def watch_run(self, request_id: int) -> None:
        run = self.run
        client = self.client
        options = run.options

        def is_over() -> bool:
            file = client.session.get("file", "")
            if file not in run.record.sessions and os.path.exists(file):  # After the first reply.
                run.record.sessions.append(file)
                run.state.session = run.state.session if run.is_review else file
            client.require_running()
            if run.failure:
                raise run.failure
            if reactor.clock - run.started_at > options.iteration_timeout:
                calls = format_items(call for call, _, _ in run.running_calls.values())
                raise IterationError(
                    Outcome.TIMEOUT, join_parts(": ", "the iteration timed out", calls)
                )
            response = client.responses.get(request_id)
            if response and (run.has_settled or not response.get("success")):
                return True
            if response and (notes := run.take_notes()):
                client.send("steer", message=notes)
            return False

        def needs_poll() -> bool:
            return reactor.clock - client.last_output_at > options.poll_interval

        client.last_output_at = reactor.clock
        while (
            reactor.wait_until(lambda: is_over() or needs_poll(), interruptible=True)
            and not is_over()
        ):
            # The response to `prompt` can wait for a compaction; before it, pi only seems idle.
            has_response = request_id in client.responses
            match client.request("get_state"):
                case {"data": {"isStreaming": False, "isCompacting": False}} if has_response:
                    return

    def abort_run(self, request_id: int) -> None:
        client = self.client
        if request_id not in client.responses:  # An `abort` would be lost.
            client.close()
        elif client.is_running:
            client.send("clear_queue")
            with suppress(IterationError):  # pi has been terminated then.
                client.request("abort", interruptible=False)

    def wait_for_provider(self, message: str, elapsed: float) -> None:
        """Wait before the retry of a provider error, or raise if there is no retry."""
        run = self.run
        run.provider_failure_count += 1
        category, stated_delay = classify_provider_error(message, time.time(), run.is_retryable)
        delay = get_retry_delay(
            category, stated_delay, run.provider_failure_count, elapsed, run.options.provider_wait
        )
        if delay is not None:
            started_at = reactor.clock
            self.controller.sleep(
                f"{shorten_text(message, 120)}; retrying",
                lambda: min(delay, max(0, run.options.provider_wait - elapsed)),
            )
            run.started_at += reactor.clock - started_at
        elif category == "account":
            summary = "The provider rejected the account. Check the key, login, credit and model."
            raise LoopExit("agent_error", summary, message)
        elif category == "transient":
            raise LoopExit(
                "agent_error", "The provider is unavailable beyond --provider-wait.", message
            )
        else:
            raise IterationError(
                Outcome.BAD_REQUEST,
                f"the provider rejected the request: {shorten_text(message, 500)}",
            )


def validate_pi(client: PiClient, session_file: str = "") -> list[Any]:
    """Start pi, and raise UsageError if it cannot work. Return the warnings."""
    is_model_chosen = client.state.model or session_file or "--model" in client.arguments
    try:
        client.start(session_file)
        models = client.request("get_available_models")["data"]["models"]
    except IterationError as error:
        error.output = error.output[-1000:].rstrip(".")
        hint = " Does an extension open a dialog at start-up?" * error.reason.endswith("code 0")
        raise UsageError(f"pi did not start: {describe_failure(error)}.{hint}") from error
    session = client.session
    version = session.get("version", "of an unknown version")
    version_parts = list(map(int, re.findall(r"\d+", version)[:2]))
    if version_parts < PI_VERSION:
        raise UsageError(f"pi {version} is too old; piloop needs 1.12. Update it: {INSTALL_PI}")
    provider = client.model.partition("/")[0]
    if provider == "unknown":
        raise UsageError("pi has no model. Start pi, then use /login and /model.")
    # If the default provider has no key, pi silently uses another.
    default_provider = not is_model_chosen and session.get("defaultProvider")
    for name in {provider, default_provider or provider} - {item["provider"] for item in models}:
        raise UsageError(
            f"pi has no API key for {name}. Run `pi auth login {name} --no-browser`, or pass"
            " another --model."
        )
    if not session["hasTool"]:
        raise UsageError("An option for pi disables the loop_decision tool. Remove that option.")
    is_listed = client.model in map("{provider}/{id}".format_map, models)
    if not is_listed and client.role == "reviewer":
        raise UsageError(f"Unknown --review-model {client.model}. See `pi --list-models`.")
    return [
        version_parts > PI_VERSION and f"pi {version} is newer than 1.12, the tested version",
        not is_listed and f"pi does not list the model {client.model}; check its spelling",
        client.options.max_cost
        and not session["hasPrice"]
        and f"{client.model} has no price, so --max-cost has no effect; use --max-tokens",
        not session["isTrusted"] and "pi ignores this project's resources; --approve trusts them",
    ]


# === Verification =================================================================================


def run_check(options: Options, task: str) -> tuple[str, str]:
    """Return how the check failed (or ""), and the tail of its output."""
    started_at = time.time()
    failure, output = run_command(
        ["sh", "-c", options.check], lambda: options.iteration_timeout, PILOOP_TASK=task
    )
    if failure:
        log_lines("output", output)
    log("check", f"{failure or 'passed'} in {format_duration(time.time() - started_at)}")
    return failure, output


def require_passing_check(state: LoopState) -> None:
    if state.options.check:
        failure, output = run_check(state.options, state.record.task)
        if failure:
            raise IterationError(Outcome.REJECTED, f"the check {failure}", output)
        state.check.failure = ""


def run_check_without_task(state: LoopState) -> str:
    failure, output = run_check(state.options, "")
    state.check = CheckState(state.options.check, not failure, failure and (output or failure))
    return failure


def validate_check(state: LoopState) -> None:
    if state.options.check in ("", state.check.command):
        return
    failure = run_check_without_task(state)
    if failure == "timed out":
        raise UsageError("--check timed out. Disable its watch mode, or raise --iteration-timeout.")
    if failure.endswith((" 126", " 127")):  # The shell's codes for "cannot execute".
        raise UsageError(f"Cannot execute --check: {state.check.failure[-500:]}. Correct it.")
    if failure:
        log("warn", "the check already fails; nothing completes until it passes")


def has_check_regressed(state: LoopState) -> bool:
    """Return whether the check passed without a task before, and fails now."""
    had_passed = state.check.passed and state.check.command == state.options.check
    return bool(state.options.check and run_check_without_task(state) and had_passed)


class Reviewer(Component):
    """Runs `--review` in a second pi process, which leaves the agent's session as it is."""

    def __init__(self, controller: Controller, tree: WorkTree | None) -> None:
        super().__init__(controller.store)
        self.controller = controller
        self.tree = tree
        options = copy.copy(self.options)
        options.model = options.review_model or options.model
        options.exclude_tools += ",edit,write"
        self.client = PiClient(self.store, options, "reviewer")

    def create_snapshot(self) -> str:
        if not self.tree:
            return ""
        status = self.tree.read_status()
        self.state.git.review_commit = status.head
        return self.tree.git.create_snapshot(status, "review")

    def require_acceptance(self, task: str, agent_run: AgentRun, attempts: Records) -> None:
        """Raise unless the reviewer accepts the work on `task`, as the agent received it."""
        baseline = self.state.git
        snapshot = self.create_snapshot()
        base = baseline.base_tree
        if self.options.commit:
            base = baseline.start_commit if self.options.goal else baseline.base_commit
            baseline.review_tree = snapshot
            self.store.save()
        rejections = [item.reason for item in attempts if item.outcome == Outcome.REJECTED]
        prompt = join_paragraphs(
            REVIEW_TEMPLATE.format_map(vars(self.record) | {"task": task}),
            format_list("Previous rejections of this work:", rejections[-5:]),
            snapshot and f"This command shows all changes: git diff {base} {snapshot}",
        )
        decision = self.request_decision(prompt, agent_run)
        if decision.decision != "complete":
            raise IterationError(
                Outcome.REJECTED, f"the review rejected it: {decision.summary}", decision.evidence
            )
        log("review", f"accepted: {shorten_text(decision.summary)}")
        if self.tree and self.options.commit:
            roll_back_review(self.tree)
        elif not snapshot or snapshot != self.create_snapshot():
            require_passing_check(self.state)

    def request_decision(self, prompt: str, agent_run: AgentRun) -> Decision:
        """A review without a decision is not the task's fault, so only the review is repeated."""
        for _ in range(MAX_CONSECUTIVE_ERRORS):
            log("review", "started")
            run = AgentRun(self.store, prompt, agent_run.context, agent_run.guard)
            run.is_review = True
            try:
                self.client.open_new_session(f"Review: {self.record.task}")
                return AgentRunner(self.controller, self.client, run).run_prompt()
            except IterationError as error:
                if error.outcome == Outcome.INTERRUPTED:
                    raise
                failure = describe_failure(error)
                log("error", f"review: {error.reason}")
            finally:
                terminate_processes(self.client.agent_tag)
                self.client.request_new_session()  # This also ends the cost of a warm cache.
        raise LoopExit(
            "protocol_error", "The review gave no decision three times.", failure, "agent"
        )


# === Supervision ==================================================================================

HOOK_TIMEOUT_SECONDS = 60
VERIFICATION_OPTIONS = ["check", "review", "commit"]
SAFEGUARD_OPTIONS = [
    *VERIFICATION_OPTIONS,
    "max_duration",
    "max_cost",
    "max_tokens",
    "on_attention",
]


def list_directory_options(words: list[str]) -> list[str]:
    """Return the leading words of a command line that are -C options."""
    for index, (previous, word) in enumerate(pairwise(["", *words])):
        if previous != "-C" and not word.startswith("-C"):
            return words[:index]
    return words


def get_program_command() -> str:
    """Return the command that started piloop, with its -C options, for the `next` lines."""
    words = [sys.orig_argv[0], sys.argv[0]]
    for index, word in enumerate(words):
        name = os.path.basename(word)
        paths = filter(os.path.isfile, (f"{directory}/{name}" for directory in os.get_exec_path()))
        if next(paths, "") == word:  # The shell finds it by its name.
            words = [name, *words[index + 1 :]]
    return shlex.join(words + list_directory_options(sys.argv[1:]))


def list_next_lines(state: LoopState) -> list[tuple[str, str]]:
    program = get_program_command()
    return [
        ("next", line)
        for line in (f"{program} report", render_next_command(state, program))
        if line
    ]


def read_template(options: Options) -> tuple[str, str]:
    """Return the name and the text of the prompt template."""
    path = options.prompt or DEFAULT_PROMPT_FILE
    if not options.prompt and not os.path.lexists(path):
        return "built-in", PLAN_TEMPLATE
    template = sanitize_text(read_text(path, path)).removeprefix("\ufeff")
    if not template.strip():
        raise UsageError(f"The prompt file {path} is empty. Delete it to use the built-in prompt.")
    return path, template


def read_initial_plan(file: PlanFile, is_new: bool) -> Plan:
    """Return the plan as a new or resumed loop would run it, or raise UsageError."""
    if is_new and not os.path.lexists(file.name):
        raise UsageError(f"{file.name} does not exist. Pass --plan or --goal, or run `bootstrap`.")
    plan = add_missing_checkboxes(file.read()) if is_new else file.read()
    if not plan.tasks:
        raise UsageError(
            f'{file.name} has no task. Add lines like "- [ ] Fix it". {format_suspect_lines(plan)}'
        )
    return plan


def build_shared_context(options: Options, plan: Plan, task: PlanNode) -> str:
    path = Path(options.plan)
    siblings = set(path.parent.glob("*.md")) - {path} if path.name.lower() == "tasks.md" else []
    context = render_shared_context(plan, task)
    return join_paragraphs(
        context and f"The text of {path} that applies to all tasks:\n\n{context}",
        format_list("Read these documents if needed:", map(str, sorted(siblings)[:30])),
    )


class Loop(Component, ABC):
    """What a plan loop and a goal loop share: the components, and the frame of an iteration."""

    ERROR_OUTCOMES: tuple[Outcome, ...] = (Outcome.ERROR,)

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.controller = Controller(store)
        self.client = PiClient(store, self.options, "pi")
        self.error_count = 0
        self.idle_exit: LoopExit | None = None  # Set at start-up if there is no task to run.
        self.on_running: Callable[[], None] = lambda: None
        self.git = find_repository()
        self.tree = None
        if self.git and (self.options.commit or self.options.review):
            self.tree = WorkTree(store, self.git)
        # The work tree again, but only with --commit.
        self.committing_tree = self.tree if self.options.commit else None
        self.reviewer = Reviewer(self.controller, self.tree)

    @abstractmethod
    def validate_objective(self) -> tuple[str, list[Any]]:
        """Return a description of the objective, and the warnings."""

    @abstractmethod
    def run(self, retry_blocked: bool) -> NoReturn:
        """Run iterations until LoopExit."""

    @abstractmethod
    def finalize_iteration(self) -> None:
        """Bring the last record and the files into a consistent state. Idempotent."""

    def run_iteration(self, record: IterationRecord, title: str, body: Callable[[], None]) -> None:
        """Count `record`, and set its outcome from `body`."""
        self.controller.require_next_iteration()
        if self.tree:
            set_baseline(self.tree)
        self.store.add_record(record)
        log("task", f"#{self.state.iterations} {shorten_text(title)}")
        self.on_running()
        started_at = time.time()
        try:
            body()
        except IterationError as error:
            vars(record).update(vars(error))
            log("error" if error.outcome == Outcome.ERROR else "failed", error.reason)
            if error.outcome == Outcome.ERROR:
                log_lines("stderr", error.output)
        finally:
            record.seconds = max(0, time.time() - started_at)

    def record_decision(self, decision: Decision) -> None:
        vars(self.record).update(vars(decision))
        self.state.latest_summary = decision.summary
        if decision.decision == "continue":
            self.record.outcome = Outcome.CONTINUED
            log("continue", shorten_text(decision.summary))
        elif decision.decision != "complete":
            self.record.outcome = Outcome.BLOCKED

    def verify_work(self, task: str, run: AgentRun, attempts: Records) -> None:
        self.record.had_no_verifier = not (self.options.check or self.options.review)
        require_passing_check(self.state)
        if self.options.review:
            self.reviewer.require_acceptance(task, run, attempts)

    def recover_iteration(self, commit_title: str) -> None:
        """Finish the steps that a rejection, a control request or a crash interrupted."""
        if self.committing_tree:
            roll_back_review(self.committing_tree)
            recover_commit(self.committing_tree, commit_title)
        if self.record.outcome == Outcome.RUNNING:
            self.record.outcome = Outcome.INTERRUPTED
            self.record.reason = "the iteration was interrupted"

    def wait_after_iteration(self, get_delay: Callable[[], float]) -> None:
        """Back off after an error, or wait for `get_delay` seconds after a `continue`."""
        record = self.record
        if record.outcome in self.ERROR_OUTCOMES:
            self.error_count += 1
            if self.error_count == MAX_CONSECUTIVE_ERRORS:
                raise LoopExit(
                    "agent_error",
                    f"Three consecutive errors; the last: {record.reason.partition(':')[0]}.",
                    describe_failure(record),
                    resume_options="--session ''" * (record.outcome == Outcome.BAD_REQUEST),
                )
            get_delay = partial(get_backoff_seconds, self.error_count)
        elif record.outcome != Outcome.INTERRUPTED:
            self.error_count = 0
        is_continuing = record.outcome in (Outcome.CONTINUED, Outcome.IDLE) and not record.marker
        if record.outcome in self.ERROR_OUTCOMES or (
            is_continuing and get_delay() and not self.state.pending_notes
        ):
            self.controller.require_next_iteration()
            self.controller.sleep("next iteration", get_delay)

    def close_clients(self) -> None:
        self.client.close()
        self.reviewer.client.close()


class PlanLoop(Loop):
    """Gives each task of a plan to a new session."""

    def __init__(self, store: StateStore) -> None:
        super().__init__(store)
        self.file = PlanFile(self.options)
        self.guard = PlanGuard(store, self.file)
        self.initial_plan: Plan | None = None  # At the start of the current iteration.
        self.outcomes: dict[str, list[Outcome]] = {}  # Since the start or resume, by task key.
        self.consecutive_blocks: list[bool] = []  # True for an auto-block.
        self.has_auto_blocked = False

    def validate_objective(self) -> tuple[str, list[Any]]:
        prompt_name, self.template = read_template(self.options)
        plan = read_initial_plan(self.file, self.store.is_new)
        if not plan.find_next_task():
            self.idle_exit = build_plan_exit(self.state, [], plan)
        if not os.access(directory := self.file.path.parent, os.W_OK):
            raise UsageError(f"Cannot update --plan: the directory {directory} is not writable.")
        task_count = len({node.task for node in plan.list_checkboxes(OPEN)})
        remaining = self.options.max_iterations - self.state.iterations
        counts = format_items(
            f"{number} {state}" for state, number in Counter(plan.states.values()).items()
        )
        return f"{self.options.plan}: {counts} | prompt {prompt_name}", [
            format_suspect_lines(plan),
            task_count > remaining
            and f"{task_count} tasks are open, but --max-iterations leaves {remaining}",
        ]

    def run(self, retry_blocked: bool) -> NoReturn:
        if self.store.is_new:
            self.file.update(add_missing_checkboxes)
        if retry_blocked:
            self.find_unfinished_task()
            self.reopen_blocked_tasks()
        while True:
            task = self.find_unfinished_task() or self.read_plan().find_next_task()
            for cause in self.state.pending_pauses.keys() - {"plan"}:
                raise self.build_pause(cause)
            if not task:
                raise self.build_final_exit()
            self.attempt_task(self.file.plan, task)

    def attempt_task(self, plan: Plan, task: PlanNode) -> None:
        record = IterationRecord(
            task=task.text, key=plan.get_key(task), checkbox_keys=plan.list_open_keys(task)
        )
        prompt = render_plan_prompt(self.state, self.store.records, self.template, plan, task)
        run = AgentRun(
            self.store, prompt, build_shared_context(self.options, plan, task), self.guard
        )
        done, total = self.state.tasks_done, self.state.tasks_total
        title = f"[{'#' * (12 * done // total):-<12}] {done}/{total} {task.text}"
        self.initial_plan = plan
        self.store.write(PLAN_COPY_FILE, plan.text)
        if not self.git and os.path.exists(".git"):  # An earlier task created the repository.
            self.git = find_repository()
        if self.git and not self.options.commit:
            save_uncommitted_paths(self.git, self.store)
        self.run_iteration(record, title, lambda: self.run_agent(run, plan, task))
        self.choose_blocked_marker(record)
        self.finalize_iteration()
        self.wait_after_iteration(lambda: min(record.delay_seconds, self.options.iteration_timeout))

    def run_agent(self, run: AgentRun, plan: Plan, task: PlanNode) -> None:
        record = self.record
        self.client.open_new_session(task.text)
        decision = AgentRunner(self.controller, self.client, run).run_prompt(self.infer_decision)
        if (block := self.guard.find_agent_block()) and decision.decision != "block":
            decision = block
        self.record_decision(decision)
        if decision.decision == "continue" and not run.has_worked:
            record.outcome = Outcome.IDLE
        if decision.decision == "complete":
            self.client.request_new_session()
            self.withdraw_claims()
            self.verify_work(
                render_task(plan, task), run, list_attempts(self.store.records, plan, task)
            )
            self.withdraw_claims()
            record.is_verified = True
            self.store.save()
            self.file.set_marker(record.checkbox_keys, "[x]", OPEN)
            if self.committing_tree:
                commit_changes(
                    self.committing_tree,
                    record.task,
                    f"{record.summary}\n\nEvidence: {record.evidence}",
                )

    def infer_decision(self) -> Decision | None:
        """Return the decision that the agent's markers imply, in place of a reminder."""
        keys = self.record.checkbox_keys
        with suppress(UsageError):
            if len(self.file.read().find_checkboxes(keys, DONE)) == len(keys):
                return Decision("complete", self.record.task, "The agent marked the task done.")
        return self.guard.find_agent_block()

    def restore_plan(self) -> None:
        if message := self.guard.restore_plan():
            self.record.plan_restored = True
            self.record.warnings.append(message)
            log("plan", message)

    def withdraw_claims(self) -> None:
        """Undo the agent's edits and done markers, and raise if the task is no longer open."""
        self.restore_plan()
        keys = self.record.checkbox_keys
        if not self.file.set_marker(keys, "[ ]", DONE).find_checkboxes(keys, OPEN):
            raise IterationError(Outcome.INTERRUPTED, "the task was changed or removed in the plan")

    def read_plan(self) -> Plan:
        plan = read_initial_plan(self.file, is_new=False)
        self.state.tasks_done, self.state.tasks_total = plan.count_progress()
        return plan

    def choose_blocked_marker(self, record: IterationRecord) -> None:
        outcomes = self.outcomes.setdefault(str(record.key), [])
        outcomes.append(record.outcome)
        is_verified = record.outcome == Outcome.RUNNING  # `update` may have lowered the limit.
        if record.outcome == Outcome.BLOCKED:
            reason = shorten_text(record.summary, 300).translate(str.maketrans("[]`", "()'"))
        elif not is_verified and should_auto_block(outcomes, self.options.max_stalls):
            cause = record.reason.partition(":")[0] or "the agent did not finish"
            reason = f"auto-blocked after {format_count(len(outcomes), 'attempt')}; {cause}"
            self.has_auto_blocked = True
        else:
            return
        outcomes.clear()
        self.consecutive_blocks.append(record.outcome != Outcome.BLOCKED)
        record.marker = f"[BLOCKED: {reason}]"
        self.store.save()

    def finalize_iteration(self) -> None:
        record = self.record
        keys = record.checkbox_keys
        if record.is_finalized:
            return
        self.restore_plan()
        self.recover_iteration(record.task)
        plan = self.read_plan()
        before = self.initial_plan or self.file.parse(self.store.read(PLAN_COPY_FILE))
        is_marked = plan.find_checkboxes(keys, DONE) and not plan.find_checkboxes(keys, OPEN)
        if record.commit or (record.is_verified and is_marked and not self.committing_tree):
            record.outcome = Outcome.COMPLETED
            record.reason = record.output = ""
            before = before.replace_markers(keys, "[x]", OPEN)
        else:
            plan = self.file.set_marker(keys, "[ ]", DONE)
            if self.committing_tree:
                unstage_plan(self.committing_tree)
        if record.marker and not plan.find_checkboxes(keys, BLOCKED):
            first_keys = list(map(plan.get_key, plan.find_checkboxes(keys, OPEN)[:1]))
            self.file.set_marker(first_keys, record.marker, OPEN)
        if self.git and record.ran_git_discard and not self.options.commit:
            with suppress(ValueError, LoopExit):  # The repository is new, or was replaced.
                self.add_pending_pause("files", list_discarded_paths(self.git, self.store))
        record.is_finalized = True
        self.audit_plan(before, self.read_plan())

    def audit_plan(self, before: Plan, after: Plan) -> None:
        """Record the open tasks that were closed or removed without verification."""
        closed, removed = diff_plans(before, after)
        changes = [f"closed: {text}" for text in closed] + [f"removed: {text}" for text in removed]
        self.add_pending_pause("plan", changes)
        if removed and not after.list_checkboxes(OPEN) and not after.find_node(self.record.key):
            exit = self.build_pause("plan")
            exit.status = "protocol_error"
            exit.summary += " The last copy of the plan is .piloop/plan.md."
            raise exit

    def add_pending_pause(self, cause: str, lines: list[str]) -> None:
        if lines:
            self.state.pending_pauses.setdefault(cause, []).extend(lines)
            self.record.warnings.append(f"unverified changes ({cause}): {format_items(lines)}")
            log("warn", self.record.warnings[-1])

    def find_unfinished_task(self) -> PlanNode | None:
        """Return the last record's task, or its first subtask, if it can run. Else close it."""
        record = self.record
        if record.is_closed:
            return None
        plan = self.read_plan()
        task = plan.find_node(record.key)
        is_completed = record.outcome == Outcome.COMPLETED
        if task and not is_completed and (next_task := plan.find_next_task(task)):
            return next_task
        if not task and not is_completed:
            log("plan", f"the task was reworded or removed: {shorten_text(record.task)}")
        self.close_task(record, is_completed or bool(task and plan.get_task_state(task) == DONE))
        return None

    def close_task(self, record: IterationRecord, is_done: bool) -> None:
        """End a task's processes, and roll back its changes unless it is done. Idempotent."""
        terminate_processes(self.client.agent_tag)
        if self.committing_tree and not is_done:
            set_baseline(self.committing_tree)  # In case the loop had no --commit until now.
            roll_back_task(self.committing_tree)
        if not record.commit:
            self.state.git.base_tree = ""
        record.is_closed = True
        usage = format_usage(record.seconds, record.tokens, record.cost)
        usage += f" | total ${self.state.cost:.2f}"
        if record.outcome == Outcome.COMPLETED:
            self.consecutive_blocks.clear()
            log("done", f"{shorten_text(record.summary)} | {usage}")
        elif record.marker:
            log("blocked", f"{shorten_text(record.task, 80)} {record.marker} | {usage}")
            reason = ""
            if has_check_regressed(self.state):
                reason = f'the check fails since "{record.task[:80]}" was blocked; repair that'
            elif self.consecutive_blocks[-3:] == [True] * 3 or len(self.consecutive_blocks) >= 5:
                reason = "several consecutive tasks were blocked, so they may have a common cause"
            if reason and self.read_plan().find_next_task():
                raise self.build_final_exit(reason)

    def reopen_blocked_tasks(self) -> None:
        plan = self.read_plan()
        results = list_task_results(self.state, self.store.records, plan)
        keys = [
            plan.get_key(item.blocked_checkbox)
            for item in results
            if item.blocked_checkbox and item.is_retryable
        ]
        self.file.set_marker(keys, "[ ]", BLOCKED)
        log("plan", f"reopened {format_count(len(keys), 'blocked task')}")

    def build_pause(self, cause: str) -> LoopExit:
        evidence = format_items(self.state.pending_pauses[cause], "\n", 100)
        return LoopExit("blocked", PAUSE_SUMMARIES[cause], evidence, cause=cause)

    def build_final_exit(self, reason: str = "") -> LoopExit:
        exit = build_plan_exit(self.state, self.store.records, self.read_plan(), reason)
        if exit.status == "completed" and "plan" in self.state.pending_pauses:
            return self.build_pause("plan")
        if exit.status == "blocked" and self.has_auto_blocked:
            exit.status = "stalled"
        return exit


def validate_session_file(path: str) -> None:
    """pi would silently start an empty conversation, or work in the directory that it names."""
    try:
        directory = path and json.loads(read_raw_text(path, MB).partition("\n")[0])["cwd"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"The session file {path} is missing or invalid. Restore it, or pass --session ''."
        ) from error
    if os.path.realpath(directory) != os.getcwd():
        raise UsageError(f"The session {path} belongs to {directory}. Run piloop there.")


class GoalLoop(Loop):
    """Pursues a goal in one conversation."""

    ERROR_OUTCOMES = Outcome.ERROR, Outcome.TIMEOUT, Outcome.BAD_REQUEST
    STATUSES = frozendict(complete="completed", block="blocked", fail="failed")  # By decision.
    stall_count = 0

    def validate_objective(self) -> tuple[str, list[Any]]:
        validate_session_file(self.state.session)
        return f"goal: {shorten_text(self.options.goal, 100)}", []

    def run(self, retry_blocked: bool) -> NoReturn:
        goal = self.options.goal
        while True:
            run = AgentRun(self.store, render_goal_prompt(self.state, time.time()))
            self.run_iteration(IterationRecord(task=goal), goal, partial(self.run_agent, run))
            self.finalize_iteration()
            if exit := self.find_exit(self.record):
                if self.committing_tree and exit.status in ("blocked", "stalled"):
                    self.committing_tree.require_no_obstacle(self.committing_tree.read_status())
                raise exit
            offset = get_file_size(self.state.session)
            self.wait_after_iteration(self.get_delay)
            self.require_no_fork(offset)

    def get_delay(self) -> float:
        return self.options.every or max(1, self.record.delay_seconds)

    def find_exit(self, record: IterationRecord) -> LoopExit | None:
        """Count the stalls, and return the exit that `record` causes, if any."""
        match record.outcome:
            case Outcome.COMPLETED | Outcome.BLOCKED:
                exit = LoopExit(
                    self.STATUSES[record.decision], record.summary, record.evidence, "agent"
                )
                exit.has_question = record.decision == "block"
                return exit
            case Outcome.NO_DECISION:
                return LoopExit("protocol_error", "No valid decision.", record.reason, "agent")
            case Outcome.REJECTED | Outcome.REPETITION:
                self.stall_count += 1
                if 0 < self.options.max_stalls <= self.stall_count:
                    origin = "agent" if ":" in record.reason else "extension"
                    return LoopExit("stalled", "Reached --max-stalls.", record.reason, origin)
            case Outcome.CONTINUED:
                self.stall_count = 0
        return None

    def run_agent(self, run: AgentRun) -> None:
        record = self.record
        tree = self.committing_tree
        if not self.client.is_running:
            self.client.start(self.state.session)
        self.record_decision(AgentRunner(self.controller, self.client, run).run_prompt())
        if record.decision == "complete":
            self.require_no_processes()
            self.verify_work(self.options.goal, run, self.store.records)
        if tree and record.outcome != Outcome.BLOCKED:
            status = tree.read_status()
            if status.changes or status.head != tree.baseline.base_commit:
                self.commit_iteration(tree)
        if record.decision == "complete":
            record.outcome = Outcome.COMPLETED

    def commit_iteration(self, tree: WorkTree) -> None:
        record = self.record
        try:
            if record.decision == "continue":
                require_passing_check(self.state)
            commit_changes(tree, record.summary, record.evidence and f"Evidence: {record.evidence}")
        except IterationError as error:
            if error.outcome == Outcome.REJECTED and record.decision == "continue":
                error.outcome = Outcome.CONTINUED  # The changes stay, and this is not a stall.
            raise

    def require_no_processes(self) -> None:
        """Reject one completion that may depend on processes that end with the loop."""
        commands = format_items(find_processes(self.client.agent_tag).values(), "\n")
        if commands and all(
            item.outcome != Outcome.PROCESSES_RUNNING for item in self.store.records
        ):
            reason = (
                "background processes are running, and end with the loop. If the objective needs"
                " them, restart them with `env -u PILOOP_RUN`; then complete again"
            )
            raise IterationError(Outcome.PROCESSES_RUNNING, reason, commands)

    def finalize_iteration(self) -> None:
        if not self.record.is_finalized:
            self.recover_iteration(self.record.summary)
            self.record.is_finalized = True

    def require_no_fork(self, offset: int) -> None:
        """Pause if the session file has an entry after `offset` that pi does not know."""
        path = self.state.session
        validate_session_file(path)
        # A restarted pi adopts whatever the file contains.
        with suppress(IterationError, FileNotFoundError), open(path, "rb") as file:
            file.seek(offset)
            text = os.fsdecode(file.read())
            for entry_id in re.findall(r'(?m)^{"type":.*?"id": ?"([^"]+)"', text):
                if not self.client.request("get_entries", since=entry_id).get("success"):
                    raise LoopExit("forked", f"Another process appended to {path}.")


def list_enabled_flags(options: Options, names: list[str]) -> list[str]:
    return [format_flag(name) for name in names if getattr(options, name)]


def validate_options(options: Options) -> None:
    for path in options.skill:
        if path and not os.path.exists(os.path.expanduser(path)):
            raise UsageError(f"--skill {path} does not exist.")
    try:
        write_text(options.log or os.devnull, "", "ab", sync=False)
    except OSError as error:
        raise UsageError(f"Cannot write --log: {error}.") from error
    validate_commands(vars(options))


def validate_loop(loop: Loop, previous_options: Options | None, is_doctor: bool) -> None:
    """Raise UsageError for whatever is detectable before a model call, and log the start line."""
    state = loop.state
    options = loop.options
    client = loop.client
    description, warnings = loop.validate_objective()
    idle_exit = None if is_doctor else loop.idle_exit
    if idle_exit and loop.store.is_new:
        raise idle_exit
    validate_options(options)
    if options.commit:
        try:  # Outside a repository, the constructor raises with git's reason.
            validate_work_tree(loop.tree or WorkTree(loop.store, GitRepository()))
        except LoopExit as error:
            raise UsageError(f"Cannot use --commit. {error.summary} {error.evidence}") from error
        except FileNotFoundError as error:
            raise UsageError("--commit requires git 2.34 or later. Install it.") from error
    if not idle_exit or idle_exit.status != "completed":
        warnings += validate_pi(client, state.session if options.goal else "")
        state.model = client.model
        description += f" | {state.model} | pi {client.session['version']}"
        if options.review and options.review_model:
            warnings += validate_pi(loop.reviewer.client)
    if options.goal and not client.session["file"]:
        raise UsageError("A goal requires a session file. Remove --no-session.")
    unset = [name for name in SAFEGUARD_OPTIONS if not getattr(options, name)]
    if previous_options and (dropped := list_enabled_flags(previous_options, unset)):
        warnings.append(f"the previous loop had {format_items(dropped)}; this one does not")
    verification = " ".join(list_enabled_flags(options, VERIFICATION_OPTIONS))
    resumed = not loop.store.is_new and f"resumed after {format_totals(state)}"
    log("start", join_parts(" | ", description, verification, format_limits(options), resumed))
    for warning in dict.fromkeys(filter(None, warnings)):
        log("warn", warning)
    validate_check(state)


def convert_to_exit(error: Exception, options: Options) -> LoopExit:
    """Return the status with which `error` pauses the loop."""
    if isinstance(error, LoopExit):
        return error
    if isinstance(error, OSError):
        return LoopExit("agent_error", f"A file operation failed: {error}")
    if not isinstance(error, UsageError):
        return LoopExit("interrupted", f"Internal error: {error!r}", traceback.format_exc())
    if options.goal:
        return LoopExit("agent_error", str(error), resume_options="--session ''")
    paths = [os.path.abspath(path) for path in (".piloop/plan.md", options.plan)]
    exit = LoopExit("protocol_error", f"{error} The last copy of the plan is .piloop/plan.md.")
    if not Plan(read_raw_text(options.plan, MB)).tasks:
        exit.repair_command = "cat {} >> {}".format(*map(shlex.quote, paths))
    return exit


@contextmanager
def log_errors(options: Options) -> Iterator[None]:
    """Let the shutdown continue after a step fails; the next start repeats that step."""
    try:
        yield
    except Exception as error:
        log("warn", convert_to_exit(error, options).summary)


def save_final_status(loop: Loop, exit: LoopExit) -> None:
    state = loop.state
    store = loop.store
    terminate_processes(loop.client.agent_tag)
    with log_errors(loop.options):
        loop.finalize_iteration()
    with log_errors(loop.options):
        if exit.status in ENDED_STATUSES and not loop.options.goal:
            store.write(PLAN_COPY_FILE, read_text(loop.options.plan, "The plan", MAX_PLAN_BYTES))
        elif loop.tree:
            pause_baseline(loop.tree)
    store.update_elapsed_time()
    # A control request takes precedence over an error that it caused.
    state.exit = exit if exit.status in ENDED_STATUSES else loop.controller.immediate_exit or exit
    with log_errors(loop.options):
        store.save()
        if state.has_ended:
            store.archive()


def finish_loop(loop: Loop, exit: LoopExit) -> int:
    """Save the final status, terminate all processes, print the status and run the hook."""
    state = loop.state
    save_final_status(loop, exit)
    exit = state.exit
    needs_attention = exit.exit_code <= LAST_ATTENTION_EXIT_CODE
    has_conversation = loop.options.goal and os.path.exists(state.session)
    if needs_attention and has_conversation and loop.client.is_running:
        notice = json.dumps(f"piloop's status is {exit.status}: {exit.summary}")
        with suppress(IterationError):
            loop.client.request("prompt", interruptible=False, message=f"/piloop-notice {notice}")
    loop.close_clients()
    terminate_processes(reactor.run_tag)
    for line in render_status(state):
        log(*line)
    if needs_attention and loop.options.on_attention:
        failure, output = run_command(
            ["sh", "-c", loop.options.on_attention],
            lambda: 1 if reactor.is_forced else HOOK_TIMEOUT_SECONDS,
            serialize(build_envelope(state)),
            interruptible=False,
            PILOOP_STATUS=exit.status,
            PILOOP_SUMMARY=exit.summary,
        )
        if failure:
            log("warn", f"--on-attention {failure}: {output[-500:]}")
    pending = loop.controller.immediate_exit
    if pending and pending.status == "stopped" and not state.has_ended:  # It came during the hook.
        return finish_loop(loop, pending)
    for line in list_next_lines(state):
        log(*line)
    return exit.exit_code


def run_loop(loop: Loop, previous_options: Options | None, retry_blocked: bool) -> int:
    """Recover, validate, run until the loop pauses or ends, and return the exit code."""
    state = loop.state
    store = loop.store
    accepted_cause = state.exit.cause
    state.exit = LoopExit()
    state.log_offset = get_file_size(LOG_PATH)
    try:
        loop.controller.start_serving()
        terminate_processes(get_directory_tag())
        with suppress(LoopExit):  # Its cause is pending, or occurs again below.
            loop.finalize_iteration()
        validate_loop(loop, previous_options, is_doctor=False)
        os.chmod(STATE_DIRECTORY, 0o700)
        state.pending_pauses.pop(accepted_cause, None)
        store.write(GUARD_FILE, "")
        store.activate()
        loop.finalize_iteration()
        if loop.tree:
            resume_baseline(loop.tree, accepted_cause == "git")
        store.save()
        loop.run(retry_blocked)
    except Exception as error:
        exit = convert_to_exit(error, loop.options)
        if not store.is_active:
            if store.is_new or exit.status != "stopped":
                raise
            store.activate()
        return finish_loop(loop, exit)


# === CLI ==========================================================================================

STARTER_PLAN = """\
# Plan

Describe the project and its constraints here. Every task receives this text.

<!-- Replace this comment with tasks like these:

- [ ] Add a retry helper to http.py, with tests
  Indented lines belong to their task.
- [ ] Use the retry helper in the client
- [MANUAL] Publish the release
-->
"""

SKILL = """\
---
name: piloop
description: Write a plan for piloop, which runs pi unattended, and start or monitor a loop. Use it
  when the user wants many tasks done without supervision, or a condition watched for hours.
---

# piloop

## Write a plan

Write `PLAN.md`. Each checkbox (`- [ ] text`) is one task for a new session, which sees that task
and all text that belongs to no task, but not the other tasks.

- Put the context, the constraints and the test command at the top.
- Make each task self-contained, verifiable and shorter than 30 minutes. Name its files.
- Indent details under their task. Nested checkboxes run before their parent.
- A heading such as `## Task 1: text` is one task, with all its checkboxes.
- The tests must pass after each task. Mark what only a person can do with `[MANUAL]`.

`{program} run --dry-run` shows how the plan is read.

## Start a loop, only if the user asks

    {program} run --detach --check "TEST COMMAND" --commit --max-cost 5
    {program} run --detach --goal "OBJECTIVE" --every 15m

## Monitor it

`{program} status` shows the status and the next command, and `report` the result of each task.
`steer TEXT` sends the agent a note. `pause`, `resume` and `stop` control the loop.
"""


def parse_duration(text: str) -> float:
    terms = re.findall(rf"({NUMBER}) *([dhms]?)", text.lower())
    return min(
        sum(float(value) * UNIT_SECONDS[unit or "s"] for value, unit in terms), MAX_DELAY_SECONDS
    )


DURATION = rf"{NUMBER}|(?i:{NUMBER} *[dhms] *){{1,4}}"
# For each metavar: the pattern of a valid value, its conversion, and its description.
VALUE_FORMATS: Json = {
    "DURATION": (DURATION, parse_duration, "a duration such as 90, 15m, 1h30m or 2d"),
    "INTERVAL": (f"auto|{DURATION}", parse_duration, "auto, or a duration such as 15m or 1h30m"),
    "N": (r"\d{1,15}", int, "a whole number"),
    "USD": (rf"\$?{NUMBER}", lambda text: float(text.lstrip("$")), "dollars, such as 5 or 0.50"),
}


def parse_option(metavar: str, traits: str, text: str) -> Any:
    text_format = f"|{metavar}" if "|" in metavar else "(?s).*", str, metavar
    pattern, convert, expected = VALUE_FORMATS.get(metavar, text_format)
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    if "positive" in traits and not re.search("[1-9]|auto", text):
        raise argparse.ArgumentTypeError("expected a value above 0")
    return convert(text)


def read_argument_text(text: str, name: str) -> str:
    text = read_text(0, name) if text == "-" else text
    if not text.strip() or len(os.fsencode(text)) > MAX_TEXT_BYTES:
        raise UsageError(f"{name} must not be empty, or longer than 256 KB.")
    return text.strip()


def get_given_options(arguments: Any) -> Json:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in list_options("") and value is not None
    }
    if "goal" in given:
        given["goal"] = read_argument_text(given["goal"], "--goal")
    if given.get("plan"):  # A copy of the directory must use its own plan.
        directory, name = os.path.split(given["plan"])
        path = Path(directory).resolve() / name
        given["plan"] = os.path.relpath(path) if path.is_relative_to(os.getcwd()) else given["plan"]
    return given


def print_lines(*lines: tuple[str, str]) -> None:
    write_output("".join(starmap(format_log_line, lines)))


def reject_own_agent() -> None:
    if os.environ.get("PILOOP_RUN", "").startswith(get_directory_tag()):
        raise UsageError("A process that the loop started cannot control it. Use another shell.")


def require_resumable(options: Options, given: Json, command: str) -> None:
    """Raise unless `command` with the options `given` may continue the stored loop."""
    program = get_program_command()
    plan_path = os.path.realpath(given.get("plan", "PLAN.md"))
    is_same_plan = not options.goal and plan_path == os.path.realpath(options.plan)
    if "goal" in given or (not is_same_plan and (command == "run" or "plan" in given)):
        raise UsageError(
            f'A loop on "{shorten_text(options.goal or options.plan, 80)}" is paused here.'
            f" Continue it with `{program} resume`, without --plan or --goal, or end it with"
            f" `{program} stop`."
        )
    if command != "resume" and os.stat(STATE_DIRECTORY).st_mode & 0o777 != 0o700:
        commands = join_parts(
            "; ", options.pi_bin, *options.pi_args, options.check, options.on_attention
        )
        raise UsageError(
            f".piloop may come from someone else: its mode is not 0700. `{program} resume` accepts"
            f" the commands that it stores: {commands}"
        )


def prepare_state(store: StateStore, arguments: Any, given: Json) -> None:
    """Make `store` hold the loop that `arguments` start or resume."""
    if not store.is_new:
        require_resumable(store.state.options, given, arguments.command)
    elif arguments.command == "resume":
        raise UsageError("There is no paused loop in this directory. `run` starts one.")
    else:
        store.state = LoopState()
        store.records = []
        if "goal" in given:
            store.state.options = Options(goal=given["goal"], max_duration=UNIT_SECONDS["d"])
    if store.state.options.goal and arguments.retry_blocked:
        raise UsageError("--retry-blocked applies to a plan, not a goal. Remove it.")
    store.state.is_detached = arguments.detach
    apply_options(store.state, given)


def print_dry_run(store: StateStore) -> None:
    state = store.state
    notes = AgentRun(store, "").take_notes()
    if state.options.goal:
        prompt = join_paragraphs(render_goal_prompt(state, time.time()), notes)
        return write_output(sanitize_text(prompt) + "\n")
    plan = read_initial_plan(PlanFile(state.options), store.is_new)
    text = "".join(f"{node.line + 1} {node.state} {node.text}\n" for node in plan.states) + "\n"
    if task := plan.find_next_task():
        _, template = read_template(state.options)
        prompt = render_plan_prompt(state, store.records, template, plan, task)
        context = build_shared_context(state.options, plan, task)
        text += join_paragraphs(context, prompt, notes) + "\n"
    write_output(sanitize_text(text))
    if warning := format_suspect_lines(plan):
        print(f"piloop: {warning}", file=sys.stderr)


def flush_output() -> None:
    for _ in range(400):  # Nobody may be reading.
        if logger.stdout_queue.unfinished_tasks:
            time.sleep(0.005)


def detach() -> Callable[[], None]:
    """Fork. The child gets a function to call once the loop runs, at which the parent exits."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _frame: send_signal(pid, number))
        if not os.read(reader, 1):
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print_lines(("next", f"{get_program_command()} status --follow"))
        sys.exit(0)
    os.setsid()

    @cache  # It runs once.
    def release_terminal() -> None:
        flush_output()
        for descriptor in range(3):  # ssh returns only when these are closed.
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        os.write(writer, b"1")

    return release_terminal


@contextmanager
def create_loop(store: StateStore) -> Iterator[Loop]:
    """Yield the loop of `store`, and leave no process, nor a directory without a loop."""
    existed = os.path.exists(STATE_DIRECTORY)
    try:
        store.flush()
    except OSError as error:
        raise UsageError(f"Cannot write .piloop: {error}.") from error
    loop = GoalLoop(store) if store.state.options.goal else PlanLoop(store)
    try:
        yield loop
    finally:
        if not store.is_active:
            loop.close_clients()
            if not existed:
                shutil.rmtree(STATE_DIRECTORY, ignore_errors=True)
        flush_output()


def handle_run(arguments: Any) -> int:
    """Handle `run`, `resume` and `doctor`."""
    for text in arguments.unexpected:
        raise UsageError(f"Unexpected argument {text!r}. Use --plan PATH or --goal TEXT.")
    given = get_given_options(arguments)  # This reads standard input, so it precedes the fork.
    is_read_only = arguments.dry_run or arguments.command == "doctor"
    on_running = detach() if arguments.detach and not is_read_only else lambda: None
    store = StateStore()
    if is_read_only:
        store.load_unlocked()
    else:
        reject_own_agent()
        # `status` holds the lock for a moment.
        if not reactor.wait_until(lambda: try_lock(store.lock_descriptor), 1):
            raise UsageError(f"A loop is running here. See `{get_program_command()} status`.")
        store.load()
    store.load_records()
    previous_options = store.state.options if store.state.has_ended else None
    if previous_options and not is_read_only:
        store.archive()  # A crash or an earlier release may have left that undone.
    prepare_state(store, arguments, given)
    if arguments.dry_run:
        print_dry_run(store)
        return 0
    with create_loop(store) as loop:
        loop.on_running = on_running
        try:
            if not is_read_only:
                return run_loop(loop, previous_options, arguments.retry_blocked)
            store.state.check = CheckState()
            validate_loop(loop, previous_options, is_doctor=True)
            log("doctor", "the start-up validation passed")
            return 0
        except LoopExit as exit:  # A control request, or a plan with nothing to run.
            log(exit.status.upper(), f"{exit.summary} | nothing was started")
            log_lines("detail", exit.evidence)
            if exit is loop.idle_exit:
                log("todo", f"add tasks to {loop.options.plan}, or change a marker to [ ]")
            words = sys.argv[1 + len(list_directory_options(sys.argv[1:])) :]
            log("next", f"{get_program_command()} {shlex.join(words)}")
            return exit.exit_code


def load_existing_loop() -> tuple[StateStore, bool]:
    store = StateStore()
    is_locked = store.load_unlocked()
    if STATE_FILE not in store.files:
        hint = "One is starting; try again." if is_locked else "`run` starts one."
        raise UsageError(f"There is no loop in this directory. {hint}")
    return store, is_locked


def follow_log(offset: int) -> int:
    while True:
        store, is_locked = load_existing_loop()
        with suppress(FileNotFoundError), open(LOG_PATH, "rb") as file:
            file.seek(offset if offset <= get_file_size(LOG_PATH) else 0)  # The file is new.
            for line in file:
                write_output(line.decode(errors="replace"))
            offset = file.tell()
        if not is_locked:
            return store.state.exit.exit_code
        time.sleep(TICK_SECONDS)


def handle_status(arguments: Any) -> int:
    store, is_locked = load_existing_loop()
    state = store.state
    if arguments.follow and is_locked:
        return follow_log(state.log_offset)
    if arguments.json:
        write_output(serialize(build_envelope(state)))
    else:
        objective = shorten_text(state.options.goal or state.options.plan)
        print_lines(("loop", f"{objective} | {state.model} | {format_limits(state.options)}"))
        if state.latest_summary:
            print_lines(("agent", state.latest_summary))
        print_lines(*render_status(state), *list_next_lines(state))
    return state.exit.exit_code if arguments.follow else 0


def handle_report(arguments: Any) -> None:
    store, _ = load_existing_loop()
    store.load_records()
    state = store.state
    plan = store.load_plan()
    if arguments.json:
        tasks = [
            item.build_json(state.options) for item in list_task_results(state, store.records, plan)
        ]
        write_output(serialize(build_envelope(state) | {"tasks": tasks}))
    else:
        next_command = render_next_command(state, get_program_command())
        write_output(render_report(state, store.records, plan, next_command))


def handle_control(arguments: Any) -> None:
    """Handle `pause`, `update`, `steer`, `abort` and `stop`."""
    reject_own_agent()
    request = {"command": arguments.command, "argument": getattr(arguments, "now", False)}
    if arguments.command == "steer":
        request["argument"] = read_argument_text(arguments.text, "The note")
    elif arguments.command == "update":
        if not (given := get_given_options(arguments)):
            raise UsageError("`update` requires an option. See `update --help`.")
        validate_commands(given)
        request["argument"] = given
    store = StateStore()
    message = send_request(store, request)
    if not message:  # This process holds the lock now, so it serves its own request.
        store.load()
        if store.is_new:
            raise UsageError("There is no active loop in this directory.")
        store.load_records()
        with create_loop(store) as loop:
            store.activate()
            message = loop.controller.handle_request(**request)
            if exit := loop.controller.immediate_exit:
                terminate_processes(get_directory_tag())
                finish_loop(loop, exit)
                return
    write_output(message + "\n")


def handle_bootstrap(arguments: Any) -> None:
    os.makedirs(arguments.directory, exist_ok=True)
    for name, text in ("PLAN.md", STARTER_PLAN), (DEFAULT_PROMPT_FILE, PLAN_TEMPLATE):
        path = Path(arguments.directory, name)
        if os.path.lexists(path) and not arguments.force:
            print_lines(("kept", f"{path} exists; --force overwrites it"))
        else:
            path.write_text(text)
            print_lines(("wrote", str(path)))
    option = "" if arguments.directory == "." else f" -C {shlex.quote(arguments.directory)}"
    command = f"{get_program_command()}{option} run"
    print_lines(("todo", "add your tasks to PLAN.md"), ("next", command))


def handle_skill(_arguments: Any) -> None:
    write_output(SKILL.format(program=shlex.join([sys.executable, os.path.abspath(__file__)])))


COMMANDS: Json = {
    "run": (handle_run, "run a plan or a goal; resumes a paused plan"),
    "status": (handle_status, "show the active loop, or else the last one"),
    "report": (handle_report, "show the result of each task, as Markdown"),
    "pause": (handle_control, "pause after the current iteration"),
    "resume": (handle_run, "continue the paused loop; given options replace stored ones"),
    "update": (handle_control, "change options of the active loop immediately"),
    "steer": (handle_control, "send the agent a note"),
    "abort": (handle_control, "end the current iteration; the loop continues"),
    "stop": (handle_control, "end the loop permanently"),
    "bootstrap": (handle_bootstrap, "write a starter PLAN.md and the built-in prompt"),
    "doctor": (handle_run, "validate what `run` would use, without calling a model"),
    "skill": (handle_skill, "print a SKILL.md that teaches pi to write plans"),
}
# The switches that are not stored: the commands that accept each, its flags and its help.
SWITCHES = (
    ("run resume doctor", "--detach", "return once the loop is running in the background"),
    ("run resume doctor", "--dry-run", "print the checkboxes and the next prompt; start nothing"),
    ("run resume doctor", "--retry-blocked", "first reopen the tasks that this loop blocked"),
    ("run resume doctor", "-r --run", ""),
    ("status report", "--json", "print JSON"),
    ("status", "--follow", "print the log until the loop pauses or ends; exit with its code"),
    ("pause", "--now", "abort the current iteration"),
    ("bootstrap", "-f --force", "overwrite existing files"),
)


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def add_stored_options(parser: ArgumentParser, trait: str) -> None:
    add_group = cache(parser.add_argument_group)
    for option in fields(Options):
        metavar, traits = option.metadata.values()
        if not traits or trait not in traits:
            continue
        settings: Json = {"action": argparse.BooleanOptionalAction}
        if metavar:
            settings = {"metavar": metavar, "type": partial(parse_option, metavar, traits)}
            settings["action"] = "append" if option.type == list[str] else "store"
        elif option.name == "no_session":
            settings = {"action": "store_true"}
        flags = ["-m", "--model"] if option.name == "model" else [format_flag(option.name)]
        add_group(traits.split()[0]).add_argument(*flags, default=None, help=option.doc, **settings)


def build_parser(command_name: str) -> ArgumentParser:
    """Build the parser for one command, which is faster, or for all if `command_name` is empty."""
    settings: Json = {
        "color": False,  # FORCE_COLOR would reach pipes.
        "allow_abbrev": False,
        "formatter_class": partial(argparse.HelpFormatter, width=100, max_help_position=32),
    }
    parser = ArgumentParser("piloop", description=str(__doc__).partition("\n")[0], **settings)
    parser.add_argument("--version", action="version", version=f"piloop {VERSION}")
    parser.add_argument("-C", action="append", default=[], metavar="DIR", help="run in DIR")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in [command_name] if command_name else COMMANDS:
        handler, doc = COMMANDS[name]
        command = subparsers.add_parser(name, help=doc, description=doc, **settings)
        for commands, flags, switch_doc in SWITCHES:
            if name in commands:
                command.add_argument(
                    *flags.split(), action="store_true", help=switch_doc or argparse.SUPPRESS
                )
        if handler is handle_run:
            command.usage = "%(prog)s [options] [-- arguments for pi]"
            command.epilog = "Defaults are in parentheses. Durations: 90, 15m, 1h30m, 2d."
            command.add_argument("unexpected", nargs="*", help=argparse.SUPPRESS)
            add_stored_options(command, "")
        elif name == "update":
            add_stored_options(command, "update")
        elif name == "steer":
            command.add_argument("text", metavar="TEXT", help="the note; - reads standard input")
        elif name == "bootstrap":
            command.add_argument("directory", metavar="DIR", nargs="?", default=".")
    return parser


def main(words: list[str]) -> int:
    while os.open(os.devnull, os.O_RDWR) <= 2:  # After `>&-`, the next file would become stdout.
        pass
    try:
        name = [*words, ""][len(list_directory_options(words))]
        end = words.index("--") if "--" in words and name != "steer" else len(words)
        parser = build_parser(name if name in COMMANDS else "")
        arguments = parser.parse_args(words[:end] or ["--help"])
        if not arguments.command:
            parser.error("a COMMAND is required")
        handler = COMMANDS[arguments.command][0]
        if handler is handle_run and end < len(words):
            arguments.pi_args = words[end + 1 :]
        for directory in arguments.C:
            if not os.path.isdir(directory):
                raise UsageError(f"-C {directory} is not a directory.")
            os.chdir(directory)
        return handler(arguments) or 0
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (UsageError, OSError) as error:
        print(f"piloop: {shorten_text(str(error), 4 * KB)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else EXIT_CODES["agent_error"]


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # All output is unbuffered, so finalization would only cost time.
