#!/usr/bin/env python3
"""Run the pi coding agent unattended, through a Markdown plan or toward a goal.

Invariants: nothing hangs; only verified work is reported as done; no work is lost, however the
process ends; limits hold and no child process outlives the loop; the last lines of output state
the outcome and the next command.

Each section uses only the sections above it, and the first four have no side effects. The loop
waits for pi, git, checks and delays in `Reactor.wait_until`, which reads every pipe, so the code
that calls it is sequential. Only `ps`, short retries of a file operation or of stdout, and the
commands that poll a loop from another process block outside it. `IterationError` ends an iteration,
and `LoopExit` ends the run. To audit the file, start at `PlanLoop.run`.

An iteration has one `Phase`, which `StateStore.advance_phase` saves before the phase's first write.
Every start terminates orphans and continues from the stored phase, so recovery is the normal path.

    Phase      What it writes                What the next start does after a crash
    working    The agent's changes           Reopens done markers; the attempt is repeated.
    reviewing  The reviewer's changes        The same; with --commit, it also rolls those back.
    accepting  Done markers, then a commit   Accepts the completion if all of them exist.
    blocking   The blocked marker            Writes the marker.
    finalized  A backup, then the rollback   Continues the task, or rolls back what remains.
    closed     Nothing: the task has ended   Takes a checkpoint for the next task.

MIT license. Copyright (c) 2027 the piloop contributors.
"""

lazy import argparse  # piloop requires Python 3.15 or later: `uv python install 3.15`
lazy import difflib
lazy import errno
lazy import fcntl
lazy import glob
lazy import os
lazy import re
lazy import selectors
lazy import shlex
lazy import signal
lazy import subprocess
lazy import sys
lazy import textwrap
lazy import threading
lazy import traceback
lazy import zlib
lazy from abc import ABC, abstractmethod
lazy from argparse import Namespace
lazy from bisect import bisect
lazy from collections import Counter
lazy from collections.abc import Callable, Container, Iterable, Iterator, Mapping
lazy from contextlib import contextmanager, suppress
lazy from copy import copy, replace
lazy from dataclasses import dataclass, field, fields, is_dataclass
lazy from datetime import datetime
lazy from enum import StrEnum
lazy from functools import cache, cached_property, lru_cache, partial
lazy from io import FileIO, StringIO
lazy from itertools import batched, islice, pairwise, starmap, takewhile
lazy from json import dumps, loads
lazy from math import inf
lazy from os import O_RDONLY, devnull, environ, fsdecode, fsencode, getcwd
lazy from os.path import (
    abspath,
    basename,
    dirname,
    exists,
    expanduser,
    isdir,
    isfile,
    lexists,
    normpath,
    realpath,
    relpath,
    samestat,
)
lazy from pathlib import Path
lazy from queue import Full, Queue
lazy from shutil import copy2, copytree, rmtree
lazy from signal import SIGCONT, SIGHUP, SIGINT, SIGTERM
lazy from time import localtime, monotonic, sleep, strftime, time, time_ns
lazy from typing import Any, NamedTuple, NoReturn, cast, dataclass_transform, get_args, get_origin

# === Data model ===================================================================================

VERSION = "4.1.0"
STATE_VERSION = 4
PI_VERSION = [1, 12]
INSTALL_PI = "npm install -g @earendil-works/pi-coding-agent"
DEFAULT_PROMPT_FILE = ".loop-prompt.md"
THINKING_LEVELS = "off|minimal|low|medium|high|xhigh|max"

KB = 1024
MB = 1024 * KB
MAX_PLAN_BYTES = 8 * MB
MAX_PLAN_LINES = 300_000
MAX_TEXT_BYTES = 256 * KB
MAX_DELAY_SECONDS = 1e9  # Keeps every timestamp within the range of `time.localtime`.

type Json = dict[str, Any]
type Records = list[IterationRecord]
type Lines = list[str]  # Of a plan or of output; one item is one line or one message.
type Words = list[str]  # Of a command line, or of a command's output.
type Paths = list[str]  # Relative to the top level of the repository.
type PathSet = set[str]
type LogLine = tuple[str, str]  # The kind and the text.
type GetSeconds = Callable[[], float]  # `update` can change the result during a wait.
type Callback = Callable[[], None]
type Environment = Mapping[str, str | None]  # None unsets a variable.


class Status(StrEnum):
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    BLOCKED = "blocked"
    DURATION_LIMIT = "duration_limit"
    ITERATION_LIMIT = "iteration_limit"
    COST_LIMIT = "cost_limit"
    TOKEN_LIMIT = "token_limit"
    PROTOCOL_ERROR = "protocol_error"
    STALLED = "stalled"
    AGENT_ERROR = "agent_error"
    PAUSED = "paused"
    FORKED = "forked"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"


ENDED_STATUSES = Status.COMPLETED, Status.FAILED, Status.STOPPED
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


class Phase(StrEnum):
    """The progress of an iteration. The module's docstring describes each phase."""

    WORKING = "working"
    REVIEWING = "reviewing"
    ACCEPTING = "accepting"
    BLOCKING = "blocking"
    FINALIZED = "finalized"
    CLOSED = "closed"


WORKING, REVIEWING, ACCEPTING, BLOCKING, FINALIZED, CLOSED = Phase
NEXT_PHASES = frozendict(
    working=[REVIEWING, ACCEPTING, BLOCKING, FINALIZED],
    reviewing=[ACCEPTING, BLOCKING, FINALIZED],
    accepting=[BLOCKING, FINALIZED],
    blocking=[FINALIZED],
    finalized=[CLOSED],
    closed=[],
)


class Outcome(StrEnum):
    """How an iteration ended."""

    COMPLETED = "completed"
    CONTINUED = "continued"
    BLOCKED = "blocked"  # The decision was `block` or `fail`.
    UNCONFIRMED = "unconfirmed"  # The agent must first be sent an observation.
    REJECTED = "rejected"
    IDLE = "idle"  # The decision was `continue`, with no other tool call.
    NO_DECISION = "no_decision"
    TIMEOUT = "timeout"
    REPETITION = "repetition"
    BAD_REQUEST = "bad_request"
    CRASHED = "crashed"  # pi exited during a tool call.
    ERROR = "error"
    INTERRUPTED = "interrupted"


REFUSALS = Outcome.REJECTED, Outcome.UNCONFIRMED


class DecisionKind(StrEnum):
    NONE = ""
    CONTINUE = "continue"
    COMPLETE = "complete"
    FAIL = "fail"
    BLOCK = "block"


class Retry(StrEnum):
    """How an iteration follows the previous attempt at its task."""

    NEW_SESSION = "new session"
    CONFIRMATION = "confirmation"
    REPAIR = "repair"
    ESCALATION = "escalation"
    BLOCK = "block"  # No iteration follows: the task is blocked.


class Observation(StrEnum):
    """A side effect of the work that the agent must confirm."""

    WORDING = "wording"
    LOSS = "loss"
    STASH = "stash"
    IGNORED = "ignored"
    PROCESSES = "processes"


class Finding(NamedTuple):
    """The details of an observation."""

    facts: str = ""
    restore_command: str = ""

    def __str__(self) -> str:
        return f"{self.facts}\n{self.restore_command}".strip()


type Observations = dict[Observation, Finding]


class Origin(StrEnum):
    EXTENSION = "extension"  # piloop observed all of it.
    AGENT = "agent"


class Cause(StrEnum):
    """What a pause asks the user to inspect. Only `resume` accepts it."""

    NONE = ""
    GIT = "git"
    FILES = "files"
    COMMITS = "commits"
    PLAN = "plan"


class TaskKey(NamedTuple):
    """Identifies a heading or a checkbox across versions of a plan. The default matches none."""

    text: str = ""
    scope: str = ""
    duplicate_index: int = 0
    duplicate_count: int = -1
    is_unique: bool = False


class Model(NamedTuple):
    name: str = ""  # PROVIDER/ID. An empty field leaves the choice to pi.
    thinking: str = ""

    def __str__(self) -> str:
        return self.name if self.thinking in ("", "off") else f"{self.name}:{self.thinking}"


@dataclass_transform()
def declare_dataclass[T](cls: type[T]) -> type[T]:
    """Each start generates the methods of a dataclass, so the unused ones are disabled."""
    return dataclass(eq=False, repr=False)(cls)


class UsageError(Exception):
    """Invalid input or configuration: exit 2. The message names the cause and the fix."""


@declare_dataclass
class IterationError(Exception):
    """Ends the current iteration. `IterationRecord` describes the fields that it stores."""

    outcome: Outcome
    reason: str
    detail: str = ""
    output: str = ""
    origin: Origin = Origin.EXTENSION
    is_logged: bool = False  # The output already states `reason`.


@declare_dataclass
class LoopExit(Exception):
    """Ends the run. It is also the stored status of the loop."""

    status: Status = Status.RUNNING
    summary: str = ""
    evidence: str = ""
    origin: Origin = Origin.EXTENSION
    signal_number: int = 0
    cause: Cause = Cause.NONE
    answer_prefixes: list[str] = field(default_factory=list)  # One for each open question.
    repair_command: str = ""  # A shell command that must precede `resume`.
    resume_options: str = ""
    warnings: list[str] = field(default_factory=list)  # About lost or unverified work.
    backups: list[str] = field(default_factory=list)  # Each branch, with its files.

    @property
    def exit_code(self) -> int:
        return 128 + self.signal_number if self.signal_number else EXIT_CODES[self.status]


def declare_option[T](default: T, metavar: str, traits: str, doc: str) -> T:
    """Declare a field of `Options` for the command line, the help and the state.

    `metavar` selects the parser. The first word of `traits` is the group in the help. The others
    are "plan" or "goal" (applies only to that objective), "update" (accepted by that command),
    "positive", "forward" (passed to pi), "verifier" (named in the start line), and "safeguard"
    (a new loop warns if only the previous one had it).
    """
    metadata = {"metavar": metavar, "traits": traits}
    if isinstance(default, list):
        return cast(T, field(default_factory=list, doc=doc, metadata=metadata))
    return field(default=default, doc=doc, metadata=metadata)


@declare_dataclass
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
        "",
        "CMD",
        "verification update verifier safeguard",
        "shell command that must pass before work is done",
    )
    review: bool = declare_option(
        False, "", "verification verifier safeguard", "have a new session review the work"
    )
    review_model: str = declare_option("", "MODEL", "verification", "--review, on this model")
    commit: bool = declare_option(
        False,
        "",
        "verification verifier safeguard",
        "commit accepted work; move blocked work to a backup branch",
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
        0.0,
        "DURATION",
        "limits update safeguard",
        "pause this long after the start (24h for a goal)",
    )
    max_cost: float = declare_option(
        0.0, "USD", "limits update safeguard", "pause at this total cost"
    )
    max_tokens: int = declare_option(
        0, "N", "limits update safeguard", "pause at this total of tokens"
    )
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
        "output update safeguard",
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
    fallback_model: str = declare_option(
        "", "MODEL", "pi", "model for a stalled task, and during an outage of --model"
    )
    thinking: str = declare_option("", THINKING_LEVELS, "pi forward", "thinking level")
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


def get_prompt_path(options: Options) -> str:
    return options.prompt or DEFAULT_PROMPT_FILE


def list_options(trait: str) -> Words:
    return [option.name for option in fields(Options) if trait in option.metadata["traits"]]


class Decision(NamedTuple):
    """The arguments of a valid call of the decision tool."""

    kind: DecisionKind
    summary: str
    evidence: str
    delay_seconds: float = 0.0
    note: str = ""


@declare_dataclass
class Usage:
    iterations: int = 0
    seconds: float = 0.0
    tokens: int = 0
    cost: float = 0.0


@declare_dataclass
class IterationRecord(Usage):
    """One iteration. Prompts, stall counts and the report are queries over these."""

    task: str = ""  # The task's text, or the goal.
    key: TaskKey = TaskKey()
    checkbox_keys: list[TaskKey] = field(default_factory=list)  # Assigned to the agent.
    retry: Retry = Retry.NEW_SESSION
    phase: Phase = WORKING
    # The default applies if the process dies before an outcome is recorded.
    outcome: Outcome = Outcome.INTERRUPTED
    decision: DecisionKind = DecisionKind.NONE
    summary: str = ""
    evidence: str = ""
    delay_seconds: float = 0.0
    note: str = ""
    reason: str = ""  # What rejected or interrupted it; no text of the agent's.
    detail: str = ""  # The text of an agent or a provider that belongs to `reason`.
    output: str = ""  # Of a check, a hook or pi. It may contain secrets.
    origin: Origin = Origin.EXTENSION  # Who wrote `detail`.
    session: str = ""  # The agent's latest session file.
    sessions: list[str] = field(default_factory=list)  # Including those of reviews.
    user_notes: list[str] = field(default_factory=list)  # Delivered during this iteration.
    plan_restored: bool = False
    ran_git_discard: bool = False  # The agent ran a git command that can discard changes.
    ran_git_clean: bool = False
    created_paths: list[str] = field(default_factory=list)  # With `write` or `cat > FILE`.
    observations: dict[Observation, Finding] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # Reasons to inspect this task first.
    model_switches: list[str] = field(default_factory=list)
    had_no_verifier: bool = False  # Neither a check nor a review was enabled.
    files: list[str] = field(default_factory=list)  # Changed since the task started.
    commit_parent: str = ""  # HEAD, from before a `git commit` that may have succeeded.
    commit: str = ""
    marker: str = ""  # The marker with which this loop blocked the task.
    failure_path: str = ""  # The file with the last failure of an auto-blocked task.
    branch: str = ""  # The backup of the task's changes.

    @property
    def is_active(self) -> bool:
        return self.phase in (WORKING, REVIEWING, ACCEPTING)

    @property
    def is_closed(self) -> bool:
        return self.phase == CLOSED

    @property
    def is_completed(self) -> bool:
        return self.outcome == Outcome.COMPLETED


@declare_dataclass
class CheckState:
    """The results of `--check`."""

    command: str = ""
    passed: bool = False  # At least once in this loop.
    failure: str = ""  # From between tasks. It is sent to the agent until the check passes.


@declare_dataclass
class Checkpoint:
    """The work tree at one moment. `tree` is empty if there is no checkpoint."""

    head: str = ""  # An unborn HEAD is the empty tree.
    tree: str = ""
    has_uncommitted_work: bool = False
    stashes: list[str] = field(default_factory=list)  # The ids of the stash entries.
    staged_exclusions: list[str] = field(default_factory=list)


@declare_dataclass
class WorkTreeState:
    """The data that separates the current task's changes from all others."""

    base: Checkpoint = field(default_factory=Checkpoint)  # The task's initial state.
    pause: Checkpoint = field(default_factory=Checkpoint)  # Set only while the loop is paused.
    allowed_paths: list[str] = field(default_factory=list)  # Staged by the user; never excluded.
    ref_prefix: str = ""  # Not empty after the first checkpoint.


@declare_dataclass
class CommitState:
    start_commit: str = ""  # HEAD at the start of the loop.
    accepted_commit: str = ""  # The agent's commits after this one are unverified.
    branch: str = ""
    review: Checkpoint = field(default_factory=Checkpoint)  # From before the last review.
    excluded: dict[str, str] = field(default_factory=dict)  # The kind of each logged exclusion.
    backups: dict[str, list[str]] = field(default_factory=dict)  # The files, by branch.


@declare_dataclass
class LoopState:
    """The contents of `.piloop/state.json`. A field's name is part of the stored format."""

    version: int = STATE_VERSION
    exit: LoopExit = field(default_factory=LoopExit)
    options: Options = field(default_factory=Options)
    check: CheckState = field(default_factory=CheckState)
    work_tree: WorkTreeState = field(default_factory=WorkTreeState)
    commits: CommitState = field(default_factory=CommitState)
    totals: Usage = field(default_factory=Usage)  # Its seconds include pauses.
    tasks_done: int = 0
    tasks_total: int = 0
    blocked_tasks: list[str] = field(default_factory=list)  # One line each, for `status`.
    started_at: float = field(default_factory=time)
    next_iteration_at: float = 0.0
    model: Model = Model()  # That of the first start.
    is_detached: bool = False
    log_offset: int = 0  # Where the output of the latest run starts in the log.
    pending_notes: list[str] = field(default_factory=list)
    latest_summary: str = ""
    pending_pauses: dict[Cause, list[str]] = field(default_factory=dict)  # Lines of evidence.
    # The last record is stored here, so that it and the totals are written atomically.
    record: IterationRecord = field(default_factory=partial(IterationRecord, phase=CLOSED))
    record_count: int = 0  # Lines of records.jsonl beyond this count were left by a crash.

    @property
    def is_running(self) -> bool:
        return self.exit.status in (Status.RUNNING, Status.WAITING)

    @property
    def has_ended(self) -> bool:
        return self.exit.status in ENDED_STATUSES

    @property
    def has_repository(self) -> bool:
        return bool(self.work_tree.ref_prefix) or self.options.commit

    def list_reached_limits(self) -> list[tuple[Status, str, float]]:
        """Return the status, the option name and the amount used of each reached limit."""
        limits = [
            (Status.DURATION_LIMIT, "max_duration", time() - self.started_at),
            (Status.COST_LIMIT, "max_cost", round(self.totals.cost, 9)),
            (Status.TOKEN_LIMIT, "max_tokens", self.totals.tokens),
            (Status.ITERATION_LIMIT, "max_iterations", self.totals.iterations),
        ]
        return [limit for limit in limits if 0 < getattr(self.options, limit[1]) <= limit[2]]


# === Plan parsing =================================================================================


class TaskState(StrEnum):
    """A task has the first of these states that one of its checkboxes has."""

    BLOCKED = "blocked"
    OPEN = "open"
    DONE = "done"
    MANUAL = "manual"
    SKIPPED = "skipped"


BLOCKED, OPEN, DONE, MANUAL, SKIPPED = TaskState
CHECKBOX_LEVEL = 7  # Headings have the levels 1 to 6, and the root has level 0.
MIN_REWORDING_SIMILARITY = 0.6

type Nodes = list[PlanNode]

MARKER_STATE = r"""(?xi)
      (?P<open>    [-/~]? )
    | (?P<done>    [xv\u2713\u2714] \ufe0f? )
    | (?P<blocked> [!?] | blocked.* )
    | (?P<manual>  manual                             (?: \s*+:.* | \s++[^\w\s].* )? )
    | (?P<skipped> (?:skip|skipped|deferred|reverted) (?: \s*+:.* | \s++[^\w\s].* )? )
"""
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
NOT_INDENTATION = r"> ?|[\ufeff\u200b]|\x1b.*?m"
# What a formatter or a done marker changes in a line, after its bullet.
FORMATTING = r"^\\?\[.{0,2}?\\?\]|[\s*_\\]|--+"
INLINE_MARKUP = r"[\\`*_<]"
MARKER_KEYWORD = r"(?i)^\W*(blocked)?[\s:\u2013\u2014-]*"
LIST_LABEL = r"\*\*.*\*\*:?|(?!<!--).*:"  # A paragraph that introduces the lists after it.
HEADING = r"(#(?=\s)|#{2,6}(?!#))(.*)"
HEADING_UNDERLINE = r"=+|--+"
THEMATIC_BREAK = r"[-=*_]+"
CODE_FENCE = r"`{3,}(?=[^`]*$)|~{3,}"
FENCE_LANGUAGE = r"(?<=[`~])\w+"
FRONT_MATTER = r"\ufeff?---\s*[\r\n][\w-]+:"
FRONT_MATTER_END = r"^(---|\.\.\.)\s*$"
# Emoji, emphasis or a section number.
TITLE_PREFIX = r"(?i)(?:\d\ufe0f?\u20e3|:\w{1,30}:|\d[\d.]{0,8}\s|[\W_]){0,20}?"
TASK_NUMBER = r"[\W_]{0,4}((?-i:[A-Z]?)\d+(?:\.\d+)*)"
TASK_MENTION = r"(?i)\btask" + TASK_NUMBER
TASK_HEADING = TITLE_PREFIX + "task" + TASK_NUMBER
TASK_CHECKBOX = TITLE_PREFIX + r"task[*_]*:"
NUMBERED_HEADING = (
    TITLE_PREFIX + r"(?:task|step|story|user story|us|issue|#(?=\d+(?!\w)))" + TASK_NUMBER
)
CRITERIA_HEADING = TITLE_PREFIX + r"(?:(?:acceptance|success) criteria|definition of done)"
OUT_OF_SCOPE_TITLE = (
    r"(?:out.of.scope|not.in.scope|non.?goals?|deferred|postponed|not planned|won.?t (?:do|fix)"
    r"|future(?! to )(?: enhancements| improvements| considerations| ideas)?|later|someday|icebox)"
    r"(?: work| tasks| items)?(?: (?:for|to|until) .*)?"
)
SECOND_TITLE = rf"(?: and | ?[/&,] ?)(?:{OUT_OF_SCOPE_TITLE}|ideas|backlog|maybe|nice.to.have)"
# The end of the heading, or a remark: in final brackets, or after a colon or a dash.
TITLE_SUFFIX = r"""(?x:
    [\s*_]*+ (?: \( (?: [^()] | \([^()]*\) )*+ \) | \[[^]]*\] | <!--.*--> )? [\s*_]*+
    (?: (?: \x1b\[[\d;]*m | [\W_] )*+ $ | : (?![:\w]) | [\u2013\u2014] | -+\s ) )"""
OUT_OF_SCOPE_HEADING = rf"{TITLE_PREFIX}(?>{OUT_OF_SCOPE_TITLE})(?:{SECOND_TITLE})?{TITLE_SUFFIX}"


class PlanNode:
    """A heading, a checkbox or the root. Line numbers are indexes into `Plan.lines`."""

    state = OPEN  # Its own state, or else one that it inherits.
    label = ""  # The text between the brackets of the marker or tag that set `state`.
    column = 0  # Where the marker starts, or the indent of a heading.
    outer_lines: tuple[int, ...] = ()  # The list label and the items that contain it.
    end = 0  # The last line of its subtree.
    task: PlanNode | None = None  # The task that contains it. A task contains itself.

    def __init__(self, level: int, line: int, text: str, scope: str):
        self.level = level
        self.line = line
        self.text = text  # Without the marker and tags.
        self.scope = scope  # What identifies it as a parent in a task key.
        self.parent = self  # Only the root remains its own parent.
        self.lines: list[int] = []  # Its own lines, without those of its descendants.
        self.has_checkbox = level == CHECKBOX_LEVEL  # In its subtree.
        self.anchor = self  # A task runs after the other tasks under this node.
        self.checkboxes: Nodes = []  # Set for a task only.

    def list_path(self) -> Nodes:
        """Return this node and its ancestors, innermost first."""
        path = [self]
        while path[-1].level:
            path.append(path[-1].parent)
        return path


@cache
def get_marker_state(label: str | None) -> TaskState | None:
    """Return the state for the `label` of a match of `MARKER` or `TAG`, if it has one."""
    if label is not None and (match := re.fullmatch(MARKER_STATE, label.rstrip("\\").strip())):
        return TaskState(str(match.lastgroup))
    return None


def remove_tags(text: str) -> str:
    if "[" not in text:
        return text
    return re.sub(TAG, lambda tag: "" if get_marker_state(tag["label"]) else tag[0], text)


def normalize_line(line: str) -> str:
    return re.sub(FORMATTING, "", re.sub(LINE_PREFIX, "", line, count=1))


class PlanParser:
    """Builds the tree of a plan, and assigns each line to a node."""

    block_end = ""  # Matches the last line of the open code fence or comment.
    block_start = block_indent = 0
    follows_text = False

    def __init__(self, lines: Lines):
        self.lines = lines
        self.section = PlanNode(0, -1, "", "")
        self.nodes = [self.section]
        self.section.column = MAX_PLAN_BYTES  # The first heading may have any indent.
        self.items: list[tuple[int, PlanNode, int]] = []  # Open list items: indent, owner, line.
        self.label_lines: list[int] = []
        self.suspect_lines: list[int] = []  # These may have been intended as checkboxes.
        self.hidden_lines: list[int] = []  # The same, in code fences and comments.
        for index, line in enumerate(lines):
            self.parse_line(index, line)
            self.get_owner_node().lines.append(index)
        if self.block_end:
            self.report_unclosed_block()

    def report_unclosed_block(self) -> None:
        self.suspect_lines += self.hidden_lines[bisect(self.hidden_lines, self.block_start) :]

    def get_owner_node(self) -> PlanNode:
        return self.items[-1][1] if self.items else self.section

    def parse_line(self, index: int, line: str) -> None:
        prefix = re.prefixmatch(LINE_PREFIX, line)
        assert prefix  # The pattern matches the empty string.
        content = line[prefix.end() :].rstrip()
        indent = len(re.sub(NOT_INDENTATION, "", prefix["indent"]).expandtabs(4))
        marker = re.prefixmatch(MARKER, content) if prefix["bullets"] else None
        if marker and not get_marker_state(marker["label"]):
            marker = None
        is_suspect = not marker and re.search(POSSIBLE_CHECKBOX, line)
        if marker and self.items and indent <= self.items[-1][0] < self.block_indent:
            self.block_end = ""  # A block ends with the list item that contains it.
        if self.block_end:
            if marker or is_suspect:
                self.hidden_lines.append(index)
            if indent < self.block_indent + 4 and re.search(self.block_end, line):
                self.block_end = ""
            elif re.search(self.block_end, re.sub(FENCE_LANGUAGE, "", content)):
                self.report_unclosed_block()  # This line opens a fence inside of one.
                self.block_start = index
            return
        if is_suspect:
            self.suspect_lines.append(index)
        is_list_item = prefix["bullets"] and content.strip("*- ")
        is_heading = not is_list_item and re.prefixmatch(HEADING, content)
        is_rule = re.fullmatch(THEMATIC_BREAK, content)
        if is_list_item or is_heading or is_rule or (content and not self.follows_text):
            # One additional space is a typo, not a level of nesting.
            while self.items and indent < self.items[-1][0] + 2:
                self.follows_text = False
                self.items.pop()
        if marker:
            node = self.add_node(CHECKBOX_LEVEL, index, content[marker.end() :], marker)
            node.column = prefix.end()
            node.outer_lines = *self.label_lines, *(item[2] for item in self.items)
            self.items.append((indent, node, index))
        elif is_list_item:
            self.items.append((indent, self.get_owner_node(), index))
        elif not self.items and indent < self.section.column + 4:  # Otherwise it is indented code.
            self.parse_section_line(index, indent, content)
        self.open_block(index, indent, content)
        self.follows_text = bool(content) and not (is_heading or is_rule or self.block_end)

    def parse_section_line(self, index: int, indent: int, content: str) -> None:
        if heading := re.prefixmatch(HEADING, content):
            self.add_heading(len(heading[1]), index, indent, heading[2].rstrip("# "))
        elif self.follows_text and re.fullmatch(HEADING_UNDERLINE, self.lines[index].strip()):
            text_line = self.section.lines.pop()
            self.add_heading(1 if "=" in content else 2, text_line, indent, self.lines[text_line])
            self.section.lines.append(text_line)
        elif re.fullmatch(LIST_LABEL, content):
            self.label_lines = [index]

    def open_block(self, index: int, indent: int, content: str) -> None:
        self.block_start = index
        self.block_indent = indent
        if fence := re.prefixmatch(CODE_FENCE, content):
            self.block_end = rf"^[\s>]*{fence[0]}+\s*$"
        elif content.startswith("<!--") and "-->" not in content:
            self.block_end = "-->"
            self.block_indent = indent if self.items else MAX_PLAN_BYTES  # Any indent closes it.
        elif index == 0 and re.prefixmatch(FRONT_MATTER, "".join(self.lines[:3])):
            self.block_end = FRONT_MATTER_END

    def add_heading(self, level: int, index: int, indent: int, text: str) -> None:
        while self.section.level >= level:
            self.section = self.section.parent
        self.section = self.add_node(level, index, text, None)
        self.section.column = indent
        self.label_lines = []
        if re.prefixmatch(OUT_OF_SCOPE_HEADING, self.section.text):
            self.section.state = SKIPPED

    def add_node(self, level: int, index: int, text: str, marker: re.Match[str] | None) -> PlanNode:
        plain_text = " ".join(remove_tags(text).split())
        node = PlanNode(level, index, plain_text, f"{self.section.scope} > {plain_text[:100]}")
        node.parent = self.get_owner_node()
        self.nodes.append(node)
        for bracket in [marker, *re.finditer(TAG, text)] if "[" in text else [marker]:
            if bracket and (state := get_marker_state(bracket["label"])):
                node.state = state
                node.label = bracket["label"]
                if state != OPEN:
                    return node
        if marker and marker["star"]:
            node.state = SKIPPED
        else:
            ancestor = node.parent
            while ancestor.state == DONE:
                ancestor = ancestor.parent
            node.state = ancestor.state
            node.label = ancestor.label
        return node


class Plan:
    """One version of a plan: its tree, its tasks and the state of each checkbox."""

    def __init__(self, text: str, unit: str = "auto"):
        self.text = text
        self.unit = unit
        self.lines = StringIO(text, newline="").readlines()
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
        def select_nodes(pattern: str, nodes: Iterable[PlanNode]) -> set[PlanNode]:
            return {node for node in nodes if re.prefixmatch(pattern, node.text)}

        headings = {node for node in self.nodes if node.has_checkbox and node not in self.states}
        criteria = select_nodes(CRITERIA_HEADING, headings)
        groups = {node for node in headings if f"h{node.level}" == self.unit}
        if self.unit == "auto":
            numbered = select_nodes(NUMBERED_HEADING, headings)
            groups = (numbered | criteria) - {*node.list_path()[1:] for node in numbered}
            groups |= select_nodes(TASK_CHECKBOX, {node.parent for node in self.states} - headings)
        for node in self.nodes[1:]:
            if node.parent.task in groups:
                node.task = node.parent.task
            elif node in groups or node in self.states:
                node.task = node
                node.anchor = node.parent if node in criteria else node
            if node.task and node in self.states:
                node.task.checkboxes.append(node)

    def list_checkboxes(self, state: TaskState, task: PlanNode | None = None) -> Nodes:
        nodes = task.checkboxes if task else self.states
        return [node for node in nodes if self.states[node] == state]

    def list_tasks(self, state: TaskState) -> Nodes:
        """Return the tasks that have a checkbox in `state`."""
        return list(dict.fromkeys(node.task for node in self.list_checkboxes(state) if node.task))

    def get_task_state(self, task: PlanNode) -> TaskState:
        return next(state for state in TaskState if self.list_checkboxes(state, task))

    def count_progress(self) -> tuple[int, int]:
        """Return the number of checkboxes that are done, and of all that count."""
        counts = Counter(self.states.values())
        return counts[DONE], counts[OPEN] + counts[DONE] + counts[BLOCKED]

    def find_next_task(self, within: PlanNode | None = None) -> PlanNode | None:
        """Return the first task that can run, children before their parent and criteria last."""
        within = within or self.nodes[0]
        blocked = {*node.list_path() for node in self.list_checkboxes(BLOCKED)}
        candidates = [
            task
            for task in self.list_tasks(OPEN)
            if within.line <= task.line <= within.end and task.anchor not in blocked
        ]
        return min(candidates, key=lambda task: (task.anchor.end, -task.anchor.line), default=None)

    def list_duplicates(self, text: str, scope: str) -> Nodes:
        return [node for node in self.nodes_by_text.get(text, []) if node.parent.scope == scope]

    def get_key(self, node: PlanNode) -> TaskKey:
        scope = node.parent.scope
        duplicates = self.list_duplicates(node.text, scope)
        is_unique = len(self.nodes_by_text[node.text]) == 1
        return TaskKey(node.text, scope, duplicates.index(node), len(duplicates), is_unique)

    def list_open_keys(self, task: PlanNode) -> list[TaskKey]:
        return list(map(self.get_key, self.list_checkboxes(OPEN, task)))

    def find_node(self, key: TaskKey) -> PlanNode | None:
        duplicates = self.list_duplicates(key.text, key.scope)
        # The index alone would select the wrong checkbox after a duplicate is deleted.
        if len(duplicates) == key.duplicate_count:
            return duplicates[key.duplicate_index]
        matches = self.nodes_by_text.get(key.text, [])
        return matches[0] if key.is_unique and len(matches) == 1 else None

    def find_task(self, key: TaskKey) -> PlanNode | None:
        node = self.find_node(key)
        return node.task if node else None

    def find_checkboxes(self, keys: list[TaskKey], *states: TaskState) -> Nodes:
        """Return the checkboxes that match `keys` and have one of `states`."""
        return [
            node for node in map(self.find_node, keys) if node and self.states.get(node) in states
        ]

    def replace_markers(self, keys: list[TaskKey], marker: str, state: TaskState) -> Plan:
        """Return the plan with `marker` in place of the marker and tags of `find_checkboxes`."""
        nodes = self.find_checkboxes(keys, state)
        if not nodes:
            return self
        plan = copy(self)
        plan.lines = self.lines.copy()
        for node in nodes:
            line = self.lines[node.line]
            rest = re.sub(MARKER, "", line[node.column :], count=1)
            plan.lines[node.line] = line[: node.column] + marker + remove_tags(rest)
        plan.text = "".join(plan.lines)
        # Marking an open checkbox done affects no other node, so the tree is reused.
        plan.states = self.states | dict.fromkeys(nodes, DONE)
        return plan if marker == "[x]" else Plan(plan.text, self.unit)


def add_missing_checkboxes(plan: Plan) -> Plan:
    """Apply the rules of a new loop to "Task N" headings, which must not be ignored silently."""
    lines = plan.lines.copy()
    newline = "\r\n" if "\r\n" in plan.text else "\n"
    mentioned = {*re.findall(TASK_MENTION, node.text) for node in plan.states}
    for node in plan.shared_nodes:
        match = re.prefixmatch(TASK_HEADING, node.text)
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


