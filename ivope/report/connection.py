"""Reaching W&B: no prompt, a limit on every wait, and nothing about the machine or the command."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ivope.errors import InputError

# Seconds. W&B's own variables, WANDB_HTTP_TIMEOUT and so on, override them.
WAITS = {"http": 10, "init": 30, "finish": 120}

_PRIVATE: dict[str, Any] = {
    "host": "",
    "program": "ivope",
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "sagemaker_disable": True,
}
# Under a sweep or Launch, `wandb.init` ignores the id and project that it is given, and opens the trial's own run.
# The rest would resume or fork the caller's run, or lend ours its name.
_THEIRS: dict[str, Any] = {"launch": False} | dict.fromkeys(
    ["sweep_id", "run_id", "run_name", "resume", "resume_from", "fork_from"]
)


def checked_project(name: str) -> str:
    if not name.strip() or len(name) > 128 or set(name) & set("/\\#?%:"):
        raise InputError(
            f"{name!r} is not a W&B project's name; give up to 128 characters with none of / \\ # ? % :, "
            "and name a team in WANDB_ENTITY"
        )
    return name


def _wait(name: str) -> float:
    return float(os.environ.get(f"WANDB_{name.upper()}_TIMEOUT") or WAITS[name])


def settings() -> Any:
    """W&B's settings, from its variables and files."""
    import wandb

    return wandb.setup().settings


@contextmanager
def _apart_from_the_callers_run() -> Iterator[None]:
    shared = settings()
    before = {name: getattr(shared, name) for name in _THEIRS}
    try:
        for name, value in _THEIRS.items():
            setattr(shared, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(shared, name, value)


def is_local() -> bool:
    return settings().mode in ("offline", "dryrun", "disabled")


def obstacle() -> str | None:
    """Why the server cannot be used now, with the remedy, or None if it answers."""
    import wandb

    # `login` refuses to look while a run is open, and a run that is online has a key.
    online = wandb.run is not None and not wandb.run.offline and not wandb.run.disabled
    try:
        if not (online or settings().api_key or wandb.login(prompt=False, verify=False)):
            return "there is no API key (run `wandb login`, or set WANDB_API_KEY)"
        wandb.Api(timeout=int(_wait("http")))
    except wandb.Error as error:
        return f"the server cannot be used ({error}; check the network, WANDB_BASE_URL and the key)"
    return None


class Runs:
    """Makes runs in one project. Once the server fails they are made offline, and `trouble` says why."""

    def __init__(self, project: str | None) -> None:
        self.project = checked_project(project if project is not None else settings().project or "ivope")
        self.trouble = None if is_local() else obstacle()

    def write(self, fill: Callable[[Any], None], **options: Any) -> Any:
        """Starts a run, lets `fill` log to it, and returns it finished."""
        import wandb

        if not (self.trouble or is_local()):
            try:
                return self._write(fill, options)
            except (wandb.errors.CommError, TimeoutError) as error:
                # What an online run leaves on disk lacks its artifacts, so the whole is written again.
                self.trouble = f"the upload failed ({error})"
        return self._write(fill, options | {"mode": "offline"} if self.trouble else options)

    def _write(self, fill: Callable[[Any], None], options: dict[str, Any]) -> Any:
        import wandb

        limits: dict[str, Any] = {f"{name}_timeout": _wait(name) for name in ("init", "finish")}
        # W&B's own process would otherwise print to standard output, which is the result's.
        own = wandb.Settings(**_PRIVATE, **limits, finish_timeout_raises=not (self.trouble or is_local()), silent=True)
        with _apart_from_the_callers_run():
            run = wandb.init(
                project=self.project, id=uuid.uuid4().hex[:12], reinit="create_new", settings=own, **options
            )
        with run:
            fill(run)
        return run

    def tell(self, run: Any) -> None:
        """Says on standard error where the runs went."""
        if run.disabled:
            outcome = "it is disabled, so nothing was logged"
        elif self.trouble or run.offline:
            folder = os.path.relpath(settings().wandb_dir)
            outcome = f"{self.trouble or 'offline'}. The result is kept in {folder}; upload it with `wandb sync`"
        else:
            outcome = f"logged to {run.url}"
        print(f"ivope: W&B: {outcome}", file=sys.stderr)