def find_reworded_key(before: Plan, after: Plan, key: TaskKey) -> TaskKey:
    """Return the key in `after` of the node that had `key` in `before`, or else `key`."""

    def find_first_line(neighbors: Iterable[PlanNode], default: int) -> int:
        nodes = map(after.find_node, map(before.get_key, neighbors))
        return next((node.line for node in nodes if node), default)

    old_node = before.find_node(key)
    if not old_node or after.find_node(key):
        return key
    index = before.nodes.index(old_node)
    start = find_first_line(reversed(before.nodes[1:index]), -1)
    end = find_first_line(before.nodes[index + 1 :], len(after.lines))
    similarities = {
        node: difflib.SequenceMatcher(None, key.text[:KB], node.text[:KB], False).ratio()
        for node in after.nodes
        if start < node.line < end
        and node.level == old_node.level
        and not before.list_duplicates(node.text, node.parent.scope)
    }
    ranked = sorted(similarities, key=lambda node: -similarities[node])
    matches = [node for node in ranked if similarities[node] >= MIN_REWORDING_SIMILARITY]
    matches += [node for node in similarities if key.text.rstrip(".") in node.text]
    return after.get_key(matches[0]) if matches else key


def count_removed_lines(before: Plan, after: Plan, assigned_keys: list[TaskKey]) -> Counter[str]:
    """Count the normalized lines that an edit removed or changed, other than by a claim."""

    def count_lines(plan: Plan) -> Counter[tuple[str, TaskState | None]]:
        assigned = plan.find_checkboxes(assigned_keys, DONE)
        states = {
            node.line: OPEN if node in assigned else plan.states[node] for node in plan.states
        }
        return Counter(
            (normalize_line(line), states.get(index)) for index, line in enumerate(plan.lines)
        )

    removed = count_lines(before) - count_lines(after)
    return Counter(text for text, _ in removed.elements() if text)


class PlanChanges(NamedTuple):
    """The texts of the open or blocked checkboxes that an edit affected."""

    closed: Lines
    removed: Lines
    reworded: Lines


def diff_plans(before: Plan, after: Plan, assigned_keys: list[TaskKey]) -> PlanChanges:
    """Compare two versions. The done markers of `assigned_keys` in `after` are not changes."""

    def count_texts(states: dict[PlanNode, TaskState], *selected: TaskState) -> Counter[str]:
        return Counter(node.text for node, state in states.items() if state in selected)

    if before.nodes is after.nodes:  # Only piloop has changed the file.
        return PlanChanges([], [], [])
    old = before.states
    new = after.states | dict.fromkeys(after.find_checkboxes(assigned_keys, DONE), OPEN)
    old_open, new_open = count_texts(old, OPEN, BLOCKED), count_texts(new, OPEN, BLOCKED)
    missing = old_open - new_open
    finished = DONE, MANUAL, SKIPPED
    closed = missing & (count_texts(new, *finished) - count_texts(old, *finished))
    removed = missing - closed
    if (new_open - old_open).total() >= removed.total():
        return PlanChanges(list(closed), [], list(removed))
    return PlanChanges(list(closed), list(removed), [])


def can_reopen_task(blocked: Nodes, record: IterationRecord) -> bool:
    """Return whether a task's `blocked` checkboxes start with the marker that `record` wrote."""
    return bool(blocked and record.marker) and f"[{blocked[0].label}]".startswith(record.marker)


# === Rendering ====================================================================================

DECISION_TOOL = "loop_decision"
OUTPUT_FILE = "output.log"  # The whole output of the check or hook that last rejected the work.
MAX_CONTEXT_BYTES = 32 * KB
MAX_AGENT_NOTES_BYTES = 3 * KB
MAX_SUBJECT_LENGTH = 72
UNIT_SECONDS = frozendict(d=86400, h=3600, m=60, s=1)
ELLIPSIS = "\u2026"  # The source is ASCII, which Python compiles faster.
NUMBER = r"(?:\d++\.?\d*+|\.\d++)"
RESTORE_HINT = "run `git cherry-pick -n {}`, resolve any conflicts, and `git add` those files"
LINE_BREAK = r"\r\n?|\u2028"
BLANK_LINES = r"\n\s*\n"
PLACEHOLDER = r"{{(PLAN_FILE|TASK)}}"
SHELL_WORD = r"[\w./-]+"
FINAL_TRAILERS = r"\n(?:\n[\w-]+: .+)+$"
# Escape sequences, C0 and C1 controls, bidirectional overrides and lone surrogates.
UNPRINTABLE = (
    r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
MARKDOWN_SYNTAX = r"""(?xi)
      (?<!\S) (?P<code> \(? `[^`]+` [.,;:)]* ) (?!\S)
    | (?<!\S) (?P<link> \S*? (?: @\w | \#\d | :// | www\. ) \S* )  # GitHub ignores escapes here.
    | [][<>`*~\\&$\#] | (?<![^\W_])_ | _(?![^\W_])  # Not one underscore within a word.
"""
BUILD_FILE = r"""(?x) (?:^|/) (?:
      (?:GNU)?[Mm]akefile | [Jj]ustfile | Rakefile | CMakeLists\.txt | meson\.build | pom\.xml
    | package\.json | tsconfig[^/]*\.json | [^/]+\.config\.[cm]?[jt]s | \.(?:eslint|prettier)[^/]*
    | pyproject\.toml | setup\.(?:py|cfg) | (?:tox|pytest)\.ini | (?:conftest|noxfile)\.py
    | Cargo\.toml | go\.mod | build\.gradle[^/]* | \.pre-commit-config\.yaml | \.gitlab-ci\.yml
    | \.github/workflows/.+ | \.husky/.+ ) $
"""

# For each observation: what it is, and what the agent can do about it.
OBSERVATION_TEXTS = frozendict(
    wording=("the task's text changed", "Meet all of the new text."),
    loss=(
        "uncommitted changes of earlier work were lost",
        "Unless your task requires that, restore them. The command overwrites later edits of"
        " those files, so make yours again afterwards.",
    ),
    stash=("a new stash entry remains", "Restore what belongs to the work, then drop the entry."),
    ignored=(
        "git ignores new files, so they are not committed",
        "If the project needs them, change .gitignore so that it ignores them no longer.",
    ),
    processes=(
        "background processes end with the loop",
        "If the objective needs them, restart them with `env -u PILOOP_RUN`.",
    ),
)

PLAN_TEMPLATE = """\
Do one task of {{PLAN_FILE}}, unattended. That file lists the other tasks, for other sessions.

- Verify each requirement. Never narrow the task or weaken a test.
- If a check cannot pass without a later task, do that work too.
- piloop marks checkboxes done. You may add checkboxes or format the plan, but change no text.
- Stop processes by id only.

End by calling loop_decision:

- complete: the summary is a commit message in the repository's style, for the whole task.
- continue: work remains; say what.
- block: you lack a decision of the user's, or a prerequisite is blocked. Difficulty is no reason.
  The summary is your question, which the user answers later.
- fail: you cannot do it.

{{TASK}}
"""

GOAL_TEMPLATE = """\
Your objective:

{goal}

Continue from the current state, unattended; do not start over.
Stop processes by id only. Your background processes are terminated when the loop pauses or ends,
unless you start them with `env -u PILOOP_RUN`.
End by calling loop_decision:
- continue: the objective is not met yet. You will be prompted again.
- complete: the objective is met, and you verified it.
- fail: you observed a final, negative result.
- block: only the user can help. The summary is your question, which the user answers later.

This is iteration {iteration}; {remaining} more remain, and {time_left}. The time is {now}.
{pacing}"""

REVIEW_TEMPLATE = """\
You are a reviewer. Another session claims to have completed the work below. Its report is
unverified: read the changes and run what you need. Do not do the work or change any file.
1. Is each requirement met? A stub, a hard-coded result or an omitted part does not meet it.
2. Was a test deleted, skipped or weakened?
Ignore style. End by calling loop_decision:
- complete: each requirement is met, and no test was weakened.
- fail: otherwise. In the summary, tell the author what must change.

The work, as its author received it:"""


def sanitize_text(text: str) -> str:
    """Remove what a terminal would interpret, and what UTF-8 or an environment cannot contain."""
    if text.isprintable():
        return text
    return re.sub(UNPRINTABLE, "", re.sub(LINE_BREAK, "\n", text))


def shorten_text(text: str, width: int = 200) -> str:
    """Return `text` as one printable line of at most `width` characters."""
    line = " ".join(sanitize_text(text[: width + 4 * KB]).split())
    return line if len(line) <= width else line[: width - 1] + ELLIPSIS


def get_subject(summary: str) -> str:
    return shorten_text(summary.strip().partition("\n")[0])


def join_nonempty(separator: str, *texts: str) -> str:
    return separator.join(filter(None, texts))


def join_paragraphs(*paragraphs: str) -> str:
    return join_nonempty("\n\n", *paragraphs)


def add_label(label: str, text: str) -> str:
    """Return `text` after `label`. Like `format_list`, it returns "" if there is no content."""
    return label + text if text else ""


def format_list(title: str, items: Iterable[str]) -> str:
    return add_label(f"{title}\n- ", join_nonempty("\n- ", *items))


def format_items(items: Iterable[object], separator: str = ", ", limit: int = 20) -> str:
    texts = list(map(str, items))
    if len(texts) > limit:
        texts[limit:] = [f"and {len(texts) - limit} more"]
    return separator.join(shorten_text(text, KB) for text in texts)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_duration(seconds: float) -> str:
    """Return the two largest units of `seconds`, in the syntax of a duration option."""
    parts = []
    remainder = round(seconds)
    for unit, unit_seconds in UNIT_SECONDS.items():
        count, remainder = divmod(remainder, unit_seconds)
        if count:
            parts.append(f"{count}{unit}")
    return f"{round(seconds, 1):g}s" if seconds < 10 else "".join(parts[:2])


def sum_usage(records: Records) -> Usage:
    return Usage(
        sum(record.iterations for record in records),
        round(sum(record.seconds for record in records), 1),
        sum(record.tokens for record in records),
        round(sum(record.cost for record in records), 9),
    )


def format_usage(usage: Usage) -> str:
    iterations = format_count(usage.iterations, "iteration")
    tokens = f"{usage.tokens // 1000}k" if usage.tokens >= 10_000 else usage.tokens
    return f"{iterations}, {format_duration(usage.seconds)}, {tokens} tokens, ${usage.cost:.2f}"


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def list_enabled_flags(options: Options, trait: str) -> Words:
    return [format_flag(name) for name in list_options(trait) if getattr(options, name)]


def format_limit(name: str, value: float) -> str:
    text = format_duration(value) if name == "max_duration" else f"{round(value, 6):.15g}"
    return f"{format_flag(name)} {text}"


def format_limits(options: Options) -> str:
    return join_nonempty(
        ", ",
        format_count(options.max_iterations, "iteration"),
        format_duration(options.max_duration) if options.max_duration else "",
        f"{options.max_tokens} tokens" if options.max_tokens else "",
        f"${options.max_cost:.2f}" if options.max_cost else "no cost limit",
    )


def format_suspect_lines(plan: Plan) -> str:
    return add_label(
        "These lines are not read as checkboxes (a code fence, comment, heading or table, an"
        ' unknown marker, or no "- " before the marker): ',
        format_items(sorted({line + 1 for line in plan.suspect_lines})),
    )


def describe_reason(source: IterationRecord | IterationError) -> str:
    return join_nonempty(": ", source.reason, source.detail)


def describe_failure(source: IterationRecord | IterationError) -> str:
    """Return the reason with the output, which only the agent and `report --json` may get."""
    return join_nonempty(":\n", describe_reason(source), source.output)


def describe_observation(kind: Observation, facts: str = "") -> str:
    return join_nonempty(": ", OBSERVATION_TEXTS[kind][0], facts)


def render_observations(observations: Observations) -> str:
    items = [
        f"{describe_observation(kind, str(finding))}\n{OBSERVATION_TEXTS[kind][1]}"
        for kind, finding in observations.items()
    ]
    return format_list("piloop observed:", items)


def render_shared_context(plan: Plan, task: PlanNode) -> str:
    """Return the text that belongs to no task. It depends on `task` only if it is too large."""
    indexes = sorted(*node.lines for node in plan.shared_nodes)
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
        re.sub(BLANK_LINES, "\n\n", text).strip("\ufeff\n"),
        add_label("Omitted here; read if needed: ", omitted),
    )


def render_task(plan: Plan, task: PlanNode) -> str:
    """Return the value of {{TASK}}."""
    indexes = {*(node.lines if node.task else [node.line]) for node in task.list_path()[1:-1]}
    lines = [plan.lines[index] for index in sorted(indexes.union(task.outer_lines))]
    lines += ["Your task:\n", *plan.lines[task.line : task.end + 1]]
    return sanitize_text("".join(lines)).replace("\ufeff", "").rstrip()


def list_attempts(records: Records, plan: Plan, task: PlanNode) -> Records:
    return [
        item for item in records if item.key.text == task.text and plan.find_node(item.key) is task
    ]


def list_open_attempts(attempts: Records) -> Records:
    """Return the attempts since their task last ended."""
    return list(takewhile(lambda item: not item.is_closed, reversed(attempts)))[::-1]


def get_new_observations(attempts: Records) -> Observations:
    """Return the observations of the last attempt that the agent has not been told before."""
    reported = {*record.observations for record in attempts[:-1]} - {Observation.WORDING}
    return {kind: item for kind, item in attempts[-1].observations.items() if kind not in reported}


def list_agent_notes(records: Records) -> Lines:
    """Return the newest notes of the attempts whose work was accepted, oldest first."""
    notes: Lines = []
    budget = MAX_AGENT_NOTES_BYTES
    is_accepted = False
    for record in reversed(records):
        if record.is_closed:
            is_accepted = record.is_completed
        if record.note and is_accepted and budget > 0 and record.note not in notes:
            notes.insert(0, shorten_text(record.note, budget))
            budget -= len(notes[0].encode())
    return notes


def render_user_notes(records: Records, pending_notes: Lines) -> str:
    delivered = [*record.user_notes for record in records]
    return format_list("Notes from the user:", delivered + pending_notes)


def render_blocked_tasks(plan: Plan) -> str:
    texts = [task.text for task in plan.list_tasks(BLOCKED)]
    return add_label("These tasks are blocked: ", format_items(texts, "; "))


def render_rejection(record: IterationRecord) -> str:
    if record.outcome == Outcome.UNCONFIRMED:  # `render_observations` has the reason.
        return ""
    text = add_label("The last attempt was not accepted: ", describe_failure(record))
    if record.output and record.outcome != Outcome.ERROR and not record.marker:
        text += f"\nThe whole output is in .piloop/{OUTPUT_FILE}."
    return text


def render_attempts(attempts: Records) -> str:
    """Return the earlier questions and the last attempts, and the last rejection in full."""
    items = []
    for record in [record for record in attempts[:-3] if record.marker][-2:] + attempts[-3:]:
        lines = [add_label(f"Decision {record.decision}: ", shorten_text(record.summary, 2000))]
        if describe_reason(record) != describe_reason(attempts[-1]):
            lines.append(add_label("Not accepted: ", describe_reason(record)))
        if record.branch:
            hint = RESTORE_HINT.format(record.branch)
            lines.append(f"Its changes were rolled back. To restore them, {hint}.")
        items.append(join_nonempty("\n  ", *lines))
    return format_list("Previous attempts:", dict.fromkeys(items))


def render_metadata(state: LoopState, attempts: Records) -> str:
    """Return the facts that an iteration of a plan and of a goal both need."""
    options = state.options
    lines = [f"Time limit: {format_duration(options.iteration_timeout)}."]
    if options.commit:
        lines.append("piloop commits your work, with your summary as the message; wrap its lines.")
    elif state.work_tree.base.has_uncommitted_work:
        lines.append("Earlier work is uncommitted; keep it.")
    lines.append(add_label("This check must pass: ", options.check))
    if options.check == state.check.command and not any(item.output for item in attempts[-1:]):
        lines.append(add_label("It failed before this work began:\n", state.check.failure))
    return join_nonempty("\n", *lines)


def render_plan_prompt(
    state: LoopState, records: Records, template: str, plan: Plan, task: PlanNode
) -> str:
    values = {"PLAN_FILE": state.options.plan, "TASK": render_task(plan, task)}
    if "{{TASK}}" not in template:
        template += "\n{{TASK}}"
    attempts = list_attempts(records, plan, task)
    paragraphs = [
        re.sub(PLACEHOLDER, lambda match: values[match[1]], template).rstrip(),
        render_metadata(state, attempts),
        render_attempts(attempts),
    ]
    if attempts:
        last = attempts[-1]
        if not last.is_completed:
            paragraphs.append(render_rejection(last))
        elif plan.find_checkboxes(last.checkbox_keys, OPEN):
            paragraphs.append("The user reopened this task after it was done: improve the result.")
        if not last.is_closed:  # An older restore command would overwrite later tasks.
            paragraphs.append(render_observations(last.observations))
    unfinished_files = format_items(
        *record.files
        for record in records
        if record.marker
        and not state.options.commit
        and plan.find_checkboxes(record.checkbox_keys, BLOCKED)
    )
    return join_paragraphs(
        *paragraphs,
        render_plan_warning(state.record),
        render_blocked_tasks(plan),
        add_label("They left unfinished changes in: ", unfinished_files),
        format_list("Notes from completed tasks:", list_agent_notes(records)),
        render_user_notes(records, state.pending_notes),
    )


def render_plan_warning(record: IterationRecord) -> str:
    if record.plan_restored:
        return "The last attempt removed or changed parts of the plan, and piloop restored them."
    return ""


def render_repair_prompt(attempts: Records, new_task_text: str) -> str:
    """Return the message that continues the session of the last attempt."""
    return join_paragraphs(
        render_rejection(attempts[-1]),
        render_observations(get_new_observations(attempts)),
        add_label("The task now reads:\n", new_task_text),
        render_plan_warning(attempts[-1]),
        "Continue, then call loop_decision again. The summary must still cover the whole task.",
    )


def render_goal_prompt(state: LoopState, records: Records, now: float) -> str:
    options = state.options
    time_left = format_duration(max(0, state.started_at + options.max_duration - now))
    pacing = "Pacing: with continue, set delay_seconds to the time until your next iteration."
    if options.every:
        pacing = f"Pacing: piloop waits {format_duration(options.every)} between iterations."
    instructions = GOAL_TEMPLATE.format(
        goal=options.goal,
        iteration=state.totals.iterations + 1,
        remaining=options.max_iterations - state.totals.iterations - 1,
        time_left=f"{time_left} until the deadline" if options.max_duration else "no deadline",
        now=strftime("%Y-%m-%d %H:%M:%S %z", localtime(now)),
        pacing=pacing,
    )
    return join_paragraphs(
        instructions,
        render_metadata(state, records),
        render_rejection(state.record),
        render_observations(get_new_observations(records or [state.record])),
    )


def render_review_prompt(work: str, attempts: Records, check: str, diff_command: str) -> str:
    rejections = [describe_reason(item) for item in attempts if item.outcome == Outcome.REJECTED]
    return join_paragraphs(
        REVIEW_TEMPLATE,
        work,
        f"The author's summary: {attempts[-1].summary}",
        f"The author's evidence: {attempts[-1].evidence}",
        add_label("This check has passed, so do not run it again: ", check),
        format_list("Previous rejections of this work:", rejections[-5:]),
        add_label("This command shows all changes: ", diff_command),
    )


def render_commit_message(summary: str, task: str = "") -> str:
    """Return `summary` with a `Task:` trailer. The body repeats a first line that is too long."""
    first_line, _, body = sanitize_text(summary).strip().partition("\n")
    lines = textwrap.wrap(first_line, MAX_SUBJECT_LENGTH, break_on_hyphens=False) or ["(empty)"]
    overflow = "\n".join(lines) if len(lines) > 1 else ""
    message = join_paragraphs(lines[0], overflow, body.strip("\n"))
    # The trailer is folded, because a `commit-msg` hook may limit the length of every line.
    trailer = add_label("Task: ", shorten_text(task, 300))
    trailer = textwrap.fill(trailer, subsequent_indent=" ", break_on_hyphens=False)
    separator = "\n" if re.search(FINAL_TRAILERS, message) else "\n\n"
    return join_nonempty(separator, message, trailer) + "\n"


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
        "session": state.record.session or None,
        "counters": {
            "iterations": state.totals.iterations,
            "max_iterations": state.options.max_iterations,
            "tokens": state.totals.tokens,
            "cost": round(state.totals.cost, 6),
            "elapsed_seconds": round(state.totals.seconds, 1),
            "tasks_done": None if goal else state.tasks_done,
            "tasks_total": None if goal else state.tasks_total,
        },
        "started_at": state.started_at,
        "task": shorten_text(state.record.task) if has_task else None,
        "next_iteration_at": state.next_iteration_at if exit.status == Status.WAITING else None,
    }


def get_block_reason(checkbox: PlanNode) -> str:
    reason = re.sub(MARKER_KEYWORD, "", checkbox.label).strip()
    return re.sub(rf"\\({INLINE_MARKUP})", r"\1", reason)


def describe_blocked_task(text: str, checkbox: PlanNode) -> str:
    name = f"line {checkbox.line + 1}, {shorten_text(text, 80)}"
    return join_nonempty(": ", name, shorten_text(get_block_reason(checkbox), 300))


def render_status(state: LoopState) -> list[LogLine]:
    """Return the kind and text of each line that states the loop's status."""
    exit = state.exit
    headline = shorten_text(exit.summary or state.record.task or "starting", 1000)
    if state.is_running and state.tasks_total:
        headline = f"{state.tasks_done}/{state.tasks_total} done, {headline}"
    lines = [("warn", f"note not delivered: {note}") for note in state.pending_notes]
    lines += [("warn", line) for warning in exit.warnings for line in warning.splitlines()]
    lines += [("backup", line) for line in exit.backups]
    # Otherwise `exit.evidence` lists the blocked tasks.
    if exit.cause or exit.status not in (Status.BLOCKED, Status.STALLED):
        lines += [("blocked", line) for line in state.blocked_tasks]
    lines.append((exit.status.upper(), f"{headline} | {format_usage(state.totals)}"))
    details = list(filter(None, exit.evidence.splitlines()))
    return lines + [("detail", f"({exit.origin}) {line}") for line in details[:100]]


def render_steer_command(program: str, answer_prefix: str) -> str:
    return f"{program} steer {shlex.quote(answer_prefix + 'YOUR ANSWER')}"


def list_next_commands(state: LoopState, program: str) -> Lines:
    """Return the shell commands that, in order, resolve the status and resume the loop."""
    exit = state.exit
    if state.has_ended:
        return []
    if state.is_running:
        return [f"{program} status --follow"]
    words = [program, "resume", exit.resume_options]
    for status, name, used in state.list_reached_limits():
        limit = float(f"{2 * used:.2g}")  # Two significant digits.
        if status == Status.DURATION_LIMIT:  # It keeps running in the pause, so a day is added.
            limit = (used // 3600 + 24) * 3600
        words.append(format_limit(name, limit))
    if state.is_detached:
        words.append("--detach")
    answers = [render_steer_command(program, prefix) for prefix in exit.answer_prefixes]
    resume = join_nonempty(" ", *words)
    return [*answers[:-1], join_nonempty(" && ", exit.repair_command, *answers[-1:], resume)]


def escape_markdown(text: str, width: int = 600) -> str:
    """Return `text` for use within a line. A link or a mention becomes inline code."""

    def escape_match(match: re.Match[str]) -> str:
        if match["link"]:
            return "`" + match[0].replace("`", "'") + "`"
        return match["code"] or "\\" + match[0]

    return re.sub(MARKDOWN_SYNTAX, escape_match, shorten_text(text, width))


def render_code_block(title: str, text: str) -> str:
    return add_label(f"{title}\n\n", textwrap.indent(sanitize_text(text).strip(), "    "))


def get_last_nonempty(texts: Iterable[str]) -> str:
    return next(filter(None, reversed(list(texts))), "")


class TaskResult:
    """The result of one task, or of a goal, summed over its attempts."""

    def __init__(self, text: str, state: str, records: Records, blocked: Nodes):
        self.text = text
        self.state = state
        self.records = records
        self.blocked_checkboxes = blocked
        self.last = records[-1] if records else IterationRecord()
        self.summary = get_last_nonempty(record.summary for record in records)
        self.evidence = get_last_nonempty(record.evidence for record in records)
        self.commit = get_last_nonempty(record.commit for record in records)
        self.branch = get_last_nonempty(record.branch for record in records)
        self.is_question = self.last.outcome == Outcome.BLOCKED
        if blocked and not self.is_question:
            self.summary = get_block_reason(blocked[0])
            self.evidence = get_last_nonempty(map(describe_failure, records))
        self.can_reopen = can_reopen_task(blocked, self.last)
        self.name = shorten_text(text, 100)  # For an answer: all tasks get each note.
        if records and not self.last.key.is_unique:
            self.name = f"{self.last.key.scope.split(' > ')[-1]}, {self.name}"
        accepted = [item for item in records if item.commit or item.is_completed]
        self.files = list(dict.fromkeys(*record.files for record in [*accepted, self.last]))

    def build_json(self, has_repository: bool) -> Json:
        return {
            "task": self.text,
            "state": self.state,
            **vars(sum_usage(self.records)),
            "summary": self.summary or None,
            "evidence": self.evidence or None,
            "refusals": [
                describe_failure(item) for item in self.records if item.outcome in REFUSALS
            ],
            "commit": self.commit or None,
            "files": self.files if has_repository else None,
            "branch": self.branch or None,
            "sessions": list(dict.fromkeys(*record.sessions for record in self.records)),
        }

    def render_blocked_task(self, program: str) -> str:
        paragraphs = [f"### {escape_markdown(self.text, 200)}"]
        if self.is_question:
            paragraphs += [
                render_code_block("Question:", self.summary),
                render_code_block("Evidence:", self.evidence),
            ]
        else:  # The output of a check and the agent's command lines may contain secrets.
            file = add_label("Its last failure is in ", self.last.failure_path)
            reason = join_nonempty("\n", self.summary, file)
            paragraphs.append(render_code_block("Reason:", reason))
        if self.branch:
            paragraphs.append(f"To restore its changes, {RESTORE_HINT.format(self.branch)}.")
        if self.can_reopen:
            command = render_steer_command(program, f"{self.name}: ")
            title = "To answer:" if self.is_question else "To give a hint:"
            paragraphs.append(render_code_block(title, command))
        elif self.blocked_checkboxes:
            paragraphs.append(
                f"To run it, edit line {self.blocked_checkboxes[0].line + 1} of the plan: change"
                " the marker to `[ ]`, and write any answer on an indented line below."
            )
        return join_paragraphs(*paragraphs)

    def render_warnings(self, state: LoopState) -> str:
        options = state.options
        warnings = []
        if self.last.is_completed:
            check_words = map(normpath, re.findall(SHELL_WORD, options.check))
            check_files = [word for word in check_words if word in self.files]
            build_files = [path for path in self.files if re.search(BUILD_FILE, path)]
            warnings += [
                add_label("changed a file that --check names: ", format_items(check_files)),
                add_label("changed a build file: ", format_items(build_files)),
            ]
            if state.has_repository and not self.last.files and not options.goal:
                warnings.append("changed no file")
        if self.state not in (DONE, BLOCKED):
            warnings.append(add_label("has rolled-back changes on ", self.branch))
        if (options.check or options.review) and self.last.had_no_verifier:
            warnings.append("was done while neither a check nor a review was enabled")
        for kind, finding in self.last.observations.items():
            is_private = kind == Observation.PROCESSES  # A command line may contain a secret.
            warnings.append(describe_observation(kind, "" if is_private else finding.facts))
        warnings += dict.fromkeys(*record.warnings for record in self.records)
        label = f"**{self.state}** {escape_markdown(self.text, 100)}: "
        return add_label(label, join_nonempty("; ", *map(escape_markdown, warnings)))

    def render_item(self) -> str:
        item = f"**{self.state}** {escape_markdown(self.text, 200)}"
        if self.records:
            usage = format_usage(sum_usage(self.records))
            commits = format_items(
                (item.commit[:7] for item in self.records if item.commit), limit=3
            )
            item += f" ({join_nonempty(', ', commits, usage)})"
            item += add_label(": ", escape_markdown(format_items(self.files)))
        for switch in dict.fromkeys(*record.model_switches for record in self.records):
            item += f"; {escape_markdown(switch)}"
        if self.state != BLOCKED:
            item += add_label("\n  - Summary: ", escape_markdown(get_subject(self.summary)))
        return item


def list_task_results(state: LoopState, records: Records, plan: Plan) -> list[TaskResult]:
    """Return a result for each task of `plan`, then for each task that was removed from it."""
    if state.options.goal:
        states = {Status.COMPLETED: DONE, Status.BLOCKED: BLOCKED, Status.FAILED: "failed"}
        return [TaskResult(state.options.goal, states.get(state.exit.status, OPEN), records, [])]
    attempts: dict[PlanNode | str, Records] = {}
    for record in records:
        attempts.setdefault(plan.find_task(record.key) or record.task, []).append(record)
    results = [
        TaskResult(
            task.text,
            plan.get_task_state(task),
            attempts.pop(task, []),
            plan.list_checkboxes(BLOCKED, task),
        )
        for task in plan.tasks
    ]
    for group in attempts.values():  # Only the totals of format 1 have no key.
        task_state = "removed" if group[0].key.text else "unknown"
        results.append(TaskResult(group[0].task, task_state, group, []))
    return results


def render_overview(state: LoopState, records: Records) -> str:
    options = state.options
    items = [
        f"Objective: {escape_markdown(options.goal or options.plan)}",
        f"Outcome: {escape_markdown(state.exit.summary or state.exit.status)}",
        f"Totals: {format_usage(state.totals)}",
    ]
    if commit := get_last_nonempty(record.commit for record in records):
        items.append(f"Commits: `{state.commits.start_commit[:12]}..{commit[:12]}`")
    check = f"the check ({escape_markdown(options.check)})" if options.check else ""
    verifiers = join_nonempty(" and ", check, "a review" if options.review else "")
    items.append(f"Verified by: {verifiers or 'neither a check nor a review; only the agent'}")
    return format_list(f"# piloop report: {state.exit.status}\n", items)


def render_goal_iteration(number: int, record: IterationRecord) -> str:
    outcome = "failed" if record.decision == DecisionKind.FAIL else record.outcome
    title = join_nonempty(" ", f"Iteration {number}, {outcome}", record.commit[:7])
    return f"{title}: {escape_markdown(record.summary or record.reason)}"


def render_report(state: LoopState, records: Records, plan: Plan, program: str) -> str:
    results = list_task_results(state, records, plan)
    numbered = [item for item in enumerate(records, 1) if not item[1].is_active]
    blocked = [result.render_blocked_task(program) for result in results if result.state == BLOCKED]
    warnings = [result.render_warnings(state) for result in results if result.records]
    notes = [
        add_label(f"Iteration {number}: ", escape_markdown(record.note, MAX_TEXT_BYTES))
        for number, record in numbered
    ]
    recent = numbered[-20:] if state.options.goal else []
    report = join_paragraphs(
        render_overview(state, records),
        render_code_block("Details:", state.exit.evidence if state.exit.cause else ""),
        render_code_block("Warnings:", "\n".join(state.exit.warnings)),
        render_code_block("To continue:", "\n".join(list_next_commands(state, program))),
        add_label("## Blocked\n\n", join_paragraphs(*blocked)),
        format_list("## Inspect first\n", warnings),
        format_list("## Tasks\n", map(TaskResult.render_item, results)),
        format_list("## Recent iterations\n", starmap(render_goal_iteration, recent)),
        format_list("## The agent's notes\n", notes),
    )
    return report + "\n"


# === Policy =======================================================================================

MAX_BACKOFF_SECONDS = 900
MAX_CONSECUTIVE_ERRORS = 3
MAX_REPEATED_CALLS = 12
MAX_QUESTIONS = 5
MAX_REMINDERS = 5
ATTEMPTS_PER_STALL = 4
SAME_SESSION_RETRIES = Retry.CONFIRMATION, Retry.REPAIR
STALLS = (
    Outcome.REJECTED,
    Outcome.IDLE,
    Outcome.NO_DECISION,
    Outcome.TIMEOUT,
    Outcome.REPETITION,
    Outcome.BAD_REQUEST,
    Outcome.CRASHED,
)
COUNTED_OUTCOMES = *STALLS, Outcome.CONTINUED, Outcome.UNCONFIRMED
PAUSE_SUMMARIES = frozendict(
    files="The agent's git command discarded uncommitted changes of earlier work. Restore them with"
    " the command in the details, which overwrites later edits, or resume to accept the loss.",
    commits="A blocked task was not rolled back completely. Revert the rest, then resume.",
    plan="Open tasks were closed or removed during an iteration, without verification. Reopen"
    " them, or resume to accept the changes.",
)


class ErrorCategory(StrEnum):
    TRANSIENT = "transient"
    ACCOUNT = "account"
    REQUEST = "request"
    UNKNOWN = "unknown"


TRANSIENT, ACCOUNT, REQUEST, UNKNOWN = ErrorCategory

MAX_RETRIES = frozendict(account=2, request=0)  # The other categories have a time limit.


class ProviderError(NamedTuple):
    category: ErrorCategory
    delay: float  # The seconds that the message states, or 0.
    message: str


REFUSAL = r"(?i)content.filter|refusal|refused to|prohibited.content|safety|recitation|blocklist"
# Each row is a category, a pattern for the HTTP status and a pattern for the message. The first
# row that matches both applies.
PROVIDER_ERROR_RULES = (
    (TRANSIENT, r".*", r"will reset|\bresets\b|\breset (at|after|in)\b|resets_in"),
    (
        ACCOUNT,
        r".*",
        r"insufficient.(quota|balance|credit|funds)|credit balance|extra usage|spend(ing)? limit"
        r"|out of (credit|budget)|invalid.(grant|x-api-key|api.key)|(no|incorrect) api.key"
        r"|api.key (not valid|expired)|authentication_error|(token|login).{0,40} expired"
        r"|expiredtoken|(sign|log).?in again|no access to|not configured|requires --\w"
        r"|model.(is.)?not.(found|supported)|(unknown|unsupported).model|no model selected"
        r"|account is not active|not available on .{0,40}plan|subscription_sharing_\w+_usage_limit",
    ),
    # No retry of these can succeed, but the requests of other tasks can.
    (REQUEST, r"4..|", r"request too large|tokens must be reduced|support image"),
    (TRANSIENT, r"5..|408|429", r""),
    (TRANSIENT, r"40[03]|", r"rate.?limit|usage.limit|too many requests|throttl"),
    (ACCOUNT, r"40[1-4]", r""),
    (ACCOUNT, r"400", r"refresh failed"),
    (ACCOUNT, r"", r"access.?denied|unauthorized|token.{0,40} invalid|invalid model"),
    (REQUEST, r"4..", r""),
    (REQUEST, r"", REFUSAL),
    (
        TRANSIENT,
        r"",
        r"fetch failed|conn(ect|reset)|timed? ?out|terminated|socket|network|side closed|overload"
        r"|unavailable|gateway|(server|returned).error|quota|limit reached|demand|can retry"
        r"|request to \S+ failed|malformed_response|cannot read properties",
    ),
    (REQUEST, r"", r"context.(overflow|length|window)|prompt is too long"),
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
VARYING_NUMBER = r"(?<!\d)\d++(?:(?:[.:]\d+)+| ?ms\b)"  # A decimal fraction or a clock time.
SLEEP_COMMAND = r"\bsleep\b"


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


def classify_provider_error(message: str, now: float, is_retryable: bool = False) -> ProviderError:
    """`is_retryable` is pi's own assessment."""
    text = message[: 4 * KB].lower().strip()
    status_match = re.search(HTTP_STATUS, text)
    status = status_match[1] if status_match else ""
    delay = max(0, parse_retry_delay(text, now))
    category = TRANSIENT if delay or is_retryable else UNKNOWN
    for rule_category, status_pattern, message_pattern in PROVIDER_ERROR_RULES:
        if re.fullmatch(status_pattern, status) and re.search(message_pattern, text):
            category = rule_category
            break
    return ProviderError(category, delay if category == TRANSIENT else 0, message)


def get_retry_delay(
    error: ProviderError, failure_count: int, elapsed: float, limit: float
) -> float:
    """Return the delay before the next retry, or infinity. `limit` is `--provider-wait`."""
    if error.category == UNKNOWN:
        limit = min(limit, MAX_BACKOFF_SECONDS)
    remaining = limit - elapsed
    if error.delay >= remaining or failure_count > MAX_RETRIES.get(error.category, inf):
        return inf
    # A provider that keeps stating a short delay is also subject to the backoff.
    backoff = get_backoff_seconds(failure_count - 1 if error.delay else failure_count)
    return min(max(error.delay, backoff), remaining)


def build_provider_failure(error: ProviderError) -> Exception:
    """Return what to raise for an error that is not retried."""
    if error.category == ACCOUNT:
        summary = "The provider reported an account error. Check the key, login, credit and model."
    elif error.category == TRANSIENT:
        summary = "The provider is unavailable for longer than --provider-wait allows."
    else:
        detail = shorten_text(error.message, 500)
        return IterationError(Outcome.BAD_REQUEST, "the provider rejected the request", detail)
    return LoopExit(Status.AGENT_ERROR, summary, error.message)


def is_escalated(attempts: Records) -> bool:
    return any(record.retry == Retry.ESCALATION for record in attempts)


def choose_retry(attempts: Records, run_count: int, options: Options, has_session: bool) -> Retry:
    """Return what follows a task's open `attempts`, from the cheapest retry to a block.

    The last `run_count` attempts were made since the start or resume. `has_session` is whether the
    session of the last one can continue.
    """
    if not attempts:
        return Retry.NEW_SESSION
    last = attempts[-1]
    counted: list[Outcome] = []
    for record in attempts[len(attempts) - run_count :]:
        if record.retry == Retry.ESCALATION:
            counted.clear()
        if record.outcome in COUNTED_OUTCOMES:
            counted.append(record.outcome)
    stall_count = max(sum(map(counted.count, STALLS)), len(counted) // ATTEMPTS_PER_STALL)
    is_exhausted = last.outcome in COUNTED_OUTCOMES and 0 < options.max_stalls <= stall_count
    session = takewhile(lambda item: item.retry in SAME_SESSION_RETRIES, reversed(attempts))
    if has_session and not is_exhausted:
        if last.outcome == Outcome.UNCONFIRMED:
            return Retry.CONFIRMATION
        was_repaired = any(record.retry == Retry.REPAIR for record in session)
        if last.outcome in (Outcome.REJECTED, Outcome.TIMEOUT) and not was_repaired:
            return Retry.REPAIR
    has_failed = is_exhausted or last.outcome in STALLS or last.decision == DecisionKind.FAIL
    if has_failed and options.fallback_model and not is_escalated(attempts):
        return Retry.ESCALATION
    return Retry.BLOCK if is_exhausted or last.outcome == Outcome.BLOCKED else Retry.NEW_SESSION


def describe_stall(record: IterationRecord) -> str:
    return record.reason or "the agent did not finish"


def build_blocked_marker(record: IterationRecord, attempt_count: int) -> str:
    if record.outcome == Outcome.BLOCKED:
        text = shorten_text(record.summary, 300).translate(str.maketrans("[]", "()"))
        reason = re.sub(INLINE_MARKUP, r"\\\g<0>", text)  # A formatter would rewrite it.
    else:
        attempts = format_count(attempt_count, "attempt")
        reason = f"auto-blocked after {attempts}; {describe_stall(record)}"
    return f"[BLOCKED: {reason}]"


def is_auto_block(record: IterationRecord) -> bool:
    return bool(record.marker) and record.outcome != Outcome.BLOCKED


def has_consecutive_blocks(records: Records) -> bool:
    """Return whether the last five tasks were blocked, or the last three auto-blocked."""
    ended = [item for item in records if item.marker or item.is_completed]
    block_count = sum(bool(item.marker) for item in ended[-5:])
    return block_count == 5 or sum(map(is_auto_block, ended[-3:])) == 3


def parse_decision(arguments: Json, needs_work: bool, needs_delay: bool) -> Decision:
    """Raise ValueError for an invalid call of the decision tool. pi has checked the schema."""
    kind = DecisionKind(arguments["decision"])
    decision = Decision(
        kind,
        arguments["summary"],
        arguments.get("evidence", ""),
        float(arguments.get("delay_seconds", 0)),
        arguments.get("note", ""),
    )
    if not decision.summary.strip():
        raise ValueError("summary must not be empty")
    if kind != DecisionKind.CONTINUE and not decision.evidence.strip():
        raise ValueError(f"{kind} requires evidence")
    if kind == DecisionKind.CONTINUE and needs_delay and "delay_seconds" not in arguments:
        raise ValueError("continue requires delay_seconds")
    if kind == DecisionKind.COMPLETE and needs_work:
        raise ValueError("complete is invalid before any other tool call; verify the work first")
    return decision


def answer_dialog(policy: str, method: str, choices: Lines) -> Json:
    if policy != "cancel" and method == "confirm":
        return {"confirmed": policy == "allow"}
    for choice in choices:
        text = shorten_text(choice)
        if re.prefixmatch(DIALOG_OPTIONS[policy], text) and not re.search(PERMANENT_OPTION, text):
            return {"value": choice}
    return {"cancelled": True}


class RepetitionDetector:
    """Counts consecutive tool calls that repeat an earlier call and its result."""

    repeat_count = 0

    def __init__(self) -> None:
        self.edits: set[int] = set()
        self.other_calls: set[int] = set()  # Since the last edit that was not a repeat.

    def add_call(self, tool: str, call: str, result: str, seconds: float, is_error: bool) -> int:
        """Record a finished call, and return the number of consecutive repeats."""
        if is_error and tool != "bash":  # Shell commands that fail differently are normal work.
            call = result = ""
        is_edit = tool in ("edit", "write") and not is_error
        signature = hash((tool, call, re.sub(VARYING_NUMBER, "", result[-16 * KB :])))
        signatures = self.edits if is_edit else self.other_calls
        is_polling = not is_edit and (seconds > 10 or re.search(SLEEP_COMMAND, call))
        self.repeat_count += 1
        if is_polling or signature not in signatures:
            self.repeat_count = 0
            if is_edit:
                self.other_calls.clear()
        signatures.add(signature)
        return self.repeat_count


def build_plan_exit(state: LoopState, records: Records, plan: Plan, reason: str = "") -> LoopExit:
    """Return the exit of a plan loop that has no task to run, or that pauses for `reason`."""
    summary = "{}/{} done".format(*plan.count_progress())
    results = list_task_results(state, records, plan)
    blocked = [result for result in results if result.state == BLOCKED]
    if not blocked and not reason:
        lines = [
            f"{item.state}: {item.text}" for item in results if item.state in (MANUAL, SKIPPED)
        ]
        return LoopExit(
            Status.COMPLETED, summary, format_items(lines, "\n") or "Every task is done."
        )
    exit = LoopExit(Status.BLOCKED)
    lines = []
    for result in blocked:
        hint = "" if result.can_reopen else " (to run it, edit its marker)"
        lines.append(describe_blocked_task(result.text, result.blocked_checkboxes[0]) + hint)
        if result.is_question or not result.can_reopen:  # piloop did not write this reason.
            exit.origin = Origin.AGENT
    exit.evidence = format_items(lines, "\n")
    retryable = [result for result in blocked if result.can_reopen]
    questions = [result for result in retryable if result.is_question][:MAX_QUESTIONS]
    headline = join_nonempty(". Question: ", reason, *(item.summary for item in questions[:1]))
    exit.summary = join_nonempty(": ", f"{summary}, {len(blocked)} blocked", headline)
    exit.answer_prefixes = [f"{result.name}: " for result in questions]
    # `resume` reopens what was answered. After a repair of the check, all tasks can be retried.
    is_check_unusable = state.options.check and not state.check.passed
    if retryable and not questions and (is_check_unusable or not reason):
        exit.resume_options = "--retry-blocked"
    return exit


def list_answered_tasks(results: list[TaskResult], notes: Lines, exit: LoopExit) -> Lines:
    """Return the blocked tasks that `notes` name, or else those whose questions `exit` printed."""
    names = [re.escape(result.name) for result in results if result.state == BLOCKED]
    names.sort(reverse=True)  # A name must match before any name that is its prefix.
    named = re.findall(rf"(?<!\w)(?:{'|'.join(names)})(?!\w)", "\n".join(notes))
    return named or [prefix.removesuffix(": ") for prefix in exit.answer_prefixes if notes]


# === Persistence ==================================================================================

STATE_DIRECTORY = ".piloop"  # A Path would make `status` import pathlib.
STATE_FILE = "state.json"
STARTING_FILE = "starting.json"  # The state during start-up validation, for `status` only.
RECORDS_FILE = "records.jsonl"
HISTORY_FILE = "history.jsonl"
PLAN_COPY_FILE = "plan.md"  # The version of the plan that the last record refers to.
PROMPT_COPY_FILE = "prompt.md"
IGNORED_FILE = "ignored"  # What git has ignored during this loop.
PLAN_COPY_HINT = "The last copy of the plan is .piloop/plan.md."
LOG_PATH = ".piloop/log"


def read_text(path: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the UTF-8 contents of a file, or of stdin for "-"."""
    name = "Standard input" if path == "-" else path
    if path != "-" and not isfile(path):
        raise UsageError(f"{name} does not exist, or is not a regular file.")
    try:
        with open(os.dup(0) if path == "-" else path, "rb") as file:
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
    if isfile(path):  # Opening a FIFO would block.
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return fsdecode(file.read(max_bytes))
    return ""


def get_file_size(path: str | Path) -> int:
    with suppress(OSError):
        return os.lstat(path).st_size
    return 0


def remove_file(path: str | Path) -> None:
    Path(path).unlink(missing_ok=True)


def write_text(path: str | Path, text: str, mode: str, sync: bool = True) -> None:
    """Write to a file. A new one gets the mode 0600."""
    with open(path, mode, opener=partial(os.open, mode=0o600)) as file:
        file.write(fsencode(text))
        if sync:
            file.truncate()
            os.fsync(file.fileno())


def write_atomically(path: Path, text: str, expected_text: str | None = None) -> bool:
    """Replace a file durably. Return False if it no longer contains `expected_text`."""
    temporary_path = path.with_name(f".{path.name[:50]}.piloop-tmp")
    try:
        remove_file(temporary_path)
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
        remove_file(temporary_path)
    directory = os.open(path.parent, O_RDONLY)
    with suppress(OSError):  # Some file systems cannot sync a directory.
        os.fsync(directory)
    os.close(directory)
    return True


def try_lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        return True
    return False


def get_path_hash() -> str:
    return f"{zlib.crc32(os.getcwdb()):x}"


def serialize(value: object) -> str:
    return dumps(value, default=vars) + "\n"


def deserialize[T](kind: type[T], data: Any) -> T:
    """Convert the JSON value `data` to `kind`. A missing key keeps its default."""
    value = data
    if is_dataclass(kind):
        types: Json = {item.name: item.type for item in fields(kind) if item.name in data}
        value = kind(**{name: deserialize(types[name], data[name]) for name in types})
    elif get_origin(kind) is list:
        value = [deserialize(get_args(kind)[0], item) for item in data]
    elif get_origin(kind) is dict:
        key_type, item_type = get_args(kind)
        value = {key_type(key): deserialize(item_type, item) for key, item in data.items()}
    elif kind in (TaskKey, Model, Finding):
        value = kind(*data)
    elif not get_origin(kind):  # A union needs no conversion.
        value = cast(Callable[[object], object], kind)(data)
        if value != data:
            raise ValueError(f"{data!r} is not of type {kind.__name__}")
    return cast(T, value)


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
        return {"key": TaskKey(text, is_unique=True)}
    return {"key": plan.get_key(candidates[0]), "checkbox_keys": plan.list_open_keys(candidates[0])}


def build_format_1_records(old: Json, plan: Plan) -> list[Json]:
    """Return records of format 3 for a state that has only totals and the last summaries."""
    goal = old["options"]["goal"]
    handover = old["handover"]
    last_summary = get_last_nonempty(handover["summaries"])
    totals = old["counters"] | {
        "task": goal or "(iterations from before records were kept)",
        "outcome": "continued",
        "summary": "\n".join(handover["summaries"]),
        "seconds": old["seconds_worked"],
        "sessions": [old["session"]] if old["session"] else [],
        "is_closed": True,
    }
    was_continued = last_summary.startswith("continue: ")
    if not (plan.text or handover["cut_off"] or handover["failure"] or was_continued):
        return [totals]
    claimed = [node for node in plan.states if node.line + 1 == old["claim"]["line"]]
    unfinished = {
        "task": goal or old["task"],
        "reason": "the attempt ended unfinished",
        "output": join_nonempty("\n", last_summary, handover["failure"]),
        "is_finalized": not claimed,
    }
    return [totals, unfinished | build_migrated_keys(plan, old["task"], claimed)]


def list_format_2_notes(old: Json) -> Lines:
    return [join_nonempty(": ", note["task"], note["text"]) for note in old["notes"]]


def migrate_format_2_record(old: Json, plan: Plan) -> Json:
    """Return a record of format 3. `plan` is the copy that its key refers to."""
    if "result" not in old:  # A crash followed the write of the migrated records.
        return old
    result = old["result"]
    kind = result["kind"]
    decision = result["decision"]
    outcome = FORMAT_2_OUTCOMES.get(decision["verdict"] if kind == "decided" else kind, "error")
    error = join_nonempty(": ", "" if kind == "decided" else kind, result["detail"])
    reason, _, output = (old["refusal"]["reason"] or error).partition(":\n")
    if outcome == "completed" and old["step"] != "finish":
        outcome = "rejected" if reason else "interrupted"
    record: Json = old | decision
    record["key"] = TaskKey()
    # The key is the headings, the parent, the text, and "#N" for the Nth duplicate.
    path, _, number = old["key"].rpartition("#")
    if path:
        matches = [
            node
            for node in reversed(plan.nodes_by_text.get(old["task"], []))
            if all(ancestor.text[:100] in path for ancestor in node.list_path())
        ]
        record |= build_migrated_keys(plan, old["task"], matches[int(number) - 1 :])
    exclusions = [f"{path} was excluded" for path in old["left_out"]]
    return record | {
        "outcome": outcome,
        "decision": decision["verdict"],
        "reason": reason,
        "output": output,
        "user_notes": list_format_2_notes(old),
        "plan_restored": bool(old["mends"]),
        "warnings": old["mends"] + old["unverified"] + exclusions,
        "marker": "[BLOCKED" if old["over"] and old["step"] in ("block", "set aside") else "",
        "is_finalized": old["over"],
        "is_closed": old["closed"],
    }


def migrate_to_format_3(state: Json, records: list[Json], plan_text: str) -> None:
    """Convert the state and all records of a loop of format 1 or 2, in place."""
    if state["version"] == 1 or state["record"]["any_box"]:
        state["options"]["unit"] = "box"
    plan = Plan(plan_text, state["options"]["unit"])
    state |= state["counters"] | {
        "exit": state["halt"],
        "started_at": state["started"],
        "elapsed_seconds": state["elapsed"],
        "next_iteration_at": state["wake_at"],
        "pending_notes": state["notes"],
    }
    if state["version"] == 1:
        records[:] = build_format_1_records(state, plan)
        return
    records[:] = [migrate_format_2_record(record, plan) for record in records]
    commits = [record["commit"] for record in records if record["commit"]]
    baseline = state["baseline"]
    state |= {
        "is_detached": state["detached"],
        "pending_notes": list_format_2_notes(state),
        "pending_pauses": {"plan": [*record.get("unverified", []) for record in records]},
        "check": baseline | {"passed": not baseline["failure"] and not baseline["task"]},
        "git": {
            "start_commit": commits[0][:11] + "~" if commits else state["base"]["head"],
            "branch": state["branch"],
            "base_commit": state["base"]["head"],
            "base_tree": state["base"]["tree"] or state["review_base"],
            "pause_commit": state["left"]["head"],
            "pause_tree": state["left"]["tree"],
            "agent_staged": state["left"]["left_out"],
        },
    }
    if any(record["marker"] for record in records):
        state["exit"]["resume_options"] = "--retry-blocked"


def migrate_format_3_record(record: Json) -> None:
    if "phase" in record:  # A crash followed the write of the migrated records.
        return
    if record.get("outcome") == "running":
        record["outcome"] = Outcome.INTERRUPTED
    elif record.get("outcome") == "processes_running":
        record["outcome"] = Outcome.UNCONFIRMED
        record["observations"] = {"processes": [record["output"]]}
    if record.get("is_closed"):
        record["phase"] = CLOSED
    elif record["is_finalized"]:
        record["phase"] = FINALIZED
    elif record.get("is_verified") or record.get("commit_parent"):
        record["phase"] = ACCEPTING


def migrate_to_format_4(state: Json, records: list[Json]) -> None:
    """Convert the state and all records of a loop of format 3, in place."""
    git = state.get("git", {})
    for record in records:
        migrate_format_3_record(record)
    checkpoints = {
        name: {"head": git.get(f"{name}_commit", ""), "tree": git.get(f"{name}_tree", "")}
        for name in ("base", "pause", "review")
    }
    checkpoints["pause"]["staged_exclusions"] = git.get("agent_staged", [])
    if checkpoints["review"]["tree"]:
        records[-1]["phase"] = REVIEWING
    records[-1]["session"] = state["session"]
    exit = state["exit"]
    if exit.get("has_question"):
        asked = [item["task"] for item in records if item["outcome"] == Outcome.BLOCKED]
        prefixes = [f"{task}: " for task in asked if task[:80] in exit["evidence"]]
        exit["answer_prefixes"] = list(dict.fromkeys(prefixes)) or [""]
    backups = {item["branch"]: item["files"] for item in records if item.get("branch")}
    commits = {"accepted_commit": checkpoints["base"]["head"], "backups": backups}
    state |= {
        "version": STATE_VERSION,
        "totals": state | {"seconds": state["elapsed_seconds"]},
        "model": Model(state["model"]),
        "work_tree": checkpoints | {"allowed_paths": git.get("user_staged", [])},
        "commits": git | checkpoints | commits,
    }


def migrate_state(state: Json, directory: StateDirectory) -> None:
    """Convert a state of any released format, in place. Other files change in memory."""
    count = state.get("record_count", state.get("recorded", 0))
    records = list(map(loads, directory.read(RECORDS_FILE).splitlines()[:count]))
    if state["version"] == 1:
        directory.files[PLAN_COPY_FILE] = state["claim"]["plan"]
    else:
        records.append(state["record"])
    if state["version"] < 3:
        migrate_to_format_3(state, records, directory.read(PLAN_COPY_FILE))
    migrate_to_format_4(state, records)
    state["record"] = records.pop()
    state["record_count"] = len(records)
    directory.files[RECORDS_FILE] = "".join(map(serialize, records))


@contextmanager
def reject_invalid_contents(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        raise UsageError(
            f"Cannot read .piloop/{name}: {error}. Repair it, or rename .piloop to start a new"
            " loop; the plan keeps its progress."
        ) from error


class StateDirectory:
    """The files of `.piloop/`. The agent may delete it, so every file is also kept in memory."""

    link_paths: tuple[Path, Path] | None = None  # The target, and git's `info/exclude`.

    def __init__(self) -> None:
        self.files = {".gitignore": "*\n"}
        self.unwritten_names: set[str] = set()

    def use_git_directory(self, git_directory: Path, exclude_file: Path) -> None:
        """Make a new `.piloop` a symlink into `git_directory`, which linters do not search."""
        link = Path(STATE_DIRECTORY)
        target = git_directory / f"piloop-{get_path_hash()}"
        if link.is_dir(follow_symlinks=False):  # An existing directory stays one.
            return
        self.link_paths = target, exclude_file
        is_own_link = link.is_symlink() and link.readlink().name.startswith("piloop-")
        if is_own_link and link.resolve() != target:
            # The project was copied or moved, and a copy must not share the original's state.
            source = git_directory / link.readlink().name
            if source != target and source.is_dir():
                rmtree(target, ignore_errors=True)
                copytree(source, target)
            link.unlink()
            self.create()

    def handle_deleted_link(self, should_restore: bool) -> None:
        """Restore a `.piloop` that `git clean -x` or the user has deleted, or discard its loop."""
        if self.link_paths and not lexists(STATE_DIRECTORY):
            target, _ = self.link_paths
            if should_restore and target.is_dir():
                self.create()
            else:
                rmtree(target, ignore_errors=True)

    def create(self) -> None:
        remove_file(STATE_DIRECTORY)  # A symlink whose target was deleted.
        if self.link_paths:
            target, exclude_file = self.link_paths
            with suppress(OSError):  # The git directory is not writable, or was deleted.
                target.mkdir(0o700, exist_ok=True)
                if STATE_DIRECTORY not in read_raw_text(exclude_file).splitlines():
                    exclude_file.parent.mkdir(exist_ok=True)
                    write_text(exclude_file, f"\n{STATE_DIRECTORY}\n", "ab")
                os.symlink(relpath(target), STATE_DIRECTORY)
        os.makedirs(STATE_DIRECTORY, 0o700, exist_ok=True)

    def remove(self) -> None:
        rmtree(realpath(STATE_DIRECTORY), ignore_errors=True)
        remove_file(STATE_DIRECTORY)

    def read(self, name: str) -> str:
        if name not in self.files and (text := read_raw_text(f"{STATE_DIRECTORY}/{name}")):
            self.files[name] = text
        return self.files.get(name, "")

    def write(self, name: str, text: str) -> None:
        if self.files.get(name) != text:
            self.files[name] = text
            self.unwritten_names.add(name)
        self.flush()

    def write_copy(self, name_format: str, text: str) -> str:
        """Save `text` in a new file, and return its path."""
        name = name_format.format(time_ns())
        self.write(name, text)
        return f"{STATE_DIRECTORY}/{name}"

    def append(self, name: str, text: str) -> None:
        self.flush()
        write_text(f"{STATE_DIRECTORY}/{name}", text, "ab")
        self.files[name] += text

    def flush(self) -> list[str]:
        """Write each file that has changed or was deleted. Return the directory's entries."""
        for _ in range(100):
            with suppress(FileNotFoundError):  # The directory is being deleted.
                if not exists(STATE_DIRECTORY):
                    self.create()
                entries = os.listdir(STATE_DIRECTORY)
                for name, text in self.files.items():
                    if name in self.unwritten_names or name.partition("/")[0] not in entries:
                        path = Path(STATE_DIRECTORY, name)
                        path.parent.mkdir(0o700, exist_ok=True)
                        write_atomically(path, text)
                        self.unwritten_names.discard(name)
                return entries
        raise OSError("Cannot recreate .piloop: another process deleted it 100 times")


class StateStore:
    """Loads and saves the state and the records of the directory's loop."""

    is_new = True  # No loop is stored, or `state` replaces an ended one.
    is_active = False  # Start-up validation has passed, so the stored loop may change.

    def __init__(self) -> None:
        # The lock is on the project directory, because `git clean -fdx` deletes a lock file.
        self.lock_descriptor = os.open(".", O_RDONLY)
        self.directory = StateDirectory()
        self.state = LoopState()
        self.records: Records = []  # The last one is `state.record`.

    def load_read_only(self, includes_startup: bool = False) -> bool:
        """Load the state without keeping the lock. Return whether another process holds it."""
        is_locked = not try_lock(self.lock_descriptor, fcntl.LOCK_SH)
        is_starting = includes_startup and is_locked and self.directory.read(STARTING_FILE)
        self.load(is_locked, STARTING_FILE if is_starting else STATE_FILE)
        os.close(self.lock_descriptor)
        return is_locked

    def load(self, has_process: bool = False, name: str = STATE_FILE) -> None:
        with reject_invalid_contents(name):
            text = self.directory.read(name)  # `.piloop` may be deleted after a test for it.
            if not text and not exists(f"{STATE_DIRECTORY}/{name}"):
                return
            data = loads(text)
            if data["version"] > STATE_VERSION:
                raise UsageError(".piloop/state.json has a newer format. Upgrade piloop.")
            if data["version"] < STATE_VERSION:
                migrate_state(data, self.directory)
            self.state = deserialize(LoopState, data)
        if self.state.is_running and not has_process:
            summary = "piloop was killed, or the host shut down."
            self.state.exit = LoopExit(Status.INTERRUPTED, summary)
        self.is_new = False
        self.update_elapsed_time()

    def load_records(self) -> None:
        with reject_invalid_contents(RECORDS_FILE):
            lines = self.directory.read(RECORDS_FILE).splitlines()[: self.state.record_count]
            self.records = [deserialize(IterationRecord, loads(line)) for line in lines]
        if self.state.totals.iterations:
            self.records.append(self.state.record)

    def load_plan(self) -> Plan:
        """Return the plan for the report. The file may contain claims, or the next loop's plan."""
        state = self.state
        text = self.directory.read(PLAN_COPY_FILE)
        if not text or not (state.record.is_active or state.has_ended):
            with suppress(UsageError):
                text = read_text(state.options.plan, MAX_PLAN_BYTES)
        return Plan(text, state.options.unit)

    def enable_writes(self) -> None:
        """Enable writes to the stored loop. Until then, only `STARTING_FILE` changes."""
        self.directory.unwritten_names |= {PLAN_COPY_FILE, RECORDS_FILE}  # After a migration.
        self.is_active = True
        self.save_records()
        self.directory.write(STARTING_FILE, "")

    def update_elapsed_time(self) -> None:
        if self.state.is_running:
            self.state.totals.seconds = max(0, time() - self.state.started_at)

    def save(self) -> None:
        self.update_elapsed_time()
        self.state.record_count = max(0, len(self.records) - 1)
        self.directory.write(STATE_FILE if self.is_active else STARTING_FILE, serialize(self.state))

    def save_records(self) -> None:
        self.directory.write(RECORDS_FILE, "".join(map(serialize, self.records[:-1])))
        self.save()

    def add_record(self, record: IterationRecord) -> None:
        """Count a new iteration, and move the previous record to the records file."""
        state = self.state
        if self.records:
            self.directory.append(RECORDS_FILE, serialize(state.record))
        self.records.append(record)
        record.session = state.record.session
        record.iterations = 1
        state.record = record
        state.totals.iterations += 1
        self.save()

    def advance_phase(self, phase: Phase) -> None:
        record = self.state.record
        if phase not in NEXT_PHASES[record.phase]:
            raise ValueError(f"The phase {phase} cannot follow the phase {record.phase}.")
        record.phase = phase
        self.save()

    def save_exit(self, exit: LoopExit) -> None:
        self.update_elapsed_time()
        self.state.exit = exit
        self.save()
        if self.state.has_ended:
            self.archive_loop()

    def get_report_name(self) -> str:
        return f"reports/{datetime.fromtimestamp(self.state.started_at):%Y%m%d-%H%M%S-%f}.md"

    def archive_loop(self) -> None:
        """Save the history entry and the report, in place of those from an earlier completion."""
        state = self.state
        entries = self.directory.read(HISTORY_FILE).splitlines(keepends=True)
        others = [entry for entry in entries if f'"started_at": {state.started_at},' not in entry]
        self.directory.write(HISTORY_FILE, "".join(others) + serialize(build_envelope(state)))
        report = render_report(state, self.records, self.load_plan(), "piloop")
        self.directory.write(self.get_report_name(), report)


# === Processes ====================================================================================

TICK_SECONDS = 0.5  # Control commands take effect within this time.
MAX_OUTPUT_BYTES = 8 * MB
OUTPUT_TAIL_LENGTH = 3 * KB
PROGRAM_NAME = r"\s*([\w./+-]+)(?:\s(?!\s*\()|$)"  # Not an assignment or a function definition.
SHELL_OPERATORS = "|", "|&", "||", "&&", "&", ";", ")"
OUTPUT_FILTERS = "tail", "head", "tee", "cat"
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
    return f"{strftime('%H:%M:%S')} {kind:<7} {shorten_text(text, 4 * KB)}\n"


class Logger:
    """Writes lines to the log files and, from a thread, to a stdout that may block."""

    options = Options()
    is_stdout_closed = False
    error: OSError | None = None
    last_line_at = 0.0
    unwritten_texts: dict[str, str] = {}  # By the path of a log file.

    @cached_property
    def stdout_queue(self) -> Queue[str]:
        # O_NONBLOCK is not an option: the user's shell shares the file description.
        lines: Queue[str] = Queue(5000)

        def write_stdout() -> None:
            while True:
                try:
                    write_output(lines.get())
                except OSError:
                    self.is_stdout_closed = True
                lines.task_done()

        threading.Thread(target=write_stdout, daemon=True).start()
        return lines

    def log(self, kind: str, text: str) -> None:
        line = format_log_line(kind, text)
        self.last_line_at = time()
        for path in filter(None, [LOG_PATH, self.options.log]):
            unwritten_text = self.unwritten_texts.pop(path, "") + line
            try:
                write_text(path, unwritten_text, "ab", sync=False)
            except FileNotFoundError:  # `StateDirectory.flush` recreates the directory.
                self.unwritten_texts[path] = unwritten_text
            except OSError as error:
                self.error = error
        with suppress(Full):
            self.stdout_queue.put_nowait(line)


# There is one stdout and one set of signal handlers, so the logger and the reactor are global.
logger = Logger()
log = logger.log


def log_lines(kind: str, text: str) -> None:
    for line in list(filter(str.strip, text.splitlines()))[-12:]:
        log(kind, shorten_text(line, 500))


def log_verbose(kind: str, text: str) -> None:
    if logger.options.verbose or logger.options.debug:
        log_lines(kind, text)


@cache
def warn_once(text: str) -> None:
    log("warn", text)


class Reactor:
    """Waits for a condition, while it reads every pipe and runs the periodic work."""

    clock = 0.0  # Seconds, without the time for which the process or host was suspended.
    last_monotonic = next_tick = 0.0
    is_forced = False  # A second signal has arrived.

    def __init__(self) -> None:
        self.children: set[ChildProcess] = set()
        self.on_tick: Callback = lambda: None
        self.raise_interrupt = self.on_tick

    @cached_property
    def run_tag(self) -> str:
        return f"{get_directory_tag()}{os.getpid()}.{time_ns()}-"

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
        now = monotonic()
        # No wait is longer than a tick, so a much longer step means that the process was stopped.
        self.clock += min(now - self.last_monotonic, 2 * TICK_SECONDS)
        self.last_monotonic = now
        return self.clock

    def wait_until(
        self,
        condition: Callable[[], object],
        timeout: float = inf,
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


class CommandResult(NamedTuple):
    exit_code: int | None  # None after a timeout.
    output: str

    @property
    def has_failed(self) -> bool:
        return self.exit_code != 0

    def __str__(self) -> str:
        if self.exit_code is None:
            return "timed out"
        return f"failed with code {self.exit_code}" if self.exit_code else "passed"


def get_output_tail(output: str) -> str:
    return output[-OUTPUT_TAIL_LENGTH:]


class ChildProcess:
    """A child process whose pipes the reactor serves."""

    is_input_complete = False

    def __init__(
        self,
        command: Words,
        role: str,
        environment: Environment,
        on_stdout: Callable[[bytes], None] | None = None,
    ):
        self.tag = f"{reactor.run_tag}{role}-"
        self.input = bytearray()
        self.output = bytearray()  # The end of stderr, and of stdout unless `on_stdout` is given.
        variables = {**environ, **NONINTERACTIVE_GIT, **environment, "PILOOP_RUN": self.tag}
        # In its own session, it receives no signal from the terminal and cannot prompt on it.
        self.process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            env={name: value for name, value in variables.items() if value is not None},
        )
        reactor.children.add(self)
        pipes = self.process.stdin, self.process.stdout, self.process.stderr
        self.stdin, stdout, stderr = cast(tuple[FileIO, ...], pipes)
        self.readers = {stdout: on_stdout or self.append_output, stderr: self.append_output}
        for pipe in self.stdin, stdout, stderr:
            os.set_blocking(pipe.fileno(), False)
        for pipe in self.readers:
            reactor.selector.register(pipe, selectors.EVENT_READ, partial(self.read_pipe, pipe))

    def append_output(self, data: bytes) -> None:
        self.output += data
        del self.output[:-MAX_OUTPUT_BYTES]
        log_verbose("stderr", get_output_tail(data.decode(errors="replace")))

    def get_output(self) -> str:
        return sanitize_text(self.output.decode(errors="replace")).strip()

    def read_pipe(self, pipe: FileIO) -> bool:
        data = None if pipe.closed else pipe.read(64 * KB)
        if data:
            self.readers[pipe](data)
        elif data is not None:
            unregister_pipe(pipe).close()
        return bool(data)

    def write(self, data: bytes = b"", close: bool = False) -> None:
        """Queue `data` for stdin and write what the pipe accepts. `close` closes it afterwards."""
        stdin = unregister_pipe(self.stdin)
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
            unregister_pipe(self.stdin).close()
            for pipe in self.readers:
                for _ in range(32):  # A grandchild may write indefinitely.
                    if not self.read_pipe(pipe):
                        break
                unregister_pipe(pipe).close()
        return self not in reactor.children


def unregister_pipe(pipe: FileIO) -> FileIO:
    with suppress(KeyError, ValueError):
        reactor.selector.unregister(pipe)
    return pipe


def get_directory_tag() -> str:
    """Return the prefix of `PILOOP_RUN`. It identifies orphans, also those of earlier releases."""
    status = os.stat(".")
    return f"{status.st_dev:x}.{status.st_ino:x}.{get_path_hash()}-"


def send_signal(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def read_process_file(pid: int, name: str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return fsdecode(file.readall())
    return ""


def run_ps(options: str) -> dict[int, str]:
    command = ["ps", options, "-o", "pid=", "-o", "command="]
    output = subprocess.run(command, capture_output=True, timeout=60, start_new_session=True).stdout
    rows = [fsdecode(line).strip().partition(" ") for line in output.splitlines()]
    return {int(pid): text for pid, _, text in rows if pid.isdigit()}


def read_environments() -> Iterator[tuple[int, str]]:
    """Yield the id and the environment of each process, with a NUL before each variable."""
    if not isdir("/proc/self"):
        commands = run_ps("axww")
        for pid, text in run_ps("axeww").items():  # The environment follows the command line.
            yield pid, text.removeprefix(commands.get(pid, "")).replace(" ", "\0")
        return
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        for _ in range(5):  # During an exec, the environment reads as empty.
            environment = read_process_file(pid, "environ")
            if environment or not os.access(f"/proc/{pid}/exe", os.F_OK):
                break
            sleep(0.001)
        yield pid, "\0" + environment


def read_command_line(pid: int) -> str:
    """Return "" for a process that has exited, also if it is not reaped yet."""
    if isdir("/proc/self"):
        return read_process_file(pid, "cmdline").replace("\0", " ")
    return run_ps("axww").get(pid, "")


def find_processes(tag: str, group_id: int = 0) -> dict[int, str]:
    """Return the command line of each process whose `PILOOP_RUN` starts with `tag`.

    With `group_id`, the members of that process group are included.
    """
    pids = {
        child.process.pid
        for child in list(reactor.children)
        if child.tag.startswith(tag) and not child.has_exited()
    }
    for pid, environment in read_environments():
        if f"\0PILOOP_RUN={tag}" in environment:
            pids.add(pid)
        with suppress(OSError):
            if group_id and os.getpgid(pid) == group_id and read_command_line(pid):
                pids.add(pid)
    return {pid: read_command_line(pid) for pid in pids}


def terminate_processes(tag: str, group_id: int = 0, is_logged: bool = False) -> None:
    """Send SIGTERM, and SIGKILL after two seconds, until `find_processes` finds none."""
    started_at = reactor.update_clock()
    log_process = log if is_logged else log_verbose
    signaled = set()
    while (processes := find_processes(tag, group_id)) and reactor.clock < started_at + 6:
        for pid, command in processes.items():
            if pid not in signaled:
                signaled.add(pid)
                log_process("process", f"terminating {pid}: {shorten_text(command)}")
                send_signal(pid, SIGTERM)
                send_signal(pid, SIGCONT)  # A stopped process does not handle SIGTERM.
            elif reactor.clock > started_at + 2 or reactor.is_forced:
                send_signal(pid, signal.SIGKILL)
        reactor.sleep(0.02)


def format_variable(text: str) -> str:
    """Return `text` as a value that an environment can contain."""
    return sanitize_text(text[: 16 * KB])


def run_command(
    command: Words,
    get_timeout: GetSeconds,
    stdin: str = "",
    interruptible: bool = True,
    **environment: str,
) -> CommandResult:
    """Run a check or a hook, and terminate its descendants."""
    values = {name: format_variable(text) for name, text in environment.items()}
    child = ChildProcess(command, "command", values)
    started_at = reactor.update_clock()
    try:
        child.write(stdin.encode(), close=True)
        # `update` can change the timeout during the wait.
        reactor.wait_until(
            lambda: child.has_exited() or reactor.clock > started_at + get_timeout(),
            interruptible=interruptible,
        )
        exit_code = child.process.returncode
    finally:
        terminate_processes(child.tag, child.process.pid)
    return CommandResult(exit_code, child.get_output())


def ends_in_output_filter(command: str) -> bool:
    """Return whether the exit code of the shell `command` is that of `tail` or the like."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # shlex rejects some valid syntax, such as a here-document.
        return False
    if "pipefail" in words:
        return False
    if len(words) > 2 and words[-3].endswith("sh") and words[-2].endswith("c"):
        return ends_in_output_filter(words[-1])
    stages = [pair for pair in pairwise(words) if pair[0] in SHELL_OPERATORS]
    operator, program = stages[-1] if stages else ("", "")
    is_filter = operator in ("|", "|&") and basename(program) in OUTPUT_FILTERS
    return is_filter and not ("$" in words and words[-1] == ")")  # A command substitution.


def validate_commands(options: Json) -> None:
    """Reject a check or a hook that cannot work, without running it."""
    if ends_in_output_filter(options.get("check", "")):
        raise UsageError(
            "--check cannot fail, because a pipeline has the exit code of its last command. Remove"
            " that command (piloop shortens the output), or use bash -o pipefail -c 'COMMAND'."
        )
    script = 'sh -nc -- "$1" && { command -v -- "$2" >/dev/null || ! echo "$2 was not found"; }'
    for name in "check", "on_attention":
        if command := options.get(name):
            program = re.prefixmatch(PROGRAM_NAME, command)
            result = run_command(
                ["sh", "-c", script, "sh", command, program[1] if program else "true"], lambda: 10
            )
            if result.has_failed:
                raise UsageError(
                    f"Cannot execute {format_flag(name)}: {result.output}. Correct it."
                )


# === Plan file ====================================================================================

GIT_REWRITE_COMMAND = r"""(?x) \bgit\b [^|;&\n]{0,200}? \s  # With any options.
    (?: checkout | restore | reset | stash | clean | switch | pull | merge | rebase | cherry-pick
      | revert | apply | am | rm | mv ) \b
"""
IN_PLACE_EDIT = r"\b(?:sed|perl)\b[^|;&\n]{0,500}\s(?:-\w*i|--in-place)|\*\.md\b"


class PlanFile:
    """Reads the plan, and changes its markers without overwriting a concurrent edit."""

    def __init__(self, options: Options):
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
            sleep(0.05)
        self.plan = self.parse(read_text(self.name, MAX_PLAN_BYTES))
        return self.plan

    def update(self, edit: Callable[[Plan], Plan]) -> Plan:
        for _ in range(10):
            current = self.read()
            self.plan = edit(current)
            if self.plan.text == current.text or write_atomically(
                self.path, self.plan.text, current.text
            ):
                return self.plan
        raise UsageError(f"Cannot update {self.name}: another process changed it 10 times.")

    def set_marker(self, keys: list[TaskKey], marker: str, state: TaskState) -> Plan:
        return self.update(lambda plan: plan.replace_markers(keys, marker, state))


def read_runnable_plan(file: PlanFile, is_new: bool) -> Plan:
    """Return the plan as a new or resumed loop would run it, or raise UsageError."""
    if is_new and not lexists(file.name):
        raise UsageError(f"{file.name} does not exist. Pass --plan or --goal, or run `bootstrap`.")
    plan = add_missing_checkboxes(file.read()) if is_new else file.read()
    if not plan.tasks:
        raise UsageError(
            f'{file.name} has no task. Add lines like "- [ ] Fix it". {format_suspect_lines(plan)}'
        )
    return plan


class PlanGuard:
    """Undoes the agent's destructive edits of the plan, unless another edit has followed them.

    `PlanTracker.audit_plan` detects the edits that this class does not attribute to the agent.
    """

    calls_started_at = 0.0
    ran_git = False
    # The plan before and after the agent's edits. They are equal unless one was destructive.
    before = after = ""

    def __init__(self, file: PlanFile):
        self.file = file
        self.assigned_keys: list[TaskKey] = []
        # By the agent during this task, normalized. One that it has removed again has the count 0.
        self.added_lines: Counter[str] = Counter()
        self.call_ids: set[str] = set()  # The calls of one message run in parallel.

    def read_file(self) -> str:
        return read_raw_text(self.file.name, 2 * MAX_PLAN_BYTES)

    def watch_call(self, call_id: str, call: str) -> bool:
        """Return whether `call` may change the plan. If so, `end_calls` must follow it."""
        names = "|".join(re.escape(path.name) for path in (Path(self.file.name), self.file.path))
        runs_git = bool(re.search(GIT_REWRITE_COMMAND, call))
        if not runs_git and not re.search(rf"(?i:(?<![\w-])({names}))|{IN_PLACE_EDIT}", call):
            return False
        if not self.call_ids:
            self.calls_started_at = time()
            if not self.can_restore():
                self.before = self.after = self.read_file()
                self.ran_git = False
        self.ran_git |= runs_git
        self.call_ids.add(call_id)
        return True

    def end_calls(self, *call_ids: str) -> None:
        self.call_ids.difference_update(call_ids)
        if self.call_ids or (text := self.read_file()) == self.after:
            return
        self.after = text
        # A plan that is missing or too large counts as a destructive edit.
        with suppress(OSError, UsageError):
            # ctime is like mtime, but also changes when a file is moved.
            if self.calls_started_at + 1 < self.file.path.stat().st_ctime < time() - 1:
                self.before = text  # The user changed it during a long call.
            before = self.file.parse(self.before)
            after = self.file.read()
            removed = count_removed_lines(before, after, self.assigned_keys)
            if removed <= self.added_lines:
                self.added_lines.update(count_removed_lines(after, before, self.assigned_keys))
                self.added_lines.subtract(removed)
                self.before = text

    def can_restore(self) -> bool:
        return self.before != self.after and self.read_file() == self.after

    def find_agent_block(self) -> Decision | None:
        """Return a block if the agent marked its own task blocked, manual or skipped."""
        if self.ran_git or not self.can_restore():
            return None
        plan = Plan(self.after, self.file.plan.unit)
        nodes = plan.find_checkboxes(self.assigned_keys, BLOCKED, MANUAL, SKIPPED)
        if not nodes:
            return None
        evidence = f"The agent marked the task {nodes[0].state}."
        summary = nodes[0].label.partition(":")[2].strip()
        return Decision(DecisionKind.BLOCK, summary or evidence, evidence)

    def undo_edits(self, directory: StateDirectory) -> str:
        """Undo the agent's destructive edits. Return the path of the overwritten text, or ""."""
        if self.call_ids:
            self.end_calls(*self.call_ids)
        copy_path = ""
        if self.can_restore():
            copy_path = directory.write_copy("overwritten-{}.md", self.after)
            self.file.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.file.path, self.before, self.after)
        self.before = self.after
        return copy_path

    def has_new_text(self, given_lines: Lines, plan: Plan, task: PlanNode) -> bool:
        """Return whether `task` differs from `given_lines`, other than by the agent's additions."""

        def join_lines(lines: Lines) -> str:
            texts = map(normalize_line, lines)
            return "".join(text for text in texts if text not in self.added_lines)

        return join_lines(given_lines) != join_lines(plan.lines[task.line : task.end + 1])


class PlanTracker:
    """Keeps the plan file consistent with the last record, while others edit the file."""

    def __init__(self, store: StateStore):
        self.store = store
        self.state = store.state
        self.file = PlanFile(store.state.options)
        self.guard = PlanGuard(self.file)
        copy_text = "" if store.is_new else store.directory.read(PLAN_COPY_FILE)
        self.initial_plan = self.file.parse(copy_text)  # At the start of the last iteration.
        self.keyed_plan = self.initial_plan  # The version that the last record's keys refer to.

    def begin_iteration(self, plan: Plan, record: IterationRecord) -> None:
        self.initial_plan = self.keyed_plan = plan
        self.guard.assigned_keys = record.checkbox_keys
        self.save_copy()

    def save_copy(self) -> None:
        """Copy the version of the plan that was last read."""
        self.store.directory.write(PLAN_COPY_FILE, self.file.plan.text)

    def reload_plan(self) -> Plan:
        """Read the plan, and update the progress and the current task's keys."""
        state = self.state
        plan = read_runnable_plan(self.file, is_new=False)
        state.tasks_done, state.tasks_total = plan.count_progress()
        state.blocked_tasks = [
            describe_blocked_task(task.text, plan.list_checkboxes(BLOCKED, task)[0])
            for task in plan.list_tasks(BLOCKED)[:20]
        ]
        if not state.record.is_closed and plan.nodes is not self.keyed_plan.nodes:
            self.update_keys(plan)
        return plan

    def update_keys(self, plan: Plan) -> None:
        record = self.state.record
        find_key = partial(find_reworded_key, self.keyed_plan, plan)
        self.keyed_plan = plan
        record.checkbox_keys = self.guard.assigned_keys = list(map(find_key, record.checkbox_keys))
        old_key, new_key = record.key, find_key(record.key)
        if new_key != old_key:
            log("plan", f"the current task was reworded: {shorten_text(new_key.text)}")
            record.warnings.append(f"reworded in the plan: {old_key.text}")
            for attempt in self.store.records:
                if attempt.key == old_key:
                    attempt.key = new_key
                    attempt.task = new_key.text
            self.store.save_records()

    def restore_plan(self) -> Plan:
        """Undo the agent's destructive edits, and return the plan."""
        record = self.state.record
        if copy_path := self.guard.undo_edits(self.store.directory):
            record.plan_restored = True
            record.warnings.append(f"restored the plan; the overwritten text is in {copy_path}")
            log("plan", record.warnings[-1])
        return self.reload_plan()

    def reopen_done_markers(self) -> Plan:
        """Undo the agent's edits and done markers. A crash must not leave an unverified marker."""
        self.restore_plan()
        return self.file.set_marker(self.state.record.checkbox_keys, "[ ]", DONE)

    def audit_plan(self) -> bool:
        """Record the tasks that were closed or removed. Return whether no open task is left."""
        record = self.state.record
        plan = self.reload_plan()
        changes = diff_plans(self.initial_plan, plan, record.checkbox_keys)
        if changes.reworded:
            record.warnings.append(f"reworded in the plan: {format_items(changes.reworded)}")
        lines = [f"closed: {text}" for text in changes.closed]
        lines += [f"removed: {text}" for text in changes.removed]
        if lines:
            record.warnings.append(f"unverified changes of the plan: {format_items(lines)}")
            log("warn", record.warnings[-1])
            copy_path = self.store.directory.write_copy("plan-{}.md", self.initial_plan.text)
            evidence = [format_items(lines, "\n", 50), f"The previous plan is in {copy_path}."]
            self.state.pending_pauses.setdefault(Cause.PLAN, []).extend(evidence)
        has_task = plan.list_checkboxes(OPEN) or plan.find_node(record.key)
        return bool(changes.removed) and not has_task

    def write_blocked_marker(self) -> None:
        record = self.state.record
        plan = self.reload_plan()
        if not plan.find_checkboxes(record.checkbox_keys, BLOCKED):
            nodes = plan.find_checkboxes(record.checkbox_keys, OPEN)
            self.file.set_marker(list(map(plan.get_key, nodes[:1])), record.marker, OPEN)


# === Control ======================================================================================

HEARTBEAT_SECONDS = 300


def apply_options(state: LoopState, given: Json) -> None:
    """Replace stored options with those given on the command line."""
    objective, other = ("goal", "plan") if state.options.goal else ("plan", "goal")
    if flags := format_items(format_flag(name) for name in list_options(other) if name in given):
        raise UsageError(f"{flags} applies to a {other}, not a {objective}. Remove it.")
    if given.get("tools") == "" and not state.options.tools:
        raise UsageError("An empty --tools would enable all tools. List the tools to enable.")
    pi_args = given.get("pi_args", [])
    if "model" in given or "--model" in pi_args:
        state.model = Model()
        state.options.model = ""
    if "thinking" in given or "--thinking" in pi_args:
        state.model = Model(state.model.name)
        state.options.thinking = ""
    if "session" in given:
        state.record.session = abspath(given["session"]) if given["session"] else ""
    if given.get("review_model"):
        state.options.review = True
    for name, value in given.items():
        setattr(state.options, name, getattr(Options, name) if value == "" else value)


def build_internal_error(error: Exception) -> LoopExit:
    return LoopExit(Status.INTERRUPTED, f"Internal error: {error!r}", traceback.format_exc())


class Controller:
    """Turns signals, control commands and limits into exceptions that interruptible waits raise.

    It owns the status, the options, the totals and the pending notes.
    """

    immediate_exit: LoopExit | None = None
    deferred_exit: LoopExit | None = None  # Takes effect after the current iteration.
    is_abort_requested = False
    saved_progress: object = None

    def __init__(self, store: StateStore):
        self.store = store
        self.state = store.state
        self.options = store.state.options
        is_under_nohup = signal.getsignal(SIGHUP) == signal.SIG_IGN
        self.ignores_hangup = self.state.is_detached or is_under_nohup
        for number in SIGINT, SIGTERM, signal.SIGQUIT:
            signal.signal(number, self.handle_termination)
        signal.signal(SIGHUP, lambda *_: setattr(logger, "is_stdout_closed", True))
        signal.signal(signal.SIGTSTP, self.handle_suspend)
        reactor.raise_interrupt = self.raise_interrupt
        logger.options = self.options
        logger.last_line_at = time()

    def handle_termination(self, number: int, _frame: object) -> None:
        reactor.is_forced = bool(self.immediate_exit)
        summary = f"Received {signal.Signals(number).name}."
        self.request_exit(LoopExit(Status.INTERRUPTED, summary, signal_number=number))

    def handle_suspend(self, *_: object) -> None:
        """Stop the children too: otherwise pi would call the model with no limit enforced."""
        for number in signal.SIGSTOP, SIGCONT:
            for child in reactor.children:
                send_signal(-child.process.pid, number)
            os.kill(os.getpid(), number)

    def request_exit(self, exit: LoopExit) -> None:
        if not self.immediate_exit or exit.status == Status.STOPPED:
            self.immediate_exit = exit

    def enforce_limits(self, *statuses: Status) -> None:
        """Raise if a limit with one of `statuses` is reached."""
        for status, name, _ in self.state.list_reached_limits():
            if status in statuses:
                limit = format_limit(name, getattr(self.options, name))
                evidence = f"Used: {format_usage(self.state.totals)}"
                raise LoopExit(status, f"Reached {limit}.", evidence)

    def enforce_usage_limits(self) -> None:
        self.enforce_limits(Status.COST_LIMIT, Status.TOKEN_LIMIT)

    def add_usage(self, tokens: int, cost: float) -> None:
        for usage in self.state.totals, self.state.record:
            usage.tokens += tokens
            usage.cost += cost

    def raise_interrupt(self) -> None:
        if self.immediate_exit:
            raise self.immediate_exit
        if self.is_abort_requested and self.state.record.is_active:
            raise IterationError(Outcome.INTERRUPTED, "the user aborted the iteration")
        if self.store.is_active:
            self.enforce_limits(Status.DURATION_LIMIT)

    def raise_deferred_exit(self) -> None:
        if logger.is_stdout_closed and self.options.goal and not self.ignores_hangup:
            summary = "Received SIGHUP, or stdout was closed."
            raise LoopExit(Status.INTERRUPTED, summary, signal_number=SIGHUP)
        if self.deferred_exit:
            raise self.deferred_exit

    def require_next_iteration(self) -> None:
        """Raise if a control request or a limit prevents another iteration."""
        self.is_abort_requested = False
        self.raise_interrupt()
        self.enforce_limits(*Status)
        self.raise_deferred_exit()

    def sleep(self, summary: str, get_delay: GetSeconds) -> None:
        """Wait with the status `waiting`. A new note ends the wait, and `update` can change it."""
        state = self.state
        started_at = time()
        started_clock = reactor.update_clock()
        note_count = len(state.pending_notes)

        def has_elapsed() -> bool:
            self.enforce_usage_limits()  # pi sends paid requests to refresh the prompt cache.
            self.raise_deferred_exit()
            delay = min(get_delay(), MAX_DELAY_SECONDS)
            if state.next_iteration_at != started_at + delay:
                state.next_iteration_at = started_at + delay
                end = strftime("%a %H:%M:%S", localtime(started_at + delay))
                state.exit = LoopExit(
                    Status.WAITING, f"{summary} at {end} ({format_duration(delay)})"
                )
                self.store.save()
                log("wait", state.exit.summary)
            # The wall clock includes a system suspend; the reactor's clock cannot step back.
            elapsed = max(time() - started_at, reactor.clock - started_clock)
            reactor.next_tick = min(reactor.next_tick, reactor.clock + delay - elapsed)
            return elapsed >= delay or len(state.pending_notes) > note_count

        try:
            reactor.wait_until(has_elapsed, interruptible=True)
        finally:
            state.exit = LoopExit()

    def enable_requests(self) -> None:
        """Begin to serve control commands. A sender that is still waiting repeats its request."""
        for path in Path(STATE_DIRECTORY).glob("*.request"):
            remove_file(path)
        reactor.on_tick = self.run_periodic_work

    def run_periodic_work(self) -> None:
        state = self.state
        if time() - logger.last_line_at > HEARTBEAT_SECONDS:
            log("alive", shorten_text(state.exit.summary or state.record.task))
        try:
            progress = state.totals.tokens, state.exit.status, state.record.session
            if progress != self.saved_progress:
                self.saved_progress = progress
                self.store.save()
            for name in sorted(self.store.directory.flush()):
                if name.endswith(".request"):
                    self.serve_request(Path(STATE_DIRECTORY, name))
            if logger.error:
                raise logger.error
        except OSError as error:  # Raising it here would interrupt a cleanup.
            self.request_exit(LoopExit(Status.AGENT_ERROR, f"A write failed: {error}", str(error)))

    def serve_request(self, path: Path) -> None:
        if text := read_raw_text(path):  # Otherwise the sender has cancelled it.
            request = loads(text)
            can_save = self.store.is_active or self.store.is_new
            if request["command"] in ("steer", "update") and not can_save:
                return  # The validation of `resume` may still fail, and nothing is saved then.
            try:
                reply = {"message": self.handle_request(request)}
                log("control", reply["message"])
            except UsageError as error:
                reply = {"error": str(error)}
            with suppress(FileNotFoundError):
                write_atomically(path.with_suffix(".reply"), dumps(reply))
        remove_file(path)

    def handle_request(self, request: Json) -> str:
        """Apply a control command to the running or paused loop, and return the reply."""
        state = self.state
        command, argument = request["command"], request["argument"]
        if state.has_ended or (command in ("pause", "abort") and not state.is_running):
            condition = "has ended" if state.has_ended else "is already paused"
            raise UsageError(f"The loop {condition}. Its status is {state.exit.status}.")
        # After a crash, the record is also active during the start-up validation.
        is_iterating = self.store.is_active and state.record.is_active
        match command:
            case "stop":
                self.request_exit(LoopExit(Status.STOPPED, "Stopped by the user."))
                message = "Stopping the loop."
            case "pause":
                self.deferred_exit = LoopExit(Status.PAUSED, "Paused by the user.")
                message = "Pausing after this iteration." if is_iterating else "Pausing."
                if argument:
                    self.request_exit(self.deferred_exit)
                    message = "Pausing."
            case "abort":
                self.is_abort_requested = is_iterating
                message = "Aborting the iteration." if is_iterating else "No iteration is running."
            case "steer":
                state.pending_notes.append(argument)
                message = "Queued the note."
            case _:
                apply_options(state, argument)
                message = f"Updated {format_items(map(format_flag, argument))}."
        self.store.save()
        return message if state.is_running else f"{message} The loop is paused."


def send_request(store: StateStore, request: Json) -> str:
    """Return the reply of the lock holder. If there is none, take the lock and return ""."""
    path = Path(STATE_DIRECTORY, f"{time_ns()}-{os.getpid()}.request")
    reply_path = path.with_suffix(".reply")
    try:
        for _ in range(2000):
            # The holder writes the reply, deletes the request and exits: test in reverse order.
            has_lock = try_lock(store.lock_descriptor)
            is_posted = path.exists()
            reply = loads(read_raw_text(reply_path) or "{}")
            if "error" in reply:
                raise UsageError(reply["error"])
            if reply or has_lock:
                return str(reply.get("message", ""))
            if not is_posted:
                with suppress(FileNotFoundError):
                    write_atomically(path, dumps(request))
            sleep(0.01)
    finally:
        remove_file(path)
        remove_file(reply_path)
    raise UsageError("No reply in 20 s, so nothing changed. The loop may be starting or suspended.")


# === Git ==========================================================================================

GIT_TIMEOUT_SECONDS = 600
GIT_FATAL_EXIT_CODE = 128  # A failing hook gives 1.
MAX_COMMITTED_FILE_BYTES = 50 * MB
MAX_UNTRACKED_BYTES = 20 * MB  # In a checkpoint without --commit.
MAX_UNTRACKED_FILES = 2000
MAX_WATCHED_FILES = 200  # For each ignored directory, to recognize those that are moved out of it.
CHECKPOINT_REF = "refs/piloop/checkpoints"
COMMITTER_SUFFIX = " (piloop)"
UNTRACKED = "??"
OPERATION_REFS = "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"
UNSUITABLE_BRANCH = r"\(detached\)|piloop(-backup|-shelf)?/"
PLAIN_PATH = r"[\w./@+-]+"
TEST_PATH = r"(?:^|[/_.-])(?:tests?|specs?)[/_.-]|Tests?\.\w+$"
SECRET_PATH = r"""(?xi) (?:^|/) (?! [^/]*\.(?:example|sample|template|dist)$ )
    (?: [^/]*\.(?:env|pem|key|p12|pfx|jks|keystore) | \.env[-._~][^/]* | \.envrc | \.dev\.vars[^/]*
      | id_(?:rsa|dsa|ecdsa|ed25519) | \.(?:netrc|npmrc|pgpass|pypirc|git-credentials)
      | credentials\.json | \.aws/credentials ) $
"""
GENERATED_PATH = r"""(?x)
      (?:^|/) (?: node_modules | \.venv | __pycache__ | \.piloop ) (?:/|$)
    | (?:^|/) (?: \.[^/]+\.sw[a-p] | \.\#[^/]+ | \#[^/]+\# | [^/]+\.piloop-tmp ) $
"""
# The start of piloop's redirected output: a kind of line that can be the first, or an error.
FIRST_OUTPUT_LINE = (
    r"\d\d:\d\d:\d\d (start  |warn   |process|plan   |rpc    |stderr |notify |commit |backup ) "
    r"|piloop: |nohup: "
)


class GitError(LoopExit):
    """A git command failed."""


class Exclusion(StrEnum):
    GENERATED = "generated"
    OUTPUT = "piloop's file"
    SECRET = "secret"
    LARGE = "large"
    IGNORED = "formerly ignored"
    REPOSITORY = "nested repository"


UNREPORTED_EXCLUSIONS = Exclusion.GENERATED, Exclusion.OUTPUT
STORED_EXCLUSIONS = Exclusion.IGNORED, Exclusion.REPOSITORY


class Change(NamedTuple):
    """A path's entries in two trees, as "MODE OBJECT". The mode of a missing one is 000000."""

    old: str
    new: str

    @property
    def is_addition(self) -> bool:
        return self.old.startswith("0")

    @property
    def is_deletion(self) -> bool:
        return self.new.startswith("0")


type TreeChanges = dict[str, Change]


class WorkTreeStatus:
    head = ""  # The empty tree if HEAD is unborn.
    branch = ""

    def __init__(self) -> None:
        self.changes: dict[str, str] = {}  # The "XY" code of `git status`, by path.
        self.excluded: dict[str, tuple[Exclusion, str]] = {}  # With what the rule matched.
        self.staged_exclusions: Paths = []  # The excluded paths that the index has.
        self.added: PathSet = set()  # The paths that are new, also by a commit of the task.
        self.deleted: dict[str, str] = {}  # The object of each deleted tracked file, by path.
        self.ignored: Paths = []
        self.unmerged: Paths = []
        self.repositories: Paths = []  # Changed submodules, and nested repositories.
        self.committed_secrets: Paths = []


def wait_for_index_lock(error_output: str) -> bool:
    """Wait briefly if git failed on a lock. Only the lock's path is not localized."""
    if is_locked := "index.lock" in error_output and not reactor.is_forced:
        reactor.sleep(0.5)
    return is_locked


def run_git(arguments: Words, stdin: str = "", **environment: str | None) -> str:
    """Return git's output. A command that only reads never writes the index."""
    command = ["git", "--literal-pathspecs", "--no-optional-locks", *arguments]
    for _ in range(20):
        output = bytearray()
        try:
            child = ChildProcess(command, "git", environment, output.extend)
        except FileNotFoundError as error:
            raise GitError(Status.BLOCKED, "git was not found. Install git.", str(error)) from error
        child.write(fsencode(stdin), close=True)
        if not reactor.wait_until(child.has_exited, GIT_TIMEOUT_SECONDS):
            terminate_processes(child.tag)
        if child.process.returncode == 0:
            return fsdecode(output.take_bytes()).removesuffix("\n")
        if not wait_for_index_lock(child.get_output()):
            break
    evidence = get_output_tail(child.get_output()) or shorten_text(shlex.join(command))
    raise GitError(Status.BLOCKED, "A git command failed. Repair the repository.", evidence)


class GitRepository:
    """Plumbing commands, which raise GitError. Paths are relative to the top level."""

    @cached_property
    def directories(self) -> list[Path]:
        """They are read lazily, because a task may create the repository."""
        output = run_git(["rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir"])
        return [Path(line).resolve() for line in output.split("\n")]

    @cached_property
    def root(self) -> Path:
        return self.directories[0]

    @property
    def directory(self) -> Path:
        return self.directories[1]

    @property
    def common_directory(self) -> Path:
        return self.directories[2]

    @cached_property
    def empty_tree(self) -> str:
        return self.run("hash-object -w -t tree --stdin")

    def run(self, words: str, *arguments: str, stdin: str = "", index: str | None = None) -> str:
        """Run git with the constant `words`, then `arguments`. `index` replaces the real index."""
        command = ["-C", str(self.root), *words.split(), *arguments]
        return run_git(command, stdin, GIT_INDEX_FILE=index)

    def list_output_fields(self, words: str, *arguments: str) -> Words:
        """Run a command whose `words` include -z."""
        return self.run(words, *arguments).split("\0")[:-1]

    def get_relative_path(self, path: str) -> str:
        return relpath(realpath(path), self.root)

    def read_raw_status(self, prefix: str = "") -> WorkTreeStatus:
        """List all tracked changes, and the other files in the directory `prefix`."""
        status = WorkTreeStatus()
        words = "status -z --porcelain=v2 -b --no-ahead-behind --no-renames"
        entries = self.list_output_fields(f"{words} -uall --ignored=matching --", prefix or ".")
        if prefix:
            entries += self.list_output_fields(f"{words} -uno")
        for entry in dict.fromkeys(entries):
            kind, text = entry.split(" ", 1)
            if kind == "!":
                status.ignored.append(text.rstrip("/"))
            elif kind == "?":
                status.changes[text.rstrip("/")] = UNTRACKED
            elif kind == "u":
                path = text.split(" ", 9)[-1]
                status.unmerged.append(path)
                status.changes[path] = "UU"
            elif kind == "1":
                code, submodule, _, _, _, old_object, _, path = text.split(" ", 7)
                status.changes[path] = code
                if submodule.strip("NSC."):  # It has modified or untracked files.
                    status.repositories.append(path)
                elif "D" in code and not lexists(self.root / path):
                    status.deleted[path] = old_object
            elif text.startswith("branch.head "):
                status.branch = text.split()[1]
            elif text.startswith("branch.oid "):
                status.head = self.empty_tree if "(initial)" in text else text.split()[1]
        return status

    def read_head(self) -> str:
        """Return the commit of HEAD, or the empty tree if HEAD is unborn."""
        return self.run("rev-list -1 --ignore-missing HEAD --") or self.empty_tree

    def read_object_sizes(self, *names: str) -> Words:
        """Return the size of each object, or "missing"."""
        output = self.run("cat-file --batch-check=%(objectsize)", stdin="\n".join(names))
        return [line.split()[-1] for line in output.splitlines()]

    def list_branches(self) -> Words:
        return self.run("for-each-ref --format=%(refname:lstrip=2) refs/heads/").split()

    def list_unfinished_operations(self) -> Words:
        entries = os.listdir(self.directory)
        if "reftable" in entries:  # Refs are not files in that format.
            sizes = zip(OPERATION_REFS, self.read_object_sizes(*OPERATION_REFS), strict=True)
            entries += [ref for ref, size in sizes if size != "missing"]
        return [
            name for name in (*OPERATION_REFS, "rebase-merge", "rebase-apply") if name in entries
        ]

    def list_stashes(self, branch: str = "") -> dict[str, str]:
        """Return the names by id, of `branch` if given: all work trees share one stash."""
        if not any(
            (self.common_directory / name).exists() for name in ("logs/refs/stash", "reftable")
        ):
            return {}
        lines = self.run("stash list --no-show-signature", "--format=%H %gd %gs").splitlines()
        suffix = f"n {branch.replace('(detached)', '(no branch)')}:"  # "On" or "WIP on".
        return dict(line.split()[:2] for line in lines if not branch or suffix in line)

    def list_commits(self, base: str, head: str, *options: str) -> dict[str, bool]:
        """Return whether each commit in `base..head` is the agent's. Either may be a tree."""
        if base == head:
            return {}
        words = "rev-list --no-commit-header --no-show-signature"
        lines = self.run(words, "--format=%H %cn", *options, head, f"^{base}").splitlines()
        return {line.split()[0]: line.endswith(COMMITTER_SUFFIX) for line in lines}

    def list_agent_commits(self, base: str, head: str) -> Words:
        commits = self.list_commits(base, head)
        return [commit for commit in commits if commits[commit]]

    def describe_commits(self, commits: Iterable[str]) -> Lines:
        return self.run("show -s --no-show-signature", "--format=%h %s", *commits).splitlines()

    def list_diff_fields(self, options: str, old: str, new: str) -> Words:
        if old == new or not old or not new:
            return []
        return self.list_output_fields(f"diff-tree -z -r {options}", old, new)

    @lru_cache(8)  # noqa: B019
    def diff_trees(self, old: str, new: str) -> TreeChanges:
        """The result is cached, so a caller must not change it."""
        changes = {}
        for entry, path in batched(self.list_diff_fields("--no-renames", old, new), 2, strict=True):
            old_mode, new_mode, old_object, new_object, _ = entry.lstrip(":").split()
            changes[path] = Change(f"{old_mode} {old_object}", f"{new_mode} {new_object}")
        return changes

    def count_changed_lines(self, old: str, new: str) -> Counter[str]:
        counts: Counter[str] = Counter()
        for entry in self.list_diff_fields("--no-renames --numstat", old, new):
            added, deleted, path = entry.split("\t", 2)
            if added != "-":  # Otherwise the file is binary.
                counts[path] = int(added) + int(deleted)
        return counts

    def list_moved_paths(self, old: str, new: str, created: Paths) -> PathSet:
        """Return the paths that were moved, also if edited, unless to a path in `created`."""
        changes = self.diff_trees(old, new)
        entries = {change.new for change in changes.values() if not change.is_deletion}
        renames = self.list_diff_fields("-M25% --diff-filter=R --name-status", old, new)
        moved = {path for path in changes if changes[path].old in entries}
        return moved.union(
            source
            for _, source, target in batched(renames, 3, strict=True)
            if target not in created
        )

    @contextmanager
    def create_temporary_index(self) -> Iterator[str]:
        index = self.directory / f"piloop-{get_path_hash()}.index"
        remove_file(f"{index}.lock")  # It remains if git was killed.
        remove_file(index)
        try:
            yield str(index)
        finally:
            remove_file(index)

    def update_index(self, options: str, entries: Iterable[str], index: str | None) -> None:
        if stdin := "".join(f"{entry}\0" for entry in entries):
            self.run(f"update-index -z {options}", stdin=stdin, index=index)

    def stage_changes(self, status: WorkTreeStatus, index: str | None = None) -> str:
        """Stage all that is not excluded, and return the tree of the index."""
        # `--force-remove` also works for a path whose parent directory has become a symlink.
        removed = [path for path, code in status.changes.items() if code[1] == "D"]
        self.update_index("--force-remove --stdin", removed + status.staged_exclusions, index)
        changed = {path for path, code in status.changes.items() if code[1] not in ".D"}
        changed.difference_update(status.repositories)
        self.update_index("--add --remove --replace --stdin", changed, index)
        return self.run("write-tree", index=index)

    def write_tree(self, status: WorkTreeStatus) -> str:
        """Return a tree of all files that are not excluded. The real index is not changed."""
        if not status.changes and not status.staged_exclusions:
            return status.head
        with self.create_temporary_index() as index:
            with suppress(FileNotFoundError):  # git needs the mtime to detect recent changes.
                copy2(self.directory / "index", index)
            return self.stage_changes(status, index)

    def overlay_tree(self, tree: str, changes: TreeChanges) -> str:
        """Return `tree` with the new entries of `changes`."""
        if not changes:
            return tree
        with self.create_temporary_index() as index:
            self.run("read-tree", tree, index=index)
            entries = (f"{changes[path].new}\t{path}" for path in changes)
            self.update_index("--index-info", entries, index)
            return self.run("write-tree", index=index)


def is_secret(path: str) -> bool:
    return bool(re.search(SECRET_PATH, path))


def list_ancestors(path: str) -> Iterator[str]:
    """Yield the relative `path` and its parent directories."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def is_within_paths(path: str, paths: Container[str]) -> bool:
    return any(ancestor in paths for ancestor in list_ancestors(path))


def get_file_identity(path: str | Path) -> str:
    """Return what a move preserves. It differs from every relative path."""
    with suppress(OSError):
        status = os.lstat(path)
        return f"/{status.st_ino}.{status.st_mtime_ns}"  # Inodes alone are reused.
    return f"/{path}"


def has_parallel_move(old: str, new: str, status: WorkTreeStatus) -> bool:
    """Return whether the change of prefix from path `old` to `new` also moved tracked files."""
    while old and old[-1:] == new[-1:]:
        old, new = old[:-1], new[:-1]
    targets = {new + path.removeprefix(old) for path in status.deleted if path.startswith(old)}
    # Two unrelated packages often share one name, such as README.md.
    return len(targets & status.added) > min(1, len(targets) / 2)


def get_parent_directory(path: str) -> str:
    return path[: path.rfind("/") + 1] or "./"


def sort_by_subtree_weight(weights: dict[str, float]) -> Paths:
    """Sort the paths so that, as each is removed from the end, the last is in the heaviest subtree.

    From the deepest level up, a path's rank is its subtree's weight up to and including that path.
    """
    paths = list(weights)
    for depth in range(max((path.count("/") for path in paths), default=0) + 1, 0, -1):
        totals: dict[str, float] = {}
        ranks = {}
        for path in paths:
            subtree = "/".join(path.split("/")[:depth])
            ranks[path] = totals[subtree] = totals.get(subtree, 0) + weights[path]
        paths.sort(key=ranks.__getitem__)
    return paths


def list_oversized_groups(sizes: dict[str, int]) -> Paths:
    """Return the directories and files whose omission gets `sizes` within a checkpoint's limits."""
    byte_counts: Counter[str] = Counter()
    file_counts: Counter[str] = Counter()
    for path, size in sizes.items():
        # One large file must not cause the omission of the others in its directory.
        group = path if size >= MAX_UNTRACKED_BYTES else get_parent_directory(path)
        byte_counts[group] += size
        file_counts[group] += 1
    weights = {
        group: byte_counts[group] / MAX_UNTRACKED_BYTES + file_counts[group] / MAX_UNTRACKED_FILES
        for group in file_counts
    }
    groups = sort_by_subtree_weight(weights)
    byte_count, file_count = byte_counts.total(), len(sizes)
    omitted = []
    while byte_count >= MAX_UNTRACKED_BYTES or file_count >= MAX_UNTRACKED_FILES:
        group = groups.pop()
        omitted.append(group)
        byte_count -= byte_counts[group]
        file_count -= file_counts[group]
    return omitted


class WorkTree:
    """Applies the exclusions to the status, and saves checkpoints of the included files."""

    session_file = ""  # pi's `sessionDir` setting can put transcripts into the project.

    def __init__(
        self, git: GitRepository, state: WorkTreeState, options: Options, directory: StateDirectory
    ):
        self.git = git
        self.state = state
        self.options = options
        self.directory = directory
        self.output_files = os.fstat(1), os.fstat(2)
        # The paths that git has ignored in this loop, and the identities of the current files.
        self.ignored: set[str] = set()
        self.task_paths: Paths = []  # Ignored files that the current task may un-ignore.
        self.omitted: PathSet = set()  # Large files, and results of `get_parent_directory`.

    @property
    def base(self) -> Checkpoint:
        return self.state.base

    @cached_property
    def prefix(self) -> str:
        """The directory of the loop's files. Without `--commit`, other loops may run beside it."""
        return "" if self.options.commit else run_git(["rev-parse", "--show-prefix"])

    @cached_property
    def plan_paths(self) -> PathSet:
        """The plan and its target, if it is a symlink."""
        plan = self.options.plan
        if self.options.goal:
            return set()
        return {relpath(plan, self.git.root), self.git.get_relative_path(plan)}

    @cached_property
    def own_paths(self) -> PathSet:
        """In a goal too, an earlier loop's untracked plan stays out of the history."""
        options = self.options
        paths = [options.plan, get_prompt_path(options), options.log or LOG_PATH]
        return self.plan_paths.union(map(self.git.get_relative_path, paths))

    @contextmanager
    def suppress_git_errors(self) -> Iterator[None]:
        """Without `--commit`, the loop continues if there is no usable repository."""
        try:
            yield
        except (GitError, PermissionError) as error:
            if self.options.commit:
                raise
            warn_once("git cannot save checkpoints here, so overwritten files cannot be restored")
            log_verbose("git", error.evidence if isinstance(error, GitError) else str(error))

    def find_exclusion(self, path: str, status: WorkTreeStatus) -> tuple[Exclusion, str] | None:
        """Return the kind of exclusion of a new file, and the path that the rule matched."""
        file = f"{self.git.root}/{path}"
        if match := re.search(GENERATED_PATH, path):
            return Exclusion.GENERATED, match[0].strip("/")
        if is_secret(path):
            return Exclusion.SECRET, path
        if (self.options.commit and path in self.own_paths) or self.is_output_file(file):
            return Exclusion.OUTPUT, path
        for ancestor in list_ancestors(path):
            if ancestor in self.ignored or self.is_moved_ignored_file(ancestor, status):
                return Exclusion.IGNORED, ancestor
        if get_file_size(file) > MAX_COMMITTED_FILE_BYTES:
            is_in_lfs = self.git.run("check-attr filter --", path).endswith(": lfs")
            return None if is_in_lfs else (Exclusion.LARGE, path)
        return None

    def is_moved_ignored_file(self, path: str, status: WorkTreeStatus) -> bool:
        """A file that was also edited is recognized by its name, if tracked files moved with it."""
        root = self.git.root
        if get_file_identity(f"{root}/{path}") in self.ignored:
            return True
        name = basename(path)
        return bool(status.deleted) and any(
            old.endswith(name) and not lexists(root / old) and has_parallel_move(old, path, status)
            for old in self.ignored
        )

    def is_output_file(self, file: str) -> bool:
        if file.endswith(".jsonl") and self.session_file:
            return dirname(file) == dirname(realpath(self.session_file))
        return isfile(file) and (
            file.endswith("/nohup.out")
            or any(samestat(os.stat(file), output) for output in self.output_files)
            or bool(re.prefixmatch(FIRST_OUTPUT_LINE, read_raw_text(file, 20)))
        )

    def list_moved_files(self, paths: Paths, deleted_objects: set[str]) -> Paths:
        """Return the `paths` that have the contents of a deleted tracked file."""
        if not paths or not deleted_objects:
            return []
        sizes = set(self.git.read_object_sizes(*deleted_objects)) - {"0"}
        root = self.git.root
        paths = [
            path
            for path in paths
            if str(get_file_size(root / path)) in sizes and (root / path).is_file()
        ]
        stdin = "".join(dumps(path, ensure_ascii=False) + "\n" for path in paths)
        objects = self.git.run("hash-object --stdin-paths", stdin=stdin).split()
        return [path for path, name in zip(paths, objects, strict=True) if name in deleted_objects]

    def is_omitted(self, path: str) -> bool:
        return path in self.omitted or get_parent_directory(path) in self.omitted

    def omit_large_data(self, status: WorkTreeStatus) -> None:
        """An omission also applies to later checkpoints, so that they remain comparable."""
        untracked = [path for path, code in status.changes.items() if code == UNTRACKED]
        sizes = {
            path: get_file_size(f"{self.git.root}/{path}")
            for path in untracked
            if not self.is_omitted(path) and not re.search(GENERATED_PATH, path)
        }
        if groups := list_oversized_groups(sizes):
            log("warn", f"checkpoints omit large untracked data: {format_items(sorted(groups))}")
            self.omitted.update(groups)
        for path in filter(self.is_omitted, untracked):
            del status.changes[path]

    def read_status(self) -> WorkTreeStatus:
        """Return the status, with the exclusions applied."""
        git = self.git
        status = git.read_raw_status(self.prefix)
        base_head = self.base.head or status.head
        committed: Paths = []
        if not self.options.commit:
            self.omit_large_data(status)
        elif commits := git.list_agent_commits(base_head, status.head):
            words = "show -z --no-show-signature --format= --name-only -M --diff-filter=A"
            committed = git.list_output_fields(words, *commits)
            for path, change in git.diff_trees(base_head, status.head).items():
                if change.is_addition:
                    status.added.add(path)
                elif change.is_deletion:
                    status.deleted[path] = change.old.split()[1]
        new_paths = set(committed)
        for path, code in status.changes.items():
            was_unstaged = code == "D." and lexists(git.root / path)  # `git rm --cached`.
            if code == UNTRACKED or "A" in code or was_unstaged:
                new_paths.add(path)
        status.added |= new_paths
        self.apply_exclusions(status, new_paths, committed)
        self.add_nested_repositories(status, new_paths)
        return status

    def apply_exclusions(
        self, status: WorkTreeStatus, new_paths: PathSet, committed: Paths
    ) -> None:
        """`committed` has those of `new_paths` that are in the agent's commits."""
        for path in sorted(new_paths.difference(self.state.allowed_paths, self.task_paths)):
            if exclusion := self.find_exclusion(path, status):
                status.excluded[path] = exclusion
        movable = [path for path in status.excluded if not re.search(GENERATED_PATH, path)]
        for path in self.list_moved_files(movable, set(status.deleted.values())):
            del status.excluded[path]
        for path in status.excluded:
            if "A" in status.changes.pop(path, "A.") or path in committed:
                status.staged_exclusions.append(path)
        status.committed_secrets = [
            path for path in committed if path in status.excluded and is_secret(path)
        ]

    def add_nested_repositories(self, status: WorkTreeStatus, new_paths: PathSet) -> None:
        """git would commit a nested repository as a link with no content."""
        root = self.git.root
        submodules = read_raw_text(root / ".gitmodules")
        for path in new_paths.difference(status.excluded):
            if lexists(f"{root}/{path}/.git") and f"path = {path}\n" not in submodules:
                status.repositories.append(path)
        for path in self.ignored.intersection(status.repositories):  # `resume` accepted it.
            status.repositories.remove(path)
            status.changes.pop(path, None)
            status.excluded[path] = Exclusion.REPOSITORY, path

    def record_ignored_files(self, status: WorkTreeStatus) -> None:
        """Keep ignored files excluded, even if the agent changes `.gitignore` or moves them."""
        paths = {path for path in status.ignored if not re.search(GENERATED_PATH, path)}
        paths.update(name for kind, name in status.excluded.values() if kind in STORED_EXCLUSIONS)
        entries = paths.union(entry for entry in self.ignored if not entry.startswith("/"))
        for path in paths:
            file = f"{self.git.root}/{path}"
            contents = Path(file).rglob("*") if isdir(file) else []
            entries.add(get_file_identity(file))
            entries.update(map(get_file_identity, islice(contents, MAX_WATCHED_FILES)))
        self.ignored = entries
        self.directory.write(IGNORED_FILE, "\0".join(sorted(entries)))

    def protect_tree_from_gc(self, tree: str) -> None:
        """Put `tree` into a reflog, which `git push --mirror` does not publish, unlike a ref."""
        git = self.git
        values = tree, git.empty_tree
        stdin = "".join(f"start\nupdate {CHECKPOINT_REF} {value}\ncommit\n" for value in values)
        # All loops in a repository share the ref, and so its lock.
        git.run("-c core.filesRefLockTimeout=9000 update-ref --create-reflog --stdin", stdin=stdin)

    def build_checkpoint(self, status: WorkTreeStatus) -> Checkpoint:
        self.state.ref_prefix = CHECKPOINT_REF
        tree = self.git.write_tree(status)
        stashes = list(self.git.list_stashes(status.branch))
        has_work = self.has_uncommitted_work(status)
        return Checkpoint(status.head, tree, has_work, stashes, status.staged_exclusions)

    def save_checkpoint(self) -> Checkpoint:
        status = self.read_status()
        self.record_ignored_files(status)
        checkpoint = self.build_checkpoint(status)
        if checkpoint.tree != status.head:
            self.protect_tree_from_gc(checkpoint.tree)
        return checkpoint

    def set_base(self, checkpoint: Checkpoint) -> None:
        """Replace the base between two tasks. The next task replaces an empty one."""
        self.state.base = checkpoint

    def has_uncommitted_work(self, status: WorkTreeStatus) -> bool:
        return not self.own_paths.issuperset(status.changes)

    def list_changes(self, old: str, new: str, is_global: bool = False) -> TreeChanges:
        """Compare two trees, except for the plan, and only within `prefix` unless `is_global`."""
        prefix = "" if is_global else self.prefix
        return {
            path: change
            for path, change in self.git.diff_trees(old, new).items()
            if path.startswith(prefix)
            and path not in self.plan_paths
            and not (change.is_deletion and self.is_omitted(path))
        }

    def list_lost_paths(
        self, before: Checkpoint, after: Checkpoint, was_discarded: bool, created: Paths
    ) -> Paths:
        """Return the files whose uncommitted changes in `before` are missing from `after`."""
        git = self.git
        # A discarding git command also reaches the files outside the loop's directory.
        uncommitted = self.list_changes(before.head, before.tree, is_global=was_discarded)
        if not uncommitted:
            return []
        changes = git.diff_trees(before.tree, after.tree)
        lost = set()
        edited = []
        for path in changes.keys() & uncommitted.keys():
            if changes[path].is_deletion:  # The file may only be ignored, excluded or omitted now.
                file = git.root / path
                if not file.is_file() and not file.is_symlink():
                    lost.add(path)
            elif changes[path].new == uncommitted[path].old:
                lost.add(path)
            # git cannot revert a file that HEAD lacks, and others edit the files outside `prefix`.
            elif not uncommitted[path].is_addition and path.startswith(self.prefix):
                edited.append(path)
        if was_discarded and edited:
            from_head = git.count_changed_lines(before.head, after.tree)
            from_checkpoint = git.count_changed_lines(before.tree, after.tree)
            lost.update(path for path in edited if from_head[path] < from_checkpoint[path])
        if lost:
            lost -= git.list_moved_paths(before.tree, after.tree, created)
        return sorted(lost)

    def build_restore_finding(self, tree: str, paths: Paths) -> Finding:
        """Return `paths`, and the command that restores them from `tree`."""
        words = ["git", "-C", str(self.git.root), "restore", f"--source={tree}"]
        if len(paths) <= 20 and all(re.fullmatch(PLAIN_PATH, path) for path in paths):
            words += ["--", *paths]
        else:  # A line of output cannot hold these paths exactly.
            text = "".join(f":(literal){path}\0" for path in paths)
            name = f"paths-{zlib.crc32(fsencode(text)):x}"
            self.directory.write(name, text)
            file = abspath(f"{STATE_DIRECTORY}/{name}")
            words += ["--pathspec-file-nul", f"--pathspec-from-file={file}"]
        return Finding(format_items(paths), shlex.join(words))

    def save_pause_checkpoint(self) -> None:
        if not self.state.pause.tree:  # Otherwise the resume failed before it cleared that.
            self.state.pause = self.save_checkpoint()

    def accept_pause_changes(self, has_open_task: bool, accepts_commits: bool) -> None:
        """Accept what the user has staged, un-ignored or changed during the pause."""
        state = self.state
        pause = state.pause
        trees = {state.base.head, state.base.tree, pause.tree} - {""}
        if not has_open_task or "missing" in self.git.read_object_sizes(*trees):
            self.set_base(Checkpoint())
        status = self.read_status()
        state.allowed_paths = [
            path for path in state.allowed_paths if not is_within_paths(path, status.ignored)
        ]
        if pause.tree:
            state.allowed_paths += set(status.staged_exclusions) - {*pause.staged_exclusions}
        if accepts_commits:
            self.ignored.update(status.repositories)
        status = self.read_status()
        self.ignored.clear()  # Only the paths that are still ignored or excluded remain.
        self.record_ignored_files(status)
        if pause.tree and state.base.tree:
            self.update_base(self.save_checkpoint(), accepts_commits)
        state.pause = Checkpoint()

    def update_base(self, now: Checkpoint, accepts_commits: bool) -> None:
        """Add the changes made during the pause to the base, so that they are not the task's."""
        git = self.git
        base, pause = self.base, self.state.pause
        old_head = base.head if accepts_commits else pause.head
        edits = git.diff_trees(pause.tree, now.tree)
        # A rollback could not separate two edits of one file, so it backs up both.
        shared = git.diff_trees(base.tree, pause.tree) if self.options.commit else {}
        changes = {path: edits[path] for path in edits if path not in shared}
        base.tree = git.overlay_tree(base.tree, git.diff_trees(old_head, now.head) | changes)
        self.protect_tree_from_gc(base.tree)
        base.has_uncommitted_work = now.has_uncommitted_work
        base.stashes += set(now.stashes) - set(pause.stashes)
        was_rewritten = old_head != now.head and git.list_commits(now.head, base.head, "-1")
        if old_head == base.head or was_rewritten:
            base.head = now.head


class Committer:
    """Without `--commit`, nothing is committed or rolled back. See `GitCommitter`."""

    def validate(self, was_paused: bool) -> None:
        pass

    def prepare_run(self) -> Environment:
        return {}

    def require_index_unlocked(self) -> None:
        pass

    def require_safe_state(self) -> None:
        pass

    def commit(self, record: IterationRecord) -> None:
        pass

    def recover_commit(self, record: IterationRecord) -> bool:
        return True

    def unstage_plan(self) -> None:
        pass

    def begin_review(self, checkpoint: Checkpoint) -> None:
        pass

    def roll_back_review(self, record: IterationRecord) -> None:
        pass

    def roll_back_task(self, record: IterationRecord) -> Lines:
        return []

    def get_diff_base(self, base: Checkpoint) -> str:
        return base.tree

    def list_backups(self, records: Records) -> Lines:
        return []

    def list_final_warnings(self) -> Lines:
        return []


def require_no_overwrite(git: GitRepository, changes: TreeChanges) -> None:
    """Pause if undoing the deletions in `changes` would delete an ignored or excluded file."""
    backed_up = {git.root / path for path in changes if not changes[path].is_deletion}
    for path in [git.root / path for path in changes if changes[path].is_deletion]:
        existing = next(filter(lexists, [path, *path.parents]))
        for file in [existing, *(path.rglob("*") if existing == path else [])]:
            if file not in backed_up and not file.is_dir(follow_symlinks=False):
                target = f"{git.directory}/piloop-moved-{time_ns()}"
                raise LoopExit(
                    Status.BLOCKED,
                    f"The rollback would delete {file}, which no backup has. Move it.",
                    f"git ignores or piloop excludes {file}.",
                    repair_command=shlex.join(["mv", str(existing), target]),
                )


class GitCommitter(Committer):
    """Commits accepted work, and moves all other work to backup branches."""

    def __init__(self, tree: WorkTree, state: CommitState, save: Callback):
        self.tree = tree
        self.git = tree.git
        self.options = tree.options
        self.state = state
        self.save = save

    def validate(self, was_paused: bool) -> None:
        """Raise unless git can commit, and the first commit would contain only work."""
        git = self.git
        tree = self.tree
        self.create_commit(git.empty_tree, git.empty_tree, "Test the identity and the key", True)
        if was_paused:
            return
        # The user may have rewritten the commits of a completed plan.
        tree.set_base(Checkpoint())
        self.state.accepted_commit = ""
        tree.state.allowed_paths = tree.read_status().staged_exclusions
        status = tree.read_status()
        self.state.branch = status.branch
        if is_within_paths(git.get_relative_path("."), status.ignored):
            raise UsageError("--commit would commit nothing: git ignores this directory.")
        self.require_safe_state()
        uncommitted = format_items(
            path
            for path, code in status.changes.items()
            if path not in tree.own_paths
            and (code != UNTRACKED or get_file_size(git.root / path))  # `tee` creates it empty.
        )
        if uncommitted:
            raise UsageError(
                f"--commit found uncommitted changes: {uncommitted}. Commit, stash or ignore them."
            )

    @cached_property
    def identity(self) -> str:
        """The user as a committer: "NAME <EMAIL>"."""
        return self.git.run("var GIT_COMMITTER_IDENT").rsplit(" ", 2)[0]

    @property
    def agent_name(self) -> str:
        return self.identity.rpartition(" <")[0] + COMMITTER_SUFFIX

    @cached_property
    def implicit_signing_key(self) -> str:
        """The key id that git derives from the committer's name, or "" if it does not."""
        uses_ssh = self.git.run("config --default= gpg.format") == "ssh"
        if uses_ssh or self.git.run("config --default= user.signingKey"):
            return ""
        return self.identity

    def prepare_run(self) -> Environment:
        """Lock the work tree, and return the variables that mark the agent's commits."""
        git = self.git
        if not try_lock(os.open(git.directory, O_RDONLY)):
            raise UsageError("Another loop commits in this work tree. Use a separate git worktree.")
        file = git.directory / "piloop.gitconfig"
        remove_file(file)
        git.run("config --file", str(file), "committer.name", self.agent_name)
        if self.implicit_signing_key:
            git.run("config --file", str(file), "user.signingKey", self.implicit_signing_key)
        settings = {}
        if name := environ.get("GIT_COMMITTER_NAME"):  # The variable would override the file.
            settings["committer.name"] = name
        # The file does not apply to a repository that a test creates.
        settings[f"includeIf.gitdir:{glob.escape(str(git.directory))}.path"] = str(file)
        count = int(environ.get("GIT_CONFIG_COUNT") or 0)  # The user's settings stay in effect.
        variables = {"GIT_COMMITTER_NAME": None, "GIT_CONFIG_COUNT": str(count + len(settings))}
        for index, key in enumerate(settings, count):
            variables[f"GIT_CONFIG_KEY_{index}"] = key
            variables[f"GIT_CONFIG_VALUE_{index}"] = settings[key]
        return variables

    def create_commit(self, tree: str, parent: str, message: str, may_sign: bool = False) -> str:
        """Create a commit without hooks. It counts as the agent's, also after a crash."""
        git = self.git
        arguments = ["-C", str(git.root), "commit-tree", tree + "^{tree}"]
        if parent != git.empty_tree:
            arguments += ["-p", parent]
        # `commit-tree` ignores commit.gpgsign.
        if may_sign and git.run("config --bool --default=no commit.gpgsign") == "true":
            arguments.append(f"-S{self.implicit_signing_key}")
        return run_git(arguments, message, GIT_COMMITTER_NAME=self.agent_name)

    def find_index_lock(self) -> str:
        lock = self.git.directory / "index.lock"
        return "" if reactor.wait_until(lambda: not lock.exists(), 10) else str(lock)

    def require_index_unlocked(self) -> None:
        if lock := self.find_index_lock():
            summary = "git's index is locked. If no git command is running, delete the lock."
            raise LoopExit(Status.BLOCKED, summary, lock, repair_command=shlex.join(["rm", lock]))

    def find_unsafe_git_state(self, status: WorkTreeStatus) -> str:
        """Return why a commit or a rollback would lose or leak work, or ""."""
        base = self.tree.base.head
        if operations := format_items(self.git.list_unfinished_operations()):
            return f"finish or abort the merge, rebase or cherry-pick ({operations})"
        if status.unmerged:
            return f"resolve the unmerged paths and `git add` them: {format_items(status.unmerged)}"
        if status.branch != self.state.branch and re.prefixmatch(UNSUITABLE_BRANCH, status.branch):
            return f"HEAD is detached or on a backup branch; run `git switch {self.state.branch}`"
        if base and self.git.list_commits(status.head, base, "-1"):
            return f"HEAD does not contain the accepted commit {base}; restore it"
        if secrets := format_items(status.committed_secrets):
            return f"a commit contains {secrets}; undo it with `git reset {base}`"
        if repositories := format_items(status.repositories):
            return f"a submodule or nested repository has changes: {repositories}"
        return add_label("the index is locked by ", self.find_index_lock())

    def require_safe_state(self) -> None:
        """Raise LoopExit unless git can commit and roll back."""
        self.require_index_unlocked()
        status = self.tree.read_status()
        if problem := self.find_unsafe_git_state(status):
            summary = f"git needs manual intervention: {problem}."
            evidence = f"HEAD is {status.head[:12]} on {status.branch}."
            raise LoopExit(Status.BLOCKED, summary, evidence, cause=Cause.GIT)
        self.state.start_commit = self.state.start_commit or status.head
        self.state.accepted_commit = self.state.accepted_commit or status.head
        self.log_branch_and_exclusions(status)

    def log_branch_and_exclusions(
        self, status: WorkTreeStatus, record: IterationRecord | None = None
    ) -> None:
        """Log a change of the branch, and each exclusion once."""
        if self.state.branch not in ("", status.branch):
            log("warn", f"commits now go to the branch {status.branch}")
        self.state.branch = status.branch
        for kind, name in status.excluded.values():
            if name not in self.state.excluded and name not in self.tree.plan_paths:
                self.state.excluded[name] = kind
                log("warn", f"excluded from commits ({kind}): {name}")
                if record and kind not in UNREPORTED_EXCLUSIONS:
                    record.warnings.append(f"{name} was excluded ({kind})")

    def commit(self, record: IterationRecord) -> None:
        """Commit the work tree with the repository's hooks, or raise a rejection."""
        git = self.git
        message = render_commit_message(record.summary, "" if self.options.goal else record.task)
        # An automatic `git gc` would be terminated with the hooks' other processes.
        words = "-c gc.auto=0 -c maintenance.auto=0 commit -qF - --allow-empty --cleanup=whitespace"
        command = ["git", "-C", str(git.root), *words.split()]
        was_repeated = False
        for _ in range(20):
            status = self.tree.read_status()
            if problem := self.find_unsafe_git_state(status):
                raise IterationError(Outcome.REJECTED, "git cannot commit", problem)
            self.log_branch_and_exclusions(status, record)
            self.tree.record_ignored_files(status)
            staged_tree = git.stage_changes(status)
            has_changes = status.changes or git.diff_trees(status.head, staged_tree)
            if not has_changes and not self.should_run_hook(status):
                return self.accept_commit(record, status.head)
            result = run_command(command, lambda: self.options.iteration_timeout, message)
            if not result.has_failed:
                return self.accept_commit(record, git.read_head())
            if wait_for_index_lock(result.output):
                continue
            log_lines("output", get_output_tail(result.output))
            if result.exit_code is not None:  # After a timeout in `post-commit`, a commit exists.
                record.commit_parent = ""
            if result.exit_code == GIT_FATAL_EXIT_CODE:
                break
            # Repeat after a formatter. A cached linter could pass too, but it only adds files.
            changes = git.diff_trees(staged_tree, git.write_tree(self.tree.read_status()))
            if was_repeated or all(change.is_addition for change in changes.values()):
                raise IterationError(Outcome.REJECTED, f"a git hook {result}", output=result.output)
            was_repeated = True
        summary = "git commit failed, but not in a hook. Check the signing key and the repository."
        raise LoopExit(Status.BLOCKED, summary, f"git commit {result}; the log has its output.")

    def should_run_hook(self, status: WorkTreeStatus) -> bool:
        """Return whether a `pre-commit` hook must check what the agent has committed itself."""
        if self.options.goal or status.head == self.tree.base.head:
            return False
        hook = self.git.run("rev-parse --git-path hooks/pre-commit")
        return os.access(self.git.root / hook, os.X_OK)

    def recover_commit(self, record: IterationRecord) -> bool:
        """Return whether the work was committed, even if git was interrupted afterwards."""
        if record.commit_parent and not record.commit:
            start = render_commit_message(record.summary).partition("\n")[0][:40]
            head = self.git.read_head()
            commits = self.git.list_commits(record.commit_parent, head, "-F", f"--grep={start}")
            if commits:
                self.accept_commit(record, list(commits)[-1])
        return bool(record.commit)

    def accept_commit(self, record: IterationRecord, commit: str) -> None:
        base = self.tree.base
        if commit == base.head:  # The work has changed nothing.
            return
        record.commit = self.state.accepted_commit = commit
        paths = self.tree.list_changes(base.head, commit)
        log("commit", f"{commit[:7]} {format_items(paths) or 'no file changed'}")
        earlier = self.git.diff_trees(base.head, base.tree)
        if outside := format_items(path for path in paths if path in earlier):
            record.warnings.append(f"the commit includes changes made outside the task: {outside}")
            log("warn", record.warnings[-1])

    def unstage_plan(self) -> None:
        """Remove a done marker from the index, where the agent or a failed commit may leave it."""
        changes = self.git.read_raw_status().changes
        paths = [path for path in self.tree.plan_paths if changes.get(path, ".")[0] not in ".?"]
        if paths and not self.find_index_lock():
            self.git.run("reset -q --", *paths)

    def create_backup(self, changes: TreeChanges, parent: str, title: str) -> str:
        git = self.git
        branches = git.list_branches()
        # A ref cannot also be a directory.
        prefix = "piloop-backup" if "piloop" in branches else "piloop"
        words = re.findall("[a-z0-9]+", title.lower())
        branch = name = f"{prefix}/{'-'.join(words[:6])[:40] or 'task'}"
        number = 1
        while branch in branches:
            number += 1
            branch = f"{name}-{number}"
        message = render_commit_message(f"Backup: {title}")
        commit = self.create_commit(git.overlay_tree(parent, changes), parent, message)
        git.run("update-ref", f"refs/heads/{branch}", commit, "")
        self.state.backups[branch] = list(changes)
        log("backup", f"{branch} has {format_items(changes)}")
        return branch

    def restore_tree(self, base: Checkpoint, record: IterationRecord) -> Paths:
        """Back up the changes since `base` on `record.branch`, and then remove them.

        Commits stay, unless all are the agent's. Return the paths that could not be restored.
        """
        git = self.git
        tree = self.tree
        status = tree.read_status()
        tree.record_ignored_files(status)  # The rollback may remove a rule of `.gitignore`.
        self.log_branch_and_exclusions(status, record)
        current = git.stage_changes(status)
        head = git.read_head()  # After `current`, which may have the user's newest commit.
        tip = base.head if all(git.list_commits(base.head, head, "--no-merges").values()) else head
        target = git.overlay_tree(base.tree, git.diff_trees(base.head, tip))
        reverse = tree.list_changes(current, target)
        for path, (kind, _) in status.excluded.items():
            # A file of another kind in `target` was tracked, so it is restored.
            if kind in UNREPORTED_EXCLUSIONS:
                reverse.pop(path, None)
        if not reverse:
            return []
        target = git.overlay_tree(current, reverse)
        changes = git.diff_trees(target, current)
        branch = self.create_backup(changes, tip, record.task)
        if not record.branch:  # After a crash, the first backup is the complete one.
            record.branch = branch
            record.files = sorted(changes)
        self.save()
        require_no_overwrite(git, changes)
        # `read-tree` resets the permissions of a file, even if its 6-digit mode in git is the same.
        modified = [git.root / path for path, (old, new) in changes.items() if old[:6] == new[:6]]
        modes = {file: file.stat().st_mode for file in modified if not file.is_symlink()}
        git.run("update-index -q --refresh")
        git.run("read-tree -m -u", current, target)  # This fails if a file has changed since.
        for file, mode in modes.items():
            file.chmod(mode)
        return list(tree.list_changes(target, git.write_tree(tree.read_status())))

    def begin_review(self, checkpoint: Checkpoint) -> None:
        self.state.review = checkpoint

    def roll_back_review(self, record: IterationRecord) -> None:
        backup = IterationRecord(task=f"Review of {record.task}", warnings=record.warnings)
        self.restore_tree(self.state.review, backup)
        if backup.branch:
            record.warnings.append(f"the reviewer's changes are on {backup.branch}")

    def roll_back_task(self, record: IterationRecord) -> Lines:
        """Return a description of each commit or change that stays although it is unverified."""
        git = self.git
        base = self.tree.base
        self.require_safe_state()
        remaining = [f"still changed: {path}" for path in self.restore_tree(base, record)]
        head = git.read_head()  # The user may have just made a commit.
        commits = git.list_commits(base.head, head, "--no-merges")
        tip = base.head if all(commits.values()) else head
        if tip == head and any(commits.values()):
            remaining += [f"not reverted: {line}" for line in git.describe_commits(commits)]
        # The branch gets the tree of `tip` again, but with the current plan if git tracks that.
        changes = git.diff_trees(tip, git.run("write-tree"))
        plan_changes = {path: changes[path] for path in changes if path in self.tree.plan_paths}
        new_tree = git.overlay_tree(tip, plan_changes)
        git.run("read-tree --reset", new_tree)
        if git.diff_trees(head, new_tree):
            body = join_paragraphs(record.marker.strip("[]"), add_label("Backup: ", record.branch))
            message = render_commit_message(f"BLOCKED: {record.task}\n{body}")
            old_head = "" if head == git.empty_tree else head
            head = self.create_commit(new_tree, head, message, True)
            git.run("update-ref -m", "commit: BLOCKED", "HEAD", head, old_head)
        if not remaining:
            self.state.accepted_commit = head
        return remaining

    def get_diff_base(self, base: Checkpoint) -> str:
        """Return what a review compares the work tree with."""
        return self.state.start_commit if self.options.goal else base.head

    def list_backups(self, records: Records) -> Lines:
        """Describe each backup that still exists, unless its task has been completed since."""
        latest = {record.key: record for record in records}
        obsolete = {record.branch for record in records if latest[record.key].is_completed}
        branches = set(self.git.list_branches()) - obsolete
        return [
            f"{branch} has {format_items(files)}"
            for branch, files in self.state.backups.items()
            if branch in branches
        ]

    def list_final_warnings(self) -> Lines:
        git = self.git
        status = self.tree.read_status()
        excluded = {
            f"{name} ({kind})"
            for kind, name in status.excluded.values()
            if kind not in UNREPORTED_EXCLUSIONS
        }
        warnings = [add_label("not committed: ", format_items(sorted(excluded)))]
        if commits := git.list_agent_commits(
            self.state.accepted_commit or status.head, status.head
        ):
            described = format_items(git.describe_commits(commits), "; ")
            warnings.append(f"the branch has unverified commits of the agent: {described}")
        return warnings


# === Pi ===========================================================================================

# pi loads this at each new session. It only forwards; `AgentRun.answer_extension` decides.
EXTENSION = """\
import { VERSION } from "@earendil-works/pi-coding-agent";
import { isRetryableAssistantError } from "@earendil-works/pi-ai";

export default function (pi) {
  const notify = (ctx, key, data) => ctx.ui.setStatus(key, JSON.stringify(data));
  const request = async (ctx, data) =>
    JSON.parse((await ctx.ui.input("piloop", JSON.stringify(data))) ?? "{}");
  const toText = (value) => {
    if (Array.isArray(value)) return value.map(toText).join("\\n");
    return value && typeof value === "object" ? JSON.stringify(value) : value;
  };
  // Another extension, or a conversation that was continued in plain pi, can remove the tool.
  const enableTool = () => {
    const tools = pi.getActiveTools();
    if (!tools.includes("loop_decision")) pi.setActiveTools([...tools, "loop_decision"]);
  };
  const watchedCalls = new Set();
  const piTag = process.env.PILOOP_RUN;
  let run = {};
  let promptOptions = {};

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
    prepareArguments: (input) =>
      Object.fromEntries(Object.entries(input).map(([key, value]) => [key, toText(value)])),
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
    enableTool();
    notify(ctx, "piloop-session", {
      version: VERSION,
      hasTool: pi.getActiveTools().includes("loop_decision"),
      isTrusted: ctx.isProjectTrusted(),
      defaultProvider: ctx.scopedModels?.length ? null : pi.getSettings?.().defaultProvider,
      model: [`${ctx.model?.provider ?? "unknown"}/${ctx.model?.id}`, pi.getThinkingLevel()],
      file: ctx.sessionManager.getSessionFile() ?? "",
    });
  });

  pi.on("before_agent_start", async (event, ctx) => {
    enableTool();
    run = await request(ctx, { event: "run" });
    // Providers cache the system prompt across sessions, but not the first message.
    promptOptions = event.systemPromptOptions;
    if (run.context) promptOptions.sections.plan = run.context;
    process.env.PILOOP_RUN = piTag + "agent-";
    process.env.PILOOP_TASK = run.task ?? "";
  });
  // An extension that replaces the system prompt drops the sections.
  pi.on("agent_start", () => {
    if (run.context && promptOptions.forceSystemPrompt?.includes(run.context) === false) {
      promptOptions.forceSystemPrompt += `\\n\\n${run.context}`;
    }
  });
  // The MCP servers of the next session must not count as processes of the agent.
  pi.on("session_shutdown", () => void (process.env.PILOOP_RUN = piTag));

  pi.on("before_provider_request", ({ payload }) => {
    const key = ["prompt_cache_key", "promptCacheKey"].find((name) => payload?.[name]);
    if (key && run.cacheKey) return { ...payload, [key]: run.cacheKey };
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

  // pi awaits these handlers, so piloop reads the plan directly before and after a call.
  pi.on("tool_call", async ({ toolCallId: id, toolName: name, input }, ctx) => {
    if (name === "loop_decision") return;
    const { block, timeout, watch } = await request(ctx, { event: "call", id, name, input });
    if (watch) watchedCalls.add(id);
    if (block) return { block, reason: "piloop is ending this iteration.", terminate: true };
    if (name === "bash") input.timeout = timeout;
  });
  pi.on("tool_execution_end", async ({ toolCallId: id }, ctx) => {
    if (watchedCalls.delete(id)) await request(ctx, { event: "call_end", id });
  });

  pi.on("message_end", ({ message }, ctx) => {
    if (isRetryableAssistantError(message)) notify(ctx, "piloop", { event: "retryable" });
  });
}
"""

MAX_RPC_RECORD_BYTES = 64 * MB
MAX_BASH_TIMEOUT_SECONDS = 2_000_000  # pi's limit.
FALLBACK_AFTER_SECONDS = 60
UNPARSED_EVENTS = b'{"type":"message_update"', b'{"type":"tool_execution_update"'
DIALOG_METHODS = "select", "confirm", "input", "editor"
OTHER_TOOL_NAME = r"(?<![^,\s])(?![+-]?loop_decision\b)[^,\s]+"
GIT_DISCARD_COMMAND = r"""(?x) \bgit (?: \s+ -[Cc] \s+ \S+ | \s+ --\S+ )* \s+ (?:
      checkout \b (?! [^|;&\n]* \s -\w*[bB]\b )
    | restore \b (?! (?! [^|;&\n]* \s (?:--worktree|-W)\b ) [^|;&\n]* \s (?:--staged|-S)\b )
    | reset \b [^|;&\n]* \s --hard
    | clean \b (?! [^|;&\n]* \s (?:--dry-run|-\w*n) )
    | stash \s+ (?:drop|clear) )
"""
CAT_REDIRECTION = r"""(?x)
    \bcat \s* (?: <<-? \s* [^\s>]+ \s* )? >>? \s*               # With any here-document.
    (?P<quote> ["']? ) (?P<path> .+? ) (?P=quote) (?! [^\s;<&|)] )
"""
REMINDER = "piloop has no valid decision. Finish the work, then call the loop_decision tool."
RETRY_MESSAGE = "The model provider was unavailable. Continue where you stopped."


def build_pi_arguments(options: Options, excluded_tools: str) -> Words:
    """Return the arguments that `options` pass to pi, with the decision tool always enabled."""
    values = {name: getattr(options, name) for name in list_options("forward")}
    values["exclude_tools"] += f",{excluded_tools}"
    for name in "tools", "exclude_tools":
        values[name] = ",".join(re.findall(OTHER_TOOL_NAME, values[name]))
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


def parse_json(text: str) -> Json:
    """Return an empty object unless `text` is a JSON object."""
    with suppress(ValueError, RecursionError):
        return loads(text) if text.startswith("{") else {}
    return {}


def get_number(source: Any, *keys: str) -> float:
    """Return the nested value of the JSON `source`, or 0 unless it is a plausible quantity."""
    for key in keys:
        source = source.get(key) if isinstance(source, dict) else None
    return source if isinstance(source, int | float) and 0 < source < 1e12 else 0


def parse_model(text: str) -> Model:
    name, _, level = text.rpartition(":")
    return Model(name, level) if re.fullmatch(THINKING_LEVELS, level) else Model(text)


class PiClient:
    """One pi process at a time: its RPC protocol, its dialogs and its sessions."""

    child: ChildProcess | None = None
    request_count = 0
    last_output_at = last_token_at = 0.0
    default_model = Model()  # The one that pi starts with.
    model = Model()  # The one that the session uses.

    def __init__(
        self, directory: StateDirectory, options: Options, role: str, excluded_tools: str = ""
    ):
        self.directory = directory
        self.options = options
        self.role = role
        self.arguments = build_pi_arguments(options, excluded_tools)
        self.environment: Environment = {}
        self.agent_tag = f"{reactor.run_tag}{role}-agent-"
        self.on_event: Callable[[Json], Json | None] = lambda _event: None
        self.responses: dict[int, Json] = {}
        self.session: Json = {}  # What the extension reported when the session started.

    @property
    def is_running(self) -> bool:
        return bool(self.child and not self.child.has_exited())

    @property
    def session_file(self) -> str:
        return str(self.session.get("file", ""))

    def start(self, session_file: str = "") -> None:
        # A killed pi can leave a lock, on which the next one fails for 10 s or waits for 30 s.
        for retries_left in reversed(range(12)):
            self.spawn(session_file)
            try:
                self.request("get_state", min_timeout=45)
                break
            except IterationError as error:
                if "ELOCKED" not in error.output or not retries_left:
                    raise
                reactor.sleep(1)
        self.default_model = self.model

    def spawn(self, session_file: str) -> None:
        self.close()
        self.directory.write("extension.js", EXTENSION)
        arguments = ["--mode", "rpc", "-e", abspath(".piloop/extension.js")]
        arguments += self.arguments
        name, thinking = self.default_model
        for flag, value in ("--model", name), ("--thinking", thinking), ("--session", session_file):
            if value:
                arguments += [flag, value]
        self.session = {}
        try:
            command = [*map(expanduser, shlex.split(self.options.pi_bin)), *arguments]
            on_stdout = partial(self.read_records, bytearray())
            self.child = ChildProcess(command, self.role, self.environment, on_stdout)
        except (OSError, ValueError) as error:
            detail = f"{error}. To install pi, run {INSTALL_PI}"
            raise IterationError(Outcome.ERROR, "cannot execute --pi-bin", detail) from error

    def close(self, grace: float = 5) -> None:
        """Close stdin first: a signal during an OAuth refresh can log the user out."""
        if self.child:
            self.child.write(close=True)
            reactor.wait_until(self.child.has_exited, grace)
            terminate_processes(self.child.tag, is_logged=True)

    def terminate_agent_processes(self) -> None:
        terminate_processes(self.agent_tag, is_logged=True)

    def write_record(self, record: Json) -> None:
        text = serialize(record)
        if self.options.debug:
            log("rpc", f"> {text}")
        assert self.child
        self.child.write(text.encode())

    def send(self, command: str, **arguments: str) -> int:
        self.request_count += 1
        self.write_record({"type": command, "id": self.request_count, **arguments})
        return self.request_count

    def raise_failure(self) -> NoReturn:
        """Terminate a pi that has exited or does not respond, and end the iteration."""
        assert self.child
        code = self.child.process.returncode
        self.close(grace=0)
        if code is None:
            reason = f"pi did not respond within --abort-grace {self.options.abort_grace:g}"
        elif code < 0:
            reason = f"pi was killed by signal {-code}"
        elif code:
            reason = f"pi exited with code {code}"
        else:
            reason = "pi exited with code 0; an extension may have opened a dialog at start-up"
        raise IterationError(Outcome.ERROR, reason, output=get_output_tail(self.child.get_output()))

    def request(
        self, command: str, min_timeout: float = 0, interruptible: bool = True, **arguments: str
    ) -> Json:
        request_id = self.send(command, **arguments)
        timeout = max(self.options.abort_grace, min_timeout)
        reactor.wait_until(
            lambda: not self.is_running or request_id in self.responses, timeout, interruptible
        )
        if request_id not in self.responses:
            self.raise_failure()
        return self.responses.pop(request_id)

    def open_new_session(self, name: str) -> None:
        """pi reads AGENTS.md at this point, so a check or a rollback must have finished."""
        self.directory.flush()  # pi reloads the extension, which the agent may have deleted.
        response = {}
        if self.is_running:
            response = self.request("new_session", min_timeout=10)
        if response.get("data") != {"cancelled": False}:  # An extension can veto `new_session`.
            self.start()
        self.send("set_session_name", name=shorten_text(name, 100))

    def set_model(self, model: Model) -> None:
        if model == self.model:
            return
        provider, _, model_id = model.name.partition("/")
        response = self.request("set_model", provider=provider, modelId=model_id)
        if not response.get("success"):
            self.close()  # A new pi starts with `default_model`, even if it does not list it.
            raise IterationError(
                Outcome.ERROR, f"pi cannot use {model}", str(response.get("error"))
            )
        self.request("set_thinking_level", level=model.thinking)  # `set_model` resets it.
        self.model = model

    def read_records(self, buffer: bytearray, data: bytes) -> None:
        self.last_output_at = reactor.update_clock()
        if UNPARSED_EVENTS[0] in data:
            self.last_token_at = reactor.clock
        for line in split_records(buffer, data):
            text = line.decode(errors="replace")
            if self.options.debug:
                log("rpc", f"< {text}")
            if record := parse_json(text):
                self.handle_record(record)
            else:  # An extension can print lines that are not JSON.
                log_verbose("stdout", text[:KB])

    def handle_record(self, record: Json) -> None:
        """The patterns here and in `AgentRun` test the types, so they skip a malformed record."""
        match record:
            case {"type": "response", "id": int(request_id)}:
                self.responses[request_id] = record
            case {"statusKey": "piloop-session", "statusText": text}:
                self.session = loads(text)
                self.model = Model(*self.session["model"])
            case {"statusKey": "piloop", "statusText": text}:
                self.on_event(loads(text))
            case {"method": method, "id": dialog_id} if method in DIALOG_METHODS:
                answer: Json = {"cancelled": True}
                try:
                    answer = self.choose_answer(record)
                finally:  # pi blocks until it gets a reply, so send one after an exception too.
                    self.write_record({"type": "extension_ui_response", "id": dialog_id} | answer)
            case {"method": "notify", "message": text} | {"type": "extension_error", "error": text}:
                log("notify", shorten_text(str(text)))
            case {"statusText": str(text)}:
                log_verbose("status", text)
            case _:
                self.on_event(record)

    def choose_answer(self, dialog: Json) -> Json:
        choices = []
        match dialog:
            case {"title": "piloop", "placeholder": str(text)} if event := parse_json(text):
                return {"value": dumps(self.on_event(event) or {})}
            case {"options": list(options)}:
                choices = list(map(str, options))
        policy = self.options.dialog_policy
        answer = answer_dialog(policy, dialog["method"], choices)
        question = shorten_text(f"{dialog.get('title')} {dialog.get('message', '')}")
        log("DIALOG", f'"{question}" {dumps(answer)} (--dialog-policy {policy})')
        return answer


def join_content(message: Any, key: str) -> str:
    """Concatenate the values of `key` in the parts of a message or of a tool's result."""
    match message:
        case {"content": list(parts)}:
            return "".join(str(part.get(key, "")) for part in parts if isinstance(part, dict))
    return ""


def describe_tool_call(name: str, arguments: Json) -> str:
    return f"{name} {arguments.get('command') or arguments.get('path') or dumps(arguments)}"


class Role(StrEnum):
    TASK = "task"
    GOAL = "goal"
    REVIEW = "review"


class Prompt(NamedTuple):
    role: Role
    text: str  # What the model must keep after a compaction.
    context: str = ""  # For the system prompt.
    guard: PlanGuard | None = None


class Outage:
    """The provider errors since the last reply."""

    def __init__(self, started_at: float):
        self.started_at = started_at
        self.errors: dict[Model, list[ProviderError]] = {}
        self.retry_times: dict[Model, float] = {}  # Infinity if the model is not retried.

    def needs_fallback(self, error: ProviderError) -> bool:
        return max(error.delay, time() - self.started_at) > FALLBACK_AFTER_SECONDS


class AgentRun:
    """One prompt with its reminder and retries. It records pi's events, and never waits."""

    started_at = 0.0  # On the reactor's clock. Retry delays are added to it.
    decision: Decision | None = None
    failure: Exception | None = None  # Ends the run at the next wait.
    error: ProviderError | None = None  # Of the last reply.
    outage: Outage | None = None
    request_started_at: float | None = None  # While the model's reply is pending.
    reminder_count = 0
    may_remind = True  # After a reminder, only a new, successful tool call allows another.
    truncated_count = 0  # Of consecutive replies that were cut at the model's output limit.
    has_worked = False
    has_started = False
    has_settled = False
    has_reply = False
    has_failed_call = False  # In the current message, whose calls run in parallel.
    is_retryable = False
    is_retrying = False  # pi is waiting before a retry of its own.

    def __init__(self, controller: Controller, record: IterationRecord, prompt: Prompt):
        self.controller = controller
        self.options = controller.options
        self.record = record
        self.prompt = prompt
        self.pending_notes = [] if prompt.role == Role.REVIEW else controller.state.pending_notes
        self.sent_notes: Lines = []
        self.visible_notes: Lines = []  # The model receives these before its next reply.
        self.running_calls: dict[str, tuple[str, Json, float]] = {}
        self.repetition = RepetitionDetector()

    def dequeue_notes(self) -> str:
        """Return the text of the pending notes that this run has not sent yet."""
        notes = [note for note in self.pending_notes if note not in self.sent_notes]
        self.sent_notes += notes
        return render_user_notes([], notes)

    def handle_event(self, event: Json) -> Json | None:
        try:
            if "event" in event:
                return self.answer_extension(event)
            self.record_event(event)
        except (OSError, LoopExit, IterationError) as error:
            self.failure = self.failure or error
        except Exception as error:  # Raising it here would also interrupt the cleanup.
            self.controller.request_exit(build_internal_error(error))
        return {"block": True}

    def answer_extension(self, event: Json) -> Json | None:
        prompt = self.prompt
        is_goal = prompt.role == Role.GOAL
        match event:
            case {"event": "run"}:
                return {
                    "prompt": prompt.text,
                    "context": prompt.context,
                    "task": format_variable(self.record.task),
                    "cacheKey": f"piloop-{self.controller.state.started_at}",
                }
            case {"event": "decision", "input": arguments}:
                needs_work = not (self.has_worked or is_goal)
                needs_delay = is_goal and not self.options.every
                try:
                    decision = parse_decision(arguments, needs_work, needs_delay)
                except ValueError as error:
                    return {"error": f"Invalid decision: {error}."}
                self.decision = None if self.has_failed_call else decision
            case {"event": "compact"}:
                return {"cancel": bool(self.decision) and not is_goal}
            case {"event": "call", "id": call_id, "name": name, "input": dict(arguments)}:
                return self.begin_call(call_id, name, arguments)
            case {"event": "call_end", "id": call_id} if prompt.guard:
                prompt.guard.end_calls(call_id)
            case {"event": "retryable"}:
                self.is_retryable = True
        return None

    def begin_call(self, call_id: str, name: str, arguments: Json) -> Json:
        call = describe_tool_call(name, arguments)
        paths = [path for _, path in re.findall(CAT_REDIRECTION, call)]
        if name == "write":
            paths = [str(arguments.get("path"))]
        self.record.created_paths += [path for path in paths if not lexists(path)]
        # A restore from the task's own checkpoint discards no earlier work.
        own_restore = f"restore --source={self.controller.state.work_tree.base.tree[:12]}"
        if re.search(GIT_DISCARD_COMMAND, call.replace(own_restore, "")):
            self.record.ran_git_discard = True
            self.record.ran_git_clean |= " clean -" in call  # `git clean` requires an option.
            self.controller.store.save()
        timeout = get_number(arguments, "timeout")
        if not 0 < timeout <= self.options.iteration_timeout:  # Models often pass milliseconds.
            timeout = self.options.iteration_timeout / 2
        guard = self.prompt.guard
        return {
            "block": bool(self.failure),
            "timeout": min(timeout, MAX_BASH_TIMEOUT_SECONDS),
            "watch": bool(guard and name != "read" and guard.watch_call(call_id, call)),
        }

    def record_event(self, event: Json) -> None:
        match event:
            case {"type": "agent_start"}:
                self.has_started = True
            case {"type": "agent_settled"}:
                self.has_settled = self.has_started
            case {"type": "turn_start"}:
                self.request_started_at = reactor.clock
                self.is_retrying = False
            case {"type": "message_end", "message": {"role": role} as message}:
                self.record_usage(message)
                if role == "user":
                    self.record_user_message(message)
                elif role == "assistant":
                    self.record_reply(message)
            case {"type": "tool_execution_start", "toolName": name, "args": dict(arguments)}:
                if name != DECISION_TOOL:
                    self.has_worked = True
                    call = describe_tool_call(name, arguments)
                    self.running_calls[str(event.get("toolCallId"))] = call, arguments, time()
                    log("tool", shorten_text(call))
            case {"type": "tool_execution_end", "toolName": str(name), "isError": bool(is_error)}:
                self.record_result(event, name, is_error)
            case {"type": "compaction_end", "result": dict(result)}:
                self.repetition = RepetitionDetector()
                self.record_usage(result)
                log("compact", "pi compacted the conversation")
            case {"type": "compaction_end", "errorMessage": str(text)} if self.error:
                # The compaction was to recover from the earlier error.
                self.record_provider_error(text)
            case {"type": "entry_appended", "entry": {"type": "usage"} as entry}:
                self.record_usage(entry)
            case {"type": "auto_retry_start", "errorMessage": str(text)}:
                self.started_at += get_number(event, "delayMs") / 1000
                self.is_retrying = True
                log("retry", shorten_text(text))

    def record_usage(self, source: Json) -> None:
        keys = "input", "output", "cacheRead", "cacheWrite"
        tokens = sum(get_number(source, "usage", key) for key in keys)
        cost = get_number(source, "usage", "cost", "total")
        self.controller.add_usage(int(tokens), cost)
        if self.options.max_cost and source.get("role") == "assistant" and tokens and not cost:
            model = source.get("model")
            warn_once(f"{model} reports no price, so --max-cost has no effect; use --max-tokens")

    def record_provider_error(self, message: str) -> None:
        """The time of a failed request counts toward the outage, not --iteration-timeout."""
        seconds = reactor.clock - (self.request_started_at or reactor.clock)
        self.started_at += seconds
        self.outage = self.outage or Outage(time() - seconds)
        self.error = classify_provider_error(message, time(), self.is_retryable)
        self.request_started_at = None
        self.is_retryable = False

    def record_user_message(self, message: Json) -> None:
        text = join_content(message, "text")
        if notes := [note for note in self.sent_notes if note in text]:
            self.visible_notes += notes
            self.decision = None

    def record_reply(self, message: Json) -> None:
        self.has_reply = True
        log_verbose("think", join_content(message, "thinking"))
        if text := shorten_text(join_content(message, "text")):
            log("agent", text)
        stop_reason = message.get("stopReason")
        if stop_reason in ("error", "aborted"):
            error_message = str(message.get("errorMessage") or "The request was aborted.")
            self.record_provider_error(error_message)
            # The error message of a refusal can be any text.
            if re.search(REFUSAL, str(message.get("rawStopReason"))):
                self.error = ProviderError(REQUEST, 0, error_message)
            return
        self.error = self.outage = self.request_started_at = None
        self.has_failed_call = False
        self.truncated_count = self.truncated_count + 1 if stop_reason == "length" else 0
        for note in [note for note in self.pending_notes if note in self.visible_notes]:
            self.pending_notes.remove(note)
            self.record.user_notes.append(note)
            log("note", f"delivered: {shorten_text(note)}")
        self.sent_notes = [note for note in self.sent_notes if note not in self.visible_notes]
        self.visible_notes = []
        if join_content(message, "name") != DECISION_TOOL:  # A lone decision may exceed a limit.
            self.controller.enforce_usage_limits()

    def record_result(self, event: Json, name: str, is_error: bool) -> None:
        text = join_content(event.get("result"), "text")
        log_verbose("result", text)
        if is_error:
            self.decision = None
            self.has_failed_call |= name != DECISION_TOOL
        if running_call := self.running_calls.pop(str(event.get("toolCallId")), None):
            call, arguments, started_at = running_call
            seconds = time() - started_at
            repeat_count = self.repetition.add_call(name, str(arguments), text, seconds, is_error)
            if repeat_count >= MAX_REPEATED_CALLS:
                reason = "the agent's tool calls were repetitions"
                detail = shorten_text(call)
                raise IterationError(Outcome.REPETITION, reason, detail, origin=Origin.AGENT)
            if not is_error and not repeat_count and self.prompt.role != Role.GOAL:
                self.may_remind = self.reminder_count < MAX_REMINDERS
        elif is_error and name == DECISION_TOOL:
            self.consume_reminder(text)

    def consume_reminder(self, problem: str) -> None:
        """Raise unless another reminder is allowed. A validation error also serves as one."""
        if self.truncated_count == 1:
            problem = "the reply was cut at the model's output limit"
        elif self.may_remind:
            self.may_remind = False
            self.reminder_count += 1
        else:
            log("invalid", shorten_text(problem))
            raise IterationError(Outcome.NO_DECISION, "no valid decision after a reminder")
        self.controller.enforce_usage_limits()
        log("remind", shorten_text(problem))


class ModelSelector:
    """Tracks which models are unavailable, and selects the model or its fallback."""

    fallback: Model | None = None

    def __init__(self) -> None:
        self.unavailable_until: dict[str, float] = {}  # By name: all levels share one quota.

    def list_models(self, default: Model, is_escalated: bool) -> list[Model]:
        """Return the preferred model, and the one that is its fallback."""
        if not self.fallback:
            return [default]
        models = [self.fallback, default] if is_escalated else [default, self.fallback]
        return models[:1] if default.name == self.fallback.name else models

    def choose_model(self, models: list[Model]) -> Model:
        now = time()
        return min(models, key=lambda model: max(now, self.unavailable_until.get(model.name, 0)))


class AgentRunner:
    """Runs a prompt to its decision: the reminder, provider retries and the watchdog."""

    def __init__(self, client: PiClient, selector: ModelSelector):
        self.options = client.options
        self.client = client
        self.selector = selector

    def run_prompt(
        self,
        run: AgentRun,
        message: str,
        is_escalated: bool = False,
        infer_decision: Callable[[], Decision | None] = lambda: None,
    ) -> Decision:
        """Return the agent's decision, or raise IterationError or LoopExit with pi idle."""
        client = self.client
        client.on_event = run.handle_event
        client.responses.clear()  # No caller reads the remaining responses.
        run.started_at = reactor.update_clock()
        models = self.selector.list_models(client.default_model, is_escalated)
        self.switch_model(run, models[0], self.selector.choose_model(models))
        while True:
            message = join_paragraphs(message, run.dequeue_notes())
            was_accepted = self.send_message(run, message)
            if run.error:
                self.recover_from_error(run, run.error, models)
                if was_accepted:
                    message = RETRY_MESSAGE
                continue
            self.selector.unavailable_until.pop(client.model.name, None)
            if decision := run.decision or infer_decision():
                return decision
            run.consume_reminder("the reply had no call of loop_decision")
            message = REMINDER

    def switch_model(self, run: AgentRun, old: Model, new: Model) -> None:
        if new != old:
            text = f"using {new}, because {old} failed"
            log("model", text)
            run.record.model_switches.append(text)
        self.client.set_model(new)

    def send_message(self, run: AgentRun, text: str) -> bool:
        """Send `text` and wait until pi is idle. Return whether pi accepted it."""
        client = self.client
        run.controller.raise_interrupt()
        run.controller.enforce_usage_limits()
        run.has_started = run.has_settled = run.has_reply = run.is_retrying = False
        run.error = None
        # pi parses a message that starts with "/" as a command.
        request_id = client.send("prompt", message=f" {text}" if text.startswith("/") else text)
        try:
            self.wait_for_run(run, request_id)
        except BaseException as error:
            # On SIGTERM, pi first makes the running call fail.
            was_in_call = bool(run.running_calls) or run.has_failed_call
            self.abort_run(request_id)
            if isinstance(error, IterationError) and error.outcome == Outcome.ERROR and was_in_call:
                raise replace(error, outcome=Outcome.CRASHED) from error
            raise
        response = client.responses.pop(request_id)
        if not response.get("success"):
            run.record_provider_error(str(response.get("error")))
            return False
        if run.sent_notes != run.visible_notes:  # Queued notes are sent with the next message.
            client.request("clear_queue")
            run.sent_notes = run.visible_notes.copy()
        if not run.has_reply:
            raise IterationError(Outcome.ERROR, "pi accepted the prompt, but called no model")
        return True

    def wait_for_run(self, run: AgentRun, request_id: int) -> None:
        client = self.client

        def should_wake() -> bool:
            should_poll = reactor.clock - client.last_output_at > self.options.poll_interval
            return self.poll_run(run, request_id) or should_poll or self.has_request_timed_out(run)

        client.last_output_at = reactor.clock
        while True:
            reactor.wait_until(should_wake, interruptible=True)
            if self.poll_run(run, request_id):
                return
            if self.has_request_timed_out(run):
                self.abort_run(request_id)
                run.record_provider_error("The request timed out: the provider did not respond.")
                return
            # The response to `prompt` can wait for a compaction; `isStreaming` is false until then.
            has_response = request_id in client.responses
            match client.request("get_state"):
                case {"data": {"isStreaming": False, "isCompacting": False}} if has_response:
                    return

    def get_progress_time(self, run: AgentRun) -> float:
        """Return the time up to which the iteration counts: a pending request may yet fail."""
        if run.request_started_at is None:
            return reactor.clock
        return max(run.request_started_at, self.client.last_token_at)

    def has_request_timed_out(self, run: AgentRun) -> bool:
        return reactor.clock - self.get_progress_time(run) > self.options.iteration_timeout

    def poll_run(self, run: AgentRun, request_id: int) -> bool:
        """Act on the recorded events and on new notes. Return whether the run is over."""
        client = self.client
        record = run.record
        file = client.session_file
        if file not in record.sessions and exists(file):  # After the first reply.
            record.sessions.append(file)
            if run.prompt.role != Role.REVIEW:
                record.session = file
        if not client.is_running:
            client.raise_failure()
        if run.failure:
            raise run.failure
        if self.get_progress_time(run) - run.started_at > self.options.iteration_timeout:
            calls = format_items(call for call, _, _ in run.running_calls.values())
            raise IterationError(
                Outcome.TIMEOUT, "the iteration timed out", calls, "", Origin.AGENT
            )
        response = client.responses.get(request_id)
        if response and (run.has_settled or not response.get("success")):
            return True
        if response and (notes := run.dequeue_notes()):
            client.send("steer", message=notes)
        if run.is_retrying and run.error and run.outage and run.outage.needs_fallback(run.error):
            run.is_retrying = False
            client.send("abort_retry")  # pi's own retries would only delay the fallback.
        return False

    def abort_run(self, request_id: int) -> None:
        client = self.client
        if request_id not in client.responses:  # An `abort` would be lost.
            client.close()
        elif client.is_running:
            client.send("clear_queue")
            with suppress(IterationError):  # `request` has terminated pi in that case.
                client.request("abort", interruptible=False)

    def recover_from_error(self, run: AgentRun, error: ProviderError, models: list[Model]) -> None:
        """Wait until one of `models` can be retried and switch to it, or raise if none can."""
        outage = run.outage
        model = self.client.model
        is_rejected = error.category == REQUEST
        if not outage or (is_rejected and model == models[0]):
            raise build_provider_failure(error)
        now = time()
        elapsed = now - outage.started_at
        errors = outage.errors.setdefault(model, [])
        errors.append(error)
        delay = get_retry_delay(error, len(errors), elapsed, self.options.provider_wait)
        outage.retry_times[model] = now + delay
        if delay == inf or outage.needs_fallback(error):
            outage.retry_times = dict.fromkeys(models, now) | outage.retry_times
            if not is_rejected:
                seconds = error.delay or MAX_BACKOFF_SECONDS
                self.selector.unavailable_until[model.name] = now + seconds
        next_model = min(outage.retry_times, key=outage.retry_times.__getitem__)
        delay = outage.retry_times[next_model] - now
        if delay == inf:  # The fallback's error must not decide the outcome.
            raise build_provider_failure(outage.errors[models[0]][-1])
        if next_model != model:
            log("error", f"{model}: {shorten_text(error.message)}")
        if delay > 0:
            started_at = reactor.clock
            message = shorten_text(outage.errors[next_model][-1].message, 120)
            run.controller.sleep(
                f"{next_model}: {message}; retrying",
                lambda: min(delay, max(0, self.options.provider_wait - elapsed)),
            )
            run.started_at += reactor.clock - started_at
        self.switch_model(run, model, next_model)


def validate_pi(client: PiClient, flag: str, session_file: str = "") -> Lines:
    """Start pi with the model that `flag` chose, and raise UsageError if it cannot work.

    Return the warnings.
    """
    is_model_chosen = client.default_model.name or session_file or "--model" in client.arguments
    try:
        client.start(session_file)
        models = client.request("get_available_models")["data"]["models"]
    except IterationError as error:
        raise UsageError(f"pi did not start: {describe_failure(error)}") from error
    session = client.session
    version = session.get("version", "of an unknown version")
    version_parts = list(map(int, re.findall(r"\d+", version)[:2]))
    if version_parts < PI_VERSION:
        raise UsageError(f"pi {version} is too old; piloop needs 1.12. Update it: {INSTALL_PI}")
    model_name = client.model.name
    provider = model_name.partition("/")[0]
    if provider == "unknown":
        raise UsageError("pi has no model. Start pi, then use /login and /model.")
    if not is_model_chosen:  # If the default provider has no key, pi silently uses another.
        provider = session.get("defaultProvider") or provider
    if provider not in [model["provider"] for model in models]:
        raise UsageError(
            f"pi has no API key for {provider}. Run `pi auth login {provider} --no-browser`, or"
            f" pass another {flag}."
        )
    if not session["hasTool"]:
        raise UsageError("--exclude-tools or a pi argument disables loop_decision. Remove it.")
    warnings = []
    if model_name not in map("{provider}/{id}".format_map, models):
        if flag != "--model":
            raise UsageError(f"Unknown {flag} {model_name}. See `pi --list-models`.")
        warnings.append(f"pi does not list the model {model_name}; check its spelling")
    if version_parts > PI_VERSION:
        warnings.append(f"pi {version} is newer than 1.12, the tested version")
    if not session["isTrusted"]:
        warnings.append("pi ignores this project's resources; --approve trusts them")
    return warnings


# === Verification =================================================================================

CANNOT_EXECUTE_CODES = 126, 127  # The shell's exit codes.
FILE_PATCH = r"(?m)^\+\+\+ (?P<path>.+?)\t?\n(?P<hunks>(?:[-+@\\].*\n?)*+)"
CHANGED_CODE = r"""(?xm) ^[-+] [ \t]*+
    (?! \#[^\[] | // | /?\* | (?:import|from|use)\b | .*\brequire\( )  # No comment or import.
    (?: (?!\s\#|\s//) . ){0,999}                                     # Up to any comment.
"""
ASSERTION = r"""(?xi)
      assert\w*[ (.!] | (?<!\.)\b(?:expect|require)[._(] | \.should\b | \braises\(
    | \b\w?t\.(?:error|fatal|is|ok|not|true|false|throws|\w*equal)\w*\(  # Go, tape and AVA.
    | \b(?:def|func)\ test | ^\W*(?:it|test)[(.] | [@\[:]test\b          # The start of a test.
"""
TEST_SKIP = r"""(?x)
      \b(?:mark|pytest|unittest|self|this|describe|suite|it|test|t) \.
        (?:[sS]kip(?:[iI]f|Unless|Test|Now|f)?|xfail|expectedFailure|todo|fixme|only)\b (?!\ =)
    | \bx(?:describe|it|test)\( | @(?:skip|Disabled|Ignore) | \#\[ignore
    | \b(?:skip|todo):\ (?:true|['"])
"""


def has_discarded_changes(attempts: Records) -> bool:
    """Return whether the agent ran a discarding git command, or has not popped its stash."""
    has_stash = Observation.STASH in attempts[-1].observations
    return has_stash or any(record.ran_git_discard for record in attempts)


def record_git_observations(tree: WorkTree, now: Checkpoint, attempts: Records) -> None:
    """Store in the last of `attempts` what they lost or stashed, up to the checkpoint `now`."""
    base = tree.base
    observations = attempts[-1].observations
    observations.pop(Observation.LOSS, None)
    if base.tree and (stashes := [stash for stash in now.stashes if stash not in base.stashes]):
        names = map(tree.git.list_stashes().get, stashes)
        observations[Observation.STASH] = Finding(format_items(names))
    # A file that `git clean` has deleted may resemble an unrelated one that the agent wrote.
    created = list_created_files(tree, [item for item in attempts if item.ran_git_clean])
    if lost := tree.list_lost_paths(base, now, has_discarded_changes(attempts), created):
        observations[Observation.LOSS] = tree.build_restore_finding(base.tree, lost)


def list_created_files(tree: WorkTree, attempts: Records) -> Paths:
    files = filter(exists, {*record.created_paths for record in attempts})
    return sorted(map(tree.git.get_relative_path, files))


def list_weakened_tests(tree: WorkTree, old: str, new: str) -> Iterator[str]:
    """Yield a warning for each test file that checks less in the tree `new` than in `old`."""
    changes = tree.list_changes(old, new)
    paths = [path for path in changes if re.search(TEST_PATH, path)]
    if not paths:
        return
    if deleted := [path for path in paths if changes[path].is_deletion]:
        moved = tree.git.list_moved_paths(old, new, [])
        yield from (f"deleted a test file: {path}" for path in deleted if path not in moved)
    words = "-c core.quotePath=false diff-tree -r -U0 -M --diff-filter=d --no-prefix"
    for path, hunks in re.findall(FILE_PATCH, tree.git.run(words, old, new, "--", *paths[:5000])):
        if count_added_matches(ASSERTION, hunks) < 0:
            yield f"removed assertions or tests from {path}"
        if count_added_matches(TEST_SKIP, hunks) > 0:
            yield f"added a skip to {path}"


def count_added_matches(pattern: str, hunks: str) -> int:
    """Return how many more lines of code match `pattern` after the `hunks` of a patch."""
    signs = [line[0] for line in re.findall(CHANGED_CODE, hunks) if re.search(pattern, line)]
    return signs.count("+") - signs.count("-")


class Checker:
    """Runs `--check`."""

    def __init__(self, options: Options, state: CheckState):
        self.options = options
        self.state = state

    def run_check(self, task: str) -> CommandResult:
        options = self.options
        state = self.state
        started_at = time()
        result = run_command(
            ["sh", "-c", options.check], lambda: options.iteration_timeout, PILOOP_TASK=task
        )
        if state.command != options.check:
            state.command = options.check
            state.passed = False
            state.failure = ""
        if result.has_failed:
            log_lines("output", get_output_tail(result.output))
        else:
            state.passed = True
            state.failure = ""
        log("check", f"{result} in {format_duration(time() - started_at)}")
        return result

    def require_passing_check(self, task: str) -> None:
        if self.options.check and (result := self.run_check(task)).has_failed:
            reason = f"the check {result}"
            raise IterationError(Outcome.REJECTED, reason, output=result.output, is_logged=True)

    def run_baseline_check(self, task: str) -> CommandResult:
        """Run the check between tasks, and store a failure for the next prompt."""
        result = self.run_check(task)
        if result.has_failed:
            self.state.failure = get_output_tail(result.output) or str(result)
        return result

    def validate(self) -> None:
        if self.options.check in ("", self.state.command):
            return
        result = self.run_baseline_check("")
        if result.exit_code is None:
            raise UsageError(
                "--check exceeded --iteration-timeout. Disable watch mode, or increase the timeout."
            )
        if result.exit_code in CANNOT_EXECUTE_CODES:
            raise UsageError(f"Cannot execute --check: {result.output[-500:]}. Install or fix it.")
        if result.has_failed:
            log("warn", "the check already fails; nothing completes until it passes")
        if self.is_failing_on_plan():
            log("warn", f"the check reads {self.options.plan}; keep it outside the project")

    def is_failing_on_plan(self) -> bool:
        return not self.options.goal and basename(self.options.plan) in self.state.failure

    def detect_repeated_failure(self, records: Records) -> bool:
        """Return whether the check fails twice after the last of `records` was blocked."""
        # In a new project, the first completed task may be what makes the check pass.
        if not self.options.check or not (self.state.passed or is_auto_block(records[-1])):
            return False
        task = get_last_nonempty(item.task for item in records if item.is_completed)
        if not self.run_baseline_check(task).has_failed:
            return False
        # If a formatter rejects the marker, the next task can run that formatter.
        return not self.is_failing_on_plan() and self.run_baseline_check(task).has_failed


# === Supervision ==================================================================================

HOOK_TIMEOUT_SECONDS = 60


def list_directory_options() -> Words:
    """Return the leading words of piloop's command line that are -C options."""
    words = sys.argv[1:]
    for index, (previous, word) in enumerate(pairwise(["", *words])):
        if previous != "-C" and not word.startswith("-C"):
            return words[:index]
    return words


def get_program_command() -> str:
    """Return the command that started piloop, with its -C options, for the `next` lines."""
    words = [sys.orig_argv[0], sys.argv[0]]
    for index, word in enumerate(words):
        name = basename(word)
        paths = filter(isfile, (f"{directory}/{name}" for directory in os.get_exec_path()))
        if next(paths, "") == word:  # The shell finds it by its name.
            words = [name, *words[index + 1 :]]
    return shlex.join(words + list_directory_options())


def list_next_lines(state: LoopState) -> list[LogLine]:
    program = get_program_command()
    return [("next", line) for line in [f"{program} report", *list_next_commands(state, program)]]


def read_template(options: Options) -> tuple[str, str]:
    """Return the name and the text of the prompt template."""
    path = get_prompt_path(options)
    if not options.prompt and not lexists(path):
        return "built-in", PLAN_TEMPLATE
    template = sanitize_text(read_text(path)).removeprefix("\ufeff")
    if not template.strip():
        raise UsageError(f"The prompt file {path} is empty. Delete it to use the built-in prompt.")
    return path, template


def build_shared_context(options: Options, plan: Plan, task: PlanNode) -> str:
    path = Path(options.plan)
    siblings = set(path.parent.glob("*.md")) - {path} if path.name.lower() == "tasks.md" else []
    context = render_shared_context(plan, task)
    return join_paragraphs(
        add_label(f"The text of {path} that applies to all tasks:\n\n", context),
        format_list("Read these documents if needed:", map(str, sorted(siblings)[:30])),
    )


class Loop(ABC):
    """What a plan loop and a goal loop share: the components, and the steps of an iteration."""

    ERROR_OUTCOMES: tuple[Outcome, ...] = (Outcome.ERROR,)
    error_count = 0

    def __init__(self, store: StateStore, git: GitRepository):
        self.store = store
        self.state = state = store.state
        self.options = options = state.options
        self.controller = Controller(store)
        self.selector = ModelSelector()
        self.client = PiClient(store.directory, options, "pi")
        self.runner = AgentRunner(self.client, self.selector)
        self.checker = Checker(options, state.check)
        # A second pi process runs reviews, so that the agent's session stays open for a repair.
        self.review_client = PiClient(store.directory, options, "reviewer", "edit,write")
        self.tree = WorkTree(git, state.work_tree, options, store.directory)
        self.tree.session_file = state.record.session
        if not store.is_new:
            self.tree.ignored.update(store.directory.read(IGNORED_FILE).split("\0"))
        self.committer = Committer()
        if options.commit:
            self.committer = GitCommitter(self.tree, state.commits, store.save)
        self.records = store.records
        self.first_index = len(self.records)  # Of the records since the start or resume.
        self.attempts = list_open_attempts(self.records)  # At the current task.
        paused_at = state.started_at + state.totals.seconds
        for record in self.records:  # The user may have added a secret to a file during the pause.
            paths = filter(exists, record.created_paths)
            record.created_paths = [path for path in paths if os.stat(path).st_mtime <= paused_at]
        self.last_exit = state.exit
        self.was_paused = not store.is_new and not state.has_ended
        self.prompt_file_text = read_raw_text(get_prompt_path(options), MAX_TEXT_BYTES)
        self.on_running: Callback = lambda: None

    @property
    def record(self) -> IterationRecord:
        return self.state.record

    @property
    def recent_records(self) -> Records:
        return self.records[self.first_index :]

    @abstractmethod
    def validate_objective(self) -> tuple[str, Lines]:
        """Return a description of the objective, and the warnings."""

    @abstractmethod
    def run(self) -> NoReturn:
        """Run iterations until LoopExit."""

    @abstractmethod
    def finalize_iteration(self, completion: Checkpoint) -> None:
        """Bring the last record and the files into a consistent state. Idempotent.

        `completion` is the checkpoint of the iteration's `complete`, or else empty.
        """

    def find_idle_exit(self) -> LoopExit | None:
        """Return the exit of a loop that has nothing to run."""
        return None

    def ensure_base_checkpoint(self) -> None:
        if not self.tree.base.tree:
            self.committer.require_safe_state()
            with self.tree.suppress_git_errors():
                self.tree.set_base(self.tree.save_checkpoint())

    @contextmanager
    def record_iteration(self, record: IterationRecord, title: str) -> Iterator[None]:
        """Count `record`, and store in it the IterationError that ends the body, if any."""
        self.store.add_record(record)
        self.attempts.append(record)
        log("task", f"#{self.state.totals.iterations} {title}")
        tree = self.tree.base.tree
        if tree and len(self.attempts) == 1 and not self.options.commit:
            task = shorten_text(record.task, 80)
            log("backup", f'checkpoint before "{task}": git restore --source={tree[:12]} FILE')
        self.on_running()
        started_at = time()
        try:
            yield
        except IterationError as error:
            self.record_failure(error)
        finally:
            record.seconds = max(0, time() - started_at)

    def record_failure(self, error: IterationError) -> None:
        record = self.record
        record.outcome = error.outcome
        record.reason = error.reason
        record.detail = error.detail
        record.origin = error.origin if error.detail else Origin.EXTENSION
        record.output = get_output_tail(error.output)
        if error.output:
            self.store.directory.write(OUTPUT_FILE, error.output)
        kinds = {Outcome.ERROR: "error", Outcome.UNCONFIRMED: "confirm"}
        if not error.is_logged:
            log(kinds.get(error.outcome, "failed"), describe_reason(error))
        if error.outcome in (Outcome.ERROR, Outcome.CRASHED):
            log_lines("stderr", error.output)

    def record_decision(self, decision: Decision) -> None:
        record = self.record
        record.decision = decision.kind
        record.summary = self.state.latest_summary = decision.summary
        record.evidence = decision.evidence
        record.delay_seconds = decision.delay_seconds
        record.note = decision.note
        if decision.kind != DecisionKind.COMPLETE:
            is_continuing = decision.kind == DecisionKind.CONTINUE
            record.outcome = Outcome.CONTINUED if is_continuing else Outcome.BLOCKED
            log(decision.kind, shorten_text(decision.summary))

    def inspect_completion(self, attempts: Records) -> Checkpoint:
        """Record the observations of the work tree, and return its checkpoint."""
        tree = self.tree
        completion = Checkpoint()
        with tree.suppress_git_errors():
            if self.options.commit:  # The agent may still un-ignore its new files.
                status = tree.read_status()
                completion = tree.build_checkpoint(status)
                self.inspect_created_files(attempts, set(status.ignored))
            else:
                completion = tree.save_checkpoint()
            record_git_observations(tree, completion, self.attempts)
        return completion

    def inspect_created_files(self, attempts: Records, ignored: PathSet) -> None:
        """Record the agent's new files within `ignored`, and allow it to un-ignore them."""
        tree = self.tree
        created = list_created_files(tree, attempts)
        if paths := [path for path in created if is_within_paths(path, ignored)]:
            self.record.observations[Observation.IGNORED] = Finding(format_items(paths))
        for path in list_created_files(tree, self.attempts):  # It may be un-ignored already.
            if is_within_paths(path, tree.ignored):
                paths.append(path)
        tree.task_paths += [path for path in paths if not is_secret(path)]

    def require_confirmation(self, attempts: Records) -> None:
        """Raise if there is an observation that the agent has not been sent."""
        if new := get_new_observations(attempts):
            reason = "; ".join(map(describe_observation, new))
            detail = join_nonempty("; ", *(finding.facts for finding in new.values()))
            raise IterationError(Outcome.UNCONFIRMED, reason, detail)

    def verify_work(self, work: Prompt, attempts: Records) -> None:
        """Run the check and the review. `work` describes the task to a reviewer."""
        self.record.had_no_verifier = not (self.options.check or self.options.review)
        self.checker.require_passing_check(self.record.task)
        if self.options.review:
            self.review_work(work, attempts)

    def review_work(self, work: Prompt, attempts: Records) -> None:
        tree = self.tree
        record = self.record
        before = after = Checkpoint()
        diff_command = ""
        with tree.suppress_git_errors():
            before = tree.save_checkpoint()
            diff_command = f"git diff {self.committer.get_diff_base(tree.base)} {before.tree}"
            if tree.prefix:
                diff_command += " -- ."
        self.committer.begin_review(before)
        self.store.advance_phase(REVIEWING)
        task = join_paragraphs(work.text, render_user_notes(self.records, []))
        text = render_review_prompt(task, attempts, self.options.check, diff_command)
        decision = self.request_review(work._replace(text=text))
        self.committer.roll_back_review(record)
        loss = ""
        with tree.suppress_git_errors():
            after = tree.save_checkpoint()
            if lost := tree.list_lost_paths(before, after, record.ran_git_discard, []):
                finding = tree.build_restore_finding(before.tree, lost)
                loss = f"Restore what the reviewer lost: {finding}"
        if decision.kind != DecisionKind.COMPLETE:
            output = join_paragraphs(decision.evidence, loss)
            reason = "the review rejected it"
            raise IterationError(Outcome.REJECTED, reason, decision.summary, output, Origin.AGENT)
        if loss:
            raise IterationError(Outcome.REJECTED, "the review discarded changes", output=loss)
        log("review", f"accepted: {shorten_text(decision.summary)}")
        if not before.tree or tree.list_changes(before.tree, after.tree):
            self.checker.require_passing_check(record.task)

    def request_review(self, prompt: Prompt) -> Decision:
        """A review without a decision is repeated, and is not a stall of the task."""
        client = self.review_client
        runner = AgentRunner(client, self.selector)
        for _ in range(MAX_CONSECUTIVE_ERRORS):
            log("review", f"started on {client.default_model}")
            try:
                client.open_new_session(f"Review: {self.record.task}")
                run = AgentRun(self.controller, self.record, prompt)
                return runner.run_prompt(run, prompt.text)
            except IterationError as error:
                if error.outcome == Outcome.INTERRUPTED:
                    raise
                failure = error
                log("error", f"review: {describe_reason(error)}")
            finally:
                client.close()  # An idle pi sends paid requests to refresh the prompt cache.
        summary = "Three consecutive reviews ended without a valid decision."
        raise LoopExit(Status.PROTOCOL_ERROR, summary, describe_failure(failure), failure.origin)

    def begin_acceptance(self, head: str) -> None:
        self.record.commit_parent = head
        self.store.advance_phase(ACCEPTING)

    def recover_acceptance(self) -> bool:
        """Undo an interrupted review. Return whether an acceptance reached its commit."""
        record = self.record
        exit = self.controller.immediate_exit
        if record.phase == REVIEWING and not (exit and exit.status == Status.STOPPED):
            self.committer.roll_back_review(record)
        if record.outcome == Outcome.INTERRUPTED:
            record.reason = record.reason or "the iteration was interrupted"
        return record.phase == ACCEPTING and self.committer.recover_commit(record)

    def record_completion(self) -> None:
        self.record.outcome = Outcome.COMPLETED
        self.record.reason = self.record.detail = self.record.output = ""

    def record_changes(self, completion: Checkpoint) -> None:
        """Store what the task has changed or lost so far. Accepted work becomes the next base."""
        tree = self.tree
        record = self.record
        base = tree.base
        is_accepted = record.is_completed or record.commit
        now = Checkpoint()
        with tree.suppress_git_errors():
            now = self.create_final_checkpoint(completion)
            record.files = list(tree.list_changes(base.tree, now.tree))
            record_git_observations(tree, now, self.attempts)
            if is_accepted:
                record.warnings += islice(list_weakened_tests(tree, base.tree, now.tree), 20)
        if is_accepted:
            tree.set_base(now)

    def create_final_checkpoint(self, completion: Checkpoint) -> Checkpoint:
        """Return the work tree at the end of the iteration, reusing `completion` if it can."""
        record = self.record
        if completion.tree and record.commit:
            return Checkpoint(record.commit, record.commit, stashes=completion.stashes)
        has_verifier = list_enabled_flags(self.options, "verifier")
        if completion.tree and (record.outcome == Outcome.UNCONFIRMED or not has_verifier):
            return completion
        return self.tree.save_checkpoint()

    def close_task(self) -> None:
        """End the task. If its git command lost earlier work, schedule a pause."""
        loss = self.record.observations.get(Observation.LOSS)
        if loss and has_discarded_changes(self.attempts):
            self.state.pending_pauses.setdefault(Cause.FILES, []).append(str(loss))
        self.attempts = []
        self.tree.task_paths = []
        self.store.advance_phase(CLOSED)

    def raise_pending_pause(self, cause: Cause, status: Status = Status.BLOCKED) -> None:
        if lines := self.state.pending_pauses.get(cause):
            raise LoopExit(status, PAUSE_SUMMARIES[cause], "\n".join(lines), cause=cause)

    def wait_after_iteration(self, get_delay: GetSeconds) -> None:
        """Back off after an error, or wait for `get_delay` seconds after a `continue`."""
        record = self.record
        is_continuing = record.outcome in (Outcome.CONTINUED, Outcome.IDLE) and not record.marker
        should_wait = is_continuing and get_delay() and not self.state.pending_notes
        if record.outcome in self.ERROR_OUTCOMES:
            self.error_count += 1
            if self.error_count == MAX_CONSECUTIVE_ERRORS:
                summary = f"Three consecutive errors; the last: {record.reason}."
                exit = LoopExit(
                    Status.AGENT_ERROR, summary, describe_failure(record), record.origin
                )
                if record.outcome == Outcome.BAD_REQUEST:
                    exit.resume_options = "--session ''"
                raise exit
            get_delay = partial(get_backoff_seconds, self.error_count)
            should_wait = True
        elif record.outcome != Outcome.INTERRUPTED:
            self.error_count = 0
        if should_wait:
            self.controller.require_next_iteration()
            self.controller.sleep("next iteration", get_delay)


class PlanLoop(Loop):
    """Gives each task of a plan to a new session."""

    template = ""
    prompt = Prompt(Role.TASK, "")  # All that the current session was sent.
    last_run: AgentRun | None = None

    def __init__(self, store: StateStore, git: GitRepository, retry_blocked: bool):
        super().__init__(store, git)
        self.retry_blocked = retry_blocked
        self.tracker = PlanTracker(store)
        self.attempts = [record for record in self.attempts if record.key == self.record.key]
        self.given_lines: Lines = []  # The task, as the current session last got it.

    def find_idle_exit(self) -> LoopExit | None:
        try:
            plan = read_runnable_plan(self.tracker.file, self.store.is_new)
        except UsageError as error:
            raise UsageError(f"{error} {'' if self.store.is_new else PLAN_COPY_HINT}") from error
        if plan.find_next_task() or self.record.is_active:  # A done marker may be only a claim.
            return None
        return build_plan_exit(self.state, [], plan)

    def validate_objective(self) -> tuple[str, Lines]:
        file = self.tracker.file
        prompt_name, self.template = read_template(self.options)
        plan = read_runnable_plan(file, self.store.is_new)
        plan = plan.replace_markers(self.list_keys_to_reopen(plan), "[ ]", BLOCKED)
        if not os.access(directory := file.path.parent, os.W_OK):
            raise UsageError(f"Cannot update --plan: the directory {directory} is not writable.")
        task_count = len(plan.list_tasks(OPEN))
        remaining = self.options.max_iterations - self.state.totals.iterations
        warnings = [format_suspect_lines(plan)]
        if task_count > remaining:
            warnings.append(f"{task_count} tasks are open, but --max-iterations leaves {remaining}")
        counts = Counter(plan.states.values())
        parts = [f"{counts.pop(OPEN, 0)} open in {format_count(task_count, 'task')}"]
        parts += [f"{count} {state}" for state, count in counts.items()]
        return f"{self.options.plan}: {', '.join(parts)} | prompt {prompt_name}", warnings

    def run(self) -> NoReturn:
        if self.store.is_new:
            self.tracker.save_copy()  # The first run of the check may have deleted the plan.
            self.tracker.file.update(add_missing_checkboxes)
        self.close_ended_task()
        self.reopen_blocked_tasks()
        while True:
            self.raise_pending_pause(Cause.FILES)
            self.raise_pending_pause(Cause.COMMITS)
            plan = self.tracker.reload_plan()
            task = self.find_unfinished_task(plan) or plan.find_next_task()
            if not task:
                self.raise_final_exit()
            self.run_iteration(plan, task)
            self.close_ended_task()

    def list_keys_to_reopen(self, plan: Plan) -> list[TaskKey]:
        if not plan.list_checkboxes(BLOCKED):  # The results of a large plan take long to compute.
            return []
        results = list_task_results(self.state, self.records, plan)
        names = list_answered_tasks(results, self.state.pending_notes, self.last_exit)
        return [
            plan.get_key(result.blocked_checkboxes[0])
            for result in results
            if result.can_reopen and (self.retry_blocked or result.name in names)
        ]

    def reopen_blocked_tasks(self) -> None:
        keys = self.list_keys_to_reopen(self.tracker.reload_plan())
        plan = self.tracker.file.set_marker(keys, "[ ]", BLOCKED)
        for key in keys:
            log("plan", f"reopened: {shorten_text(key.text)}")
        if self.retry_blocked and plan.list_checkboxes(BLOCKED):
            log("plan", "to run another blocked task, edit its marker")

    def run_iteration(self, plan: Plan, task: PlanNode) -> None:
        self.controller.require_next_iteration()
        self.ensure_base_checkpoint()
        attempts = list_attempts(self.records, plan, task)
        self.attempts = list_open_attempts(attempts)
        retry = self.choose_next_retry()
        record = IterationRecord(task=task.text, key=plan.get_key(task), retry=retry)
        record.checkbox_keys = plan.list_open_keys(task)
        if retry == Retry.ESCALATION:
            cause = describe_stall(self.attempts[-1])
            record.warnings.append(f"escalated to {self.selector.fallback}, because {cause}")
        message = self.prepare_prompt(retry, plan, task)
        self.tracker.begin_iteration(plan, record)
        completion = Checkpoint()
        with self.record_iteration(record, self.describe_iteration(record)):
            self.run_agent(message)
            if record.decision == DecisionKind.COMPLETE:
                self.detect_task_change(self.tracker.reopen_done_markers())
                completion = self.inspect_completion(self.attempts)
                self.require_confirmation(self.attempts)
                self.verify_work(self.build_review_task(plan, task), [*attempts, record])
                self.accept_completion(completion.head)
        self.finalize_iteration(completion)
        self.wait_after_iteration(lambda: min(record.delay_seconds, self.options.iteration_timeout))

    def choose_next_retry(self) -> Retry:
        run_count = sum(record in self.recent_records for record in self.attempts)
        has_session = self.client.is_running and run_count > 0 and self.attempts[-1] is self.record
        return choose_retry(self.attempts, run_count, self.options, has_session)

    def prepare_prompt(self, retry: Retry, plan: Plan, task: PlanNode) -> str:
        """Return the message that starts the iteration."""
        guard = self.tracker.guard
        earlier_text = ""
        if not self.attempts:
            guard.added_lines.clear()
        if retry in SAME_SESSION_RETRIES:
            is_reworded = guard.has_new_text(self.given_lines, plan, task)
            message = render_repair_prompt(
                self.attempts, render_task(plan, task) if is_reworded else ""
            )
            earlier_text = self.prompt.text
        else:
            message = render_plan_prompt(self.state, self.records, self.template, plan, task)
        context = build_shared_context(self.options, plan, task)
        text = join_paragraphs(earlier_text, message)
        self.prompt = Prompt(Role.TASK, text, context, guard)
        self.given_lines = plan.lines[task.line : task.end + 1]
        return message

    def describe_iteration(self, record: IterationRecord) -> str:
        done, total = self.state.tasks_done, self.state.tasks_total
        parts = [f"[{'#' * (12 * done // total):-<12}] {done}/{total} {shorten_text(record.task)}"]
        if self.attempts:
            parts.append(f"retry: {record.retry}")
        if self.selector.fallback:
            models = self.selector.list_models(
                self.state.model, is_escalated([*self.attempts, record])
            )
            parts.append(str(self.selector.choose_model(models)))
        return " | ".join(parts)

    def build_review_task(self, plan: Plan, task: PlanNode) -> Prompt:
        scope = f"What {self.options.plan} leaves to other tasks is not required."
        text = join_paragraphs(render_task(plan, task), scope, render_blocked_tasks(plan))
        return self.prompt._replace(role=Role.REVIEW, text=text)

    def run_agent(self, message: str) -> None:
        record = self.record
        run = AgentRun(self.controller, record, self.prompt)
        if record.retry in SAME_SESSION_RETRIES:
            run.has_worked = bool(self.last_run and self.last_run.has_worked)
        else:
            run.sent_notes = [note for note in self.state.pending_notes if note in message]
            self.client.open_new_session(record.task)
        self.last_run = run
        escalated = is_escalated(self.attempts)
        decision = self.runner.run_prompt(run, message, escalated, self.infer_decision)
        if decision.kind != DecisionKind.BLOCK:
            decision = self.tracker.guard.find_agent_block() or decision
        self.record_decision(decision)
        if decision.kind == DecisionKind.CONTINUE and not run.has_worked:
            record.outcome = Outcome.IDLE

    def infer_decision(self) -> Decision | None:
        """Return the decision that the agent's markers imply, in place of a reminder."""
        keys = self.record.checkbox_keys
        with suppress(UsageError):
            if len(self.tracker.file.read().find_checkboxes(keys, DONE)) == len(keys):
                evidence = "The agent marked the task done."
                return Decision(DecisionKind.COMPLETE, self.record.task, evidence)
        return self.tracker.guard.find_agent_block()

    def detect_task_change(self, plan: Plan) -> None:
        """Record if the task differs from what the agent was given. Raise if it is not open."""
        task = plan.find_task(self.record.key)
        if not task or not plan.find_checkboxes(self.record.checkbox_keys, OPEN):
            raise IterationError(Outcome.INTERRUPTED, "the task was closed or removed in the plan")
        if self.tracker.guard.has_new_text(self.given_lines, plan, task):
            self.record.observations[Observation.WORDING] = Finding()

    def accept_completion(self, head: str) -> None:
        def mark_done(plan: Plan) -> Plan:
            self.detect_task_change(plan)
            self.require_confirmation(self.attempts)
            return plan.replace_markers(self.record.checkbox_keys, "[x]", OPEN)

        self.tracker.reopen_done_markers()
        self.begin_acceptance(head)
        self.tracker.file.update(mark_done)
        self.committer.commit(self.record)
        self.record_completion()

    def finalize_iteration(self, completion: Checkpoint) -> None:
        are_tasks_missing = False
        if self.record.is_active:
            is_committed = self.recover_acceptance()
            try:
                self.resolve_done_markers(is_committed)
            finally:  # The command that deleted the plan may have deleted other files too.
                self.record_changes(completion)
            are_tasks_missing = self.tracker.audit_plan()
            self.choose_final_phase()
        if self.record.phase == BLOCKING:
            self.tracker.write_blocked_marker()
            self.store.advance_phase(FINALIZED)
        if are_tasks_missing:
            self.raise_pending_pause(Cause.PLAN, Status.PROTOCOL_ERROR)

    def resolve_done_markers(self, is_committed: bool) -> None:
        """Keep the done markers if the acceptance has finished. Otherwise, reopen them."""
        record = self.record
        plan = self.tracker.restore_plan()
        keys = record.checkbox_keys
        is_marked = plan.find_checkboxes(keys, DONE) and not plan.find_checkboxes(keys, OPEN)
        if record.commit or record.is_completed or (is_committed and is_marked):
            self.record_completion()
        else:
            self.tracker.reopen_done_markers()
            self.committer.unstage_plan()

    def choose_final_phase(self) -> None:
        """Advance to the phase `blocking` if no retry remains, or else to `finalized`."""
        record = self.record
        if not record.marker and self.choose_next_retry() == Retry.BLOCK:
            record.marker = build_blocked_marker(record, len(self.attempts))
            if is_auto_block(record):
                record.failure_path = self.save_last_failure()
        self.store.advance_phase(BLOCKING if record.marker else FINALIZED)

    def save_last_failure(self) -> str:
        """Write the task's last failure to a new file, and return its path."""
        directory = self.store.directory
        last = next((item for item in reversed(self.attempts) if item.reason), self.record)
        output = directory.read(OUTPUT_FILE) if last.output else ""
        text = join_paragraphs(describe_reason(last) or last.summary, output)
        return directory.write_copy("failure-{}.log", text)

    def find_unfinished_task(self, plan: Plan) -> PlanNode | None:
        """Return the last record's task, or its first subtask, if it can run."""
        record = self.record
        task = plan.find_task(record.key)
        if not task or record.is_closed or record.is_completed:
            return None
        # A subtask that the agent has added must not get the refused work committed.
        if record.outcome in REFUSALS and plan.get_task_state(task) == OPEN:
            return task
        return plan.find_next_task(task)

    def close_ended_task(self) -> None:
        """If the last record's task has ended, end its processes and roll back unfinished work."""
        record = self.record
        if record.is_closed:
            return
        plan = self.tracker.reload_plan()
        self.tracker.save_copy()
        if self.find_unfinished_task(plan):
            return
        self.client.terminate_agent_processes()
        usage = f"{format_usage(sum_usage(self.attempts))} | total ${self.state.totals.cost:.2f}"
        if not record.is_completed:
            self.end_unfinished_task(plan)
        self.close_task()
        if record.is_completed:
            log("done", f"{get_subject(record.summary)} | {usage}{self.estimate_time_left(plan)}")
        elif record.marker:
            log("blocked", f"{shorten_text(record.task, 80)} {record.marker} | {usage}")
            self.pause_after_block()

    def end_unfinished_task(self, plan: Plan) -> None:
        """Roll back a blocked, skipped or removed task. One that the user marked done stays."""
        record = self.record
        task = plan.find_task(record.key)
        if not task:
            log("plan", f"the task was removed: {shorten_text(record.task)}")
        if not task or plan.get_task_state(task) != DONE:
            if self.controller.immediate_exit:  # `stop` never rolls back.
                raise self.controller.immediate_exit
            self.ensure_base_checkpoint()
            if remaining := self.committer.roll_back_task(record):
                self.state.pending_pauses[Cause.COMMITS] = remaining
            if self.options.commit:  # The rollback has restored every lost file.
                record.observations.pop(Observation.LOSS, None)
        self.tree.set_base(Checkpoint())

    def estimate_time_left(self, plan: Plan) -> str:
        records = self.recent_records
        ended_count = sum(record.is_closed for record in records)
        open_count = len(plan.list_tasks(OPEN))
        if not ended_count or not open_count:
            return ""
        seconds = sum(record.seconds for record in records) / ended_count * open_count
        return f", about {format_duration(seconds)} left"

    def pause_after_block(self) -> None:
        if not self.tracker.reload_plan().find_next_task():
            return
        if self.checker.detect_repeated_failure(self.records):
            task = shorten_text(self.record.task, 80)
            reason = "--check has never passed, so no task can complete; the log has its output"
            if self.state.check.passed:
                reason = f'--check fails since "{task}" was blocked; the log has its output'
            self.raise_final_exit(reason)
        if has_consecutive_blocks(self.recent_records):
            self.raise_final_exit("consecutive tasks were blocked; look for a common cause")

    def raise_final_exit(self, reason: str = "") -> NoReturn:
        exit = build_plan_exit(self.state, self.records, self.tracker.reload_plan(), reason)
        if exit.status == Status.COMPLETED:
            self.raise_pending_pause(Cause.PLAN)
        elif any(map(is_auto_block, self.recent_records)):
            exit.status = Status.STALLED
        raise exit


def validate_session_file(path: str) -> None:
    """pi would silently start an empty conversation, or work in the directory that it names."""
    if not path:
        return
    try:
        directory = loads(read_raw_text(path, MB).partition("\n")[0])["cwd"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"The session file {path} is missing or invalid. Restore it, or pass --session ''."
        ) from error
    if realpath(directory) != getcwd():
        raise UsageError(f"The session {path} belongs to {directory}. Run piloop there.")


SESSION_ENTRY_ID = r'(?m)^{"type":.*?"id": ?"([^"]+)"'


class GoalLoop(Loop):
    """Runs a goal in one conversation. Each commit closes one task."""

    ERROR_OUTCOMES = Outcome.ERROR, Outcome.CRASHED, Outcome.TIMEOUT, Outcome.BAD_REQUEST
    stall_count = 0

    def validate_objective(self) -> tuple[str, Lines]:
        validate_session_file(self.record.session)
        return f"goal: {shorten_text(self.options.goal, 100)}", []

    def run(self) -> NoReturn:
        while True:
            self.raise_pending_pause(Cause.FILES)
            record = self.record
            if record.is_completed:
                raise LoopExit(Status.COMPLETED, record.summary, record.evidence, Origin.AGENT)
            self.run_iteration()
            self.raise_goal_exit(self.record)
            offset = get_file_size(self.record.session)
            self.wait_after_iteration(self.get_delay)
            if not self.record.is_completed:
                self.require_no_fork(offset)

    def run_iteration(self) -> None:
        goal = self.options.goal
        records = self.records
        self.controller.require_next_iteration()
        self.ensure_base_checkpoint()
        text = render_goal_prompt(self.state, records, time())
        record = IterationRecord(task=goal)
        completion = Checkpoint()
        with self.record_iteration(record, shorten_text(goal)):
            if not self.client.is_running:
                self.client.start(record.session)
            run = AgentRun(self.controller, record, Prompt(Role.GOAL, text))
            self.record_decision(self.runner.run_prompt(run, text))
            if record.decision == DecisionKind.COMPLETE:
                if commands := format_items(find_processes(self.client.agent_tag).values(), "; "):
                    record.observations[Observation.PROCESSES] = Finding(commands)
                completion = self.inspect_completion(records)
                self.require_confirmation(records)
                self.verify_work(Prompt(Role.REVIEW, goal), records)
                self.begin_acceptance(completion.head)
                self.committer.commit(record)
                self.record_completion()
            elif record.decision == DecisionKind.CONTINUE and self.options.commit:
                self.commit_progress()
        self.finalize_iteration(completion)

    def commit_progress(self) -> None:
        status = self.tree.read_status()
        if not status.changes and status.head == self.tree.base.head:
            return
        try:
            self.checker.require_passing_check(self.options.goal)
            self.begin_acceptance(status.head)
            self.committer.commit(self.record)
        except IterationError as error:
            if error.outcome == Outcome.REJECTED:  # The changes stay, and this is not a stall.
                raise replace(error, outcome=Outcome.CONTINUED) from error
            raise

    def finalize_iteration(self, completion: Checkpoint) -> None:
        record = self.record
        if record.is_active:
            if self.recover_acceptance() and record.decision == DecisionKind.COMPLETE:
                self.record_completion()
            self.record_changes(completion)
            self.store.advance_phase(FINALIZED)
        if record.phase == FINALIZED and (record.commit or record.is_completed):
            self.close_task()

    def get_delay(self) -> float:
        return self.options.every or max(1, self.record.delay_seconds)

    def raise_goal_exit(self, record: IterationRecord) -> None:
        """Count the stalls, and raise if the goal cannot continue after `record`."""
        if record.outcome == Outcome.CONTINUED:
            self.stall_count = 0
        elif record.outcome in (Outcome.REJECTED, Outcome.REPETITION):
            self.stall_count += 1
            if 0 < self.options.max_stalls <= self.stall_count:
                self.committer.require_safe_state()
                evidence = describe_reason(record)
                raise LoopExit(
                    Status.STALLED,
                    f"Reached --max-stalls {self.options.max_stalls}.",
                    evidence,
                    record.origin,
                )
        elif record.outcome == Outcome.NO_DECISION:
            raise LoopExit(Status.PROTOCOL_ERROR, "No valid call of loop_decision.", record.reason)
        elif record.decision == DecisionKind.FAIL:
            raise LoopExit(Status.FAILED, record.summary, record.evidence, Origin.AGENT)
        elif record.decision == DecisionKind.BLOCK:
            self.committer.require_safe_state()
            raise LoopExit(
                Status.BLOCKED, record.summary, record.evidence, Origin.AGENT, answer_prefixes=[""]
            )

    def require_no_fork(self, offset: int) -> None:
        """Pause if the session file has an entry after `offset` that pi does not know."""
        path = self.record.session
        validate_session_file(path)
        # A restarted pi loads all entries of the file.
        with suppress(IterationError, FileNotFoundError), open(path, "rb") as file:
            file.seek(offset)
            for entry_id in re.findall(SESSION_ENTRY_ID, fsdecode(file.read())):
                if not self.client.request("get_entries", since=entry_id).get("success"):
                    raise LoopExit(Status.FORKED, f"Another process appended to {path}.")


def validate_options(options: Options) -> None:
    for path in options.skill:
        if path and not exists(expanduser(path)):
            raise UsageError(f"--skill {path} does not exist.")
    try:
        write_text(options.log or devnull, "", "ab", sync=False)
    except OSError as error:
        raise UsageError(f"Cannot write --log: {error}.") from error
    has_second_model = options.fallback_model or (options.review and options.review_model)
    if has_second_model and "--api-key" in options.pi_args + options.pi_bin.split():
        raise UsageError(
            "pi would send --api-key to the provider of --fallback-model or --review-model. Use"
            " `pi auth login` or the provider's environment variable, and remove --api-key."
        )
    validate_commands(vars(options))


def validate_models(loop: Loop) -> Lines:
    """Start pi, which resolves each model's name and thinking level. Return the warnings."""
    options = loop.options
    client = loop.client
    reviewer = loop.review_client
    client.default_model = loop.state.model
    warnings = validate_pi(client, "--model", loop.record.session if options.goal else "")
    loop.state.model = client.model
    loop.tree.session_file = client.session_file
    if options.goal and not client.session_file:
        raise UsageError("A goal requires a session file. Remove --no-session.")
    if options.fallback_model:
        reviewer.default_model = parse_model(options.fallback_model)
        warnings += validate_pi(reviewer, "--fallback-model")
        loop.selector.fallback = reviewer.model
    reviewer.default_model = client.model
    if options.review and options.review_model:
        reviewer.default_model = parse_model(options.review_model)
        warnings += validate_pi(reviewer, "--review-model")
    reviewer.close()
    return warnings


@contextmanager
def reject_git_failure() -> Iterator[None]:
    try:
        yield
    except LoopExit as error:
        if error.status != Status.BLOCKED:  # A signal or a control command raised it.
            raise
        raise UsageError(f"Cannot use --commit. {error.summary} {error.evidence}") from error


def validate_loop(loop: Loop, previous_options: Options, needs_pi: bool) -> None:
    """Raise UsageError for an error that is detectable before a model call. Log the start line."""
    options = loop.options
    validate_options(options)
    description, warnings = loop.validate_objective()
    parts = [description]
    if needs_pi:
        warnings += validate_models(loop)
        fallback = add_label(", fallback ", str(loop.selector.fallback or ""))
        parts += [f"{loop.state.model}{fallback}", f"pi {loop.client.session['version']}"]
    with reject_git_failure():
        loop.committer.validate(loop.was_paused)
    for flag in list_enabled_flags(previous_options, "safeguard"):
        if flag not in list_enabled_flags(options, "safeguard"):
            warnings.append(f"the previous loop had {flag}; this new one does not")
    parts += [" ".join(list_enabled_flags(options, "verifier")), format_limits(options)]
    if not loop.store.is_new:
        parts.append(f"resumed after {format_usage(loop.state.totals)}")
    log("start", join_nonempty(" | ", *parts))
    for warning in dict.fromkeys(filter(None, warnings)):
        log("warn", warning)
    loop.checker.validate()


def convert_to_exit(error: Exception, options: Options) -> LoopExit:
    """Return the status with which `error` pauses the loop."""
    if isinstance(error, LoopExit):
        return error
    if isinstance(error, OSError):
        return LoopExit(Status.AGENT_ERROR, f"A file operation failed: {error}", str(error))
    if not isinstance(error, UsageError):
        return build_internal_error(error)
    if options.goal:
        return LoopExit(Status.AGENT_ERROR, str(error), str(error), resume_options="--session ''")
    paths = map(abspath, [dirname(options.plan), ".piloop/plan.md", options.plan])
    exit = LoopExit(Status.PROTOCOL_ERROR, str(error), PLAN_COPY_HINT)
    with suppress(OSError):  # The plan is not readable.
        if not Plan(read_raw_text(options.plan, MB)).tasks:
            exit.repair_command = "mkdir -p {} && cat {} >> {}".format(*map(shlex.quote, paths))
    return exit


@contextmanager
def log_errors(options: Options) -> Iterator[None]:
    """Log the exception of a shutdown step and continue; the next start repeats that step."""
    try:
        yield
    except Exception as error:
        log("warn", convert_to_exit(error, options).summary)


def list_loss_warnings(loop: Loop) -> Iterator[str]:
    """Yield what each task had lost at its end, with the command that restores it."""
    for record in loop.records:
        loss = record.observations.get(Observation.LOSS)
        if loss and (record.is_closed or record is loop.record):
            yield (
                f'"{shorten_text(record.task, 80)}" lost uncommitted changes of earlier work in'
                f" {loss.facts}. This restores them, and overwrites later edits:\n"
                + loss.restore_command
            )
    if loop.prompt_file_text and not exists(path := get_prompt_path(loop.options)):
        yield f"{path} was deleted; a copy is in .piloop/{PROMPT_COPY_FILE}"


def save_exit_snapshot(loop: Loop, exit: LoopExit) -> None:
    """Save the work tree for the resume of a paused loop, or the plan for a final report."""
    if exit.status not in ENDED_STATUSES:
        with loop.tree.suppress_git_errors():
            loop.tree.save_pause_checkpoint()
    elif not loop.options.goal:
        loop.store.directory.write(PLAN_COPY_FILE, read_text(loop.options.plan, MAX_PLAN_BYTES))


def save_final_status(loop: Loop, exit: LoopExit) -> None:
    loop.client.terminate_agent_processes()
    with log_errors(loop.options):
        loop.finalize_iteration(Checkpoint())
    with log_errors(loop.options):
        save_exit_snapshot(loop, exit)
    warnings = list(list_loss_warnings(loop))
    backups = []
    with log_errors(loop.options):
        backups = loop.committer.list_backups(loop.records)
        warnings += filter(None, loop.committer.list_final_warnings())
    if exit.status not in ENDED_STATUSES:  # A control request may have caused the error.
        exit = loop.controller.immediate_exit or exit
    with log_errors(loop.options):
        loop.store.save_exit(replace(exit, warnings=warnings, backups=backups))


def run_attention_hook(state: LoopState) -> None:
    result = run_command(
        ["sh", "-c", state.options.on_attention],
        lambda: 1 if reactor.is_forced else HOOK_TIMEOUT_SECONDS,
        serialize(build_envelope(state)),
        interruptible=False,
        PILOOP_STATUS=state.exit.status,
        PILOOP_SUMMARY=state.exit.summary,
    )
    if result.has_failed:
        log("warn", f"--on-attention {result}: {result.output[-500:]}")


def finish_loop(loop: Loop, exit: LoopExit) -> int:
    """Save the final status, terminate all processes, print the status and run the hook."""
    state = loop.state
    client = loop.client
    save_final_status(loop, exit)
    exit = state.exit
    needs_attention = exit.exit_code <= LAST_ATTENTION_EXIT_CODE
    has_conversation = loop.options.goal and exists(loop.record.session)
    if needs_attention and has_conversation and client.is_running:
        notice = f"piloop status {exit.status}: {exit.summary}\n({exit.origin}) {exit.evidence}"
        with suppress(IterationError):
            client.request("prompt", message=f"/piloop-notice {dumps(notice)}", interruptible=False)
    client.close()
    terminate_processes(reactor.run_tag)
    for line in render_status(state):
        log(*line)
    if needs_attention and loop.options.on_attention:
        run_attention_hook(state)
    pending = loop.controller.immediate_exit
    if pending and pending.status == Status.STOPPED and not state.has_ended:
        return finish_loop(loop, pending)  # `stop` arrived during the hook.
    for line in list_next_lines(state):
        log(*line)
    return exit.exit_code


def recover_loop(loop: Loop, accepted_cause: Cause) -> None:
    """Finish the last iteration, and separate the user's changes during the pause from the task."""
    loop.state.pending_pauses.pop(accepted_cause, None)
    if accepted_cause == Cause.FILES:  # Its restore command would overwrite later work.
        loop.record.observations.pop(Observation.LOSS, None)
    loop.finalize_iteration(Checkpoint())
    has_open_task = not loop.record.is_closed and not loop.record.is_completed
    if not loop.store.is_new:
        with loop.tree.suppress_git_errors():
            loop.tree.accept_pause_changes(has_open_task, accepted_cause == Cause.GIT)
    loop.store.save()
    loop.committer.require_index_unlocked()


def run_loop(loop: Loop, previous_options: Options, arguments: Namespace) -> int:
    """Validate, recover, run until the loop pauses or ends, and return the exit code."""
    state = loop.state
    store = loop.store
    # Cron may have started `run`, so only `resume` accepts what a pause asked the user to inspect.
    accepted_cause = state.exit.cause if arguments.command == "resume" else Cause.NONE
    state.exit = LoopExit()
    state.log_offset = get_file_size(LOG_PATH)
    try:
        store.save()
        loop.controller.enable_requests()
        terminate_processes(get_directory_tag(), is_logged=True)
        idle_exit = loop.find_idle_exit()
        if idle_exit and not loop.was_paused:
            raise idle_exit
        needs_pi = not idle_exit or idle_exit.status != Status.COMPLETED
        with reject_git_failure():
            loop.client.environment = loop.review_client.environment = loop.committer.prepare_run()
        validate_loop(loop, previous_options, needs_pi)
        store.enable_writes()
        os.chmod(STATE_DIRECTORY, 0o700)
        if loop.prompt_file_text:  # With --commit, no checkpoint has an untracked prompt file.
            store.directory.write(PROMPT_COPY_FILE, loop.prompt_file_text)
        recover_loop(loop, accepted_cause)
        loop.run()
    except Exception as error:
        exit = convert_to_exit(error, loop.options)
        if not store.is_active:
            store.directory.write(STARTING_FILE, "")
            if not loop.was_paused or exit.status != Status.STOPPED:
                raise
            store.enable_writes()
        return finish_loop(loop, exit)


# === CLI ==========================================================================================

NO_LOOP_HINT = "If `git clean` has deleted .piloop, `resume` restores it. `run` starts a loop."
STARTER_PLAN = """\
# Plan

Describe the project and its constraints here. Every task receives this text.

<!-- Replace this comment with tasks like these:

- [ ] Add a retry helper, with tests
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
- A heading such as `## Task 1: text`, or a checkbox `- [ ] Task: text`, is one task with all
  the checkboxes under it.
- The tests must pass after each task, so a failing test and its implementation are one task.
- Mark what only a person can do with `[MANUAL]`.

`{program} run --dry-run` shows how the plan is read.

## Start a loop, only if the user asks

    {program} run --detach --check "TEST COMMAND" --commit --max-cost 5
    {program} run --detach --goal "OBJECTIVE" --every 15m

## Monitor it

`{program} status` shows the status and the next command, and `report` the result of each task.
`steer TEXT` sends the agent a note. `pause`, `resume` and `stop` control the loop. `resume` also
continues a completed plan that has new tasks.
"""


def parse_duration(text: str) -> float:
    terms = re.findall(DURATION_TERM, text.lower())
    return min(
        sum(float(value) * UNIT_SECONDS[unit or "s"] for value, unit in terms), MAX_DELAY_SECONDS
    )


DURATION_TERM = rf"({NUMBER}) *([dhms]?)"
DURATION = rf"{NUMBER}|(?i:{NUMBER} *[dhms] *){{1,4}}"
# For each metavar: the pattern of a valid value, its conversion, and its description.
VALUE_FORMATS: dict[str, tuple[str, Callable[[str], float | str], str]] = {
    "DURATION": (DURATION, parse_duration, "a duration such as 90, 15m, 1h30m or 2d"),
    "INTERVAL": (f"auto|{DURATION}", parse_duration, "auto, or a duration such as 15m or 1h30m"),
    "N": (r"\d{1,15}", int, "a whole number"),
    "USD": (rf"\$?{NUMBER}", lambda text: float(text.lstrip("$")), "dollars, such as 5 or 0.50"),
}


def parse_option(metavar: str, traits: str, text: str) -> float | str:
    text_format = f"|{metavar}" if "|" in metavar else "(?s).*", str, metavar
    pattern, convert, expected = VALUE_FORMATS.get(metavar, text_format)
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f'must be {expected}, not "{text}"')
    if "positive" in traits and not re.search("[1-9]|auto", text):
        raise argparse.ArgumentTypeError(f'must be above 0, not "{text}"')
    return convert(text)


def read_argument_text(text: str, name: str) -> str:
    if text == "-":
        text = read_text(text)
    if not text.strip() or len(fsencode(text)) > MAX_TEXT_BYTES:
        raise UsageError(f"{name} must not be empty, or longer than 256 KB.")
    return text.strip()


def get_given_options(arguments: Namespace) -> Json:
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
        if path.is_relative_to(getcwd()):
            given["plan"] = relpath(path)
    return given


def print_lines(*lines: LogLine) -> None:
    write_output("".join(starmap(format_log_line, lines)))


def reject_child_process() -> None:
    if environ.get("PILOOP_RUN", "").startswith(get_directory_tag()):
        raise UsageError("A process that the loop started cannot control it. Use another shell.")


def is_same_plan(options: Options, given: Json) -> bool:
    """Return whether the stored `options` have the plan that `run` would use with `given`."""
    plan_path = realpath(given.get("plan", "PLAN.md"))
    return not options.goal and plan_path == realpath(options.plan)


def require_resumable(options: Options, given: Json, command: str) -> None:
    """Raise unless `command` with the options `given` may continue the stored loop."""
    program = get_program_command()
    has_plan = command == "run" or "plan" in given
    if "goal" in given or (has_plan and not is_same_plan(options, given)):
        raise UsageError(
            f'A loop on "{shorten_text(options.goal or options.plan, 80)}" is paused here.'
            f" Continue it with `{program} resume`, without --plan or --goal, or end it with"
            f" `{program} stop`."
        )
    if command != "resume" and os.stat(STATE_DIRECTORY).st_mode & 0o777 != 0o700:
        commands = join_nonempty(
            "; ", options.pi_bin, *options.pi_args, options.check, options.on_attention
        )
        raise UsageError(
            f".piloop is untrusted, because its mode is not 0700. `{program} resume` accepts"
            f" the commands that it stores: {commands}"
        )


def prepare_state(store: StateStore, arguments: Namespace, given: Json) -> None:
    """Make `store` hold the loop that `arguments` start or resume."""
    state = store.state
    is_resume = arguments.command == "resume"
    is_extended = is_resume and state.exit.status == Status.COMPLETED and not state.options.goal
    if is_extended or not (store.is_new or state.has_ended):
        require_resumable(state.options, given, arguments.command)
    elif is_resume:
        raise UsageError("There is no paused loop here. `run` starts one.")
    else:
        state = store.state = LoopState()
        store.records = []
        store.is_new = True
        if "goal" in given:
            state.options = Options(goal=given["goal"], max_duration=parse_duration("24h"))
    if state.options.goal and arguments.retry_blocked:
        raise UsageError("--retry-blocked applies to a plan, not a goal. Remove it.")
    state.is_detached = arguments.detach
    apply_options(state, given)


def print_dry_run(store: StateStore, git: GitRepository) -> None:
    state = store.state
    options = state.options
    tree = WorkTree(git, state.work_tree, options, store.directory)
    with suppress(GitError):
        has_work = tree.has_uncommitted_work(git.read_raw_status(tree.prefix))
        tree.set_base(Checkpoint(has_uncommitted_work=has_work))
    if options.goal:
        prompt = render_goal_prompt(state, store.records, time())
        notes = render_user_notes([], state.pending_notes)
        return write_output(sanitize_text(join_paragraphs(prompt, notes)) + "\n")
    plan = read_runnable_plan(PlanFile(options), store.is_new)
    text = "".join(f"{node.line + 1} {node.state} {node.text}\n" for node in plan.states) + "\n"
    if task := plan.find_next_task():
        _, template = read_template(options)
        prompt = render_plan_prompt(state, store.records, template, plan, task)
        text += join_paragraphs(build_shared_context(options, plan, task), prompt) + "\n"
    write_output(sanitize_text(text))
    if warning := format_suspect_lines(plan):
        print(f"piloop: {warning}", file=sys.stderr)


def flush_output() -> None:
    for _ in range(400):  # Wait at most 2 s, because stdout may have no reader.
        if logger.stdout_queue.unfinished_tasks:
            sleep(0.005)


def detach_process() -> Callback:
    """Fork. The child gets a function to call once the loop runs, at which the parent exits."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        for number in SIGINT, SIGTERM:
            signal.signal(number, lambda number, _frame: send_signal(pid, number))
        if not os.read(reader, 1):
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print_lines(("next", f"{get_program_command()} status --follow"))
        sys.exit(0)
    os.setsid()

    @cache  # The function runs only once.
    def release_terminal() -> None:
        flush_output()
        for descriptor in range(3):  # ssh returns only when these are closed.
            os.dup2(os.open(devnull, os.O_RDWR), descriptor)
        os.write(writer, b"1")

    return release_terminal


def locate_state_directory(store: StateStore, git: GitRepository) -> None:
    with suppress(GitError):  # Outside a repository, `.piloop` is a plain directory.
        store.directory.use_git_directory(git.directory, git.common_directory / "info/exclude")


@contextmanager
def create_loop(
    store: StateStore, git: GitRepository, retry_blocked: bool = False
) -> Iterator[Loop]:
    """Yield the loop of `store`, then close pi, and remove a `.piloop` that has no loop."""
    existed = exists(STATE_DIRECTORY)
    try:
        # What has been read is recreated if the agent deletes the directory.
        for name in HISTORY_FILE, *glob.glob("reports/*.md", root_dir=STATE_DIRECTORY):
            store.directory.read(name)
        is_goal = store.state.options.goal
        loop = GoalLoop(store, git) if is_goal else PlanLoop(store, git, retry_blocked)
        store.directory.flush()
    except OSError as error:
        raise UsageError(f"Cannot access .piloop or the prompt file: {error}.") from error
    try:
        yield loop
    finally:
        loop.client.close()
        loop.review_client.close()
        with suppress(OSError):
            store.directory.flush()  # A check or a hook may have deleted `.piloop`.
        if not store.is_active and not existed:
            store.directory.remove()
        flush_output()


def log_early_exit(exit: LoopExit, previous: LoopState, given: Json) -> int:
    """Report a control request during start-up, or a plan with nothing to run."""
    words = sys.argv[1 + len(list_directory_options()) :]
    log(exit.status.upper(), f"{exit.summary} | nothing was started")
    log_lines("detail", exit.evidence)
    if exit.exit_code <= LAST_ATTENTION_EXIT_CODE:
        log("todo", "add tasks to the plan, or change a marker to [ ]")
        if previous.exit.status == Status.COMPLETED and is_same_plan(previous.options, given):
            words = ["resume"]  # `run` would drop the options of the completed loop.
    log("next", f"{get_program_command()} {shlex.join(words)}")
    return exit.exit_code


def open_store(git: GitRepository, arguments: Namespace, is_read_only: bool) -> StateStore:
    store = StateStore()
    is_resume = arguments.command == "resume"
    if not is_read_only:
        reject_child_process()
        # `status` holds the lock for a moment.
        if not reactor.wait_until(lambda: try_lock(store.lock_descriptor), 1):
            raise UsageError(f"A loop is running here. See `{get_program_command()} status`.")
    if not arguments.dry_run:
        locate_state_directory(store, git)
        is_loop_running = is_read_only and not try_lock(store.lock_descriptor, fcntl.LOCK_SH)
        store.directory.handle_deleted_link(is_resume or is_loop_running)
    if is_read_only:
        store.load_read_only()
    else:
        store.load()
    store.load_records()
    is_replaced = store.state.has_ended and not is_resume and not is_read_only
    if is_replaced and not store.directory.read(store.get_report_name()):
        store.archive_loop()  # A crash or an earlier release did not archive the ended loop.
    return store


def handle_run(arguments: Namespace) -> int:
    """Handle `run`, `resume` and `doctor`."""
    if arguments.unexpected:
        text = arguments.unexpected[0]
        raise UsageError(f"Unexpected argument {text!r}. Use --plan PATH or --goal TEXT.")
    given = get_given_options(arguments)  # This reads standard input, so it precedes the fork.
    is_read_only = arguments.dry_run or arguments.command == "doctor"
    on_running = detach_process() if arguments.detach and not is_read_only else lambda: None
    git = GitRepository()
    store = open_store(git, arguments, is_read_only)
    previous = store.state  # `prepare_state` replaces that of an ended loop.
    prepare_state(store, arguments, given)
    if arguments.dry_run:
        print_dry_run(store, git)
        return 0
    with create_loop(store, git, arguments.retry_blocked) as loop:
        loop.on_running = on_running
        try:
            if not is_read_only:
                return run_loop(loop, previous.options, arguments)
            store.state.check.command = ""  # The check must run again.
            validate_loop(loop, previous.options, needs_pi=True)
            log("doctor", "the start-up validation passed")
            return 0
        except LoopExit as exit:
            return log_early_exit(exit, previous, given)


def load_existing_loop(includes_startup: bool = True) -> tuple[StateStore, bool]:
    """Return the stored loop, and whether it has a process."""
    for _ in range(100):
        store = StateStore()
        is_locked = store.load_read_only(includes_startup)
        if not store.is_new:
            return store, is_locked
        if not is_locked:
            raise UsageError(f"There is no loop in this directory. {NO_LOOP_HINT}")
        sleep(0.1)  # The running loop recreates a deleted `.piloop`.
    raise UsageError("The loop in this directory is starting or suspended. Try again later.")


def follow_log(offset: int) -> int:
    while True:
        store, is_locked = load_existing_loop()
        with suppress(FileNotFoundError), open(LOG_PATH, "rb") as file:
            is_new_file = offset > file.seek(0, os.SEEK_END)
            file.seek(0 if is_new_file else offset)
            for line in file:
                write_output(line.decode(errors="replace"))
            offset = file.tell()
        if not is_locked:
            return store.state.exit.exit_code
        sleep(TICK_SECONDS)


def handle_status(arguments: Namespace) -> int:
    store, is_locked = load_existing_loop()
    state = store.state
    if arguments.follow and is_locked:
        return follow_log(state.log_offset)
    if arguments.json:
        write_output(serialize(build_envelope(state)))
    else:
        objective = shorten_text(state.options.goal or state.options.plan)
        models = str(state.model) + add_label(", fallback ", state.options.fallback_model)
        parts = objective, models, format_limits(state.options)
        heading = "loop", join_nonempty(" | ", *parts)
        summary = [("agent", line) for line in state.latest_summary.splitlines() if line]
        print_lines(heading, *summary, *render_status(state), *list_next_lines(state))
    return state.exit.exit_code if arguments.follow else 0


def handle_report(arguments: Namespace) -> None:
    store, _ = load_existing_loop(includes_startup=False)
    store.load_records()
    state = store.state
    plan = store.load_plan()
    if arguments.json:
        results = list_task_results(state, store.records, plan)
        tasks = [result.build_json(state.has_repository) for result in results]
        write_output(serialize(build_envelope(state) | {"tasks": tasks}))
    else:
        write_output(render_report(state, store.records, plan, get_program_command()))


def handle_control(arguments: Namespace) -> None:
    """Handle `pause`, `update`, `steer`, `abort` and `stop`."""
    reject_child_process()
    argument: object = getattr(arguments, "now", False)
    if arguments.command == "steer":
        argument = read_argument_text(arguments.text, "The note")
    elif arguments.command == "update":
        argument = get_given_options(arguments)
        if not argument:
            raise UsageError("`update` requires an option. See `update --help`.")
        validate_commands(argument)
    request = {"command": arguments.command, "argument": argument}
    store = StateStore()
    message = send_request(store, request)
    if not message:  # This process holds the lock now, so it serves its own request.
        git = GitRepository()
        locate_state_directory(store, git)
        store.load()
        if store.is_new or store.state.has_ended:
            raise UsageError(f"There is no active loop in this directory. {NO_LOOP_HINT}")
        store.load_records()
        with create_loop(store, git) as loop:
            store.enable_writes()
            message = loop.controller.handle_request(request)
            if exit := loop.controller.immediate_exit:
                terminate_processes(get_directory_tag(), is_logged=True)
                finish_loop(loop, exit)
                return
    write_output(message + "\n")


def handle_bootstrap(arguments: Namespace) -> None:
    os.makedirs(arguments.directory, exist_ok=True)
    for name, text in ("PLAN.md", STARTER_PLAN), (DEFAULT_PROMPT_FILE, PLAN_TEMPLATE):
        path = Path(arguments.directory, name)
        if lexists(path) and not arguments.force:
            print_lines(("kept", f"{path} exists; --force overwrites it"))
        else:
            path.write_text(text)
            print_lines(("wrote", str(path)))
    option = "" if arguments.directory == "." else f" -C {shlex.quote(arguments.directory)}"
    command = f"{get_program_command()}{option} run"
    print_lines(("todo", "add your tasks to PLAN.md"), ("next", command))


def handle_skill(_arguments: Namespace) -> None:
    write_output(SKILL.format(program=shlex.join([sys.executable, abspath(__file__)])))


COMMANDS: dict[str, tuple[Callable[[Namespace], int | None], str]] = {
    "run": (handle_run, "run a plan or a goal; resumes a paused plan"),
    "status": (handle_status, "show the active loop, or else the last one"),
    "report": (handle_report, "show the result of each task, as Markdown"),
    "pause": (handle_control, "pause after the current iteration"),
    "resume": (handle_run, "continue a paused loop or an extended plan, with its options"),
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
            if name in commands.split():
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


def main() -> int:
    # Paths, arguments and the environment may contain non-ASCII text.
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    while os.open(devnull, os.O_RDWR) <= 2:  # After `>&-`, the next file would become stdout.
        pass
    words = sys.argv[1:]
    try:
        name = [*words, ""][len(list_directory_options())]
        end = words.index("--") if "--" in words and name != "steer" else len(words)
        parser = build_parser(name if name in COMMANDS else "")
        arguments = parser.parse_args(words[:end] or ["--help"])
        if not arguments.command:
            parser.error("a COMMAND is required")
        handler = COMMANDS[arguments.command][0]
        if handler is handle_run and end < len(words):
            arguments.pi_args = words[end + 1 :]
        for directory in arguments.C:
            if not isdir(directory):
                raise UsageError(f"-C {directory} is not a directory.")
            os.chdir(directory)
        return handler(arguments) or 0
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + SIGINT
    except (UsageError, OSError) as error:
        print(f"piloop: {shorten_text(str(error), 4 * KB)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else EXIT_CODES["agent_error"]


if __name__ == "__main__":
    os._exit(main())  # All output is unbuffered, so finalization would only cost time.
